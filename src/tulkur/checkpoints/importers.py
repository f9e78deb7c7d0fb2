"""The registry of importers for Hugging Face model types. See docs/importers.md."""

import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path

from tulkur.checkpoints import converters
from tulkur.checkpoints.encoder_model import EncoderCheckpoint
from tulkur.checkpoints.model import Model

Importer = Callable[[Path], Model]
"""Reads a model's directory. Raises ValueError for a model that it does not support."""
EncoderImporter = Callable[[Path], EncoderCheckpoint]
"""Like `Importer`, for a model that has no decoder."""

_importers: dict[str, Importer] = {}
_encoder_importers: dict[str, EncoderImporter] = {}


def register_importer(model_type: str) -> Callable[[Importer], Importer]:
    """Return a decorator that registers an importer for the `model_type` in `config.json`."""

    def register(importer: Importer) -> Importer:
        _importers[model_type] = importer
        return importer

    return register


def register_encoder_importer(model_type: str) -> Callable[[EncoderImporter], EncoderImporter]:
    """Like `register_importer`, for a text encoder."""

    def register(importer: EncoderImporter) -> EncoderImporter:
        _encoder_importers[model_type] = importer
        return importer

    return register


def get_importers() -> dict[str, Importer]:
    """Return the importers of translation models, by model type."""
    _import_converters()
    return _importers


def get_encoder_importers() -> dict[str, EncoderImporter]:
    """Return the importers of text encoders, by model type."""
    _import_converters()
    return _encoder_importers


@cache
def _import_converters() -> None:
    for module in pkgutil.iter_modules(converters.__path__):
        import_module(f"{converters.__name__}.{module.name}")
