"""Word and link counts, in one open-addressing hash table for each back-off level.

Counts are fixed-point integers, so their sums do not depend on the order of addition.
A table is int64 [slots, 2]. An entry's key is `source_key << 32 | target_key`, and 0 is empty.
"""

from typing import NamedTuple

import numpy as np

from tulkur.alignment.encoding import EncodedSide
from tulkur.utils.jit import jit_function, jit_helper

COUNT_SCALE = 256  # the fixed-point representation of a count of 1
KEY_MASK = 0xFFFFFFFF
# In place of one word's key, these select a marginal count of the other word.
OCCURRENCE_KEY = 2**31
LINK_TOTAL_KEY = 2**31 + 1
# The columns of a hash table.
KEY = 0
COUNT = 1
# The columns of `Links.cells`. The first two also index anything that has one item for each side.
SOURCE = 0
TARGET = 1
LINK_COUNT = 2


class Links(NamedTuple):
    """The soft links of consecutive sentence pairs, as sparse alignment matrices."""

    starts: np.ndarray  # int64 [pairs + 1]: each pair's range in `cells`
    cells: np.ndarray  # int16 [links, 3]: source position, target position, fixed-point count

    def select(self, mask: np.ndarray) -> Links:
        """Return the links for which `mask`, bool [links], is true."""
        selected_before = np.concatenate([[0], np.cumsum(mask)])
        return Links(selected_before[self.starts], self.cells[mask])


def concatenate_links(chunks: list[Links]) -> Links:
    """Join the links of one or more consecutive chunks of pairs."""
    starts = [np.zeros(1, np.int64)]
    cell_count = 0
    for chunk in chunks:
        starts.append(chunk.starts[1:] + cell_count)
        cell_count += len(chunk.cells)
    return Links(np.concatenate(starts), np.concatenate([chunk.cells for chunk in chunks]))


class Statistics(NamedTuple):
    """The parameters of the alignment model. A dimension of size 2 is (source, target)."""

    tables: tuple[np.ndarray, ...]  # one hash table for each back-off level
    token_counts: np.ndarray  # float64 [2]: the number of counted tokens
    frequent_keys: np.ndarray  # int64 [2, classes - 1]: words with their own jump distribution
    jump_probabilities: np.ndarray  # float32 [2, classes, JUMP_BUCKET_COUNT], by the side jumped in


@jit_helper
def _find_slot(table: np.ndarray, key: int) -> int:
    """Return the slot that holds `key`, or the empty slot for it, by linear probing."""
    slot_mask = len(table) - 1
    slot = (key * -0x61C8864680B583EB >> 33) & slot_mask
    while table[slot, KEY] != key and table[slot, KEY] != 0:
        slot = (slot + 1) & slot_mask
    return slot


@jit_helper
def get_count(table: np.ndarray, source_key: int, target_key: int) -> int:
    """Return the fixed-point count of a key pair, or 0 if `table` has no entry for it."""
    return table[_find_slot(table, source_key << 32 | target_key), COUNT]


@jit_helper
def _add_count(table: np.ndarray, source_key: int, target_key: int, count: int) -> int:
    """Add `count` to an entry, and return the number of entries created (0 or 1)."""
    key = source_key << 32 | target_key
    slot = _find_slot(table, key)
    is_new = table[slot, KEY] == 0
    table[slot, KEY] = key
    table[slot, COUNT] += count
    return 1 if is_new else 0


@jit_function
def _insert_entries(entries: np.ndarray, table: np.ndarray) -> None:
    for key, count in entries:
        _add_count(table, key >> 32, key & KEY_MASK, count)


def build_table(entries: np.ndarray, spare_capacity: int = 0) -> np.ndarray:
    """Build a hash table from int64 [entries, 2] keys and counts, summing duplicate keys.

    The table is at most half full after `spare_capacity` more entries.
    """
    slot_count = 1 << (2 * (len(entries) + spare_capacity) + 1).bit_length()
    table = np.zeros((slot_count, 2), np.int64)
    _insert_entries(entries, table)
    return table


def get_entries(table: np.ndarray) -> np.ndarray:
    """Return int64 [entries, 2]: the key and count of each occupied slot."""
    return table[table[:, KEY] != 0]


@jit_function
def _add_link_counts(
    source: EncodedSide,
    target: EncodedSide,
    links: Links,
    level: int,
    first_pair: int,
    table: np.ndarray,
    capacity: int,
) -> int:
    """Add links to `table`, starting at `first_pair` and creating at most `capacity` entries.

    Returns the index of the first pair that was not added.
    """
    pair_count = len(links.starts) - 1
    for pair_index in range(first_pair, pair_count):
        if links.starts[pair_index + 1] - links.starts[pair_index] > capacity:
            return pair_index
        for link in range(links.starts[pair_index], links.starts[pair_index + 1]):
            source_id = source.word_ids[source.offsets[pair_index] + links.cells[link, SOURCE]]
            target_id = target.word_ids[target.offsets[pair_index] + links.cells[link, TARGET]]
            source_key = source.keys[source_id, level]
            target_key = target.keys[target_id, level]
            capacity -= _add_count(table, source_key, target_key, links.cells[link, LINK_COUNT])
    return pair_count


@jit_function
def _count_marginals(
    side: EncodedSide, links: Links, side_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each word's fixed-point occurrence count and link count, both int64 [words]."""
    occurrence_counts = np.zeros(len(side.keys), np.int64)
    link_counts = np.zeros(len(side.keys), np.int64)
    for pair_index in range(len(links.starts) - 1):
        for token_index in range(side.offsets[pair_index], side.offsets[pair_index + 1]):
            occurrence_counts[side.word_ids[token_index]] += COUNT_SCALE
        for link in range(links.starts[pair_index], links.starts[pair_index + 1]):
            word_id = side.word_ids[side.offsets[pair_index] + links.cells[link, side_index]]
            link_counts[word_id] += links.cells[link, LINK_COUNT]
    return occurrence_counts, link_counts


def build_level_table(
    source: EncodedSide, target: EncodedSide, links: Links, level: int, seed_entries: np.ndarray
) -> np.ndarray:
    """Build the hash table of back-off `level` from the pairs that `links` covers.

    `seed_entries`, int64 [entries, 2], holds initial counts from a dictionary.
    """
    entry_arrays = [seed_entries]
    for side_index, side in enumerate((source, target)):
        word_keys = side.keys[:, level]
        marginals = _count_marginals(side, links, side_index)
        for marginal_key, counts in zip((OCCURRENCE_KEY, LINK_TOTAL_KEY), marginals, strict=True):
            if side_index == SOURCE:
                keys = word_keys << 32 | marginal_key
            else:
                keys = np.int64(marginal_key) << 32 | word_keys
            entry_arrays.append(np.column_stack([keys, counts])[counts > 0])
    entries = np.concatenate(entry_arrays)

    # The number of distinct word pairs is unknown, so the table grows whenever it is half full.
    next_pair = 0
    spare_capacity = 1024 + len(links.cells) // 32
    while True:
        table = build_table(entries, spare_capacity)
        capacity = len(table) // 2 - len(entries)
        next_pair = _add_link_counts(source, target, links, level, next_pair, table, capacity)
        if next_pair == len(links.starts) - 1:
            return table
        entries = get_entries(table)
        spare_capacity *= 2
