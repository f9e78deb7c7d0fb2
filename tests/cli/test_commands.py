"""Behavior that all commands share, and the output of the small ones."""

import json
import subprocess
import sys

import pytest
from factories import make_toy_pairs, write_sides
from sacrebleu import corpus_bleu, corpus_chrf

from tulkur import Translator, evaluate
from tulkur.cli.commands import COMMANDS

PAIRS = make_toy_pairs(30, seed=3)


def list_imported_modules(*arguments):
    code = (
        "import atexit, sys; from tulkur.cli.main import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


@pytest.mark.parametrize(
    "command", {command.module: name for name, command in COMMANDS.items()}.values()
)
def test_help_imports_no_slow_library(command):
    assert not list_imported_modules(command, "--help") & {"torch", "numba", "rich"}


def test_only_training_and_floating_point_load_pytorch(tmp_path, toy_run):
    source, target = write_sides(tmp_path, PAIRS)
    for arguments in (
        ["evaluate", "bleu", source, "--ref", target],
        ["align", source, target],
        ["prune", source, target, "--out", tmp_path / "pruned"],
        ["translate", "-m", toy_run, "-i", source, "--precision", "int8"],
    ):
        assert not list_imported_modules(*arguments) & {"torch", "transformers"}


def test_invalid_input_exits_with_status_2_and_one_message(tmp_path, toy_run, tulkur_command):
    source, target = write_sides(tmp_path, PAIRS)
    short, _ = write_sides(tmp_path, PAIRS[:7], "short")
    latin = tmp_path / "latin"
    latin.write_bytes(b"a\n\xe6\n")
    output = tmp_path / "output"
    for arguments, message in (
        (["translate", "-m", tmp_path / "nothing"], "does not exist"),
        (["translate", "-m", toy_run, "--beam", "0"], "--beam: expected"),
        (["translate", "-m", toy_run, "--beem", "2"], "--beem"),
        (["translate"], "-m"),
        (["translate", "-m", toy_run, "-i", source, "-o", source], "also the input"),
        (["translate", "-m", toy_run, "-i", latin, "-o", output], "line 2"),
        (["score", short, target, "-m", toy_run], f"{short} has 7 lines, but {target} has 30"),
        (["align", short, target, "-o", output], "has 7 lines"),
        (["evaluate", "bleu", short, "--ref", target], "has 7 lines"),
        (["train", source, target, "--out", output, "--time", "soon"], "30m"),
    ):
        result = tulkur_command(*arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert message in result.stderr and "Traceback" not in result.stderr
    assert not output.exists() and source.read_text().count("\n") == 30


def test_score_prints_one_line_for_each_pair(toy_run, tulkur_command):
    text = "{} ||| {}\n\n{} ||| {}\n".format(*PAIRS[0], PAIRS[0][0], PAIRS[1][1])
    result = tulkur_command("score", "-", "-m", toy_run, stdin=text)
    matched, blank, mismatched = result.stdout.splitlines()
    assert float(matched) == pytest.approx(Translator(toy_run).score(PAIRS[:1])[0], abs=1e-5)
    assert blank == "" and float(mismatched) < float(matched) < 0


@pytest.mark.parametrize(
    ("metric", "compute_expected"), [("bleu", corpus_bleu), ("chrf", corpus_chrf)]
)
def test_evaluate_matches_sacrebleu(tmp_path, tulkur_command, metric, compute_expected):
    references = [[target for _, target in PAIRS], [target for _, target in PAIRS[::-1]]]
    output = [line.rpartition(" ")[0] for line in references[0]]
    files = write_sides(tmp_path, list(zip(*references, strict=True)))
    arguments = ("evaluate", metric, "-", "--ref", files[0], "--ref", files[1], "--json")
    result = json.loads(tulkur_command(*arguments, stdin="\r\n".join(output)).stdout)
    assert result["score"] == pytest.approx(compute_expected(output, references).score)
    assert "nrefs:2" in result["signature"]


def test_aer_counts_possible_links_for_precision_only():
    score = evaluate("aer", ["0-0 1-1 2-3", ""], [["0-0 1?1 2-2", "0-0"]])
    assert score.score == pytest.approx(100 * (1 - (1 + 2) / (3 + 3)))
    assert score.details == pytest.approx({"precision": 200 / 3, "recall": 100 / 3})


def test_info_and_plot(toy_run, tmp_path, tulkur_command):
    description = json.loads(tulkur_command("info", "-m", toy_run, "--json").stdout)
    assert (description["width"], description["updates"]) == (64, 400)
    assert tulkur_command("plot", toy_run, "-o", tmp_path / "curves.svg").returncode == 0
    assert "valid bleu" in (tmp_path / "curves.svg").read_text()
