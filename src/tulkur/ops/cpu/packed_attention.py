"""Bidirectional self-attention over packed sequences, with no KV cache.

A block of LANES queries fills a vector, so the scores of one head are held as [keys, LANES] and the
softmax needs no reduction across lanes. Both products are then small float32 GEMMs.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from tulkur.ops.cpu.lanes import emit_clamped_index
from tulkur.ops.cpu.quantize import ZERO_POINT, quantize_row
from tulkur.ops.cpu.tape import kernel
from tulkur.ops.interface import Attention
from tulkur.utils.jit import jit_helper, jit_inline
from tulkur.utils.simd import (
    I64,
    LANES,
    BytePointer,
    FloatPointer,
    IntPointer,
    Vector,
    bitcast_to_float,
    emit_load,
    emit_store,
    emit_transpose,
    exp,
    fma,
    instruction,
    load,
    maximum,
    offset_pointer,
    partition_range,
    round_up,
    splat,
    store,
)

TILE_ROWS = 4  # of both products
TRANSPOSED_SIZE = 8  # the side of a square that is transposed in registers


def count_scratch_floats(attention: Attention, padded_width: int, key_capacity: int) -> int:
    """Return the scratch space that one part of `attend_packed` needs."""
    query_rows = round_up(attention.head_width, LANES)
    return LANES * (padded_width + LANES + query_rows + key_capacity + TILE_ROWS + 1)


@instruction("void")
def _transpose_square(
    builder: Any, source: Any, source_stride: Any, row_count: Any, output: Any
) -> None:
    """Write the transpose of 8 x 8 floats to `output` [8, LANES].

    The rows from `row_count` on repeat the last one.
    """
    size = TRANSPOSED_SIZE
    row_type = ir.VectorType(ir.FloatType(), size)
    offsets = [
        builder.mul(emit_clamped_index(builder, row, row_count), source_stride)
        for row in range(size)
    ]
    rows = [emit_load(builder, source, offset, row_type) for offset in offsets]
    for index, row in enumerate(emit_transpose(builder, rows)):
        emit_store(builder, output, I64(index * LANES), row)


@jit_inline
def _score_keys(
    queries: FloatPointer,  # [head_dim, LANES]
    head_dim: int,
    keys: FloatPointer,  # [key_count, stride]
    stride: int,
    key_count: int,
    scores: FloatPointer,  # output [key_count rounded up to TILE_ROWS, LANES]
) -> Vector:
    """Compute `keys @ queries`, and return each query's maximum. Padding repeats the last key."""
    maxima = splat(-np.inf)
    last_key = key_count - 1
    for key in range(0, key_count, TILE_ROWS):
        key_0 = offset_pointer(keys, key * stride)
        key_1 = offset_pointer(keys, min(key + 1, last_key) * stride)
        key_2 = offset_pointer(keys, min(key + 2, last_key) * stride)
        key_3 = offset_pointer(keys, min(key + 3, last_key) * stride)
        sums_0 = sums_1 = sums_2 = sums_3 = splat(0.0)
        for column in range(head_dim):
            query_column = load(queries, column * LANES)
            sums_0 = fma(key_0[column], query_column, sums_0)
            sums_1 = fma(key_1[column], query_column, sums_1)
            sums_2 = fma(key_2[column], query_column, sums_2)
            sums_3 = fma(key_3[column], query_column, sums_3)
        store(scores, key * LANES, sums_0)
        store(scores, (key + 1) * LANES, sums_1)
        store(scores, (key + 2) * LANES, sums_2)
        store(scores, (key + 3) * LANES, sums_3)
        maxima = maximum(maxima, maximum(maximum(sums_0, sums_1), maximum(sums_2, sums_3)))
    return maxima


@jit_inline
def _sum_weighted_values(
    weights: FloatPointer,  # [key_count, LANES], of which TILE_ROWS columns are read
    normalizers: FloatPointer,  # [TILE_ROWS], the inverse sums of `weights`
    values: FloatPointer,  # [key_count, stride], of which LANES columns are read
    stride: int,
    key_count: int,
    output: FloatPointer,  # [TILE_ROWS, output_stride]
    output_stride: int,
) -> None:
    sums_0 = sums_1 = sums_2 = sums_3 = splat(0.0)
    for key in range(key_count):
        value = load(values, key * stride)
        sums_0 = fma(weights[key * LANES], value, sums_0)
        sums_1 = fma(weights[key * LANES + 1], value, sums_1)
        sums_2 = fma(weights[key * LANES + 2], value, sums_2)
        sums_3 = fma(weights[key * LANES + 3], value, sums_3)
    store(output, 0, sums_0 * normalizers[0])
    store(output, output_stride, sums_1 * normalizers[1])
    store(output, 2 * output_stride, sums_2 * normalizers[2])
    store(output, 3 * output_stride, sums_3 * normalizers[3])


