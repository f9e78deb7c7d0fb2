"""Restores a letter for which a model wrote its unknown token.

T5's vocabulary has no Ä, ï or œ, so without this "Ärzte" would come out as "rzte".
"""

import re
from functools import cached_property, lru_cache
from itertools import groupby

from tulkur.checkpoints.model import Model
from tulkur.text.lemmas import find_simplemma_language
from tulkur.text.tokenizer import UNK_SENTINEL

MIN_COMPOUND_PART_LENGTH = 4  # letters after the unknown one, if only a prefix is in the dictionary
MAX_WORD_LENGTH = 60

_WORD = re.compile(rf"[\w{UNK_SENTINEL}]+")
_LATIN_LETTERS = [letter for letter in map(chr, range(0xDF, 0x180)) if letter.islower()]


class UnknownTokenRestorer:
    def __init__(self, model: Model, target_language: str | None) -> None:
        self.source = model.source
        self.target = model.target
        self.target_language = target_language
        self._complete_word = lru_cache(1 << 12)(self._look_up_word)

    def restore(self, ids: list[int], source: str) -> tuple[str, bool]:
        """Return the text of `ids`, and whether every unknown token could be restored."""
        text = self._restore_source_spellings(self.target.decode(ids, UNK_SENTINEL), source)
        source_words = set(_WORD.findall(source))

        def complete(match: re.Match[str]) -> str:
            # "~name" lacks a sign, not a letter.
            is_source_word = match[0].replace(UNK_SENTINEL, "") in source_words
            if (
                match[0].count(UNK_SENTINEL) != 1
                or is_source_word
                or len(match[0]) > MAX_WORD_LENGTH
            ):
                return match[0]
            return self._complete_word(match[0])

        text = _WORD.sub(complete, text)
        return " ".join(
            filter(None, text.replace(UNK_SENTINEL, "").split(" "))
        ), UNK_SENTINEL not in text

    def _restore_source_spellings(self, text: str, source: str) -> str:
        """Give a word that the model copied from the source, such as a term, its spelling back."""
        spellings = {}
        for word in filter(self.source.has_unknown_tokens, _WORD.findall(source)):
            runs = groupby(word, self.source.has_unknown_tokens)
            spellings[
                "".join(UNK_SENTINEL if is_unknown else "".join(run) for is_unknown, run in runs)
            ] = word
        spellings.pop(UNK_SENTINEL, None)
        return _WORD.sub(lambda match: spellings.get(match[0], match[0]), text)

    @cached_property
    def _missing_capitals(self) -> list[str]:
        """The capitals of the letters that the target vocabulary has in lower case only."""
        letters = (token for token in self.target.tokens if len(token) == 1 and token.islower())
        return list(filter(self.target.has_unknown_tokens, map(str.upper, letters)))

    @cached_property
    def _missing_letters(self) -> list[str]:
        return list(filter(self.target.has_unknown_tokens, _LATIN_LETTERS))

    def _look_up_word(self, word: str) -> str:
        """Return `word` with the only missing letter that makes it a dictionary word, if any."""
        language = self.target_language and find_simplemma_language(self.target_language)
        if not language or word == UNK_SENTINEL:
            return word
        import simplemma

        def find_letters(letters: list[str], pattern: str) -> list[str]:
            spellings = {letter: pattern.replace(UNK_SENTINEL, letter) for letter in letters}
            return [key for key, value in spellings.items() if simplemma.is_known(value, language)]

        letters = []
        if word.startswith(UNK_SENTINEL):
            for length in (len(word), *range(len(word) - 1, MIN_COMPOUND_PART_LENGTH, -1)):
                if letters := find_letters(self._missing_capitals, word[:length]):
                    break
        letters = letters or find_letters(self._missing_letters, word)
        return word.replace(UNK_SENTINEL, letters[0]) if len(letters) == 1 else word
