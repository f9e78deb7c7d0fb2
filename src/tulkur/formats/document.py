"""Detects a document's format, decodes it, and runs that format's `rewrite`."""

import codecs
import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, Literal, NamedTuple, Protocol, get_args

from tulkur.errors import TulkurError, UnsupportedFormatError
from tulkur.formats.corpus import get_format_suffix
from tulkur.formats.inline_markup import (
    DocumentContext,
    DocumentStatistics,
    LineTranslation,
    MemoryEntry,
)
from tulkur.formats.output_history import OutputHistory
from tulkur.formats.resources.escapes import escape_utf16
from tulkur.text.languages import Language
from tulkur.text.settings import DocumentFormat, DocumentSettings
from tulkur.utils.lines import (
    PathLike,
    find_marked_encoding,
    get_display_name,
    is_stream,
    open_bytes,
)

MAX_BYTES = 100_000_000
SUFFIXES: dict[DocumentFormat, str] = {
    "html": ".html .htm .xhtml",
    "markdown": ".md .markdown",
    "subtitles": ".srt .vtt",
    "po": ".po .pot",
    "xliff": ".xliff .xlf .sdlxliff .mqxliff .mxliff",
    "docx": ".docx .docm .dotx .dotm",
    "pptx": ".pptx .pptm .potx .potm .ppsx .ppsm",
    "json": ".json .jsonc",
    "yaml": ".yaml .yml",
    "android": ".xml",
    "properties": ".properties",
    "strings": ".strings",
    "stringsdict": ".stringsdict",
    "xcstrings": ".xcstrings",
}
CATALOG_FORMATS = ("po", "xliff")
"""The formats that hold both a source and its translation."""
RESOURCE_FORMATS = ("json", "yaml", "android", "properties", "strings", "stringsdict")
"""The formats that map keys to the messages of one language."""
MERGED_FORMATS = (*CATALOG_FORMATS, *RESOURCE_FORMATS, "xcstrings")
"""The formats whose existing output file contributes its translations."""
BINARY_FORMATS: tuple[DocumentFormat, ...] = ("docx", "pptx")
"""The formats whose `rewrite` takes and returns bytes."""
UNSUPPORTED_SUFFIXES = {
    "JSON Lines": ".jsonl",
    "JSON5": ".json5",
    "Jupyter": ".ipynb",
    "TOML or INI": ".toml .ini",
    "XML": ".resx .resw .svg .dita .tmx .tbx .plist .ttml",
    "Fluent": ".ftl",
    "CSV": ".csv",
    "reStructuredText": ".rst",
    "AsciiDoc": ".adoc",
    "LaTeX": ".tex",
    "SubStation Alpha": ".ass .ssa",
    "XLSX": ".xlsx",
    "Office": ".xls .ods",
    "PDF": ".pdf",
    "EPUB": ".epub",
    "compiled gettext": ".gmo",
}
# Word, PowerPoint and LibreOffice convert these formats.
_CONVERTIBLE_SUFFIXES = {".docx": ".doc .rtf .odt", ".pptx": ".ppt .odp"}
# These suffixes are also codes of languages, which name plain text files, so the content decides.
_SIGNATURES = {".ts": b"<?xml", ".arb": b"{"}
_SIGNATURE_BYTES = 100
_XML_FORMATS = ("xliff", "android", "stringsdict")
_INTERNAL_FORMATS = ("messages", "lines")
_XML_ENCODING = re.compile(rb"""<\?xml[^>]{0,200}?encoding=["']([\w-]+)""")


def detect_format(path: PathLike, data: bytes | None = None) -> DocumentFormat | None:
    """Return the document format that the suffix of `path` names, or None for plain lines.

    If `data` is the file's content, `path` is never opened.

    Raises:
        UnsupportedFormatError: If it names a format whose syntax translation would damage.
    """
    suffix = get_format_suffix(path)
    for format, suffixes in SUFFIXES.items():
        if suffix in suffixes.split():
            return format
    for new_suffix, suffixes in _CONVERTIBLE_SUFFIXES.items():
        if suffix in suffixes.split():
            raise UnsupportedFormatError(
                f"{path}: {suffix} files are not supported; save it as {new_suffix}"
            )
    names = [name for name, suffixes in UNSUPPORTED_SUFFIXES.items() if suffix in suffixes.split()]
    if suffix in _SIGNATURES and _starts_with(path, data, _SIGNATURES[suffix]):
        if suffix == ".arb":
            return "json"
        names.append("Qt Linguist")
    if names:
        raise UnsupportedFormatError(
            f"{path}: {names[0]} files are not supported, and translating one as text would damage "
            "its syntax. Convert it to XLIFF or PO, or give --format text to translate each line."
        )
    return None


