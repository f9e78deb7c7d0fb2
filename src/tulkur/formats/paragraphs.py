"""Plain text that is wrapped over lines. Each paragraph is translated whole and wrapped again."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from rich.cells import cell_len

from tulkur.formats.inline_markup import DocumentContext, join_parts
from tulkur.utils.replacements import Replacement, apply_replacements

MIN_WRAP_WIDTH = 30
# A line shorter than this fraction of the longest one, with the next word, was ended on purpose.
_MIN_FILL_RATIO = 0.6
_BULLET = r"[-*+•◦‣–](?: \[[ xX]\])?"
_NUMBER = r"\d{1,3}(?:\.\d{1,3}){0,5}[.)]|\(?[a-z]\)|\(\d{1,3}\)|\[\d{1,3}\]"
_MARKER = f"(?:{_BULLET}|{_NUMBER})"
_LINE = re.compile(
    rf"(?P<indent>[ \t\f>]*+)(?P<marker>{_MARKER}[ \t]++(?=\S))?"
    r"(?P<text>[^\r\n]*+)(?P<end>\r\n?|\n|\Z)"
)
_UNSAFE_LINE_START = re.compile(rf"{_MARKER}$|>")
_CELL = re.compile(r"[^ \t]++(?: {1,2}+[^ \t]++)*+")  # a tab or three spaces separate columns
_SENTENCE_END = re.compile(r"[.!?:;…。！？][\"'”’»)]*+$")
_CJK = "\u2e80-\u9fff\uff00-\uffef"  # scripts that wrap without spaces
_CJK_CHARACTER = re.compile(f"[{_CJK}]")
_WORD = re.compile(rf"[ \t]*+(?:[{_CJK}][、。，．！？：；）」』ー]*+|[^ \t{_CJK}]++)")


class Line(NamedTuple):
    """A line of plain text, split into its layout and its text."""

    start: int
    indent: str
    """Leading whitespace and the ">" of quotations."""
    marker: str
    """The bullet or number of a list item, with the space after it."""
    text: str
    line_end: str

    @property
    def text_start(self) -> int:
        return self.start + len(self.indent) + len(self.marker)

    @property
    def text_end(self) -> int:
        return self.text_start + len(self.text)

    @property
    def width(self) -> int:
        return _measure_width(self.indent + self.marker + self.text)

    @property
    def ends_sentence(self) -> bool:
        return bool(_SENTENCE_END.search(self.text[-10:]))

    @property
    def is_prose(self) -> bool:
        """False for blank lines, rules, table rows and shell commands."""
        is_command = self.text.startswith("$ ")
        has_words = any(map(str.isalnum, self.text))
        return has_words and not is_command and bool(_CELL.fullmatch(self.text))


def parse_lines(text: str) -> Iterator[Line]:
    """Yield the lines of `text`, and an empty one for its end."""
    for match in _LINE.finditer(text):
        marker = match["marker"] or ""
        yield Line(match.start(), match["indent"], marker, match["text"].rstrip(), match["end"])


def rewrite(text: str, context: DocumentContext) -> str:
    """Return the text translated, with its indentation, list markers and quotation marks."""
    lines = list(parse_lines(text))
    paragraphs = list(_split_paragraphs(lines))
    widths = [_get_width(paragraph) for paragraph in paragraphs if len(paragraph) > 1]
    document_width = max(widths, default=0)
    newline = lines[0].line_end or "\n"
    vocabulary = set(re.findall(r"\w+", text.lower()))
    replacements: list[Replacement] = []
    for paragraph, following in zip(paragraphs, [*paragraphs[1:], None], strict=True):
        first = paragraph[0]
        if not first.is_prose:
            replacements += _translate_cells(first, context)
            continue
        parts = context.translate_parts([_unwrap_lines(paragraph, vocabulary)])
        if parts is None:
            continue
        translation = join_parts(parts, str)
        if following and _is_underline(following[0], paragraph):
            rule = following[0]
            new_rule = rule.text[0] * _measure_width(first.marker + translation)
            replacements.append((rule.text_start, rule.text_end, new_rule))
        elif len(paragraph) > 1:
            translation = _wrap_text(translation, paragraph, _get_width(paragraph), newline)
        elif first.width <= document_width:
            translation = _wrap_text(translation, paragraph, document_width, newline)
        replacements.append((first.text_start, paragraph[-1].text_end, translation))
    return apply_replacements(text, replacements)


def _measure_width(text: str) -> int:
    return cell_len(text.expandtabs())


def _get_width(lines: Sequence[Line]) -> int:
    return max(MIN_WRAP_WIDTH, *(line.width for line in lines))


def _split_paragraphs(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Yield the lines of each paragraph or list item. Any other line is yielded alone."""
    for (is_prose, _), group in groupby(
        lines, lambda line: (line.is_prose, line.indent.count(">"))
    ):
        block = list(group)
        if not is_prose:
            yield from ([line] for line in block)
            continue
        width = max(line.width for line in block)
        # Short lines that no sentence ends are an address, a signature or a list of names.
        is_wrapped = width >= MIN_WRAP_WIDTH or block[-1].ends_sentence
        paragraph = block[:1]
        for line in block[1:]:
            if _is_continuation(paragraph, line, width if is_wrapped else None):
                paragraph.append(line._replace(marker="", text=line.marker + line.text))
            else:
                yield paragraph
                paragraph = [line]
        yield paragraph


