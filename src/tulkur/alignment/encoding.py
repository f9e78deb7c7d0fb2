"""Encodes tokenized sentences as the arrays that the aligner's kernels read.

A word is identified by hashes of its text and of its prefixes, so new text needs no vocabulary.
"""

import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from anyascii import anyascii

from tulkur.text.words import fold_word
from tulkur.utils.jit import jit_function

STEM_LENGTHS = (None, 5, 3)
"""The prefix length at each back-off level. Words that share a key share all later keys too."""
LEVEL_COUNT = len(STEM_LENGTHS)
WORD_LEVEL = 0  # the level of whole words
MAX_SPELLING_LENGTH = 15  # letters that spelling similarity compares
_FIRST_CJK_CHARACTER = "\u2e80"
_EQUIVALENT_LETTERS = str.maketrans("kqzywj", "ccsivi")
_REDUNDANT_LETTER = re.compile(r"([a-z])(?=\1)|(?<=[tck])h|'")


class EncodedSide(NamedTuple):
    """The source or the target sentences of a corpus, and the features of their distinct words."""

    offsets: np.ndarray  # int64 [sentences + 1]: each sentence's range in `word_ids`
    word_ids: np.ndarray  # int32 [tokens]: row indices of the three arrays below
    keys: np.ndarray  # int64 [words, LEVEL_COUNT]: nonzero 31-bit hashes
    spellings: np.ndarray  # uint8 [words, 1 + MAX_SPELLING_LENGTH]: the length, then the letters
    signatures: np.ndarray  # int64 [words]: a bit set of hashed letter bigrams


@lru_cache(maxsize=1 << 17)
def _compute_word_features(word: str) -> tuple[tuple[int, ...], bytes, int]:
    """Return the word's row of `EncodedSide.keys`, `spellings` and `signatures`."""
    word = fold_word(word)
    transliterated = anyascii(word).lower() or word
    # Stems ignore accents, which inflection often moves. Han characters would become homophones.
    stem_text = transliterated if word < _FIRST_CJK_CHARACTER else word
    forms = (word if length is None else stem_text[:length] for length in STEM_LENGTHS)
    keys = tuple(zlib.crc32(form.encode(errors="replace")) >> 1 or 1 for form in forms)

    phonetic = transliterated.replace("ph", "f").translate(_EQUIVALENT_LETTERS)
    phonetic = _REDUNDANT_LETTER.sub("", phonetic) or transliterated
    letters = phonetic.encode(errors="replace")[:MAX_SPELLING_LENGTH]
    signature = 0
    for previous_letter, letter in zip(b"^" + letters, letters, strict=False):
        signature |= 1 << (previous_letter * 37 + letter) * 41 % 251 % 63
    spelling = bytes([len(letters)]) + letters.ljust(MAX_SPELLING_LENGTH, b"\0")
    return keys, spelling, signature


class SideEncoder:
    """Builds an `EncodedSide` one sentence at a time."""

    def __init__(self) -> None:
        self.word_to_id: defaultdict[str, int] = defaultdict(count().__next__)
        self._word_ids = array("i")
        self._offsets = array("q", [0])

    def add_sentence(self, words: Sequence[str]) -> None:
        """Append a sentence, and assign ids to its new words."""
        self._word_ids.extend(map(self.word_to_id.__getitem__, words))
        self._offsets.append(len(self._word_ids))

    def build_side(self) -> EncodedSide:
        """Return the arrays for all sentences added so far."""
        features = [_compute_word_features(word) for word in self.word_to_id]
        spellings = bytearray().join(spelling for _, spelling, _ in features)
        return EncodedSide(
            offsets=np.array(self._offsets, np.int64),
            word_ids=np.array(self._word_ids, np.int32),
            keys=np.array([keys for keys, _, _ in features], np.int64).reshape(-1, LEVEL_COUNT),
            spellings=np.frombuffer(spellings, np.uint8).reshape(-1, 1 + MAX_SPELLING_LENGTH),
            signatures=np.array([signature for _, _, signature in features], np.int64),
        )


def encode_sentences(sentences: Iterable[Sequence[str]]) -> EncodedSide:
    """Encode sentences, each a sequence of words. Word ids are in order of first occurrence."""
    encoder = SideEncoder()
    for words in sentences:
        encoder.add_sentence(words)
    return encoder.build_side()


def select_sentences(side: EncodedSide, sentence_indices: np.ndarray) -> EncodedSide:
    """Return the sentences at `sentence_indices`. The word features are shared with `side`."""
    lengths = np.diff(side.offsets)[sentence_indices]
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    shifts = np.repeat(side.offsets[sentence_indices] - offsets[:-1], lengths)
    token_indices = np.arange(offsets[-1]) + shifts
    return side._replace(offsets=offsets, word_ids=side.word_ids[token_indices])


@jit_function
def hash_pairs(source: EncodedSide, target: EncodedSide) -> np.ndarray:
    """Return int64 [pairs]: a hash of each pair's words, which identifies the training pairs."""
    hashes = np.zeros(len(source.offsets) - 1, np.int64)
    for pair_index in range(len(hashes)):
        pair_hash = 0
        for side in (source, target):
            for token_index in range(side.offsets[pair_index], side.offsets[pair_index + 1]):
                key = side.keys[side.word_ids[token_index], WORD_LEVEL]
                pair_hash = (pair_hash ^ pair_hash >> 29 ^ key) * 0x2545F4914F6CDD1D
            pair_hash += 1
        hashes[pair_index] = pair_hash
    return hashes
