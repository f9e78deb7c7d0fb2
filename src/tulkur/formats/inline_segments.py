"""Splits the text and inline codes of a page into segments that are translated separately."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tulkur.formats.inline_markup import InlineCode, Part

_BOUNDARY_NAME = "#boundary"
_CONTROL_NAMES = frozenset(["a", "button", "label"])
_LABEL_SEPARATOR = re.compile(r"[|·•»›]")


def make_boundary(raw: str) -> InlineCode:
    """Return a code that keeps its position and ends a segment."""
    return InlineCode(raw, "standalone", _BOUNDARY_NAME)


def is_boundary(part: Part) -> bool:
    """Return whether `part` is a code from `make_boundary`."""
    return isinstance(part, InlineCode) and part.name == _BOUNDARY_NAME


def has_letters(part: Part) -> bool:
    """Return whether `part` is text with at least one letter."""
    return isinstance(part, str) and any(map(str.isalpha, part))


def find_segments(parts: Sequence[Part]) -> Iterator[slice]:
    """Yield the ranges of `parts` to translate, without their surrounding whitespace parts.

    The codes in a segment are well nested: a code without a partner, and a pair that contains
    a boundary, are boundaries too.
    """
    for block in _split_at_boundaries(parts, set()):
        block_parts = parts[block]
        for segment in _split_at_boundaries(block_parts, _find_label_edges(block_parts)):
            yield slice(block.start + segment.start, block.start + segment.stop)


def _split_at_boundaries(parts: Sequence[Part], extra_indices: set[int]) -> Iterator[slice]:
    """Yield the ranges with letters between the boundaries and the codes at `extra_indices`."""
    boundary_indices = [-1, len(parts)]
    open_codes: list[tuple[int, str]] = []  # the index and name of each, since the last boundary
    for index, part in enumerate(parts):
        if isinstance(part, str):
            continue
        is_cut = index in extra_indices or is_boundary(part)
        if not is_cut and part.role == "open":
            open_codes.append((index, part.name))
        elif not is_cut and part.role == "close":
            is_cut = not open_codes or open_codes[-1][1] != part.name
            if not is_cut:
                open_codes.pop()
        if is_cut:
            boundary_indices += [index, *(open_index for open_index, _ in open_codes)]
            open_codes.clear()
    boundary_indices += [open_index for open_index, _ in open_codes]

    for previous_index, stop in pairwise(sorted(boundary_indices)):
        start = previous_index + 1
        if not any(map(has_letters, parts[start:stop])):
            continue
        while _is_whitespace(parts[start]):
            start += 1
        while _is_whitespace(parts[stop - 1]):
            stop -= 1
        yield slice(start, stop)


def _is_whitespace(part: Part) -> bool:
    return not part.strip() if isinstance(part, str) else part.role == "line_break"


def _find_label_edges(parts: Sequence[Part]) -> set[int]:
    """Return the indices of the codes between adjacent labels, as in a row of links.

    A label is the content of a link, a button or a custom element. Labels that are words of a
    sentence, as in "see <a>this</a>, <a>that</a> and the rest", stay in that sentence.
    """
    text_indices = []
    label_starts: dict[int, int] = {}  # the opening code of the label around each text
    control_stack: list[int] = []
    for index, part in enumerate(parts):
        if has_letters(part):
            text_indices.append(index)
            if control_stack:
                label_starts[index] = control_stack[0]
        elif isinstance(part, InlineCode) and (part.name in _CONTROL_NAMES or "-" in part.name):
            if part.role == "open":
                control_stack.append(index)
            elif part.role == "close":
                control_stack.pop()
    has_only_labels = len(label_starts) == len(text_indices)

    edge_indices: set[int] = set()
    for left_index, right_index in pairwise(text_indices):
        codes = {
            index: part
            for index in range(left_index + 1, right_index)
            if isinstance(part := parts[index], InlineCode) and part.role in ("open", "close")
        }
        if len({code.role for code in codes.values()}) < 2:
            continue
        left_text = str(parts[left_index])
        right_text = str(parts[right_index])
        separator = "".join(
            part if isinstance(part, str) else " "
            for part in parts[left_index + 1 : right_index]
            if isinstance(part, str) or part.role == "line_break"
        )
        is_capitalized = right_text[0].isupper()
        if left_index in label_starts and label_starts.get(right_index, -1) > left_index:
            is_edge = (
                has_only_labels
                or not separator
                or bool(_LABEL_SEPARATOR.search(separator))
                or (is_capitalized and separator.isspace())
            )
        else:  # <span>Home</span><span>About</span>
            is_edge = not separator and left_text[-1].islower() and is_capitalized
        if is_edge:
            edge_indices.update(codes)
    return edge_indices
