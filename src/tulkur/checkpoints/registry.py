"""From a model's name or path to a checked `Model`."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tulkur.checkpoints.importers import get_encoder_importers, get_importers
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.native import CONFIG_FILENAME, FORMAT, read_native_model
from tulkur.checkpoints.parsing import ConfigFile, read_json
from tulkur.errors import TulkurError
from tulkur.networks.tagger import TaggerConfig
from tulkur.text.tokenizer import SentencePieceTokenizer

MIN_PIECE_OVERLAP = 0.5
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")
_MODEL_FILE_SUFFIXES = (".npz", ".bin", ".gz", ".zst", ".argosmodel")


class ConfigHeader(ConfigFile):
    format: object = None
    model_type: str | None = None
    network: object = None


def load_model(name: str | os.PathLike[str], vocabularies: Sequence[Path] = ()) -> Model:
    """Load a Tulkur directory, a Marian `.npz` or its directory, or a Hugging Face model.

    Raises:
        TulkurError: If the model is missing, damaged, inconsistent or unsupported.
    """
    return load_located_model(name, locate_model(name), vocabularies)


def locate_model(name: str | os.PathLike[str]) -> Path:
    """Return the model's file or directory. A Hugging Face model is downloaded if it is missing."""
    return resolve_model_name(name, _fetch_model, "google-t5/t5-small")


def resolve_model_name(
    name: str | os.PathLike[str], fetch_model: Callable[[str], Path], example_name: str
) -> Path:
    """Return `name` as an existing path, or else `fetch_model(name)` for a Hugging Face name."""
    path = Path(name).expanduser()
    is_hub_name = _HUB_NAME.fullmatch(os.fspath(name)) and path.suffix not in _MODEL_FILE_SUFFIXES
    if not path.exists() and not is_hub_name:
        raise TulkurError(
            f"the model {name} does not exist. Name a directory, a model file, "
            f"or a Hugging Face model such as {example_name}."
        )
    with report_load_errors(name):
        return path if path.exists() else fetch_model(os.fspath(name))


def load_located_model(
    name: str | os.PathLike[str], path: Path, vocabularies: Sequence[Path]
) -> Model:
    """Load and check the model at the `path` that `locate_model(name)` returned."""
    with report_load_errors(name):
        model = _read_model(path, vocabularies)
        model.check()
    return model


@contextmanager
def report_load_errors(name: str | os.PathLike[str]) -> Iterator[None]:
    """Convert the errors of an importer into a TulkurError that names the model."""
    try:
        yield
    except (ValueError, OSError, TulkurError) as error:
        raise TulkurError(f"cannot load the model {name}: {error}") from error


def _fetch_model(name: str) -> Path:
    from tulkur.checkpoints import hub

    return hub.find_cached_model(name) or hub.download_model(name, list(get_importers()))


def read_config_header(path: Path) -> ConfigHeader:
    """Return the format and the type that a model's `config.json` states, if it has that file."""
    config_path = path / CONFIG_FILENAME
    return read_json(config_path, ConfigHeader) if config_path.is_file() else ConfigHeader()


def is_tagger_directory(path: Path) -> bool:
    """Return whether `path` is a Tulkur model directory that holds an edit tagger."""
    with report_load_errors(path):
        network = read_config_header(path.expanduser()).network
    return isinstance(network, dict) and network.get("type") == TaggerConfig.TYPE


def _read_model(path: Path, vocabularies: Sequence[Path]) -> Model:
    header = read_config_header(path)
    if header.format == FORMAT:
        return read_native_model(path)
    if header.model_type in get_encoder_importers():
        raise ValueError(
            f"it is a text encoder (type {header.model_type}) and cannot generate text; "
            "name it with --encoder, or use tulkur.Encoder"
        )
    # Some publishers merge the original model's config into that of its CTranslate2 conversion.
    is_converted = (path / "model.bin").is_file() and any(path.glob("*_vocabulary.*"))
    if not is_converted and header.model_type in get_importers():
        model = get_importers()[header.model_type](path)
    else:
        from tulkur.checkpoints.detection import read_detected_model

        model = read_detected_model(path, header.model_type, vocabularies)
    _check_imported_model(model)
    return model


def _check_imported_model(model: Model) -> None:
    """Raise ValueError for a faulty conversion that has the right shapes but cannot translate."""
    for name, weight in model.weights.items():
        if (name in model.config.tables or name.endswith(".positions")) and not weight.any():
            raise ValueError(f"the weight {name} is all zeros, so it was never filled")
    for side, vocabulary in (("source", model.source), ("target", model.target)):
        if not isinstance(vocabulary, SentencePieceTokenizer) or vocabulary.pieces is None:
            continue
        subwords = vocabulary.sentencepiece.id_to_piece(list(range(len(vocabulary.sentencepiece))))
        shared_count = len(set(subwords).intersection(vocabulary.pieces))
        if shared_count < MIN_PIECE_OVERLAP * min(len(subwords), vocabulary.size):
            raise ValueError(
                f"its {side} vocabulary has ids for only {shared_count} of the {len(subwords)} "
                "pieces in its SentencePiece model, so the files belong to different models"
            )
