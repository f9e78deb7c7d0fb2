"""DeepL's protocol for text. Each field that its clients send is applied or refused."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tulkur.formats.document import Document
from tulkur.server.fragments import XmlRules, parse_xml_fragment
from tulkur.server.registry import ModelRegistry
from tulkur.server.service import (
    LanguageCode,
    Service,
    call_by_size,
    get_display_name,
    refuse_fields,
)
from tulkur.server.translations import (
    ParsedText,
    RequestGlossary,
    describe_quality,
    detect_source,
    select_direction,
    translate_texts,
)
from tulkur.text.languages import Language
from tulkur.text.settings import DocumentSettings
from tulkur.translation.results import Translation

LIST_FIELDS = ("text", "ignore_tags", "splitting_tags", "non_splitting_tags")
CHARACTER_LIMIT = 10**12  # what DeepL reports for an account without a limit
GLOSSARIES_UNSUPPORTED = (
    "stored glossaries are not supported; use --glossary, or the field glossary"
)
REFUSED_FIELDS = {
    "glossary_id": GLOSSARIES_UNSUPPORTED,
    "glossary_ids": GLOSSARIES_UNSUPPORTED,
    "translation_memory_id": "the server's --memory applies to every request",
    "style_id": "style rules are not supported",
    "style_profile_id": "style profiles are not supported",
    "custom_instructions": "instructions are not supported",
    "customizations": "stored customizations are not supported; use --glossary and --memory",
}
_UNTRANSLATED_HTML_ELEMENTS = frozenset(["code", "kbd", "samp", "script", "style", "var"])


def _split_tag_names(value: Any) -> Any:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(item, str) for item in values):
        return value
    return [name.strip() for item in values for name in item.split(",") if name.strip()]


TagNames = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_split_tag_names)]


class TranslateRequest(BaseModel):
    """The fields of DeepL's /v2/translate."""

    model_config = ConfigDict(use_attribute_docstrings=True)
    text: Annotated[list[str], Field(min_length=1, fail_fast=True)]
    """The texts. In a form, repeat the field."""
    target_lang: LanguageCode
    source_lang: LanguageCode | None = None
    """Default: one language is detected for all texts."""
    tag_handling: Literal["xml", "html"] | None = None
    ignore_tags: TagNames = []
    """Elements whose content is not translated."""
    splitting_tags: TagNames = []
    """Elements that always end a sentence."""
    non_splitting_tags: TagNames = []
    """Elements that never end a sentence."""
    outline_detection: bool = True
    """Whether an XML element without text beside it ends a sentence."""
    split_sentences: Literal["0", "1", "nonewlines"] = "1"
    """0 takes each line as one sentence. With nonewlines, a sentence continues on the next line."""
    formality: Literal["default", "prefer_more", "prefer_less"] = "default"
    """A preference has no effect. more and less are refused."""
    model_type: str | None = None
    """Has no effect, like context and preserve_formatting."""
    show_billed_characters: bool = False
    glossary: RequestGlossary = None
    """Tulkur's extension: source terms with their required translations."""
    auth_key: str | None = None
    """The API key, in place of the header Authorization: DeepL-Auth-Key KEY."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Refuse unsupported fields, and drop the empty ones that form clients send."""
        refuse_fields(fields, REFUSED_FIELDS)
        fields = {name: value for name, value in fields.items() if value not in ("", None)}
        if isinstance(fields.get("text"), str):
            fields["text"] = [fields["text"]]
        if isinstance(fields.get("split_sentences"), int):
            fields["split_sentences"] = str(int(fields["split_sentences"]))
        return fields

    @property
    def has_structure(self) -> bool:
        """Whether the texts are more than lines of plain text."""
        return bool(self.tag_handling) or self.split_sentences == "nonewlines"

    def parse_text(self, text: str, source: str | None, target: str | None) -> ParsedText:
        """Parse one of the texts as `tag_handling` and `split_sentences` prescribe."""
        if self.tag_handling is None:
            return Document(text, "paragraphs", source, target, DocumentSettings())
        has_tag_rules = self.ignore_tags or self.splitting_tags or self.non_splitting_tags
        if self.tag_handling == "html" and not has_tag_rules:
            return Document(text, "html", source, target, DocumentSettings())
        rules = XmlRules(
            ignored_names=frozenset(self.ignore_tags),
            splitting_names=frozenset(self.splitting_tags),
            non_splitting_names=frozenset(self.non_splitting_tags),
            detects_outline=self.outline_detection,
            joins_lines=self.split_sentences != "1",
        )
        if self.tag_handling == "html":
            from tulkur.formats.html import BLOCK_ELEMENTS

            rules = rules._replace(
                ignored_names=_UNTRANSLATED_HTML_ELEMENTS.union(self.ignore_tags),
                splitting_names=BLOCK_ELEMENTS.union(self.splitting_tags).difference(
                    self.non_splitting_tags
                ),
                detects_outline=False,
                joins_lines=True,
            )
        return parse_xml_fragment(text, rules)


