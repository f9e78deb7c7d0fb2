"""Mistakes and interruptions that must not cost a user any results."""

import json
import shutil
import stat
from pathlib import Path

import pytest
from output_directories import read_results

import tulkur
from tulkur import Aligner, TulkurError
from tulkur.cli.main import build_app
from tulkur.filtering.noise.filter import FilterDirectory
from tulkur.training.step import StepRunner

FIXTURES = Path(__file__).parents[1] / "fixtures"
CORPUS = ["train.xx", "train.yy"]
TRAINING = {"updates": 1, "batch_tokens": 32, "precision": "float32", "threads": 1}
FINE_TUNING = {"init": "base", "metric": "cross-entropy", **TRAINING}
FILTER = {"skip": ["language"], "threads": 1}


@pytest.fixture(autouse=True)
def enter_directory_with_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "68caa64/run", "base")
    for name in CORPUS:
        lines = (FIXTURES / "inputs" / name).read_text().splitlines(keepends=True)
        Path(name).write_text("".join(lines[:30]))


def run_command(*arguments):
    build_app()(arguments, result_action="return_value")


def interrupt(*_, **__):
    raise KeyboardInterrupt


def test_build_keeps_the_finished_model_through_a_typo():
    def build(**train_options):
        options = {"init": "base", "updates": 1, "threads": 1, "filter": False}
        return tulkur.build(CORPUS, "out", train=TRAINING | train_options, **options)

    build()
    results = read_results(Path("out"))
    with pytest.raises(TulkurError, match=r"`freeze.*encodr.* matches no weight"):
        build(freeze=["encodr"])
    with pytest.raises(TulkurError, match="nothing to train on"):  # found only within the step
        build(max_length=2)
    assert read_results(Path("out")) == results
    assert build(freeze=["encoder"]).redone == ["model", "evaluation"]
    weights = Path("out/previous/model/model.safetensors").read_bytes()
    assert weights == results["model/model.safetensors"]

    # Earlier releases moved the finished model at once, and replaced it by an unfinished one.
    manifest = json.loads(Path("out/building/run.json").read_text())
    del manifest["steps"]["model"]["result"]
    Path("out/building/run.json").write_text(json.dumps(manifest))
    build(freeze=["decoder"])
    assert Path("out/previous/model/model.safetensors").read_bytes() == weights


