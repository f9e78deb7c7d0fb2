"""The HMM's emission scores for one sentence pair, estimated from the *other* pairs.

A word's translation probability backs off to its stem's, and then to a prior for similar spelling.
The pair's contribution to the counts is subtracted (leave-one-out, Wang et al. 2015), so that a
rare word cannot collect its neighbors' links. The constants were tuned on development sets.
"""

from typing import Any, NamedTuple

import numpy as np

from tulkur.alignment.counts import (
    COUNT_SCALE,
    LINK_COUNT,
    LINK_TOTAL_KEY,
    OCCURRENCE_KEY,
    SOURCE,
    TARGET,
    Statistics,
    get_count,
)
from tulkur.alignment.encoding import LEVEL_COUNT, WORD_LEVEL, EncodedSide
from tulkur.alignment.hmm import allocate_padded
from tulkur.utils.jit import jit_helper
from tulkur.utils.simd import LANES, instruction

BACK_OFF_WEIGHTS = (np.float32(8), np.float32(2), np.float32(2))  # pseudo-counts for each level
MIN_SIMILARITY = 0.35  # a lower spelling similarity has no effect
SIMILARITY_PRIOR = 500.0  # raises the estimate that the last level backs off to
SIMILARITY_BONUS = 10.0  # raises the final score
NULL_ODDS = 0.1
UNLINKED_FRACTION = 0.3  # the prior mean of a word's rate of unlinked occurrences
UNLINKED_PRIOR_WEIGHT = 2.0
EMISSION_FLOOR = np.float32(1e-3)


class SentenceCounts(NamedTuple):
    """The leave-one-out counts of one sentence. All but `word_ids` are [LEVEL_COUNT, words]."""

    word_ids: np.ndarray
    keys: np.ndarray
    first_positions: np.ndarray  # the first position in the sentence that has the same key
    link_counts: np.ndarray
    occurrence_counts: np.ndarray
    inverse_frequencies: np.ndarray


@jit_helper
def gather_sentence_counts(
    side: EncodedSide,
    pair_index: int,
    side_index: int,
    training_cells: np.ndarray,
    is_training_pair: bool,
    leave_one_out_weight: float,
    statistics: Statistics,
) -> SentenceCounts:
    """Look up the marginal counts of a sentence's words, without the pair's contribution.

    Args:
        side_index: SOURCE or TARGET.
        training_cells: [links, 3], the links that the pair added to `statistics`, if any.
        leave_one_out_weight: The fraction of those links to subtract.
    """
    word_ids = side.word_ids[side.offsets[pair_index] : side.offsets[pair_index + 1]]
    # Five arrays share two allocations.
    integer_buffer = np.empty((2, LEVEL_COUNT, len(word_ids)), np.int64)
    keys = integer_buffer[0]
    first_positions = integer_buffer[1]
    float_buffer = np.zeros((3, LEVEL_COUNT, len(word_ids)), np.float32)
    link_counts = float_buffer[0]
    occurrence_counts = float_buffer[1]
    inverse_frequencies = float_buffer[2]
    for level in range(LEVEL_COUNT):
        table = statistics.tables[level]
        # Compute each distinct key's counts at its first position.
        for position in range(len(word_ids)):
            key = side.keys[word_ids[position], level]
            keys[level, position] = key
            first_position = 0
            while keys[level, first_position] != key:
                first_position += 1
            first_positions[level, position] = first_position
            if first_position == position:
                if side_index == SOURCE:
                    link_count = get_count(table, key, LINK_TOTAL_KEY)
                    occurrence_count = get_count(table, key, OCCURRENCE_KEY)
                else:
                    link_count = get_count(table, LINK_TOTAL_KEY, key)
                    occurrence_count = get_count(table, OCCURRENCE_KEY, key)
                link_counts[level, position] = link_count / COUNT_SCALE
                occurrence_counts[level, position] = occurrence_count / COUNT_SCALE
                inverse_frequencies[level, position] = statistics.token_counts[side_index] / max(
                    occurrence_counts[level, position], 1
                )
            if is_training_pair:
                occurrence_counts[level, first_position] -= 1
        for link in range(len(training_cells)):
            first_position = first_positions[level, training_cells[link, side_index]]
            left_out = leave_one_out_weight * training_cells[link, LINK_COUNT] / COUNT_SCALE
            link_counts[level, first_position] -= left_out
        # Clamp all three arrays at 0, and copy the values to the repeated keys.
        for position in range(len(word_ids)):
            first_position = first_positions[level, position]
            for array_index in range(3):
                value = float_buffer[array_index, level, first_position]
                float_buffer[array_index, level, position] = max(value, 0)
    return SentenceCounts(
        word_ids, keys, first_positions, link_counts, occurrence_counts, inverse_frequencies
    )


