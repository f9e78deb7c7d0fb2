"""Translates a document, or a file that holds one, with a `Translator`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tulkur.errors import TulkurError, UnsupportedFormatError
from tulkur.formats.document import (
    MERGED_FORMATS,
    RESOURCE_FORMATS,
    Document,
    DocumentTranslation,
    decode_document,
    decode_text,
    detect_format,
    encode_document,
    read_document_bytes,
)
from tulkur.formats.inline_markup import DocumentStatistics
from tulkur.formats.output_history import OutputHistory
from tulkur.settings import check_option_names
from tulkur.text.settings import DocumentFormat, DocumentSettings
from tulkur.translation.checks import describe_flags
from tulkur.translation.results import Translation
from tulkur.translation.settings import DecodingSettings
from tulkur.utils.lines import (
    PathLike,
    check_output_paths,
    get_display_name,
    is_stream,
    write_bytes,
)
from tulkur.utils.progress import track_progress

if TYPE_CHECKING:
    from tulkur.translation.translator import Translator

log = logging.getLogger(__name__)
MAX_WARNINGS = 10
MAX_QUOTED_LENGTH = 60


def translate_document[Content: (str, bytes)](
    translator: Translator, content: Content, format: DocumentFormat, options: Mapping[str, Any]
) -> Content:
    """Return the translation of `content`, and log its summary."""
    settings, decoding_options = split_document_options(translator, options)
    document = Document(content, format, *translator.languages, settings)
    result = document.apply(translate_lines(translator, document.lines, decoding_options))
    log_summary(result)
    return result.text


def translate_file(
    translator: Translator,
    input_path: PathLike,
    output_path: PathLike,
    format: DocumentFormat | None,
    encoding: str | None,
    options: Mapping[str, Any],
) -> DocumentStatistics:
    """Translate a file into `output_path`, log its summary, and return its unit counts."""
    settings, decoding_options = split_document_options(translator, options)
    check_output_paths([output_path], [input_path, *translator.list_input_files()])
    format = format or detect_format(input_path)
    if not format:
        raise TulkurError(f"the suffix of {input_path} names no document format; pass format")
    with translator.open_resumable(output_path) as translator, write_bytes(output_path) as file:
        data = read_document_bytes(input_path)
        existing_path = output_path if not is_stream(output_path) else None
        document, output_encoding = parse_file(
            data, input_path, existing_path, format, encoding, translator.languages, settings
        )
        result = document.apply(translate_lines(translator, document.lines, decoding_options))
        file.write(encode_document(result.text, format, output_encoding))
    log_summary(result)
    return result.statistics


def parse_file(
    data: bytes,
    input_path: PathLike,
    existing_path: PathLike | None,
    format: DocumentFormat | Literal["lines"],
    encoding: str | None,
    languages: tuple[str | None, str | None],
    settings: DocumentSettings,
    history: OutputHistory | None = None,
) -> tuple[Document[Any], str]:
    """Return the document in `data`, and the encoding to pass to `encode_document`.

    A file at `existing_path` is read and merged, if `format` allows that.
    """
    content, output_encoding = decode_document(data, format, encoding, input_path)
    existing_output = None
    if existing_path and format in MERGED_FORMATS and Path(existing_path).is_file():
        existing_data = read_document_bytes(existing_path)
        existing_output, existing_encoding = decode_text(existing_data, format, None, existing_path)
        if existing_output and format in RESOURCE_FORMATS:
            output_encoding = existing_encoding
    try:
        document: Document[Any] = Document(
            content, format, *languages, settings, existing_output, history
        )
    except TulkurError as error:
        is_unsupported = isinstance(error, UnsupportedFormatError)
        error_class = UnsupportedFormatError if is_unsupported else TulkurError
        raise error_class(f"{get_display_name(input_path)}: {error}") from None
    return document, output_encoding


def split_document_options(
    translator: Translator, options: Mapping[str, Any]
) -> tuple[DocumentSettings, dict[str, Any]]:
    """Return the document settings in `options`, and the remaining decoding options.

    Raises:
        TulkurError: If an option is unknown, or `translator` cannot translate documents.
    """
    check_option_names(options, DecodingSettings, DocumentSettings)
    reject_stream_options(options, "document translation")
    model = translator.engine.model
    if not translator.settings.protect:
        raise TulkurError("document translation cannot be used with --no-protect")
    if model.config.input_stream_count > 1:
        raise TulkurError(
            "document translation does not support multi-source or factored models "
            f"(sources={model.config.sources}, factors={len(model.factors)})"
        )
    names = DocumentSettings.model_fields
    settings = DocumentSettings(**{name: options[name] for name in options if name in names})
    return settings, {name: options[name] for name in options if name not in names}


def reject_stream_options(options: Mapping[str, Any], call_name: str) -> None:
    """Raise TulkurError for an option whose results a call that returns only text would drop."""
    for name in ("n_best", "alternatives", "word_scores", "alignment"):
        if options.get(name):
            raise TulkurError(
                f"{call_name} returns only the best text, so it cannot honor `{name}`; "
                "use Translator.stream"
            )


def translate_lines(
    translator: Translator, lines: list[str], decoding_options: Mapping[str, Any]
) -> list[Translation]:
    """Return the best translation of each of a document's `lines`."""
    results = translator.stream(lines, warn=False, **decoding_options)
    return [best for best, *_ in track_progress(results, "Translating", len(lines) > 100)]


def log_summary(result: DocumentTranslation[Any]) -> None:
    """Log the first flagged units of `result`, and its unit counts."""
    for source, flags in result.flagged_units[:MAX_WARNINGS]:
        log.warning("%r: %s", source[:MAX_QUOTED_LENGTH], describe_flags(flags))
    statistics = result.statistics
    summary = statistics.describe()
    if statistics.kept and not statistics.translated:
        summary += "; --retranslate replaces existing translations"
    needs_attention = statistics.flagged or statistics.dropped or not statistics.translated
    log.log(logging.WARNING if needs_attention else logging.INFO, "%s", summary)
