"""The block table of a paged KV cache whose pages, called slots, hold one token each."""

import numpy as np

from tulkur.ops.interface import Ints
from tulkur.utils.machine_code import native_function

EMPTY_INDICES = np.zeros(0, np.int32)
TABLE_GROWTH_COLUMNS = 16
MIN_FREE_SLOTS = 256


class KVSlotTable:
    """The cache slot of each position of each sequence.

    Hypotheses with a common prefix share slots. Slots that no sequence references are
    garbage-collected when the free list runs out.

    Attributes:
        table: [sequences, at least the maximum length], the slot of each position.
        counts: [sequences], the length of each sequence.
        capacity: The number of slots that the cache must have.
    """

    def __init__(self) -> None:
        self.capacity = 0
        self.clear()

    def clear(self) -> None:
        """Remove all sequences, and keep the capacity."""
        self.table = np.zeros((0, TABLE_GROWTH_COLUMNS), np.int32)
        self.counts = EMPTY_INDICES
        self.free_slots = np.arange(self.capacity, dtype=np.int32)

    def add_sequences(self, sequence_count: int) -> None:
        """Append `sequence_count` empty sequences."""
        new_rows = np.zeros((sequence_count, self.table.shape[1]), np.int32)
        self.table = np.concatenate([self.table, new_rows])
        self.counts = np.concatenate([self.counts, np.zeros(sequence_count, np.int32)])

    def select_sequences(self, sequence_indices: Ints) -> None:
        """Keep the sequences at `sequence_indices`, in that order. An index may repeat."""
        self.table = self.table.take(sequence_indices, 0)
        self.counts = self.counts.take(sequence_indices)

    def allocate_slots(self, sequence_indices: Ints, positions: Ints) -> Ints:
        """Assign a free slot to each (sequence, position) pair, and return the slots [rows].

        The positions of one sequence must be in ascending order.
        """
        slot_count = len(positions)
        if slot_count > len(self.free_slots):
            self._collect_garbage(slot_count)
        slots = self.free_slots[:slot_count]
        self.free_slots = self.free_slots[slot_count:]
        while length := _assign_slots(self.table, self.counts, sequence_indices, positions, slots):
            extra_columns = length + TABLE_GROWTH_COLUMNS - self.table.shape[1]
            padding = np.zeros((len(self.table), extra_columns), np.int32)
            self.table = np.concatenate([self.table, padding], axis=1)
        return slots

    def _collect_garbage(self, requested_count: int) -> None:
        """Rebuild the free list, and grow the capacity if too few slots would be free."""
        is_used = np.zeros(self.capacity, bool)
        is_valid_entry = np.arange(self.table.shape[1]) < self.counts[:, None]
        is_used[self.table[is_valid_entry]] = True
        required_capacity = int(is_used.sum()) * 5 // 4 + max(2 * requested_count, MIN_FREE_SLOTS)
        if required_capacity > self.capacity:
            self.capacity = required_capacity * 5 // 4
            is_used = np.pad(is_used, (0, self.capacity - len(is_used)))
        self.free_slots = np.flatnonzero(~is_used).astype(np.int32)


@native_function
def _assign_slots(
    table: Ints, counts: Ints, sequence_indices: Ints, positions: Ints, slots: Ints
) -> int:
    """Enter `slots` [rows] in `table` and return 0, or return the width that `table` lacks."""
    required_width = 0
    for position in positions:
        required_width = max(required_width, position + 1)
    if required_width > table.shape[1]:
        return required_width
    for row in range(len(slots)):
        table[sequence_indices[row], positions[row]] = slots[row]
        counts[sequence_indices[row]] = positions[row] + 1
    return 0
