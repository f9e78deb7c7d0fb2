"""JSON resource files. Comments and trailing commas are accepted.

The standard library decodes the strings. It gives no source offsets, so the structure is parsed
here.
"""

import json
import re
from collections.abc import Sequence
from typing import Self

from tulkur.formats.inline_markup import Part, join_parts
from tulkur.formats.resources.escapes import collect_spellings, escape_utf16
from tulkur.formats.resources.nested import NestedFile
from tulkur.formats.resources.tree import MAX_DEPTH, Node, Span

_WHITESPACE = re.compile(r"(?:[ \t\r\n]++|//[^\r\n]*+|/\*.*?\*/)*+", re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_LITERAL = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?")
_ESCAPE = re.compile(r"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|u....|.)")
_NON_ASCII_ESCAPE = re.compile(r"(?<!\\)\\u(?!00[0-7])")
_REQUIRES_ESCAPE = re.compile(r'["\\\0-\x1f\ud800-\udfff]')


class JsonFile(NestedFile):
    """Nested or flat keys, i18next, FormatJS, Chrome's messages.json and Flutter's ARB."""

    NAME = "JSON"
    PRINTF_FLAG = "javascript-format"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._offset = 0
        self._is_ascii = text.isascii() and bool(_NON_ASCII_ESCAPE.search(text))
        self._skip_whitespace()
        self.root = self._parse_value("", Span(self._offset, self._offset), 0)
        if self._skip_whitespace():
            self.raise_syntax_error(self._offset, "expected the end of the file")
        self.apply_conventions()

    def format_value(self, node: Node, parts: Sequence[Part]) -> str:
        """Return a string literal with the escapes that the source value uses."""
        escapes = _ESCAPE.findall(self.get_source(node.value_span))
        spellings = collect_spellings((json.loads(f'"{raw}"'), raw) for raw in escapes)
        pieces = [
            spellings.get(ord(character)) or self._escape_character(character)
            for character in join_parts(parts, str)
        ]
        return f'"{"".join(pieces)}"'

    def format_key(self, node: Node, key: str) -> str:
        """Return `key` as a string literal."""
        return json.dumps(key)

    def get_separator(self, container: Node) -> str:
        """Return a comma."""
        return ","

    def adopt_conventions(self, existing: Self) -> None:
        """Escape non-ASCII characters if `existing` does."""
        self._is_ascii = existing._is_ascii

    def _escape_character(self, character: str) -> str:
        if _REQUIRES_ESCAPE.match(character):
            return json.dumps(character)[1:-1]
        return escape_utf16(character) if self._is_ascii and not character.isascii() else character

    def _skip_whitespace(self) -> str:
        """Advance to the next token, and return its first character or "" at the end."""
        match = _WHITESPACE.match(self.text, self._offset)
        assert match
        self._offset = match.end()
        return self.text[self._offset : self._offset + 1]

    def _consume(self, character: str) -> bool:
        if self._skip_whitespace() != character:
            return False
        self._offset += 1
        return True

    def _parse_string(self) -> str:
        match = _STRING.match(self.text, self._offset)
        if not match:
            self.raise_syntax_error(self._offset, "expected a string in double quotes")
        try:
            value: str = json.loads(match[0])
        except json.JSONDecodeError as error:
            self.raise_syntax_error(self._offset + error.pos, error.msg.removesuffix(" at").lower())
        self._offset = match.end()
        return value

    def _parse_value(self, key: str, key_span: Span, depth: int) -> Node:
        character = self._skip_whitespace()
        start = self._offset
        node = Node(key, key_span, key_span, key_span, is_list=character == "[")
        if character == '"':
            node.parts = [self._parse_string()]
        elif character in ("{", "["):
            if depth == MAX_DEPTH:
                self.raise_syntax_error(start, f"values are nested over {MAX_DEPTH} deep")
            self._offset += 1
            node.children = self._parse_members("]" if node.is_list else "}", depth + 1)
        elif match := _LITERAL.match(self.text, start):
            self._offset = match.end()
            node.style = match[0]
        else:
            self.raise_syntax_error(start, "expected a value")
        node.span = Span(key_span.start, self._offset)
        node.value_span = Span(start, self._offset)
        return node

    def _parse_members(self, closing_bracket: str, depth: int) -> list[Node]:
        members: list[Node] = []
        while not self._consume(closing_bracket):
            start = self._offset
            key = self._parse_string() if closing_bracket == "}" else str(len(members))
            key_span = Span(start, self._offset)
            if closing_bracket == "}" and not self._consume(":"):
                self.raise_syntax_error(self._offset, f"expected a colon after the key {key!r}")
            members.append(self._parse_value(key, key_span, depth))
            if not self._consume(",") and self._skip_whitespace() != closing_bracket:
                self.raise_syntax_error(self._offset, f"expected a comma or {closing_bracket}")
        return members
