"""Recognizing the column names of a table: languages, and words such as source and target."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from tulkur.text.languages import Language
from tulkur.text.words import fold_word

Side = Literal["source", "target"]

MAX_LABEL_LENGTH = 60
_SOURCE_WORDS = """source src input original quelle quelltext ausgangstext ausgangssprache
ausgangsbegriff quellbegriff quellsprache origen origem origine originale sorgente bron källa kilde
lähde źródło zdroj оригинал источник 原文 원문"""
_TARGET_WORDS = """target tgt trg output translation translated reference ziel zieltext zielsprache
zielbegriff übersetzung cible traduction destino traducción tradução traduzione destinazione doel
vertaling översättning oversættelse oversettelse käännös tłumaczenie překlad þýðing перевод 訳文
译文 譯文 번역"""
_TEXT_WORDS = """text sentence segment term terms entry word phrase string begriff benennung
terminus wort terme texte término termo termine texto termin термин 用語 术语"""
_SIDES: dict[str, Side] = {
    **dict.fromkeys(_SOURCE_WORDS.split(), "source"),
    **dict.fromkeys(_TARGET_WORDS.split(), "target"),
}
_GENERIC_WORDS = set(_TEXT_WORDS.split())
_FORM_WORDS = {"form", "word", "wordform", "word form", "token", "surface", "inflection"}
_LEMMA_WORDS = {"lemma", "lemmas", "base form", "headword", "lexeme", "grundform"}
# Languages in which a header may name other languages, besides those that were requested.
_NAMING_LOCALES = "en de fr es it pt nl pl cs sv da nb fi is ru uk tr ar ja ko zh".split()
_SCRIPTS = ("Latn", "Cyrl", "Arab", "Hans", "Hant")
_WORD = re.compile(r"[^\s_():/\[\],]+")
_TAG = re.compile(r"([a-z]{2,3})((?:-(?:[a-z]{4}|[a-z]{2}|\d{3})){0,2})(?:@[a-z]+)?")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z]{3})(?=[A-Z][a-z])")


class Label(NamedTuple):
    """What a header cell says about its column."""

    side: Side | None = None
    language: Language | None = None
    is_generic: bool = False  # such as "Term", which is the source only beside a target
    is_bare_code: bool = False  # such as "it", which may be a word instead


class LocaleNames(NamedTuple):
    """Codes by their normalized names in one locale."""

    languages: dict[str, str]
    subtags: dict[str, str]  # regions and scripts


def parse_lemma_label(cell: str) -> Label | None:
    """Return the side that a lemma table's header cell names: a form is the source side."""
    name = " ".join(_WORD.findall(fold_word(cell[:MAX_LABEL_LENGTH])))
    if name in _FORM_WORDS:
        return Label("source")
    return Label("target") if name in _LEMMA_WORDS else None


@lru_cache(4096)
def parse_label(cell: str, requested_languages: tuple[str, ...] = ()) -> Label | None:
    """Parse a name such as `source_text`, `de-DE`, `Term (DE)` or `Englisch`.

    Returns None for any other text. `requested_languages` are recognized in any spelling, and
    languages may be named in them.
    """
    cell = cell.strip()
    if not cell or len(cell) > MAX_LABEL_LENGTH or cell.endswith((".", "?", "!")):
        return None
    if any(requested_languages) and fold_word(cell) in map(fold_word, requested_languages):
        return Label(language=Language(cell), is_bare_code=len(cell) <= 3)
    words = _WORD.findall(fold_word(_CAMEL_CASE_BOUNDARY.sub(" ", cell)))
    words = [part for word in words for part in _split_compound(word)]
    sides = {_SIDES[word] for word in words if word in _SIDES}
    language_words = [word for word in words if word not in _SIDES and word not in _GENERIC_WORDS]
    if not words or len(sides) > 1:
        return None
    side = next(iter(sides), None)
    if not language_words:
        return Label(side or "source", is_generic=side is None)
    language = _parse_language(cell, language_words, requested_languages)
    if language is None:
        return None
    return Label(side, language, is_bare_code=len(cell) <= 3 and cell.isascii())


def _split_compound(word: str) -> list[str]:
    """Split `source-text` and `term-de`, but not `de-AT`."""
    parts = word.split("-")
    is_compound = any(part in _SIDES or part in _GENERIC_WORDS for part in parts)
    return list(filter(None, parts)) if is_compound else [word] if any(parts) else []


@lru_cache(4096)
def parse_language_code(text: str) -> Language | None:
    """Parse a language code, unless it is one of the thousands that have only three letters."""
    match = _TAG.fullmatch(text.strip().lower().replace("_", "-"))
    if not match:
        return None
    language = Language(match[0])
    known_codes = _load_locale_names("en").languages.values()
    # Deprecated codes, such as "in", are far more often words.
    if (match[1] if len(match[1]) == 2 else language.base) not in known_codes:
        return None
    if match[2] and language.script is None:  # the subtags are invalid
        return None
    return language if len(match[1]) == 2 or len(language.base) == 2 or match[2] else None


def _parse_language(
    cell: str, words: list[str], requested_languages: Iterable[str]
) -> Language | None:
    """Parse a code, or a name that a region, a script or its own code may follow."""
    if len(words) > 6:
        return None
    # "is it" has the form of a code with a region, but is not written as one.
    for tag in ("-".join(words), "_".join(words)):
        if tag in fold_word(cell) and (language := parse_language_code(tag)):
            return language
    if len(words[0]) < 3 and words[0].isascii():
        return None
    locales = [Language(code).base for code in requested_languages if code]
    for locale in dict.fromkeys([*locales, *_NAMING_LOCALES]):
        codes, subtags = _load_locale_names(locale)
        for length in range(len(words), 0, -1):
            if not (code := codes.get(" ".join(words[:length]))):
                continue
            qualifier = " ".join(words[length:])
            if not qualifier:
                return Language(code)
            if (language := parse_language_code(qualifier)) and language.matches(code):
                return language
            if subtag := subtags.get(qualifier):
                return Language(f"{code}-{subtag}")
    return None


@cache
def _load_locale_names(locale_code: str) -> LocaleNames:
    from babel import Locale, UnknownLocaleError

    try:
        locale = Locale.parse(locale_code)
    except UnknownLocaleError, ValueError:
        return LocaleNames({}, {})
    subtags = {str(code).lower(): str(code) for code in locale.territories}
    subtags |= {"uk": "GB", "usa": "US"}
    subtags |= {_normalize_name(name): code for code, name in locale.territories.items()}
    subtags |= {_normalize_name(locale.scripts.get(code, "")): code for code in _SCRIPTS}
    codes = {_normalize_name(name): code for code, name in locale.languages.items()}
    return LocaleNames(codes, subtags)


def _normalize_name(name: str) -> str:
    return " ".join(_WORD.findall(fold_word(name)))
