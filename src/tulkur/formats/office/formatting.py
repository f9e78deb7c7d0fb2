"""Reads the format of a run from its properties and from Word's styles."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from tulkur.formats.office.items import RunFormat
from tulkur.formats.office.xml_part import find_child, get_attribute, get_attributes, is_enabled

MAX_STYLE_DEPTH = 20
MAX_KERNING = {"w": 15, "a": 75}
"""0.75 pt in each vocabulary's unit. PDF converters vary the letter spacing within words."""
COMPLEX_SCRIPT_TAGS = {"w:b": "w:bCs", "w:i": "w:iCs", "w:sz": "w:szCs"}
"""Word has a second set of these properties for Arabic, Hebrew, Thai and Indic text."""

_INVISIBLE_TAGS = frozenset("w:lang w:noProof w:rtl w:cs w:kern w:webHidden a:cs a:rtl".split())
_INVISIBLE_ATTRIBUTES = frozenset(
    """altLang charset cs cstheme dirty err hint kern kumimoji lang noProof panose pitchFamily
    smtClean smtId""".split()
)
_CODE_STYLE_NAME = re.compile(
    r"((source|inline)?code(block|example|inline|listing|sample|snippet|text)?|verbatim|macro(text)?"
    r"|html(code|keyboard|sample|typewriter|variable)|sourcetext|programlisting)"
    r"(char)?\d*"
)
_RESOLVED_TAGS = frozenset(
    ["w:vanish", "w:noProof", *COMPLEX_SCRIPT_TAGS, *COMPLEX_SCRIPT_TAGS.values()]
)


class Style(NamedTuple):
    """The run properties that translation depends on, including inherited ones."""

    properties: dict[str, Element]
    is_code: bool = False


class StyleSheet:
    """The styles of a Word document. Of two styles with one id, that in the earlier root counts."""

    def __init__(self, roots: Sequence[Element]) -> None:
        self._definitions: dict[str, tuple[Style, str]] = {}
        self._styles: dict[str, Style] = {}
        self._default_style_id = ""
        for root in reversed(roots):
            for element in root.iter("w:style"):
                style_id = get_attribute(element, "styleId")
                self._definitions[style_id] = _read_definition(element)
                is_default = get_attribute(element, "default") in ("1", "true", "on")
                if is_default and get_attribute(element, "type") == "paragraph":
                    self._default_style_id = style_id
        self._definitions.pop("", None)

    def resolve(self, properties: Element | None, paragraph_style_id: str) -> Style:
        """Combine the direct `properties` of a run with its character and paragraph styles."""
        paragraph_style = self._get_style(paragraph_style_id or self._default_style_id)
        character_style = self._get_style(get_attribute(find_child(properties, "w:rStyle"), "val"))
        return Style(
            paragraph_style.properties | character_style.properties | _index_properties(properties),
            paragraph_style.is_code or character_style.is_code,
        )

    def _get_style(self, style_id: str) -> Style:
        if style_id not in self._styles:
            properties: dict[str, Element] = {}
            is_code = False
            ancestor_id = style_id
            for _ in range(MAX_STYLE_DEPTH):  # `basedOn` may form a cycle
                if ancestor_id not in self._definitions:
                    break
                style, ancestor_id = self._definitions[ancestor_id]
                properties = style.properties | properties
                is_code |= style.is_code
            self._styles[style_id] = Style(properties, is_code)
        return self._styles[style_id]


def _read_definition(element: Element) -> tuple[Style, str]:
    """Return a `w:style` without what it inherits, and the id of its parent style."""
    name = get_attribute(find_child(element, "w:name"), "val")
    is_code = bool(_CODE_STYLE_NAME.fullmatch(re.sub(r"[\W_]", "", name.lower())))
    style = Style(_index_properties(find_child(element, "w:rPr")), is_code)
    return style, get_attribute(find_child(element, "w:basedOn"), "val")


def _index_properties(properties: Element | None) -> dict[str, Element]:
    return {
        child.tag: child
        for child in (() if properties is None else properties)
        if child.tag in _RESOLVED_TAGS
        or (child.tag == "w:rFonts" and get_attributes(child).keys() & {"ascii", "asciiTheme"})
    }


def is_complex_script(properties: Element | None) -> bool:
    """Return whether Word formats the run with the values of `COMPLEX_SCRIPT_TAGS`."""
    return any(is_enabled(find_child(properties, tag)) for tag in ("w:rtl", "w:cs"))


def read_word_format(properties: Element | None, style: Style) -> RunFormat:
    """Return the format of a `w:r` with the direct `properties` and the resolved `style`."""
    children = {child.tag: child for child in (() if properties is None else properties)}
    for tag, complex_tag in COMPLEX_SCRIPT_TAGS.items():
        complex_property = children.pop(complex_tag, None)
        if complex_property is not None and is_complex_script(properties):
            children[tag] = complex_property
    if _is_kerning(get_attribute(children.get("w:spacing"), "val"), "w"):
        del children["w:spacing"]
    key = frozenset(
        (tag, description)
        for tag, child in children.items()
        if tag not in _INVISIBLE_TAGS
        and (any(description := _describe_property(child)) or tag != "w:rFonts")
    )
    fonts = style.properties.get("w:rFonts")
    return RunFormat(
        key,
        font=get_attribute(fonts, "asciiTheme") or get_attribute(fonts, "ascii"),
        has_code_style=style.is_code,
        is_hidden=is_enabled(style.properties.get("w:vanish")),
        is_no_proof=is_enabled(style.properties.get("w:noProof")),
    )


def read_drawing_format(properties: Element | None) -> RunFormat:
    """Return the format of an `a:r` with the direct `properties`."""
    if properties is None:
        return RunFormat(frozenset())
    attributes, children = _describe_property(properties)
    key = {
        (name, value)
        for name, value in attributes
        if (name, value) != ("baseline", "0") and not (name == "spc" and _is_kerning(value, "a"))
    }
    return RunFormat(
        frozenset([*key, *children]),
        font=get_attribute(find_child(properties, "a:latin"), "typeface"),
        is_no_proof=properties.get("noProof") in ("1", "true"),
    )


def _is_kerning(spacing: str, prefix: str) -> bool:
    return bool(re.fullmatch(r"-?\d{1,9}", spacing)) and int(spacing) <= MAX_KERNING[prefix]


def _describe_property(
    element: Element,
) -> tuple[frozenset[tuple[str, str]], tuple[Hashable, ...]]:
    """Return the attributes and children of `element` that affect the appearance of text."""
    attributes = get_attributes(element)
    if element.tag == "w:rPrChange":
        attributes.pop("id", None)
    return (
        frozenset(item for item in attributes.items() if item[0] not in _INVISIBLE_ATTRIBUTES),
        tuple(
            (child.tag, _describe_property(child))
            for child in element
            if child.tag not in _INVISIBLE_TAGS
        ),
    )
