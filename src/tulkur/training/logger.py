"""Reporting a run's metrics: `log.jsonl`, log messages, a progress bar and TensorBoard."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from tulkur.errors import require_extra
from tulkur.training.run_directory import TrainingDirectory

log = logging.getLogger(__name__)
MESSAGE_INTERVAL_SECONDS = 30  # between progress messages when stderr is not a terminal


def import_summary_writer() -> Any:
    """Return TensorBoard's `SummaryWriter` class, or raise an error that names the extra."""
    with require_extra("tensorboard", "--tensorboard"):
        from torch.utils.tensorboard import SummaryWriter
    return SummaryWriter


class TrainingLogger:
    """Writes training and validation metrics. Only rank 0 uses it."""

    def __init__(self, directory: TrainingDirectory, use_tensorboard: bool) -> None:
        self.log_path = directory.log_path
        self.tensorboard_directory = directory.state_directory / "tensorboard"
        self.use_tensorboard = use_tensorboard
        self.summary_writer: Any = None
        self.last_message_seconds = 0.0
        self.progress_bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            "{task.description}",
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self.task_id = self.progress_bar.add_task("", total=1.0)

    @contextmanager
    def open_outputs(self, checkpoint_log_size: int, checkpoint_update: int) -> Iterator[None]:
        """Start logging. Records after the checkpoint are dropped, as those updates are rerun."""
        self.log_path.touch()
        os.truncate(self.log_path, min(checkpoint_log_size, self.get_log_size()))
        with ExitStack() as stack:
            if not self.progress_bar.disable:
                stack.enter_context(self.progress_bar)
            if self.use_tensorboard:
                writer_class = import_summary_writer()
                writer = writer_class(self.tensorboard_directory, purge_step=checkpoint_update + 1)
                self.summary_writer = stack.enter_context(writer)
            yield

    def get_log_size(self) -> int:
        """Return the size of `log.jsonl` in bytes."""
        return self.log_path.stat().st_size

    def set_progress(self, budget_fraction: float) -> None:
        """Move the progress bar to `budget_fraction`, from 0 to 1."""
        self.progress_bar.update(self.task_id, completed=budget_fraction)

    def log_train_metrics(
        self, update: int, seconds: float, remaining_seconds: float, metrics: dict[str, float]
    ) -> None:
        """Record `metrics`, which must include "loss" and "tokens_per_second"."""
        self._write_record("train", update, seconds, metrics)
        summary = (
            f"update {update:,}: loss {metrics['loss']:.3f}, "
            f"{metrics['tokens_per_second']:,.0f} tokens/s"
        )
        self.progress_bar.update(self.task_id, description=summary)
        is_message_due = seconds >= self.last_message_seconds + MESSAGE_INTERVAL_SECONDS
        if self.progress_bar.disable and is_message_due:
            self.last_message_seconds = seconds
            log.info("%s, %d:%02d left", summary, *divmod(round(remaining_seconds), 60))

    def log_validation(
        self, update: int, seconds: float, scores: dict[str, float], message_suffix: str
    ) -> None:
        """Record validation scores. `message_suffix` is only printed, not stored."""
        self._write_record("valid", update, seconds, scores)
        summary = ", ".join(f"{name} {value:.2f}" for name, value in scores.items())
        log.info("update %s: validation %s%s", f"{update:,}", summary, message_suffix)

    def _write_record(
        self, event: str, update: int, seconds: float, metrics: dict[str, float]
    ) -> None:
        record = {"event": event, "update": update, "seconds": round(seconds, 2)} | metrics
        with self.log_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        if self.summary_writer:
            for name, value in metrics.items():
                self.summary_writer.add_scalar(f"{event}/{name}", value, update)
