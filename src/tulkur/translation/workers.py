"""Threads that run searches, each with its own scorers over shared weights."""

import math
from collections.abc import Sequence
from functools import partial
from threading import local
from typing import TYPE_CHECKING, Protocol, override

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.networks.base import NetworkConfig
from tulkur.networks.scorer import create_scorer
from tulkur.ops.workers import BaseWorkers, create_pytorch_session
from tulkur.search.scorer import Ensemble, Scorer
from tulkur.translation.settings import ModelSettings

if TYPE_CHECKING:
    from tulkur.ops.cpu.tape import WorkStealingPool
    from tulkur.ops.cpu.weights import Int8Weights

MIN_PARAMETERS_FOR_WORK_STEALING = 8_000_000  # below it, waking a thread costs what it saves
CPU_BATCH_HYPOTHESES = 192
GPU_BATCH_HYPOTHESES = 4096


class Job(Protocol):
    """A queue of batches that several workers process concurrently."""

    def count_batches(self) -> int:
        """Return the number of queued batches."""

    def run(self, scorer: Scorer) -> None:
        """Process batches with one worker's `scorer` until none is left."""

    def abort(self, error: BaseException) -> None:
        """Discard the remaining work, because a worker raised `error`."""


class Workers(BaseWorkers[Sequence[Model]]):
    """Workers that each have a scorer for every model of an ensemble."""

    def __init__(self, models: Sequence[Model], settings: ModelSettings) -> None:
        self.settings = settings
        self.weights = settings.weights or [1.0] * len(models)
        if len(self.weights) != len(models):
            raise TulkurError(
                f"expected {len(models)} values for --weights (one per model), "
                f"got {len(self.weights)}"
            )
        self.parameter_count = sum(
            math.prod(shape) for model in models for shape in model.config.get_shapes().values()
        )
        self.is_large_model = self.parameter_count > MIN_PARAMETERS_FOR_WORK_STEALING
        self._thread_state = local()  # `spare_scorers`, on a thread that is a spare worker
        super().__init__(models, settings)

    @property
    def default_hypothesis_count(self) -> int:
        """The number of hypotheses in a batch on the current device."""
        return CPU_BATCH_HYPOTHESES if self.device == "cpu" else GPU_BATCH_HYPOTHESES

    @override
    def _create_int8_workers(self, models: Sequence[Model], pool: WorkStealingPool) -> None:
        from tulkur.ops.cpu.weights import Int8Weights

        self._int8_scorer_builders = [
            partial(
                _build_int8_scorers, Int8Weights(model.weights), model.config, model.target.eos_id
            )
            for model in models
        ]
        scorers = [build(pool) for build in self._int8_scorer_builders]
        self.members = list(zip(*scorers, strict=True))  # indexed by worker, then by model

    @override
    def _create_pytorch_workers(
        self, models: Sequence[Model], device_names: list[str], precision: str, uses_triton: bool
    ) -> None:
        self.members = [
            tuple(_build_pytorch_scorer(model, device, precision, uses_triton) for model in models)
            for device in device_names
        ]

    def attach_spare_worker(self) -> None:
        """Make the calling thread run its jobs alone, concurrently with other jobs. Needs int8."""
        from tulkur.ops.cpu.tape import WorkStealingPool

        pool = WorkStealingPool(1)
        self._thread_state.spare_scorers = [build(pool)[0] for build in self._int8_scorer_builders]

    def record_workload(self, token_count: int) -> None:
        """Count the tokens of the next job, and move to a GPU if the total justifies it."""
        self.record_operations(token_count * self.parameter_count)

    def run(
        self, job: Job, member: int | None = None, busy_thread_count: int | None = None
    ) -> None:
        """Run `job` with the whole ensemble, or with the model whose index is `member`.

        In int8, `busy_thread_count` threads take batches, and the others steal work from their
        kernels. The default is one thread per batch.
        """

        def run_worker(scorers: Sequence[Scorer]) -> None:
            is_single_model = member is not None or self.weights == [1.0]
            scorer = scorers[member or 0] if is_single_model else Ensemble(scorers, self.weights)
            try:
                job.run(scorer)
            except BaseException as error:
                job.abort(error)
                raise

        if spare_scorers := getattr(self._thread_state, "spare_scorers", None):
            run_worker(spare_scorers)
            return
        with self.lock:
            self._run_workers(
                lambda index: run_worker(self.members[index]),
                busy_thread_count or job.count_batches(),
                steals_work=self.is_large_model,
            )


def _build_int8_scorers(
    weights: Int8Weights, config: NetworkConfig, eos_id: int, pool: WorkStealingPool
) -> list[Scorer]:
    from tulkur.ops.cpu.session import Int8Session

    return [
        create_scorer(config, Int8Session(weights, config.head, pool, index), eos_id)
        for index in range(pool.worker_count)
    ]


def _build_pytorch_scorer(model: Model, device: str, precision: str, uses_triton: bool) -> Scorer:
    config = model.config
    specs = config.get_parameter_specs()
    session = create_pytorch_session(
        model.weights, specs, config.head, device, precision, uses_triton
    )
    return create_scorer(config, session, model.target.eos_id)
