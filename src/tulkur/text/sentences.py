"""Finds the sentences of a line. The text between them is copied, not translated."""

import re
from collections.abc import Sequence
from itertools import pairwise

import sentencex

from tulkur.text.placeholders import Span
from tulkur.utils.replacements import apply_replacements

Range = tuple[int, int]
CHUNK_LENGTH = 2_000  # characters for one call of the splitter, which is not linear
CONTEXT_LENGTH = 40  # characters on each side that decide whether a boundary is real

_MAY_HAVE_BOUNDARY = re.compile(r"[.!?…][^\w\s.!?…]{0,9}\s|[。！？؟।॥۔።։]")
_BREAKS = [re.compile(pattern) for pattern in (r"[.!?;:]\s+|[。；：]", r",\s+|[，、]", r"\s+")]
_LAST_WORD = re.compile(r"(?<![\w.,:])(\w+)\.\s*$")
# Abbreviations that rarely end a sentence, and that are not words in these languages.
_ABBREVIATIONS = frozenset(
    """abs abt approx apprx aprox avda bspw bzgl bzw cf dept dpto eq esp evtl excl exkl ggf ggü
    incl inkl insb núm pág pp resp sog vgl viz vs zzgl""".split()
)
_ABBREVIATIONS_BEFORE_NUMBERS = frozenset(
    "art ca ch chap env est ext fig max min no nos nr op para ref sec sect tab tel ver vol".split()
)
_LANGUAGES_WITH_ORDINAL_DOT = frozenset(
    "bs cs da de et eu fi fo hr hu is lb lv nb nn no pl sk sl sr tr".split()
)


def blank_out_syntax(line: str, spans: Sequence[Span]) -> str:
    """Return the line with letters over its placeholders, and spaces over its tags and emoji."""
    replacements = (
        (start, end, ("X" if is_word else " ") * (end - start)) for start, end, is_word in spans
    )
    return apply_replacements(line, replacements)


def trim_range(text: str, start: int, end: int) -> Range:
    """Return the range without its leading and trailing whitespace."""
    piece = text[start:end]
    return end - len(piece.lstrip()), start + len(piece.rstrip())


def may_have_boundary(text: str) -> bool:
    """Return False if `text` has no punctuation that could separate two sentences."""
    return bool(_MAY_HAVE_BOUNDARY.search(text))


def find_sentence_ranges(text: str, language: str | None) -> list[Range]:
    """Return the range of each sentence. `language` is a base code, or None if it is unknown."""
    if not may_have_boundary(text):
        return [trim_range(text, 0, len(text))]
    boundaries = [0]
    start = 0
    while start < len(text):
        end = start + CHUNK_LENGTH
        sentences = sentencex.get_sentence_boundaries(language or "en", text[start:end])
        offsets = [start + sentence["start_index"] for sentence in sentences[1:]]
        boundaries += [offset for offset in offsets if _is_boundary(text, offset, language)]
        start = offsets[-1] if offsets and end < len(text) else end
    return [trim_range(text, *bounds) for bounds in pairwise([*boundaries, len(text)])]


def _is_boundary(text: str, offset: int, language: str | None) -> bool:
    """Reject the splitter's boundaries after an abbreviation or an ordinal number."""
    next_character = text[offset : offset + CONTEXT_LENGTH].lstrip()[:1]
    is_inside_name = text[offset - 1] == "." and text[offset].isalnum()  # System.Version
    if next_character.islower() or is_inside_name:
        return False
    last_word = _LAST_WORD.search(text, max(0, offset - CONTEXT_LENGTH), offset)
    if not last_word:
        return True
    word = last_word[1].lower()
    if word.isdigit() and len(word) <= 2:
        is_list_number = last_word.start() == 0
        return is_list_number or not (language is None or language in _LANGUAGES_WITH_ORDINAL_DOT)
    if word in _ABBREVIATIONS_BEFORE_NUMBERS:
        return not next_character.isdigit()
    return word not in _ABBREVIATIONS


def find_split_point(text: str, start: int, end: int) -> int:
    """Return where to split an over-long sentence: the strongest break in its middle half."""
    middle = (start + end) // 2
    max_distance = min((end - start) // 4, 1000)
    for pattern in _BREAKS:
        matches = pattern.finditer(text, middle - max_distance, middle + max_distance)
        offsets = [match.end() for match in matches]
        if offsets:
            return min(offsets, key=lambda offset: abs(offset - middle))
    return middle
