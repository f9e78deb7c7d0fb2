"""Training an edit tagger from a text encoder, and combining it with other models."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from encoder_models import write_encoder
from factories import make_correct_sentence, make_incorrect_sentence

from tulkur import Corrector, Translator, TulkurError, export, train_corrector
from tulkur.checkpoints.encoder_registry import load_encoder_model
from tulkur.checkpoints.registry import load_model
from tulkur.checkpoints.tagger_model import split_tagger
from tulkur.correction.config import CorrectorConfig
from tulkur.correction.rare_words import RareWordGuard
from tulkur.correction.spellcheckers import find_dictionary
from tulkur.correction.tag_edits import compute_edit_log_odds, propose_edits
from tulkur.encoding.masked_lm import MaskedLanguageModel
from tulkur.encoding.tagger import Tagger, TagLogOdds, load_tagger
from tulkur.encoding.workers import Worker
from tulkur.settings import InferenceSettings
from tulkur.text.edit_tags import KEEP, UNKNOWN, EditTag, TagVocabulary
from tulkur.text.token_edits import TokenEdit
from tulkur.training.dataset import Example
from tulkur.training.distributed import DistributedContext
from tulkur.training.hyperparameters import Hardware, resolve_hyperparameters
from tulkur.training.settings import TrainingSettings
from tulkur.training.step import StepRunner
from tulkur.training.tagging_transform import TaggingTransform

OPTIONS = {"lang": "xx", "threads": 1, "updates": 80, "batch_tokens": 256, "learning_rate": 0.02}
INCORRECT = [make_incorrect_sentence(seed) for seed in range(5)]
CORRECT = [make_correct_sentence(seed) for seed in range(5)]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoder")
    write_encoder(directory, "xlm-roberta")
    return directory


@pytest.fixture(scope="module")
def tagger(encoder, inputs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tagger")
    return train_corrector(directory, init=encoder, **inputs | OPTIONS).output_directory


def test_the_recipe_runs_with_a_small_encoder(encoder, inputs, tmp_path):
    recipe = Path(__file__).parents[2] / "recipes" / "correction-roberta.toml"
    options = inputs | OPTIONS | {"init": encoder, "judge": encoder}
    assert train_corrector(tmp_path, config=recipe, **options).development["m2"] > 90


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_a_tagger_corrects_errors_and_keeps_correct_text(precision, tagger):
    assert CorrectorConfig.load(tagger).taggers == ["models/seed-1"]
    for model in (tagger, tagger / "models/seed-1"):
        assert Corrector(model, precision=precision).correct(INCORRECT + CORRECT) == CORRECT * 2


def test_correcting_does_not_load_pytorch(tagger, tulkur_command, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = tulkur_command("correct", "-m", tagger, stdin=f"{INCORRECT[0]}\n")
    assert result.stdout == f"{CORRECT[0]}\n"
    assert "tulkur.encoding.tagger" in result.stderr
    assert "| torch" not in result.stderr


def test_a_sentence_beyond_the_encoders_positions_is_left_unchanged(tagger):
    text = "la " + "zzzzzzzzzzzzzzzzzzzz " * 20
    assert Corrector(tagger / "models/seed-1").correct(text) == text


def test_only_the_upper_layers_are_trained(tagger, encoder):
    weights = load_model(tagger / "models/seed-1").weights
    changed_names = {
        ".".join(name.split(".")[:2])
        for name, initial in load_encoder_model(encoder).weights.items()
        if not np.array_equal(weights[name], initial)
    }
    assert changed_names == {"encoder.1", "encoder.2"}
    assert not (tagger / "data/initial-tagger").exists()


def test_training_and_inference_give_the_same_loss(tagger):
    model = load_model(tagger / "models/seed-1")
    model.weights["output.weight"] *= 0.1  # so that the loss is far from 0
    # Each word must be one subword, since inference averages the states of a word.
    words = [token[1:] for token in model.source.tokens if token[0] == "▁" and len(token) > 3][:6]
    pair = (" ".join(words), " ".join(words[1:]))
    source, target = (np.int32([*model.source.encode(text), model.source.eos_id]) for text in pair)
    transform = TaggingTransform(model, lambda example, _: example, 1)
    example = transform(Example(source, target, np.float32([])), 0)
    assert len(example.source) == len(words) + 2
    settings = TrainingSettings(updates=1, dropout=0, label_smoothing=0, r_drop=0)
    hyperparameters = resolve_hyperparameters(settings, Hardware(0, 1), model.config, 1000)
    context = DistributedContext(0, 1, torch.device("cpu"), 1, torch.float32)
    runner = StepRunner(model, hyperparameters, settings, context)
    (loss,) = runner.compute_gradients(runner.prepare_batch([example], 1), 1 / (len(words) + 1))
    inference = Tagger(split_tagger(model), InferenceSettings(precision="float32", device="cpu"))
    assert float(loss) == pytest.approx(inference.compute_cross_entropy([pair]), rel=1e-3)


def test_a_resumed_run_equals_an_unbroken_one(tagger, encoder, inputs, tmp_path, monkeypatch):
    run_train_step = StepRunner.run_train_step

    def fail_midway(self, batch, *arguments):
        if batch.update == 60:
            raise KeyboardInterrupt
        return run_train_step(self, batch, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StepRunner, "run_train_step", fail_midway)
        train_corrector(tmp_path, init=encoder, **inputs | OPTIONS)
    train_corrector(tmp_path, init=encoder, **inputs | OPTIONS)
    actual, expected = (load_model(path / "models/seed-1") for path in (tmp_path, tagger))
    assert actual.checksum() == expected.checksum()
    assert CorrectorConfig.load(tmp_path) == CorrectorConfig.load(tagger)


def test_a_tagger_can_be_fine_tuned_again(tagger, inputs, tmp_path):
    options = OPTIONS | {"updates": 2, "init": tagger / "models/seed-1"}
    result = train_corrector(tmp_path, annotated=inputs["annotated"], **options)
    assert result.development["m2"] > 90
    before, after = (load_model(path / "models/seed-1").weights for path in (tagger, tmp_path))
    assert np.array_equal(before["embedding"], after["embedding"])


def test_several_taggers_train_on_synthetic_errors_alone(inputs, tmp_path):
    write_encoder(tmp_path / "encoder", "roberta")
    options = OPTIONS | {"seeds": 2, "updates": 8}
    result = train_corrector(
        tmp_path / "out", init=tmp_path / "encoder", text=inputs["text"], **options
    )
    assert (
        len(result.development["runs"]) == len(CorrectorConfig.load(tmp_path / "out").taggers) == 2
    )


def test_a_judge_and_another_corrector_are_added_to_a_finished_run(
    tagger, encoder, corrector, inputs, tmp_path, monkeypatch
):
    # The toy data has one type of error, so the default weights would be as good as fitted ones.
    monkeypatch.setattr("tulkur.correction.tuning.MIN_FITTED_EDITS", 1)
    monkeypatch.setattr("tulkur.correction.tuning.DEFAULT_FEATURE_WEIGHTS", {})
    directory = shutil.copytree(tagger, tmp_path / "out")
    judge = shutil.copytree(encoder, tmp_path / "judge")
    other = shutil.copytree(corrector, tmp_path / "other")
    options = inputs | OPTIONS | {"init": encoder}
    train_corrector(directory, judge=judge, combine=other, **options)
    shutil.rmtree(judge)
    shutil.rmtree(other)
    weights = json.loads((directory / "corrector.json").read_text())["feature_weights"]
    assert {"tagger", "rewriter", "judge"} <= weights.keys()
    assert Corrector(directory).correct(INCORRECT + CORRECT) == CORRECT * 2
    assert len(list(directory.glob("models/external-*"))) == 2
    train_corrector(directory, **options)
    assert not list(directory.glob("models/external-*"))


def test_invalid_options_are_refused_before_training(tagger, encoder, inputs, tmp_path):
    write_encoder(tmp_path / "bert", "bert")
    for options, message in (
        ({"init": encoder, "lora_rank": 4}, "does not support"),
        ({"init": encoder, "freeze": ["decoder"]}, "matches no weight"),
        ({"init": encoder, "combine": tagger}, "no sequence-to-sequence model"),
        ({"combine": tmp_path}, "has no corrector.json"),
        ({"judge": tmp_path / "bert"}, "no head that predicts masked tokens"),
        ({"init": tmp_path / "bert"}, "tokenizer of RoBERTa or XLM-R"),
    ):
        with pytest.raises(TulkurError, match=message):
            train_corrector(tmp_path / "out", **inputs | OPTIONS | options)
        assert not (tmp_path / "out").exists()


def test_a_tagger_can_neither_translate_nor_be_exported(tagger, tmp_path):
    path = tagger / "models/seed-1"
    for model in (path, load_model(path)):
        with pytest.raises(TulkurError, match="edit tagger"):
            Translator(model)
    with pytest.raises(TulkurError, match="network type tagger"):
        export(path, tmp_path / "out", "ctranslate2")


def test_a_sentence_boundary_and_its_capital_are_one_edit():
    vocabulary = TagVocabulary([KEEP, UNKNOWN, EditTag("replace", "", "."), EditTag("capitalize")])
    log_odds = np.full((5, 4), -9, np.float32)
    log_odds[:, 0] = 0
    log_odds[1, 2] = 1
    log_odds[2, 3] = 2
    log_odds[3, 3] = 0.5
    output = TagLogOdds(["ran", ",", "he", "tom"], log_odds)
    edits = list(propose_edits(output, vocabulary))
    assert edits == [TokenEdit(1, 3, [".", "He"]), TokenEdit(3, 4, ["Tom"])]
    assert compute_edit_log_odds(output, vocabulary, edits[1]) == 0.5
    assert compute_edit_log_odds(output, vocabulary, TokenEdit(0, 1, ["runs"])) < -9


def test_one_error_gets_only_one_of_two_repairs(tagger, monkeypatch):
    def delete_repeated_words(self, sentences):
        outputs = []
        for words in sentences:
            values = np.zeros((len(words) + 1, 3), np.float32)
            values[:, 1:] = -9
            for index, word in enumerate(words):
                values[index, 2] = 5 if words[max(index - 1, 0) : index + 2].count(word) > 1 else -9
            outputs.append(TagLogOdds(words, values))
        return outputs

    corrector = Corrector(tagger / "models/seed-1")
    (model,) = corrector._edit_generator.taggers
    model.vocabulary = TagVocabulary([KEEP, UNKNOWN, EditTag("delete")])
    monkeypatch.setattr(Tagger, "compute_log_odds", delete_repeated_words)
    first, second, third = CORRECT[0].split()[:3]
    text = f"{first} {first} {second} {third} {first} {second} {second}"
    assert corrector.correct(text) == f"{first} {second} {third} {first} {second}"


def test_the_judge_chooses_among_spellings(tagger, encoder, tmp_path, monkeypatch):
    def prefer_horse(self, pairs):
        return [20.0 if "horse" in new_words else 14.0 for _, new_words in pairs]

    shutil.copytree(tagger / "models", tmp_path / "models")
    (tmp_path / "words.tsv").write_text("house\t20\nhorse\t10\n")
    config = CorrectorConfig(
        [],
        ["models/seed-1"],
        dictionary=str(find_dictionary("en")),
        word_counts="words.tsv",
        feature_weights={"spelling_only": 1, "judge_deficit": -1},
    )
    monkeypatch.setattr(MaskedLanguageModel, "compute_gains", prefer_horse)
    monkeypatch.setattr(RareWordGuard, "_check_cannot_copy", lambda *_: False)
    for judge, expected in ((None, "house"), (str(encoder), "horse")):
        replace(config, judge=judge).save(tmp_path)
        assert Corrector(tmp_path).correct("hoese") == expected


def test_a_tagger_and_a_judge_halve_a_pass_that_runs_out_of_memory(tagger, encoder, monkeypatch):
    def run_layers(worker, tokens, metadata, *arguments, **options):
        if len(metadata.query_starts) > 3:
            raise MemoryError
        original_method(worker, tokens, metadata, *arguments, **options)

    def compute_scores():
        log_odds = load_tagger(tagger / "models/seed-1", settings).compute_log_odds(sources)
        pairs = list(zip(sources, map(str.split, CORRECT), strict=True))
        gains = MaskedLanguageModel(encoder, settings).compute_gains(pairs)
        return np.concatenate([gains, *(output.values.ravel() for output in log_odds)])

    settings = InferenceSettings(precision="float32", device="cpu")
    sources = list(map(str.split, INCORRECT))
    expected = compute_scores()
    original_method = Worker._run_layers
    monkeypatch.setattr(Worker, "_run_layers", run_layers)
    np.testing.assert_allclose(compute_scores(), expected, atol=1e-3)


def test_a_judge_that_is_not_used_gets_a_warning(tagger, encoder, inputs, tmp_path, caplog):
    directory = shutil.copytree(tagger, tmp_path / "out")
    train_corrector(directory, init=encoder, judge=encoder, **inputs | OPTIONS)
    assert CorrectorConfig.load(directory).judge is None
    assert "--judge is not used" in caplog.text
