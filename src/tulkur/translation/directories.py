"""Translates a directory tree with one model, and on later runs only what changed."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tulkur.errors import TulkurError, UnsupportedFormatError
from tulkur.formats.document import (
    MERGED_FORMATS,
    RESOURCE_FORMATS,
    Document,
    DocumentTranslation,
    encode_document,
    read_document_bytes,
)
from tulkur.formats.output_history import OutputHistory
from tulkur.text.settings import DocumentFormat
from tulkur.translation.checks import describe_flags
from tulkur.translation.directory_manifest import (
    DirectoryManifest,
    OutputRecord,
    compute_settings_digest,
    get_manifest_path,
    hash_bytes,
    list_outputs_of_other_languages,
)
from tulkur.translation.directory_plan import NO_TEXT, UNSUPPORTED, PlannedFile, plan_directory
from tulkur.translation.directory_result import DirectoryResult
from tulkur.translation.documents import (
    MAX_QUOTED_LENGTH,
    MAX_WARNINGS,
    parse_file,
    split_document_options,
    translate_lines,
)
from tulkur.utils.lines import PathLike, check_output_paths, write_bytes

if TYPE_CHECKING:
    from tulkur.translation.translator import Translator

log = logging.getLogger(__name__)
# Files share batches until they have this many lines or bytes. An interruption loses one group.
MAX_GROUP_LINES = 1024
MAX_GROUP_BYTES = 50_000_000
MAX_LISTED_PATHS = 3


class _Job(NamedTuple):
    """A parsed file that awaits its translations."""

    file: PlannedFile
    document: Document[Any]
    output_encoding: str
    history: OutputHistory
    input_digest: str
    existing_digest: str | None
    """Of the output file when it was read, or None if there was none."""
    previous_record: OutputRecord | None


def translate_directory(
    translator: Translator,
    input_directory: PathLike,
    output_directory: PathLike,
    format: DocumentFormat | Literal["text"] | None,
    encoding: str | None,
    options: Mapping[str, Any],
) -> DirectoryResult:
    """Translate the supported files below `input_directory`, and log a summary."""
    check_directories(input_directory, output_directory)
    run = _DirectoryRun(translator, Path(input_directory), Path(output_directory), options)
    run.translate_files(format, encoding)
    _log_summary(run.result)
    return run.result


def check_directories(input_directory: PathLike, output_directory: PathLike) -> None:
    """Raise `TulkurError` unless the input is a directory, and the output is or can be one."""
    if not Path(input_directory).is_dir():
        raise TulkurError(f"{input_directory} is not a directory")
    output = Path(output_directory)
    if str(output_directory) == "-" or (output.exists() and not output.is_dir()):
        raise TulkurError(
            f"the input {input_directory} is a directory, so the output must be one too; "
            f"got {'standard output' if str(output_directory) == '-' else output}"
        )


class _DirectoryRun:
    def __init__(
        self,
        translator: Translator,
        input_directory: Path,
        output_directory: Path,
        options: Mapping[str, Any],
    ) -> None:
        self.result = DirectoryResult()
        self._translator = translator
        self._input_directory = input_directory
        self._output_directory = output_directory
        self._settings, self._decoding_options = split_document_options(translator, options)
        self._settings_digest = compute_settings_digest(
            translator, self._settings, self._decoding_options
        )
        self._model_files = translator.list_input_files()
        _, target_language = translator.languages
        self._manifest = DirectoryManifest(get_manifest_path(output_directory, target_language))
        self._foreign_outputs = list_outputs_of_other_languages(output_directory, target_language)

    def translate_files(
        self, format: DocumentFormat | Literal["text"] | None, encoding: str | None
    ) -> None:
        """Translate the files in groups, and record each outcome in `result`."""
        plan = plan_directory(
            self._input_directory.resolve(),
            self._output_directory.resolve(),
            format,
            self._translator.languages,
            {path.resolve() for path in self._model_files},
        )
        self.result.skipped |= {str(path): reason for path, reason in plan.skipped.items()}
        self.result.failed |= {str(path): message for path, message in plan.failed.items()}
        jobs: list[_Job] = []
        lines: dict[str, None] = {}
        byte_count = 0
        for file in plan.files:
            with self._record_errors(file):
                if job := self._prepare_job(file, encoding):
                    jobs.append(job)
                    lines |= dict.fromkeys(job.document.lines)
                    byte_count += len(job.document.text)
            is_full = len(lines) >= MAX_GROUP_LINES or byte_count >= MAX_GROUP_BYTES
            if jobs and (is_full or file is plan.files[-1]):
                self._translate_group(jobs, list(lines))
                jobs = []
                lines = {}
                byte_count = 0

    @contextmanager
    def _record_errors(self, file: PlannedFile) -> Iterator[None]:
        """Record an error in the block as the outcome of `file`, and continue."""
        name = str(file.input_path)
        try:
            yield
        except UnsupportedFormatError:
            self.result.skipped[name] = UNSUPPORTED
        except (TulkurError, OSError) as error:
            message = error.message if isinstance(error, TulkurError) else str(error)
            self.result.failed[name] = message if name in message else f"{name}: {message}"

    def _prepare_job(self, file: PlannedFile, encoding: str | None) -> _Job | None:
        """Parse `file`, unless its output is to stay. Then records the reason in `result`."""
        name = str(file.input_path)
        input_path = self._input_directory / file.input_path
        output_path = self._output_directory / file.output_path
        self._check_output_path(file)
        data = read_document_bytes(input_path)
        input_digest = hash_bytes(f"{file.format} {encoding}\n".encode() + data)
        existing_digest = _hash_output(output_path)
        record = self._manifest.get_record(str(file.output_path), existing_digest)
        has_same_settings = record is not None and record.settings_digest == self._settings_digest
        is_current = has_same_settings and record and record.input_digest == input_digest
        is_as_written = record is not None and record.output_digest == existing_digest
        is_generated = is_as_written and record and not record.is_edited
        is_mergeable = file.format in MERGED_FORMATS
        history = OutputHistory(is_edited=existing_digest is not None and not is_generated)
        if existing_digest and not self._settings.retranslate:
            # An edit to a catalog or resource file may have removed a message.
            if is_current and (is_as_written or not is_mergeable):
                self.result.unchanged.append(name)
                return None
            if history.is_edited and not is_mergeable:
                self.result.kept.append(name)
                return None
        for unit_id, unit in record.units.items() if record else ():
            is_stale = unit.output_digest and not has_same_settings
            history.previous_units[unit_id] = unit._replace(source_digest="") if is_stale else unit
        document, output_encoding = parse_file(
            data,
            input_path,
            output_path if history.is_edited or has_same_settings else None,
            file.format,
            encoding,
            self._translator.languages,
            self._settings,
            history,
        )
        # A copy of colors.xml in values-de/ would override the original and its variants.
        if file.format in RESOURCE_FORMATS and not document.lines and not existing_digest:
            self.result.skipped[name] = NO_TEXT
            return None
        previous_record = record if existing_digest else None
        return _Job(
            file, document, output_encoding, history, input_digest, existing_digest, previous_record
        )

    def _check_output_path(self, file: PlannedFile) -> None:
        output_path = self._output_directory / file.output_path
        if output_path.resolve() != self._output_directory.resolve() / file.output_path:
            raise TulkurError(f"cannot write {output_path}: its path has a symbolic link")
        if output_path.exists() and not output_path.is_file():
            raise TulkurError(f"cannot write {output_path}: it is not a regular file")
        language = self._foreign_outputs.get(str(file.output_path))
        if language and output_path.exists() and file.format != "xcstrings":
            raise TulkurError(
                f"{output_path} is the translation into {language}; "
                "choose another output directory for each language"
            )
        input_path = self._input_directory / file.input_path
        check_output_paths([output_path], [input_path, *self._model_files])

    def _translate_group(self, jobs: list[_Job], lines: list[str]) -> None:
        """Translate the distinct `lines` of `jobs`, and write their outputs and the manifest."""
        self._output_directory.mkdir(parents=True, exist_ok=True)
        with self._translator.open_resumable(self._manifest.path) as translator:
            results = translate_lines(translator, lines, self._decoding_options)
        translations = dict(zip(lines, results, strict=True))
        outputs = []
        for job in jobs:
            with self._record_errors(job.file):
                result = job.document.apply([translations[line] for line in job.document.lines])
                data = encode_document(result.text, job.file.format, job.output_encoding)
                record = OutputRecord(
                    input_digest=job.input_digest,
                    settings_digest=self._settings_digest,
                    output_digest=hash_bytes(data),
                    is_edited=job.history.is_edited and job.file.format in MERGED_FORMATS,
                    units=job.history.units,
                )
                records = [job.previous_record, record] if job.previous_record else [record]
                self._manifest.records[str(job.file.output_path)] = records
                outputs.append((job, result, data, record))
        self._manifest.save()
        for job, result, data, record in outputs:
            name = str(job.file.output_path)
            self._manifest.records[name].pop()
            with self._record_errors(job.file):
                self._write_output(job, data, record)
                self._manifest.records[name] = [record]
                self._record_translation(job.file, result)
        self._manifest.save()

    def _write_output(self, job: _Job, data: bytes, record: OutputRecord) -> None:
        output_path = self._output_directory / job.file.output_path
        if _hash_output(output_path) != job.existing_digest:
            raise TulkurError(f"{output_path} changed during the run, and was not replaced")
        if record.output_digest != job.existing_digest:
            output_path.parent.mkdir(parents=True, exist_ok=True)
            with write_bytes(output_path) as output_file:
                output_file.write(data)

    def _record_translation(self, file: PlannedFile, result: DocumentTranslation[Any]) -> None:
        name = str(file.input_path)
        self.result.translated[name] = str(file.output_path)
        self.result.flagged_units += [(name, *unit) for unit in result.flagged_units]
        totals = self.result.statistics
        for counter in fields(totals):
            count = getattr(totals, counter.name) + getattr(result.statistics, counter.name)
            setattr(totals, counter.name, count)


def _hash_output(path: Path) -> str | None:
    return hash_bytes(read_document_bytes(path)) if path.is_file() else None


def _log_summary(result: DirectoryResult) -> None:
    for name, source, flags in result.flagged_units[:MAX_WARNINGS]:
        log.warning("%s: %r: %s", name, source[:MAX_QUOTED_LENGTH], describe_flags(flags))
    for reason, count in Counter(result.skipped.values()).items():
        names = sorted(name for name in result.skipped if result.skipped[name] == reason)
        listed_names = ", ".join(names[:MAX_LISTED_PATHS])
        if count > MAX_LISTED_PATHS:
            listed_names += f" and {count - MAX_LISTED_PATHS} more"
        log.info("skipped (%s): %s", reason, listed_names)
    for name in result.kept:
        log.warning(
            "%s: its output was edited or written by someone else, and is kept; "
            "delete it or give --retranslate",
            name,
        )
    for message in result.failed.values():
        log.error("%s", message)
    if result.translated:
        log.info("units: %s", result.statistics.describe())
    is_complete = (result.translated or result.unchanged) and not (result.failed or result.kept)
    log.log(logging.INFO if is_complete else logging.WARNING, "%s", result.describe())
