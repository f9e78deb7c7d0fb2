"""Word's fields and ranges, which are delimited by markers and need not nest with the XML."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tulkur.errors import TulkurError
from tulkur.formats.office.items import Item, Role, is_balanced, merge_items
from tulkur.formats.xml import MAX_DEPTH

MAX_RANGE_DEPTH = 8

# These show text from the document or from its author. Any other result is a computed value.
_TEXT_FIELD = re.compile(r"\s*(HYPERLINK|TOC|INDEX|REF|STYLEREF|FORMTEXT)\b", re.IGNORECASE)
_PARAGRAPH_NUMBER_SWITCH = re.compile(r"\s*(STYLE)?REF\b.*\\[nrsw]\b", re.IGNORECASE)


def has_translatable_result(instruction: str) -> bool:
    """Return whether the field with `instruction` displays text, unlike a date or a citation."""
    return bool(_TEXT_FIELD.match(instruction)) and not _PARAGRAPH_NUMBER_SWITCH.match(instruction)


@dataclass(eq=False)
class _Field:
    instruction_pieces: list[str] = field(default_factory=list)
    has_result: bool = False
    is_in_translatable_result: bool = False


class FieldReader:
    """Collects the items of each paragraph of a story, since a field may span paragraphs.

    A field with a translatable result becomes a pair, whose open item holds the instruction. Any
    other field becomes one item.
    """

    def __init__(self) -> None:
        self._fields: list[_Field] = []  # the open ones, outermost first
        self._items: list[Item] = []
        self._verbatim_field: _Field | None = None  # the outermost one whose content is collected
        self._verbatim_items: list[Item] = []
        self._is_continued = False  # whether `_verbatim_field` began in an earlier paragraph

    def add_item(self, item: Item) -> None:
        if self._verbatim_field:
            self._verbatim_items.append(item)
        else:
            self._items.append(item._replace(is_field_result=True) if self._fields else item)

    def add_instruction(self, item: Item, instruction: str) -> None:
        if self._fields:
            self._fields[-1].instruction_pieces.append(instruction)
        self.add_item(item)

    def add_field_character(self, item: Item, character_type: str) -> None:
        """Add a `w:fldChar`, whose `character_type` is "begin", "separate" or "end"."""
        if character_type == "begin":
            self._begin_field(item)
        elif self._fields and character_type == "separate" and not self._fields[-1].has_result:
            self._begin_result(item)
        elif self._fields and character_type == "end":
            self._end_field(item)
        else:
            self.add_item(item._replace(role="boundary"))

    def end_paragraph(self) -> list[Item]:
        """Return the items that were added since the previous call."""
        self._items += [item._replace(role="boundary") for item in self._verbatim_items]
        items = self._items
        self._items = []
        self._verbatim_items = []
        self._is_continued = self._verbatim_field is not None
        return items

    def _begin_field(self, item: Item) -> None:
        if len(self._fields) == MAX_DEPTH:
            raise TulkurError(f"fields are nested over {MAX_DEPTH} deep")
        self._fields.append(_Field())
        self._verbatim_field = self._verbatim_field or self._fields[-1]
        self.add_item(item)

    def _begin_result(self, item: Item) -> None:
        current_field = self._fields[-1]
        current_field.has_result = True
        self.add_item(item)
        instruction = "".join(current_field.instruction_pieces)
        if current_field is self._verbatim_field and has_translatable_result(instruction):
            current_field.is_in_translatable_result = True
            self._flush_verbatim_items("open", current_field)

    def _end_field(self, item: Item) -> None:
        current_field = self._fields.pop()
        if current_field.is_in_translatable_result:
            self.add_item(item._replace(role="close", pair_id=current_field))
            return
        self.add_item(item)
        if current_field is self._verbatim_field:
            is_visible = any(item.text.strip() for item in self._verbatim_items)
            self._flush_verbatim_items("word" if is_visible else "anchor")

    def _flush_verbatim_items(self, role: Role, pair_id: Hashable = None) -> None:
        items = self._verbatim_items
        if is_balanced(items) and not self._is_continued:
            self._items.append(merge_items(items, role, pair_id))
        else:
            self._items += [item._replace(role="boundary") for item in items]
        self._verbatim_field = None
        self._verbatim_items = []
        self._is_continued = False


def pair_range_markers(items: Sequence[Item]) -> list[Item]:
    """Turn the markers of each range that encloses text into a pair, if it nests with the others.

    A bookmark or a comment then covers the translation of the words that it covered.
    """
    result = list(items)
    open_ranges: list[dict[Hashable, int]] = [{}]  # start indices, for each open pair
    last_text_index = -1
    for index, item in enumerate(items):
        if item.role == "open":
            open_ranges.append({})
        elif item.role == "close" and len(open_ranges) > 1:
            open_ranges.pop()
        elif item.role in ("close", "boundary", "line_break"):
            open_ranges = [{}]
        elif item.role in ("text", "word") and item.text.strip():
            last_text_index = index
        elif item.is_range_marker and item.range_starts:
            if len(open_ranges[-1]) < MAX_RANGE_DEPTH:
                open_ranges[-1].setdefault(item.range_starts[0], index)
        elif item.is_range_marker and item.range_ends[0] in open_ranges[-1]:
            ranges = open_ranges[-1]
            start_index = ranges.pop(item.range_ends[0])
            if start_index < last_text_index:
                open_ranges[-1] = {key: ranges[key] for key in ranges if ranges[key] < start_index}
                result[start_index] = items[start_index]._replace(role="open", pair_id=start_index)
                result[index] = item._replace(role="close", pair_id=start_index)
    return result
