"""reStructuredText inline markup, as in the messages that Sphinx extracts.

docutils reports no source positions for inline nodes, so this module implements the inline
markup recognition rules of the specification. The tests compare it with docutils.
"""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from tulkur.formats.message_syntax.codes import SENTINEL, CodeTable, TranslateFn, split_padding

_DELIMITER = r"\s\-/:[[\p{Pd}\p{Po}\p{Pi}\p{Pf}]--\p{ASCII}]"
_BEFORE = rf"""[{_DELIMITER}'"<\p{{Ps}}]"""
_AFTER = rf"""[{_DELIMITER}'">\p{{Pe}}.,;!?\\\0]"""
_START = rf"(?:^|(?<={_BEFORE}))"
_END = rf"(?=\Z|{_AFTER})"
_NAME = r"[^\W_]{1,200}+(?:[-._+:][^\W_]{1,200}+){0,20}"


def _compile(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.VERSION1)


_START_STRING = _compile(
    rf"{_START}(?:(?P<start>\*\*|\*(?!\*)|``|_`|\|(?!\|))(?!\s)"
    rf"|(?:{_NAME}__?|(?P<footnote>\[(?:\#?{_NAME}|[#*])\]_)){_END}"
    rf"|(?::(?P<role>{_NAME}):)?(?P<start>`)(?![`\s]))"
)
_END_STRINGS = {
    "**": _compile(rf"(?<![\s\0])\*\*{_END}"),
    "*": _compile(rf"(?<![\s\0])\*{_END}"),
    "``": _compile(rf"(?<!\s)``{_END}"),
    "_`": _compile(rf"(?<![\s\0])`{_END}"),
    "|": _compile(rf"(?<![\s\0])\|_{{0,2}}{_END}"),
    "`": _compile(rf"(?<!(?<!\0)[\s\0])`(?::{_NAME}:)?_{{0,2}}{_END}"),
}
_IS_BEFORE = _compile(_BEFORE)
_IS_AFTER = _compile(_AFTER)
_QUOTE_PAIRS = {*"'' \"\" <> () [] {} ‘’ “” «» »« „“ ‚‘ （） 「」".split()}
_ESCAPE = regex.compile(r"\\(.?)", regex.DOTALL)
_SPECIAL_CHARACTER = regex.compile(r"[\\*`|<]|_(?![^\W_])")
_EXPLICIT_TARGET = regex.compile(r"(?<!\s)\s++<[^<>]++>\Z")
_IDENTIFIER = regex.compile(r"\A.\Z|[\d_=(\\]")
_PROSE_TITLE = regex.compile(r"[\p{L}-]++(?: [\p{L}-]++)++")
_LIST_MARKER = regex.compile(r"(?:[-+*•]|\(?(?:\d++|[a-zA-Z#]|[IVX]++)[.)])(?:\s++|\Z)")
_BLOCK_START = regex.compile(rf"{_LIST_MARKER.pattern}|(?:\||\.\.|:[^:`]++:)(?:\s|\Z)")
_TITLED_ROLES = {"any", "doc", "download", "numref", "ref", "term"}
_PROSE_ROLES = {"dfn", "emphasis", "strong"}
_LITERAL_ROLES = {"code", "command", "file", "kbd", "literal", "math", "regexp", "samp"}


class Markup(NamedTuple):
    """A span of inline reStructuredText markup."""

    start: int
    end: int
    opening: str
    """With its role. For markup that has no translatable content, the whole source text."""
    content: str = ""
    closing: str = ""
    is_terminated: bool = True


def find_markup(text: str) -> Iterator[Markup]:
    """Yield the inline markup of `text`, and any start-string that lacks its end-string."""
    # As in docutils, NUL stands for an escaping backslash.
    scanned = _ESCAPE.sub(lambda match: "\0" + match[1], text)
    unterminated: set[str] = set()  # A repeated search to the end would take quadratic time.
    index = 0
    while match := _START_STRING.search(scanned, index):
        index = match.end()
        start_string = match["start"]
        if not start_string:
            yield Markup(match.start(), index, text[match.start() : index])
            continue
        neighbors = scanned[match.start() - 1 : match.start()] + scanned[index : index + 1]
        is_quoted = neighbors in _QUOTE_PAIRS or index == len(text)
        if match.start() and is_quoted and not match["role"]:
            continue
        end = None
        if start_string not in unterminated:
            end = _END_STRINGS[start_string].search(scanned, index)
        if not end:
            unterminated.add(start_string)
        if not end or end.start() == index:
            yield Markup(match.start(), index, start_string, is_terminated=False)
            continue
        opening = text[match.start() : index]
        markup = Markup(match.start(), end.end(), opening, text[index : end.start()], end[0])
        yield _select_content(markup, match["role"] or "")
        index = end.end()


def _select_content(markup: Markup, role: str) -> Markup:
    """Narrow `markup.content` to its prose, which excludes targets and source code."""
    role = role.rpartition(":")[2]
    is_link = markup.opening == "`" and markup.closing in ("`_", "`__")
    target = _EXPLICIT_TARGET.search(markup.content)
    if target and (is_link or role) and role not in _LITERAL_ROLES:
        title = markup.content[: target.start()]
        if is_link or role in _TITLED_ROLES or _PROSE_TITLE.fullmatch(title):
            return markup._replace(content=title, closing=target[0] + markup.closing)
    elif role == "term" and markup.content[0] not in "!~":
        return markup._replace(closing=f" <{markup.content}>{markup.closing}")
    elif role in _PROSE_ROLES or markup.opening in ("*", "**"):
        is_identifier = " " not in markup.content and _IDENTIFIER.search(markup.content)
        if not is_identifier:
            return markup
    return Markup(markup.start, markup.end, markup.opening + markup.content + markup.closing)


