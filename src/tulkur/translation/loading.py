"""Finds and loads the local models of a translator."""

import os
from collections.abc import Sequence
from pathlib import Path

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.translation.model_cache import load_inference_model
from tulkur.translation.settings import ModelSettings

ModelName = str | os.PathLike[str] | Model
BEAM_SIZE_KEY = "beam_size"  # in a model's metadata
# Paths in the output directory of `build`.
BUILD_MANIFEST = "building/run.json"
BUILD_MODEL = "model"
BUILD_CORPORA = ("data/held-out.jsonl", "data/train.jsonl")


def make_absolute(name: ModelName) -> ModelName:
    """Make a local path independent of the working directory."""
    if isinstance(name, Model) or not Path(name).expanduser().exists():
        return name
    return Path(name).expanduser().absolute()


def resolve_build_directory(names: Sequence[ModelName]) -> tuple[Sequence[ModelName], list[Path]]:
    """Return the model and corpus files of the build that `names` is, or else `names` and none."""
    directory = make_absolute(names[0])
    if len(names) > 1 or not (
        isinstance(directory, Path) and (directory / BUILD_MANIFEST).is_file()
    ):
        return names, []
    corpus_paths = (directory / name for name in BUILD_CORPORA)
    return [directory / BUILD_MODEL], [path for path in corpus_paths if path.is_file()]


def find_default_model(settings: ModelSettings) -> str:
    """Return the name of the OPUS-MT model for the languages in `settings`."""
    if not (settings.source_language and settings.target_language):
        raise TulkurError("name a model with -m, or an OPUS-MT model with --from and --to")
    from tulkur.checkpoints.opus_mt import find_opus_mt_model

    return find_opus_mt_model(settings.source_language, settings.target_language)


def load_models(names: Sequence[ModelName], settings: ModelSettings) -> list[Model]:
    """Load the models, and check that they can form an ensemble."""
    models = [
        name if isinstance(name, Model) else load_inference_model(name, settings) for name in names
    ]
    if any(model.config.is_tagger for model in models):
        raise TulkurError(
            "the model is an edit tagger and cannot generate text; use tulkur correct"
        )
    for number, model in enumerate(models[1:], 2):
        if model.right_to_left != models[0].right_to_left:
            raise TulkurError(f"models 1 and {number} write in opposite directions; use rescore")
        shared = model.source == models[0].source and model.target == models[0].target
        if not shared or model.config.target_vocabulary != models[0].config.target_vocabulary:
            raise TulkurError(f"models 1 and {number} have different vocabularies, so no ensemble")
    readers = [m for m in models if not m.config.is_language_model]
    if any(
        (m.config.sources, m.factors) != (readers[0].config.sources, readers[0].factors)
        for m in readers
    ):
        raise TulkurError("the models read different sources or factors, so no ensemble")
    return models


def get_default_beam_size(models: Sequence[Model]) -> int | None:
    """Return the beam size in the metadata of a single model, such as a distilled student."""
    return models[0].metadata.get(BEAM_SIZE_KEY) if len(models) == 1 else None
