"""Formats --help. The command reference in the manual is generated from the same entries."""

import inspect
import re
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from cyclopts import App, Argument

from tulkur.cli.commands import COMMANDS, COMMANDS_BY_GROUP, DESCRIPTION
from tulkur.settings import Settings

MIN_WIDTH = 60
MAX_WIDTH = 100
MAX_SYNTAX_WIDTH = 26  # a longer flag gets a line to itself
LAST_GROUPS = ("Run", "Hardware")
# Placeholders for values. Other options get theirs from their type, or from their name.
METAVARS = {
    name: metavar
    for metavar, names in {
        "FILE": "input output ref src baseline text target_prefix valid test clean corpus "
        "annotated data_weights lemmas glossary shortlist",
        "DIRECTORY": "save apertium_dir",
        "MODEL": "model init decoder_init vocabulary backward",
        "LANGUAGE": "lang source_language target_language",
        "SOURCE TARGET": "langs columns",
        "DURATION": "time save_every",
        "SENTENCE": "attention search target",
        "METRIC": "risk",
        "PART": "freeze",
        "ADDRESS": "ray",
        "MODE": "apertium",
    }.items()
    for name in names.split()
}


class HelpEntry(NamedTuple):
    """One argument, option or command, such as `--beam N`, and what it does."""

    syntax: str
    description: str


class CommandHelp(NamedTuple):
    """The content of one command's help."""

    usage: str
    description: str
    example: str
    entries_by_group: dict[str, list[HelpEntry]]


def format_main_help() -> str:
    """Return the text of `tulkur --help`."""
    entries_by_group = {
        heading: [HelpEntry(name, command.summary) for name, command in commands.items()]
        for heading, commands in COMMANDS_BY_GROUP.items()
    }
    entries_by_group["Options"] = [
        HelpEntry("-h, --help", "Show this help. After a command, show that command's options."),
        HelpEntry("--version", "Show the version."),
    ]
    example = f"tulkur translate {COMMANDS['translate'].example}"
    return _format_help(
        CommandHelp("tulkur COMMAND [OPTIONS]", DESCRIPTION, example, entries_by_group)
    )


def format_command_help(app: App, name: str) -> str:
    """Return the text of `tulkur <name> --help`."""
    return _format_help(collect_command_help(app, name))


def collect_command_help(app: App, name: str) -> CommandHelp:
    """Read a command's help from its signature, its docstring and its settings classes."""
    command = app[name]
    arguments = command.assemble_argument_collection(
        default_parameter=app.default_parameter, parse_docstring=True
    )
    usage = ["tulkur", name]
    entries_by_group: dict[str, list[HelpEntry]] = {"Arguments": [], "Options": []}
    for argument in arguments:
        if argument.children:
            for heading, entry in _iter_settings_entries(argument):
                entries_by_group.setdefault(heading, []).append(entry)
        elif argument.show and not argument.keys:
            entry = _build_entry(argument)
            is_positional = argument.field_info.is_positional_only
            entries_by_group["Arguments" if is_positional else "Options"].append(entry)
            if argument.required:
                usage.append(entry.syntax.rpartition(", ")[2])
            elif is_positional:
                usage.append(f"[{entry.syntax}]")

    headings = sorted(entries_by_group, key=lambda heading: heading in LAST_GROUPS)
    return CommandHelp(
        usage=" ".join([*usage, "[OPTIONS]"]),
        description=(inspect.getdoc(command.default_command) or "").partition("\n\nParameters\n")[
            0
        ],
        example=f"tulkur {name} {COMMANDS[name].example}",
        entries_by_group={key: entries_by_group[key] for key in headings if entries_by_group[key]},
    )


def _iter_settings_entries(argument: Argument) -> Iterator[tuple[str, HelpEntry]]:
    """Yield each flag of a settings parameter, with the heading of the class that declares it."""
    settings_class, _ = get_args(argument.hint)  # the class or None
    base_classes = [cls for cls in settings_class.__mro__ if issubclass(cls, Settings)]
    notes: dict[str, str] = {}
    declaring_classes: dict[str, type[Settings]] = {}
    for base_class in reversed(base_classes):
        notes |= vars(base_class).get("HELP_NOTES", {})
        for name in inspect.get_annotations(base_class):
            declaring_classes.setdefault(name, base_class)  # an override stays in its group
    children = {child.keys[0]: child for child in argument.children if child.show}
    for base_class in base_classes:
        for name, declaring_class in declaring_classes.items():
            if declaring_class is base_class and name in children:
                yield _get_heading(base_class), _build_entry(children[name], notes.get(name, ""))


