"""The driver of beam search for any `Scorer`, with the beam step on the host.

Sentences are independent, so new batches join a worker's running batch as other sentences finish.
"""

from typing import Any

import numpy as np

from tulkur.ops.interface import Floats, Ints, ShortlistBatch
from tulkur.search import speculative
from tulkur.search.beam import (
    FIRST_TOKEN_COLUMN,
    LAST_TOKEN_COLUMN,
    LENGTH_COLUMN,
    NO_TOKEN,
    SENTENCE_COLUMN,
    BeamState,
    RunningBatch,
    pack_sequences,
)
from tulkur.search.guidance import GuidedBatch
from tulkur.search.sampling import Sampler
from tulkur.search.scheduler import BatchingPolicy, Scheduler
from tulkur.search.scorer import Scorer
from tulkur.search.shortlist import ShortlistScorer

BATCHES_PER_WORKER = 4  # that fill a worker's running batch
MIN_BATCH_TOKENS = 256
ROWS_PER_SPECULATIVE_HYPOTHESIS = 6  # a typical draft adds several rows to a step
MIN_SPECULATIVE_HYPOTHESES = 4

type SearchTrace = list[tuple[list[int], float]]
"""The tokens and the cumulative log-probability of every hypothesis. The last one is the best."""


def create_batching_policy(state: BeamState, default_hypothesis_count: int) -> BatchingPolicy:
    """Return the limits for `BeamSearch`.

    A worker runs `default_hypothesis_count` hypotheses at a time, unless `batch_size` is set.
    """
    settings = state.settings
    hypothesis_count = default_hypothesis_count
    if settings.batch_size:
        hypothesis_count = settings.batch_size * state.beam_size
    elif settings.is_speculative:
        hypothesis_count //= ROWS_PER_SPECULATIVE_HYPOTHESIS
        hypothesis_count = max(MIN_SPECULATIVE_HYPOTHESES, hypothesis_count)
    return BatchingPolicy(
        max_running_hypotheses=hypothesis_count,
        max_batch_size=max(1, hypothesis_count // state.beam_size // BATCHES_PER_WORKER),
        max_batch_tokens=max(MIN_BATCH_TOKENS, 2 * default_hypothesis_count),
        count_tokens=lambda source_lengths: source_lengths,
        supports_guides=True,
    )


class BeamSearch:
    """Runs the sentences of a scheduler. Any number of workers may call `run` concurrently."""

    def __init__(
        self,
        scheduler: Scheduler,
        sampler: Sampler | None = None,
        trace: SearchTrace | None = None,
        draft_policy: speculative.DraftPolicy | None = None,
    ) -> None:
        """`sampler` replaces top-k selection. `trace` records the search of a single sentence."""
        self.scheduler = scheduler
        self.state = scheduler.state
        self.sampler = sampler
        self.trace = trace
        self._draft_policy = draft_policy or speculative.DraftPolicy()
        self._draft_sources: tuple[Ints, Ints] | None = None
        state = self.state
        is_constrained = state.shortlist is not None or state.prefixes is not None or state.guides
        if state.settings.is_speculative and not is_constrained and not scheduler.is_open:
            self._draft_sources = pack_sequences(
                list(map(self._draft_policy.strip_prompt, state.sources))
            )

    def count_batches(self) -> int:
        """Return the number of queued batches."""
        return len(self.scheduler.queue)

    def abort(self, error: BaseException) -> None:
        """Fail the pending requests with `error`, and discard the queued batches."""
        self.scheduler.abort(error)

    def run(self, scorer: Scorer) -> None:
        """Decode with `scorer` until the scheduler has no work left."""
        scheduler = self.scheduler
        running = RunningBatch()
        scorer.clear()
        while True:
            try:
                scheduler.schedule(running, scorer.start)
                if not len(running.hypotheses):
                    break
                if self._draft_sources:
                    ids, scores = self._run_speculative_step(scorer, running, self._draft_sources)
                else:
                    ids, scores = self._run_step(scorer, running)
            except MemoryError:
                scorer.clear()
                sentence_indices = running.get_active_sentences().union(running.admitted_sentences)
                scheduler.requeue_after_oom(sorted(sentence_indices))
                running = RunningBatch()
                continue
            scorer.select(self.state.advance(running, ids, scores))
            if self.trace is not None:
                self.trace += _trace_active_hypotheses(running)
        if self.trace is not None:
            self.trace += _trace_finished_hypotheses(self.state)

    def _run_step(self, scorer: Scorer, running: RunningBatch) -> tuple[Ints, Floats]:
        """Run the decoder, and return candidate ids and log-probabilities [rows, k], best first."""
        state = self.state
        hypotheses = running.hypotheses
        sentence_indices = hypotheses[:, SENTENCE_COLUMN]
        guided_batch = None
        needs_attention = False
        if state.guides and not self.sampler:
            tokens = hypotheses[:, FIRST_TOKEN_COLUMN:]
            lengths = hypotheses[:, LENGTH_COLUMN]
            guided_batch = GuidedBatch(state.guides, sentence_indices, tokens, lengths)
            needs_attention = guided_batch.needs_attention
        hidden = scorer.step(hypotheses[:, LAST_TOKEN_COLUMN], None, needs_attention)
        output_scorer: Scorer | ShortlistScorer = scorer
        shortlists = state.shortlists
        if shortlists:
            batch = ShortlistBatch(sentence_indices.copy(), shortlists.ids, shortlists.counts)
            output_scorer = ShortlistScorer(scorer, batch, shortlists.vocab_size)
        if self.sampler:
            positions = hypotheses[:, LENGTH_COLUMN]
            ids, scores = self.sampler.sample(output_scorer, hidden, sentence_indices, positions)
        else:
            k = state.beam_size + 1  # one extra, in case `min_length` rules out EOS
            ids, scores = self._select_top_k(output_scorer, hidden, k)
        if guided_batch:
            suppressed_ids = state.target.suppressed_token_ids
            log_probs = running.cumulative_log_probs
            guided_batch.apply_guides(scorer, hidden, log_probs, ids, scores, suppressed_ids)
        if state.prefixes is not None:
            positions = hypotheses[:, LENGTH_COLUMN].clip(max=state.prefixes.shape[1] - 1)
            forced_ids = state.prefixes[sentence_indices, positions]
            is_forced = forced_ids != NO_TOKEN
            if is_forced.any():
                forced_scores = scorer.token_scores(hidden, forced_ids.clip(min=0))
                ids[is_forced, 0] = forced_ids[is_forced]
                scores[is_forced] = -np.inf
                scores[is_forced, 0] = forced_scores[is_forced]
        return ids, scores

    def _select_top_k(
        self, scorer: Scorer | ShortlistScorer, hidden: Any, k: int
    ) -> tuple[Ints, Floats]:
        suppressed_ids = self.state.target.suppressed_token_ids
        return scorer.top_k(hidden, k, suppressed_ids, self.state.approximations.may_screen)

    def _run_speculative_step(
        self, scorer: Scorer, running: RunningBatch, draft_sources: tuple[Ints, Ints]
    ) -> tuple[Ints, Floats]:
        """Accept the draft tokens that greedy search agrees with; return the next candidates."""
        state = self.state
        hypotheses = running.hypotheses
        max_length = self._draft_policy.get_max_length(len(hypotheses))
        tokens, counts = speculative.propose_drafts(
            hypotheses, state.length_limits, *draft_sources, max_length
        )
        hidden = scorer.step(tokens, counts)
        ids, scores = self._select_top_k(scorer, hidden, 2)
        last_rows, rejected_counts = speculative.verify_drafts(
            hypotheses, running.cumulative_log_probs, tokens, counts, ids, scores
        )
        scorer.drop(rejected_counts)
        return ids[last_rows], scores[last_rows]


def _trace_active_hypotheses(running: RunningBatch) -> SearchTrace:
    token_lists = (
        row[FIRST_TOKEN_COLUMN : FIRST_TOKEN_COLUMN + row[LENGTH_COLUMN]]
        for row in running.hypotheses.tolist()
    )
    return list(zip(token_lists, running.cumulative_log_probs.tolist(), strict=True))


def _trace_finished_hypotheses(state: BeamState) -> SearchTrace:
    trace = []
    for hypothesis in reversed(state.get_hypotheses(0)):
        ids = [*hypothesis.ids, state.target.eos_id] if hypothesis.ended else hypothesis.ids
        trace.append((ids, hypothesis.log_probability))
    return trace
