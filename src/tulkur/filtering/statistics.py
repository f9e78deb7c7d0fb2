"""The statistics that the reports of `filter` and `prune` both show, in bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tulkur.filtering.selection import Columns
from tulkur.reports import charts

HISTOGRAM_BINS = 25
LENGTH_BIN_STARTS = (1, 6, 11, 21, 41)
HistogramRanges = Mapping[str, tuple[float, float]]


def get_example_rank(line: int | np.ndarray) -> int | np.ndarray:
    """Return a multiplicative hash of a line number. The lowest are a repeatable random sample."""
    return line * 2654435761 % 2**32


class LengthBin(NamedTuple):
    """The pairs whose source has a word count in one range."""

    label: str
    pair_count: int
    kept_count: int


class Histograms:
    """The distributions of source length and of some measures, for one group of pairs."""

    def __init__(self, ranges: HistogramRanges) -> None:
        self.ranges = ranges
        self.length_counts = np.zeros(len(LENGTH_BIN_STARTS), int)
        self.measure_counts = defaultdict[str, np.ndarray](lambda: np.zeros(HISTOGRAM_BINS, int))

    def add_pairs(self, columns: Columns, mask: np.ndarray) -> None:
        """Count the pairs that `mask` [pairs] selects. A measure that is absent is skipped."""
        counts, _ = np.histogram(columns["source_words"][mask], [*LENGTH_BIN_STARTS, np.inf])
        self.length_counts += counts
        for name, limits in self.ranges.items():
            if name in columns:
                values = np.clip(columns[name][mask], *limits)
                counts, _ = np.histogram(values, HISTOGRAM_BINS, limits)
                self.measure_counts[name] += counts


class SelectionStatistics:
    """Counts of the kept and the rejected pairs. `histogram_ranges` names the measures to plot."""

    def __init__(self, histogram_ranges: HistogramRanges) -> None:
        self.histogram_ranges = histogram_ranges
        self.pair_count = 0
        self.kept_count = 0
        self.reason_counts = Counter[str]()
        self.kept = Histograms(histogram_ranges)
        self.rejected = Histograms(histogram_ranges)

    def add_chunk(self, columns: Columns, reasons: np.ndarray) -> None:
        """Count a chunk of pairs. `reasons` [pairs] is empty for a kept pair."""
        is_kept = reasons == ""
        self.pair_count += len(is_kept)
        self.kept_count += int(np.count_nonzero(is_kept))
        self.reason_counts.update(reasons[~is_kept])
        self.kept.add_pairs(columns, is_kept)
        self.rejected.add_pairs(columns, ~is_kept & (columns["source_words"] > 0))

    def render_histograms(self) -> list[str]:
        """Return an SVG element for each plotted measure."""
        return [
            charts.render_histogram(
                name,
                *self.histogram_ranges[name],
                kept_counts.tolist(),
                self.rejected.measure_counts[name].tolist(),
            )
            for name, kept_counts in self.kept.measure_counts.items()
        ]

    def list_length_bins(self) -> list[LengthBin]:
        """Return the ranges of source length that contain any pair."""
        labels = [f"{start} to {end - 1}" for start, end in pairwise(LENGTH_BIN_STARTS)]
        labels.append(f"{LENGTH_BIN_STARTS[-1]} or more")
        kept_counts = self.kept.length_counts
        pair_counts = kept_counts + self.rejected.length_counts
        bins = map(LengthBin, labels, pair_counts.tolist(), kept_counts.tolist(), strict=True)
        return [length_bin for length_bin in bins if length_bin.pair_count]
