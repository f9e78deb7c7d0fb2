"""CUDA graph capture and replay."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from threading import Lock
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from tulkur.ops.memory import is_out_of_memory, release_unused_memory

MAX_GRAPHS = 256

# A device's graphs share one memory pool: they run sequentially and keep no output in it.
_graphs_by_device = defaultdict[torch.device, WeakSet[Any]](WeakSet)
_capture_lock = Lock()
_get_capture_stream = cache(torch.cuda.Stream)

GraphFunction = Callable[[], Tensor | None]


class CudaGraphCache:
    """Runs a function eagerly on the first call with a key, and as a CUDA graph afterwards.

    The eager call compiles kernels and uploads constants, which a capture cannot do. The key must
    determine every host value that the function reads, and its tensors must keep their addresses.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.outputs: dict[Hashable, Tensor | None] = {}
        self.graphs: dict[Hashable, Callable[[], Any]] = {}
        self.generation = 0  # for the keys of other caches whose graphs use the same buffers

    def clear(self) -> None:
        """Discard all graphs and their outputs."""
        self.outputs.clear()
        self.graphs.clear()
        self.generation += 1

    def run(self, key: Hashable, function: GraphFunction) -> Any:
        """Return the output of `function`, which is valid until the next call."""
        if key not in self.outputs:
            if len(self.outputs) == MAX_GRAPHS:
                self.clear()
            self.outputs[key] = function()
            return self.outputs[key]
        output = self.outputs[key]
        if key not in self.graphs:
            launch = partial(_run_into_output, function, output)
            self.graphs[key] = self._capture_if_memory_allows(launch) or launch
        self.graphs[key]()
        return output

    def _capture_if_memory_allows(self, function: GraphFunction) -> Callable[[], Any] | None:
        """Capture `function`, or return None if the graph's pool cannot be allocated.

        A capture cannot reclaim the blocks cached by the eager call, so it may need a retry.
        """
        for _ in range(2):
            try:
                return self._capture(function)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            release_unused_memory(self.device)
        return None

    def _capture(self, function: GraphFunction) -> Callable[[], Any]:
        """Capture without `torch.cuda.graph`, whose garbage collection outlasts the capture."""
        if self.device.type != "cuda":  # Triton's interpreter repeats the call
            return function
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        if free_bytes < torch.cuda.memory_reserved(self.device):
            torch.cuda.empty_cache()
        with _capture_lock, torch.cuda.stream(_get_capture_stream(self.device)):
            graph = torch.cuda.CUDAGraph()
            pool_owner = next(iter(_graphs_by_device[self.device]), None)
            pool = pool_owner.pool() if pool_owner else None
            with torch.inference_mode(False):  # it creates tensors that training graphs write to
                graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                function()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
            _graphs_by_device[self.device].add(graph)
        return graph.replay


def _run_into_output(function: GraphFunction, output: Tensor | None) -> None:
    result = function()
    if result is not None and output is not None:
        output.copy_(result)
