"""Apple's .stringsdict files: XML property lists with the plural forms of format strings."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from tulkur.formats.inline_markup import Part, join_parts
from tulkur.formats.message_syntax.variants import PLURAL_CATEGORIES
from tulkur.formats.resources.tree import Node, PluralGroup, Span
from tulkur.formats.resources.xml_file import XmlFile
from tulkur.formats.xml_tree import escape_text

_RULE_KEY = "NSStringFormatSpecTypeKey"
_METADATA_KEYS = {_RULE_KEY, "NSStringFormatValueTypeKey"}


class StringsdictFile(XmlFile):
    """Nested dictionaries, whose strings are all text except for the types of the variables."""

    NAME = "Apple stringsdict files"
    ROOT_NAME = "plist"
    PRINTF_FLAG = "objc-format"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        if [element.tag for element in self.tree.root] != ["dict"]:
            self.raise_syntax_error(self.tree.spans[self.tree.root].start, "expected one <dict>")
        self.root = self._parse_value("", self.tree.root[0])

    def format_value(self, node: Node, parts: Sequence[Part]) -> str:
        """Return `parts` as character data."""
        return join_parts(parts, escape_text)

    def iter_plural_groups(self) -> Iterator[PluralGroup]:
        """Yield the variables that have a plural rule."""
        for node in self.root.iter_descendants():
            members = node.index_children()
            is_plural = _RULE_KEY in members and members[_RULE_KEY].text == "NSStringPluralRuleType"
            if is_plural and "other" in members:
                forms = {key: form for key, form in members.items() if key in PLURAL_CATEGORIES}
                yield PluralGroup(node, forms)

    def _parse_value(self, key: str, element: Element) -> Node:
        node = self.create_node(key, element)
        if element.tag == "string":
            node.parts = [element.text or ""]
        elif element.tag == "dict":
            keys = element[::2]
            if len(element) % 2 or any(key_element.tag != "key" for key_element in keys):
                self.raise_syntax_error(node.span.start, "expected a <key> before each value")
            node.children = list(map(self._parse_member, keys, element[1::2], strict=True))
        return node

    def _parse_member(self, key_element: Element, value_element: Element) -> Node:
        node = self._parse_value(key_element.text or "", value_element)
        key_span = self.tree.spans[key_element]
        node.span = Span(key_span.start, node.span.end)
        node.key_span = Span(key_span.inner_start, key_span.inner_end)
        node.is_locked = node.key in _METADATA_KEYS
        return node
