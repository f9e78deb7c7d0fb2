"""HTML and XHTML pages and fragments."""

import html
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import turbohtml
import turbohtml.detect  # registers the whatwg-* codecs

from tulkur.formats.html_attributes import match_source_language, rewrite_start_tag, set_attributes
from tulkur.formats.html_tokens import VOID_ELEMENTS, WHITESPACE, Element, Token, tokenize_html
from tulkur.formats.inline_markup import DocumentContext, EscapeFn, InlineCode, Part
from tulkur.formats.inline_segments import find_segments, has_letters, make_boundary
from tulkur.formats.template_tags import TEMPLATE_TAG, make_template_code

BLOCK_ELEMENTS = frozenset(
    """address area article aside base blockquote body caption center col colgroup dd details
    dialog dir div dl dt fieldset figcaption figure footer form frame frameset h1 h2 h3 h4 h5 h6
    head header hgroup hr html legend li link listing main menu meta nav noembed noframes noscript
    ol optgroup option p plaintext pre rp rt script search section style summary table tbody td
    template tfoot th thead title tr ul xmp""".split()
)
# These take the position of a word, and their content is not part of the sentence.
_EMBEDDED_ELEMENTS = frozenset(
    "audio canvas datalist map meter object progress select video".split()
)
_XML_ENCODING = r"""\A(\s*<\?xml\s[^>]{0,200}?encoding\s*=\s*["'])([\w.:-]+)"""
_IRREGULAR_WHITESPACE = rf"[{WHITESPACE}]{{2,}}|[\t\r\n\f]|\A[ ]|[ ]\Z"
_TEXT_DELIMITER = re.compile(rf"({TEMPLATE_TAG}|{_IRREGULAR_WHITESPACE})")


def detect_encoding(data: bytes) -> str | None:
    """Return the codec with which a browser decodes `data`, or None if `data` declares none.

    A byte-order mark outranks an XML declaration, which outranks a `meta` element. Labels have
    their meaning on the web: `iso-8859-1` is windows-1252.
    """
    declaration = re.match(_XML_ENCODING.encode(), data)
    label = declaration[2].decode() if declaration else None
    if label and label.lower().startswith("utf-16"):
        label = "utf-8"  # the declaration was readable as ASCII
    try:
        document = turbohtml.parse(data, encoding=label, positions=False)
    except LookupError:
        return label
    if document.encoding_confidence != "certain" or not document.encoding:
        return None
    name = document.encoding.lower()
    # Python's Unicode codecs report invalid bytes, which the whatwg-* codecs replace.
    return name if name.startswith("utf-") else f"whatwg-{name}"


def rewrite(text: str, context: DocumentContext) -> str:
    """Return `text` with its translatable text and attributes translated."""
    # XML defines `&nbsp;` only through a DTD.
    no_break_space = "&nbsp;" if "&nbsp;" in text else "&#160;"

    def escape_text(translation: str) -> str:
        return escape_html(translation).replace("\xa0", no_break_space)

    result = rewrite_tokens(text, find_tokens(text, context), context, escape_text)
    declaration = re.match(_XML_ENCODING, result)
    if declaration and declaration[2].lower() != "utf-8":
        return f"{declaration[1]}UTF-8{result[declaration.end() :]}"
    return result


def escape_html(text: str) -> str:
    """Escape the characters of `text` that would start a tag, a reference or a template tag."""
    return re.sub(r"\{(?=[{%#])", "&#123;", html.escape(text, quote=False))


def find_tokens(text: str, context: DocumentContext) -> list[Token]:
    """Tokenize `text`, excluding the elements whose `lang` is not the source language."""
    return tokenize_html(text, lambda code: match_source_language(code, context) is False)


@dataclass
class _Flow:
    """The content of the page, or of an inline element that is a single word of a sentence."""

    element: Element | None = None
    is_movable: bool = True
    parts: list[Part] = field(default_factory=list)
    raws: list[str] = field(default_factory=list)
    """The source of each part."""
    option_values: dict[int, str] = field(default_factory=dict)
    """The implicit value of each `option`, by the index of its start tag."""

    def append(self, part: Part, raw: str | None = None) -> None:
        self.parts.append(part)
        if raw is None:
            raw = part if isinstance(part, str) else part.raw
        self.raws.append(raw)

    def translate(self, context: DocumentContext, escape: EscapeFn) -> str:
        output = list(self.raws)
        option_indices = list(self.option_values)
        for segment in find_segments(self.parts):
            translation = context.translate_markup(self.parts[segment], escape)
            if translation is None:
                continue
            output[segment] = [translation] + [""] * (segment.stop - segment.start - 1)
            if option_count := bisect_left(option_indices, segment.start):
                index = option_indices[option_count - 1]
                if (value := self.option_values.pop(index, None)) is not None:
                    output[index] = set_attributes(output[index], {"value": value})
        return "".join(output)


