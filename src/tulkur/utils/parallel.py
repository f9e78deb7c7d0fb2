"""Maps a function over chunks of a stream: on threads, on local processes, or on a Ray cluster."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import cloudpickle

from tulkur.cgroups import THREAD_COUNT_VARIABLES, count_available_cores
from tulkur.errors import TulkurError
from tulkur.utils.iterators import ordered_map
from tulkur.utils.ray_pool import connect_to_cluster, map_on_ray

MIN_CHUNKS_FOR_PROCESSES = 40  # with fewer, threads finish before processes have started
MAX_PENDING_CHUNKS_PER_WORKER = 3


class WorkerResources(NamedTuple):
    """The thread count and the device that one worker may use."""

    threads: int
    device: str


ChunkFn = Callable[[Any], Any]
WorkerInitializer = Callable[[WorkerResources], ChunkFn]
"""Is pickled and called once in each worker. Returns the function that processes a chunk."""


@dataclass(frozen=True)
class Pool:
    """Chooses between threads, local processes and Ray for each call of `map`."""

    threads: int
    use_ray: bool = False
    allow_processes: bool = True
    """Processes are faster than threads for Python code, but each holds a copy of the models."""

    def map(
        self, initializer: WorkerInitializer, chunks: Iterable[Any], device: str = "cpu"
    ) -> Iterator[Any]:
        """Return the result for each chunk, in order. The device `cuda` means every GPU."""
        chunks = iter(chunks)
        may_spawn = self.allow_processes and not self.use_ray
        first_chunks = list(islice(chunks, MIN_CHUNKS_FOR_PROCESSES if may_spawn else 1))
        if not first_chunks:
            return iter(())
        chunks = chain(first_chunks, chunks)
        if self.use_ray:
            use_gpus = device.startswith("cuda")
            resources = WorkerResources(threads=1, device="cuda" if use_gpus else "cpu")
            return map_on_ray(partial(initializer, resources), chunks, use_gpus)
        worker_resources = self._partition_resources(device)
        is_long_stream = len(first_chunks) >= MIN_CHUNKS_FOR_PROCESSES
        if may_spawn and len(worker_resources) != 1 and is_long_stream:
            return _map_on_processes(initializer, chunks, worker_resources)
        process_chunk = initializer(WorkerResources(self.threads, device))
        return ordered_map(process_chunk, chunks, self.threads)

    def _partition_resources(self, device: str) -> list[WorkerResources]:
        """Return the resources of each worker process: one per thread, or one per GPU."""
        if device == "cpu":
            return [WorkerResources(1, device)] * self.threads
        if device != "cuda":
            return [WorkerResources(1, device)]
        import torch

        gpu_count = torch.cuda.device_count()
        return [
            WorkerResources(max(1, self.threads // gpu_count), f"cuda:{index}")
            for index in range(gpu_count)
        ]


def open_pool(
    threads: int | None, ray_address: str | None, stack: ExitStack, allow_processes: bool = True
) -> Pool:
    """Return a pool. With `ray_address`, it is connected to that cluster until `stack` closes."""
    if ray_address:
        connect_to_cluster(ray_address, stack)
    return Pool(threads or count_available_cores(), bool(ray_address), allow_processes)


_worker_state: dict[str, ChunkFn] = {}


def _exit_with_parent(parent_pipe: Connection) -> None:
    """Start a thread that ends this process when the parent's end of `parent_pipe` closes.

    The operating system closes it however the parent ends. Polling `os.getppid()` would not work
    on Windows, where its value never changes.
    """

    def wait_and_exit() -> None:
        with suppress(EOFError, OSError):
            parent_pipe.recv_bytes()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def _initialize_worker(pickled_initializer: bytes, resources: WorkerResources) -> None:
    _worker_state["process_chunk"] = cloudpickle.loads(pickled_initializer)(resources)


def _process_chunk(chunk: Any) -> Any:
    return _worker_state["process_chunk"](chunk)


def _map_on_processes(
    initializer: WorkerInitializer, chunks: Iterable[Any], worker_resources: list[WorkerResources]
) -> Iterator[Any]:
    """Distribute `chunks` round-robin. With loky, a user's script needs no `__main__` guard."""
    from loky import ProcessPoolExecutor

    environment = dict.fromkeys((*THREAD_COUNT_VARIABLES, "OPENBLAS_NUM_THREADS"), "1")
    with ExitStack() as stack:
        read_end, write_end = Pipe(duplex=False)
        stack.enter_context(read_end)
        stack.enter_context(write_end)
        workers = [
            ProcessPoolExecutor(
                1, initializer=_exit_with_parent, initargs=(read_end,), env=environment
            )
            for _ in worker_resources
        ]
        for worker in workers:
            stack.callback(worker.shutdown, kill_workers=True)
        pending_results: deque[Future[Any]] = deque()
        try:
            pickled_initializer = cloudpickle.dumps(initializer)
            initializations = [
                worker.submit(_initialize_worker, pickled_initializer, resources)
                for worker, resources in zip(workers, worker_resources, strict=True)
            ]
            for initialization in initializations:
                initialization.result()
            del pickled_initializer
            for worker, chunk in zip(cycle(workers), chunks):
                pending_results.append(worker.submit(_process_chunk, chunk))
                if len(pending_results) > MAX_PENDING_CHUNKS_PER_WORKER * len(workers):
                    yield pending_results.popleft().result()
            while pending_results:
                yield pending_results.popleft().result()
        except BrokenExecutor:
            raise TulkurError(
                "a worker process died, possibly because it ran out of memory. Run the same "
                "command again to resume, and reduce --threads if it happens again."
            ) from None
