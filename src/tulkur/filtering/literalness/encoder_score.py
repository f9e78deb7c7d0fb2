"""The measures and the score that `prune` adds with an encoder.

The constants were tuned on the odd lines of a set in which people labeled each link as literal
or not, with two encoders and with corpora of two sizes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tulkur.alignment.aligner import WordPair
from tulkur.alignment.inference import PROBABILITY
from tulkur.alignment.link_classifier import compute_relative_lengths
from tulkur.filtering.link_features import PRIOR_WORD_SCORE, SIDES, LinkFeatures

# The ranges in which a word's value rises from 0 to 1.
SIMILARITY_RANGE = (0.45, 0.75)
LOG_LIKELIHOOD_RATIO_RANGE = (-3.0, 5.0)  # nats
SIMILARITY_WEIGHT = 0.46  # the rest of the score is the likelihood
# A longer pair offers each word more candidates, and so a more similar link by coincidence.
LENGTH_EXPONENT = -0.055
MIN_DISCOUNTED_LENGTH = 12  # words on both sides


class EncoderMeasures(NamedTuple):
    """Each field is [pairs], from 0 to 1. The field names are columns of scores.tsv."""

    similarity: np.ndarray
    likelihood: np.ndarray

    def compute_scores(self, word_counts: np.ndarray) -> np.ndarray:
        """Return [pairs], from 0 to 1. `word_counts` is [pairs, 2]."""
        scores = SIMILARITY_WEIGHT * self.similarity + (1 - SIMILARITY_WEIGHT) * self.likelihood
        relative_lengths = np.maximum(word_counts.sum(axis=1) / MIN_DISCOUNTED_LENGTH, 1)
        return np.asarray(scores * relative_lengths**LENGTH_EXPONENT)


def compute_encoder_measures(
    features: LinkFeatures, word_pairs: Sequence[WordPair], is_measured: Sequence[np.ndarray]
) -> EncoderMeasures:
    """Average over the words that `is_measured` marks, which is bool [words] for each side.

    A literal translation may add function words. The similarity allows for them in two ways, and
    is the mean of both: it takes the better side alone, and it weights the words by their length.
    """
    posteriors = features.posteriors
    link_similarities = posteriors.values[:, PROBABILITY] * features.encoder_similarities
    similarities = []
    likelihoods = []
    length_weights = []
    for side in SIDES:
        best_similarities = np.zeros(len(is_measured[side]))
        np.maximum.at(best_similarities, features.word_indices[side], link_similarities)
        similarities.append(np.interp(best_similarities, SIMILARITY_RANGE, (0, 1)))
        log_ratios = posteriors.log_likelihood_ratios[side]
        likelihoods.append(np.interp(log_ratios, LOG_LIKELIHOOD_RATIO_RANGE, (0, 1)))
        words = [word for pair in word_pairs for word in pair[side]]
        length_weights.append(compute_relative_lengths(words) * is_measured[side])

    def compute_mean(
        values: Sequence[np.ndarray], weights: Sequence[np.ndarray], sides: Sequence[int]
    ) -> np.ndarray:
        """Return [pairs]: the weighted mean over `sides`, with a prior of one word."""
        value_sums = sum(features.sum_by_pair(side, values[side] * weights[side]) for side in sides)
        weight_sums = sum(features.sum_by_pair(side, weights[side]) for side in sides)
        return np.asarray((value_sums + PRIOR_WORD_SCORE) / (weight_sums + 1))

    side_means = [compute_mean(similarities, is_measured, [side]) for side in SIDES]
    weighted_mean = compute_mean(similarities, length_weights, SIDES)
    return EncoderMeasures(
        similarity=(np.max(side_means, axis=0) + weighted_mean) / 2,
        likelihood=compute_mean(likelihoods, is_measured, SIDES),
    )
