"""Converts a WordprocessingML or DrawingML paragraph to items."""

import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from tulkur.errors import TulkurError
from tulkur.formats.office.content_controls import holds_value, is_separate_segment
from tulkur.formats.office.fields import FieldReader, has_translatable_result, pair_range_markers
from tulkur.formats.office.formatting import StyleSheet, read_drawing_format, read_word_format
from tulkur.formats.office.items import (
    NO_BREAK_HYPHEN,
    Item,
    Role,
    Run,
    RunFormat,
    merge_items,
    split_text,
)
from tulkur.formats.office.xml_part import XmlPart, find_child, get_attribute

RUN_TAGS = ("w:r", "a:r")
MAX_COPY_RATIO = 20
"""Each item of a run may get a copy of the run's properties. This bounds the growth of a part."""
MIN_COPY_LENGTH = 1_000_000

_STORY_TAGS = frozenset(
    "w:txbxContent w:footnote w:endnote w:comment w:docPart mc:Fallback".split()
)
_CONTAINER_TAGS = frozenset(
    "w:hyperlink w:ins w:moveTo w:smartTag w:customXml w:fldSimple w:dir w:bdo".split()
)
_PROPERTY_TAGS = frozenset("w:smartTagPr w:customXmlPr w:fldData".split())
# Word computes these again. They describe the source text.
_OBSOLETE_TAGS = frozenset(["w:proofErr", "w:lastRenderedPageBreak"])
_RANGE_MARKER = re.compile(r"(?P<type>w:\w+)(?P<edge>Start|End)")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(["w:br", "w:cr", "a:br"], "line_break"),
    **dict.fromkeys(["w:tab", "w:ptab", "w:pPr", "a:pPr", "a:endParaRPr"], "boundary"),
    **dict.fromkeys(["w:sdt", "w:fldSimple", "w:object", "w:pgNum", "m:oMath", "a:fld"], "word"),
    **dict.fromkeys(["w:del", "w:moveFrom", "w:commentReference", "w:instrText"], "anchor"),
    "m:oMathPara": "boundary",
}
_CHARACTERS = {"w:noBreakHyphen": NO_BREAK_HYPHEN, "w:softHyphen": ""}


def get_run_properties(run: Element) -> Element | None:
    return find_child(run, f"{run.tag}Pr")


