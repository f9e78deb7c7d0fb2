"""YAML resource files, edited at the offsets of PyYAML's parser events. No object is built."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence

import yaml

from tulkur.formats.inline_markup import Part, join_parts
from tulkur.formats.resources.escapes import escape_utf16
from tulkur.formats.resources.nested import NestedFile
from tulkur.formats.resources.tree import MAX_DEPTH, MAX_INDENTATION, Node, PluralGroup, Span

MIN_FOLDING_WIDTH = 40
_STRING_TAG = "tag:yaml.org,2002:str"
_PROPERTIES = re.compile(r"(?:[&!][^\s,\]}]*+(?:\s++|#[^\r\n]*+)*+)*+")  # anchor and tag
_ANCHOR_BEFORE_VALUE = re.compile(r":\s++[&*]")
_NEWLINE = re.compile(r"\r\n?|\n")
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")
# Ruby's Psych reads more plain scalars as symbols, booleans and numbers than PyYAML does.
_AMBIGUOUS_PLAIN = re.compile(r":.*|[-+.]?\d[^ ]*|y|n|yes|no|on|off|true|false|null", re.IGNORECASE)
_PLAIN_IN_FLOW = "plain in flow"
_RESOLVER = yaml.resolver.Resolver()


class YamlFile(NestedFile):
    """Rails' locale files, with the language as the root key, and any other mapping of messages.

    The `style` of a string is its indicator, or empty if it is plain. That of a container is
    "flow" or empty, and that of an empty value is "null".
    """

    NAME = "YAML"
    PRINTF_FLAG = "ruby-format"
    TRAILING_COMMENT = re.compile(r"(?:[ \t]++#[^\r\n]*+)?")

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._anchors: set[str] = set()
        self._documents: list[Node] = []
        try:
            self._events = yaml.parse(text, yaml.SafeLoader)
            for event in self._events:
                if isinstance(event, yaml.DocumentStartEvent):
                    self._documents.append(self._parse_node(next(self._events), 0, False))
        except yaml.MarkedYAMLError as error:
            offset = error.problem_mark.index if error.problem_mark else 0
            self.raise_syntax_error(offset, str(error.problem))
        except yaml.reader.ReaderError as error:
            self.raise_syntax_error(error.position, f"character U+{error.character:04X}")
        except ValueError, OverflowError:
            self.raise_syntax_error(0, "an escape sequence is out of range")
        end = Span(len(text), len(text))
        if len(self._documents) > 1:
            span = Span(self._documents[0].span.start, self._documents[-1].span.end)
            self.root = Node("", span, end, span, children=self._documents, is_list=True)
        else:
            self.root = next(iter(self._documents), Node("", end, end, end, children=[]))
        self.apply_conventions()

    def list_documents(self) -> list[Node]:
        """Return the documents of the stream."""
        return self._documents

    def format_value(self, node: Node, parts: Sequence[Part]) -> str:
        """Return a scalar in the style of `node`, or in double quotes if that cannot hold it."""
        value = join_parts(parts, str)
        if node.style not in ("|", ">"):
            return _format_flow_scalar(value, node.style)
        header, *lines = _NEWLINE.split(self.get_source(node.value_span))
        block = _format_block_scalar(value, header, lines, node.text)
        if block is None:
            return _quote(value) + header.lstrip("|>+-123456789")  # keeps a comment
        return self.newline.join(block)

    def format_key(self, node: Node, key: str) -> str:
        """Return `key` in the quotes of the key that it replaces. Norwegian's `no` needs some."""
        first_character = self.text[node.key_span.start]
        return _format_flow_scalar(key, first_character if first_character in "'\"" else "")

    def iter_plural_groups(self) -> Iterator[PluralGroup]:
        """Yield the groups. Copying or removing a form with an anchor would break its aliases."""
        for group in super().iter_plural_groups():
            for node in group.forms.values():
                if _ANCHOR_BEFORE_VALUE.match(self.text, node.key_span.end):
                    group.is_fixed = True
            yield group

    def get_separator(self, container: Node) -> str:
        """Return a comma for a flow collection."""
        return "," if container.style == "flow" else ""

    def get_delimiter(self, container: Node, sibling: Node) -> str:
        """Also handle the first key of a list item, which shares its line with the dash."""
        if container.style == "flow" or self.get_indentation(sibling) is not None:
            return super().get_delimiter(container, sibling)
        start = sibling.span.start
        line = _NEWLINE.split(self.text[max(0, start - MAX_INDENTATION) : start])[-1]
        return self.newline + " " * len(line)

    def _parse_node(self, event: yaml.Event, depth: int, is_in_flow: bool) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark and event.end_mark
        span = Span(event.start_mark.index, event.end_mark.index)
        node = Node("", span, Span(span.start, span.start), span)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self.raise_syntax_error(span.start, f"the alias *{event.anchor} has no anchor")
            node.is_locked = True
            return node
        if event.anchor:
            self._anchors.add(event.anchor)
        if isinstance(event, yaml.ScalarEvent):
            self._read_scalar(node, event, is_in_flow)
        elif depth == MAX_DEPTH:
            self.raise_syntax_error(span.start, f"values are nested over {MAX_DEPTH} deep")
        else:
            assert isinstance(event, yaml.CollectionStartEvent)
            self._read_collection(node, event, depth + 1)
        return node

    def _read_scalar(self, node: Node, event: yaml.ScalarEvent, is_in_flow: bool) -> None:
        properties = _PROPERTIES.match(self.text, *node.span)
        assert properties
        end = node.span.end
        if event.style in ("|", ">"):  # without the line ends after its last line
            source = self.text[properties.end() : end]
            line_end = _NEWLINE.search(source, len(source.rstrip(" \r\n")))
            end = properties.end() + line_end.start() if line_end else end
        node.span = Span(node.span.start, end)
        node.value_span = Span(properties.end(), end)
        tag = event.tag
        if tag in (None, "!"):
            tag = _RESOLVER.resolve(yaml.ScalarNode, event.value, (not event.style, False))
        if tag == _STRING_TAG:
            node.parts = [event.value]
            node.style = event.style or (_PLAIN_IN_FLOW if is_in_flow else "")
        elif tag == "tag:yaml.org,2002:null":
            node.style = "null"

    def _read_collection(self, node: Node, event: yaml.CollectionStartEvent, depth: int) -> None:
        is_flow = bool(event.flow_style)
        node.is_list = isinstance(event, yaml.SequenceStartEvent)
        node.style = "flow" if is_flow else ""
        node.children = []
        end = node.span.start
        while not isinstance(next_event := next(self._events), yaml.CollectionEndEvent):
            child = self._parse_node(next_event, depth, is_flow)
            start = child.span.start
            if not node.is_list:
                key = child
                child = self._parse_node(next(self._events), depth, is_flow)
                child.key = key.text if key.parts else self.get_source(key.span)
                child.key_span = key.value_span
            elif not is_flow:
                child.key = str(len(node.children))
                start = self.text.rfind("-", end, max(start, end + 1))
            end = max(child.span.end, start)
            child.span = Span(start, end)
            node.children.append(child)
        assert next_event.end_mark
        node.span = Span(node.span.start, next_event.end_mark.index if is_flow else end)
        node.value_span = node.span


