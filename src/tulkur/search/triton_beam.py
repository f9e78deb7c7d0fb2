"""The driver of beam search on a GPU.

A decoding step is one CUDA graph, and the host synchronizes only every few steps.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from tulkur.networks.scorer import NetworkScorer
from tulkur.ops.interface import (
    AttentionMetadata,
    Ints,
    Tokens,
    compute_offsets,
    compute_packed_positions,
)
from tulkur.ops.memory import release_unused_memory
from tulkur.ops.reference.session import inference_context
from tulkur.ops.triton.input_buffers import StaticInputBuffers, round_up_to_bucket
from tulkur.ops.triton.session import TritonSession
from tulkur.search import triton_kernels as kernels
from tulkur.search.beam import NO_TOKEN, BeamState
from tulkur.search.scheduler import BatchingPolicy, Scheduler
from tulkur.search.scorer import Ensemble, Scorer
from tulkur.search.settings import SearchSettings
from tulkur.search.triton_scoring import ModelOutput, select_candidates

MAX_BEAM_SIZE = 16
STEPS_PER_SYNC = 4
MAX_SLOTS = (1 << 20) - 1  # KV cache rows of a batch in which all sentences reach their limits
CACHE_MEMORY_FRACTION = 0.2


class Member(NamedTuple):
    """One model of the ensemble. The first one's input buffers also hold the search state."""

    scorer: NetworkScorer
    session: TritonSession
    weight: float


class BatchTables(NamedTuple):
    """Inputs of a step that are constant within a batch."""

    has_letters: Tensor  # bool [vocab_size]
    shortlists: Tensor | None  # [sentences + 1, max_count], padded with NO_TOKEN
    prefixes: Tensor | None  # [sentences + 1, max_length], padded with NO_TOKEN


class DeviceBeamState(NamedTuple):
    """The leading arguments of both kernels. `triton_kernels` describes their layout."""

    sentence_indices: Tensor
    sentence_states: Tensor
    token_history: Tensor
    slot_history: Tensor


def supports_settings(settings: SearchSettings) -> bool:
    """Return whether `TritonBeamSearch` can run a search with `settings`."""
    return (
        settings.beam_size <= MAX_BEAM_SIZE and not settings.is_speculative and not settings.sample
    )


