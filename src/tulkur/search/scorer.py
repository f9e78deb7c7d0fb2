"""The interface between search and a model, and an ensemble that implements it."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tulkur.ops.interface import Floats, Ints, ShortlistBatch


class Scorer(Protocol):
    """A model with the KV cache of a list of hypotheses. It belongs to one worker."""

    attention: Floats | None
    """[rows, max_source_length]: the cross-attention of the last `step`, if it was requested."""

    def clear(self) -> None:
        """Remove all hypotheses."""

    def start(self, sources: Sequence[Sequence[int]], /) -> None:
        """Encode `sources`, and append an empty hypothesis for each to the existing ones."""

    def step(self, tokens: Ints, counts: Ints | None = None, attention: bool = False, /) -> Any:
        """Run the decoder on new tokens, and return hidden states with one row per token.

        The result is valid until the next `start` or `step`.

        Args:
            tokens: [rows], packed by hypothesis. The first token of an empty hypothesis is
                replaced by the model's decoder start token.
            counts: [hypotheses], the number of tokens of each. Default: one each.
            attention: Whether to set the `attention` attribute.
        """

    def select(self, hypothesis_indices: Ints, /) -> None:
        """Reorder the KV cache to hold these hypotheses. An index may occur more than once."""

    def drop(self, counts: Ints, /) -> None:
        """Remove the last `counts` [hypotheses] tokens of each hypothesis."""

    def top_k(
        self, hidden: Any, k: int, suppressed_token_ids: Ints, may_screen: bool = False, /
    ) -> tuple[Ints, Floats]:
        """Return the ids and log-probabilities [rows, k] of the best tokens, best first.

        `may_screen` permits the approximation that `Session.top_k` describes.
        """

    def log_probabilities(self, hidden: Any, /) -> Floats:
        """Return the log-probabilities [rows, vocab_size] of all tokens."""

    def token_scores(self, hidden: Any, tokens: Ints, /) -> Floats:
        """Return the log-probabilities [rows] of `tokens` [rows]."""

    def score_shortlist(self, hidden: Any, shortlists: ShortlistBatch, /) -> Floats:
        """Return log-probabilities [rows, max_count] over each shortlist, padded with -inf."""


class Ensemble:
    """A `Scorer` whose scores are a weighted sum of its members' log-probabilities.

    The members must share their vocabularies. The sum is not renormalized.
    """

    def __init__(self, members: Sequence[Scorer], weights: Sequence[float]) -> None:
        self.members = members
        self.weights = np.array(weights, np.float32)
        self.attention: Floats | None = None

    def clear(self) -> None:
        """Remove all hypotheses from every member."""
        for member in self.members:
            member.clear()

    def start(self, sources: Sequence[Sequence[int]]) -> None:
        """Encode `sources` with every member."""
        for member in self.members:
            member.start(sources)

    def step(self, tokens: Ints, counts: Ints | None = None, attention: bool = False) -> list[Any]:
        """Return each member's hidden states. Attention is that of the first with an encoder."""
        hidden = [member.step(tokens, counts, attention) for member in self.members]
        if attention:
            matrices = (member.attention for member in self.members)
            self.attention = next(
                matrix for matrix in matrices if matrix is not None and matrix.size
            )
        return hidden

    def select(self, hypothesis_indices: Ints) -> None:
        """Reorder every member's KV cache."""
        for member in self.members:
            member.select(hypothesis_indices)

    def drop(self, counts: Ints) -> None:
        """Remove the last `counts` [hypotheses] tokens in every member."""
        for member in self.members:
            member.drop(counts)

    def top_k(
        self, hidden: list[Any], k: int, suppressed_token_ids: Ints, may_screen: bool = False
    ) -> tuple[Ints, Floats]:
        """Return the ids and weighted scores [rows, k] of the best tokens, best first."""
        scores = self.log_probabilities(hidden)
        scores[:, suppressed_token_ids] = -np.inf
        rows = np.arange(len(scores))
        top_ids = []
        top_scores = []
        for _ in range(k):  # for a small k, repeated argmax is faster than partitioning
            ids = scores.argmax(axis=1)
            top_ids.append(ids)
            top_scores.append(scores[rows, ids])
            scores[rows, ids] = -np.inf
        return np.stack(top_ids, axis=1).astype(np.int32), np.stack(top_scores, axis=1)

    def log_probabilities(self, hidden: list[Any]) -> Floats:
        """Return the weighted scores [rows, vocab_size] of all tokens."""
        pairs = zip(self.members, hidden, strict=True)
        return self._sum_weighted([member.log_probabilities(states) for member, states in pairs])

    def token_scores(self, hidden: list[Any], tokens: Ints) -> Floats:
        """Return the weighted scores [rows] of `tokens` [rows]."""
        pairs = zip(self.members, hidden, strict=True)
        return self._sum_weighted([member.token_scores(states, tokens) for member, states in pairs])

    def score_shortlist(self, hidden: list[Any], shortlists: ShortlistBatch) -> Floats:
        """Return the weighted scores [rows, max_count] over each shortlist, padded with -inf."""
        pairs = zip(self.members, hidden, strict=True)
        return self._sum_weighted(
            [member.score_shortlist(states, shortlists) for member, states in pairs]
        )

    def _sum_weighted(self, member_scores: list[Floats]) -> Floats:
        total = member_scores[0] * self.weights[0]
        for scores, weight in zip(member_scores[1:], self.weights[1:], strict=True):
            total += scores * weight
        return total
