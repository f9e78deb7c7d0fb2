"""Classifies the spans of a line that the model does not translate, and merges adjacent ones."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import regex

from tulkur.text.placeholders import PlaceholderStyle, find_spans
from tulkur.text.scripts import is_unspaced
from tulkur.utils.replacements import apply_replacements

SpanRole = Literal["word", "substitute", "open", "close", "standalone", "block"]
TAG_ROLES = frozenset({"open", "close", "standalone", "block"})
SENTENCE_TERMINATORS = ".!?。！？"  # never blanked out, even if the model cannot read them
MAX_INDEX_LENGTH = 3  # characters of an exponent, index or footnote mark

_TAG = regex.compile(r"<(?P<slash>/?)(?P<name>[\w:.-]+)[^<>]*(?<!/)>")
_VOID_TAGS = {"br", "img", "input", "wbr"}
_BLOCK_TAGS = set("blockquote dd div dl dt h1 h2 h3 h4 h5 h6 hr li ol p table td th tr ul".split())
_ALPHANUMERIC = regex.compile(r"[\p{L}\p{N}]")
_AFFIX = r"(?:\d{1,20}|[A-Za-z]{1,2})"  # the v of v{major}, or the ms of %dms
_PREFIX = regex.compile(rf"(?r)(?<![\p{{Latin}}\d'’]){_AFFIX}")
_SUFFIX = regex.compile(rf"{_AFFIX}(?![\p{{Latin}}\d])")
_CONNECTOR = regex.compile(r"[!-/:-@\[-`{-~]{0,3}")
_ELLIPSIS = regex.compile(r"(?r)\.\.\.|…")


class MaskedSpan(NamedTuple):
    """A range of the source, and the `text` that the translation gets for it.

    | role | the model reads | it returns |
    |---|---|---|
    | word | a placeholder | always; by attention if the model drops the placeholder |
    | substitute | similar ordinary text: `18` for `−18` | where it was copied, or as a word |
    | open, close | nothing | around the translation of the words between them |
    | standalone | nothing | between the translations of its neighbors |
    | block | nothing | between two segments |
    """

    start: int
    end: int
    role: SpanRole
    text: str
    placeholder: str = ""
    """What the model reads. For a word or a number, `MaskedText` assigns it."""
    tag_name: str = ""

    def overlaps(self, start: int, end: int) -> bool:
        """Return whether the span shares a character with the range from `start` to `end`."""
        return self.start < end and start < self.end

    @property
    def is_required(self) -> bool:
        """Whether its placeholder must be in the translation: all but terms and ordinary words."""
        if self.role == "substitute":
            return self.text != self.placeholder and not self.text[0].islower()
        return self.role == "word"


def find_syntax_spans(line: str, placeholder_style: PlaceholderStyle) -> list[MaskedSpan]:
    """Return the tags, URLs, emoji and variables of `line`, in order."""
    spans = []
    for start, end, is_word in find_spans(line, placeholder_style):
        role: SpanRole = "word" if is_word else "standalone"
        tag_name = ""
        if not is_word and (tag := _TAG.fullmatch(line, start, end)):
            tag_name = tag["name"].lower()
            if tag_name in _BLOCK_TAGS:
                role = "block"
            elif tag_name not in _VOID_TAGS:
                role = "close" if tag["slash"] else "open"
        spans.append(MaskedSpan(start, end, role, line[start:end], tag_name=tag_name))
    return spans


def match_tag_pairs(spans: Sequence[MaskedSpan]) -> dict[int, int]:
    """Map the index of each tag of a well-nested pair to the index of the other tag."""
    partners = {}
    stack: list[int] = []
    for index, span in enumerate(spans):
        if span.role == "open":
            stack.append(index)
        elif span.role == "close":
            if stack and spans[stack[-1]].tag_name == span.tag_name:
                partners[index] = stack.pop()
                partners[partners[index]] = index
            else:
                stack.clear()  # no pair may enclose a tag that closes something outside it
    return partners


def blank_out_spans(line: str, spans: Iterable[MaskedSpan], word_filler: str = "X") -> str:
    """Overwrite tags with spaces, block tags with tabs, and words with `word_filler`."""
    fillers = {"word": word_filler, "block": "\t"}
    replacements = (
        (span.start, span.end, fillers.get(span.role, " ") * (span.end - span.start))
        for span in spans
        if span.role != "substitute" and span.text.strip(SENTENCE_TERMINATORS)
    )
    return apply_replacements(line, replacements)


def merge_spans(line: str, spans: Sequence[MaskedSpan]) -> list[MaskedSpan]:
    """Merge the spans that form one unit, so that the model cannot separate or reorder them.

    Examples are `<b>%s</b>`, `H<sub>2</sub>O`, `%s%s`, `v{major}.{minor}` and `...</b>`.
    """
    spans = _merge_wordless_pairs(line, spans)
    merged: list[MaskedSpan] = []
    for index, span in enumerate(spans):
        start = span.start
        end = span.end
        lower_bound = merged[-1].end if merged else 0
        upper_bound = spans[index + 1].start if index + 1 < len(spans) else len(line)
        previous_role = merged[-1].role if merged else None
        # An entity such as &nbsp; stands between whole words.
        if span.role == "word" and not span.text.startswith("&"):
            prefix = _PREFIX.match(line, max(0, start - 30), start)
            if prefix and prefix.start() >= lower_bound:
                start = prefix.start()
            suffix = _SUFFIX.match(line, end, upper_bound)
            if suffix:
                end = suffix.end()
            if previous_role == "word" and _CONNECTOR.fullmatch(line, lower_bound, start):
                start = merged.pop().start
        elif span.role == "standalone" == previous_role and not line[lower_bound:start].strip(" "):
            start = merged.pop().start
        elif span.role == "close" and (ellipsis := _ELLIPSIS.match(line, lower_bound, start)):
            start = ellipsis.start()
        merged.append(span._replace(start=start, end=end))
    return [span._replace(text=line[span.start : span.end]) for span in merged]


def _merge_wordless_pairs(line: str, spans: Sequence[MaskedSpan]) -> list[MaskedSpan]:
    """Replace each tag pair that has nothing to translate with one span. Leaves `text` stale."""
    partners = match_tag_pairs(spans)
    merged: list[MaskedSpan] = []
    merged_counts = {}  # before each opening tag
    last_text_offset = -1
    last_word_offset = -1
    for index, span in enumerate(spans):
        previous_end = spans[index - 1].end if index else 0
        if _ALPHANUMERIC.search(line, previous_end, span.start):
            last_text_offset = previous_end
        if span.role in ("substitute", "block"):
            last_text_offset = span.start
        elif span.role == "word":
            last_word_offset = span.start
        elif span.role == "open":
            merged_counts[index] = len(merged)
        elif span.role == "close" and index in partners:
            opening = spans[partners[index]]
            role: SpanRole | None
            if last_text_offset < opening.end:
                role = "word" if last_word_offset >= opening.end else "standalone"
            else:
                role = _classify_attached_pair(line, opening, span)
            if role:
                del merged[merged_counts[partners[index]] :]
                span = MaskedSpan(opening.start, span.end, role, "")
        merged.append(span)
    return merged


def _classify_attached_pair(line: str, opening: MaskedSpan, closing: MaskedSpan) -> SpanRole | None:
    """Return the role of an exponent, index or footnote mark, or None for any other pair."""
    if not opening.start or closing.start - opening.end > MAX_INDEX_LENGTH:
        return None
    previous_character = line[opening.start - 1]
    content = line[opening.end : closing.start]
    if previous_character.isdigit() and content.isalnum() and content.isascii():  # 10⁶, 1st
        return "word"
    if not content.isdigit() or is_unspaced(previous_character):
        return None
    if _PREFIX.match(line, max(0, opening.start - 30), opening.start):  # H₂O, m²
        return "word"
    return "standalone" if previous_character.isalpha() or previous_character in ".," else None
