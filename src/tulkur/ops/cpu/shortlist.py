"""The output projection for a list of tokens that differs from sentence to sentence.

A GEMM over the union of the lists would be mostly wasted, and a packed copy for each sentence would
be streamed from main memory in every step. So all sentences read one *token table*, which stays in
the processor's cache: for each token, its int8 weights and then a trailer with its other constants.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from tulkur.ops.cpu.cpu_features import GEMM_ISA
from tulkur.ops.cpu.gemm import I8_REGISTER, I32_REGISTER, emit_dot_accumulate, prefetch_bytes
from tulkur.ops.cpu.lanes import emit_clamped_index, emit_concatenation, emit_horizontal_sums
from tulkur.ops.cpu.logits import EMPTY_SCORE
from tulkur.ops.cpu.quantize import ZERO_POINT, PackedWeights, view_panels
from tulkur.ops.cpu.tape import kernel
from tulkur.utils.jit import cgutils, jit_helper
from tulkur.utils.simd import (
    F32_VECTOR,
    I32,
    I32_VECTOR,
    I64,
    LANES,
    BytePointer,
    FloatPointer,
    IntPointer,
    allocate_aligned,
    emit_fma,
    emit_load,
    exp,
    float32x16,
    instruction,
    load,
    mask_tail,
    maximum,
    offset_pointer,
    partition_range,
    reduce_max,
    reduce_sum,
    round_up,
    splat,
    store,
)

# The 4-byte words of a token's trailer.
COMPENSATION_WORD, SCALE_WORD, BIAS_WORD = range(3)
TRAILER_BYTES = 32


def build_token_table(weights: PackedWeights) -> np.ndarray:
    """Return the token table, flat int8 [out_features, in_features + TRAILER_BYTES]."""
    table = allocate_aligned(weights.out_features * (weights.in_features + TRAILER_BYTES), np.int8)
    rows = table.reshape(weights.out_features, -1)
    panels = view_panels(weights.values, weights.in_features)  # [panels, steps, PANEL_WIDTH]
    panel_count, step_count, panel_width = panels.shape
    words = rows.view(panels.dtype)
    words.reshape(panel_count, panel_width, -1)[:, :, :step_count] = panels.transpose(0, 2, 1)
    trailers = rows[:, weights.in_features :].view(np.int32)
    row_sums = view_token_weights(table, weights.in_features).sum(axis=1, dtype=np.int32)
    trailers[:, COMPENSATION_WORD] = -ZERO_POINT * row_sums
    trailers[:, SCALE_WORD] = weights.scales.view(np.int32)
    trailers[:, BIAS_WORD] = weights.bias.view(np.int32)
    return table


def view_token_weights(token_table: np.ndarray, in_features: int) -> np.ndarray:
    """View the weights of `token_table` as int8 [out_features, in_features]."""
    return token_table.reshape(-1, in_features + TRAILER_BYTES)[:, :in_features]


def _emit_dot_products(builder: Any, inputs: Any, in_features: Any, token_rows: list[Any]) -> Any:
    """Emit a register with the dot product of `inputs` and each of `token_rows` [lanes]."""
    accumulators = [cgutils.alloca_once_value(builder, I32_REGISTER(0)) for _ in token_rows]
    with cgutils.for_range_slice(builder, I64(0), in_features, I64(I8_REGISTER.count)) as (i, _):
        input_bytes = emit_load(builder, inputs, i, I32_REGISTER)
        for token_row, accumulator in zip(token_rows, accumulators, strict=True):
            weights = emit_load(builder, token_row, i, I32_REGISTER)
            sums = emit_dot_accumulate(builder, builder.load(accumulator), input_bytes, weights)
            builder.store(sums, accumulator)
    return emit_horizontal_sums(builder, [builder.load(pointer) for pointer in accumulators])


@instruction(float32x16)
def _score_16_tokens(
    builder: Any, inputs: Any, input_scale: Any, in_features: Any, table: Any, ids: Any, count: Any
) -> Any:
    """Return the logits of `ids[:16]`. The lanes from `count` on repeat the last token."""
    row_stride = builder.add(in_features, I64(TRAILER_BYTES))
    token_rows = []
    for lane in range(LANES):
        index = emit_clamped_index(builder, lane, count)
        token = builder.sext(emit_load(builder, ids, index, I32), I64)
        token_rows.append(builder.gep(table, [builder.mul(token, row_stride)]))

    def gather_trailer_word(word: int) -> Any:
        offset = builder.add(in_features, I64(4 * word))
        words = I32_VECTOR(ir.Undefined)
        for lane, token_row in enumerate(token_rows):
            value = emit_load(builder, token_row, offset, I32)
            words = builder.insert_element(words, value, I32(lane))
        return words

    parts = [
        _emit_dot_products(builder, inputs, in_features, token_rows[start : start + GEMM_ISA.lanes])
        for start in range(0, LANES, GEMM_ISA.lanes)
    ]
    sums = builder.add(emit_concatenation(builder, parts), gather_trailer_word(COMPENSATION_WORD))
    sums = builder.sitofp(sums, F32_VECTOR)
    scales = builder.bitcast(gather_trailer_word(SCALE_WORD), F32_VECTOR)
    biases = builder.bitcast(gather_trailer_word(BIAS_WORD), F32_VECTOR)
    return emit_fma(builder, builder.fmul(sums, input_scale), scales, biases)


@jit_helper
def score_tokens(
    row_count: int,
    inputs: BytePointer,  # [row_count, in_features]
    input_scales: FloatPointer,  # [row_count]
    in_features: int,
    token_table: BytePointer,
    ids: IntPointer,  # [token_count]
    token_count: int,
    output: FloatPointer,  # [row_count, output_stride]; written in whole vectors
    output_stride: int,
) -> None:
    """Compute the logits of `ids` for each row. They equal those of the GEMM."""
    row_stride = in_features + TRAILER_BYTES
    for column in range(0, token_count, LANES):
        for upcoming in range(column + LANES, min(column + 2 * LANES, token_count)):
            prefetch_bytes(offset_pointer(token_table, ids[upcoming] * row_stride), row_stride)
        for row in range(row_count):
            logits = _score_16_tokens(
                offset_pointer(inputs, row * in_features),
                input_scales[row],
                in_features,
                token_table,
                offset_pointer(ids, column),
                token_count - column,
            )
            store(output, row * output_stride + column, logits)


@jit_helper
def compute_logsumexp(logits: FloatPointer, count: int) -> float:
    """Return log(sum(exp(logits[:count])))."""
    lane_maxima = splat(EMPTY_SCORE)
    exp_sums = splat(0.0)
    for column in range(0, count, LANES):
        values = mask_tail(load(logits, column), count - column, EMPTY_SCORE)
        lane_maxima = maximum(lane_maxima, values)
    max_logit = reduce_max(lane_maxima)
    for column in range(0, count, LANES):
        exp_sums += mask_tail(exp(load(logits, column) - max_logit), count - column, 0.0)
    return max_logit + np.log(reduce_sum(exp_sums))


@kernel
def score_shortlist(
    part_index: int,
    part_count: int,
    row_count: int,
    inputs: BytePointer,  # [row_count, in_features]
    input_scales: FloatPointer,  # [row_count]
    in_features: int,
    token_table: BytePointer,
    list_indices: IntPointer,  # [row_count]
    list_ids: IntPointer,  # [lists, max_list_length]
    list_lengths: IntPointer,  # [lists]
    max_list_length: int,
    output: FloatPointer,  # [row_count, max_list_length rounded up to 16]
) -> None:
    """Compute each row's log-softmax over its shortlist, padded with -inf."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    output_stride = round_up(max_list_length, LANES)
    group_start = first_row
    while group_start < end_row:  # the hypotheses of one sentence share each read of the table
        list_index = list_indices[group_start]
        group_end = group_start + 1
        while group_end < end_row and list_indices[group_end] == list_index:
            group_end += 1
        score_tokens(
            group_end - group_start,
            offset_pointer(inputs, group_start * in_features),
            offset_pointer(input_scales, group_start),
            in_features,
            token_table,
            offset_pointer(list_ids, list_index * max_list_length),
            list_lengths[list_index],
            offset_pointer(output, group_start * output_stride),
            output_stride,
        )
        group_start = group_end
    for row in range(first_row, end_row):
        logits = offset_pointer(output, row * output_stride)
        length = list_lengths[list_indices[row]]
        log_normalizer = compute_logsumexp(logits, length)
        for column in range(0, output_stride, LANES):
            log_probabilities = load(logits, column) - log_normalizer
            store(logits, column, mask_tail(log_probabilities, length - column, -np.inf))
