"""Sentence-level metrics, from 0 to 100, for minimum risk training and MBR decoding."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
from sacrebleu.tokenizers.tokenizer_zh import TokenizerZh

from tulkur.metrics import gleu
from tulkur.metrics.ngrams import (
    Tokens,
    cache_tokenizer_by_word,
    count_matches,
    count_total_ngrams,
    remove_whitespace,
    sum_over_ngrams,
)
from tulkur.metrics.sacrebleu import choose_bleu_tokenizer
from tulkur.utils.plugins import load_function

Texts = Sequence[str]
SentenceMetric = Callable[[Texts, Texts, str], np.ndarray]
"""Maps hypotheses, references and their common source to scores [hypotheses, references]."""
UserMetric = Callable[[list[str], list[str]], float]
"""Maps hypotheses and their references to one score. Higher is better."""
BLEU_MAX_ORDER = 4
CHRF_MAX_ORDER = 6
CHRF_BETA = 2
_tokenize_chinese = TokenizerZh()
_BLEU_TOKENIZERS: dict[str, Callable[[str], Tokens]] = {
    "13a": cache_tokenizer_by_word(Tokenizer13a()),
    "zh": lambda text: _tokenize_chinese(text).split(),
    "char": remove_whitespace,
}


def _count_ngrams(
    hypotheses: Texts, references: Texts, tokenize: Callable[[str], Tokens], max_order: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the numbers of matching, hypothesis and reference n-grams.

    All three broadcast to [max_order, hypotheses, references].
    """
    texts = hypotheses if hypotheses is references else [*hypotheses, *references]
    group = list(map(tokenize, texts))
    hypothesis_slice = slice(len(hypotheses))
    reference_slice = slice(-len(references), None)

    def count_pairwise_matches(counts: np.ndarray) -> np.ndarray:
        return count_matches(counts[:, hypothesis_slice], counts[:, reference_slice])

    (match_counts,) = sum_over_ngrams([group], max_order, count_pairwise_matches)
    (totals,) = count_total_ngrams([group], max_order)
    return match_counts, totals[:, hypothesis_slice, None], totals[:, None, reference_slice]


def compute_sentence_chrf(hypotheses: Texts, references: Texts, source: str = "") -> np.ndarray:
    """Return chrF2 for each combination, [hypotheses, references]. `source` is unused."""
    match_counts, hypothesis_counts, reference_counts = _count_ngrams(
        hypotheses, references, remove_whitespace, CHRF_MAX_ORDER
    )
    precision_sum = (match_counts / np.maximum(hypothesis_counts, 1)).sum(axis=0)
    recall_sum = (match_counts / np.maximum(reference_counts, 1)).sum(axis=0)
    effective_order = np.count_nonzero(hypothesis_counts * reference_counts, axis=0)
    denominator = (CHRF_BETA**2 * precision_sum + recall_sum) * effective_order
    return 100 * (1 + CHRF_BETA**2) * precision_sum * recall_sum / np.maximum(denominator, 1e-30)


def compute_sentence_bleu(hypotheses: Texts, references: Texts, source: str = "") -> np.ndarray:
    """Return smoothed BLEU for each combination, [hypotheses, references]. `source` is unused.

    Smoothing adds 1 to the counts of all orders but unigrams (Lin and Och 2004).
    """
    tokenize = _BLEU_TOKENIZERS[choose_bleu_tokenizer(references)]
    match_counts, hypothesis_counts, reference_counts = _count_ngrams(
        hypotheses, references, tokenize, BLEU_MAX_ORDER
    )
    hypothesis_lengths = np.maximum(hypothesis_counts[0], 1)
    smoothed_precisions = (match_counts[1:] + 1) / (hypothesis_counts[1:] + 1)
    precision_product = match_counts[0] / hypothesis_lengths * smoothed_precisions.prod(axis=0)
    brevity_penalty = np.exp(np.minimum(0, 1 - reference_counts[0] / hypothesis_lengths))
    return 100 * brevity_penalty * precision_product ** (1 / BLEU_MAX_ORDER)


def compute_sentence_gleu(hypotheses: Texts, references: Texts, source: str) -> np.ndarray:
    """Return GLEU for each combination, [hypotheses, references], with counts of 0 raised to 1."""
    (statistics,) = gleu.compute_statistics([[source, *hypotheses, *references]], len(hypotheses))
    return 100 * gleu.compute_gleu(np.maximum(statistics, 1))


BUILT_IN_METRICS: dict[str, SentenceMetric] = {
    "bleu": compute_sentence_bleu,
    "chrf": compute_sentence_chrf,
    "gleu": compute_sentence_gleu,
}


@lru_cache(16)
def load_sentence_metric(name: str | UserMetric, flag: str) -> SentenceMetric:
    """Return a built-in metric, or wrap a `UserMetric` so that it scores each combination.

    Args:
        name: A built-in metric, `module:function`, `file.py:function`, or the function itself.
        flag: The option that gave `name`, for error messages.
    """
    if isinstance(name, str) and name in BUILT_IN_METRICS:
        return BUILT_IN_METRICS[name]
    user_metric = load_function(name, flag, "bleu, chrf, gleu, ") if isinstance(name, str) else name

    def score_combinations(hypotheses: Texts, references: Texts, source: str) -> np.ndarray:
        scores = [
            [float(user_metric([hypothesis], [reference])) for reference in references]
            for hypothesis in hypotheses
        ]
        return np.array(scores)

    return score_combinations


def compute_expected_utility(
    candidates: list[str], weights: list[float], source: str, metric: SentenceMetric
) -> list[float]:
    """Return each candidate's mean score against all candidates, weighted by `weights`."""
    total_weight = sum(weights)
    probabilities = defaultdict[str, float](float)
    for text, weight in zip(candidates, weights, strict=True):
        probabilities[text] += weight / total_weight
    unique_texts = list(probabilities)
    scores = metric(unique_texts, unique_texts, source)
    utilities = (scores * list(probabilities.values())).sum(axis=1).tolist()
    utility_by_text = dict(zip(unique_texts, utilities, strict=True))
    return [utility_by_text[text] for text in candidates]
