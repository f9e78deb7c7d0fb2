"""Beam search against a naive reference implementation; repetition, ensembles and sampling."""

import numpy as np
import pytest
from factories import create_test_scorer, make_random_ids, make_random_model, make_toy_pairs

from tulkur import Translator
from tulkur.search.beam import BeamState, TargetConstraints
from tulkur.search.beam_search import BeamSearch, create_batching_policy
from tulkur.search.scheduler import Scheduler
from tulkur.search.scoring import ForcedScoring
from tulkur.search.settings import SearchSettings

LINES = [source for source, _ in make_toy_pairs(40, longest=12)]
EOS_ID = 0
DIGIT_ID = 9


def build_constraints(model):
    has_letters = np.array(model.target.has_letters)
    return TargetConstraints(EOS_ID, model.suppressed_token_ids, 100, has_letters)


def run_search(scorer, sources, settings, target):
    state = BeamState(settings, target)
    state.add_sentences(sources)
    BeamSearch(Scheduler(state, create_batching_policy(state, 16))).run(scorer)
    return state.get_results()


def run_reference_search(scorer, source, settings, suppressed_ids):
    """Marian's search without KV cache, batching or early stopping. Returns (score, ids) pairs."""
    active = [(0.0, [])]
    finished = []
    while active:
        candidates = []
        for log_prob, ids in active:
            scorer.clear()
            scorer.start([source])
            hidden = scorer.step(np.int32([0, *ids]), np.int32([len(ids) + 1]))
            for token, score in enumerate(scorer.log_probabilities(hidden)[-1].tolist()):
                is_early_eos = token == EOS_ID and len(ids) < settings.min_length
                if token not in suppressed_ids and not is_early_eos:
                    candidates.append((log_prob + score, [*ids, token]))
        active = []
        for log_prob, ids in sorted(candidates, reverse=True)[: settings.beam_size - len(finished)]:
            length = len(ids)
            if ids[-1] == EOS_ID or length == settings.max_length:
                score = (log_prob - settings.word_penalty * length) / length**settings.normalize
                finished.append((score, [token for token in ids if token != EOS_ID]))
            else:
                active.append((log_prob, ids))
    return sorted(finished, reverse=True)[: settings.n_best or 1]


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 1},
        {"beam": 4},
        {"beam": 5, "n_best": 3, "normalize": 0.6},
        {"beam": 3, "normalize": 0, "min_length": 4, "batch_size": 2},
        {"beam": 3, "word_penalty": -0.5, "min_length": 0},
    ],
)
def test_beam_search_matches_the_reference(options):
    model = make_random_model("marian")
    sources = make_random_ids(8, longest=12)
    settings = SearchSettings(max_length=9, stop_loops=False, **options)
    scorer = create_test_scorer(model, "int8")
    suppressed_ids = set(model.suppressed_token_ids.tolist())
    results = run_search(scorer, sources, settings, build_constraints(model))
    for source, hypotheses in zip(sources, results, strict=True):
        expected = run_reference_search(scorer, source, settings, suppressed_ids)
        assert [hypothesis.ids for hypothesis in hypotheses] == [ids for _, ids in expected]
        scores = [hypothesis.score for hypothesis in hypotheses]
        assert scores == pytest.approx([score for score, _ in expected], abs=1e-4)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_forced_scoring_matches_the_log_probability_from_search(precision):
    model = make_random_model()
    sources = make_random_ids(10)
    scorer = create_test_scorer(model, precision)
    settings = SearchSettings(stop_loops=False)
    hypotheses = [
        best for (best,) in run_search(scorer, sources, settings, build_constraints(model))
    ]
    targets = [[*best.ids, EOS_ID] if best.ended else best.ids for best in hypotheses]
    scoring = ForcedScoring(sources, targets, max_batch_tokens=64)
    scoring.run(scorer)
    expected = [best.log_probability for best in hypotheses]
    assert [scores.sum() for scores in scoring.scores] == pytest.approx(expected, abs=1e-3)


