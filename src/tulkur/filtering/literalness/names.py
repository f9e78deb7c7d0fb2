"""Finds lists of names or numbers, which align perfectly in any translation.

They say nothing about how literal a pair is, so `prune` measures it as if they were absent.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress, islice
from typing import NamedTuple

import numpy as np

from tulkur.alignment.aligner import WordPair
from tulkur.alignment.inference import SIMILARITY
from tulkur.filtering.link_features import SIDES, SOURCE, TARGET, LinkFeatures
from tulkur.filtering.literalness.reproducibility import Overlap
from tulkur.text.words import fold_word

MIN_LIST_LENGTH = 3  # names
MAX_NAME_DISTANCE = 2  # in words, so that a conjunction may stand between two names of a list
# In text without letter case, a name is a rare word that is spelled like its counterpart.
MAX_NAME_STEM_COUNT = 3
MIN_NAME_SIMILARITY = 0.5


class _TokenClasses(NamedTuple):
    """Each field is bool [tokens], for one side of a chunk."""

    is_word: np.ndarray  # as opposed to punctuation
    is_lowercase: np.ndarray  # by its first letter
    is_capitalized: np.ndarray  # in a sentence that is not all in capitals
    is_number: np.ndarray


def find_name_lists(
    features: LinkFeatures, is_linked: np.ndarray, word_pairs: Sequence[WordPair]
) -> list[np.ndarray]:
    """Return bool [words] for each side: the names in lists, and the tokens that separate them.

    A token is marked only if it has links, and all of them join a list to a list.

    Args:
        is_linked: bool [candidate links], the symmetrized alignment.
        word_pairs: The words in their original letter case.
    """
    sides = [
        _classify_tokens([pair[side] for pair in word_pairs], features.pair_indices[side])
        for side in SIDES
    ]
    is_name_link = is_linked & _mark_name_links(features, *sides)
    is_list_link = np.ones(len(is_linked), bool)
    for side, tokens in enumerate(sides):
        is_name = features.sum_by_word(side, is_name_link) > 0
        is_listed = _mark_lists(is_name, tokens.is_word, features.pair_indices[side])
        is_list_link &= is_listed[features.word_indices[side]]
    return [
        (features.sum_by_word(side, is_linked & is_list_link) > 0)
        & (features.sum_by_word(side, is_linked & ~is_list_link) == 0)
        for side in SIDES
    ]


def exclude_listed_names(
    overlaps: Sequence[Overlap], is_in_name_list: np.ndarray, sources: Sequence[list[str]]
) -> list[Overlap]:
    """Return `overlaps` with the source words that `is_in_name_list` marks ignored, not matched."""
    marks = iter(is_in_name_list.tolist())
    results = []
    for overlap, words in zip(overlaps, sources, strict=True):
        if names := list(map(fold_word, compress(words, islice(marks, len(words))))):
            other_unknown_count = (Counter(overlap.unknown_words) - Counter(names)).total()
            ignored_name_count = max(overlap.ignored_count - other_unknown_count, 0)
            matched_name_count = len(names) - ignored_name_count
            overlap = overlap._replace(
                matched_count=max(overlap.matched_count - matched_name_count, 0),
                ignored_count=overlap.ignored_count + matched_name_count,
            )
        results.append(overlap)
    return results


def _classify_tokens(sentences: Sequence[list[str]], pair_indices: np.ndarray) -> _TokenClasses:
    initials = np.array(list(chain.from_iterable(sentences)), "U1")
    is_all_capitals = np.array(["".join(words).isupper() for words in sentences], bool)
    return _TokenClasses(
        is_word=np.strings.isalnum(initials),
        is_lowercase=np.strings.islower(initials),
        is_capitalized=np.strings.isupper(initials) & ~is_all_capitals[pair_indices],
        is_number=np.strings.isdigit(initials),
    )


def _mark_name_links(
    features: LinkFeatures, source: _TokenClasses, target: _TokenClasses
) -> np.ndarray:
    """Return bool [candidate links]: whether a link joins two names or two numbers."""
    source_indices, target_indices = features.word_indices
    is_name_link = source.is_capitalized[source_indices] | target.is_capitalized[target_indices]
    is_name_link &= ~(source.is_lowercase[source_indices] | target.is_lowercase[target_indices])
    is_name_link |= source.is_number[source_indices] & target.is_number[target_indices]

    capital_counts = features.sum_by_pair(SOURCE, source.is_capitalized)
    capital_counts += features.sum_by_pair(TARGET, target.is_capitalized)
    is_uncased = capital_counts[features.pair_indices[SOURCE]] == 0
    is_rare = features.stem_counts[SOURCE] <= MAX_NAME_STEM_COUNT
    is_similar = features.posteriors.values[:, SIMILARITY] >= MIN_NAME_SIMILARITY
    is_name_link |= (is_uncased & is_rare)[source_indices] & is_similar
    is_name_link &= source.is_word[source_indices] & target.is_word[target_indices]
    return np.asarray(is_name_link)


def _mark_lists(is_name: np.ndarray, is_word: np.ndarray, pair_indices: np.ndarray) -> np.ndarray:
    """Return the tokens from each list's first name to its last, and the punctuation beside it.

    All arrays are [tokens], for one side of a chunk.
    """
    name_indices = np.flatnonzero(is_name)
    distances = np.diff(is_word.cumsum()[name_indices], prepend=0)
    starts_pair = np.diff(pair_indices[name_indices], prepend=-1) != 0
    run_starts = np.flatnonzero(starts_pair | (distances > MAX_NAME_DISTANCE))
    run_lengths = np.diff(run_starts, append=len(name_indices))
    is_list = run_lengths >= MIN_LIST_LENGTH
    is_listed = np.zeros(len(is_name), bool)
    for run_start, run_length in zip(run_starts[is_list], run_lengths[is_list], strict=True):
        start = name_indices[run_start]
        end = name_indices[run_start + run_length - 1] + 1
        pair_start, pair_end = pair_indices.searchsorted(pair_indices[start] + np.arange(2))
        while start > pair_start and not is_word[start - 1]:
            start -= 1
        while end < pair_end and not is_word[end]:
            end += 1
        is_listed[start:end] = True
    return is_listed