def create_batching_policy(state: BeamState, default_hypothesis_count: int) -> BatchingPolicy:
    """Return the limits for `TritonBeamSearch`, which measures a batch in KV cache slots.

    Nothing joins a running batch, so a batch starts with twice `default_hypothesis_count`
    hypotheses, unless `batch_size` is set.
    """
    beam_size = state.beam_size
    batch_size = state.settings.batch_size or max(1, 2 * default_hypothesis_count // beam_size)
    return BatchingPolicy(
        max_running_hypotheses=batch_size * beam_size,
        max_batch_size=batch_size,
        max_batch_tokens=MAX_SLOTS,
        count_tokens=lambda source_lengths: state.compute_length_limits(source_lengths) * beam_size,
    )


class TritonBeamSearch:
    """Runs the sentences of a scheduler, one batch at a time, on models with a `TritonSession`.

    A batch shrinks as its sentences finish. Sentences that arrive meanwhile form the next batch.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.state = scheduler.state

    def count_batches(self) -> int:
        """Return the number of queued batches."""
        return len(self.scheduler.queue)

    def abort(self, error: BaseException) -> None:
        """Fail the pending requests with `error`, and discard the queued batches."""
        self.scheduler.abort(error)

    def run(self, scorer: Scorer) -> None:
        """Decode with `scorer` until the scheduler has no work left."""
        members = _list_members(scorer)
        device = members[0].session.device
        max_positions = _get_slot_capacity(members) // self.state.beam_size
        for batch in iter(self.scheduler.wait_for_batch, None):
            position_counts = self.state.length_limits[batch].cumsum()
            batch_size = max(1, int(position_counts.searchsorted(max_positions)))
            if batch_size < len(batch):
                self.scheduler.queue.requeue_batch(batch[batch_size:])
                del batch[batch_size:]
            try:
                with inference_context(device):
                    self._search_batch(members, batch)
                self.scheduler.report_finished(batch)
                continue
            except MemoryError:
                for member in members:
                    member.scorer.release()
            # Outside the handler, where the traceback no longer keeps the tensors alive.
            release_unused_memory(device)
            self.scheduler.requeue_after_oom(batch)

    def _search_batch(self, members: Sequence[Member], batch: list[int]) -> None:
        """Search until all sentences of `batch` finish, and copy their results to the host."""
        state = self.state
        length_limits = state.length_limits[batch]
        slot_offsets = compute_offsets(length_limits * state.beam_size)
        for scorer, session, _ in members:
            session.reserve([0] * len(scorer.sources) + [int(slot_offsets[-1])])
            scorer.clear()
            scorer.start([state.sources[index] for index in batch])
        inputs = members[0].session.inputs
        sentence_states = self._upload_state(members[0].session, batch, slot_offsets)
        tables = self._upload_tables(inputs, batch)
        run_step = partial(self._run_step, members, tables)
        active_indices = np.arange(len(batch))
        padded_count = 0
        # Few translations are shorter than this, so the first synchronization can wait.
        min_expected_length = int(state.source_lengths[batch].min()) * 3 // 4
        step_count = max(STEPS_PER_SYNC, min(min_expected_length, int(length_limits.min())))
        while len(active_indices):
            if padded_count != round_up_to_bucket(len(active_indices)):
                padded_count = round_up_to_bucket(len(active_indices))
                for member in members:
                    self._upload_metadata(member, active_indices, padded_count, length_limits)
                graph_key = self._make_graph_key(members, tables)
            for _ in range(step_count):
                inputs.graph_cache.run(graph_key, run_step)
            active_counts = sentence_states.cpu().numpy()[:, kernels.ACTIVE_COUNT.value]
            active_indices = np.flatnonzero(active_counts)
            step_count = STEPS_PER_SYNC
        self._download_results(inputs, batch)

    def _upload_state(self, session: TritonSession, batch: list[int], slot_offsets: Ints) -> Tensor:
        """Initialize the device's state. Returns `sentence_states` [sentences + 1, columns].

        The last row is a finished sentence, which pads a step to its bucket size.
        """
        state = self.state
        inputs = session.inputs
        columns = np.zeros((len(batch) + 1, kernels.STATE_COLUMN_COUNT.value), np.int32)
        columns[:-1, kernels.ACTIVE_COUNT.value] = 1
        columns[:-1, kernels.REMAINING_BEAM_SIZE.value] = state.beam_size
        columns[:-1, kernels.LENGTH_LIMIT.value] = state.length_limits[batch]
        columns[:-1, kernels.ALLOWED_REPEATS.value] = state.allowed_repeat_counts[batch]
        columns[:-1, kernels.FIRST_SLOT.value] = slot_offsets[:-1]
        inputs.upload("finished", state.finished[batch])
        inputs.upload("cumulative_log_probs", np.zeros((len(batch), state.beam_size)))
        for name in ("token_history", "slot_history", "finished_tokens"):
            inputs.get_buffer(name, 2 * session.slots[-1])
        return inputs.upload("sentences", columns)[: columns.size].view(columns.shape)

    def _upload_tables(self, inputs: StaticInputBuffers, batch: list[int]) -> BatchTables:
        state = self.state
        shortlists = None
        prefixes = None
        if state.shortlists:
            ids, counts, _ = state.shortlists
            is_allowed = np.arange(ids.shape[1]) < counts[batch, None]
            rows = np.where(is_allowed, ids[batch], NO_TOKEN)
            shortlists = _upload_padded_rows(inputs, "shortlists", rows)
        if state.prefixes is not None:
            prefixes = _upload_padded_rows(inputs, "prefixes", state.prefixes[batch])
        has_letters = inputs.get_constant("has_letters", lambda: state.target.has_letters)
        return BatchTables(has_letters, shortlists, prefixes)

    def _download_results(self, inputs: StaticInputBuffers, batch: list[int]) -> None:
        state = self.state
        shape = state.finished[batch].shape
        finished = inputs.buffers["finished"][: np.prod(shape)].view(shape)
        state.finished[batch] = finished.cpu().numpy()
        token_counts = state.length_limits[batch] * state.n_best
        offsets = np.repeat(state.finished_offsets[batch], token_counts)
        indices = offsets + compute_packed_positions(token_counts)
        finished_tokens = inputs.buffers["finished_tokens"][: len(indices)]
        state.finished_tokens[indices] = finished_tokens.cpu().numpy()

    def _make_graph_key(self, members: Sequence[Member], tables: BatchTables) -> Hashable:
        """Return everything that a captured step depends on, other than buffer contents."""
        member_inputs = [member.session.inputs for member in members]
        return (
            self._get_ranking_arguments(),
            self.state.beam_size,
            self.state.n_best,
            tuple(None if table is None else table.shape[-1] for table in tables),
            tuple(member.weight for member in members),
            tuple(
                (inputs.graph_cache.generation, inputs.get_shape_key()) for inputs in member_inputs
            ),
        )

    def _get_ranking_arguments(self) -> tuple[int, int, float, float]:
        settings = self.state.settings
        target = self.state.target
        return (
            target.eos_id,
            min(settings.min_length, target.max_tokens),
            float(settings.normalize),
            float(settings.word_penalty),
        )

    def _upload_metadata(
        self, member: Member, active_indices: np.ndarray, padded_count: int, length_limits: Ints
    ) -> None:
        """Upload the sources' attention metadata, and reserve the target's for the kernel."""
        beam_size = self.state.beam_size
        sentence_indices = np.resize(active_indices, padded_count).astype(np.int32)
        row_starts = np.arange(padded_count * beam_size + 1, dtype=np.int32)
        zeros = np.zeros(padded_count * beam_size, np.int32)
        no_new_slots = np.zeros(0, np.int32)
        metadata = [
            AttentionMetadata(
                row_starts[::beam_size],
                slots.table[sentence_indices],
                slots.counts[sentence_indices],
                no_new_slots,
            )
            for slots in member.scorer.sources
        ]
        metadata.append(AttentionMetadata(row_starts, zeros[:, None], zeros, zeros))
        sentence_indices[len(active_indices) :] = len(length_limits)  # the padding sentence
        tokens = Tokens(zeros, zeros + int(length_limits.max()) - 1)
        member.session.inputs.set([tokens], metadata, [sentence_indices])

    def _run_step(self, members: Sequence[Member], tables: BatchTables) -> None:
        """Launch one decoding step, without any synchronization or upload."""
        inputs = members[0].session.inputs
        buffers = inputs.buffers
        sentence_indices = inputs.get_extra(0)
        beam_size = self.state.beam_size
        device_state = DeviceBeamState(
            sentence_indices,
            buffers["sentences"],
            buffers["token_history"],
            buffers["slot_history"],
        )
        outputs = [self._run_decoder(member, device_state) for member in members]
        shortlists = None
        forced_ids = None
        if tables.shortlists is not None:
            shortlists = tables.shortlists.index_select(0, sentence_indices)
        if tables.prefixes is not None:
            _, positions = inputs.get_token_fields(0)
            columns = positions.view(-1, beam_size).clamp(max=tables.prefixes.shape[1] - 1)
            prefixes = tables.prefixes.index_select(0, sentence_indices)
            forced_ids = prefixes.gather(1, columns.long()).flatten()
        # One extra candidate, in case `min_length` rules out EOS.
        k = min(beam_size + 1, outputs[0].head.vocabulary_size)
        ids, scores = select_candidates(
            outputs, k, self.state.target.suppressed_token_ids, shortlists, forced_ids
        )
        kernels.advance_beams[(len(sentence_indices),)](
            *device_state,
            buffers["cumulative_log_probs"],
            buffers["finished"],
            buffers["finished_tokens"],
            tables.has_letters,
            ids,
            scores,
            *self._get_ranking_arguments(),
            beam_size,
            k,
            self.state.n_best,
            next_power_of_2(beam_size * k),
            num_warps=1,
        )

    def _run_decoder(self, member: Member, device_state: DeviceBeamState) -> ModelOutput:
        """Run one model on the last token of each hypothesis. All models use the same slots."""
        scorer, session, weight = member
        beam_size = self.state.beam_size
        views = session.create_views()
        target_metadata = views[-1].on_device._replace(key_slots=device_state.slot_history)
        views[-1].on_device = target_metadata
        spare_slot = session.slots[-1] - 1
        kernels.prepare_decoder_inputs[(len(target_metadata.key_counts) // beam_size,)](
            *device_state,
            *session.inputs.get_token_fields(0),
            target_metadata.new_slots,
            target_metadata.key_starts,
            target_metadata.key_counts,
            scorer.config.start_token,
            spare_slot,
            beam_size,
            next_power_of_2(beam_size),
            num_warps=1,
        )
        hidden = session.run_uploaded_pass(scorer.network.decode, views)
        return ModelOutput(session.output, hidden, weight)


def _list_members(scorer: Scorer) -> list[Member]:
    ensemble = scorer if isinstance(scorer, Ensemble) else Ensemble([scorer], [1.0])
    members = []
    for member, weight in zip(ensemble.members, ensemble.weights.tolist(), strict=True):
        if not (isinstance(member, NetworkScorer) and isinstance(member.session, TritonSession)):
            raise TypeError(f"expected a NetworkScorer with a TritonSession, got {member!r}")
        members.append(Member(member, member.session, weight))
    return members


def _upload_padded_rows(inputs: StaticInputBuffers, name: str, rows: Ints) -> Tensor:
    """Upload `rows` and one padding row, with a bucketed column count to limit graph captures.

    The result spans the whole buffer, so its shape does not depend on the batch size.
    """
    column_count = round_up_to_bucket(max(rows.shape[1], MAX_BEAM_SIZE + 1))
    padding = ((0, 1), (0, column_count - rows.shape[1]))
    buffer = inputs.upload(name, np.pad(rows, padding, constant_values=NO_TOKEN).astype(np.int32))
    return buffer[: len(buffer) - len(buffer) % column_count].view(-1, column_count)


def _get_slot_capacity(members: Sequence[Member]) -> int:
    """Return how many KV cache slots fit in the memory budget. Caches grow by powers of two."""
    device = members[0].session.device
    if device.type != "cuda":
        return MAX_SLOTS
    bytes_per_slot = 0
    for scorer, session, _ in members:
        element_size = session.weights[session.head.table].element_size()
        bytes_per_slot += 2 * scorer.config.decoder_layers * scorer.config.width * element_size
    budget = torch.cuda.get_device_properties(device).total_memory * CACHE_MEMORY_FRACTION
    cache_size = 1 << (int(budget / bytes_per_slot).bit_length() - 1)
    return cache_size - 1  # one slot is the spare
