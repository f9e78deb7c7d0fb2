"""Finds exact and fuzzy matches in several corpora and a file of post-edits."""

import math
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from tulkur.translation.memory.index import MemoryIndex
from tulkur.translation.memory.parsing import hash_word, parse_text
from tulkur.translation.memory.post_edits import PostEditFile
from tulkur.translation.memory.storage import Languages, load_index
from tulkur.translation.memory.transfer import transfer_variables
from tulkur.translation.results import MemoryMatch
from tulkur.utils.lines import PathLike, get_display_name

IDENTICAL_RATE = 100
TRANSFERRED_RATE = 99
MAX_FUZZY_RATE = 98
CANDIDATE_COUNT = 48  # for each index; their edit distances are computed
MAX_MATCH_COUNT = 8
MIN_COVERAGE = 0.2  # of any match
# A sentence is steered only if a match reaches one of these two.
STEERING_COVERAGE = 0.4
STEERING_SIMILARITY = 0.5
COVERAGE_WEIGHT = 4  # against similarity, in choosing the matches after the first


class NamedIndex(NamedTuple):
    path: str
    entries: MemoryIndex


class ExactMatch(NamedTuple):
    match: MemoryMatch
    text: str  # the target, with the query's variables
    lacks_tags: bool  # the query's tags have yet to be inserted into `text`


class FuzzyMatch(NamedTuple):
    match: MemoryMatch
    similarity: float  # 1 - word edit distance / length of the longer side
    coverage: float  # the fraction of the query's words that the source has, by IDF and length


class _Candidate(NamedTuple):
    similarity: float
    priority: int  # the position of its index; later is higher
    entry_index: int
    words: tuple[int, ...]


class TranslationMemory:
    """The entries for one direction. It is thread-safe.

    Among equally good matches, a post-edit wins, then a later corpus, then a later entry.
    """

    def __init__(
        self,
        corpora: Sequence[Sequence[PathLike]],
        languages: Languages,
        encoding: str | None = None,
        post_edit_path: PathLike | None = None,
    ) -> None:
        """Open `corpora`, each one file or two, and create `post_edit_path` if it is missing."""
        self.languages = languages
        self._corpus_indexes = [
            NamedIndex(get_display_name(files[-1]), load_index(files, languages, encoding))
            for files in corpora
        ]
        self.post_edits = PostEditFile(Path(post_edit_path), languages) if post_edit_path else None

    def _list_indexes(self) -> list[NamedIndex]:
        """Return the indexes in order of increasing priority, with the latest post-edits."""
        if not self.post_edits:
            return self._corpus_indexes
        path = str(self.post_edits.path)
        post_edit_indexes = (NamedIndex(path, index) for index in self.post_edits.get_indexes())
        return [*self._corpus_indexes, *post_edit_indexes]

    def find_exact_match(self, text: str) -> ExactMatch | None:
        """Return the best entry that differs from `text` at most in its variables."""
        query = parse_text(text.strip())
        best_match = None
        best_rank: tuple[int, ...] = ()
        for priority, (path, index) in enumerate(self._list_indexes()):
            for entry_index in index.find_exact_candidates(query):
                entry = index.get_entry(entry_index)
                source = parse_text(entry.source)
                if source.key != query.key:  # a hash collision
                    continue
                transfer = transfer_variables(query, source, entry.target, self.languages)
                if not (transfer and transfer.text):
                    continue
                rate = IDENTICAL_RATE if transfer.is_identical else TRANSFERRED_RATE
                is_same_text = entry.source == query.text
                rank = (rate, not transfer.lacks_tags, not entry.is_derived, priority, is_same_text)
                if rank > best_rank:
                    best_rank = rank
                    match = MemoryMatch(entry.source, entry.target, rate, path)
                    best_match = ExactMatch(match, transfer.text, transfer.lacks_tags)
        return best_match

    def find_fuzzy_matches(self, text: str) -> list[FuzzyMatch]:
        """Return the entries that may steer the translation of `text`, the most similar first."""
        word_texts = parse_text(text).split_key()
        words = list(map(hash_word, word_texts))
        indexes = self._list_indexes()
        candidates_by_words = {}  # an entry replaces one of lower priority with the same words
        for priority, (_, index) in enumerate(indexes):
            for entry_index in index.find_fuzzy_candidates(words, CANDIDATE_COUNT)[::-1]:
                entry_words = tuple(index.get_words(entry_index))
                similarity = Levenshtein.normalized_similarity(words, entry_words)
                candidate = _Candidate(similarity, priority, entry_index, entry_words)
                candidates_by_words[entry_words] = candidate
        candidates = sorted(candidates_by_words.values(), reverse=True)
        if not candidates:
            return []
        frequencies = sum(index.count_entries(words) for _, index in indexes)
        entry_count = sum(len(index) for _, index in indexes)
        # In a small memory, only its length tells a function word from a content word.
        weights = np.log1p(entry_count / np.maximum(frequencies, 1)) * list(map(len, word_texts))
        weights /= weights.sum()
        is_shared = np.array(
            [_find_shared_words(words, candidate.words) for candidate in candidates]
        )
        coverages = is_shared @ weights
        is_relevant = coverages >= MIN_COVERAGE
        candidates = list(compress(candidates, is_relevant))
        is_shared = is_shared[is_relevant]
        coverages = coverages[is_relevant]
        if not candidates or (
            candidates[0].similarity < STEERING_SIMILARITY and coverages.max() < STEERING_COVERAGE
        ):
            return []
        matches = []
        for row in _select_candidates(candidates, is_shared, weights):
            similarity, priority, entry_index, _ = candidates[row]
            path, index = indexes[priority]
            source, target, _ = index.get_entry(entry_index)
            rate = min(MAX_FUZZY_RATE, math.floor(100 * similarity + 1e-9))
            coverage = float(coverages[row])
            matches.append(
                FuzzyMatch(MemoryMatch(source, target, rate, path), similarity, coverage)
            )
        return matches


def _find_shared_words(words: Sequence[int], other_words: Sequence[int]) -> list[bool]:
    return list(map(set(other_words).__contains__, words))


def _select_candidates(
    candidates: Sequence[_Candidate], is_shared: np.ndarray, weights: np.ndarray
) -> list[int]:
    """Choose similar candidates greedily, preferring those with words that the others lack.

    `is_shared` [candidates, words] marks the query's words that each has, and `weights` [words]
    sum to 1. The first candidate is always chosen.
    """
    similarities = np.array([candidate.similarity for candidate in candidates])
    rows = [0]
    while len(rows) < min(MAX_MATCH_COUNT, len(candidates)):
        similarities[rows[-1]] = -np.inf
        weights = np.where(is_shared[rows[-1]], weights / 2, weights)
        rows.append(int((similarities + COVERAGE_WEIGHT * is_shared @ weights).argmax()))
    return rows
