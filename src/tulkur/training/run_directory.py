"""A training run's directory: the best model at the top, and the checkpoint under `training/`."""

from pathlib import Path
from typing import Any, ClassVar

from tulkur.checkpoints.native import CONFIG_FILENAME, WEIGHTS_FILENAME
from tulkur.checkpoints.shortlist import SHORTLIST_FILENAME
from tulkur.utils.fingerprint import StoredFingerprint, migrate_fingerprint
from tulkur.utils.run_directory import RunDirectory

LOG_FILENAME = "log.jsonl"
CHECKPOINT_FILENAME = "checkpoint.safetensors"
# A new model also replaces the shortlist, which is valid for one vocabulary only.
MODEL_FILES = (CONFIG_FILENAME, WEIGHTS_FILENAME, SHORTLIST_FILENAME)


class TrainingDirectory(RunDirectory):
    """The paths of one training run."""

    FORMAT = "tulkur-run"
    STATE_DIRECTORY = "training"
    OWNED_NAMES: ClassVar = {
        "training": r"(checkpoint|snapshot-\d+)\.safetensors|corpus-\d+\.(tokens|index)"
        r"|start|valid\.jsonl|tensorboard"
    }

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.log_path = path / LOG_FILENAME
        self.checkpoint_path = self.state_directory / CHECKPOINT_FILENAME
        self.initial_model_directory = self.state_directory / "start"
        self.validation_path = self.state_directory / "valid.jsonl"

    def get_shard_stem(self, corpus_index: int) -> Path:
        """Return the path of a corpus's shard, without the suffix."""
        return self.state_directory / f"corpus-{corpus_index}"

    def get_snapshot_path(self, update: int) -> Path:
        """Return the path of the weights that are kept from `update` for checkpoint averaging."""
        return self.state_directory / f"snapshot-{update}.safetensors"

    def list_model_files(self) -> list[str]:
        """Return the names of the trained model's files, which are those of the initial one."""
        initial_names = (path.name for path in self.initial_model_directory.glob("[!.]*"))
        return sorted({*MODEL_FILES, *initial_names})

    def list_v1_results(self) -> list[str]:
        """Return a version 1 run's results. Its marker file listed the names of all models."""
        return [*self.list_model_files(), LOG_FILENAME]

    def migrate_v1_fingerprint(self, identity: dict[str, Any]) -> StoredFingerprint:
        """Convert the fingerprint of a version 1 run to the current keys."""
        return migrate_fingerprint(identity, {"the embeddings or the noise": "embeddings_or_noise"})
