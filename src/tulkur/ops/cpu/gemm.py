"""Int8 matrix multiplication (GEMM), built on a register-tiled micro-kernel.

oneDNN is not used because this GEMM lets a whole decoding step run without returning to Python,
reads prepacked weights, and gives each row a result that does not depend on the other rows.

The weights are packed as int8 [out_features / PANEL_WIDTH, in_features / n, PANEL_WIDTH, n], the
order in which the micro-kernel reads them; n is the instruction set's `word_size`. A *panel* holds
PANEL_WIDTH output features. A *tile* is the product of up to TILE_ROWS input rows and one panel.

Without VNNI, x86 multiplies bytes with pmaddubsw, which adds pairs of products in int16. Widening
each result to int32 would halve the speed, so the micro-kernel sums a whole block of BLOCK_SIZE
input features in int16. Each int16 lane then holds the dot product of a *group*: the 32 features of
the block whose index has the same bit 1. That is exact, because the quantizer observes two limits:

- No value exceeds MAX_LEVEL, so a pair of products, 2 * (90 + 90) * 90, does not saturate.
- No group's L2 norm exceeds MAX_GROUP_NORM, so by the Cauchy-Schwarz inequality no dot product
  overflows. The sum may wrap around on the way, because the zero point is included in it.
"""

from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from llvmlite import binding as llvm
from llvmlite import ir

from tulkur.ops.cpu import cpu_features, gemm_arm
from tulkur.ops.cpu.cpu_features import GEMM_ISA
from tulkur.ops.cpu.tape import kernel
from tulkur.utils.jit import cgutils, jit_helper, jit_inline
from tulkur.utils.simd import (
    CACHE_LINE_BYTES,
    I8,
    I16,
    I32,
    I64,
    BytePointer,
    FloatPointer,
    IntPointer,
    emit_broadcast,
    emit_call,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_store,
    instruction,
    offset_pointer,
    partition_range,
)

BLOCK_SIZE = 64  # every layer's sizes are padded to a multiple of it
HAS_INT16_SUMS = GEMM_ISA.has_int16_sums
MAX_LEVEL = GEMM_ISA.zero_point if HAS_INT16_SUMS else 127
MAX_GROUP_NORM = 181  # 181**2 < 2**15
TILE_ROWS = GEMM_ISA.tile_rows
PANEL_WIDTH = GEMM_ISA.lanes * GEMM_ISA.tile_registers
TILE_COLUMNS = range(0, PANEL_WIDTH, GEMM_ISA.lanes)  # the first output feature of each register
PANEL_STEP_BYTES = 4 * PANEL_WIDTH  # a panel's weights for four input features
PREFETCH_DISTANCE_BYTES = 4096

# One machine register, viewed as each element type.
I8_REGISTER = ir.VectorType(I8, 4 * GEMM_ISA.lanes)
I16_REGISTER = ir.VectorType(I16, 2 * GEMM_ISA.lanes)
I32_REGISTER = ir.VectorType(I32, GEMM_ISA.lanes)
F32_REGISTER = ir.VectorType(ir.FloatType(), GEMM_ISA.lanes)


def _emit_pair_sums(builder: Any, inputs: Any, weights: Any) -> Any:
    """Emit pmaddubsw: in each int16 lane, the dot product of two input and weight bytes."""
    is_avx2 = GEMM_ISA is cpu_features.AVX2
    name = "llvm.x86.avx2.pmadd.ub.sw" if is_avx2 else "llvm.x86.avx512.pmaddubs.w.512"
    operands = [builder.bitcast(operand, I8_REGISTER) for operand in (inputs, weights)]
    return emit_call(builder, name, I16_REGISTER, *operands)


def _emit_widening_add(builder: Any, accumulator: Any, int16_sums: Any) -> Any:
    """Emit, in each int32 lane, `accumulator` + two adjacent lanes of `int16_sums`."""
    is_avx2 = GEMM_ISA is cpu_features.AVX2
    name = "llvm.x86.avx2.pmadd.wd" if is_avx2 else "llvm.x86.avx512.pmaddw.d.512"
    widened = emit_call(builder, name, I32_REGISTER, int16_sums, I16_REGISTER(1))
    return builder.add(accumulator, widened)