def _get_heading(settings_class: type[Settings]) -> str:
    words = re.findall(r"[A-Z][a-z]*", settings_class.__name__.removesuffix("Settings"))
    return vars(settings_class).get("HELP_GROUP") or " ".join(words).capitalize()


def _build_entry(argument: Argument, note: str = "") -> HelpEntry:
    types = list(_iter_types(argument.hint))
    sentences = [argument.parameter.help or "", note]
    states_default = any("Default:" in sentence for sentence in sentences)
    if choices := argument.get_choices():
        sentences.append(f"Choices: {', '.join(choices)}.")
    if variables := argument.parameter.env_var:
        sentences.append(f"Environment variable: {', '.join(variables)}.")
    if argument.required and not argument.field_info.is_positional_only:
        sentences.append("Required.")
    elif not (argument.required or states_default) and (
        default := _format_default(argument.field_info.default)
    ):
        sentences.append(f"Default: {default}.")
    return HelpEntry(_format_syntax(argument, types), " ".join(" ".join(sentences).split()))


def _iter_types(annotation: Any) -> Iterator[Any]:
    """Yield the containers and element types that `annotation` is made of."""
    yield get_origin(annotation) or annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _iter_types(argument)


def _format_syntax(argument: Argument, types: list[Any]) -> str:
    """Return the flags and value placeholders, as in `-m, --model MODEL`."""
    if argument.field_info.is_positional_only:
        return argument.name + ("..." if list in types else "")
    if bool in types:
        is_off_by_default = argument.field_info.default is False
        return argument.name if is_off_by_default else ", ".join(argument.names)
    if dict in types:
        return f"{argument.name}.KEY VALUE"

    name = argument.field_info.name
    if name in METAVARS:
        metavar = METAVARS[name]
    elif Path in types:
        metavar = "PATH"
    elif int in types or float in types:
        value_count, _ = argument.token_count()
        metavar = " ".join(["N" if int in types else "X"] * value_count)
    else:
        metavar = "CHOICE" if Literal in types else name.rpartition("_")[2].upper()
    flags = sorted((flag for flag in argument.names if flag not in argument.negatives), key=len)
    return f"{', '.join(flags)} {metavar}{'...' if argument.parameter.consume_multiple else ''}"


def _format_default(default: Any) -> str:
    """Return a default as it would be typed, or an empty string if it is not worth showing."""
    if default is None or default is False or default in ("-", [], {}):
        return ""
    if default is True:
        return "on"
    return " ".join(map(str, default)) if isinstance(default, tuple) else str(default)


def _format_help(content: CommandHelp) -> str:
    width = max(MIN_WIDTH, min(shutil.get_terminal_size().columns, MAX_WIDTH))
    entries = [entry for group in content.entries_by_group.values() for entry in group]
    syntax_width = min(MAX_SYNTAX_WIDTH, max(len(entry.syntax) for entry in entries))
    sections = [f"Usage: {content.usage}"]
    sections += ["\n".join(_wrap_text(text, width)) for text in content.description.split("\n\n")]
    sections.append(f"Example:\n  {content.example}")
    for heading, group in content.entries_by_group.items():
        sections.append("\n".join([f"{heading}:", *_format_entries(group, syntax_width, width)]))
    return "\n\n".join(sections)


def _format_entries(entries: Iterable[HelpEntry], syntax_width: int, width: int) -> Iterator[str]:
    for entry in entries:
        label = entry.syntax
        if len(label) > syntax_width:
            yield f"  {label}"
            label = ""
        for line in _wrap_text(entry.description, width - syntax_width - 4) or [""]:
            yield f"  {label:{syntax_width}}  {line}"
            label = ""


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
