"""Schedules sentences into batches, for offline search and for continuous batching."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from threading import Condition
from typing import NamedTuple

from tulkur.errors import TulkurError
from tulkur.ops.interface import Ints
from tulkur.search.beam import SENTENCE_COLUMN, BeamState, Hypothesis, RunningBatch
from tulkur.search.guidance import Guide

MAX_MEAN_SOURCE_LENGTH = 64  # tokens per hypothesis of a full worker; bounds the KV cache


class BatchQueue:
    """A queue of length-sorted batches of sentence indices, which several workers may share.

    The longest sentences come first, so that the workers finish at about the same time.
    """

    def __init__(self, max_batch_size: int, max_batch_tokens: int) -> None:
        self.max_batch_size = max_batch_size
        self.max_batch_tokens = max_batch_tokens
        self._pending_batches: deque[list[int]] = deque()
        self._last_batch_tokens = 0

    def __len__(self) -> int:
        return len(self._pending_batches)

    def add_sentences(self, sentence_indices: Sequence[int], token_counts: Sequence[int]) -> None:
        """Append sentences, first to the last batch if no worker has taken it yet."""
        try:
            batch = self._pending_batches.pop()
        except IndexError:
            batch = []
            self._last_batch_tokens = 0
        for index in sorted(range(len(token_counts)), key=token_counts.__getitem__, reverse=True):
            self._last_batch_tokens += token_counts[index]
            exceeds_token_limit = self._last_batch_tokens > self.max_batch_tokens
            if batch and (exceeds_token_limit or len(batch) >= self.max_batch_size):
                self._pending_batches.append(batch)
                batch = []
                self._last_batch_tokens = token_counts[index]
            batch.append(sentence_indices[index])
        if batch:
            self._pending_batches.append(batch)

    def pop_batch(self) -> list[int] | None:
        """Remove and return the next batch, or return None if the queue is empty."""
        try:
            batch = self._pending_batches.popleft()
        except IndexError:
            return None
        max_batch_size = self.max_batch_size  # another worker may reduce it at any time
        if len(batch) > max_batch_size:
            self.requeue_batch(batch[max_batch_size:])
        return batch[:max_batch_size]

    def requeue_batch(self, sentence_indices: list[int]) -> None:
        """Put a batch at the front of the queue."""
        self._pending_batches.appendleft(sentence_indices)

    def requeue_after_oom(self, sentence_indices: list[int], first_token_count: int) -> None:
        """Requeue a batch that ran out of memory, and limit later batches to half its size.

        Raises:
            TulkurError: If the batch is one sentence, of `first_token_count` tokens.
        """
        if len(sentence_indices) < 2:
            raise TulkurError(
                f"out of memory on one sentence of {first_token_count} tokens; reduce --beam"
            )
        self.max_batch_size = min(self.max_batch_size, len(sentence_indices) // 2)
        self.requeue_batch(sentence_indices)

    def clear(self) -> None:
        """Discard all pending batches."""
        self._pending_batches.clear()


class BatchingPolicy(NamedTuple):
    """The batch limits that suit a driver."""

    max_running_hypotheses: int  # per worker
    max_batch_size: int  # sentences that are encoded together
    max_batch_tokens: int
    # Maps source lengths [sentences] to what counts against `max_batch_tokens` [sentences].
    count_tokens: Callable[[Ints], Ints]
    supports_guides: bool = False


class _Request:
    """Sentences that were added together, and whose results are returned together."""

    def __init__(self, sentence_indices: range) -> None:
        self.sentence_indices = sentence_indices
        self.unfinished_count = len(sentence_indices)
        self.future: Future[list[list[Hypothesis]]] = Future()


class Scheduler:
    """Assigns the sentences of a `BeamState` to workers. All methods are thread-safe.

    For offline search the queue is closed: it holds the sentences that `state` already has, and
    the caller reads the results from `state` after the workers return. For continuous batching it
    is open: `add_request` adds sentences while the workers run, and returns a future. The queue
    closes when no request is pending, when `state` is full, or on `close`.
    """

    def __init__(self, state: BeamState, policy: BatchingPolicy, is_open: bool = False) -> None:
        self.state = state
        self.is_open = is_open
        self.queue = BatchQueue(policy.max_batch_size, policy.max_batch_tokens)
        self._max_running_hypotheses = policy.max_running_hypotheses
        self._count_tokens = policy.count_tokens
        self._supports_guides = policy.supports_guides
        self._condition = Condition()
        self._pending_requests: dict[int, _Request] = {}  # by index of an unfinished sentence
        self._released_sentences: set[int] = set()  # those whose future is done or cancelled
        self._enqueue(range(len(state.sources)))

    @property
    def pending_sentence_count(self) -> int:
        """The number of unfinished sentences that `add_request` has added."""
        return len(self._pending_requests)

    def _enqueue(self, sentence_indices: range) -> None:
        source_lengths = self.state.source_lengths[sentence_indices.start : sentence_indices.stop]
        self.queue.add_sentences(sentence_indices, self._count_tokens(source_lengths).tolist())

    def add_request(
        self,
        sources: Sequence[Sequence[int]],
        shortlist_sources: Sequence[Sequence[int]] | None = None,
        guides: Sequence[Sequence[Guide]] = (),
    ) -> Future[list[list[Hypothesis]]] | None:
        """Queue `sources`, and return a future of their hypotheses, or None if the queue is closed.

        It also returns None for `guides` that the driver does not support. Cancelling the future
        stops their search. See `BeamState.add_sentences` for the arguments.
        """
        with self._condition:
            if not self.is_open or (any(guides) and not self._supports_guides):
                return None
            sentence_indices = self.state.add_sentences(sources, shortlist_sources, guides)
            if sentence_indices is None:
                self.is_open = False
                return None
            request = _Request(sentence_indices)
            request.future.add_done_callback(
                lambda _: self._released_sentences.update(sentence_indices)
            )
            self._pending_requests |= dict.fromkeys(sentence_indices, request)
            self._enqueue(sentence_indices)
            self._condition.notify_all()
        return request.future

    def close(self) -> None:
        """Refuse further requests. The pending ones still complete."""
        with self._condition:
            self.is_open = False

    def abort(self, error: BaseException) -> None:
        """Close and empty the queue, and fail every pending request with `error`."""
        with self._condition:
            self.is_open = False
            for request in self._pending_requests.values():
                with suppress(InvalidStateError):  # it is cancelled, or has the error already
                    request.future.set_exception(error)
            self._pending_requests.clear()
            self.queue.clear()
            self._condition.notify_all()

    def schedule(
        self, running: RunningBatch, start_sentences: Callable[[list[Sequence[int]]], None]
    ) -> None:
        """Prepare a worker's next step: report its finished sentences, and admit queued batches.

        `start_sentences` is called with the sources of each admitted batch. If `running` is empty
        afterwards, the worker has no work left.
        """
        state = self.state
        running.admitted_sentences = []
        if self._pending_requests:
            active_sentences = running.get_active_sentences()
            finished_sentences = running.unreported_sentences - active_sentences
            running.unreported_sentences = active_sentences
            if finished_sentences:
                self.report_finished(finished_sentences)
        row_count = len(running.hypotheses)  # a new sentence counts with its full beam
        while not row_count or (
            self.queue
            and row_count + self.queue.max_batch_size * state.beam_size
            <= self._max_running_hypotheses
            and state.source_lengths[running.hypotheses[:, SENTENCE_COLUMN]].sum()
            < MAX_MEAN_SOURCE_LENGTH * self._max_running_hypotheses
        ):
            batch = self.queue.pop_batch() if row_count else self.wait_for_batch()
            if batch is None:
                break
            running.admitted_sentences += batch
            start_sentences([state.sources[index] for index in batch])
            running.add_sentences(batch, int(state.length_limits[batch].max()))
            row_count += len(batch) * state.beam_size
        if self._pending_requests or self._released_sentences:
            running.unreported_sentences.update(running.admitted_sentences)
            for index in running.unreported_sentences & self._released_sentences:
                state.remaining_beam_sizes[index] = 0  # no hypothesis survives the next step

    def wait_for_batch(self) -> list[int] | None:
        """Return the next batch for an idle worker, without cancelled sentences.

        Blocks while the queue is empty and other workers have pending requests. Returns None, and
        closes the queue, when there is no work left.
        """
        with self._condition:
            while True:
                batch = self.queue.pop_batch()
                if batch is not None:
                    cancelled = self._released_sentences.intersection(batch)
                    if not cancelled:
                        return batch
                    self.report_finished(cancelled)
                    if len(cancelled) < len(batch):
                        return [index for index in batch if index not in cancelled]
                elif self._pending_requests:
                    self._condition.wait()
                else:
                    self.is_open = False
                    return None

    def report_finished(self, sentence_indices: Iterable[int]) -> None:
        """Mark sentences as finished, and complete each request that has no other left."""
        with self._condition:
            for index in sentence_indices:
                request = self._pending_requests.pop(index, None)
                if request is None:
                    continue
                request.unfinished_count -= 1
                if not request.unfinished_count:
                    results = list(map(self.state.get_hypotheses, request.sentence_indices))
                    with suppress(InvalidStateError):  # it is cancelled
                        request.future.set_result(results)
            if not self._pending_requests:
                self._condition.notify_all()

    def requeue_after_oom(self, sentence_indices: list[int]) -> None:
        """Restart sentences that ran out of memory together, and run half as many at a time.

        Raises:
            TulkurError: If there is only one sentence.
        """
        state = self.state
        with self._condition:
            state.reset_sentences(sentence_indices)
            hypothesis_count = len(sentence_indices) // 2 * state.beam_size
            self._max_running_hypotheses = min(self._max_running_hypotheses, hypothesis_count)
            self.queue.requeue_after_oom(sentence_indices, len(state.sources[sentence_indices[0]]))
            self._condition.notify_all()
