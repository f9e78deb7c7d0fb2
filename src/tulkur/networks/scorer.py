"""Incremental decoding of a network with a paged KV cache, on any backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tulkur.networks.base import NetworkConfig
from tulkur.networks.inputs import pack_sources
from tulkur.networks.kv_slots import EMPTY_INDICES, KVSlotTable
from tulkur.networks.monotonic import build_pointer_metadata, count_steps
from tulkur.ops.interface import (
    AttentionMetadata,
    Floats,
    ForwardFn,
    Ints,
    Session,
    ShortlistBatch,
    Tokens,
    compute_offsets,
)
from tulkur.utils.machine_code import native_function


@native_function
def _plan_rows(
    token_counts: Ints,  # [hypotheses], or empty for one token each
    cached_counts: Ints,  # [hypotheses]
    sentence_indices: Ints,  # [hypotheses]
    start_tokens: Ints,  # [sentences]
    forced_token_count: int,
    ids: Ints,  # [rows]; a hypothesis's first token is replaced by its start token
    positions: Ints,  # output [rows]
    row_hypotheses: Ints,  # output [rows]
    hypothesis_starts: Ints,  # output [hypotheses + 1]
    sentence_starts: Ints,  # output [sentences + 1]
) -> None:
    """Lay out the rows of one decoder pass."""
    row = 0
    sentence_starts[0] = 0
    hypothesis_starts[0] = 0
    for hypothesis in range(len(cached_counts)):
        sentence = sentence_indices[hypothesis]
        for offset in range(token_counts[hypothesis] if len(token_counts) else 1):
            positions[row] = cached_counts[hypothesis] + offset
            row_hypotheses[row] = hypothesis
            if positions[row] <= forced_token_count:
                ids[row] = start_tokens[sentence]
            row += 1
        hypothesis_starts[hypothesis + 1] = row
        sentence_starts[sentence + 1] = row


@native_function
def _renumber_groups(indices: Ints, group_values: Ints) -> tuple[int, bool]:
    """Number the runs of equal `indices` from 0, in place, and list their old values.

    Returns:
        The number of runs, and whether `indices` is unchanged.
    """
    group_count = 0
    is_unchanged = True
    for row in range(len(indices)):
        if row == 0 or indices[row] != group_values[group_count - 1]:
            group_values[group_count] = indices[row]
            is_unchanged &= indices[row] == group_count
            group_count += 1
        indices[row] = group_count - 1
    return group_count, is_unchanged


class NetworkScorer:
    """Implements `search.scorer.Scorer` for one network on one backend session."""

    def __init__(self, config: NetworkConfig, session: Session) -> None:
        self.config = config
        self.network = config.build()
        self.session = session
        self._forced_token_count = config.framing.forced_token_count
        self.sources = [KVSlotTable() for _ in range(config.sources)]
        self.target = KVSlotTable()
        self.attention: Floats | None = None
        self._encoder_fns = [self._make_encoder_fn(index) for index in range(len(config.encoders))]
        # [hypotheses]. Adjacent hypotheses of one sentence form one cross-attention group.
        self._sentence_indices = EMPTY_INDICES
        # [sentences], the decoder input from which the first target token is predicted.
        self._start_tokens = EMPTY_INDICES

    def _make_encoder_fn(self, source_index: int) -> ForwardFn:
        return lambda ops, sources, _: self.network.encode(ops, sources[source_index], source_index)

    def clear(self) -> None:
        """Remove all sentences and hypotheses."""
        for slot_table in (*self.sources, self.target):
            slot_table.clear()
        self._sentence_indices = EMPTY_INDICES
        self._start_tokens = EMPTY_INDICES

    def start(self, sources: Sequence[Sequence[int]]) -> None:
        """Encode `sources`, and append one empty hypothesis for each."""
        first_index = len(self.sources[0].counts)
        new_indices = np.arange(first_index, first_index + len(sources), dtype=np.int32)
        for slot_table in (*self.sources, self.target):
            slot_table.add_sequences(len(sources))
        self._sentence_indices = np.concatenate([self._sentence_indices, new_indices])
        framing = self.config.framing
        start_tokens = np.full(len(sources), self.config.start_token, np.int32)
        if not framing.is_empty:
            framed = [framing.frame_source(source, self.config.start_token) for source in sources]
            sources = [source.encoder_ids for source in framed]
            start_tokens[:] = [source.decoder_ids[-1] for source in framed]
        self._start_tokens = np.concatenate([self._start_tokens, start_tokens])
        if self.config.is_language_model:
            return
        batches = pack_sources(sources, self.config)
        for encode, slot_table, batch in zip(self._encoder_fns, self.sources, batches, strict=True):
            tokens, token_counts = batch
            row_sentences = np.repeat(new_indices, token_counts)
            new_slots = slot_table.allocate_slots(row_sentences, tokens.positions)
            key_slots = slot_table.table[first_index:]
            metadata = AttentionMetadata(
                compute_offsets(token_counts), key_slots, token_counts, new_slots
            )
            self._run_forward(encode, tokens, [metadata] * (len(self.sources) + 1))
        if framing.forced_token_count:
            self._prefill_start_token(len(sources))

    def _prefill_start_token(self, sentence_count: int) -> None:
        """Cache position 0 of the last `sentence_count` sentences, whose next token is forced."""
        (source,) = self.sources
        target = self.target
        added = slice(-sentence_count, None)
        positions = np.zeros(sentence_count, np.int32)
        row_starts = np.arange(sentence_count + 1, dtype=np.int32)
        hypotheses = np.arange(len(target.counts), dtype=np.int32)[added]
        new_slots = target.allocate_slots(hypotheses, positions)
        metadata = [
            AttentionMetadata(row_starts, source.table[added], source.counts[added], EMPTY_INDICES),
            AttentionMetadata(row_starts, target.table[added], target.counts[added], new_slots),
        ]
        ids = np.full(sentence_count, self.config.start_token, np.int32)
        self._run_forward(self.network.decode, Tokens(ids, positions), metadata)

    def step(self, tokens: Ints, counts: Ints | None = None, attention: bool = False) -> Any:
        """Run the decoder on `tokens` [rows], and return the backend's hidden states.

        Args:
            tokens: The next input tokens. The start token replaces the one at position 0.
            counts: [hypotheses], the number of rows of each hypothesis. One each by default.
            attention: Whether to store cross-attention [rows, source length] in `self.attention`.
        """
        target = self.target
        source_lengths = self.sources[0].counts
        ids = tokens.astype(np.int32)
        positions = np.empty(len(ids), np.int32)
        row_hypotheses = np.empty(len(ids), np.int32)
        hypothesis_starts = np.empty(len(target.counts) + 1, np.int32)
        sentence_starts = np.empty(len(source_lengths) + 1, np.int32)
        _plan_rows(
            EMPTY_INDICES if counts is None else counts,
            target.counts,
            self._sentence_indices,
            self._start_tokens,
            self._forced_token_count,
            ids,
            positions,
            row_hypotheses,
            hypothesis_starts,
            sentence_starts,
        )
        new_slots = target.allocate_slots(row_hypotheses, positions)
        self.attention = None
        if attention:
            self.attention = np.zeros((len(ids), source_lengths.max()), np.float32)
        metadata = [
            AttentionMetadata(sentence_starts, source.table, source.counts, EMPTY_INDICES)
            for source in self.sources
        ]
        metadata.append(
            AttentionMetadata(hypothesis_starts, target.table, target.counts, new_slots)
        )
        hidden = self._run_decoder(Tokens(ids, positions), metadata)
        if self.attention is not None:
            self.attention = self.config.framing.unframe_attention(self.attention)
        return hidden

    def _run_decoder(self, tokens: Tokens, metadata: list[AttentionMetadata]) -> Any:
        return self._run_forward(self.network.decode, tokens, metadata, self.attention)

    def _run_forward(
        self,
        forward: ForwardFn,
        tokens: Tokens,
        metadata: list[AttentionMetadata],
        attention: Floats | None = None,
    ) -> Any:
        self.session.reserve([slot_table.capacity for slot_table in (*self.sources, self.target)])
        try:
            return self.session.run(forward, tokens, metadata, attention)
        except MemoryError:
            self.release()
            raise

    def release(self) -> None:
        """Free the caches after an out-of-memory error, so that a smaller batch can fit."""
        self.sources = [KVSlotTable() for _ in self.sources]
        self.target = KVSlotTable()
        self.session.reserve([0] * (len(self.sources) + 1))

    def select(self, hypotheses: Ints) -> None:
        """Keep the hypotheses at these indices, in order, and drop the sentences without any."""
        self.target.select_sequences(hypotheses)
        sentence_indices = self._sentence_indices.take(hypotheses)
        kept_sentences = np.empty(len(sentence_indices), np.int32)
        kept_count, is_unchanged = _renumber_groups(sentence_indices, kept_sentences)
        self._sentence_indices = sentence_indices
        if not is_unchanged or kept_count < len(self._start_tokens):
            for slot_table in self.sources:
                slot_table.select_sequences(kept_sentences[:kept_count])
            self._start_tokens = self._start_tokens.take(kept_sentences[:kept_count])

    def drop(self, counts: Ints) -> None:
        """Remove the last `counts` [hypotheses] tokens of each hypothesis."""
        self.target.counts -= counts

    def top_k(
        self, hidden: Any, k: int, suppressed_ids: Ints, may_screen: bool = False
    ) -> tuple[Ints, Floats]:
        """Return the best ids outside `suppressed_ids`, and their log-probabilities [rows, k]."""
        return self.session.top_k(hidden, k, suppressed_ids, may_screen)

    def log_probabilities(self, hidden: Any) -> Floats:
        """Return the log-probabilities [rows, vocabulary]."""
        return self.session.log_probabilities(hidden)

    def token_scores(self, hidden: Any, token_ids: Ints) -> Floats:
        """Return the log-probability [rows] of each row's token in `token_ids`."""
        return self.session.token_scores(hidden, token_ids)

    def score_shortlist(self, hidden: Any, shortlists: ShortlistBatch) -> Floats:
        """Return log-probabilities [rows, shortlist size], normalized over each shortlist."""
        return self.session.score_shortlist(hidden, shortlists)


