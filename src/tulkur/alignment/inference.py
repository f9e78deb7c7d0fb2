"""Computes the link posteriors of sentence pairs in both directions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tulkur.alignment.counts import (
    COUNT_SCALE,
    LINK_COUNT,
    SOURCE,
    TARGET,
    Links,
    Statistics,
    concatenate_links,
)
from tulkur.alignment.encoding import WORD_LEVEL, EncodedSide
from tulkur.alignment.hmm import allocate_padded, compute_model_1_posteriors, run_forward_backward
from tulkur.alignment.lexical import (
    SentenceCounts,
    compute_emissions,
    compute_null_emissions,
    compute_similarities,
    gather_joint_counts,
    gather_sentence_counts,
)
from tulkur.alignment.similarity import EncoderEvidence, add_similarity_evidence
from tulkur.utils.jit import jit_function, jit_helper
from tulkur.utils.simd import LANES

ALIGNMENT_LOO_WEIGHT = 0.9
"""Links are most accurate when a pair keeps a tenth of its counts. Scoring a pair uses 1.0."""
MIN_POSTERIOR = 0.02
STEM_LEVEL = 1  # the back-off level at which translation probabilities are reported

# The columns of `LinkPosteriors.values`.
FORWARD = 0  # the posterior that the source word emits the target word
REVERSE = 1  # the posterior that the target word emits the source word
TARGET_GIVEN_SOURCE = 2  # translation probabilities of the stems
SOURCE_GIVEN_TARGET = 3
SIMILARITY = 4  # of the spellings
PROBABILITY = 5  # of the link: the mean of both posteriors, or the result of `classify_links`
ENCODER_SIMILARITY = 6  # 0 without an encoder
VALUE_COUNT = 7


class LinkPosteriors(NamedTuple):
    """The cells whose posterior exceeds MIN_POSTERIOR in either direction, in row-major order.

    The last two fields hold one float32 [tokens] array for the source and one for the target.
    """

    links: Links  # a link's count is the agreement of the two directions
    values: np.ndarray  # float32 [cells, VALUE_COUNT]
    stem_counts: tuple[np.ndarray, np.ndarray]  # occurrences of the token's stem in other pairs
    log_likelihood_ratios: tuple[np.ndarray, np.ndarray]  # log(p(token | other side) / p(token))


def concatenate_posteriors(batches: Sequence[LinkPosteriors]) -> LinkPosteriors:
    """Join the posteriors of one or more consecutive batches of pairs."""
    stem_counts = zip(*(batch.stem_counts for batch in batches), strict=True)
    log_ratios = zip(*(batch.log_likelihood_ratios for batch in batches), strict=True)
    source_stem_counts, target_stem_counts = map(np.concatenate, stem_counts)
    source_log_ratios, target_log_ratios = map(np.concatenate, log_ratios)
    return LinkPosteriors(
        concatenate_links([batch.links for batch in batches]),
        np.concatenate([batch.values for batch in batches]),
        (source_stem_counts, target_stem_counts),
        (source_log_ratios, target_log_ratios),
    )


@jit_helper
def _get_jump_classes(keys: np.ndarray, frequent_keys: np.ndarray) -> np.ndarray:
    """Return int64 [words]: 1 + each key's index in `frequent_keys`, or 0 if it is absent."""
    jump_classes = np.zeros(len(keys), np.int64)
    for position, key in enumerate(keys):
        jump_class = 0
        for rank in range(len(frequent_keys)):
            jump_class += rank + 1 if frequent_keys[rank] == key else 0  # branchless, to vectorize
        jump_classes[position] = jump_class
    return jump_classes


@jit_helper
def _infer_direction(
    states: SentenceCounts,
    observations: SentenceCounts,
    state_side: int,
    emissions: np.ndarray,
    statistics: Statistics,
    use_hmm: bool,
    jump_counts: np.ndarray,
    log_likelihood_ratios: np.ndarray,
) -> np.ndarray:
    """Return the posteriors [observations, padded states] of one direction of one pair.

    The HMM also adds to `jump_counts` and writes one log-likelihood ratio for each observation.
    """
    posteriors = allocate_padded(len(observations.word_ids), len(states.word_ids))
    null_emissions = compute_null_emissions(observations)
    if not use_hmm:
        compute_model_1_posteriors(emissions, null_emissions, len(states.word_ids), posteriors)
        return posteriors
    scales = run_forward_backward(
        emissions,
        null_emissions,
        _get_jump_classes(states.keys[WORD_LEVEL], statistics.frequent_keys[state_side]),
        statistics.jump_probabilities[state_side],
        posteriors,
        jump_counts[state_side],
    )
    for position, scale in enumerate(scales):
        log_likelihood_ratios[position] = -np.log(scale)
    return posteriors


