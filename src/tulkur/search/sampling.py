"""Temperature sampling and top-k sampling of the next token."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tulkur.ops.interface import Floats, Ints
from tulkur.search.beam import TargetConstraints
from tulkur.search.scorer import Scorer
from tulkur.search.settings import SearchSettings
from tulkur.search.shortlist import ShortlistScorer


class Sampler:
    """Samples tokens independently of batching.

    Each random number depends only on `settings.seed`, the sentence's key and the position.
    """

    def __init__(
        self,
        settings: SearchSettings,
        sentence_keys: Sequence[Sequence[int]],
        target: TargetConstraints,
    ) -> None:
        self.settings = settings
        self.sentence_keys = sentence_keys
        self.target = target

    def sample(
        self, scorer: Scorer | ShortlistScorer, hidden: Any, sentence_indices: Ints, positions: Ints
    ) -> tuple[Ints, Floats]:
        """Return one token per row and its untempered log-probability, both [rows, 1].

        Args:
            sentence_indices: [rows], indices into `sentence_keys`.
            positions: [rows], the number of tokens generated so far.
        """
        settings = self.settings
        eos_id = self.target.eos_id
        suppressed_ids = self.target.suppressed_token_ids
        is_too_short = positions < settings.min_length
        if settings.top_k:
            ids, scores = scorer.top_k(hidden, settings.top_k + 1, suppressed_ids)
            is_early_eos = (ids == eos_id) & is_too_short[:, None]
            is_beyond_top_k = (~is_early_eos).cumsum(axis=1) > settings.top_k
            scores[is_early_eos | is_beyond_top_k] = -np.inf
        else:
            scores = scorer.log_probabilities(hidden)
            scores[:, suppressed_ids] = -np.inf
            scores[is_too_short, eos_id] = -np.inf
            ids = np.broadcast_to(np.arange(scores.shape[1], dtype=np.int32), scores.shape)
        weights = np.exp((scores - scores.max(axis=1, keepdims=True)) / settings.temperature)
        cumulative_weights = weights.cumsum(axis=1, dtype=np.float64)
        uniform_values = [
            np.random.default_rng([settings.seed, *self.sentence_keys[index], position]).random()
            for index, position in zip(sentence_indices.tolist(), positions.tolist(), strict=True)
        ]
        thresholds = np.array(uniform_values)[:, None] * cumulative_weights[:, -1:]
        columns = (cumulative_weights > thresholds).argmax(axis=1)[:, None]
        return np.take_along_axis(ids, columns, 1), np.take_along_axis(scores, columns, 1)
