"""The tree of keys and values that each resource format parses its files into."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, NoReturn, Self

from tulkur.errors import TulkurError
from tulkur.formats.inline_markup import Part, join_parts
from tulkur.text.languages import Language
from tulkur.utils.replacements import Replacement

MAX_DEPTH = 100
MAX_INDENTATION = 1000
_NEWLINE = re.compile(r"\r\n?|\n")


class Span(NamedTuple):
    """Character offsets in a file."""

    start: int
    end: int


@dataclass(eq=False, slots=True)
class Node:
    """A member of a resource file: a string, a container, or another value such as a number."""

    key: str
    span: Span
    """The whole member, including its key."""
    key_span: Span
    value_span: Span
    parts: list[Part] | None = None
    """The decoded value of a string."""
    children: list[Node] | None = None
    is_list: bool = False
    """Whether only their positions identify the children, so that they are merged as a whole."""
    is_locked: bool = False
    """Metadata, or marked as not translatable. It is not added to an existing output."""
    style: str = ""
    """How the value is written, in the terms of its format."""

    @property
    def text(self) -> str:
        """The value of a string, with its inline codes as the file spells them."""
        return join_parts(self.parts or (), str)

    def index_children(self) -> dict[str, Node]:
        """Return the children by key. Of duplicates the last one wins, as in the native parsers."""
        return {child.key: child for child in self.children or ()}

    def iter_descendants(self) -> Iterator[Node]:
        """Yield this node and all nodes below it in file order, without locked subtrees."""
        pending = [self]
        while pending:
            node = pending.pop()
            if not node.is_locked:
                yield node
                pending += reversed(node.children or ())


@dataclass
class PluralGroup:
    """Sibling nodes that hold the plural forms of one message."""

    container: Node
    forms: dict[str, Node] = field(default_factory=dict)
    """By CLDR category, in file order."""
    is_ordinal: bool = False
    has_explicit_zero: bool = True
    """Whether the runtime selects `zero` for the number 0 in every language."""
    is_fixed: bool = False
    """Whether forms cannot be added or removed."""


class ResourceFile(ABC):
    """A parsed file. The constructor of a subclass raises `TulkurError` for invalid syntax."""

    NAME: ClassVar[str]
    PRINTF_FLAG: ClassVar[str]
    """The gettext flag for the printf dialect of the format's usual runtime."""
    TRAILING_COMMENT: ClassVar[re.Pattern[str]] = re.compile("")
    """Matches at the end of a member, and extends over a comment on the same line."""
    INDENTED_LINE: ClassVar[str] = r"[^\r\n]"
    """A pattern for the start of a line inside a member whose indentation may be changed."""
    root: Node

    def __init__(self, text: str) -> None:
        self.text = text
        first_newline = _NEWLINE.search(text)
        self.newline = first_newline[0] if first_newline else "\n"

    @abstractmethod
    def format_value(self, node: Node, parts: Sequence[Part]) -> str | None:
        """Return the replacement for `node.value_span`, or None if the file cannot hold `parts`."""

    def get_format_flags(self, node: Node) -> list[str]:
        """Return gettext's flags for the format directives in the value of `node`."""
        return [self.PRINTF_FLAG] if has_printf_directive(node.text) else []

    def iter_plural_groups(self) -> Iterable[PluralGroup]:
        """Yield the messages whose plural forms are separate nodes."""
        return ()

    def get_separator(self, container: Node) -> str:
        """Return the punctuation between two children of `container`."""
        return ""

    def get_declared_language(self) -> str | None:
        """Return the language code that the file declares for itself."""
        return None

    def build_language_replacements(
        self, source_language: Language | None, target_language: Language | None, code: str | None
    ) -> list[Replacement]:
        """Return the edits that declare `target_language`, spelled as `code` if that is set."""
        return []

    def adopt_conventions(self, existing: Self) -> None:
        """Make `format_value` escape characters as the file that its results are merged into."""
        return

    def complete_output(self, text: str) -> str:
        """Return the output `text` with the declarations that its new content requires."""
        return text

    def get_source(self, span: Span) -> str:
        """Return the characters of the file in `span`."""
        return self.text[span.start : span.end]

    def get_indentation(self, node: Node) -> str | None:
        """Return the whitespace before `node`, or None if it is not the first on its line."""
        start = node.span.start
        index = start
        while index > max(0, start - MAX_INDENTATION) and self.text[index - 1] in " \t":
            index -= 1
        return self.text[index:start] if index == 0 or self.text[index - 1] in "\r\n" else None

    def get_delimiter(self, container: Node, sibling: Node) -> str:
        """Return the text to put between `sibling` and a new member of `container`."""
        indentation = self.get_indentation(sibling)
        spacing = " " if indentation is None else self.newline + indentation
        return self.get_separator(container) + spacing

    def raise_syntax_error(self, offset: int, reason: str) -> NoReturn:
        """Raise `TulkurError` with the number of the line that `offset` is in."""
        line_number = len(_NEWLINE.findall(self.text, 0, offset)) + 1
        raise TulkurError(f"line {line_number}: not valid {self.NAME}: {reason}")


# "50% off" and "100%" are prose, so the space flag is excluded.
_PRINTF_DIRECTIVE = re.compile(
    r"%(?:%|\d++\$|#@|(?<![\w%]%)[-+#0,]?\d*+(?:\.\d++)?(?:ll?|h|z|q)?[sdfiux@](?![a-z]{2}|\w*+%\B))"
)


def has_printf_directive(text: str) -> bool:
    """Return whether `text` is clearly a printf format string."""
    return "%" in text and bool(_PRINTF_DIRECTIVE.search(text))
