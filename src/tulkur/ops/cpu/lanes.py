"""Emitters of operations across the lanes of vectors of any width."""

from itertools import batched
from typing import Any

from llvmlite import ir

from tulkur.utils.simd import emit_shuffle


def emit_horizontal_sums(builder: Any, vectors: list[Any]) -> Any:
    """Emit a vector whose lane i is the sum of `vectors[i]`, for as many vectors as lanes.

    It takes a third of the instructions of separate reductions.
    """
    lane_count = len(vectors)
    add = builder.add if isinstance(vectors[0].type.element, ir.IntType) else builder.fadd
    distance = 1
    while len(vectors) > 1:
        if distance < 4:  # pairwise sums within 128 bits, which is one instruction on x86 and ARM
            pattern = (0, 2, lane_count, lane_count + 2)
            lanes = [start + lane for start in range(0, lane_count, 4) for lane in pattern]
            partner_lanes = [lane + 1 for lane in lanes]
        else:
            lanes = [lane + lane_count if lane & distance else lane for lane in range(lane_count)]
            partner_lanes = [lane ^ distance for lane in lanes]
        vectors = [
            add(emit_shuffle(builder, a, b, lanes), emit_shuffle(builder, a, b, partner_lanes))
            for a, b in batched(vectors, 2, strict=True)
        ]
        distance *= 2
    return vectors[0]


def emit_concatenation(builder: Any, vectors: list[Any]) -> Any:
    """Emit the concatenation of `vectors`, whose number must be a power of two."""
    while len(vectors) > 1:
        vectors = [
            emit_shuffle(builder, a, b, range(2 * a.type.count))
            for a, b in batched(vectors, 2, strict=True)
        ]
    return vectors[0]


def emit_clamped_index(builder: Any, index: int, count: Any) -> Any:
    """Emit min(`index`, `count` - 1), so that surplus lanes repeat the last of `count` elements."""
    last_index = builder.sub(count, count.type(1))
    is_valid = builder.icmp_signed("<", count.type(index), count)
    return builder.select(is_valid, count.type(index), last_index)
