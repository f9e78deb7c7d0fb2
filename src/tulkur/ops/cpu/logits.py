"""The output projection, fused with an online softmax and a running top-k.

Logits are computed for one block of the vocabulary at a time, so they never leave the CPU cache.
Each block stores its maximum logit and its sum of exponentials. `merge_blocks` combines these in a
fixed order, so the result does not depend on how the blocks were divided among threads.
"""

import numpy as np

from tulkur.ops.cpu.gemm import multiply_panels
from tulkur.ops.cpu.tape import kernel
from tulkur.utils.jit import jit_inline
from tulkur.utils.simd import (
    LANES,
    BytePointer,
    FloatPointer,
    IntPointer,
    compare_greater,
    count_trailing_zeros,
    exp,
    fma,
    insert_ranked,
    is_not_null,
    load,
    mask_tail,
    maximum,
    offset_pointer,
    partition_range,
    reduce_max,
    reduce_sum,
    round_up,
    splat,
)

BLOCK_TOKENS = 256
BLOCK_ROWS = 192
LOGITS_STRIDE = BLOCK_TOKENS + LANES
EMPTY_SCORE = -1e29  # an unfilled top-k entry; above PADDING_LOGIT, so padding never enters a list

# The second axis of `block_statistics` [row_count, STATISTIC_COUNT, block_count].
BLOCK_MAX, BLOCK_EXP_SUM = range(2)
STATISTIC_COUNT = 2


@jit_inline
def count_blocks(out_features: int) -> int:
    """Return the number of vocabulary blocks. Callable from Python and from kernels."""
    return round_up(out_features, BLOCK_TOKENS) // BLOCK_TOKENS


@kernel
def score_blocks(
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
    out_features: int,  # the padded vocabulary size
    scratch: FloatPointer,  # [part_count, BLOCK_ROWS, LOGITS_STRIDE]
    block_statistics: FloatPointer,  # output [row_count, STATISTIC_COUNT, block_count]
    top_k_list_count: IntPointer,  # output [1]: receives `part_count`
    k: int,
    suppressed_mask: BytePointer,  # [out_features]: tokens that are excluded from the top k
    top_scores: FloatPointer,  # output [part_count, row_count, k]
    top_ids: IntPointer,  # output [part_count, row_count, k]
    target_ids: IntPointer,  # optional [row_count]
    output: FloatPointer,  # [row_count] with `target_ids`, otherwise [row_count, out_features]
) -> None:
    """Compute the logits and softmax statistics of this part's vocabulary blocks.

    If `k` is not 0, keep the part's top-k logits for each row. Otherwise write to `output` the
    logits of `target_ids`, or all logits if that is null.
    """
    block_count = count_blocks(out_features)
    first_block, end_block = partition_range(block_count, part_index, part_count)
    block_logits = offset_pointer(scratch, part_index * BLOCK_ROWS * LOGITS_STRIDE)
    top_k_list_count[0] = part_count
    for index in range(part_index * row_count * k, (part_index + 1) * row_count * k):
        top_scores[index] = EMPTY_SCORE
        top_ids[index] = 0
    for block in range(first_block, end_block):
        first_token = block * BLOCK_TOKENS
        token_count = min(BLOCK_TOKENS, out_features - first_token)
        for first_row in range(0, row_count, BLOCK_ROWS):
            block_row_count = min(BLOCK_ROWS, row_count - first_row)
            multiply_panels(
                block_row_count,
                offset_pointer(inputs, first_row * in_features),
                offset_pointer(input_scales, first_row),
                in_features,
                weights,
                weight_scales,
                compensation,
                bias,
                first_token,
                first_token + token_count,
                block_logits,
                LOGITS_STRIDE,
            )
            for row in range(first_row, first_row + block_row_count):
                logits = offset_pointer(block_logits, (row - first_row) * LOGITS_STRIDE)
                even_maxima = odd_maxima = load(logits, 0)  # two chains hide the latency
                for column in range(0, token_count, 2 * LANES):
                    even_maxima = maximum(even_maxima, load(logits, column))
                    odd_maxima = maximum(odd_maxima, load(logits, column + LANES))
                max_logit = reduce_max(maximum(even_maxima, odd_maxima))
                exp_sums = splat(0.0)
                for column in range(0, token_count, LANES):
                    exp_sums += exp(load(logits, column) - max_logit)
                max_index = (STATISTIC_COUNT * row + BLOCK_MAX) * block_count + block
                sum_index = (STATISTIC_COUNT * row + BLOCK_EXP_SUM) * block_count + block
                block_statistics[max_index] = max_logit
                block_statistics[sum_index] = reduce_sum(exp_sums)
                if k:
                    scores = offset_pointer(top_scores, (part_index * row_count + row) * k)
                    ids = offset_pointer(top_ids, (part_index * row_count + row) * k)
                    scanned_count = token_count if max_logit > scores[k - 1] else 0
                    for first_column in range(0, scanned_count, LANES):
                        candidate_mask = compare_greater(load(logits, first_column), scores[k - 1])
                        while candidate_mask:
                            column = first_column + count_trailing_zeros(candidate_mask)
                            candidate_mask &= candidate_mask - 1
                            token = first_token + column
                            if logits[column] > scores[k - 1] and not suppressed_mask[token]:
                                insert_ranked(scores, ids, k, logits[column], token)
                elif not is_not_null(target_ids):
                    for column in range(token_count):
                        output[row * out_features + first_token + column] = logits[column]
                elif first_token <= target_ids[row] < first_token + token_count:
                    output[row] = logits[target_ids[row] - first_token]


