"""One sentence with its masked spans: the text that the model reads, and the way back."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count

import regex

from tulkur.text.masked_spans import TAG_ROLES, MaskedSpan, blank_out_spans
from tulkur.text.placeholders import PlaceholderStyle, iter_placeholders
from tulkur.text.scripts import is_unspaced
from tulkur.utils.replacements import Replacement, apply_replacements

WORD_BOUNDARY = "\0"
"""Stands in `MaskedText.plain` where the source separates two words without a space."""
FIRST_SUBSTITUTE_NUMBER = 23  # a plural that models write in digits

_NATIVE_PLACEHOLDER = regex.compile(r"⟦\d+⟧")
_POSITIONAL_DIRECTIVE = regex.compile(r"%[-+#.\d]{0,20}[a-zA-Z@]|\{(?:[:!][^{}]{0,80})?\}")
_NAMED_DIRECTIVE = regex.compile(r"://|%[A-Z_]{2,}%|%L\d|`")
_INTEGER = regex.compile(r"\P{N}*(?P<digits>[0-9]+)\P{N}*")
_BOUNDARY_BESIDE_PUNCTUATION = regex.compile(r"(?<![ \0])[ \0]*\0(?=[.,;:!?)])|(?<=\()\0[ \0]*")
_SPACED_IN_FRENCH = ":;!?«»%"


class MaskedText:
    """A sentence and its spans, whose offsets refer to `source`."""

    def __init__(
        self,
        source: str,
        spans: Sequence[MaskedSpan] = (),
        placeholder_style: PlaceholderStyle = "native",
    ) -> None:
        self.source = source
        self.placeholder_style = placeholder_style
        self.spans: Sequence[MaskedSpan] = ()
        self.words: Sequence[MaskedSpan] = ()
        self.tags: Sequence[MaskedSpan] = ()
        self.plain = source
        """The source with placeholders for words and substitutes, and without tags."""
        self.readable_source = source
        """The source with spaces over the spans that always return, at unchanged offsets."""
        self.offsets: dict[MaskedSpan, int] = {}
        """The offset of each span in `plain`."""
        if spans:
            self.spans = list(self._assign_placeholders(spans))
            self.words = [span for span in self.spans if span.role == "word"]
            self.tags = [span for span in self.spans if span.role in TAG_ROLES]
            self.readable_source = blank_out_spans(source, self.spans, " ")
            self._render()

    def add_spans(self, new_spans: Sequence[MaskedSpan]) -> MaskedText:
        """Return a copy with further spans, which replace the substitutes that they overlap.

        A new span that overlaps any other span is ignored.
        """
        spans = list(self.spans)
        for new in new_spans:
            overlapping = [span for span in spans if span.overlaps(new.start, new.end)]
            if all(span.role == "substitute" and span in self.spans for span in overlapping):
                spans = [span for span in spans if span not in overlapping]
                spans.append(new)
        return MaskedText(self.source, sorted(spans), self.placeholder_style)

    def truncate(self, offset: int) -> MaskedText:
        """Return the part before the source character `offset`, without its trailing spaces."""
        spans = [span for span in self.spans if span.end <= offset]
        return MaskedText(self.source[:offset].rstrip(), spans, self.placeholder_style)

    def get_model_input(self, with_placeholders: bool = True) -> str:
        """Return the text to encode, optionally without the placeholders of words."""
        if not self.spans:
            return self.source
        if with_placeholders:
            return normalize_boundaries(self.plain)
        ranges = ((self.offsets[span], len(span.placeholder)) for span in self.words)
        removals = ((start, start + length, WORD_BOUNDARY) for start, length in ranges)
        return normalize_boundaries(apply_replacements(self.plain, removals))

    def get_readable_target(self, target: str) -> str:
        """Return the part of a model's output that corresponds to `readable_source`."""
        if not self.spans:
            return target
        replacements = (
            (start, end, span.text if span.role == "substitute" else " ")
            for span, start, end in self.find_placeholders(target)
        )
        return apply_replacements(target, replacements)

    def find_placeholders(self, target: str) -> Iterator[tuple[MaskedSpan, int, int]]:
        """Yield each occurrence of a placeholder in `target` with its span, start and end."""
        spans = {span.placeholder: span for span in self.spans if span.placeholder}
        if spans:
            for match in _compile_placeholder_pattern(tuple(spans)).finditer(target):
                yield spans[match[0]], match.start(), match.end()

    def find_missing_spans(self, target: str) -> list[MaskedSpan]:
        """Return the words and substitutes whose placeholder is not in `target`."""
        present = {span.placeholder for span, _, _ in self.find_placeholders(target)}
        return [span for span in self.spans if span.placeholder and span.placeholder not in present]

    def has_reordered_directives(self, target: str) -> bool:
        """Return whether `target` reorders directives that a program fills by position."""
        spans = dict.fromkeys(span for span, _, _ in self.find_placeholders(target))
        directives = list(filter(_is_positional, spans))
        return directives != sorted(directives)

    def remove_extra_placeholders(self, target: str) -> str:
        """Delete each repetition of a word's placeholder, and those that the source lacks."""
        if not self.words and "⟦" not in target:
            return target
        seen: dict[MaskedSpan, int] = {}
        ranges = set()
        for span, start, end in self.find_placeholders(target):
            if span.role == "word" and seen.setdefault(span, start) != start:
                ranges.add((start, end))
        placeholders = {span.placeholder for span in self.words}
        for match in _NATIVE_PLACEHOLDER.finditer(target):
            if match[0] not in placeholders and match[0] not in self.plain:
                ranges.add(match.span())
        if not ranges:
            return target
        return normalize_boundaries(
            apply_replacements(target, ((*bounds, WORD_BOUNDARY) for bounds in ranges))
        )

    def restore(self, target: str, tag_edits: Iterable[Replacement] = ()) -> str:
        """Replace the placeholders in `target`, and apply the edits that insert its tags."""
        if not self.spans:
            return target
        edits = list(tag_edits)
        directives = filter(_is_positional, self.words)
        for span, start, end in self.find_placeholders(target):
            text = next(directives).text if _is_positional(span) else span.text
            edits.append((start, end, text))
            if span.role == "word":
                edits += self._find_added_spaces(span, target, start, end)
        pieces = []
        offset = 0
        for start, end, text in sorted(edits, key=lambda edit: edit[:2]):
            # A tag's offset may lie inside a placeholder, and two edits may delete one space.
            pieces += [target[offset:start], text]
            offset = max(offset, end)
        return "".join(pieces) + target[offset:]

    def _find_added_spaces(
        self, span: MaskedSpan, target: str, start: int, end: int
    ) -> Iterator[Replacement]:
        """Yield deletions for the spaces that the model added beside an attached placeholder."""
        plain_start = self.offsets[span]
        plain_end = plain_start + len(span.placeholder)
        sides = [
            (self.plain[:plain_start][-1:], self.source[: span.start][-1:], start - 1, start - 2),
            (self.plain[plain_end:][:1], self.source[span.end :][:1], end, end + 1),
        ]
        for plain_neighbor, source_neighbor, space_offset, neighbor_offset in sides:
            if not 0 <= neighbor_offset < len(target) or target[space_offset] != " ":
                continue
            target_neighbor = target[neighbor_offset]
            if source_neighbor.isalnum():
                is_attached = target_neighbor.isalnum() and not is_unspaced(source_neighbor)
            else:
                is_attached = plain_neighbor == target_neighbor not in f" {_SPACED_IN_FRENCH}"
            if is_attached:
                yield space_offset, space_offset + 1, ""

    def _assign_placeholders(self, spans: Sequence[MaskedSpan]) -> Iterator[MaskedSpan]:
        placeholders = iter_placeholders(self.source, self.placeholder_style)
        unused_numbers = (
            number
            for number in map(str, count(FIRST_SUBSTITUTE_NUMBER))
            if number not in self.source
        )
        for span in spans:
            if span.role == "word":
                span = span._replace(placeholder=next(placeholders))
            elif span.role == "substitute" and not span.placeholder:
                integer = _INTEGER.fullmatch(span.text)
                has_sign = integer and integer["digits"] != span.text
                if integer and has_sign and self.source.count(integer["digits"]) == 1:
                    span = span._replace(placeholder=integer["digits"])
                else:
                    span = span._replace(placeholder=next(unused_numbers))
            yield span

    def _render(self) -> None:
        plain = ""
        offset = 0
        previous_role = None
        for span in self.spans:
            plain += self.source[offset : span.start]
            next_character = self.source[span.end : span.end + 1]
            # <b>One</b><i>Two</i> has two words, but <b>Hel</b><i>lo</i> has one.
            follows_pair = previous_role == "close" and offset == span.start
            starts_word = span.role == "open" and follows_pair and not next_character.islower()
            if starts_word or (span.role == "word" and plain[-1:].isalnum()):
                plain += WORD_BOUNDARY
            self.offsets[span] = len(plain)
            plain += span.placeholder
            has_ellipsis = span.role == "close" and not span.text.startswith("<")
            if (
                span.role == "standalone"
                or has_ellipsis
                or (span.role == "word" and self._is_followed_by_word(span))
            ):
                plain += WORD_BOUNDARY
            offset = span.end
            previous_role = span.role
        self.plain = plain + self.source[offset:]

    def _is_followed_by_word(self, word: MaskedSpan) -> bool:
        offset = word.end
        for span in self.spans:
            if span.start == offset and span.role in ("open", "close"):
                offset = span.end
        return self.source[offset : offset + 1].isalnum()


