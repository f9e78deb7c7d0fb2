"""Estimates the probability that a pair is a good translation from its features.

For each type of synthetic noise, a logistic regression gives the log-odds of that type against
good pairs. The good pairs are those of the clean corpus, and those of the noisy corpus to the
degree that they seem good, so the classifier fits the corpus's domain. Expectation-maximization
estimates which pairs are good and how common each noise type is (as for presence-only data, Ward
et al. 2009).

Class 0 is the good pairs, and class 1 + t is noise type t. Noise type 0 is misalignment.
"""

from typing import NamedTuple

import numpy as np

GOOD_CLASS = 0
MISALIGNED_CLASS = 1
EM_ITERATIONS = 24
WARMUP_ITERATIONS = 2
# The L2 penalty is strong because real noise is subtler than the synthetic noise.
BASE_L2_PENALTY = 5.0
L2_PENALTY_PER_PAIR = 0.12
MAX_FALSE_REJECTION_RATE = 0.04
MAX_NOISE_PRIOR = 0.15  # no corpus consists of one type
MAX_NEGATIVE_WEIGHT = 12  # relative to its pair's; a type that applies to few pairs stays rare
DEFAULT_THRESHOLD = 0.4  # rejecting a good pair costs more than keeping a doubtful one


class ClassifierConfig(NamedTuple):
    """The hyperparameters that depend on the set of noise types and features."""

    noise_type_count: int
    initial_noise_prior: float  # of each type
    min_noise_prior: float  # a sample may miss a type that the corpus contains
    # The indices of the features that have no weight in the log-odds of misalignment.
    features_excluded_from_misalignment: tuple[int, ...] = ()


class CalibrationSet(NamedTuple):
    """The rows are the calibration pairs, followed by the negatives generated from them."""

    features: np.ndarray  # [rows, features]
    word_counts: np.ndarray  # [rows], of both sides together
    parent_indices: np.ndarray  # [negatives]: the calibration pair that each was generated from
    noise_types: np.ndarray  # [negatives]
    is_trusted: np.ndarray  # bool [calibration pairs]


def _build_design_matrix(
    features: np.ndarray, word_counts: np.ndarray, feature_statistics: np.ndarray
) -> np.ndarray:
    """Return [rows, 2 * features + 2]: the standardized features and an intercept, twice.

    The first copy is scaled by log length, since the same mean is more evidence in a longer pair.
    """
    means, deviations = feature_statistics
    intercept = np.ones((len(features), 1))
    standardized = np.hstack([np.clip((features - means) / deviations, -6, 6), intercept])
    log_lengths = np.log(np.clip(word_counts, 4, 150) / 30)[:, None]
    return np.hstack([standardized * log_lengths, standardized])


class NoiseClassifier(NamedTuple):
    """A multinomial logistic regression with class priors. The field order is stored."""

    feature_statistics: np.ndarray  # [2, features]: means and standard deviations
    weights: np.ndarray  # [1 + noise types, 2 * features + 2]
    noise_priors: np.ndarray  # [noise types]: their fractions of the corpus

    @property
    def good_prior(self) -> float:
        return max(1 - self.noise_priors.sum(), 0.1)

    def compute_noise_log_odds(self, features: np.ndarray, word_counts: np.ndarray) -> np.ndarray:
        """Return [noise types, pairs]: the log-odds of each noise type against a good pair.

        Args:
            features: [pairs, features].
            word_counts: [pairs], of both sides together.
        """
        design_matrix = _build_design_matrix(features, word_counts, self.feature_statistics)
        logits = self._compute_logits(design_matrix)
        return np.asarray(logits[GOOD_CLASS + 1 :] - logits[GOOD_CLASS])

    def compute_similarity(self, noise_log_odds: np.ndarray) -> np.ndarray:
        """Return [pairs]: the log-likelihood ratio of a good pair to a misaligned one.

        Unlike `noise_log_odds` [noise types, pairs], it does not include the class priors.
        """
        noise_type = MISALIGNED_CLASS - 1
        prior_log_odds = np.log(self.noise_priors[noise_type] / self.good_prior)
        return np.asarray(prior_log_odds - noise_log_odds[noise_type])

    def compute_posteriors(self, design_matrix: np.ndarray) -> np.ndarray:
        """Return the class probabilities [1 + noise types, rows]."""
        return _softmax(self._compute_logits(design_matrix))

    def _compute_logits(self, design_matrix: np.ndarray) -> np.ndarray:
        log_priors = np.log([self.good_prior, *self.noise_priors])
        return np.asarray(self.weights @ design_matrix.T + log_priors[:, None])


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=0))
    return np.asarray(odds / odds.sum(axis=0))


