"""Triton kernels for the backward pass and the loss. `d_x` is the gradient of `x`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from tulkur.ops.triton.kernels import (
    KEY_BLOCK,
    compute_bias_offsets,
    compute_dropout_scale,
    compute_scores,
    load_tile,
    standardize_rows,
    store_tile,
)

BLOCK_SIZE = constexpr(2048)


@triton.jit(do_not_specialize=["size", "call_index"])
def fill_dropout_mask(mask: tensor, size: int, seed: tensor, call_index: int, rate: float) -> None:
    """Fill `mask` [size] with 0 and 1 / (1 - rate)."""
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    tl.store(mask + offsets, compute_dropout_scale(offsets, seed, call_index, rate), offsets < size)


@triton.jit(do_not_specialize=["row_count", "call_index"])
def add_norm_backward(
    summed: tensor,  # this and the next five are [rows, width]
    d_summed: tensor,  # or None
    d_normalized: tensor,  # or None
    d_operand: tensor,  # or None
    d_residual: tensor,
    d_update: tensor,  # or None
    gain: tensor,  # [width]
    partial_sums: tensor,  # [programs, 2, width]: of the gradients of the gain and the bias
    seed: tensor,
    call_index: int,
    rate: float,
    row_count: int,
    epsilon: float,
    subtract_mean: constexpr,
    width: constexpr,
    block_size: constexpr,
    tile_rows: constexpr,
) -> None:
    """Write the gradients of `kernels.add_norm` to `d_residual`, `d_update` and `partial_sums`."""
    columns = tl.arange(0, block_size)
    gains = tl.load(gain + columns, columns < width, 0.0)
    d_gain = tl.zeros([tile_rows, block_size], tl.float32)
    d_bias = tl.zeros([tile_rows, block_size], tl.float32)
    for row_start in range(tl.program_id(0) * tile_rows, row_count, tl.num_programs(0) * tile_rows):
        rows = row_start + tl.arange(0, tile_rows)
        inputs = load_tile(summed, rows, rows < row_count, width, columns, width)
        values, inverse_std = standardize_rows(inputs, columns, width, epsilon, subtract_mean)
        d_values = tl.zeros([tile_rows, block_size], tl.float32)
        if d_operand is not None:
            d_values += load_tile(d_operand, rows, rows < row_count, width, columns, width)
        if d_normalized is not None:
            d_values += load_tile(d_normalized, rows, rows < row_count, width, columns, width)
        d_gain = d_gain + d_values * values
        d_bias = d_bias + d_values
        d_values = d_values * gains
        d_inputs = d_values - values * (tl.sum(d_values * values, 1)[:, None] / width)
        if subtract_mean:
            d_inputs -= tl.sum(d_values, 1)[:, None] / width
        d_inputs *= inverse_std
        if d_summed is not None:
            d_inputs += load_tile(d_summed, rows, rows < row_count, width, columns, width)
        store_tile(d_residual, rows, rows < row_count, width, columns, width, d_inputs)
        if d_update is not None:
            if seed is not None:
                d_inputs *= compute_dropout_scale(
                    rows[:, None] * width + columns, seed, call_index, rate
                )
            store_tile(d_update, rows, rows < row_count, width, columns, width, d_inputs)
    program_sums = partial_sums + tl.program_id(0) * 2 * width + columns
    tl.store(program_sums, tl.sum(d_gain, 0), columns < width)
    tl.store(program_sums + width, tl.sum(d_bias, 0), columns < width)


@triton.jit
def attend_backward(
    queries: tensor,
    query_stride: int,
    cache: tensor,
    cache_stride: int,
    output: tensor,
    logsumexp: tensor,
    d_output: tensor,  # each of these four gradients has the layout of its tensor
    d_queries: tensor,
    d_cache: tensor,
    d_bias: tensor,
    query_starts: tensor,
    key_starts: tensor,
    key_counts: tensor,
    key_slots: tensor,
    bias: tensor,
    buckets: tensor,
    max_distance: int,
    scale: float,
    head_count: constexpr,
    head_dim: constexpr,
    block_size: constexpr,
    causal: constexpr,
) -> None:
    """Compute the gradients of `kernels.attend`. No two groups may share a key."""
    group = tl.program_id(0)
    head = tl.program_id(1)
    first_row = tl.load(query_starts + group)
    row_count = tl.load(query_starts + group + 1) - first_row
    group_slots = key_slots + tl.load(key_starts + group)
    key_count = tl.load(key_counts + group)
    columns = tl.arange(0, block_size)
    width = head_count * head_dim
    head_offset = head * head_dim
    queries = queries + head_offset
    cache = cache + head_offset
    output = output + head_offset
    d_queries = d_queries + head_offset
    d_cache = d_cache + head_offset
    d_output = d_output + head_offset
    for key_start in range(0, key_count, KEY_BLOCK):
        positions = key_start + tl.arange(0, KEY_BLOCK)
        slots = tl.load(group_slots + positions, positions < key_count, 0)
        key = load_tile(cache, slots, positions < key_count, cache_stride, columns, head_dim)
        value = load_tile(
            cache + width, slots, positions < key_count, cache_stride, columns, head_dim
        )
        d_key = tl.zeros([KEY_BLOCK, block_size], tl.float32)
        d_value = tl.zeros([KEY_BLOCK, block_size], tl.float32)
        for row_start in range(0, row_count, KEY_BLOCK):
            rows = row_start + tl.arange(0, KEY_BLOCK)
            row_mask = rows < row_count
            distances = positions - (key_count - row_count + rows)[:, None]
            query = load_tile(queries, first_row + rows, row_mask, query_stride, columns, head_dim)
            context = load_tile(output, first_row + rows, row_mask, width, columns, head_dim)
            d_context = load_tile(d_output, first_row + rows, row_mask, width, columns, head_dim)
            scores = compute_scores(
                query,
                key,
                positions < key_count,
                distances,
                bias,
                buckets,
                max_distance,
                scale,
                causal,
            )
            normalizer = tl.load(
                logsumexp + (first_row + rows) * head_count + head, row_mask, float("inf")
            )
            weights = tl.exp(scores - normalizer[:, None])
            mean_d_weight = tl.sum(d_context.to(tl.float32) * context.to(tl.float32), 1)[:, None]
            d_weights = tl.dot(d_context, tl.trans(value), input_precision="ieee")
            d_scores = weights * (d_weights - mean_d_weight)
            if d_bias is not None:
                bias_offsets = compute_bias_offsets(buckets, max_distance, distances)
                tl.atomic_add(d_bias + bias_offsets, d_scores, weights > 0, sem="relaxed")
            d_dots = (d_scores * scale).to(key.dtype)
            d_value += tl.dot(tl.trans(weights.to(key.dtype)), d_context, input_precision="ieee")
            d_key += tl.dot(tl.trans(d_dots), query, input_precision="ieee")
            d_query = tl.dot(d_dots, key, input_precision="ieee")
            d_query += load_tile(
                d_queries,
                first_row + rows,
                row_mask & (key_start > 0),
                query_stride,
                columns,
                head_dim,
            )
            store_tile(
                d_queries, first_row + rows, row_mask, query_stride, columns, head_dim, d_query
            )
        store_tile(d_cache, slots, positions < key_count, cache_stride, columns, head_dim, d_key)
        store_tile(
            d_cache + width, slots, positions < key_count, cache_stride, columns, head_dim, d_value
        )
        tl.debug_barrier()  # the next key tile adds to the `d_queries` that other threads stored


@triton.jit
def _reduce_logits(
    row: tensor, other_row: tensor, vocab_size: constexpr, stride: constexpr, paired: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Return the log-sum-exp of `row`, its mean, and E[row - other_row] under softmax(row)."""
    max_logit = tl.full([], -float("inf"), tl.float32)
    exp_sums = tl.zeros([BLOCK_SIZE], tl.float32)
    logit_sums = tl.zeros([BLOCK_SIZE], tl.float32)
    gap_sums = tl.zeros([BLOCK_SIZE], tl.float32)
    for start in range(0, stride, BLOCK_SIZE):
        ids = start + tl.arange(0, BLOCK_SIZE)
        values = tl.load(row + ids, ids < stride, -float("inf")).to(tl.float32)
        new_max_logit = tl.maximum(max_logit, tl.max(values))
        weights = tl.exp(values - new_max_logit)
        rescale = tl.exp(max_logit - new_max_logit)
        max_logit = new_max_logit
        exp_sums = exp_sums * rescale + weights
        logit_sums += tl.where(ids < vocab_size, values, 0.0)
        if paired:
            other_values = tl.load(other_row + ids, ids < stride, 0.0).to(tl.float32)
            gap_sums = gap_sums * rescale + tl.where(
                ids < vocab_size, weights * (values - other_values), 0.0
            )
    return (
        max_logit + tl.log(tl.sum(exp_sums)),
        tl.sum(logit_sums) / vocab_size,
        tl.sum(gap_sums) / tl.sum(exp_sums),
    )