def emit_optimization_barrier(builder: Any, register: Any) -> Any:
    """Emit `register` through empty inline assembly.

    Without it, LLVM reorders a long integer sum into a tree, whose terms spill to memory.
    """
    llvm.initialize_native_asmparser()
    function_type = ir.FunctionType(register.type, [register.type])
    return builder.asm(function_type, "", "=v,0", [register], side_effect=True)


def emit_dot_accumulate(builder: Any, accumulator: Any, inputs: Any, weights: Any) -> Any:
    """Emit, in each int32 lane, `accumulator` + the dot product of four input and weight bytes."""
    if GEMM_ISA in (cpu_features.AVX512_VNNI, cpu_features.AVX_VNNI):
        vpdpbusd = f"llvm.x86.avx512.vpdpbusd.{32 * GEMM_ISA.lanes}"
        return emit_call(builder, vpdpbusd, I32_REGISTER, accumulator, inputs, weights)
    if GEMM_ISA in (cpu_features.NEON_I8MM, cpu_features.NEON_DOTPROD):
        return gemm_arm.emit_sdot(builder, accumulator, inputs, weights)
    if GEMM_ISA is cpu_features.NEON:
        return gemm_arm.emit_smull_dot(builder, accumulator, inputs, weights)
    if HAS_INT16_SUMS:
        return _emit_widening_add(builder, accumulator, _emit_pair_sums(builder, inputs, weights))
    wide_type = ir.VectorType(I32, I8_REGISTER.count)
    inputs = builder.sext(builder.bitcast(inputs, I8_REGISTER), wide_type)
    weights = builder.sext(builder.bitcast(weights, I8_REGISTER), wide_type)
    products = builder.mul(inputs, weights)
    for byte_index in range(4):
        lanes = range(byte_index, wide_type.count, 4)
        accumulator = builder.add(accumulator, emit_shuffle(builder, products, products, lanes))
    return accumulator


def emit_prefetch(builder: Any, pointer: Any, index: Any) -> None:
    """Emit a prefetch of `pointer[index]` into the L2 cache."""
    read_access = I32(0)
    l2_locality = I32(2)
    data_cache = I32(1)
    address = builder.gep(pointer, [index])
    emit_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), address, read_access, l2_locality, data_cache
    )


class _Tile(NamedTuple):
    """The LLVM values that the micro-kernel's inner loop reads."""

    input_rows: list[Any]  # one pointer for each row
    in_features: Any
    panel: Any
    compensation: Any
    prefetch_pointer: Any
    prefetch_step: Any


def _emit_step_weights(builder: Any, tile: _Tile, step: Any) -> list[Any]:
    """Emit the loads [tile_registers] of the weights for four input features."""
    offset = builder.mul(step, I64(PANEL_STEP_BYTES))
    step_pointer = builder.gep(tile.panel, [offset])
    return [
        emit_load(builder, step_pointer, I64(4 * column), I32_REGISTER) for column in TILE_COLUMNS
    ]


def _emit_step_prefetch(builder: Any, tile: _Tile, step: Any) -> None:
    """Emit one step's prefetches: of the next panel in a full tile, otherwise of this panel."""
    if len(tile.input_rows) == TILE_ROWS:
        emit_prefetch(builder, tile.prefetch_pointer, builder.mul(step, tile.prefetch_step))
        return
    step_pointer = builder.gep(tile.panel, [builder.mul(step, I64(PANEL_STEP_BYTES))])
    for offset in range(0, PANEL_STEP_BYTES, CACHE_LINE_BYTES):
        emit_prefetch(builder, step_pointer, I64(PREFETCH_DISTANCE_BYTES + offset))


def _emit_step_inputs(builder: Any, input_row: Any, step: Any) -> Any:
    """Emit a register with the row's four input features of `step` in every int32 lane."""
    four_inputs = emit_load(builder, input_row, builder.mul(step, I64(4)), I32)
    return emit_broadcast(builder, four_inputs, GEMM_ISA.lanes)