@jit_helper
def gather_joint_counts(
    source: SentenceCounts,
    target: SentenceCounts,
    training_cells: np.ndarray,
    leave_one_out_weight: float,
    statistics: Statistics,
) -> np.ndarray:
    """Return [LEVEL_COUNT, source words, target words]: the leave-one-out link counts."""
    source_length = len(source.word_ids)
    target_length = len(target.word_ids)
    counts = np.zeros((LEVEL_COUNT, source_length, target_length), np.float32)
    for level in range(LEVEL_COUNT - 1, -1, -1):
        table = statistics.tables[level]
        first_rows = source.first_positions[level]
        first_columns = target.first_positions[level]
        source_keys = source.keys[level]
        target_keys = target.keys[level]
        for link in range(len(training_cells)):
            row = first_rows[training_cells[link, SOURCE]]
            column = first_columns[training_cells[link, TARGET]]
            counts[level, row, column] -= leave_one_out_weight * training_cells[link, LINK_COUNT]
        for i in range(source_length):
            for j in range(target_length):
                if first_rows[i] != i or first_columns[j] != j:
                    counts[level, i, j] = counts[level, first_rows[i], first_columns[j]]
                elif level == LEVEL_COUNT - 1 or counts[level + 1, i, j] > 0:
                    count = counts[level, i, j] + get_count(table, source_keys[i], target_keys[j])
                    counts[level, i, j] = max(count, 0) * (1 / COUNT_SCALE)
                else:  # the levels are nested, so no lookup is needed
                    counts[level, i, j] = 0
    return counts


@instruction("int64")
def _popcount(builder: Any, value: Any) -> Any:
    return builder.ctpop(value)


@jit_helper
def _may_be_similar(first_signature: int, second_signature: int) -> bool:
    """Return whether two words share enough letter bigrams to be worth comparing."""
    shared_count = _popcount(first_signature & second_signature)
    return 6 * shared_count > _popcount(first_signature) + _popcount(second_signature)


@jit_helper
def compute_spelling_similarity(first_spelling: np.ndarray, second_spelling: np.ndarray) -> float:
    """Return the similarity of two rows of `EncodedSide.spellings`, from 0 to 1.

    It is based on the longest common subsequence, in the bit-parallel form of Hyyrö (2004). Short
    words often match by coincidence, so they score lower.
    """
    first_length = np.int64(first_spelling[0])
    second_length = np.int64(second_spelling[0])
    length_mask = (1 << first_length) - 1
    unmatched_bits = length_mask
    for j in range(1, second_length + 1):
        equal_bits = np.int64(0)
        for i in range(first_length):
            equal_bits |= np.int64(first_spelling[i + 1] == second_spelling[j]) << i
        match_bits = unmatched_bits & equal_bits
        unmatched_bits = (unmatched_bits + match_bits) | (unmatched_bits - match_bits)
        unmatched_bits &= length_mask
    subsequence_length = first_length - _popcount(unmatched_bits)
    return 2 * subsequence_length / (first_length + second_length + 2.0)


