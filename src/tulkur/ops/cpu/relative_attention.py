"""Self-attention with relative position representations (Shaw et al. 2018).

The KV cache has the layout that `attention.py` describes. Only a network with these
representations imports this module, so no other one waits for its compilation.
"""

import numpy as np

from tulkur.ops.cpu.tape import kernel
from tulkur.utils.simd import (
    LANES,
    FloatPointer,
    HalfPointer,
    IntPointer,
    bitcast_to_float,
    fma,
    load,
    mask_tail,
    offset_pointer,
    partition_range,
    reduce_sum,
    softmax,
    splat,
    store,
)


@kernel
def attend_relatively(
    part_index: int,
    part_count: int,
    row_count: int,
    projected: FloatPointer,  # [row_count, projected_stride], with the queries first
    projected_stride: int,
    head_count: int,
    head_dim: int,
    is_causal: int,
    scale_bits: int,
    max_distance: int,
    relative_keys: FloatPointer,  # [2 * max_distance + 1, head_dim], and LANES of padding
    relative_values: FloatPointer,  # likewise
    query_starts: IntPointer,  # this and the next three are the `AttentionMetadata`
    key_slots: IntPointer,
    key_slots_stride: int,
    key_counts: IntPointer,
    cache: HalfPointer,  # [slots, cache_stride]
    cache_stride: int,
    key_capacity: int,  # a multiple of LANES that exceeds every key count
    scratch: FloatPointer,  # [part_count, key_capacity + LANES]
    output: FloatPointer,  # [row_count, output_stride]
    output_stride: int,
) -> None:
    """Compute multi-head attention in which each key and value has its offset's vector added."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    probabilities = offset_pointer(scratch, part_index * (key_capacity + LANES))
    output_strip = offset_pointer(probabilities, key_capacity)
    width = head_count * head_dim
    scale = bitcast_to_float(scale_bits)
    group = 0
    for row in range(first_row, end_row):
        while query_starts[group + 1] <= row:
            group += 1
        slots = offset_pointer(key_slots, group * key_slots_stride)
        key_count = int(np.int64(key_counts[group]))
        query_position = key_count - (query_starts[group + 1] - row)
        if is_causal:
            key_count = query_position + 1
        for head_column in range(0, width, head_dim):
            query = offset_pointer(projected, row * projected_stride + head_column)
            for key in range(key_count):
                table_row = min(max(key - query_position, -max_distance), max_distance)
                table_offset = (table_row + max_distance) * head_dim
                cache_offset = slots[key] * cache_stride + head_column
                products = splat(0.0)
                for column in range(0, head_dim, LANES):
                    strip = load(cache, cache_offset + column)
                    strip += load(relative_keys, table_offset + column)
                    products += mask_tail(load(query, column) * strip, head_dim - column, 0.0)
                probabilities[key] = reduce_sum(products) * scale
            softmax(probabilities, key_count)
            for column in range(0, head_dim, LANES):
                sums = splat(0.0)
                for key in range(key_count):
                    table_row = min(max(key - query_position, -max_distance), max_distance)
                    strip = load(cache, slots[key] * cache_stride + width + head_column + column)
                    strip += load(relative_values, (table_row + max_distance) * head_dim + column)
                    sums = fma(probabilities[key], strip, sums)
                store(output_strip, 0, sums)
                for lane in range(min(LANES, head_dim - column)):
                    output[row * output_stride + head_column + column + lane] = output_strip[lane]
        for column in range(width, output_stride):
            output[row * output_stride + column] = 0.0
