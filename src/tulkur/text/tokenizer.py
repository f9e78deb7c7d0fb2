"""Tokenizers: the protocol that models use, and its SentencePiece and word-level forms."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Protocol, Self, override

from sentencepiece import SentencePieceProcessor

from tulkur.text.placeholders import NATIVE_PLACEHOLDERS, PlaceholderStyle

EOS_TOKEN = "</s>"
UNK_TOKEN = "<unk>"
UNK_SENTINEL = "\uffff"  # a noncharacter, so it can stand for the unknown token in decoded text
MAX_LEADING_TAGS = 8
MIN_PARALLEL_BATCH_SIZE = 64  # a smaller batch does not repay starting threads
_CONTROL_TOKENS = {"<pad>", "<s>", "", "<0x0A>", "<0x0D>"}
# OPUS-MT's and Tulkur's >>de<<, MADLAD's <2de>, M2M100's __de__, NLLB's deu_Latn, mBART's de_DE.
_LANGUAGE_TAG = re.compile(
    r">>(.*)<<|<2([a-z]{2,3}(?:[_-]\w+)*)>|__([a-z]{2,3}(?:[_-]\w+)*)__|([a-z]{2,4}_[A-Z]\w+)"
)


def parse_language_tag(token: str) -> str | None:
    """Return the language code in `token`, if it is spelled as some family's language tag."""
    match = _LANGUAGE_TAG.fullmatch(token)
    return match[match.lastindex or 0] if match else None


