"""The request fields, examples and error codes of the OpenAPI description."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

JSON_MEDIA_TYPE = "application/json"
MULTIPART_MEDIA_TYPE = "multipart/form-data"
BODY_MEDIA_TYPES = (JSON_MEDIA_TYPE, "application/x-www-form-urlencoded", MULTIPART_MEDIA_TYPE)
ERROR_DESCRIPTIONS = {
    400: "A field is missing or invalid, a file does not parse, or no model has the languages.",
    403: "The API key is missing or wrong, the host name or the origin is not allowed, or the "
    "feature is disabled.",
    404: "The path does not exist, or the translated file has expired.",
    408: "The request body did not arrive in time.",
    413: "The text exceeds --max-characters, or the file exceeds --max-file-mb.",
    429: "The queue is full. Retry after the seconds in the header Retry-After.",
    502: "The remote model failed. The server's log has the reason.",
    503: "The server is shutting down, or has too many connections.",
}
TEXT_ERRORS = (400, 403, 408, 413, 429, 503)
TRANSLATION_ERRORS = (400, 403, 408, 413, 429, 502, 503)
SOURCE = "The house is small."
TARGET = "Das Haus ist klein."


class Example(NamedTuple):
    """One request of an endpoint with its response, and the endpoint's error codes."""

    fields: dict[str, Any]
    response: Any
    error_codes: Sequence[int] = (403,)
    media_type: str | None = JSON_MEDIA_TYPE  # of the request body; None for a query


EXAMPLES = {
    "/translate": Example(
        {"q": SOURCE, "source": "en", "target": "de"},
        {"translatedText": TARGET, "confidence": 0.93},
        TRANSLATION_ERRORS,
    ),
    "/detect": Example({"q": SOURCE}, [{"confidence": 100.0, "language": "en"}], TEXT_ERRORS),
    "/languages": Example({}, [{"code": "en", "name": "English", "targets": ["de"]}]),
    "/suggest": Example(
        {"q": SOURCE, "s": TARGET, "source": "en", "target": "de"}, {"success": True}, TEXT_ERRORS
    ),
    "/translate_file": Example(
        {"file": "@manual.md", "source": "en", "target": "de"},
        {
            "translatedFileUrl": "http://localhost:8080/download_file/TOKEN.manual.de.md",
            "statistics": {
                "translated": 12,
                "kept": 0,
                "skipped": 0,
                "flagged": 1,
                "exactMatches": 3,
                "fuzzyMatches": 2,
            },
            "flaggedUnits": [{"source": "It weighs 1,5 kg.", "flags": ["numbers"]}],
        },
        TRANSLATION_ERRORS,
        MULTIPART_MEDIA_TYPE,
    ),
    "/download_file/{filename}": Example({}, None, (403, 404)),
    "/v2/translate": Example(
        {"text": [SOURCE], "target_lang": "DE"},
        {"translations": [{"detected_source_language": "EN", "text": TARGET, "confidence": 0.93}]},
        TRANSLATION_ERRORS,
    ),
    "/v2/languages": Example(
        {"type": "target"},
        [{"language": "DE", "name": "German", "supports_formality": False}],
        (400, 403),
        None,
    ),
    "/v3/languages": Example(
        {"resource": "translate_text"},
        [{"lang": "en", "name": "English", "usable_as_source": True, "usable_as_target": False}],
        (400, 403),
        None,
    ),
    "/v2/usage": Example({}, {"character_count": 19, "character_limit": 10**12}),
    "/MtRestService/TranslateJson": Example(
        {"input": "Thanks", "srcLangCode": "en", "trgLangCode": "de"},
        {
            "translation": "Danke",
            "SegmentedSourceSentence": ["", "Thanks", ""],
            "SegmentedTranslation": ["Danke"],
            "SegmentedAlignmentSourceToTarget": {"0": [0], "1": [0], "2": [1], "3": [1]},
            "AlignmentString": "0-0 1-0",
            "confidence": 0.9,
        },
        TRANSLATION_ERRORS,
        None,
    ),
    "/MtRestService/ListSupportedLanguagePairs": Example({}, ["en-de"]),
    "/v2/check": Example(
        {"text": "She go home.", "language": "en"},
        {"matches": [{"offset": 4, "length": 2, "replacements": [{"value": "goes"}]}]},
        TEXT_ERRORS,
    ),
}


def describe_operation(path: str, *schemas: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI operation of the endpoint at `path`, which parses its own request.

    The request has the fields of one of `schemas`. Without any, it has those of its example.
    """
    example = EXAMPLES[path]
    responses: dict[str, Any] = {
        str(code): {"description": ERROR_DESCRIPTIONS[code]} for code in example.error_codes
    }
    if example.response is not None:
        responses["200"] = {"content": {JSON_MEDIA_TYPE: {"example": example.response}}}
    operation: dict[str, Any] = {"responses": responses}
    json_schemas = [schema.model_json_schema() for schema in schemas]
    if example.media_type is None:
        properties = {name: {"type": "string"} for name in example.fields}
        for json_schema in json_schemas:
            properties |= json_schema["properties"]
        operation["parameters"] = [
            {"name": name, "in": "query", "schema": schema}
            | ({"example": example.fields[name]} if name in example.fields else {})
            for name, schema in properties.items()
        ]
    elif schemas:
        media_types: Sequence[str] = BODY_MEDIA_TYPES
        if example.media_type == MULTIPART_MEDIA_TYPE:
            media_types = (MULTIPART_MEDIA_TYPE,)
        body = {"schema": {"oneOf": json_schemas}, "example": example.fields}
        operation["requestBody"] = {"content": dict.fromkeys(media_types, body)}
    return operation
