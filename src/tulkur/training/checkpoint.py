"""Checkpoints: tensors and the trainer's state, in one safetensors file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tulkur.errors import TulkurError
from tulkur.training.run_directory import CHECKPOINT_FILENAME, TrainingDirectory
from tulkur.training.step import StepMetrics
from tulkur.utils.files import atomic_write
from tulkur.utils.transaction import remove_path

CHECKPOINT_VERSION = 1
FINAL_STATE_KEY = "final_state"  # in the manifest of a finished run whose files were deleted
STATE_METADATA_KEY = "facts"
STATE_SUFFIXES = (".safetensors", ".tokens", ".index")  # checkpoints, snapshots and shards
# The fields of `TrainerState` that are stored under another key. The rest use their names.
STORED_KEYS = {
    "stream_position": "position",
    "token_count": "tokens",
    "elapsed_seconds": "seconds",
    "setup_seconds": "first_second",
    "consecutive_skipped_updates": "skipped",
    "unlogged_metrics": "recent",
    "unlogged_seconds": "recent_seconds",
    "last_validation_fraction": "validated_at",
    "validations_without_improvement": "stalls",
    "initial_scores": "start",
    "best_scores": "best",
    "snapshot_updates": "snapshots",
    "is_finished": "finished",
}


@dataclass
class TrainerState:
    """The part of a checkpoint that is not a tensor."""

    update: int = 0  # the number of completed updates
    stream_position: int = 0
    token_count: int = 0
    elapsed_seconds: float = 0.0  # including the time before each resume
    setup_seconds: float = 0.0  # until the first update started
    consecutive_skipped_updates: int = 0
    unlogged_metrics: list[StepMetrics] = field(default_factory=list)
    unlogged_seconds: float = 0.0
    last_validation_fraction: float = 0.0  # of the budget
    validation_seconds: float = 0.0  # the duration of the last validation
    validations_without_improvement: int = 0
    initial_scores: dict[str, float] = field(default_factory=dict)  # of the `init` model
    best_scores: dict[str, float] = field(default_factory=dict)
    best_update: int | None = None
    snapshot_updates: list[int] = field(default_factory=list)
    log_size: int = 0  # bytes in `log.jsonl`
    is_finished: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return {STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Return the state that `to_json` serialized."""
        field_names = {key: name for name, key in STORED_KEYS.items()}
        state = cls(**{field_names.get(key, key): value for key, value in stored.items()})
        state.unlogged_metrics = [StepMetrics(*values) for values in state.unlogged_metrics]
        return state


def write_tensors(path: Path, tensors: Mapping[str, Tensor], state: Any = None) -> None:
    """Write `tensors` and the JSON value `state`, replacing `path` atomically."""
    metadata = {
        "format": TrainingDirectory.FORMAT,
        "version": str(CHECKPOINT_VERSION),
        STATE_METADATA_KEY: json.dumps(state),
    }
    try:
        with atomic_write(path) as partial_path:
            save_file(dict(tensors), partial_path, metadata)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error


def read_tensors(path: Path, tensors: Mapping[str, Tensor]) -> Any:
    """Fill `tensors` in place, and return the `state` that was written with them."""
    try:
        with safe_open(path, "pt") as file:
            for name, tensor in tensors.items():
                stored_tensor = file.get_tensor(name)
                if stored_tensor.shape != tensor.shape:
                    raise TulkurError(
                        f"checkpoint {path}: tensor {name} has shape {tuple(stored_tensor.shape)}, "
                        f"expected {tuple(tensor.shape)}; use the same --freeze value "
                        "and --lora-rank"
                    )
                tensor.copy_(stored_tensor)
            return json.loads(file.metadata()[STATE_METADATA_KEY])
    except (SafetensorError, OSError) as error:
        raise TulkurError(
            f"cannot read {path}: {error}. Delete {path.with_name(CHECKPOINT_FILENAME)} to "
            "restart from the first update."
        ) from error


def read_final_state(directory: TrainingDirectory) -> TrainerState | None:
    """Return the state that `delete_resume_state` stored, or None if it has not run."""
    stored = directory.read_manifest().get(FINAL_STATE_KEY)
    return TrainerState.from_json(stored) if stored else None


def delete_resume_state(directory: TrainingDirectory, keep_checkpoint: bool = False) -> None:
    """Delete a finished run's initial model, and unless `keep_checkpoint`, its other state files.

    The manifest keeps the final `TrainerState`, so the run is still recognized as finished.
    """
    if not read_final_state(directory):
        directory.update_manifest(**{FINAL_STATE_KEY: read_tensors(directory.checkpoint_path, {})})
    remove_path(directory.initial_model_directory)
    if not keep_checkpoint:
        for path in directory.list_owned_paths():
            if path.suffix in STATE_SUFFIXES and path.parent == directory.state_directory:
                remove_path(path)
