"""Converts subword scores and attention to word scores and word alignment.

Words are the whitespace-separated tokens of the final text.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tulkur.ops.interface import Floats
from tulkur.text.tokenizer import Tokenizer


class SubwordScores(NamedTuple):
    """The result of forced scoring for one segment. `source` and `target` end with EOS."""

    source: list[int]
    target: list[int]
    scores: Floats  # [target_length]
    attention: Floats  # [target_length, source_length]


def _map_subwords_to_words(
    segments: Sequence[list[int]], tokenizer: Tokenizer, text: str
) -> list[np.ndarray]:
    """Return, for each segment, the index of each subword's word in `text`. EOS is left out.

    `text` may differ from the decoded segments, because its placeholders have been restored, so the
    two word sequences are aligned by edit distance.
    """
    from rapidfuzz.distance import Levenshtein

    decoded_words: list[str] = []
    decoded_indices = []
    for ids in segments:
        subword_count = len(ids) - 1
        word_starts = tokenizer.find_word_starts(ids[:-1])
        indices = np.searchsorted(word_starts, range(subword_count), "right") - 1
        decoded_indices.append(len(decoded_words) + indices)
        for start, stop in zip(word_starts, [*word_starts[1:], subword_count], strict=False):
            decoded_words.append(tokenizer.decode(ids[start:stop]).strip().lower())
    words = [word.lower() for word in text.split()]
    word_indices = np.zeros(len(decoded_words), int)  # for each of `decoded_words`
    for block in Levenshtein.opcodes(decoded_words, words):
        word_indices[block.src_start : block.src_end] = np.linspace(
            block.dest_start, block.dest_end, block.src_end - block.src_start, endpoint=False
        )
    last_index = max(len(words) - 1, 0)
    return [word_indices[indices].clip(max=last_index) for indices in decoded_indices]


def compute_word_scores(
    segments: Sequence[SubwordScores], tokenizer: Tokenizer, text: str
) -> tuple[float, ...]:
    """Return the log-probability of each word of `text`, and last that of all EOS tokens.

    Their sum is the log-probability of the text.
    """
    scores = np.zeros(len(text.split()) + 1)
    targets = [segment.target for segment in segments]
    index_lists = _map_subwords_to_words(targets, tokenizer, text)
    for segment, word_indices in zip(segments, index_lists, strict=True):
        np.add.at(scores, [*word_indices, -1], segment.scores)
    return tuple(scores.tolist())


def compute_word_links(
    segments: Sequence[SubwordScores], tokenizers: Sequence[Tokenizer], source: str, target: str
) -> tuple[tuple[int, int], ...]:
    """Return sorted (source word, target word) index pairs, one for each target word.

    A target word is linked to the source word that receives the most attention from its subwords.
    `tokenizers` holds the source's tokenizer and the target's.
    """
    if not target.strip():
        return ()
    source_tokenizer, target_tokenizer = tokenizers
    source_ids = [segment.source for segment in segments]
    target_ids = [segment.target for segment in segments]
    links = set[tuple[int, int]]()
    for segment, source_indices, target_indices in zip(
        segments,
        _map_subwords_to_words(source_ids, source_tokenizer, source),
        _map_subwords_to_words(target_ids, target_tokenizer, target),
        strict=True,
    ):
        if not len(source_indices):
            continue
        attention = segment.attention[:-1, :-1]  # without EOS
        for target_index in set(target_indices.tolist()):
            weights = attention[target_indices == target_index].sum(axis=0)
            links.add((int(np.bincount(source_indices, weights).argmax()), target_index))
    return tuple(sorted(links))
