"""The fused multi-head attention kernel for training, over packed sequences without padding.

`head_dim` is a multiple of 16. Activations and their gradients are float32, or bfloat16 passed as
uint16. Probabilities and scratch matrices are float32.
"""

from typing import Any

import numpy as np

from tulkur.ops.cpu.training_gemm_kernel import REGISTER_LANES, transpose_square
from tulkur.ops.interface import Floats, Ints
from tulkur.utils.jit import jit_function, jit_helper
from tulkur.utils.simd import (
    LANES,
    FloatPointer,
    fma,
    get_data_pointer,
    keep_alive,
    load,
    offset_pointer,
    reduce_sum,
    round_up,
    softmax,
    splat,
    store,
)


@jit_helper
def _matmul(
    shape: tuple[int, int, int],  # (rows, inner size, columns)
    left: tuple[FloatPointer, int, int],  # (pointer, row stride, inner stride)
    right: tuple[Any, int],  # (pointer, row stride)
    output: tuple[Any, int],  # (pointer, row stride)
    scale: float,
) -> None:
    """Compute `output = scale * left @ right` for small matrices, in tiles of 4 by 16.

    Exchanging the two strides of `left` transposes it.
    """
    row_count, inner_size, column_count = shape
    left_data, left_row_stride, left_inner_stride = left
    right_data, right_stride = right
    output_data, output_stride = output
    for row_0 in range(0, row_count, 4):
        # The last tile repeats the last row.
        row_1 = min(row_0 + 1, row_count - 1)
        row_2 = min(row_0 + 2, row_count - 1)
        row_3 = min(row_0 + 3, row_count - 1)
        for column in range(0, column_count, LANES):
            sums_0 = sums_1 = sums_2 = sums_3 = splat(0.0)
            for inner in range(inner_size):
                left_column = offset_pointer(left_data, inner * left_inner_stride)
                right_row = load(right_data, inner * right_stride + column)
                sums_0 = fma(left_column[row_0 * left_row_stride], right_row, sums_0)
                sums_1 = fma(left_column[row_1 * left_row_stride], right_row, sums_1)
                sums_2 = fma(left_column[row_2 * left_row_stride], right_row, sums_2)
                sums_3 = fma(left_column[row_3 * left_row_stride], right_row, sums_3)
            store(output_data, row_0 * output_stride + column, sums_0 * scale)
            store(output_data, row_1 * output_stride + column, sums_1 * scale)
            store(output_data, row_2 * output_stride + column, sums_2 * scale)
            store(output_data, row_3 * output_stride + column, sums_3 * scale)


@jit_helper
def _copy_as_float32(
    output: FloatPointer, source: Any, source_stride: int, row_count: int, width: int
) -> None:
    """Copy one head's columns into a contiguous float32 matrix [row_count, width]."""
    for row in range(row_count):
        for column in range(0, width, LANES):
            store(output, row * width + column, load(source, row * source_stride + column))


@jit_helper
def _transpose(
    output: FloatPointer, output_stride: int, source: FloatPointer, row_count: int, width: int
) -> None:
    """Transpose `source` [row_count, width], whose row count is rounded up to a multiple of 8."""
    for row in range(0, row_count, REGISTER_LANES):
        for column in range(0, width, REGISTER_LANES):
            square = offset_pointer(source, row * width + column)
            destination = offset_pointer(output, column * output_stride + row)
            transpose_square(square, width, destination, output_stride)


@jit_helper
def _accumulate(output: FloatPointer, values: FloatPointer, count: int) -> None:
    for index in range(0, count, LANES):
        store(output, index, load(output, index) + load(values, index))


