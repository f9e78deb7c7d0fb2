"""Files that earlier releases wrote still open. fixtures/write_fixtures.py has their commands."""

import json
import runpy
import shutil
from pathlib import Path
from random import Random

import pytest
from factories import read_scores
from safetensors.numpy import load_file

import tulkur
from tulkur import TulkurError
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.cli.main import build_app
from tulkur.text.noise import ErrorGenerator
from tulkur.training.step import StepRunner
from tulkur.utils.parallel import Pool

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = FIXTURES / "68caa64"
OPTIONS = runpy.run_path(str(FIXTURES / "write_fixtures.py"))
CORPUS = OPTIONS["CORPUS"]


def run_command(*arguments):
    build_app()(arguments, result_action="return_value")


JOBS = {
    "run": lambda **changes: tulkur.train(CORPUS, "run", **OPTIONS["TRAIN"] | changes),
    "run-interrupted": lambda **changes: tulkur.train(
        CORPUS, "run-interrupted", **OPTIONS["TRAIN"] | changes
    ),
    "filter": lambda **changes: tulkur.filter_corpus(
        CORPUS, "filter", **OPTIONS["FILTER"] | changes
    ),
    "filter-interrupted": lambda **changes: tulkur.filter_corpus(
        CORPUS, "filter-interrupted", **OPTIONS["FILTER"] | changes
    ),
    "pruning": lambda **changes: tulkur.prune_corpus(
        CORPUS, "pruning", **OPTIONS["PRUNE"] | changes
    ),
    "distilling": lambda **changes: tulkur.distill(
        CORPUS, "run", "distilling", **OPTIONS["DISTILL"] | changes
    ),
    "corrector": lambda **changes: tulkur.train_corrector(
        "corrector", **OPTIONS["CORRECTOR"] | changes
    ),
    "aligner": lambda **changes: run_command(
        "align",
        *CORPUS,
        "--save=aligner",
        "-o=new.txt",
        *(f"--{name}={value}" for name, value in changes.items()),
    ),
}


@pytest.fixture(autouse=True)
def enter_fixture_copy(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path / "fixtures/68caa64")


def assert_unchanged(path):
    assert Path(path).read_bytes() == (RELEASED / path).read_bytes()


def assert_same_scores(directory, expected_directory):
    """Scores may differ in the last digits on another CPU."""
    for row, expected_row in zip(
        read_scores(directory), read_scores(expected_directory), strict=True
    ):
        assert row.pop("reason") == expected_row.pop("reason")
        actual = {name: float(value) for name, value in row.items()}
        expected = {name: float(value) for name, value in expected_row.items()}
        assert actual == pytest.approx(expected, rel=2e-3, abs=2e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("commit", "model", "version"),
    [("68caa64", "run", 2), ("fb3105c", "corrector/models/seed-1", 1)],
)
def test_a_model_gives_the_same_scores(commit, model, version):
    directory = FIXTURES / commit / model
    assert json.loads((directory / "config.json").read_text())["version"] == version
    expected = json.loads((FIXTURES / commit / "expected.json").read_text())
    translator = tulkur.Translator(directory, precision="float32", threads=1)
    token_scores = translator.token_scores(list(map(tuple, expected["pairs"])))
    for actual, expected_scores in zip(token_scores, expected["token_scores"], strict=True):
        assert list(actual) == pytest.approx(expected_scores, abs=1e-3)


@pytest.mark.parametrize(("commit", "version"), [("68caa64", 2), ("fb3105c", 1)])
def test_a_corrector_opens(commit, version):
    directory = FIXTURES / commit / "corrector"
    assert json.loads((directory / "corrector.json").read_text())["version"] == version
    corrector = tulkur.Corrector(directory, margin=1000, threads=1)
    assert corrector.correct("lom mor nop") == "lom mor nop"


def test_noise_is_saved_as_it_was_read():
    error_generator = ErrorGenerator.load(Path("corrector/data/noise.json"))
    error_generator.save(Path("noise.json"))
    stored = json.loads(Path("corrector/data/noise.json").read_text("utf-8"))
    assert json.loads(Path("noise.json").read_text("utf-8")) == stored
    assert error_generator("lom mor nop".split(), Random(0))


