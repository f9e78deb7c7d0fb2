"""Vectorized sentence statistics for sacreBLEU's scorers, which still tokenize."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tulkur.metrics.ngrams import (
    Tokens,
    cache_tokenizer_by_word,
    count_matches,
    count_total_ngrams,
    remove_whitespace,
    sum_over_ngrams,
)

StatisticsFunction = Callable[[list[str]], np.ndarray]
"""Maps the hypotheses to [sentences, statistics]."""
Groups = list[tuple[Tokens, ...]]
"""For each sentence, the tokens of its hypothesis and then of each reference."""


def _create_group_builder(
    tokenize: Callable[[str], Tokens], lowercase: bool, references: list[list[str]]
) -> Callable[[list[str]], Groups]:
    """Tokenize `references` once, and return a function that groups hypotheses with them."""

    def tokenize_lines(lines: list[str]) -> list[Tokens]:
        return [tokenize((line.lower() if lowercase else line).rstrip()) for line in lines]

    reference_tokens = list(map(tokenize_lines, references))
    return lambda hypotheses: list(zip(tokenize_lines(hypotheses), *reference_tokens, strict=True))


def create_bleu_counter(scorer: Any, references: list[list[str]]) -> StatisticsFunction:
    """Return a function that computes the statistics of `scorer`, a `sacrebleu.BLEU`.

    A row is the hypothesis length, the closest reference length, the matches of each n-gram order,
    and the hypothesis n-grams of each order. `references` holds one list of lines per reference.
    """

    def tokenize_line(line: str) -> list[str]:
        return scorer.tokenizer(line).split()

    is_13a = scorer.tokenizer_signature == "13a"
    tokenize = cache_tokenizer_by_word(scorer.tokenizer) if is_13a else tokenize_line
    build_groups = _create_group_builder(tokenize, scorer.lowercase, references)

    def clip_counts(counts: np.ndarray) -> np.ndarray:
        return np.minimum(counts[:, 0], counts[:, 1:].max(axis=1))

    def compute_statistics(hypotheses: list[str]) -> np.ndarray:
        groups = build_groups(hypotheses)
        match_counts = sum_over_ngrams(groups, scorer.max_ngram_order, clip_counts)
        totals = count_total_ngrams(groups, scorer.max_ngram_order)
        hypothesis_lengths = totals[:, 0, :1]
        reference_lengths = np.sort(totals[:, 0, 1:])  # so that the shorter one wins a tie
        closest_indices = abs(reference_lengths - hypothesis_lengths).argmin(1, keepdims=True)
        closest_lengths = np.take_along_axis(reference_lengths, closest_indices, 1)
        return np.hstack([hypothesis_lengths, closest_lengths, match_counts, totals[:, :, 0]])

    return compute_statistics


def _count_chrf_ngrams(groups: Groups, max_order: int) -> np.ndarray:
    """Return [sentences, references, 3 * max_order]: hypothesis, reference and matching n-grams."""
    match_counts = sum_over_ngrams(
        groups, max_order, lambda counts: count_matches(counts[:, :1], counts[:, 1:])[:, 0]
    )
    hypothesis_totals, reference_totals = np.split(count_total_ngrams(groups, max_order), [1], 2)
    # sacreBLEU ignores the hypothesis n-grams of an order for which the reference has none.
    hypothesis_totals = np.where(reference_totals > 0, hypothesis_totals, 0)
    statistics = np.stack([hypothesis_totals, reference_totals, match_counts], axis=-1)
    return statistics.swapaxes(1, 2).reshape(len(groups), -1, 3 * max_order)


def create_chrf_counter(scorer: Any, references: list[list[str]]) -> StatisticsFunction:
    """Return a function that computes the statistics of `scorer`, a `sacrebleu.CHRF`.

    Each sentence is counted against the reference that gives it the highest F-score.
    """
    tokenizers = [
        (remove_whitespace, scorer.char_order),
        (scorer._remove_punctuation, scorer.word_order),
    ]
    group_builders = [
        (_create_group_builder(tokenize, scorer.lowercase, references), max_order)
        for tokenize, max_order in tokenizers
        if max_order
    ]

    def compute_statistics(hypotheses: list[str]) -> np.ndarray:
        parts = [
            _count_chrf_ngrams(build_groups(hypotheses), max_order)
            for build_groups, max_order in group_builders
        ]
        statistics = np.concatenate(parts, axis=2)
        if len(references) == 1:
            return statistics[:, 0]
        return np.array([max(rows, key=scorer._compute_f_score) for rows in statistics.tolist()])

    return compute_statistics
