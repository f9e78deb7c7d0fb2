"""Text whose markup belongs to a protocol and to no file format, such as DeepL's XML."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.sax.saxutils import escape

import turbohtml

from tulkur.formats.document import DocumentTranslation
from tulkur.formats.inline_markup import DocumentContext, InlineCode, LineTranslation, Part
from tulkur.formats.inline_segments import find_segments, make_boundary
from tulkur.translation.results import Translation

_XML_MARKUP = re.compile(
    r"""<!--.*?(?:-->|\Z) | <!\[CDATA\[.*?(?:\]\]>|\Z) | <[?!][^<>]*+>
    | <(?P<slash>/?)(?P<name>[^\W\d][\w:.-]*+)(?:[^<>"']++|"[^"<]*+"|'[^'<]*+')*+>""",
    re.DOTALL | re.VERBOSE,
)
_WHITESPACE = re.compile(r"([ \t\r\n]+)")
_NO_TRANSLATE = re.compile(r"""\stranslate\s*=\s*["']?no\b|[\s"']notranslate[\s"']""")


class Fragment:
    """Like a `Document`, for a `rewrite` function that the caller provides."""

    def __init__(self, rewrite: Callable[[DocumentContext], str]) -> None:
        self._rewrite = rewrite
        lines: dict[str, str] = {}
        rewrite(DocumentContext(lambda line: LineTranslation(lines.setdefault(line, line))))
        self.lines = list(lines)

    def apply(self, translations: Sequence[Translation]) -> DocumentTranslation[str]:
        """Return the text with `translations`, which has one item for each of `lines`."""
        translations_by_line = {
            line: LineTranslation(translation.text, translation.flags)
            for line, translation in zip(self.lines, translations, strict=True)
        }
        context = DocumentContext(translations_by_line.__getitem__)
        text = self._rewrite(context)
        return DocumentTranslation(text, context.statistics, context.flagged_lines)


class XmlRules(NamedTuple):
    """Which elements divide an XML text into sentences, and which are not translated."""

    ignored_names: Collection[str] = ()
    splitting_names: Collection[str] = ()
    non_splitting_names: Collection[str] = ()
    detects_outline: bool = True
    """Whether an element without text beside it ends a sentence."""
    joins_lines: bool = False
    """Whether a sentence continues after a newline."""


@dataclass
class _Element:
    name: str
    parent: _Element | None
    start_index: int = 0  # of the start tag, among the tokens
    end_index: int | None = None
    has_text: bool = False


class _Token(NamedTuple):
    raw: str
    element: _Element | None = None  # for a tag
    is_text: bool = False


def parse_xml_fragment(text: str, rules: XmlRules) -> Fragment:
    """Parse any sequence of XML text and elements. A tag without a partner is kept in place."""
    parts: list[Part] = []
    raws = []
    for part, raw in _iter_parts(_tokenize_xml(text), rules):
        parts.append(part)
        raws.append(raw)

    def rewrite(context: DocumentContext) -> str:
        output = list(raws)
        for segment in find_segments(parts):
            if (translation := context.translate_markup(parts[segment], escape)) is not None:
                output[segment] = [translation] + [""] * (segment.stop - segment.start - 1)
        return "".join(output)

    return Fragment(rewrite)


def _tokenize_xml(text: str) -> list[_Token]:
    tokens: list[_Token] = []
    open_elements = [_Element("", None)]
    open_depths: dict[str, list[int]] = {}  # each name's indices in `open_elements`

    def add_text(raw: str) -> None:
        tokens.append(_Token(raw, is_text=True))
        open_elements[-1].has_text |= bool(raw.strip())

    offset = 0
    for match in _XML_MARKUP.finditer(text):
        add_text(text[offset : match.start()])
        offset = match.end()
        name = match["name"]
        element = None
        if name and not match["slash"]:
            element = _Element(name, open_elements[-1], len(tokens))
            if not match[0].endswith("/>"):
                open_depths.setdefault(name, []).append(len(open_elements))
                open_elements.append(element)
        elif depths := open_depths.get(name):
            depth = depths[-1]
            element = open_elements[depth]
            element.end_index = len(tokens)
            while len(open_elements) > depth:
                open_depths[open_elements.pop().name].pop()
        tokens.append(_Token(match[0], element))
    add_text(text[offset:])
    return tokens


def _iter_parts(tokens: Sequence[_Token], rules: XmlRules) -> Iterator[tuple[Part, str]]:
    """Yield the parts of `tokens`, each with its source text."""
    next_index = 0
    for index, (raw, element, is_text) in enumerate(tokens):
        if index < next_index:
            continue
        if is_text:
            yield from _split_text(raw, rules)
        elif element is None:
            yield InlineCode(raw, "standalone"), raw
        elif element.name in rules.ignored_names or _NO_TRANSLATE.search(raw):
            next_index = (element.end_index or index) + 1
            raw = "".join(token.raw for token in tokens[index:next_index])
            is_splitting = element.name in rules.splitting_names
            yield make_boundary(raw) if is_splitting else InlineCode(raw, "word"), raw
        elif _ends_sentence(element, rules):
            yield make_boundary(raw), raw
        elif element.end_index is None:
            yield InlineCode(raw, "standalone"), raw
        else:
            is_start_tag = index == element.start_index
            yield InlineCode(raw, "open" if is_start_tag else "close", element.name), raw


def _ends_sentence(element: _Element, rules: XmlRules) -> bool:
    if element.name in rules.splitting_names:
        return True
    if element.name in rules.non_splitting_names or not rules.detects_outline:
        return False
    return not (element.parent and element.parent.has_text)


def _split_text(raw: str, rules: XmlRules) -> Iterator[tuple[Part, str]]:
    for piece in filter(None, _WHITESPACE.split(raw)):
        if "\n" not in piece:
            yield turbohtml.unescape(piece), piece
        else:
            yield (
                InlineCode(piece, "line_break") if rules.joins_lines else make_boundary(piece),
                piece,
            )
