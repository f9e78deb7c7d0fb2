"""Declares the language and the direction of translated runs and paragraphs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from xml.etree.ElementTree import Element

import langcodes
import regex

from tulkur.formats.office.formatting import COMPLEX_SCRIPT_TAGS, StyleSheet, is_complex_script
from tulkur.formats.office.items import Item, Run
from tulkur.formats.office.paragraphs import get_run_properties
from tulkur.formats.office.xml_part import (
    XmlPart,
    find_child,
    get_attributes,
    get_local_name,
    is_enabled,
)
from tulkur.formats.xml_tree import set_attributes
from tulkur.text.languages import Language

_EAST_ASIAN_SCRIPTS = frozenset("Hani Hans Hant Jpan Kore".split())
_COMPLEX_SCRIPTS = frozenset(
    "Beng Deva Gujr Guru Khmr Knda Laoo Mlym Mymr Orya Sinh Taml Telu Thai Tibt".split()
)
_LEFT_TO_RIGHT = r"\p{bc=L}"
_RIGHT_TO_LEFT = r"\p{bc=R}\p{bc=AL}"
_LEFT_TO_RIGHT_TEXT = regex.compile(
    rf"({_LEFT_TO_RIGHT}(?:[^{_RIGHT_TO_LEFT}]*{_LEFT_TO_RIGHT})?\d*)"
)
_RIGHT_TO_LEFT_TEXT = regex.compile(
    rf"([{_RIGHT_TO_LEFT}](?:[^{_LEFT_TO_RIGHT}]*[{_RIGHT_TO_LEFT}])?\p{{M}}*)"
)
_LIST_LEVEL_TAG = re.compile(r"a:(lvl\dp|defP)Pr")
_ROOT_LIST_STYLE_TAGS = frozenset(
    "p:titleStyle p:bodyStyle p:otherStyle p:notesStyle p:defaultTextStyle".split()
)
# The schema's order. Extensions come after these, and then the tracked change.
_RUN_PROPERTY_ORDER = """ins del moveFrom moveTo rStyle rFonts b bCs i iCs caps smallCaps strike
    dstrike outline shadow emboss imprint noProof snapToGrid vanish webHidden color spacing w kern
    position sz szCs highlight u effect bdr shd fitText vertAlign rtl cs em lang""".split()
_PARAGRAPH_PROPERTY_ORDER = """pStyle keepNext keepLines pageBreakBefore framePr widowControl numPr
    suppressLineNumbers pBdr shd tabs suppressAutoHyphens kinsoku wordWrap overflowPunct
    topLinePunct autoSpaceDE autoSpaceDN bidi""".split()
_PROPERTY_RANKS = {
    parent: {f"w:{name}": rank for rank, name in enumerate(names)}
    for parent, names in [("w:r", _RUN_PROPERTY_ORDER), ("w:p", _PARAGRAPH_PROPERTY_ORDER)]
}
PropertyEdits = Mapping[str, Mapping[str, str] | None]
"""The attributes of each property to set, by tag, or None to remove the property."""


def format_office_language(language: Language) -> str:
    """Return `language` with a region, by which Office selects its dictionaries: `de-DE`."""
    tag = langcodes.get(language)
    script = None if language.base == "zh" else tag.script
    return "-".join(filter(None, [language.base, script, tag.maximize().territory]))


class Localizer:
    """Adapts the properties of translated text to the valid language `target`."""

    def __init__(self, source: Language | None, target: Language, styles: StyleSheet) -> None:
        self.source = source if source and source.is_valid else None
        self.styles = styles
        self.language_tag = format_office_language(target)
        self.is_right_to_left = target.is_right_to_left
        self.is_complex_script = self.is_right_to_left or target.script in _COMPLEX_SCRIPTS
        self.is_east_asian = target.script in _EAST_ASIAN_SCRIPTS
        self.has_changed_direction = False
        self._properties_cache: dict[tuple[str, str, str, bool], str] = {}

    def create_text(self, part: XmlPart, style_id: str, text: str, run: Run) -> list[Item]:
        """Return items for `text` with the format of `run`, in a paragraph with `style_id`."""
        pieces = [text]
        if run.element.tag == "w:r":  # a run of Word has one direction
            pattern = _LEFT_TO_RIGHT_TEXT if self.is_right_to_left else _RIGHT_TO_LEFT_TEXT
            pieces = pattern.split(text)
        items = []
        for index, piece in enumerate(pieces):
            if not piece:
                continue
            is_target_script = index % 2 == 0
            cache_key = (
                run.element.tag + run.prefix,
                run.properties_markup,
                style_id,
                is_target_script,
            )
            if cache_key not in self._properties_cache:
                self._properties_cache[cache_key] = (
                    self._localize_word_run(part, run, style_id, is_target_script)
                    if run.element.tag == "w:r"
                    else self._localize_drawing_run(run)
                )
            new_run = replace(run, properties_markup=self._properties_cache[cache_key])
            items.append(Item("text", run=new_run, text=piece))
        return items

    def set_direction(
        self, part: XmlPart, paragraph: Element, source_text: str, items: list[Item]
    ) -> None:
        """Give the translated `items` of `paragraph` the target's direction. Modifies `items`."""
        if self._is_source_right_to_left(source_text) == self.is_right_to_left:
            return
        self.has_changed_direction = True
        if (properties := find_child(paragraph, f"{paragraph.tag}Pr")) is not None:
            old_markup = part.get_markup(properties)
            items[:] = [item for item in items if item.markup != old_markup]
        items.insert(0, Item("boundary", self._localize_paragraph_properties(part, paragraph)))

    def _localize_paragraph_properties(self, part: XmlPart, paragraph: Element) -> str:
        if paragraph.tag == "w:p":
            attributes = {} if self.is_right_to_left else {"val": "0"}
            return _edit_word_properties(part, paragraph, {"w:bidi": attributes})
        properties = find_child(paragraph, "a:pPr")
        values: dict[str, str | None] = {"rtl": "1" if self.is_right_to_left else "0"}
        if properties is None:
            return set_attributes(f"<{part.get_prefix(paragraph)}pPr/>", values)
        if alignment := self._get_new_alignment(properties):
            values["algn"] = alignment
        return set_attributes(part.get_markup(properties), values)

    def localize_list_styles(self, part: XmlPart) -> None:
        """Move the inherited DrawingML alignment to the side at which the target's lines start."""
        for element in filter(lambda element: _LIST_LEVEL_TAG.fullmatch(element.tag), part.spans):
            parent = part.parents.get(element, element)
            default_alignment = "l" if parent.tag in _ROOT_LIST_STYLE_TAGS else ""
            if alignment := self._get_new_alignment(element, default_alignment):
                part.set_attribute(element, "algn", alignment)

    def _is_source_right_to_left(self, text: str) -> bool:
        if self.source:
            return self.source.is_right_to_left
        return sum(map(len, _RIGHT_TO_LEFT_TEXT.findall(text))) > len(text.strip()) / 2

    def _get_new_alignment(self, properties: Element, default_alignment: str = "") -> str | None:
        """Unlike in Word, left and right do not depend on the direction of the paragraph."""
        was_right_to_left = properties.get("rtl") in ("1", "true")
        if self.is_right_to_left:
            return "r" if properties.get("algn", default_alignment) == "l" else None
        is_start_aligned = was_right_to_left or properties.tag == "a:pPr"
        return "l" if is_start_aligned and properties.get("algn") == "r" else None

    def _localize_drawing_run(self, run: Run) -> str:
        markup = run.properties_markup or f"<{run.prefix}rPr/>"
        return set_attributes(markup, {"lang": self.language_tag, "err": None})

    def _localize_word_run(
        self, part: XmlPart, run: Run, paragraph_style_id: str, is_target_script: bool
    ) -> str:
        """Return the properties for text in the target's script, or in the other direction."""
        properties = get_run_properties(run.element)
        edits: dict[str, Mapping[str, str] | None] = {"w:rtl": None, "w:cs": None}
        is_right_to_left = self.is_right_to_left == is_target_script
        is_complex = self.is_complex_script if is_target_script else is_right_to_left
        if is_complex:
            edits["w:rtl" if is_right_to_left else "w:cs"] = {}
        if is_target_script:
            languages = get_attributes(find_child(properties, "w:lang"))
            name = "bidi" if is_complex else "eastAsia" if self.is_east_asian else "val"
            edits["w:lang"] = languages | {name: self.language_tag}
        if is_complex != is_complex_script(properties):
            inherited = self.styles.resolve(properties, paragraph_style_id).properties
            for tags in COMPLEX_SCRIPT_TAGS.items():
                source_tag, target_tag = tags if is_complex else reversed(tags)
                if source_tag in inherited:
                    edits[target_tag] = get_attributes(inherited[source_tag])
                elif "sz" not in target_tag and is_enabled(inherited.get(target_tag)):
                    edits[target_tag] = {"val": "0"}
        return _edit_word_properties(part, run.element, edits)


def _edit_word_properties(part: XmlPart, parent: Element, edits: PropertyEdits) -> str:
    """Return the `w:rPr` or `w:pPr` of `parent` with `edits` applied, in schema order."""
    properties = find_child(parent, f"{parent.tag}Pr")
    ranks = _PROPERTY_RANKS[parent.tag]
    children = [
        (child.tag, part.get_markup(child))
        for child in (() if properties is None else properties)
        if child.tag not in edits
    ]
    for tag, attributes in edits.items():
        if attributes is None:
            continue
        indices = (
            index
            for index, (child_tag, _) in enumerate(children)
            if ranks.get(child_tag, len(ranks)) > ranks[tag]
        )
        markup = part.create_word_element(parent, get_local_name(tag), attributes)
        children.insert(next(indices, len(children)), (tag, markup))
    if properties is None and not children:
        return ""
    name = f"{part.get_prefix(parent)}{get_local_name(parent.tag)}Pr"
    start_tag, end_tag = (
        (f"<{name}>", f"</{name}>") if properties is None else part.get_tags(properties)
    )
    return "".join([start_tag, *(markup for _, markup in children), end_tag])
