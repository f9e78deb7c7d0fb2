"""Shows a sentence's tags to a language model as numbered markers, and reads them back.

The markers in an answer only provide a word alignment. The real tags are inserted by the same
projection as for a local model, so they nest as in the source whatever the answer is.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, override

import numpy as np

from tulkur.ops.interface import Floats
from tulkur.text.masked_spans import MaskedSpan
from tulkur.text.masked_text import MaskedText, normalize_boundaries
from tulkur.text.scripts import is_unspaced
from tulkur.translation.candidates import Candidate
from tulkur.translation.encoder_alignment import add_encoder_evidence
from tulkur.translation.restoration import SpanRestorer
from tulkur.translation.tag_projection import TagNode, build_tag_tree
from tulkur.translation.word_alignment import WordAlignment, Words

DISTANCE_COST = 8.0  # in nats, for the distance between the two ends of a sentence
COPY_BONUS = 6.0  # in nats, for a word that is spelled like the source word
MIN_ENCODER_RELIABILITY = 0.5

_MARKER = re.compile(r"< ?(/?) ?([gx]) ?(\d{1,3}) ?/? ?>", re.IGNORECASE)


class Marker(NamedTuple):
    offset: int  # in the text without markers
    text: str  # <g1> and </g1> for a pair, <x2/> for a single tag


class Region(NamedTuple):
    """The position of a word relative to the markers."""

    enclosing_pairs: frozenset[str]
    preceding_single_tags: frozenset[str]


def list_source_markers(masked: MaskedText) -> list[Marker]:
    """Return a marker for each tag whose position depends on the translation, in order."""
    if not masked.tags:
        return []
    words = Words(masked.plain)
    texts: dict[MaskedSpan, str] = {}
    for number, node in enumerate(_iter_inner_nodes(build_tag_tree(masked, words), len(words)), 1):
        if node.closing:
            texts[node.opening] = f"<g{number}>"
            texts[node.closing] = f"</g{number}>"
        else:
            texts[node.opening] = f"<x{number}/>"
    return [Marker(masked.offsets[tag], texts[tag]) for tag in masked.tags if tag in texts]


def insert_markers(masked: MaskedText, markers: Sequence[Marker]) -> str:
    """Return the model's input with `markers`, which come from `list_source_markers`."""
    if not markers:
        return masked.get_model_input()
    text = masked.plain
    for offset, marker_text in reversed(markers):
        text = text[:offset] + marker_text + text[offset:]
    return normalize_boundaries(text)


def split_markers(tagged_text: str) -> tuple[str, list[Marker]]:
    """Return `tagged_text` without its markers, and the markers in their standard spelling."""
    text = ""
    markers = []
    offset = 0
    for match in _MARKER.finditer(tagged_text):
        slash, letter, number = match.groups()
        text += tagged_text[offset : match.start()]
        offset = match.end()
        is_single = letter.lower() == "x"
        markers.append(Marker(len(text), f"<x{number}/>" if is_single else f"<{slash}g{number}>"))
        neighbors = text[-1:] + tagged_text[offset : offset + 1]
        if is_single and neighbors.isalnum() and not is_unspaced(neighbors[0]):
            text += " "
    return text + tagged_text[offset:], markers


def are_markers_intact(expected: Sequence[Marker], tagged_text: str) -> bool:
    """Return whether `tagged_text` has each of `expected` once, and a word in each pair."""
    text, actual = split_markers(tagged_text)
    counts = Counter(marker.text for marker in actual)
    if any(counts[marker.text] != 1 for marker in expected):
        return False
    offsets = {marker.text: marker.offset for marker in actual}
    return all(
        any(map(str.isalnum, text[offsets[marker.text.replace("/", "")] : offsets[marker.text]]))
        for marker in expected
        if marker.text.startswith("</")
    )


class MarkerAlignment(WordAlignment):
    """An alignment that is exact at the boundaries of tags, so a range needs no shape costs."""

    @override
    def score_ranges(self, start: int, end: int) -> Floats:
        word_scores = self.weights[:, start:end].sum(axis=1) - 0.5
        sums = np.concatenate([[0.0], np.cumsum(word_scores)])
        return np.where(np.tri(len(sums), dtype=bool), -np.inf, sums - sums[:, None])


