"""Splits sentences into words and lemmatizes them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tulkur.text.lemmas import Lemmatizer
from tulkur.text.words import split_words


class AnalyzedSentence(NamedTuple):
    """A sentence's words and their lemmas. The field order is stored in chunk files."""

    words: list[str]
    lemmas: list[str]  # in lowercase
    analyses: list[str] | None = None  # lemmas with tags, in Apertium's notation


class Analyzer(Protocol):
    """The tokenizer and lemmatizer of one language."""

    lemma_source: str  # a description for the report

    def analyze_sentences(self, texts: Sequence[str]) -> list[AnalyzedSentence]:
        """Return the analysis of each text."""

    def get_match_key(self, lemma: str) -> str:
        """Return a key that is equal for lemmas that count as the same word."""


class LemmatizerAnalyzer:
    """An `Analyzer` that uses `split_words` and a `Lemmatizer`."""

    def __init__(self, lemmatizer: Lemmatizer, is_tokenized: bool) -> None:
        self.lemmatizer = lemmatizer
        self.lemma_source = lemmatizer.origin
        self.is_tokenized = is_tokenized

    def analyze_sentences(self, texts: Sequence[str]) -> list[AnalyzedSentence]:
        """Return the words and lemmas of each text."""
        lemmatize = self.lemmatizer.lemmatize
        sentences = (split_words(text, self.is_tokenized) for text in texts)
        return [AnalyzedSentence(words, list(map(lemmatize, words))) for words in sentences]

    def get_match_key(self, lemma: str) -> str:
        """Return the lemmatizer's key for `lemma`."""
        return self.lemmatizer.get_comparison_key(lemma)
