"""Tulkur's own model directory: `config.json`, `model.safetensors` and the vocabularies."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from tulkur.checkpoints import shortlist
from tulkur.checkpoints.converters.huggingface_tokenizer import read_tokenizer_json
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import ConfigFile, read_json, read_safetensors, report_damage
from tulkur.networks.base import read_config
from tulkur.ops.interface import Floats
from tulkur.text.moses_tokenizer import MosesBpeTokenizer
from tulkur.text.tokenizer import SentencePieceTokenizer, Tokenizer, WordLevelTokenizer
from tulkur.utils.files import atomic_write

FORMAT = "tulkur-model"
# Version 1 is a Transformer, and names no network type. Version 3 adds `tokenizer.json`, special
# tokens and framing.
VERSION = 3
CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
FACTORS_FILENAME = "factors.json"


class VersionHeader(ConfigFile):
    version: int


class VocabularyFiles(ConfigFile):
    subwords: str | None = None
    pieces: str | None = None
    tokenizer: str | None = None
    special_tokens: tuple[str, ...] = ()
    added_tokens: tuple[str, ...] = ()
    bpe_codes: str | None = None
    moses_language: str = ""


class Vocabularies(ConfigFile):
    source: VocabularyFiles
    target: VocabularyFiles
    factors: str | None = None


class NativeConfig(ConfigFile):
    network: dict[str, Any]
    vocabularies: Vocabularies
    source_prefix: str
    allows_unknown: bool
    metadata: dict[str, Any]


def save_model(model: Model, directory: Path) -> None:
    """Write each file atomically, the config last, so that the directory always opens."""
    model.check()
    directory.mkdir(parents=True, exist_ok=True)
    weights = {name: np.ascontiguousarray(w, np.float32) for name, w in model.weights.items()}
    files = serialize_description(model)
    with atomic_write(directory / WEIGHTS_FILENAME) as temporary_path:
        write_weights(weights, temporary_path)
    for name, content in files.items():
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def serialize_description(model: Model) -> dict[str, bytes]:
    """Return the content of every file except the weights by name, with the config last."""
    files: dict[str, bytes] = {}
    vocabularies: dict[str, Any] = {}
    for side, vocabulary in (("source", model.source), ("target", model.target)):
        stem = "vocabulary" if model.source is model.target else side
        vocabularies[side], vocabulary_files = serialize_tokenizer(vocabulary, stem)
        files |= vocabulary_files
    if model.shortlist:
        files[shortlist.SHORTLIST_FILENAME] = model.shortlist.read_bytes()
    if model.factors:
        vocabularies["factors"] = FACTORS_FILENAME
        files[FACTORS_FILENAME] = json.dumps(
            [factor.pieces for factor in model.factors], ensure_ascii=False
        ).encode()
    description = {
        "format": FORMAT,
        "version": VERSION,
        "network": model.config.as_json(),
        "vocabularies": vocabularies,
        "source_prefix": model.source_prefix,
        "allows_unknown": model.allows_unknown,
        "metadata": model.metadata,
    }
    files[CONFIG_FILENAME] = json.dumps(description, ensure_ascii=False, indent=2).encode()
    return files


def write_weights(
    weights: dict[str, Floats], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file without a second copy of `weights` in memory."""
    try:
        save_file(weights, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def serialize_tokenizer(tokenizer: Tokenizer, stem: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the fields of `VocabularyFiles` for `tokenizer`, and its files' contents by name."""
    entry: dict[str, Any] = {}
    files = {}
    if tokenizer.tokenizer_json is not None:
        entry["tokenizer"] = f"{stem}.tokenizer.json"
        files[entry["tokenizer"]] = tokenizer.tokenizer_json
    elif tokenizer.pieces is not None:
        entry["pieces"] = f"{stem}.json"
        files[entry["pieces"]] = json.dumps(tokenizer.pieces, ensure_ascii=False).encode()
    if tokenizer.subwords is not None:
        entry["subwords"] = f"{stem}.spm"
        files[entry["subwords"]] = tokenizer.subwords
    if tokenizer.special_tokens:
        entry["special_tokens"] = sorted(tokenizer.special_tokens)
    if isinstance(tokenizer, SentencePieceTokenizer) and tokenizer.added_tokens:
        entry["added_tokens"] = sorted(tokenizer.added_tokens)
    if isinstance(tokenizer, MosesBpeTokenizer):
        entry |= {"bpe_codes": f"{stem}.bpe", "moses_language": tokenizer.language}
        files[entry["bpe_codes"]] = tokenizer.codes.encode()
    return entry, files


def read_native_model(directory: Path, weights: dict[str, Floats] | None = None) -> Model:
    """Read a directory that `save_model` wrote, in any format version.

    `weights`, if provided, replace those of the weight file, which is then not read.
    """
    version = read_json(directory / CONFIG_FILENAME, VersionHeader).version
    if not 1 <= version <= VERSION:
        raise ValueError(f"its format has version {version}; upgrade Tulkur")
    config = read_json(directory / CONFIG_FILENAME, NativeConfig)
    files = config.vocabularies
    source = _read_vocabulary(directory, files.source)
    factors = read_json(directory / FACTORS_FILENAME, list[list[str]]) if files.factors else []
    shortlist_path = directory / shortlist.SHORTLIST_FILENAME
    return Model(
        config=read_config(config.network),
        weights=read_safetensors(directory / WEIGHTS_FILENAME) if weights is None else weights,
        source=source,
        target=source
        if files.source == files.target
        else _read_vocabulary(directory, files.target),
        source_prefix=config.source_prefix,
        allows_unknown=config.allows_unknown,
        metadata=config.metadata,
        factors=[WordLevelTokenizer(pieces) for pieces in factors],
        shortlist=shortlist_path if shortlist_path.is_file() else None,
    )


def _read_vocabulary(directory: Path, files: VocabularyFiles) -> Tokenizer:
    if files.tokenizer:
        return read_tokenizer_json(directory / Path(files.tokenizer).name, files.special_tokens)
    pieces = read_json(directory / Path(files.pieces).name, list[str]) if files.pieces else None
    if files.subwords:
        path = directory / Path(files.subwords).name
        with report_damage(path, RuntimeError):
            subwords = path.read_bytes()
            return SentencePieceTokenizer(
                subwords, pieces, files.special_tokens, files.added_tokens
            )
    if files.bpe_codes:
        path = directory / Path(files.bpe_codes).name
        with report_damage(path, ValueError):
            return MosesBpeTokenizer(path.read_bytes().decode(), pieces or (), files.moses_language)
    return WordLevelTokenizer(pieces or ())
