"""The text of --help and of usage errors."""

import re
import shlex

import pytest

from tulkur import TulkurError
from tulkur.cli.commands import COMMANDS
from tulkur.cli.help import collect_command_help
from tulkur.cli.main import build_app, run_command

APP = build_app()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_describes_each_flag_once(name):
    content = collect_command_help(APP, name)
    entries = [entry for group in content.entries_by_group.values() for entry in group]
    flags = [re.search(r"--[\w-]+|^[A-Z]+", entry.syntax)[0] for entry in entries]
    arguments = APP[name].assemble_argument_collection(parse_docstring=False)
    assert sorted(flags) == sorted(argument.name for argument in arguments if argument.show)
    for entry in entries:
        assert not re.match(r"$|Default:|Choices:|Required\.", entry.description), entry.syntax


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_an_example_that_parses(name, capsys):
    run_command([name, "--help"])
    text = capsys.readouterr().out
    arguments = shlex.split(re.search(r"Example:\n  tulkur (.*)", text)[1])
    function, _, _ = APP.parse_args(arguments, exit_on_error=False)
    assert function.__name__ == name.replace("-", "_")
    assert not re.search(r"\b(STR|ANY|INT|FLOAT|Parameters|--empty)\b", text)


def test_flags_are_grouped_by_their_settings_class():
    groups = collect_command_help(APP, "train").entries_by_group
    assert "--threads N" in [entry.syntax for entry in groups["Hardware"]]
    assert "--langs SOURCE TARGET" in [entry.syntax for entry in groups["Corpus format"]]


@pytest.mark.parametrize("arguments", [[], ["-h"], ["--help"]])
def test_main_help_lists_every_command(arguments, capsys):
    run_command(arguments)
    assert set(COMMANDS) <= set(re.findall(r"(?m)^  (\S+)  ", capsys.readouterr().out))


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("trian", "no such command 'trian'; did you mean train? See tulkur --help."),
        ("--beam 2", "expected a command before --beam."),
        ("translate --beem 2", "no such option --beem; did you mean --beam?"),
        ("translate --xyzzy", "no such option --xyzzy. See tulkur translate --help."),
        ("translate news.en", "unexpected argument: news.en."),
        ("translate --beam", "--beam requires a value."),
        ("translate --beam 2 --beam 3", "--beam is given more than once."),
        ("translate --beam x", "--beam: expected a valid integer, got 'x'"),
        ("translate --format htm", "got 'htm'; did you mean html?"),
        ("translate --review", "require a PO or XLIFF file"),
        ("plot --beam x", "--beam: expected an integer, got 'x'."),
        ("plot --search a --target b", "--target requires --attention"),
        ("train a", "--out is required."),
        ("train --out x", "CORPUS is required."),
        ("train a --out x --langs en", "--langs: expected 2 values, got 1."),
    ],
)
def test_usage_errors(command_line, expected):
    with pytest.raises(TulkurError) as error:
        run_command(command_line.split())
    assert expected in error.value.message
