"""Beam pruning: which candidates it drops, and when it applies."""

import numpy as np
import pytest
from factories import make_random_model, make_random_sources

from tulkur import Translator
from tulkur.search.beam import (
    LAST_TOKEN_COLUMN,
    Approximations,
    BeamState,
    RunningBatch,
    TargetConstraints,
)
from tulkur.search.settings import SearchSettings

EOS_ID = 0


class SteppedSearch:
    """The beam of one sentence, with a pruning threshold of 2."""

    def __init__(self, **options):
        target = TargetConstraints(EOS_ID, np.int32([]), 100, np.ones(10, bool))
        settings = SearchSettings(beam=3, max_length=50, **options)
        self.state = BeamState(settings, target, approximations=Approximations(2.0))
        self.state.add_sentences([[2, EOS_ID]])
        self.running = RunningBatch()
        self.running.add_sentences([0], 50)

    def advance(self, *rows):
        """Take one {token: log-probability} for each hypothesis, and return the new last tokens."""
        ids = np.int32([list(row) for row in rows])
        scores = np.float32([list(row.values()) for row in rows])
        self.state.advance(self.running, ids, scores)
        return self.running.hypotheses[:, LAST_TOKEN_COLUMN].tolist()


def test_a_distant_candidate_is_dropped_and_the_beam_fills_again():
    search = SteppedSearch()
    assert search.advance({2: -0.1, 3: -2.0, 4: -2.2}) == [2, 3]
    assert search.advance({5: -1.0, 6: -1.1, 7: -5}, {8: -0.5, 9: -5, 2: -6}) == [5, 6, 8]


def test_a_forbidden_end_token_prunes_nothing():
    assert SteppedSearch().advance({EOS_ID: -0.1, 3: -4.0, 4: -4.5}) == [3, 4]


def test_a_hypothesis_far_behind_a_finished_one_is_dropped():
    search = SteppedSearch()
    search.advance({2: -0.1, 3: -9, 4: -9})
    assert search.advance({EOS_ID: -0.1, 3: -1.9, 4: -9}) == [3]
    assert search.advance({5: -0.2, 6: -0.4, 7: -9}) == [5]  # the limit is 3 * -0.1 - 2


def test_the_alternative_to_a_loop_survives():
    search = SteppedSearch()
    last_tokens = [2]
    while last_tokens == [2]:
        last_tokens = search.advance({2: -0.01, 3: -8.0, 4: -20})
    assert last_tokens == [3]


@pytest.mark.parametrize(("precision", "is_pruned"), [("int8", True), ("float32", False)])
def test_only_the_int8_search_for_one_translation_is_pruned(precision, is_pruned, monkeypatch):
    model = make_random_model()
    model.weights[model.config.head.table] *= 4  # for a peaked distribution
    translator = Translator(model, precision=precision, max_length=8, stop_loops=False)
    sources = make_random_sources(model, 10)
    advance = BeamState.advance
    row_counts = []

    def record_row_count(state, running, ids, scores):
        row_counts.append(len(ids))
        return advance(state, running, ids, scores)

    def count_rows(**options):
        row_counts.clear()
        translator.engine.search(sources, translator.decoding.replace(**options))
        return sum(row_counts)

    monkeypatch.setattr(BeamState, "advance", record_row_count)
    unpruned_count = count_rows(beam_pruning=False)
    assert count_rows(n_best=4) >= unpruned_count
    assert (count_rows() < unpruned_count) == is_pruned
