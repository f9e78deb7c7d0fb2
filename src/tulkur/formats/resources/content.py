"""Tells text from other string values, and masks the variables of localization frameworks."""

import re
from collections.abc import Sequence
from typing import TypeGuard

from tulkur.formats.inline_markup import InlineCode, Part, join_parts, split_parts
from tulkur.formats.message_syntax import icu
from tulkur.formats.messages import MessageTranslator
from tulkur.text.placeholders import find_spans

MAX_IDENTIFIER_LENGTH = 2000
_NOT_TEXT = re.compile(
    r"""
      \#[0-9a-fA-F]{3,8} | (?:rgb|hsl)a?\([^()]*+\)
    | true | false | null
    | [a-z][a-z0-9+.-]*+:[^\s:][^\s]*+ | :[\w.]++      # a URI, or a Ruby symbol
    | (?:\.{0,2}/|\#|\*?\.)[a-z][\w./#?=&%-]*+         # a path, a fragment, or a file type
    | [\w./-]*?[A-Za-z0-9]_++[A-Za-z0-9][\w./-]*+      # snake_case
    | [a-z]++(?:[A-Z][a-z0-9]*+)++ | (?:[A-Z][a-z]++){2,}+   # camelCase and PascalCase
    | [\w/-]{2,}+(?:\.[A-Za-z][\w/-]*+)++              # a file, host or qualified name
    | [a-z0-9]++(?:-[a-z0-9]++){3,}+ | (?:application|audio|image|text|video)/[a-z*][\w.+*-]*+
    | [a-z]{2,3}(?:-[A-Z][a-z]{3})?-[A-Z]{2}           # a locale
    | (?=[^\d]*+\d)[0-9a-fA-F-]{8,}+ | v?[\d.]++(?:dp|sp|px|pt|r?em)?
    """,
    re.VERBOSE | re.ASCII,
)
# Fields of Unicode and Moment.js date patterns, and literals in their quotes.
_DATE_PATTERN = re.compile(r"(?:([yYMLdDEHhKkmsSaAzZXT])\1*+|Do|'[^']*+'|\[[^\]]*+\]|[\s,./:-])++")
_DATE_FIELD = re.compile(r"\b(?:yy|YY|MM|LLL|dd|DD|EEE|HH|hh|mm)")
_LOWERCASE_TOKEN = re.compile(r"[a-z][a-z0-9]*+(?:[-/][a-z0-9]++)*+")
_UPPERCASE_TOKEN = re.compile(r"[A-Z0-9]++")
_KEY_WORD = re.compile(r"[A-Z]?[a-z]++|[A-Z]++")
_IDENTIFIER_KEY_WORDS = {
    *"class color colour dir direction font href icon id key keys locale mode order path".split(),
    *"slug src type uri url value values variant".split(),
}
_VARIABLE = re.compile(
    r"""
      \{\{(?:[^{}]|\{\{[^{}]{0,200}+\}\}){1,400}+\}\}\}?     # i18next, Mustache, MediaWiki
    | \$t\((?:[^()]|\([^()]{0,200}+\)){1,400}+\)             # i18next's nesting
    | \$\$ | \$[A-Za-z_][\w@]{0,80}+\$ | \$\d(?![\d.,]?\d)   # Chrome
    | [$%\#]\{[^{}]{1,200}+\} | \{\$[A-Z_]\w{0,80}+\}        # Rails, Spring, Angular
    | \{['"][^{}]{1,80}?['"]\} | (?<![\w@])@(?:\.\w{1,20}+)?:[\w.-]{0,200}\w   # Vue I18n
    | (?<![\w%])%[A-Za-z_]\w{1,80}+%(?![\w%])                # Symfony
    | (?<![^\s("'>]):[a-zA-Z_]\w{1,80}+(?!:)                 # Laravel
    | \{count\} | \b__[A-Za-z]\w{0,80}?__\b
    | %arg\b | %\d{1,2}\$\(\w{1,80}+\)(?:ll?)?[a-z@]         # Apple's string catalogs
    """,
    re.VERBOSE,
)
_APPLE_INFLECTION = r"\^\[|\]\((?:inflect|morphology|agreeWith\w*+):[^()]{0,200}+\)"
_CODE = re.compile(rf"(?P<inflection>{_APPLE_INFLECTION})|{_VARIABLE.pattern}", re.VERBOSE)
_VARIABLE_NAME = "framework variable"  # tells these codes from the markup of the file format
_INLINE_SELECTOR = re.compile(r"\{\{(?:PLURAL|GENDER):", re.IGNORECASE)
# Vue I18n, Polyglot, Laravel and Symfony separate plural forms, the last two with an interval.
_INTERVAL = r"(?:\{\d[\d, ]{0,40}+\}|[\[\]]-?(?:\d++|Inf|\*) ?, ?\+?(?:\d++|Inf|\*)[\[\]])"
_FORM_SEPARATOR = re.compile(rf"(\|++ ?{_INTERVAL}?|\A{_INTERVAL}(?=.*\|))")


