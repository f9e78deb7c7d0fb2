"""Copying the models of `--judge` and `--combine` into a corrector, which then needs no others."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tulkur.checkpoints.digest import compute_model_digest
from tulkur.checkpoints.encoder_registry import load_located_masked_lm, locate_encoder
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.correction.config import CONFIG_FILENAME, CorrectorConfig
from tulkur.correction.settings import CorrectorTrainingSettings
from tulkur.errors import TulkurError
from tulkur.utils.transaction import remove_path

# A copy's name ends with a digest, so it never replaces a model that `corrector.json` still lists.
PATH_PREFIX = "models/external-"
DIGEST_LENGTH = 12


class ExternalModels:
    """The models of `judge` and `combine`. Raises `TulkurError` if they cannot be used."""

    def __init__(self, settings: CorrectorTrainingSettings, trains_tagger: bool) -> None:
        self.judge_directory = None
        if settings.judge:
            self.judge_directory = locate_encoder(settings.judge)
            self.judge_digest = load_located_masked_lm(settings.judge, self.judge_directory).digest
        self.combined_paths = []
        if settings.combine:
            self.combined_paths = _list_combined_models(settings.combine, trains_tagger)

    def add_to_corrector(self, config: CorrectorConfig, directory: Path) -> CorrectorConfig:
        """Copy the models into `directory`, and return `config` with them."""
        if self.judge_directory:
            ignore_hidden = shutil.ignore_patterns(".*")
            copy_files = partial(shutil.copytree, self.judge_directory, ignore=ignore_hidden)
            config = replace(config, judge=_store_model(directory, self.judge_digest, copy_files))
        names = [*config.models, *config.taggers]
        for model in map(load_model, self.combined_paths):
            digest = str(compute_model_digest(model)["sha256"])
            names.append(_store_model(directory, digest, partial(save_model, model)))
        members = CorrectorConfig.from_models(names, directory)
        return replace(config, models=members.models, taggers=members.taggers)


def remove_unused_models(config: CorrectorConfig, directory: Path) -> None:
    """Delete the copies in `directory` that `config` does not list."""
    used_names = {*config.models, *config.taggers, config.judge}
    for path in directory.glob(f"{PATH_PREFIX}*"):
        if path.relative_to(directory).as_posix() not in used_names:
            remove_path(path)


def _list_combined_models(directory: Path, trains_tagger: bool) -> list[Path]:
    """Return the models of the corrector in `directory` that are not of the trained type."""
    if not (directory / CONFIG_FILENAME).is_file():
        raise TulkurError(
            f"--combine {directory} has no {CONFIG_FILENAME}; expected the output directory of "
            "train-corrector"
        )
    config = CorrectorConfig.load(directory)
    names = config.models if trains_tagger else config.taggers
    if not names:
        expected_type = "sequence-to-sequence model" if trains_tagger else "edit tagger"
        raise TulkurError(
            f"--combine {directory} has no {expected_type}; use --seeds for an ensemble of one type"
        )
    return [directory / name for name in names]


def _store_model(directory: Path, digest: str, write_model: Callable[[Path], object]) -> str:
    """Write a model unless `directory` has it, and return its relative path."""
    name = PATH_PREFIX + digest[:DIGEST_LENGTH]
    if not (directory / name).exists():
        partial_path = directory / f"{PATH_PREFIX}partial"
        remove_path(partial_path)
        write_model(partial_path)
        partial_path.rename(directory / name)
    return name
