"""The Triton kernels equal the reference, on a GPU or in Triton's interpreter."""

import os
from typing import NamedTuple

import numpy as np
import pytest
import torch
from factories import make_random_model, make_random_sources, make_toy_pairs

import tulkur
from tulkur.formats.corpus import write_pairs
from tulkur.networks.scorer import create_scorer
from tulkur.ops.interface import OutputProjection
from tulkur.ops.reference.session import ReferenceSession, move_weights_to_device

pytest.importorskip("triton", reason="needs Triton, which is for Linux")
from tulkur.ops.triton.session import TritonSession

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
SUPPRESSED_IDS = np.array([1, 300], np.int32)
pytestmark = [
    pytest.mark.usefixtures("kernel_device"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # padding rows are uninitialized
]


class DecodingOutputs(NamedTuple):
    top_ids: np.ndarray
    top_scores: np.ndarray
    token_scores: np.ndarray


def make_scorer(model, session_class, precision):
    device = DEVICE if session_class is TritonSession else "cpu"
    weights = move_weights_to_device(model.weights, device, precision)
    return create_scorer(model.config, session_class(weights, model.config.head), 0)


def run_decoding_steps(scorer, model):
    """Run a multi-token step, reorder the beam, and add sentences to a running batch."""
    generator = np.random.default_rng(0)
    outputs = []

    def run_step(hypothesis_count, token_counts=None):
        row_count = hypothesis_count if token_counts is None else token_counts.sum()
        tokens = generator.integers(2, 600, row_count, np.int32)
        hidden = scorer.step(tokens, token_counts)
        top_ids, top_scores = scorer.top_k(hidden, 3, SUPPRESSED_IDS)
        outputs.append(DecodingOutputs(top_ids, top_scores, scorer.token_scores(hidden, tokens)))

    scorer.start(make_random_sources(model, 2, seed=5, longest=40))
    run_step(2, np.array([18, 2], np.int32))
    for parents in ([0, 0, 1], [0, 1, 2], [1, 2, 2, 2, 0], [4, 1, 1]):
        scorer.select(np.array(parents, np.int32))
        run_step(len(parents))
    for _ in range(3):  # eager, capture and replay
        scorer.select(np.array([0, 2], np.int32))
        scorer.start(make_random_sources(model, 1, seed=1, longest=5))
        run_step(3)
    return DecodingOutputs(*map(np.concatenate, zip(*outputs, strict=True)))


@pytest.mark.parametrize(
    "variant", ["marian", "t5", "odd sizes", "ssru", "two sources with factors", "nematus"]
)
def test_kernels_and_replayed_passes_equal_the_reference(variant):
    model = make_random_model(variant, layers=1)
    scorer = make_scorer(model, TritonSession, "float32")
    actual = run_decoding_steps(scorer, model)
    expected = run_decoding_steps(make_scorer(model, ReferenceSession, "float32"), model)
    assert (actual.top_ids == expected.top_ids).all()
    np.testing.assert_allclose(actual.top_scores, expected.top_scores, atol=1e-3)
    np.testing.assert_allclose(actual.token_scores, expected.token_scores, atol=1e-3)
    assert scorer.network.decode in {name for name, _ in scorer.session.inputs.graph_cache.graphs}


@pytest.mark.parametrize("session_class", [ReferenceSession, TritonSession])
def test_float16_does_not_overflow_on_t5_sized_activations(session_class):
    model = make_random_model("t5", layers=1)
    for name, weight in model.weights.items():
        if ".up." in name:
            weight *= 150
        elif ".down." in name:
            weight *= 100
    actual = run_decoding_steps(make_scorer(model, session_class, "float16"), model)
    expected = run_decoding_steps(make_scorer(model, ReferenceSession, "float32"), model)
    np.testing.assert_allclose(actual.token_scores, expected.token_scores, atol=0.05)


@pytest.mark.parametrize(("vocab_size", "k"), [(100, 100), (4096, 2), (9001, 7)])
def test_top_k_equals_a_stable_sort(vocab_size, k):
    generator = np.random.default_rng(0)
    head = OutputProjection("table", "bias", 0.5)
    table = generator.integers(-2, 3, (vocab_size, 8)).astype(np.float32)  # integers cause ties
    weights = {"table": table, "bias": np.zeros(vocab_size, np.float32)}
    weights = move_weights_to_device(weights, DEVICE, "float32")
    hidden = torch.tensor(generator.integers(-2, 3, (3, 8)), dtype=torch.float32, device=DEVICE)
    all_scores = ReferenceSession(weights, head).log_probabilities(hidden)
    suppressed_ids = all_scores.argmax(1).astype(np.int32)
    all_scores[:, suppressed_ids] = -np.inf
    allowed_count = vocab_size - len(set(suppressed_ids))
    ids, scores = TritonSession(weights, head).top_k(hidden, k, suppressed_ids)
    expected_ids = np.argsort(-all_scores, kind="stable")[:, :k]
    assert (ids == expected_ids)[:, :allowed_count].all()
    np.testing.assert_allclose(scores, np.take_along_axis(all_scores, expected_ids, 1), atol=1e-4)


def test_translator_uses_the_kernels(toy_run, kernel_device):
    sources = [source for source, _ in make_toy_pairs(2)]
    cpu_translator = tulkur.Translator(toy_run, precision="float32", device="cpu")
    triton_translator = tulkur.Translator(toy_run, precision="float32", device=kernel_device)
    triton_translator._window = 1
    actual_results = triton_translator.stream(sources, beam=2, alignment=True)
    expected_results = cpu_translator.stream(sources, beam=2, alignment=True)
    for (actual,), (expected,) in zip(actual_results, expected_results, strict=True):
        assert (actual.text, actual.links) == (expected.text, expected.links)
    assert "sentences" in triton_translator.engine.workers.members[0][0].session.inputs.buffers


def test_a_memory_match_steers_the_search_as_on_the_cpu(kernel_device, tmp_path):
    source, target = next(pair for pair in make_toy_pairs(60) if len(pair[0].split()) == 4)
    write_pairs(tmp_path / "memory.jsonl", [(source, target)])
    model = make_random_model(layers=1, heads=1)
    for name in (model.config.head.table, model.config.head.bias):
        model.weights[name] /= 100  # so that the match outweighs the model
    options = {"precision": "float32", "beam": 2, "max_length": 5, "protect": False}
    results = []
    for device in ("cpu", kernel_device):
        translator = tulkur.Translator(
            model, device=device, memory=[tmp_path / "memory.jsonl"], **options
        )
        ((result,),) = translator.stream([f"{source} ."], warn=False)
        results.append(result)
    expected, actual = results
    assert isinstance(translator.engine.workers.members[0][0].session, TritonSession)
    assert (actual.text, actual.origin) == (expected.text, "fuzzy")
    assert actual.score == pytest.approx(expected.score, abs=2e-3)
    assert actual.text != tulkur.Translator(model, **options).translate(f"{source} .", warn=False)
