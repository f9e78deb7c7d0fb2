"""Selection of the device, the precision and the kernel backend."""

import logging
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tulkur.errors import TulkurError
from tulkur.settings import Precision, count_available_cores

log = logging.getLogger(__name__)
NVIDIA_DRIVER_PATHS = (
    "/dev/nvidiactl",
    "/usr/lib/wsl/lib/libcuda.so.1",
    "C:/Windows/System32/nvcuda.dll",
)
MIN_TRITON_CAPABILITY = (8, 0)  # Ampere
# Parameters times tokens for one core, from the int8 figures in docs/benchmarks.md.
CPU_OPERATIONS_PER_SECOND = 3e11
GPU_STARTUP_SECONDS = 10.0  # an estimate for importing PyTorch and compiling the kernels


def has_nvidia_driver() -> bool:
    """Return whether a CUDA device may be available, without importing PyTorch."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(Path(path).exists() for path in NVIDIA_DRIVER_PATHS)


def choose_device(name: str) -> str:
    """Resolve `auto` to `cuda` or `cpu`, and check that any other device works."""
    if name == "auto":
        return "cuda" if has_nvidia_driver() and _check_default_gpu(os.getpid()) else "cpu"
    if name != "cpu" and (reason := _find_device_error(name)):
        raise TulkurError(f"cannot use --device {name} ({reason}); try --device cpu")
    return name


@cache
def _check_default_gpu(process_id: int) -> bool:
    """Return whether CUDA works. `process_id` is the cache key: CUDA does not survive a fork."""
    if reason := _find_device_error("cuda"):
        log.warning("Running on the CPU, because PyTorch cannot use the GPU: %s", reason)
    return reason is None


def _find_device_error(name: str) -> str | None:
    import torch

    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        return _summarize_error(error)
    return None


def is_triton_enabled(device: str) -> bool:
    """Return whether `device` runs the Triton kernels, which must first pass a self-check.

    TULKUR_TRITON=0 disables them, and TULKUR_TRITON=1 makes a failed self-check an error.
    """
    override = os.environ.get("TULKUR_TRITON")
    if not device.startswith("cuda") or override == "0":
        return False
    reason = _find_triton_error("cuda:0" if device == "cuda" else device)
    if reason is None:
        return True
    if override == "1":
        raise TulkurError(f"TULKUR_TRITON=1, but the Triton self-check failed: {reason}")
    _warn_triton_fallback(reason)
    return False


@cache
def _find_triton_error(device: str) -> str | None:
    import torch

    try:
        capability = torch.cuda.get_device_capability(device)
        if capability < MIN_TRITON_CAPABILITY:
            return f"compute capability {capability} is below {MIN_TRITON_CAPABILITY}"
        from tulkur.ops.triton.self_check import check_kernels

        check_kernels(torch.device(device))
    except Exception as error:  # Triton, its C compiler and the driver raise unrelated types
        return _summarize_error(error)
    return None


@cache
def _warn_triton_fallback(reason: str) -> None:
    log.warning(
        "Using the slower PyTorch ops, because the Triton self-check failed: %s. "
        "TULKUR_TRITON=0 skips the check.",
        reason,
    )


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def choose_backend(device_names: str, precision: Precision) -> tuple[str, str]:
    """Resolve `auto` in comma-separated `device_names` and in `precision`, and return both."""
    if device_names == "auto" and precision == "int8":
        device_names = "cpu"
    devices = [choose_device(name.strip()) for name in device_names.split(",")]
    device = ",".join(devices)
    if precision not in ("auto", "int8"):
        return device, precision
    if precision == "auto" and all(map(is_triton_enabled, devices)):
        return device, "float16"
    from tulkur.ops.cpu import cpu_features

    if precision == "auto":
        return device, "int8" if device == "cpu" and cpu_features.IS_INT8_FAST else "float32"
    if device != "cpu" or not cpu_features.IS_INT8_SUPPORTED:
        raise TulkurError("int8 needs a CPU, ARM or x86 with F16C; use --precision float32")
    return device, precision


def describe_machine() -> dict[str, Any]:
    """Return the library versions, and the device and precision that a large job would use."""
    from tulkur.ops.cpu import cpu_features

    device, precision = choose_backend("auto", "auto")
    versions = {name: version(name) for name in ("tulkur", "torch", "numba")}
    return versions | {
        "cores": count_available_cores(),
        "device": device,
        "precision": precision,
        "int8": cpu_features.GEMM_ISA.name if cpu_features.IS_INT8_SUPPORTED else "none",
    }
