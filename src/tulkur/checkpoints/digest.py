"""Identifying a model by its content, for the fingerprint of a run that reads it."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.native import CONFIG_FILENAME
from tulkur.checkpoints.registry import load_model
from tulkur.utils.fingerprint import Digest
from tulkur.utils.lines import PathLike


def compute_model_digest(model: Model) -> Digest:
    """Hash the weights, the vocabularies, the config and the prefix, wherever they are stored."""
    description = [
        model.config.model_dump(mode="json", exclude_defaults=True),  # a new field changes nothing
        model.source.tokens,
        model.target.tokens,
        model.source_prefix,
    ]
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(model.weights):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(model.weights[name]).data)
    return {"sha256": digest.hexdigest(), "crc32": model.checksum()}


def load_model_digest(name: PathLike | None) -> Digest | None:
    """Load the model that an option names and return its digest, or None if it is unset."""
    if not name:
        return None
    return compute_model_digest(load_model(name)) | {"path": os.fspath(name)}


def list_model_configs(names: Iterable[PathLike | None]) -> list[Path]:
    """Return, for each model, the path that saving another model in its directory would write."""
    paths = (Path(name).expanduser() for name in names if name)
    return [(path.parent if path.is_file() else path) / CONFIG_FILENAME for path in paths]
