"""What an editor or a type checker sees of the package."""

import ast
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tulkur

ROOT = Path(__file__).parents[1]


def test_the_option_types_are_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "generate_options.py"))
    source = script["OUTPUT_PATH"].read_text("utf-8")
    assert source == script["render_module"](), "run python scripts/generate_options.py"


def test_type_checkers_see_the_names_that_are_loaded_lazily():
    modules_by_name = {
        alias.asname: node.module
        for node in ast.walk(ast.parse(inspect.getsource(tulkur)))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    assert modules_by_name == {name: getattr(tulkur, name).__module__ for name in tulkur.__all__}
    assert dir(tulkur) == sorted([*tulkur.__all__, "__version__"])
    assert not hasattr(tulkur, "Translater")


def test_the_version_matches_the_command_line(tulkur_command):
    assert tulkur_command("--version").stdout.strip() == tulkur.__version__


@pytest.mark.parametrize("name", [name for name in tulkur.__all__ if "Settings" not in name])
def test_keyword_options_are_typed(name):
    value = getattr(tulkur, name)
    functions = [value]
    if inspect.isclass(value):
        functions = [getattr(value, key) for key in vars(value) if re.match("[a-z]|__init__", key)]
    for function in filter(callable, functions):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                assert "Unpack[" in str(parameter.annotation), function


def test_mypy_rejects_wrong_keywords(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import tulkur\n"
        "translator = tulkur.Translator('model', threads=1, beam=2)\n"
        "tulkur.Translator('model', threds=1)\n"
        "tulkur.Translator('model', precision='int9')\n"
        "translator.translate('text', n_best=3)\n"
        "tulkur.Translater\n"
    )
    # Only these modules are analyzed, since following imports into PyTorch takes a minute.
    modules = ["__init__.py", "options.py", "translation/translator.py"]
    paths = [Path(tulkur.__file__).parent / module for module in modules]
    flags = ["--follow-imports=skip", "--no-site-packages", "--ignore-missing-imports"]
    command = [sys.executable, "-m", "mypy", *flags, program.name, *paths]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    error_lines = re.findall(r"(?m)^program\.py:(\d+): error", output)
    assert set(error_lines) == {"3", "4", "5", "6"}, output