class MonotonicScorer(NetworkScorer):
    """A scorer for hard monotonic attention.

    It forbids the end token until the pointer is on the last source token, and the step token
    from then on.
    """

    def __init__(
        self, config: NetworkConfig, session: Session, step_token: int, eos_id: int
    ) -> None:
        super().__init__(config, session)
        self._step_token = step_token
        self._eos_id = eos_id
        self._slot_pointers = EMPTY_INDICES  # [target slots]
        self._forbidden_ids = EMPTY_INDICES  # [rows of the last step, 1]

    def _run_decoder(self, tokens: Tokens, metadata: list[AttentionMetadata]) -> Any:
        source = metadata[0]
        pointers = self._advance_pointers(tokens, target=metadata[-1])
        source_lengths = np.repeat(source.key_counts, np.diff(source.query_starts))
        is_at_end = pointers + 1 >= source_lengths
        self._forbidden_ids = np.where(is_at_end, self._step_token, self._eos_id)[:, None]
        source = build_pointer_metadata(source, pointers)
        if self.attention is not None:
            self.attention[np.arange(len(pointers)), source.key_counts - 1] = 1
        return self._run_forward(self.network.decode, tokens, [source, *metadata[1:]])

    def _advance_pointers(self, tokens: Tokens, target: AttentionMetadata) -> Ints:
        """Return the source pointer [rows] after each of `tokens`, and store it by slot."""
        extra_slot_count = self.target.capacity - len(self._slot_pointers)
        self._slot_pointers = np.pad(self._slot_pointers, (0, extra_slot_count))
        row_counts = np.diff(target.query_starts)
        previous_positions = target.key_counts - row_counts - 1
        previous_slots = target.key_slots[np.arange(len(row_counts)), previous_positions]
        previous_pointers = np.where(previous_positions < 0, 0, self._slot_pointers[previous_slots])
        pointers = count_steps(tokens.ids, target.query_starts, self._step_token)
        pointers += np.repeat(previous_pointers, row_counts)
        self._slot_pointers[target.new_slots] = pointers
        return pointers

    def top_k(
        self, hidden: Any, k: int, suppressed_ids: Ints, may_screen: bool = False
    ) -> tuple[Ints, Floats]:
        """Return the best ids and log-probabilities [rows, k], without each row's forbidden id."""
        ids, scores = super().top_k(hidden, k + 1, suppressed_ids, may_screen)
        order = np.argsort(ids == self._forbidden_ids, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)

    def log_probabilities(self, hidden: Any) -> Floats:
        """Return the log-probabilities [rows, vocabulary], with -inf for the forbidden ids."""
        scores = super().log_probabilities(hidden)
        np.put_along_axis(scores, self._forbidden_ids, -np.inf, 1)
        return scores

    def score_shortlist(self, hidden: Any, shortlists: ShortlistBatch) -> Floats:
        """Return log-probabilities [rows, shortlist size], with -inf for the forbidden ids."""
        scores = super().score_shortlist(hidden, shortlists)
        scores[shortlists.ids[shortlists.lists] == self._forbidden_ids] = -np.inf
        return scores


def create_scorer(config: NetworkConfig, session: Session, eos_id: int) -> NetworkScorer:
    """Create the scorer that matches the attention type of `config`."""
    if config.step_token is None:
        return NetworkScorer(config, session)
    return MonotonicScorer(config, session, config.step_token, eos_id)