def _starts_with(path: PathLike, data: bytes | None, signature: bytes) -> bool:
    if data is None:
        if is_stream(path):
            return False
        with open_bytes(path) as file:
            data = file.read(_SIGNATURE_BYTES)
    text = data[:_SIGNATURE_BYTES].decode(find_marked_encoding(data) or "utf-8", "replace")
    return text.removeprefix("\ufeff").lstrip().encode().startswith(signature)


def read_document_bytes(path: PathLike) -> bytes:
    """Return the decompressed content of a file, which may have up to `MAX_BYTES`."""
    with open_bytes(path) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise TulkurError(f"{get_display_name(path)} is over {MAX_BYTES // 10**6} MB; split it")
    return data


def read_document(path: PathLike, format: DocumentFormat, encoding: str | None) -> str:
    """Return the text of a file whose format is not binary."""
    text, _ = decode_text(read_document_bytes(path), format, encoding, path)
    return text


def decode_document(
    data: bytes, format: str, encoding: str | None, path: PathLike
) -> tuple[str | bytes, str]:
    """Return the content for a `Document`, and its encoding. `path` appears in errors."""
    if format in BINARY_FORMATS:
        return data, ""
    return decode_text(data, format, encoding, path)


def encode_document(content: str | bytes, format: str, input_encoding: str) -> bytes:
    """Return the output file for the translated `content`.

    It is UTF-8, except that .properties and .strings files keep an `input_encoding` that their
    applications may rely on: UTF-16, or ISO 8859-1 for .properties.
    """
    if isinstance(content, bytes):
        return content
    codec = codecs.lookup(input_encoding).name
    if format == "properties" and codec in ("iso8859-1", "cp1252"):
        return content.encode(codec, "tulkur.escape")
    if format in ("properties", "strings") and codec.startswith("utf-16"):
        return content.encode(codec, "replace")
    return content.encode("utf-8", "replace")


def _escape_unencodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return escape_utf16(error.object[error.start : error.end]), error.end


codecs.register_error("tulkur.escape", _escape_unencodable)


def decode_text(data: bytes, format: str, encoding: str | None, path: PathLike) -> tuple[str, str]:
    """Decode by the byte-order mark, `encoding` or the declaration. Also returns the encoding."""
    if data.startswith(codecs.BOM_UTF8):
        encoding = "utf-8"  # keeps the mark, for the output
    else:
        encoding = find_marked_encoding(data) or encoding or _find_declared_encoding(data, format)
    try:
        text = data.decode(encoding or "utf-8")
        if "\0" in text[:4]:  # UTF-16 without a byte-order mark
            raise UnicodeDecodeError("", b"", 0, 0, "")
    except LookupError:
        raise TulkurError(f"the encoding {encoding} is unknown; try --encoding cp1252") from None
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise TulkurError(
            f"{get_display_name(path)}, line {line_number}: not valid {encoding or 'utf-8'}. "
            "Name the file's encoding with --encoding, such as utf-16 or cp1252."
        ) from None
    return text, encoding or "utf-8"


def _find_declared_encoding(data: bytes, format: str) -> str | None:
    if format == "html":
        from tulkur.formats.html import detect_encoding

        return detect_encoding(data)
    if format == "po":
        from tulkur.formats.po_parser import find_charset

        return find_charset(data)
    if format == "properties":  # the rule of Java's PropertyResourceBundle
        return "utf-8" if data.decode("utf-8", "ignore").encode() == data else "iso8859-1"
    declaration = _XML_ENCODING.match(data) if format in _XML_FORMATS else None
    if not declaration or declaration[1].lower().startswith(b"utf-16"):  # it reads as ASCII
        return None
    return declaration[1].decode()


