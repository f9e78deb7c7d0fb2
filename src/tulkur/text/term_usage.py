"""Decides whether a word that is spelled like a term is that term, or code, or a homograph."""

from typing import Literal

import regex

from tulkur.text.morphology import Morphology
from tulkur.text.term_matching import Term

CONTEXT_LENGTH = 80  # characters on each side of a term

type PartOfSpeech = Literal["noun", "verb"]

# The text that ends where an identifier, path or option begins, and that starts where one ends.
_CODE_BEFORE = regex.compile(
    r"""(?r)(?: \w(?:::|->|=) | [\\$@\#] | (?<!\S)(?:--?|\.|[~.]{0,2}/)(?:\w+[-/.])*
              | \w/[\w.-]+/ | \w\. )""",
    regex.VERBOSE,
)
_CODE_AFTER = regex.compile(r"\((?!e?[sn]\))|\[|=|::|->|\\\w|(?:[-/]\w+)*\.\p{Ll}|/[\w.-]+/\w")

_DETERMINER = r"(?:an?|the|my|your|his|its|our|their|each|every|another)"
_PREPOSITION = r"(?:about|after|at|before|by|during|for|from|in|into|of|on|per|to|under|with)"
_ADVERBS = r"(?:(?:also|always|first|just|never|not|now|often|only|still|then|\w+ly)\s+){0,2}"
# After these, a pronoun is an object: "gives you access".
_DITRANSITIVE = r"(?:(?:bring|giv|grant|offer|provid|sav|send|show|tell)(?:e|es|ed|s|ing)?|gave)"
_SUBJECT_OR_AUXILIARY = regex.compile(
    rf"""(?ri)
      (?: (?<!\b(?:{_DITRANSITIVE}|{_PREPOSITION})\s+) \b(?:(?-i:I)|we|you|they|he|she)
        | (?<=\w\s+)(?<!\b{_DETERMINER}\s+) (?-i:can|could|may|might|must|shall|should|will|would)
        | \b(?:cannot|please|(?:do|does|did)\s+not) | (?:\b(?:do|does|did|ca|wo)n['’]t|['’]ll)
      ) \s+ {_ADVERBS}""",
    regex.VERBOSE,
)
_AFTER_DETERMINER = regex.compile(rf"(?ri)\b{_DETERMINER}\s+")
_IN_PREPOSITIONAL_PHRASE = regex.compile(
    rf"(?ri)\b(?:{_PREPOSITION}\s+(?:[\w-]+\s+){{0,3}}(?<!\bto\s+)|(?:this|that|these|those|many|much|which|{_DITRANSITIVE})\s+)"
)
_OBJECT = regex.compile(r"\s+(?:an?|the|my|your|our|their|its|them)\s+\w")


def is_in_code(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is part of an identifier, file name, path or option."""
    before = _CODE_BEFORE.match(text[max(0, start - CONTEXT_LENGTH) : start])
    return bool(before or _CODE_AFTER.match(text, end, end + CONTEXT_LENGTH))


def select_targets(text: str, term: Term, source: Morphology, target: Morphology) -> list[str]:
    """Return the translations of `term` that can have its part of speech in `text`."""
    word = text[term.start : term.end]
    if term.is_inflected and source.language == "en" and word.lower().endswith(("ed", "ing")):
        return [form for form in term.targets if _guess_part_of_speech(form, target) == "verb"]
    usage = _guess_source_usage(text, term.start, term.end, source)
    if not usage:
        return term.targets
    return [form for form in term.targets if _guess_part_of_speech(form, target) in (usage, None)]


def _guess_source_usage(
    text: str, start: int, end: int, morphology: Morphology
) -> PartOfSpeech | None:
    """Return how the word `text[start:end]` is used, if its neighbors show that.

    Only English has rules: it uses one spelling for both, where other languages inflect them apart.
    """
    word = text[start:end]
    if morphology.language not in ("en", None) or not word.isalpha():
        return None
    before = text[max(0, start - CONTEXT_LENGTH) : start]
    if _AFTER_DETERMINER.match(before):
        return "noun" if word.islower() else None  # "the Save button" names a verb
    if word.islower() and _SUBJECT_OR_AUXILIARY.match(before):
        return "verb"
    has_object = _OBJECT.match(text, end) and not _IN_PREPOSITIONAL_PHRASE.match(before)
    return "verb" if has_object and _can_be_verb(word, morphology) else None


def _can_be_verb(word: str, morphology: Morphology) -> bool:
    """Return whether the English dictionary has a present participle of `word`."""
    lemma = morphology.find_lemmas(word)[-1]
    stems = (lemma, lemma.removesuffix("e"), lemma + lemma[-1])
    return any(morphology.is_known(f"{stem}ing") for stem in stems)


def _guess_part_of_speech(target: str, morphology: Morphology) -> PartOfSpeech | None:
    """Return the part of speech of a glossary's translation, or None if its form does not tell."""
    words = target.split()
    if morphology.capitalizes_nouns:
        if words[-1][0].isupper():
            return "noun"
        return "verb" if morphology.is_verb(words[-1]) else None
    is_verb = morphology.is_verb(words[0].lower())
    if is_verb is None:
        return None
    return "verb" if is_verb else "noun"