def _apply_newton_step(
    weights: np.ndarray,
    design_matrix: np.ndarray,
    labels: np.ndarray,
    row_weights: np.ndarray,
    config: ClassifierConfig,
) -> None:
    """Update `weights` in place, class by class, on the weighted, L2-penalized log-likelihood.

    `design_matrix` is [rows, 2 * features + 3]: it ends with the clean corpus's intercept.
    """
    column_count = design_matrix.shape[1]
    feature_count = (column_count - 3) // 2
    l2_penalty = BASE_L2_PENALTY + L2_PENALTY_PER_PAIR * row_weights.sum() / len(weights)
    intercept_penalties = [1.0, 1.0]
    penalties = np.append(np.full(column_count - 2, l2_penalty), intercept_penalties)
    excluded_features = np.array(config.features_excluded_from_misalignment, int)
    is_trainable = np.ones(weights.shape, bool)
    for columns in (excluded_features, feature_count + 1 + excluded_features):
        is_trainable[np.ix_([GOOD_CLASS, MISALIGNED_CLASS], columns)] = False
    logits = weights.astype(np.float32) @ design_matrix.T  # [classes, rows]
    for label, class_weights in enumerate(weights):
        probabilities = _softmax(logits)[label]
        residuals = np.where(labels == label, probabilities - 1, probabilities)
        gradient = (row_weights * residuals) @ design_matrix + penalties * class_weights
        # The added curvature keeps a step from overshooting where the classes are separable.
        curvatures = row_weights * (probabilities * (1 - probabilities) + 0.02)
        scaled_matrix = design_matrix * np.sqrt(curvatures)[:, None]
        hessian = scaled_matrix.T @ scaled_matrix + np.diag(penalties)
        mask = is_trainable[label]
        class_weights[mask] -= np.linalg.solve(hessian[np.ix_(mask, mask)], gradient[mask])
        logits[label] = design_matrix @ class_weights.astype(np.float32)


def fit_classifier(
    dataset: CalibrationSet, config: ClassifierConfig, initial_scores: np.ndarray
) -> tuple[NoiseClassifier, np.ndarray]:
    """Return the classifier, and each calibration pair's probability of being good.

    Initially the good pairs are the trusted ones, and the better half of the others according to
    `initial_scores` [calibration pairs].
    """
    features = dataset.features.astype(float)
    pair_count = len(dataset.is_trusted)
    noise_type_count = config.noise_type_count
    feature_statistics = np.stack([features.mean(axis=0), np.maximum(features.std(axis=0), 0.1)])
    design_matrix = _build_design_matrix(features, dataset.word_counts, feature_statistics)
    # The clean corpus has separate intercepts, because the models fit its domain better.
    is_trusted_row = np.concatenate(
        [dataset.is_trusted, dataset.is_trusted[dataset.parent_indices]]
    )
    design_matrix = np.column_stack([design_matrix.astype(np.float32), is_trusted_row])
    labels = np.concatenate([np.full(pair_count, GOOD_CLASS), 1 + dataset.noise_types])
    classifier = NoiseClassifier(
        feature_statistics,
        weights=np.zeros((1 + noise_type_count, design_matrix.shape[1])),
        noise_priors=np.full(noise_type_count, config.initial_noise_prior),
    )
    is_unlabeled = ~dataset.is_trusted
    median_score = np.median(initial_scores[is_unlabeled] if is_unlabeled.any() else 0)
    good_probabilities = np.where(dataset.is_trusted | (initial_scores >= median_score), 1.0, 0.0)
    for iteration in range(EM_ITERATIONS):
        # Without sharpening, noise with a probability near 0.5 would be learned as good.
        squares = good_probabilities**2
        pair_weights = squares / (squares + (1 - good_probabilities) ** 2)
        row_weights = np.concatenate([pair_weights, pair_weights[dataset.parent_indices]])
        class_totals = np.maximum(np.bincount(labels, row_weights), 1)
        row_weights *= np.minimum(pair_weights.sum() / class_totals, MAX_NEGATIVE_WEIGHT)[labels]
        _apply_newton_step(
            classifier.weights, design_matrix, labels, row_weights.astype(np.float32), config
        )
        if iteration >= WARMUP_ITERATIONS:
            posteriors = classifier.compute_posteriors(design_matrix[:pair_count][is_unlabeled])
            good_probabilities[is_unlabeled] = posteriors[GOOD_CLASS]
            noise_counts = posteriors[GOOD_CLASS + 1 :].sum(axis=1) + 10 * classifier.noise_priors
            noise_priors = noise_counts / (np.count_nonzero(is_unlabeled) + 10)
            classifier.noise_priors[:] = noise_priors.clip(config.min_noise_prior, MAX_NOISE_PRIOR)
    weights_without_clean_intercept = classifier.weights[:, :-1]
    return classifier._replace(weights=weights_without_clean_intercept), good_probabilities


def find_min_error_threshold(
    scores: np.ndarray,
    dataset: CalibrationSet,
    classifier: NoiseClassifier,
    good_probabilities: np.ndarray,
) -> float:
    """Return the threshold on another score, `scores` [rows], with the fewest expected errors.

    It rejects at most `MAX_FALSE_REJECTION_RATE` of the good pairs. `classifier` and
    `good_probabilities` are the results of `fit_classifier`.
    """
    good_weights = good_probabilities
    if not dataset.is_trusted.all():
        good_weights = np.where(dataset.is_trusted, 0.0, good_probabilities)
    noise_weights = good_weights[dataset.parent_indices]
    type_totals = np.bincount(dataset.noise_types, noise_weights, len(classifier.noise_priors))
    noise_weights *= (classifier.noise_priors / np.maximum(type_totals, 1))[dataset.noise_types]
    good_weights = good_weights / max(good_weights.sum(), 1)
    order = np.argsort(scores, kind="stable")
    rejected_good = np.concatenate([good_weights, np.zeros_like(noise_weights)])[order].cumsum()
    rejected_noise = np.concatenate([np.zeros_like(good_weights), noise_weights])[order].cumsum()
    gains = rejected_noise - classifier.good_prior * rejected_good
    gains = np.where(rejected_good <= MAX_FALSE_REJECTION_RATE, gains, -1)
    return float(scores[order[gains.argmax()]])