def _emit_int32_sums(builder: Any, tile: _Tile) -> list[list[Any]]:
    """Emit the tile's inner loop. Return pointers to its sums [rows, tile_registers]."""
    initial_values = [
        emit_load(builder, tile.compensation, I64(column), I32_REGISTER) for column in TILE_COLUMNS
    ]
    accumulators = [
        [cgutils.alloca_once_value(builder, value) for value in initial_values]
        for _ in tile.input_rows
    ]
    with cgutils.for_range(builder, builder.lshr(tile.in_features, I64(2))) as step:
        weights = _emit_step_weights(builder, tile, step.index)
        _emit_step_prefetch(builder, tile, step.index)
        for input_row, row_accumulators in zip(tile.input_rows, accumulators, strict=True):
            inputs = _emit_step_inputs(builder, input_row, step.index)
            for accumulator, weight in zip(row_accumulators, weights, strict=True):
                sums = emit_dot_accumulate(builder, builder.load(accumulator), inputs, weight)
                builder.store(sums, accumulator)
    return accumulators


def _emit_int16_sums(builder: Any, tile: _Tile) -> list[list[Any]]:
    """Like `_emit_int32_sums`, but sum each block in int16, and widen once for each block."""
    accumulators = [
        [cgutils.alloca_once_value(builder, I32_REGISTER(0)) for _ in TILE_COLUMNS]
        for _ in tile.input_rows
    ]
    with cgutils.for_range(builder, builder.udiv(tile.in_features, I64(BLOCK_SIZE))) as block:
        compensation = builder.gep(tile.compensation, [builder.mul(block.index, I64(PANEL_WIDTH))])
        initial_values = [
            emit_load(builder, compensation, I64(column), I16_REGISTER) for column in TILE_COLUMNS
        ]
        block_sums = [list(initial_values) for _ in tile.input_rows]
        first_step = builder.mul(block.index, I64(BLOCK_SIZE // 4))
        for step_offset in range(BLOCK_SIZE // 4):
            step = builder.add(first_step, I64(step_offset))
            weights = _emit_step_weights(builder, tile, step)
            _emit_step_prefetch(builder, tile, step)
            for input_row, row_sums in zip(tile.input_rows, block_sums, strict=True):
                inputs = _emit_step_inputs(builder, input_row, step)
                for index, weight in enumerate(weights):
                    sums = builder.add(row_sums[index], _emit_pair_sums(builder, inputs, weight))
                    row_sums[index] = emit_optimization_barrier(builder, sums)
        for accumulator, sums in zip(chain(*accumulators), chain(*block_sums), strict=True):
            builder.store(_emit_widening_add(builder, builder.load(accumulator), sums), accumulator)
    return accumulators


def _emit_sums(builder: Any, tile: _Tile) -> list[list[Any]]:
    """Emit the instruction set's inner loop. Return the tile's sums [rows, tile_registers]."""
    if emit_arm_sums := gemm_arm.SUM_EMITTERS.get(GEMM_ISA):
        emit_prefetch = partial(_emit_step_prefetch, builder, tile)
        arm_tile = gemm_arm.ArmTile(
            tile.input_rows, tile.in_features, tile.panel, PANEL_WIDTH, emit_prefetch
        )
        return emit_arm_sums(builder, arm_tile)
    emit_loop = _emit_int16_sums if HAS_INT16_SUMS else _emit_int32_sums
    return [[builder.load(pointer) for pointer in row] for row in emit_loop(builder, tile)]


def _emit_micro_kernel(
    builder: Any,
    row_count: int,
    inputs: Any,
    input_scales: Any,
    in_features: Any,
    panel: Any,
    weight_scales: Any,
    compensation: Any,
    bias: Any,
    output: Any,
    output_stride: Any,
    prefetch_pointer: Any,
    prefetch_step: Any,
) -> None:
    """Emit the GEMM micro-kernel for `row_count` rows, with its accumulators in registers."""
    columns = [I64(column) for column in TILE_COLUMNS]
    input_rows = [
        builder.gep(inputs, [builder.mul(in_features, I64(row))]) for row in range(row_count)
    ]
    tile = _Tile(input_rows, in_features, panel, compensation, prefetch_pointer, prefetch_step)
    accumulators = _emit_sums(builder, tile)
    # Epilogue: dequantize and add the bias.
    scales_and_biases = [
        (
            emit_load(builder, weight_scales, column, F32_REGISTER),
            emit_load(builder, bias, column, F32_REGISTER),
        )
        for column in columns
    ]
    for row, row_accumulators in enumerate(accumulators):
        input_scale = emit_load(builder, input_scales, I64(row), ir.FloatType())
        input_scale = emit_broadcast(builder, input_scale, GEMM_ISA.lanes)
        output_row = builder.gep(output, [builder.mul(output_stride, I64(row))])
        for column, accumulator, (weight_scale, column_bias) in zip(
            columns, row_accumulators, scales_and_biases, strict=True
        ):
            sums = builder.sitofp(accumulator, F32_REGISTER)
            result = emit_fma(builder, builder.fmul(sums, input_scale), weight_scale, column_bias)
            emit_store(builder, output_row, column, result)


@instruction("void")
def _run_micro_kernel(builder: Any, row_count: Any, *arguments: Any) -> None:
    """Dispatch to the micro-kernel for `row_count`. `_emit_micro_kernel` lists the arguments."""
    for static_row_count in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", row_count, I64(static_row_count))):
            _emit_micro_kernel(builder, static_row_count, *arguments)


@instruction("void")
def prefetch_bytes(builder: Any, pointer: Any, byte_count: Any) -> None:
    """Prefetch `byte_count` bytes from `pointer` on into the L2 cache."""
    pointer = builder.bitcast(pointer, I8.as_pointer())
    with cgutils.for_range_slice(builder, I64(0), byte_count, I64(CACHE_LINE_BYTES)) as (offset, _):
        emit_prefetch(builder, pointer, offset)


@jit_inline
def count_segments(in_features: int) -> int:
    """Return the number of compensation values for each output feature."""
    return in_features // BLOCK_SIZE if HAS_INT16_SUMS else 1


@jit_helper
def multiply_panels(
    row_count: int,
    inputs: BytePointer,  # [row_count, in_features]
    input_scales: FloatPointer,  # [row_count]
    in_features: int,
    weights: BytePointer,  # this and the next three are the arrays of a `PackedWeights`
    weight_scales: FloatPointer,
    compensation: IntPointer,
    bias: FloatPointer,
    first_column: int,
    end_column: int,
    output: FloatPointer,  # [row_count, output_stride]
    output_stride: int,
) -> None:
    """Write the output features `first_column:end_column` to `output`, starting at its column 0.

    The tiles of one panel divide the prefetching of the next panel among them.
    """
    prefetch_step = min(CACHE_LINE_BYTES, PANEL_STEP_BYTES // max(1, row_count // TILE_ROWS) + 1)
    for column in range(first_column, end_column, PANEL_WIDTH):
        panel = offset_pointer(weights, column * in_features)
        prefetch_pointer = offset_pointer(panel, PANEL_WIDTH * in_features)
        for row in range(0, row_count, TILE_ROWS):
            _run_micro_kernel(
                min(TILE_ROWS, row_count - row),
                offset_pointer(inputs, row * in_features),
                offset_pointer(input_scales, row),
                in_features,
                panel,
                offset_pointer(weight_scales, column),
                offset_pointer(compensation, column * count_segments(in_features)),
                offset_pointer(bias, column),
                offset_pointer(output, row * output_stride + column - first_column),
                output_stride,
                prefetch_pointer,
                prefetch_step,
            )
            prefetch_pointer = offset_pointer(prefetch_pointer, prefetch_step * (in_features // 4))


@kernel
def apply_linear(
    part_index: int,
    part_count: int,
    row_count: int,
    inputs: BytePointer,  # [row_count, in_features]
    input_scales: FloatPointer,  # [row_count]
    in_features: int,
    weights: BytePointer,  # this and the next three are the arrays of a `PackedWeights`
    weight_scales: FloatPointer,
    compensation: IntPointer,
    bias: FloatPointer,
    out_features: int,
    output: FloatPointer,  # [row_count, output_stride]
    output_stride: int,
) -> None:
    """Compute `output = inputs @ weights.T + bias`. Each part takes a range of panels."""
    first_panel, end_panel = partition_range(out_features // PANEL_WIDTH, part_index, part_count)
    multiply_panels(
        row_count,
        inputs,
        input_scales,
        in_features,
        weights,
        weight_scales,
        compensation,
        bias,
        first_panel * PANEL_WIDTH,
        end_panel * PANEL_WIDTH,
        offset_pointer(output, first_panel * PANEL_WIDTH),
        output_stride,
    )
