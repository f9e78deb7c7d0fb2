"""Selects the files of a directory to translate, and their output paths."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from tulkur.errors import TulkurError, UnsupportedFormatError
from tulkur.formats.corpus import get_format_suffix
from tulkur.formats.document import detect_format
from tulkur.formats.locale_paths import map_locale_paths
from tulkur.text.settings import DocumentFormat
from tulkur.translation.directory_manifest import list_outputs_of_other_languages

FileFormat = DocumentFormat | Literal["lines"]
MIN_SOURCE_SIZE_RATIO = 0.5
UNSUPPORTED = "unsupported format"
NO_TEXT = "nothing to translate"
_IGNORED_PREFIXES = (".", "~$")  # hidden entries, and the lock files of Microsoft Office
_IGNORED_DIRECTORIES = {"node_modules", "__MACOSX", "__pycache__"}


class PlannedFile(NamedTuple):
    """One input file. Its paths are relative to the input and the output directory."""

    input_path: PurePosixPath
    output_path: PurePosixPath
    format: FileFormat


class DirectoryPlan(NamedTuple):
    """The files to translate, and the reason for each other file or directory."""

    files: list[PlannedFile]
    skipped: dict[PurePosixPath, str]
    failed: dict[PurePosixPath, str]


def plan_directory(
    input_directory: Path,
    output_directory: Path,
    format: DocumentFormat | Literal["text"] | None,
    languages: tuple[str | None, str | None],
    excluded_paths: Collection[Path],
) -> DirectoryPlan:
    """List the files to translate, in a stable order. Both directories must be resolved.

    Args:
        format: Selects the files of one format. "text" and "paragraphs" select .txt files.
        excluded_paths: Files that are never inputs, such as a glossary.
    """
    plan = DirectoryPlan([], {}, {})
    formats: dict[PurePosixPath, FileFormat] = {}
    paths = sorted(_iter_files(input_directory, output_directory, plan))
    source_language, _ = languages
    earlier_outputs = {
        directory / name
        for directory in {parent for path in paths for parent in path.parents}
        for name in list_outputs_of_other_languages(input_directory / directory, source_language)
    }
    for path in paths:
        try:
            formats[path] = _select_format(input_directory / path, format)
        except UnsupportedFormatError:
            plan.skipped[path] = "not of the requested format" if format else UNSUPPORTED
        except TulkurError as error:
            plan.failed[path] = error.message
    ranks_by_output: dict[PurePosixPath, dict[PurePosixPath, int]] = defaultdict(dict)
    for path, target in map_locale_paths(list(formats), *languages).items():
        if path in earlier_outputs:
            plan.skipped[path] = "the output of an earlier run"
        elif target is None:
            plan.skipped[path] = "in another language"
        elif input_directory / path in excluded_paths:
            plan.skipped[path] = "a file of the model, glossary or memory"
        elif path.stem.startswith("donottranslate"):  # Android's convention
            plan.skipped[path] = NO_TEXT
        else:
            ranks_by_output[target.path][path] = target.rank

    input_paths = {input_directory / path for ranks in ranks_by_output.values() for path in ranks}
    for output_path, ranks in ranks_by_output.items():
        if output_directory / output_path in input_paths:
            plan.skipped.update(dict.fromkeys(ranks, "its output would replace an input"))
            continue
        source_path = _select_source(input_directory, ranks)
        plan.files.append(PlannedFile(source_path, output_path, formats[source_path]))
        for path in ranks.keys() - {source_path}:
            plan.skipped[path] = "another file is the source of its output"
    plan.files.sort()
    return plan


def _select_source(directory: Path, ranks: dict[PurePosixPath, int]) -> PurePosixPath:
    """Return the best of the files that have one output.

    A much smaller file, such as app_en.properties beside app.properties, holds only overrides.
    """
    sizes = {path: (directory / path).stat().st_size for path in ranks}
    min_size = MIN_SOURCE_SIZE_RATIO * max(sizes.values())
    return min((path for path in ranks if sizes[path] >= min_size), key=ranks.__getitem__)


def _iter_files(
    input_directory: Path, output_directory: Path, plan: DirectoryPlan
) -> Iterator[PurePosixPath]:
    """Yield the regular files. Adds links and unreadable directories to `plan`."""
    pending = [PurePosixPath()]
    while pending:
        directory = pending.pop()
        try:
            entries = list(os.scandir(input_directory / directory))
        except OSError as error:
            plan.failed[directory] = f"cannot read {input_directory / directory}: {error.strerror}"
            continue
        for entry in entries:
            path = directory / entry.name
            if entry.name.startswith(_IGNORED_PREFIXES) or entry.name in _IGNORED_DIRECTORIES:
                continue
            if entry.is_symlink() or entry.is_junction():
                plan.skipped[path] = "symbolic link"
            elif entry.is_file():
                yield path
            elif not entry.is_dir():
                plan.skipped[path] = UNSUPPORTED
            elif Path(entry) != output_directory:
                pending.append(path)


def _select_format(
    path: Path, requested_format: DocumentFormat | Literal["text"] | None
) -> FileFormat:
    """Return the format of `path`, or raise `UnsupportedFormatError` if it is not selected."""
    if get_format_suffix(path) == ".txt" and requested_format in (None, "text", "paragraphs"):
        return "paragraphs" if requested_format == "paragraphs" else "lines"
    format = detect_format(path)
    if not format or requested_format not in (None, format):
        raise UnsupportedFormatError(f"{path} is not in the format {requested_format}")
    return format
