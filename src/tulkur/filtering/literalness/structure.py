"""Measures of an alignment's structure: unaligned words, fertility, word order, literal phrases.

The links of a chunk are one array, `links` [links, 2], of source and target positions. Those of
pair i are `links[link_offsets[i] : link_offsets[i + 1]]`. `word_counts` is [pairs, 2].
"""

import numpy as np

from tulkur.filtering.link_features import SOURCE, TARGET
from tulkur.utils.jit import jit_function, jit_helper

STRUCTURE_MEASURES = (
    "unaligned_source",
    "unaligned_target",
    "unaligned",
    "fertility_mean",
    "fertility_max",
    "one_to_one",
    "crossings",
    "kendall_tau",
    "chunks",
)
(
    UNALIGNED_SOURCE,
    UNALIGNED_TARGET,
    UNALIGNED,
    FERTILITY_MEAN,
    FERTILITY_MAX,
    ONE_TO_ONE,
    CROSSINGS,
    KENDALL_TAU,
    CHUNKS,
) = range(len(STRUCTURE_MEASURES))
PHRASE_FIELD_COUNT = 5
PAIR_INDEX, SOURCE_START, SOURCE_END, TARGET_START, TARGET_END = range(PHRASE_FIELD_COUNT)
MIN_PHRASE_LINKS = 3
MAX_PHRASE_DISPLACEMENT = 4  # of a word's partner, from where a monotonic alignment would put it


@jit_helper
def _count_fertilities(positions: np.ndarray, word_count: int) -> np.ndarray:
    """Return the number of links of each word, from the links' `positions` on one side."""
    fertilities = np.zeros(word_count, np.int64)
    for position in positions:
        fertilities[position] += 1
    return fertilities


@jit_helper
def _measure_word_order(
    links: np.ndarray, source_fertilities: np.ndarray
) -> tuple[float, float, float]:
    """Return the fraction of crossing links, Kendall's tau and the chunk score of one pair."""
    crossing_count = 0
    comparable_count = 0
    mean_positions = np.zeros(len(source_fertilities))  # in the target, for each source word
    for link in range(len(links)):
        source = links[link, SOURCE]
        target = links[link, TARGET]
        mean_positions[source] += target / source_fertilities[source]
        for other_link in range(link):
            product = (source - links[other_link, SOURCE]) * (target - links[other_link, TARGET])
            crossing_count += 1 if product < 0 else 0
            comparable_count += 1 if product != 0 else 0
    linked_count = 0
    for word in range(len(mean_positions)):  # moves the linked words to the front
        if source_fertilities[word]:
            mean_positions[linked_count] = mean_positions[word]
            linked_count += 1
    if linked_count < 2:
        return 0.0, 1.0, 1.0
    inversion_count = 0
    ranks = np.zeros(linked_count, np.int64)  # ties keep the source's order
    for later in range(linked_count):
        for earlier in range(later):
            is_inverted = mean_positions[earlier] > mean_positions[later] + 1e-9
            inversion_count += 1 if is_inverted else 0
            ranks[earlier if is_inverted else later] += 1
    chunk_boundary_count = 0
    for word in range(1, linked_count):
        if ranks[word] != ranks[word - 1] + 1:
            chunk_boundary_count += 1
    kendall_tau = 1 - 4 * inversion_count / (linked_count * (linked_count - 1))
    chunk_score = 1 - chunk_boundary_count / (linked_count - 1)
    return crossing_count / max(comparable_count, 1), kendall_tau, chunk_score


