"""Word similarities from a pretrained encoder, and their use as evidence in the HMM.

The constants were tuned on development sets, with two encoders at once.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tulkur.text.encoder import EncodedText, TextEncoder
from tulkur.utils.iterators import iter_chunks
from tulkur.utils.jit import jit_helper
from tulkur.utils.simd import LANES

ENCODER_BATCH_SIZE = 128  # pairs whose token vectors are in memory together
MAX_SUBWORDS_PER_WORD = 8  # later ones are not compared, which bounds the size of the matrix
CENTERING_PRIOR_WEIGHT = 2  # shrinks a text's mean toward 0, so that a lone word keeps a vector
# The range of a pair's typical best similarity in which its reliability rises from 0 to 1.
UNRELIABLE_SIMILARITY = 0.5
RELIABLE_SIMILARITY = 0.75
# The terms of a log emission score at a reliability of 1.
COUNT_WEIGHT = 0.6  # of the log score from the corpus's counts
MARGIN_WEIGHT = 40.0  # of the distance below the observed word's best similarity
MAX_MARGIN_COST = 15.0  # nats
BEST_SIMILARITY_WEIGHT = 15.0  # of that best similarity, which decides against the null word
NEUTRAL_SIMILARITY = 0.35


class EncoderEvidence(NamedTuple):
    """The word similarities of consecutive pairs, in the form that the kernels read."""

    offsets: np.ndarray  # int64 [pairs + 1]: each pair's range in `similarities`
    similarities: np.ndarray  # float32: the pairs' matrices, flattened in row-major order
    reliabilities: np.ndarray  # float64 [pairs], or empty if there is no encoder


def build_evidence(similarities: Sequence[np.ndarray]) -> EncoderEvidence:
    """Pack one result of `compute_word_similarities` for each pair."""
    flattened = [matrix.ravel() for matrix in similarities]
    return EncoderEvidence(
        offsets=np.cumsum([0, *map(len, flattened)], dtype=np.int64),
        similarities=np.concatenate([[], *flattened], dtype=np.float32),
        reliabilities=np.array(list(map(estimate_reliability, similarities)), float),
    )


NO_EVIDENCE = EncoderEvidence(np.zeros(1, np.int64), np.zeros(0, np.float32), np.zeros(0))


def iter_word_similarities(
    encoder: TextEncoder, word_pairs: Sequence[tuple[Sequence[str], Sequence[str]]]
) -> Iterator[list[np.ndarray]]:
    """Encode `word_pairs` in batches, and yield `compute_word_similarities` of each batch."""
    for batch in iter_chunks(word_pairs, ENCODER_BATCH_SIZE, _count_characters):
        encoded_texts = iter(encoder.encode_words([words for pair in batch for words in pair]))
        yield [
            compute_word_similarities(next(encoded_texts), next(encoded_texts), *map(len, pair))
            for pair in batch
        ]


def _count_characters(word_pair: Sequence[Sequence[str]]) -> int:
    return sum(len(word) + 1 for words in word_pair for word in words)


def compute_word_similarities(
    source: EncodedText, target: EncodedText, source_word_count: int, target_word_count: int
) -> np.ndarray:
    """Return float32 [source words, target words], from -1 to 1. A word with no subword has 0.

    A similarity is the mean of two cosines: of the words' mean vectors, and of their most similar
    subwords. The second finds the parts of a compound.
    """
    similarities = np.zeros((source_word_count, target_word_count), np.float32)
    if not len(source.word_indices) or not len(target.word_indices):
        return similarities
    source_vectors, source_words, source_starts = _center_subwords(source)
    target_vectors, target_words, target_starts = _center_subwords(target)
    best_cosines = np.maximum.reduceat(source_vectors @ target_vectors.T, source_starts, axis=0)
    best_cosines = np.maximum.reduceat(best_cosines, target_starts, axis=1)
    source_means = _normalize_rows(np.add.reduceat(source_vectors, source_starts))
    target_means = _normalize_rows(np.add.reduceat(target_vectors, target_starts))
    mean_cosines = source_means @ target_means.T
    similarities[np.ix_(source_words, target_words)] = (best_cosines + mean_cosines) / 2
    return similarities


def _center_subwords(text: EncodedText) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Subtract the text's mean vector, which holds its language and the encoder's anisotropy.

    Returns:
        Unit vectors [subwords, width], the words that have subwords, and the first row of each.
    """
    vectors = _normalize_rows(text.token_vectors)
    vectors -= vectors.sum(axis=0) / (len(vectors) + CENTERING_PRIOR_WEIGHT)
    ranks = np.arange(len(vectors)) - text.word_indices.searchsorted(text.word_indices)
    is_compared = ranks < MAX_SUBWORDS_PER_WORD
    word_indices, starts = np.unique(text.word_indices[is_compared], return_index=True)
    return _normalize_rows(vectors[is_compared]), word_indices, starts


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6))


def estimate_reliability(similarities: np.ndarray) -> float:
    """Return the weight of a pair's `similarities` against the corpus's counts, from 0 to 1.

    It is 0 if few words have a similar word on the other side, as in a language that the encoder
    does not know. Only the better half of the words counts, so an omitted clause does not lower it.
    """
    if not similarities.size:
        return 0.0
    best = np.sort(np.concatenate([similarities.max(axis=0), similarities.max(axis=1)]))
    typical_best = best[len(best) // 2 :].mean()
    return float(np.interp(typical_best, (UNRELIABLE_SIMILARITY, RELIABLE_SIMILARITY), (0, 1)))


@jit_helper
def add_similarity_evidence(
    emissions: np.ndarray, similarities: np.ndarray, reliability: float
) -> None:
    """Combine `emissions` [observations, padded states] in place with `similarities`.

    `similarities` is [observations, states]. A `reliability` of 0 changes nothing.
    """
    observation_count, state_count = similarities.shape
    count_exponent = 1 - reliability * (1 - COUNT_WEIGHT)
    for step in range(observation_count):
        best = -1.0
        for state in range(state_count):
            best = max(best, similarities[step, state])
        for state in range(state_count):
            margin_cost = min(MARGIN_WEIGHT * (best - similarities[step, state]), MAX_MARGIN_COST)
            log_score = BEST_SIMILARITY_WEIGHT * (best - NEUTRAL_SIMILARITY) - margin_cost
            count_score = emissions[step, LANES + state] ** count_exponent
            emissions[step, LANES + state] = count_score * np.exp(reliability * log_score)