class MarkerRestorer(SpanRestorer):
    """Restores spans from the markers in an answer, since a remote model has no attention."""

    @override
    def restore_by_alignment(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        restored = []
        for candidate in candidates:
            source = self._analyze_source(candidate)
            source_words = Words(candidate.request.segment.masked.plain)
            target = Words(self._restore_case_and_ellipsis(candidate))
            weights = _compute_alignment_weights(candidate, source_words, target)
            alignment = MarkerAlignment(source_words, target, weights, deletion_losses={})
            masked = candidate.request.segment.masked
            markers = list_source_markers(masked)
            if self.encoder and not are_markers_intact(markers, candidate.tagged_text):
                restored.append(self._project_by_encoder(candidate, source.tag_tree, alignment))
            else:
                restored.append(self._project_spans(candidate, source.tag_tree, alignment))
        return restored

    def _project_by_encoder(
        self, candidate: Candidate, tag_tree: list[TagNode], prior: WordAlignment
    ) -> Candidate:
        """Restore an answer that lost its markers. An unreliable alignment is flagged "tags"."""
        alignment = WordAlignment(prior.source, prior.target, prior.weights, deletion_losses={})
        masked = candidate.request.segment.masked
        (alignment,) = add_encoder_evidence(self.encoder, [masked], [alignment])
        evidence = alignment.encoder_alignment
        if evidence is None or evidence.reliability < MIN_ENCODER_RELIABILITY:
            candidate = candidate.add_flag("tags")
        return self._project_spans(candidate, tag_tree, alignment)


def _iter_inner_nodes(nodes: Sequence[TagNode], word_count: int) -> Iterator[TagNode]:
    """Yield the nodes that are neither inside a word nor at the edges of the sentence."""
    for node in nodes:
        if node.splits_word:
            continue
        if 0 < node.start < word_count or 0 < node.end < word_count:
            yield node
        yield from _iter_inner_nodes(node.children, word_count)


def _list_regions(words: Words, markers: Sequence[Marker]) -> list[Region]:
    regions = []
    for start, end in zip(words.starts, words.ends, strict=True):
        opened = {text for offset, text in markers if offset < end and text.startswith("<g")}
        preceding = [text for offset, text in markers if offset <= start]
        closed = {text.replace("/", "") for text in preceding if text.startswith("</")}
        single_tags = frozenset(text for text in preceding if text.startswith("<x"))
        regions.append(Region(frozenset(opened - closed), single_tags))
    return regions


def _compute_alignment_weights(candidate: Candidate, source: Words, target: Words) -> Floats:
    """Return [target words, source words] weights that link only words of the same region.

    Within a region, they favor a similar position or the same spelling.
    """
    distances = np.subtract.outer(np.linspace(0, 1, len(target)), np.linspace(0, 1, len(source)))
    is_copy = np.equal.outer(
        np.array([form.lower() for form in target.forms], str),
        np.array([form.lower() for form in source.forms], str),
    )
    weights = np.exp(np.where(is_copy, COPY_BONUS, 0) - DISTANCE_COST * np.abs(distances))
    source_markers = list_source_markers(candidate.request.segment.masked)
    text, markers = split_markers(candidate.tagged_text)
    answer_words = Words(text)
    is_intact = are_markers_intact(source_markers, candidate.tagged_text)
    if source_markers and len(answer_words) and is_intact:
        expected_texts = {marker.text for marker in source_markers}
        markers = [marker for marker in markers if marker.text in expected_texts]
        source_regions = _list_regions(source, source_markers)
        answer_regions = _list_regions(answer_words, markers)
        # The pipeline rarely changes the number of words. If it has, they are mapped in proportion.
        for index, row in enumerate(weights):
            region = answer_regions[index * len(answer_regions) // len(target)]
            mask = [other == region for other in source_regions]
            if not any(mask):
                mask = [other.enclosing_pairs == region.enclosing_pairs for other in source_regions]
            row[np.logical_not(mask)] = 0
    return (weights / weights.sum(axis=1, keepdims=True).clip(min=1e-30)).astype(np.float32)
