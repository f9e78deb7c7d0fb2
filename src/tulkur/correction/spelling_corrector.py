"""Spell-check preprocessing: a noisy-channel model that tells typos from new words and names."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from heapq import nlargest
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rapidfuzz.distance import OSA
from rapidfuzz.process import extract

from tulkur.correction.spellcheckers import Spellchecker
from tulkur.errors import TulkurError
from tulkur.utils.lines import read_lines, write_text

# A word that the dictionary lacks, such as a variant spelling, is correct if the clean text has it
# this many times.
MIN_WORD_COUNT = 2
SMOOTHING_COUNT = 0.5  # the count of a word that only the dictionary has
MAX_WORD_LENGTH = 39
TYPO_LOG_PROB = -1.0
EDIT_LOG_PROB = -4.5  # for each character edit of a typo
CASE_EDIT_COST = 0.3  # a change of case counts as this fraction of an edit
MINOR_EDIT_COST = 0.6  # and so does an accent or a doubled letter
NEW_WORD_LOG_PROB = -6.5
LETTER_LOG_PROB = -2.0  # for each letter of a new word
MAX_SCORED_LETTERS = 9  # a longer new word consists of familiar morphemes
CAPITALIZED_WORD_BONUS = 3.0  # added to the log-probability of a new word, which may be a name
MAX_SUGGESTIONS = 4
MAX_LOG_ODDS_GAP = 4.0  # by which a suggestion may trail the best one, or the token itself
_REDUNDANT_CHARACTER = re.compile(r"[\u0300-\u036f]|(\w)(?=\1)")  # an accent or a doubled letter


class SpellingSuggestion(NamedTuple):
    """The intended spelling of a token, and its log-odds against the token being a new word."""

    text: str
    log_odds: float


def write_word_counts(counts: Counter[str], path: Path) -> None:
    """Write each alphabetic word and its count on one line, most frequent first."""
    with write_text(path) as file:
        file.writelines(
            f"{word}\t{count}\n" for word, count in counts.most_common() if word.isalpha()
        )


def read_word_counts(path: Path) -> Counter[str]:
    """Read a file that `write_word_counts` wrote."""
    rows = map(str.split, filter(None, read_lines(path)))
    try:
        return Counter({word: int(count) for word, count in rows})
    except ValueError:
        raise TulkurError(
            f"{path} is damaged: expected a word and its count on each line"
        ) from None


def _list_trigrams(word: str) -> list[str]:
    padded_word = f" {word} "
    return [padded_word[index : index + 3] for index in range(len(word))]


def _simplify_spelling(word: str) -> str:
    """Return `word` without case, accents and doubled letters."""
    return _REDUNDANT_CHARACTER.sub("", unicodedata.normalize("NFD", word.casefold()))


class SpellingCorrector:
    """Corrects words that are neither in the dictionary nor frequent in `word_counts`.

    With empty `word_counts`, it takes the spellchecker's first suggestion for a lowercase word.
    """

    def __init__(self, spellchecker: Spellchecker, word_counts: Counter[str]) -> None:
        self.spellchecker = spellchecker
        self.word_counts = word_counts
        self.total_count = word_counts.total()
        self.frequent_words = [
            word for word, count in word_counts.items() if count >= MIN_WORD_COUNT
        ]

    def suggest_spellings(self, token: str) -> list[SpellingSuggestion]:
        """Return the likeliest intended spellings of an unknown word, with the best one first.

        If its log-odds are not positive, `token` is probably not a typo.
        """
        if not self._is_unknown_word(token):
            return []
        if not self.word_counts:
            suggestions = self.spellchecker.suggest(token) if token.islower() else []
            return [SpellingSuggestion(text, math.inf) for text in suggestions[:1] if text]

        new_word_log_prob = NEW_WORD_LOG_PROB + LETTER_LOG_PROB * min(
            len(token), MAX_SCORED_LETTERS
        )
        if token[0].isupper():
            new_word_log_prob += CAPITALIZED_WORD_BONUS
        matches = extract(token, self.frequent_words, scorer=OSA.distance, score_cutoff=2, limit=30)
        log_probs = {
            word: self._compute_typo_log_prob(token, word)
            for word, *_ in matches
            if self.spellchecker.is_word(word)
        }
        # Search the dictionary only if a word that the clean text lacks could be suggested.
        unseen_log_prob = (
            math.log(SMOOTHING_COUNT / self.total_count) + TYPO_LOG_PROB + EDIT_LOG_PROB
        )
        if unseen_log_prob + MAX_LOG_ODDS_GAP > max([new_word_log_prob, *log_probs.values()]):
            for word in self._iter_dictionary_neighbors(token):
                log_probs[word] = self._compute_typo_log_prob(token, word)
        log_odds = {
            word: log_prob - new_word_log_prob
            for word, log_prob in log_probs.items()
            if token[0].islower() or word[0].isupper()
        }
        min_log_odds = max([0, *log_odds.values()]) - MAX_LOG_ODDS_GAP
        return [
            SpellingSuggestion(word, log_odds[word])
            for word in nlargest(MAX_SUGGESTIONS, log_odds, key=log_odds.__getitem__)
            if log_odds[word] > min_log_odds
        ]

    def _is_unknown_word(self, token: str) -> bool:
        return (
            token.isalpha()
            and 1 < len(token) <= MAX_WORD_LENGTH
            and not any(map(str.isupper, token[1:]))
            and self.word_counts[token] < MIN_WORD_COUNT
            and not self.spellchecker.is_word(token)
        )

    def _compute_typo_log_prob(self, token: str, intended_text: str) -> float:
        """Return the log-probability of intending `intended_text` and typing `token`."""
        edit_count: float = OSA.distance(token.casefold(), intended_text.casefold())
        if _simplify_spelling(token) == _simplify_spelling(intended_text):
            edit_count *= MINOR_EDIT_COST
        if token[0].isupper() != intended_text[0].isupper():
            edit_count += CASE_EDIT_COST
        unigram_log_prob = sum(
            math.log((self.word_counts[word] + SMOOTHING_COUNT) / self.total_count)
            for word in intended_text.split()
        )
        return unigram_log_prob + TYPO_LOG_PROB + EDIT_LOG_PROB * edit_count

    @cached_property
    def _trigram_counts(self) -> Counter[str]:
        return Counter(
            chain.from_iterable(_list_trigrams(word.lower()) for word in self.word_counts)
        )

    @cached_property
    def _alphabet(self) -> list[str]:
        return sorted({trigram[1] for trigram in self._trigram_counts})

    def _iter_dictionary_neighbors(self, token: str) -> Iterator[str]:
        """Yield the dictionary words one edit from `token`, and then its splits into two words.

        This replaces Hunspell's own suggestions, which take up to 250 ms for a word.
        """
        word = token.lower()
        is_word = self.spellchecker.is_word
        candidates = self._rank_spellings(word, self._generate_single_edits(word))
        candidates += [f"{word[:index]}'{word[index:]}" for index in range(1, len(word))]
        candidates += [
            f"{word[: match.start()]}ß{word[match.end() :]}" for match in re.finditer("ss", word)
        ]
        for candidate in candidates:
            capitalized = candidate.capitalize()
            if is_word(capitalized):
                yield candidate if token.islower() and is_word(candidate) else capitalized
        for index in range(1, len(token)):
            parts = (token[:index], token[index:])
            if all(self.word_counts[part] and is_word(part) for part in parts):
                yield " ".join(parts)

    def _generate_single_edits(self, word: str) -> set[str]:
        """Return `word` and its edits. A new letter must form a known trigram with its context."""
        trigram_counts = self._trigram_counts
        spellings = {word}
        for index in range(len(word) + 1):
            prefix = word[:index]
            suffix = word[index:]
            spellings.add(prefix + suffix[1:])  # deletion
            spellings.add(prefix + suffix[1:2] + suffix[:1] + suffix[2:])  # transposition
            left_context = prefix[-1:] or " "
            for remainder in (suffix, suffix[1:]):  # insertion, then substitution
                right_context = remainder[:1] or " "
                spellings.update(
                    prefix + letter + remainder
                    for letter in self._alphabet
                    if left_context + letter + right_context in trigram_counts
                )
        return spellings - {""}

    def _rank_spellings(self, word: str, spellings: set[str]) -> list[str]:
        """Sort by mean log trigram count, and drop spellings that add an unknown trigram."""
        trigram_counts = self._trigram_counts
        word_trigrams = set(_list_trigrams(word))
        scores = {}
        for spelling in spellings:
            trigrams = _list_trigrams(spelling)
            if all(trigram in trigram_counts or trigram in word_trigrams for trigram in trigrams):
                total = sum(math.log(trigram_counts[trigram] + 1) for trigram in trigrams)
                scores[spelling] = total / len(trigrams)
        return sorted(scores, key=lambda spelling: (-scores[spelling], spelling))
