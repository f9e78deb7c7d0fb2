"""Selects the best-scoring pairs within a budget, in bounded memory."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

Columns = dict[str, np.ndarray]
"""The measures in scores.tsv by name, each [pairs], with `score` first."""


class ScoredChunk[Details](NamedTuple):
    """The scores of consecutive pairs."""

    start: int  # the index of the first pair in the corpus
    columns: Columns
    costs: np.ndarray  # [pairs]: how much of the budget a pair uses; 0 if it may not be kept
    rejection_reasons: np.ndarray  # str [pairs]: the reason to report if a pair is not kept
    details: Details  # what the job's other output files need


class Budget(NamedTuple):
    """The maximum total cost of the kept pairs: `max_cost`, or else a fraction of all pairs."""

    max_cost: int | None
    pair_fraction: float

    def resolve_max_cost(self, pair_count: int) -> int:
        """Return the maximum total cost for a corpus of `pair_count` pairs."""
        return round(self.pair_fraction * pair_count) if self.max_cost is None else self.max_cost


class Selection[Details](Protocol):
    """A job's stored scores, together with the user's criteria for keeping a pair."""

    score_digits: int
    """The decimal digits of a score, both in ranking and in scores.tsv."""
    budget: Budget | None
    """None keeps every pair whose cost is above 0."""

    def iter_chunks(self) -> Iterator[ScoredChunk[Details]]:
        """Yield the scores of all pairs, in corpus order."""


class BudgetSelector:
    """Selects the best pairs with a histogram of their scores, so that nothing is sorted.

    Pass all pairs to `add_candidates`, call `set_budget`, and pass them to `select_pairs` in order.
    """

    def __init__(self, score_digits: int) -> None:
        self.score_scale = 10**score_digits
        self.bin_costs = np.zeros(self.score_scale + 1, np.int64)
        self.cutoff_bin = 0
        self.remaining_tie_budget = 0  # for pairs in `cutoff_bin`, of which the earliest are kept

    def _compute_bins(self, scores: np.ndarray) -> np.ndarray:
        return np.rint(scores * self.score_scale).astype(np.int64)

    def add_candidates(self, scores: np.ndarray, costs: np.ndarray) -> None:
        """Add `scores` [pairs], from 0 to 1. A pair with a cost of 0 is not a candidate."""
        np.add.at(self.bin_costs, self._compute_bins(scores), costs.astype(np.int64))

    def set_budget(self, max_cost: int) -> None:
        """Find the lowest score that can be kept within a total cost of `max_cost`."""
        costs_above_bin = self.bin_costs[::-1].cumsum()[::-1] - self.bin_costs
        self.cutoff_bin = int(np.argmax(costs_above_bin <= max_cost))
        self.remaining_tie_budget = max_cost - int(costs_above_bin[self.cutoff_bin])

    def select_pairs(self, scores: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return bool [pairs]: which of the next pairs are kept."""
        bins = self._compute_bins(scores)
        tie_costs = np.where(bins == self.cutoff_bin, costs.astype(np.int64), 0)
        is_kept_tie = (tie_costs > 0) & (tie_costs.cumsum() <= self.remaining_tie_budget)
        self.remaining_tie_budget -= int(tie_costs.sum())
        return np.asarray((costs > 0) & ((bins > self.cutoff_bin) | is_kept_tie))


def iter_decisions[Details](
    selection: Selection[Details],
) -> Iterator[tuple[ScoredChunk[Details], np.ndarray]]:
    """Yield each chunk with its reasons, str [pairs]. The reason of a kept pair is empty.

    With a budget, the scores are read twice: the first pass finds the cutoff score.
    """
    selector = None
    if selection.budget is not None:
        selector = BudgetSelector(selection.score_digits)
        pair_count = 0
        for chunk in selection.iter_chunks():
            selector.add_candidates(chunk.columns["score"], chunk.costs)
            pair_count += len(chunk.costs)
        selector.set_budget(selection.budget.resolve_max_cost(pair_count))
    for chunk in selection.iter_chunks():
        if selector:
            is_kept = selector.select_pairs(chunk.columns["score"], chunk.costs)
        else:
            is_kept = chunk.costs > 0
        yield chunk, np.where(is_kept, "", chunk.rejection_reasons)
