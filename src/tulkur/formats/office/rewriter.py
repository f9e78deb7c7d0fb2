"""Finds the text in every part of a Word or PowerPoint package, and replaces it."""

import re
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from itertools import count
from xml.etree.ElementTree import Element

from tulkur.formats.inline_markup import DocumentContext, DocumentStatistics
from tulkur.formats.office.content_controls import get_bound_property, holds_value
from tulkur.formats.office.formatting import StyleSheet
from tulkur.formats.office.items import Item, Run, render_items
from tulkur.formats.office.localization import Localizer
from tulkur.formats.office.package import Package
from tulkur.formats.office.paragraphs import RUN_TAGS, ParagraphReader
from tulkur.formats.office.plain_text import (
    PLAIN_TEXT_TAGS,
    translate_content,
    translate_plain_element,
)
from tulkur.formats.office.segments import CreateTextFn, translate_items
from tulkur.formats.office.verbatim import is_monospace, protect_verbatim_text
from tulkur.formats.office.xml_part import XmlPart, find_child
from tulkur.utils.replacements import apply_replacements

MIN_BODY_FONT_FRACTION = 0.75
"""A fixed-width font marks code unless it has this fraction of the document's characters."""

_TEXT_CONTENT_TYPE = re.compile(
    r"""\.(main | chartex
      | wordprocessingml\.(header|footer|footnotes|endnotes|comments|numbering|document\.glossary)
      | presentationml\.(slide|slidelayout|slidemaster|notesslide|notesmaster|comments)
      | presentationml\.handoutmaster
      | drawingml\.(chart|chartshapes|diagramdata|diagramdrawing) | ms-powerpoint\.comments
    )\+xml$""",
    re.VERBOSE,
)
_STYLES_CONTENT_TYPE = re.compile(r"wordprocessingml\.styles\+xml$")
_PROPERTIES_PART_NAME = re.compile(r"docprops/core\.xml|.*\.psmdcp|customxml/item\d+\.xml")
_PARAGRAPH_TAGS = ("w:p", "a:p")
_ALTERNATIVE_TAGS = ("mc:Choice", "mc:Fallback")
# Their text repeats that of the preferred alternative, or that of a diagram's data model.
_COPY_TAGS = ("mc:Fallback", "dsp:drawing")
_TEMPLATE_ROOT_TAGS = ("p:sldLayout", "p:sldMaster", "p:notesMaster", "p:handoutMaster")
_FORMAT_CHANGE_ID = re.compile(r"""rPrChange\s[^>]{0,500}?\bid=["'](\d+)""")
_FIRST_NEW_REVISION_ID = 1 << 30  # Word numbers its own from 0


def rewrite_package(data: bytes, format: str, context: DocumentContext) -> bytes:
    """Return the `format` file `data` with its text translated, or `data` if no text changes."""
    package = Package(data, format)
    new_contents = _PackageRewriter(package, context).rewrite_parts()
    return package.serialize(new_contents) if new_contents else data


