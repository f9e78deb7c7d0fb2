"""Maps a function over chunks with Ray Data.

The driver reads and writes every file, so the workers need no shared storage.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from itertools import islice
from typing import Any

import cloudpickle

from tulkur.errors import TulkurError, require_extra

ROUND_CHUNKS_PER_WORKER = 8  # a round ends with some workers idle, so it must not be short
MAX_ROUND_CHUNKS = 1024  # the driver holds a round in memory


def _import_ray() -> Any:
    with require_extra("ray", "--ray"):
        import ray
        import ray.data
    return ray


def connect_to_cluster(address: str, stack: ExitStack) -> None:
    """Connect to Ray until `stack` closes. A program that is connected keeps its cluster."""
    ray = _import_ray()
    if ray.is_initialized():
        return
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise TulkurError(f"cannot connect to a Ray cluster at {address}: {error}") from None
    stack.callback(ray.shutdown)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


@lru_cache(maxsize=1)
def _initialize_worker(initializer_ref: Any) -> Callable[[Any], Any]:
    """Return the chunk function. Ray reuses workers, so each initializes once for all rounds."""
    return cloudpickle.loads(_import_ray().get(initializer_ref))()


def _process_row(row: dict[str, Any], initializer_refs: list[Any]) -> dict[str, Any]:
    """Process one chunk. The reference is in a list because Ray resolves top-level references."""
    (initializer_ref,) = initializer_refs
    try:
        result = _initialize_worker(initializer_ref)(cloudpickle.loads(row["chunk"]))
    except TulkurError as error:  # returned as a value, because Ray would wrap it in tracebacks
        result = error
    return {"index": row["index"], "result": cloudpickle.dumps(result)}


def map_on_ray(
    initializer: Callable[[], Callable[[Any], Any]], chunks: Iterator[Any], use_gpus: bool
) -> Iterator[Any]:
    """Yield the result for each chunk, in order. Ray retries the task of a lost worker.

    Each worker calls `initializer` once to get the function that processes a chunk. Chunks are
    submitted in rounds, which bounds the driver's memory.
    """
    ray = _import_ray()
    resource_name = "GPU" if use_gpus else "CPU"
    if use_gpus and not ray.cluster_resources().get(resource_name):
        raise TulkurError("the Ray cluster has no GPU; add --device cpu")
    initializer_ref = ray.put(cloudpickle.dumps(initializer))
    while True:
        worker_count = max(1, int(ray.cluster_resources().get(resource_name, 0)))
        round_size = min(MAX_ROUND_CHUNKS, ROUND_CHUNKS_PER_WORKER * worker_count)
        rows = [
            {"index": index, "chunk": cloudpickle.dumps(chunk)}
            for index, chunk in enumerate(islice(chunks, round_size))
        ]
        if not rows:
            return
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        result_rows = dataset.map(
            _process_row, fn_args=([initializer_ref],), num_gpus=1 if use_gpus else 0
        ).take_all()
        for row in sorted(result_rows, key=lambda row: row["index"]):
            result = cloudpickle.loads(row["result"])
            if isinstance(result, TulkurError):
                raise result
            yield result
