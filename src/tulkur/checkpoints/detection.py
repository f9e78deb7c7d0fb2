"""Recognizing the model formats that no `model_type` in a `config.json` names."""

from collections.abc import Sequence
from pathlib import Path

from tulkur.checkpoints.converters import argos
from tulkur.checkpoints.converters.ctranslate2_model import WEIGHTS_FILENAME, read_ctranslate2
from tulkur.checkpoints.converters.marian import read_marian
from tulkur.checkpoints.converters.marian_binary import FORMAT_VERSION
from tulkur.checkpoints.converters.marian_files import find_archive, get_format_suffix
from tulkur.checkpoints.importers import get_importers
from tulkur.checkpoints.model import Model

MARIAN_SIGNATURE = FORMAT_VERSION.to_bytes(8, "little")


def read_detected_model(path: Path, model_type: str | None, vocabularies: Sequence[Path]) -> Model:
    """Read the model that `path` is or holds, or raise ValueError with the cause.

    Args:
        path: A file or a directory.
        model_type: The unsupported type in its `config.json`, if it has one.
        vocabularies: The files that override the search for vocabularies.
    """
    if path.is_file():
        if path.suffix.lower() in argos.ARCHIVE_SUFFIXES:
            return argos.read_argos_archive(path, vocabularies)
        if path.name == WEIGHTS_FILENAME and is_ctranslate2_directory(path.parent):
            return read_detected_model(path.parent, None, vocabularies)
        if get_format_suffix(path) in (".npz", ".bin"):
            return read_marian(path, vocabularies)
        raise ValueError(
            "a model file must be a Marian .npz or .bin, or an .argosmodel; name the directory"
        )
    if package_directory := argos.find_package_directory(path):
        return argos.read_argos_package(package_directory, vocabularies)
    if is_ctranslate2_directory(path):
        return read_ctranslate2(path, vocabularies)
    archive = find_archive(path)
    if archive and not (model_type and get_format_suffix(archive) == ".bin"):
        return read_marian(archive, vocabularies)
    if model_type:
        model_types = ", ".join(sorted(get_importers()))
        raise ValueError(f"its type {model_type} is not supported; expected one of {model_types}")
    raise ValueError(
        "the directory holds neither a Marian .npz or .bin, a CTranslate2 model.bin, an Argos "
        "package nor a model's config.json"
    )


def is_ctranslate2_directory(directory: Path) -> bool:
    """Return whether `directory` has a `model.bin` that is CTranslate2's, and not Marian's."""
    if not (directory / WEIGHTS_FILENAME).is_file() or any(directory.glob("*.npz")):
        return False
    with (directory / WEIGHTS_FILENAME).open("rb") as file:
        is_marian = file.read(len(MARIAN_SIGNATURE)) == MARIAN_SIGNATURE
    return not is_marian