def _list_markup(text: str) -> list[str]:
    return [text[markup.start : markup.end] for markup in find_markup(text) if markup.is_terminated]


def _count_errors(text: str) -> int:
    return sum(1 for markup in find_markup(text) if not markup.is_terminated)


def rewrite(text: str, codes: CodeTable, translate: TranslateFn) -> str:
    """Translate `text` so that it has the same markup, or else flag and return it."""
    leading, content, trailing = split_padding(text)
    if enumerator := _LIST_MARKER.match(content):
        leading += enumerator[0]
        content = content[enumerator.end() :]
    body = content.removesuffix("::")
    # "Example::" renders with one colon, and "Example ::" with none.
    has_colon = body != content and bool(body[-1:].strip())
    literal_marker = "::" if has_colon else content[len(body.rstrip()) :]
    body = body.rstrip()

    start = codes.next_code_point
    source, closings = _mask_markup(body, codes)
    source += ":" if has_colon else ""
    translation = translate(source)
    if translation == source:
        return text
    if has_colon:
        translation = translation.rstrip(" \xa0\u202f:：")
    elif translation.endswith("::"):
        translation = translation.rstrip(":") + ":"

    for candidate in (translation, _SPECIAL_CHARACTER.sub(r"\\\g<0>", translation)):
        pieces = [codes.unmask(piece, start) for piece in _split_markup(candidate, closings)]
        result = _join_pieces(pieces)
        if _BLOCK_START.match(result) and not _BLOCK_START.match(body):
            result = "\\" + result
        has_new_errors = _count_errors(result) > _count_errors(body)
        if _list_markup(result) == pieces[1::2] and not has_new_errors:
            return leading + result + literal_marker + trailing
    codes.flags.append("syntax")
    return text


def _mask_markup(text: str, codes: CodeTable) -> tuple[str, dict[str, str]]:
    """Return the masked text, and each markup's first sentinel with its closing one, if any."""

    def mask_escapes(prose: str) -> str:
        # An escaped space only delimits markup, and `_join_pieces` writes it where it is needed.
        return _ESCAPE.sub(lambda match: "" if match[1] == " " else codes.mask(match[0]), prose)

    pieces = []
    closings = {}
    offset = 0
    for markup in find_markup(text):
        if not markup.is_terminated:
            continue
        if markup.content:
            opening = codes.mask(markup.opening, "open", "rst")
            closing = codes.mask(markup.closing, "close", "rst")
        else:
            is_footnote = markup.opening.startswith("[")
            opening = codes.mask(markup.opening, "standalone" if is_footnote else "word")
            closing = ""
        prose = mask_escapes(text[offset : markup.start])
        pieces += [prose, opening, mask_escapes(markup.content), closing]
        closings[opening] = closing
        offset = markup.end
    return "".join(pieces) + mask_escapes(text[offset:]), closings


def _split_markup(text: str, closings: dict[str, str]) -> list[str]:
    """Split masked text into prose at even indices and markup at odd indices.

    Markup cannot nest, so markup that the model moved into a pair is put after that pair.
    """
    pieces = []
    offset = 0
    padding = ""
    for match in SENTINEL.finditer(text):
        if match.start() < offset or match[0] not in closings:
            continue
        prose = _add_padding(padding, text[offset : match.start()])
        closing = closings[match[0]]
        end = max(text.find(closing, match.end()), match.end())
        inner_pieces = _split_markup(text[match.end() : end], closings)
        leading, _, padding = split_padding(text[match.end() : end])
        if leading and not prose[-1:].isspace():
            prose += " "
        content = " ".join(filter(None, "".join(inner_pieces[::2]).split(" ")))
        pieces += [prose, match[0] + content + closing]
        for nested_markup in inner_pieces[1::2]:
            pieces += [" ", nested_markup]
        offset = end + len(closing)
    return [*pieces, _add_padding(padding, text[offset:])]


def _add_padding(padding: str, prose: str) -> str:
    return " " + prose if padding and prose[:1].isalnum() else prose


def _can_precede(character: str, markup: str) -> bool:
    is_quoted = character + markup.lstrip("*`|_")[:1] in _QUOTE_PAIRS
    return bool(_IS_BEFORE.match(character)) and not is_quoted


def _join_pieces(pieces: list[str]) -> str:
    """Join the result of `_split_markup`, with an escaped space where markup lacks a boundary."""
    last_index = len(pieces) - 1
    result = []
    for index, piece in enumerate(pieces):
        if index % 2 == 0 and (piece or 0 < index < last_index):
            needs_prefix = index > 0 and piece and not _IS_AFTER.match(piece[0])
            needs_suffix = index < last_index and not _can_precede(piece[-1:], pieces[index + 1])
            piece = ("\\ " if needs_prefix else "") + piece + ("\\ " if needs_suffix else "")
        result.append(piece)
    return "".join(result).strip(" ")
