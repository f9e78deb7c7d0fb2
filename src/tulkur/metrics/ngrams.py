"""Vectorized n-gram counting, by sorting the n-grams of many texts at once.

A *group* is the texts that are compared with each other, such as a hypothesis and its references.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain, count
from typing import Any

import numpy as np

from tulkur.utils.iterators import iter_chunks

Tokens = Sequence[str]  # a string of characters, or a list of words
NgramStatistic = Callable[[np.ndarray], np.ndarray]
"""Maps counts [n-grams, texts of the group] to values [n-grams, ...]."""
GROUPS_PER_CHUNK = 256  # keeps a sort within the CPU cache
MAX_VALUES_PER_BLOCK = 1 << 22  # bounds the memory for the result of an `NgramStatistic`


def sum_over_ngrams(
    groups: Iterable[Sequence[Tokens]], max_order: int, statistic: NgramStatistic
) -> np.ndarray:
    """Return [groups, max_order, ...]: the sum of `statistic` over each group's distinct n-grams.

    All groups must have the same number of texts.
    """
    chunks = iter_chunks(groups, GROUPS_PER_CHUNK, lambda group: sum(map(len, group)))
    return np.concatenate([_sum_chunk(chunk, max_order, statistic) for chunk in chunks])


def _encode_tokens(texts: list[Any]) -> np.ndarray:
    """Return int32 [tokens]: an id for each character or word of the concatenated texts."""
    if isinstance(texts[0], str):
        return np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.int32)
    word_to_id = defaultdict[str, int](count().__next__)
    return np.fromiter(map(word_to_id.__getitem__, chain(*texts)), np.int32)


def _sum_chunk(
    groups: list[Sequence[Tokens]], max_order: int, statistic: NgramStatistic
) -> np.ndarray:
    group_size = len(groups[0])
    texts = list(chain(*groups))
    lengths = np.array(list(map(len, texts)))
    value_shape = statistic(np.zeros((0, group_size), np.int32)).shape[1:]
    totals = np.zeros((len(groups), max_order, *value_shape), int)
    block_size = max(1, MAX_VALUES_PER_BLOCK // totals[0, 0].size)

    # These arrays have one element for each token.
    token_ids = _encode_tokens(texts)
    group_indices, member_indices = np.divmod(np.repeat(np.arange(len(texts)), lengths), group_size)
    ngram_starts = np.arange(len(token_ids))
    remaining_lengths = np.repeat(lengths.cumsum(), lengths) - ngram_starts
    ngram_ids = group_indices  # each group has its own empty n-gram

    for prefix_length in range(max_order):
        is_inside_text = remaining_lengths[ngram_starts] > prefix_length
        if not is_inside_text.any():
            break
        # An n-gram's key is the id of its (n-1)-gram prefix, followed by its last token.
        ngram_starts = ngram_starts[is_inside_text]
        keys = ngram_ids[is_inside_text] << 32 | token_ids[ngram_starts + prefix_length]
        sort_order = keys.argsort()
        ngram_starts = ngram_starts[sort_order]
        is_first = _mark_run_starts(keys[sort_order])
        ngram_ids = is_first.cumsum() - 1

        flat_indices = ngram_ids * group_size + member_indices[ngram_starts]
        flat_counts = np.bincount(flat_indices, minlength=(ngram_ids[-1] + 1) * group_size)
        counts = flat_counts.astype(np.int32).reshape(-1, group_size)
        ngram_groups = group_indices[ngram_starts[is_first]]
        for block_start in range(0, len(ngram_groups), block_size):
            block = slice(block_start, block_start + block_size)
            (group_starts,) = _mark_run_starts(ngram_groups[block]).nonzero()
            group_sums = np.add.reduceat(statistic(counts[block]), group_starts)
            totals[ngram_groups[block][group_starts], prefix_length] += group_sums
    return totals


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the elements that differ from their predecessor, including the first."""
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def count_total_ngrams(groups: Iterable[Sequence[Tokens]], max_order: int) -> np.ndarray:
    """Return [groups, max_order, texts of the group]: the number of n-grams in each text."""
    lengths = np.array([list(map(len, group)) for group in groups])
    return np.maximum(lengths[:, None] - np.arange(max_order)[:, None], 0)


def count_matches(hypothesis_counts: np.ndarray, reference_counts: np.ndarray) -> np.ndarray:
    """Return the clipped counts [n-grams, hypotheses, references].

    The arguments are [n-grams, hypotheses] and [n-grams, references].
    """
    return np.minimum(hypothesis_counts[:, :, None], reference_counts[:, None])


def remove_whitespace(text: str) -> str:
    """Return the characters of `text` that character n-grams are counted over."""
    return "".join(text.split())


def cache_tokenizer_by_word(tokenize: Callable[[str], str]) -> Callable[[str], list[str]]:
    """Return a function that splits text into tokens, calling `tokenize` once for each word.

    `tokenize` returns space-separated tokens. None of its rules may span a space.
    """
    tokenize_word = lru_cache(1 << 17)(lambda word: tokenize(word).split())
    return lambda text: [*chain.from_iterable(map(tokenize_word, text.split(" ")))]