class Tokenizer(Protocol):
    """Converts between text and token ids.

    An implementation inherits from this class, sets the attributes, and defines `tokens`,
    `encode_text` and `decode`. Tokenizers are equal if they have the same tokens.
    """

    size: int
    eos_id: int
    unk_id: int
    subwords: bytes | None = None
    """The serialized SentencePiece model, which is saved with a model."""
    pieces: list[str] | None = None
    """The tokens by id, which are saved too, unless they are those of `subwords`."""
    tokenizer_json: bytes | None = None
    """The content of a `tokenizer.json`, which is saved instead of the two above."""
    special_tokens: frozenset[str] = frozenset()
    """The tokens that stand for no text, such as `<mask>` and NLLB's language tags."""

    @property
    @abstractmethod
    def tokens(self) -> list[str]:
        """The tokens by id. A subword that starts a word starts with ▁."""

    @abstractmethod
    def encode_text(self, text: str) -> list[int]:
        """Return the ids of ordinary text. Text that spells a special token stays text."""

    @abstractmethod
    def decode(self, ids: Sequence[int], unknown: str = "") -> str:
        """Return the text of `ids`, with `unknown` for each unknown token."""

    def add_tokens(self, tokens: Sequence[str], special: bool = False) -> Self:
        """Return a tokenizer with `tokens` at the next ids. They must be new.

        Unless `special` is true, they are subwords or characters, which text is encoded with.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot add tokens")

    def __eq__(self, other: object) -> bool:
        return self.tokens == getattr(other, "tokens", None)

    @cached_property
    def control_token_ids(self) -> tuple[int, ...]:
        """The ids that search must not generate: they have no text, or would break the line."""
        ids = {*self.special_token_ids, *self._tag_ids}
        for index, token in enumerate(self.tokens):
            if token in _CONTROL_TOKENS or "\n" in token or "\r" in token:
                ids.add(index)
        return tuple(sorted(ids))

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The ids of `special_tokens`, without `eos_id` and `unk_id`."""
        if not self.special_tokens:
            return frozenset()
        ids = {index for index, token in enumerate(self.tokens) if token in self.special_tokens}
        return frozenset(ids - {self.eos_id, self.unk_id})

    @cached_property
    def has_letters(self) -> list[bool]:
        """For each id, whether its token has a letter."""
        return [any(map(str.isalpha, token)) for token in self.tokens]

    @cached_property
    def final_letter_counts(self) -> Counter[str]:
        """For each letter, the number of tokens that end with it."""
        return Counter(token[-1] for token in self.tokens if token[-1:].isalpha())

    @cached_property
    def language_tokens(self) -> dict[str, int]:
        """The ids of a multilingual model's language tags, by the spelling `>>code<<`.

        Prompts and input lines use that spelling for every family: `>>deu_Latn<<` is NLLB's
        `deu_Latn`, and `>>de<<` is M2M100's `__de__` and MADLAD's `<2de>`.
        """
        return {
            f">>{code}<<": index
            for index, token in enumerate(self.tokens)
            if token.startswith((">>", "<2")) or token in self.special_tokens
            if (code := parse_language_tag(token)) is not None
        }

    @cached_property
    def _tag_ids(self) -> frozenset[int]:
        return frozenset(self.language_tokens.values())

    @cached_property
    def _ids_before_tag(self) -> list[int]:
        """MADLAD's tags are ordinary pieces, so it was trained with a ▁ before each."""
        tags = {self.tokens[index] for index in self._tag_ids} - self.special_tokens
        return self.tokens_to_ids(["▁"]) if any(tag.startswith("<2") for tag in tags) else []

    @cached_property
    def placeholder_style(self) -> PlaceholderStyle:
        """The placeholders that stand for masked spans in this tokenizer's input."""
        return "native" if NATIVE_PLACEHOLDERS[0] in self.tokens else "ascii"

    @cached_property
    def _ids_by_token(self) -> dict[str, int]:
        ids = {token: index for index, token in enumerate(self.tokens)}
        ids.pop(EOS_TOKEN, None)  # in text, it must not end the sentence
        return ids

    def encode_batch(self, texts: Sequence[str], thread_count: int) -> list[list[int]]:
        """Return what `encode` returns for each text, using up to `thread_count` threads."""
        return list(map(self.encode, texts))

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, which may start with language tokens, without `eos_id`."""
        tag_ids, text = self._split_tags(text)
        return tag_ids + self.encode_text(text)

    def _split_tags(self, text: str) -> tuple[list[int], str]:
        """Return the ids of the language tokens that start `text`, and the text after them."""
        tag_ids: list[int] = []
        while text.startswith(">>") and len(tag_ids) < MAX_LEADING_TAGS:
            name, delimiter, remainder = text.partition("<<")
            if name + delimiter not in self.language_tokens:
                break
            tag_ids += [*self._ids_before_tag, self.language_tokens[name + delimiter]]
            text = remainder.lstrip()
        return tag_ids, text

    def convert_ids_to_pieces(self, ids: Sequence[int], unknown: str) -> list[str]:
        """Return the pieces of `ids` that stand for text, with `unknown` for `unk_id`."""
        pieces = self.pieces or self.tokens
        return [
            unknown if token_id == self.unk_id else pieces[token_id]
            for token_id in ids
            if (unknown or token_id != self.unk_id) and token_id not in self.special_token_ids
        ]

    def tokens_to_ids(self, tokens: Sequence[str]) -> list[int]:
        """Return the id of each token, or `unk_id` for one that the vocabulary lacks."""
        ids = self._ids_by_token
        return [ids.get(token, self.unk_id) for token in tokens]

    def find_word_starts(self, ids: Sequence[int]) -> list[int]:
        """Return the positions in `ids` of the tokens that start a word."""
        return [
            position
            for position, token_id in enumerate(ids)
            if position == 0 or self.tokens[token_id].startswith("▁")
        ]

    def count_prefix_tokens(self, ids: Sequence[int], prefix: str) -> int:
        """Return how many of a source's first `ids` are its language tokens, or else `prefix`."""
        prefix_ids = self.encode(prefix.strip())
        tag_end = len(self._ids_before_tag)
        while tag_end < len(ids) and ids[tag_end] in self._tag_ids:
            tag_end += 1
        has_tags = tag_end > len(self._ids_before_tag)
        if has_tags and list(ids[: len(prefix_ids)]) != prefix_ids:
            return tag_end
        return max(len(prefix_ids), tag_end if has_tags else 0)

    def has_unknown_tokens(self, text: str) -> bool:
        """Return whether the encoding of `text` contains `unk_id`."""
        return self.unk_id in self.encode(text)


