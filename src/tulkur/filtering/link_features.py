"""Features of the aligner's candidate links, and their sums by word and by pair."""

from collections.abc import Sequence

import numpy as np

from tulkur.alignment import inference
from tulkur.alignment.inference import LinkPosteriors

SOURCE = 0
TARGET = 1
SIDES = (SOURCE, TARGET)
# A short pair is little evidence, so a prior moves its lexical score toward the middle.
PRIOR_WORD_COUNT = 8
PRIOR_WORD_SCORE = 0.5


class LinkFeatures:
    """The candidate links of a chunk of pairs. Words are numbered across the chunk, per side.

    Attributes:
        word_counts: [pairs, 2], of the source and the target.
        word_indices: [2, links], the word at each end of a link.
        pair_indices: For each side, [words], the pair that contains a word.
        stem_counts: For each side, [words], how often a word's stem occurs in other pairs.
        agreement: [links], the product of the posteriors in both directions.
        translation_scores: [links], from 0 to 1: the translation probability or the spelling
            similarity of the two words, whichever is higher.
        encoder_similarities: [links], from -1 to 1, or 0 without an encoder.
    """

    def __init__(self, posteriors: LinkPosteriors, word_counts: np.ndarray) -> None:
        self.posteriors = posteriors
        self.word_counts = word_counts
        self.stem_counts = posteriors.stem_counts
        pair_range = np.arange(len(word_counts))
        link_pair_indices = np.repeat(pair_range, np.diff(posteriors.links.starts))
        word_offsets = word_counts.cumsum(axis=0) - word_counts
        self.word_indices = word_offsets[link_pair_indices].T + posteriors.links.cells[:, :2].T
        self.pair_indices = [np.repeat(pair_range, side_counts) for side_counts in word_counts.T]

        values = posteriors.values
        self.agreement = np.clip(values[:, inference.FORWARD] * values[:, inference.REVERSE], 0, 1)
        self.encoder_similarities = values[:, inference.ENCODER_SIMILARITY]
        spelling_scores = (values[:, inference.SIMILARITY] - 0.5) / 0.25
        probabilities = values[:, [inference.TARGET_GIVEN_SOURCE, inference.SOURCE_GIVEN_TARGET]]
        best_scores = np.maximum(probabilities.max(axis=1), spelling_scores)
        self.translation_scores = np.clip(best_scores, 0, 1)

    def sum_by_word(self, side: int, link_values: np.ndarray) -> np.ndarray:
        """Sum `link_values` [links] over the links of each word of `side`. Returns [words]."""
        return np.bincount(self.word_indices[side], link_values, len(self.pair_indices[side]))

    def sum_by_pair(self, side: int, word_values: np.ndarray) -> np.ndarray:
        """Sum `word_values` [words] over the words of each pair on `side`. Returns [pairs]."""
        return np.bincount(self.pair_indices[side], word_values, len(self.word_counts))

    def compute_lexical_scores(self, is_measured: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """Return [pairs]: the fraction of words with a confident link to a common translation.

        A rare word without such a link has a lower weight than a frequent one. `is_measured`,
        bool [words] for each side, selects the words. Default: all.
        """
        score_sums = PRIOR_WORD_COUNT * PRIOR_WORD_SCORE
        weight_sums = PRIOR_WORD_COUNT
        for side, stem_counts in enumerate(self.stem_counts):
            link_scores = self.agreement * self.translation_scores**0.25
            word_scores = np.minimum(self.sum_by_word(side, link_scores), 1)
            word_weights = np.maximum(word_scores, (stem_counts + 0.5) / (stem_counts + 3))
            if is_measured is not None:
                word_scores = word_scores * is_measured[side]
                word_weights = word_weights * is_measured[side]
            score_sums += self.sum_by_pair(side, word_scores)
            weight_sums += self.sum_by_pair(side, word_weights)
        return np.asarray(score_sums / weight_sums)
