"""The inflected forms and compounds of a word, from simplemma's dictionary or else by its stem."""

from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache

import regex

from tulkur.text.lemmas import find_simplemma_language

CACHE_SIZE = 1 << 16
MAX_WORD_LENGTH = 64  # characters; a longer word is not analyzed
MAX_ENDING_LENGTH = 3
ENDING_SAMPLE_SIZE = 10_000
MIN_ENDING_COUNT = 5  # in that sample
MIN_STEM_LENGTH = 4  # a shorter stem with an ending is too often another word
MIN_PART_LENGTH = 3  # of a compound
MIN_UNKNOWN_PART_LENGTH = 6  # for a part that the dictionary lacks
MIN_PARTICLE_LENGTH = 2
MIN_VERB_FORM_COUNT = 6  # a noun with the ending of an infinitive has fewer forms
NOUN_CAPITALIZING_LANGUAGES = frozenset({"de", "lb"})
COMPOUNDING_LANGUAGES = frozenset("af da de et fi fo fy hu is ko lb nb nl nn no sv".split())

_LINKING_ELEMENTS = ("s", "es", "n", "en", "e")
_PARTICLE_INFIXES = {"de": ("ge", "zu"), "nl": ("ge",)}
_INFINITIVE_ENDINGS = {
    language: tuple(endings.split())
    for languages, endings in {
        "de nl": "n",
        "fr": "er ir re",
        "es pt gl ca": "ar er ir ír re",
        "it": "are ere ire rre",
        "ro": "a e i î",
        "ru": "ть ться ти чь",
        "uk": "ти тися",
        "pl": "ć",
        "cs": "t",
        "sk": "ť",
        "sl": "ti či",
        "tr": "mak mek",
    }.items()
    for language in languages.split()
}
_FINAL_VOWEL = regex.compile(r"[aeiouyаеиоуыэюяьйіïάαεηιουω]$")
_ENDING = regex.compile(r"[\p{L}\p{M}]+")
_HANGUL = regex.compile(r"\p{Hangul}")