class SentencePieceTokenizer(Tokenizer):
    """Splits text with a SentencePiece model. `pieces` renumbers its tokens, as in OPUS-MT.

    `added_tokens` are pieces that are matched in the text before it is split, as in `transformers`.
    """

    def __init__(
        self,
        subwords: bytes,
        pieces: Sequence[str] | None = None,
        special_tokens: Collection[str] = (),
        added_tokens: Collection[str] = (),
    ) -> None:
        self.subwords = subwords
        self.special_tokens = frozenset(special_tokens)
        self.added_tokens = frozenset(added_tokens)
        self.sentencepiece = SentencePieceProcessor()
        self.sentencepiece.load_from_serialized_proto(subwords)  # rejects an empty file
        if pieces is None:
            self.size = self.sentencepiece.get_piece_size()
            self.eos_id = self.sentencepiece.eos_id()
            self.unk_id = self.sentencepiece.unk_id()
            if self.eos_id < 0:
                raise ValueError(f"the vocabulary needs both {EOS_TOKEN} and {UNK_TOKEN}")
        else:
            self.pieces = list(pieces)
            self.size = len(self.pieces)
            self.eos_id, self.unk_id = find_special_ids(self.pieces)

    @cached_property
    @override
    def tokens(self) -> list[str]:
        return self.pieces or self.sentencepiece.id_to_piece(list(range(self.size)))

    @override
    def encode_text(self, text: str) -> list[int]:
        if self.pieces is None:
            return self.sentencepiece.encode(text)
        if not self.added_tokens:
            return self.tokens_to_ids(self.sentencepiece.encode(text, out_type=str))
        tokens: list[str] = []
        for part in self._added_token_pattern.split(text):
            is_added = part in self.added_tokens
            tokens += [part] if is_added else self.sentencepiece.encode(part, out_type=str)
        return self.tokens_to_ids(tokens)

    @override
    def encode_batch(self, texts: Sequence[str], thread_count: int) -> list[list[int]]:
        if len(texts) < MIN_PARALLEL_BATCH_SIZE or self.added_tokens:
            return super().encode_batch(texts, thread_count)
        tag_lists, remainders = zip(*map(self._split_tags, texts), strict=True)
        results = self.sentencepiece.encode(
            list(remainders), out_type=int if self.pieces is None else str, num_threads=thread_count
        )
        id_lists = results if self.pieces is None else map(self.tokens_to_ids, results)
        return [tag_ids + ids for tag_ids, ids in zip(tag_lists, id_lists, strict=True)]

    @cached_property
    def _added_token_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.added_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @override
    def add_tokens(self, tokens: Sequence[str], special: bool = False) -> Self:
        from sentencepiece import sentencepiece_model_pb2

        assert self.subwords is not None
        pieces = [*self.tokens, *tokens]
        if special:
            special_tokens = self.special_tokens.union(tokens)
            return type(self)(self.subwords, pieces, special_tokens, self.added_tokens)
        proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        proto.ParseFromString(self.subwords)
        subwords = {piece.piece for piece in proto.pieces}
        min_score = min(piece.score for piece in proto.pieces)
        for token in tokens:
            if token not in subwords:
                proto.pieces.add(piece=token, score=min_score)
        return type(self)(proto.SerializeToString(), pieces, self.special_tokens, self.added_tokens)

    @override
    def decode(self, ids: Sequence[int], unknown: str = "") -> str:
        if self.pieces is None and not unknown:
            if self.unk_id in ids:
                ids = [token for token in ids if token != self.unk_id]
            return self.sentencepiece.decode(list(ids))
        # A joint vocabulary has the other side's tokens, which SentencePiece returns with their ▁.
        pieces = self.convert_ids_to_pieces(ids, unknown)
        if self.added_tokens:  # encoding dropped the space before an added word
            pieces = [
                f"▁{piece}" if len(piece) > 1 and piece in self.added_tokens else piece
                for piece in pieces
            ]
        text = self.sentencepiece.decode_pieces(pieces)
        return text.replace("▁", " ").strip(" ")


class WordLevelTokenizer(Tokenizer):
    """Splits text at spaces, for input that the user has already tokenized."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self.pieces = list(pieces)
        self.size = len(self.pieces)
        self.eos_id, self.unk_id = find_special_ids(self.pieces)

    @property
    @override
    def tokens(self) -> list[str]:
        return self.pieces or []

    @cached_property
    @override
    def placeholder_style(self) -> PlaceholderStyle:
        return "pretokenized"

    @override
    def encode_text(self, text: str) -> list[int]:
        return self.tokens_to_ids([word for word in text.split(" ") if word])

    @override
    def decode(self, ids: Sequence[int], unknown: str = "") -> str:
        return " ".join(self.convert_ids_to_pieces(ids, unknown))

    @override
    def add_tokens(self, tokens: Sequence[str], special: bool = False) -> Self:
        return type(self)([*self.tokens, *tokens])

    @override
    def find_word_starts(self, ids: Sequence[int]) -> list[int]:
        return list(range(len(ids)))


def find_special_ids(tokens: Sequence[str]) -> tuple[int, int]:
    """Return the ids of the end token and the unknown token."""
    ids = {token: index for index, token in enumerate(tokens) if token in (EOS_TOKEN, UNK_TOKEN)}
    if len(ids) < 2:
        raise ValueError(f"the vocabulary needs both {EOS_TOKEN} and {UNK_TOKEN}")
    return ids[EOS_TOKEN], ids[UNK_TOKEN]


def list_tokens_by_id(ids_by_token: Mapping[str, int]) -> list[str]:
    """Invert a vocabulary. An id that it skips gets an empty token."""
    ids = ids_by_token.values()
    if not ids or min(ids) < 0 or max(ids) >= 2 * len(ids):
        raise ValueError("the vocabulary's ids do not count up from 0")
    tokens = [""] * (max(ids) + 1)
    for token, index in ids_by_token.items():
        tokens[index] = token
    return tokens
