"""Turns candidates with placeholders into final text, with every span of the source."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tulkur.text.casing import to_uppercase
from tulkur.text.encoder import TextEncoder
from tulkur.text.masked_spans import MaskedSpan
from tulkur.text.masked_text import WORD_BOUNDARY, MaskedText, normalize_boundaries
from tulkur.text.sentences import Range
from tulkur.translation.assembly import get_id_pairs, score_tokens
from tulkur.translation.candidates import Candidate
from tulkur.translation.encoder_alignment import add_encoder_evidence
from tulkur.translation.engine import InferenceEngine
from tulkur.translation.segmentation import Segmenter
from tulkur.translation.tag_projection import (
    TagNode,
    TagPosition,
    TagProjector,
    build_tag_tree,
    insert_missing_placeholders,
    iter_tag_pairs,
)
from tulkur.translation.word_alignment import WordAlignment, Words

ELLIPSES = ("...", "…")
_FINAL_ELLIPSIS = re.compile(r"(?<=\w)(?:\.\.\.|…)$")


class TaggedSource(NamedTuple):
    tag_tree: list[TagNode]
    pair_ranges: list[Range]  # of the source words in each pair that has other words beside it


def needs_alignment(candidate: Candidate) -> bool:
    """Return whether restoring `candidate` takes the model's attention."""
    masked = candidate.request.segment.masked
    if masked.tags:
        return True
    if not (masked.spans and candidate.check.flags):
        return False
    return any(span.is_required for span in masked.find_missing_spans(candidate.text))


def create_prefix_input(
    target_prefix: str, masked: MaskedText
) -> tuple[str, dict[MaskedSpan, int]]:
    """Return `target_prefix` with placeholders and without tags, and each tag's offset in it."""
    for span in masked.spans:
        if span.placeholder:
            target_prefix = target_prefix.replace(span.text, span.placeholder, 1)
    tags = list(masked.tags)
    text = ""
    offsets = {}
    while matches := [
        (target_prefix.find(tag.text), tag) for tag in tags if tag.text in target_prefix
    ]:
        offset, tag = min(matches)
        tags.remove(tag)
        text += target_prefix[:offset]
        offsets[tag] = len(" ".join(f"{text}.".split())) - 1
        target_prefix = target_prefix[offset + len(tag.text) :]
    return " ".join((text + target_prefix).split()), offsets


def align_candidates(
    engine: InferenceEngine,
    segmenter: Segmenter,
    candidates: Sequence[Candidate],
    word_ranges: Sequence[Sequence[Range]],
    texts: Sequence[str],
) -> list[WordAlignment]:
    """Align each candidate's source, as `MaskedText.plain` has it, with its translation.

    Args:
        word_ranges: For each candidate, the ranges of source words that will be looked up.
        texts: The text of each candidate, which may have another case.
    """
    sources = [Words(candidate.request.segment.masked.plain) for candidate in candidates]
    deletion_pairs = []
    for candidate, source, ranges, (_, target_ids) in zip(
        candidates, sources, word_ranges, get_id_pairs(engine, candidates), strict=True
    ):
        for start, end in ranges:
            before = source.text[: source.starts[start]]
            after = source.text[source.ends[end - 1] :]
            shortened = MaskedText(normalize_boundaries(before + WORD_BOUNDARY + after))
            ids = segmenter.encode_masked(shortened, candidate.request.segment.prefix)
            deletion_pairs.append((ids[-engine.target.max_tokens :], target_ids))
    deletion_scores = iter(engine.score_targets(deletion_pairs)[0])

    alignments = []
    model = engine.model
    for candidate, source, ranges, text, tokens in zip(
        candidates, sources, word_ranges, texts, score_tokens(engine, candidates), strict=True
    ):
        target = Words(text)
        # Subwords are matched to the text before it is put in capitals.
        spelled = Words(candidate.text) if candidate.request.segment.is_uppercase else target
        if len(spelled) != len(target):
            spelled = target
        target_matrix = spelled.assign_tokens(tokens.target[:-1], model.target)
        source_matrix = source.assign_tokens(tokens.source[:-1], model.source)
        attention = target_matrix @ tokens.attention[:-1, :-1] @ source_matrix.T
        losses = {
            word_range: target_matrix @ (tokens.scores - next(deletion_scores))[:-1]
            for word_range in ranges
        }
        alignments.append(WordAlignment.from_attention(source, target, attention, losses))
    return alignments


