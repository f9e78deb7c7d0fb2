"""Finds the sentences of plain text that are wrapped over several lines.

A file with one sentence on each line must not be joined, even if its writer left out capitals and
full stops. So lines are joined only where the layout shows that a line width ended them.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

import regex

from tulkur.formats.paragraphs import MIN_WRAP_WIDTH, Line, parse_lines

MAX_WRAP_WIDTH = 160
# A line is full if the next word would take it past this fraction of its paragraph's width.
MIN_FILL_RATIO = 0.8
MIN_FULL_LINE_FRACTION = 0.7  # of a paragraph's lines that end inside a sentence
MAX_FUNCTION_WORD_LENGTH = 3
MAX_DEFERRED_LINES = 200
# After a word that is too long for an abbreviation such as Mr., and before a capital.
_INNER_SENTENCE_END = regex.compile(r"\p{Ll}{4}[.!?]\p{P}? \p{P}?\p{Lu}")


def group_wrapped_lines(lines: Sequence[str]) -> Iterator[tuple[range, str]]:
    """Partition the indices of `lines`, and yield each group with the text that a model reads.

    That text is the group's lines joined by one space, and has their length: the indentation and
    the ">" of quotations on a continuation line become spaces.
    """
    parsed_lines = [next(parse_lines(line.replace("\r", " "))) for line in lines]
    continuations: set[int] = set()
    for is_prose, group in groupby(range(len(lines)), lambda index: parsed_lines[index].is_prose):
        if is_prose:
            start, *others = group
            paragraph = parsed_lines[start : start + len(others) + 1]
            continuations.update(start + index for index in _find_continuations(paragraph))
    starts = [index for index in range(len(lines)) if index not in continuations]
    for start, stop in pairwise([*starts, len(lines)]):
        parts = [lines[start]]
        for index in range(start + 1, stop):
            indent_length = len(parsed_lines[index].indent)
            parts.append(" " * indent_length + lines[index][indent_length:])
        yield range(start, stop), " ".join(parts)


def rechunk_at_sentence_ends(chunks: Iterable[list[str]], min_size: int = 0) -> Iterator[list[str]]:
    """Move the lines of a sentence that a chunk leaves unfinished to the next chunk.

    A chunk of fewer than `min_size` lines is yielded whole, since more input may be slow to come.
    """
    deferred_lines: list[str] = []
    for chunk in chunks:
        lines = deferred_lines + chunk
        unfinished_count = _count_unfinished_lines(lines) if len(chunk) >= min_size else 0
        end = (
            len(lines) - unfinished_count if unfinished_count <= MAX_DEFERRED_LINES else len(lines)
        )
        deferred_lines = lines[end:]
        if end:
            yield lines[:end]
    if deferred_lines:
        yield deferred_lines


def _count_unfinished_lines(lines: Sequence[str]) -> int:
    """Return the number of lines at the end of `lines` that a further line might continue."""
    for count, text in enumerate(reversed(lines)):
        line = next(parse_lines(text))
        if line.ends_sentence or not line.is_prose:
            return count
    return len(lines)


def _find_continuations(paragraph: Sequence[Line]) -> list[int]:
    """Return the indices of the lines that continue the sentence of the line before them."""
    width = max(line.width for line in paragraph)
    if not MIN_WRAP_WIDTH <= width <= MAX_WRAP_WIDTH:
        return []
    breaks = {
        index: (previous, line)
        for index, (previous, line) in enumerate(pairwise(paragraph), 1)
        if not previous.ends_sentence and not line.marker
    }
    full_breaks = {index: pair for index, pair in breaks.items() if _is_full(*pair, width)}
    is_wrapped = (
        len(full_breaks) >= MIN_FULL_LINE_FRACTION * len(breaks)
        and any(_is_inside_sentence(*pair) for pair in full_breaks.values())
        and any(line.ends_sentence or _INNER_SENTENCE_END.search(line.text) for line in paragraph)
    )
    return list(full_breaks) if is_wrapped else []


def _is_full(line: Line, next_line: Line, width: int) -> bool:
    next_word, *_ = next_line.text.split(maxsplit=1)
    return line.width + 1 + len(next_word) >= MIN_FILL_RATIO * width


def _is_inside_sentence(line: Line, next_line: Line) -> bool:
    """Return whether the words around a line break suggest that the sentence continues."""
    *_, last_word = line.text.rsplit(maxsplit=1)
    is_function_word = last_word.islower() and len(last_word) <= MAX_FUNCTION_WORD_LENGTH
    return is_function_word or last_word.endswith(",") or not next_line.text[0].isupper()
