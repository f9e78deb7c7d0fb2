"""Fused training kernels: dropout, swish, residual addition with normalization, cross-entropy.

Widths are multiples of 16. The kernels compute in float32. The inputs and outputs of matrix
multiplications may be bfloat16, passed as uint16 arrays.
"""

from typing import Any

import numpy as np

from tulkur.ops.interface import Floats, Ints
from tulkur.utils.jit import jit_function, jit_helper
from tulkur.utils.simd import (
    LANES,
    FloatPointer,
    Vector,
    exp,
    fma,
    generate_uniform,
    get_data_pointer,
    keep_alive,
    load,
    mask_tail,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    select_greater,
    splat,
    store,
)

# The columns of the statistics that `add_norm_forward` saves for the backward pass.
MEAN, INVERSE_STD = range(2)
STATISTIC_COUNT = 2
MAX_EXPONENT = 60.0  # keeps a sigmoid clear of overflow and of slow subnormals


@jit_helper
def _generate_dropout_mask(seed: int, index: int, rate: float) -> Vector:
    """Return 0 or 1 / (1 - rate) for 16 elements. The backward pass regenerates the same mask."""
    return select_greater(generate_uniform(seed, index), rate, 1 / (1 - rate), 0.0)


@jit_function
def apply_dropout(values: Floats, rate: float, seed: int, output: Floats) -> None:
    """Write `values` times a mask, which depends only on `seed` and the index, to `output`."""
    for index in range(0, values.size, LANES):
        value = load(get_data_pointer(values), index)
        store(get_data_pointer(output), index, value * _generate_dropout_mask(seed, index, rate))


@jit_function
def run_swish(
    inner: Floats,  # [rows, width], or if gated [rows, 2 * width]: the gates and then the values
    output: Floats,  # [rows, width]
    grad_inner: Floats,  # like `inner`, or empty
) -> None:
    """Write swish(gates) * values to `output`, if `grad_inner` is empty.

    Otherwise, take the gradient of the result as `output`, and write `grad_inner`.
    """
    row_count, width = output.shape
    is_gated = inner.shape[1] > width
    inner_data = get_data_pointer(inner)
    output_data = get_data_pointer(output)
    grad_inner_data = get_data_pointer(grad_inner)
    for row in range(row_count):
        for column in range(0, width, LANES):
            index = row * inner.shape[1] + column
            gate = load(inner_data, index)
            value = load(inner_data, index + width) if is_gated else splat(1.0)
            sigmoid = 1.0 / (1.0 + exp(minimum(0.0 - gate, MAX_EXPONENT)))
            swish = gate * sigmoid
            if not grad_inner.size:
                store(output_data, row * width + column, swish * value)
                continue
            gradient = load(output_data, row * width + column)
            store(grad_inner_data, index, gradient * value * fma(swish, 1.0 - sigmoid, sigmoid))
            if is_gated:
                store(grad_inner_data, index + width, gradient * swish)


