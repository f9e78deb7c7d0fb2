"""Masks the syntax of a message, one private-use character (a sentinel) for each code.

A message can nest several syntaxes, such as a printf directive in an HTML attribute in an ICU
branch. Each layer masks its own syntax, passes the string to the next layer, and unmasks the
result, so no parser has to know the syntax of the others.
"""

import re
from collections.abc import Callable

from tulkur.formats.inline_markup import CodeRole, InlineCode, Part

TranslateFn = Callable[[str], str]
SENTINEL_RANGE = "\U000f0000-\U0010ffff"
SENTINEL = re.compile(f"[{SENTINEL_RANGE}]")
_FIRST_CODE_POINT = 0xF0000
_LAST_CODE_POINT = 0x10FFFF


class MessageSyntaxError(Exception):
    """A message is malformed or exceeds a limit. It is left untranslated and flagged."""


class CodeTable:
    """The masked codes of one message, and the flags that its layers raise."""

    def __init__(self, message: str) -> None:
        self.flags: list[str] = []
        self.boundaries: set[str] = set()
        """Sentinels that separate texts to translate independently, and so never move."""
        self.next_code_point = _FIRST_CODE_POINT
        """A layer passes the value that this had on entry to `unmask` or `split`."""
        self._codes: dict[str, InlineCode] = {}
        self._reserved = set(SENTINEL.findall(message))

    def mask(self, raw: str, role: CodeRole = "word", name: str = "") -> str:
        """Return a new sentinel for a code, whose `raw` may contain earlier sentinels."""
        while self.next_code_point <= _LAST_CODE_POINT:
            sentinel = chr(self.next_code_point)
            self.next_code_point += 1
            if sentinel not in self._reserved:
                self._codes[sentinel] = InlineCode(raw, role, name)
                return sentinel
        raise MessageSyntaxError(f"message has more than {len(self._codes)} codes")

    def mask_code(self, code: InlineCode) -> str:
        """Return a sentinel character that stands for `code`."""
        return self.mask(code.raw, code.role, code.name)

    def mask_boundary(self, raw: str) -> str:
        """Return a sentinel for `raw` that separates independently translated texts."""
        sentinel = self.mask(raw, "standalone")
        self.boundaries.add(sentinel)
        return sentinel

    def get_code(self, sentinel: str) -> InlineCode:
        """Return the inline code that `sentinel` stands for."""
        return self._codes[sentinel]

    def find_sentinels(self, text: str, start: int = 0) -> list[re.Match[str]]:
        """Return the sentinels in `text` whose code point is at least `start`."""
        matches = SENTINEL.finditer(text)
        return [match for match in matches if match[0] in self._codes and ord(match[0]) >= start]

    def unmask(self, text: str, start: int = 0) -> str:
        """Recursively replace the sentinels whose code point is at least `start`."""

        def get_raw(match: re.Match[str]) -> str:
            if match[0] not in self._codes or ord(match[0]) < start:
                return match[0]
            return self.unmask(self._codes[match[0]].raw, start)

        return SENTINEL.sub(get_raw, text)

    def split(self, text: str, codes: dict[str, InlineCode]) -> list[Part]:
        """Return `text` as parts, with the sentinels that are keys of `codes` replaced."""
        parts: list[Part] = []
        offset = 0
        for match in self.find_sentinels(text):
            if match[0] in codes:
                parts += [text[offset : match.start()], codes[match[0]]]
                offset = match.end()
        return [part for part in (*parts, text[offset:]) if part]


def split_padding(text: str) -> tuple[str, str, str]:
    """Return the leading whitespace, the content and the trailing whitespace of `text`."""
    content = text.strip()
    start = len(text) - len(text.lstrip())
    return text[:start], content, text[start + len(content) :]
