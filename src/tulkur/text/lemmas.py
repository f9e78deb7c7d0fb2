"""Lemmatization with the user's table or simplemma. Without either, a prefix is the stem."""

from collections.abc import Mapping
from functools import lru_cache

from tulkur.text.languages import Language
from tulkur.text.words import fold_word

STEM_LENGTH = 5


def find_simplemma_language(language: str) -> str | None:
    """Return simplemma's code for `language`, or None if it has no dictionary of it."""
    from simplemma.strategies.dictionaries.dictionary_factory import SUPPORTED_LANGUAGES

    return code if (code := Language(language).base) in SUPPORTED_LANGUAGES else None


class Lemmatizer:
    """Looks a word up in `table`, then in simplemma. With neither, words are compared by stem.

    Args:
        table: The lemma of each case-folded word form, as from `read_lemma_table`.
        table_name: What `origin` reports when there is a `table`.
    """

    def __init__(
        self,
        language: str | None,
        table: Mapping[str, str] | None = None,
        table_name: str = "a lemma table",
    ) -> None:
        self.table = table or {}
        self._simplemma_language = find_simplemma_language(language) if language else None
        self.origin = "simplemma" if self._simplemma_language else "stems"
        if table is not None:
            self.origin = table_name
        self.lemmatize = lru_cache(maxsize=1 << 17)(self._find_lemma)

    def _find_lemma(self, word: str) -> str:
        """Return the case-folded lemma, or the word itself if none is known."""
        lemma = self.table.get(fold_word(word))
        if not lemma and self._simplemma_language:
            import simplemma

            lemma = simplemma.lemmatize(word, self._simplemma_language)
        return fold_word(lemma or word)

    def get_comparison_key(self, lemma: str) -> str:
        """Return the comparison key of `lemma`: its stem if there is no dictionary, else itself."""
        return lemma[:STEM_LENGTH] if self.origin == "stems" and lemma.isalpha() else lemma
