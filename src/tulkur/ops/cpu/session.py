"""One worker of the int8 backend: it traces each forward pass once, then replays the tape."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tulkur.ops.cpu import logits as logits_kernels
from tulkur.ops.cpu import screening, shortlist
from tulkur.ops.cpu.recorder import KernelRecorder
from tulkur.ops.cpu.tape import MAX_PARTS, Tape, WorkStealingPool, replay_tape, store_addresses
from tulkur.ops.cpu.tracing import TracingOps
from tulkur.ops.cpu.weights import Int8Weights
from tulkur.ops.cpu.workspace import QuantizedBuffer, Workspace
from tulkur.ops.interface import (
    AttentionMetadata,
    Floats,
    ForwardFn,
    Ints,
    OutputProjection,
    ShortlistBatch,
    Tokens,
)
from tulkur.utils.simd import LANES, allocate_aligned, round_up


class HiddenStates(NamedTuple):
    """The result of a forward pass. It is valid until the session's next pass."""

    buffer: Any  # a `QuantizedBuffer`, or None after an encoder pass
    row_count: int


class Int8Session:
    """The int8 implementation of `Session`.

    The kernels check no bounds: tokens and attention metadata must be int32, contiguous and in
    range.
    """

    def __init__(
        self,
        weights: Int8Weights,
        head: OutputProjection,
        pool: WorkStealingPool,
        worker_index: int,
    ) -> None:
        self.weights = weights
        self.head = head
        self.pool = pool
        self.task_slot = pool.get_task_slot(worker_index)
        self.workspace = Workspace()
        self.registers = self.workspace.registers
        self._forward_tapes: dict[ForwardFn, tuple[Tape, QuantizedBuffer | None]] = {}
        self._logits_tapes: dict[QuantizedBuffer, Tape] = {}
        self._shortlist_tapes: dict[QuantizedBuffer, Tape] = {}
        self._screening_tapes: dict[QuantizedBuffer, Tape] = {}
        self._suppressed_ids: Ints | None = None
        self._top_k_capacity = 0

        # Registers for the arguments of the kernels in `logits`.
        self._k = self.registers.allocate()
        self._suppressed_mask = self.registers.allocate()
        self._top_scores = self.registers.allocate()
        self._top_ids = self.registers.allocate()
        self._target_ids = self.registers.allocate()
        self._output = self.registers.allocate()
        self._log_normalizers = self.workspace.get_row_buffer("log_normalizers", 1)
        self._max_list_length = self.registers.allocate()
        # These three are adjacent, in the order of the fields of `ShortlistBatch`.
        self._list_indices = self.registers.allocate()
        self._list_ids = self.registers.allocate()
        self._list_lengths = self.registers.allocate()

    @cached_property
    def supports_screening(self) -> bool:
        """Whether `top_k` can screen this model's vocabulary."""
        return screening.supports_screening(self.weights.get_output_projection(self.head))

    def reserve(self, slot_counts: Sequence[int]) -> None:
        """Grow the caches of each source, and last of the target, to `slot_counts` rows."""
        for index, slot_count in enumerate(slot_counts):
            self.workspace.views[index].reserve_slots(slot_count)

    def run(
        self,
        forward: ForwardFn,
        tokens: Tokens,
        metadata: Sequence[AttentionMetadata],
        attention: Floats | None = None,
    ) -> HiddenStates:
        """Replay `forward` on `tokens`, and trace it first if it is new.

        `attention` [rows, keys of the first source], if provided, receives the attention weights.
        """
        workspace = self.workspace
        row_count = len(tokens.ids)
        max_key_count = max([entry.key_slots.shape[1] for entry in metadata])
        workspace.ensure_capacity(row_count, max_key_count)
        tape, buffer = self._forward_tapes.get(forward) or self.trace(forward, len(metadata))
        if attention is not None:
            padded_attention = np.zeros((row_count, workspace.key_capacity), np.float32)
            self.registers.set_value(workspace.views[0].attention_weights, padded_attention)
        words = self.registers.words
        words[workspace.row_count.index] = row_count
        store_addresses(words, workspace.token_ids.index, tokens)
        for index, view_metadata in enumerate(metadata):
            view = workspace.views[index]
            store_addresses(words, view.query_starts.index, view_metadata)
            words[view.key_slots_stride.index] = view_metadata.key_slots.shape[1]
        self._replay(tape)
        if attention is not None:
            self.registers.set_value(workspace.views[0].attention_weights, None)
            attention[:] = padded_attention[:, : attention.shape[1]]
        return HiddenStates(buffer, row_count)

    def read_encoder_states(self, name: str, slot_count: int) -> Floats:
        """Return a copy [slot_count, width] of the first source's cached encoder states `name`."""
        cache = self.workspace.views[0].caches[name]
        rows = self.registers.arrays[cache.register].reshape(-1, cache.stride)
        return rows[:slot_count, : cache.width].copy()

    def top_k(
        self, hidden: HiddenStates, k: int, suppressed_ids: Ints, may_screen: bool = False
    ) -> tuple[Ints, Floats]:
        """Return the ids and log-probabilities [rows, k] of the best unsuppressed tokens.

        With `may_screen`, a large vocabulary is first narrowed as `screening` describes.
        """
        registers = self.registers
        if suppressed_ids is not self._suppressed_ids:
            self._suppressed_ids = suppressed_ids
            mask = np.zeros(self.weights.get_output_projection(self.head).out_features, np.int8)
            mask[suppressed_ids] = 1
            registers.set_value(self._suppressed_mask, mask)
        size = hidden.row_count * k
        if size > self._top_k_capacity:
            self._top_k_capacity = 2 * size
            buffer_size = MAX_PARTS * self._top_k_capacity
            registers.set_value(self._top_scores, np.zeros(buffer_size, np.float32))
            registers.set_value(self._top_ids, np.zeros(buffer_size, np.int32))
        if may_screen and self.supports_screening and k <= screening.MAX_TOP_K:
            if hidden.buffer not in self._screening_tapes:
                self._screening_tapes[hidden.buffer] = self._record_screening_tape(hidden.buffer)
            registers.words[self._k.index] = k
            self._replay(self._screening_tapes[hidden.buffer])
        else:
            self._replay_logits(hidden, k)
        ids = registers.arrays[self._top_ids][:size]
        scores = registers.arrays[self._top_scores][:size]
        return ids.reshape(-1, k).copy(), scores.reshape(-1, k).copy()

    def log_probabilities(self, hidden: HiddenStates) -> Floats:
        """Return the log-softmax [rows, vocabulary size]."""
        padded_size = self.weights.get_output_projection(self.head).out_features
        scores = self._compute_log_probabilities(hidden, None, padded_size)
        return scores[:, : self.weights.out_features[self.head.table]]

    def token_scores(self, hidden: HiddenStates, token_ids: Ints) -> Floats:
        """Return the log-probability [rows] of each row's entry in `token_ids`."""
        target_ids = np.ascontiguousarray(token_ids, np.int32)
        return self._compute_log_probabilities(hidden, target_ids, 1)[:, 0]

    def score_shortlist(self, hidden: HiddenStates, shortlists: ShortlistBatch) -> Floats:
        """Return the log-softmax [rows, max list length] over each row's list, padded with -inf."""
        if hidden.buffer not in self._shortlist_tapes:
            self._shortlist_tapes[hidden.buffer] = self._record_shortlist_tape(hidden.buffer)
        max_list_length = shortlists.ids.shape[1]
        scores = np.empty((hidden.row_count, round_up(max_list_length, LANES)), np.float32)
        store_addresses(self.registers.words, self._list_indices.index, shortlists)
        self.registers.set_value(self._max_list_length, max_list_length)
        self.registers.set_value(self._output, scores)
        self._replay(self._shortlist_tapes[hidden.buffer])
        return scores[:, :max_list_length]

    def _compute_log_probabilities(
        self, hidden: HiddenStates, target_ids: Ints | None, column_count: int
    ) -> Floats:
        """Return [rows, column_count]: for `target_ids`, or for the whole padded vocabulary."""
        scores = np.empty((hidden.row_count, column_count), np.float32)
        self.registers.set_value(self._target_ids, target_ids)
        self.registers.set_value(self._output, scores)
        self._replay_logits(hidden, k=0)
        scores -= self.registers.arrays[self._log_normalizers][: hidden.row_count, None]
        return scores

    def _replay_logits(self, hidden: HiddenStates, k: int) -> None:
        self.registers.words[self._k.index] = k
        if hidden.buffer not in self._logits_tapes:
            self._logits_tapes[hidden.buffer] = self._record_logits_tape(hidden.buffer)
        self._replay(self._logits_tapes[hidden.buffer])

    def _replay(self, tape: Tape) -> None:
        replay_tape(tape.calls, self.registers.words, self.pool.address, self.task_slot)

    def trace(self, forward: ForwardFn, view_count: int) -> tuple[Tape, QuantizedBuffer | None]:
        """Record the tape of `forward`. This packs the weights that it and its result need."""
        ops = TracingOps(self.weights, self.workspace)
        *source_views, target_view = (self.workspace.views[index] for index in range(view_count))
        buffer = forward(ops, source_views, target_view)
        if buffer:
            ops.bind_inputs(buffer, self.weights.get_output_projection(self.head))
        self._forward_tapes[forward] = (ops.tape, buffer)
        return ops.tape, buffer

    def _record_logits_tape(self, buffer: QuantizedBuffer) -> Tape:
        recorder = KernelRecorder(self.workspace)
        weights = self.weights.get_output_projection(self.head)
        block_count = logits_kernels.count_blocks(weights.out_features)
        scratch_size = MAX_PARTS * logits_kernels.BLOCK_ROWS * logits_kernels.LOGITS_STRIDE
        statistics_width = logits_kernels.STATISTIC_COUNT * block_count
        shared_arguments = {
            "out_features": weights.out_features,
            "block_statistics": self.workspace.get_row_buffer("block_statistics", statistics_width),
            "top_k_list_count": np.zeros(1, np.int32),
            "k": self._k,
            "top_scores": self._top_scores,
            "top_ids": self._top_ids,
        }
        recorder.record_call(
            logits_kernels.score_blocks,
            weights.cycles_per_row,
            **recorder.bind_gemm(buffer, weights),
            **shared_arguments,
            scratch=allocate_aligned(scratch_size, np.float32),
            suppressed_mask=self._suppressed_mask,
            target_ids=self._target_ids,
            output=self._output,
        )
        recorder.record_call(
            logits_kernels.merge_blocks,
            cycles_per_row=block_count,
            **shared_arguments,
            log_normalizers=self._log_normalizers,
        )
        return recorder.tape

    def _record_shortlist_tape(self, buffer: QuantizedBuffer) -> Tape:
        recorder = KernelRecorder(self.workspace)
        weights = self.weights.get_output_projection(self.head)
        recorder.record_call(
            shortlist.score_shortlist,
            cycles_per_row=20 * weights.in_features,
            **recorder.bind_inputs(buffer, weights),
            token_table=self.weights.get_token_table(self.head),
            list_indices=self._list_indices,
            list_ids=self._list_ids,
            list_lengths=self._list_lengths,
            max_list_length=self._max_list_length,
            output=self._output,
        )
        return recorder.tape

    def _record_screening_tape(self, buffer: QuantizedBuffer) -> Tape:
        recorder = KernelRecorder(self.workspace)
        weights = self.weights.get_output_projection(self.head)
        sign_codes = self.weights.get_sign_codes(self.head)
        token_count = sign_codes.token_count
        row_count = MAX_PARTS * screening.BLOCK_ROWS
        table_size = weights.in_features // screening.CODE_FEATURES * screening.LOOKUP_SIZE
        recorder.record_call(
            screening.screen_top_k,
            cycles_per_row=weights.cycles_per_row // 4,
            **recorder.bind_inputs(buffer, weights),
            token_table=self.weights.get_token_table(self.head),
            codes=sign_codes.codes,
            code_scales=sign_codes.scales,
            code_bias=sign_codes.bias,
            token_count=token_count,
            candidate_count=sign_codes.candidate_count,
            table_scratch=allocate_aligned(row_count * table_size, np.int8),
            scale_scratch=allocate_aligned(MAX_PARTS * LANES, np.float32),
            estimate_scratch=allocate_aligned(row_count * token_count, np.float16),
            candidate_scratch=allocate_aligned(MAX_PARTS * token_count, np.int32),
            logit_scratch=allocate_aligned(MAX_PARTS * token_count, np.float32),
            k=self._k,
            suppressed_mask=self._suppressed_mask,
            top_scores=self._top_scores,
            top_ids=self._top_ids,
        )
        return recorder.tape
