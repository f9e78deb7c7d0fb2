"""Moses tokenization followed by subword-nmt's BPE, as in Argos packages with a `bpe.model`."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Self, override

from tulkur.text.tokenizer import EOS_TOKEN, UNK_TOKEN, Tokenizer, find_special_ids

CONTINUATION_SUFFIX = "@@"
END_OF_WORD = "</w>"
VERSION_HEADER = "#version:"
MAX_WORD_LENGTH = 200  # a longer word is merged in parts, since merging takes quadratic time
MAX_CACHED_WORDS = 100_000
_RESERVED_TOKENS = {EOS_TOKEN, UNK_TOKEN, "<s>", "<pad>", ""}


class MosesBpeTokenizer(Tokenizer):
    """Normalizes and tokenizes text by Moses's rules for `language`, and applies BPE merges.

    `pieces` mark a subword that does not end its word with `@@`. `tokens` instead mark one that
    does with a final ▁, so that they concatenate to the text.

    Raises:
        ValueError: If `codes`, the content of a subword-nmt codes file, is malformed.
    """

    def __init__(self, codes: str, pieces: Sequence[str], language: str) -> None:
        self.codes = codes
        self.language = language
        self.pieces = list(pieces)
        self.size = len(self.pieces)
        self.eos_id, self.unk_id = find_special_ids(self.pieces)
        lines = codes.rstrip("\r\n").split("\n")
        has_header = lines[0].startswith(VERSION_HEADER)
        # Version 0.1 has the end of a word as a separate symbol, and 0.2 joins it to a character.
        self._joins_end_of_word = has_header and lines[0].split()[-1] != "0.1"
        self._merge_ranks: dict[tuple[str, ...], int] = {}
        for line_number, line in enumerate(lines, 1):
            if line_number == 1 and has_header:
                continue
            pair = tuple(line.strip("\r ").split(" "))
            if len(pair) != 2:
                raise ValueError(f"line {line_number} is not two subwords separated by a space")
            self._merge_ranks.setdefault(pair, line_number)
        self._ids_by_word: dict[str, list[int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.codes, self.pieces, self.language)

    @cached_property
    def _moses(self) -> Any:
        """The normalizer, the tokenizer and the detokenizer."""
        import sacremoses

        return (
            sacremoses.MosesPunctNormalizer(self.language),
            sacremoses.MosesTokenizer(self.language),
            sacremoses.MosesDetokenizer(self.language),
        )

    @cached_property
    @override
    def tokens(self) -> list[str]:
        return [_respell_piece(piece) for piece in self.pieces or ()]

    @override
    def encode_text(self, text: str) -> list[int]:
        normalizer, tokenizer, _ = self._moses
        if len(self._ids_by_word) > MAX_CACHED_WORDS:
            self._ids_by_word = {}
        ids_by_word = self._ids_by_word
        ids = []
        for word in tokenizer.tokenize(normalizer.normalize(text)):
            if word not in ids_by_word:
                ids_by_word[word] = self.tokens_to_ids(self._split_word(word))
            ids += ids_by_word[word]
        return ids

    def _split_word(self, word: str) -> list[str]:
        """Return the subwords of `word`, spelled as in `tokens`."""
        symbols = [*word, END_OF_WORD]
        if self._joins_end_of_word:
            symbols[-2:] = [word[-1] + END_OF_WORD]
        subwords = []
        for start in range(0, len(symbols), MAX_WORD_LENGTH):
            subwords += self._apply_merges(symbols[start : start + MAX_WORD_LENGTH])
        if subwords[-1] == END_OF_WORD:
            subwords.pop()
        subwords[-1] = subwords[-1].removesuffix(END_OF_WORD) + "▁"
        return subwords

    def _apply_merges(self, symbols: list[str]) -> list[str]:
        ranks = self._merge_ranks
        while pairs := [pair for pair in pairwise(symbols) if pair in ranks]:
            left, right = min(pairs, key=ranks.__getitem__)
            merged: list[str] = []
            for symbol in symbols:
                if symbol == right and merged and merged[-1] == left:
                    merged[-1] += symbol
                else:
                    merged.append(symbol)
            symbols = merged
        return symbols

    @override
    def decode(self, ids: Sequence[int], unknown: str = "") -> str:
        *_, detokenizer = self._moses
        text = " ".join(self.convert_ids_to_pieces(ids, unknown))
        words = f"{text} ".replace(f"{CONTINUATION_SUFFIX} ", "").split()
        return str(detokenizer.detokenize(words))

    @override
    def find_word_starts(self, ids: Sequence[int]) -> list[int]:
        pieces = self.pieces or []
        return [
            position
            for position in range(len(ids))
            if position == 0 or not pieces[ids[position - 1]].endswith(CONTINUATION_SUFFIX)
        ]

    @override
    def add_tokens(self, tokens: Sequence[str], special: bool = False) -> Self:
        return type(self)(self.codes, [*(self.pieces or ()), *tokens], self.language)


def _respell_piece(piece: str) -> str:
    if piece in _RESERVED_TOKENS or (piece.startswith(">>") and piece.endswith("<<")):
        return piece
    if piece.endswith(CONTINUATION_SUFFIX):
        return piece.removesuffix(CONTINUATION_SUFFIX)
    return f"{piece}▁"
