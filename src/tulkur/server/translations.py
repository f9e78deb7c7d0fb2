"""What the translation protocols share: detection, documents, glossaries and quality fields."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Protocol

from pydantic import BeforeValidator, Field, StringConstraints
from pydantic_core import from_json

from tulkur.formats.document import DocumentTranslation
from tulkur.server.detection import Detection, detect_language
from tulkur.server.registry import UNDETERMINED, Direction, ModelRegistry
from tulkur.text.languages import Language
from tulkur.translation.results import Origin, Translation

MAX_GLOSSARY_SIZE = 200  # terms; this and the next are LibreTranslate's limits
MAX_TERM_LENGTH = 200
DEFAULT_LANGUAGE = "en"
CONFIDENCE_DIGITS = 2
_INLINE_CODE = re.compile(r"<[^<>]*>|\{[^{}]*\}")


def _parse_glossary(value: Any) -> Any:
    return from_json(value or "null") if isinstance(value, str) else value


Term = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TERM_LENGTH)
]
RequestGlossary = Annotated[
    Annotated[dict[Term, Term], Field(max_length=MAX_GLOSSARY_SIZE)] | None,
    BeforeValidator(_parse_glossary),
]
"""The terms of one request. A form or a query gives them as a JSON object."""


class ParsedText(Protocol):
    """A `Document` or a `Fragment`."""

    lines: list[str]

    def apply(self, translations: Sequence[Translation]) -> DocumentTranslation[Any]: ...


type ParseFn = Callable[[str, str | None, str | None], ParsedText]
"""Parses a text, given its source and target language."""


def drop_undetermined(languages: Sequence[Language]) -> list[Language]:
    """Return `languages` without `und`, or the default language if no other is left."""
    known_languages = [language for language in languages if language != UNDETERMINED]
    return known_languages or [Language(DEFAULT_LANGUAGE)]


def detect_source(
    models: ModelRegistry, texts: Sequence[str], target: str, parse: ParseFn | None = None
) -> Detection:
    """Detect one language for all `texts`, favoring those that a model translates to `target`."""
    models.get_direction(None, target)  # refuses a target that no model has
    if parse:
        texts = [line for text in texts for line in parse(text, None, None).lines]
    sources = drop_undetermined(models.list_sources(target))
    candidates = [*sources, Language(target), *models.translation_languages]
    return detect_language(_INLINE_CODE.sub(" ", " ".join(texts)), candidates, sources)


def select_direction(models: ModelRegistry, source: str, target: str) -> Direction | None:
    """Return the direction, or None if `source` is `target`, a language that no model rewrites.

    Raises:
        TulkurError: If no model translates from `source` to `target`.
    """
    if direction := models.find_direction(source, target):
        is_translated = direction.reads_any_language and Language(source).matches(direction.target)
        return None if is_translated else direction
    language = Language(target)
    if language.matches(source) and any(map(language.matches, models.translation_languages)):
        return None
    return models.get_direction(source, target)


async def translate_texts(
    direction: Direction | None,
    texts: Sequence[str],
    terms: Mapping[str, str] | None = None,
    parse: ParseFn | None = None,
    **options: Any,
) -> list[list[Translation]]:
    """Return each text's translations, best first. Without a `direction`, they are copies.

    With `parse`, each text is a document, and gets one translation. A remote model ignores the
    options `alternatives` and `alignment`.
    """
    if direction is None:
        return await asyncio.to_thread(lambda: [[_copy_as_translation(text)] for text in texts])
    if direction.engine.translator.is_remote:
        options.pop("alternatives", None)
        options.pop("alignment", None)
    if parse is None:
        return await direction.translate(texts, terms, **options)

    def render_documents() -> list[list[Translation]]:
        results = []
        best_translations = (translations[0] for translations in n_best_lists)
        for document in documents:
            translations = list(islice(best_translations, len(document.lines)))
            result = document.apply(translations)
            flags = [flag for _, flags in result.flagged_units for flag in flags]
            results.append([merge_translations(result.text, translations, flags)])
        return results

    documents = await asyncio.to_thread(
        lambda: [parse(text, *direction.translator.languages) for text in texts]
    )
    lines = [line for document in documents for line in document.lines]
    n_best_lists = await direction.translate(lines, terms, **options)
    return await asyncio.to_thread(render_documents)


def merge_translations(
    text: str, parts: Sequence[Translation], flags: Sequence[str]
) -> Translation:
    """Return `text` with the lowest confidence of its `parts`, and their mean match rate."""
    origins = {part.origin for part in parts} or {"model"}
    origin: Origin = "fuzzy" if len(origins) > 1 else origins.pop()
    match_rate = None
    if origin != "model":
        weighted_sum = sum((part.match_rate or 0) * len(part.text) for part in parts)
        match_rate = weighted_sum // max(1, sum(len(part.text) for part in parts))
    return Translation(
        text,
        score=0.0,
        log_probabilities=(),
        truncated=any(part.truncated for part in parts),
        flags=tuple(dict.fromkeys(flags)),
        confidence=min((part.confidence for part in parts), default=1.0),
        origin=origin,
        match_rate=match_rate,
        matches=tuple(match for part in parts for match in part.matches),
    )


def describe_quality(translation: Translation) -> dict[str, Any]:
    """Return the confidence as a response field, with any flags and any match of a memory."""
    fields: dict[str, Any] = {"confidence": round(translation.confidence, CONFIDENCE_DIGITS)}
    if translation.truncated:
        fields["truncated"] = True
    if translation.flags:
        fields["flags"] = translation.flags
    if translation.origin != "model":
        fields["origin"] = translation.origin
        fields["matchRate"] = translation.match_rate
        fields["matches"] = [
            {
                "source": match.source,
                "target": match.target,
                "matchRate": match.match_rate,
                "memory": Path(match.path).name,
            }
            for match in translation.matches
        ]
    return fields


def _copy_as_translation(text: str) -> Translation:
    links = tuple((index, index) for index in range(len(text.split())))
    return Translation(text, 0.0, (), False, links)
