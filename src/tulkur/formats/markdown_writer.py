"""Writes translated parts as Markdown that parses back to the same text and codes."""

import re
import string
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from tulkur.formats.inline_markup import CodeRole, InlineCode, Part
from tulkur.formats.markdown_blocks import LEADING_COMMENTS, BlockType, Environment, parse_blocks
from tulkur.formats.markdown_inline import InlineContent, has_callout_title, parse_inline

_DELIMITER = re.compile(r"\*\*?|__?|~~|==|\^\^")
_SPACED_SCRIPT_CHARACTER = re.compile(r"(?=\w)[\x00-\u0dff]")
_LINE_END = InlineCode("\n", "line_break")
_SHORTCODE = re.compile(r":[\w+-]++(?=:)")
_TEMPLATE_DELIMITERS = ("{{", "{%", "{#")
_URL_END = re.compile(r"""[?!.,:;)'"]*+(?:\s|\Z)""")
# Python-Markdown has no backslash escape for these.
_CHARACTER_REFERENCES = {"<": "&lt;", "&": "&amp;", '"': "&quot;"} | {
    character: f"&#{ord(character)};" for character in "$:=?@^~/;"
}
# Characters that can be syntax anywhere, and those that can be syntax next to a code.
_SYNTAX = re.compile(
    r"""[\\`*\[\]|{}] | <(?![\s\d]) | &(?=\#?\w+;|\#?\w*\Z) | (?<![^\W_])_|_(?![^\W_])
    | [~^$] | =(?==) | \+(?=\+) | :(?=[\w+-]++:) | !\Z""",
    re.VERBOSE,
)
_AMBIGUOUS = re.compile(rf"{_SYNTAX.pattern} | \A[(:] | (?<!\w)[\#@]", re.VERBOSE)
_BLOCK_MARKER = re.compile(
    r"\A(?:\d++(?=[.)](?:\s|\Z))|(?=[-+:=]++(?:\s|\Z)|[#>]|[-=:!?/]{3}|;*+-++8<))"
)
# A block of each type, with a slot for its content.
_BLOCK_TEMPLATES: dict[BlockType, str] = {
    "paragraph": "{}",
    "heading": "# {}",
    "cell": "| {} |\n|-|",
    "title": '!!! note "{}"',
}


def write_inline(
    parts: Sequence[Part],
    source: InlineContent,
    block_type: BlockType,
    environment: Environment,
) -> str | None:
    """Return Markdown for `parts`, the translation of `source`, or None if there is none.

    Each candidate is parsed again, and the first that gives back `parts` is returned.
    """
    parts = _move_whitespace(parts)
    for index, part in enumerate(parts):
        # At the start of a line, Python-Markdown takes the issue number `#1` for a heading.
        if isinstance(part, InlineCode) and part.role == "word" and part.raw.startswith("#"):
            previous = parts[index - 1] if index else _LINE_END
            if isinstance(previous, InlineCode) and previous.raw.endswith("\n"):
                parts[index] = part.raw
    parts = _merge_text(parts)
    expected_blocks = _get_block_types("".join(source.raws), block_type)
    for candidate_parts, escapes_all in _generate_candidates(parts, source):
        content = _Escaper(source, block_type, escapes_all).join_parts(candidate_parts)
        if (
            _normalize(parse_inline(content, environment).parts) == _normalize(candidate_parts)
            and _get_block_types(content, block_type) == expected_blocks
        ):
            return content
    return None


def _generate_candidates(
    parts: list[Part], source: InlineContent
) -> Iterator[tuple[list[Part], bool]]:
    """Yield spellings of `parts`, closest to the source first, and whether to escape all."""
    # CommonMark accepts these spellings, but extensions of Python-Markdown misread them.
    if any(
        has_feature(parts) and not has_feature(source.parts)
        for has_feature in (_has_ambiguous_delimiter, has_callout_title)
    ):
        parts = [_respell_delimiter(part, as_html=True) for part in parts]
    if not _find_url_suffixes(parts) <= _find_url_suffixes(source.parts):
        parts = _separate_words(parts)
    yield parts, False
    yield parts, True
    parts = _separate_words(parts)
    # `_` does not work inside a word, and no delimiter works between a letter and punctuation.
    yield [_respell_delimiter(part, as_html=False) for part in parts], True
    yield [_respell_delimiter(part, as_html=True) for part in parts], True


