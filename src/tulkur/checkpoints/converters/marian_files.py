"""Finding a Marian model's weights, shortlist and languages by the names of Marian and Firefox."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field

from tulkur.checkpoints.parsing import ConfigFile, parse_yaml, read_json
from tulkur.text.languages import Language

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|zst)$")
# Firefox names each file of a model after its direction, which has English on one side.
_CODE = r"[a-z]{2,3}(?:_[A-Za-z]{4})?"
_DIRECTION_LABEL = re.compile(
    rf"\.(?:(en)({_CODE})|({_CODE})(en))(?=\.(?:intgemm|s2t|spm|bin|npz))"
)
_BINARY_SHORTLIST_NAME = re.compile(r"lex\b.*\.s2t\.bin")
_BINARY_NAMES_WITHOUT_MODEL = re.compile(
    r"^(\.|lex\b|qualityModel|pytorch_model|training_args)|\.s2t\.|shortlist"
)


class DecoderSettings(ConfigFile):
    models: list[str] | None = None
    vocabs: list[str] | None = None
    shortlist: list[Any] | None = None  # a path, and then Marian's numeric arguments


class FirefoxMetadata(ConfigFile):
    source_language: str | None = Field(default=None, alias="sourceLanguage")
    target_language: str | None = Field(default=None, alias="targetLanguage")


class BergamotModelInfo(ConfigFile):
    source_names: dict[str, str] = Field(default={}, alias="srcTags")  # by language code
    target_language: str | None = Field(default=None, alias="trgTag")


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a suffix such as `.gz`."""
    return path.parent / _COMPRESSION_SUFFIX.sub("", path.name)


def get_format_suffix(path: Path) -> str:
    """Return the suffix that names the format: `.bin` for `model.bin.gz`."""
    return strip_compression_suffix(path).suffix.lower()


def list_files(directory: Path) -> list[Path]:
    """Return the sorted files of `directory`, except compressed duplicates and hidden files.

    macOS leaves a hidden `._NAME` beside each file on some file systems.
    """
    paths_by_name: dict[Path, Path] = {}
    for path in sorted(directory.iterdir()):
        if path.is_file() and not path.name.startswith("."):
            paths_by_name.setdefault(strip_compression_suffix(path), path)
    return list(paths_by_name.values())


def read_decoder_settings(path: Path) -> DecoderSettings:
    """Read one of Marian's settings files. One that does not exist lists nothing."""
    return parse_yaml(path.read_bytes() if path.is_file() else b"", DecoderSettings, path)


def iter_decoder_settings(archive: Path) -> Iterator[tuple[Path, DecoderSettings]]:
    """Yield the settings files that apply to the model `archive`, the most specific first."""
    name = strip_compression_suffix(archive).name
    for settings_name in (f"{name}.decoder.yml", f"{name}.yml", "decoder.yml"):
        path = archive.with_name(settings_name)
        yield path, read_decoder_settings(path)
    if get_format_suffix(archive) == ".bin":
        for path in sorted(archive.parent.glob("config*.yml")):  # Bergamot's name
            settings = read_decoder_settings(path)
            if name in (Path(model).name for model in settings.models or ()):
                yield path, settings


def resolve_paths(settings_path: Path, names: list[str] | None) -> list[Path]:
    """Return the paths that a settings file lists, preferring a copy in its own directory."""
    paths = []
    for name in names or ():
        local_path = settings_path.parent / Path(name).name
        paths.append(local_path if local_path.is_file() else settings_path.parent / name)
    return paths


def find_archive(directory: Path) -> Path | None:
    """Return the model that `decoder.yml` names, else `model.npz`, else the only model file.

    An `.npz` is preferred to a `.bin`, which is converted from one.
    """
    settings_path = directory / "decoder.yml"
    listed_paths = resolve_paths(settings_path, read_decoder_settings(settings_path).models)
    archives = [
        path
        for path in list_files(directory)
        if get_format_suffix(path) == ".npz" and ".optimizer" not in path.name
    ]
    for suffix, candidates in ((".npz", archives), (".bin", _list_binary_models(directory))):
        for paths in (listed_paths, [directory / "model.npz"]):
            if len(paths) == 1 and paths[0].suffix == suffix and paths[0].is_file():
                return paths[0]
        if len(candidates) > 1:
            raise ValueError(f"it holds several models; name one, such as {candidates[0]}")
        if candidates:
            return candidates[0]
    return None


def parse_direction(path: Path) -> tuple[str, ...] | None:
    """Return the two language codes in a file name such as `lex.50.50.ende.s2t.bin`."""
    match = _DIRECTION_LABEL.search(path.name)
    if not match:
        return None
    codes = tuple(code for code in match.groups() if code)
    return codes if all(Language(code).is_valid for code in codes) else None


def select_by_direction(paths: list[Path], archive: Path) -> list[Path]:
    """Return the `paths` named after the direction of `archive`, else its reverse, else all.

    A vocabulary that two models share is named after one of them.
    """
    if direction := parse_direction(archive):
        for expected in (direction, direction[::-1]):
            if matches := [path for path in paths if parse_direction(path) == expected]:
                return matches
    return paths


def find_shortlist(archive: Path) -> Path | None:
    """Return the binary shortlist with which Firefox or Bergamot runs the model `archive`."""
    for settings_path, settings in iter_decoder_settings(archive):
        for path in resolve_paths(settings_path, [str(name) for name in settings.shortlist or ()]):
            if get_format_suffix(path) == ".bin" and path.is_file():
                return path
    candidates = [
        path
        for path in list_files(archive.parent)
        if _BINARY_SHORTLIST_NAME.fullmatch(strip_compression_suffix(path).name)
    ]
    direction = parse_direction(archive)
    matches = [path for path in candidates if parse_direction(path) == direction]
    if not matches and len(_list_binary_models(archive.parent)) == 1:
        matches = [path for path in candidates if not direction or not parse_direction(path)]
    return matches[0] if len(matches) == 1 else None


def _list_binary_models(directory: Path) -> list[Path]:
    return [
        path
        for path in list_files(directory)
        if get_format_suffix(path) == ".bin" and not _BINARY_NAMES_WITHOUT_MODEL.search(path.name)
    ]


def read_languages(archive: Path) -> dict[str, str]:
    """Return the metadata `source_language` and `target_language`, as far as they are known."""
    languages: dict[str, str] = {}
    metadata_path = archive.with_name("metadata.json")
    info_path = archive.with_name("model_info.json")
    if metadata_path.is_file() and b'"sourceLanguage"' in metadata_path.read_bytes():
        languages = read_json(metadata_path, FirefoxMetadata).model_dump(exclude_none=True)
    elif info_path.is_file() and b'"trgTag"' in info_path.read_bytes():
        info = read_json(info_path, BergamotModelInfo)
        if info.source_names and info.target_language:
            languages["source_language"] = "+".join(info.source_names)
            languages["target_language"] = info.target_language
    direction = parse_direction(archive)
    # In a directory of several models, the metadata describes only one of them.
    is_ambiguous = not languages or len(_list_binary_models(archive.parent)) > 1
    if direction and is_ambiguous and ".intgemm" in archive.name:
        source, target = map(Language, direction)
        return {"source_language": str(source), "target_language": str(target)}
    return languages
