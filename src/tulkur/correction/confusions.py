"""Confusion sets: the words that a spellchecker suggests for a correctly spelled word."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist

from tulkur.correction.settings import ConfusionSettings
from tulkur.correction.spellcheckers import (
    SpellcheckerFactory,
    SpellcheckerProcess,
    find_dictionary,
    open_aspell,
    open_hunspell,
)
from tulkur.errors import TulkurError
from tulkur.utils.iterators import iter_chunks, ordered_map
from tulkur.utils.lines import PathLike, read_lines, write_text
from tulkur.utils.progress import track_progress

log = logging.getLogger(__name__)
MAX_SET_SIZE = 20
MIN_SET_SIZE = 5  # a spellchecker's smaller set is extended by edit distance
MAX_WORD_LENGTH = 39
CHUNK_SIZE = 50  # words
ConfusionSets = dict[str, list[str]]


def build_confusion_sets(
    counts: Counter[str], language: str, settings: ConfusionSettings, threads: int
) -> ConfusionSets:
    """Build confusion sets for, and from, the `settings.words` most frequent words of `counts`.

    Words with a digit or of one character are excluded, and empty sets are omitted.
    """
    vocabulary = [
        word
        for word, _ in counts.most_common()
        if 1 < len(word) <= MAX_WORD_LENGTH
        and word[0].isalpha()
        and not any(map(str.isdigit, word))
    ]
    vocabulary = vocabulary[: settings.words]
    builder = _ConfusionSetBuilder(vocabulary, _choose_spellchecker(settings, language))
    chunks = iter_chunks(track_progress(vocabulary, "Suggesting"), CHUNK_SIZE)
    return {
        word: confusion_set
        for chunk_sets in ordered_map(builder.build_sets, chunks, threads)
        for word, confusion_set in chunk_sets.items()
        if confusion_set
    }


def _choose_spellchecker(settings: ConfusionSettings, language: str) -> SpellcheckerFactory | None:
    """Return a factory for the spellchecker that `settings` selects, or None for edit distance."""
    if settings.speller in ("auto", "aspell") and not settings.dictionary and open_aspell(language):
        log.info("Building confusion sets with Aspell.")
        return partial(open_aspell, language)
    if settings.speller in ("auto", "hunspell"):
        path = settings.dictionary or find_dictionary(language)
        if path:
            open_hunspell(path)  # report a missing file here, and not in a subprocess
            log.info("Building confusion sets with Hunspell and %s.", path)
            return partial(open_hunspell, path)
    if settings.speller == "aspell":
        raise TulkurError(
            f"Aspell is not available for the language {language}. Install Enchant, Aspell and "
            "its dictionary, and run pip install 'tulkur[aspell]'."
        )
    if settings.speller == "hunspell":
        raise TulkurError(f"no Hunspell dictionary for the language {language}; set --dictionary")
    log.info("Building confusion sets by edit distance, without a spelling dictionary.")
    return None


class _ConfusionSetBuilder:
    """Builds sets from the words of `vocabulary`. Each thread has its own spellchecker process."""

    def __init__(self, vocabulary: list[str], factory: SpellcheckerFactory | None) -> None:
        self.vocabulary = vocabulary
        self.vocabulary_set = set(vocabulary)
        self.factory = factory
        self.thread_state = threading.local()

    def build_sets(self, words: list[str]) -> ConfusionSets:
        sets = {
            word: self._filter_candidates(word, suggestions[:MAX_SET_SIZE])
            for word, suggestions in zip(words, self._suggest_words(words), strict=True)
        }
        required_size = MIN_SET_SIZE if self.factory else MAX_SET_SIZE
        incomplete_words = [word for word in words if len(sets[word]) < required_size]
        distance_matrix = cdist(
            incomplete_words, self.vocabulary, scorer=OSA.distance, score_cutoff=2, dtype=np.int8
        )
        for word, distances in zip(incomplete_words, distance_matrix, strict=True):
            max_distance = 1 if len(word) < 5 else 2
            indices = np.flatnonzero(distances <= max_distance).tolist()
            indices.sort(key=distances.__getitem__)
            candidates = [*sets[word], *(self.vocabulary[index] for index in indices)]
            sets[word] = self._filter_candidates(word, candidates)[:required_size]
        return sets

    def _suggest_words(self, words: list[str]) -> list[list[str]]:
        if not self.factory:
            return [[] for _ in words]
        if not hasattr(self.thread_state, "process"):
            self.thread_state.process = SpellcheckerProcess(self.factory)
        return self.thread_state.process.suggest_words(words)

    def _filter_candidates(self, word: str, candidates: Iterable[str]) -> list[str]:
        """Return the distinct vocabulary words other than `word` that start in the same case."""
        return [
            candidate
            for candidate in dict.fromkeys(candidates)
            if candidate != word
            and candidate in self.vocabulary_set
            and candidate[0].isupper() == word[0].isupper()
        ]


def write_confusions(confusions: Mapping[str, Sequence[str]], path: PathLike) -> None:
    """Write each word and its confusion set on one line, separated by tabs."""
    with write_text(path) as file:
        for word, confusion_set in confusions.items():
            file.write("\t".join([word, *confusion_set]) + "\n")


def read_confusions(path: Path, encoding: str = "utf-8") -> ConfusionSets:
    """Read a word and its confusion set from each line, separated by tabs or spaces."""
    confusions = {}
    for line in read_lines(path, encoding):
        fields = line.split()
        if len(fields) > 1:
            word, *confusion_set = fields
            confusions[word] = confusion_set
    if not confusions:
        raise TulkurError(
            f"{path} has no confusion sets; expected a word and its confusions on each line, "
            "separated by tabs"
        )
    return confusions
