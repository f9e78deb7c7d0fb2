"""Splits text into hashed tokens in compiled code, several times faster than `split_words`."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

from tulkur.text.scripts import UNSPACED_SCRIPTS
from tulkur.utils.jit import jit_function, jit_helper

# The shapes of tokens, and of the characters that start them.
LOWERCASE = 0  # also a word of a script without letter case
CAPITALIZED = 1
NUMERIC = 2  # has a digit
PUNCTUATION = 3
UNSPACED = 4  # one character of a script without spaces
SENTENCE_INITIAL = 5  # capitalized, and the first word of its line; tokens only
SPACE = 6  # characters only

PREFIX_LENGTH = 4
SUFFIX_LENGTH = 2
_UNSPACED_CHARACTER = regex.compile(rf"[{UNSPACED_SCRIPTS}\p{{Katakana}}]", regex.VERSION1)


class Tokens(NamedTuple):
    """The tokens of consecutive lines. Hashes ignore letter case and accents."""

    offsets: np.ndarray  # int64 [lines + 1]: each line's range of tokens
    shapes: np.ndarray  # uint8 [tokens]
    word_hashes: np.ndarray  # int64 [tokens]
    prefix_hashes: np.ndarray  # int64 [tokens]: equal for most inflections of a name
    class_hashes: np.ndarray  # int64 [tokens]: of the shape and suffix, a proxy for part of speech
    spans: np.ndarray  # int64 [tokens, 2]: the start and end in `characters`
    characters: np.ndarray  # int32 [characters]: code points in lowercase, with accents


def _get_character_shape(character: str) -> int:
    if character.isspace():
        return SPACE
    if character.isdigit():
        return NUMERIC
    if unicodedata.category(character)[0] not in "LM":
        return PUNCTUATION
    if _UNSPACED_CHARACTER.match(character):
        return UNSPACED
    return CAPITALIZED if character.isupper() else LOWERCASE


def _describe_character(code_point: int) -> tuple[int, int, int]:
    """Return the shape, and the code points of the lowercase form with and without accents."""
    character = chr(code_point)
    lowercase = character.lower()[0]
    unaccented = lowercase if lowercase >= "\u2000" else unicodedata.normalize("NFD", lowercase)[0]
    if character.isdecimal():
        unaccented = str(int(character))
    return _get_character_shape(character), ord(lowercase), ord(unaccented)


@jit_helper
def combine_hashes(first: int, second: int) -> int:
    """Return a 64-bit hash of two integers, which depends on their order."""
    mixed = (first * 0x2545F4914F6CDD1D + second + 1) * 0x5851F42D4C957F2D
    return mixed ^ mixed >> 31


@jit_helper
def _hash_characters(characters: np.ndarray, start: int, end: int) -> int:
    result = 0
    for position in range(start, end):
        result = combine_hashes(result, characters[position])
    return result


@jit_function
def _split_characters(
    line_ends: np.ndarray, character_shapes: np.ndarray, lowercase: np.ndarray, folded: np.ndarray
) -> Tokens:
    """Return the tokens of lines that end at `line_ends` [lines]. The rest are [characters]."""
    offsets = np.zeros(len(line_ends) + 1, np.int64)
    shapes = np.empty(len(folded), np.uint8)
    spans = np.empty((len(folded), 2), np.int64)
    count = 0
    position = 0
    for line, line_end in enumerate(line_ends):
        is_first_word = True
        while position < line_end:
            start = position
            shape = character_shapes[start]
            position += 1
            if shape == SPACE:
                continue
            if shape <= NUMERIC:
                while position < line_end and character_shapes[position] <= NUMERIC:
                    shape = NUMERIC if character_shapes[position] == NUMERIC else shape
                    position += 1
                shape = SENTENCE_INITIAL if is_first_word and shape == CAPITALIZED else shape
                is_first_word = False
            shapes[count] = shape
            spans[count, 0] = start
            spans[count, 1] = position
            count += 1
        offsets[line + 1] = count

    word_hashes = np.empty(count, np.int64)
    prefix_hashes = np.empty(count, np.int64)
    class_hashes = np.empty(count, np.int64)
    for token in range(count):
        start, end = spans[token]
        shape = shapes[token]
        word_hashes[token] = _hash_characters(folded, start, end)
        prefix_end = end if shape == NUMERIC else min(end, start + PREFIX_LENGTH)
        prefix_hashes[token] = _hash_characters(folded, start, prefix_end)
        suffix_start = start if end - start <= SUFFIX_LENGTH + 1 else end - SUFFIX_LENGTH
        has_suffix = shape not in (NUMERIC, CAPITALIZED, SENTENCE_INITIAL)
        suffix_hash = _hash_characters(folded, suffix_start, end) if has_suffix else 0
        class_hashes[token] = combine_hashes(suffix_hash, shape)
    return Tokens(
        offsets, shapes[:count], word_hashes, prefix_hashes, class_hashes, spans[:count], lowercase
    )


def tokenize_lines(lines: Sequence[str]) -> Tokens:
    """Split `lines` into runs of letters and digits, and single other characters."""
    code_points = np.frombuffer("".join(lines).encode("utf-32-le", "replace"), "<i4")
    is_used = np.zeros(code_points.max(initial=0) + 1, bool)
    is_used[code_points] = True
    alphabet = np.flatnonzero(is_used)
    table = np.zeros((3, len(is_used)), np.int32)
    table[:, alphabet] = np.reshape(list(map(_describe_character, alphabet.tolist())), (-1, 3)).T
    line_ends = np.array(list(map(len, lines)), np.int64).cumsum()
    tokens: Tokens = _split_characters(line_ends, *(row.take(code_points) for row in table))
    return tokens