def _is_continuation(paragraph: Sequence[Line], line: Line, width: int | None) -> bool:
    previous = paragraph[-1]
    ends_sentence = previous.ends_sentence
    next_word = _WORD.match(line.marker or line.text)
    filled_width = previous.width + 1 + _measure_width(next_word[0] if next_word else "")
    is_full = width is not None and filled_width >= _MIN_FILL_RATIO * width
    if line.marker:  # wrapping can also put a number such as "12." at the start of a line
        is_number = line.marker[0].isdecimal() and not line.marker.startswith(("1.", "1)"))
        return is_number and is_full and not ends_sentence and not paragraph[0].marker
    if line.indent != previous.indent:
        is_outside_item = bool(previous.marker) and len(line.indent) < len(previous.indent)
        if len(paragraph) > 1 or is_outside_item or previous.text.endswith(":"):
            return False
        if previous.marker:
            return True
    return is_full or (line.text[0].islower() and not ends_sentence and width is not None)


def _unwrap_lines(paragraph: Sequence[Line], vocabulary: set[str]) -> str:
    """Join the lines. A final hyphen goes if the document has the word without it elsewhere."""
    pieces = [paragraph[0].text]
    for previous, line in pairwise(paragraph):
        stem = re.search(r"\b([^\W\d_]++)-$", previous.text[-100:])
        ending = re.match(r"[^\W\d_]+", line.text)
        if stem and ending:
            if (stem[1] + ending[0]).lower() in vocabulary:
                pieces[-1] = pieces[-1].removesuffix("-")
        elif not (_CJK_CHARACTER.match(previous.text[-1]) and _CJK_CHARACTER.match(line.text)):
            pieces.append(" ")
        pieces.append(line.text)
    return "".join(pieces)


def _wrap_text(text: str, paragraph: Sequence[Line], width: int, newline: str) -> str:
    """Wrap `text` with the indentation of `paragraph`. `textwrap` cannot wrap CJK text."""
    first = paragraph[0]
    indent = first.indent.replace("\f", "") + re.sub(r"\S", " ", first.marker)
    if len(paragraph) > 1:
        indent = paragraph[1].indent
    words: list[list[str]] = []
    for word in _WORD.findall(text):
        if words and _UNSAFE_LINE_START.match(word.lstrip()):
            words[-1].append(word)
        else:
            words.append([word])
    pieces: list[str] = []
    column = _measure_width(first.indent + first.marker)
    for word in map("".join, words):
        if pieces and column + _measure_width(word) > width:
            word = indent + word.lstrip(" \t")
            pieces.append(newline)
            column = 0
        pieces.append(word)
        column += _measure_width(word)
    return "".join(pieces)


def _is_underline(line: Line, paragraph: Sequence[Line]) -> bool:
    is_rule = len(line.text) > 2 and len(set(line.text)) == 1 and line.text[0] in "=-~^*#"
    return is_rule and len(paragraph) == 1 and line.width == paragraph[0].width


def _translate_cells(line: Line, context: DocumentContext) -> Iterator[Replacement]:
    if line.text.startswith("$ "):
        context.statistics.skipped += 1
        return
    for cell in _CELL.finditer(line.text):
        if parts := context.translate_parts([cell[0]]):
            offset = line.text_start
            yield offset + cell.start(), offset + cell.end(), join_parts(parts, str)
