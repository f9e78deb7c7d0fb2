"""Short commands import only what they use, and give the same results as long ones."""

import json
import subprocess
import sys

import pytest
from factories import make_random_model, make_toy_pairs, write_sides

import tulkur
from tulkur.cli.main import build_app, run_command
from tulkur.cli.plain_evaluate import match_plain_evaluation
from tulkur.utils.lazy_imports import defer_imports

M2_FILE = "S She go home .\nA 1 2|||V|||goes|||REQUIRED|||-NONE-|||0\n\n"
UNUSED_BY_DECODING = {
    "babel", "httpx", "huggingface_hub", "jinja2", "langcodes", "numba", "rapidfuzz", "rich",
    "sacrebleu", "tokenizers", "torch", "transformers", "yaml",
    "tulkur.checkpoints.converters.marian_mt", "tulkur.translation.remote.engine",
}  # fmt: skip


def run_and_list_imports(*arguments):
    """Return a command's standard output, and the modules that it imported."""
    code = (
        "import atexit, sys; from tulkur.cli.main import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    return result.stdout, set(result.stderr.split())


@pytest.mark.parametrize("command", ["translate", "score"])
def test_cached_decoding_imports_no_compiler_and_no_importer(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TULKUR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TULKUR_CACHE_GB")
    model = make_random_model(norm_position="post", final_norm=False)
    tulkur.export(model, tmp_path / "model", format="huggingface")
    source, target = write_sides(tmp_path, make_toy_pairs(3))
    inputs = ["-i", source] if command == "translate" else [source, target]
    arguments = [command, *inputs, "-m", tmp_path / "model", "--precision", "int8", "--threads", 1]
    expected, _ = run_and_list_imports(*arguments)
    actual, modules = run_and_list_imports(*arguments)
    assert actual == expected
    assert modules & UNUSED_BY_DECODING == set()


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_small_evaluation_imports_no_slow_library(metric, tmp_path):
    lines = [source for source, _ in make_toy_pairs(20)]
    texts = [
        ["", "A dog, (3.5 kg) &amp; é.", *lines],
        ["", "", *(line + " x." for line in lines)],
        ["a b", "A dog (3.5 kg) & é", *(line[3:] for line in lines)],
    ]
    paths = [tmp_path / name for name in ("output", "first", "second")]
    for path, text in zip(paths, texts, strict=True):
        path.write_text("".join(f"{line}\n" for line in text), "utf-8")
    output, modules = run_and_list_imports(
        "evaluate", metric, paths[0], "--ref", paths[1], "--ref", paths[2], "--json"
    )
    assert not modules & {"numpy", "numba", "pydantic", "cyclopts", "portalocker", "lxml.etree"}
    expected = tulkur.evaluate(metric, texts[0], texts[1:])  # NumPy is loaded, so it counts
    assert json.loads(output) == expected.details | {
        "metric": expected.metric,
        "score": expected.score,
        "signature": expected.signature,
    }


def test_small_m2_evaluation_does_not_import_numba(tmp_path):
    (tmp_path / "gold.m2").write_text(M2_FILE)
    (tmp_path / "output").write_text("She goes home .\n")
    output, modules = run_and_list_imports(
        "evaluate", "m2", tmp_path / "output", "--ref", tmp_path / "gold.m2"
    )
    assert output.startswith("M2 F0.5 = 100.00")
    assert not modules & {"numba", "llvmlite"}


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_plain_evaluation_prints_what_the_parser_does(flags, tmp_path, capsys):
    first, second = map(str, write_sides(tmp_path, make_toy_pairs(5)))
    arguments = ["evaluate", "chrf", first, "--ref", second, "--ref", second, *flags]
    assert match_plain_evaluation(arguments)
    run_command(arguments)
    actual = capsys.readouterr().out
    build_app()(arguments, result_action="return_value")
    assert actual == capsys.readouterr().out != ""


@pytest.mark.parametrize(
    "arguments",
    [
        "bleu a",
        "bleu a --json",
        "bleu a --ref",
        "bleu a --ref b --ref",
        "bleu a --ref b c",
        "bleu a --ref --json",
        "bleu a --ref b --lowercase",
        "bleu a --ref b --help",
        "bleu a --ref -h",
        "bleu --help --ref b",
        "blue a --ref b",
    ],
)
def test_other_arguments_are_left_to_the_parser(arguments):
    assert match_plain_evaluation(["evaluate", *arguments.split()]) is None


def test_a_deferred_module_is_imported_on_first_use(tmp_path, monkeypatch):
    (tmp_path / "deferred_example.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    with defer_imports("deferred_example", "json"):
        import json as imported_json

        import deferred_example
    assert imported_json is json
    assert "deferred_example" not in sys.modules
    assert deferred_example.VALUE == 3
    assert sys.modules.pop("deferred_example").VALUE == 3