def _quote(value: str) -> str:
    literal = json.dumps(value, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda match: escape_utf16(match[0]), literal)


def _is_parsed_as(document: str, expected: object) -> bool:
    try:
        return bool(yaml.safe_load(document) == expected)
    except yaml.YAMLError, ValueError, RecursionError:
        return False


def _format_flow_scalar(value: str, style: str) -> str:
    if style == '"' or "\n" in value or _UNPRINTABLE.search(value):
        return _quote(value)
    scalar = "'" + value.replace("'", "''") + "'" if style == "'" else value
    if style != "'" and (_AMBIGUOUS_PLAIN.fullmatch(value) or value[:1] in "&*![{"):
        return _quote(value)
    template = "{{key: {}}}" if style == _PLAIN_IN_FLOW else "key: {}"
    return scalar if _is_parsed_as(template.format(scalar), {"key": value}) else _quote(value)


def _format_block_scalar(
    value: str, header: str, source_lines: list[str], source_value: str
) -> list[str] | None:
    """Return the header and lines of a block scalar, or None if that style cannot hold `value`."""
    content = value.rstrip("\n")
    if value[len(content) :] != source_value[len(source_value.rstrip("\n")) :]:
        return None  # the header and the blank lines that follow determine the final newlines
    first_line = next((line for line in source_lines if line.strip()), "")
    indentation = " " * (_count_leading_spaces(first_line) - _count_leading_spaces(source_value))
    lines = content.split("\n")
    if header.startswith(">"):
        width = max(MIN_FOLDING_WIDTH, max(map(len, source_lines), default=0) - len(indentation))
        is_wrapped = sum(map(bool, source_lines)) > sum(map(bool, source_value.split("\n")))
        lines = _fold_lines(lines, width if is_wrapped else len(content) + 1)
    document = f"key: {header[0]}1-\n" + "".join(f" {line}\n" for line in lines)
    has_indicator = bool(re.match(r"[|>][-+]?\d", header))
    if not indentation or (_count_leading_spaces(value) and not has_indicator):
        return None
    if not _is_parsed_as(document, {"key": content}):
        return None
    return [header, *(indentation + line if line else "" for line in lines)]


def _count_leading_spaces(text: str) -> int:
    """Return the indentation of the first line of `text` that is not empty."""
    text = text.lstrip("\n")
    return len(text) - len(text.lstrip(" "))


def _fold_lines(lines: list[str], width: int) -> list[str]:
    """Return the lines of a folded scalar, where a newline between paragraphs is a blank line."""
    folded_lines: list[str] = []
    follows_paragraph = False
    for line in lines:
        if not line or line[0] in " \t":
            folded_lines.append(line)
            follows_paragraph = follows_paragraph and not line
            continue
        if follows_paragraph:
            folded_lines.append("")
        wrapped = textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
        folded_lines += wrapped if " ".join(wrapped) == line else [line]
        follows_paragraph = True
    return folded_lines