class Morphology:
    """Relates the words of one language. Thread-safe; the dictionary is loaded on first use.

    Attributes:
        language: A base code, or None if the language is unknown.
    """

    def __init__(self, language: str | None) -> None:
        self.language = language
        self.capitalizes_nouns = language in NOUN_CAPITALIZING_LANGUAGES
        self.has_compounds = language is None or language in COMPOUNDING_LANGUAGES
        self._dictionary_language = find_simplemma_language(language) if language else None
        self.find_lemmas = lru_cache(CACHE_SIZE)(self._find_lemmas)
        self.list_forms = lru_cache(CACHE_SIZE)(self._list_forms)
        self.split_particle = lru_cache(CACHE_SIZE)(self._split_particle)
        self.locate_word = lru_cache(CACHE_SIZE)(self._locate_word)

    def is_known(self, word: str) -> bool:
        """Return whether the dictionary has `word`, with a first letter in either case."""
        if not (self._dictionary_language and word):
            return False
        import simplemma

        return simplemma.is_known(word, self._dictionary_language)

    def _find_lemmas(self, word: str) -> tuple[str, ...]:
        """Return `word` and its possible lemmas, all in lower case."""
        lemmas = [word]
        if self._dictionary_language and word.isalpha() and len(word) <= MAX_WORD_LENGTH:
            import simplemma

            # Where nouns have capitals, `Teil` is not the imperative `teil`.
            spellings = (word,) if self.capitalizes_nouns else (word, word.lower())
            for spelling in dict.fromkeys(spellings):
                lemma = simplemma.lemmatize(spelling, self._dictionary_language)
                # An inflected participle leads to the participle, and that to its verb.
                lemmas += [lemma, simplemma.lemmatize(lemma, self._dictionary_language)]
        return tuple(dict.fromkeys(map(str.lower, lemmas)))

    @cached_property
    def _form_table(self) -> bytearray:
        """The dictionary as lines of form, tab and lemma: far smaller than an inverted mapping."""
        table = bytearray(b"\n")
        if self._dictionary_language:
            from simplemma.strategies.dictionaries import dictionary_factory

            factory = dictionary_factory.DEFAULT_DICTIONARY_FACTORY
            for form, lemma in factory.get_dictionary(self._dictionary_language).items():
                table += f"{form}\t{lemma}\n".encode()
        return table

    @cached_property
    def _endings(self) -> frozenset[str]:
        """The endings that inflection often adds, in a sample of the dictionary."""
        table = self._form_table
        counts: Counter[str] = Counter()
        for offset in range(0, len(table) - 1, max(1, len(table) // ENDING_SAMPLE_SIZE)):
            line = table[table.rfind(b"\n", 0, offset + 1) + 1 : table.find(b"\n", offset + 1)]
            form, _, lemma = line.decode().lower().partition("\t")
            counts[_get_ending(form, lemma)] += 1
        return frozenset(ending for ending, count in counts.items() if count >= MIN_ENDING_COUNT)

    def _look_up_forms(self, lemma: str) -> Iterator[str]:
        table = self._form_table
        key = f"\t{lemma}\n".encode(errors="replace")
        offset = table.find(key)
        while offset >= 0:
            form = table[table.rfind(b"\n", 0, offset) + 1 : offset].decode()
            if form.isalpha() and form[0].isupper() == lemma[0].isupper():
                yield form
            offset = table.find(key, offset + 1)

    def _list_forms(self, word: str) -> tuple[str, ...]:
        """Return `word`, then its inflected forms from short to long.

        A compound that the dictionary lacks has the forms of its last part.
        """
        modifier, hyphen, head = word.rpartition("-")
        if hyphen:
            return tuple(modifier + hyphen + form for form in self.list_forms(head))
        forms: list[str] = []
        if self.is_known(word):
            forms += self._look_up_forms(word)
        elif self.has_compounds and len(word) <= MAX_WORD_LENGTH:
            for start in range(MIN_PART_LENGTH, len(word) - MIN_STEM_LENGTH):
                head = word[start:]
                if self.is_known(head):
                    head = head.capitalize() if word[0].isupper() else head
                    forms += [word[:start] + form.lower() for form in self._look_up_forms(head)]
                    break
        return tuple(dict.fromkeys((word, *sorted(forms, key=len))))

    def _split_particle(self, verb: str) -> tuple[str, str] | None:
        """Return the particle and the base of a separable verb: `an` and `legen` for `anlegen`."""
        infixes = _PARTICLE_INFIXES.get(self.language or "")
        if not (infixes and self.is_verb(verb)):
            return None
        for length in range(MIN_PARTICLE_LENGTH, len(verb) - MIN_PART_LENGTH):
            particle = verb[:length]
            base = verb[length:]
            starts = tuple(particle + infix + base[0] for infix in infixes)
            has_infix = any(form.startswith(starts) for form in self.list_forms(verb))
            if has_infix and self.is_known(base):
                return particle, base
        return None

    def is_verb(self, word: str) -> bool | None:
        """Return whether `word` is an infinitive, or None if the language has no rule for that."""
        endings = _INFINITIVE_ENDINGS.get(self.language or "")
        if not endings:
            return None
        if not (word.islower() and word.endswith(endings)):
            return False
        if self.language in _PARTICLE_INFIXES:  # an adjective has as many forms, but none in -t
            return any(form.endswith("t") for form in self.list_forms(word))
        return len(self.list_forms(word)) >= MIN_VERB_FORM_COUNT

    def is_form(self, word: str, lemma: str) -> bool:
        """Return whether `word` is `lemma` or an inflected form of it, ignoring case."""
        lemma = lemma.lower()
        if word.lower() == lemma or lemma in self.find_lemmas(word):
            return True
        if self.is_known(word) or not _has_stem(word.lower(), lemma):
            return False
        return not self._dictionary_language or _get_ending(word.lower(), lemma) in self._endings

    def _locate_word(self, word: str, lemma: str) -> tuple[int, int] | None:
        """Return the range of `word` that is a form of `lemma`: all of it, or a compound's part."""
        if self.is_form(word, lemma):
            return 0, len(word)
        min_length = 2 if _HANGUL.match(lemma) else MIN_PART_LENGTH
        if not (self.has_compounds and min_length <= len(lemma) < len(word) <= MAX_WORD_LENGTH):
            return None
        if self.is_verb(lemma):  # with a prefix, it is another verb
            return None
        # An umlaut may change the second letter, so a form is found by its first.
        for start, letter in enumerate(word):
            if letter.lower() != lemma[0].lower():
                continue
            if start and not self._is_compound_part(word[:start], lemma):
                continue
            for end in range(len(word), start + len(lemma) - 1, -1):
                part = word[start:end]
                part = part.capitalize() if lemma[0].isupper() else part
                is_head = end == len(word)
                is_linked = not is_head and _is_linked_form(part.lower(), lemma.lower())
                has_lemma = is_linked or self.is_form(part, lemma)
                if has_lemma and (is_head or self._is_compound_part(word[end:], lemma)):
                    return start, end
        return None

    def _is_compound_part(self, text: str, lemma: str) -> bool:
        """Return whether `text` can stand beside `lemma` in a compound."""
        if _HANGUL.match(lemma):
            return True
        if len(text) < MIN_PART_LENGTH:
            return False
        if not self._dictionary_language:
            return len(lemma) >= MIN_STEM_LENGTH
        if len(text) >= MIN_UNKNOWN_PART_LENGTH and len(lemma) > MIN_STEM_LENGTH:
            return True
        return self._is_modifier(text) or any(
            self._is_modifier(text[:offset]) and self._is_modifier(text[offset:])
            for offset in range(MIN_STEM_LENGTH, len(text) - MIN_STEM_LENGTH + 1)
        )

    def _is_modifier(self, text: str) -> bool:
        """Return whether `text` is a known word, maybe with a linking element or as a verb stem."""
        spellings = [text, text + "e", text + "en", text + "n"]
        spellings += [text.removesuffix(element) for element in _LINKING_ELEMENTS]
        return any(len(word) >= MIN_PART_LENGTH and self.is_known(word) for word in spellings)


@cache
def get_morphology(language: str | None) -> Morphology:
    """Return the shared `Morphology` of a base language code."""
    return Morphology(language)


def _is_linked_form(part: str, lemma: str) -> bool:
    """Return whether `part` is `lemma` with a linking element, as in `Sicherungs`."""
    return part.startswith(lemma) and part[len(lemma) :] in _LINKING_ELEMENTS


def _get_ending(form: str, lemma: str) -> str:
    """Return the part of `form` after the start that it shares with `lemma`."""
    pairs = enumerate(zip(form, lemma, strict=False))
    return form[next((index for index, (a, b) in pairs if a != b), len(lemma)) :]


def _has_stem(word: str, lemma: str) -> bool:
    """Return whether `word` is `lemma` with a short ending, which may replace its final vowel."""
    if _HANGUL.match(lemma):
        stem = lemma.removesuffix("하다")
    elif len(lemma) > MIN_STEM_LENGTH:
        stem = _FINAL_VOWEL.sub("", lemma)
    elif len(lemma) == MIN_STEM_LENGTH:
        stem = lemma
    else:
        return word == f"{lemma}s"
    has_short_ending = len(word) - len(lemma) <= MAX_ENDING_LENGTH
    return word.startswith(stem) and has_short_ending and bool(_ENDING.fullmatch(word, len(stem)))
