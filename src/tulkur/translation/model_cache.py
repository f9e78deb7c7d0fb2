"""Loading a translation model for inference, through the disk cache of packed int8 weights."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, override

from tulkur.checkpoints.importers import get_importers
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.native import read_native_model, serialize_description
from tulkur.checkpoints.registry import load_located_model, locate_model
from tulkur.checkpoints.weight_cache import ModelSource, load_cached_model
from tulkur.ops.cpu.prepacked import Int8Tensors
from tulkur.translation.settings import ModelSettings
from tulkur.utils.lines import PathLike

SHORTLIST_PATH_FILENAME = "shortlist-path"  # empty if the model has no shortlist


def load_inference_model(name: PathLike, settings: ModelSettings) -> Model:
    """Load a model for `InferenceEngine`, as `load_cached_model` describes."""
    source = _TranslationModelSource(name, locate_model(name), settings.vocabs or ())
    return load_cached_model(source, settings)


class _TranslationModelSource(ModelSource[Model]):
    """Stores a model's config and vocabularies in the native format."""

    EXTRA_SOURCE_PATTERNS = ("text/*.py", "translation/model_cache.py")

    @override
    def load_model(self) -> Model:
        return load_located_model(self.name, self.path, self.extra_paths)

    @override
    def pack_weights(self, model: Model) -> Int8Tensors | None:
        if model.config.is_tagger:
            return None  # `load_models` refuses it
        definitions = [type(model.config), *get_importers().values()]
        if not all(definition.__module__.startswith("tulkur.") for definition in definitions):
            return None  # the key does not cover a plugin's code
        return _pack_model(model)

    @override
    def serialize_description(self, model: Model) -> dict[str, bytes]:
        shortlist_path = os.fsencode(model.shortlist.absolute()) if model.shortlist else b""
        files = serialize_description(replace(model, shortlist=None))
        return files | {SHORTLIST_PATH_FILENAME: shortlist_path}

    @override
    def read_description(self, directory: Path) -> Model:
        model = read_native_model(directory, weights={})
        if shortlist_path := (directory / SHORTLIST_PATH_FILENAME).read_bytes():
            model.shortlist = Path(os.fsdecode(shortlist_path))
        return model

    @override
    def check_description(self, model: Model, directory: Path) -> None:
        stored_model = self.read_description(directory)
        for field in fields(Model):
            if field.name not in ("weights", "shortlist"):
                stored_value = getattr(stored_model, field.name)
                value = getattr(model, field.name)
                if type(stored_value) is not type(value) or stored_value != value:
                    raise ValueError(
                        f"the native format does not preserve the model's {field.name}"
                    )


def _pack_model(model: Model) -> Int8Tensors:
    """Trace every forward pass, which packs the layers that it uses, and return the tensors."""
    from tulkur.ops.cpu.session import Int8Session
    from tulkur.ops.cpu.tape import WorkStealingPool
    from tulkur.ops.cpu.weights import Int8Weights

    config = model.config
    weights = Int8Weights(model.weights)
    model.weights = {}  # so that packing a layer frees its float weight
    session = Int8Session(weights, config.head, WorkStealingPool(1), 0)
    network = config.build()
    session.workspace.ensure_capacity(1, 1)

    def encode_sources(ops: Any, sources: Sequence[Any], _: Any) -> None:
        for index in range(len(config.encoders)):
            network.encode(ops, sources[index], index)

    session.trace(encode_sources, config.sources + 1)
    session.trace(network.decode, config.sources + 1)
    if model.shortlist:
        weights.get_token_table(config.head)
    if session.supports_screening:
        weights.get_sign_codes(config.head)
    for name in config.tables:  # every use of these has a packed form by now
        weights.float_weights.pop(name, None)
    return weights.tensors