@jit_function
def add_norm_forward(
    residual: Floats,  # [rows, width]
    update: Floats,  # [rows, width]
    dropout_rate: float,
    seed: int,
    gain: Floats,  # [width]
    bias: Floats,  # [width]
    subtract_mean: bool,  # layer norm if set, otherwise RMS norm
    epsilon: float,
    summed: Floats,  # output [rows, width]
    normalized: Floats,  # output [rows, width]
    statistics: Floats,  # output [rows, STATISTIC_COUNT]
) -> None:
    """Compute `summed = residual + dropout(update)` and `normalized = norm(summed)`."""
    row_count, width = residual.shape
    residual_data = get_data_pointer(residual)
    update_data = get_data_pointer(update)
    gain_data = get_data_pointer(gain)
    bias_data = get_data_pointer(bias)
    summed_data = get_data_pointer(summed)
    normalized_data = get_data_pointer(normalized)
    for row in range(row_count):
        row_start = row * width
        lane_sums = splat(0.0)
        square_sums = splat(0.0)
        for index in range(row_start, row_start + width, LANES):
            mask = _generate_dropout_mask(seed, index, dropout_rate)
            value = fma(load(update_data, index), mask, load(residual_data, index))
            store(summed_data, index, value)
            lane_sums += value
        mean = reduce_sum(lane_sums) / width if subtract_mean else 0.0
        for index in range(row_start, row_start + width, LANES):
            value = load(summed_data, index) - mean
            square_sums = fma(value, value, square_sums)
        inverse_std = 1 / np.sqrt(reduce_sum(square_sums) / width + epsilon)
        statistics[row, MEAN] = mean
        statistics[row, INVERSE_STD] = inverse_std
        for column in range(0, width, LANES):
            standardized = (load(summed_data, row_start + column) - mean) * inverse_std
            value = fma(standardized, load(gain_data, column), load(bias_data, column))
            store(normalized_data, row_start + column, value)


@jit_function
def add_norm_backward(
    grad_summed: Floats,  # empty if nothing read `summed`
    grad_normalized: Floats,
    summed: Floats,
    statistics: Floats,
    gain: Floats,
    subtract_mean: bool,
    dropout_rate: float,
    seed: int,
    grad_residual: Floats,  # output
    grad_update: Floats,  # output
    grad_gain: Floats,  # accumulated into
    grad_bias: Floats,  # accumulated into
) -> None:
    """Compute the backward pass of `add_norm_forward`, with the same shapes."""
    row_count, width = summed.shape
    summed_data = get_data_pointer(summed)
    gain_data = get_data_pointer(gain)
    grad_normalized_data = get_data_pointer(grad_normalized)
    grad_gain_data = get_data_pointer(grad_gain)
    grad_bias_data = get_data_pointer(grad_bias)
    for row in range(row_count):
        row_start = row * width
        mean = statistics[row, MEAN]
        inverse_std = statistics[row, INVERSE_STD]
        gradient_sums = splat(0.0)
        product_sums = splat(0.0)
        for column in range(0, width, LANES):
            standardized = (load(summed_data, row_start + column) - mean) * inverse_std
            gradient = load(grad_normalized_data, row_start + column)
            store(grad_gain_data, column, fma(gradient, standardized, load(grad_gain_data, column)))
            store(grad_bias_data, column, gradient + load(grad_bias_data, column))
            gradient *= load(gain_data, column)
            gradient_sums += gradient
            product_sums = fma(gradient, standardized, product_sums)
        mean_gradient = reduce_sum(gradient_sums) / width if subtract_mean else 0.0
        mean_product = reduce_sum(product_sums) / width
        for index in range(row_start, row_start + width, LANES):
            standardized = (load(summed_data, index) - mean) * inverse_std
            gradient = load(grad_normalized_data, index) * load(gain_data, index - row_start)
            gradient = (gradient - fma(standardized, mean_product, mean_gradient)) * inverse_std
            if grad_summed.size:
                gradient += load(get_data_pointer(grad_summed), index)
            store(get_data_pointer(grad_residual), index, gradient)
            mask = _generate_dropout_mask(seed, index, dropout_rate)
            store(get_data_pointer(grad_update), index, gradient * mask)


@jit_helper
def _compute_softmax_terms(
    logits: Any, bias: Floats, scores: FloatPointer, exponentials: FloatPointer
) -> tuple[float, float]:
    """Write `scores = logits + bias` and `exponentials = exp(scores - max(scores))`.

    Return logsumexp(scores) and 1 / sum(exponentials).
    """
    lane_maxima = splat(-1e30)
    exp_sums = splat(0.0)
    for column in range(0, len(bias), LANES):
        value = load(logits, column) + load(get_data_pointer(bias), column)
        store(scores, column, value)
        lane_maxima = maximum(lane_maxima, value)
    max_score = reduce_max(lane_maxima)
    for column in range(0, len(bias), LANES):
        value = exp(load(scores, column) - max_score)
        store(exponentials, column, value)
        exp_sums += value
    return max_score + np.log(reduce_sum(exp_sums)), 1 / reduce_sum(exp_sums)


