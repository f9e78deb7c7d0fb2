"""The state of beam search, and the beam step. Greedy search and sampling use a beam size of 1.

The algorithm is Marian's. Active hypotheses compete on their cumulative log-probability. A finished
hypothesis leaves the beam, which shrinks by one, and is ranked by
(log_probability - word_penalty * length) / length ** normalize.

Beam pruning drops a candidate whose log-probability is more than a threshold below that of the
step's best candidate, or below what the best finished score implies for the candidate's length.
The beam does not shrink for it, so it fills again when the candidates are closer.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tulkur.checkpoints.shortlist import Shortlist
from tulkur.ops.interface import Floats, Ints, compute_offsets
from tulkur.search import repetition
from tulkur.search.guidance import Guide
from tulkur.search.settings import SearchSettings
from tulkur.search.shortlist import SentenceShortlists, build_sentence_shortlists
from tulkur.utils.jit import jit_helper
from tulkur.utils.machine_code import native_function

MIN_LENGTH_LIMIT = 16  # tokens; the lower bound of a limit that `max_length_factor` gives
RESERVED_TOKENS_PER_SENTENCE = 256  # of the output buffer, for sentences that are added later
NO_TOKEN = -1

# Columns of the active hypotheses, `RunningBatch.hypotheses`.
SENTENCE_COLUMN = 0  # index of the sentence in the `BeamState`
LENGTH_COLUMN = 1  # number of generated tokens
LAST_TOKEN_COLUMN = 2
FIRST_TOKEN_COLUMN = 3  # the generated tokens fill the row from this column on

# Fields of the finished hypotheses, the last axis of `BeamState.finished`.
SCORE_FIELD = 0
LOG_PROB_FIELD = 1
LENGTH_FIELD = 2  # number of tokens, including EOS; -inf in an unused entry
LOOPED_FIELD = 3  # positive if the hypothesis was truncated at a repetition
FINISHED_FIELD_COUNT = 4


class Hypothesis(NamedTuple):
    """One finished output of the search."""

    ids: list[int]  # without EOS
    score: float  # the ranking score, after length normalization and penalties
    log_probability: float
    ended: bool  # whether it ended with EOS, and not at the length limit or at a repetition
    looped: bool = False  # whether it was truncated at a repetition


class TargetConstraints(NamedTuple):
    """The properties of the model's output that constrain the search."""

    eos_id: int
    suppressed_token_ids: Ints
    max_tokens: int
    has_letters: np.ndarray  # bool [vocab_size]
    has_step_tokens: bool = False  # hard attention emits one extra token per source token


class Approximations(NamedTuple):
    """The work that a search may skip. The default is an exact search."""

    beam_threshold: float = math.inf  # of beam pruning; requires an `n_best` of 1
    may_screen: bool = False  # see `Session.top_k`


EXACT_SEARCH = Approximations()


class RunningBatch:
    """The active hypotheses of one worker. Those of a sentence are in adjacent rows."""

    def __init__(self) -> None:
        self.hypotheses = np.zeros((0, FIRST_TOKEN_COLUMN), np.int32)  # [rows, columns]
        self.cumulative_log_probs = np.zeros(0)  # float64 [rows]
        # The scheduler maintains these two.
        self.admitted_sentences: list[int] = []  # those that joined in the current step
        self.unreported_sentences: set[int] = set()  # those that requests still wait for

    def add_sentences(self, sentence_indices: list[int], max_length: int) -> None:
        """Append an empty hypothesis for each sentence, with columns for `max_length` tokens."""
        row_count, column_count = self.hypotheses.shape
        new_column_count = max(column_count, FIRST_TOKEN_COLUMN + max_length)
        hypotheses = np.zeros((row_count + len(sentence_indices), new_column_count), np.int32)
        hypotheses[:row_count, :column_count] = self.hypotheses
        hypotheses[row_count:, SENTENCE_COLUMN] = sentence_indices
        self.hypotheses = hypotheses
        new_log_probs = np.zeros(len(sentence_indices))
        self.cumulative_log_probs = np.concatenate([self.cumulative_log_probs, new_log_probs])

    def get_active_sentences(self) -> set[int]:
        """Return the indices of the sentences that have an active hypothesis."""
        return set(self.hypotheses[:, SENTENCE_COLUMN].tolist())


