"""Kernels for recurrent networks: gates, gather and scatter, scan steps, additive attention.

`query_starts`, `key_slots` and `key_counts` are the arrays of an `AttentionMetadata`.
"""

import numpy as np

from tulkur.ops.cpu.additive_attention import attend_row, tanh
from tulkur.ops.cpu.tape import kernel
from tulkur.utils.jit import jit_helper
from tulkur.utils.simd import (
    LANES,
    FloatPointer,
    IntPointer,
    Vector,
    exp,
    fma,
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

# The modes of `multiply_add`.
IDENTITY, RELU, SIGMOID, TANH, LERP = range(5)
ACTIVATION_MODES = {None: IDENTITY, "relu": RELU, "sigmoid": SIGMOID, "tanh": TANH}

# Indices in the int32 state of a scan. A jump on the tape reads the first two as one 64-bit word.
SCAN_ROW_COUNT = 0
SCAN_TIME_STEP = 2
SCAN_STATE_SIZE = 4


@jit_helper
def _sigmoid(value: Vector) -> Vector:
    return 1.0 / (1.0 + exp(minimum(value * -1.0, 60.0)))


@kernel
def multiply_add(
    part_index: int,
    part_count: int,
    row_count: int,
    mode: int,
    a: FloatPointer,  # [row_count, a_stride]; null stands for 0
    a_stride: int,
    b: FloatPointer,  # [row_count, b_stride]; null stands for 0
    b_stride: int,
    c: FloatPointer,  # [row_count, c_stride]; null stands for 1
    c_stride: int,
    width: int,
    output: FloatPointer,  # [row_count, output_stride]; zero after `width`
    output_stride: int,
) -> None:
    """Compute activation(a + b * c), or a + b * (c - a) if `mode` is LERP."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    for row in range(first_row, end_row):
        for column in range(0, width, LANES):
            value = load(a, row * a_stride + column) if is_not_null(a) else splat(0.0)
            if is_not_null(b):
                factor = load(c, row * c_stride + column) if is_not_null(c) else splat(1.0)
                factor = factor - value if mode == LERP else factor
                value = fma(load(b, row * b_stride + column), factor, value)
            if mode == RELU:
                value = maximum(value, 0.0)
            elif mode == SIGMOID:
                value = _sigmoid(value)
            elif mode == TANH:
                value = tanh(value)
            store(output, row * output_stride + column, mask_tail(value, width - column, 0.0))
        for column in range(round_up(width, LANES), output_stride, LANES):
            store(output, row * output_stride + column, 0.0)


@kernel
def copy_rows(
    part_index: int,
    part_count: int,
    row_count: int,
    source: FloatPointer,  # null stands for zeros
    source_stride: int,
    source_rows: IntPointer,  # optional gather indices [row_count]; a negative one skips the row
    width: int,
    output: FloatPointer,
    output_stride: int,
    output_rows: IntPointer,  # optional scatter indices [row_count]
    padded_width: int,  # the number of columns to write; those after `width` are set to zero
) -> None:
    """Compute `output[output_rows] = source[source_rows]`."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    for row in range(first_row, end_row):
        source_row = source_rows[row] if is_not_null(source_rows) else row
        output_row = output_rows[row] if is_not_null(output_rows) else row
        destination = offset_pointer(output, output_row * output_stride)
        if source_row >= 0:
            copied_width = width if is_not_null(source) else 0
            for column in range(0, copied_width, LANES):
                value = load(source, source_row * source_stride + column)
                store(destination, column, mask_tail(value, width - column, 0.0))
            for column in range(round_up(copied_width, LANES), padded_width, LANES):
                store(destination, column, 0.0)


@kernel
def plan_scan_step(
    part_index: int,
    part_count: int,
    row_count: int,
    query_starts: IntPointer,
    key_slots: IntPointer,
    key_slots_stride: int,
    key_counts: IntPointer,
    reverse: int,
    is_first_step: int,
    scan_state: IntPointer,  # [SCAN_STATE_SIZE]
    step_rows: IntPointer,  # output [active sequences]: the row that each one processes
    step_slots: IntPointer,  # output: the cache slot for the new state
    previous_slots: IntPointer,  # output: the cache slot of the previous state, or -1
) -> None:
    """Advance `scan_state` by one time step, and list the sequences that are active in it.

    The kernel is serial: record it with a cost of 0, so that it is never split into parts.
    """
    time_step = 0 if is_first_step else scan_state[SCAN_TIME_STEP] + 1
    active_count = 0
    group = 0
    while query_starts[group] < row_count:
        length = query_starts[group + 1] - query_starts[group]
        if time_step < length:
            query_index = length - 1 - time_step if reverse else time_step
            position = key_counts[group] - length + query_index
            previous_position = position + 1 if reverse else position - 1
            group_slots = offset_pointer(key_slots, group * key_slots_stride)
            step_rows[active_count] = query_starts[group] + query_index
            step_slots[active_count] = group_slots[position]
            has_previous = 0 <= previous_position < key_counts[group]
            previous_slots[active_count] = group_slots[previous_position] if has_previous else -1
            active_count += 1
        group += 1
    scan_state[SCAN_ROW_COUNT] = active_count
    scan_state[SCAN_TIME_STEP] = time_step


@kernel
def divide_by_count(
    part_index: int,
    part_count: int,
    row_count: int,
    query_starts: IntPointer,
    key_counts: IntPointer,
    reverse: int,
    sums: FloatPointer,  # [row_count, sums_stride]
    sums_stride: int,
) -> None:
    """Convert cumulative sums along each sequence to cumulative means, in place."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    group = 0
    for row in range(first_row, end_row):
        while query_starts[group + 1] <= row:
            group += 1
        later_row_count = query_starts[group + 1] - 1 - row
        term_count = later_row_count + 1 if reverse else key_counts[group] - later_row_count
        factor = np.float32(1) / np.float32(term_count)
        for index in range(row * sums_stride, (row + 1) * sums_stride, LANES):
            store(sums, index, load(sums, index) * factor)


@kernel
def find_boundary_slots(
    part_index: int,
    part_count: int,
    row_count: int,
    query_starts: IntPointer,
    key_slots: IntPointer,
    key_slots_stride: int,
    key_counts: IntPointer,
    use_last_key: int,
    slots: IntPointer,  # output [row_count]
) -> None:
    """Find the cache slot of each row's first or last key. Serial, like `plan_scan_step`."""
    group = 0
    for row in range(row_count):
        while query_starts[group + 1] <= row:
            group += 1
        position = key_counts[group] - 1 if use_last_key else 0
        slots[row] = key_slots[group * key_slots_stride + position]


@kernel
def attend_additively(
    part_index: int,
    part_count: int,
    row_count: int,
    step_rows: IntPointer,  # [row_count], from `plan_scan_step`
    queries: FloatPointer,  # [row_count, queries_stride]
    queries_stride: int,
    key_width: int,
    score_vector: FloatPointer,  # [key_width]
    query_starts: IntPointer,
    key_slots: IntPointer,
    key_slots_stride: int,
    key_counts: IntPointer,
    keys: FloatPointer,  # [slots, keys_stride]
    keys_stride: int,
    values: FloatPointer,  # [slots, values_stride]
    values_stride: int,
    key_capacity: int,
    attention_weights: FloatPointer,  # optional output [rows of the whole pass, key_capacity]
    scratch: FloatPointer,  # [part_count, key_capacity]
    output: FloatPointer,  # [row_count, output_stride]
    output_stride: int,
) -> None:
    """Compute additive attention for the rows of one scan step."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    probabilities = offset_pointer(scratch, part_index * key_capacity)
    group = 0
    for row in range(first_row, end_row):
        while query_starts[group + 1] <= step_rows[row]:
            group += 1
        key_count = np.int64(key_counts[group])
        attend_row(
            offset_pointer(queries, row * queries_stride),
            score_vector,
            key_width,
            keys,
            keys_stride,
            values,
            values_stride,
            output_stride,
            offset_pointer(key_slots, group * key_slots_stride),
            key_count,
            probabilities,
            offset_pointer(output, row * output_stride),
        )
        for key in range(key_count if is_not_null(attention_weights) else 0):
            attention_weights[step_rows[row] * key_capacity + key] = probabilities[key]