class ScriptedScorer:
    """A scorer whose best tokens are `script` and then EOS, for any source."""

    def __init__(self, script):
        self.script = iter([*script, EOS_ID])

    def top_k(self, hidden, k, suppressed_token_ids, may_screen):
        return np.int32([[next(self.script), 1]]), np.float32([[-0.1, -9]])

    def __getattr__(self, name):
        return lambda *_: None


@pytest.mark.parametrize(
    ("source", "script", "truncated_ids"),
    [
        ([2, 3], [2, *[3] * 20], [2, 3]),
        ([2, 3], [2, *[3, 4, 5] * 9], [2, 3, 4, 5]),
        ([2, 3], [3, 4, 5, 3, 4, 5, 6, 6, 6], None),
        ([2, 3] * 9, [4, 5, 6] * 9, None),
        ([2, 3], [2, *[DIGIT_ID] * 9], None),
        ([2, 3], [2, *[DIGIT_ID] * 30], [2, DIGIT_ID]),
    ],
)
def test_a_repetition_is_truncated_unless_the_source_repeats(source, script, truncated_ids):
    target = TargetConstraints(EOS_ID, np.int32([]), 100, np.arange(10) != DIGIT_ID)
    settings = SearchSettings(beam=1, max_length=50)
    ((hypothesis,),) = run_search(ScriptedScorer(script), [[*source, EOS_ID]], settings, target)
    assert hypothesis.ids == (truncated_ids or script)
    assert hypothesis.looped == (truncated_ids is not None)
    assert hypothesis.ended == (truncated_ids is None)


@pytest.mark.parametrize("options", [{"n_best": 3}, {"beam": 4}, {"beam": 1}])
def test_int8_is_identical_for_any_batch_order_and_thread_count(options, monkeypatch):
    monkeypatch.setattr("tulkur.translation.workers.MIN_PARAMETERS_FOR_WORK_STEALING", 0)
    model = make_random_model(
        width=256, feed_forward=1024
    )  # large enough for threads to share a GEMM

    def translate_lines(lines, **batching_options):
        translator = Translator(
            model, precision="int8", max_length=12, **options, **batching_options
        )
        return list(translator.stream(lines))

    expected = translate_lines(LINES, threads=1)
    assert translate_lines(LINES[::-1], threads=3, batch_size=5)[::-1] == expected
    assert translate_lines(LINES, threads=2, batch_size=1) == expected
    assert translate_lines(LINES[7:8], threads=4) == expected[7:8]


def test_an_ensemble_sums_weighted_log_probabilities():
    models = [make_random_model(seed=1), make_random_model("marian", seed=2)]
    weights = [0.3, 0.9]
    pairs = make_toy_pairs(5)
    ensemble = Translator(models, weights=weights, stop_loops=False)
    member_scores = np.array([Translator(model).score(pairs) for model in models])
    assert ensemble.score(pairs) == pytest.approx(weights @ member_scores, abs=1e-3)
    for best, *_ in ensemble.stream(LINES[:5], n_best=2, normalize=0):
        assert best.score == pytest.approx(np.dot(weights, best.log_probabilities), abs=1e-3)


def test_an_ensemble_of_two_copies_equals_the_model():
    model = make_random_model()
    ensemble = Translator([model, model], weights=[0.5, 0.5])
    assert ensemble.translate(LINES) == Translator(model).translate(LINES)


def test_sampling_depends_on_the_seed_and_not_on_the_batch():
    translator = Translator(make_random_model(), sample=True, max_length=10)
    samples = translator.translate(LINES)
    assert translator.translate(LINES, batch_size=3) == samples
    assert translator.translate(LINES, seed=2) != samples
    greedy = translator.translate(LINES, sample=False, beam=1)
    assert translator.translate(LINES, top_k=1) == greedy
    assert translator.translate(LINES, temperature=1e-4) == greedy


def test_sample_frequency_matches_the_model_probability():
    translator = Translator(make_random_model(), sample=True, max_length=1, n_best=1000)
    scores = np.array([sample.score for sample in next(translator.stream(LINES[:1], min_length=0))])
    assert np.mean(scores == scores.max()) == pytest.approx(np.exp(scores.max()), abs=0.05)
