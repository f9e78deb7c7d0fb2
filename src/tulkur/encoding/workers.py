"""Threads that run an encoder's forward passes, each with its own session over shared weights."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, override

import numpy as np

from tulkur.checkpoints.encoder_model import EncoderModel
from tulkur.errors import TulkurError
from tulkur.networks.encoder import FIRST_TOKEN_STATES, EncoderConfig, format_states_name
from tulkur.ops.interface import (
    AttentionMetadata,
    Floats,
    ForwardFn,
    Ints,
    Session,
    Tokens,
    build_packed_metadata,
    compute_packed_positions,
)
from tulkur.ops.workers import BaseWorkers, create_pytorch_session
from tulkur.settings import InferenceSettings

if TYPE_CHECKING:
    from tulkur.ops.cpu.tape import WorkStealingPool

INT8_BATCH_TOKENS = 256  # larger batches are no faster, and divide less evenly among threads
CPU_BATCH_TOKENS = 2048
GPU_BATCH_TOKENS = 32768
MAX_BATCH_EXCESS = 2  # the factor by which a pass may exceed the size that was planned for it


class BatchStates(NamedTuple):
    """The hidden states of a batch of sequences."""

    by_layer: dict[int, Floats]  # each [rows, width]
    first_tokens: Floats | None  # [sequences, width], from the last layer


class Worker:
    """Runs batches on one session. It is not thread-safe."""

    def __init__(self, session: Session, config: EncoderConfig) -> None:
        self.session = session
        self.network = config.build()
        # A session keeps a tape or a graph for each function object.
        self._forward_functions: dict[tuple[frozenset[int], bool], ForwardFn] = {}

    def compute_states(
        self, sequences: Sequence[list[int]], layers: frozenset[int], need_first_tokens: bool
    ) -> BatchStates:
        """Return the outputs of `layers`, and the last layer's for the first tokens if needed."""
        tokens, metadata = _pack_sequences(sequences)
        self._run_layers(tokens, metadata, layers, need_first_tokens)
        by_layer = {
            layer: self.session.read_encoder_states(format_states_name(layer), len(tokens.ids))
            for layer in layers
        }
        if not need_first_tokens:
            return BatchStates(by_layer, None)
        self._run_on_first_tokens(self._finish_first_tokens, tokens, metadata)
        first_tokens = self.session.read_encoder_states(FIRST_TOKEN_STATES, len(sequences))
        return BatchStates(by_layer, first_tokens)

    def score_masked_tokens(
        self, sequences: Sequence[Sequence[int]], positions: Sequence[int], target_ids: Ints
    ) -> Floats:
        """Return the log-probabilities of `target_ids` [k, sequences] at `positions`."""
        tokens, metadata = _pack_sequences(sequences)
        # The order of the rows does not matter, so the masked one can be the first of its sequence.
        first_rows = metadata.query_starts[:-1]
        masked_rows = first_rows + positions
        for values in (tokens.ids, tokens.positions):
            values[first_rows], values[masked_rows] = values[masked_rows], values[first_rows]
        self._run_layers(tokens, metadata, frozenset(), need_first_tokens=True)
        hidden = self._run_on_first_tokens(self._predict_first_tokens, tokens, metadata)
        return np.array([self.session.token_scores(hidden, ids) for ids in target_ids])

    def _run_layers(
        self,
        tokens: Tokens,
        metadata: AttentionMetadata,
        layers: frozenset[int],
        need_first_tokens: bool,
    ) -> None:
        self.session.reserve([len(tokens.ids)])
        self.session.run(self._get_forward_function(layers, need_first_tokens), tokens, [metadata])

    def _run_on_first_tokens(
        self, forward: ForwardFn, tokens: Tokens, metadata: AttentionMetadata
    ) -> Any:
        first_rows = metadata.query_starts[:-1]
        indices = np.arange(len(first_rows) + 1, dtype=np.int32)
        first_tokens = Tokens(tokens.ids[first_rows], tokens.positions[first_rows])
        metadata = metadata._replace(query_starts=indices, new_slots=indices[:-1])
        return self.session.run(forward, first_tokens, [metadata])

    def _get_forward_function(self, layers: frozenset[int], need_first_tokens: bool) -> ForwardFn:
        def run_layers(ops: Any, _sources: Sequence[Any], view: Any) -> None:
            network.compute_states(ops, view, layers, need_first_tokens)

        network = self.network
        return self._forward_functions.setdefault((layers, need_first_tokens), run_layers)

    def _finish_first_tokens(self, ops: Any, _sources: Sequence[Any], view: Any) -> None:
        self.network.finish_first_tokens(ops, view)

    def _predict_first_tokens(self, ops: Any, _sources: Sequence[Any], view: Any) -> Any:
        return self.network.predict_first_tokens(ops, view)


def _pack_sequences(sequences: Sequence[Sequence[int]]) -> tuple[Tokens, AttentionMetadata]:
    lengths = np.array([len(ids) for ids in sequences], np.int32)
    ids = np.fromiter(chain.from_iterable(sequences), np.int32)
    return Tokens(ids, compute_packed_positions(lengths)), build_packed_metadata(lengths, lengths)


