"""Detection of the processor's instruction sets, as Numba will use them.

Set `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` to compile for another processor.
"""

from typing import NamedTuple

from tulkur.utils.arm_features import is_arm_host
from tulkur.utils.machine_code import detect_target_features


class GemmIsa(NamedTuple):
    """An instruction set for the int8 GEMM.

    All sums are exact. Sets with the same `has_int16_sums` give identical results.
    """

    name: str
    lanes: int  # int32 accumulators in one register
    tile_rows: int
    tile_registers: int  # per tile row; all accumulators of a tile must fit in the register file
    zero_point: int  # added to activations, because x86 requires one unsigned operand
    has_int16_sums: bool = False  # partial sums are int16, so values get fewer levels; see `gemm`
    word_size: int = 4  # consecutive input features whose packed weights are adjacent


AVX512_VNNI = GemmIsa("AVX-512 VNNI", lanes=16, tile_rows=6, tile_registers=4, zero_point=128)
AVX_VNNI = GemmIsa("AVX-VNNI", lanes=8, tile_rows=6, tile_registers=2, zero_point=128)
AVX512 = GemmIsa(
    "AVX-512", lanes=16, tile_rows=4, tile_registers=4, zero_point=90, has_int16_sums=True
)
AVX2 = GemmIsa("AVX2", lanes=8, tile_rows=4, tile_registers=2, zero_point=90, has_int16_sums=True)
NEON_I8MM = GemmIsa("NEON i8mm", lanes=4, tile_rows=6, tile_registers=4, zero_point=0, word_size=8)
NEON_DOTPROD = GemmIsa("NEON dotprod", lanes=4, tile_rows=4, tile_registers=4, zero_point=0)
NEON = GemmIsa("NEON", lanes=4, tile_rows=3, tile_registers=1, zero_point=0, word_size=8)
PORTABLE = GemmIsa("portable", lanes=4, tile_rows=4, tile_registers=4, zero_point=0)


def parse_features(flags: str) -> set[str]:
    """Return the names that the LLVM feature string `flags` enables."""
    return {flag.removeprefix("+") for flag in flags.split(",") if flag.startswith("+")}


def select_isa(features: set[str]) -> GemmIsa | None:
    """Return the fastest instruction set that `features` allow, or None if int8 cannot run."""
    if {"avx512vnni", "avx512bw"} <= features:
        return AVX512_VNNI
    if "avxvnni" in features:
        return AVX_VNNI
    if "avx512bw" in features:
        return AVX512
    if "f16c" in features:
        return AVX2 if "avx2" in features else PORTABLE
    if {"i8mm", "dotprod"} <= features:
        return NEON_I8MM
    if "dotprod" in features:
        return NEON_DOTPROD
    if "neon" in features:
        return NEON
    # Without F16C, an x86 processor cannot read the float16 KV cache.
    return PORTABLE if is_arm_host() else None


TARGET_FEATURES = detect_target_features()
_features = parse_features(TARGET_FEATURES)
_selected_isa = select_isa(_features)
IS_INT8_SUPPORTED = _selected_isa is not None
GEMM_ISA = _selected_isa or PORTABLE
IS_INT8_FAST = GEMM_ISA is not PORTABLE
IS_BFLOAT16_FAST = "avx512bf16" in _features
