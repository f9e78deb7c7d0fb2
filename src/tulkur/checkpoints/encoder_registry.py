"""From a text encoder's name or path to a checked `EncoderModel`."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tulkur.checkpoints.converters.bert import read_lm_head
from tulkur.checkpoints.converters.sentence_transformers import read_embedding_head, read_modules
from tulkur.checkpoints.encoder_model import EncoderCheckpoint, EncoderModel
from tulkur.checkpoints.importers import get_encoder_importers, get_importers
from tulkur.checkpoints.model import check_weights
from tulkur.checkpoints.native import FORMAT
from tulkur.checkpoints.registry import (
    load_model,
    locate_model,
    read_config_header,
    report_load_errors,
    resolve_model_name,
)
from tulkur.ops.interface import Floats
from tulkur.utils.lines import PathLike

EXAMPLE_NAME = "sentence-transformers/LaBSE"


def locate_encoder(name: PathLike) -> Path:
    """Return the encoder's directory. A Hugging Face model is downloaded if it is missing."""
    return resolve_model_name(name, _fetch_encoder, EXAMPLE_NAME)


def load_located_encoder(name: PathLike, directory: Path) -> EncoderModel:
    """Load and check the encoder in the `directory` that `locate_encoder(name)` returned.

    Raises:
        TulkurError: If the model is damaged, inconsistent, unsupported or not an encoder.
    """
    with report_load_errors(name):
        checkpoint = _read_checkpoint(directory / read_modules(directory)[0].path)
        config, weights, tokenizer, family = checkpoint
        embedding, projection_weights = read_embedding_head(directory, checkpoint)
    configs = [part.model_dump(mode="json", exclude_defaults=True) for part in (config, embedding)]
    digest = _compute_digest(configs, weights | projection_weights)
    return EncoderModel(config, weights, tokenizer, embedding, projection_weights, family, digest)


def load_located_masked_lm(name: PathLike, directory: Path) -> EncoderModel:
    """Like `load_located_encoder`, but with the head that predicts masked tokens."""
    model = load_located_encoder(name, directory)
    with report_load_errors(name):
        config = model.config.replace(has_lm_head=True, output_bias=True)
        weights = model.weights | read_lm_head(directory)
        check_weights(weights, config.get_shapes())
        if model.mask_id is None:
            raise ValueError("its vocabulary has neither <mask> nor [MASK]")
    return replace(model, config=config, weights=weights)


def is_text_encoder(name: PathLike) -> bool:
    """Return whether `name` is a text encoder. A Hugging Face model may be downloaded."""
    path = locate_model(name)
    with report_load_errors(name):
        model_type = read_config_header(path).model_type
    return model_type in get_encoder_importers() or (path / "modules.json").is_file()


def load_encoder_model(name: PathLike) -> EncoderModel:
    """Locate, load and check the encoder `name`."""
    return load_located_encoder(name, locate_encoder(name))


def describe_model(name: PathLike) -> dict[str, Any]:
    """Load a translation model or a text encoder, and return its description."""
    return (load_encoder_model(name) if is_text_encoder(name) else load_model(name)).describe()


def _fetch_encoder(name: str) -> Path:
    from tulkur.checkpoints import hub

    return hub.fetch_encoder(name, list(get_encoder_importers()))


def _read_checkpoint(directory: Path) -> EncoderCheckpoint:
    header = read_config_header(directory)
    importers = get_encoder_importers()
    if header.model_type not in importers:
        if header.format == FORMAT or header.model_type in get_importers():
            reason = "it is a translation model and not a text encoder"
        elif header.model_type:
            reason = f"its type {header.model_type} is not supported as a text encoder"
        else:
            reason = "it is not a directory with a text encoder's config.json"
        raise ValueError(
            f"{reason}; expected a model of type {', '.join(sorted(importers))}, "
            f"such as {EXAMPLE_NAME}"
        )
    checkpoint = importers[header.model_type](directory)
    check_weights(checkpoint.weights, checkpoint.config.get_shapes())
    # Kernels do not check the bounds of an embedding lookup.
    max_id = max([*checkpoint.tokenizer.get_vocab().values(), *checkpoint.tokenizer.encode("").ids])
    row_count = checkpoint.config.source_vocabulary
    if max_id >= row_count or 2 * (max_id + 1) < row_count:
        raise ValueError(
            f"its vocabulary has {max_id + 1} ids for {row_count} embeddings, so the files belong "
            "to different models"
        )
    return checkpoint


def _compute_digest(configs: list[dict[str, Any]], weights: dict[str, Floats]) -> str:
    """Return a SHA-256 of `configs` and of a faster hash of each weight."""
    weight_hashes = {
        name: xxhash.xxh3_128_hexdigest(np.ascontiguousarray(weight).data)
        for name, weight in weights.items()
    }
    return hashlib.sha256(json.dumps([configs, weight_hashes], sort_keys=True).encode()).hexdigest()
