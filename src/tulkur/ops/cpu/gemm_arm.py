"""The inner loops of the int8 GEMM for ARM, which has 32 vector registers of 128 bits.

ARM multiplies signed bytes, so activations have no zero point and the sums start at 0. Each
`emit_*_sums` function returns a tile's sums as [rows, panel_width / 4] registers of four int32.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import batched
from typing import Any, NamedTuple

from llvmlite import ir

from tulkur.ops.cpu import cpu_features
from tulkur.utils.jit import cgutils
from tulkur.utils.simd import (
    CACHE_LINE_BYTES,
    I8,
    I16,
    I32,
    I64,
    emit_call,
    emit_load,
    emit_shuffle,
)

REGISTER_BYTES = 16
I8_REGISTER = ir.VectorType(I8, 16)
I16_REGISTER = ir.VectorType(I16, 8)
I32_REGISTER = ir.VectorType(I32, 4)
I8_HALF_REGISTER = ir.VectorType(I8, 8)


class ArmTile(NamedTuple):
    """The operands of one tile. Pointers and `in_features` are LLVM values."""

    input_rows: list[Any]  # one pointer for each row
    in_features: Any  # a multiple of 16
    panel: Any
    panel_width: int
    emit_prefetch: Callable[[Any], None]  # takes a step index; a step is four input features


def _emit_int8_intrinsic(builder: Any, name: str, sums: Any, first: Any, second: Any) -> Any:
    """Emit `sdot` or `smmla`, which adds products of the bytes of two registers to `sums`.

    This enables the instruction for the whole function, because Numba's feature string lacks it;
    see `arm_features`. LLVM does not inline such a function into one without the instruction.
    """
    attribute = f'"target-features"="{cpu_features.TARGET_FEATURES}"'
    set.add(builder.function.attributes, attribute)  # llvmlite's `add` rejects string attributes
    operands = [builder.bitcast(operand, I8_REGISTER) for operand in (first, second)]
    intrinsic = f"llvm.aarch64.neon.{name}.v4i32.v16i8"
    return emit_call(builder, intrinsic, I32_REGISTER, sums, *operands)


def _emit_products(builder: Any, first: Any, second: Any) -> Any:
    """Emit the int16 products of two vectors of eight bytes: `smull`."""
    return emit_call(builder, "llvm.aarch64.neon.smull.v8i16", I16_REGISTER, first, second)


def _emit_widening_add(builder: Any, sums: Any, int16_sums: Any) -> Any:
    """Emit, in each int32 lane, `sums` + two adjacent lanes of `int16_sums`: `sadalp`."""
    widened = emit_call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", I32_REGISTER, int16_sums)
    return builder.add(sums, widened)


def _emit_pairwise_add(builder: Any, first: Any, second: Any) -> Any:
    """Emit the sums of adjacent lanes of `first`, and then those of `second`: `addp`."""
    name = f"llvm.aarch64.neon.addp.v{first.type.count}{first.type.element}"
    return emit_call(builder, name, first.type, first, second)


def emit_sdot(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Emit, in each int32 lane, `sums` + the dot product of four input and weight bytes."""
    return _emit_int8_intrinsic(builder, "sdot", sums, weights, inputs)