def _has_ambiguous_delimiter(parts: Sequence[Part]) -> bool:
    """Return whether a delimiter is inside a word of a spaced script, or between punctuation."""
    characters = [" ", *(part if isinstance(part, str) else " " for part in parts), " "]
    for index, part in enumerate(parts):
        neighbors = [characters[index][-1], characters[index + 2][0]]
        if _is_delimiter(part, "open"):
            outer, inner = neighbors
        elif _is_delimiter(part, "close"):
            inner, outer = neighbors
        else:
            continue
        if _SPACED_SCRIPT_CHARACTER.match(outer):
            return True
        if outer in string.punctuation and inner in string.punctuation:
            return True
    return False


def _is_delimiter(part: Part, role: CodeRole) -> bool:
    return isinstance(part, InlineCode) and part.role == role and bool(_DELIMITER.match(part.raw))


def _respell_delimiter(part: Part, as_html: bool) -> Part:
    if isinstance(part, str) or not _DELIMITER.fullmatch(part.raw):
        return part
    if as_html:
        return part._replace(raw=f"<{part.name}>" if part.role == "open" else f"</{part.name}>")
    return part._replace(raw=part.raw.replace("_", "*"))


def _find_url_suffixes(parts: Sequence[Part]) -> set[str]:
    """Return each character after a bare URL that GitHub would add to the link."""
    return {
        (right if isinstance(right, str) else right.raw)[0]
        for left, right in pairwise(parts)
        if isinstance(left, InlineCode)
        and left.raw.startswith(("http", "www."))
        and not _ends_url(right)
    }


def _ends_url(following: Part) -> bool:
    if isinstance(following, str):
        return bool(_URL_END.match(following))
    return following.role == "close" or following.raw[0] in "< \n"


def _separate_words(parts: list[Part]) -> list[Part]:
    """Put a space between each `word` code and its neighbors, which could extend a URL."""
    result: list[Part] = []
    for index, part in enumerate(parts):
        result.append(part)
        if isinstance(part, str) or part.role != "word" or part.raw[0] in "`<{":
            continue
        previous = parts[index - 1] if index else " "
        following = parts[index + 1] if index + 1 < len(parts) else " "
        if isinstance(previous, str) and previous[-1].isalnum():
            result.insert(-1, " ")
        if not _ends_url(following):
            result.append(" ")
    return _merge_text(result)


def _merge_text(parts: Sequence[Part]) -> list[Part]:
    result: list[Part] = []
    for is_text, group in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        if is_text:
            result.append("".join(map(str, group)))
        else:
            result += group
    return result


def _move_whitespace(parts: Sequence[Part]) -> list[Part]:
    """Move whitespace out of emphasis, where it would turn the delimiters into text."""
    pieces: list[Part] = []
    for part in _merge_text(parts):
        if isinstance(part, str) and (core := part.strip()):
            pieces += filter(None, part.partition(core))
        else:
            pieces.append(part)

    def get_order(part: Part) -> int | None:
        if isinstance(part, str):
            return 1 if part.isspace() else None
        if part.role == "line_break":
            return 1
        if _is_delimiter(part, "close"):
            return 0
        return 2 if _is_delimiter(part, "open") else None

    result: list[Part] = []
    for is_fixed, group in groupby(pieces, lambda part: get_order(part) is None):
        run = list(group)
        delimiter_orders = [order for order in map(get_order, run) if order in (0, 2)]
        if not is_fixed and delimiter_orders == sorted(delimiter_orders):
            run.sort(key=lambda part: get_order(part) or 0)
        result += [part for previous, part in pairwise(["", *run]) if not previous == part == " "]
    return _merge_text(result)


