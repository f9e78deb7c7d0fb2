"""The entries of a translation memory as flat arrays, with hash tables and an inverted index.

The *terms* of a source are its words and its word bigrams, hashed into buckets. Fuzzy retrieval
reads the postings of a query's rarest terms up to a fixed budget, so its cost does not grow with
the number of entries.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tulkur.translation.memory.parsing import ParsedText, encode_text, hash_word, parse_text

MAX_FUZZY_WORD_COUNT = 400  # a longer entry can only match exactly
MAX_POSTING_COUNT = 24_000  # that one query reads
MAX_ENTRIES_PER_KEY = 16  # that one query compares
BUCKET_BITS_RANGE = (10, 23)
CHUNK_ENTRY_COUNT = 20_000  # whose terms are in memory at once
BOUNDARY_HASH = 1  # the word before and after each source
BIGRAM_MULTIPLIER = np.uint32(0x9E3779B1)

type Hashes = NDArray[np.uint32]
type Indices = NDArray[np.integer]


class Entry(NamedTuple):
    source: str
    target: str
    is_derived: bool = False  # one sentence of a longer pair, or a label without its access key


@dataclass(frozen=True)
class HashTable:
    """Entry indices sorted by hash. Among equal hashes, the preferred entry is last."""

    hashes: NDArray[np.uint64]
    entry_indices: NDArray[np.int32]

    def find_entries(self, text: str, max_count: int) -> list[int]:
        """Return the entries that have the hash of `text`, the preferred one first."""
        value = np.uint64(_hash_text(text))
        stop = int(self.hashes.searchsorted(value, "right"))
        rows = slice(max(0, stop - max_count), stop)
        return self.entry_indices[rows][self.hashes[rows] == value][::-1].tolist()

    def find_preferred_rows(self) -> NDArray[np.bool]:
        """Return for each row whether it is the last one with its hash."""
        return np.append(self.hashes[1:] != self.hashes[:-1], True)[: len(self.hashes)]


@dataclass(frozen=True)
class MemoryIndex:
    """Of entries with one source, only the preferred one can be found: the last that is not
    derived, or else the last. Of entries with one key, only that one has postings."""

    text: NDArray[np.uint8]  # UTF-8: each entry's source, then its target
    text_offsets: NDArray[np.int64]  # [2 * entries + 1]
    is_derived: NDArray[np.bool]  # [entries]
    words: Hashes  # of each source, followed by BOUNDARY_HASH; that also precedes the first
    word_offsets: NDArray[np.int64]  # [entries + 1], of the boundary before each source
    by_source: HashTable
    by_key: HashTable
    postings: NDArray[np.int32]  # the entries that have each bucket's terms, in ascending order
    posting_offsets: NDArray[np.int64]  # [buckets + 1]

    def __len__(self) -> int:
        return len(self.is_derived)

    def get_entry(self, index: int) -> Entry:
        """Decode the entry at `index`."""
        source, target = (
            self.text[start:stop].tobytes().decode(errors="surrogatepass")
            for start, stop in pairwise(self.text_offsets[2 * index : 2 * index + 3].tolist())
        )
        return Entry(source, target, bool(self.is_derived[index]))

    def get_words(self, index: int) -> list[int]:
        """Return the word hashes of the source at `index`."""
        return self.words[self.word_offsets[index] + 1 : self.word_offsets[index + 1]].tolist()

    def find_exact_candidates(self, query: ParsedText) -> list[int]:
        """Return the entries that have the hash of the query's key, the preferred one first."""
        entry_indices = self.by_key.find_entries(query.key, MAX_ENTRIES_PER_KEY)
        if len(entry_indices) == MAX_ENTRIES_PER_KEY:  # an identical source may be an earlier one
            entry_indices += self.by_source.find_entries(query.text, 1)
        return entry_indices

    def count_entries(self, words: Sequence[int]) -> Indices:
        """Return about how many entries have each of `words`."""
        buckets = _get_buckets(np.array(words, np.uint32), len(self.posting_offsets) - 1)
        return self.posting_offsets[buckets + 1] - self.posting_offsets[buckets]

    def find_fuzzy_candidates(self, words: Sequence[int], max_count: int) -> list[int]:
        """Return the entries that share the most terms with `words`, weighted by IDF."""
        padded_words = np.array([BOUNDARY_HASH, *words, BOUNDARY_HASH], np.uint32)
        terms = np.concatenate([padded_words[1:-1], _hash_bigrams(padded_words)])
        buckets = _sort_distinct(_get_buckets(terms, len(self.posting_offsets) - 1))
        stops = self.posting_offsets[buckets + 1]
        frequencies = stops - self.posting_offsets[buckets]
        order = frequencies.argsort(kind="stable")
        frequencies = frequencies[order]
        # The term at which the budget runs out contributes its latest entries.
        counts = np.diff(frequencies.cumsum().clip(max=MAX_POSTING_COUNT), prepend=0)
        if not counts.any():
            return []
        ranges = zip(stops[order].tolist(), counts.tolist(), strict=True)
        postings = np.concatenate([self.postings[stop - count : stop] for stop, count in ranges])
        pairs = _pack_pairs(postings, np.repeat(np.arange(len(counts)), counts))
        entry_indices, term_indices = _unpack_pairs(np.sort(pairs))
        starts = np.flatnonzero(np.diff(entry_indices, prepend=-1))
        weights = np.log1p(len(self) / frequencies.clip(min=1))
        scores = np.add.reduceat(weights[term_indices], starts)
        entry_indices = entry_indices[starts]
        lengths = self.word_offsets[entry_indices + 1] - self.word_offsets[entry_indices] - 1
        scores /= len(words) + np.maximum(lengths, len(words))
        if len(scores) > max_count:
            is_kept = scores >= np.partition(scores, -max_count)[-max_count]
            scores = scores[is_kept]
            entry_indices = entry_indices[is_kept]
        return entry_indices[scores.argsort(kind="stable")[::-1][:max_count]].tolist()


