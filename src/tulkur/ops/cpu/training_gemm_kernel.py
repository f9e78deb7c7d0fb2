"""A single-threaded float32 GEMM kernel, with a tile that fills the 16 registers of AVX2.

A block of the right matrix is packed into panels of 16 columns, and stays in the L2 cache. A tile
of the left matrix stays in the L1 cache, and is packed only if that matrix is transposed. The order
of each sum depends only on the shapes.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tulkur.ops.interface import Floats
from tulkur.utils.jit import intrinsic, jit_function, jit_helper, types
from tulkur.utils.simd import (
    I8,
    I32,
    I64,
    LANES,
    FloatPointer,
    emit_call,
    emit_load,
    emit_store,
    emit_transpose,
    fma,
    get_data_pointer,
    instruction,
    load,
    offset_pointer,
    round_up,
    splat,
    store,
)

REGISTER_LANES = 8
REGISTER_TYPE = ir.VectorType(ir.FloatType(), REGISTER_LANES)
TILE_ROWS = 6
MAX_BLOCK_DEPTH = 256  # terms of each sum in one block
RIGHT_BLOCK_VALUES = 65536  # half of a 512 KiB L2 cache
LEFT_BLOCK_TILES = 16
LEFT_BLOCK_ROWS = LEFT_BLOCK_TILES * TILE_ROWS
# The extra cache line keeps consecutive tiles in different cache sets.
PACKED_TILE_VALUES = MAX_BLOCK_DEPTH * TILE_ROWS + LANES
WORKSPACE_VALUES = RIGHT_BLOCK_VALUES + LEFT_BLOCK_TILES * PACKED_TILE_VALUES
PREFETCH_DISTANCE = 8  # rows of a matrix that is being packed

MatrixDescriptor = tuple[int, int, int]
"""The address of a matrix, and its row stride and column stride in elements."""


class Matrix(NamedTuple):
    """A strided view of float32 values."""

    data: FloatPointer
    row_stride: int
    column_stride: int


@intrinsic
def _cast_to_pointer(context: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(*values, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(address), generate_code


@instruction("void")
def _prefetch(builder: Any, pointer: Any, index: Any) -> None:
    """Load the cache line of `pointer[index]`. An invalid address is ignored."""
    address = builder.bitcast(builder.gep(pointer, [index]), I8.as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@instruction("void")
def _copy_tile_column(builder: Any, source: Any, destination: Any) -> None:
    """Copy `TILE_ROWS` values."""
    values = emit_load(builder, source, I64(0), ir.VectorType(ir.FloatType(), TILE_ROWS))
    emit_store(builder, destination, I64(0), values)


@instruction("void")
def transpose_square(
    builder: Any, source: Any, source_stride: Any, destination: Any, destination_stride: Any
) -> None:
    """Write 8 by 8 values of `source`, transposed, to `destination`."""
    lanes = range(REGISTER_LANES)
    offsets = [builder.mul(source_stride, I64(row)) for row in lanes]
    rows = [emit_load(builder, source, offset, REGISTER_TYPE) for offset in offsets]
    rows = emit_transpose(builder, rows)
    for row in lanes:
        emit_store(builder, destination, builder.mul(destination_stride, I64(row)), rows[row])


@jit_helper
def _open_matrix(descriptor: MatrixDescriptor) -> Matrix:
    address, row_stride, column_stride = descriptor
    return Matrix(_cast_to_pointer(address), row_stride, column_stride)


@jit_helper
def _slice_matrix(matrix: Matrix, first_row: int, first_column: int) -> Matrix:
    offset = first_row * matrix.row_stride + first_column * matrix.column_stride
    return Matrix(offset_pointer(matrix.data, offset), matrix.row_stride, matrix.column_stride)


@jit_helper
def _pack_right(right: Matrix, depth: int, column_count: int, panels: FloatPointer) -> None:
    """Copy `right` [depth, column_count] to `panels` [column_count / 16, depth, 16]."""
    if right.column_stride == 1:
        for term in range(depth):
            for column in range(0, column_count, LANES):
                _prefetch(right.data, (term + PREFETCH_DISTANCE) * right.row_stride + column)
                values = load(right.data, term * right.row_stride + column)
                store(panels, column * depth + term * LANES, values)
        return
    square_depth = depth - depth % REGISTER_LANES
    for column in range(0, column_count, REGISTER_LANES):
        lane = column % LANES
        source = offset_pointer(right.data, column * right.column_stride)
        panel = offset_pointer(panels, (column - lane) * depth + lane)
        for term in range(0, square_depth, REGISTER_LANES):
            # Two squares cover one cache line, so each prefetches half of the next 8 columns.
            first_index = REGISTER_LANES + term % LANES // 2
            for index in range(first_index, first_index + REGISTER_LANES // 2):
                _prefetch(source, index * right.column_stride + term)
            square = offset_pointer(source, term)
            destination = offset_pointer(panel, term * LANES)
            transpose_square(square, right.column_stride, destination, LANES)
        for term in range(square_depth, depth):
            for index in range(REGISTER_LANES):
                panel[term * LANES + index] = source[index * right.column_stride + term]


@jit_helper
def _pack_left(left: Matrix, row_count: int, depth: int, tiles: FloatPointer) -> None:
    """Copy the transposed matrix `left` [row_count, depth] to `tiles` [tiles, depth, 6]."""
    full_tile_count, remaining_rows = divmod(row_count, TILE_ROWS)
    for term in range(depth):
        source = offset_pointer(left.data, term * left.column_stride)
        tile = offset_pointer(tiles, term * TILE_ROWS)
        for row in range(0, LEFT_BLOCK_ROWS, LANES):
            _prefetch(source, PREFETCH_DISTANCE * left.column_stride + row)
        for _ in range(full_tile_count):
            _copy_tile_column(source, tile)
            source = offset_pointer(source, TILE_ROWS)
            tile = offset_pointer(tile, PACKED_TILE_VALUES)
        for row in range(remaining_rows):
            tile[row] = source[row]


@jit_helper
def _multiply_tiles(
    left: Matrix,  # [row_count, depth]
    panels: FloatPointer,
    addend: Matrix,  # [row_count, column_count]
    output: Matrix,  # [row_count, column_count]
    shape: tuple[int, int, int],  # row_count (at most TILE_ROWS), depth, column_count
    alpha: float,
    beta: float,
) -> None:
    """Compute one row of tiles. A tile with fewer than 6 rows repeats its last row."""
    row_count, depth, column_count = shape
    row_1 = _slice_matrix(left, min(1, row_count - 1), 0).data
    row_2 = _slice_matrix(left, min(2, row_count - 1), 0).data
    row_3 = _slice_matrix(left, min(3, row_count - 1), 0).data
    row_4 = _slice_matrix(left, min(4, row_count - 1), 0).data
    row_5 = _slice_matrix(left, min(5, row_count - 1), 0).data
    for column in range(0, column_count, LANES):
        for row in range(TILE_ROWS):
            _prefetch(output.data, row * output.row_stride + column)
            if left.column_stride == 1 and column < depth:
                _prefetch(left.data, (row + TILE_ROWS) * left.row_stride + column)
        panel = offset_pointer(panels, column * depth)
        sums_0 = sums_1 = sums_2 = sums_3 = sums_4 = sums_5 = splat(0.0)
        for term in range(depth):
            values = load(panel, term * LANES)
            index = term * left.column_stride
            sums_0 = fma(left.data[index], values, sums_0)
            sums_1 = fma(row_1[index], values, sums_1)
            sums_2 = fma(row_2[index], values, sums_2)
            sums_3 = fma(row_3[index], values, sums_3)
            sums_4 = fma(row_4[index], values, sums_4)
            sums_5 = fma(row_5[index], values, sums_5)
        tile_sums = (sums_0, sums_1, sums_2, sums_3, sums_4, sums_5)
        for row in range(TILE_ROWS):
            if row < row_count:
                result = tile_sums[row] * alpha
                if beta:
                    result = fma(load(addend.data, row * addend.row_stride + column), beta, result)
                store(output.data, row * output.row_stride + column, result)


@jit_helper
def _multiply_block(
    left: Matrix,
    panels: FloatPointer,
    addend: Matrix,
    output: Matrix,
    shape: tuple[int, int, int],
    alpha: float,
    beta: float,
    diagonal: int,
) -> None:
    """Multiply all rows of `left` by one packed block of the right matrix.

    As in `numpy.tril`, row i needs only the columns up to i + `diagonal`.
    """
    row_count, depth, column_count = shape
    packed_tiles = offset_pointer(panels, RIGHT_BLOCK_VALUES)
    for row in range(0, row_count, TILE_ROWS):
        tile = _slice_matrix(left, row, 0)
        if left.column_stride != 1:
            tile_index = row % LEFT_BLOCK_ROWS // TILE_ROWS
            if tile_index == 0:
                _pack_left(tile, min(LEFT_BLOCK_ROWS, row_count - row), depth, packed_tiles)
            tile_data = offset_pointer(packed_tiles, tile_index * PACKED_TILE_VALUES)
            tile = Matrix(tile_data, 1, TILE_ROWS)
        required_columns = min(column_count, row + TILE_ROWS + diagonal)
        _multiply_tiles(
            tile,
            panels,
            _slice_matrix(addend, row, 0),
            _slice_matrix(output, row, 0),
            (min(TILE_ROWS, row_count - row), depth, required_columns),
            alpha,
            beta,
        )


@jit_helper
def _mirror_lower_triangle(matrix: Matrix, size: int) -> None:
    """Copy each square of 8 by 8 values below the diagonal to its transposed position."""
    for row in range(0, size, REGISTER_LANES):
        for column in range(0, row, REGISTER_LANES):
            source = _slice_matrix(matrix, row, column)
            destination = _slice_matrix(matrix, column, row)
            transpose_square(source.data, matrix.row_stride, destination.data, matrix.row_stride)


@jit_helper
def _choose_block_size(size: int, max_size: int, multiple: int) -> int:
    """Return the size of the fewest near-equal blocks. `multiple` divides it and `max_size`."""
    block_count = -(-size // max_size)
    return round_up(-(-size // block_count), multiple)


@jit_function
def run_gemm(
    left: MatrixDescriptor,  # [rows, depth]; one stride is 1
    right: MatrixDescriptor,  # [depth, columns]; one stride is 1
    addend: MatrixDescriptor,  # [rows, columns]; the column stride is 1
    output: MatrixDescriptor,  # [rows, columns]; the column stride is 1
    shape: tuple[int, int, int],  # rows, depth and columns: positive, the last a multiple of 16
    alpha: float,
    beta: float,
    is_symmetric: bool,  # the result is symmetric, so only its lower triangle is computed
    workspace: Floats,  # [WORKSPACE_VALUES]
) -> None:
    """Write `alpha * left @ right + beta * addend` to `output`, which may be `addend`.

    If `beta` is 0, `addend` is not read.
    """
    row_count, total_depth, total_columns = shape
    panels = get_data_pointer(workspace)
    block_depth = _choose_block_size(total_depth, MAX_BLOCK_DEPTH, REGISTER_LANES)
    max_columns = RIGHT_BLOCK_VALUES // block_depth // LANES * LANES
    block_columns = _choose_block_size(total_columns, max_columns, LANES)
    for column in range(0, total_columns, block_columns):
        column_count = min(block_columns, total_columns - column)
        output_block = _slice_matrix(_open_matrix(output), 0, column)
        addend_block = _slice_matrix(_open_matrix(addend), 0, column)
        for term in range(0, total_depth, block_depth):
            depth = min(block_depth, total_depth - term)
            right_block = _slice_matrix(_open_matrix(right), term, column)
            _pack_right(right_block, depth, column_count, panels)
            _multiply_block(
                _slice_matrix(_open_matrix(left), 0, term),
                panels,
                output_block if term else addend_block,
                output_block,
                (row_count, depth, column_count),
                np.float32(alpha),
                np.float32(1.0 if term else beta),
                -column if is_symmetric else column_count,
            )
    if is_symmetric:
        _mirror_lower_triangle(_open_matrix(output), row_count)
