"""Converts a run of text and inline markup to one line for the model, and back."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from tulkur.formats.output_history import OutputHistory
from tulkur.formats.plural_counts import find_count_token, restore_count_token
from tulkur.text.languages import Language

CodeRole = Literal["open", "close", "standalone", "word", "line_break"]
EscapeFn = Callable[[str], str]
# A line that starts with a letter cannot be mistaken for a list item.
_BREAK_AT_SPACE = re.compile(r" (?=[^\W\d_]|$)")
_BREAK_WITHOUT_SPACE = re.compile(r"(?<=[^\x00-\u0dff])(?=[^\W\x00-\u0dff])")
_WHITESPACE = re.compile(r"[ \t\r\n]+")


class InlineCode(NamedTuple):
    """Markup inside a sentence, as the file spells it.

    A `word` stands for a word of the sentence, such as a variable. A `line_break` is a space to
    the model and returns near its source position; one with a `name` always returns.
    """

    raw: str
    role: CodeRole
    name: str = ""  # equal for an opening code and its closing code


Part = str | InlineCode


class MemoryEntry(Protocol):
    """A `MemoryMatch`."""

    @property
    def source(self) -> str: ...
    @property
    def target(self) -> str: ...
    @property
    def match_rate(self) -> int: ...
    @property
    def path(self) -> str: ...


class MarkupLine(str):
    """A line of a document, in which some words are placeholders.

    A translation memory may have those words as the file spells them, as it has `--help`.
    """

    words_by_placeholder: dict[str, str]


class LineTranslation(NamedTuple):
    """One translated line, with the flags of the checks that it failed."""

    text: str
    flags: tuple[str, ...] = ()
    origin: str = "model"
    confidence: float = 1.0
    match_rate: int | None = None
    matches: Sequence[MemoryEntry] = ()


@dataclass
class DocumentStatistics:
    """Counts of a document's units: paragraphs, cues, messages or segments."""

    translated: int = 0
    kept: int = 0
    """Units whose existing translation was left unchanged."""
    kept_for_review: int = 0
    """The kept units that are fuzzy or marked as needing review."""
    skipped: int = 0
    """Units that are locked, marked as not translatable, or cannot be parsed."""
    flagged: int = 0
    """Translated units that need review."""
    dropped: int = 0
    """Existing translations that were replaced because they are in another language."""

    def describe(self) -> str:
        """Return the counts as one line."""
        kept = f"{self.kept} kept"
        if self.kept_for_review:
            kept += f" ({self.kept_for_review} of them fuzzy or awaiting review)"
        line = (
            f"{self.translated} translated, {kept}, {self.skipped} skipped, {self.flagged} flagged"
        )
        if self.dropped:
            line += f"; translations in another language dropped: {self.dropped}"
        return line


@dataclass
class Unit:
    """The outcome of one unit. A format adds to `flags` what its own checks find."""

    flags: list[str] = field(default_factory=list)
    is_translated: bool = False
    translations: list[LineTranslation] = field(default_factory=list)
    """Those of its lines. A message with plural forms has several."""


@dataclass
class DocumentContext:
    """The argument of a format's `rewrite`, which runs twice and must have no side effects.

    The first pass collects the lines to translate, with `translate_line` returning its argument.
    The second pass receives their translations, and must request the same lines.
    """

    translate_line: Callable[[str], LineTranslation]
    source_language: Language | None = None
    target_language: Language | None = None
    retranslate: bool = False
    review: bool = False
    review_below: float | None = None
    existing_output: str | None = None
    """The text of the catalog or resource file that the result will replace, to merge into it."""
    output_history: OutputHistory | None = None
    statistics: DocumentStatistics = field(default_factory=DocumentStatistics)
    flagged_lines: list[tuple[str, tuple[str, ...]]] = field(default_factory=list)
    """The source text and the flags of each flagged unit."""
    _sample_number: int | None = None
    _unit: Unit | None = None
    _unit_text: str = ""

    def is_for_another_language(self, declared_language: str | None) -> bool:
        """Return whether a file's declared target language differs from the requested one."""
        if not declared_language or not self.target_language:
            return False
        return not self.target_language.matches(declared_language)

    @contextmanager
    def open_unit(self) -> Iterator[Unit]:
        """Count all translations inside the block as one unit. Nested blocks share the unit."""
        if self._unit is not None:
            yield self._unit
            return
        unit = Unit()
        self._unit = unit
        self._unit_text = ""
        try:
            yield unit
        finally:
            self._unit = None
        if unit.is_translated or unit.flags:
            self.statistics.translated += 1
        if unit.flags:
            self.statistics.flagged += 1
            self.flagged_lines.append((self._unit_text, tuple(dict.fromkeys(unit.flags))))

    @contextmanager
    def use_sample_number(self, number: int | None) -> Iterator[None]:
        """Translate the lines inside the block with `number` as the value of their count."""
        previous_number = self._sample_number
        self._sample_number = number
        try:
            yield
        finally:
            self._sample_number = previous_number

    def _translate_line_with_count(self, line: MarkupLine) -> LineTranslation:
        """Return the translation with the sample number, or else the one with the placeholder."""
        translation = self.translate_line(line)
        number = self._sample_number
        if number is None:
            return translation
        token = find_count_token(line, line.words_by_placeholder, number)
        if not token:
            return translation
        numbered = self.translate_line(line.replace(token, str(number)))
        text = restore_count_token(numbered.text, number, token)
        is_worse = len(numbered.flags) > len(translation.flags) or translation.origin == "memory"
        return translation if text is None or is_worse else numbered._replace(text=text)

    def translate_parts(self, parts: Sequence[Part]) -> list[Part] | None:
        """Return the translation with each code once and well nested, or None if unchanged."""
        text = "".join(part for part in parts if isinstance(part, str))
        if not any(map(str.isalpha, text)):
            return None
        stem = "z"
        while re.search(rf"[</{{]{stem}\d", text):
            stem += "z" * len(stem)
        tokens = list(_serialize_parts(parts, stem))
        codes = {
            token: part
            for token, part in zip(tokens, parts, strict=True)
            if isinstance(part, InlineCode) and part.role != "line_break"
        }
        line = MarkupLine("".join(tokens))
        line.words_by_placeholder = {
            token: code.raw for token, code in codes.items() if code.role == "word"
        }
        translation = self._translate_line_with_count(line)
        with self.open_unit() as unit:
            self._unit_text = self._unit_text or join_parts(parts, str)
            unit.is_translated = True
            unit.flags += translation.flags
            unit.translations.append(translation)
            if not translation.flags and translation.confidence < (self.review_below or 0):
                unit.flags.append("low_confidence")
            if translation.text == line:
                return None
            pieces = re.split(rf"(</?{stem}\d+/?>|\{{{stem}\d+\}})", translation.text)
            if sorted(token for token in pieces[1::2] if token in codes) != sorted(codes):
                unit.flags.append("placeholders")
                return None
        translated_parts: list[Part] = list(pieces)
        translated_parts[1::2] = [codes.get(token, "") for token in pieces[1::2]]
        return _restore_line_breaks(translated_parts, parts)

    def translate_markup(self, parts: Sequence[Part], escape: EscapeFn) -> str | None:
        """Return `translate_parts(parts)` as file content, with `escape` applied to its text."""
        translated_parts = self.translate_parts(parts)
        return None if translated_parts is None else join_parts(translated_parts, escape)


