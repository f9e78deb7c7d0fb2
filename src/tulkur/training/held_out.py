"""The first pass over the corpora: the held-out split, size statistics and a random sample."""

import heapq
import zlib
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.text.prompt import split_language_token
from tulkur.utils.iterators import Reservoir

SAMPLE_SIZE = 100_000  # pairs for training the vocabulary
CHARACTERS_PER_TOKEN = 4.5
HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_PAIRS = 1000
HELD_OUT_CHARACTER_LIMIT = 1000  # a held-out source is shorter than this
MAX_LANGUAGE_TOKENS = 1000
# In a corpus with fewer tagged lines than this, `>>word<<` is a quotation and not a token.
MIN_TAGGED_FRACTION = 0.05


@dataclass
class CorpusStatistics:
    """The result of `scan_corpora`. The counts and `sample` include the held-out pairs."""

    pair_count: int = 0
    target_character_count: int = 0
    sample: list[tuple[str, str]] = field(default_factory=list)
    held_out: list[tuple[str, str]] = field(default_factory=list)
    language_token_counts: Counter[str] = field(default_factory=Counter)

    @property
    def language_tokens(self) -> list[str]:
        """The tokens such as `>>fr<<` with which source lines select their target language."""
        counts = self.language_token_counts
        is_rare = counts.total() < MIN_TAGGED_FRACTION * self.pair_count
        if is_rare or len(counts) >= MAX_LANGUAGE_TOKENS:
            return []
        return sorted(counts)

    @property
    def untagged_pair_count(self) -> int:
        """The number of pairs whose source does not start with one of `language_tokens`."""
        tagged_count = sum(self.language_token_counts[token] for token in self.language_tokens)
        return self.pair_count - tagged_count

    @property
    def estimated_token_count(self) -> int:
        """An estimate of the number of target tokens."""
        return max(1, round(self.target_character_count / CHARACTERS_PER_TOKEN))


class _HeldOutSelector:
    """Selects the sources with the smallest hashes, so the order of the pairs has no effect."""

    def __init__(self) -> None:
        self.heap: list[tuple[int, str, str]] = []  # negated hash, source, target
        self.sources: set[str] = set()

    def add_pair(self, source: str, target: str) -> None:
        if source in self.sources or len(source) >= HELD_OUT_CHARACTER_LIMIT:
            return
        entry = (-zlib.crc32(source.encode()), source, target)
        if len(self.heap) < MAX_HELD_OUT_PAIRS:
            heapq.heappush(self.heap, entry)
            self.sources.add(source)
        elif entry > self.heap[0]:
            _, evicted_source, _ = heapq.heapreplace(self.heap, entry)
            self.sources.remove(evicted_source)
            self.sources.add(source)

    def select_pairs(self, pair_count: int) -> list[tuple[str, str]]:
        """Return the held-out pairs of a corpus with `pair_count` pairs."""
        # Once the heap is full, the number of distinct sources is unknown.
        distinct_count = pair_count if len(self.heap) == MAX_HELD_OUT_PAIRS else len(self.heap)
        if distinct_count < 2:
            raise TulkurError("there are too few different pairs to hold any out; give --valid")
        count = min(MAX_HELD_OUT_PAIRS, max(1, round(distinct_count * HELD_OUT_FRACTION)))
        return [(source, target) for _, source, target in heapq.nlargest(count, self.heap)]


def scan_corpora(
    corpora: Sequence[Corpus],
    hold_out: bool,
    excluded_sources: Container[str] = (),
    sample_size: int = SAMPLE_SIZE,
) -> CorpusStatistics:
    """Count and sample the non-empty pairs, and if `hold_out` is true, select a validation set.

    The caller must exclude from training every pair that has a held-out source.
    """
    reservoir = Reservoir[tuple[str, str]](sample_size, seed=0)
    statistics = CorpusStatistics(sample=reservoir.items)
    selector = _HeldOutSelector()
    for corpus in corpora:
        for pair in corpus:
            source = pair.source.strip()
            target = pair.target.strip()
            if not source or not target or source in excluded_sources:
                continue
            statistics.pair_count += 1
            statistics.target_character_count += len(target)
            reservoir.add((source, target))
            language_token, _ = split_language_token(source)
            if language_token and len(statistics.language_token_counts) < MAX_LANGUAGE_TOKENS:
                statistics.language_token_counts[language_token] += 1
            if hold_out:
                selector.add_pair(source, target)
    if not statistics.pair_count:
        skipped_counts = sum((corpus.reader.skipped for corpus in corpora), Counter[str]())
        reasons = "".join(f"; {count} {reason}" for reason, count in skipped_counts.items())
        raise TulkurError(f"{corpora[0].name} has no pair with text on both sides{reasons}")
    if hold_out:
        statistics.held_out = selector.select_pairs(statistics.pair_count)
    return statistics
