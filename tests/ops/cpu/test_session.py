"""The int8 session against the reference session, and cached against uncached decoding."""

import numpy as np
import pytest
from factories import (
    VARIANTS,
    create_test_scorer,
    make_random_ids,
    make_random_model,
    make_random_sources,
)

from tulkur.ops.cpu.gemm import MAX_LEVEL
from tulkur.ops.cpu.quantize import pack_weights
from tulkur.ops.cpu.shortlist import build_token_table, view_token_weights

PRECISIONS = ["float32", "int8"]
MAX_RELATIVE_ERROR = 5 / MAX_LEVEL  # rounding errors are proportional to the quantization step


def run_single_pass(scorer, sources, targets, need_attention=False):
    """Reset the scorer, and return the hidden states of all target tokens from one step."""
    scorer.clear()
    scorer.start(sources)
    token_counts = np.array([len(target) for target in targets], np.int32)
    return scorer.step(np.concatenate(targets).astype(np.int32), token_counts, need_attention)


def compute_log_probabilities(scorer, sources, targets):
    return scorer.log_probabilities(run_single_pass(scorer, sources, targets))


@pytest.mark.parametrize("variant", VARIANTS)
def test_int8_is_close_to_the_reference(variant):
    model = make_random_model(variant)
    sources = make_random_sources(model, 9)
    targets = make_random_ids(9, seed=1)
    reference_scorer = create_test_scorer(model, "float32")
    int8_scorer = create_test_scorer(model, "int8")
    reference_hidden = run_single_pass(reference_scorer, sources, targets, need_attention=True)
    int8_hidden = run_single_pass(int8_scorer, sources, targets, need_attention=True)
    # Read from the sessions, because a monotonic scorer sets some entries to -inf.
    expected = reference_scorer.session.log_probabilities(reference_hidden)
    actual = int8_scorer.session.log_probabilities(int8_hidden)
    assert np.abs(expected - actual).mean() < MAX_RELATIVE_ERROR * expected.std()
    if not model.config.is_language_model:
        assert np.abs(reference_scorer.attention - int8_scorer.attention).max() < 0.1
        np.testing.assert_allclose(int8_scorer.attention.sum(axis=1), 1, atol=1e-4)


def test_int8_stays_accurate_with_outlier_features():
    model = make_random_model()
    sources = make_random_ids(5)
    targets = make_random_ids(5, seed=1)
    for name in model.weights:
        if name.endswith("feed_forward.norm.weight"):  # the two scalings cancel in float32
            model.weights[name][:2] *= 30
            model.weights[name.replace("weight", "bias")][:2] *= 30
            model.weights[name.replace("norm", "up")][:, :2] /= 30
    expected = compute_log_probabilities(create_test_scorer(model, "float32"), sources, targets)
    actual = compute_log_probabilities(create_test_scorer(model, "int8"), sources, targets)
    assert np.abs(expected - actual).mean() < MAX_RELATIVE_ERROR * expected.std()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_token_scores_and_top_k_match_the_full_log_softmax(precision):
    scorer = create_test_scorer(make_random_model(), precision)
    hidden = run_single_pass(scorer, make_random_ids(20), make_random_ids(20, seed=1))
    log_probabilities = scorer.log_probabilities(hidden)
    row_count, vocab_size = log_probabilities.shape
    np.testing.assert_allclose(np.exp(log_probabilities).sum(axis=1), 1, atol=1e-4)

    target_ids = np.arange(row_count, dtype=np.int32) * 7 % vocab_size
    expected = log_probabilities[np.arange(row_count), target_ids]
    np.testing.assert_allclose(scorer.token_scores(hidden, target_ids), expected, atol=1e-5)

    suppressed_ids = np.array([0, 1, 300], np.int32)
    ids, scores = scorer.top_k(hidden, 5, suppressed_ids)
    log_probabilities[:, suppressed_ids] = -np.inf
    np.testing.assert_allclose(scores, -np.sort(-log_probabilities)[:, :5], atol=1e-5)
    np.testing.assert_allclose(scores, np.take_along_axis(log_probabilities, ids, 1), atol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "variant", [name for name in VARIANTS if name not in ("marian", "wide heads")]
)
def test_incremental_decoding_equals_a_single_pass(variant, precision):
    """Start, step, drop and select at random, for long enough that KV slots are reclaimed."""
    model = make_random_model(variant)
    generator = np.random.default_rng(0)
    cached_scorer = create_test_scorer(model, precision)
    uncached_scorer = create_test_scorer(model, precision)
    # The last id is the step token of a model with monotonic attention.
    allowed_ids = [2, 3, 4, model.config.target_vocabulary - 1]
    sources = []
    prefixes = []
    for iteration in range(28):
        if iteration % 9 == 0:
            new_sources = make_random_sources(model, 3, seed=iteration, longest=20 + 2 * iteration)
            cached_scorer.start(new_sources)
            sources += new_sources
            prefixes += [[] for _ in new_sources]

        token_counts = generator.integers(1, 4, len(prefixes)).astype(np.int32)
        new_ids = [generator.choice(allowed_ids, count).tolist() for count in token_counts]
        hidden = cached_scorer.step(np.concatenate(new_ids).astype(np.int32), token_counts)
        prefixes = [prefix + ids for prefix, ids in zip(prefixes, new_ids, strict=True)]
        if iteration % 13 == 0:
            last_rows = np.cumsum([len(prefix) for prefix in prefixes]) - 1
            expected = compute_log_probabilities(uncached_scorer, sources, prefixes)[last_rows]
            actual = cached_scorer.log_probabilities(hidden)[token_counts.cumsum() - 1]
            np.testing.assert_allclose(actual, expected, atol=0 if precision == "int8" else 1e-4)

        drop_counts = generator.integers(0, 2, len(prefixes)).astype(np.int32)
        cached_scorer.drop(drop_counts)
        prefixes = [
            prefix[: len(prefix) - count]
            for prefix, count in zip(prefixes, drop_counts, strict=True)
        ]

        selected_indices = generator.integers(0, len(prefixes), 12).astype(np.int32)
        cached_scorer.select(selected_indices)
        sources = [sources[index] for index in selected_indices]
        prefixes = [prefixes[index] for index in selected_indices]


def test_an_outlier_activation_is_spread_over_the_whole_row():
    """Confined to one block of 64, it would leave almost no levels for the other blocks."""
    row = np.random.default_rng(0).standard_normal((1, 1024), np.float32)
    row[0, 5] = 1000
    packed = pack_weights(row, None, np.ones(1024, np.float32))
    levels = view_token_weights(build_token_table(packed), 1024)[0].astype(np.float32)
    assert np.abs(levels).min() > 0.5 * np.abs(levels).max()