@jit_helper
def _attend_head(
    queries: FloatPointer,  # [query_count, stride], at most LANES rows
    query_count: int,
    keys: FloatPointer,  # [key_count, stride]
    values: FloatPointer,  # [key_count, stride]
    key_count: int,
    stride: int,
    head_dim: int,
    scale: float,
    scratch: FloatPointer,
    output: FloatPointer,  # [LANES, output_stride]
    output_stride: int,
) -> None:
    """Compute one head for a block of queries. It writes `head_dim` rounded up to LANES columns."""
    normalizers = scratch
    transposed_queries = offset_pointer(normalizers, LANES)
    scores = offset_pointer(transposed_queries, round_up(head_dim, LANES) * LANES)
    for column in range(0, head_dim, TRANSPOSED_SIZE):
        for lane in range(0, LANES, TRANSPOSED_SIZE):
            row = min(lane, query_count - 1)
            _transpose_square(
                offset_pointer(queries, row * stride + column),
                stride,
                query_count - row,
                offset_pointer(transposed_queries, column * LANES + lane),
            )
    maxima = _score_keys(transposed_queries, head_dim, keys, stride, key_count, scores)
    offsets = maxima * -scale
    sums = splat(0.0)
    for key in range(key_count):
        exponentials = exp(fma(load(scores, key * LANES), scale, offsets))
        store(scores, key * LANES, exponentials)
        sums += exponentials
    store(normalizers, 0, 1.0 / sums)
    for column in range(0, head_dim, LANES):
        for row in range(0, query_count, TILE_ROWS):
            _sum_weighted_values(
                offset_pointer(scores, row),
                offset_pointer(normalizers, row),
                offset_pointer(values, column),
                stride,
                key_count,
                offset_pointer(output, row * output_stride + column),
                output_stride,
            )


@kernel
def attend_packed(
    part_index: int,
    part_count: int,
    row_count: int,
    projected: FloatPointer,  # [row_count, projected_stride]: queries, keys and values
    projected_stride: int,
    head_count: int,
    head_dim: int,
    scale_bits: int,
    query_starts: IntPointer,  # [sequences + 1]
    scratch: FloatPointer,  # [part_count, at least `count_scratch_floats`]
    scratch_stride: int,
    padded_width: int,
    smoothing_scales: FloatPointer,  # [padded_width]
    output: BytePointer,  # [row_count, padded_width]
    output_scales: FloatPointer,  # [row_count]
) -> None:
    """Attend from each row to all rows of its sequence, and quantize the result."""
    row, end_row = partition_range(row_count, part_index, part_count)
    width = head_count * head_dim
    float_stride = padded_width + LANES
    float_rows = offset_pointer(scratch, part_index * scratch_stride)  # [LANES, float_stride]
    sequence = 0
    while row < end_row:
        while query_starts[sequence + 1] <= row:
            sequence += 1
        start = np.int64(query_starts[sequence])
        end = np.int64(query_starts[sequence + 1])
        query_count = min(LANES, min(end, end_row) - row)
        # In this order, the next head overwrites the surplus columns of a head.
        for column in range(0, width, head_dim):
            keys = offset_pointer(projected, start * projected_stride + width + column)
            _attend_head(
                offset_pointer(projected, row * projected_stride + column),
                query_count,
                keys,
                offset_pointer(keys, width),
                end - start,
                projected_stride,
                head_dim,
                bitcast_to_float(scale_bits),
                offset_pointer(float_rows, LANES * float_stride),
                offset_pointer(float_rows, column),
                float_stride,
            )
        for index in range(query_count):
            output_scales[row + index] = quantize_row(
                offset_pointer(float_rows, index * float_stride),
                padded_width,
                smoothing_scales,
                offset_pointer(output, (row + index) * padded_width),
                ZERO_POINT,
            )
        row += query_count
