"""An XML tree with source offsets, and an editor that leaves all other characters unchanged."""

import re
from typing import NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from tulkur.errors import TulkurError
from tulkur.formats.xml import MAX_DEPTH
from tulkur.utils.replacements import Replacement, apply_replacements

_TAG = re.compile(r"""<(?:[^>"']++|"[^"]*+"|'[^']*+')*+>""")
_TAG_NAME = re.compile(r"<([^\s/>]+)")
_ATTRIBUTE = re.compile(r"""(\s++)([^\s=]++)\s*+=\s*+("[^"]*+"|'[^']*+')""")
_INVALID_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_MAX_INDENTATION = 200


class ElementSpan(NamedTuple):
    """The character offsets of an element, and of the content between its tags."""

    start: int
    inner_start: int
    inner_end: int
    end: int


class XmlTree:
    """Element tags lose their prefixes. Entity declarations are refused: they could hold markup."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.spans: dict[Element, ElementSpan] = {}
        self.parents: dict[Element, Element] = {}
        self.comments: list[tuple[int, str]] = []
        """The offset and markup of each comment."""
        self._data = text.encode(errors="surrogatepass")
        self._byte_offset = 0
        self._offset = 0
        self._open_elements: list[tuple[Element, int]] = []
        self._builder = TreeBuilder()
        self._parser = expat.ParserCreate("utf-8")
        self._parser.StartElementHandler = self._start_element
        self._parser.EndElementHandler = self._end_element
        self._parser.CharacterDataHandler = self._builder.data
        self._parser.CommentHandler = self._add_comment
        self._parser.EntityDeclHandler = lambda *_: self._refuse("entities are not expanded")
        try:
            self._parser.Parse(self._data, True)
        except expat.ExpatError as error:
            raise TulkurError(f"not valid XML: {error}") from None
        self.root = self._builder.close()

    def get_markup(self, element: Element) -> str:
        """Return the source text of `element`, including its tags."""
        return self.text[self.spans[element].start : self.spans[element].end]

    def get_content(self, element: Element) -> str:
        """Return the source text between the tags of `element`."""
        return self.text[self.spans[element].inner_start : self.spans[element].inner_end]

    def get_tags(self, element: Element) -> tuple[str, str]:
        """Return the start and end tags, also of an element that is written as `<a/>`."""
        span = self.spans[element]
        start_tag = self.text[span.start : span.inner_start]
        if span.inner_start < span.end:
            return start_tag, self.text[span.inner_end : span.end]
        return f"{start_tag[:-2].rstrip()}>", f"</{self._get_qualified_name(element)}>"

    def get_prefix(self, element: Element) -> str:
        """Return the element's namespace prefix with its colon, or an empty string."""
        prefix, colon, _ = self._get_qualified_name(element).rpartition(":")
        return prefix + colon

    def get_indentation(self, element: Element) -> str:
        """Return the line end and indentation before the element, if it starts a line."""
        start = self.spans[element].start
        match = re.search(
            r"(\r\n?|\n)[ \t]*\Z", self.text[max(0, start - _MAX_INDENTATION) : start]
        )
        return match[0] if match else ""

    def get_ancestors(self, element: Element) -> list[Element]:
        """Return the element and its ancestors, innermost first."""
        ancestors = [element]
        while ancestors[-1] in self.parents:
            ancestors.append(self.parents[ancestors[-1]])
        return ancestors

    def get_inherited(self, element: Element, name: str) -> str | None:
        """Return an attribute of the element, or of the nearest ancestor that has it."""
        return next((e.get(name) for e in self.get_ancestors(element) if name in e.attrib), None)

    def _get_qualified_name(self, element: Element) -> str:
        match = _TAG_NAME.match(self.text, self.spans[element].start)
        assert match
        return match[1]

    def _resolve_tag(self, name: str, attributes: dict[str, str]) -> str:
        """Return the `tag` of the element that starts with the qualified `name`."""
        return name.rpartition(":")[2]

    def _get_offset(self) -> int:
        byte_offset = self._parser.CurrentByteIndex
        self._offset += len(self._data[self._byte_offset : byte_offset].decode())
        self._byte_offset = byte_offset
        return self._offset

    def _find_tag_end(self, offset: int) -> int:
        match = _TAG.match(self.text, offset)
        assert match
        return match.end()

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        element = self._builder.start(self._resolve_tag(name, attributes), attributes)
        if self._open_elements:
            self.parents[element], _ = self._open_elements[-1]
        self._open_elements.append((element, self._get_offset()))
        if len(self._open_elements) > MAX_DEPTH:
            self._refuse(f"elements are nested over {MAX_DEPTH} deep")

    def _end_element(self, name: str) -> None:
        element, start = self._open_elements.pop()
        self._builder.end(element.tag)
        inner_start = self._find_tag_end(start)
        if self.text[inner_start - 2] == "/":
            self.spans[element] = ElementSpan(start, inner_start, inner_start, inner_start)
        else:
            inner_end = self._get_offset()
            end = self._find_tag_end(inner_end)
            self.spans[element] = ElementSpan(start, inner_start, inner_end, end)

    def _add_comment(self, content: str) -> None:
        self.comments.append((self._get_offset(), f"<!--{content}-->"))

    def _refuse(self, reason: str) -> NoReturn:
        raise TulkurError(f"line {self._parser.CurrentLineNumber}: {reason}")


