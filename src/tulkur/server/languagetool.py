"""LanguageTool's protocol. Each field that its server reads is applied or refused."""

import asyncio
from importlib.metadata import version
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, model_validator

from tulkur.errors import TulkurError
from tulkur.server.detection import detect_language
from tulkur.server.languagetool_matches import (
    CATEGORIES,
    RULE_DESCRIPTION,
    RULE_MESSAGES,
    AnnotationPart,
    build_matches,
    get_plain_text,
)
from tulkur.server.registry import ModelRegistry
from tulkur.server.service import (
    LanguageCode,
    Service,
    call_by_size,
    get_display_name,
    refuse_fields,
)
from tulkur.server.settings import MAX_LANGUAGE_CODE_LENGTH
from tulkur.text.languages import Language

SOFTWARE = {
    "name": "Tulkur",
    "version": version("tulkur"),
    "buildDate": None,
    "apiVersion": 1,
    "premium": False,
    "status": "",
}
NOOP_LANGUAGE = {"name": "NoopLanguage", "code": "zz"}
MAX_LIST_LENGTH = 1000  # characters in a list of languages
ACCOUNTS_UNSUPPORTED = "user accounts and personal dictionaries are not supported"
REFUSED_FIELDS = {
    "altLanguages": "a text is checked in one language",
    "callback": "JSONP is not supported; see --allow-origin",
    "dicts": ACCOUNTS_UNSUPPORTED,
    "password": ACCOUNTS_UNSUPPORTED,
    "tokenV2": ACCOUNTS_UNSUPPORTED,
    "sourceText": "bilingual checks are not supported",
    "sourceLanguage": "bilingual checks are not supported",
    "enabled": "use enabledRules",
    "disabled": "use disabledRules",
    "preferredvariants": "use preferredVariants",
    "autodetect": "use language=auto",
}
VALID_PART_KEYS = ({"text"}, {"markup"}, {"markup", "interpretAs"})

LanguageList = Annotated[str, Field(max_length=MAX_LIST_LENGTH)]
Level = Literal[
    "default", "picky", "academic", "clarity", "professional", "creative", "customer", "jobapp",
    "objective", "elegant",
]  # fmt: skip