def test_finished_training_jobs_train_no_further(monkeypatch):
    monkeypatch.setattr(StepRunner, "run_train_step", None)
    assert JOBS["run"]().updates == 300
    assert_unchanged("run/model.safetensors")
    JOBS["distilling"]()
    for name in ("model.safetensors", "shortlist.s2t"):
        assert_unchanged(f"distilling/{name}")
    JOBS["corrector"]()
    assert_unchanged("corrector/models/seed-1/model.safetensors")
    for _ in range(2):  # before and after the manifest is migrated
        assert tulkur.build(CORPUS, "built", **OPTIONS["BUILD"]).redone == []
    assert_unchanged("built/model/model.safetensors")


def test_an_interrupted_run_resumes_to_the_same_weights(monkeypatch):
    learn = StepRunner.run_train_step
    calls = []
    monkeypatch.setattr(StepRunner, "run_train_step", lambda *args: calls.append(1) or learn(*args))
    assert JOBS["run-interrupted"]().updates == 300
    assert len(calls) == 10
    actual = load_file("run-interrupted/training/checkpoint.safetensors")
    for name, expected in load_file("run/training/checkpoint.safetensors").items():
        assert actual[name] == pytest.approx(expected, abs=1e-3), name


def test_filter_and_prune_reselect_without_measuring(monkeypatch):
    monkeypatch.setattr(Pool, "map", None)
    for name, keep, expected_path in (
        ("filter", 0.25, "filter-kept-quarter.yy"),
        ("pruning", 0.1, "pruning-kept-tenth.yy"),
    ):
        JOBS[name](keep=keep)
        assert Path(name, "kept.yy").read_bytes() == Path(expected_path).read_bytes()
        JOBS[name]()
        assert_same_scores(Path(name), RELEASED / name)
        assert_unchanged(f"{name}/kept.yy")


def test_an_interrupted_filter_resumes_to_the_same_scores():
    JOBS["filter-interrupted"]()
    assert_same_scores(Path("filter-interrupted"), RELEASED / "filter")


def test_an_aligner_gives_the_same_links(monkeypatch):
    monkeypatch.setattr(tulkur.Aligner, "fit", None)
    JOBS["aligner"]()
    assert Path("new.txt").read_text() == Path("links.txt").read_text()


@pytest.mark.parametrize("name", JOBS)
def test_changed_data_and_options_are_refused(name):
    with pytest.raises(TulkurError) as error_info:
        JOBS[name](encoding="cp1252")
    assert "--encoding was utf-8 and is now cp1252" in error_info.value.message
    target_path = Path(CORPUS[1])
    target_path.write_text(target_path.read_text().replace("lom", "mol", 1))
    with pytest.raises(TulkurError, match=r": the (training data|corpus|text) changed\."):
        JOBS[name]()


def test_changed_data_is_built_again():
    target_path = Path(CORPUS[1])
    target_path.write_text(target_path.read_text().replace("lom", "mol"))
    result = tulkur.build(CORPUS, "built", **OPTIONS["BUILD"])
    assert result.redone == ["filtered", "data", "model", "evaluation"]
    previous_weights = Path("built/previous/model/model.safetensors").read_bytes()
    assert previous_weights == (RELEASED / "built/model/model.safetensors").read_bytes()


def test_a_changed_model_is_refused():
    JOBS["pruning"]()  # version 1 stored only the model's path; this stores its digest
    model = load_model("run")
    name = min(model.weights)
    model.weights[name] = model.weights[name] + 1
    save_model(model, Path("run"))
    with pytest.raises(TulkurError, match="the teacher changed"):
        JOBS["distilling"]()
    with pytest.raises(TulkurError, match="the model changed"):
        JOBS["pruning"]()


def test_overwriting_a_released_run_deletes_only_its_files():
    """The marker file of version 1 lists source.json, whether or not the run wrote it."""
    for name in ("distilling", "run"):
        Path(name, "source.json").write_text("the user's file")
        JOBS[name](overwrite=True, updates=1)
        assert load_model(name).metadata["updates"] == 1
        assert Path(name, "source.json").read_text() == "the user's file"
