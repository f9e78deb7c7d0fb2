"""Detection of the int8 instructions of a 64-bit ARM processor.

LLVM's host query does not report them. It returns nothing on macOS, and on Linux it omits `dotprod`
and `i8mm`. Its processor name does not imply them either: an unknown core is called "generic".
"""

import ctypes
import platform
import sys

# From Linux's <elf.h> and <asm/hwcap.h>.
AT_HWCAP = 16
AT_HWCAP2 = 26
HWCAP_ASIMDDP = 1 << 20
HWCAP2_I8MM = 1 << 13


def is_arm_host() -> bool:
    """Return whether this process runs on a 64-bit ARM processor."""
    return platform.machine().lower() in ("arm64", "aarch64") and sys.maxsize > 2**32


def read_auxiliary_value(key: int) -> int:
    """Return an entry of the auxiliary vector that Linux passes to a process, or 0 if absent."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes = [ctypes.c_ulong]
    getauxval.restype = ctypes.c_ulong
    return getauxval(key)


def detect_arm_features() -> frozenset[str]:
    """Return the LLVM names of the ARM extensions to use: of `neon`, `dotprod` and `i8mm`."""
    if not is_arm_host():
        return frozenset()
    features = {"neon"}
    if platform.system() == "Darwin":
        # Every Apple silicon Mac has it. The M2 and later have i8mm too, but they execute smmla at
        # half the rate of sdot, which cancels its advantage.
        features.add("dotprod")
    elif platform.system() == "Linux":
        if read_auxiliary_value(AT_HWCAP) & HWCAP_ASIMDDP:
            features.add("dotprod")
        if read_auxiliary_value(AT_HWCAP2) & HWCAP2_I8MM:
            features.add("i8mm")
    return frozenset(features)
