"""LibreTranslate's file translation: an upload, and the download of its result."""

import asyncio
import re
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import Request, Response
from pydantic import Field, InstanceOf, WithJsonSchema
from starlette.exceptions import HTTPException

from tulkur.errors import TulkurError
from tulkur.formats.document import (
    SUFFIXES,
    Document,
    DocumentTranslation,
    detect_format,
    encode_document,
)
from tulkur.server.file_store import LIFETIME_SECONDS, StoreFullError
from tulkur.server.libretranslate import LanguagePairRequest
from tulkur.server.service import Service, Upload
from tulkur.server.settings import ServerSettings
from tulkur.server.translations import RequestGlossary, detect_source
from tulkur.settings import Fraction
from tulkur.text.settings import DocumentFormat, DocumentSettings
from tulkur.translation.documents import parse_file
from tulkur.translation.results import Translation

UPLOAD_PATH = "/translate_file"
DOWNLOAD_PATH = "/download_file"
MAX_STEM_LENGTH = 80
MAX_FLAGGED_UNITS = 100
# Python also has codecs that are no character sets, and punycode takes quadratic time.
_ENCODING_PATTERN = r"(?i)^((utf|cp|windows|iso|latin|mac|koi8|shift|euc|gb|big5|tis)[0-9a-z_-]*)?$"
_UNSAFE_CHARACTERS = re.compile(r"[^\w ()+,.@-]")


class FileRequest(LanguagePairRequest):
    """The fields of LibreTranslate's /translate_file."""

    file: Annotated[InstanceOf[Upload], WithJsonSchema({"type": "string", "format": "binary"})]
    """The suffix of its name gives its format."""
    glossary: RequestGlossary = None
    """Source terms with their required translations, as a JSON object."""
    encoding: Annotated[str, Field(max_length=40, pattern=_ENCODING_PATTERN)] = ""
    """Tulkur's extension: the encoding of a file that is not UTF-8 and declares none."""
    review: bool = False
    """Tulkur's extension: in PO and XLIFF files, mark each new translation for review."""
    review_below: Fraction | None = None
    """Tulkur's extension: flag the new translations whose confidence is below this value."""
    retranslate: bool = False
    """Tulkur's extension: in PO and XLIFF files, also replace existing translations."""


def list_suffixes() -> list[str]:
    """Return the suffixes of the files that can be translated."""
    suffixes = (suffix for suffixes in SUFFIXES.values() for suffix in suffixes.split())
    return [".txt", *suffixes, ".arb"]


def build_file_size_error(settings: ServerSettings) -> HTTPException:
    """Return HTTP 413 for a file that exceeds --max-file-mb."""
    return HTTPException(413, f"the file is over {settings.max_file_mb:g} MB; see --max-file-mb")


async def translate_upload(service: Service, request: FileRequest, base_url: str) -> dict[str, Any]:
    """Store the translated file, and return its URL under `base_url` with the unit counts."""
    models = service.models
    data = request.file.data
    if len(data) > service.settings.max_file_bytes:
        raise build_file_size_error(service.settings)
    path = _sanitize_filename(request.file.filename)
    settings = DocumentSettings(**request.model_dump(include=set(DocumentSettings.model_fields)))
    format: DocumentFormat | Literal["lines"] = detect_format(path.name, data) or "lines"

    def parse_upload(source: str | None, target: str | None) -> tuple[Document[Any], str]:
        encoding = request.encoding or None
        return parse_file(data, path.name, None, format, encoding, (source, target), settings)

    def detect_file_language() -> str:
        document, _ = parse_upload(None, request.target)
        return detect_source(models, document.lines, request.target).language

    def store_result(translations: Sequence[Translation]) -> dict[str, Any]:
        result = document.apply(translations)
        output = encode_document(result.text, format, output_encoding)
        filename = _format_output_name(path, direction.target)
        try:
            download_name = service.file_store.add_file(filename, output)
        except StoreFullError:
            reason = "too many translated files are waiting for download; try again"
            raise HTTPException(429, reason, {"Retry-After": "60"}) from None
        url = f"{base_url}{DOWNLOAD_PATH}/{quote(download_name)}"
        return {"translatedFileUrl": url} | _describe_result(result, translations)

    run_in_thread = partial(asyncio.get_running_loop().run_in_executor, service.file_executor)
    # The length of the text is unknown until the file is parsed, so assume the maximum.
    with service.reserve_queue(min(len(data), service.settings.max_characters)):
        source = request.source
        if source == "auto":
            source = await run_in_thread(detect_file_language)
        direction = models.get_direction(source, request.target)
        document, output_encoding = await run_in_thread(
            lambda: parse_upload(*direction.translator.languages)
        )
    with service.reserve_capacity(document.lines):
        n_best_lists = await direction.translate(document.lines, request.glossary)
        return await run_in_thread(store_result, [best for best, *_ in n_best_lists])


def get_base_url(request: Request) -> str:
    """Return the server's address as the client sees it, also through an HTTPS proxy."""
    is_https = request.headers.get("x-forwarded-proto") == "https"
    return f"{'https' if is_https else 'http'}://{request.url.netloc}"


def build_download_response(service: Service, download_name: str) -> Response:
    """Return a stored file as an attachment, which a browser never renders."""
    data = service.file_store.read_file(download_name)
    if data is None:
        raise HTTPException(404, f"no such file; a translation is kept for {LIFETIME_SECONDS} s")
    filename = download_name.partition(".")[2]
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(filename)}",
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    return Response(data, 200, headers, "application/octet-stream")


def _sanitize_filename(filename: str) -> PurePosixPath:
    name = filename.replace("\\", "/").rpartition("/")[2]
    path = PurePosixPath(_UNSAFE_CHARACTERS.sub("_", name))
    if path.suffix.lower() not in list_suffixes():
        raise TulkurError(
            f"file: the suffix {path.suffix[:20]!r} names no supported format; "
            f"expected one of {' '.join(list_suffixes())}"
        )
    return PurePosixPath(path.stem[:MAX_STEM_LENGTH] + path.suffix)


def _format_output_name(path: PurePosixPath, target: str) -> str:
    suffix = ".po" if path.suffix.lower() == ".pot" else path.suffix
    return f"{path.stem}.{target}{suffix}"


def _describe_result(
    result: DocumentTranslation[Any], translations: Sequence[Translation]
) -> dict[str, Any]:
    statistics = result.statistics
    origins = [translation.origin for translation in translations]
    return {
        "statistics": {
            "translated": statistics.translated,
            "kept": statistics.kept,
            "skipped": statistics.skipped,
            "flagged": statistics.flagged,
            "exactMatches": origins.count("memory"),
            "fuzzyMatches": origins.count("fuzzy"),
        },
        "flaggedUnits": [
            {"source": source, "flags": flags}
            for source, flags in result.flagged_units[:MAX_FLAGGED_UNITS]
        ],
    }
