"""Separates a text's wording from its variables: tags, placeholders and numbers."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from tulkur.text.coverage import remove_break_hints
from tulkur.text.masked_spans import MaskedSpan, blank_out_spans, find_syntax_spans
from tulkur.text.sentences import find_sentence_ranges, may_have_boundary
from tulkur.text.words import split_words
from tulkur.utils.replacements import apply_replacements

NUMBER = re.compile(r"[0-9]+(?:[.,][0-9]+)*")
PLACEHOLDER_SYMBOL = "\ufffc"  # OBJECT REPLACEMENT CHARACTER
NUMBER_SYMBOL = "0"
MAX_SENTENCE_LENGTH_RATIO = 2.0  # between a sentence's share of the source and of the target
LENGTH_SMOOTHING = 20  # characters that are added to both sides of that ratio

_SYMBOLS_BY_ROLE = {"word": PLACEHOLDER_SYMBOL, "open": "", "close": ""}
_LETTER = re.compile(r"[^\W\d_]")


class ParsedText(NamedTuple):
    """A text, and what it must share with another to be an exact match."""

    text: str
    spans: Sequence[MaskedSpan]  # tags and placeholders
    key: str  # normalized, without tags, and with one symbol for each placeholder and number

    @property
    def has_letters(self) -> bool:
        """Whether there is anything to translate."""
        return bool(_LETTER.search(self.key))

    def split_key(self) -> list[str]:
        """Return the words and punctuation marks of `key`, in lower case."""
        return split_words(self.key.lower())


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, with its lone surrogates."""
    return text.encode(errors="surrogatepass")


@lru_cache(1 << 16)
def hash_word(word: str) -> int:
    """Return the 32-bit hash that stands for `word` in an index."""
    return zlib.crc32(encode_text(word))


def parse_text(text: str) -> ParsedText:
    """Find the spans of `text`, and compute its key."""
    spans = find_syntax_spans(text, "native")
    key = text
    if spans:
        symbols = ((span.start, span.end, _SYMBOLS_BY_ROLE.get(span.role, " ")) for span in spans)
        key = apply_replacements(text, symbols)
    return ParsedText(text, spans, " ".join(normalize_wording(key).split()))


def normalize_wording(text: str) -> str:
    """Replace each number with a symbol, and normalize Unicode and apostrophes."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", remove_break_hints(text)).replace("’", "'")
    return NUMBER.sub(NUMBER_SYMBOL, text)


def align_sentences(
    source: str, target: str, base_languages: Sequence[str | None]
) -> list[tuple[str, str]]:
    """Return the sentence pairs of a paragraph, or none unless they correspond one to one."""
    if not (may_have_boundary(source) and may_have_boundary(target)):
        return []
    source_language, target_language = base_languages
    sources = _split_sentences(source, source_language)
    if len(sources) < 2 or len(targets := _split_sentences(target, target_language)) != len(
        sources
    ):
        return []
    pairs = list(zip(sources, targets, strict=True))
    for source_sentence, target_sentence in pairs:
        expected_length = len(source_sentence) * len(target) / len(source)
        ratio = (len(target_sentence) + LENGTH_SMOOTHING) / (expected_length + LENGTH_SMOOTHING)
        if not target_sentence or max(ratio, 1 / ratio) > MAX_SENTENCE_LENGTH_RATIO:
            return []
    return pairs


def _split_sentences(text: str, base_language: str | None) -> list[str]:
    """Split `text`. A closing tag between two sentences belongs to the first."""
    spans = find_syntax_spans(text, "native")
    closing_tag_ends = {span.start: span.end for span in spans if span.role == "close"}
    offsets = [0]
    for _, end in find_sentence_ranges(blank_out_spans(text, spans), base_language)[:-1]:
        while end in closing_tag_ends:
            end = closing_tag_ends[end]
        offsets.append(end)
    return [text[start:end].strip() for start, end in pairwise([*offsets, len(text)])]
