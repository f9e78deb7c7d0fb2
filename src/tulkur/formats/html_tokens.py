"""Splits HTML source into tokens, each with its position in the tree that a browser builds.

turbohtml reports the source range of each element's tags, but not of its text. To find the
parent of a text, the source is parsed a second time with a marker in front of each text.
"""

import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

import turbohtml

WHITESPACE = " \t\r\n\f"
VOID_ELEMENTS = frozenset(
    "area base basefont bgsound br col embed frame hr img input keygen link meta param source "
    "track wbr".split()
)
_RAW_TEXT_ELEMENTS = frozenset(
    "iframe noembed noframes plaintext script style textarea xmp".split()
)
_CODE_ELEMENTS = frozenset("code kbd listing math pre samp svg tt var".split())
_XHTML_START = re.compile(r"""\A\s*<\?xml\s|xmlns\s*=\s*["']http://www\.w3\.org/1999/xhtml["']""")
_XML_CONSTRUCT = re.compile(
    r"""<!--.*?(?:-->|\Z) | <!\[CDATA\[.*?(?:(?P<cdata_end>\]\]>)|\Z)
    | <(?P<empty_element>[A-Za-z][\w:.-]*+)(?:[^<>"'/]|"[^"<]*+"|'[^'<]*+')*+/>""",
    re.VERBOSE | re.DOTALL,
)
_TABLE_FRAGMENT = re.compile(r"\s*<(?:caption|colgroup|tbody|td|tfoot|th|thead|tr)[\s>]", re.I)
# The tokenizer drops `</>`, and a tag that is still open at the end of the input.
_DROPPED_MARKUP = re.compile(r"</>|<[A-Za-z/].*", re.DOTALL)

TokenType = Literal["start_tag", "end_tag", "text", "comment", "ignored"]
Attributes = dict[str, str]


@dataclass(eq=False)
class Element:
    """An element of the tree, with the properties that it inherits."""

    name: str
    attributes: Attributes = field(default_factory=dict)
    parent: Element | None = None
    is_excluded: bool = False
    """Whether the page marks the element as not translatable."""
    is_code: bool = False
    has_end_tag: bool = False
    implicit_value: str | None = None
    """What a form submits for an `option` that has no `value` attribute."""

    @property
    def has_translatable_text(self) -> bool:
        return not self.is_excluded and not self.is_code


@dataclass
class Token:
    """A range of the source. Tokens of type `ignored` add no node to the tree."""

    type: TokenType
    start: int
    end: int
    element: Element | None = None
    """The element of a tag, or the parent of a text that is not just whitespace."""


def get_translate_mode(attributes: Attributes) -> bool | None:
    """Return whether `attributes` turn translation on or off, or None if it is inherited."""
    value = attributes.get("translate", "inherit").lower()
    if value in ("", "yes"):
        return True
    if value == "no" or "notranslate" in attributes.get("class", "").split():
        return False
    return None


def create_element(
    name: str, attributes: Attributes, parent: Element | None, translate_mode: bool | None
) -> Element:
    """Return an element that inherits from `parent` unless it has a `translate_mode`."""
    element = Element(name, attributes, parent)
    if translate_mode is not None:
        element.is_excluded = not translate_mode
    elif parent:
        element.is_excluded = parent.is_excluded
    is_in_code = name in _CODE_ELEMENTS or bool(parent and parent.is_code)
    element.is_code = name in _RAW_TEXT_ELEMENTS or (is_in_code and not translate_mode)
    return element


def tokenize_html(source: str, is_foreign: Callable[[str], bool]) -> list[Token]:
    """Return tokens that cover `source`.

    Args:
        is_foreign: Tells whether a `lang` value excludes an element from translation.
    """
    # The parser counts CRLF as one character. Each replacement here keeps the offsets.
    source = source.replace("\r\n", " \n").replace("\r", "\n")
    if _XHTML_START.search(source, 0, 4096):
        source = _XML_CONSTRUCT.sub(_mask_xml_construct, source)
    tokens = list(_find_tokens(source))

    marker = uuid.uuid4().hex[:12]
    pieces = []
    for index, token in enumerate(tokens):
        raw = source[token.start : token.end]
        if token.type == "text" and turbohtml.unescape(raw).strip(WHITESPACE + "\0"):
            indent = len(raw) - len(raw.lstrip(WHITESPACE))
            raw = f"{raw[:indent]}{marker}{index};{raw[indent:]}"
        pieces.append(raw)
    tokens_by_offset = dict(zip(accumulate(map(len, pieces), initial=0), tokens, strict=False))
    marker_pattern = re.compile(rf"{marker}(\d+);")

    for node, element in _walk_tree(_parse_html("".join(pieces)), is_foreign):
        if isinstance(node, turbohtml.Text):
            for index in marker_pattern.findall(node.data):
                tokens[int(index)].element = element
            continue
        if element.name == "option" and "value" not in element.attributes:
            text = marker_pattern.sub("", node.text)
            element.implicit_value = re.sub(f"[{WHITESPACE}]+", " ", text).strip(" ")
        if location := node.source_location:
            element.has_end_tag = location.end_tag is not None
            for span in (location.start_tag, location.end_tag):
                if span and span.start_offset in tokens_by_offset:
                    tokens_by_offset[span.start_offset].element = element
    return tokens


