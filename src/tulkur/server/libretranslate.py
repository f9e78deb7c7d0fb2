"""LibreTranslate's protocol. Each field that its server reads is applied or refused."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from tulkur.formats.document import BINARY_FORMATS, Document
from tulkur.server import translations
from tulkur.server.detection import Detection, detect_language
from tulkur.server.registry import ModelRegistry
from tulkur.server.sentences import translate_sentences
from tulkur.server.service import LanguageCode, Service, call_by_size, get_display_name
from tulkur.server.translations import RequestGlossary, describe_quality, drop_undetermined
from tulkur.text.languages import Language
from tulkur.text.settings import DocumentFormat, DocumentSettings
from tulkur.translation.results import Translation

MAX_ALTERNATIVES = 10
FRONTEND_TIMEOUT_MILLISECONDS = 250  # how long a client waits after a keystroke
LANGUAGE_ALIASES = {"pb": "pt-BR", "zt": "zh-Hant"}  # Argos Translate's codes
# The value of each quality field for a text that lacks it, when another text of the request has it.
QUALITY_DEFAULTS: dict[str, Any] = {
    "confidence": 1.0,
    "truncated": False,
    "flags": (),
    "origin": "model",
    "matchRate": None,
    "matches": (),
}


class LanguagePairRequest(BaseModel):
    """The fields that select a model."""

    model_config = ConfigDict(use_attribute_docstrings=True)
    source: LanguageCode
    """A language code, or auto."""
    target: LanguageCode
    api_key: str | None = None

    @field_validator("source", "target")
    @classmethod
    def _resolve_alias(cls, code: str) -> str:
        return LANGUAGE_ALIASES.get(code.lower(), code.lower())


class DetectRequest(BaseModel):
    """The fields of LibreTranslate's /detect."""

    model_config = ConfigDict(use_attribute_docstrings=True)
    q: str | Annotated[list[str], Field(fail_fast=True)]
    """A text, or several."""
    api_key: str | None = None

    @property
    def texts(self) -> list[str]:
        return [self.q] if isinstance(self.q, str) else self.q


class TranslateRequest(LanguagePairRequest, DetectRequest):
    """The fields of LibreTranslate's /translate."""

    format: Literal["text", "", None] | DocumentFormat = "text"
    """Any but text and html is Tulkur's extension. Binary formats require /translate_file."""
    alternatives: Annotated[int, Field(le=MAX_ALTERNATIVES)] = 0
    """Maximum number of further translations of each text. Documents get none."""
    glossary: RequestGlossary = None
    """Source terms with their required translations. In a form, a JSON object."""
    alignment: bool = False
    """Tulkur's extension: also return links between the indices of source and target words."""
    sentences: bool = False
    """Tulkur's extension: return the alternatives, links and flags of each sentence."""

    @model_validator(mode="after")
    def _validate_format(self) -> Self:
        if self.format in BINARY_FORMATS:
            raise ValueError(f"format={self.format} is binary; post the file to /translate_file")
        for name in ("alignment", "sentences"):
            if getattr(self, name) and self.document_format:
                raise ValueError(f"{name} requires format=text, got format={self.format}")
        return self

    @property
    def document_format(self) -> DocumentFormat | None:
        return self.format if self.format and self.format != "text" else None

    def parse_document(self, text: str, source: str | None, target: str | None) -> Document[str]:
        """Parse one of the texts, which requires a `document_format`."""
        assert self.document_format
        return Document(text, self.document_format, source, target, DocumentSettings())

    def get_decoding_options(self) -> dict[str, Any]:
        """Return the decoding options that differ from the model's defaults."""
        options: dict[str, Any] = {"alignment": True} if self.alignment else {}
        if self.alternatives > 0 and not self.document_format:
            options["alternatives"] = self.alternatives
        return options


class SuggestRequest(LanguagePairRequest):
    """The fields of LibreTranslate's /suggest."""

    q: str
    """The source text."""
    s: str
    """Its corrected translation."""


def list_languages(models: ModelRegistry) -> list[dict[str, Any]]:
    """Return the response of /languages: each language with its target languages."""
    targets_by_source: dict[Language, list[Language]] = {
        language: [] for language in models.translation_languages
    }
    for direction in models.directions:
        targets_by_source[direction.source].append(direction.target)
    return [
        _describe_language(language) | {"targets": targets}
        for language, targets in targets_by_source.items()
    ]


