"""Fluency and name features, from hashed n-gram counts of the corpus itself.

A line that was counted is scored without its counts (leave-one-out), so a noisy line does not raise
its own score.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self
from zipfile import BadZipFile

import numpy as np

from tulkur.errors import TulkurError
from tulkur.filtering.noise.ngrams.tokens import (
    CAPITALIZED,
    LOWERCASE,
    NUMERIC,
    SENTENCE_INITIAL,
    Tokens,
    combine_hashes,
    tokenize_lines,
)
from tulkur.utils.files import atomic_write
from tulkur.utils.iterators import count_pair_characters, iter_chunks
from tulkur.utils.jit import jit_function, jit_helper

SIDE_FEATURE_NAMES = (
    "fluency",  # the mean pointwise mutual information (PMI) of adjacent tokens
    "disfluency",  # the mean of its negative part
    "boundary_disfluency",  # the same at the start and the end of the line
    "unknown_words",
    "spelling_surprisal",
    "foreign_words",  # words that are commoner on the other side of the corpus
    "uncopied_names",  # names and numbers that the other side lacks
    "copied_names",
    "uncopied_tokens",  # the same for punctuation and cognates
)
(
    FLUENCY,
    DISFLUENCY,
    BOUNDARY_DISFLUENCY,
    UNKNOWN_WORDS,
    SPELLING_SURPRISAL,
    FOREIGN_WORDS,
    UNCOPIED_NAMES,
    COPIED_NAMES,
    UNCOPIED_TOKENS,
) = range(len(SIDE_FEATURE_NAMES))
# The types of key in the count table.
TOKEN_TOTAL, WORD, CLASS, WORD_BIGRAM, CLASS_BIGRAM, COPIED_WORD, CHARACTERS = range(7)
BOUNDARY = 0  # the word and the class before a line's first token, and after its last
MAX_TRAINING_CHARACTERS = 12_000_000
MAX_TABLE_SIZE = 1 << 21  # for each side
CHUNK_SIZE = 1024
PMI_SMOOTHING = 0.5
COPY_PRIORS = (0.02, 0.6, 0.8, 0.3, 0.02, 0.25)
"""For each token shape, the probability that a translation has an unknown token verbatim."""


class NgramCounts(NamedTuple):
    """The counts of both sides of a corpus sample. Keys that collide share a count."""

    tables: np.ndarray  # int32 [2, a power of 2]
    line_hashes: np.ndarray  # int64 [2, pairs], sorted: the lines that were counted

    @classmethod
    def fit(cls, pairs: Sequence[tuple[str, str]]) -> Self:
        """Count `pairs`, or evenly spaced ones if they exceed `MAX_TRAINING_CHARACTERS`."""
        character_count = sum(len(source) + len(target) for source, target in pairs)
        pairs = pairs[:: 1 + character_count // MAX_TRAINING_CHARACTERS]
        table_size = min(MAX_TABLE_SIZE, 4 << character_count.bit_length())
        tables = np.zeros((2, table_size), np.int32)
        line_hashes = [np.zeros((2, 0), np.int64)]
        for chunk in iter_chunks(pairs, CHUNK_SIZE, count_pair_characters):
            sides = _tokenize_sides(chunk)
            for side, tokens in enumerate(sides):
                _count_ngrams(tokens, _find_copies(tokens, sides[1 - side]), tables[side])
            line_hashes.append(np.stack(list(map(_hash_lines, sides))))
        return cls(tables, np.sort(np.hstack(line_hashes)))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the file that `save` wrote."""
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return cls(*(arrays[name] for name in cls._fields))
        except (OSError, EOFError, KeyError, ValueError, BadZipFile) as error:
            raise TulkurError(f"cannot read {path} ({error}); restart with --overwrite") from None

    def save(self, path: Path) -> None:
        """Write the counts to `path` atomically."""
        with atomic_write(path) as partial_path, partial_path.open("wb") as file:
            np.savez(file, tables=self.tables, line_hashes=self.line_hashes)

    def compute_features(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """Return [pairs, 2 sides, SIDE_FEATURE_NAMES]."""
        sides = _tokenize_sides(pairs)
        features = np.zeros((2, len(pairs), len(SIDE_FEATURE_NAMES)))
        for side, tokens in enumerate(sides):
            table = self.tables[side]
            counted_hashes = self.line_hashes[side]
            hashes = _hash_lines(tokens)
            repeats = counted_hashes.searchsorted(hashes, "right")
            repeats -= counted_hashes.searchsorted(hashes, "left")
            _score_fluency(tokens, table, repeats, features[side])
            _score_spelling(tokens, table, self.tables[1 - side], repeats, features[side])
            is_copied = _find_copies(tokens, sides[1 - side])
            _score_copies(tokens, is_copied, table, repeats, features[side])
        return features.transpose(1, 0, 2)


def _tokenize_sides(pairs: Sequence[Sequence[str]]) -> list[Tokens]:
    return [tokenize_lines([pair[side] for pair in pairs]) for side in (0, 1)]


@jit_helper
def _get_slot(table: np.ndarray, key_type: int, key: int) -> int:
    return combine_hashes(key, key_type) & len(table) - 1


@jit_helper
def _get_count(table: np.ndarray, key_type: int, key: int, repeat_count: int) -> int:
    """Return the count of `key`, without that of a line that was counted `repeat_count` times."""
    return max(0, int(table[_get_slot(table, key_type, key)]) - repeat_count)


@jit_helper
def _get_bigram(hashes: np.ndarray, start: int, end: int, token: int) -> tuple[int, int]:
    """Return the hashes before and at `token`, in the line that has `range(start, end)`."""
    return (
        hashes[token - 1] if token > start else BOUNDARY,
        hashes[token] if token < end else BOUNDARY,
    )


@jit_function
def _hash_lines(tokens: Tokens) -> np.ndarray:
    hashes = np.zeros(len(tokens.offsets) - 1, np.int64)
    for line in range(len(hashes)):
        for token in range(tokens.offsets[line], tokens.offsets[line + 1]):
            hashes[line] = combine_hashes(hashes[line], tokens.word_hashes[token])
    return hashes


@jit_function
def _find_copies(tokens: Tokens, other_tokens: Tokens) -> np.ndarray:
    """Return bool [tokens]: whether the pair's other side has a token with the same prefix."""
    is_copied = np.zeros(len(tokens.shapes), np.bool_)
    for line in range(len(tokens.offsets) - 1):
        other_start, other_end = other_tokens.offsets[line : line + 2]
        other_hashes = other_tokens.prefix_hashes[other_start:other_end]
        for token in range(tokens.offsets[line], tokens.offsets[line + 1]):
            prefix_hash = tokens.prefix_hashes[token]
            has_match = False
            for index in range(len(other_hashes)):
                has_match |= other_hashes[index] == prefix_hash
            is_copied[token] = has_match
    return is_copied


@jit_function
def _count_ngrams(tokens: Tokens, is_copied: np.ndarray, table: np.ndarray) -> None:
    """Add the counts of one side to `table`. Characters are counted once per distinct word."""
    for line in range(len(tokens.offsets) - 1):
        start, end = tokens.offsets[line : line + 2]
        table[_get_slot(table, TOKEN_TOTAL, 0)] += end - start + 1
        for token in range(start, end + 1):
            previous_word, word = _get_bigram(tokens.word_hashes, start, end, token)
            previous_class, word_class = _get_bigram(tokens.class_hashes, start, end, token)
            table[_get_slot(table, WORD, word)] += 1
            table[_get_slot(table, CLASS, word_class)] += 1
            table[_get_slot(table, WORD_BIGRAM, combine_hashes(previous_word, word))] += 1
            table[_get_slot(table, CLASS_BIGRAM, combine_hashes(previous_class, word_class))] += 1
            if token == end:
                break
            if is_copied[token]:
                table[_get_slot(table, COPIED_WORD, word)] += 1
            if _get_count(table, WORD, word, 0) == 1:
                for position in range(tokens.spans[token, 0], tokens.spans[token, 1] + 1):
                    context, trigram = _hash_trigram(tokens, token, position)
                    table[_get_slot(table, CHARACTERS, context)] += 1
                    table[_get_slot(table, CHARACTERS, trigram)] += 1


@jit_helper
def _hash_trigram(tokens: Tokens, token: int, position: int) -> tuple[int, int]:
    """Return the hashes of the two characters before `position`, and of those with the third."""
    start, end = tokens.spans[token]
    first = tokens.characters[position - 2] if position - 2 >= start else BOUNDARY
    second = tokens.characters[position - 1] if position - 1 >= start else BOUNDARY
    third = tokens.characters[position] if position < end else BOUNDARY
    context = combine_hashes(first, second)
    return context, combine_hashes(context, third)


@jit_function
def _score_fluency(
    tokens: Tokens, table: np.ndarray, repeats: np.ndarray, features: np.ndarray
) -> None:
    """Fill the fluency columns of `features` [lines, SIDE_FEATURE_NAMES].

    A bigram's PMI is the smoothed ratio of its count to the count that independent tokens would
    have. Words back off to their classes, and a bigram of rare tokens is no evidence.
    """
    token_total = 1 + _get_count(table, TOKEN_TOTAL, 0, 0)
    levels = ((tokens.class_hashes, CLASS, CLASS_BIGRAM), (tokens.word_hashes, WORD, WORD_BIGRAM))
    for line, repeat_count in enumerate(repeats):
        start, end = tokens.offsets[line : line + 2]
        for token in range(start, end + 1):
            ratio = 1.0
            for hashes, unigram_type, bigram_type in levels:
                first, second = _get_bigram(hashes, start, end, token)
                expected_count = ratio * _get_count(table, unigram_type, first, repeat_count)
                expected_count *= (
                    _get_count(table, unigram_type, second, repeat_count) / token_total
                )
                count = _get_count(table, bigram_type, combine_hashes(first, second), repeat_count)
                ratio *= (count + PMI_SMOOTHING) / (expected_count + PMI_SMOOTHING)
            pmi = min(max(math.log(ratio), -4.0), 2.0)
            features[line, FLUENCY] += pmi / (end - start + 3)
            features[line, DISFLUENCY] += max(-pmi, 0.0) / (end - start + 3)
            if token in (start, end):
                features[line, BOUNDARY_DISFLUENCY] += max(-pmi, 0.0)


@jit_function
def _score_spelling(
    tokens: Tokens,
    table: np.ndarray,
    other_table: np.ndarray,
    repeats: np.ndarray,
    features: np.ndarray,
) -> None:
    """Fill the columns of `features` that rate the lowercase words one by one."""
    for line, repeat_count in enumerate(repeats):
        start, end = tokens.offsets[line : line + 2]
        for token in range(start, end):
            if tokens.shapes[token] != LOWERCASE:
                continue
            word = tokens.word_hashes[token]
            count = _get_count(table, WORD, word, repeat_count)
            other_count = _get_count(other_table, WORD, word, 0)
            foreignness = min(max(math.log((other_count + 1) / (count + 2)), 0.0), 2.0)
            features[line, FOREIGN_WORDS] += foreignness / (end - start + 3)
            if count:
                continue
            features[line, UNKNOWN_WORDS] += 1 / (end - start + 3)
            for position in range(tokens.spans[token, 0], tokens.spans[token, 1] + 1):
                context, trigram = _hash_trigram(tokens, token, position)
                context_count = _get_count(table, CHARACTERS, context, min(repeat_count, 1))
                trigram_count = _get_count(table, CHARACTERS, trigram, min(repeat_count, 1))
                surprisal = math.log((context_count + 2) / (trigram_count + 0.1))
                features[line, SPELLING_SURPRISAL] += max(surprisal - 2, 0.0) / (end - start + 3)
    # Rare events: the square root gives them a range that survives standardization.
    for column in (FOREIGN_WORDS, UNKNOWN_WORDS, SPELLING_SURPRISAL):
        for line in range(len(repeats)):
            features[line, column] = math.sqrt(features[line, column])


@jit_function
def _score_copies(
    tokens: Tokens,
    is_copied: np.ndarray,
    table: np.ndarray,
    repeats: np.ndarray,
    features: np.ndarray,
) -> None:
    """Fill the columns of `features` for tokens that translations usually have verbatim."""
    for line, repeat_count in enumerate(repeats):
        for token in range(tokens.offsets[line], tokens.offsets[line + 1]):
            shape = tokens.shapes[token]
            is_name = shape in (CAPITALIZED, NUMERIC, SENTENCE_INITIAL)
            word = tokens.word_hashes[token]
            count = _get_count(table, WORD, word, repeat_count)
            copy_count = _get_count(
                table, COPIED_WORD, word, repeat_count if is_copied[token] else 0
            )
            copy_rate = (min(copy_count, count) + COPY_PRIORS[shape]) / (count + 1)
            if is_copied[token]:
                features[line, COPIED_NAMES] += copy_rate if is_name else 0.0
            else:
                column = UNCOPIED_NAMES if is_name else UNCOPIED_TOKENS
                features[line, column] += max(-math.log(1.03 - copy_rate) - 0.3, 0.0)
        for column in (UNCOPIED_NAMES, COPIED_NAMES, UNCOPIED_TOKENS):
            features[line, column] = math.log1p(features[line, column])