def _mask_xml_construct(match: re.Match[str]) -> str:
    """Replace what HTML would parse differently from XML by a comment of the same length."""
    name = match["empty_element"]
    if match["cdata_end"] or (name and name not in VOID_ELEMENTS):
        return "<!".ljust(len(match[0]) - 1) + ">"
    return match[0]


def _parse_html(source: str) -> turbohtml.Node:
    if _TABLE_FRAGMENT.match(source):
        return turbohtml.parse_fragment(source, "template", source_locations=True)
    return turbohtml.parse(source, source_locations=True, allow_declarative_shadow_roots=False)


def _find_tokens(source: str) -> Iterator[Token]:
    """Yield the tags of the tree's elements, and the tokens between them."""
    tags: dict[int, Token] = {}
    raw_text_offsets = set()
    for node in _parse_html(source).descendants:
        if not isinstance(node, turbohtml.Element) or not (location := node.source_location):
            continue
        start_tag = location.start_tag
        tags[start_tag.start_offset] = Token(
            "start_tag", start_tag.start_offset, start_tag.end_offset
        )
        if end_tag := location.end_tag:
            tags.setdefault(
                end_tag.start_offset, Token("end_tag", end_tag.start_offset, end_tag.end_offset)
            )
        is_raw_text = node.tag in _RAW_TEXT_ELEMENTS or node.tag == "title"
        if is_raw_text and node.namespace is turbohtml.Namespace.HTML:
            raw_text_offsets.add(start_tag.end_offset)

    offset = 0
    for start in [*sorted(tags), len(source)]:
        if offset < start and offset in raw_text_offsets:
            yield Token("text", offset, start)
        elif offset < start:
            yield from _tokenize_gap(source, offset, start)
        if start in tags:
            yield tags[start]
            offset = tags[start].end


def _tokenize_gap(source: str, start: int, end: int) -> Iterator[Token]:
    """Yield the text, comments and ignored tags in a range that has no tag of an element."""
    gap = source[start:end]
    offset = start
    if "<" in gap:
        line_offsets = list(accumulate((len(line) + 1 for line in gap.split("\n")), initial=start))
        for token in turbohtml.tokenize(gap, capture_source=True, capture_attributes=False):
            if token.source is None:
                continue
            token_start = line_offsets[token.line - 1] + token.col
            yield from _tokenize_text(source, offset, token_start)
            offset = token_start + len(token.source)
            is_comment = token.source.startswith("<!--")
            yield Token("comment" if is_comment else "ignored", token_start, offset)
    yield from _tokenize_text(source, offset, end)


def _tokenize_text(source: str, start: int, end: int) -> Iterator[Token]:
    for match in _DROPPED_MARKUP.finditer(source, start, end):
        if start < match.start():
            yield Token("text", start, match.start())
        yield Token("ignored", *match.span())
        start = match.end()
    if start < end:
        yield Token("text", start, end)


def _walk_tree(
    root: turbohtml.Node, is_foreign: Callable[[str], bool]
) -> Iterator[tuple[turbohtml.Element | turbohtml.Text, Element]]:
    """Yield each element node with its `Element`, and each text node with its parent's."""
    # On the root, translate="no" usually just turns off the browser's offer to translate.
    has_opt_in = root.select_one('[translate="yes" i], [translate=""]') is not None
    page_languages = {""}
    stack = [(root, Element(""))]
    while stack:
        container, parent = stack.pop()
        for node in container.children:
            if isinstance(node, turbohtml.Text):
                yield node, parent
            elif isinstance(node, turbohtml.DocumentFragment):
                stack.append((node, parent))
            elif isinstance(node, turbohtml.Element):
                attributes = {name: node.attr(name) or "" for name in node.attrs}
                language = attributes.get("lang", attributes.get("xml:lang", ""))
                mode = get_translate_mode(attributes)
                if node.tag in ("html", "body"):
                    page_languages.add(language)
                    mode = mode if has_opt_in else None
                elif mode is None and language not in page_languages and is_foreign(language):
                    mode = False
                element = create_element(node.tag, attributes, parent, mode)
                yield node, element
                stack.append((node, element))
