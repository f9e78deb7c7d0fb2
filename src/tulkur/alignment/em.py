"""Expectation-maximization, with each link weighted by the agreement of both directions.

Alignment by agreement is from Liang et al. (2006). Early iterations use part of a large sample.
"""

from concurrent.futures import Executor
from functools import partial

import numpy as np

from tulkur.alignment.counts import (
    LINK_COUNT,
    Links,
    Statistics,
    build_level_table,
    concatenate_links,
)
from tulkur.alignment.encoding import LEVEL_COUNT, WORD_LEVEL, EncodedSide
from tulkur.alignment.hmm import FAR_BUCKET, JUMP_BUCKET_COUNT, MAX_BACKWARD_JUMP
from tulkur.alignment.inference import ALIGNMENT_LOO_WEIGHT, infer_posteriors
from tulkur.alignment.similarity import NO_EVIDENCE

CHUNK_SIZE = 256  # pairs; fixed, so that sums are the same for any number of threads
MODEL_1_ITERATIONS = 3
HMM_ITERATIONS = 4
ITERATION_COUNT = MODEL_1_ITERATIONS + HMM_ITERATIONS
FREQUENT_WORD_COUNT = 100  # words with their own jump distribution
JUMP_PRIOR_WEIGHT = 50.0
MIN_CELLS_PER_ITERATION = 2_000_000  # subsampling stops at this many alignment matrix cells
MIN_TOKEN_COUNT = 1000  # the denominator of word frequencies in a tiny corpus


def _find_frequent_keys(side: EncodedSide) -> np.ndarray:
    """Return int64 [FREQUENT_WORD_COUNT]: the most frequent words' keys, padded with zeros."""
    keys, key_indices = np.unique(side.keys[:, WORD_LEVEL], return_inverse=True)
    word_counts = np.bincount(side.word_ids, minlength=len(key_indices))
    key_counts = np.bincount(key_indices, word_counts, len(keys))
    frequent_keys = keys[np.argsort(-key_counts, kind="stable")[:FREQUENT_WORD_COUNT]]
    return np.pad(frequent_keys, (0, FREQUENT_WORD_COUNT - len(frequent_keys)))


def _estimate_jump_probabilities(jump_counts: np.ndarray) -> np.ndarray:
    """Normalize `jump_counts`, [2, classes, JUMP_BUCKET_COUNT], with two levels of smoothing.

    Each class is smoothed toward the total of all classes, and that toward a prior that favors +1.
    """
    prior = 0.6 ** np.abs(np.arange(JUMP_BUCKET_COUNT) - MAX_BACKWARD_JUMP - 1.0)
    prior[MAX_BACKWARD_JUMP + 1] = 3.0
    prior[FAR_BUCKET] = 0.3
    pooled = jump_counts.sum(axis=1, keepdims=True) + 100 * prior
    smoothed = jump_counts + JUMP_PRIOR_WEIGHT * pooled / pooled.sum(axis=2, keepdims=True)
    return (smoothed / smoothed.sum(axis=2, keepdims=True)).astype(np.float32)


def _schedule_pair_counts(source: EncodedSide, target: EncodedSide) -> list[int]:
    """Return the number of pairs for each iteration, or an empty list for an empty corpus.

    The last two iterations use all pairs, and each earlier one half as many cells as the next.
    """
    cumulative_cells = np.cumsum(np.diff(source.offsets) * np.diff(target.offsets))
    if not len(cumulative_cells):
        return []
    pair_counts = []
    for iteration in range(ITERATION_COUNT):
        halving_count = max(0, ITERATION_COUNT - 2 - iteration)
        max_cells = max(MIN_CELLS_PER_ITERATION, cumulative_cells[-1] >> halving_count)
        pair_counts.append(int(cumulative_cells.searchsorted(max_cells, "right")))
    return pair_counts


def run_em(
    source: EncodedSide, target: EncodedSide, seed_entries: list[np.ndarray], pool: Executor
) -> tuple[Statistics, Links]:
    """Train the alignment model on pairs that are in random order.

    Args:
        seed_entries: For each back-off level, initial hash table entries from a dictionary.

    Returns:
        The model's parameters, and the soft links from which they were estimated.
    """
    frequent_keys = np.stack([_find_frequent_keys(source), _find_frequent_keys(target)])
    links = Links(np.zeros(1, np.int64), np.zeros((0, 3), np.int16))
    jump_counts = np.zeros((2, FREQUENT_WORD_COUNT + 1, JUMP_BUCKET_COUNT))

    def run_m_step() -> Statistics:
        build_table = partial(build_level_table, source, target, links)
        tables = pool.map(build_table, range(LEVEL_COUNT), seed_entries)
        pair_count = len(links.starts) - 1
        token_counts = [max(side.offsets[pair_count], MIN_TOKEN_COUNT) for side in (source, target)]
        return Statistics(
            tables=tuple(tables),
            token_counts=np.array(token_counts, float),
            frequent_keys=frequent_keys,
            jump_probabilities=_estimate_jump_probabilities(jump_counts),
        )

    def run_e_step(
        statistics: Statistics, training_indices: np.ndarray, use_hmm: bool, first_pair: int
    ) -> tuple[Links, np.ndarray]:
        chunk_jump_counts = np.zeros_like(jump_counts)
        end_pair = min(first_pair + CHUNK_SIZE, len(training_indices))
        chunk_links = infer_posteriors(
            source,
            target,
            first_pair,
            end_pair,
            links,
            training_indices,
            ALIGNMENT_LOO_WEIGHT,
            statistics,
            use_hmm,
            chunk_jump_counts,
            NO_EVIDENCE,
        ).links
        return chunk_links.select(chunk_links.cells[:, LINK_COUNT] > 0), chunk_jump_counts

    for iteration, pair_count in enumerate(_schedule_pair_counts(source, target)):
        statistics = run_m_step()
        training_indices = np.arange(pair_count)
        training_indices[len(links.starts) - 1 :] = -1  # pairs that `statistics` does not count
        use_hmm = iteration >= MODEL_1_ITERATIONS
        process_chunk = partial(run_e_step, statistics, training_indices, use_hmm)
        results = list(pool.map(process_chunk, range(0, pair_count, CHUNK_SIZE)))
        links = concatenate_links([chunk_links for chunk_links, _ in results])
        jump_counts = np.sum([chunk_counts for _, chunk_counts in results], axis=0)
    return run_m_step(), links
