"""Streams the elements of an XML corpus, and extracts the text of TMX and XLIFF segments."""

import io
import re
from collections.abc import Collection, Iterator
from typing import IO, Any, cast
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from tulkur.errors import TulkurError
from tulkur.formats.reader import join_lines
from tulkur.text.placeholders import find_spans
from tulkur.utils.lines import (
    UNDECODABLE,
    PathLike,
    find_marked_encoding,
    get_display_name,
    open_bytes,
)

MAX_DEPTH = 100
DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
OPENING_CODES = {"bpt", "bx", "sc"}
CLOSING_CODES = {"ept", "ex", "ec"}
STANDALONE_CODES = {"ph", "x", "it", "ut"}
WRAPPING_CODES = {"g", "pc"}
INVALID_CHARACTER = "\ufdd0"  # a noncharacter, which XML allows and text does not hold
CHUNK_CHARACTERS = 16_384
MAX_REFERENCE_LENGTH = 12
MAX_CODE_ID_LENGTH = 40

_CODE_ID_ATTRIBUTES = ("i", "rid", "startRef", "id", "x")  # in order of precedence
_UNMARKED_ENCODINGS = {b"<\0": "utf-16-le", b"\0<": "utf-16-be"}
_ENCODING_DECLARATION = re.compile(rb"""<\?xml[^>]{0,100}?encoding\s*=\s*["']([\w.-]+)""")
_FORBIDDEN_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# References to control characters, surrogates, U+FFFE and U+FFFF.
_FORBIDDEN_REFERENCE = re.compile(
    r"&#(?i:x0{0,6}(?:[0-8bcef]|1[\da-f]|d[89a-f][\da-f]{2}|fff[ef])"
    r"|0{0,6}(?:[0-8]|1[124-9]|2\d|3[01]|6553[45]));"
)


def stream_elements(
    path: PathLike, tags: Collection[str]
) -> Iterator[tuple[Element, list[Element]]]:
    """Yield each element whose tag is in `tags`, with its ancestors. Tags lose their namespaces.

    Characters that XML forbids become `INVALID_CHARACTER`, so that one unit does not end the file.
    Expat fetches no entity, and refuses those that expand out of proportion.
    """
    ancestors: list[Element] = []
    try:
        with open_bytes(path) as file:
            for event, element in _iter_events(file):
                if event == "start":
                    element.tag = element.tag.rpartition("}")[2]
                    ancestors.append(element)
                    if len(ancestors) > MAX_DEPTH:
                        raise ValueError(f"elements are nested over {MAX_DEPTH} deep")
                    continue
                ancestors.pop()
                if element.tag in tags and ancestors:
                    yield element, ancestors
                    ancestors[-1].remove(element)
    except (ParseError, ValueError, LookupError) as error:
        raise TulkurError(
            f"{get_display_name(path)} is not valid XML: {error}. Export it again, as UTF-8."
        ) from None


def detect_xml_encoding(head: bytes) -> str:
    """Return the encoding of the XML document that starts with `head`."""
    if encoding := find_marked_encoding(head) or _UNMARKED_ENCODINGS.get(head[:2]):
        return encoding
    declaration = _ENCODING_DECLARATION.match(head)
    encoding = declaration[1].decode() if declaration else "utf-8"
    # A declaration that reads as ASCII is not UTF-16, whatever it says.
    return "utf-8" if encoding.lower().startswith("utf-16") else encoding


def _iter_events(file: IO[bytes]) -> Iterator[Any]:
    """Decode and parse `file` incrementally, and yield ("start" or "end", element) events."""
    encoding = detect_xml_encoding(cast(io.BufferedReader, file).peek(256))
    text = io.TextIOWrapper(file, encoding, errors="tulkur.mark", newline="")
    parser: XMLPullParser[Element] = XMLPullParser(("start", "end"))
    line_number = 1
    while chunk := text.read(CHUNK_CHARACTERS):
        for _ in range(MAX_REFERENCE_LENGTH):  # so that no chunk ends inside a reference
            tail = chunk[-MAX_REFERENCE_LENGTH:]
            if tail.rfind("&") > tail.rfind(";"):
                chunk += text.read(1)
        if (offset := chunk.find(UNDECODABLE)) >= 0:
            line_number += chunk.count("\n", 0, offset)
            raise ValueError(f"line {line_number} is not valid {encoding}")
        line_number += chunk.count("\n")
        chunk = _FORBIDDEN_CHARACTER.sub(INVALID_CHARACTER, chunk)
        parser.feed(_FORBIDDEN_REFERENCE.sub(INVALID_CHARACTER, chunk))
        yield from parser.read_events()
    parser.close()
    yield from parser.read_events()


def extract_segment_text(element: Element | None) -> str:
    """Return the text, with each inline code as a tag or placeholder that translation protects."""
    return "" if element is None else join_lines(_render_inline(element))


def _get_code_id(element: Element) -> str:
    """Return the alphanumeric characters of the attribute that identifies an inline code."""
    values = (element.get(attribute) for attribute in _CODE_ID_ATTRIBUTES)
    value = next(filter(None, values), "")
    return "".join(filter(str.isalnum, value))[:MAX_CODE_ID_LENGTH]


def _is_single_span(text: str) -> bool:
    """Return whether translation would protect all of `text` as one tag or placeholder."""
    return [(span.start, span.end) for span in find_spans(text)] == [(0, len(text))]


def _render_inline(element: Element) -> str:
    text = element.text or ""
    for child in element:
        code_id = _get_code_id(child)
        native_code = "".join(child.itertext()).strip()
        if child.tag in WRAPPING_CODES:
            text += f"<g{code_id}>{_render_inline(child)}</g{code_id}>"
        elif child.tag not in OPENING_CODES | CLOSING_CODES | STANDALONE_CODES:
            text += "" if child.get("mtype") == "x-sdl-deleted" else _render_inline(child)
        elif _is_single_span(native_code):
            text += native_code
        elif child.tag in STANDALONE_CODES:
            text += f"<x{code_id}/>"
        else:
            text += f"<g{code_id}>" if child.tag in OPENING_CODES else f"</g{code_id}>"
        text += child.tail or ""
    return text
