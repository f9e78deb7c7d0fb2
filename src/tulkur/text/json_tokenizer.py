"""The tokenizer for Hugging Face's `tokenizer.json`, such as BART's byte-level BPE."""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Self, override

import tokenizers

from tulkur.text.tokenizer import (
    UNK_TOKEN,
    SentencePieceTokenizer,
    Tokenizer,
    find_special_ids,
    list_tokens_by_id,
)

_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")  # as the error handler surrogateescape writes it
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level BPE writes a printable byte as its Latin-1 character, and the others from U+0100 on.
_BYTES_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte
    for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE_BYTES)))
}


class JsonTokenizer(Tokenizer):
    """Splits text with the `tokenizers` library, without its post-processor.

    Raises:
        ValueError: If `tokenizer_json` is malformed.
    """

    def __init__(self, tokenizer_json: bytes, special_tokens: Collection[str] = ()) -> None:
        self.tokenizer_json = tokenizer_json
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(tokenizer_json)
        except Exception as error:  # the library has no exception class
            raise ValueError(str(error)) from error
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        self._added_tokens = self._backend.get_added_tokens_decoder()
        self.pieces = list_tokens_by_id(self._backend.get_vocab())
        self.size = len(self.pieces)
        self.eos_id, self.unk_id = find_special_ids(self.pieces)
        declared_tokens = [token.content for token in self._added_tokens.values() if token.special]
        self.special_tokens = frozenset([*declared_tokens, *special_tokens])
        self._is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)

    @cached_property
    @override
    def tokens(self) -> list[str]:
        pieces = self.pieces or []
        if not self._is_byte_level:
            return pieces
        return [
            piece if index in self._added_tokens else _spell_byte_level_piece(piece)
            for index, piece in enumerate(pieces)
        ]

    @override
    def encode_text(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # the library rejects lone surrogates
        ids = self._backend.encode(text, add_special_tokens=False).ids
        if self._reserved_ids.isdisjoint(ids):
            return ids
        # A unigram model lists its special tokens as pieces, so it matches them in text.
        return [piece_id for token_id in ids for piece_id in self._spell_out(token_id)]

    @cached_property
    def _reserved_ids(self) -> frozenset[int]:
        return frozenset([self.eos_id, *self.special_token_ids])

    def _spell_out(self, token_id: int) -> list[int]:
        """Return the ids of the characters of a special token, and any other id unchanged."""
        if token_id not in self._reserved_ids:
            return [token_id]
        return self.tokens_to_ids(list(self.tokens[token_id]))

    @override
    def decode(self, ids: Sequence[int], unknown: str = "") -> str:
        pieces = self.convert_ids_to_pieces(ids, unknown)
        pieces = [f"▁{piece}" if piece in self._word_tokens else piece for piece in pieces]
        decoder = self._backend.decoder
        text = decoder.decode(pieces) if decoder and pieces else " ".join(pieces)
        return str(text).strip(" ")

    @cached_property
    def _word_tokens(self) -> frozenset[str]:
        """The added words whose encoding drops the preceding space, which decoding restores."""
        return frozenset(
            token.content
            for token in self._added_tokens.values()
            if len(token.content) > 1 and not token.special and not self._is_byte_level
            if self.encode_text(f"a {token.content}") == self.encode_text(f"a{token.content}")
        )

    @override
    def add_tokens(self, tokens: Sequence[str], special: bool = False) -> Self:
        content = json.loads(self._backend.to_str())
        for token_id, token in enumerate(tokens, self.size):
            entry: dict[str, Any] = {"id": token_id, "content": token, "special": special}
            entry |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
            if special or self._is_byte_level:
                content.setdefault("added_tokens", []).append(entry)
            else:
                _append_piece(content, token, token_id)
        return type(self)(json.dumps(content, ensure_ascii=False).encode(), self.special_tokens)


def remove_last_token(tokenizer: Tokenizer) -> JsonTokenizer:
    """Return a `JsonTokenizer` for BPE without its last token, which must be a special one."""
    assert tokenizer.tokenizer_json is not None
    last_token = tokenizer.tokens[-1]
    content = json.loads(tokenizer.tokenizer_json)
    content["model"]["vocab"].pop(last_token, None)
    added_tokens = content["added_tokens"]
    content["added_tokens"] = [token for token in added_tokens if token["content"] != last_token]
    return JsonTokenizer(json.dumps(content).encode(), tokenizer.special_tokens - {last_token})


def convert_sentencepiece(tokenizer: SentencePieceTokenizer) -> bytes:
    """Return a `tokenizer.json` with the same ids and subword segmentation."""
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    proto.ParseFromString(tokenizer.subwords)
    scores = {piece.piece: piece.score for piece in proto.pieces}
    pieces = [piece or f"<unused{index}>" for index, piece in enumerate(tokenizer.tokens)]
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        ids = {piece: index for index, piece in enumerate(pieces)}
        merges = [
            (piece[:offset], piece[offset:])
            for piece in sorted(scores.keys() & ids.keys(), key=lambda key: (-scores[key], key))
            if piece not in tokenizer.special_tokens
            for offset in range(1, len(piece))
            if piece[:offset] in ids and piece[offset:] in ids
        ]
        model: Any = tokenizers.models.BPE(ids, merges, unk_token=UNK_TOKEN, fuse_unk=True)
    else:
        vocabulary = [(piece, scores.get(piece, 0.0)) for piece in pieces]
        model = tokenizers.models.Unigram(vocabulary, tokenizer.unk_id)
    backend = tokenizers.Tokenizer(model)
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = tokenizers.normalizers.Precompiled(charsmap)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(sorted(tokenizer.special_tokens.intersection(pieces)))
    backend.add_tokens(sorted(tokenizer.added_tokens))
    return str(backend.to_str()).encode()


def _append_piece(content: dict[str, Any], piece: str, piece_id: int) -> None:
    """Add `piece` to the subword model, so that it starts no new word as an added token does.

    The library numbers added tokens after the model's pieces, so they become pieces first.
    """
    vocabulary = content["model"]["vocab"]
    added_ids = {token["content"]: token["id"] for token in content.get("added_tokens", [])}
    new_ids = {token: index for token, index in added_ids.items() if index >= len(vocabulary)}
    new_ids[piece] = piece_id
    if isinstance(vocabulary, dict):
        vocabulary.update(new_ids)
    else:
        min_score = min(score for _, score in vocabulary)
        vocabulary += [[token, min_score] for token in sorted(new_ids, key=new_ids.__getitem__)]


def _spell_byte_level_piece(piece: str) -> str:
    """Return `piece` as SentencePiece spells it: ▁ for a space, <0xE2> for part of a character."""
    if not all(character in _BYTES_BY_CHARACTER for character in piece):
        return piece
    text = bytes(map(_BYTES_BY_CHARACTER.__getitem__, piece)).decode(errors="surrogateescape")
    text = _UNDECODABLE_BYTE.sub(lambda match: f"<0x{ord(match[0]) & 0xFF:02X}>", text)
    return text.replace(" ", "▁")