@jit_function
def run_attention(
    projected: Floats,  # [query rows, q_stride], with the queries in the first columns
    keys_values: Floats,  # [key rows, kv_stride], with the keys and values in the last columns
    relative_bias: Floats,  # [head_count, an odd number of relative positions around 0], or empty
    query_starts: Ints,  # [sequences + 1]
    key_counts: Ints,  # [sequences]
    head_count: int,
    scale: float,
    is_causal: bool,
    probabilities: Floats,  # flat: for each sequence and head, [queries, keys rounded up to 16]
    context: Floats,  # [query rows, head_count * head_dim]
    grad_projected: Floats,
    grad_keys_values: Floats,
    grad_relative_bias: Floats,  # accumulated into
) -> None:
    """Run the forward pass if the three gradient arrays are empty, otherwise the backward pass.

    The forward pass writes `probabilities` and `context`. The backward pass reads `probabilities`,
    and takes the gradient of the output as `context`. Comments write P for the probabilities, S for
    the scores, O for the output, and dX for the gradient of X.
    """
    width = context.shape[1]
    head_dim = width // head_count
    q_stride = projected.shape[1]
    kv_stride = keys_values.shape[1]
    max_length = max(key_counts.max(), np.diff(query_starts).max()) + LANES
    matrix_size = head_dim * max_length
    scratch = np.zeros(3 * matrix_size + max_length * max_length, np.float32)
    transposed = get_data_pointer(scratch)  # K.T or V.T: [head_dim, padded_count]
    key_copy = offset_pointer(transposed, matrix_size)  # K or V: [key_count, head_dim]
    query_copy = offset_pointer(key_copy, matrix_size)  # Q or dO: [query_count, head_dim]
    grad_scores = offset_pointer(query_copy, matrix_size)  # dS: [query_count, padded_count]
    head_probabilities = get_data_pointer(probabilities)  # P: [query_count, padded_count]
    # Numba would compile a separate specialization of `_matmul` for each literal 1.
    unit_scale = np.float64(1)
    unit_stride = np.int64(1)
    key_start = 0
    for sequence in range(len(key_counts)):
        query_start = int(np.int64(query_starts[sequence]))
        query_count = query_starts[sequence + 1] - query_start
        key_count = int(np.int64(key_counts[sequence]))
        padded_count = round_up(key_count, LANES)
        scores_shape = (query_count, head_dim, padded_count)
        queries_shape = (query_count, key_count, head_dim)
        keys_shape = (key_count, query_count, head_dim)
        for head in range(head_count):
            query_offset = query_start * q_stride + head * head_dim
            key_offset = key_start * kv_stride + head * head_dim + kv_stride - 2 * width
            queries = offset_pointer(get_data_pointer(projected), query_offset)
            keys = offset_pointer(get_data_pointer(keys_values), key_offset)
            values = offset_pointer(keys, width)
            output = offset_pointer(
                get_data_pointer(context), query_start * width + head * head_dim
            )
            bias_center = head * relative_bias.shape[1] + relative_bias.shape[1] // 2
            if not grad_projected.size:
                # P = softmax(scale * Q @ K.T + bias)
                _copy_as_float32(query_copy, queries, q_stride, query_count, head_dim)
                _copy_as_float32(key_copy, keys, kv_stride, key_count, head_dim)
                _transpose(transposed, padded_count, key_copy, key_count, head_dim)
                _matmul(
                    scores_shape,
                    (query_copy, head_dim, unit_stride),
                    (transposed, padded_count),
                    (head_probabilities, padded_count),
                    scale,
                )
                for row in range(query_count):
                    scores = offset_pointer(head_probabilities, row * padded_count)
                    visible_count = row + 1 if is_causal else key_count
                    if relative_bias.size:
                        bias = offset_pointer(get_data_pointer(relative_bias), bias_center - row)
                        _accumulate(scores, bias, padded_count)
                    softmax(scores, visible_count)
                    for column in range(round_up(visible_count, LANES), padded_count, LANES):
                        store(scores, column, 0.0)
                # O = P @ V
                _matmul(
                    queries_shape,
                    (head_probabilities, padded_count, unit_stride),
                    (values, kv_stride),
                    (output, width),
                    unit_scale,
                )
            else:
                grad_queries = offset_pointer(get_data_pointer(grad_projected), query_offset)
                grad_keys = offset_pointer(get_data_pointer(grad_keys_values), key_offset)
                grad_values = offset_pointer(grad_keys, width)
                # dV = P.T @ dO
                _copy_as_float32(query_copy, output, width, query_count, head_dim)
                _matmul(
                    keys_shape,
                    (head_probabilities, unit_stride, padded_count),
                    (query_copy, head_dim),
                    (grad_values, kv_stride),
                    unit_scale,
                )
                # dP = dO @ V.T
                _copy_as_float32(key_copy, values, kv_stride, key_count, head_dim)
                _transpose(transposed, padded_count, key_copy, key_count, head_dim)
                _matmul(
                    scores_shape,
                    (query_copy, head_dim, unit_stride),
                    (transposed, padded_count),
                    (grad_scores, padded_count),
                    unit_scale,
                )
                # dS = P * (dP - sum(P * dP)), in place of dP
                for row_start in range(0, query_count * padded_count, padded_count):
                    sums = splat(0.0)
                    for index in range(row_start, row_start + padded_count, LANES):
                        sums = fma(load(grad_scores, index), load(head_probabilities, index), sums)
                    mean_gradient = reduce_sum(sums)
                    for index in range(row_start, row_start + padded_count, LANES):
                        centered = load(grad_scores, index) - mean_gradient
                        store(grad_scores, index, centered * load(head_probabilities, index))
                for row in range(query_count if relative_bias.size else 0):
                    _accumulate(
                        offset_pointer(get_data_pointer(grad_relative_bias), bias_center - row),
                        offset_pointer(grad_scores, row * padded_count),
                        padded_count,
                    )
                # dQ = scale * dS @ K
                _matmul(
                    queries_shape,
                    (grad_scores, padded_count, unit_stride),
                    (keys, kv_stride),
                    (grad_queries, q_stride),
                    scale,
                )
                # dK = scale * dS.T @ Q
                _matmul(
                    keys_shape,
                    (grad_scores, unit_stride, padded_count),
                    (queries, q_stride),
                    (grad_keys, kv_stride),
                    scale,
                )
            head_probabilities = offset_pointer(head_probabilities, query_count * padded_count)
        key_start += key_count
    keep_alive(scratch)
