"""The scheduler with an open queue gives the results of one with a closed queue."""

import numpy as np
import pytest
from factories import create_test_scorer, make_random_ids, make_random_model

from tulkur.search.beam import BeamState, TargetConstraints
from tulkur.search.beam_search import BeamSearch, create_batching_policy
from tulkur.search.scheduler import Scheduler
from tulkur.search.settings import SearchSettings

SOURCES = make_random_ids(12, longest=10)


def create_scheduler(model, sources=(), min_capacity=0):
    """Return a scheduler whose queue is open if there are no `sources`."""
    has_letters = np.array(model.target.has_letters)
    target = TargetConstraints(model.target.eos_id, model.suppressed_token_ids, 100, has_letters)
    state = BeamState(SearchSettings(n_best=2, max_length=8), target, min_capacity=min_capacity)
    if sources:
        state.add_sentences(sources)
    return Scheduler(state, create_batching_policy(state, 16), is_open=not sources)


def test_requests_get_the_results_of_offline_search():
    model = make_random_model()
    scorer = create_test_scorer(model, "int8")
    offline = create_scheduler(model, SOURCES)
    assert offline.add_request(SOURCES) is None
    BeamSearch(offline).run(scorer)
    expected = offline.state.get_results()

    continuous = create_scheduler(model, min_capacity=20)
    futures = [continuous.add_request(SOURCES[:5])]
    cancelled = continuous.add_request(SOURCES[:3])
    cancelled.cancel()
    futures[0].add_done_callback(lambda _: futures.append(continuous.add_request(SOURCES[5:])))
    BeamSearch(continuous).run(scorer)
    assert [result for future in futures for result in future.result(timeout=0)] == expected
    assert not continuous.state.get_hypotheses(5)
    assert not continuous.is_open


def test_a_full_state_closes_the_queue_and_pending_requests_complete():
    model = make_random_model()
    scheduler = create_scheduler(model, min_capacity=4)
    future = scheduler.add_request(SOURCES[:3])
    assert scheduler.add_request(SOURCES[:2]) is None
    assert scheduler.add_request(SOURCES[:1]) is None
    BeamSearch(scheduler).run(create_test_scorer(model, "int8"))
    assert list(map(len, future.result(timeout=0))) == [2, 2, 2]


def test_abort_fails_the_pending_requests_and_empties_the_queue():
    scheduler = create_scheduler(make_random_model(), min_capacity=20)
    future = scheduler.add_request(SOURCES)
    scheduler.abort(RuntimeError("worker failed"))
    with pytest.raises(RuntimeError, match="worker failed"):
        future.result(timeout=0)
    assert scheduler.wait_for_batch() is None
