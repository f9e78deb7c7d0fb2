"""Estimates link probabilities from the HMM's posteriors and an encoder's similarities.

The HMM gives an observed word one link at most. A logistic regression over each cell and its
neighbors also finds the further links of compounds, and of function words without a counterpart.
Its weights were fitted on development sets, with two encoders at once.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from anyascii import anyascii

from tulkur.alignment.counts import LINK_COUNT, SOURCE, TARGET, Links
from tulkur.alignment.inference import (
    ENCODER_SIMILARITY,
    FORWARD,
    MIN_POSTERIOR,
    PROBABILITY,
    REVERSE,
    VALUE_COUNT,
    LinkPosteriors,
)
from tulkur.alignment.similarity import estimate_reliability

SOFTMAX_SCALE = 30.0
LONG_WORD_LENGTH = 8  # letters in Latin transliteration
BIAS = -6.8
SIMILARITY_WEIGHT = 4.15
SHORT_WORDS_WEIGHT = -2.15  # both words are short, as function words are
PUNCTUATION_MISMATCH_WEIGHT = -2.0
# These apply once to the source word and once to the target word.
POSTERIOR_WEIGHT = 1.1
SOFTMAX_WEIGHT = 0.9
UNLINKED_WEIGHT = 1.75  # the word has no other link
NEXT_WORD_WEIGHT = 2.95  # it has none, and the next word is linked to the same word
PREVIOUS_WORD_WEIGHT = 1.3
SECOND_NEIGHBOR_WEIGHT = 0.65


def classify_links(
    posteriors: LinkPosteriors,
    word_pairs: Sequence[tuple[Sequence[str], Sequence[str]]],
    similarities: Sequence[np.ndarray],
) -> LinkPosteriors:
    """Return `posteriors` with new values in the columns PROBABILITY and ENCODER_SIMILARITY.

    A cell whose probability exceeds MIN_POSTERIOR is added if it is absent.
    """
    cell_arrays = [posteriors.links.cells[:0]]
    value_arrays = [posteriors.values[:0]]
    for (start, end), (source_words, target_words), matrix in zip(
        pairwise(posteriors.links.starts), word_pairs, similarities, strict=True
    ):
        cells = posteriors.links.cells[start:end]
        indices = (cells[:, SOURCE], cells[:, TARGET])
        link_counts = np.zeros(matrix.shape, np.int16)
        link_counts[indices] = cells[:, LINK_COUNT]
        values = np.zeros((*matrix.shape, VALUE_COUNT), np.float32)
        values[indices] = posteriors.values[start:end]
        values[..., ENCODER_SIMILARITY] = matrix
        if reliability := estimate_reliability(matrix):
            probabilities = _compute_probabilities(values, source_words, target_words)
            values[..., PROBABILITY] += reliability * (probabilities - values[..., PROBABILITY])
        is_candidate = values[..., PROBABILITY] > MIN_POSTERIOR
        is_candidate[indices] = True
        cell_arrays.append(np.column_stack([np.argwhere(is_candidate), link_counts[is_candidate]]))
        value_arrays.append(values[is_candidate])
    links = Links(
        starts=np.cumsum(list(map(len, cell_arrays))),
        cells=np.concatenate(cell_arrays, dtype=np.int16),
    )
    return posteriors._replace(links=links, values=np.concatenate(value_arrays))


def _compute_probabilities(
    values: np.ndarray, source_words: Sequence[str], target_words: Sequence[str]
) -> np.ndarray:
    """Return [source words, target words], from `values` [source words, target words, columns]."""
    similarities = values[..., ENCODER_SIMILARITY]
    forward = values[..., FORWARD].clip(0, 1)
    reverse = values[..., REVERSE].clip(0, 1)
    logits = BIAS + SIMILARITY_WEIGHT * similarities
    logits += _compute_row_logits(similarities, reverse, forward)
    logits += _compute_row_logits(similarities.T, forward.T, reverse.T).T
    source_shortness = 1 - compute_relative_lengths(source_words)
    target_shortness = 1 - compute_relative_lengths(target_words)
    logits += SHORT_WORDS_WEIGHT * np.outer(source_shortness, target_shortness)
    is_mismatch = np.not_equal.outer(_mark_words(source_words), _mark_words(target_words))
    logits[is_mismatch] += PUNCTUATION_MISMATCH_WEIGHT
    return np.asarray(1 / (1 + np.exp(-logits)))


def _compute_row_logits(
    similarities: np.ndarray, row_posteriors: np.ndarray, column_posteriors: np.ndarray
) -> np.ndarray:
    """Return the terms that describe the word of each row. All arrays are [rows, columns].

    `row_posteriors` is from the direction in which the rows' words are the observations.
    """
    softmax = np.exp(SOFTMAX_SCALE * (similarities - similarities.max(axis=1, keepdims=True)))
    softmax /= softmax.sum(axis=1, keepdims=True)
    agreement = row_posteriors * column_posteriors
    unlinked = 1 - np.minimum(agreement.sum(axis=1, keepdims=True) - agreement, 1)
    padded_means = np.pad((row_posteriors + column_posteriors) / 2, ((2, 2), (0, 0)))
    return np.asarray(
        POSTERIOR_WEIGHT * np.sqrt(row_posteriors)
        + SOFTMAX_WEIGHT * softmax
        + unlinked * (UNLINKED_WEIGHT + NEXT_WORD_WEIGHT * padded_means[3:-1])
        + PREVIOUS_WORD_WEIGHT * padded_means[1:-3]
        + SECOND_NEIGHBOR_WEIGHT * (padded_means[:-4] + padded_means[4:])
    )


def compute_relative_lengths(words: Sequence[str]) -> np.ndarray:
    """Return [words]: each word's length as a fraction of LONG_WORD_LENGTH, at most 1."""
    lengths = np.array([len(anyascii(word[:LONG_WORD_LENGTH])) for word in words])
    return np.asarray(np.minimum(lengths / LONG_WORD_LENGTH, 1))


def _mark_words(words: Sequence[str]) -> list[bool]:
    """Return whether each token is a word or a number, as opposed to punctuation."""
    return [any(map(str.isalnum, word)) for word in words]