class FlaggedText(Protocol):
    """A `Translation` or a `LineTranslation`."""

    @property
    def text(self) -> str: ...
    @property
    def flags(self) -> tuple[str, ...]: ...
    @property
    def origin(self) -> str: ...
    @property
    def confidence(self) -> float: ...
    @property
    def match_rate(self) -> int | None: ...
    @property
    def matches(self) -> Sequence[MemoryEntry]: ...


class DocumentTranslation[Content: (str, bytes)](NamedTuple):
    """A translated document, with its unit counts and review flags."""

    text: Content
    statistics: DocumentStatistics
    flagged_units: list[tuple[str, tuple[str, ...]]]
    """The source text and the flags of each unit that needs review."""


class Document[Content: (str, bytes)]:
    """A document's lines to translate, and the document with their translations.

    `text` is bytes for the `BINARY_FORMATS`. The format "messages" is one ICU or Fluent message,
    and "lines" is plain text. `apply` stores the records of the output in `output_history`.
    """

    def __init__(
        self,
        text: Content,
        format: DocumentFormat | Literal["messages", "lines"],
        source_language: str | None,
        target_language: str | None,
        settings: DocumentSettings,
        existing_output: str | None = None,
        output_history: OutputHistory | None = None,
    ) -> None:
        if format not in (*get_args(DocumentFormat), *_INTERNAL_FORMATS):
            formats = ", ".join(get_args(DocumentFormat))
            raise TulkurError(f"unknown document format {format!r}: expected one of {formats}")
        if isinstance(text, bytes) != (format in BINARY_FORMATS):
            expected_type = "bytes" if format in BINARY_FORMATS else "str"
            raise TulkurError(
                f"format {format!r} requires the document as {expected_type}, "
                f"got {type(text).__name__}"
            )
        self.text: Content = text
        self.format = format
        self.source_language = Language(source_language) if source_language else None
        self.target_language = Language(target_language) if target_language else None
        self.settings = settings
        self.existing_output = existing_output
        self.output_history = output_history
        lines: dict[str, str] = {}
        self._rewrite(lambda line: LineTranslation(lines.setdefault(line, line)))
        self.lines = list(lines)
        """Each distinct line to translate, with its markup as tags and placeholders."""

    def apply(self, translations: Sequence[FlaggedText]) -> DocumentTranslation[Content]:
        """Return the document with `translations`, which has one item for each of `lines`."""
        by_line = {
            line: LineTranslation(
                translation.text,
                translation.flags,
                translation.origin,
                translation.confidence,
                translation.match_rate,
                translation.matches,
            )
            for line, translation in zip(self.lines, translations, strict=True)
        }
        return self._rewrite(by_line.__getitem__)

    def _rewrite(
        self, translate_line: Callable[[str], LineTranslation]
    ) -> DocumentTranslation[Content]:
        context = DocumentContext(
            translate_line,
            self.source_language,
            self.target_language,
            existing_output=self.existing_output,
            output_history=self.output_history,
            **self.settings.model_dump(),
        )
        rewrite = _import_rewrite_function(self.format)
        if isinstance(self.text, bytes):
            text = rewrite(self.text, context)
        else:
            text = rewrite(self.text.removeprefix("\ufeff"), context)
            # A resource output is edited, so it decides. gettext cannot read past the mark.
            is_edited = self.format in RESOURCE_FORMATS and self.existing_output
            marked_text = self.existing_output if is_edited else self.text
            if str(marked_text).startswith("\ufeff") and self.format != "po":
                text = f"\ufeff{text}"
        return DocumentTranslation(text, context.statistics, context.flagged_lines)


def _import_rewrite_function(format: str) -> Callable[[Any, DocumentContext], Any]:
    if format in RESOURCE_FORMATS:
        return partial(import_module("tulkur.formats.resources.rewriter").rewrite, format=format)
    package = "tulkur.formats.resources" if format == "xcstrings" else "tulkur.formats"
    return import_module(f"{package}.{format}").rewrite
