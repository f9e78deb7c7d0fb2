"""Finds the text that its format marks as not translatable: code, symbols and hidden text."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby

import regex

from tulkur.formats.office.items import Item, RunFormat, merge_items

MAX_NO_PROOF_WORDS = 4
MIN_PROSE_WORDS = 8
"""Text of this length in a fixed-width font is translated unless it has the syntax of code."""

_MONOSPACE_FONT = re.compile(
    r"courier|consol(as|e|ata)|menlo|monaco|\bmono(space)?\b|\bcode\b|typewriter$", re.IGNORECASE
)
_SYMBOL_FONT = re.compile(r"symbol|(wing|web)dings.*|zapf ?dingbats|marlett", re.IGNORECASE)
_CODE_SYNTAX = re.compile(r"[#$*/<=>@\[\\_{|]|\w\(|\s-+\w|\w\.[a-z]{2}|;$|\b(SELECT|FROM|WHERE)\b")
# Word takes the font of these letters from another attribute than the one that is read here.
_NON_LATIN_LETTER = regex.compile(r"[^\P{L}\p{Latin}]")
_ORDINARY_WORDS = regex.compile(r"[^\p{L}\d]*+\p{Lu}?(?:[\p{Ll}\p{Lo}\p{M}\s'’,-]|\.(?!\w))*+\W*+")
_DEFAULT_FORMAT = RunFormat(frozenset())


@lru_cache(256)
def is_monospace(font: str) -> bool:
    """Return whether `font` is the name of a fixed-width font."""
    return bool(_MONOSPACE_FONT.search(font)) and font.lower() != "american typewriter"


def protect_verbatim_text(
    items: Sequence[Item], is_body_monospace: Callable[[], bool]
) -> list[Item]:
    """Return `items` with hidden text as anchors, and other untranslatable text as words.

    `is_body_monospace` returns whether the document's ordinary text has a fixed-width font.
    """

    def has_code_font(item: Item) -> bool:
        format = _get_text_format(item)
        if _SYMBOL_FONT.fullmatch(format.font):
            return not item.is_whitespace
        if not is_monospace(format.font) or _NON_LATIN_LETTER.search(item.text):
            return False
        return not is_body_monospace()

    items = [
        item._replace(role="anchor") if _get_text_format(item).is_hidden else item for item in items
    ]
    items = list(_merge_words(items, _has_code_style, lambda _: True))
    items = list(_merge_words(items, has_code_font, lambda text: not _is_prose(text)))
    # Whole paragraphs often have proofing off by accident, and so do single ordinary words.
    if any(item.role == "text" and item.has_letters and not _is_no_proof(item) for item in items):
        return list(_merge_words(items, _is_no_proof, _is_name))
    return items


def _get_text_format(item: Item) -> RunFormat:
    return item.run.format if item.run and item.role == "text" else _DEFAULT_FORMAT


def _has_code_style(item: Item) -> bool:
    return _get_text_format(item).has_code_style


def _is_prose(text: str) -> bool:
    return len(text.split()) >= MIN_PROSE_WORDS and not _CODE_SYNTAX.search(text)


def _is_no_proof(item: Item) -> bool:
    return _get_text_format(item).is_no_proof and not item.is_field_result


def _is_name(text: str) -> bool:
    return len(text.split()) <= MAX_NO_PROOF_WORDS and not _ORDINARY_WORDS.fullmatch(text)


def _merge_words(
    items: Sequence[Item], is_candidate: Callable[[Item], bool], is_verbatim: Callable[[str], bool]
) -> Iterator[Item]:
    """Merge each sequence of candidates whose text is verbatim into a word."""
    for are_candidates, grouped_items in groupby(items, is_candidate):
        group = list(grouped_items)
        text = "".join(item.text for item in group).strip() if are_candidates else ""
        if not text or not is_verbatim(text):
            yield from group
            continue
        indices = [index for index, item in enumerate(group) if not item.is_whitespace]
        yield from group[: indices[0]]
        yield merge_items(group[indices[0] : indices[-1] + 1], "word")
        yield from group[indices[-1] + 1 :]