def join_parts(parts: Iterable[Part], escape: EscapeFn) -> str:
    """Concatenate codes as they are, and text after applying `escape`."""
    return "".join(escape(part) if isinstance(part, str) else part.raw for part in parts)


def split_parts(
    text: str, pattern: re.Pattern[str], make_part: Callable[[re.Match], Part]
) -> list[Part]:
    """Split `text` at the matches of `pattern`, each of which becomes `make_part(match)`."""
    parts: list[Part] = []
    offset = 0
    for match in pattern.finditer(text):
        parts += [text[offset : match.start()], make_part(match)]
        offset = match.end()
    return [part for part in (*parts, text[offset:]) if part]


def collapse_whitespace(text: str) -> list[Part]:
    """Turn each run of whitespace into a space, or into a `line_break` if it has a newline."""

    def make_part(match: re.Match[str]) -> Part:
        return InlineCode(match[0], "line_break") if "\n" in match[0] else " "

    return split_parts(text, _WHITESPACE, make_part)


def _serialize_parts(parts: Sequence[Part], stem: str) -> Iterator[str]:
    """Yield each code as a tag or placeholder that the translator masks."""
    opening_indices: dict[int, int] = {}  # for both codes of each pair
    stack: list[tuple[int, str]] = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            continue
        if part.role == "open":
            stack.append((index, part.name))
        elif part.role == "close" and stack and part.name == stack[-1][1]:
            opening_index, _ = stack.pop()
            opening_indices[opening_index] = opening_index
            opening_indices[index] = opening_index
    for index, part in enumerate(parts):
        if isinstance(part, str):
            yield part
        elif part.role == "line_break":
            yield " "
        elif part.role == "word":
            yield f"{{{stem}{index}}}"
        elif index not in opening_indices:
            yield f"<{stem}{index}/>"
        elif part.role == "open":
            yield f"<{stem}{index}>"
        else:
            yield f"</{stem}{opening_indices[index]}>"


def _get_length(part: Part) -> int:
    return len(part) if isinstance(part, str) else 1


def _restore_line_breaks(translation: list[Part], source: Sequence[Part]) -> list[Part]:
    """Insert each line break of `source` at the nearest break opportunity of `translation`."""
    line_breaks = []
    source_length = 0
    for part in source:
        if isinstance(part, InlineCode) and part.role == "line_break":
            line_breaks.append((source_length, part))
        source_length += _get_length(part)
    if not line_breaks:
        return translation

    text = "".join(part if isinstance(part, str) else "\ue000" for part in translation)
    patterns = (_BREAK_AT_SPACE, _BREAK_WITHOUT_SPACE)
    spans = {match.span() for pattern in patterns for match in pattern.finditer(text)}
    if text.startswith(" "):
        spans.add((0, 1))
    candidates = sorted(spans, reverse=True)
    cuts: list[tuple[int, int, InlineCode]] = []
    required_count = sum(1 for _, line_break in line_breaks if line_break.name)
    for source_offset, line_break in line_breaks:
        target_offset = source_offset * (len(text) - 1) / max(source_length - 1, 1)
        if line_break.name:
            required_count -= 1
        while len(candidates) > required_count + 1:
            if abs(candidates[-2][0] - target_offset) >= abs(candidates[-1][0] - target_offset):
                break
            candidates.pop()
        if len(candidates) > required_count or line_break.name:
            start, end = candidates.pop() if candidates else (len(text), len(text))
            cuts.append((start, end, line_break))

    cuts.reverse()
    result: list[Part] = []
    offset = 0
    for part in translation:
        part_end = offset + _get_length(part)
        while isinstance(part, str) and cuts and cuts[-1][1] <= part_end:
            start, end, line_break = cuts.pop()
            result += [text[offset:start], line_break]
            offset = end
        result.append(text[offset:part_end] if isinstance(part, str) else part)
        offset = part_end
    return result