@jit_function
def measure_structure(
    link_offsets: np.ndarray, links: np.ndarray, word_counts: np.ndarray
) -> np.ndarray:
    """Return the measures of each pair, [pairs, STRUCTURE_MEASURES]."""
    table = np.zeros((len(word_counts), len(STRUCTURE_MEASURES)))
    for pair in range(len(word_counts)):
        pair_links = links[link_offsets[pair] : link_offsets[pair + 1]]
        source_length = word_counts[pair, SOURCE]
        target_length = word_counts[pair, TARGET]
        total_length = source_length + target_length
        source_fertilities = _count_fertilities(pair_links[:, SOURCE], source_length)
        target_fertilities = _count_fertilities(pair_links[:, TARGET], target_length)
        unaligned_source_count = source_length - np.count_nonzero(source_fertilities)
        unaligned_target_count = target_length - np.count_nonzero(target_fertilities)
        unaligned_count = unaligned_source_count + unaligned_target_count
        one_to_one_count = 0
        max_fertility = 0
        for source, target in pair_links:
            fertility = max(source_fertilities[source], target_fertilities[target])
            max_fertility = max(max_fertility, fertility)
            if fertility == 1:
                one_to_one_count += 1
        crossings, kendall_tau, chunk_score = _measure_word_order(pair_links, source_fertilities)
        row = table[pair]
        row[UNALIGNED_SOURCE] = unaligned_source_count / max(source_length, 1)
        row[UNALIGNED_TARGET] = unaligned_target_count / max(target_length, 1)
        row[UNALIGNED] = unaligned_count / max(total_length, 1)
        row[FERTILITY_MEAN] = 2 * len(pair_links) / max(total_length - unaligned_count, 1)
        row[FERTILITY_MAX] = max_fertility
        row[ONE_TO_ONE] = 2 * one_to_one_count / max(total_length, 1)
        row[CROSSINGS] = crossings
        row[KENDALL_TAU] = kendall_tau
        row[CHUNKS] = chunk_score
    return table


@jit_function
def find_literal_phrases(
    link_offsets: np.ndarray, links: np.ndarray, is_common_link: np.ndarray, word_counts: np.ndarray
) -> np.ndarray:
    """Return [phrases, 5]: the pair's index, and the start and end in the source and the target.

    A phrase is a maximal span in which every word on both sides has exactly one link, which is
    common according to `is_common_link` [links] and stays inside the span. Nearby words may be
    reordered, as an adjective and its noun are.
    """
    phrases = np.empty((len(links) // MIN_PHRASE_LINKS + 1, PHRASE_FIELD_COUNT), np.int64)
    phrase_count = 0
    for pair in range(len(word_counts)):
        first_link = link_offsets[pair]
        pair_links = links[first_link : link_offsets[pair + 1]]
        source_length = word_counts[pair, SOURCE]
        source_fertilities = _count_fertilities(pair_links[:, SOURCE], source_length)
        target_fertilities = _count_fertilities(pair_links[:, TARGET], word_counts[pair, TARGET])
        partners = np.full(source_length, -1)
        for link in range(len(pair_links)):
            source = pair_links[link, SOURCE]
            target = pair_links[link, TARGET]
            is_one_to_one = source_fertilities[source] == target_fertilities[target] == 1
            if is_one_to_one and is_common_link[first_link + link]:
                partners[source] = target
        start = 0
        while start < source_length:
            end = start
            min_partner = partners[start]
            max_partner = partners[start]
            for word in range(start, source_length):
                displacement = abs(partners[word] - word - partners[start] + start)
                if partners[word] < 0 or displacement > MAX_PHRASE_DISPLACEMENT:
                    break
                min_partner = min(min_partner, partners[word])
                max_partner = max(max_partner, partners[word])
                if max_partner - min_partner == word - start:
                    end = word + 1
                    phrases[phrase_count, TARGET_START] = min_partner
                    phrases[phrase_count, TARGET_END] = max_partner + 1
            if end - start >= MIN_PHRASE_LINKS:
                phrases[phrase_count, PAIR_INDEX] = pair
                phrases[phrase_count, SOURCE_START] = start
                phrases[phrase_count, SOURCE_END] = end
                phrase_count += 1
                start = end
            else:
                start += 1
    return phrases[:phrase_count]
