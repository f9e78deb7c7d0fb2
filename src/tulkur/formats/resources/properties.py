"""Java's .properties files, as `java.util.Properties.load` reads them."""

import re
from collections.abc import Sequence
from typing import Self

from tulkur.formats.inline_markup import Part, join_parts
from tulkur.formats.resources.escapes import collect_spellings, escape_utf16, join_surrogates
from tulkur.formats.resources.tree import Node, ResourceFile, Span

_CONTINUATION = r"\\(?:\r\n?|\n)[ \t\f]*+"
_SPACING = rf"(?:[ \t\f]|{_CONTINUATION})*+"
_LINE = re.compile(
    rf"""[ \t\f\r\n]++ | [#!][^\r\n]*+ | {_CONTINUATION}
    | (?P<key>(?:[^\\=:\ \t\f\r\n]++|{_CONTINUATION}|\\.)*+) {_SPACING} [=:]? {_SPACING}
      (?P<value>(?:[^\\\r\n]++|{_CONTINUATION}|\\.?)*+)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(
    rf"{_CONTINUATION}|\\(?:u(?P<code>(?:(?:{_CONTINUATION})*+[0-9a-fA-F]){{4}})|(?P<character>.?))"
)
_ESCAPED_CHARACTERS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}
_ESCAPES = {"\\": "\\\\"} | {value: f"\\{name}" for name, value in _ESCAPED_CHARACTERS.items()}
_UPPERCASE_ESCAPE = re.compile(r"\\u[0-9]{0,3}[A-F]")
_ARGUMENT = re.compile(r"(?<![$#{])\{\d++[,}]")
_QUOTATION = re.compile(r"''|'[{}]++'")
_ELISION = re.compile(r"(?<=[^\W\d_])'(?=[^\W\d_{]|\{\d)")


class PropertiesFile(ResourceFile):
    """A resource bundle, whose messages may be patterns of `java.text.MessageFormat`."""

    NAME = "Java properties"
    PRINTF_FLAG = "java-printf-format"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        entries = [
            Node(
                self._decode(Span(*match.span("key"))),
                Span(*match.span()),
                Span(*match.span("key")),
                Span(*match.span("value")),
                parts=[self._decode(Span(*match.span("value")))],
            )
            for match in _LINE.finditer(text)
            if match["key"] is not None and match[0]
        ]
        span = Span(len(text), len(text))
        if entries:
            span = Span(entries[0].span.start, entries[-1].span.end)
        self.root = Node("", span, span, span, children=entries)
        # Escapes are right for every loader. Literal characters need the loader's encoding.
        self._is_ascii = all(self.get_source(entry.span).isascii() for entry in entries)
        self._digit_format = "04X" if _UPPERCASE_ESCAPE.search(text) else "04x"
        self._has_arguments = any(_ARGUMENT.search(entry.text) for entry in entries)

    def get_format_flags(self, node: Node) -> list[str]:
        """Return `java-format` for a message whose braces or apostrophes follow MessageFormat."""
        return ["java-format"] if _is_message_format(node.text) else super().get_format_flags(node)

    def format_value(self, node: Node, parts: Sequence[Part]) -> str:
        """Return an escaped value, with continuation lines if the source value has them."""
        value = join_parts(parts, str)
        if self._has_arguments and not _is_message_format(node.text):
            # U+2019 is right whether or not the application passes this through MessageFormat.
            value = _ELISION.sub("’", value)
        source = self.get_source(node.value_span)
        spellings = collect_spellings(
            (self._decode_escape(match, node.value_span.start), match[0])
            for match in _ESCAPE.finditer(source)
        )
        escaped = "".join(spellings.get(ord(char)) or self._escape(char) for char in value)
        if escaped.startswith((" ", "=", ":")):
            escaped = f"\\{escaped}"
        return _wrap_like_source(escaped, source)

    def adopt_conventions(self, existing: Self) -> None:
        """Escape non-ASCII characters unless `existing` has literal ones."""
        self._is_ascii = existing._is_ascii
        self._digit_format = existing._digit_format

    def _escape(self, character: str) -> str:
        if character in _ESCAPES:
            return _ESCAPES[character]
        is_unwritable = character < " " or "\ud800" <= character <= "\udfff"
        if is_unwritable or (self._is_ascii and not character.isascii()):
            return escape_utf16(character, digit_format=self._digit_format)
        return character

    def _decode(self, span: Span) -> str:
        source = self.get_source(span)
        return join_surrogates(
            _ESCAPE.sub(lambda match: self._decode_escape(match, span.start), source)
        )

    def _decode_escape(self, match: re.Match[str], base_offset: int) -> str:
        if match["code"]:
            return chr(int(re.sub(_CONTINUATION, "", match["code"]), 16))
        character = match["character"] or ""
        if character == "u":
            reason = "expected four hexadecimal digits after \\u"
            self.raise_syntax_error(base_offset + match.start(), reason)
        return _ESCAPED_CHARACTERS.get(character, character)


def _is_message_format(text: str) -> bool:
    """Return whether `text` has arguments or doubled apostrophes, and no single apostrophe."""
    has_syntax = "''" in text or _ARGUMENT.search(text)
    return bool(has_syntax) and "'" not in _QUOTATION.sub("", text)


def _wrap_like_source(escaped: str, source: str) -> str:
    """Break `escaped` after spaces, at the width of the continuation lines of `source`."""
    continuation = re.search(_CONTINUATION, source)
    if not continuation:
        return escaped
    width = max(map(len, re.split(_CONTINUATION, source)))
    lines = [""]
    for word in re.split(r"(?<=[^\\] )(?=[^ ])", escaped):
        if lines[-1] and len(lines[-1]) + len(word) > width:
            lines.append("")
        lines[-1] += word
    return continuation[0].join(lines)
