"""The features of one pair, from an encoder's similarities and from its surface form."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tulkur.filtering.noise.surface import compare_numbers

FULL_WEIGHT_LENGTH = 6  # characters; a shorter word is likelier to be a function word
PUNCTUATION_WEIGHT = 0.1
# A word counts as missing to the degree that its rescaled similarity falls through this range.
MISSING_WORD_RANGE = (0.15, 0.8)
MISSING_NAME_RANGE = (0.3, 1.0)
TYPICAL_SIMILARITY = 0.85
TYPICAL_WORD_COUNT = 30  # of both sides together


class Evidence(NamedTuple):
    """The features of a pair. Similarities are rescaled by the baseline."""

    similarity: float  # of the sentence vectors
    length_scaled_similarity: float  # its deviation from the typical one, times the log length
    matched_words: float  # the fraction that are each other's best match
    source_gap: float  # the size of the longest run of source words that the target lacks
    target_gap: float
    missing_names: float
    conflicting_numbers: float  # 1 if each side has a number that the other lacks
    unmatched_numbers: float
    copied_words: float  # the fraction that both sides have verbatim
    copied_lowercase_words: float
    repeated_words: float  # the difference between the sides
    displacement: float  # how far matches are from the diagonal
    coverage: float  # the fraction of words that have a translation, and not just a copy
    worst_word: float  # from 0 to 1: the least coverage of a long word, on the better side


class _SideEvidence(NamedTuple):
    matched_words: float
    gap: float
    missing_names: float
    copied_words: float
    copied_lowercase_words: float
    repeated_words: float
    displacement: float
    coverage: float
    worst_word: float


def _compute_max_run_sum(values: np.ndarray) -> float:
    """Return the largest sum of consecutive `values`, or 0."""
    sums = np.concatenate([[0], values.cumsum()])
    return float((sums - np.minimum.accumulate(sums)).max())


def _compare_side(
    words: Sequence[str], other_words: Sequence[str], similarities: np.ndarray
) -> _SideEvidence:
    """Rate `words` against the other side, from `similarities` [words, other_words]."""
    positions = np.arange(len(words))
    matches = similarities.argmax(axis=1)
    best = similarities[positions, matches]
    is_mutual = similarities.argmax(axis=0)[matches] == positions
    is_word = np.array([word[0].isalnum() for word in words])
    lengths = np.minimum(list(map(len, words)), FULL_WEIGHT_LENGTH)
    weights = np.where(is_word, lengths / FULL_WEIGHT_LENGTH, PUNCTUATION_WEIGHT)
    weight_sum = weights.sum()

    # A word whose match has a better partner is less likely to be translated.
    support = best - (similarities.max(axis=0)[matches] - best) / 2
    missing = np.interp(support, MISSING_WORD_RANGE, (1, 0))
    deficits = (missing - 0.4) * np.maximum(weights, 0.4)
    other_forms = {word.lower() for word in other_words}
    is_copied = np.array([word[0].isalpha() and word.lower() in other_forms for word in words])
    is_lowercase = np.array([word.islower() for word in words])
    is_capitalized = np.array([word[0].isupper() for word in words]) & (positions > 0)
    name_deficits = np.interp(best[is_capitalized & ~is_copied], MISSING_NAME_RANGE, (1, 0))
    long_words = [word.lower() for word in words if len(word) > 3]

    shifts = (matches + 0.5) / len(other_words) - (positions + 0.5) / len(words)
    match_weights = weights[is_mutual]
    return _SideEvidence(
        matched_words=match_weights.sum() / weight_sum,
        gap=math.log1p(_compute_max_run_sum(deficits)),
        missing_names=math.log1p(name_deficits.sum()),
        copied_words=weights[is_copied].sum() / (weight_sum + 1),
        copied_lowercase_words=weights[is_copied & is_lowercase].sum() / (weight_sum + 1),
        repeated_words=(len(long_words) - len(set(long_words))) / (len(long_words) + 1),
        displacement=np.abs(shifts[is_mutual]) @ match_weights / (match_weights.sum() + 0.5),
        coverage=1 - np.where(is_copied & is_lowercase, 1, missing) @ weights / weight_sum,
        worst_word=1 - (missing * weights).max(),
    )


def compute_evidence(
    texts: tuple[str, str],
    words: Sequence[Sequence[str]],
    sentence_similarity: float,
    word_similarities: np.ndarray,
) -> Evidence:
    """Return the features of a pair whose sides both have words.

    Args:
        texts: The source and the target.
        words: The words of each.
        sentence_similarity: Rescaled by the encoder's baseline.
        word_similarities: [source words, target words], rescaled likewise.
    """
    source_words, target_words = words
    source = _compare_side(source_words, target_words, word_similarities)
    target = _compare_side(target_words, source_words, word_similarities.T)
    numbers = compare_numbers(*texts)
    log_length = math.log(min(len(source_words) + len(target_words), 120) / TYPICAL_WORD_COUNT)
    return Evidence(
        similarity=sentence_similarity,
        length_scaled_similarity=log_length * (sentence_similarity - TYPICAL_SIMILARITY),
        matched_words=(source.matched_words + target.matched_words) / 2,
        source_gap=source.gap,
        target_gap=target.gap,
        missing_names=(source.missing_names + target.missing_names) / 2,
        conflicting_numbers=min(numbers.source_only, numbers.target_only, 1),
        unmatched_numbers=min(max(numbers.source_only, numbers.target_only), 2),
        copied_words=min(source.copied_words, target.copied_words),
        copied_lowercase_words=max(source.copied_lowercase_words, target.copied_lowercase_words),
        repeated_words=abs(source.repeated_words - target.repeated_words),
        displacement=(source.displacement + target.displacement) / 2,
        coverage=(source.coverage + target.coverage) / 2,
        worst_word=max(source.worst_word, target.worst_word),
    )
