"""The data of a run with several directions: statistics, held-out pairs and sampling weights."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import cycle, islice

from tulkur.formats.corpus import Corpus
from tulkur.training.corpora import DirectedCorpus, LanguagePair, RunCorpora
from tulkur.training.held_out import (
    MAX_HELD_OUT_PAIRS,
    SAMPLE_SIZE,
    CorpusStatistics,
    scan_corpora,
)
from tulkur.training.settings import TrainingSettings

MIN_HELD_OUT_PAIRS = 100  # the lower limit on one language pair's part of MAX_HELD_OUT_PAIRS
MAX_SAMPLED_PAIRS = 500_000  # in memory at once, over all language pairs

PairsByDirection = dict[LanguagePair | None, list[tuple[str, str]]]
"""Sentence pairs by direction. The only key of a run with one direction is None."""


def apply_temperature(sizes: Sequence[int], temperature: float) -> list[float]:
    """Return probabilities proportional to `size ** (1 / temperature)`."""
    weights = [size ** (1 / temperature) for size in sizes]
    return [weight / sum(weights) for weight in weights]


def compute_sampling_weights(
    entries: Sequence[DirectedCorpus], pair_counts: Sequence[int], settings: TrainingSettings
) -> list[float]:
    """Return each shard's weight: from `mix`, or else by temperature sampling over directions.

    The shards of one direction divide its weight in proportion to their `pair_counts`.
    """
    if settings.mix:
        return [settings.mix[entry.corpus_index] for entry in entries]
    sizes = Counter[LanguagePair | None]()
    for entry, pair_count in zip(entries, pair_counts, strict=True):
        sizes[entry.direction] += pair_count
    if len(sizes) == 1:
        return list(pair_counts)
    probabilities = apply_temperature(list(sizes.values()), settings.language_temperature)
    probability_by_direction = dict(zip(sizes, probabilities, strict=True))
    return [
        probability_by_direction[entry.direction] * pair_count / sizes[entry.direction]
        for entry, pair_count in zip(entries, pair_counts, strict=True)
    ]


def scan_directions(
    corpora: RunCorpora, settings: TrainingSettings
) -> tuple[CorpusStatistics, PairsByDirection]:
    """Return the statistics of all corpora, and held-out pairs for the unvalidated directions.

    A direction and its reverse hold out the same pairs. The statistics' sample is drawn from the
    language pairs with `language_temperature`.
    """
    directions = corpora.directions
    validated_directions = {entry.direction for entry in corpora.validation}
    groups = _group_by_language_pair(corpora)
    held_out: PairsByDirection = {}
    statistics = CorpusStatistics()
    group_statistics = []
    for languages, group in groups.items():
        unvalidated_directions = [
            direction
            for direction in directions
            if direction in (languages, languages.reverse())
            and direction not in validated_directions
        ]
        result = scan_corpora(
            group,
            hold_out=bool(unvalidated_directions),
            sample_size=min(SAMPLE_SIZE, MAX_SAMPLED_PAIRS // len(groups)),
        )
        pairs = result.held_out[: max(MIN_HELD_OUT_PAIRS, MAX_HELD_OUT_PAIRS // len(groups))]
        swapped_pairs = [(target, source) for source, target in pairs]
        for direction in unvalidated_directions:
            held_out[direction] = pairs if direction == languages else swapped_pairs
        direction_count = 2 if settings.both_directions else 1
        statistics.pair_count += direction_count * result.pair_count
        statistics.target_character_count += direction_count * result.target_character_count
        statistics.held_out += pairs
        group_statistics.append(result)
    statistics.sample = _merge_samples(group_statistics, settings.language_temperature)
    return statistics, held_out


def _group_by_language_pair(corpora: RunCorpora) -> dict[LanguagePair, list[Corpus]]:
    """Return each corpus once, read from the language that more directions have.

    Pairs are held out by a hash of their source. So corpora that translate the same sentences into
    several languages hold out the same sentences, and lose no others.
    """
    frequencies = Counter(language for direction in corpora.directions for language in direction)
    groups = defaultdict(list)
    for entry in corpora.training:
        assert entry.direction
        if entry.corpus.is_swapped:
            continue
        languages = LanguagePair(
            *sorted(entry.direction, key=lambda code: (-frequencies[code], code))
        )
        groups[languages].append(
            entry.corpus if languages == entry.direction else entry.corpus.swap_sides()
        )
    return groups


def _merge_samples(
    group_statistics: Sequence[CorpusStatistics], temperature: float
) -> list[tuple[str, str]]:
    """Return up to `SAMPLE_SIZE` pairs. Those of a small language pair may be repeated."""
    sizes = [statistics.pair_count for statistics in group_statistics]
    sample_size = min(SAMPLE_SIZE, sum(sizes))
    probabilities = apply_temperature(sizes, temperature)
    sample: list[tuple[str, str]] = []
    for statistics, probability in zip(group_statistics, probabilities, strict=True):
        pairs = random.Random(0).sample(statistics.sample, len(statistics.sample))
        sample += islice(cycle(pairs), max(1, round(probability * sample_size)))
    return sample
