"""`TritonBeamSearch` gives the results of `BeamSearch`."""

from itertools import chain

import numpy as np
import pytest
import torch
from factories import make_random_model, make_random_sources

from tulkur.search.settings import SearchSettings
from tulkur.translation.engine import InferenceEngine
from tulkur.translation.settings import ModelSettings

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows are undefined


def assert_matches_host(
    models, device, settings, sentence_counts=(5,), prefixes=(), **model_options
):
    """Run one search per sentence count with both drivers, and return the last one's hypotheses.

    `models` is one model or a list.
    """
    models = models if isinstance(models, list) else [models]
    host_engine, device_engine = (
        InferenceEngine(models, ModelSettings(device=name, precision="float32", **model_options))
        for name in ("cpu", device)
    )
    for seed, count in enumerate(sentence_counts):
        sources = make_random_sources(host_engine.model, count, seed, longest=9)
        actual = device_engine.search(sources, settings, prefixes=prefixes[:count])
        expected = host_engine.search(sources, settings, prefixes=prefixes[:count])
        assert "sentences" in device_engine.workers.members[0][0].session.inputs.buffers
        assert list(map(len, actual)) == list(map(len, expected))
        for hypothesis, host_hypothesis in zip(chain(*actual), chain(*expected), strict=True):
            assert hypothesis == host_hypothesis._replace(
                score=pytest.approx(host_hypothesis.score, abs=2e-3),
                log_probability=pytest.approx(host_hypothesis.log_probability, abs=2e-3),
            )
    return list(chain(*actual))


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("default", {"beam": 1, "batch_size": 2}),
        ("t5", {"beam": 3, "n_best": 2, "normalize": 0.6}),
        ("two sources with factors", {"beam": 2, "word_penalty": -0.5, "min_length": 3}),
        ("ssru", {"beam": 2, "word_penalty": 0.3}),
        ("average", {"beam": 2, "normalize": 0}),
        ("rnn", {"beam": 3, "n_best": 3}),
    ],
)
def test_each_architecture_and_ranking_option(variant, options, kernel_device):
    model = (
        make_random_model(variant)
        if variant == "rnn"
        else make_random_model(variant, layers=1, heads=1)
    )
    settings = SearchSettings(max_length=6, **options)
    sentence_counts = (2, 5) if variant == "rnn" or kernel_device == "cuda" else (3,)
    assert assert_matches_host(model, kernel_device, settings, sentence_counts)


@pytest.mark.parametrize(("has_letters", "min_token_id"), [(True, 460), (False, 60)])
def test_repetitions_are_truncated_as_on_the_host(has_letters, min_token_id, kernel_device):
    model = make_random_model("rnn")
    repeated_token_id = model.target.has_letters.index(has_letters, min_token_id)
    model.weights["output.bias"][repeated_token_id] = 30
    actual = assert_matches_host(
        model, kernel_device, SearchSettings(n_best=2, beam=2, max_length=20), [1]
    )
    assert any(hypothesis.looped for hypothesis in actual)


@pytest.fixture
def shortlist_options(tmp_path):
    """Each source token allows three target tokens, so sentences have different shortlists."""
    tokens = make_random_model().target.tokens
    generator = np.random.default_rng(0)
    path = tmp_path / "shortlist.s2t"
    rows = [
        f"{target} {source} 0.3\n" for source in tokens for target in generator.choice(tokens, 3)
    ]
    path.write_text("".join(rows), "utf-8")
    return {"shortlist": str(path), "shortlist_first": 0}


@pytest.mark.parametrize(
    ("variants", "has_shortlist", "has_prefixes"),
    [
        (["rnn", "default"], False, False),
        (["rnn"], True, False),
        (["rnn"], False, True),
        (["rnn language model", "rnn"], True, True),
    ],
)
def test_ensembles_shortlists_and_prefixes(
    variants, has_shortlist, has_prefixes, shortlist_options, kernel_device
):
    models = [
        make_random_model(layers=1, heads=1) if variant == "default" else make_random_model(variant)
        for variant in variants
    ]
    options = shortlist_options if has_shortlist else {}
    if len(models) > 1:
        options["weights"] = [0.3, 1.2]
    prefixes = [[300, 17], [], [412]] if has_prefixes else []
    settings = SearchSettings(beam=2, n_best=2, max_length=3)
    assert assert_matches_host(models, kernel_device, settings, (3, 2), prefixes, **options)


def test_requests_join_a_continuous_search_on_the_device(kernel_device, shortlist_options):
    model = make_random_model("rnn")
    options = ModelSettings(device=kernel_device, precision="float32", **shortlist_options)
    engine = InferenceEngine([model], options)
    settings = SearchSettings(beam=2, max_length=3)
    sources = make_random_sources(model, 4, longest=6)
    search = engine.create_continuous_search(settings)
    scheduler = search.scheduler
    first = scheduler.add_request(sources[:2])
    scheduler.add_request(sources[2:3]).cancel()
    late_requests = []
    first.add_done_callback(lambda _: late_requests.append(scheduler.add_request(sources[3:])))
    engine.workers.run(search)
    assert "sentences" in engine.workers.members[0][0].session.inputs.buffers
    assert not scheduler.state.get_hypotheses(2)
    actual = first.result(timeout=0) + late_requests[0].result(timeout=0)
    host_engine = InferenceEngine([model], options.replace(device="cpu"))
    expected = host_engine.search([*sources[:2], sources[3]], settings)
    assert [best.ids for (best,) in actual] == [best.ids for (best,) in expected]
    assert scheduler.add_request(sources) is None


def test_an_ensemble_drops_its_graphs_when_one_model_reallocates(kernel_device):
    models = [make_random_model("rnn"), make_random_model("rnn language model")]
    engine = InferenceEngine(models, ModelSettings(device=kernel_device, precision="float32"))
    sources = make_random_sources(models[0], 1, longest=4)
    settings = SearchSettings(beam=1, max_length=2)
    expected = engine.search(sources, settings)
    ((_, language_model),) = engine.workers.members
    stale_caches = dict(language_model.session.caches)  # referenced, so no address is reused
    language_model.release()
    assert engine.search(sources, settings) == expected
    assert language_model.session.caches[1] is not stale_caches[1]


def test_a_batch_that_runs_out_of_memory_is_split(kernel_device, monkeypatch):
    from tulkur.ops.triton import logits as logits_module

    compute_logits = logits_module.compute_logits
    failures = []

    def compute_limited_logits(weights, head, hidden, **options):
        if len(hidden) > 4:
            failures.append(len(hidden))
            raise torch.OutOfMemoryError
        return compute_logits(weights, head, hidden, **options)

    monkeypatch.setattr(logits_module, "compute_logits", compute_limited_logits)
    assert_matches_host(
        make_random_model("rnn"), kernel_device, SearchSettings(beam=2, max_length=3)
    )
    assert failures