class EncoderWorkers(BaseWorkers[EncoderModel]):
    """Workers that each have a session of one encoder."""

    def __init__(self, model: EncoderModel, settings: InferenceSettings) -> None:
        self.config = model.config
        super().__init__(model, settings)

    @property
    def batch_tokens(self) -> int:
        """The number of tokens in a batch on the current backend."""
        if self.precision == "int8":
            return INT8_BATCH_TOKENS
        return CPU_BATCH_TOKENS if self.device == "cpu" else GPU_BATCH_TOKENS

    @override
    def _create_int8_workers(self, model: EncoderModel, pool: WorkStealingPool) -> None:
        from tulkur.encoding.quantization import quantize_encoder
        from tulkur.ops.cpu.session import Int8Session

        # A move to the GPU needs the float weights, so this empties only a copy of the model.
        weights = quantize_encoder(replace(model))
        self.members = [
            Worker(Int8Session(weights, model.config.head, pool, index), model.config)
            for index in range(pool.worker_count)
        ]

    @override
    def _create_pytorch_workers(
        self, model: EncoderModel, device_names: list[str], precision: str, uses_triton: bool
    ) -> None:
        config = model.config
        specs = config.get_parameter_specs()
        sessions = [
            create_pytorch_session(
                model.weights,
                specs,
                config.head,
                device,
                precision,
                uses_triton,
                config.has_lm_head,
            )
            for device in device_names
        ]
        self.members = [Worker(session, config) for session in sessions]

    def plan_batches(self, token_counts: Sequence[float], layer_count: int) -> list[list[int]]:
        """Return the indices of each batch of a job, after moving to a GPU if the job is large."""
        width = self.config.width
        layer_size = width * (4 * width + 2 * self.config.encoder_feed_forward)
        self.record_operations(sum(token_counts) * layer_count * layer_size)
        return _group_by_length(token_counts, self.batch_tokens)

    def map_last_states[Result](
        self, sequences: Sequence[list[int]], reduce_states: Callable[[int, Floats], Result]
    ) -> list[Result]:
        """Call `reduce_states` with each sequence's index and final states [length, width]."""
        layer = self.config.encoder_layers
        results: dict[int, Result] = {}

        def run_pass(worker: Worker, indices: Sequence[int]) -> None:
            batch = [sequences[index] for index in indices]
            states = worker.compute_states(batch, frozenset([layer]), False).by_layer[layer]
            parts = np.split(states, np.cumsum(list(map(len, batch[:-1])), dtype=int))
            for index, part in zip(indices, parts, strict=True):
                results[index] = reduce_states(index, part)

        self.run_sequences(run_pass, list(map(len, sequences)))
        return [results[index] for index in range(len(sequences))]

    def run_sequences(
        self, run_pass: Callable[[Worker, Sequence[int]], None], lengths: Sequence[int]
    ) -> None:
        """Call `run_pass` with batches of indices into `lengths`, for passes through all layers."""

        def process_batch(worker: Worker, indices: list[int]) -> None:
            self.run_in_parts(partial(run_pass, worker), indices, lengths.__getitem__)

        self.run_batches(process_batch, self.plan_batches(lengths, self.config.encoder_layers))

    def run_in_parts[Item, Result](
        self,
        run_pass: Callable[[Sequence[Item]], Result],
        items: Sequence[Item],
        count_tokens: Callable[[Item], int],
    ) -> list[Result]:
        """Run `items` in one pass, or in halves if they are too many or run out of memory."""
        token_count = sum(map(count_tokens, items))
        if len(items) == 1 or token_count <= MAX_BATCH_EXCESS * self.batch_tokens:
            try:
                return [run_pass(items)]
            except MemoryError:
                if len(items) == 1:
                    raise TulkurError(
                        f"out of memory on one text of {token_count} tokens on device {self.device}"
                    ) from None
        middle = len(items) // 2
        return [
            result
            for half in (items[:middle], items[middle:])
            for result in self.run_in_parts(run_pass, half, count_tokens)
        ]

    def run_batches[Batch](
        self, process_batch: Callable[[Worker, Batch], None], batches: Sequence[Batch]
    ) -> None:
        """Call `process_batch` for each batch, on the first worker that is free."""
        pending_batches = deque(batches)

        def run_worker(worker_index: int) -> None:
            try:
                while True:
                    try:
                        batch = pending_batches.popleft()
                    except IndexError:
                        return
                    process_batch(self.members[worker_index], batch)
            finally:
                pending_batches.clear()  # after an error, the other workers stop too

        with self.lock:
            self._run_workers(run_worker, len(batches), steals_work=True)


def _group_by_length(token_counts: Sequence[float], max_tokens: int) -> list[list[int]]:
    """Return the indices of batches of about `max_tokens` tokens, with the longest texts first."""
    batches: list[list[int]] = []
    batch_tokens = math.inf
    for index in sorted(range(len(token_counts)), key=token_counts.__getitem__, reverse=True):
        if batch_tokens + token_counts[index] > max_tokens:
            batches.append([])
            batch_tokens = 0
        batches[-1].append(index)
        batch_tokens += token_counts[index]
    return batches