def emit_smull_dot(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Like `emit_sdot`, for processors without `dotprod`. No byte may be -128."""
    operands = [builder.bitcast(operand, I8_REGISTER) for operand in (inputs, weights)]
    products = []
    for lanes in (range(8), range(8, 16)):
        halves = [emit_shuffle(builder, operand, operand, lanes) for operand in operands]
        products.append(_emit_products(builder, *halves))
    return _emit_widening_add(builder, sums, _emit_pairwise_add(builder, *products))


def _allocate_sums(builder: Any, row_count: int, register_count: int) -> list[list[Any]]:
    """Return pointers to zeroed accumulators [row_count, register_count]."""
    return [
        [cgutils.alloca_once_value(builder, I32_REGISTER(0)) for _ in range(register_count)]
        for _ in range(row_count)
    ]


@contextmanager
def _emit_feature_loop(
    builder: Any, tile: ArmTile, feature_count: int
) -> Iterator[tuple[Any, Any]]:
    """Emit a loop that advances by `feature_count` input features, with its prefetches.

    Yields:
        The iteration's first input feature, and the address of its weights.
    """
    steps_per_cache_line = CACHE_LINE_BYTES // (4 * tile.panel_width)
    iteration_count = builder.udiv(tile.in_features, I64(feature_count))
    with cgutils.for_range(builder, iteration_count) as iteration:
        first_feature = builder.mul(iteration.index, I64(feature_count))
        first_step = builder.mul(iteration.index, I64(feature_count // 4))
        for step_offset in range(0, feature_count // 4, steps_per_cache_line):
            tile.emit_prefetch(builder.add(first_step, I64(step_offset)))
        weights = builder.gep(tile.panel, [builder.mul(first_feature, I64(tile.panel_width))])
        yield first_feature, weights


def emit_sdot_sums(builder: Any, tile: ArmTile) -> list[list[Any]]:
    """Emit the inner loop for `dotprod`. The weights are in words of 4 input features.

    One load takes 16 inputs of a row, and `sdot` selects four of them by lane index.
    """
    register_count = tile.panel_width // 4
    accumulators = _allocate_sums(builder, len(tile.input_rows), register_count)
    with _emit_feature_loop(builder, tile, 16) as (first_feature, weight_pointer):
        inputs = [emit_load(builder, row, first_feature, I32_REGISTER) for row in tile.input_rows]
        for word in range(4):
            for register in range(register_count):
                offset = (word * register_count + register) * REGISTER_BYTES
                weights = emit_load(builder, weight_pointer, I64(offset), I8_REGISTER)
                for row_inputs, pointers in zip(inputs, accumulators, strict=True):
                    four_inputs = emit_shuffle(builder, row_inputs, row_inputs, [word] * 4)
                    sums = builder.load(pointers[register])
                    sums = emit_sdot(builder, sums, four_inputs, weights)
                    builder.store(sums, pointers[register])
    return [[builder.load(pointer) for pointer in pointers] for pointers in accumulators]


def emit_smmla_sums(builder: Any, tile: ArmTile) -> list[list[Any]]:
    """Emit the inner loop for `i8mm`. The weights are in words of 8 input features.

    `smmla` multiplies 8 inputs of two rows by 8 weights of two output features, so an accumulator
    holds a 2 x 2 matrix. If the row count is odd, the last row is paired with itself.
    """
    register_count = tile.panel_width // 2
    row_pairs = list(batched(tile.input_rows, 2, strict=False))
    accumulators = _allocate_sums(builder, len(row_pairs), register_count)
    with _emit_feature_loop(builder, tile, 8) as (first_feature, weight_pointer):
        inputs = []
        for rows in row_pairs:
            halves = [emit_load(builder, row, first_feature, I8_HALF_REGISTER) for row in rows]
            inputs.append(emit_shuffle(builder, halves[0], halves[-1], range(16)))
        for register in range(register_count):
            weights = emit_load(
                builder, weight_pointer, I64(register * REGISTER_BYTES), I8_REGISTER
            )
            for pair_inputs, pointers in zip(inputs, accumulators, strict=True):
                sums = builder.load(pointers[register])
                sums = _emit_int8_intrinsic(builder, "smmla", sums, pair_inputs, weights)
                builder.store(sums, pointers[register])
    row_sums = []
    for pointers in accumulators:
        matrix_pairs = list(batched(map(builder.load, pointers), 2, strict=True))
        for row_lanes in ([0, 1, 4, 5], [2, 3, 6, 7]):
            row_sums.append([emit_shuffle(builder, *pair, row_lanes) for pair in matrix_pairs])
    return row_sums[: len(tile.input_rows)]


def emit_smull_sums(builder: Any, tile: ArmTile) -> list[list[Any]]:
    """Emit the inner loop for plain NEON. The weights are in words of 8 input features.

    No byte is -128, so the products of two words are added in int16 before they are widened. An
    accumulator holds four partial sums of one output feature.
    """
    accumulators = _allocate_sums(builder, len(tile.input_rows), tile.panel_width)
    with _emit_feature_loop(builder, tile, 16) as (first_feature, weight_pointer):
        weights = [
            emit_load(builder, weight_pointer, I64(8 * index), I8_HALF_REGISTER)
            for index in range(2 * tile.panel_width)
        ]
        for row, pointers in zip(tile.input_rows, accumulators, strict=True):
            first_inputs = emit_load(builder, row, first_feature, I8_HALF_REGISTER)
            second_feature = builder.add(first_feature, I64(8))
            second_inputs = emit_load(builder, row, second_feature, I8_HALF_REGISTER)
            for column, pointer in enumerate(pointers):
                pair_sums = builder.add(
                    _emit_products(builder, first_inputs, weights[column]),
                    _emit_products(builder, second_inputs, weights[tile.panel_width + column]),
                )
                sums = _emit_widening_add(builder, builder.load(pointer), pair_sums)
                builder.store(sums, pointer)
    row_sums = []
    for pointers in accumulators:
        registers = [builder.load(pointer) for pointer in pointers]
        for _ in range(2):
            pairs = batched(registers, 2, strict=True)
            registers = [_emit_pairwise_add(builder, *pair) for pair in pairs]
        row_sums.append(registers)
    return row_sums


SUM_EMITTERS = {
    cpu_features.NEON_I8MM: emit_smmla_sums,
    cpu_features.NEON_DOTPROD: emit_sdot_sums,
    cpu_features.NEON: emit_smull_sums,
}