@triton.jit(do_not_specialize=["targets", "token_weights", "losses"])
def compute_cross_entropy(
    logits: tensor,  # [2 if paired else 1, rows, stride], overwritten with their gradients
    targets: tensor,  # [rows]
    token_weights: tensor,  # [rows]
    losses: tensor,  # [rows]
    smoothing: float,
    r_drop: float,
    vocab_size: constexpr,
    stride: constexpr,
    paired: constexpr,
) -> None:
    """Compute the weighted losses of `TrainingOps.loss_gradient`. A program handles one row.

    Names that end in 2 belong to the second copy of the row in R-Drop.
    """
    row_index = tl.program_id(0).to(tl.int64)
    row = logits + row_index * stride
    row2 = logits + (row_index + tl.num_programs(0)) * stride
    target = tl.load(targets + row_index)
    weight = tl.load(token_weights + row_index)
    normalizer, mean, expected_gap = _reduce_logits(row, row2, vocab_size, stride, paired)
    loss = normalizer - (1 - smoothing) * tl.load(row + target).to(tl.float32) - smoothing * mean
    if paired:
        normalizer2, mean, expected_gap2 = _reduce_logits(row2, row, vocab_size, stride, paired)
        loss += normalizer2 - (1 - smoothing) * tl.load(row2 + target).to(tl.float32)
        loss += r_drop * (expected_gap + expected_gap2) - smoothing * mean
    tl.store(losses + row_index, weight * loss)
    tl.debug_barrier()
    for start in range(0, stride, BLOCK_SIZE):
        ids = start + tl.arange(0, BLOCK_SIZE)
        values = tl.load(row + ids, ids < stride, 0.0).to(tl.float32)
        probs = tl.exp(values - normalizer)
        target_probs = smoothing / vocab_size + tl.where(ids == target, 1 - smoothing, 0.0)
        gradient = probs - target_probs
        if paired:
            values2 = tl.load(row2 + ids, ids < stride, 0.0).to(tl.float32)
            probs2 = tl.exp(values2 - normalizer2)
            gaps = values - values2
            gradient += r_drop * (probs * (gaps - expected_gap + 1) - probs2)
            gradient2 = (
                probs2 - target_probs + r_drop * (probs2 * (1 - gaps - expected_gap2) - probs)
            )
            tl.store(row2 + ids, tl.where(ids < vocab_size, weight * gradient2, 0.0), ids < stride)
        tl.store(row + ids, tl.where(ids < vocab_size, weight * gradient, 0.0), ids < stride)
