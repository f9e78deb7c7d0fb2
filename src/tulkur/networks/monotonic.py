"""Hard monotonic attention (Aharoni and Goldberg 2017).

The decoder attends to one source position, the pointer. A step token in the output advances the
pointer by one position.
"""

from collections.abc import Sequence

import numpy as np

from tulkur.ops.interface import AttentionMetadata, Ints


def insert_step_tokens(source: Ints, target: Ints, step_token: int) -> tuple[Ints, Ints]:
    """Insert into `target` the step tokens that move the pointer over `source`.

    A token of the longest common subsequence is emitted while the pointer is on it. Any other token
    is emitted while the pointer is on the first source token that has not been copied.

    Returns:
        The ids with step tokens, and for each id an index into `target`: that of the token itself,
        or of the token that the step precedes.
    """
    from rapidfuzz.distance import Indel

    pointers = np.full(len(target), len(source) - 1)
    for block in Indel.opcodes(source[:-1].tolist(), target[:-1].tolist()):
        offsets = np.arange(block.dest_end - block.dest_start) if block.tag == "equal" else 0
        pointers[block.dest_start : block.dest_end] = block.src_start + offsets
    step_counts = np.diff(pointers, prepend=0)
    target_indices = np.repeat(np.arange(len(target), dtype=np.int32), step_counts + 1)
    is_target_token = np.diff(target_indices, append=len(target)) > 0
    ids = np.where(is_target_token, target[target_indices], np.int32(step_token))
    return ids, target_indices


def count_steps(input_ids: Ints, sequence_starts: Sequence[int] | Ints, step_token: int) -> Ints:
    """Return the inclusive running count [rows] of step tokens within each packed sequence."""
    cumulative_counts = np.concatenate([[0], np.cumsum(input_ids == step_token)])
    counts_before = np.repeat(cumulative_counts[sequence_starts[:-1]], np.diff(sequence_starts))
    return (cumulative_counts[1:] - counts_before).astype(np.int32)


def build_pointer_metadata(metadata: AttentionMetadata, pointers: Ints) -> AttentionMetadata:
    """Return metadata with one group for each row, whose last key is at `pointers[row]`."""
    groups = np.repeat(np.arange(len(metadata.key_counts)), np.diff(metadata.query_starts))
    key_counts = np.minimum(pointers + 1, metadata.key_counts[groups]).astype(np.int32)
    query_starts = np.arange(len(pointers) + 1, dtype=np.int32)
    key_slots = metadata.key_slots[groups]
    return AttentionMetadata(query_starts, key_slots, key_counts, metadata.new_slots)
