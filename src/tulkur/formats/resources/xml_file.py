"""What the XML resource formats share."""

import re
from typing import ClassVar
from xml.etree.ElementTree import Element

from tulkur.errors import UnsupportedFormatError
from tulkur.formats.resources.tree import Node, ResourceFile, Span
from tulkur.formats.xml_tree import XmlTree

_OTHER_ENCODING = re.compile(r"""\A(<\?xml[^>]*?encoding\s*=\s*["'])(?!(?i:utf-8))[^"']+""")
_ROOT_NAME = re.compile(r"(?:\s++|<\?.*?\?>|<!--.*?-->)*+<(?:!DOCTYPE\s++)?([\w:.-]++)", re.DOTALL)


class XmlFile(ResourceFile):
    """A resource file whose root element is `ROOT_NAME`."""

    ROOT_NAME: ClassVar[str]
    TRAILING_COMMENT = re.compile(r"(?:[ \t]*+<!--.*?-->)?", re.DOTALL)
    INDENTED_LINE = r"[ \t]*+<"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        match = _ROOT_NAME.match(text)
        if match and match[1] != self.ROOT_NAME:
            raise UnsupportedFormatError(
                f"its root element is <{match[1]}>, expected <{self.ROOT_NAME}> as in {self.NAME}. "
                "Other XML is not supported; convert it to XLIFF or PO."
            )
        self.tree = XmlTree(text)

    def complete_output(self, text: str) -> str:
        """Declare the output's encoding, which is UTF-8."""
        return _OTHER_ENCODING.sub(r"\1UTF-8", text)

    def create_node(self, key: str, element: Element) -> Node:
        """Return a node without a value, whose `key_span` is the start tag of `element`."""
        start, inner_start, inner_end, end = self.tree.spans[element]
        return Node(key, Span(start, end), Span(start, inner_start), Span(inner_start, inner_end))
