"""The noise classifier's excluded features and its similarity."""

import numpy as np
import pytest

from tulkur.filtering.noise.classifier import CalibrationSet, ClassifierConfig, fit_classifier

PAIR_COUNT = 200


@pytest.fixture(scope="module")
def classifier():
    """Both features separate the good pairs from both noise types. Feature 1 is excluded."""
    generator = np.random.default_rng(0)
    features = generator.normal(size=(3 * PAIR_COUNT, 2))
    features[:PAIR_COUNT] += 3
    dataset = CalibrationSet(
        features,
        word_counts=generator.integers(5, 80, len(features)),
        parent_indices=np.tile(np.arange(PAIR_COUNT), 2),
        noise_types=np.repeat([0, 1], PAIR_COUNT),
        is_trusted=np.zeros(PAIR_COUNT, bool),
    )
    config = ClassifierConfig(2, 0.04, 0.01, features_excluded_from_misalignment=(1,))
    classifier, _ = fit_classifier(dataset, config, features[:PAIR_COUNT, 0])
    return classifier


def test_an_excluded_feature_affects_every_noise_type_except_misalignment(classifier):
    features = np.array([[1.0, 0.0], [1.0, 3.0]])
    misaligned_log_odds, other_log_odds = classifier.compute_noise_log_odds(
        features, np.array([60, 60])
    )
    assert misaligned_log_odds[0] == pytest.approx(misaligned_log_odds[1])
    assert other_log_odds[0] > other_log_odds[1] + 0.5


def test_similarity_does_not_depend_on_the_noise_priors(classifier):
    inputs = (np.array([[0.0, 1.0], [3.0, 1.0]]), np.array([20, 20]))
    expected = classifier.compute_similarity(classifier.compute_noise_log_odds(*inputs))
    noisier_classifier = classifier._replace(noise_priors=np.array([0.15, 0.1]))
    noise_log_odds = noisier_classifier.compute_noise_log_odds(*inputs)
    assert noisier_classifier.compute_similarity(noise_log_odds) == pytest.approx(expected)
    assert expected[0] < 0 < expected[1]
