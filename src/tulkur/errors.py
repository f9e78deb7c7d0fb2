"""The exception for invalid input, and the spelling of option names in its message."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, get_args, get_origin, is_typeddict

_FLAG = r"(?<![^\s(])(?P<flag>--[a-z][a-z0-9-]*|-m)(?:\.(?P<key>[a-z][\w-]*))?"
_WORD_END = r"(?=[.,;:?)]*(?:\s|$))"
_FLAG_PATTERN = re.compile(_FLAG + _WORD_END)
_VALUE_PATTERN = re.compile(r""" ('[^']*'|"[^"]*"|\w[\w.-]*?)""" + _WORD_END)
_PAIR_PATTERN = re.compile(r" (\d+ \d+|[a-z]{2} [a-z]{2})(?=[.,;]|$)")  # columns or languages
_NUMBER_PATTERN = re.compile(r"\d+(\.\d+)?")
# Quoted text, and shell commands up to the end of their clause.
_VERBATIM_PATTERN = re.compile(
    r"""(?<!\w)(?:'[^']*'(?!\w)|"[^"]*"|`[^`]*`|(?:python|tulkur|align) [^,;.]*)"""
)

# Flags that differ from their keyword, or whose keyword is not a field of a settings class.
_KEYWORDS_BY_FLAG = {
    "-m": "model",
    "--from": "source_language",
    "--to": "target_language",
    "--src": "source",
    "--ref": "references",
    "--corpus": "corpora",
    "--annotated": "annotated",
    "--target-prefix": "prefixes",
    "--out": "out",
    "--text": "text",
    "--clean": "clean",
    "--config": "config",
    "--baseline": "baseline",
}


class TulkurError(Exception):
    """Invalid input or options. The message says what is wrong, where, and how to fix it.

    Messages are written with flags, as in "reduce --beam". `message` is that text, which the
    command line prints. `str(error)` names the Python keywords instead: "reduce `beam`".
    """

    message: str

    def __init__(self, message: str) -> None:
        self._user_strings: list[str] = []
        if isinstance(cause := sys.exception(), TulkurError):
            # A wrapper such as f"{path}: {error}" has the cause's keywords. Restore its flags.
            message = message.replace(str(cause).rstrip("."), cause.message.rstrip("."))
            self._user_strings += cause._user_strings
        if _FLAG_PATTERN.search(message):
            self._user_strings += _find_user_strings()
        super().__init__(message)
        self.message = message

    def __str__(self) -> str:
        return self._replace_flags(_format_keyword)

    def format_for_request(self, fields_by_flag: Mapping[str, str]) -> str:
        """Return the message for an HTTP client, with flags replaced by request field names.

        Other flags stay, since they name options that only the server's operator can set.
        """

        def format_field(match: re.Match[str]) -> tuple[str, int]:
            return fields_by_flag.get(match[0], match[0]), match.end()

        return self._replace_flags(format_field)

    def _replace_flags(self, format_flag: Callable[[re.Match[str]], tuple[str, int]]) -> str:
        """Replace each flag that is not part of quoted text or of the user's own strings.

        `format_flag` returns the replacement and the offset at which the replaced text ends.
        """
        message = self.message
        verbatim_offsets: set[int] = set()
        user_patterns = [re.compile(re.escape(string)) for string in self._user_strings]
        for pattern in (_VERBATIM_PATTERN, *user_patterns):
            for match in pattern.finditer(message):
                verbatim_offsets.update(range(*match.span()))

        parts = []
        offset = 0
        for match in _FLAG_PATTERN.finditer(message):
            if match.start() >= offset and match.start() not in verbatim_offsets:
                parts.append(message[offset : match.start()])
                replacement, offset = format_flag(match)
                parts.append(replacement)
        return "".join(parts) + message[offset:]


class RemoteError(TulkurError):
    """A remote model's server could not be reached, or it answered with an error."""


