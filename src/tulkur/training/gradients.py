"""Gradient buffers, the threads that fill and reduce them, and float16 loss scaling.

On a CPU, each thread runs the whole network on its part of the batch. That keeps tensors in one
core's cache, and is faster than parallelizing each small GEMM. The threads' gradients are summed in
a fixed order, so runs are reproducible bit for bit.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tulkur.training.distributed import DistributedContext
from tulkur.training.parameters import FlatParameters, ParameterChunk

MIN_TOKENS_PER_WORKER = 256
INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_INTERVAL = 500  # updates


class GradientBuffer:
    """One worker's flat gradient tensor, and the autograd leaves that accumulate into it."""

    def __init__(self, parameters: FlatParameters) -> None:
        self.parameters = parameters
        self.values = torch.zeros_like(parameters.values)
        self.leaves = self.create_leaves()

    def create_leaves(self) -> dict[str, Tensor]:
        """Return all weights by name. The `grad` of a trainable one is a view of `values`."""
        parameters = self.parameters
        leaves = {
            name: weight.detach().requires_grad_()
            for name, weight in parameters.unflatten(parameters.values).items()
        }
        for name, gradient in parameters.unflatten(self.values).items():
            leaves[name].grad = gradient
        return leaves | parameters.frozen_weights


class WorkerPool:
    """A fixed number of workers, which run one function at a time on a thread pool."""

    def __init__(self, context: DistributedContext, batch_tokens: int, max_workers: int) -> None:
        self.device = context.device
        self.worker_count = 1
        self.intra_op_threads = 1
        if self.device.type == "cpu":
            tokens_per_rank = batch_tokens // context.world_size
            max_workers = min(max_workers, max(2, tokens_per_rank // MIN_TOKENS_PER_WORKER))
            self.worker_count = max(
                count for count in range(1, max_workers + 1) if context.threads % count == 0
            )
            self.intra_op_threads = context.threads // self.worker_count
        self.executor = ThreadPoolExecutor(self.worker_count, initializer=self._initialize_thread)

    def _initialize_thread(self) -> None:
        torch.get_num_threads()  # otherwise PyTorch applies its default at this thread's first op
        torch.set_num_threads(self.intra_op_threads)
        torch.set_flush_denormal(True)  # the moments of unseen tokens decay into slow subnormals
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def run_all[Result](self, function: Callable[[int], Result]) -> list[Result]:
        """Call `function` with each worker index. All calls end before an error is raised."""
        futures = [self.executor.submit(function, index) for index in range(self.worker_count)]
        for future in futures:
            future.exception()
        return [future.result() for future in futures]

    def shutdown(self) -> None:
        """Stop the threads."""
        self.executor.shutdown()


class GradientReducer:
    """Owns the workers' gradient buffers, and sums them over workers and ranks into `total`."""

    def __init__(
        self, parameters: FlatParameters, pool: WorkerPool, context: DistributedContext
    ) -> None:
        self.pool = pool
        self.context = context
        self.buffers = [GradientBuffer(parameters) for _ in range(pool.worker_count)]
        self.total = self.buffers[0].values
        # The parts of the flat tensors that each worker reduces and updates.
        self.worker_chunks = [
            parameters.chunks[index :: pool.worker_count] for index in range(pool.worker_count)
        ]

    def sum_gradients(self) -> None:
        """Add the gradients of the other workers, and then of the other ranks, to `total`."""
        other_buffers = self.buffers[1:]

        def sum_chunks(worker_index: int) -> None:
            for chunk in self.worker_chunks[worker_index]:
                for buffer in other_buffers:
                    self.total[chunk.span] += buffer.values[chunk.span]

        self.pool.run_all(sum_chunks)
        self.context.all_reduce(self.total)

    def finalize_gradients(
        self, loss_scale: float, add_penalty: Callable[[ParameterChunk, Tensor], None]
    ) -> float:
        """Divide `total` by `loss_scale`, apply `add_penalty`, and return the L2 norm.

        All three are done for one chunk at a time, while it is in the cache.
        """
        total = self.total

        def finalize_chunks(worker_index: int) -> float:
            norms = [torch.zeros((), device=total.device)]  # a worker may have no chunk
            for chunk in self.worker_chunks[worker_index]:
                if loss_scale != 1:
                    total[chunk.span] /= loss_scale
                add_penalty(chunk, total)
                norms.append(torch.linalg.vector_norm(total[chunk.span]))
            return float(torch.stack(norms).square().sum())

        return math.sqrt(sum(self.pool.run_all(finalize_chunks)))


class LossScaler:
    """Dynamic loss scaling for float16, as in `torch.amp.GradScaler`. Otherwise the scale is 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_enabled = dtype == torch.float16
        self.scale = torch.tensor(INITIAL_LOSS_SCALE if self.is_enabled else 1.0)

    def update_scale(self, update: int, is_gradient_finite: bool) -> None:
        """Halve the scale after an overflow, and double it at fixed intervals."""
        if not self.is_enabled:
            return
        if not is_gradient_finite:
            self.scale *= 0.5
        elif update % LOSS_SCALE_GROWTH_INTERVAL == 0:
            self.scale *= 2.0
