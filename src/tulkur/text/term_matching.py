"""Finds the translations of terms in a text: as they are spelled, inflected, or in a compound."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from tulkur.text.morphology import Morphology, get_morphology
from tulkur.text.scripts import UNSPACED_SCRIPTS
from tulkur.text.sentences import Range

_TOKEN = regex.compile(rf"[\w--[{UNSPACED_SCRIPTS}]]+|\S", regex.V1)
_JAPANESE_VERB_ENDING = (
    r"(?<=[\p{Han}\p{Katakana}ー]{2})する$|(?<=\p{Han}\p{Hiragana}*)[るうくぐすつむぶ]$"
)
_CONJUNCTIONS = frozenset({"und", "oder", "bzw", "en", "of"})  # may follow a separated particle

type TermKey = tuple[str, ...]


class Term(NamedTuple):
    """An occurrence of a glossary entry in a source sentence."""

    start: int
    end: int
    targets: list[str]  # any of them is accepted, and the first is enforced
    is_inflected: bool = False


class Token(NamedTuple):
    """A word, a punctuation mark, or one character of a script without spaces."""

    text: str
    start: int
    end: int


def split_tokens(text: str) -> list[Token]:
    """Return the tokens of `text`, in NFC and with straight apostrophes."""
    return [
        Token(unicodedata.normalize("NFC", match[0]).replace("’", "'"), *match.span())
        for match in _TOKEN.finditer(text)
    ]


@lru_cache(4096)
def split_term(text: str) -> TermKey:
    """Return the text of each token of a term."""
    return tuple(token.text for token in split_tokens(text))


def capitalize_term(text: str) -> str:
    """Capitalize the first word, unless it has a capital inside, as iPhone does."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].islower() else text


def find_missing_terms(
    terms: Sequence[Term], translation: str, language: str | None = None
) -> list[Term]:
    """Return the terms that `translation` lacks. See `locate_terms`."""
    ranges = locate_terms(terms, translation, language)
    return [term for term, term_range in zip(terms, ranges, strict=True) if not term_range]


def locate_terms(
    terms: Sequence[Term], translation: str, language: str | None = None
) -> list[Range | None]:
    """Return the range of each term in `translation`, or None. No two terms share a character.

    `language` is the base code of the translation's language.
    """
    morphology = get_morphology(language)
    tokens = split_tokens(translation)
    ranges: list[Range | None] = [None] * len(terms)
    for index in sorted(range(len(terms)), key=lambda index: -len(terms[index].targets[0])):
        for start, end in _iter_occurrences(tokens, terms[index], morphology):
            used_ranges = filter(None, ranges)
            if not any(
                start < used_end and used_start < end for used_start, used_end in used_ranges
            ):
                ranges[index] = (start, end)
                break
    return ranges


def _iter_occurrences(
    tokens: Sequence[Token], term: Term, morphology: Morphology
) -> Iterator[Range]:
    """Yield the ranges of the term's translations. The exact ones need no dictionary, so lead."""
    keys = [_split_target(target) for target in term.targets]
    for key in keys:
        for index, token in enumerate(tokens):
            if token.text == key[0]:
                phrase = tokens[index : index + len(key)]
                if tuple(word.text for word in phrase) == key:
                    yield token.start, phrase[-1].end
    for key in keys:
        for index in range(len(tokens) - len(key) + 1):
            if occurrence := _match_phrase(tokens[index : index + len(key)], key, morphology):
                yield occurrence
    for target in term.targets:
        if parts := morphology.split_particle(target):
            yield from _iter_separated_verbs(tokens, *parts, morphology)


@lru_cache(4096)
def _split_target(target: str) -> TermKey:
    """Return the tokens of `target`, without the ending of a Japanese verb."""
    return split_term(regex.sub(_JAPANESE_VERB_ENDING, "", target))


def _match_phrase(tokens: Sequence[Token], key: TermKey, morphology: Morphology) -> Range | None:
    """Return the range of `tokens` that has a form of each word of `key`, if they all have one."""
    ranges = []
    for token, term_word in zip(tokens, key, strict=True):
        word_range = _match_word(token.text, term_word, len(key) > 1, morphology)
        if not word_range:
            return None
        ranges.append(word_range)
    return tokens[0].start + ranges[0][0], tokens[-1].start + ranges[-1][1]


@lru_cache(1 << 16)
def _match_word(
    word: str, term_word: str, is_in_phrase: bool, morphology: Morphology
) -> Range | None:
    if word == term_word:
        return 0, len(word)
    if not (word[0].isalpha() and term_word[0].isalpha()):
        return None
    if any(map(str.isupper, term_word[1:])):  # an acronym or a brand keeps its spelling
        return (0, len(term_word)) if word == f"{term_word}s" else None
    word_range = morphology.locate_word(word, term_word)
    if not word_range and is_in_phrase:  # `rotes Auto` has an adjective that is not a lemma
        lemma = morphology.find_lemmas(term_word)[-1]
        word_range = (0, len(word)) if morphology.is_form(word, lemma) else None
    lacks_capital = term_word[0].isupper() and word[0].islower()
    if word_range and lacks_capital and word_range == (0, len(word)):
        return None
    return word_range


def _iter_separated_verbs(
    tokens: Sequence[Token], particle: str, base: str, morphology: Morphology
) -> Iterator[Range]:
    """Yield the range of each `particle` that ends a clause after a form of `base`."""
    has_base = False
    for index, token in enumerate(tokens):
        if morphology.is_form(token.text, base):
            has_base = True
        elif has_base and token.text == particle:
            next_word = tokens[index + 1].text if index + 1 < len(tokens) else "."
            if not next_word[0].isalnum() or next_word in _CONJUNCTIONS:
                has_base = False
                yield token.start, token.end
