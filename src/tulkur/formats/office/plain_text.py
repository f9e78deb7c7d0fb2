"""Translates the text that has no formatting: alt text, chart labels, list items and the like."""

import re
from xml.etree.ElementTree import Element

from tulkur.formats.inline_markup import DocumentContext, InlineCode, split_parts
from tulkur.formats.office.xml_part import XmlPart, get_attribute
from tulkur.formats.xml_tree import escape_text

_ALT_TEXT = ("descr", "title")
_TEXT_ATTRIBUTES = {
    **dict.fromkeys(["wp:docPr", "p:cNvPr", "pic:cNvPr", "a:cNvPr", "dsp:cNvPr"], _ALT_TEXT),
    "cNvPr": _ALT_TEXT,  # in the namespaces of Word's shapes and groups
    **dict.fromkeys("v:shape v:group v:rect v:roundrect v:oval v:line".split(), ("alt",)),
    **dict.fromkeys(["w:hyperlink", "a:hlinkClick"], ("tooltip",)),
    **dict.fromkeys(["w:tblCaption", "w:tblDescription", "w:lvlText"], ("val",)),
    "v:textpath": ("string",),  # watermarks and WordArt
    "w:listItem": ("displayText",),
}
_TEXT_CONTENT_TAGS = frozenset(["p:text", "c:v", "cx:v", "cx:pt"])
_NUMERIC_DATA_TAGS = frozenset(["c:numCache", "c:numLit", "cx:numDim"])
PLAIN_TEXT_TAGS = _TEXT_CONTENT_TAGS | _TEXT_ATTRIBUTES.keys()

_LINE = re.compile(r"\S(?:[^\r\n\t]*\S)?")
# Office uses the path of a picture as its default alt text.
_FILE_NAME = re.compile(r"\.(bmp|emf|gif|jpe?g|png|svg|tiff?|webp|wmf)$", re.IGNORECASE)
_LIST_NUMBER = re.compile(r"%\d(?:[.-]%\d)*")
_WORD = re.compile(r"[^\W\d_]{3}")


def translate_plain_element(part: XmlPart, element: Element, context: DocumentContext) -> None:
    """Translate the attributes or the content of an element with one of `PLAIN_TEXT_TAGS`."""
    if element.tag in _TEXT_CONTENT_TAGS:
        ancestors = part.get_ancestors(element)
        if not any(ancestor.tag in _NUMERIC_DATA_TAGS for ancestor in ancestors):
            translate_content(part, element, context)
        return
    for name in _TEXT_ATTRIBUTES[element.tag]:
        text = get_attribute(element, name)
        if element.tag == "w:lvlText":
            translation = _translate_list_label(text, context)
        else:
            translation = _translate_lines(text, context)
        if translation != text:
            part.set_attribute(element, name, translation)


def translate_content(part: XmlPart, element: Element, context: DocumentContext) -> None:
    """Translate the character data of an element that has no children."""
    text = element.text or ""
    if not len(element) and (translation := _translate_lines(text, context)) != text:
        part.set_content(element, escape_text(translation))


def _translate_lines(text: str, context: DocumentContext) -> str:
    def translate_line(match: re.Match[str]) -> str:
        line = match[0]
        if _FILE_NAME.search(line):
            return line
        return context.translate_markup([line], str) or line

    with context.open_unit():
        return _LINE.sub(translate_line, text)


def _translate_list_label(label: str, context: DocumentContext) -> str:
    """Translate a label such as "Chapter %1", but no bullet character or "A.%1"."""
    if not _WORD.search(label):
        return label
    parts = split_parts(label, _LIST_NUMBER, lambda match: InlineCode(match[0], "word"))
    return context.translate_markup(parts, str) or label
