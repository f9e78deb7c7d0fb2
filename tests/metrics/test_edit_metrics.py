"""M2, GLEU, ERRANT and the paired bootstrap."""

import json
import random

import pytest

from tulkur import TulkurError, evaluate
from tulkur.formats.m2 import format_m2
from tulkur.text.token_edits import compute_token_edits

GOLD_M2 = """S He go to a school yesterday .
A 1 2|||Vt|||went||had gone|||REQUIRED|||-NONE-|||0
A 3 4|||Art|||-NONE-|||REQUIRED|||-NONE-|||0
A -1 -1|||noop|||-NONE-|||REQUIRED|||-NONE-|||1

S She has dog .
A 2 2|||Art|||a|||REQUIRED|||-NONE-|||0
""".splitlines()
# Precision, recall and F0.5 by the official scorer.
OFFICIAL_M2_SCORES = {
    "test2014.uedin19-restricted": (75.20, 41.21, 64.55),
    "test2014.uedin19-lowresource": (61.99, 32.83, 52.64),
    "test2013.uedin19-restricted": (60.88, 21.16, 44.26),
    "test2013.uedin19-lowresource": (50.36, 18.35, 37.33),
    "test2014.GECToR-2024": (74.95, 44.68, 66.01),
    "test2014.T5-11B": (70.91, 56.54, 67.48),
    "test2014.AMU": (41.62, 21.40, 35.01),
    "test2014.CAMB": (39.71, 30.10, 37.33),
    "test2014.CUUI": (41.78, 24.88, 36.79),
}


def count_edits(hypotheses, metric="m2"):
    details = evaluate(metric, hypotheses, [GOLD_M2]).details
    return details["correct"], details["proposed"], details["gold"]


def test_m2_accepts_alternatives_merges_edits_and_selects_the_annotator():
    assert count_edits(["He had gone to school yesterday .", "She has a dog ."]) == (3, 3, 3)
    assert count_edits(["He go to a school yesterday .", "She has dog ."]) == (0, 0, 1)
    assert count_edits(["He went to a college today .", "We has a cat ."]) == (2, 5, 3)
    assert count_edits(["He went" + " to a" * 250, ""]) == (1, 3, 3)
    with pytest.raises(TulkurError, match="has 1 lines"):
        count_edits(["He"])


def test_m2_matches_every_edit_of_a_perfect_hypothesis():
    generator = random.Random(0)
    gold_lines = []
    hypotheses = []
    for _ in range(200):
        source = generator.sample("abcdefghijklmnop", generator.randint(1, 12))
        target = []
        for token in source:  # each letter is a token: keep, delete, replace or insert
            target += generator.choice([token] * 7 + ["", token.upper(), token + token.upper()])
        edits = (
            (start, end, "R", " ".join(replacement))
            for start, end, replacement in compute_token_edits(source, target)
        )
        gold_lines += format_m2(source, edits).splitlines()
        hypotheses.append(" ".join(target))
    assert evaluate("m2", hypotheses, [gold_lines]).score == 100


@pytest.mark.parametrize("name", OFFICIAL_M2_SCORES)
def test_m2_equals_the_official_scorer(shared, name):
    directory = shared / "data/conll"
    test_set, _, _ = name.partition(".")
    result = evaluate("m2", directory / f"outputs/{name}.gz", [directory / f"{test_set}.m2.gz"])
    actual = (result.details["precision"], result.details["recall"], result.score)
    assert tuple(round(value, 2) for value in actual) == OFFICIAL_M2_SCORES[name]


def test_gleu_equals_the_official_scorer(shared):
    directory = shared / "data/jfleg"
    references = sorted(directory.glob("dev.ref*"))
    source = directory / "dev.src.gz"
    outputs = [source, *sorted(directory.glob("outputs/*"))]
    scores = [evaluate("gleu", output, references, source=source).score for output in outputs]
    assert [round(score, 2) for score in scores] == [38.21, 46.74, 52.93, 56.08]
    assert scores[0] == pytest.approx(38.2146, abs=1e-4)


def test_gleu_penalizes_uncorrected_errors():
    source = ["a b c d e f g x"]
    reference = ["a b c d e f g h"]
    uncorrected, miscorrected, corrected = (
        evaluate("gleu", hypotheses, [reference], source=source).score
        for hypotheses in (source, ["a b c d e f g y"], reference)
    )
    assert uncorrected == pytest.approx(100 * (6 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25)
    assert uncorrected < miscorrected < corrected == 100
    with pytest.raises(TulkurError) as error_info:
        evaluate("gleu", source, [reference])
    assert "--src" in error_info.value.message


def test_errant_counts_edits():
    pytest.importorskip("errant", reason="needs the errant extra")
    pytest.importorskip("en_core_web_sm", reason="needs spaCy's English model")
    assert count_edits(["He go to school yesterday .", "She has a dog ."], "errant") == (2, 2, 3)


@pytest.mark.parametrize("metric", ["bleu", "chrf", "gleu"])
def test_bootstrap_distinguishes_a_significant_difference(metric, tmp_path, tulkur_command):
    generator = random.Random(0)
    reference = "\n".join(" ".join(generator.choices("abcdefgh", k=12)) for _ in range(80))
    error_rates = {"ref": 0, "src": 0.4, "system": 0.1, "equal": 0.1, "worse": 0.3}
    for name, error_rate in error_rates.items():
        text = "".join(
            "x" if character.isalpha() and generator.random() < error_rate else character
            for character in reference
        )
        (tmp_path / name).write_text(text)

    arguments = ["system", "--ref", "ref", "--src", "src", "--json", "--baseline", "worse"]
    result = json.loads(tulkur_command("evaluate", metric, *arguments, cwd=tmp_path).stdout)
    low, high = result["difference_interval"]
    assert result["p_value"] < 0.01 < low < result["score"] - result["baseline"] < high

    paths = {"source": tmp_path / "src", "baseline": tmp_path / "equal"}
    score = evaluate(metric, tmp_path / "system", [tmp_path / "ref"], **paths)
    assert score.details["p_value"] > 0.05
