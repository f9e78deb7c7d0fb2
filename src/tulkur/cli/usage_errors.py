"""Rewords the argument parser's errors in terms of commands, options and values."""

import shlex

from cyclopts import CycloptsError, exceptions

from tulkur.cli.commands import COMMANDS
from tulkur.settings import find_closest_name

TYPE_DESCRIPTIONS: dict[object, str] = {int: "an integer", float: "a number", bool: "true or false"}


def describe_usage_error(error: CycloptsError) -> str:
    """Return one line that says what is wrong with the arguments and where to find help."""
    help_command = " ".join(["tulkur", *(error.command_chain or ()), "--help"])
    reason = _describe_reason(error).removesuffix(".")
    return f"{reason}{'' if reason.endswith('?') else '.'} See {help_command}."


def _describe_reason(error: CycloptsError) -> str:
    name = error.argument.name if error.argument else "an option"
    match error:
        case exceptions.UnknownCommandError(unused_tokens=[command, *_]):
            if command.startswith("-"):
                return f"expected a command before {command}"
            return f"no such command {command!r}{_suggest_name(command, list(COMMANDS))}"
        case exceptions.UnknownOptionError(token=token):
            flag = (token.keyword or token.value).partition("=")[0]
            flags = [name for item in error.argument_collection if item.show for name in item.names]
            return f"no such option {flag}{_suggest_name(flag, flags)}"
        case exceptions.UnusedCliTokensError(unused_tokens=[*values]):
            return f"unexpected argument: {shlex.join(values)}"
        case exceptions.RepeatArgumentError(token=token):
            return f"{token.keyword} is given more than once"
        case exceptions.MissingArgumentError():
            return _describe_missing_value(error)
        case exceptions.CoercionError(token=token, target_type=target_type) if token:
            name = token.keyword or name
            if error.argument and (choices := list(error.argument.get_choices() or ())):
                suggestion = _suggest_name(token.value, choices)
                return (
                    f"{name}: expected one of {', '.join(choices)}, got {token.value!r}{suggestion}"
                )
            if expected := TYPE_DESCRIPTIONS.get(target_type):
                return f"{name}: expected {expected}, got {token.value!r}"
            return f"{name}: invalid value {token.value!r}"
        case exceptions.ArgumentOrderError(token=value):
            return f"unexpected argument: {shlex.quote(value)}"
        case exceptions.MixedArgumentError():
            return f"give {name} as {name}.KEY VALUE"
    return str(error)


def _describe_missing_value(error: exceptions.MissingArgumentError) -> str:
    assert error.argument is not None
    if not error.keyword and not error.tokens_so_far:
        return f"{error.argument.name} is required"
    name = error.keyword or error.argument.name
    value_count, _ = error.argument.token_count()
    if value_count > 1:
        return f"{name}: expected {value_count} values, got {len(error.tokens_so_far)}"
    return f"{name} requires a value"


def _suggest_name(name: str, candidates: list[str]) -> str:
    """Return a question that offers the closest candidate, or an empty string."""
    # Leading dashes would make any two flags look similar.
    candidates_by_stem = {candidate.lstrip("-"): candidate for candidate in candidates}
    stem = find_closest_name(name.lstrip("-"), candidates_by_stem)
    return f"; did you mean {candidates_by_stem[stem]}?" if stem else ""
