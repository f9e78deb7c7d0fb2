"""Scaled dot-product attention over a paged float16 KV cache.

A cache row holds one token's keys [head_count, head_dim], then its values in the same shape.

Scores are held as [head groups, keys, GROUP_HEADS], so one vector has four keys of four heads. The
cache is then read row by row, and short sequences and narrow heads still fill the vectors. If the
head count is not a multiple of four, the last group repeats the last head.

The values are processed in *strips* of 16 columns. If head_dim is not a multiple of 16, a head's
last strip overlaps the next head: the query is zero there, and that head overwrites the output.
"""

from functools import partial
from itertools import batched, product
from typing import Any

import numpy as np
from llvmlite import ir

from tulkur.ops.cpu.cpu_features import GEMM_ISA
from tulkur.ops.cpu.gemm import prefetch_bytes
from tulkur.ops.cpu.lanes import (
    emit_clamped_index,
    emit_concatenation,
    emit_horizontal_sums,
)
from tulkur.ops.cpu.quantize import ZERO_POINT, quantize_row
from tulkur.ops.cpu.tape import kernel
from tulkur.ops.interface import Attention, Floats, Ints
from tulkur.utils.jit import cgutils, jit_helper, jit_inline
from tulkur.utils.simd import (
    I32,
    I64,
    LANES,
    BytePointer,
    FloatPointer,
    HalfPointer,
    IntPointer,
    bitcast_to_float,
    emit_fma,
    emit_lane_reduction,
    emit_load,
    emit_maximum,
    exp,
    float32x16,
    fma,
    instruction,
    is_not_null,
    load,
    mask_tail,
    maximum,
    minimum,
    offset_pointer,
    partition_range,
    round_up,
    splat,
    store,
)

FLOAT16_MAX = 65504.0
FLOAT16_BYTES = 2
GROUP_HEADS = 4
VECTOR_KEYS = LANES // GROUP_HEADS
MASKED_SCORE = -1e30
STRIPS_PER_PASS = 4
# The dot products use this many lanes, and as many accumulators, which must all fit in registers.
DOT_LANES = max(8, GEMM_ISA.lanes)

# Indices in the array of `build_descriptor`, which ends with the strips [strips, STRIP_FIELDS].
HEAD_COUNT, HEAD_DIM, IS_CAUSAL, ALIGNMENT_HEADS, STRIP_COUNT, FIRST_STRIP = range(6)
STRIP_HEAD, STRIP_COLUMN = range(2)
STRIP_FIELDS = 2


def build_descriptor(attention: Attention) -> Ints:
    """Return the constants of an attention layer, as the int32 array that `attend` reads."""
    strips = [
        (head, head * attention.head_width + column)
        for head in range(attention.heads)
        for column in range(0, attention.head_width, LANES)
    ]
    strips += [strips[-1]] * (-len(strips) % STRIPS_PER_PASS)
    descriptor = np.empty(FIRST_STRIP + STRIP_FIELDS * len(strips), np.int32)
    descriptor[HEAD_COUNT] = attention.heads
    descriptor[HEAD_DIM] = attention.head_width
    descriptor[IS_CAUSAL] = attention.causal
    descriptor[ALIGNMENT_HEADS] = attention.reported
    descriptor[STRIP_COUNT] = len(strips)
    descriptor[FIRST_STRIP:] = np.ravel(strips)
    return descriptor


def count_scratch_floats(attention: Attention, key_capacity: int) -> int:
    """Return the scratch space that `attend` needs for padded queries and probabilities."""
    padded_head_count = round_up(attention.heads, GROUP_HEADS)
    return padded_head_count * (round_up(attention.head_width, LANES) + key_capacity)


