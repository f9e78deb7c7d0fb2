"""GLEU, as used for the JFLEG benchmark (Napoles et al. 2015, 2016)."""

from collections.abc import Iterable, Sequence

import numpy as np

from tulkur.metrics.ngrams import count_matches, count_total_ngrams, sum_over_ngrams

MAX_ORDER = 4
ROUND_COUNT = 500  # of sampling one reference for each sentence

# The last dimension of the statistics. Numerators and denominators alternate, by n-gram order.
HYPOTHESIS_LENGTH = 0
REFERENCE_LENGTH = 1
NUMERATORS = slice(2, None, 2)
DENOMINATORS = slice(3, None, 2)
STATISTIC_COUNT = 2 + 2 * MAX_ORDER


def compute_statistics(groups: Iterable[Sequence[str]], hypothesis_count: int = 1) -> np.ndarray:
    """Return GLEU's sufficient statistics, [groups, hypotheses, references, STATISTIC_COUNT].

    A group is a source sentence, then `hypothesis_count` hypotheses, then the references.
    """
    split_indices = [1, 1 + hypothesis_count]

    def count_net_matches(counts: np.ndarray) -> np.ndarray:
        """Subtract the n-grams that were kept from the source although the reference lacks them."""
        source, hypotheses, references = np.split(counts, split_indices, axis=1)
        penalties = np.where((references == 0)[:, None], count_matches(hypotheses, source), 0)
        return count_matches(hypotheses, references) - penalties

    word_groups = [list(map(str.split, group)) for group in groups]
    net_matches = sum_over_ngrams(word_groups, MAX_ORDER, count_net_matches).clip(min=0)
    numerators = np.moveaxis(net_matches, 1, -1)  # [groups, hypotheses, references, MAX_ORDER]
    totals = count_total_ngrams(word_groups, MAX_ORDER).swapaxes(1, 2)  # [groups, texts, MAX_ORDER]
    _, hypothesis_totals, reference_totals = np.split(totals, split_indices, axis=1)
    statistics = np.empty((*numerators.shape[:3], STATISTIC_COUNT), np.int32)
    statistics[..., HYPOTHESIS_LENGTH] = hypothesis_totals[:, :, None, 0]
    statistics[..., REFERENCE_LENGTH] = reference_totals[:, None, :, 0]
    statistics[..., NUMERATORS] = numerators
    statistics[..., DENOMINATORS] = hypothesis_totals[:, :, None]
    return statistics


def sample_reference_indices(sentence_count: int, reference_count: int) -> np.ndarray:
    """Return [rounds, sentences]: the references that Python 2 sampled for the published scores."""
    round_count = ROUND_COUNT if reference_count > 1 else 1
    rows = []
    for round_index in range(round_count):
        # Seeded with a list, NumPy's legacy generator reproduces Python's `random`.
        generator = np.random.RandomState([101 * round_index])
        rows.append((generator.random(sentence_count) * reference_count).astype(np.int16))
    return np.array(rows)


def compute_gleu(statistics: np.ndarray) -> np.ndarray:
    """Return GLEU from 0 to 1 for `statistics` [..., STATISTIC_COUNT]; 0 if any of them is 0."""
    clamped = np.maximum(statistics, 1)
    length_ratio = clamped[..., REFERENCE_LENGTH] / clamped[..., HYPOTHESIS_LENGTH]
    log_brevity_penalty = np.minimum(0, 1 - length_ratio)
    log_precision = np.log(clamped[..., NUMERATORS] / clamped[..., DENOMINATORS]).mean(-1)
    return np.where(statistics.all(-1), np.exp(log_brevity_penalty + log_precision), 0.0)
