"""Training a corrector, and the training methods that it combines."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from factories import TINY_CORRECTOR, make_correct_sentence, make_incorrect_sentence, write_sides

from tulkur import Corrector, Translator, TulkurError, train, train_corrector
from tulkur.checkpoints.registry import load_model
from tulkur.correction.config import CorrectorConfig
from tulkur.translation.rescoring import read_n_best

SINGLE_UPDATE = {"updates": 1, "metric": "cross-entropy", "threads": 1}


def test_all_methods_together_and_resuming(inputs, tmp_path):
    options = TINY_CORRECTOR | {
        "annotated": inputs["annotated"],  # without `text`, few sentences are held out for tuning
        "valid": write_sides(
            tmp_path,
            [(make_incorrect_sentence(seed), make_correct_sentence(seed)) for seed in range(9)],
        ),
        "seeds": 2,
        "language_model": True,
        "pretrain_decoder": True,
        "right_to_left": 1,
        "adaptation": "retrain",
        "least_error_rate": 0.1,
        "oversample": [2],
        "beam": 2,
        "updates": 60,
        "spellcheck": True,
        "lang": "en",
        "speller": "none",
    }
    result = train_corrector(tmp_path, **options)
    assert result.development["mean"] == pytest.approx(np.mean(result.development["runs"]))
    models = {path.name: load_model(path) for path in (tmp_path / "models").glob("*/")}
    assert models["right-to-left-1"].right_to_left
    assert all(model.target == models["language-model"].target for model in models.values())
    assert models["seed-1"].checksum() != models["seed-2"].checksum()

    expected_config = CorrectorConfig.load(tmp_path)
    (tmp_path / "corrector.json").unlink()
    (tmp_path / "models/seed-2/training/checkpoint.safetensors").unlink()
    train_corrector(tmp_path, **options)
    assert CorrectorConfig.load(tmp_path) == expected_config
    with pytest.raises(TulkurError, match="`seeds` was 2"):
        train_corrector(tmp_path, **options | {"seeds": 1})


def test_initializing_from_a_model(corrector, inputs, tmp_path):
    options = {"lang": "xx", "threads": 1, "updates": 2, "init": corrector / "models/seed-1"}
    result = train_corrector(tmp_path, annotated=inputs["annotated"], **options)
    assert result.development["m2"] > 80


def test_the_t5_recipe_runs_with_a_small_model(corrector, inputs, tmp_path):
    recipe = Path(__file__).parents[2] / "recipes" / "correction-t5.toml"
    options = {"init": corrector / "models/seed-1", "source_prefix": "", "lang": "en", "updates": 2}
    train_corrector(tmp_path, config=recipe, annotated=inputs["annotated"], threads=1, **options)
    config = CorrectorConfig.load(tmp_path)
    assert config.results["m2"] > 90
    assert config.dictionary
    assert not config.trigrams


def test_initializing_from_word_vectors(inputs, tmp_path):
    vectors_path = tmp_path / "vectors"
    vectors_path.write_text("3 2\nle 1 0\nla 1 0\nzzz 0 1\n. -2 1\n")
    train(inputs["annotated"], tmp_path / "run", embeddings=vectors_path, **SINGLE_UPDATE)
    model = load_model(tmp_path / "run/training/start")
    embeddings = model.weights["embedding"]
    le_vector, la_vector = (embeddings[model.source.encode(word)[0], :2] for word in ("le", "la"))
    assert le_vector == pytest.approx(la_vector, abs=1e-6)


def test_initializing_the_decoder_from_a_language_model(inputs, tmp_path):
    train(inputs["text"], tmp_path / "lm", language_model=True, **SINGLE_UPDATE)
    train(inputs["annotated"], tmp_path / "run", decoder_init=tmp_path / "lm", **SINGLE_UPDATE)
    weights = load_model(tmp_path / "run/training/start").weights
    expected_weights = load_model(tmp_path / "lm").weights
    assert all((weights[name] == expected).all() for name, expected in expected_weights.items())


def test_right_to_left_rescoring(inputs, corrector, tmp_path, tulkur_command):
    options = {
        name: TINY_CORRECTOR[name] for name in ("network", "batch_tokens", "threads", "valid_every")
    }
    model = train(
        inputs["annotated"], tmp_path / "r2l", right_to_left=True, updates=350, **options
    ).model
    (best,), *_ = Translator(model, beam=1).stream([make_incorrect_sentence(1)])
    assert best.text == make_correct_sentence(1)
    (score,) = Translator(model).score([(make_incorrect_sentence(1), make_correct_sentence(1))])
    assert score == pytest.approx(best.log_probabilities[0], abs=1e-4)
    with pytest.raises(TulkurError, match="opposite directions"):
        Translator([model, corrector / "models/seed-1"])

    seeds = (1, 3)
    (tmp_path / "src").write_text("".join(f"{make_incorrect_sentence(seed)}\n" for seed in seeds))
    (tmp_path / "ref").write_text("".join(f"{make_correct_sentence(seed)}\n" for seed in seeds))
    n_best_lines = [
        f"{index} ||| {text} ||| F0= {score} ||| {score}\n"
        for index, seed in enumerate(seeds)
        for text, score in ((make_incorrect_sentence(seed), -1), (make_correct_sentence(seed), -2))
    ]
    (tmp_path / "nbest").write_text("".join(n_best_lines))

    def run_rescore(*options):
        return tulkur_command("rescore", "src", "nbest", "-m", model, *options, cwd=tmp_path)

    assert run_rescore("--best", "--weights", 1, 0).stdout == (tmp_path / "src").read_text()
    tuning_result = run_rescore("--ref", "ref")
    assert "--weights 1 " in tuning_result.stderr
    n_best_lists = list(read_n_best(tuning_result.stdout.splitlines(), "output"))
    assert [n_best.texts[0] for n_best in n_best_lists] == list(map(make_correct_sentence, seeds))
    assert [n_best.features.shape for n_best in n_best_lists] == [(2, 2), (2, 2)]
    with pytest.raises(TulkurError, match="line 1: expected id"):
        list(read_n_best(["0 ||| text"], "list"))


def test_invalid_input_preserves_the_corrector_that_it_would_overwrite(corrector, tmp_path):
    directory = shutil.copytree(corrector, tmp_path / "out")
    text_path = tmp_path / "text"
    text_path.write_text("one line\n")

    def read_files():
        return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}

    expected_files = read_files()
    with pytest.raises(TulkurError, match="too little text"):
        train_corrector(directory, text=text_path, overwrite=True, **TINY_CORRECTOR)
    assert read_files() == expected_files


def test_trigrams_are_the_default_from_scratch_and_can_be_removed(
    corrector, inputs, tmp_path, monkeypatch
):
    # The toy data has one type of error, so the default weights would be as good as fitted ones.
    monkeypatch.setattr("tulkur.correction.tuning.MIN_FITTED_EDITS", 1)
    monkeypatch.setattr("tulkur.correction.tuning.DEFAULT_FEATURE_WEIGHTS", {})
    shutil.copytree(corrector, tmp_path, dirs_exist_ok=True)
    options = inputs | TINY_CORRECTOR | {"updates": 500}
    train_corrector(tmp_path, **options)
    assert CorrectorConfig.load(tmp_path).feature_weights["trigrams"] != 0
    assert Corrector(tmp_path).correct(make_incorrect_sentence(1)) == make_correct_sentence(1)
    train_corrector(tmp_path, trigrams=False, **options)
    assert CorrectorConfig.load(tmp_path).trigrams is None
    assert not (tmp_path / "models/trigrams").exists()
