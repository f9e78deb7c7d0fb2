"""Splits a line into the segments that a model reads, and joins their translations."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.networks.inputs import split_streams
from tulkur.settings import count_available_cores
from tulkur.text.casing import is_uppercase, truecase
from tulkur.text.coverage import TokenizerCoverage, remove_break_hints
from tulkur.text.masked_spans import (
    TAG_ROLES,
    MaskedSpan,
    blank_out_spans,
    find_syntax_spans,
    match_tag_pairs,
    merge_spans,
)
from tulkur.text.masked_text import MaskedText
from tulkur.text.placeholders import MAX_PLACEHOLDERS, may_have_spans
from tulkur.text.scripts import is_unspaced
from tulkur.text.sentences import (
    Range,
    find_sentence_ranges,
    find_split_point,
    may_have_boundary,
    trim_range,
)
from tulkur.translation.codec import InputFormatError, encode_streams, split_sources
from tulkur.translation.settings import ModelSettings

MAX_SENTENCE_TOKENS = 128  # models trained on sentences drop content beyond about this
MAX_SEGMENT_TOKENS = 1024  # with sentence splitting off
MAX_SEGMENT_SPANS = 64
MAX_CHARACTERS_PER_TOKEN = 50  # a longer range is split without being encoded

_LETTER = re.compile(r"[^\W\d_]")
_ALPHANUMERIC = re.compile(r"[^\W_]")
_SPACES = re.compile(" *")
_LINE_BREAKS = re.compile("[\r\v\f\x1c-\x1e\x85\u2028\u2029]")
# A newline or tab, a dot leader or a rule. `re` scans much faster for one leading character set.
_CELL_SEPARATOR = re.compile(r"([-._=*·~\t\n])(?:(?<=[\t\n])|(?: ?\1){5,})")


class Segment(NamedTuple):
    ids: list[int]  # with the prefix and the end token
    masked: MaskedText
    prefix: str = ""
    is_uppercase: bool = False  # the source was in capitals before it was truecased


class Line(NamedTuple):
    segments: list[Segment]
    separators: list[str]  # copied verbatim: one before each segment, and one after the last
    flags: tuple[str, ...] = ()

    def join(self, translations: Sequence[str]) -> str:
        """Return the line with one translation in place of each segment."""
        if len(translations) == 1:
            return translations[0].join(self.separators)
        pieces = [self.separators[0]]
        for text, separator in zip(translations, self.separators[1:], strict=True):
            # Chinese has no space between sentences, but its translation may need one.
            if len(pieces) > 1 and not pieces[-1] and not is_unspaced(text[:1]):
                pieces.append(" ")
            pieces += [text, separator]
        return "".join(pieces)


class Segmenter:
    def __init__(self, model: Model, settings: ModelSettings, max_tokens: int) -> None:
        self.model = model
        self.vocabulary = model.source
        self.max_tokens = max_tokens
        self.max_sentence_tokens = min(max_tokens, MAX_SENTENCE_TOKENS)
        self.thread_count = settings.threads or count_available_cores()
        self.prompt = model.prompt_format.resolve(
            settings.source_language, settings.target_language, settings.source_prefix
        )
        self.protects = settings.protect and not model.factors
        self.recases = settings.recase and self.vocabulary.placeholder_style != "pretokenized"
        self.coverage = TokenizerCoverage(model.source, model.target)
        source_language = self.prompt.source_language
        target_language = self.prompt.target_language
        self.source_base_language = source_language.base if source_language else None
        self.target_base_language = target_language.base if target_language else None
        if self.prompt.prefix and model.config.input_stream_count > 1:
            raise TulkurError("a model with several sources or factors takes no --source-prefix")
        if len(self.vocabulary.encode(self.prompt.prefix)) > self.max_sentence_tokens // 2:
            raise TulkurError("--source-prefix leaves too little room for a sentence; shorten it")

    def encode(self, text: str, prefix: str) -> list[int]:
        """Return the ids of `prefix` and `text`, with the end token."""
        return self.encode_batch([(text, prefix)])[0]

    def encode_batch(self, sources: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Return the ids of each (text, prefix) pair, with the end token."""
        if self.model.config.input_stream_count > 1:
            return [encode_streams(self.model, text) for text, _ in sources]
        texts = [prefix + _LINE_BREAKS.sub(" ", text) for text, prefix in sources]
        id_lists = self.vocabulary.encode_batch(texts, self.thread_count)
        return [[*ids, self.vocabulary.eos_id] for ids in id_lists]

    def encode_masked(
        self, masked: MaskedText, prefix: str, with_placeholders: bool = True
    ) -> list[int]:
        """Return the ids of the text that the model reads for `masked`."""
        text = masked.get_model_input(with_placeholders)
        return self.encode(self.coverage.normalize(text) if self.protects else text, prefix)

    def split_lines(
        self, lines: Sequence[str], split_sentences: Sequence[bool], first_line_index: int = 0
    ) -> list[Line]:
        """Return what `split` returns for each line. Plain sentences are encoded in one batch.

        Raises:
            TulkurError: If a line, numbered from `first_line_index`, lacks a source or a factor.
        """
        results = {}
        plain_lines = {}
        has_one_stream = self.model.config.input_stream_count == 1
        for index, line in enumerate(lines):
            text, prefix = self.prompt.split_line(line)
            if has_one_stream and self._is_plain_sentence(text):
                plain_lines[index] = (text, prefix)
                continue
            try:
                results[index] = self.split(line, split_sentences[index])
            except InputFormatError as error:
                raise TulkurError(f"line {first_line_index + index + 1} is {error}") from None
        id_lists = self.encode_batch(
            [(text.strip(), prefix) for text, prefix in plain_lines.values()]
        )
        placeholder_style = self.vocabulary.placeholder_style
        for (index, (text, prefix)), ids in zip(plain_lines.items(), id_lists, strict=True):
            if len(ids) > self.max_sentence_tokens:
                results[index] = self.split(lines[index], split_sentences[index])
                continue
            sentence = text.strip()
            leading_space, _, trailing_space = text.partition(sentence)
            segment = Segment(ids, MaskedText(sentence, (), placeholder_style), prefix)
            results[index] = Line([segment], [leading_space, trailing_space])
        return [results[index] for index in range(len(lines))]

    def _is_plain_sentence(self, text: str) -> bool:
        """Return True only if `split` would not mask, recase, skip or divide `text`."""
        if len(text) >= MAX_CHARACTERS_PER_TOKEN * self.max_sentence_tokens:
            return False
        if self.protects and (
            not self.coverage.covers(text)
            or may_have_spans(text)
            or remove_break_hints(text) != text
        ):
            return False
        if text.isupper() or may_have_boundary(text) or _CELL_SEPARATOR.search(text):
            return False
        return bool(_LETTER.search(text))

    def split(self, line: str, split_sentences: bool) -> Line:
        """Mask `line` and split it into cells and, with `split_sentences`, into sentences."""
        line, prefix = self.prompt.split_line(line)
        if not line.strip():
            return Line([], [""])
        if self.model.config.input_stream_count > 1:
            return Line([self._create_multi_stream_segment(line)], ["", ""])
        spans: list[MaskedSpan] = []
        flags: tuple[str, ...] = ()
        if self.protects:
            line = remove_break_hints(line)
            spans, flags = self._find_spans(line)
        blanked = blank_out_spans(line, spans) if spans else line
        partners = match_tag_pairs(spans)
        max_tokens = min(
            self.max_tokens, MAX_SENTENCE_TOKENS if split_sentences else MAX_SEGMENT_TOKENS
        )

        result = Line([], [], flags)
        offset = 0
        pending_ranges = list(self._iter_ranges(blanked, split_sentences))[::-1]
        while pending_ranges:
            start, end = pending_ranges.pop()
            first = bisect_left(spans, (start,))
            last = bisect_left(spans, (end,))
            range_spans = spans[first:last]
            if not self._has_words(line, start, end, range_spans):
                continue
            word_count = [span.role for span in range_spans].count("word")
            if (
                word_count <= MAX_PLACEHOLDERS
                and last - first <= MAX_SEGMENT_SPANS
                and end - start < MAX_CHARACTERS_PER_TOKEN * max_tokens
            ):
                bounds = _include_paired_tags(line, spans, partners, first, last, (start, end))
                segment = self._create_segment(line, bounds, spans, prefix)
                if len(segment.ids) <= max_tokens or end - start == 1:
                    del segment.ids[max_tokens:]
                    result.segments.append(segment)
                    result.separators.append(line[offset : bounds[0]])
                    offset = bounds[1]
                    continue
            middle = _move_out_of_spans(find_split_point(blanked, start, end), range_spans, start)
            if middle < end:
                pending_ranges += [
                    trim_range(blanked, middle, end),
                    trim_range(blanked, start, middle),
                ]
        result.separators.append(line[offset:])
        return result

    def _find_spans(self, line: str) -> tuple[list[MaskedSpan], tuple[str, ...]]:
        """Return the spans to mask, and the flags for text that stays untranslated in them."""
        spans = find_syntax_spans(line, self.vocabulary.placeholder_style)
        if self.coverage.covers(line):
            return (merge_spans(line, spans) if spans else spans), ()
        text = blank_out_spans(line, spans, word_filler=" ")
        uncovered_spans = self.coverage.find_spans(text)
        words = [span.text for span in uncovered_spans if span.role == "word"]
        flags: tuple[str, ...] = ()
        if words and 2 * len(_LETTER.findall("".join(words))) > len(_LETTER.findall(text)):
            flags = ("copied",)
        elif any(map(self.coverage.is_native_word, words)):
            flags = ("characters",)
        return merge_spans(line, _merge_sorted(spans, uncovered_spans)), flags

    def _has_words(self, line: str, start: int, end: int, spans: Sequence[MaskedSpan]) -> bool:
        """From only punctuation, numbers and placeholders, a model invents a sentence."""
        pattern = _LETTER if self.protects else _ALPHANUMERIC
        for span in spans:
            if pattern.search(line, start, span.start) or span.placeholder:
                return True
            start = span.end
        return bool(pattern.search(line, start, end))

    def _create_segment(
        self, line: str, bounds: Range, line_spans: Sequence[MaskedSpan], prefix: str
    ) -> Segment:
        start, end = bounds
        source = line[start:end]
        spans = line_spans[bisect_left(line_spans, (start,)) : bisect_left(line_spans, (end,))]
        spans = [span._replace(start=span.start - start, end=span.end - start) for span in spans]
        masked = MaskedText(source, spans, self.vocabulary.placeholder_style)
        was_truecased = False
        if self.recases and is_uppercase(readable := masked.readable_source):
            recased = truecase(readable, self.source_base_language, self.count_tokens)
            was_truecased = recased != readable
            characters = zip(source, readable, recased, strict=True)
            source = "".join(new if old != new else original for original, old, new in characters)
            masked = MaskedText(source, spans, self.vocabulary.placeholder_style)
        return Segment(self.encode_masked(masked, prefix), masked, prefix, was_truecased)

    def count_tokens(self, word: str) -> int:
        """Count the source tokens of `word`."""
        return len(self.vocabulary.encode(word))

    def _create_multi_stream_segment(self, line: str) -> Segment:
        """Several sources would not split alike, so the line is one segment."""
        masked_sources = []
        for source in split_sources(line, self.model.config.sources):
            spans = self._find_spans(source)[0] if self.protects else []
            masked_sources.append(MaskedText(source, spans, self.vocabulary.placeholder_style))
        ids = self.encode("\t".join(masked.get_model_input() for masked in masked_sources), "")
        if max(map(len, split_streams(ids))) > min(self.max_tokens, MAX_SEGMENT_TOKENS):
            raise InputFormatError("too long; give one sentence a line")
        return Segment(ids, masked_sources[0])

    def _iter_ranges(self, blanked: str, split_sentences: bool) -> Iterator[Range]:
        """Yield the range of each sentence of each cell."""
        separators = [match.span() for match in _CELL_SEPARATOR.finditer(blanked)]
        start = 0
        for end, next_start in (*separators, (len(blanked), 0)):
            if split_sentences:
                for first, last in find_sentence_ranges(
                    blanked[start:end], self.source_base_language
                ):
                    yield start + first, start + last
            else:
                yield trim_range(blanked, start, end)
            start = next_start


