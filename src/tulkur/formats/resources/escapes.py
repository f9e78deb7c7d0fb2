"""Backslash escapes in the string literals of resource files."""

import re
from collections.abc import Iterable, Mapping


def collect_spellings(escapes: Iterable[tuple[str, str]]) -> Mapping[int, str]:
    """Return a `str.translate` table that repeats a value's pairs of a character and its escape.

    Spaces, ASCII letters and digits are omitted: those are escaped only for their position.
    """
    return {
        ord(character): escape
        for character, escape in escapes
        if len(character) == 1 and not re.fullmatch("[ A-Za-z0-9]", character)
    }


def escape_utf16(text: str, prefix: str = "\\u", digit_format: str = "04x") -> str:
    """Return `text` as one escape sequence for each UTF-16 code unit."""
    data = text.encode("utf-16-be", "surrogatepass")
    code_units = (int.from_bytes(data[index : index + 2]) for index in range(0, len(data), 2))
    return "".join(f"{prefix}{code_unit:{digit_format}}" for code_unit in code_units)


def join_surrogates(text: str) -> str:
    """Return `text` with each surrogate pair as one character."""
    return text.encode("utf-16-be", "surrogatepass").decode("utf-16-be", "surrogatepass")
