"""Word splitting and case folding, for word alignment and corpus statistics."""

import unicodedata
from functools import lru_cache

import regex

from tulkur.text.scripts import UNSPACED_SCRIPTS

MAX_CACHED_CHUNK_LENGTH = 24
_LETTERS = rf"[[\w\u200c\u200d]--[{UNSPACED_SCRIPTS}]]+"
_WORD = regex.compile(
    rf"""
      (?i: (?:qu|[cdjlmnst]|[a-z]{{1,8}}(?:ll|qu))['’](?=[aeiouhéèêàâîô]) )  # l'homme, dell'anno
    | \d+(?:[.,:]\d+)+
    | {_LETTERS}(?:-{_LETTERS})*
    | (?<=\w)['’](?i:s|t|d|m|re|ve|ll)\b                             # it's
    | [\p{{Katakana}}ー]+
    | \.\.+
    | (?=\S)\X                                      # punctuation, and scripts without spaces
    """,
    regex.VERBOSE | regex.VERSION1,
)


@lru_cache(maxsize=1 << 16)
def _split_short_chunk(chunk: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(chunk))


def split_words(text: str, tokenized: bool = False) -> list[str]:
    """Split `text` into words and punctuation marks.

    In scripts without spaces each character is a word, except that a run of Katakana is one. With
    `tokenized`, the text is split at ASCII spaces and tabs only, as other aligners split it.
    """
    if tokenized:
        return [word for word in text.replace("\t", " ").split(" ") if word]
    words: list[str] = []
    for chunk in text.split():
        # Unspaced scripts start at U+0E00.
        if chunk.isalpha() and (chunk.isascii() or max(chunk) < "\u0e00"):
            words.append(chunk)
        elif len(chunk) <= MAX_CACHED_CHUNK_LENGTH:
            words += _split_short_chunk(chunk)
        else:
            words += _WORD.findall(chunk)
    return words


def fold_word(word: str) -> str:
    """Normalize `word` for comparison: NFC, lowercase and straight apostrophes."""
    return unicodedata.normalize("NFC", word).lower().replace("’", "'")
