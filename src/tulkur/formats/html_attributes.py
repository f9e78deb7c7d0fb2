"""Rewrites the attributes of an HTML start tag: visible text, language and encoding."""

import html
import re

import turbohtml

from tulkur.formats.html_tokens import Attributes, Element
from tulkur.formats.inline_markup import DocumentContext, InlineCode, Part, collapse_whitespace
from tulkur.formats.template_tags import TEMPLATE_TAG
from tulkur.text.languages import Language
from tulkur.utils.replacements import apply_replacements

_TEXT_ATTRIBUTES = frozenset(
    "abbr alt aria-description aria-label aria-placeholder aria-roledescription aria-valuetext "
    "label placeholder title".split()
)
_TEXT_META_NAMES = frozenset(
    "description og:description og:title twitter:description twitter:title".split()
)
_LANGUAGE_TAG = re.compile(r"[A-Za-z]{2,3}(?:[-_]\w{1,8}){0,4}")
_TAG_NAME = re.compile(r"<[^\s/>]*")
_CONTENT_CHARSET = re.compile(r"""(charset\s*=\s*["']?)(?!utf-8)[\w:.-]+""", re.IGNORECASE)


def match_source_language(code: str, context: DocumentContext) -> bool | None:
    """Return whether `code` names the source language, or None if either is unknown."""
    source_language = context.source_language
    if source_language is None or not _LANGUAGE_TAG.fullmatch(code):
        return None
    return Language(code).base == source_language.base or source_language.matches(code)


def rewrite_start_tag(raw: str, element: Element, context: DocumentContext) -> str:
    """Return the start tag `raw` with its visible attributes and its declarations updated."""
    if not element.attributes and element.name != "html":
        return raw
    values = _get_encoding_values(element) | _get_language_values(element, context)
    for name, value in element.attributes.items():
        if element.is_excluded or not _is_text_attribute(name, element):
            continue
        if re.search(TEMPLATE_TAG, value):  # its quotation marks must not be escaped
            context.statistics.skipped += 1
            continue
        parts: list[Part] = collapse_whitespace(value)
        if "\r\n" in raw:
            parts = [part if isinstance(part, str) else _make_crlf(part) for part in parts]
        if translation := context.translate_markup(parts, str):
            values[name] = translation
    changed_values = {
        name: value for name, value in values.items() if element.attributes.get(name) != value
    }
    return set_attributes(raw, changed_values) if changed_values else raw


def _make_crlf(line_break: InlineCode) -> InlineCode:
    return line_break._replace(raw=re.sub(" ?\n", "\r\n", line_break.raw))


def set_attributes(raw: str, values: Attributes) -> str:
    """Return the start tag `raw` with `values` replaced or added, and all else unchanged."""
    name_end = len(_TAG_NAME.findall(raw)[0])
    # An unknown element keeps its attributes in any context, unlike `td` or `html`.
    generic_tag = "<".ljust(name_end, "x") + raw[name_end:].replace("\r", " ")
    node = turbohtml.parse_fragment(generic_tag, source_locations=True).children[0]
    spans = node.source_location.attrs if node.source_location else {}
    replacements = []
    for name, value in values.items():
        escaped_value = html.escape(value, quote=False).replace('"', "&quot;")
        if span := spans.get(name):
            value_start = span.start_offset + len(name)
            replacements.append((value_start, span.end_offset, f'="{escaped_value}"'))
        else:
            replacements.append((name_end, name_end, f' {name}="{escaped_value}"'))
    return apply_replacements(raw, replacements)


def _is_text_attribute(name: str, element: Element) -> bool:
    attributes = element.attributes
    if element.name == "input" and name == "value":
        input_type = attributes.get("type", "").lower()
        # A form sends the value of a submit button that has a name.
        is_unnamed_submit = input_type == "submit" and not attributes.get("name")
        return is_unnamed_submit or input_type in ("button", "reset")
    if element.name == "meta" and name == "content":
        return attributes.get("name", attributes.get("property", "")).lower() in _TEXT_META_NAMES
    return name in _TEXT_ATTRIBUTES


def _get_encoding_values(element: Element) -> Attributes:
    """Return the attributes that make a `meta` element declare UTF-8."""
    attributes = element.attributes
    values = {}
    if element.name == "meta":
        if attributes.get("charset", "utf-8").lower() != "utf-8":
            values["charset"] = "utf-8"
        if "http-equiv" in attributes and "content" in attributes:
            values["content"] = _CONTENT_CHARSET.sub(r"\1utf-8", attributes["content"])
    return values


def _get_language_values(element: Element, context: DocumentContext) -> Attributes:
    """Return the attributes that declare the target language and its direction."""
    target_language = context.target_language
    if target_language is None:
        return {}
    attributes = element.attributes
    is_root = element.name in ("html", "body")
    values: Attributes = {
        name: target_language
        for name in ("lang", "xml:lang")
        if name in attributes
        and (
            is_root
            or (element.has_translatable_text and match_source_language(attributes[name], context))
        )
    }
    if (is_root or values) and attributes.get("dir", "").lower() in ("ltr", "rtl"):
        values["dir"] = "rtl" if target_language.is_right_to_left else "ltr"
    elif element.name == "html" and target_language.is_right_to_left:
        values["dir"] = attributes.get("dir") or "rtl"
    return values
