"""Word tokenization in the convention of error-annotated corpora, with character offsets."""

import regex

from tulkur.text.placeholders import find_spans
from tulkur.text.scripts import UNSPACED_SCRIPTS

_LETTERS = rf"[[\w\u200c\u200d\xad]--[{UNSPACED_SCRIPTS}]]+"
_CLITIC = r"(?i:n't|'(?:s|d|m|re|ve|ll))(?!\w)"
_TOKEN = regex.compile(
    rf"""
      [a-zA-Z]++(?!\S)  # fast path for most words
    | (?:\p{{L}}\.){{2,32}}(?!\w) | (?:Mrs?|Ms|Dr|Prof|St|vs|etc)\.(?!\S)(?=\W*+\w)
    | [\p{{L}}--[{UNSPACED_SCRIPTS}]]+(?={_CLITIC}) | {_CLITIC}
    | {_LETTERS}(?:(?:[-&/]|(?!{_CLITIC})'|(?<=\d)[.,:](?=\d)|\.(?=\p{{Ll}}{{2,4}}\b)){_LETTERS})*
    | \.\.+ | --+ | `` | '' | (?=\S)\X
    """,
    regex.VERBOSE | regex.VERSION1,
)
_STRAIGHT_QUOTES = str.maketrans("’‘ʼ“”„", "'''\"\"\"")
_NO_SPACE_BEFORE = regex.compile(
    rf"[,.;:!?%\p{{Pe}}\p{{Pf}}…。，、！？{UNSPACED_SCRIPTS}]+|{_CLITIC}|'"
)
_NO_SPACE_AFTER = regex.compile(rf"[\p{{Ps}}\p{{Pi}}$£¿¡。，、！？{UNSPACED_SCRIPTS}]")
_NON_WHITESPACE = regex.compile(r"\S+")

TokenSpan = tuple[int, int]
"""The start and end offsets of a token, in characters."""


def normalize_quotes(text: str) -> str:
    """Replace curly quotes and apostrophes by straight ones. Character offsets are preserved."""
    return text if text.isascii() else text.translate(_STRAIGHT_QUOTES)


def find_token_spans(text: str, tokenized: bool = False) -> list[TokenSpan]:
    """Return the offsets of the tokens of `text`. A tag, URL, emoji or placeholder is one token.

    With `tokenized`, the text is split at whitespace only.
    """
    if tokenized:
        return [match.span() for match in _NON_WHITESPACE.finditer(text)]
    normalized_text = normalize_quotes(text)
    token_spans = []
    offset = 0
    for start, end, _ in find_spans(text):
        token_spans += [match.span() for match in _TOKEN.finditer(normalized_text, offset, start)]
        if end > start:
            token_spans.append((start, end))
        offset = end
    token_spans += [match.span() for match in _TOKEN.finditer(normalized_text, offset)]
    return token_spans


def tokenize(text: str, tokenized: bool = False) -> list[str]:
    """Return the tokens that `find_token_spans` finds, with straight quotes."""
    normalized_text = normalize_quotes(text)
    if tokenized:
        return normalized_text.split()
    if not find_spans(text):
        return _TOKEN.findall(normalized_text)
    return [normalized_text[start:end] for start, end in find_token_spans(text)]


def looks_tokenized(lines: list[str]) -> bool:
    """Return whether a space precedes most of the commas and line-final periods in `lines`."""
    text = "\n".join([*lines, ""])
    detached_count = text.count(" , ") + text.count(" .\n")
    total_count = text.count(", ") + text.count(".\n")
    return 2 * detached_count > total_count


def is_joined(left_token: str, right_token: str) -> bool:
    """Return whether detokenized text has no space between two adjacent tokens.

    Straight double quotes are not handled, since they may either open or close a quotation.
    """
    return bool(_NO_SPACE_BEFORE.fullmatch(right_token) or _NO_SPACE_AFTER.fullmatch(left_token))