def _merge_sorted(
    syntax_spans: Sequence[MaskedSpan], uncovered_spans: Sequence[MaskedSpan]
) -> list[MaskedSpan]:
    """Return both lists in order. An uncovered span absorbs a syntax span that lies inside it."""
    spans: list[MaskedSpan] = []
    for span in sorted([*syntax_spans, *uncovered_spans]):
        if not spans or span.start >= spans[-1].end:
            spans.append(span)
    return spans


def _include_paired_tags(
    line: str,
    spans: Sequence[MaskedSpan],
    partners: dict[int, int],
    first: int,
    last: int,
    bounds: Range,
) -> Range:
    """Extend `bounds`, which hold `spans[first:last]`, to the partners of the tags inside them.

    An example is the `<b>` of `<b>Save</b> it`. A partner beyond other text stays outside.
    """
    start, end = bounds
    offset = start
    for index in range(first - 1, max(first - MAX_SEGMENT_SPANS, -1), -1):
        if not _is_adjacent_tag(line, spans[index], spans[index].end, offset):
            break
        offset = spans[index].start
        if first <= partners.get(index, -1) < last:
            start = offset
    offset = end
    for index in range(last, min(last + MAX_SEGMENT_SPANS, len(spans))):
        if not _is_adjacent_tag(line, spans[index], offset, spans[index].start):
            break
        offset = spans[index].end
        if first <= partners.get(index, -1) < last:
            end = offset
    return start, end


def _is_adjacent_tag(line: str, span: MaskedSpan, gap_start: int, gap_end: int) -> bool:
    is_inline_tag = span.role in TAG_ROLES and span.role != "block"
    return is_inline_tag and bool(_SPACES.fullmatch(line, gap_start, gap_end))


def _move_out_of_spans(offset: int, spans: Sequence[MaskedSpan], range_start: int) -> int:
    for span in spans:
        if span.start < offset < span.end:
            return span.start if span.start > range_start else span.end
    return offset