@jit_helper
def compute_similarities(
    source: EncodedSide, source_ids: np.ndarray, target: EncodedSide, target_ids: np.ndarray
) -> np.ndarray:
    """Return the spelling similarities of two sentences' words, [source words, target words]."""
    similarities = np.zeros((len(source_ids), len(target_ids)), np.float32)
    for i, source_id in enumerate(source_ids):
        for j, target_id in enumerate(target_ids):
            if not _may_be_similar(source.signatures[source_id], target.signatures[target_id]):
                continue
            if source.keys[source_id, WORD_LEVEL] == target.keys[target_id, WORD_LEVEL]:
                similarities[i, j] = 1.0
            else:
                similarities[i, j] = compute_spelling_similarity(
                    source.spellings[source_id], target.spellings[target_id]
                )
    return similarities


@jit_helper
def compute_emissions(
    source: SentenceCounts,
    target: SentenceCounts,
    joint_counts: np.ndarray,
    similarities: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate p(source word, target word) / (p(source word) p(target word)) for each cell.

    The score is the geometric mean of both directions' estimates, raised to the power 1.25 so that
    lexical evidence slightly outweighs word order.

    Returns:
        The scores as [target words, padded source words] and [source words, padded target words].
    """
    source_length, target_length = similarities.shape
    forward_emissions = allocate_padded(target_length, source_length)
    reverse_emissions = allocate_padded(source_length, target_length)
    source_link_counts = source.link_counts
    target_link_counts = target.link_counts
    source_inverse_frequencies = source.inverse_frequencies
    target_inverse_frequencies = target.inverse_frequencies
    one = np.float32(1)  # explicit float32 constants keep the loop in single precision
    for i in range(source_length):
        for j in range(target_length):
            excess = max(similarities[i, j] - np.float32(MIN_SIMILARITY), np.float32(0))
            similarity = excess / np.float32(1 - MIN_SIMILARITY)
            forward_ratio = one + np.float32(SIMILARITY_PRIOR) * similarity * similarity
            reverse_ratio = forward_ratio
            for level in range(LEVEL_COUNT - 1, -1, -1):
                count = joint_counts[level, i, j]
                weight = BACK_OFF_WEIGHTS[level]
                forward_sum = count * target_inverse_frequencies[level, j] + weight * forward_ratio
                forward_ratio = forward_sum / (source_link_counts[level, i] + weight)
                reverse_sum = count * source_inverse_frequencies[level, i] + weight * reverse_ratio
                reverse_ratio = reverse_sum / (target_link_counts[level, j] + weight)
            score = np.sqrt((forward_ratio + EMISSION_FLOOR) * (reverse_ratio + EMISSION_FLOOR))
            score *= one + np.float32(SIMILARITY_BONUS) * similarity * similarity
            reverse_emissions[i, LANES + j] = score * np.sqrt(np.sqrt(score))
        for j in range(target_length):
            forward_emissions[j, LANES + i] = reverse_emissions[i, LANES + j]
    return forward_emissions, reverse_emissions


@jit_helper
def compute_null_emissions(sentence: SentenceCounts) -> np.ndarray:
    """Return the null word's emission scores, [words].

    A word that is often unlinked, such as an article, scores higher.
    """
    null_emissions = np.empty(len(sentence.word_ids), np.float32)
    for position in range(len(null_emissions)):
        occurrence_count = sentence.occurrence_counts[WORD_LEVEL, position]
        unlinked_count = max(occurrence_count - sentence.link_counts[WORD_LEVEL, position], 0)
        smoothed_count = unlinked_count + UNLINKED_FRACTION * UNLINKED_PRIOR_WEIGHT
        unlinked_rate = smoothed_count / (occurrence_count + UNLINKED_PRIOR_WEIGHT)
        null_emissions[position] = NULL_ODDS * (unlinked_rate / UNLINKED_FRACTION + 0.01)
    return null_emissions