class _PackageRewriter:
    def __init__(self, package: Package, context: DocumentContext) -> None:
        self.package = package
        self.context = context
        self.uncounted_context = replace(context, statistics=DocumentStatistics(), flagged_lines=[])
        parts = package.parse_parts(self._find_part_names(_TEXT_CONTENT_TYPE))
        # The styles of the main document have a shorter name than those of its building blocks.
        style_names = sorted(self._find_part_names(_STYLES_CONTENT_TYPE), key=len)
        styles = StyleSheet([part.root for part in package.parse_parts(style_names)])
        self.readers = [ParagraphReader(part, styles) for part in parts]
        self.localizer = None
        target = context.target_language
        if target and target.is_valid and target != context.source_language:
            self.localizer = Localizer(context.source_language, target, styles)
        self.bound_properties: set[tuple[str, str]] = set()
        self.revision_ids = count(_FIRST_NEW_REVISION_ID)
        self.holds_value = cache(holds_value)
        self.is_default_prompt = cache(_is_default_prompt)
        self.is_body_monospace = cache(self._measure_is_body_monospace)

    def rewrite_parts(self) -> dict[str, bytes]:
        """Translate all text, and return the new content of each part that changed."""
        for reader in self.readers:
            self._rewrite_part(reader)
        parts = [reader.part for reader in self.readers]
        if (
            self.localizer
            and self.localizer.has_changed_direction
            and self.package.format == "pptx"
        ):
            for part in parts:
                self.localizer.localize_list_styles(part)
        parts += self._rewrite_bound_properties()
        return {part.name: part.serialize() for part in parts if part.is_edited}

    def _find_part_names(self, content_type_pattern: re.Pattern[str]) -> list[str]:
        content_types = self.package.content_types
        return [name for name in content_types if content_type_pattern.search(content_types[name])]

    def _rewrite_part(self, reader: ParagraphReader) -> None:
        part = reader.part
        for element in part.spans:
            tag = element.tag
            if tag in _PARAGRAPH_TAGS or (
                tag in _ALTERNATIVE_TAGS and any(child.tag in RUN_TAGS for child in element)
            ):
                self._rewrite_paragraph(reader, element)
            elif tag in PLAIN_TEXT_TAGS:
                translate_plain_element(part, element, self._select_context(part, element))
            elif tag == "w:sdt" and (bound_property := get_bound_property(element)):
                self.bound_properties.add(bound_property)
            elif tag == "w:altChunk":  # an embedded file in another format
                self.context.statistics.skipped += 1

    def _select_context(self, part: XmlPart, element: Element) -> DocumentContext:
        is_copy = any(ancestor.tag in _COPY_TAGS for ancestor in part.get_ancestors(element))
        return self.uncounted_context if is_copy else self.context

    def _rewrite_paragraph(self, reader: ParagraphReader, paragraph: Element) -> None:
        part = reader.part
        source_items = reader.read_items(paragraph)
        if not any(item.has_letters for item in source_items):
            return
        ancestors = part.get_ancestors(paragraph)
        if part.root.tag in _TEMPLATE_ROOT_TAGS and any(map(self.is_default_prompt, ancestors)):
            return
        context = self._select_context(part, paragraph)
        items = protect_verbatim_text(source_items, self.is_body_monospace)
        has_text = any(item.role == "text" and item.has_letters for item in items)
        controls = (ancestor for ancestor in ancestors if ancestor.tag == "w:sdt")
        if not has_text or any(map(self.holds_value, controls)):
            context.statistics.skipped += 1
            return
        create_text: CreateTextFn = _create_text
        if self.localizer:
            style_id = reader.get_style_id(paragraph)
            create_text = partial(self.localizer.create_text, part, style_id)
        with context.open_unit():
            translation = translate_items(items, context, create_text)
        if translation is None:
            return
        if self.localizer and paragraph.tag in _PARAGRAPH_TAGS:
            source_text = "".join(item.text for item in source_items)
            self.localizer.set_direction(part, paragraph, source_text, translation)
        part.set_content(paragraph, self._renumber_format_changes(render_items(translation)))

    def _renumber_format_changes(self, markup: str) -> str:
        """Give a new id to each tracked format change that was copied when its run was split."""
        seen_ids = set()
        replacements = []
        for match in _FORMAT_CHANGE_ID.finditer(markup):
            if match[1] in seen_ids:
                replacements.append((*match.span(1), str(next(self.revision_ids))))
            seen_ids.add(match[1])
        return apply_replacements(markup, replacements)

    def _rewrite_bound_properties(self) -> list[XmlPart]:
        """Translate the document properties that content controls display. Returns their parts."""
        if not self.bound_properties:
            return []
        names = list(filter(_PROPERTIES_PART_NAME.fullmatch, self.package.content_types))
        parts = self.package.parse_parts(names)
        for part in parts:
            for element in part.root:
                if (part.root.tag, element.tag) in self.bound_properties:
                    translate_content(part, element, self.uncounted_context)
        return parts

    def _measure_is_body_monospace(self) -> bool:
        character_counts: Counter[bool] = Counter()
        for reader in self.readers:
            part = reader.part
            if part.root.tag in _TEMPLATE_ROOT_TAGS:
                continue
            for element in part.spans:
                if element.tag in RUN_TAGS:
                    run = reader.read_run(
                        element, reader.get_style_id(part.parents.get(element, element))
                    )
                    length = sum(len(child.text or "") for child in element)
                    character_counts[is_monospace(run.format.font)] += length
        return character_counts[True] >= MIN_BODY_FONT_FRACTION * character_counts.total()


def _create_text(text: str, run: Run) -> list[Item]:
    return [Item("text", run=run, text=text)]


def _is_default_prompt(shape: Element) -> bool:
    """Return whether a layout's `shape` has a built-in prompt, such as "Click to add text"."""
    placeholder = find_child(shape, "p:nvSpPr", "p:nvPr", "p:ph")
    if placeholder is None or placeholder.get("type") in ("ftr", "hdr"):
        return False
    return placeholder.get("hasCustomPrompt") not in ("1", "true")
