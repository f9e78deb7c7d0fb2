"""From texts to windows of token ids that fit an encoder, and from subwords back to words."""

import math
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import tokenizers

from tulkur.errors import TulkurError
from tulkur.ops.interface import Ints, compute_packed_positions
from tulkur.text.scripts import is_unspaced

CONTEXT_FRACTION = 1 / 8  # of a window, which it shares with each neighbour
FIRST_UNSPACED_CHARACTER = "\u0e00"


class Window(NamedTuple):
    """One input sequence. The cores of a text's windows partition its subwords."""

    ids: list[int]  # the first special token, the prefix, subwords, and the last special token
    text_start: int  # the index of the first subword after the prefix
    core: slice


class JoinedWords(NamedTuple):
    """A text, and the character offsets [words] of its words."""

    text: str
    starts: list[int]
    ends: list[int]


class WindowTokenizer:
    """Splits a text into subwords, and an over-long text into overlapping windows.

    Raises:
        TulkurError: If `prefix` leaves less than half of `max_length` for the text.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, max_length: int, prefix: str) -> None:
        tokenizer.encode_special_tokens = True  # [SEP] in a text is text
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.prefix = prefix
        reserved_count = len(tokenizer.encode(prefix.rstrip()).ids)
        if 2 * reserved_count > max_length:
            raise TulkurError(
                f"--encoder-prefix and the special tokens take {reserved_count} of the encoder's "
                f"{max_length} positions; expected at most half"
            )

    def tokenize_text(self, text: str) -> tuple[list[Window], tokenizers.Encoding]:
        """Return the windows of `text`, and the encoding of the prefix and `text` together."""
        text = text.encode(errors="replace").decode()  # the library rejects lone surrogates
        encoding = self.tokenizer.encode((self.prefix + text).rstrip())
        ids = encoding.ids
        text_start = 1
        if self.prefix:
            prefix_end = len(self.prefix.rstrip())
            offsets = encoding.offsets
            while text_start < len(ids) - 1 and offsets[text_start][1] <= prefix_end:
                text_start += 1
        if len(ids) <= self.max_length:
            return [Window(ids, text_start, slice(text_start, len(ids) - 1))], encoding
        return self._split_into_windows(ids, text_start), encoding

    def _split_into_windows(self, ids: list[int], text_start: int) -> list[Window]:
        subwords = ids[text_start:-1]
        capacity = self.max_length - text_start - 1
        context_size = int(capacity * CONTEXT_FRACTION)
        window_count = math.ceil(len(subwords) / (capacity - 2 * context_size))
        boundaries = [len(subwords) * index // window_count for index in range(window_count + 1)]
        windows = []
        for core_start, core_end in pairwise(boundaries):
            start = max(0, core_start - context_size)
            window_ids = [*ids[:text_start], *subwords[start : core_end + context_size], ids[-1]]
            shift = text_start - start
            core = slice(core_start + shift, core_end + shift)
            windows.append(Window(window_ids, text_start, core))
        return windows

    def map_subwords(
        self, words: JoinedWords, encoding: tokenizers.Encoding, text_start: int
    ) -> tuple[Ints, Ints]:
        """Return the subword indices and the word indices of the pairs that overlap, in order.

        A subword that spans several words has a pair for each. One that lies between two words,
        such as a lone ▁, belongs to the second.
        """
        offsets = np.fromiter(chain.from_iterable(encoding.offsets[text_start:-1]), np.int64)
        offsets -= len(self.prefix)
        last_word = len(words.ends) - 1
        first_words = np.minimum(np.searchsorted(words.ends, offsets[0::2], "right"), last_word)
        end_words = np.searchsorted(words.starts, offsets[1::2])
        counts = np.maximum(end_words - first_words, 1).astype(np.int32)
        subword_indices = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        word_indices = first_words[subword_indices] + compute_packed_positions(counts)
        # Subwords that start in the same word may each span several.
        order = np.argsort(word_indices, kind="stable")
        return subword_indices[order], word_indices[order].astype(np.int32)


def join_words(words: Sequence[str]) -> JoinedWords:
    """Join `words` with spaces, except between two characters of scripts that use none."""
    parts: list[str] = []
    starts = []
    ends = []
    offset = 0
    last_character = ""
    for word in words:
        is_attached = (
            last_character >= FIRST_UNSPACED_CHARACTER
            and is_unspaced(last_character)
            and is_unspaced(word[:1])
        )
        if word and last_character and not is_attached:
            parts.append(" ")
            offset += 1
        parts.append(word)
        starts.append(offset)
        offset += len(word)
        ends.append(offset)
        last_character = word[-1:] or last_character
    return JoinedWords("".join(parts), starts, ends)