def build_index(entries: Iterable[Entry]) -> MemoryIndex:
    """Index the `entries` whose source has letters and whose target is not blank."""
    text = bytearray()
    text_offsets = array("q", [0])
    derived_flags = bytearray()
    words = array("I", [BOUNDARY_HASH])
    word_offsets = array("q", [0])
    source_hashes = array("Q")
    key_hashes = array("Q")
    for entry in entries:
        source = parse_text(entry.source)
        if not (source.has_letters and entry.target):
            continue
        for side in (entry.source, entry.target):
            text += encode_text(side)
            text_offsets.append(len(text))
        derived_flags.append(entry.is_derived)
        words.extend(map(hash_word, source.split_key()))
        word_offsets.append(len(words))
        words.append(BOUNDARY_HASH)
        source_hashes.append(_hash_text(source.text))
        key_hashes.append(_hash_text(source.key))

    is_derived = np.frombuffer(derived_flags, np.bool)
    entry_indices = np.arange(len(is_derived), dtype=np.int32)
    by_source = _build_hash_table(np.asarray(source_hashes), entry_indices, is_derived)
    entry_indices = by_source.entry_indices[by_source.find_preferred_rows()]
    by_key = _build_hash_table(np.asarray(key_hashes), entry_indices, is_derived)
    has_postings = np.zeros(len(is_derived), bool)
    has_postings[by_key.entry_indices[by_key.find_preferred_rows()]] = True
    has_postings &= np.diff(word_offsets) <= MAX_FUZZY_WORD_COUNT
    postings, posting_offsets = _build_postings(
        np.asarray(words), np.asarray(word_offsets), has_postings
    )
    return MemoryIndex(
        np.frombuffer(text, np.uint8),
        np.asarray(text_offsets),
        is_derived,
        np.asarray(words),
        np.asarray(word_offsets),
        by_source,
        by_key,
        postings,
        posting_offsets,
    )


def _hash_text(text: str) -> int:
    return xxh3_64_intdigest(encode_text(text))


def _build_hash_table(
    hashes: NDArray[np.uint64], entry_indices: NDArray[np.int32], is_derived: NDArray[np.bool]
) -> HashTable:
    """Sort `entry_indices`, which index `hashes` and `is_derived` [entries]."""
    order = np.lexsort((entry_indices, ~is_derived[entry_indices], hashes[entry_indices]))
    return HashTable(hashes[entry_indices[order]], entry_indices[order])


def _hash_bigrams(words: Hashes) -> Hashes:
    return words[:-1] * BIGRAM_MULTIPLIER + words[1:]


def _get_buckets(terms: Hashes, bucket_count: int) -> Indices:
    """Multiplicative hashing, which takes the high bits. `bucket_count` is a power of two."""
    return ((terms * BIGRAM_MULTIPLIER) >> (33 - bucket_count.bit_length())).astype(np.int64)


def _pack_pairs(high: Indices, low: Indices) -> NDArray[np.int64]:
    """Combine two arrays of 31-bit integers, so that one sort orders them by both."""
    return high.astype(np.int64) << 32 | low


def _unpack_pairs(packed: Indices) -> tuple[Indices, Indices]:
    return packed >> 32, packed & 0xFFFFFFFF


def _sort_distinct(values: Indices) -> Indices:
    """Like `np.unique` for non-negative values, whose hash table is slower than a sort."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) != 0]


def _build_postings(
    words: Hashes, word_offsets: Indices, has_postings: NDArray[np.bool]
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Return the postings and their offsets, by a counting sort over chunks of entries."""
    bucket_count = 1 << int(np.clip(len(words).bit_length() + 1, *BUCKET_BITS_RANGE))

    def iter_chunks() -> Iterator[tuple[Indices, Indices, Indices]]:
        """Yield a chunk's distinct buckets, their sizes, and their concatenated entries."""
        for first_entry in range(0, len(has_postings), CHUNK_ENTRY_COUNT):
            offsets = word_offsets[first_entry : first_entry + CHUNK_ENTRY_COUNT + 1]
            chunk = words[offsets[0] : offsets[-1] + 1]
            word_entries = np.repeat(first_entry + np.arange(len(offsets) - 1), np.diff(offsets))
            terms = np.concatenate([chunk[1:], _hash_bigrams(chunk)])
            term_entries = np.tile(word_entries, 2)
            is_indexed = has_postings[term_entries] & (terms != BOUNDARY_HASH)
            pairs = _pack_pairs(_get_buckets(terms, bucket_count), term_entries)[is_indexed]
            buckets, entry_indices = _unpack_pairs(_sort_distinct(pairs))
            starts = np.flatnonzero(np.diff(buckets, prepend=-1))
            yield buckets[starts], np.diff(starts, append=len(buckets)), entry_indices

    posting_offsets = np.zeros(bucket_count + 1, np.int64)
    for buckets, counts, _ in iter_chunks():
        posting_offsets[buckets + 1] += counts
    posting_offsets.cumsum(out=posting_offsets)
    postings = np.empty(posting_offsets[-1], np.int32)
    next_positions = posting_offsets.copy()
    for buckets, counts, entry_indices in iter_chunks():
        shifts = np.repeat(next_positions[buckets] - (counts.cumsum() - counts), counts)
        postings[shifts + np.arange(len(entry_indices))] = entry_indices
        next_positions[buckets] += counts
    return postings, posting_offsets