@jit_function
def compute_cross_entropy(
    logits: Floats,  # [passes, rows, vocab_size rounded up to 16]; replaced by its gradient
    bias: Floats,  # [vocab_size rounded up to 16], -1e30 in the padding
    vocab_size: int,
    target_ids: Ints,  # [rows]
    token_weights: Floats,  # [rows]
    label_smoothing: float,
    r_drop: float,  # the weight of the symmetric KL divergence between two passes
    grad_bias: Floats,  # accumulated into
) -> float:
    """Return the weighted sum of label-smoothed cross-entropy and the R-Drop loss.

    Overwrites `logits` with their gradient, and adds the bias gradient to `grad_bias`.
    """
    pass_count, row_count, width = logits.shape
    all_scores, all_exponentials = np.empty((2, pass_count, width), np.float32)
    weighted_one_hot = np.zeros(width, np.float32)
    log_normalizers = np.empty(2)
    inverse_sums = np.empty(2)
    grad_bias_data = get_data_pointer(grad_bias)
    loss = 0.0
    for row in range(row_count):
        weight = token_weights[row]
        target_id = target_ids[row]
        for pass_index in range(pass_count):
            log_normalizers[pass_index], inverse_sums[pass_index] = _compute_softmax_terms(
                get_data_pointer(logits[pass_index, row]),
                bias,
                get_data_pointer(all_scores[pass_index]),
                get_data_pointer(all_exponentials[pass_index]),
            )
        for pass_index in range(pass_count):
            other_index = pass_count - 1 - pass_index
            scores = get_data_pointer(all_scores[pass_index])
            exponentials = get_data_pointer(all_exponentials[pass_index])
            other_scores = get_data_pointer(all_scores[other_index])
            other_exponentials = get_data_pointer(all_exponentials[other_index])
            probability_scale = inverse_sums[pass_index] * weight
            other_probability_scale = inverse_sums[other_index] * weight * r_drop
            score_sums = splat(0.0)
            divergence_sums = splat(0.0)
            for column in range(0, width, LANES):
                score_sums += mask_tail(load(scores, column), vocab_size - column, 0.0)
                if r_drop:
                    difference = load(scores, column) - load(other_scores, column)
                    divergence_sums = fma(load(exponentials, column), difference, divergence_sums)
            # The KL divergence without its normalizers, which cancel between the two passes.
            divergence = reduce_sum(divergence_sums) * inverse_sums[pass_index]
            target_term = (1 - label_smoothing) * scores[target_id]
            loss += weight * (log_normalizers[pass_index] - target_term + r_drop * divergence)
            loss -= weight * label_smoothing * reduce_sum(score_sums) / vocab_size

            grad_logits = get_data_pointer(logits[pass_index, row])
            smoothing_gradient = -weight * label_smoothing / vocab_size
            weighted_one_hot[target_id] = weight * (1 - label_smoothing)
            base_factor = 1 + r_drop * (1 - divergence)
            for column in range(0, width, LANES):
                gradient = smoothing_gradient - load(get_data_pointer(weighted_one_hot), column)
                factor = splat(base_factor)
                if r_drop:
                    factor = fma(load(scores, column) - load(other_scores, column), r_drop, factor)
                    gradient -= load(other_exponentials, column) * other_probability_scale
                gradient = fma(load(exponentials, column) * probability_scale, factor, gradient)
                store(grad_logits, column, gradient)
                store(grad_bias_data, column, load(grad_bias_data, column) + gradient)
        weighted_one_hot[target_id] = 0
    keep_alive(all_scores, all_exponentials, weighted_one_hot)
    return loss
