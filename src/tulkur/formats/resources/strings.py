"""Apple's .strings files, which are dictionaries in the OpenStep property list syntax."""

import re
from collections.abc import Sequence

from tulkur.formats.inline_markup import Part, join_parts
from tulkur.formats.resources.escapes import collect_spellings, escape_utf16, join_surrogates
from tulkur.formats.resources.tree import Node, ResourceFile, Span

_COMMENT = r"//[^\r\n]*+|/\*(?:[^*]++|\*(?!/))*+\*/"
_SPACING = rf"(?:\s++|{_COMMENT})*+"
_STRING = r""" "(?:[^"\\]++|\\.)*+" | '(?:[^'\\]++|\\.)*+' | [A-Za-z0-9_$/:.-]++ """
_ENTRY = re.compile(
    rf"(?P<key>{_STRING}) (?:{_SPACING} = {_SPACING} (?P<value>{_STRING}))? {_SPACING} ;",
    re.VERBOSE | re.DOTALL,
)
_GAP = re.compile(_SPACING)
_COMMENT_ABOVE = re.compile(
    rf"\s*?^[ \t]*+(?P<comment>{_COMMENT})[ \t]*+\r?\n[ \t]*+", re.MULTILINE
)
_ESCAPE = re.compile(r"\\(?:[Uu](?P<code>[0-9a-fA-F]{1,4})|(?P<octal>[0-7]{1,3})|.)", re.DOTALL)
_ESCAPED_CHARACTERS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_ESCAPES = {'"': '\\"', "\\": "\\\\"} | {v: f"\\{k}" for k, v in _ESCAPED_CHARACTERS.items()}


class StringsFile(ResourceFile):
    """Entries of the form `"key" = "value";`. In `"key";` the key is also the value."""

    NAME = "Apple strings"
    PRINTF_FLAG = "objc-format"
    TRAILING_COMMENT = re.compile(rf"(?:[ \t]*+(?:{_COMMENT}))?")

    def __init__(self, text: str) -> None:
        super().__init__(text)
        entries: list[Node] = []
        offset = 0
        while (gap := _GAP.match(text, offset)) and gap.end() < len(text):
            match = _ENTRY.match(text, gap.end())
            if not match:
                self.raise_syntax_error(gap.end(), 'expected "key" = "value";')
            key_span = Span(*match.span("key"))
            value_span = Span(key_span.end, key_span.end)
            if match["value"]:
                value_span = Span(*match.span("value"))
            # The comment directly above an entry describes it, and is merged along with it.
            comment = _COMMENT_ABOVE.fullmatch(text, *gap.span())
            span = Span(comment.start("comment") if comment else match.start(), match.end())
            value = _decode_string(match["value"] or match["key"])
            entries.append(Node(_decode_string(match["key"]), span, key_span, value_span, [value]))
            offset = match.end()
        span = Span(entries[0].span.start, offset) if entries else Span(len(text), len(text))
        self.root = Node("", span, span, span, children=entries)

    def format_value(self, node: Node, parts: Sequence[Part]) -> str:
        """Return a string in double quotes, with the escapes that the source value uses."""
        source = self.get_source(node.value_span)
        spellings = collect_spellings(
            (_decode_escape(match), match[0])
            for match in _ESCAPE.finditer(source)
            if len(match[0]) == (6 if match["code"] else 2) and not match["octal"]
        )
        value = join_parts(parts, str)
        literal = "".join(spellings.get(ord(char)) or _escape_character(char) for char in value)
        return f'"{literal}"' if source else f' = "{literal}"'

    def get_delimiter(self, container: Node, sibling: Node) -> str:
        """Return a blank line between entries that have comments, as Xcode writes them."""
        has_comment = sibling.span.start < sibling.key_span.start
        return (self.newline if has_comment else "") + super().get_delimiter(container, sibling)


def _decode_string(literal: str) -> str:
    if literal[0] not in "\"'":
        return literal
    return join_surrogates(_ESCAPE.sub(_decode_escape, literal[1:-1]))


def _decode_escape(match: re.Match[str]) -> str:
    if match["code"]:
        return chr(int(match["code"], 16))
    if match["octal"]:
        return chr(int(match["octal"], 8))
    return _ESCAPED_CHARACTERS.get(match[0][1], match[0][1])


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    is_unwritable = character < " " or "\ud800" <= character <= "\udfff"
    return escape_utf16(character, "\\U", "04X") if is_unwritable else character