@kernel
def merge_blocks(
    part_index: int,
    part_count: int,
    row_count: int,
    out_features: int,
    block_statistics: FloatPointer,  # [row_count, STATISTIC_COUNT, block_count]
    top_k_list_count: IntPointer,  # [1]
    k: int,
    top_scores: FloatPointer,  # [top_k_list_count, row_count, k]
    top_ids: IntPointer,  # [top_k_list_count, row_count, k]
    log_normalizers: FloatPointer,  # output [row_count]
) -> None:
    """Reduce the results of `score_blocks` to each row's logsumexp and top-k log-probabilities.

    The merged lists replace `top_scores[0]` and `top_ids[0]`.
    """
    block_count = count_blocks(out_features)
    first_row, end_row = partition_range(row_count, part_index, part_count)
    for row in range(first_row, end_row):
        maxima_start = (STATISTIC_COUNT * row + BLOCK_MAX) * block_count
        sums_start = (STATISTIC_COUNT * row + BLOCK_EXP_SUM) * block_count
        block_maxima = offset_pointer(block_statistics, maxima_start)
        block_sums = offset_pointer(block_statistics, sums_start)
        lane_maxima = splat(EMPTY_SCORE)
        exp_sums = splat(0.0)
        for block in range(0, block_count, LANES):
            maxima = mask_tail(load(block_maxima, block), block_count - block, EMPTY_SCORE)
            lane_maxima = maximum(lane_maxima, maxima)
        max_logit = reduce_max(lane_maxima)
        for block in range(0, block_count, LANES):
            valid_count = block_count - block
            rescaling = mask_tail(exp(load(block_maxima, block) - max_logit), valid_count, 0.0)
            sums = mask_tail(load(block_sums, block), valid_count, 0.0)
            exp_sums = fma(rescaling, sums, exp_sums)
        log_normalizers[row] = max_logit + np.log(reduce_sum(exp_sums))
        scores = offset_pointer(top_scores, row * k)
        ids = offset_pointer(top_ids, row * k)
        for list_index in range(1, top_k_list_count[0]):
            list_row = list_index * row_count + row
            for index in range(list_row * k, (list_row + 1) * k):
                if top_scores[index] > scores[k - 1]:
                    insert_ranked(scores, ids, k, top_scores[index], top_ids[index])
        for rank in range(k):
            is_filled = scores[rank] > EMPTY_SCORE / 2
            scores[rank] = scores[rank] - log_normalizers[row] if is_filled else -np.inf
