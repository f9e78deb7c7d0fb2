"""Converts the content of an XLIFF source to text and inline codes."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from tulkur.formats.inline_markup import CodeRole, InlineCode, Part, collapse_whitespace
from tulkur.formats.xml import CLOSING_CODES, OPENING_CODES, WRAPPING_CODES
from tulkur.formats.xml_tree import XmlTree, escape_text


def extract_parts(
    tree: XmlTree, unit: Element, sources: Sequence[Element]
) -> dict[Element, list[Part] | None]:
    """Return the parts of each of the unit's `sources`, or None if none of it is translatable."""
    extractor = _PartExtractor(tree, unit)
    if unit.tag == "unit":  # a span between `sm` and `em` may start or end in an `ignorable`
        sources = [*unit.iterfind("*/source")]
    return {source: extractor.extract(source) for source in sources}


class _PartExtractor:
    def __init__(self, tree: XmlTree, unit: Element) -> None:
        self.tree = tree
        self.unit = unit
        self.is_unit_translatable = tree.get_inherited(unit, "translate") != "no"
        self.open_spans: dict[object, bool] = {}  # whether each is translatable, innermost last
        self.text_states: set[bool] = set()  # whether each text of this source is translatable
        self.preserves_space = True

    def extract(self, source: Element) -> list[Part] | None:
        # Version 2 leaves the choice to the tool, and a message's line breaks may matter.
        self.preserves_space = (
            self.unit.tag == "unit" or self.tree.get_inherited(source, "xml:space") == "preserve"
        )
        self.text_states = set()
        parts = list(self._convert_content(source))
        is_translatable = any(self.text_states) if self.text_states else self._is_translatable()
        return parts if is_translatable else None

    def _is_translatable(self) -> bool:
        return next(reversed(self.open_spans.values()), self.is_unit_translatable)

    def _convert_text(self, text: str | None) -> list[Part]:
        if not text:
            return []
        if text.strip():
            self.text_states.add(self._is_translatable())
            if not self._is_translatable():
                start = len(text) - len(text.lstrip())
                end = len(text.rstrip())
                code = InlineCode(escape_text(text[start:end]), "word")
                return [part for part in (text[:start], code, text[end:]) if part]
        return [text] if self.preserves_space else collapse_whitespace(text)

    def _convert_content(self, element: Element) -> Iterator[Part]:
        preceding_text = element.text or ""
        yield from self._convert_text(preceding_text)
        for child in element:
            following_text = child.tail or ""
            is_adjacent = preceding_text[-1:].isalnum() or following_text[:1].isalnum()
            yield from self._convert_element(child, is_adjacent)
            yield from self._convert_text(following_text)
            preceding_text = following_text

    def _convert_element(self, element: Element, is_adjacent_to_word: bool) -> Iterator[Part]:
        translate = element.get("translate")
        is_protected = element.get("mtype") in ("protected", "x-sdl-deleted") or (
            translate == "no" and element.find(".//*[@translate='yes']") is None
        )
        if element.tag in (*WRAPPING_CODES, "mrk") and self.tree.get_content(element):
            if is_protected:
                yield InlineCode(self.tree.get_markup(element), "word")
                return
            start_tag, end_tag = self.tree.get_tags(element)
            if translate:
                self.open_spans[element] = translate == "yes"
            yield InlineCode(start_tag, "open", start_tag)
            yield from self._convert_content(element)
            yield InlineCode(end_tag, "close", start_tag)
            self.open_spans.pop(element, None)
            return

        name = element.get("rid") or element.get("startRef") or element.get("id", "")
        role: CodeRole = "standalone" if is_adjacent_to_word else "word"
        if element.tag in (*OPENING_CODES, "sm"):
            role = "open"
        elif element.tag in (*CLOSING_CODES, "em"):
            role = "close"
        if element.tag == "sm" and translate:
            self.open_spans[name] = translate == "yes"
        elif element.tag == "em":
            self.open_spans.pop(name, None)
        yield InlineCode(self.tree.get_markup(element), role, name)
