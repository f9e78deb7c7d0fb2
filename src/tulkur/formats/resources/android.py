"""Android's string resources, with the quoting rules of aapt2."""

import html
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element

from tulkur.formats.inline_markup import InlineCode, Part, join_parts
from tulkur.formats.message_syntax.variants import PLURAL_CATEGORIES
from tulkur.formats.resources.escapes import collect_spellings, escape_utf16, join_surrogates
from tulkur.formats.resources.tree import Node, PluralGroup, Span
from tulkur.formats.resources.xml_file import XmlFile
from tulkur.formats.xml_tree import XmlEditor, XmlTree
from tulkur.text.languages import Language
from tulkur.utils.replacements import Replacement

_XML_TOKEN = re.compile(r"<!\[CDATA\[(?P<cdata>.*?)\]\]>|<!--.*?-->|<\?.*?\?>|[^<]++", re.DOTALL)
_CDATA_SECTION = re.compile(r"<!\[CDATA\[(?P<content>(?:[^\]]++|\](?!\]>))*+)\]\]>")
_XML_ENTITY = re.compile(r"&#?\w++;")
_TOKEN = re.compile(r'\\u[0-9a-fA-F]{4}|\\.?|"|[ \t\r\n]++|[^\\" \t\r\n]++', re.DOTALL)
_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}|\\[^&]")
_ESCAPED_CHARACTERS = {"n": "\n", "t": "\t"}
_ESCAPES = {"\n": "\\n", "\t": "\\t", "\\": "\\\\", '"': '\\"', "'": "\\'"}
_UNWRITABLE = re.compile("[\0-\x1f\ud800-\udfff\ufffe\uffff]")
_UNNUMBERED_DIRECTIVE = re.compile(r"%(?![%n]|\d++\$|\Z)")
_TOOLS_LOCALE = re.compile(r"""\stools:locale\s*+=\s*+["']([^"']*+)""")
_QUOTE = InlineCode('"', "standalone")
_XML_WHITESPACE = " \t\r\n"