class UnsupportedFormatError(TulkurError):
    """A file is in a format that cannot be translated. Directory translation skips it."""


def _find_user_strings() -> list[str]:
    """Return the caller's strings and paths that contain a flag, such as "run --beam 4/model".

    A finished message no longer shows which parts were interpolated, so this looks on the stack:
    at the arguments of the outermost Tulkur call, and at the paths that any Tulkur frame holds.
    """
    paths: list[Any] = []
    arguments: list[Any] = []
    frame = inspect.currentframe()
    while frame:
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith("tulkur.") and module_name != __name__:
            names, _, keywords_name, variables = inspect.getargvalues(frame)
            paths += [value for value in variables.values() if isinstance(value, os.PathLike)]
            arguments = [variables.get(name) for name in (*names, keywords_name) if name]
        frame = frame.f_back
    return [text for text in _iter_strings([*paths, *arguments]) if _FLAG_PATTERN.search(text)]


def _iter_strings(values: Iterable[Any], max_depth: int = 3) -> Iterator[str]:
    for value in values:
        if isinstance(value, str | os.PathLike):
            yield os.fsdecode(value)
        elif max_depth and isinstance(value, list | tuple | dict):
            yield from _iter_strings(
                value.values() if isinstance(value, dict) else value, max_depth - 1
            )


def _format_keyword(match: re.Match[str]) -> tuple[str, int]:
    """Return a flag as a keyword argument, with the value after it if there is one."""
    flag = match["flag"]
    keyword = _KEYWORDS_BY_FLAG.get(flag) or flag.removeprefix("--").replace("-", "_")
    types_by_keyword = _collect_option_types()
    if keyword.startswith("no_") and keyword.removeprefix("no_") in types_by_keyword:
        return f"`{keyword.removeprefix('no_')}=False`", match.end()
    if keyword not in types_by_keyword and flag not in _KEYWORDS_BY_FLAG:
        return match[0], match.end()
    option_types = types_by_keyword.get(keyword, set())
    if match["key"]:
        if Mapping not in option_types:
            return match[0], match.end()
        return f"`{keyword}[{match['key'].replace('-', '_')!r}]`", match.end()
    if tuple in option_types and (pair := _PAIR_PATTERN.match(match.string, match.end())):
        return f"`{keyword}={tuple(pair[0].split())}`", pair.end()
    if option_types == {bool} and not match.string.startswith(":", match.end()):
        return f"`{keyword}=True`", match.end()

    if value_match := _VALUE_PATTERN.match(match.string, match.end()):
        value = value_match[1]
        if value in option_types:
            return f"`{keyword}={value!r}`", value_match.end()
        is_number = _NUMBER_PATTERN.fullmatch(value) and option_types & {int, float}
        if is_number or value.startswith(("'", '"')):
            return f"`{keyword}={value}`", value_match.end()
    return f"`{keyword}`", match.end()


@cache
def _collect_option_types() -> dict[str, set[Any]]:
    """Return the types and literal values that each option accepts in any entry point."""
    from tulkur import options

    types_by_keyword: dict[str, set[Any]] = {"device": {"cpu", "cuda"}}
    for option_class in filter(is_typeddict, vars(options).values()):
        for keyword, annotation in option_class.__annotations__.items():
            types_by_keyword.setdefault(keyword, set()).update(_iter_leaf_types(annotation))
    return types_by_keyword


def _iter_leaf_types(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif get_args(annotation):
        if get_origin(annotation) in (Mapping, tuple):
            yield get_origin(annotation)
        for argument in get_args(annotation):
            yield from _iter_leaf_types(argument)
    elif not isinstance(annotation, list):  # the parameters of a Callable
        yield annotation


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn an `ImportError` in the block into advice to install the optional dependency `extra`."""
    try:
        yield
    except ImportError as error:
        raise TulkurError(f"{feature} needs: pip install 'tulkur[{extra}]' ({error})") from None