class SpanRestorer:
    def __init__(self, engine: InferenceEngine, segmenter: Segmenter) -> None:
        self.engine = engine
        self.segmenter = segmenter
        self.encoder: TextEncoder | None = None

    def restore(self, candidate: Candidate) -> Candidate:
        """Restore a candidate that has all its placeholders, and whose source has no tags."""
        segment = candidate.request.segment
        has_ellipsis = segment.masked.source.endswith(ELLIPSES)
        if not (segment.masked.spans or segment.is_uppercase or has_ellipsis):
            return candidate
        text = segment.masked.restore(self._restore_case_and_ellipsis(candidate))
        return candidate if text is candidate.text else candidate._replace(text=text)

    def restore_by_alignment(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Restore any candidates. One whose tags cannot all enclose words is flagged "tags"."""
        sources = [self._analyze_source(candidate) for candidate in candidates]
        texts = list(map(self._restore_case_and_ellipsis, candidates))
        word_ranges = [source.pair_ranges for source in sources]
        alignments = align_candidates(self.engine, self.segmenter, candidates, word_ranges, texts)
        masked_texts = [candidate.request.segment.masked for candidate in candidates]
        alignments = add_encoder_evidence(self.encoder, masked_texts, alignments)
        return [
            self._project_spans(candidate, source.tag_tree, alignment)
            for candidate, source, alignment in zip(candidates, sources, alignments, strict=True)
        ]

    def _analyze_source(self, candidate: Candidate) -> TaggedSource:
        masked = candidate.request.segment.masked
        words = Words(masked.plain)
        tag_tree = build_tag_tree(masked, words)
        pair_ranges = {(node.start, node.end) for node in iter_tag_pairs(tag_tree)}
        pair_ranges.discard((0, len(words)))
        # With several sources, the others would still have the deleted words.
        if self.engine.model.config.input_stream_count > 1:
            pair_ranges.clear()
        return TaggedSource(tag_tree, sorted(pair_ranges))

    def _project_spans(
        self, candidate: Candidate, tag_tree: list[TagNode], alignment: WordAlignment
    ) -> Candidate:
        masked = candidate.request.segment.masked
        alignment = insert_missing_placeholders(masked, alignment)
        text = alignment.target.text
        projector = TagProjector(masked, alignment)
        positions = projector.project(tag_tree)
        if positions is None:
            candidate = candidate.add_flag("tags")
            positions = [
                TagPosition(tag, len(text) * masked.offsets[tag] // len(masked.plain))
                for tag in masked.tags
            ]
        if candidate.request.target_prefix:
            positions = _pin_prefix_tags(positions, candidate.request.target_prefix, masked)
        return candidate._replace(text=masked.restore(text, projector.create_edits(positions)))

    def _restore_case_and_ellipsis(self, candidate: Candidate) -> str:
        """Models drop the ellipsis of a menu item such as `Open...`."""
        segment = candidate.request.segment
        text = candidate.text
        if segment.is_uppercase:
            text = to_uppercase(text, self.segmenter.target_base_language)
        ellipsis = _FINAL_ELLIPSIS.search(segment.masked.source[-4:])
        if ellipsis and self.segmenter.protects and not text.endswith(ELLIPSES):
            text = text.rstrip(". ") + ellipsis[0]
        return text


def _pin_prefix_tags(
    positions: list[TagPosition], target_prefix: str, masked: MaskedText
) -> list[TagPosition]:
    """Put the tags that the user's prefix contains where it has them, before all others."""
    prefix_text, offsets = create_prefix_input(target_prefix, masked)
    standalone_tags = {position.tag for position in positions if position.is_standalone}
    pinned = [TagPosition(tag, offset, tag in standalone_tags) for tag, offset in offsets.items()]
    return pinned + [
        position._replace(offset=max(position.offset, len(prefix_text)))
        for position in positions
        if position.tag not in offsets
    ]