def normalize_boundaries(text: str) -> str:
    """Turn each `WORD_BOUNDARY` into a space, except beside punctuation, and squeeze spaces."""
    text = _BOUNDARY_BESIDE_PUNCTUATION.sub("", text).replace(WORD_BOUNDARY, " ")
    return " ".join(filter(None, text.split(" ")))


def _is_positional(span: MaskedSpan) -> bool:
    if span.role != "word" or _NAMED_DIRECTIVE.search(span.text.replace("%%", "")):
        return False
    return bool(_POSITIONAL_DIRECTIVE.search(span.text.replace("%%", "")))


@lru_cache(1024)
def _compile_placeholder_pattern(placeholders: tuple[str, ...]) -> regex.Pattern[str]:
    """Match no part of a longer number. A name may have an inflectional suffix."""
    alternatives = []
    for placeholder in sorted(placeholders, key=len, reverse=True):
        pattern = regex.escape(placeholder)
        if placeholder[0].isdigit():
            pattern = rf"(?<!\d|\d[.,]|X){pattern}(?![.,]?\d)"
        elif placeholder[-1].isdigit():
            pattern += r"(?!\d)"
        elif placeholder[0].isalpha():
            pattern = rf"(?<!\w){pattern}"
        alternatives.append(pattern)
    return regex.compile("|".join(alternatives))
