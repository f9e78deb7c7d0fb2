"""One training step: micro-batching, gradient accumulation and reduction, and the update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.ops.memory import is_out_of_memory
from tulkur.training.backward import EagerBackend
from tulkur.training.batches import partition_examples
from tulkur.training.dataset import Example
from tulkur.training.distributed import DistributedContext
from tulkur.training.gradients import GradientReducer, LossScaler, WorkerPool
from tulkur.training.hyperparameters import Hyperparameters
from tulkur.training.micro_batch import (
    MicroBatch,
    MicroBatchBuilder,
    MicroBatchLimit,
    convert_to_model_order,
    estimate_micro_batch_tokens,
)
from tulkur.training.minimum_risk import MinimumRiskSampler
from tulkur.training.optimizer import Optimizer
from tulkur.training.parameters import FlatParameters
from tulkur.training.settings import TrainingSettings


class StepMetrics(NamedTuple):
    """The result of one step, over all ranks. Checkpoints store the fields by position."""

    loss: float  # per target token; in minimum risk training, 100 minus the expected metric
    gradient_norm: float  # before clipping
    token_count: int


class PreparedBatch(NamedTuple):
    """The inputs of one step, computed on the host."""

    update: int  # counted from 1
    token_count: int  # target tokens over all ranks
    examples: Sequence[Example]  # of this rank
    micro_batches: list[list[MicroBatch]]  # for each worker
    risk: float | None  # this rank's term of the loss in minimum risk training


class StepRunner:
    """Builds the components of a training step from the settings, and runs them in order.

    `state` maps checkpoint keys to the tensors that change during training.
    """

    BACKEND_CLASS = EagerBackend
    OPTIMIZER_CLASS = Optimizer

    def __init__(
        self,
        model: Model,
        hyperparameters: Hyperparameters,
        settings: TrainingSettings,
        context: DistributedContext,
        risk_sampler: MinimumRiskSampler | None = None,
    ) -> None:
        config = model.config
        self.model = replace(model, weights={})
        self.context = context
        self.risk_sampler = risk_sampler
        self.max_length = settings.max_length
        self.parameters = FlatParameters(
            model,
            settings.freeze,
            context.device,
            hyperparameters.lora_rank,
            settings.seed,
            hyperparameters.interpolation,
        )
        self.optimizer = self.OPTIMIZER_CLASS(
            self.parameters,
            hyperparameters,
            settings,
            context.dtype,
            prior_penalty=settings.prior_penalty,
            use_relative_steps=bool(settings.init),
        )
        self.backend = self.BACKEND_CLASS(
            config, hyperparameters, settings.guided_alignment, context
        )
        self.loss_scaler = LossScaler(context.dtype)
        self.micro_batch_limit = MicroBatchLimit(
            settings.micro_batch_tokens or estimate_micro_batch_tokens(config, context)
        )
        self.pool = WorkerPool(context, hyperparameters.batch_tokens, self.backend.MAX_WORKERS)
        self.reducer = GradientReducer(self.parameters, self.pool, context)
        self.micro_batch_builder = MicroBatchBuilder(
            config,
            settings,
            self.backend.make_padding,
            seed=settings.seed,
            rank=context.rank,
            worker_count=self.pool.worker_count,
            copy_count=2 if hyperparameters.r_drop else 1,
        )
        self.state = self.optimizer.state | {
            "micro_batch": self.micro_batch_limit.stored_tokens,
            "loss_scale": self.loss_scaler.scale,
        }

    @property
    def gradients(self) -> list[Tensor]:
        """Each worker's flat gradient tensor."""
        return [buffer.values for buffer in self.reducer.buffers]

    def export_model(self, flat_weights: Tensor) -> Model:
        """Return the model with `flat_weights`, which has the layout of `parameters.values`."""
        return replace(self.model, weights=self.parameters.export_weights(flat_weights))

    def prepare_batch(self, batch: Sequence[Example], update: int) -> PreparedBatch:
        """Select this rank's part of the global `batch`, and split it into micro-batches."""
        token_count = sum(len(example.target) for example in batch)
        examples = partition_examples(batch, self.context.world_size)[self.context.rank]
        risk = None
        if self.risk_sampler:
            current_model = self.export_model(self.parameters.values)
            examples, total_risk = self.risk_sampler(current_model, examples, update)
            risk = total_risk / len(batch)
        examples = [convert_to_model_order(example, self.model) for example in examples]
        micro_batches = self._split_batch(examples, update)
        return PreparedBatch(update, token_count, examples, micro_batches, risk)

    def run_train_step(
        self, batch: PreparedBatch, learning_rate: float, prefetch: Callable[[], None]
    ) -> StepMetrics:
        """Run one update. If the gradient norm is not finite, the weights do not change.

        `prefetch` is called after the backward passes are launched, so that it overlaps with the
        GPU's work.
        """
        loss_scale = float(self.loss_scaler.scale)
        worker_losses = self.compute_gradients(batch, loss_scale / batch.token_count)
        prefetch()
        loss = sum(map(float, worker_losses)) / loss_scale if batch.risk is None else batch.risk
        self.reducer.sum_gradients()
        gradient_norm = self.reducer.finalize_gradients(
            loss_scale, self.optimizer.add_prior_penalty_gradient
        )
        is_gradient_finite = math.isfinite(gradient_norm)
        if is_gradient_finite:
            self._update_weights(gradient_norm, learning_rate, batch.update)
        self.loss_scaler.update_scale(batch.update, is_gradient_finite)
        (total_loss,) = self.context.all_reduce_scalars([loss])
        return StepMetrics(total_loss, gradient_norm, batch.token_count)

    def _update_weights(self, gradient_norm: float, learning_rate: float, update: int) -> None:
        gradient_scale = self.optimizer.compute_clip_scale(gradient_norm)
        self.optimizer.state["steps"] += 1

        def update_chunks(worker_index: int) -> None:
            chunks = self.reducer.worker_chunks[worker_index]
            self.optimizer.update(chunks, self.reducer.total, gradient_scale, learning_rate, update)

        self.pool.run_all(update_chunks)

    def compute_gradients(
        self, batch: PreparedBatch, loss_multiplier: float
    ) -> list[Tensor | float]:
        """Fill the workers' gradient buffers, and return each worker's scaled loss.

        After an out-of-memory error it releases memory and retries. Further errors halve the
        micro-batch.
        """
        micro_batches = batch.micro_batches
        failure_count = 0
        while True:
            try:
                losses = self.pool.run_all(
                    partial(self._accumulate, micro_batches, loss_multiplier)
                )
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            failure_count += 1
            self.optimizer.release_memory()
            self.backend.release_memory()
            if failure_count > 1:
                self._shrink_micro_batch(micro_batches)
                micro_batches = self._split_batch(batch.examples, batch.update)
        self.micro_batch_limit.record_update(was_reduced=failure_count > 1)
        return losses

    def _accumulate(
        self, micro_batches: list[list[MicroBatch]], loss_multiplier: float, worker_index: int
    ) -> Tensor | float:
        buffer = self.reducer.buffers[worker_index]
        buffer.values.zero_()
        multiplier = loss_multiplier / self.micro_batch_builder.copy_count
        return sum(
            self.backend.run_forward_backward(
                micro_batch, micro_batch.packed.weights * multiplier, buffer
            )
            for micro_batch in micro_batches[worker_index]
        )

    def _split_batch(self, examples: Sequence[Example], update: int) -> list[list[MicroBatch]]:
        return self.micro_batch_builder.split_batch(examples, update, self.micro_batch_limit.tokens)

    def _shrink_micro_batch(self, micro_batches: list[list[MicroBatch]]) -> None:
        if self.micro_batch_limit.tokens == 1:
            raise TulkurError(
                f"one pair does not fit in memory on {self.context.device}; "
                f"lower --max-length (now {self.max_length}) or --preset"
            )
        self.micro_batch_limit.shrink(
            max(len(micro_batch.packed.target) for micro_batch in chain(*micro_batches))
        )
