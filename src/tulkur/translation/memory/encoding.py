"""Encodes a memory entry as the model would read and write it for a new sentence."""

from collections.abc import Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from tulkur.formats.message_syntax.access_keys import MARKERS, remove_access_keys
from tulkur.text.masked_spans import MaskedSpan, find_syntax_spans, merge_spans
from tulkur.text.masked_text import WORD_BOUNDARY, MaskedText, normalize_boundaries
from tulkur.translation.memory.translation_memory import FuzzyMatch
from tulkur.translation.segmentation import Segmenter
from tulkur.utils.replacements import apply_replacements


class EncodedMatch(NamedTuple):
    """A `FuzzyMatch` as ids in reading order, without prefix and EOS."""

    source_ids: list[int]
    target_ids: list[int]
    similarity: float
    coverage: float


def encode_match(segmenter: Segmenter, query: MaskedText, fuzzy_match: FuzzyMatch) -> EncodedMatch:
    """Encode both sides of an entry.

    Tags and access keys are removed. Each placeholder becomes that of its counterpart in `query`.
    """
    match, similarity, coverage = fuzzy_match
    sides: Sequence[str] = (match.source, match.target)
    if set(MARKERS).isdisjoint(query.source):
        sides = remove_access_keys(match.source, match.target) or sides
    if segmenter.protects:
        side_spans = [
            merge_spans(text, find_syntax_spans(text, query.placeholder_style)) for text in sides
        ]
        source_words = [span for span in side_spans[0] if span.role == "word"]
        placeholders = _map_placeholders(source_words, query.words)
        sides = [
            segmenter.coverage.normalize(_mask_spans(text, spans, placeholders))
            for text, spans in zip(sides, side_spans, strict=True)
        ]
    source, target = sides
    source_ids = segmenter.model.source.encode_text(source)[: segmenter.max_tokens]
    target_ids = segmenter.model.target.encode_text(target)[: segmenter.max_tokens]
    return EncodedMatch(source_ids, target_ids, similarity, coverage)


def _map_placeholders(
    spans: Sequence[MaskedSpan], query_spans: Sequence[MaskedSpan]
) -> dict[str, list[str]]:
    """Return the query's placeholders for each text of `spans`, aligned by edit distance."""
    placeholders: dict[str, list[str]] = {}
    texts = [span.text for span in spans]
    for block in Levenshtein.opcodes(texts, [span.text for span in query_spans]):
        old_texts = texts[block.src_start : block.src_end]
        new_spans = query_spans[block.dest_start : block.dest_end]
        for text, span in zip(old_texts, new_spans, strict=False):
            placeholders.setdefault(text, []).append(span.placeholder)
    return placeholders


def _mask_spans(text: str, spans: Sequence[MaskedSpan], placeholders: dict[str, list[str]]) -> str:
    """Remove the tags, and the words for which `placeholders` has no entry left."""
    if not spans:
        return text
    pending = {span_text: iter(values) for span_text, values in placeholders.items()}
    replacements = []
    for span in spans:
        replacement = "" if span.role in ("open", "close") else WORD_BOUNDARY
        if span.text in pending:
            replacement = next(pending[span.text], WORD_BOUNDARY)
        replacements.append((span.start, span.end, replacement))
    return normalize_boundaries(apply_replacements(text, replacements))