class ParagraphReader:
    """Reads the paragraphs of one part, in the order of their end tags."""

    def __init__(self, part: XmlPart, styles: StyleSheet) -> None:
        self.part = part
        self.styles = styles
        self._formats: dict[tuple[str, str], RunFormat] = {}
        self._field_readers: defaultdict[Element | None, FieldReader] = defaultdict(FieldReader)
        self._fields = FieldReader()  # of the current paragraph's story
        self._style_id = ""
        self._style_ids: dict[Element, str] = {}
        self._remaining_copy_length = MIN_COPY_LENGTH + MAX_COPY_RATIO * len(part.text)

    def get_style_id(self, paragraph: Element) -> str:
        """Return the id of the style of a `w:p`, or "" for the default style."""
        if paragraph not in self._style_ids:
            style = find_child(paragraph, "w:pPr", "w:pStyle")
            self._style_ids[paragraph] = get_attribute(style, "val")
        return self._style_ids[paragraph]

    def read_items(self, paragraph: Element) -> list[Item]:
        """Return the children of `paragraph` as items, which include the edits made inside it."""
        ancestors = self.part.get_ancestors(paragraph)
        story = next((element for element in ancestors if element.tag in _STORY_TAGS), None)
        self._fields = self._field_readers[story]
        self._style_id = self.get_style_id(paragraph)
        for child in paragraph:
            self._add_element(child)
        items = pair_range_markers(self._fields.end_paragraph())
        return list(_attach_comment_references(items))

    def read_run(self, element: Element, paragraph_style_id: str) -> Run:
        """Return the `w:r` or `a:r` `element` with its resolved format."""
        properties = get_run_properties(element)
        markup = "" if properties is None else self.part.get_markup(properties)
        cache_key = (markup, paragraph_style_id)
        if cache_key not in self._formats:
            if element.tag == "a:r":
                self._formats[cache_key] = read_drawing_format(properties)
            else:
                style = self.styles.resolve(properties, paragraph_style_id)
                self._formats[cache_key] = read_word_format(properties, style)
        start_tag, _ = self.part.get_tags(element)
        prefix = self.part.get_prefix(element)
        return Run(element, self._formats[cache_key], prefix, start_tag, markup)

    def _add_element(self, element: Element) -> None:
        """Add a child of a paragraph, or of a container of runs."""
        tag = element.tag
        if tag in RUN_TAGS:
            self._add_run(element)
        elif tag == "w:fldSimple" and not has_translatable_result(get_attribute(element, "instr")):
            self._fields.add_item(self._create_opaque_item(element, None))
        elif tag in _CONTAINER_TAGS and len(element):
            self._add_container(element)
        elif tag == "w:sdt" and not holds_value(element):
            self._add_content_control(element)
        elif marker := _RANGE_MARKER.fullmatch(tag):
            keys = ((marker["type"], get_attribute(element, "id")),)
            item = Item("anchor", self.part.get_markup(element), is_range_marker=True)
            if marker["edge"] == "Start":
                self._fields.add_item(item._replace(range_starts=keys))
            else:
                self._fields.add_item(item._replace(range_ends=keys))
        elif tag not in _OBSOLETE_TAGS:
            self._fields.add_item(self._create_opaque_item(element, None))

    def _add_container(self, element: Element) -> None:
        start_tag, end_tag = self.part.get_tags(element)
        properties = [child for child in element if child.tag in _PROPERTY_TAGS]
        opening = start_tag + "".join(map(self.part.get_markup, properties))
        self._fields.add_item(Item("open", opening, pair_id=element))
        for child in element:
            if child.tag not in _PROPERTY_TAGS:
                self._add_element(child)
        self._fields.add_item(Item("close", end_tag, pair_id=element))

    def _add_content_control(self, control: Element) -> None:
        content = find_child(control, "w:sdtContent")
        if content is None:
            self._fields.add_item(Item("anchor", self.part.get_markup(control)))
            return
        start_tag, end_tag = self.part.get_tags(control)
        content_start_tag, content_end_tag = self.part.get_tags(content)
        properties = "".join(
            self.part.get_markup(child) for child in control if child is not content
        )
        opening = start_tag + properties + content_start_tag
        self._fields.add_item(Item("open", opening, pair_id=control))
        if is_separate_segment(control):
            self._fields.add_item(Item("boundary", ""))
        for child in content:
            self._add_element(child)
        self._fields.add_item(Item("close", content_end_tag + end_tag, pair_id=control))

    def _add_run(self, element: Element) -> None:
        run = self.read_run(element, self._style_id)
        children = [
            child
            for child in element
            if child.tag not in _OBSOLETE_TAGS and child.tag != f"{element.tag}Pr"
        ]
        for child in children:
            self._reserve_copy(run)
            if child.tag in ("w:t", "a:t"):
                for item in split_text(self._get_text(child), run):
                    self._reserve_copy(run)
                    self._fields.add_item(item)
            elif child.tag in _CHARACTERS:
                markup = self.part.get_markup(child)
                self._fields.add_item(Item("text", markup, run, _CHARACTERS[child.tag]))
            elif child.tag == "w:ruby":  # a reading aid, which no translation needs
                text = _get_visible_text(find_child(child, "w:rubyBase"))
                self._fields.add_item(Item("text", self.part.get_markup(child), run, text))
            elif child.tag == "w:fldChar":
                item = self._create_opaque_item(child, run)
                self._fields.add_field_character(item, get_attribute(child, "fldCharType"))
            elif child.tag == "w:instrText":
                self._fields.add_instruction(self._create_opaque_item(child, run), child.text or "")
            else:
                self._fields.add_item(self._create_opaque_item(child, run))

    def _reserve_copy(self, run: Run) -> None:
        self._remaining_copy_length -= len(run.start_tag) + len(run.properties_markup)
        if self._remaining_copy_length < 0:
            raise TulkurError(
                f"the part {self.part.name} would grow over {MAX_COPY_RATIO} times, because its "
                "runs have too many tabs or breaks"
            )

    def _get_text(self, element: Element) -> str:
        text = element.text or ""
        if element.tag == "a:t":
            return text
        stripped_text = text.strip(" \t\r\n")
        if stripped_text != text and self.part.get_inherited(element, "xml:space") != "preserve":
            text = stripped_text
        return text.replace("\n", " ")

    def _create_opaque_item(self, element: Element, run: Run | None) -> Item:
        role = _ROLES.get(element.tag, "standalone")
        if role == "standalone":
            tags = {descendant.tag for descendant in element.iter()}
            if "wp:anchor" in tags or element.tag in _CONTAINER_TAGS:
                role = "anchor"
            elif "m:oMath" in tags and "wp:inline" not in tags:
                role = "word"
        text = _get_visible_text(element) if role == "word" else ""
        return Item(role, self.part.get_markup(element), run, text)


def _get_visible_text(element: Element | None) -> str:
    descendants = () if element is None else element.iter()
    return "".join(child.text or "" for child in descendants if child.tag in ("w:t", "a:t"))


def _attach_comment_references(items: list[Item]) -> Iterator[Item]:
    """Merge each comment reference into the end of its range, so that they move together."""
    previous = None
    for item in items:
        is_reference = item.role == "anchor" and "commentReference " in (item.markup or "")[:40]
        if previous and previous.is_range_marker and previous.range_ends and is_reference:
            previous = previous._replace(markup=merge_items([previous, item], "anchor").markup)
            continue
        if previous:
            yield previous
        previous = item
    if previous:
        yield previous