class XmlEditor:
    """Collects edits to a tree. An element that is replaced must have no other edit inside it."""

    def __init__(self, tree: XmlTree) -> None:
        self.tree = tree
        self._replacements: list[Replacement] = []
        self._attributes: dict[Element, dict[str, str | None]] = {}
        self._new_contents: dict[Element, list[str]] = {}  # of elements written as `<a/>`

    def set_attribute(self, element: Element, name: str, value: str | None) -> None:
        """Set an attribute, or remove it if `value` is None."""
        if name in self._attributes.get(element, ()) or element.get(name) != value:
            self._attributes.setdefault(element, {})[name] = value

    def set_content(self, element: Element, markup: str) -> None:
        """Replace everything between the tags of `element` with `markup`."""
        span = self.tree.spans[element]
        self._edit_content(element, span.inner_start, span.inner_end, markup)

    def prepend_child(self, element: Element, markup: str) -> None:
        """Insert `markup` at the start of `element`, indented like its first child."""
        offset = self.tree.spans[element].inner_start
        indentation = self.tree.get_indentation(element[0]) if len(element) else ""
        self._edit_content(element, offset, offset, indentation + markup)

    def append_child(self, element: Element, markup: str) -> None:
        """Insert `markup` after the last child of `element`, or else before its end tag."""
        if len(element):
            self.insert_after(element[-1], markup)
        else:
            offset = self.tree.spans[element].inner_end
            self._edit_content(element, offset, offset, markup)

    def insert_after(self, element: Element, markup: str) -> None:
        """Insert `markup` after `element`, with the same indentation."""
        offset = self.tree.spans[element].end
        self._replacements.append((offset, offset, self.tree.get_indentation(element) + markup))

    def insert_before(self, element: Element, markup: str) -> None:
        """Insert `markup` before `element`, with the same indentation."""
        offset = self.tree.spans[element].start
        self._replacements.append((offset, offset, markup + self.tree.get_indentation(element)))

    def replace(self, element: Element, markup: str) -> None:
        """Replace `element`, including its tags, with `markup`."""
        span = self.tree.spans[element]
        self._replacements.append((span.start, span.end, markup))

    def remove(self, element: Element) -> None:
        """Delete `element` and its indentation."""
        span = self.tree.spans[element]
        start = span.start - len(self.tree.get_indentation(element))
        self._replacements.append((start, span.end, ""))

    def render(self, element: Element | None = None) -> str:
        """Return the edited document, or only `element` if all edits lie inside it."""
        replacements = list(self._replacements)
        for edited_element in self._attributes | self._new_contents:
            span = self.tree.spans[edited_element]
            markup = self.tree.text[span.start : span.inner_start]
            if edited_element in self._new_contents:
                start_tag, end_tag = self.tree.get_tags(edited_element)
                markup = "".join([start_tag, *self._new_contents[edited_element], end_tag])
            markup = set_attributes(markup, self._attributes.get(edited_element, {}))
            replacements.append((span.start, span.inner_start, markup))
        if element is None:
            return apply_replacements(self.tree.text, replacements)
        offset = self.tree.spans[element].start
        shifted = [(start - offset, end - offset, markup) for start, end, markup in replacements]
        return apply_replacements(self.tree.get_markup(element), shifted)

    def _edit_content(self, element: Element, start: int, end: int, markup: str) -> None:
        span = self.tree.spans[element]
        if span.inner_start == span.end:
            self._new_contents.setdefault(element, []).append(markup)
        else:
            self._replacements.append((start, end, markup))


def escape_text(text: str) -> str:
    """Return `text` as character data, without the characters that XML cannot hold."""
    return escape(_INVALID_CHARACTER.sub("", text), {"\r": "&#13;"})


def set_attributes(markup: str, values: dict[str, str | None]) -> str:
    """Set or remove attributes of the start tag that `markup` begins with."""
    name_match = _TAG_NAME.match(markup)
    assert name_match
    pending_values = dict(values)
    pieces = [name_match[0]]
    offset = name_match.end()
    while match := _ATTRIBUTE.match(markup, offset):
        space, name, _ = match.groups()
        if name not in pending_values:
            pieces.append(match[0])
        elif (value := pending_values.pop(name)) is not None:
            pieces.append(f"{space}{name}={quoteattr(value)}")
        offset = match.end()
    pieces += [f" {name}={quoteattr(v)}" for name, v in pending_values.items() if v is not None]
    return "".join(pieces) + markup[offset:]