class LanguagesRequest(BaseModel):
    """The fields of DeepL's /v2/languages and /v3/languages."""

    model_config = ConfigDict(use_attribute_docstrings=True)
    type: Literal["source", "target"] = "source"
    """For /v2/languages."""
    resource: str = "translate_text"
    """For /v3/languages. Any other resource has no languages."""


def is_deepl_request(request: Request, fields: Mapping[str, Any]) -> bool:
    """Return whether a request for /v2/languages, which LanguageTool has too, is DeepL's."""
    authorization = request.headers.get("authorization", "").lower()
    return authorization.startswith("deepl-auth-key") or "auth_key" in fields or "type" in fields


def list_v2_languages(models: ModelRegistry, request: LanguagesRequest) -> list[dict[str, Any]]:
    """Return the response of /v2/languages: the source languages or the target languages."""
    sources, targets = _list_sources_and_targets(models)
    if request.type == "source":
        return [{"language": code.upper(), "name": get_display_name(code)} for code in sources]
    return [
        {"language": code.upper(), "name": get_display_name(code), "supports_formality": False}
        for code in targets
    ]


def list_v3_languages(models: ModelRegistry, request: LanguagesRequest) -> list[dict[str, Any]]:
    """Return the response of /v3/languages: each language with its roles."""
    if request.resource != "translate_text":
        return []
    sources, targets = _list_sources_and_targets(models)
    return [
        {
            "lang": code,
            "name": get_display_name(code),
            "usable_as_source": code in sources,
            "usable_as_target": code in targets,
            "status": "stable",
            "features": {"tag_handling": {"status": "stable"}},
        }
        for code in dict.fromkeys([*sources, *targets])
    ]


def describe_usage(service: Service) -> dict[str, int]:
    """Return the response of /v2/usage: the characters accepted since the server started."""
    character_count = sum(worker.accepted_characters for worker in service.counters)
    return {"character_count": character_count, "character_limit": CHARACTER_LIMIT}


async def translate_request(service: Service, request: TranslateRequest) -> dict[str, Any]:
    """Return the response of /v2/translate, with an entry for each text."""
    models = service.models
    texts = request.text
    parse = request.parse_text if request.has_structure else None
    options = {"split": False} if request.split_sentences == "0" else {}
    with service.reserve_capacity(texts):
        source = request.source_lang
        if source is None:
            source, _ = await asyncio.to_thread(
                detect_source, models, texts, request.target_lang, parse
            )
        direction = select_direction(models, source, request.target_lang)
        n_best_lists = await translate_texts(direction, texts, request.glossary, parse, **options)
    return await call_by_size(len(texts), _build_response, request, source, n_best_lists)


def _build_response(
    request: TranslateRequest, source: str, n_best_lists: list[list[Translation]]
) -> dict[str, Any]:
    source_code = Language(source).base.upper()
    entries = []
    for text, (best, *_) in zip(request.text, n_best_lists, strict=True):
        entry: dict[str, Any] = {"detected_source_language": source_code, "text": best.text}
        if request.show_billed_characters:
            entry["billed_characters"] = len(text)
        if request.model_type:
            entry["model_type_used"] = "latency_optimized"
        entries.append(entry | describe_quality(best))
    return {"translations": entries}


def _list_sources_and_targets(models: ModelRegistry) -> tuple[list[Language], list[Language]]:
    """DeepL's source languages have no variants."""
    sources = dict.fromkeys(direction.source for direction in models.directions)
    targets = dict.fromkeys(direction.target for direction in models.directions)
    return list(dict.fromkeys(Language(source.base) for source in sources)), list(targets)