def is_text(key: str, value: str, is_list_item: bool = False) -> bool:
    """Return whether the string `value` of `key` is meant to be read in a human language."""
    value = value.strip()
    if not any(map(str.isalpha, value)):
        return False
    if len(value) > MAX_IDENTIFIER_LENGTH:
        return not value.startswith("data:") and (" " in value or not value.isascii())
    if _NOT_TEXT.fullmatch(value) or (_DATE_FIELD.search(value) and _DATE_PATTERN.fullmatch(value)):
        return False
    if _LOWERCASE_TOKEN.fullmatch(value) or (is_list_item and _UPPERCASE_TOKEN.fullmatch(value)):
        last_word = "".join(_KEY_WORD.findall(key)[-1:]).lower()
        return last_word not in _IDENTIFIER_KEY_WORDS
    prose = _VARIABLE.sub(" ", value) if not icu.SELECTOR_START.search(value) else value
    offsets = [0, *(offset for span in find_spans(prose) for offset in span[:2]), len(prose)]
    gaps = (prose[start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True))
    has_words = any(character.isalpha() for gap in gaps for character in gap)
    return has_words or "{" in prose or bool(_INLINE_SELECTOR.search(value))


def translate_value(
    parts: Sequence[Part], translator: MessageTranslator, format_flags: list[str], flags: list[str]
) -> list[Part]:
    """Return the translation of a string value. Appends its review flags to `flags`."""
    text = join_parts(parts, str)
    if icu.SELECTOR_START.search(text) or "java-format" in format_flags:
        return translator.translate(parts, format_flags) or list(parts)
    if _INLINE_SELECTOR.search(text):
        flags.append("plural_forms")  # it is masked, with its forms in the source language
    masked_parts = [piece for part in parts for piece in _mask_variables(part)]
    # Directives count their arguments across the whole value, and tags must stay in pairs.
    has_tags = "<" in text
    forms = [masked_parts] if format_flags or has_tags else _split_forms(masked_parts)
    translation: list[Part] = []
    for form in forms:
        translation += translator.translate(form, format_flags) or form
    return [part.raw if _is_variable(part) else part for part in translation]


def _is_variable(part: Part) -> TypeGuard[InlineCode]:
    return isinstance(part, InlineCode) and part.name == _VARIABLE_NAME


def _mask_variables(part: Part) -> list[Part]:
    if isinstance(part, InlineCode):
        return [part]
    return split_parts(part, _CODE, _make_code)


def _make_code(match: re.Match[str]) -> InlineCode:
    if match["inflection"]:
        return InlineCode(match[0], "open" if match[0] == "^[" else "close", _VARIABLE_NAME)
    return InlineCode(match[0], "word", _VARIABLE_NAME)


def _split_forms(parts: Sequence[Part]) -> list[list[Part]]:
    """Return the forms between vertical bars, and each separator as a list of one code."""
    forms: list[list[Part]] = [[]]
    for part in parts:
        if isinstance(part, InlineCode):
            forms[-1].append(part)
            continue
        for index, piece in enumerate(_FORM_SEPARATOR.split(part)):
            if index % 2:
                forms += [[InlineCode(piece, "word", _VARIABLE_NAME)], []]
            else:
                forms[-1].append(piece)
    return forms