class AnnotatedText(BaseModel):
    """The data field of /v2/check: plain text, or text interleaved with markup."""

    text: str | None = None
    annotation: Annotated[list[AnnotationPart], Field(fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _validate_parts(self) -> Self:
        if (self.text is None) == (self.annotation is None):
            raise ValueError("expected exactly one of the keys text and annotation")
        for index, part in enumerate(self.annotation or ()):
            if part.keys() not in VALID_PART_KEYS:
                raise ValueError(
                    f"annotation {index} must have either text, or markup with optional interpretAs"
                )
        return self


class CheckRequest(BaseModel):
    """The fields of LanguageTool's /v2/check."""

    model_config = ConfigDict(use_attribute_docstrings=True)
    text: str | None = None
    data: Json[AnnotatedText] | None = None
    """In place of text, JSON such as {"annotation": [{"text": "A"}, {"markup": "<b>"}]}."""
    language: LanguageCode
    """A code such as en-US, or auto."""
    preferredVariants: LanguageList = ""
    """With language=auto: the variants to use for a detected language, such as en-GB,de-AT."""
    preferredLanguages: LanguageList = ""
    """With language=auto: languages that detection favors."""
    forcePreferredLanguages: bool = False
    """Detect only preferredLanguages."""
    noopLanguages: LanguageList = ""
    """With language=auto: text in these languages gets no matches."""
    multilingual: bool = False
    """Allows preferredVariants without language=auto."""
    mode: Literal["all", "allButTextLevelOnly", "textLevelOnly", "batch"] = "all"
    """All rules check single sentences, so textLevelOnly gives no matches."""
    level: Level = "default"
    """All rules are active at every level."""
    enabledRules: str = ""
    """Comma-separated, of TULKUR_REPLACE, TULKUR_INSERT and TULKUR_DELETE."""
    disabledRules: str = ""
    enabledCategories: str = ""
    """Comma-separated, of GRAMMAR, TYPOS, PUNCTUATION and CASING."""
    disabledCategories: str = ""
    enabledOnly: bool = False
    """Use only enabledRules and enabledCategories."""
    ruleValues: str = ""
    """Refused if it names one of the rules above, which have no parameters."""
    c: int = 0
    """1 gives a compact response, without software, warnings and each match's context."""
    apiKey: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        refuse_fields(fields, REFUSED_FIELDS)
        if fields.get("username") and not fields.get("apiKey"):
            raise ValueError("username requires apiKey")
        return fields

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if (self.text is None) == (self.data is None):
            raise ValueError("expected exactly one of text and data")
        if self.enabledOnly and (self.disabledRules or self.disabledCategories):
            raise ValueError("enabledOnly cannot be used with disabledRules or disabledCategories")
        if self.enabledOnly and not (self.enabledRules or self.enabledCategories):
            raise ValueError("enabledOnly requires enabledRules or enabledCategories")
        if self.language != "auto" and self.noopLanguages:
            raise ValueError("noopLanguages requires language=auto")
        if self.language != "auto" and self.preferredVariants and not self.multilingual:
            raise ValueError("preferredVariants requires language=auto")
        if not all("-" in variant for variant in _split_list(self.preferredVariants)):
            raise ValueError("preferredVariants: expected codes with a hyphen, such as en-GB")
        for entry in _split_list(self.ruleValues):
            if (rule_id := entry.partition(":")[0]) in RULE_MESSAGES:
                raise ValueError(f"ruleValues: {rule_id} has no parameter")
        return self

    def get_parts(self) -> list[AnnotationPart]:
        """Return the text to check as annotation parts, from `text` or from `data`."""
        if self.data is None:
            return [{"text": self.text or ""}]
        return self.data.annotation or [{"text": self.data.text or ""}]

    def select_rule_ids(self, category_id: str) -> set[str]:
        """Return a category's active rules. As in LanguageTool, enabling outranks disabling."""
        if self.mode == "textLevelOnly":
            return set()
        rule_ids = set(RULE_MESSAGES)
        enabled_rule_ids = rule_ids.intersection(_split_list(self.enabledRules))
        if self.enabledOnly and self.enabledRules:
            return enabled_rule_ids
        is_category_enabled = category_id in _split_list(self.enabledCategories)
        is_category_disabled = category_id in _split_list(self.disabledCategories)
        if (self.enabledOnly or is_category_disabled) and not is_category_enabled:
            return enabled_rule_ids
        return rule_ids.difference(_split_list(self.disabledRules)) | enabled_rule_ids


class ConfigurationRequest(BaseModel):
    """The fields of LanguageTool's /v2/configinfo."""

    language: LanguageCode


def list_languages(models: ModelRegistry) -> list[dict[str, str]]:
    """Return the response of /v2/languages: the languages that have a corrector."""
    return [
        {"name": get_display_name(language), "code": language.base, "longCode": language}
        for language in models.correctors
    ]


def describe_configuration(service: Service, request: ConfigurationRequest) -> dict[str, Any]:
    """Return the response of /v2/configinfo: the rules and the maximum text length."""
    service.models.get_corrector(request.language)  # refuses a language that has none
    rules = [
        {
            "ruleId": rule_id,
            "description": RULE_DESCRIPTION,
            "categoryId": category.id,
            "categoryName": category.name,
            "locQualityIssueType": category.issue_type,
        }
        for category in CATEGORIES
        for rule_id in RULE_MESSAGES
    ]
    return {
        "software": SOFTWARE,
        "parameter": {"maxTextLength": service.settings.max_characters},
        "rules": rules,
    }


async def check_text(service: Service, request: CheckRequest) -> dict[str, Any]:
    """Return the response of /v2/check: a match for each edit that the corrector proposes."""
    parts = request.get_parts()
    rule_ids_by_category = {
        category.id: request.select_rule_ids(category.id) for category in CATEGORIES
    }
    matches = []
    with service.reserve_capacity(await call_by_size(len(parts), _join_part_values, parts)):
        text = await call_by_size(len(parts), get_plain_text, parts)
        language: Language | None
        if request.language == "auto":
            language, confidence = await asyncio.to_thread(_detect, service.models, request, text)
        else:
            language = Language(request.language)
            confidence = 1.0
        if language is not None:
            corrector = service.models.get_corrector(language)
            edits = await corrector.find_edits(text) if any(rule_ids_by_category.values()) else []
            matches = await asyncio.to_thread(build_matches, parts, edits, language)

    matches = [
        match
        for match in matches
        if match["rule"]["id"] in rule_ids_by_category[match["rule"]["category"]["id"]]
    ]
    description = NOOP_LANGUAGE
    if language is not None:
        name = await asyncio.to_thread(get_display_name, language)  # may load locale data
        description = {"name": name, "code": language}
    response = {
        "language": description | {"detectedLanguage": description | {"confidence": confidence}},
        "matches": matches,
    }
    if request.c != 1:
        return {"software": SOFTWARE, "warnings": {"incompleteResults": False}} | response
    for match in matches:
        del match["context"], match["sentence"]
    return response


def _join_part_values(parts: list[AnnotationPart]) -> list[str]:
    return ["".join(map(str, part.values())) for part in parts]


def _split_list(value: str) -> list[str]:
    return [item.strip() for item in value.split(",") if item.strip()]


def _parse_languages(value: str) -> list[Language]:
    return [Language(code[:MAX_LANGUAGE_CODE_LENGTH]) for code in _split_list(value)]


def _detect(
    models: ModelRegistry, request: CheckRequest, text: str
) -> tuple[Language | None, float]:
    """Return the language of `text`, or None if it is in `noopLanguages`, and the confidence."""
    noop_languages = _parse_languages(request.noopLanguages)
    preferred_languages = _parse_languages(request.preferredLanguages)
    candidates = [*preferred_languages, *models.correctors, *noop_languages]
    if not candidates:
        raise TulkurError("the server has no corrector")
    is_forced = request.forcePreferredLanguages and bool(preferred_languages)
    language, confidence = detect_language(
        text,
        preferred_languages if is_forced else candidates,
        preferred_languages,
        is_restricted=is_forced,
    )
    if any(language.base == noop_language.base for noop_language in noop_languages):
        return None, confidence
    if confidence == 0 and models.correctors:  # there is nothing to detect, so any will do
        language = next(filter(language.matches, models.correctors), next(iter(models.correctors)))
    for variant in _parse_languages(request.preferredVariants):
        if variant.base == language.base:
            return variant, confidence
    return language, confidence