def describe_frontend_settings(service: Service, suffixes: list[str]) -> dict[str, Any]:
    """Return the response of /frontend/settings: limits, defaults and supported features."""
    direction = service.models.find_direction(None, None)  # None if all models are correctors
    takes_files = direction is not None and service.settings.max_file_bytes > 0
    has_api_key = bool(service.settings.api_key)
    return {
        "charLimit": service.settings.max_characters,
        "frontendTimeout": FRONTEND_TIMEOUT_MILLISECONDS,
        "apiKeys": has_api_key,
        "keyRequired": has_api_key,
        "suggestions": service.settings.post_edits is not None,
        "filesTranslation": takes_files,
        "supportedFilesFormat": suffixes if takes_files else [],
        "fileSizeLimit": service.settings.max_file_bytes,
        "language": direction
        and {
            "source": _describe_language(direction.source),
            "target": _describe_language(direction.target),
        },
    }


async def detect_texts(service: Service, request: DetectRequest) -> list[dict[str, Any]]:
    """Return the response of /detect: one language for all texts of `request`."""
    candidates = drop_undetermined(
        [*service.models.translation_languages, *service.models.correctors]
    )
    with service.reserve_capacity(request.texts):
        detection = await asyncio.to_thread(detect_language, " ".join(request.texts), candidates)
    return [_describe_detection(detection)]


async def add_suggestion(service: Service, request: SuggestRequest) -> None:
    """Append the pair of `request` to the file of --post-edits."""

    def add_post_edit() -> None:
        source = request.source
        if source == "auto":
            source, _ = translations.detect_source(service.models, [request.q], request.target)
        direction = service.models.get_direction(source, request.target)
        direction.translator.add_post_edit(request.q, request.s)

    with service.reserve_capacity([request.q, request.s]):
        await asyncio.to_thread(add_post_edit)


async def translate_texts(service: Service, request: TranslateRequest) -> dict[str, Any]:
    """Return the response of /translate for the text, texts or documents of `request`."""
    models = service.models
    texts = request.texts
    source = request.source
    parse = request.parse_document if request.document_format else None
    options = request.get_decoding_options()
    columns: dict[str, list[Any]] = {}  # each response field, with a value for each text
    with service.reserve_capacity(texts):
        if source == "auto":
            detection = await asyncio.to_thread(
                translations.detect_source, models, texts, request.target, parse
            )
            source = detection.language
            columns["detectedLanguage"] = [_describe_detection(detection)] * len(texts)
        direction = translations.select_direction(models, source, request.target)
        if request.sentences:
            results = await translate_sentences(direction, texts, request.glossary, **options)
            best_translations = [result.translation for result in results]
            columns["sentences"] = [result.sentences for result in results]
        else:
            n_best_lists = await translations.translate_texts(
                direction, texts, request.glossary, parse, **options
            )
            best_translations = [n_best[0] for n_best in n_best_lists]
            columns |= await call_by_size(len(texts), _build_n_best_columns, request, n_best_lists)
    columns = await call_by_size(len(texts), _build_best_columns, best_translations) | columns
    if isinstance(request.q, str):
        return {name: values[0] for name, values in columns.items()}
    return columns


def _build_best_columns(best_translations: list[Translation]) -> dict[str, list[Any]]:
    """Return the translated texts, and each quality field that any of them has."""
    columns: dict[str, list[Any]] = {"translatedText": [best.text for best in best_translations]}
    rows = list(map(describe_quality, best_translations))
    for name, default in QUALITY_DEFAULTS.items():
        if any(name in row for row in rows):
            columns[name] = [row.get(name, default) for row in rows]
    return columns


def _build_n_best_columns(
    request: TranslateRequest, n_best_lists: list[list[Translation]]
) -> dict[str, list[Any]]:
    """Return the alternatives and the links, if `request` asks for them."""
    columns: dict[str, list[Any]] = {}
    if request.alternatives > 0:
        alternatives = list(map(_select_alternatives, n_best_lists))
        columns["alternatives"] = [list(flags_by_text) for flags_by_text in alternatives]
        alternative_flags = [list(flags_by_text.values()) for flags_by_text in alternatives]
        if any(map(any, alternative_flags)):
            columns["alternativeFlags"] = alternative_flags
    if request.alignment:
        columns["links"] = [best.links or () for best, *_ in n_best_lists]
    return columns


def _select_alternatives(n_best: Sequence[Translation]) -> dict[str, tuple[str, ...]]:
    """Return the flags of each distinct text other than the best."""
    best, *others = n_best
    return {other.text: other.flags for other in others if other.text != best.text}


def _describe_language(language: Language) -> dict[str, Any]:
    return {"code": language, "name": get_display_name(language)}


def _describe_detection(detection: Detection) -> dict[str, Any]:
    return {"confidence": round(100 * detection.confidence, 1), "language": detection.language}
