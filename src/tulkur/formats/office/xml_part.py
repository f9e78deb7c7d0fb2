"""An XML part of a package: namespace-aware tags, and edits that may nest."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple
from xml.etree.ElementTree import Element

from tulkur.errors import TulkurError
from tulkur.formats.xml import detect_xml_encoding
from tulkur.formats.xml_tree import XmlTree, set_attributes

# Transitional and Strict documents have different namespace names for the same elements.
_NAMESPACE_ROOT = re.compile(
    r"http://(schemas\.openxmlformats\.org|purl\.oclc\.org/ooxml|schemas\.microsoft\.com/office)"
    r"|/2006"
)
_STANDARD_PREFIXES = {
    "/wordprocessingml/main": "w",
    "/presentationml/main": "p",
    "/drawingml/main": "a",
    "/drawingml/chart": "c",
    "/drawingml/picture": "pic",
    "/drawingml/wordprocessingDrawing": "wp",
    "/drawing/2014/chartex": "cx",
    "/drawing/2008/diagram": "dsp",
    "/markup-compatibility": "mc",
    "/officeDocument/math": "m",
    "/word/2010/wordml": "w14",
    "/word/2012/wordml": "w15",
    "urn:schemas-microsoft-com:vml": "v",
}


class _Scope(NamedTuple):
    """The namespace declarations of one element, and the tags resolved inside that element."""

    namespaces: dict[str, str]
    parent: _Scope | None
    tags: dict[str, str]


class XmlPart(XmlTree):
    """Tags have the standard's prefix, such as `w:p`, or none if the namespace is another.

    `get_markup` includes the edits made so far, so edit an element before its ancestors.
    Iterating over `spans` gives that order.
    """

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.namespaces: dict[str, str] = {}
        """The namespace name that the part uses for each standard prefix."""
        self._scopes = [_Scope({}, None, {})]  # one for each open element, after the document's
        self._new_markups: dict[Element, str] = {}
        self._new_attributes: dict[Element, dict[str, str | None]] = {}
        self._edited_elements: set[Element] = set()  # with their ancestors
        self._encoding = detect_xml_encoding(data[:256])
        try:
            super().__init__(data.decode(self._encoding))
        except (TulkurError, UnicodeError, LookupError) as error:
            raise TulkurError(f"the part {name}: {error}") from None

    @property
    def is_edited(self) -> bool:
        return bool(self._edited_elements)

    def get_markup(self, element: Element) -> str:
        """Return the source text of `element`, with the edits to it and its descendants."""
        if element in self._new_markups:
            return self._new_markups[element]
        span = self.spans[element]
        if element not in self._edited_elements:
            return self.text[span.start : span.end]
        pieces = [self._apply_attributes(element, self.text[span.start : span.inner_start])]
        offset = span.inner_start
        for child in element:
            if child in self._edited_elements:
                pieces += [self.text[offset : self.spans[child].start], self.get_markup(child)]
                offset = self.spans[child].end
        return "".join([*pieces, self.text[offset : span.end]])

    def get_tags(self, element: Element) -> tuple[str, str]:
        """Return the start tag with its edited attributes, and the end tag."""
        start_tag, end_tag = super().get_tags(element)
        return self._apply_attributes(element, start_tag), end_tag

    def set_attribute(self, element: Element, local_name: str, value: str) -> None:
        """Set an attribute. One that `element` does not have yet gets no prefix."""
        name = _find_attribute_name(element, local_name) or local_name
        self._new_attributes.setdefault(element, {})[name] = value
        self._mark_edited(element)

    def set_content(self, element: Element, markup: str) -> None:
        """Replace everything between the tags of `element` with `markup`."""
        start_tag, end_tag = self.get_tags(element)
        self._new_markups[element] = start_tag + markup + end_tag
        self._mark_edited(element)

    def create_word_element(
        self, parent: Element, local_name: str, attributes: Mapping[str, str]
    ) -> str:
        """Return an empty WordprocessingML element for use inside `parent`."""
        prefix = self.get_prefix(parent)
        values: dict[str, str | None] = {
            f"{prefix or 'w:'}{name}": value for name, value in attributes.items()
        }
        if values and not prefix:  # the default namespace does not apply to attributes
            values["xmlns:w"] = self.namespaces["w"]
        return set_attributes(f"<{prefix}{local_name}/>", values)

    def serialize(self) -> bytes:
        """Return the edited part in its original encoding."""
        span = self.spans[self.root]
        text = self.text[: span.start] + self.get_markup(self.root) + self.text[span.end :]
        return text.encode(self._encoding, "xmlcharrefreplace")

    def _apply_attributes(self, element: Element, start_tag: str) -> str:
        values = self._new_attributes.get(element)
        return set_attributes(start_tag, values) if values else start_tag

    def _mark_edited(self, element: Element | None) -> None:
        while element is not None and element not in self._edited_elements:
            self._edited_elements.add(element)
            element = self.parents.get(element)

    def _resolve_tag(self, name: str, attributes: dict[str, str]) -> str:
        del self._scopes[len(self._open_elements) + 1 :]
        scope = self._scopes[-1]
        if attributes and "xmlns" in "".join(attributes):
            scope = _Scope(attributes, scope, {})
        self._scopes.append(scope)
        if name not in scope.tags:
            prefix, _, local_name = name.rpartition(":")
            namespace = _find_namespace(scope, f"xmlns:{prefix}" if prefix else "xmlns")
            scope.tags[name] = local_name
            if standard_prefix := _get_standard_prefix(namespace):
                scope.tags[name] = f"{standard_prefix}:{local_name}"
                self.namespaces[standard_prefix] = namespace
        return scope.tags[name]


def _find_namespace(scope: _Scope | None, declaration_name: str) -> str:
    while scope and declaration_name not in scope.namespaces:
        scope = scope.parent
    return scope.namespaces[declaration_name] if scope else ""


@lru_cache(256)
def _get_standard_prefix(namespace: str) -> str | None:
    return _STANDARD_PREFIXES.get(_NAMESPACE_ROOT.sub("", namespace))


def get_local_name(name: str) -> str:
    """Return a tag or an attribute name without its prefix."""
    return name.rpartition(":")[2]


def _find_attribute_name(element: Element, local_name: str) -> str | None:
    names = (name for name in element.attrib if not name.startswith("xmlns"))
    return next((name for name in names if get_local_name(name) == local_name), None)


def get_attribute(element: Element | None, local_name: str) -> str:
    """Return the value of an attribute with any prefix, or "" if it or `element` is missing."""
    if element is None:
        return ""
    return element.get(_find_attribute_name(element, local_name) or "", "")


def get_attributes(element: Element | None) -> dict[str, str]:
    """Return the attributes of `element` by local name, without namespace declarations."""
    items = () if element is None else element.items()
    return {get_local_name(name): value for name, value in items if not name.startswith("xmlns")}


def find_child(element: Element | None, *tags: str) -> Element | None:
    """Return the first child with `tags[0]`, its first child with `tags[1]`, and so on."""
    for tag in tags:
        children = () if element is None else element
        element = next((child for child in children if child.tag == tag), None)
    return element


def is_enabled(toggle: Element | None) -> bool:
    """Return whether an on/off property, such as `<w:b/>`, is present and on."""
    return toggle is not None and get_attribute(toggle, "val") not in ("0", "false", "off")