def rewrite_tokens(
    text: str, tokens: Sequence[Token], context: DocumentContext, escape: EscapeFn
) -> str:
    """Return the translation of consecutive `tokens` of `text`."""
    flows = [_Flow()]
    open_element = None  # where the next node goes, unless the parser implies a tag
    for token in tokens:
        raw = text[token.start : token.end]
        element = token.element
        if element is None:
            for part, part_raw in _split_unattached(raw, token, context):
                flows[-1].append(part, part_raw)
        elif token.type == "start_tag":
            open_element = _add_start_tag(flows, raw, element, open_element, context)
        elif token.type == "end_tag":
            is_fixed = element is not open_element or element.name in BLOCK_ELEMENTS
            flows[-1].append(
                make_boundary(raw) if is_fixed else InlineCode(raw, "close", element.name)
            )
            open_element = element.parent
            if flows[-1].element is element:
                flow = flows.pop()
                word = flow.translate(context, escape)
                flows[-1].append(
                    InlineCode(word, "word") if flow.is_movable else make_boundary(word)
                )
        else:
            if element is not open_element:
                flows[-1].append(make_boundary(""))
            open_element = element
            if element.has_translatable_text:
                for part, part_raw in _split_text(raw):
                    flows[-1].append(part, part_raw)
            else:
                flows[-1].append(InlineCode(raw, "word"))
    return "".join(flow.translate(context, escape) for flow in flows)


def _add_start_tag(
    flows: list[_Flow],
    raw: str,
    element: Element,
    open_element: Element | None,
    context: DocumentContext,
) -> Element | None:
    """Append the start tag `raw` to `flows`, and return the element that is open after it."""
    parent = element.parent
    if element.is_excluded and not (parent and parent.is_excluded):
        context.statistics.skipped += 1
    raw = rewrite_start_tag(raw, element, context)
    is_foreign_empty = element.name in ("math", "svg") and raw.endswith("/>")
    is_empty = is_foreign_empty or element.name in VOID_ELEMENTS
    is_unclosed = not is_empty and not element.has_end_tag
    is_block = element.name in BLOCK_ELEMENTS
    if is_unclosed and not is_block and not raw.endswith("/>"):
        flows[-1].is_movable = False  # the parser may reopen the element in the text that follows

    # Text cannot move in front of a tag that closes another element, or that is reparented.
    is_displaced = open_element is not parent
    if open_element is None or open_element.name in ("html", "head"):
        is_displaced = False
    if _is_word(element) and not is_displaced:
        flows.append(_Flow(element))
    if element.implicit_value is not None:
        flows[-1].option_values[len(flows[-1].parts)] = element.implicit_value
    if is_block or is_unclosed or is_displaced:
        flows[-1].append(make_boundary(raw))
    else:
        flows[-1].append(InlineCode(raw, "standalone" if is_empty else "open", element.name))
    return parent if is_empty else element


def _is_word(element: Element) -> bool:
    """Return whether `element` moves as a whole within the sentence around it."""
    if not element.has_end_tag or element.name in BLOCK_ELEMENTS:
        return False
    if element.parent is None or not element.parent.has_translatable_text:
        return False
    return element.name in _EMBEDDED_ELEMENTS or not element.has_translatable_text


def _split_unattached(
    raw: str, token: Token, context: DocumentContext
) -> Iterator[tuple[Part, str]]:
    """Yield the parts of a token that has no element, each with its source."""
    if token.type == "comment" and raw.endswith("-->"):
        yield InlineCode(raw, "standalone"), raw
    elif token.type == "text" and not raw.strip(WHITESPACE):
        yield from _split_text(raw)
    elif token.type == "text" and not turbohtml.unescape(raw).strip(WHITESPACE):
        yield " ", raw
    else:
        is_unparsed = raw.startswith("<![CDATA[") or (raw[0] == "<" and raw[-1] != ">")
        if is_unparsed and has_letters(raw):
            context.statistics.skipped += 1
        yield make_boundary(raw), raw


def _split_text(raw: str) -> Iterator[tuple[Part, str]]:
    """Yield the decoded text, whitespace and template tags of `raw`, each with its source."""
    for index, piece in enumerate(_TEXT_DELIMITER.split(raw)):
        if not piece:
            continue
        if index % 2 == 0:
            yield re.sub(r"[\t\r\n\f]", " ", turbohtml.unescape(piece)), piece
        elif piece.strip(WHITESPACE):
            yield make_template_code(piece), piece
        elif "\n" in piece or "\r" in piece:
            yield InlineCode(piece, "line_break"), piece
        else:
            yield " ", piece
