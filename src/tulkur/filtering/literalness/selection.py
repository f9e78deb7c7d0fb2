"""The criteria by which `prune` keeps a pair: limits on the measures, and a budget."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tulkur.errors import TulkurError
from tulkur.filtering.literalness.encoder_score import EncoderMeasures
from tulkur.filtering.literalness.measures import (
    COLUMNS,
    REJECTION_REASONS,
    MeasuredChunk,
    list_chunk_paths,
)
from tulkur.filtering.literalness.settings import DEFAULT_KEEP_FRACTION, PruningSettings
from tulkur.filtering.selection import Budget, Columns, ScoredChunk

SCORE_DIGITS = 4  # for all measures, as in scores.tsv, so that a limit applies to the shown value


class MeasureLimit(NamedTuple):
    """A minimum or a maximum for one column of scores.tsv."""

    column: str
    value: float
    is_minimum: bool

    @property
    def rejection_reason(self) -> str:
        return f"{self.column} {'below' if self.is_minimum else 'above'} {self.value:g}"

    def find_violations(self, columns: Columns) -> np.ndarray:
        """Return bool [pairs]: which pairs are beyond the limit."""
        values = columns[self.column]
        return values < self.value if self.is_minimum else values > self.value


STRICT_LIMITS = (
    MeasureLimit("one_to_one", 0.9, is_minimum=True),
    MeasureLimit("reproducibility", 0.9, is_minimum=True),
    MeasureLimit("crossings", 0.1, is_minimum=False),
    MeasureLimit("names", 0.5, is_minimum=False),
)
"""The definition of a word-for-word pair, which is the same for every corpus."""


def mark_word_for_word(columns: Columns) -> np.ndarray:
    """Return bool [pairs]: which pairs are within STRICT_LIMITS, of the measures that exist."""
    limits = [limit for limit in STRICT_LIMITS if limit.column in columns]
    return np.asarray(~np.any([limit.find_violations(columns) for limit in limits], axis=0))


def parse_limits(settings: PruningSettings) -> list[MeasureLimit]:
    """Return the limits from the options `min`, `min_score` and `max`.

    Raises:
        TulkurError: If a limit names an unknown measure, or one that requires an encoder.
    """
    minimums = dict(settings.min)
    if settings.min_score is not None:
        minimums["score"] = settings.min_score
    limits = []
    for values, is_minimum in ((minimums, True), (settings.max, False)):
        for name, value in values.items():
            column = name.replace("-", "_")
            if column not in COLUMNS:
                raise TulkurError(f"there is no measure {name!r}; choose from {', '.join(COLUMNS)}")
            if column in EncoderMeasures._fields and not settings.encoder:
                raise TulkurError(f"the measure {name!r} requires --encoder")
            limits.append(MeasureLimit(column, value, is_minimum))
    return limits


class PruningSelection:
    """The `Selection` of `prune`, over the chunk files in `directory`."""

    score_digits = SCORE_DIGITS

    def __init__(
        self, directory: Path, limits: list[MeasureLimit], settings: PruningSettings
    ) -> None:
        self.directory = directory
        self.limits = list(limits)
        column_names = MeasuredChunk.read(list_chunk_paths(directory)[0]).measures.column_names
        for limit in limits:
            if limit.column not in column_names:
                raise TulkurError(
                    f"an earlier release scored the pairs in {directory.parent} without the "
                    f"measure {limit.column!r}; add --overwrite to score them again"
                )
        if settings.strict:
            overridden = {(limit.column, limit.is_minimum) for limit in limits}
            self.limits += [
                limit
                for limit in STRICT_LIMITS
                if limit.column in column_names
                and (limit.column, limit.is_minimum) not in overridden
            ]
        keep_fraction = settings.keep
        if keep_fraction is None:
            keep_fraction = 1.0 if self.limits else DEFAULT_KEEP_FRACTION
        self.budget: Budget | None = Budget(settings.keep_count, keep_fraction)

    def iter_chunks(self) -> Iterator[ScoredChunk[MeasuredChunk]]:
        """Yield the scores of all pairs. A pair that passes the checks and the limits costs 1."""
        start = 0
        for path in list_chunk_paths(self.directory):
            chunk = MeasuredChunk.read(path)
            table = chunk.measures.table
            rounded_table = table.astype(float).round(SCORE_DIGITS) + 0.0  # -0.0 + 0.0 is 0.0
            column_names = chunk.measures.column_names.tolist()
            columns = dict(zip(column_names, rounded_table.T, strict=True))
            failures = self._find_failures(chunk.reason_codes, columns)
            is_candidate = failures == ""
            explanations = _explain_low_scores(dict(zip(column_names, table.T, strict=True)))
            reasons = np.where(is_candidate, explanations, failures)
            yield ScoredChunk(start, columns, np.where(is_candidate, 1, 0), reasons, chunk)
            start += len(table)

    def _find_failures(self, reason_codes: np.ndarray, columns: Columns) -> np.ndarray:
        """Return str [pairs]: the first check or limit that a pair fails, or an empty string."""
        failures = np.array(REJECTION_REASONS, object)[reason_codes]
        is_unscored = (failures == "") & (columns["score"] == 0)
        failures[is_unscored] = "no links"
        if "names" in columns:
            failures[is_unscored & (columns["names"] > 0)] = "only names"
        for limit in self.limits:
            failures[(failures == "") & limit.find_violations(columns)] = limit.rejection_reason
        return failures


def _explain_low_scores(measures: Columns) -> np.ndarray:
    """Return str [pairs]: each pair's largest deficit."""
    aligned_fractions = 1 - measures["unaligned"]
    known_word_counts = np.maximum(measures["source_words"] * (1 - measures["unknown"]), 1)
    deficits = {
        "words without a counterpart": measures["unaligned"],
        "unusual translations": aligned_fractions - measures["reproducibility"],
        "changed word order": 1 - measures["kendall_tau"],
        "words that do not pair one to one": aligned_fractions - measures["one_to_one"],
        "too few known words to tell": 3 / known_word_counts**2,
    }
    if "similarity" in measures:  # the encoder also knows the words that are rare in the corpus
        deficits["too few known words to tell"] = 3 / np.maximum(measures["source_words"], 1) ** 2
    reasons = np.array([f"lower score: {name}" for name in deficits], object)
    return reasons[np.argmax(list(deficits.values()), axis=0)]
