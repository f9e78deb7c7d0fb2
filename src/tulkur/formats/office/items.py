"""A paragraph as a flat list of text and markup, which renders back to XML."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element

from tulkur.formats.xml_tree import escape_text

Role = Literal["text", "open", "close", "word", "standalone", "anchor", "line_break", "boundary"]
NO_BREAK_HYPHEN = "\u2011"

# Text that aligns columns. DrawingML spells a control character as _x000B_.
_LAYOUT_TEXT = re.compile(r"(\s{4,}|[\t\n\r]|_x00[01][\dA-F]_)")


class RunFormat(NamedTuple):
    """What the direct and inherited properties of a run mean for translation."""

    key: frozenset[Hashable]
    """The visible properties. Runs with equal keys are merged."""
    font: str = ""
    has_code_style: bool = False
    is_hidden: bool = False
    is_no_proof: bool = False


@dataclass(eq=False, slots=True)
class Run:
    """A `w:r` or `a:r` element without its content."""

    element: Element
    format: RunFormat
    prefix: str
    start_tag: str
    properties_markup: str

    def render(self, items: Iterable[Item]) -> str:
        """Return the run with `items` as its content."""
        pieces = [self.start_tag, self.properties_markup]
        for is_text, group in groupby(items, lambda item: item.markup is None):
            if is_text:
                pieces.append(self._render_text("".join(item.text for item in group)))
            else:
                pieces += [item.markup or "" for item in group]
        return "".join([*pieces, f"</{self.prefix}r>"])

    def _render_text(self, text: str) -> str:
        prefix = self.prefix
        if self.element.tag == "a:r":
            return f"<{prefix}t>{escape_text(text)}</{prefix}t>"
        return f"<{prefix}noBreakHyphen/>".join(
            piece and f'<{prefix}t xml:space="preserve">{escape_text(piece)}</{prefix}t>'
            for piece in text.split(NO_BREAK_HYPHEN)
        )


class Item(NamedTuple):
    """Text or markup in a paragraph.

    | role | example | in a sentence |
    |---|---|---|
    | open, close | the tags of a hyperlink | a tag pair |
    | word | a page number field, a formula, code | a placeholder |
    | standalone | a footnote reference, a picture | a tag between words |
    | anchor | a bookmark, deleted text | the same, but it has no width and separates no words |
    | line_break | `w:br` | a standalone tag or a boundary, by the text around it |
    | boundary | a tab | the end of a segment |
    """

    role: Role
    markup: str | None = None
    """The XML, or None for the character data `text`."""
    run: Run | None = None
    """The run that contains the item, or None if the item is outside runs or includes its own."""
    text: str = ""
    pair_id: Hashable = None
    """Equal for an open item and its close item."""
    range_starts: tuple[Hashable, ...] = ()
    """The bookmarks, comment ranges and similar ranges that start in `markup`."""
    range_ends: tuple[Hashable, ...] = ()
    is_range_marker: bool = False
    is_field_result: bool = False

    @property
    def has_letters(self) -> bool:
        return any(map(str.isalpha, self.text))

    @property
    def is_whitespace(self) -> bool:
        return self.role == "text" and not self.text.strip()


def split_text(text: str, run: Run) -> Iterator[Item]:
    """Yield `text` as items, with separate ones for layout and for whitespace at either end."""
    for index, piece in enumerate(_LAYOUT_TEXT.split(text)):
        if index % 2:
            yield Item("boundary", run=run, text=piece)
            continue
        start = len(piece) - len(piece.lstrip())
        end = max(start, len(piece.rstrip()))
        for fragment in filter(None, (piece[:start], piece[start:end], piece[end:])):
            yield Item("text", run=run, text=fragment)


def render_items(items: Iterable[Item]) -> str:
    """Return the XML of `items`. Consecutive items of one run share its element."""
    return "".join(
        run.render(group) if run else "".join(item.markup or "" for item in group)
        for run, group in groupby(items, attrgetter("run"))
    )


def merge_items(items: Sequence[Item], role: Role, pair_id: Hashable = None) -> Item:
    """Return one item that moves all of `items`, whose open and close items must be balanced."""
    return Item(
        role,
        render_items(items),
        text="".join(item.text for item in items),
        pair_id=pair_id,
        range_starts=tuple(key for item in items for key in item.range_starts),
        range_ends=tuple(key for item in items for key in item.range_ends),
    )


def is_balanced(items: Iterable[Item]) -> bool:
    """Return whether the open and close items of `items` form well-nested pairs."""
    pair_ids = []
    for item in items:
        if item.role == "open":
            pair_ids.append(item.pair_id)
        elif item.role == "close" and (not pair_ids or pair_ids.pop() != item.pair_id):
            return False
    return not pair_ids
