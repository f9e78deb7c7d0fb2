"""The screened top k against the exact output layer."""

import numpy as np
import pytest

from tulkur.ops.cpu import screening
from tulkur.ops.cpu.session import Int8Session
from tulkur.ops.cpu.tape import WorkStealingPool
from tulkur.ops.cpu.weights import Int8Weights
from tulkur.ops.interface import Embedding, OutputProjection, Tokens, build_packed_metadata

VOCAB_SIZE = screening.MIN_VOCAB_SIZE + 70  # not a multiple of any tile size
WIDTH = 320
ROW_COUNT = 23
LIKELY_COUNT = 4
NO_IDS = np.zeros(0, np.int32)


def forward(ops, sources, target):
    return ops.operand(ops.embed(Embedding("states")), "table")


def run_rows(session, row_ids):
    ones = np.ones(len(row_ids), np.int32)
    tokens = Tokens(np.array(row_ids, np.int32), np.zeros_like(ones))
    return session.run(forward, tokens, [build_packed_metadata(ones, ones)])


@pytest.fixture(scope="module", params=[1.0, 40.0], ids=["usual logits", "large logits"])
def session(request):
    """Each state points at a few tokens, as a trained decoder's does. State 0 is zero."""
    generator = np.random.default_rng(0)
    table = generator.standard_normal((VOCAB_SIZE, WIDTH), np.float32)
    likely_ids = generator.integers(VOCAB_SIZE, size=(ROW_COUNT, LIKELY_COUNT))
    likely_ids[1, 0] = VOCAB_SIZE - 1
    states = table[likely_ids].sum(axis=1) * 0.05 * request.param
    states[0] = 0
    bias = 0.1 * generator.standard_normal(VOCAB_SIZE, np.float32)
    weights = Int8Weights({"table": table, "bias": bias, "states": states})
    session = Int8Session(weights, OutputProjection("table", "bias"), WorkStealingPool(1), 0)
    if not session.supports_screening:
        pytest.skip("this processor does not screen")
    return session


def test_screening_finds_the_likely_tokens(session):
    hidden = run_rows(session, range(1, ROW_COUNT))
    expected_ids, expected_scores = session.top_k(hidden, LIKELY_COUNT, NO_IDS)
    ids, scores = session.top_k(hidden, LIKELY_COUNT, NO_IDS, True)
    np.testing.assert_array_equal(ids, expected_ids)
    # The logits are exact, and the softmax lacks only the probability of the other tokens.
    differences = scores - expected_scores
    assert np.ptp(differences, axis=1).max() < 1e-3
    assert -1e-3 < differences.min() <= differences.max() < 0.02


def test_screening_ranks_by_bias_when_the_state_is_zero(session):
    hidden = run_rows(session, [0])
    expected_ids, _ = session.top_k(hidden, 5, NO_IDS)
    np.testing.assert_array_equal(session.top_k(hidden, 5, NO_IDS, True)[0], expected_ids)


def test_screening_skips_suppressed_tokens(session):
    hidden = run_rows(session, range(1, 6))
    best_ids, best_scores = session.top_k(hidden, 3, NO_IDS, True)
    ids, scores = session.top_k(hidden, 2, best_ids[:, 0].copy(), True)
    np.testing.assert_array_equal(ids, best_ids[:, 1:])
    np.testing.assert_array_equal(scores, best_scores[:, 1:])


def test_a_screened_row_does_not_depend_on_its_batch(session):
    batch_ids, batch_scores = session.top_k(run_rows(session, range(ROW_COUNT)), 9, NO_IDS, True)
    for start, stop in [(0, 1), (1, 3), (3, 6), (6, ROW_COUNT)]:
        ids, scores = session.top_k(run_rows(session, range(start, stop)), 9, NO_IDS, True)
        np.testing.assert_array_equal(ids, batch_ids[start:stop])
        np.testing.assert_array_equal(scores, batch_scores[start:stop])
