"""Additive (Bahdanau) attention without padding, for int8 inference and for training.

The score of a key is `tanh(query + key) @ score_vector`.
"""

from typing import Any

import numpy as np

from tulkur.ops.interface import Floats, Ints
from tulkur.utils.jit import jit_function, jit_helper
from tulkur.utils.simd import (
    LANES,
    FloatPointer,
    IntPointer,
    Vector,
    exp,
    fma,
    get_data_pointer,
    load,
    minimum,
    offset_pointer,
    reduce_sum,
    softmax,
    splat,
    store,
)


@jit_helper
def tanh(value: Vector) -> Vector:
    """Return the hyperbolic tangent of each lane."""
    return 1.0 - 2.0 / (1.0 + exp(minimum(value + value, 60.0)))


@jit_helper
def attend_row(
    query: Any,  # [key_width]
    score_vector: FloatPointer,  # [key_width], zero in the padding
    key_width: int,
    keys: Any,  # [slots, keys_stride]
    keys_stride: int,
    values: Any,  # [slots, values_stride]
    values_stride: int,
    value_width: int,
    slots: IntPointer,  # [key_count]
    key_count: int,
    probabilities: FloatPointer,  # output [key_count rounded up to 16]
    output: Any,  # [value_width]
) -> None:
    """Compute the attention probabilities and the context vector of one query."""
    for key in range(key_count):
        sums = splat(0.0)
        key_row = offset_pointer(keys, slots[key] * keys_stride)
        for column in range(0, key_width, LANES):
            hidden = tanh(load(query, column) + load(key_row, column))
            sums = fma(hidden, load(score_vector, column), sums)
        probabilities[key] = reduce_sum(sums)
    softmax(probabilities, key_count)
    for column in range(0, value_width, LANES):
        sums = splat(0.0)
        for key in range(key_count):
            sums = fma(probabilities[key], load(values, slots[key] * values_stride + column), sums)
        store(output, column, sums)


@jit_function
def run_forward(
    queries: Floats,  # [rows, key_width]
    keys: Floats,  # [slots, key_width]
    values: Floats,  # [slots, value_width]
    score_vector: Floats,  # [key_width]
    key_slots: Ints,  # [at least rows, max key count]
    key_counts: Ints,  # [at least rows]
    probabilities: Floats,  # output [rows, max key count rounded up to 16]
    output: Floats,  # [rows, value_width]
) -> None:
    """Compute the forward pass of one time step in training. Widths are multiples of 16."""
    key_width = keys.shape[1]
    value_width = values.shape[1]
    for row in range(len(queries)):
        attend_row(
            get_data_pointer(queries[row]),
            get_data_pointer(score_vector),
            key_width,
            get_data_pointer(keys),
            key_width,
            get_data_pointer(values),
            value_width,
            value_width,
            get_data_pointer(key_slots[row]),
            np.int64(key_counts[row]),
            get_data_pointer(probabilities[row]),
            get_data_pointer(output[row]),
        )


@jit_function
def run_backward(
    queries: Floats,
    keys: Floats,
    values: Floats,
    score_vector: Floats,
    key_slots: Ints,
    key_counts: Ints,
    probabilities: Floats,
    grad_output: Floats,
    grad_probabilities: Floats,  # from guided alignment; the gradient via the values is added
    grad_queries: Floats,  # this and the next three are accumulated into
    grad_keys: Floats,
    grad_values: Floats,
    grad_score_vector: Floats,
) -> None:
    """Compute the backward pass of `run_forward`, with the same shapes.

    The tanh is recomputed, because saving it would take memory for every query-key pair.
    """
    for row in range(len(queries)):
        query = get_data_pointer(queries[row])
        grad_query = get_data_pointer(grad_queries[row])
        grad_context = get_data_pointer(grad_output[row])
        mean_gradient = 0.0  # of the probabilities, weighted by them
        for key in range(key_counts[row]):
            value = get_data_pointer(values[key_slots[row, key]])
            grad_value = get_data_pointer(grad_values[key_slots[row, key]])
            sums = splat(0.0)
            for column in range(0, values.shape[1], LANES):
                sums = fma(load(grad_context, column), load(value, column), sums)
                accumulated = fma(
                    probabilities[row, key], load(grad_context, column), load(grad_value, column)
                )
                store(grad_value, column, accumulated)
            grad_probabilities[row, key] += reduce_sum(sums)
            mean_gradient += probabilities[row, key] * grad_probabilities[row, key]
        for key in range(key_counts[row]):
            grad_score = np.float32(
                probabilities[row, key] * (grad_probabilities[row, key] - mean_gradient)
            )
            key_row = get_data_pointer(keys[key_slots[row, key]])
            grad_key = get_data_pointer(grad_keys[key_slots[row, key]])
            vector = get_data_pointer(score_vector)
            grad_vector = get_data_pointer(grad_score_vector)
            for column in range(0, keys.shape[1], LANES):
                hidden = tanh(load(query, column) + load(key_row, column))
                store(grad_vector, column, fma(hidden, grad_score, load(grad_vector, column)))
                gradient = (1.0 - hidden * hidden) * load(vector, column) * grad_score
                store(grad_query, column, load(grad_query, column) + gradient)
                store(grad_key, column, load(grad_key, column) + gradient)
