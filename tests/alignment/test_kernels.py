"""The aligner's Numba kernels agree with direct implementations and worked examples."""

import itertools
import random
from functools import cache

import numba
import numpy as np
import pytest

from tulkur.alignment import hmm
from tulkur.alignment.counts import Links
from tulkur.alignment.encoding import encode_sentences
from tulkur.alignment.inference import FORWARD, PROBABILITY, REVERSE, VALUE_COUNT, LinkPosteriors
from tulkur.alignment.lexical import compute_spelling_similarity
from tulkur.alignment.symmetrize import symmetrize
from tulkur.utils.simd import LANES

NULL_WORD = -1


@numba.njit
def call_forward_backward(*arguments):
    """Call the kernel, which has no Python entry point."""
    return hmm.run_forward_backward(*arguments)


@pytest.mark.parametrize(("state_count", "observation_count"), [(1, 1), (3, 3), (19, 3)])
def test_forward_backward_equals_the_sum_over_all_paths(state_count, observation_count):
    generator = np.random.default_rng(0)
    jump_weights = generator.uniform(0.1, 1, (2, hmm.JUMP_BUCKET_COUNT)).astype(np.float32)
    jump_classes = generator.integers(0, 2, state_count)
    null_emissions = generator.uniform(0.1, 1, observation_count).astype(np.float32)
    emissions = hmm.allocate_padded.py_func(observation_count, state_count)
    state_columns = slice(LANES, LANES + state_count)
    emissions[:, state_columns] = generator.uniform(0.1, 2, (observation_count, state_count))
    actual = np.zeros_like(emissions)
    jump_counts = np.zeros(jump_weights.shape)
    call_forward_backward(
        emissions, null_emissions, jump_classes, jump_weights, actual, jump_counts
    )

    def compute_transitions(state):
        bucket_weights = jump_weights[jump_classes[state] if state >= 0 else 0]
        buckets = np.arange(state_count) - state + hmm.MAX_BACKWARD_JUMP
        is_near = (buckets >= 0) & (buckets < LANES)
        far_weight = bucket_weights[hmm.FAR_BUCKET] / max(np.count_nonzero(~is_near), 8)
        weights = np.where(is_near, bucket_weights[buckets.clip(0, LANES)], far_weight)
        return weights / weights.sum()

    transitions = {state: compute_transitions(state) for state in range(-1, state_count)}
    expected = np.zeros((observation_count, state_count + 1))  # the last column is the null word
    for path in itertools.product(range(NULL_WORD, state_count), repeat=observation_count):
        state = -1
        weight = 1.0
        for step, next_state in enumerate(path):
            if next_state == NULL_WORD:
                weight *= null_emissions[step]
            else:
                weight *= transitions[state][next_state] * emissions[step, LANES + next_state]
                state = next_state
        end_bucket = state_count - state + hmm.MAX_BACKWARD_JUMP
        if end_bucket < LANES:
            weight *= jump_weights[0, end_bucket]
        else:
            weight *= jump_weights[0, hmm.FAR_BUCKET] / 8
        expected[range(observation_count), path] += weight
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(actual[:, state_columns], expected[:, :state_count], atol=1e-5)


def test_spelling_similarity_uses_the_longest_common_subsequence():
    @cache
    def compute_lcs_length(first, second):
        if not first or not second:
            return 0
        if first[0] == second[0]:
            return 1 + compute_lcs_length(first[1:], second[1:])
        return max(compute_lcs_length(first[1:], second), compute_lcs_length(first, second[1:]))

    def get_letters(spelling):
        length, *letters = spelling.tolist()
        return bytes(letters[:length])

    compute_similarity = numba.njit(
        lambda first, second: compute_spelling_similarity(first, second)
    )
    generator = random.Random(0)
    words = ["".join(generator.choices("abdef", k=generator.randint(1, 20))) for _ in range(30)]
    for spellings in itertools.combinations(encode_sentences([words]).spellings, 2):
        first, second = map(get_letters, spellings)
        expected = 2 * compute_lcs_length(first, second) / (len(first) + len(second) + 2)
        assert compute_similarity(*spellings) == pytest.approx(expected)


def test_symmetrization_methods():
    forward = {(0, 0), (0, 1), (3, 3), (0, 5)}
    reverse = {(0, 0), (1, 1), (5, 3)}
    cells = sorted(forward | reverse)
    links = Links(np.array([0, len(cells)]), np.array([(*cell, 0) for cell in cells], np.int16))
    values = np.zeros((len(cells), VALUE_COUNT), np.float32)
    values[:, FORWARD] = [cell in forward for cell in cells]
    values[:, REVERSE] = [cell in reverse for cell in cells]
    values[:, PROBABILITY] = (values[:, FORWARD] + values[:, REVERSE]) / 2
    grow_diag = {(0, 0), (0, 1), (1, 1)}
    expected_by_method = {
        "forward": forward,
        "reverse": reverse,
        "intersection": forward & reverse,
        "union": forward | reverse,
        "posterior": forward & reverse,
        "grow-diag": grow_diag,
        "grow-diag-final-and": grow_diag | {(3, 3)},
        "grow-diag-final": forward | reverse,
    }
    for method, expected in expected_by_method.items():
        is_link = symmetrize(LinkPosteriors(links, values, (), ()), method, 0.5)
        assert set(itertools.compress(cells, is_link)) == expected, method
