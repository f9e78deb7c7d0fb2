"""TER against sacreBLEU, and COMET against a command with the interface of `comet-score`."""

import sys

import pytest
from sacrebleu.metrics import TER

from tulkur import TulkurError, evaluate

HYPOTHESES = ["the cat sat on a mat", "Yesterday he left", "", "one two three"]
REFERENCES = ["The cat sat on the mat", "he left yesterday", "nothing here", "one two"]
OTHER_REFERENCES = ["a cat sat on a mat today", "he went away", "nothing", "one three"]
FAKE_COMET = """
import argparse, json, sys
parser = argparse.ArgumentParser()
for name in ("model", "to_json", "sources", "translations", "references"):
    parser.add_argument(f"--{name}", required=True)
arguments, _ = parser.parse_known_args()
if arguments.model == "missing":
    sys.exit("Traceback\\nKeyError: not supported")
paths = (arguments.sources, arguments.translations, arguments.references)
rows = zip(*(open(path, encoding="utf-8").readlines() for path in paths), strict=True)
records = [{"COMET": 1.0 if output == reference else 0.2} for _, output, reference in rows]
with open(arguments.to_json, "w") as file:
    json.dump({arguments.translations: records}, file)
"""


@pytest.mark.parametrize("references", [[REFERENCES], [REFERENCES, OTHER_REFERENCES]])
def test_ter_equals_sacrebleu(references):
    scorer = TER()
    expected = scorer.corpus_score(HYPOTHESES, references)
    result = evaluate("ter", HYPOTHESES, references, baseline=REFERENCES, samples=20)
    assert result.score == pytest.approx(expected.score)
    assert result.signature == str(scorer.get_signature())
    assert result.details["baseline"] == 0


def test_ter_splits_chinese_into_characters():
    assert evaluate("ter", ["我喜欢猫"], [["我喜欢狗"]]).score == 25


@pytest.fixture
def comet_command(tmp_path, monkeypatch):
    path = tmp_path / "comet-score"
    path.write_text(f"#!{sys.executable}\n{FAKE_COMET}")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return path


def test_comet_averages_the_sentence_scores(comet_command):
    hypotheses = [REFERENCES[0], "a line\rwith a carriage return", "", REFERENCES[3]]
    result = evaluate(
        "comet", hypotheses, [REFERENCES], source=HYPOTHESES, baseline=REFERENCES, comet_model="m"
    )
    assert result.score == pytest.approx(60)
    assert result.details["baseline"] == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"comet_model": "m"}, "requires the source text"),
        ({"source": HYPOTHESES}, "requires `comet_model"),
        ({"source": HYPOTHESES, "comet_model": "missing"}, "failed .* KeyError: not supported"),
    ],
)
def test_comet_names_what_is_wrong(options, message, comet_command):
    with pytest.raises(TulkurError, match=message):
        evaluate("comet", HYPOTHESES, [REFERENCES], **options)


def test_comet_says_how_to_install_it(comet_command):
    comet_command.unlink()
    with pytest.raises(TulkurError, match="pip install unbabel-comet"):
        evaluate("comet", HYPOTHESES, [REFERENCES], source=HYPOTHESES, comet_model="m")
