"""Compares a translation with its source, and names what a reviewer must look at."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import regex

from tulkur.text.languages import Language
from tulkur.text.masked_text import MaskedText
from tulkur.text.scripts import SIGNS, UNSPACED_SCRIPTS
from tulkur.text.sentences import Range

FLAG_DESCRIPTIONS = {
    "numbers": "a number differs from the source",
    "signs": "a sign is missing",
    "names": "a name is missing",
    "placeholders": "a placeholder's position is uncertain",
    "tags": "a tag's position is uncertain",
    "characters": "the model could not read or write a character",
    "copied": "the source was not translated",
    "length": "the translation is much shorter than the source",
    "truncated": "the translation was stopped at its length limit",
    "looped": "the translation was stopped in a loop",
    "terms": "a glossary term is missing",
    "fragments": "parts of the sentence were translated separately",
    # Document formats add these.
    "low_confidence": "the confidence is below --review-below",
    "syntax": "the syntax is malformed or could not be preserved, so the source was kept",
    "plural_forms": "a plural form is a guess",
    "source_changed": "its source changed since the previous translation",
    "argument_order": "unnumbered arguments were put back in source order",
    # A remote model adds these.
    "refused": "the model gave no translation",
    "language": "the translation seems to be in another language",
    "commentary": "the answer seems to have text that is not a translation",
}
MIN_COPIED_WORD_COUNT = 2  # of words in lower case; a name or title is rightly copied
STEM_LENGTH = 5
MIN_LENGTH_RATIO = 0.45
MIN_CHECKED_LENGTH = 40  # characters; the length ratio of a shorter source varies too much

_HINT = regex.compile(rf"[\d{SIGNS}[\p{{L}}--\p{{Latin}}]]", regex.VERSION1)
_ASCII_HINT = re.compile(f"[{re.escape(''.join(_HINT.findall(string.printable)))}]")  # faster
_DIGITS = re.compile(r"\d+")
_GROUPED_NUMBER = regex.compile(r"\d{1,3}(?:[.,'’ \xa0\u2009\u202f]\d{3})+(?!\d)|\d+")
_SIGN = regex.compile(rf"[{SIGNS}]|(?<![^\s(])[-–](?=\d)", regex.VERSION1)
_NON_LATIN_WORD = regex.compile(r"[\p{L}--[\p{Latin}\p{Common}]][\p{L}\p{M}]*", regex.VERSION1)
_LATIN_LETTER = regex.compile(r"\p{Latin}")
_DENSE_CHARACTER = regex.compile(rf"[{UNSPACED_SCRIPTS}\p{{Hangul}}]")
_MONTH = regex.compile(r"(?<!\d)(?:1[0-2]|\d) ?(?=[月월])")  # a word in most other languages
_CONVERTED_NOTATION = regex.compile(r"(?i)\d ?(?:[ap]\.? ?m\b|[万萬亿億만억])")
_CURRENCY_CODES = {"$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "₹": "INR", "₽": "RUB"}
_UNITS = {"%": "concentr-percent", "‰": "concentr-permille", "°": "angle-degree"}
_EQUIVALENT_SIGNS = str.maketrans("−–", "--")


class CheckResult(NamedTuple):
    flags: tuple[str, ...] = ()
    missing_ranges: tuple[Range, ...] = ()
    """The numbers, signs and names of the source that the translation lacks."""
    is_conversion: bool = False
    """Whether different numbers may be right, as `15 Uhr` is for `3 p.m.`."""


PASSED = CheckResult()


def describe_flags(flags: Iterable[str]) -> str:
    """Return the flags as a phrase for a message or a comment."""
    return "; ".join(FLAG_DESCRIPTIONS.get(flag, flag) for flag in flags)


class TranslationChecker:
    """Checks translations in one direction. Either language may be unknown."""

    def __init__(self, source_language: Language | None, target_language: Language | None) -> None:
        self.target_language = target_language
        self.is_monolingual = False
        self.is_bilingual = False
        if source_language and target_language:
            self.is_monolingual = source_language.base == target_language.base
            are_registered = source_language.is_valid and target_language.is_valid
            self.is_bilingual = are_registered and not self.is_monolingual

    def check(self, masked: MaskedText, output: str) -> CheckResult:
        """Compare the model's `output`, which still has placeholders, with the masked source."""
        source = masked.readable_source
        target = masked.get_readable_target(output)
        is_pretokenized = masked.placeholder_style == "pretokenized"
        if is_pretokenized:
            source = _join_subwords(source)
            target = _join_subwords(target)
        flags = []
        missing_ranges: list[Range] = []
        is_conversion = False
        hint_pattern = _ASCII_HINT if source.isascii() else _HINT
        if hint_pattern.search(source) or _DIGITS.search(target):
            missing_numbers, has_extra_number = _compare_numbers(source, target)
            if missing_numbers or has_extra_number:
                flags.append("numbers")
                is_conversion = bool(_CONVERTED_NOTATION.search(f"{source}\n{target}"))
            if missing_signs := self._find_missing_signs(source, target):
                flags.append("signs")
            if missing_names := _find_missing_foreign_words(source, target):
                flags.append("names")
            if not is_pretokenized:  # its offsets are not those of the source
                missing_ranges = [*missing_numbers, *missing_signs, *missing_names]
        if masked.spans:
            for span in masked.find_missing_spans(output):
                if span.role == "word":
                    flags.append("placeholders")
                elif span.is_required:
                    flags.append("names" if span.text.isalpha() else "numbers")
                    missing_ranges.append((span.start, span.end))
            if masked.has_reordered_directives(output):
                flags.append("placeholders")
        if not self.is_monolingual and _is_copy(source, target):
            flags.append("copied")
        if _is_too_short(source, target):
            flags.append("length")
        if not flags:
            return PASSED
        return CheckResult(tuple(dict.fromkeys(flags)), tuple(missing_ranges), is_conversion)

    def _find_missing_signs(self, source: str, target: str) -> list[Range]:
        """A sign may also be spelled out, as `Prozent` is for `%`."""
        matches = list(_SIGN.finditer(source))
        if not matches:
            return []
        missing_counts = Counter(_normalize_sign(match[0]) for match in matches)
        missing_counts -= Counter(map(_normalize_sign, _SIGN.findall(target)))
        folded_target = target.casefold()
        missing_signs = {
            sign
            for sign in missing_counts
            if not any(
                name in folded_target for name in _get_sign_names(sign, self.target_language)
            )
        }
        return [match.span() for match in matches if _normalize_sign(match[0]) in missing_signs]