def test_a_first_build_that_failed_is_corrected_in_place(monkeypatch):
    options = {"init": "base", "updates": 1, "threads": 1, "filter": False}
    with pytest.raises(TulkurError, match="nothing to train on"):
        tulkur.build(CORPUS, "out", train={"max_length": 2}, **options)
    monkeypatch.setattr(StepRunner, "run_train_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tulkur.build(CORPUS, "out", **options)
    assert Path("out/model/log.jsonl").exists() and not Path("out/building/pending").exists()


def test_prune_with_a_missing_or_changed_model():
    tulkur.prune_corpus(CORPUS, "out", model="base", threads=1)
    results = read_results(Path("out"))
    with pytest.raises(TulkurError, match="missing does not exist"):
        tulkur.prune_corpus(CORPUS, "out", model="missing", overwrite=True)
    assert read_results(Path("out")) == results
    Path("base").rename("moved")
    assert tulkur.prune_corpus(CORPUS, "out", model="moved", keep=0.1).kept == 3
    shutil.copy(FIXTURES / "68caa64/distilling/model.safetensors", "moved")
    with pytest.raises(TulkurError, match="the model changed"):
        tulkur.prune_corpus(CORPUS, "out", model="moved")


def test_filter_with_a_bad_scorer_or_device():
    tulkur.filter_corpus(CORPUS, "out", fast=True, **FILTER)
    results = read_results(Path("out"))
    Path("bad.py").write_text("def f(pairs): return [2.0] * len(pairs)")
    with pytest.raises(TulkurError, match="a number from 0 to 1"):
        tulkur.filter_corpus(
            CORPUS, "out", fast=True, scorer=["bad.py:f"], overwrite=True, **FILTER
        )
    with pytest.raises(TulkurError, match="cuda:99"):
        tulkur.filter_corpus(CORPUS, "out", device="cuda:99", overwrite=True, **FILTER)
    assert read_results(Path("out")) == results


def test_distill_with_undecodable_text_or_its_own_output_as_input():
    options = {"lessons": 0, **TRAINING}
    tulkur.distill(CORPUS, "base", "out", init="base", **options)
    results = read_results(Path("out"))
    Path("text").write_bytes(b"abe bad\ncaf\xe9\n")
    with pytest.raises(TulkurError, match="text, line 2"):
        tulkur.distill(CORPUS, "base", "out", text="text", overwrite=True, **options)
    for teacher, init in (("base", "out"), ("out", "base")):
        with pytest.raises(TulkurError, match="would be overwritten"):
            tulkur.distill(CORPUS, teacher, "out", init=init, overwrite=True, **options)
    assert read_results(Path("out")) == results
    assert not Path("out/distilling/pending").exists()


@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_an_interrupted_overwrite_resumes(monkeypatch, has_earlier_run):
    options = FINE_TUNING | {"updates": 4, "valid_every": 1, "overwrite": True}
    tulkur.train(CORPUS, "uninterrupted", **options)
    if has_earlier_run:
        shutil.copytree("base", "out")
    learn = StepRunner.run_train_step
    calls = []

    def learn_or_interrupt(*arguments):
        calls.append(arguments)
        return interrupt() if len(calls) == 3 else learn(*arguments)

    monkeypatch.setattr(StepRunner, "run_train_step", learn_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tulkur.train(CORPUS, "out", **options)
    if has_earlier_run:
        assert read_results(Path("out")) == read_results(Path("base"))
        assert tulkur.Translator("out/training/pending", precision="float32").translate("abe bad")
    with pytest.raises(TulkurError, match="nothing to train on"):
        tulkur.train(CORPUS, "out", max_length=2, **options)
    tulkur.train(CORPUS, "out", **options)
    assert len(calls) == 5 and not Path("out/training/pending").exists()
    weights = Path("out/model.safetensors").read_bytes()
    assert weights == Path("uninterrupted/model.safetensors").read_bytes()
    tulkur.train(CORPUS, "out", **options)  # a finished run is trained again
    assert len(calls) == 9


def test_overwrite_keeps_the_users_files_and_the_modes():
    tulkur.filter_corpus(CORPUS, "out", fast=True, **FILTER)
    user_files = [Path("out", name) for name in ("measures/notes.txt", "kept.tsv", ".partial-1-x")]
    for path in user_files:
        path.write_text("the user's file")
    Path("out/kept.xx").chmod(0o600)
    mode = Path("out/kept.xx").stat().st_mode
    tulkur.filter_corpus(CORPUS, "out", fast=True, overwrite=True, **FILTER)
    assert stat.S_IMODE(Path("out/kept.xx").stat().st_mode) == stat.S_IMODE(mode)
    Path("pairs.tsv").write_text("abe bad\tlom mor\n")
    with pytest.raises(TulkurError, match=r"kept\.tsv is not from a Tulkur run"):
        tulkur.filter_corpus("pairs.tsv", "out", fast=True, overwrite=True, **FILTER)
    assert {path.read_text() for path in user_files} == {"the user's file"}


def test_models_without_a_manifest_are_deleted_only_with_overwrite():
    shutil.copytree(FIXTURES / "68caa64/corrector/models", "out/models")
    with pytest.raises(TulkurError, match="seed-1 exists"):
        tulkur.train_corrector("out", text=CORPUS[1], lang="xx", **TRAINING)


def test_a_second_run_in_a_directory_is_refused():
    with FilterDirectory(Path("out")).lock([], []), pytest.raises(TulkurError, match="another run"):
        tulkur.filter_corpus(CORPUS, "out", fast=True, **FILTER)


def test_a_damaged_manifest_is_named_and_can_be_overwritten():
    tulkur.prune_corpus(CORPUS, "out", threads=1)
    Path("out/measures/run.json").write_text("{")
    with pytest.raises(TulkurError, match=r"run\.json: invalid JSON"):
        tulkur.prune_corpus(CORPUS, "out")
    assert tulkur.prune_corpus(CORPUS, "out", overwrite=True, keep=0.1, threads=1).kept == 3


def test_a_second_align_to_the_same_output_is_refused(monkeypatch):
    align = Aligner.align

    def start_second_run(aligner, pairs):
        with pytest.raises(TulkurError, match="another run is writing to"):
            run_command("align", *CORPUS, "-o", str(Path("links").absolute()), "--style=json")
        return align(aligner, pairs)

    monkeypatch.setattr(Aligner, "align", start_second_run)
    run_command("align", *CORPUS, "-o", "links")
    assert len(Path("links").read_text().splitlines()) == 30
    assert list(Path().glob(".*")) == []


@pytest.mark.parametrize(
    "arguments",
    [
        "-o out --lexicon out",
        "-o train.xx",
        "-m aligner -o aligner/aligner.safetensors",
        "--save aligner --lexicon aligner/aligner.json",
        "--save aligner --overwrite -o aligner/aligner.json",
    ],
)
def test_align_refuses_to_write_over_its_other_files(arguments):
    shutil.copytree(FIXTURES / "68caa64/aligner", "aligner")
    Path("out").write_text("earlier")
    files = read_results(Path())
    with pytest.raises(TulkurError, match=r"two outputs|also the input"):
        run_command("align", *CORPUS, *arguments.split())
    assert read_results(Path()) == files


def test_align_says_why_an_xliff_file_has_no_pair():
    Path("new.xlf").write_text(
        '<xliff version="1.2"><file source-language="en" target-language="de"><body>'
        '<trans-unit id="1"><source>A</source><target state="new">B</target></trans-unit>'
        "</body></file></xliff>"
    )
    with pytest.raises(TulkurError) as training_error:
        tulkur.train("new.xlf", "out")
    with pytest.raises(TulkurError, match="; 1 ") as alignment_error:
        run_command("align", "new.xlf")
    assert str(alignment_error.value) == str(training_error.value)


def test_a_malformed_record_has_its_own_reason():
    pairs = zip(*(Path(name).read_text().splitlines() for name in CORPUS), strict=True)
    rows = [f"{source}\t{target}\n" for source, target in pairs]
    Path("pairs.tsv").write_text("".join(rows) + "no tab\n")
    assert tulkur.filter_corpus("pairs.tsv", "a", fast=True, **FILTER).reasons["malformed"] == 1
    tulkur.prune_corpus("pairs.tsv", "b", threads=1)
    assert "\tmalformed\t" in Path("b/scores.tsv").read_text().splitlines()[-1]