class _Escaper:
    """Escapes the syntax characters in the text of one translated block.

    Unless `escapes_all` is set, a character that the source has as plain text stays plain,
    since it may be syntax of an extension that the parser does not know.
    """

    def __init__(self, source: InlineContent, block_type: BlockType, escapes_all: bool) -> None:
        self.block_type = block_type
        self.pattern = _AMBIGUOUS if escapes_all else _SYNTAX
        self.source_escapes = source.escapes
        self.plain_characters = (
            set() if escapes_all else source.literal_characters - source.escapes.keys()
        )
        source_text = "".join(source.raws)
        self.source_shortcodes = set(_SHORTCODE.findall(source_text))
        self.has_two_dollars = source_text.count("$") > 1
        # A character that the source always escapes, such as `&nbsp;`, keeps that spelling.
        self.spellings = {
            ord(character): raw
            for character, raw in source.escapes.items()
            if len(character) == 1
            and character != " "
            and not character.isalnum()
            and character not in source.literal_characters
        }
        if block_type == "title" and '"' not in source.literal_characters:
            self.spellings[ord('"')] = "&quot;"

    def join_parts(self, parts: Sequence[Part]) -> str:
        pieces = []
        is_line_start = True
        for part, following in pairwise([*parts, _LINE_END]):
            if isinstance(part, InlineCode):
                pieces.append(part.raw)
                is_line_start = part.raw.endswith("\n")
                continue
            is_line_end = (
                isinstance(following, InlineCode) and following.raw.lstrip(" ")[:1] == "\n"
            )
            text = part.rstrip(" \t") if is_line_end else part
            text = text.lstrip(" \t") if is_line_start else text
            pieces.append(self._escape_text(text, is_line_start, is_line_end))
        return "".join(pieces)

    def _escape_text(self, text: str, is_line_start: bool, is_line_end: bool) -> str:
        syntax_offsets = {match.start() for match in self.pattern.finditer(text)}
        offsets = {offset for offset in syntax_offsets if not self._is_plain(text, offset)}
        marker = _BLOCK_MARKER.match(text)
        if marker and is_line_start and self.block_type == "paragraph":
            offsets.add(marker.end())
        if text.endswith("#") and is_line_end and self.block_type == "heading":
            offsets.add(len(text) - 1)
        return "".join(
            self._escape_character(text, offset)
            if offset in offsets
            else self.spellings.get(ord(character), character)
            for offset, character in enumerate(text)
        )

    def _is_plain(self, text: str, offset: int) -> bool:
        """Return whether the syntax character at `offset` needs no escape."""
        if text.startswith((*_TEMPLATE_DELIMITERS, "[^"), offset):
            return False
        if shortcode := _SHORTCODE.match(text, offset):
            return shortcode[0] in self.source_shortcodes
        if text[offset] == "$" and self.has_two_dollars and text[offset - 1 : offset] != " ":
            return False  # it could end a formula
        return text[offset] in self.plain_characters

    def _escape_character(self, text: str, offset: int) -> str:
        if text.startswith(_TEMPLATE_DELIMITERS, offset):
            return "&#123;"  # a template engine ignores a backslash
        character = text[offset]
        escape = self.source_escapes.get(character) or _CHARACTER_REFERENCES.get(character)
        return escape or f"\\{character}"


def _normalize(parts: Sequence[Part]) -> list[Part]:
    """Return `parts` in a form that ignores whitespace."""
    result: list[Part] = []
    for part in parts:
        if isinstance(part, str):
            result.append("".join(part.split()))
        elif part.role != "line_break":
            result.append(part._replace(raw=part.raw.strip()))
    return _merge_text(result)


def _get_block_types(content: str, block_type: BlockType) -> list[tuple[str, int]]:
    """Return the type of each block that `content` forms, and how much text it loses."""
    content = LEADING_COMMENTS.sub("text ", content)
    tokens = parse_blocks(_BLOCK_TEMPLATES[block_type].format(content), {})
    expected_length = len(content.replace("\\|", "|") if block_type == "cell" else content)
    return [
        (token.type, expected_length - len(token.content) if token.type == "inline" else 0)
        for token in tokens
    ]
