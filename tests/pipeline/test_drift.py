"""What `build` reports after fine-tuning, and what a finished run keeps."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from factories import make_random_model, make_toy_pairs, write_sides

from tulkur import Translator, TulkurError, build, evaluate, train
from tulkur.checkpoints.registry import load_model
from tulkur.pipeline.drift import create_general_text
from tulkur.training.step import StepRunner

OPTIONS = {"updates": 4, "filter": False, "threads": 1}


@pytest.fixture
def corpus(tmp_path):
    return write_sides(tmp_path, make_toy_pairs(100))


def list_state_files(run_directory):
    return {path.name for path in (run_directory / "training").iterdir()}


def test_the_drift_equals_that_of_the_two_models(toy_run, corpus, tmp_path):
    general_pairs = make_toy_pairs(12, seed=5)
    general_corpus = write_sides(tmp_path, general_pairs, "general")
    options = OPTIONS | {"init": toy_run, "train": {"valid_every": 2, "learning_rate": 0.2}}
    result = build(corpus, tmp_path / "out", general=general_corpus, **options)

    sources, references = map(list, zip(*general_pairs, strict=True))
    before, after = (Translator(model).translate(sources) for model in (toy_run, result.model))
    assert before != after
    assert result.drift.agreement == evaluate("chrf", after, [before]).score
    assert result.drift.scores_before["bleu"] == evaluate("bleu", before, [references]).score
    assert result.drift.scores_after["bleu"] == evaluate("bleu", after, [references]).score
    kept_update = load_model(result.model).metadata["updates"]
    for text in (str(result), result.report.read_text()):
        assert f"checkpoint of update {kept_update} of 4" in text
        assert "Drift on 12 general sentences" in text

    monolingual_result = build(corpus, tmp_path / "out", general=general_corpus[0], **options)
    assert monolingual_result.redone == ["evaluation"]
    assert monolingual_result.drift.agreement == result.drift.agreement
    assert monolingual_result.drift.scores_after == {}

    result = build(corpus, tmp_path / "out", drop_state=True, **options)
    assert "Drift was not measured" in str(result)
    assert "checkpoint.safetensors" not in list_state_files(result.model)
    assert build(corpus, tmp_path / "out", **options).redone == []


def test_general_text_is_checked_before_any_step(toy_run, corpus, tmp_path):
    with pytest.raises(TulkurError, match="requires"):
        build(corpus, tmp_path / "out", general=corpus, **OPTIONS)
    (tmp_path / "blank.txt").write_text("\n\n")
    with pytest.raises(TulkurError, match="has no text"):
        build(corpus, tmp_path / "out", init=toy_run, general=tmp_path / "blank.txt", **OPTIONS)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("metadata", [{}, {"source_language": "fi", "target_language": "sv"}])
def test_a_bilingual_model_gets_only_built_in_languages(metadata):
    translator = Translator(replace(make_random_model(), metadata=metadata), precision="float32")
    assert "Gemeinderat" in create_general_text(translator, "de-AT").sources[0]
    assert create_general_text(translator, "fi") is None


def test_a_multilingual_model_translates_the_english_sentences():
    def with_languages(source_language, target_language):
        prefix = f"{source_language}-{target_language} "
        return SimpleNamespace(
            prompt=SimpleNamespace(prefix=prefix),
            translate=lambda lines, warn: [prefix + line for line in lines],
            with_languages=with_languages,
        )

    translator = with_languages("fi", "sv")
    english_sentences = create_general_text(translator, "en").sources
    expected = [f"en-fi {sentence}" for sentence in english_sentences]
    assert create_general_text(translator, "fi").sources == expected


def test_a_run_without_its_state_stays_finished(toy_run, corpus, tmp_path, monkeypatch):
    options = {"init": toy_run, "updates": 2, "threads": 1}
    expected = train(corpus, tmp_path / "run", **options)
    weights = (tmp_path / "run/model.safetensors").read_bytes()
    assert "checkpoint.safetensors" in list_state_files(tmp_path / "run")
    assert "start" not in list_state_files(tmp_path / "run")

    monkeypatch.setattr(StepRunner, "run_train_step", None)
    (tmp_path / "run/training/notes.safetensors").touch()
    assert train(corpus, tmp_path / "run", drop_state=True, **options) == expected
    assert list_state_files(tmp_path / "run") - {"lock"} == {
        *("run.json", "tulkur-run", "valid.jsonl", "notes.safetensors")
    }
    assert train(corpus, tmp_path / "run", **options) == expected
    assert (tmp_path / "run/model.safetensors").read_bytes() == weights