def _join_subwords(text: str) -> str:
    """Undo SentencePiece or BPE segmentation, so that its markers do not count as signs."""
    if "▁" in text:
        return text.replace(" ", "").replace("▁", " ")
    return text.replace("@@ ", "")


def _compare_numbers(source: str, target: str) -> tuple[list[Range], bool]:
    """Return the source numbers that `target` lacks, and whether it has others.

    Separators may change with the language, and so may the script of the digits.
    """
    if _DIGITS.findall(source) == _DIGITS.findall(target):
        return [], False
    source_months = _count_months(source)
    target_months = _count_months(target)
    results = []
    for pattern in (_GROUPED_NUMBER, _DIGITS):
        source_counts = Counter(map(_normalize_number, pattern.findall(source)))
        target_counts = Counter(map(_normalize_number, pattern.findall(target)))
        missing_counts = source_counts - target_counts - source_months
        extra_counts = target_counts - source_counts - target_months
        missing_ranges = [
            match.span()
            for match in pattern.finditer(source)
            if _normalize_number(match[0]) in missing_counts
        ]
        results.append((missing_ranges, bool(extra_counts)))
    return ([], False) if ([], False) in results else results[0]


def _count_months(text: str) -> Counter[str]:
    return Counter(map(_normalize_number, _MONTH.findall(text)) if not text.isascii() else ())


def _normalize_number(number: str) -> str:
    if number.isascii() and number.isdigit():
        return number
    return "".join(str(int(character)) for character in number if character.isdecimal())


def _normalize_sign(sign: str) -> str:
    is_full_width = "\uff00" <= sign <= "\uffef"
    return (
        unicodedata.normalize("NFKC", sign) if is_full_width else sign.translate(_EQUIVALENT_SIGNS)
    )


@lru_cache(1024)
def _get_sign_names(sign: str, language: Language | None) -> tuple[str, ...]:
    """Return the case-folded words with which `language` may spell `sign`, from CLDR."""
    if sign not in _CURRENCY_CODES and sign not in _UNITS:
        return ()
    from babel import Locale, localedata, numbers, units

    locale = Locale(language.base if language and localedata.exists(language.base) else "en")
    if sign in _UNITS:
        names = [units.get_unit_name(_UNITS[sign], locale=locale) or sign]
    else:
        code = _CURRENCY_CODES[sign]
        names = [code, numbers.get_currency_name(code, count=1, locale=locale)]
    # "US-Dollar" is also just "Dollar", and the ending of "доллар" varies.
    words = regex.findall(r"\w{3,}|\p{Han}+", " ".join(names).casefold())
    return tuple(word[:STEM_LENGTH] for word in words)


def _find_missing_foreign_words(source: str, target: str) -> list[Range]:
    """Return the words in another script, within Latin text, that `target` lacks."""
    if source.isascii() or not (matches := list(_NON_LATIN_WORD.finditer(source))):
        return []
    if 2 * sum(len(match[0]) for match in matches) >= len(_LATIN_LETTER.findall(source)):
        return []
    return [match.span() for match in matches if match[0] not in target]


def _is_copy(source: str, target: str) -> bool:
    if source.lstrip()[:2].rstrip() != target.lstrip()[:2].rstrip():  # faster than splitting
        return False
    words = source.split()
    if words != target.split():
        return False
    lowercase_count = sum(
        1 for word in words if word[0].islower() and word.rstrip(".?!:").isalpha()
    )
    return lowercase_count >= MIN_COPIED_WORD_COUNT


def _is_too_short(source: str, target: str) -> bool:
    if not any(map(str.isalnum, target)):
        return any(map(str.isalpha, source))
    if len(target) >= MIN_LENGTH_RATIO * len(source) and source.isascii():
        return False
    source_length = measure_length(source)
    return (
        source_length >= MIN_CHECKED_LENGTH
        and measure_length(target) < MIN_LENGTH_RATIO * source_length
    )


def measure_length(text: str) -> int:
    """Count characters, of which one of Chinese, Japanese or Korean weighs as much as three."""
    return len(" ".join(text.split())) + 2 * len(_DENSE_CHARACTER.findall(text))
