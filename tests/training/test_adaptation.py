"""Which fine-tuning runs use LoRA by default, and how much of their budget validation takes."""

import json

import pytest
from factories import make_toy_pairs, write_sides

import tulkur
from tulkur.formats.corpus import Corpus
from tulkur.training import adaptation, prepare

OPTIONS = {"updates": 1, "batch_tokens": 64, "threads": 1, "metric": "cross-entropy"}
PAIRS = make_toy_pairs(200, seed=3)


@pytest.fixture(autouse=True)
def accept_the_toy_network(monkeypatch):
    monkeypatch.setattr(adaptation, "MIN_WIDTH", 64)


def train_and_read_rank(directory, pairs, **options):
    tulkur.train(write_sides(directory, pairs), directory / "run", **OPTIONS | options)
    return json.loads((directory / "run/training/run.json").read_text())["recipe"]["lora_rank"]


@pytest.mark.parametrize(
    ("pairs", "options", "expected_rank"),
    [
        pytest.param(PAIRS, {}, adaptation.DEFAULT_LORA_RANK, id="the known task"),
        pytest.param(PAIRS, {"lora_rank": 0}, 0, id="disabled"),
        pytest.param(PAIRS, {"freeze": ["encoder", "decoder"]}, 0, id="only embeddings"),
        pytest.param(PAIRS, {"optimizer_state": "continue"}, 0, id="a continued run"),
        pytest.param([pair[::-1] for pair in PAIRS], {}, 0, id="another direction"),
        pytest.param([(target, target) for _, target in PAIRS], {}, 0, id="correction"),
        pytest.param(make_toy_pairs(5000), {}, 0, id="a large corpus"),
    ],
)
def test_only_domain_adaptation_defaults_to_lora(toy_run, tmp_path, pairs, options, expected_rank):
    assert train_and_read_rank(tmp_path, pairs, init=toy_run, **options) == expected_rank


def test_a_continued_optimizer_keeps_its_rank(toy_run, tmp_path):
    train_and_read_rank(tmp_path, PAIRS, init=toy_run, lora_rank=4)
    (tmp_path / "next").mkdir()
    options = {"init": tmp_path / "run", "optimizer_state": "continue"}
    assert train_and_read_rank(tmp_path / "next", PAIRS, **options) == 4


def test_a_short_time_budget_validates_on_a_sample(toy_run, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "VALIDATION_BUDGET_FRACTION", 1e-6)
    corpus = write_sides(tmp_path, make_toy_pairs(50))
    validation_corpus = write_sides(tmp_path, PAIRS, "valid")
    options = {"init": toy_run, "valid": validation_corpus, "time": "0.1s", "threads": 1}
    tulkur.train(corpus, tmp_path / "run", **options)
    actual = [pair[:2] for pair in Corpus(tmp_path / "run/training/valid.jsonl")]
    assert actual == PAIRS[::2]
