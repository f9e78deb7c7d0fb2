"""Guards for the words that a model is unable to copy, and would therefore "correct"."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache

from rapidfuzz.distance import OSA

from tulkur.correction.edit_types import MIN_SPELLING_SIMILARITY, have_same_stem
from tulkur.text.tokenizer import Tokenizer

CACHE_SIZE = 1 << 16
MIN_RARE_WORD_SUBWORDS = 3
# A letter of an alphabet is familiar if at least one subword in this many contains it.
SUBWORDS_PER_FAMILIAR_LETTER = 1000
MAX_FAMILIAR_COUNT = 30  # or this many subwords, since a large vocabulary has many alphabets
_BYTE_SUBWORD = re.compile("<0x[0-9A-F]{2}>")
_LATIN_LETTER = re.compile("[\u00c0-\u024f\u1e00-\u1eff]")  # beyond ASCII


class RareWordGuard:
    """Judges words by how a model's target `tokenizer` splits them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.cannot_copy = lru_cache(CACHE_SIZE)(self._check_cannot_copy)

    @cached_property
    def _subword_counts(self) -> Counter[str]:
        """The number of subwords that contain each letter, in either case."""
        return Counter(letter for token in self.tokenizer.tokens for letter in set(token.lower()))

    def _check_cannot_copy(self, token: str) -> bool:
        """Return whether `token` has a character that the model hardly saw in training."""
        ids = self.tokenizer.encode(token)
        if self.tokenizer.decode(ids) != token:
            return True
        if token.isascii():
            return False
        if not unicodedata.is_normalized("NFC", token):
            return True
        if any(_BYTE_SUBWORD.search(self.tokenizer.tokens[token_id]) for token_id in ids):
            return True
        min_count = min(self.tokenizer.size // SUBWORDS_PER_FAMILIAR_LETTER, MAX_FAMILIAR_COUNT)
        letters = _LATIN_LETTER.findall(token.lower())
        return any(self._subword_counts[letter] < min_count for letter in letters)

    def garbles_rare_word(self, old_tokens: Sequence[str], new_tokens: Sequence[str]) -> bool:
        """Return whether an edit removes a rare word without a plausible form of it in its place.

        Plausible are another case or ending, and a similar spelling that has fewer subwords.
        """
        candidates = [*new_tokens, " ".join(new_tokens)]
        return any(
            not any(self._is_plausible_form(word, candidate) for candidate in candidates)
            for word in old_tokens
            if word.isalpha() and self._count_subwords(word) >= MIN_RARE_WORD_SUBWORDS
        )

    def _is_plausible_form(self, word: str, candidate: str) -> bool:
        if word.lower() in "".join(candidate.lower().split()):
            return True
        if word.islower() and have_same_stem(word, candidate):
            return True
        similarity = OSA.normalized_similarity(word.lower(), candidate.lower())
        subword_count = self._count_subwords(candidate)
        is_commoner = subword_count < min(self._count_subwords(word), MIN_RARE_WORD_SUBWORDS)
        return similarity >= MIN_SPELLING_SIMILARITY and is_commoner

    def _count_subwords(self, text: str) -> int:
        return len(self.tokenizer.encode(text))