class BeamState:
    """The sources, limits and finished hypotheses of a search, in arrays indexed by sentence.

    All workers share it, and each writes only to the sentences that it runs. The first call of
    `add_sentences` allocates the arrays. They are never resized, because kernels write to them
    without the GIL.
    """

    def __init__(
        self,
        settings: SearchSettings,
        target: TargetConstraints,
        shortlist: Shortlist | None = None,
        min_capacity: int = 0,
        approximations: Approximations = EXACT_SEARCH,
    ) -> None:
        """Create an empty state. `min_capacity` reserves space for that many sentences in all."""
        self.settings = settings
        self.target = target
        self.shortlist = shortlist
        self.approximations = approximations
        self.min_capacity = min_capacity
        self.beam_size = settings.beam_size
        self.n_best = 1 if settings.sample else settings.n_best or 1
        self.sources: list[Sequence[int]] = []
        self.shortlists: SentenceShortlists | None = None
        self.prefixes: Ints | None = None  # [sentences, max_prefix_length + 1], NO_TOKEN-padded
        self.guides: dict[int, Sequence[Guide]] = {}  # by index, for the sentences that have any
        self._allocate(0, 0)

    def _allocate(self, sentence_capacity: int, token_capacity: int) -> None:
        self.source_lengths = np.zeros(sentence_capacity, np.int32)
        self.length_limits = np.zeros(sentence_capacity, np.int32)
        self.allowed_repeat_counts = np.zeros(sentence_capacity, np.int32)
        self.remaining_beam_sizes = np.zeros(sentence_capacity, np.int32)
        # The n best finished hypotheses of each sentence, unsorted. Their tokens are in
        # `finished_tokens` from the sentence's offset on, with its length limit as the stride.
        self.finished = np.zeros((sentence_capacity, self.n_best, FINISHED_FIELD_COUNT))
        self.finished_offsets = np.zeros(sentence_capacity + 1, np.int64)
        self.finished_tokens = np.zeros(token_capacity, np.int32)

    def add_sentences(
        self,
        sources: Sequence[Sequence[int]],
        shortlist_sources: Sequence[Sequence[int]] | None = None,
        guides: Sequence[Sequence[Guide]] = (),
    ) -> range | None:
        """Add `sources` and return their indices, or None if they exceed the capacity.

        Args:
            shortlist_sources: The ids that select each sentence's shortlist. Default: `sources`.
            guides: The guides of each sentence, if any has one.
        """
        start = len(self.sources)
        stop = start + len(sources)
        source_lengths = np.array(list(map(len, sources)), np.int32)
        length_limits = self.compute_length_limits(source_lengths)
        offsets = self.finished_offsets[start] + self._compute_token_offsets(length_limits)
        if start == 0:
            reserved_token_count = self.min_capacity * RESERVED_TOKENS_PER_SENTENCE
            self._allocate(max(self.min_capacity, stop), reserved_token_count + offsets[-1])
        if stop > len(self.source_lengths) or offsets[-1] > len(self.finished_tokens):
            return None
        self.sources += sources
        self.guides |= {index: entry for index, entry in enumerate(guides, start) if entry}
        self.source_lengths[start:stop] = source_lengths
        self.length_limits[start:stop] = length_limits
        self.finished_offsets[start : stop + 1] = offsets
        self.allowed_repeat_counts[start:stop] = self._count_allowed_repeats(sources)
        self.reset_sentences(slice(start, stop))
        if self.shortlist:
            packed_sources = pack_sequences(shortlist_sources or sources)
            shortlists = build_sentence_shortlists(self.shortlist, *packed_sources)
            self._store_shortlists(start, shortlists)
        return range(start, stop)

    def compute_length_limits(self, source_lengths: Ints) -> Ints:
        """Return the maximum output length [sentences] for each source, without a target prefix."""
        limits = np.maximum(source_lengths * self.settings.max_length_factor, MIN_LENGTH_LIMIT)
        if self.settings.max_length:
            limits[:] = self.settings.max_length
        if self.target.has_step_tokens:
            limits += source_lengths
        return limits.clip(max=self.target.max_tokens).astype(np.int32)

    def _compute_token_offsets(self, length_limits: Ints) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(length_limits, dtype=np.int64) * self.n_best])

    def _count_allowed_repeats(self, sources: Sequence[Sequence[int]]) -> Ints:
        if self.settings.stop_loops and not self.target.has_step_tokens:
            return repetition.count_allowed_repeats(*pack_sequences(sources))
        return np.full(len(sources), repetition.UNLIMITED_REPEATS, np.int32)

    def _store_shortlists(self, start: int, added: SentenceShortlists) -> None:
        """Write `added` from row `start` on. Other threads may be reading the earlier rows."""
        capacity = len(self.source_lengths)
        sentence_count, column_count = added.ids.shape
        if sentence_count == capacity:
            self.shortlists = added
            return
        if self.shortlists:
            ids = self.shortlists.ids
            counts = self.shortlists.counts
        else:
            ids = np.zeros((capacity, 1), np.int32)
            counts = np.zeros(capacity, np.int32)
        if column_count > ids.shape[1]:
            previous_ids = ids[:start]
            ids = np.zeros((capacity, column_count * 5 // 4), np.int32)
            ids[:start, : previous_ids.shape[1]] = previous_ids
        ids[start : start + sentence_count, :column_count] = added.ids
        counts[start : start + sentence_count] = added.counts
        self.shortlists = SentenceShortlists(ids, counts, added.vocab_size)

    def set_target_prefixes(self, prefixes: Sequence[Sequence[int]]) -> None:
        """Force each sentence's hypotheses to start with its prefix, which may be empty.

        Requires `min_capacity=0`, and must be called before the search starts.
        """
        if not any(prefixes):
            return
        prefix_ids, prefix_offsets = pack_sequences(prefixes)
        prefix_lengths = np.diff(prefix_offsets)
        is_prefix_token = np.arange(prefix_lengths.max() + 1) < prefix_lengths[:, None]
        self.prefixes = np.full(is_prefix_token.shape, NO_TOKEN, np.int32)
        self.prefixes[is_prefix_token] = prefix_ids
        self.allowed_repeat_counts += repetition.count_allowed_repeats(prefix_ids, prefix_offsets)
        self.length_limits = np.minimum(self.length_limits + prefix_lengths, self.target.max_tokens)
        self.finished_offsets = self._compute_token_offsets(self.length_limits)
        self.finished_tokens = np.zeros(self.finished_offsets[-1], np.int32)

    def reset_sentences(self, sentence_indices: list[int] | slice) -> None:
        """Give these sentences a full beam and no finished hypotheses."""
        self.remaining_beam_sizes[sentence_indices] = self.beam_size
        self.finished[sentence_indices] = -np.inf

    def advance(self, running: RunningBatch, ids: Ints, scores: Floats) -> Ints:
        """Extend the beams of `running` by one token, and record the hypotheses that finish.

        Args:
            ids: [rows, k], the candidate tokens of each active hypothesis, best first.
            scores: [rows, k], their log-probabilities.

        Returns:
            [new_rows], the previous row of each hypothesis that is now in `running`.
        """
        settings = self.settings
        row_count, column_count = running.hypotheses.shape
        max_row_count = min(row_count, len(self.sources)) * self.beam_size
        parent_rows = np.empty(max_row_count, np.int32)
        new_hypotheses = np.empty((max_row_count, column_count), np.int32)
        new_log_probs = np.empty(max_row_count)
        new_row_count = _advance_beams(
            running.hypotheses,
            running.cumulative_log_probs,
            ids,
            scores,
            self.target.eos_id,
            settings.min_length,
            settings.normalize,
            settings.word_penalty,
            self.approximations.beam_threshold,
            self.allowed_repeat_counts,
            self.target.has_letters,
            self.length_limits,
            self.remaining_beam_sizes,
            self.finished,
            self.finished_offsets,
            self.finished_tokens,
            np.zeros(row_count, np.int32),
            parent_rows,
            new_hypotheses,
            new_log_probs,
        )
        running.hypotheses = new_hypotheses[:new_row_count]
        running.cumulative_log_probs = new_log_probs[:new_row_count]
        return parent_rows[:new_row_count]

    def get_results(self) -> list[list[Hypothesis]]:
        """Return the finished hypotheses of every sentence, best first."""
        return list(map(self.get_hypotheses, range(len(self.sources))))

    def get_hypotheses(self, sentence_index: int) -> list[Hypothesis]:
        """Return the finished hypotheses of one sentence, best first."""
        hypotheses = []
        offset = int(self.finished_offsets[sentence_index])
        length_limit = int(self.length_limits[sentence_index])
        for score, log_probability, length, looped in self.finished[sentence_index].tolist():
            if length > 0:
                ids = self.finished_tokens[offset : offset + int(length)].tolist()
                has_eos = ids[-1] == self.target.eos_id
                if has_eos:
                    ids.pop()
                hypotheses.append(Hypothesis(ids, score, log_probability, has_eos, looped > 0))
            offset += length_limit
        return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)


def pack_sequences(sequences: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    """Return the concatenated ids [tokens] and the offsets [sequences + 1] of `sequences`."""
    return np.fromiter(chain(*sequences), np.int32), compute_offsets(list(map(len, sequences)))


@jit_helper
def _find_worst_entry(finished: np.ndarray, sentence: int) -> int:
    """Return the index of the sentence's finished hypothesis with the lowest score."""
    worst = 0
    for entry in range(finished.shape[1]):
        if finished[sentence, entry, SCORE_FIELD] < finished[sentence, worst, SCORE_FIELD]:
            worst = entry
    return worst


@native_function
def _advance_beams(
    hypotheses: Ints,
    cumulative_log_probs: np.ndarray,
    ids: Ints,
    scores: Floats,
    eos_id: int,
    min_length: int,
    normalize: float,
    word_penalty: float,
    beam_threshold: float,
    allowed_repeat_counts: Ints,
    has_letters: np.ndarray,
    length_limits: Ints,
    remaining_beam_sizes: Ints,
    finished: np.ndarray,
    finished_offsets: np.ndarray,
    finished_tokens: Ints,
    next_candidates: Ints,  # zeros [rows], for each row's first unused column of `ids`
    parent_rows: Ints,  # this and the next two are outputs
    new_hypotheses: Ints,
    new_log_probs: np.ndarray,
) -> int:
    """The kernel of `BeamState.advance`. Returns the number of output rows that it filled."""
    row_count, k = ids.shape
    new_row = 0
    start_row = 0
    while start_row < row_count:
        sentence = hypotheses[start_row, SENTENCE_COLUMN]
        length = hypotheses[start_row, LENGTH_COLUMN] + 1
        stop_row = start_row
        while stop_row < row_count and hypotheses[stop_row, SENTENCE_COLUMN] == sentence:
            stop_row += 1
        length_limit = length_limits[sentence]
        first_new_row = new_row
        unfilled_count = remaining_beam_sizes[sentence]
        best_score = finished[sentence, 0, SCORE_FIELD]
        min_log_prob = best_score * length**normalize + word_penalty * length - beam_threshold
        while unfilled_count:
            # One step of a k-way merge of the rows' sorted candidates.
            parent = -1
            log_prob = -np.inf
            for row in range(start_row, stop_row):
                if next_candidates[row] < k:
                    candidate = cumulative_log_probs[row] + scores[row, next_candidates[row]]
                    if candidate > log_prob:
                        parent = row
                        log_prob = candidate
            if parent < 0 or log_prob < min_log_prob:
                break
            token = ids[parent, next_candidates[parent]]
            next_candidates[parent] += 1
            if token == eos_id and length <= min_length:
                continue
            unfilled_count -= 1
            for column in range(FIRST_TOKEN_COLUMN + length - 1):
                new_hypotheses[new_row, column] = hypotheses[parent, column]
            new_hypotheses[new_row, LENGTH_COLUMN] = length
            new_hypotheses[new_row, LAST_TOKEN_COLUMN] = token
            new_hypotheses[new_row, FIRST_TOKEN_COLUMN + length - 1] = token
            tokens = new_hypotheses[new_row, FIRST_TOKEN_COLUMN : FIRST_TOKEN_COLUMN + length]
            repetition_start = 0
            if length > min_length:
                repetition_start = repetition.find_repetition_start(
                    tokens, allowed_repeat_counts[sentence], has_letters
                )
            if not repetition_start:  # the alternatives to a loop must survive it
                min_log_prob = max(min_log_prob, log_prob - beam_threshold)
            if token == eos_id or length == length_limit or repetition_start:
                remaining_beam_sizes[sentence] -= 1
                score = (log_prob - word_penalty * length) / length**normalize
                if repetition_start:
                    score -= repetition.SCORE_PENALTY
                entry = _find_worst_entry(finished, sentence)
                if score > finished[sentence, entry, SCORE_FIELD]:
                    output_length = repetition_start if repetition_start else length
                    finished[sentence, entry, SCORE_FIELD] = score
                    finished[sentence, entry, LOG_PROB_FIELD] = log_prob
                    finished[sentence, entry, LENGTH_FIELD] = output_length
                    finished[sentence, entry, LOOPED_FIELD] = repetition_start
                    offset = finished_offsets[sentence] + entry * length_limit
                    for position in range(length):
                        finished_tokens[offset + position] = tokens[position]
            else:
                parent_rows[new_row] = parent
                new_log_probs[new_row] = log_prob
                new_row += 1
        if new_row > first_new_row and word_penalty >= 0:
            # Early stopping: log-probabilities only decrease, which bounds any future score.
            score_bound = new_log_probs[first_new_row] / length_limit**normalize
            worst_entry = _find_worst_entry(finished, sentence)
            if score_bound <= finished[sentence, worst_entry, SCORE_FIELD]:
                new_row = first_new_row
        start_row = stop_row
    return new_row
