"""Data-parallel training: one process, the processes of `--devices`, or those of `torchrun`."""

import logging
import math
import os
import subprocess
import sys
import timeit
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, distributed

from tulkur.errors import TulkurError
from tulkur.ops.devices import choose_device, is_triton_enabled
from tulkur.settings import count_available_cores
from tulkur.training.hyperparameters import (
    BFLOAT16_CORE_FLOPS,
    CUDA_GRAPH_UPDATES_PER_SECOND,
    FLOAT32_CORE_FLOPS,
    Hardware,
)
from tulkur.training.settings import DistributedSettings

log = logging.getLogger(__name__)
RENDEZVOUS_VARIABLE = "TULKUR_RENDEZVOUS"
PEAK_FLOPS_FRACTION = 0.4  # a training step's throughput, relative to that of one large GEMM
PROCESS_GROUP_TIMEOUT = timedelta(hours=24)  # rank 0 may be preparing data or validating


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and resources, and the collective operations between ranks."""

    rank: int
    world_size: int
    device: torch.device
    threads: int
    dtype: torch.dtype  # of matrix multiplications

    @classmethod
    def from_settings(cls, settings: DistributedSettings) -> DistributedContext:
        """Resolve the context from `settings` and a launcher's environment variables."""
        environment = os.environ if _has_launcher() else {}
        rank = int(environment.get("RANK", 0))
        local_rank = int(environment.get("LOCAL_RANK", 0))
        world_size = int(environment.get("WORLD_SIZE", settings.devices))
        local_size = int(environment.get("LOCAL_WORLD_SIZE", settings.devices))
        if settings.devices not in (1, world_size, local_size):
            log.warning("Ignoring --devices %d: WORLD_SIZE is %d.", settings.devices, world_size)
        device = _select_device(settings.device, local_rank, local_size)
        threads = settings.threads or max(1, count_available_cores() // local_size)
        return cls(rank, world_size, device, threads, _select_dtype(settings.precision, device))

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which validates and writes all files."""
        return self.rank == 0

    def estimate_hardware(self) -> Hardware:
        """Return the throughput of all ranks together, for choosing hyperparameters."""
        hardware = Hardware(
            gpu_count=0 if self.device.type == "cpu" else self.world_size,
            core_count=self.world_size * self.threads,
            core_flops=BFLOAT16_CORE_FLOPS if self.dtype == torch.bfloat16 else FLOAT32_CORE_FLOPS,
        )
        if not is_triton_enabled(str(self.device)):
            return hardware
        return replace(
            hardware,
            gpu_flops=self._measure_gpu_flops(),
            gpu_updates_per_second=CUDA_GRAPH_UPDATES_PER_SECOND,
        )

    def _measure_gpu_flops(self) -> float:
        """Time a GEMM. The result is a power of two, so noise rarely changes hyperparameters."""
        size = 4096
        matrix = torch.ones(size, size, dtype=self.dtype, device=self.device)
        seconds = min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=5))
        return 2.0 ** round(math.log2(PEAK_FLOPS_FRACTION * 2 * size**3 / seconds))

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks, in place."""
        if self.world_size == 1:
            return
        try:
            distributed.all_reduce(tensor)
        except RuntimeError as error:
            raise TulkurError("another training process stopped; run again to resume") from error

    def all_reduce_scalars(self, values: Sequence[float]) -> list[float]:
        """Return the sum of each value over all ranks. This is also a barrier."""
        tensor = torch.tensor(values, dtype=torch.float64)
        self.all_reduce(tensor)
        return tensor.tolist()

    def barrier(self) -> None:
        """Wait until every rank has called this method."""
        self.all_reduce_scalars([0])

    @contextmanager
    def join_process_group(
        self, output_directory: Path, settings: DistributedSettings
    ) -> Iterator[None]:
        """Initialize the process group. Without a launcher, first spawn the other ranks.

        Spawned ranks receive every field of `settings`, including those of its subclass.
        """
        with ExitStack() as stack:
            if self.world_size > 1 and not distributed.is_initialized():
                init_method = os.environ.get(RENDEZVOUS_VARIABLE, "env://")
                if not _has_launcher():
                    init_method = Path(stack.enter_context(TemporaryDirectory()), "store").as_uri()
                    for rank in range(1, self.world_size):
                        worker = self._spawn_worker(rank, init_method, output_directory, settings)
                        stack.enter_context(worker)
                uses_nccl = self.device.type == "cuda" and distributed.is_nccl_available()
                distributed.init_process_group(
                    backend="cpu:gloo,cuda:nccl" if uses_nccl else "gloo",
                    init_method=init_method,
                    timeout=PROCESS_GROUP_TIMEOUT,
                    world_size=self.world_size,
                    rank=self.rank,
                )
                stack.callback(distributed.destroy_process_group)
            yield

    @contextmanager
    def _spawn_worker(
        self, rank: int, init_method: str, output_directory: Path, settings: DistributedSettings
    ) -> Iterator[None]:
        environment = os.environ | {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.world_size),
            RENDEZVOUS_VARIABLE: init_method,
        }
        # The device is explicit so that no rank resolves "auto" differently.
        settings_json = settings.replace(device=str(self.device)).model_dump_json()
        command = [sys.executable, "-m", "tulkur.training.worker", str(output_directory)]
        process = subprocess.Popen([*command, settings_json], env=environment)
        try:
            yield
        finally:
            process.kill()  # only rank 0 has state to save
            process.wait()


def _has_launcher() -> bool:
    """Return whether a launcher started several ranks. Schedulers also set WORLD_SIZE=1."""
    if "RANK" not in os.environ:
        return False
    world_size = os.environ.get("WORLD_SIZE") or "1"
    if not world_size.isdecimal():
        raise TulkurError(f"WORLD_SIZE must be a positive integer, got {world_size!r}")
    return int(world_size) > 1


def _select_device(name: str, local_rank: int, local_size: int) -> torch.device:
    """Return this rank's device. `auto` uses the CPU if there are fewer GPUs than local ranks."""
    device = torch.device(choose_device(name))
    if device.type != "cuda":
        return device
    first_index = device.index or 0
    gpu_count = torch.cuda.device_count()
    if first_index + max(local_size, local_rank + 1) <= gpu_count:
        return torch.device("cuda", first_index + local_rank)
    problem = f"{local_size} processes need a GPU each, and there are {gpu_count}"
    if name != "auto":
        raise TulkurError(problem)
    log.warning("Training on the CPU: %s.", problem)
    return torch.device("cpu")


def _select_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype named by `precision`. `auto` selects 16 bits where they are faster."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    from tulkur.ops.cpu.cpu_features import IS_BFLOAT16_FAST

    return torch.bfloat16 if device.type == "cpu" and IS_BFLOAT16_FAST else torch.float32
