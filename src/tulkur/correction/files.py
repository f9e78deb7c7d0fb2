"""Correcting a file or a stream into one of the output formats, with a summary of its edits."""

import logging
import sys
from collections import Counter, deque
from collections.abc import Iterator
from typing import Literal, get_args

from tulkur.correction.corrector import Corrector
from tulkur.correction.edit_types import summarize_edit_types
from tulkur.correction.edits import Correction, EditType
from tulkur.correction.output import format_correction
from tulkur.correction.settings import CorrectedFormat, Format
from tulkur.errors import TulkurError
from tulkur.formats.corpus import get_format_suffix
from tulkur.formats.document import SUFFIXES, decode_document, read_document_bytes
from tulkur.utils.lines import (
    BYTE_ORDER_MARK,
    STANDARD_STREAM,
    get_display_name,
    is_stream,
    read_lines,
    strip_newline,
    write_bytes,
    write_text,
)
from tulkur.utils.progress import track_progress

log = logging.getLogger(__name__)


def correct_file(
    corrector: Corrector,
    input_path: str,
    output_path: str,
    input_format: Literal["text"] | CorrectedFormat | None,
    output_format: Format,
    encoding: str,
) -> None:
    """Write the correction of `input_path` to `output_path`, and log the counts of its edits."""
    if not input_format:
        input_format = "text" if corrector.settings.tokenized else _detect_format(input_path)
    if input_format == "text":
        corrections = _correct_text(corrector, input_path, output_path, output_format, encoding)
    else:
        corrections = _correct_document(
            corrector, input_path, output_path, input_format, output_format, encoding
        )
    type_counts = Counter[EditType]()
    for correction in corrections:
        type_counts.update(edit.type for edit in correction.edits)
    log.info("%s", summarize_edit_types(type_counts))


def _detect_format(path: str) -> Literal["text"] | CorrectedFormat:
    suffix = get_format_suffix(path)
    formats = (name for name in get_args(CorrectedFormat) if suffix in SUFFIXES[name].split())
    return next(formats, "text")


def _is_terminal(output_path: str) -> bool:
    return output_path == STANDARD_STREAM and sys.stdout.isatty()


def _correct_text(
    corrector: Corrector, input_path: str, output_path: str, output_format: Format, encoding: str
) -> Iterator[Correction]:
    """Write and yield each line's correction. Text keeps its line endings and byte-order mark."""
    affixes: deque[tuple[str, str]] = deque()  # the byte-order mark and terminator of each line

    def iter_lines() -> Iterator[str]:
        for raw_line in read_lines(input_path, encoding, keep_ends=True):
            line = strip_newline(raw_line)
            prefix = BYTE_ORDER_MARK if raw_line.startswith(BYTE_ORDER_MARK) else ""
            terminator = raw_line[len(prefix) + len(line) :]
            affixes.append((prefix, terminator) if output_format == "text" else ("", "\n"))
            yield line

    use_color = _is_terminal(output_path)
    is_live = is_stream(input_path)
    with write_text(output_path) as file:
        corrections = corrector.stream_lines(iter_lines(), live=is_live)
        corrections = track_progress(corrections, "Correcting", output_path != STANDARD_STREAM)
        for line_number, correction in enumerate(corrections, 1):
            prefix, terminator = affixes.popleft()
            text = format_correction(correction, output_format, line_number, use_color)
            file.write(prefix + text + terminator)
            if is_live:
                file.flush()
            yield correction


def _correct_document(
    corrector: Corrector,
    input_path: str,
    output_path: str,
    input_format: CorrectedFormat,
    output_format: Format,
    encoding: str,
) -> Iterator[Correction]:
    """Write the corrected document or its edits, and yield its corrections."""
    explicit_encoding = None if encoding == "utf-8" else encoding  # HTML may declare another
    data = read_document_bytes(input_path)
    content, input_encoding = decode_document(data, input_format, explicit_encoding, input_path)
    if isinstance(content, bytes) and output_format == "text" and _is_terminal(output_path):
        raise TulkurError(
            f"a {input_format} file needs -o FILE, or --format diff to show its edits"
        )
    try:
        document = corrector.correct_document(content, input_format)
    except TulkurError as error:
        raise TulkurError(f"{get_display_name(input_path)}: {error.message}") from None
    if output_format == "text":
        with write_bytes(output_path) as binary_file:
            binary_file.write(_encode_content(document.content, input_encoding))
    else:
        with write_text(output_path) as file:
            for line_number, correction in enumerate(document.corrections, 1):
                text = format_correction(
                    correction, output_format, line_number, _is_terminal(output_path)
                )
                file.write(f"{text}\n")
    yield from document.corrections


def _encode_content(content: str | bytes, encoding: str) -> bytes:
    """Return the file in its input `encoding`, which an HTML page may declare."""
    return content if isinstance(content, bytes) else content.encode(encoding, "xmlcharrefreplace")