class AndroidFile(XmlFile):
    """The elements `string`, `string-array` and `plurals`. Other resources stay as they are.

    The `style` of a string has the words "cdata" and "quoted" for what encloses all of it, and
    "unformatted" for `formatted="false"`.
    """

    NAME = "Android string resources"
    ROOT_NAME = "resources"
    PRINTF_FLAG = "java-printf-format"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._plural_groups: list[PluralGroup] = []
        self.root = self.create_node("", self.tree.root)
        self.root.children = list(map(self._parse_resource, self.tree.root))

    def format_value(self, node: Node, parts: Sequence[Part]) -> str | None:
        """Return the content of the element, or None if aapt2 would reject its percent signs."""
        max_count = max(1, _count_unnumbered_directives(node.text))
        count = _count_unnumbered_directives(join_parts(parts, str))
        if count > max_count and "unformatted" not in node.style:
            return None
        source = self.get_source(node.value_span)
        escapes = [(_decode_escape(raw), raw) for raw in _ESCAPE.findall(source)]
        spellings = {ord(character): escape for character, escape in _ESCAPES.items()}
        is_quoted = "quoted" in node.style and all(isinstance(part, str) for part in parts)
        if is_quoted:
            del spellings[ord("'")]
        spellings |= collect_spellings(escapes)
        entities = {ord("&"): "&amp;", ord("<"): "&lt;"}
        entities |= collect_spellings((html.unescape(e), e) for e in _XML_ENTITY.findall(source))

        def escape_text(text: str) -> str:
            text = _UNWRITABLE.sub(lambda match: escape_utf16(match[0]), text.translate(spellings))
            if not is_quoted:  # aapt2 would collapse the spaces
                text = re.sub("(?<= ) ", r"\\u0020", text)
            if "cdata" in node.style:
                return text.replace("]]>", "]]]]><![CDATA[>")
            return text.translate(entities).replace("]]>", "]]&gt;")

        content = join_parts(_merge_text(parts), escape_text)
        if "quoted" in node.style:
            content = f'"{content}"'
        elif "cdata" not in node.style:
            content = re.sub(r"\A | \Z", r"\\u0020", content)
        if content.lstrip().startswith(("@", "?")):
            content = f"\\{content.lstrip()}"
        return f"<![CDATA[{content}]]>" if "cdata" in node.style else content

    def iter_plural_groups(self) -> Iterator[PluralGroup]:
        """Yield the `plurals` elements."""
        return iter(self._plural_groups)

    def build_language_replacements(
        self, source_language: Language | None, target_language: Language | None, code: str | None
    ) -> list[Replacement]:
        """Return the edit to `tools:locale`, which tells Android Lint the file's language."""
        match = _TOOLS_LOCALE.search(self.text, *self.root.key_span)
        return [(*match.span(1), target_language.base)] if match and target_language else []

    def complete_output(self, text: str) -> str:
        """Also copy the namespace declarations that merged elements need."""
        declarations = {
            name: value
            for name, value in self.tree.root.attrib.items()
            if name.startswith("xmlns:") and re.search(rf"[<\s]{re.escape(name[6:])}:\w", text)
        }
        if declarations:
            editor = XmlEditor(XmlTree(text))
            for name, value in declarations.items():
                if name not in editor.tree.root.attrib:
                    editor.set_attribute(editor.tree.root, name, value)
            text = editor.render()
        return super().complete_output(text)

    def _parse_resource(self, element: Element) -> Node:
        resource_type = element.get("type", "") if element.tag == "item" else element.tag
        key = f"{resource_type}/{element.get('product', 'default')}/{element.get('name')}"
        if resource_type == "string":
            node = self._parse_string(key, element)
        else:
            node = self.create_node(key, element)
        if resource_type in ("string-array", "plurals"):
            node.is_list = resource_type == "string-array"
            node.children = [
                self._parse_string(item.get("quantity", str(index)), item)
                for index, item in enumerate(element.findall("item"))
            ]
        is_marked = "false" in (element.get("translatable"), self.tree.root.get("translatable"))
        node.is_locked = node.is_locked or is_marked or node.parts is node.children is None
        forms = {key: n for key, n in node.index_children().items() if key in PLURAL_CATEGORIES}
        if "other" in forms and not node.is_locked:
            self._plural_groups.append(PluralGroup(node, forms, has_explicit_zero=False))
        return node

    def _parse_string(self, key: str, element: Element) -> Node:
        node = self.create_node(key, element)
        content = self.get_source(node.value_span)
        start = node.value_span.end - len(content.lstrip(_XML_WHITESPACE))
        source = content.strip(_XML_WHITESPACE)
        if (len(source) - len(source.rstrip("\\"))) % 2:  # an escaped space
            source = self.text[start : node.value_span.end][: len(source) + 1]
        node.value_span = Span(start, start + len(source))
        parts = list(self._iter_xml_parts(element, node.value_span))
        if parts and isinstance(parts[0], str) and parts[0].startswith(("@", "?")):
            node.is_locked = True  # a reference to another resource
        node.parts = _decode_parts(parts)
        styles = []
        if _CDATA_SECTION.fullmatch(source):
            styles.append("cdata")
        if node.parts.count(_QUOTE) == 2 and node.parts[0] == node.parts[-1] == _QUOTE:
            styles.append("quoted")
            node.parts = node.parts[1:-1]
        if (
            element.get("formatted") == "false"
            or element.get("quantity")
            or not element.get("name")
        ):
            styles.append("unformatted")  # aapt2 checks the directives of single strings only
        node.style = " ".join(styles)
        return node

    def _iter_xml_parts(self, element: Element, span: Span) -> Iterator[Part]:
        """Yield the character data in `span`, and the markup inside `element` as codes."""
        offset = span.start
        for child in element:
            child_span = self.tree.spans[child]
            yield from _iter_character_data(self.text[offset : child_span.start])
            offset = child_span.end
            if child.tag == "g":  # xliff:g marks text that must not be translated
                yield InlineCode(self.tree.get_markup(child), "word")
            elif child_span.inner_start == child_span.end:
                yield InlineCode(self.tree.get_markup(child), "standalone")
            else:
                start_tag, end_tag = self.tree.get_tags(child)
                inner_span = Span(child_span.inner_start, child_span.inner_end)
                yield InlineCode(start_tag, "open", child.tag)
                yield from self._iter_xml_parts(child, inner_span)
                yield InlineCode(end_tag, "close", child.tag)
        yield from _iter_character_data(self.text[offset : span.end])


def _iter_character_data(source: str) -> Iterator[Part]:
    for match in _XML_TOKEN.finditer(source):
        if match["cdata"] is not None:
            yield match["cdata"]
        elif match[0].startswith("<"):
            yield InlineCode(match[0], "standalone")
        else:
            yield html.unescape(match[0])


def _decode_escape(escape: str) -> str:
    if len(escape) == len("\\uXXXX"):
        return chr(int(escape[2:], 16))
    return _ESCAPED_CHARACTERS.get(escape[1:], escape[1:])


def _decode_parts(parts: Sequence[Part]) -> list[Part]:
    """Resolve escapes, and collapse whitespace outside double quotes, which become codes."""
    decoded_parts: list[Part] = []
    is_in_quotes = False
    for part in _merge_text(parts):
        if isinstance(part, InlineCode):
            decoded_parts.append(part)
            is_in_quotes = is_in_quotes and part.role == "word"  # a styling tag ends a quotation
            continue
        for token in _TOKEN.findall(part):
            if token == '"':
                is_in_quotes = not is_in_quotes
                decoded_parts.append(_QUOTE)
            elif token.startswith("\\"):
                decoded_parts.append(_decode_escape(token))
            elif token[0] in _XML_WHITESPACE:
                decoded_parts.append(token.replace("\r\n", "\n") if is_in_quotes else " ")
            else:
                decoded_parts.append(token)
    merged_parts = _merge_text(decoded_parts)
    return [join_surrogates(part) if isinstance(part, str) else part for part in merged_parts]


def _merge_text(parts: Sequence[Part]) -> list[Part]:
    """Return `parts` with adjacent strings joined."""
    merged_parts: list[Part] = []
    for is_text, group in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        run = list(group)
        merged_parts += [join_parts(run, str)] if is_text else run
    return merged_parts


def _count_unnumbered_directives(text: str) -> int:
    return len(_UNNUMBERED_DIRECTIVE.findall(text.replace("%%", "")))
