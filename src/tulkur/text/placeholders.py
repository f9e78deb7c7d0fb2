"""Finds tags, URLs, emoji, code and variables in plain text, and masks them in training pairs."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import count
from typing import Literal, NamedTuple

import regex

from tulkur.utils.replacements import Replacement

MAX_PLACEHOLDERS = 16
NATIVE_PLACEHOLDERS = tuple(f"⟦{number}⟧" for number in range(1, MAX_PLACEHOLDERS + 1))
"""Single tokens in Tulkur's vocabularies. Other models get ASCII text that they tend to copy."""
PlaceholderStyle = Literal["native", "ascii", "pretokenized"]
"""The placeholders that a vocabulary gets: Tulkur's own, ASCII, or ASCII in pretokenized text."""

_PICTOGRAPH = r"\p{Extended_Pictographic}[\ufe0f\p{Emoji_Modifier}\U000e0020-\U000e007f]*"
# Every repetition is bounded or cannot backtrack, so that matching is linear in the line's length.
_SPAN = regex.compile(
    rf"""
      (?P<tag>
          </?\d{{1,4}}\ ?/?>
        | </?\p{{L}}[\w:.-]{{0,80}}+
          (?: (?:\s{{1,9}}[\w-]{{1,30}}+)?\s{{0,9}}
            | (?:\s{{1,9}}[\w:.@-]{{1,80}}+){{1,9}}\s?=[^<>]{{0,2000}}? ) /?>
        | <!--(?:(?!<!--).){{0,2000}}?--> )
    | (?P<emoji> {_PICTOGRAPH}(?:\u200d{_PICTOGRAPH})* | \p{{Regional_Indicator}}{{1,2}}
               | [\d\#*]\ufe0f?\u20e3 )
    | <(?:[\w.+-]{{1,64}}@|(?i:https?|ftp)://)[^\s<>]{{1,2000}}>
    | \b(?i:(?:https?|ftp|file)://|www\.|mailto:)
        (?:[^\s<>"“”«»()\[\]，。、]|\([^\s<>()]{{0,200}}\))+ (?<![.,;:!?'’])
    | (?<![\w.+-])[\w.+-]{{1,64}}@[\w-]{{1,63}}(?:\.[\w-]{{1,63}})+
    | (?<![\w\\])(?:[A-Za-z]:|\\)\\[\w$][^\s<>"|]*(?<![.,;:!?)'’])  # a Windows path
    # Code in backticks, with a reStructuredText role or reference mark.
    | (?<![\w`])(?:(?::[\w-]{{1,30}}){{1,2}}:)?
        (?: ``[^\s`](?:`?[^`]){{0,500}}+(?<!\s)`` | `[^\s`][^`]{{0,500}}+(?<!\s)` )_{{0,2}}(?![\w`])
    # Variables in braces, and of shells and PHP.
    | \{{\{{[^{{}}]{{1,200}}\}}\}} | [$%\#]?\{{(?:[\w.$@:%!=\[\]\#+-][^{{}}]{{0,80}})?\}}
    | \{{\ [$-]?[\w.-]{{1,80}}(?:\([^{{}}]{{0,200}}\))?\ \}}
    | (?<![\w$])\$[A-Za-z_]\w{{1,80}}
    # printf, strftime, Ruby, Qt and Windows directives.
    | (?<!\d)%(?:\d{{1,3}}\$|\(\w{{1,80}}\)|<\w{{1,80}}>|\[\d{{1,3}}\])?[-+\#0]?\d{{0,9}}
        (?:\.\d{{1,9}})?(?:hh?|ll?|z)?(?:[A-Z_]{{2,80}}%|[a-zA-Z@](?![a-z]{{2}}))
    | (?<!\d)%L?\d\b | %%
    | &(?:[a-zA-Z]{{2,8}}|\#x?[\da-fA-F]{{1,6}});
    | ⟦\d{{1,9}}⟧ | ▁
    """,
    regex.VERBOSE,
)
_SPAN_CHARACTER = re.compile(r"[<%{@&$`\\©®\u203c-\u3299\U0001f000-\U0001faff]")


class Span(NamedTuple):
    start: int
    end: int
    is_word: bool  # stands for a word, unlike a tag or an emoji


def may_have_spans(text: str) -> bool:
    """Return False if `text` has nothing that a span needs. Much faster than `find_spans`."""
    return bool(_SPAN_CHARACTER.search(text)) or "://" in text or "www." in text.lower()


def find_spans(text: str, placeholder_style: PlaceholderStyle = "native") -> list[Span]:
    """Return the ranges of `text` that a translation must reproduce verbatim."""
    if not may_have_spans(text):
        return []
    # SentencePiece reads ▁ as a space, which is what it means in pretokenized text.
    matches = (
        match
        for match in _SPAN.finditer(text)
        if match[0] != "▁" or placeholder_style != "pretokenized"
    )
    return [Span(match.start(), match.end(), match.lastgroup is None) for match in matches]


def iter_placeholders(text: str, placeholder_style: PlaceholderStyle) -> Iterator[str]:
    """Yield the placeholders to use in `text`, skipping those that it contains as ordinary text."""
    for number in count(1):
        if placeholder_style == "native":
            yield f"⟦{number}⟧"
        elif f"X{number}" not in text:
            yield f"X{number}"


def mask_pair(source: str, target: str, placeholder_style: PlaceholderStyle) -> tuple[str, str]:
    """Replace each span that both sides of a training pair have with the same placeholder."""
    source_spans = find_spans(source, placeholder_style)
    if not source_spans:
        return source, target
    target_spans = find_spans(target, placeholder_style)
    unmatched_counts = Counter(target[span.start : span.end] for span in target_spans)
    placeholders = iter_placeholders(source, placeholder_style)
    placeholders_by_text: defaultdict[str, deque[str]] = defaultdict(deque)
    source_replacements = []
    for start, end, _ in source_spans:
        if unmatched_counts[source[start:end]] > 0:
            unmatched_counts[source[start:end]] -= 1
            placeholder = next(placeholders)
            placeholders_by_text[source[start:end]].append(placeholder)
            source_replacements.append((start, end, placeholder))
    target_replacements = []
    for start, end, _ in target_spans:
        if pending := placeholders_by_text[target[start:end]]:
            target_replacements.append((start, end, pending.popleft()))
    return (
        _insert_placeholders(source, source_replacements),
        _insert_placeholders(target, target_replacements),
    )


def _insert_placeholders(text: str, replacements: list[Replacement]) -> str:
    """Separate each placeholder from an adjacent word, so that the word is tokenized as usual."""
    pieces = []
    offset = 0
    for start, end, placeholder in replacements:
        pieces.append(text[offset:start])
        if start > offset and text[start - 1].isalnum():
            pieces.append(" ")
        pieces.append(placeholder)
        if text[end : end + 1].isalnum():
            pieces.append(" ")
        offset = end
    return "".join(pieces) + text[offset:]
