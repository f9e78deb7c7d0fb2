"""Maps an edit's gain to the fraction of such edits that were right on development data."""

import math
from collections.abc import Sequence

import numpy as np

MIN_BIN_EDITS = 25
MAX_BIN_COUNT = 20

type ConfidenceCurve = list[list[float]]
"""Points [gain, confidence], both ascending."""


def fit_confidence_curve(gains: Sequence[float], is_right: Sequence[bool]) -> ConfidenceCurve:
    """Fit an isotonic regression to bins of the edits. With too few edits, the curve is empty."""
    bin_count = min(len(gains) // MIN_BIN_EDITS, MAX_BIN_COUNT)
    if not bin_count:
        return []
    edit_gains = np.array(gains)
    labels = np.array(is_right)
    bins: list[np.ndarray] = []  # the indices of each bin's edits
    for indices in np.array_split(np.argsort(edit_gains), bin_count):
        bins.append(indices)
        while len(bins) > 1 and _estimate_rate(labels[bins[-2]]) >= _estimate_rate(
            labels[bins[-1]]
        ):
            bins[-2:] = [np.concatenate(bins[-2:])]
    return [
        [round(float(np.median(edit_gains[indices])), 3), round(_estimate_rate(labels[indices]), 4)]
        for indices in bins
    ]


def _estimate_rate(labels: np.ndarray) -> float:
    """Return the fraction of true `labels`, with Laplace smoothing."""
    return (int(np.count_nonzero(labels)) + 1) / (len(labels) + 2)


def compute_confidence(gain: float, curve: ConfidenceCurve) -> float:
    """Interpolate `curve` at `gain`. Without a curve, return the logistic function of `gain`."""
    if not curve:
        return round((1 + math.tanh(gain / 2)) / 2, 4)
    gains, confidences = zip(*curve, strict=True)
    return round(float(np.interp(gain, gains, confidences)), 4)
