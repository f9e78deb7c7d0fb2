"""A soft word alignment between a sentence and its translation, from a pretrained encoder."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from tulkur.text.encoder import TextEncoder
from tulkur.text.masked_text import WORD_BOUNDARY, MaskedText
from tulkur.translation.tag_projection import TagNode, build_tag_tree
from tulkur.translation.word_alignment import EncoderAlignment, WordAlignment, Words

SOFTMAX_SCALE = 10.0


class _EncoderInput(NamedTuple):
    tokens: list[str]  # the words, and the punctuation between them
    word_positions: list[int]  # in `tokens`


def add_encoder_evidence(
    encoder: TextEncoder | None, sources: Sequence[MaskedText], alignments: Sequence[WordAlignment]
) -> list[WordAlignment]:
    """Return `alignments`, with the evidence of `encoder` where a span's position needs it."""
    results = list(alignments)
    if encoder is None:
        return results
    from tulkur.alignment.similarity import estimate_reliability, iter_word_similarities

    inputs = {}
    for index, (masked, alignment) in enumerate(zip(sources, alignments, strict=True)):
        source = alignment.source
        target = alignment.target
        has_inner_tag = _has_inner_tag(build_tag_tree(masked, source), len(source))
        if source and target and (has_inner_tag or masked.find_missing_spans(target.text)):
            inputs[index] = (_add_punctuation(source), _add_punctuation(target))
    token_pairs = [(source.tokens, target.tokens) for source, target in inputs.values()]
    matrices = chain.from_iterable(iter_word_similarities(encoder, token_pairs))
    for (index, (source_input, target_input)), matrix in zip(inputs.items(), matrices, strict=True):
        similarities = matrix[np.ix_(source_input.word_positions, target_input.word_positions)].T
        scores = np.exp(SOFTMAX_SCALE * similarities)
        weights = (scores / scores.sum(axis=0) + scores / scores.sum(axis=1, keepdims=True)) / 2
        evidence = EncoderAlignment(weights, estimate_reliability(matrix))
        results[index] = replace(results[index], encoder_alignment=evidence)
    return results


def _has_inner_tag(nodes: Sequence[TagNode], word_count: int) -> bool:
    """Return whether any tag has words of the sentence on both sides."""
    return any(
        0 < node.start < word_count
        or 0 < node.end < word_count
        or _has_inner_tag(node.children, word_count)
        for node in nodes
    )


def _add_punctuation(words: Words) -> _EncoderInput:
    *gaps, last_gap = (gap.replace(WORD_BOUNDARY, " ").split() for gap in words.list_gaps())
    tokens: list[str] = []
    word_positions = []
    for gap, form in zip(gaps, words.forms, strict=True):
        tokens += gap
        word_positions.append(len(tokens))
        tokens.append(form)
    return _EncoderInput(tokens + last_gap, word_positions)
