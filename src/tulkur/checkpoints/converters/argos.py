"""Argos Translate's packages: metadata, a tokenizer and a CTranslate2 model.

An archive is read in place, so none of its names ever becomes a path on disk.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from tulkur.checkpoints.binary_reader import compute_decompression_limit
from tulkur.checkpoints.converters.ctranslate2_model import (
    WEIGHTS_FILENAME,
    PackageSettings,
    read_ctranslate2,
)
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import (
    ZIP_ERRORS,
    ConfigFile,
    ModelPath,
    list_directory,
    read_json,
    report_damage,
)

ARCHIVE_SUFFIXES = (".argosmodel", ".zip")
METADATA_FILENAME = "metadata.json"
MODEL_DIRECTORY_NAME = "model"
MAX_MEMBER_COUNT = 10_000
MAX_NAME_LENGTH = 512
# zipfile does not bound the memory that the other methods need for one block.
SUPPORTED_COMPRESSION = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
NONSTANDARD_CODES = {"zt": "zh-Hant", "pb": "pt-BR"}


class ArgosMetadata(ConfigFile):
    type: str = "translate"
    from_code: str | None = None
    to_code: str | None = None
    target_prefix: str | None = None


def find_package_directory(directory: ModelPath) -> ModelPath | None:
    """Return the package that `directory` is, is the model of, or has as its only package."""
    if _is_package(directory):
        return directory
    if (
        isinstance(directory, Path)
        and directory.name == MODEL_DIRECTORY_NAME
        and _is_package(directory.parent)
    ):
        return directory.parent
    if (directory / WEIGHTS_FILENAME).is_file():
        return None
    packages = [child for child in list_directory(directory) if _is_package(child)]
    if len(packages) > 1:
        raise ValueError(f"it holds several Argos packages; name one, such as {packages[0]}")
    return packages[0] if packages else None


def _is_package(directory: ModelPath) -> bool:
    weights_path = directory / MODEL_DIRECTORY_NAME / WEIGHTS_FILENAME
    return (directory / METADATA_FILENAME).is_file() and weights_path.is_file()


def read_argos_archive(path: Path, vocabularies: Sequence[Path] = ()) -> Model:
    """Read an `.argosmodel` file."""
    with report_damage(path, ValueError, *ZIP_ERRORS):
        archive = zipfile.ZipFile(path)
    with archive:
        _check_archive_limits(archive, path.stat().st_size)
        directory = find_package_directory(zipfile.Path(archive))
        if directory is None:
            raise ValueError(
                f"the archive is not an Argos package: it lacks {METADATA_FILENAME} or "
                f"{MODEL_DIRECTORY_NAME}/{WEIGHTS_FILENAME}. Unpack any other model first."
            )
        return read_argos_package(directory, vocabularies)


def _check_archive_limits(archive: zipfile.ZipFile, archive_size: int) -> None:
    """Check the declared sizes, beyond which zipfile never decompresses."""
    members = archive.infolist()
    if len(members) > MAX_MEMBER_COUNT:
        raise ValueError(f"it has {len(members)} files, over the limit of {MAX_MEMBER_COUNT}")
    total_size = sum(member.file_size for member in members)
    if total_size > (limit := compute_decompression_limit(archive_size)):
        raise ValueError(
            f"it unpacks to {total_size} bytes, over the limit of {limit} for its size"
        )
    for member in members:
        if len(member.filename) > MAX_NAME_LENGTH:
            raise ValueError(f"it has a file name of more than {MAX_NAME_LENGTH} characters")
        if member.compress_type not in SUPPORTED_COMPRESSION:
            raise ValueError(
                f"{member.filename!r} has the compression method {member.compress_type}; expected "
                "stored or deflate, so unpack the archive first"
            )


def read_argos_package(directory: ModelPath, vocabularies: Sequence[Path] = ()) -> Model:
    """Read the directory of a package."""
    metadata = read_json(directory / METADATA_FILENAME, ArgosMetadata)
    if metadata.type != "translate":
        raise ValueError(f"the Argos package has the type {metadata.type!r}; expected 'translate'")
    codes = (metadata.from_code or "", metadata.to_code or "")
    settings = PackageSettings(directory, codes, metadata.target_prefix or "")
    model = read_ctranslate2(directory / MODEL_DIRECTORY_NAME, vocabularies, settings)
    # A package has one direction, even if its vocabulary has the tags of a multilingual model.
    model.metadata = {"origin": "Argos Translate", "language_tokens": []}
    for side, code in zip(("source", "target"), codes, strict=True):
        if code:
            model.metadata[f"{side}_language"] = NONSTANDARD_CODES.get(code, code)
    return model