@jit_function
def infer_posteriors(
    source: EncodedSide,
    target: EncodedSide,
    first_pair: int,
    end_pair: int,
    training_links: Links,
    training_indices: np.ndarray,
    leave_one_out_weight: float,
    statistics: Statistics,
    use_hmm: bool,
    jump_counts: np.ndarray,
    evidence: EncoderEvidence,
) -> LinkPosteriors:
    """Compute the link posteriors of the pairs in `range(first_pair, end_pair)`.

    Args:
        training_links: The links from which `statistics` was estimated.
        training_indices: int64 [pairs], each pair's index in `training_links`, or -1.
        leave_one_out_weight: The fraction of a training pair's links to subtract from the counts.
        use_hmm: If false, use IBM Model 1.
        jump_counts: float64 [2, classes, JUMP_BUCKET_COUNT]. Accumulates the expected jumps.
        evidence: An encoder's word similarities for all pairs, or NO_EVIDENCE.
    """
    source_token_count = source.offsets[end_pair] - source.offsets[first_pair]
    target_token_count = target.offsets[end_pair] - target.offsets[first_pair]
    source_stem_counts = np.zeros(source_token_count, np.float32)
    target_stem_counts = np.zeros(target_token_count, np.float32)
    source_log_ratios = np.zeros(source_token_count, np.float32)
    target_log_ratios = np.zeros(target_token_count, np.float32)
    # Each token's posteriors sum to at most 1, which bounds the number of cells.
    capacity = int((source_token_count + target_token_count) / MIN_POSTERIOR) + 1
    cells = np.empty((capacity, 3), np.int16)
    values = np.empty((capacity, VALUE_COUNT), np.float32)
    starts = np.zeros(end_pair - first_pair + 1, np.int64)
    cell_index = 0
    # Numba would compile a function twice for two literal arguments.
    source_side = np.int64(SOURCE)
    target_side = np.int64(TARGET)

    for pair_index in range(first_pair, end_pair):
        starts[pair_index - first_pair + 1] = cell_index
        training_index = training_indices[pair_index]
        is_training_pair = training_index >= 0
        # The slice is empty for index -1.
        training_start = training_links.starts[max(training_index, 0)]
        training_end = training_links.starts[training_index + 1]
        training_cells = training_links.cells[training_start:training_end]
        source_counts = gather_sentence_counts(
            source,
            pair_index,
            source_side,
            training_cells,
            is_training_pair,
            leave_one_out_weight,
            statistics,
        )
        target_counts = gather_sentence_counts(
            target,
            pair_index,
            target_side,
            training_cells,
            is_training_pair,
            leave_one_out_weight,
            statistics,
        )
        source_length = len(source_counts.word_ids)
        target_length = len(target_counts.word_ids)
        if source_length == 0 or target_length == 0:
            continue

        joint_counts = gather_joint_counts(
            source_counts, target_counts, training_cells, leave_one_out_weight, statistics
        )
        similarities = compute_similarities(
            source, source_counts.word_ids, target, target_counts.word_ids
        )
        forward_emissions, reverse_emissions = compute_emissions(
            source_counts, target_counts, joint_counts, similarities
        )
        if len(evidence.reliabilities):
            matrix = evidence.similarities[
                evidence.offsets[pair_index] : evidence.offsets[pair_index + 1]
            ].reshape(source_length, target_length)
            reliability = evidence.reliabilities[pair_index]
            add_similarity_evidence(forward_emissions, matrix.T, reliability)
            add_similarity_evidence(reverse_emissions, matrix, reliability)
        source_offset = source.offsets[pair_index] - source.offsets[first_pair]
        target_offset = target.offsets[pair_index] - target.offsets[first_pair]
        forward_posteriors = _infer_direction(
            source_counts,
            target_counts,
            source_side,
            forward_emissions,
            statistics,
            use_hmm,
            jump_counts,
            target_log_ratios[target_offset:],
        )
        reverse_posteriors = _infer_direction(
            target_counts,
            source_counts,
            target_side,
            reverse_emissions,
            statistics,
            use_hmm,
            jump_counts,
            source_log_ratios[source_offset:],
        )

        for i in range(source_length):
            source_stem_count = source_counts.occurrence_counts[STEM_LEVEL, i]
            source_stem_counts[source_offset + i] = source_stem_count
            for j in range(target_length):
                forward = forward_posteriors[j, LANES + i]
                reverse = reverse_posteriors[i, LANES + j]
                if max(forward, reverse) > MIN_POSTERIOR and cell_index < capacity:
                    # Model 1's posteriors are too flat for a product, so it takes the square root.
                    agreement = min(max(forward * reverse, 0), 1) ** (1.0 if use_hmm else 0.5)
                    joint_count = joint_counts[STEM_LEVEL, i, j]
                    target_stem_count = target_counts.occurrence_counts[STEM_LEVEL, j]
                    cells[cell_index, SOURCE] = i
                    cells[cell_index, TARGET] = j
                    cells[cell_index, LINK_COUNT] = agreement * COUNT_SCALE + 0.5
                    values[cell_index, FORWARD] = forward
                    values[cell_index, REVERSE] = reverse
                    values[cell_index, TARGET_GIVEN_SOURCE] = joint_count / max(
                        source_stem_count, 1
                    )
                    values[cell_index, SOURCE_GIVEN_TARGET] = joint_count / max(
                        target_stem_count, 1
                    )
                    values[cell_index, SIMILARITY] = similarities[i, j]
                    values[cell_index, PROBABILITY] = min(max((forward + reverse) / 2, 0), 1)
                    values[cell_index, ENCODER_SIMILARITY] = 0
                    cell_index += 1
        for j in range(target_length):
            target_stem_counts[target_offset + j] = target_counts.occurrence_counts[STEM_LEVEL, j]
        starts[pair_index - first_pair + 1] = cell_index

    return LinkPosteriors(
        Links(starts, cells[:cell_index].copy()),
        values[:cell_index].copy(),
        (source_stem_counts, target_stem_counts),
        (source_log_ratios, target_log_ratios),
    )
