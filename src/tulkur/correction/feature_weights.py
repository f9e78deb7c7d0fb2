"""Fitting the weights of an edit's features, by logistic regression."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from tulkur.correction.candidates import Features

L2_PENALTY = 3.0
NEWTON_ITERATIONS = 12
# Added to the log-odds, so that a margin of 0 applies an edit that is right one time in eight.
GAIN_OFFSET = 2.0
TYPO_WEIGHT = 0.25  # of the spellchecker's log-odds, where it is not fitted


def fit_weights_without_typos(
    features: Sequence[Features], is_right: Sequence[bool]
) -> dict[str, float]:
    """Like `fit_feature_weights`, but ignore the edits of misspelled words, and use `TYPO_WEIGHT`.

    Development data often has few such words, and leaves some of them unannotated.
    """
    is_fitted = ["typo" not in row for row in features]
    weights = fit_feature_weights(
        list(compress(features, is_fitted)), list(compress(is_right, is_fitted))
    )
    return weights | {"typo": TYPO_WEIGHT}


def fit_feature_weights(features: Sequence[Features], is_right: Sequence[bool]) -> dict[str, float]:
    """Return weights with which a gain is the log-odds of a right edit, plus `GAIN_OFFSET`."""
    names = sorted({"any_edit", *(name for row in features for name in row)})
    rows = [[row.get(name, 0.0) for name in names] for row in features]
    matrix = np.reshape(rows, (-1, len(names)))  # [edits, names]
    weights = np.zeros(len(names))
    for _ in range(NEWTON_ITERATIONS):
        probabilities = (1 + np.tanh(matrix @ weights / 2)) / 2
        gradient = (probabilities - np.array(is_right)) @ matrix + L2_PENALTY * weights
        hessian = (matrix.T * probabilities * (1 - probabilities)) @ matrix
        weights -= np.linalg.solve(hessian + L2_PENALTY * np.eye(len(names)), gradient)
    weights[names.index("any_edit")] += GAIN_OFFSET
    return dict(zip(names, weights.round(3).tolist(), strict=True))
