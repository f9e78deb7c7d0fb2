"""Correcting raw text with a trained corrector."""

import json
import shutil

import pytest
from factories import (
    SOURCE_WORDS,
    make_correct_sentence,
    make_incorrect_sentence,
    make_random_model,
    make_toy_pairs,
)

from tulkur import Corrector, Translator, evaluate
from tulkur.correction.config import DEFAULT_FEATURE_WEIGHTS, CorrectorConfig
from tulkur.search.speculative import CPU_DRAFT_LENGTH, propose_drafts


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_speculative_decoding_equals_greedy_search(precision, corrector):
    lines = [source for source, _ in make_toy_pairs(30, 0, 12)] + [
        make_incorrect_sentence(seed) for seed in range(30)
    ]
    for model in (make_random_model(), make_random_model("t5"), corrector / "models/seed-1"):
        translator = Translator(model, beam=1, precision=precision, max_length_factor=1.2)
        expected = [best for best, *_ in translator.stream(lines, warn=False, draft=False)]
        actual = [best for best, *_ in translator.stream(lines, warn=False, draft=True)]
        for speculative, greedy in zip(actual, expected, strict=True):
            assert (speculative.text, speculative.truncated) == (greedy.text, greedy.truncated)
            assert speculative.score == pytest.approx(greedy.score, abs=1e-4)


def test_drafts_skip_the_prompt_and_shorten_in_a_batch(monkeypatch):
    drafts = []

    def record_drafts(*arguments):
        tokens, counts = propose_drafts(*arguments)
        drafts.append((tokens[1 : counts[0]].tolist(), counts.max() - 1))
        return tokens, counts

    monkeypatch.setattr("tulkur.search.speculative.propose_drafts", record_drafts)
    model = make_random_model()
    translator = Translator(model, beam=1, draft=True, source_prefix="fix it: ", threads=1)
    line = " ".join(SOURCE_WORDS[:25])
    translator.translate(line, warn=False)
    assert drafts[0] == (model.source.encode(line)[:CPU_DRAFT_LENGTH], CPU_DRAFT_LENGTH)
    drafts.clear()
    translator.translate([f"{line} {word}" for word in SOURCE_WORDS[:16]], warn=False)
    assert drafts[0][1] < CPU_DRAFT_LENGTH / 2


def test_characters_outside_the_edits_are_preserved(corrector):
    template = "  la  {0} <i>{1}</i>\t{2} {3}. 🙂\r\n\n12\nle {1} {2} {3} {4}.\nla {0} {1} {2} {3}."
    text = template.format(*SOURCE_WORDS[3:8])
    loaded_corrector = Corrector(corrector)
    edits = loaded_corrector.edits(text)
    assert [text[edit.start : edit.end] for edit in edits] == ["la", "la"]
    assert all(0.5 < edit.confidence <= 1 for edit in edits)
    assert loaded_corrector.correct(text) == text.replace("la ", "le ")
    assert loaded_corrector.correct([text, ""], margin=100) == [text, ""]
    assert Corrector(corrector / "models/seed-1").correct(
        make_incorrect_sentence(1)
    ) == make_correct_sentence(1)


def test_repr_shows_the_model_and_the_explicit_options(corrector):
    assert repr(Corrector(corrector, margin=2.5)) == f"Corrector({str(corrector)!r}, margin=2.5)"


def test_output_formats(corrector, tulkur_command):
    text = f"\ufeff{make_incorrect_sentence(1)}\r\n\r\n{make_correct_sentence(2)}"

    def run_correct(*options):
        return tulkur_command("correct", "-m", corrector, *options, stdin=text).stdout

    assert run_correct() == text.replace("la ", "le ", 1)
    assert run_correct("--format", "diff").startswith("[-la-]{+le+} ")
    first, blank, _ = map(json.loads, run_correct("--format", "json").splitlines())
    assert first["corrected"] == make_correct_sentence(1)
    assert first["edits"][0]["end"] == 2
    assert blank["edits"] == []
    m2_lines = run_correct("--format", "m2", "--tokenized").splitlines()
    assert (
        evaluate(
            "m2", [make_correct_sentence(1), "", make_correct_sentence(2)], [m2_lines]
        ).details["correct"]
        == 1
    )


@pytest.mark.parametrize(
    ("version", "old_fields", "expected_weights"),
    [
        (1, {}, DEFAULT_FEATURE_WEIGHTS),
        (2, {"support": 0.5, "form_bonus": 2.0}, {"rewriter": 1, "same_stem": 2}),
    ],
)
def test_a_corrector_of_an_earlier_version_opens(
    version, old_fields, expected_weights, corrector, tmp_path
):
    shutil.copytree(corrector / "models", tmp_path / "models")
    fields = {"format": "tulkur-corrector", "version": version, "models": ["models/seed-1"]}
    (tmp_path / "corrector.json").write_text(json.dumps(fields | old_fields))
    assert CorrectorConfig.load(tmp_path).feature_weights == expected_weights
    assert Corrector(tmp_path).correct(make_incorrect_sentence(1)) == make_correct_sentence(1)