@kernel
def write_kv_cache(
    part_index: int,
    part_count: int,
    row_count: int,
    projected: FloatPointer,  # [row_count, projected_stride]
    projected_stride: int,
    first_column: int,
    width: int,
    slots: IntPointer,  # [row_count]
    cache: HalfPointer,  # [slots, cache_stride]
    cache_stride: int,
) -> None:
    """Copy `width` columns of each row to its cache slot, clamped to the float16 range."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    for row in range(first_row, end_row):
        for column in range(0, width, LANES):
            value = load(projected, row * projected_stride + first_column + column)
            value = maximum(minimum(value, FLOAT16_MAX), -FLOAT16_MAX)
            store(cache, slots[row] * cache_stride + column, value)


@jit_inline
def locate_score(head: int, key: int, key_capacity: int) -> int:
    """Return the index of (`head`, `key`) in an array [head groups, key_capacity, GROUP_HEADS]."""
    return (head // GROUP_HEADS * key_capacity + key) * GROUP_HEADS + head % GROUP_HEADS


def arrange_by_head_group(values: Floats) -> Floats:
    """Rearrange `values` [keys, heads] as flat [head groups, keys, GROUP_HEADS], zero-padded."""
    key_count, head_count = values.shape
    padded = np.pad(values, ((0, 0), (0, -head_count % GROUP_HEADS)))
    return padded.reshape(key_count, -1, GROUP_HEADS).transpose(1, 0, 2).ravel()


@instruction(float32x16)
def _score_keys(
    builder: Any,
    queries: Any,  # [heads, head_dim rounded up to 16]
    head_dim: Any,
    head_count: Any,  # the number of heads that remain, which may exceed GROUP_HEADS
    keys: Any,
    key_offsets: Any,  # [VECTOR_KEYS], into `keys`
) -> Any:
    """Return the dot products [VECTOR_KEYS, GROUP_HEADS] of each head's query and keys."""
    float_type = ir.VectorType(ir.FloatType(), DOT_LANES)
    half_type = ir.VectorType(ir.HalfType(), DOT_LANES)
    query_stride = builder.and_(builder.add(head_dim, I64(LANES - 1)), I64(-LANES))
    heads = [emit_clamped_index(builder, head, head_count) for head in range(GROUP_HEADS)]
    head_queries = [builder.gep(queries, [builder.mul(head, query_stride)]) for head in heads]
    head_keys = [builder.gep(keys, [builder.mul(head, head_dim)]) for head in heads]
    offsets = [
        builder.zext(emit_load(builder, key_offsets, I64(key), I32), I64)
        for key in range(VECTOR_KEYS)
    ]
    parts = []
    for pass_offsets in batched(offsets, DOT_LANES // GROUP_HEADS, strict=True):
        accumulators = [
            cgutils.alloca_once_value(builder, float_type(0.0)) for _ in range(DOT_LANES)
        ]
        with cgutils.for_range_slice(builder, I64(0), head_dim, I64(DOT_LANES)) as (column, _):
            query_parts = [emit_load(builder, query, column, float_type) for query in head_queries]
            pairs = product(pass_offsets, range(GROUP_HEADS))
            for (offset, head), accumulator in zip(pairs, accumulators, strict=True):
                key_part = emit_load(
                    builder, head_keys[head], builder.add(offset, column), half_type
                )
                key_part = builder.fpext(key_part, float_type)
                sums = emit_fma(builder, query_parts[head], key_part, builder.load(accumulator))
                builder.store(sums, accumulator)
        parts.append(emit_horizontal_sums(builder, list(map(builder.load, accumulators))))
    return emit_concatenation(builder, parts)


@instruction(float32x16)
def _sum_over_keys(builder: Any, value: Any) -> Any:
    """Return, in each lane of [VECTOR_KEYS, GROUP_HEADS], the sum for its head."""
    return emit_lane_reduction(builder, value, builder.fadd, (8, 4))


@instruction(float32x16)
def _max_over_keys(builder: Any, value: Any) -> Any:
    """Return, in each lane of [VECTOR_KEYS, GROUP_HEADS], the maximum for its head."""
    return emit_lane_reduction(builder, value, partial(emit_maximum, builder), (8, 4))


@jit_helper
def _normalize_scores(scores: FloatPointer, key_count: int) -> None:
    """Apply softmax in place along the keys of `scores` [key_count, GROUP_HEADS].

    The rest of the last vector must hold MASKED_SCORE.
    """
    score_count = key_count * GROUP_HEADS
    maxima = load(scores, 0)
    for index in range(LANES, score_count, LANES):
        maxima = maximum(maxima, load(scores, index))
    maxima = _max_over_keys(maxima)
    sums = splat(0.0)
    for index in range(0, score_count, LANES):
        exponentials = exp(load(scores, index) - maxima)
        store(scores, index, exponentials)
        sums += exponentials
    inverse_sums = 1.0 / _sum_over_keys(sums)
    for index in range(0, score_count, LANES):
        store(scores, index, load(scores, index) * inverse_sums)


@jit_helper
def _sum_weighted_values(
    probabilities: FloatPointer,  # [head groups, key_capacity, GROUP_HEADS]
    key_capacity: int,
    values: HalfPointer,
    key_offsets: IntPointer,  # [key_count], into `values`
    key_count: int,
    strips: IntPointer,  # [STRIPS_PER_PASS, STRIP_FIELDS]
    output: FloatPointer,  # [head_count * head_dim]
) -> None:
    """Compute four strips of the output together, to hide the latency of the additions."""
    start_0 = locate_score(strips[STRIP_HEAD], 0, key_capacity)
    start_1 = locate_score(strips[STRIP_FIELDS + STRIP_HEAD], 0, key_capacity)
    start_2 = locate_score(strips[2 * STRIP_FIELDS + STRIP_HEAD], 0, key_capacity)
    start_3 = locate_score(strips[3 * STRIP_FIELDS + STRIP_HEAD], 0, key_capacity)
    column_0 = strips[STRIP_COLUMN]
    column_1 = strips[STRIP_FIELDS + STRIP_COLUMN]
    column_2 = strips[2 * STRIP_FIELDS + STRIP_COLUMN]
    column_3 = strips[3 * STRIP_FIELDS + STRIP_COLUMN]
    sums_0 = sums_1 = sums_2 = sums_3 = splat(0.0)
    for key in range(key_count):
        weights = offset_pointer(probabilities, key * GROUP_HEADS)
        value_row = offset_pointer(values, key_offsets[key])
        sums_0 = fma(weights[start_0], load(value_row, column_0), sums_0)
        sums_1 = fma(weights[start_1], load(value_row, column_1), sums_1)
        sums_2 = fma(weights[start_2], load(value_row, column_2), sums_2)
        sums_3 = fma(weights[start_3], load(value_row, column_3), sums_3)
    store(output, column_0, sums_0)
    store(output, column_1, sums_1)
    store(output, column_2, sums_2)
    store(output, column_3, sums_3)


@kernel
def attend(
    part_index: int,
    part_count: int,
    row_count: int,
    projected: FloatPointer,  # [row_count, projected_stride], with the queries first
    projected_stride: int,
    descriptor: IntPointer,  # from `build_descriptor`
    scale_bits: int,
    # Optional [head groups, 2 * key_capacity, GROUP_HEADS], by key position - query position
    # + key_capacity.
    relative_bias: FloatPointer,
    query_starts: IntPointer,  # this and the next three are the `AttentionMetadata`
    key_slots: IntPointer,
    key_slots_stride: int,
    key_counts: IntPointer,
    cache: HalfPointer,  # [slots, cache_stride]
    cache_stride: int,
    key_capacity: int,  # a multiple of 16 that exceeds every key count
    attention_weights: FloatPointer,  # optional output [row_count, key_capacity]
    offset_scratch: IntPointer,  # [part_count, key_capacity]
    scratch: FloatPointer,  # [part_count, padded_width + LANES + `count_scratch_floats`]
    scratch_stride: int,
    padded_width: int,
    smoothing_scales: FloatPointer,  # [padded_width]
    output: BytePointer,  # [row_count, padded_width]
    output_scales: FloatPointer,  # [row_count]
) -> None:
    """Compute multi-head attention for each query row, and quantize the result.

    `attention_weights` receives the mean probabilities of the first ALIGNMENT_HEADS heads.
    """
    first_row, end_row = partition_range(row_count, part_index, part_count)
    head_count = descriptor[HEAD_COUNT]
    head_dim = descriptor[HEAD_DIM]
    is_causal = descriptor[IS_CAUSAL]
    alignment_heads = descriptor[ALIGNMENT_HEADS]
    strip_count = descriptor[STRIP_COUNT]
    float_row = offset_pointer(scratch, part_index * scratch_stride)
    key_offsets = offset_pointer(offset_scratch, part_index * key_capacity)
    query_stride = round_up(head_dim, LANES)
    padded_queries = offset_pointer(float_row, padded_width + LANES)  # [head_count, query_stride]
    probabilities = offset_pointer(padded_queries, head_count * query_stride)
    values = offset_pointer(cache, head_count * head_dim)
    cache_row_bytes = 2 * head_count * head_dim * FLOAT16_BYTES
    scale = bitcast_to_float(scale_bits)
    group = 0
    for row in range(first_row, end_row):
        while query_starts[group + 1] <= row:
            group += 1
        key_count = int(np.int64(key_counts[group]))
        prefetched_count = 0
        if row == first_row or row == query_starts[group]:
            for key in range(round_up(key_count, VECTOR_KEYS)):  # the padding repeats the last key
                slot = key_slots[group * key_slots_stride + min(key, key_count - 1)]
                key_offsets[key] = slot * cache_stride
            prefetched_count = key_count
        query_position = key_count - (query_starts[group + 1] - row)
        if is_causal:
            key_count = query_position + 1
        queries = offset_pointer(projected, row * projected_stride)
        if head_dim % LANES:
            for head in range(head_count):
                for column in range(0, head_dim, LANES):
                    strip = load(queries, head * head_dim + column)
                    strip = mask_tail(strip, head_dim - column, 0.0)
                    store(padded_queries, head * query_stride + column, strip)
            queries = padded_queries
        for key in range(0, key_count, VECTOR_KEYS):
            for upcoming in range(key + VECTOR_KEYS, min(key + 2 * VECTOR_KEYS, prefetched_count)):
                prefetch_bytes(offset_pointer(cache, key_offsets[upcoming]), cache_row_bytes)
            for head in range(0, head_count, GROUP_HEADS):
                scores = scale * _score_keys(
                    offset_pointer(queries, head * query_stride),
                    head_dim,
                    head_count - head,
                    offset_pointer(cache, head * head_dim),
                    offset_pointer(key_offsets, key),
                )
                if is_not_null(relative_bias):
                    distance = key - query_position + key_capacity
                    scores += load(relative_bias, locate_score(head, distance, 2 * key_capacity))
                scores = mask_tail(scores, (key_count - key) * GROUP_HEADS, MASKED_SCORE)
                store(probabilities, locate_score(head, key, key_capacity), scores)
        for head in range(0, head_count, GROUP_HEADS):
            _normalize_scores(offset_pointer(probabilities, head * key_capacity), key_count)
        if alignment_heads and is_not_null(attention_weights):
            for key in range(key_capacity):
                mean = 0.0
                for head in range(alignment_heads if key < key_count else 0):
                    mean += probabilities[locate_score(head, key, key_capacity)] / alignment_heads
                attention_weights[row * key_capacity + key] = mean
        for strip in range(0, strip_count, STRIPS_PER_PASS):
            strips = offset_pointer(descriptor, FIRST_STRIP + STRIP_FIELDS * strip)
            _sum_weighted_values(
                probabilities, key_capacity, values, key_offsets, key_count, strips, float_row
            )
        output_row = offset_pointer(output, row * padded_width)
        output_scales[row] = quantize_row(
            float_row, padded_width, smoothing_scales, output_row, ZERO_POINT
        )
