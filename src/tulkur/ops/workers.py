"""The base of inference workers: their threads, the move to a GPU, and safety across a fork."""

import logging
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Lock
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from tulkur.errors import TulkurError
from tulkur.ops import devices
from tulkur.ops.interface import Floats, OutputProjection, Session
from tulkur.ops.parameters import ParameterSpec
from tulkur.settings import InferenceSettings, count_available_cores

if TYPE_CHECKING:
    from tulkur.ops.cpu.tape import WorkStealingPool

log = logging.getLogger(__name__)


class BaseWorkers[Models](ABC):
    """One worker per thread in int8, and one per device in PyTorch.

    With `device="auto"` they start on the CPU, and move to a GPU once the estimated CPU time of
    their jobs exceeds the GPU's start-up time. The estimate uses no clock, so runs are repeatable.
    """

    def __init__(self, models: Models, settings: InferenceSettings) -> None:
        self.threads = settings.threads or count_available_cores()
        self.lock = Lock()
        self._requested_precision = settings.precision
        self._process_id = os.getpid()
        self._estimated_cpu_seconds = 0.0
        starts_on_cpu = settings.device == "auto" and settings.precision in ("auto", "float32")
        self._load_models(models, "cpu" if starts_on_cpu else settings.device)
        self._models_for_gpu = models if starts_on_cpu and devices.has_nvidia_driver() else None
        self.may_use_gpu = self.device != "cpu" or self._models_for_gpu is not None
        with _registry_lock:
            _registry.add(self)

    @abstractmethod
    def _create_int8_workers(self, models: Models, pool: WorkStealingPool) -> None:
        """Create a worker for each task slot of `pool`."""

    @abstractmethod
    def _create_pytorch_workers(
        self, models: Models, device_names: list[str], precision: str, uses_triton: bool
    ) -> None:
        """Create a worker for each device. No attribute may change if that fails."""

    def _load_models(self, models: Models, device_names: str) -> None:
        device, precision = devices.choose_backend(device_names, self._requested_precision)
        uses_triton = all(map(devices.is_triton_enabled, device.split(",")))
        if precision == "int8":
            from tulkur.ops.cpu.tape import WorkStealingPool

            self._work_stealing_pool = WorkStealingPool(self.threads)
            self._create_int8_workers(models, self._work_stealing_pool)
        else:
            with self._limit_pytorch_threads():
                self._create_pytorch_workers(models, device.split(","), precision, uses_triton)
        self.device = device
        self.precision = precision
        self.uses_triton = uses_triton
        self.worker_count = self.threads if precision == "int8" else len(device.split(","))
        self._thread_pool = self._create_thread_pool()

    def _create_thread_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.worker_count, thread_name_prefix="tulkur")

    def record_operations(self, operation_count: float) -> None:
        """Count the next job's multiplications, and move to a GPU if the total justifies it."""
        core_seconds = operation_count / devices.CPU_OPERATIONS_PER_SECOND
        self._estimated_cpu_seconds += core_seconds / self.threads
        if self._estimated_cpu_seconds > devices.GPU_STARTUP_SECONDS:
            self.move_to_gpu()

    def move_to_gpu(self) -> None:
        """Move to the GPU now, if `device` is auto and one is usable. Otherwise do nothing."""
        if self._models_for_gpu is None:
            return
        with self.lock:
            models = self._models_for_gpu
            if models is not None and devices.choose_device("auto") != "cpu":
                try:
                    self._load_models(models, "auto")
                except TulkurError as error:
                    log.warning("Staying on the CPU: %s", error.message)
            self._models_for_gpu = None

    def _run_workers(
        self, run_worker: Callable[[int], None], busy_count: int, steals_work: bool
    ) -> None:
        """Call `run_worker` with each worker's index, concurrently. The caller holds `lock`.

        In int8, only `busy_count` workers are called. With `steals_work`, the other threads run
        parts of their kernels.
        """
        if self.precision == "int8":
            self._run_in_int8(run_worker, min(self.threads, busy_count), steals_work)
        else:
            self._run_in_pytorch(run_worker)

    def _run_in_int8(
        self, run_worker: Callable[[int], None], busy_count: int, steals_work: bool
    ) -> None:
        def run_then_steal_work(worker_index: int) -> None:
            try:
                if worker_index < busy_count:
                    run_worker(worker_index)
            finally:
                self._work_stealing_pool.steal_work(was_busy=worker_index < busy_count)

        self._work_stealing_pool.set_busy_count(busy_count)
        thread_count = self.threads if steals_work else busy_count
        futures = [
            self._thread_pool.submit(run_then_steal_work, index) for index in range(1, thread_count)
        ]
        try:
            run_then_steal_work(0)
        finally:
            # After an interrupt, no thread may keep waiting for this one.
            self._work_stealing_pool.set_busy_count(0)
            wait(futures)
        for future in futures:
            future.result()

    def _run_in_pytorch(self, run_worker: Callable[[int], None]) -> None:
        if os.getpid() != self._process_id and set(self.device.split(",")) != {"cpu"}:
            raise TulkurError(
                f"a model on device {self.device} cannot run in a forked process; "
                'load it after the fork, use the spawn start method, or pass device="cpu"'
            )
        with self._limit_pytorch_threads():
            futures = [
                self._thread_pool.submit(run_worker, index) for index in range(1, self.worker_count)
            ]
            try:
                run_worker(0)
            finally:
                wait(futures)
        for future in futures:
            future.result()

    @contextmanager
    def _limit_pytorch_threads(self) -> Iterator[None]:
        import torch

        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(1 if _inherited_pytorch else self.threads)
        try:
            yield
        finally:
            torch.set_num_threads(previous_thread_count)


def create_pytorch_session(
    weights: Mapping[str, Floats],
    specs: Mapping[str, ParameterSpec],
    head: OutputProjection,
    device: str,
    precision: str,
    uses_triton: bool,
    need_logits: bool = True,
) -> Session:
    """Copy `weights` to `device`, and return a session. Raises TulkurError if they do not fit."""
    from tulkur.ops.memory import is_out_of_memory
    from tulkur.ops.reference.session import ReferenceSession, move_weights_to_device

    try:
        tensors = move_weights_to_device(weights, device, precision, specs)
        if not uses_triton:
            return ReferenceSession(tensors, head)
        from tulkur.ops.triton.session import TritonSession

        return TritonSession(tensors, head, need_logits)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise TulkurError(f"out of memory loading {precision} weights on {device}") from None


_registry = WeakSet[BaseWorkers[Any]]()
_registry_lock = Lock()
_locked_for_fork: list[BaseWorkers[Any]] = []
# PyTorch's OpenMP threads do not survive a fork, so a parallel region in the child would deadlock.
_inherited_pytorch = False


def _lock_before_fork() -> None:
    """Wait for running jobs, so that the child process inherits no half-updated session."""
    _registry_lock.acquire()
    for workers in list(_registry):
        workers.lock.acquire()
        _locked_for_fork.append(workers)


def _unlock_after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop().lock.release()
    _registry_lock.release()


def _restart_in_child() -> None:
    """Replace the thread pools, whose threads exist only in the parent process."""
    global _inherited_pytorch
    _inherited_pytorch = "torch" in sys.modules
    for workers in _locked_for_fork:
        workers._thread_pool = workers._create_thread_pool()
        workers._models_for_gpu = None
    _unlock_after_fork()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(
        before=_lock_before_fork,
        after_in_parent=_unlock_after_fork,
        after_in_child=_restart_in_child,
    )
