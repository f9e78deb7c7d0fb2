"""Xcode's string catalogs, which hold all languages in one JSON file."""

import json
import re
from typing import Any

from tulkur.errors import TulkurError
from tulkur.formats.existing_output import attribute_errors_to_output, get_existing_output
from tulkur.formats.inline_markup import DocumentContext, join_parts
from tulkur.formats.messages import MessageTranslator
from tulkur.formats.resources.content import is_text, translate_value
from tulkur.formats.resources.json import JsonFile
from tulkur.formats.resources.plurals import FormSource, select_form_sources
from tulkur.formats.resources.tree import has_printf_directive
from tulkur.text.languages import Language

JsonObject = dict[str, Any]
_EMPTY_OBJECT = re.compile(r"^( *)(.* : )\{\}(?=,?$)", re.MULTILINE)


def rewrite(text: str, context: DocumentContext) -> str:
    """Return the catalog with the missing localizations of the target language, in Xcode's layout.

    Raises:
        TulkurError: If the catalog is invalid, or its source language is not the model's.
    """
    catalog = _parse_catalog(text)
    source_code = catalog["sourceLanguage"]
    if context.source_language and not context.source_language.has_same_base(source_code):
        raise TulkurError(
            f"its sourceLanguage is {source_code}, expected {context.source_language}"
        )
    if not context.target_language:
        raise TulkurError("a string catalog requires a target language; give --to")
    if existing_text := get_existing_output(context):
        with attribute_errors_to_output():
            _merge_catalog(catalog, _parse_catalog(existing_text), context)
    entries: JsonObject = catalog["strings"]
    codes = {code for entry in entries.values() for code in entry.get("localizations", ())}
    target_code = min(
        (code for code in codes if Language(code) == context.target_language),
        default=str(context.target_language),
    )
    translator = _EntryTranslator(context, MessageTranslator(context, entries))
    for key, entry in entries.items():
        localizations = entry.get("localizations", {})
        source = localizations.get(source_code) or {"stringUnit": {"value": key}}
        if entry.get("shouldTranslate") is False or entry.get("extractionState") == "stale":
            context.statistics.skipped += 1
        elif _has_translation(localizations.get(target_code)) and not context.retranslate:
            context.statistics.kept += 1
        elif target := translator.translate_entry(source):
            entry["localizations"] = dict(sorted((localizations | {target_code: target}).items()))
    return _format_catalog(catalog, text)


def _parse_catalog(text: str) -> JsonObject:
    JsonFile(text)  # for its line numbers and its limit on nesting
    try:
        catalog = json.loads(text)
    except ValueError as error:
        raise TulkurError(f"not valid JSON: {error}") from None
    if not isinstance(catalog, dict) or not isinstance(catalog.get("sourceLanguage"), str):
        raise TulkurError("not a string catalog: expected an object with a sourceLanguage")
    _check_objects("strings", catalog.get("strings"))
    return catalog


def _check_objects(name: str, objects: object) -> None:
    """Raise `TulkurError` unless `objects` maps names to entries, localizations or variations."""
    if not isinstance(objects, dict) or not all(isinstance(v, dict) for v in objects.values()):
        raise TulkurError(f"not a string catalog: expected an object of objects in {name!r}")
    for key, member in objects.items():
        unit = member.get("stringUnit", {"value": ""})
        if not isinstance(unit, dict) or not isinstance(unit.get("value"), str):
            raise TulkurError(f"not a string catalog: the stringUnit of {key!r} has no value")
        for field_name in ("localizations", "substitutions", "variations"):
            _check_objects(f"{key}.{field_name}", member.get(field_name, {}))
        for variation_name, cases in member.get("variations", {}).items():
            _check_objects(f"{key}.{variation_name}", cases)


def _merge_catalog(catalog: JsonObject, existing: JsonObject, context: DocumentContext) -> None:
    """Copy the translations of `existing`, in all languages, to `catalog`."""
    source_code = catalog["sourceLanguage"]
    is_generated = context.output_history and not context.output_history.is_edited
    for key, existing_entry in existing["strings"].items():
        existing_localizations = existing_entry.get("localizations", {})
        translations = {
            code: localization
            for code, localization in existing_localizations.items()
            if code != source_code and _has_translation(localization)
        }
        if not translations or (is_generated and key not in catalog["strings"]):
            continue
        entry = catalog["strings"].setdefault(key, existing_entry)
        localizations = entry.get("localizations", {})
        if localizations.get(source_code) != existing_localizations.get(source_code):
            if is_generated:
                continue
            context.statistics.flagged += 1
            context.flagged_lines.append((key, ("source_changed",)))
        entry["localizations"] = dict(sorted((localizations | translations).items()))


def _has_translation(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    is_filled = (value.get("value") or value.get("values")) and value.get("state") != "new"
    return bool(is_filled) or any(map(_has_translation, value.values()))


class _EntryTranslator:
    """Translates the string units of a localization, and its variations and substitutions."""

    def __init__(self, context: DocumentContext, translator: MessageTranslator) -> None:
        self._context = context
        self._translator = translator

    def translate_entry(self, source: JsonObject) -> JsonObject | None:
        """Return the target localization for `source`, or None if it has nothing to translate."""
        with self._context.open_unit() as unit:
            target = self._translate_localization(source, FormSource("other"))
        if unit.is_translated:
            return target
        if not unit.flags:
            self._context.statistics.skipped += 1
        return None

    def _translate_localization(self, source: JsonObject, form: FormSource) -> JsonObject:
        target = dict(source)
        if "stringUnit" in source:
            target["stringUnit"] = self._translate_unit(source["stringUnit"]["value"], form)
        if "substitutions" in source:
            target["substitutions"] = {
                name: self._translate_localization(substitution, form)
                for name, substitution in source["substitutions"].items()
            }
        if "variations" in source:
            target["variations"] = {
                name: self._translate_cases(cases, form, is_plural=name == "plural")
                for name, cases in source["variations"].items()
            }
        return target

    def _translate_cases(self, cases: JsonObject, form: FormSource, is_plural: bool) -> JsonObject:
        sources = {name: form._replace(category=name) for name in cases}
        if is_plural and "other" in cases:
            texts = {
                name: case.get("stringUnit", {}).get("value", "") for name, case in cases.items()
            }
            language = self._context.target_language
            sources = select_form_sources(texts, language, is_ordinal=False, has_explicit_zero=True)
        return {
            name: self._translate_localization(cases[source.category], source)
            for name, source in sorted(sources.items())
        }

    def _translate_unit(self, value: str, form: FormSource) -> JsonObject:
        with self._context.open_unit() as unit, self._context.use_sample_number(form.sample_number):
            flag_count = len(unit.flags)
            if form.is_guess:
                unit.flags.append("plural_forms")
            if is_text("", value):
                format_flags = ["objc-format"] if has_printf_directive(value) else []
                parts = translate_value([value], self._translator, format_flags, unit.flags)
                value = join_parts(parts, str)
        needs_review = self._context.review or len(unit.flags) > flag_count
        return {"state": "needs_review" if needs_review else "translated", "value": value}


def _format_catalog(catalog: JsonObject, source_text: str) -> str:
    text = json.dumps(catalog, ensure_ascii=False, indent=2, separators=(",", " : "))
    text = _EMPTY_OBJECT.sub(r"\1\2{\n\n\1}", text)
    if "\r\n" in source_text:
        text = text.replace("\n", "\r\n")
    return text + source_text[len(source_text.rstrip()) :]
