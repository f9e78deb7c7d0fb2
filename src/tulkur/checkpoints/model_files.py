"""Listing the files that make up a model, so that no command overwrites them."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tulkur.utils.lines import PathLike

MAX_CONFIG_BYTES = 1_000_000
# A model's directory often holds outputs too, such as test.de or app.de.json, and a repeated
# command must be able to replace those.
_MODEL_FILE_NAME = re.compile(
    r"\.(safetensors|bin|npz|onnx|pt|pkl|spm|model|vocab|bpe|s2t|dic|aff)(\.|$)"
    r"|vocab|^(merges\.txt|word[_-]counts)"
    r"|(config|tokenizer|tokens|tokens_map|modules|corrector|aligner|factors|source|target)\.json$"
    r"|(config|decoder)\.yml$|^config\..*\.yml$|^(metadata|model_info)\.json$|\.argosmodel$"
)
_MARIAN_MODEL_NAME = re.compile(r"\.(npz|bin)(\.gz|\.zst)?$")
_CONFIG_NAME = re.compile(r"((config|corrector|modules|\.npz)\.json|(config|decoder|\.npz)\.yml)$")


def list_model_files(models: Iterable[PathLike | None] | None) -> list[Path]:
    """Return the weights, vocabularies and configs of `models`, and the files that these name.

    A model is a directory, a file or a Hugging Face name. Nothing is loaded or downloaded, and a
    model that is not on this machine has no files.
    """
    pending = [path for model in models or () if model for path in _locate_model(model)]
    visited: set[Path] = set()
    files: set[Path] = set()
    while pending:
        path = pending.pop()
        if path.resolve() in visited:
            continue
        visited.add(path.resolve())
        if path.is_dir():
            pending += [
                child
                for child in path.glob("*")
                if _MODEL_FILE_NAME.search(child.name) and child.is_file()
            ]
            if (path / "model" / "model.bin").is_file():  # an unpacked Argos package
                pending.append(path / "model")
            elif path.name == "model" and (path.parent / "metadata.json").is_file():
                pending.append(path.parent)
        elif path.is_file():
            files.add(path)
            if _MARIAN_MODEL_NAME.search(path.name):  # its vocabularies are found beside it
                pending.append(path.parent)
            elif _CONFIG_NAME.search(path.name):
                pending += _find_referenced_paths(path)
    return sorted(files)


def _locate_model(model: PathLike) -> list[Path]:
    path = Path(model).expanduser()
    if path.exists():
        return [path]
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = os.fspath(model).partition("@")[0].replace("/", "--")
    return list(Path(HF_HUB_CACHE, f"models--{repository}", "snapshots").glob("*"))


def _find_referenced_paths(config_path: Path) -> list[Path]:
    """Return the existing paths among the config's values. A damaged config names none."""
    if config_path.stat().st_size > MAX_CONFIG_BYTES:
        return []
    parse = json.loads if config_path.suffix == ".json" else _parse_yaml
    try:
        config = parse(config_path.read_bytes())
    except OSError, ValueError, RecursionError:
        return []
    paths = (
        config_path.parent / name
        for value in _iter_strings(config)
        for name in (value, Path(value).name)  # Marian records paths of the training machine
        if name
    )
    return [path for path in paths if path.exists()]


def _parse_yaml(data: bytes) -> Any:
    import yaml

    try:
        return yaml.safe_load(data)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error


def _iter_strings(config: Any) -> Iterator[str]:
    pending = [config]
    visited_ids = set()  # YAML aliases can repeat a container exponentially often
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
