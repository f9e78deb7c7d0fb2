"""Tokenizing a list of words as running text, and finding the subwords of each word."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tulkur.text.word_tokenizer import is_joined

if TYPE_CHECKING:
    import tokenizers


class SubwordSpans(NamedTuple):
    """An encoder's input for a sentence."""

    ids: list[int]  # with a special token at each end
    # [words + 1]: the range in `ids` of each word, and then that of the last special token. It is
    # never empty, and a subword that covers two words is in both ranges.
    starts: np.ndarray
    ends: np.ndarray


def find_subword_spans(tokenizer: tokenizers.Tokenizer, words: Sequence[str]) -> SubwordSpans:
    """Tokenize `words` with the spacing of ordinary text, on which encoders are pretrained."""
    text = ""
    word_starts = []
    word_ends = []
    is_in_quotation = False
    for index, word in enumerate(words):
        if index:
            previous_word = words[index - 1]
            is_inside_quote = is_in_quotation and '"' in (previous_word, word)
            text += "" if is_inside_quote or is_joined(previous_word, word) else " "
        is_in_quotation ^= word == '"'
        word_starts.append(len(text))
        text += word
        word_ends.append(len(text))
    encoding = tokenizer.encode(text.encode(errors="replace").decode())  # no lone surrogates
    last_index = len(encoding.ids) - 1
    subword_starts, subword_ends = np.array(encoding.offsets[1:-1], np.int64).reshape(-1, 2).T
    starts = 1 + np.searchsorted(subword_ends, word_starts, "right")
    ends = np.maximum(1 + np.searchsorted(subword_starts, word_ends), starts + 1)
    return SubwordSpans(
        encoding.ids, np.append(starts, last_index), np.append(ends, last_index + 1)
    )
