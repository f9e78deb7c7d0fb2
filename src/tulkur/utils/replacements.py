"""Replaces spans of a string."""

from collections.abc import Iterable
from operator import itemgetter

Replacement = tuple[int, int, str]  # start offset, end offset, new text
_get_span = itemgetter(0, 1)


def apply_replacements(text: str, replacements: Iterable[Replacement]) -> str:
    """Replace non-overlapping spans of `text`. Insertions at one offset keep their order."""
    parts = []
    offset = 0
    for start, end, new_text in sorted(replacements, key=_get_span):
        parts += [text[offset:start], new_text]
        offset = end
    parts.append(text[offset:])
    return "".join(parts)
