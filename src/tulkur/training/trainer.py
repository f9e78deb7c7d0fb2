"""The training loop: updates, validation, checkpoints and stopping."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.metrics.sentence import UserMetric, load_sentence_metric
from tulkur.ops import devices
from tulkur.ops.memory import release_unused_memory
from tulkur.settings import parse_duration
from tulkur.training.checkpoint import TrainerState, read_tensors, write_tensors
from tulkur.training.dataloader import DataLoaderSpec, prefetch_batches
from tulkur.training.distributed import DistributedContext
from tulkur.training.hyperparameters import Hyperparameters, count_compute_parameters
from tulkur.training.logger import TrainingLogger
from tulkur.training.minimum_risk import MinimumRiskSampler
from tulkur.training.optimizer import EMA_KEY, MOMENT_STATE_KEYS, compute_learning_rate
from tulkur.training.run_directory import TrainingDirectory
from tulkur.training.settings import TrainingSettings
from tulkur.training.step import PreparedBatch, StepRunner
from tulkur.training.validation import MetricFunctions, Validator

log = logging.getLogger(__name__)
LARGE_MODEL_PARAMETERS = 30_000_000  # below it, garbage collection costs more than it frees
LOG_INTERVAL = 20  # updates
MAX_CONSECUTIVE_SKIPPED_UPDATES = 20  # float16 may need 12 to find its loss scale
# The defaults of `valid_every` and `save_every`. A ratio is the time between two validations or
# checkpoints, relative to the duration of one.
VALIDATIONS_PER_RUN = 10
MIN_VALIDATION_INTERVAL = 50  # updates
MIN_VALIDATION_TIME_RATIO = 40
CHECKPOINT_TIME_RATIO = 100
MIN_CHECKPOINT_INTERVAL_SECONDS = 10.0


class Trainer:
    """Trains in a directory that `prepare_run` has written, from its checkpoint if it has one.

    Every rank runs the updates. Only rank 0 validates, logs and saves.
    """

    def __init__(
        self,
        directory: TrainingDirectory,
        settings: TrainingSettings,
        context: DistributedContext,
        functions: MetricFunctions,
    ) -> None:
        self.directory = directory
        self.settings = settings
        self.context = context
        manifest = directory.read_manifest()
        model = load_model(directory.initial_model_directory)
        self.hyperparameters = Hyperparameters(**manifest["recipe"])
        self.step_runner = self._create_step_runner(model, functions.risk)
        self.data_spec = DataLoaderSpec(
            model_directory=directory.initial_model_directory,
            shard_stems=list(map(directory.get_shard_stem, range(len(manifest["corpora"])))),
            hyperparameters=self.hyperparameters,
            settings=settings,
            max_length=settings.max_length,
            edit_weight=settings.edit_weight,
            seed=settings.seed,
            sampling_weights=manifest.get("sampling_weights", settings.mix),
        )
        self.stream = self.data_spec.open_stream(model)
        self.example_count = sum(map(len, self.stream.shards))
        pairs = [(pair.source, pair.target) for pair in Corpus(directory.validation_path)]
        generates_text = not (model.config.is_language_model or model.config.is_tagger)
        metric_name = settings.metric if generates_text else "cross-entropy"
        self.validator = Validator(
            pairs,
            metric_name,
            functions.validation,
            context,
            manifest.get("validation_directions", ()),
        )
        self.logger = TrainingLogger(directory, settings.tensorboard)
        self.state = self._load_checkpoint()
        self.received_signal: int | None = None
        self.start_time = 0.0  # by `time.monotonic`, moved back by the time before a resume
        self.next_save_time = 0.0
        self.prefetched_batch: tuple[PreparedBatch, int] | None = None

    def _create_step_runner(self, model: Model, risk_function: UserMetric | None) -> StepRunner:
        settings = self.settings
        risk_sampler = None
        if settings.risk:
            metric = load_sentence_metric(risk_function or settings.risk, "--risk")
            risk_sampler = MinimumRiskSampler(metric, settings, settings.seed, self.context)
        runner_class = StepRunner
        if devices.is_triton_enabled(str(self.context.device)):
            from tulkur.training.triton_step import TritonStepRunner

            runner_class = TritonStepRunner
        return runner_class(model, self.hyperparameters, settings, self.context, risk_sampler)

    def _load_checkpoint(self) -> TrainerState:
        """Restore the step runner's tensors, and return the stored state or a new one."""
        tensors = self.step_runner.state
        if self.directory.checkpoint_path.exists():
            return TrainerState.from_json(read_tensors(self.directory.checkpoint_path, tensors))
        if self.settings.init and self.settings.optimizer_state == "continue":
            earlier_run = TrainingDirectory(Path(self.settings.init))
            moments = {key: tensors[key] for key in MOMENT_STATE_KEYS}
            read_tensors(earlier_run.checkpoint_path, moments)
        return TrainerState()

    def run(self, start_time: float) -> TrainerState:
        """Train until the budget is spent or early stopping triggers, and return the final state.

        `start_time` is the `time.monotonic()` value at which this invocation started. SIGINT and
        SIGTERM save a checkpoint and then raise `KeyboardInterrupt` and `SystemExit`.
        """
        state = self.state
        if state.is_finished:
            log.info("This run has already finished.")
            return state
        self.start_time = start_time - state.elapsed_seconds
        idle_core_count = 0 if self.context.device.type == "cpu" else self.context.threads - 1
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(self.step_runner.pool.shutdown)
            stack.enter_context(self._defer_signals())
            stack.enter_context(
                prefetch_batches(
                    self.stream, self.data_spec, state.stream_position, idle_core_count
                )
            )
            if self.context.is_main_process:
                stack.enter_context(self.logger.open_outputs(state.log_size, state.update))
                self._start_training()
            self._run_training_loop()
        return state

    def _start_training(self) -> None:
        state = self.state
        if state.update:
            log.info("Resuming after update %s.", f"{state.update:,}")
        else:
            if self.settings.init:
                state.initial_scores = self._evaluate(self.step_runner.state[EMA_KEY])
                self._log_validation(state.initial_scores, " (the starting model)")
            state.setup_seconds = self._get_elapsed_seconds()
        self._schedule_checkpoint(save_seconds=0.0)

    def _run_training_loop(self) -> None:
        is_main_process = self.context.is_main_process
        while True:
            budget_fraction, has_plateaued, has_signal = self._synchronize_stop_conditions()
            if budget_fraction >= 1 or has_plateaued:
                break
            if has_signal:
                self._save_checkpoint()
                log.warning("Stopped and saved. Run the same command again to resume.")
                if self.received_signal == signal.SIGTERM:
                    raise SystemExit(128 + signal.SIGTERM)
                raise KeyboardInterrupt
            if is_main_process:
                self.logger.set_progress(budget_fraction)
            self._run_update(budget_fraction)
            if is_main_process and self._is_validation_due():
                self._validate_ema_weights()
                self._save_checkpoint()
            elif is_main_process and time.monotonic() >= self.next_save_time:
                self._save_checkpoint()
        if is_main_process:
            self._finish_training(stopped_early=budget_fraction < 1)

    def _synchronize_stop_conditions(self) -> tuple[float, bool, bool]:
        """Return the spent budget fraction, whether to stop early, and whether a signal arrived.

        Rank 0 determines the first two, because the ranks' clocks differ and only it validates.
        """
        budget_fraction = 0.0
        plateau_length = 0.0
        if self.context.is_main_process:
            budget_fraction = self._get_budget_fraction()
            plateau_length = self.state.validations_without_improvement
        budget_fraction, plateau_length, signal_count = self.context.all_reduce_scalars(
            [budget_fraction, plateau_length, 1 if self.received_signal else 0]
        )
        return budget_fraction, plateau_length >= self.settings.patience, signal_count > 0

    def _prepare_next_batch(self) -> tuple[PreparedBatch, int]:
        """Return the next update's batch, and the stream position after it."""
        examples, next_position = self.stream.read_batch(self.state.stream_position)
        return self.step_runner.prepare_batch(examples, self.state.update + 1), next_position

    def _prefetch_next_batch(self) -> None:
        if not self.settings.risk:  # minimum risk training samples from the updated weights
            self.prefetched_batch = self._prepare_next_batch()

    def _run_update(self, budget_fraction: float) -> None:
        state = self.state
        update_start_time = time.monotonic()
        batch, state.stream_position = self.prefetched_batch or self._prepare_next_batch()
        state.update += 1
        learning_rate = compute_learning_rate(
            self.hyperparameters, self.settings.schedule, state.update, budget_fraction
        )
        metrics = self.step_runner.run_train_step(batch, learning_rate, self._prefetch_next_batch)
        if not math.isfinite(metrics.gradient_norm):
            self._record_skipped_update()
            return
        state.consecutive_skipped_updates = 0
        state.token_count += metrics.token_count
        state.unlogged_metrics.append(metrics)
        state.unlogged_seconds += time.monotonic() - update_start_time
        if state.update % LOG_INTERVAL == 0 or state.update == self.hyperparameters.updates:
            if self.context.is_main_process:
                self._log_train_metrics(learning_rate)
            state.unlogged_metrics = []
            state.unlogged_seconds = 0.0

    def _record_skipped_update(self) -> None:
        self.state.consecutive_skipped_updates += 1
        log.warning("update %d is not finite, and was skipped", self.state.update)
        if self.state.consecutive_skipped_updates >= MAX_CONSECUTIVE_SKIPPED_UPDATES:
            raise TulkurError(
                f"{MAX_CONSECUTIVE_SKIPPED_UPDATES} updates in a row were not finite. The last "
                "good checkpoint is kept. Try a lower --learning-rate, or --precision float32."
            )

    def _log_train_metrics(self, learning_rate: float) -> None:
        state = self.state
        losses, gradient_norms, token_counts = zip(*state.unlogged_metrics, strict=True)
        metrics = {
            "loss": sum(losses) / len(losses),
            "gradient_norm": sum(gradient_norms) / len(gradient_norms),
            "learning_rate": learning_rate,
            "epoch": state.stream_position / self.example_count,
            "tokens": state.token_count,
            "tokens_per_second": sum(token_counts) / state.unlogged_seconds,
        }
        elapsed_seconds = self._get_elapsed_seconds()
        training_seconds = elapsed_seconds - state.setup_seconds
        budget_fraction = max(self._get_budget_fraction(), 1e-9)
        remaining_seconds = training_seconds * max(0, 1 / budget_fraction - 1)
        self.logger.log_train_metrics(state.update, elapsed_seconds, remaining_seconds, metrics)

    def _log_validation(self, scores: dict[str, float], message_suffix: str) -> None:
        seconds = self._get_elapsed_seconds()
        self.logger.log_validation(self.state.update, seconds, scores, message_suffix)

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def _get_budget_fraction(self) -> float:
        """Return the spent fraction of the budget. Time is reserved for the final validations."""
        state = self.state
        budget_seconds = self.hyperparameters.seconds
        if budget_seconds is None or not state.update:
            return state.update / (self.hyperparameters.updates or 1)
        final_validation_count = 2 if self.settings.average > 1 else 1
        reserved_seconds = 1.2 * state.validation_seconds * final_validation_count
        available_seconds = budget_seconds - reserved_seconds - state.setup_seconds
        return (self._get_elapsed_seconds() - state.setup_seconds) / max(available_seconds, 1e-9)

    def _is_validation_due(self) -> bool:
        state = self.state
        budget_fraction = self._get_budget_fraction()
        if budget_fraction >= 1:
            return False  # `_finish_training` validates
        if self.settings.valid_every:
            return state.update % self.settings.valid_every == 0
        budget_seconds = self.hyperparameters.seconds
        if budget_seconds is None:
            update_interval = (self.hyperparameters.updates or 0) // VALIDATIONS_PER_RUN
            return state.update % max(MIN_VALIDATION_INTERVAL, update_interval) == 0
        min_seconds = MIN_VALIDATION_TIME_RATIO * state.validation_seconds
        interval = max(1 / VALIDATIONS_PER_RUN, min_seconds / budget_seconds)
        return state.last_validation_fraction + interval <= budget_fraction < 1 - interval / 2

    def _evaluate(self, flat_weights: Tensor) -> dict[str, float]:
        """Return the validation scores of `flat_weights`, and record how long they took."""
        start_time = time.monotonic()
        self._release_memory()
        scores = self.validator(self.step_runner.export_model(flat_weights))
        self._release_memory()
        self.state.validation_seconds = time.monotonic() - start_time
        return scores

    def _release_memory(self) -> None:
        """Keep the peak memory of a large model's validation and training from adding up."""
        if count_compute_parameters(self.step_runner.model.config) >= LARGE_MODEL_PARAMETERS:
            release_unused_memory(self.context.device)

    def _save_model(self, flat_weights: Tensor, scores: dict[str, float]) -> None:
        model = self.step_runner.export_model(flat_weights)
        metadata = model.metadata | {"updates": self.state.update, "validation": scores}
        save_model(replace(model, metadata=metadata), self.directory.path)

    def _validate_and_save_if_best(self, flat_weights: Tensor, message_suffix: str = "") -> None:
        state = self.state
        scores = self._evaluate(flat_weights)
        if not state.best_scores or self.validator.is_better(scores, state.best_scores):
            self._save_model(flat_weights, scores)
            self._release_memory()
            state.best_scores = scores
            state.best_update = state.update
            state.validations_without_improvement = 0
            message_suffix += " (best)"
        else:
            state.validations_without_improvement += 1
        self._log_validation(scores, message_suffix)

    def _validate_ema_weights(self) -> None:
        """Validate the EMA weights, and keep a snapshot of them for checkpoint averaging."""
        state = self.state
        ema_weights = self.step_runner.state[EMA_KEY]
        self._validate_and_save_if_best(ema_weights)
        state.last_validation_fraction = self._get_budget_fraction()
        snapshot_count = self.settings.average
        if snapshot_count > 1:
            write_tensors(self.directory.get_snapshot_path(state.update), {EMA_KEY: ema_weights})
            state.snapshot_updates = [*state.snapshot_updates, state.update][-snapshot_count:]

    def _average_snapshots(self) -> Tensor:
        updates = self.state.snapshot_updates
        mean_weights = torch.zeros(len(self.step_runner.state[EMA_KEY]))
        snapshot = torch.empty_like(mean_weights)
        for update in updates:
            read_tensors(self.directory.get_snapshot_path(update), {EMA_KEY: snapshot})
            mean_weights += snapshot / len(updates)
        return mean_weights

    def _finish_training(self, stopped_early: bool) -> None:
        state = self.state
        if stopped_early:
            log.info(
                "Stopping early: no new best in %d validations.",
                state.validations_without_improvement,
            )
        else:
            self._validate_ema_weights()
        if len(state.snapshot_updates) > 1:
            message_suffix = f" (the mean of {len(state.snapshot_updates)})"
            self._validate_and_save_if_best(self._average_snapshots(), message_suffix)
        initial_scores = state.initial_scores
        if initial_scores and self.validator.is_better(initial_scores, state.best_scores):
            log.warning("The adapted model scores below the one it started from.")
        state.is_finished = True
        self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        """Save a checkpoint, unless the last update was skipped, and delete unused snapshots."""
        state = self.state
        directory = self.directory
        if not self.context.is_main_process or state.consecutive_skipped_updates:
            return
        start_time = time.monotonic()
        state.elapsed_seconds = self._get_elapsed_seconds()
        state.log_size = self.logger.get_log_size()
        write_tensors(directory.checkpoint_path, self.step_runner.state, state.to_json())
        used_snapshots = set(map(directory.get_snapshot_path, state.snapshot_updates))
        for path in set(directory.state_directory.glob("snapshot-*")) - used_snapshots:
            path.unlink()
        self._schedule_checkpoint(save_seconds=time.monotonic() - start_time)

    def _schedule_checkpoint(self, save_seconds: float) -> None:
        if self.settings.save_every:
            interval = parse_duration(self.settings.save_every)
        else:
            interval = max(MIN_CHECKPOINT_INTERVAL_SECONDS, CHECKPOINT_TIME_RATIO * save_seconds)
        self.next_save_time = time.monotonic() + interval

    @contextmanager
    def _defer_signals(self) -> Iterator[None]:
        """Record SIGINT and SIGTERM, so that the run stops between updates and can be saved."""

        def record_signal(signal_number: int, _: FrameType | None) -> None:
            self.received_signal = signal_number

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signal_number in (signal.SIGINT, signal.SIGTERM):
                    previous_handler = signal.signal(signal_number, record_signal)
                    stack.callback(signal.signal, signal_number, previous_handler)
            yield
