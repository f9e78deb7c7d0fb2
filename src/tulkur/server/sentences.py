"""Translates a text sentence by sentence, so that each sentence has its own alternatives."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tulkur.formats.messages import has_selectors
from tulkur.server.registry import Direction
from tulkur.server.translations import describe_quality, merge_translations, translate_texts
from tulkur.text.scripts import is_unspaced
from tulkur.text.sentences import Range, trim_range
from tulkur.translation.results import Translation
from tulkur.translation.translator import Translator


class SentenceResults(NamedTuple):
    """The translation of a text, and the response field that describes its sentences."""

    translation: Translation
    sentences: list[dict[str, Any]]


async def translate_sentences(
    direction: Direction | None,
    texts: Sequence[str],
    terms: Mapping[str, str] | None,
    **options: Any,
) -> list[SentenceResults]:
    """Return each text's translation, with the offsets and the translations of its sentences."""

    def find_ranges() -> list[list[Range]]:
        translator = direction.translator if direction else None
        return [list(_iter_sentence_ranges(translator, text)) for text in texts]

    def build_results() -> list[SentenceResults]:
        pending_lists = iter(n_best_lists)
        return [
            _join_sentences(text, ranges, pending_lists)
            for text, ranges in zip(texts, range_lists, strict=True)
        ]

    range_lists = await asyncio.to_thread(find_ranges)
    sentences = [
        text[start:end]
        for text, ranges in zip(texts, range_lists, strict=True)
        for start, end in ranges
    ]
    n_best_lists = await translate_texts(direction, sentences, terms, **options)
    return await asyncio.to_thread(build_results)


def _iter_sentence_ranges(translator: Translator | None, text: str) -> Iterator[Range]:
    offset = 0
    for line in text.split("\n"):
        if line.strip():
            ranges = _split_line(translator, line) or [trim_range(line, 0, len(line))]
            yield from ((offset + start, offset + end) for start, end in ranges)
        offset += len(line) + 1


def _split_line(translator: Translator | None, line: str) -> list[Range]:
    """Return the ranges that `translator` would search separately, or none to keep `line` whole."""
    if translator is None or translator.is_remote or ("{" in line and has_selectors(line)):
        return []
    if translator.find_exact_match(line):
        return []
    segmented = translator.pipeline.segmenter.split(line, True)
    ranges = []
    offset = 0
    for separator, segment in zip(segmented.separators, segmented.segments, strict=False):
        start = offset + len(separator)
        offset = start + len(segment.masked.source)
        ranges.append((start, offset))
    # The segmenter removes a line's own prefix and soft hyphens, which shifts the offsets.
    return ranges if offset + len(segmented.separators[-1]) == len(line) else []


def _join_sentences(
    text: str, ranges: Sequence[Range], n_best_lists: Iterator[list[Translation]]
) -> SentenceResults:
    """Take one of `n_best_lists` for each of the `ranges` of `text`."""
    pieces: list[str] = []
    best_translations = []
    sentences = []
    source_offset = 0
    target_offset = 0
    for (start, end), translations in zip(ranges, n_best_lists, strict=False):
        best = translations[0]
        separator = text[source_offset:start]
        if pieces and not separator and not is_unspaced(best.text[:1]):
            separator = " "
        pieces += [separator, best.text]
        best_translations.append(best)
        sentences.append(
            {
                "source": text[start:end],
                "sourceOffset": start,
                "targetOffset": target_offset + len(separator),
                "translations": _describe_translations(translations),
            }
        )
        source_offset = end
        target_offset += len(separator) + len(best.text)
    translated_text = "".join([*pieces, text[source_offset:]])
    flags = [flag for best in best_translations for flag in best.flags]
    return SentenceResults(merge_translations(translated_text, best_translations, flags), sentences)


def _describe_translations(translations: Sequence[Translation]) -> list[dict[str, Any]]:
    descriptions: dict[str, dict[str, Any]] = {}
    for translation in translations:
        description = {"text": translation.text, "links": translation.links or ()}
        descriptions.setdefault(translation.text, description | describe_quality(translation))
    return list(descriptions.values())
