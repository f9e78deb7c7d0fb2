"""Text normalization, and the comparison of a pair's numbers. Neither needs a model."""

import re
import unicodedata
from typing import NamedTuple

import regex

_TOKENIZATION_SPACE = re.compile(
    r" (?=[,.;:!?)\]%](?: |$))|(?<=[(\[]) |(?<=\w') (?=\w)| (?='(?:s|t|re|ve|ll) )"
)
_ASCII_EQUIVALENTS = dict(zip("’‘“”„\xa0\u202f\t", '\'\'"""   ', strict=True))
_NON_LETTERS = regex.compile(r"[^\p{L}\p{M}]+")
_ASCII_NON_LETTERS = bytes(code for code in range(128) if not chr(code).isalpha())
_DIGITS = re.compile(r"\d+")
_IMPERIAL_QUANTITY = re.compile(
    r"\d[\d.,]*[ -]?(?:(?:sq|square)\.? ?)?"
    r"(?:miles?|mph|feet|foot|ft|yards?|inch(?:es)?|acres?|lbs?|oz|ounces?|gallons?|° ?F)\b"
)
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[ ,.'\xa0\u202f](?=\d{3}(?!\d))")


class NumberCounts(NamedTuple):
    """How many numbers of a pair occur on both sides, and on one side only."""

    shared: int
    source_only: int
    target_only: int


_NO_NUMBERS = NumberCounts(0, 0, 0)


def normalize_text(text: str) -> str:
    """Return `text` as the models receive it: detokenized, with ASCII quotes, not all uppercase.

    Typography and tokenization are no evidence of translation quality.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", text)
        for character, replacement in _ASCII_EQUIVALENTS.items():  # much faster than `translate`
            text = text.replace(character, replacement)
    text = text.strip().lstrip(">")  # a model would read a leading >>de<< as a language tag
    if text.endswith(" .") or " , " in text or "' " in text:
        text = _TOKENIZATION_SPACE.sub("", text)
    return text.capitalize() if text.isupper() else text


def extract_letters(text: str) -> str:
    """Return only the letters of `text`, case-folded. Near duplicates have the same letters."""
    text = text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()
    text = text.encode(errors="replace").translate(None, _ASCII_NON_LETTERS).decode()
    return text if text.isalpha() else _NON_LETTERS.sub("", text)


def _extract_numbers(text: str) -> list[int]:
    """Return the numbers in any script and digit grouping, except zeros such as in 11.00."""
    digit_runs = _DIGITS.findall(_THOUSANDS_SEPARATOR.sub("", text))
    numbers = (int(digits[:30]) for digits in digit_runs)
    return [number for number in numbers if number]


def _count_unmatched(numbers: list[int], other_numbers: list[int]) -> int:
    """Count the `numbers` that have no equivalent in `other_numbers`.

    5 million matches 5,000,000, 2.8 billion matches 28亿, the 80s match 1980, and 3 p.m. 15 h.
    """
    other_digits = "".join(map(str, other_numbers))
    equivalents = {str(number).rstrip("0") for number in other_numbers}
    equivalents |= {
        str(number + hours) for number in other_numbers if number <= 24 for hours in (-12, 12)
    }
    unmatched_count = 0
    for number in numbers:
        digits = str(number)
        has_equivalent = digits in equivalents or digits.rstrip("0") in equivalents
        if not has_equivalent and not (number > 9 and digits in other_digits):
            unmatched_count += 1
    return unmatched_count


def _count_imperial_numbers(text: str) -> int:
    return sum(len(_extract_numbers(quantity)) for quantity in _IMPERIAL_QUANTITY.findall(text))


def compare_numbers(source: str, target: str) -> NumberCounts:
    """Count the numbers that the sides of a pair share, and those that only one side has."""
    if not (_DIGITS.search(source) or _DIGITS.search(target)):
        return _NO_NUMBERS
    source_numbers = _extract_numbers(source)
    target_numbers = _extract_numbers(target)
    source_only = _count_unmatched(source_numbers, target_numbers)
    target_only = _count_unmatched(target_numbers, source_numbers)
    shared = max(len(source_numbers) - source_only, len(target_numbers) - target_only)
    if source_only and target_only:
        # 16 miles may be translated as 25 km.
        converted_count = abs(_count_imperial_numbers(source) - _count_imperial_numbers(target))
        source_only = max(0, source_only - converted_count)
        target_only = max(0, target_only - converted_count)
    return NumberCounts(shared, source_only, target_only)
