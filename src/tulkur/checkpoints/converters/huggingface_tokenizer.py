"""Reading a Hugging Face tokenizer: `tokenizer.json`, SentencePiece files, or `merges.txt`."""

import re
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

from tulkur.checkpoints.parsing import (
    ConfigFile,
    read_json,
    read_sentencepiece,
    report_damage,
)
from tulkur.text.tokenizer import (
    EOS_TOKEN,
    UNK_TOKEN,
    SentencePieceTokenizer,
    Tokenizer,
    list_tokens_by_id,
    parse_language_tag,
)

TOKENIZER_FILENAME = "tokenizer.json"
FAIRSEQ_SPECIAL_TOKENS = ("<s>", "<pad>", EOS_TOKEN, UNK_TOKEN)
_RESERVED_TOKEN = re.compile(r"<s>|</s>|<pad>|<unk>|<mask>|<extra_id_\d+>|madeupword\d+")

type PieceLister = Callable[[list[str]], list[str]]
"""Returns a family's tokens by id, from the pieces of its SentencePiece model."""


class AddedToken(ConfigFile):
    content: str
    special: bool = False
    id: int | None = None


class SubwordModel(ConfigFile):
    vocab: dict[str, int] | list[tuple[str, float]]


class AddedTokenList(ConfigFile):
    added_tokens: tuple[AddedToken, ...] = ()


class TokenizerFile(AddedTokenList):
    model: SubwordModel


class TokenizerConfig(ConfigFile):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}  # noqa: RUF012
    additional_special_tokens: tuple[str | AddedToken, ...] | None = None
    extra_special_tokens: tuple[str | AddedToken, ...] | dict[str, str] | None = None
    language_codes: str | None = None
    legacy_behaviour: bool = False
    add_prefix_space: bool | None = None

    def list_special_tokens(self) -> list[str]:
        """Return the special tokens beyond the standard ones, in order."""
        extra_tokens = self.extra_special_tokens
        tokens = [
            *(self.additional_special_tokens or ()),
            *(extra_tokens.values() if isinstance(extra_tokens, dict) else extra_tokens or ()),
        ]
        return [token if isinstance(token, str) else token.content for token in tokens]


def read_tokenizer_config(directory: Path) -> TokenizerConfig:
    """Read `tokenizer_config.json` over `special_tokens_map.json`. Either may be absent."""
    fields: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (directory / name).is_file():
            config = read_json(directory / name, TokenizerConfig)
            fields |= {field: value for field, value in config if value}
    return TokenizerConfig(**fields)


def read_tokenizer_json(path: Path, special_tokens: Sequence[str] = ()) -> Tokenizer:
    """Read a `tokenizer.json`. `special_tokens` are in addition to those that it declares."""
    from tulkur.text.json_tokenizer import JsonTokenizer

    with report_damage(path, ValueError):
        return JsonTokenizer(path.read_bytes(), special_tokens)


def read_subword_tokenizer(
    directory: Path, sentencepiece_name: str, list_pieces: PieceLister = list
) -> Tokenizer:
    """Read the tokenizer of a family that was trained with SentencePiece.

    `tokenizer.json` assigns the ids if it exists, and `list_pieces` otherwise. SentencePiece splits
    the text if its model has all ordinary tokens, since it needs less time and memory.
    """
    json_path = directory / TOKENIZER_FILENAME
    sentencepiece_path = directory / sentencepiece_name
    if not json_path.is_file() and not sentencepiece_path.is_file():
        raise ValueError(f"it has neither {TOKENIZER_FILENAME} nor {sentencepiece_name}")
    segmenter = read_sentencepiece(sentencepiece_path) if sentencepiece_path.is_file() else None
    subwords = set(segmenter.tokens) if segmenter else set()
    if segmenter and not json_path.is_file():
        pieces, special_tokens = _append_added_tokens(directory, list_pieces(segmenter.tokens))
    else:
        pieces, special_tokens = _read_token_table(json_path)
    special_tokens += list_special_pieces(pieces, subwords)
    if segmenter is None:
        return read_tokenizer_json(json_path, special_tokens)
    assert segmenter.subwords is not None
    added_tokens = set(pieces).difference(subwords, special_tokens, [""])
    if added_tokens and json_path.is_file():
        return read_tokenizer_json(json_path, special_tokens)
    # M2M100's vocab.json has a few pieces that its SentencePiece model lacks.
    added_tokens &= {token.content for token in read_added_tokens(directory)}
    return SentencePieceTokenizer(segmenter.subwords, pieces, special_tokens, added_tokens)


def list_special_pieces(pieces: Sequence[str], subwords: Container[str]) -> list[str]:
    """Return the reserved tokens in `pieces`, and the language tags that are not `subwords`."""
    return [
        piece
        for piece in pieces
        if _RESERVED_TOKEN.fullmatch(piece) or (piece not in subwords and _is_tag(piece))
    ]


def _is_tag(piece: str) -> bool:
    """MADLAD's `<2de>` is an ordinary piece, and is special only if a file declares it so."""
    return parse_language_tag(piece) is not None and not piece.startswith("<2")


def _read_token_table(path: Path) -> tuple[list[str], list[str]]:
    """Return the tokens by id and the special tokens of a `tokenizer.json`."""
    content = read_json(path, TokenizerFile)
    vocabulary = content.model.vocab
    if not isinstance(vocabulary, dict):
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    vocabulary |= {token.content: token.id or 0 for token in content.added_tokens}
    special_tokens = [token.content for token in content.added_tokens if token.special]
    return list_tokens_by_id(vocabulary), special_tokens


def read_added_tokens(directory: Path) -> list[AddedToken]:
    """Return the added tokens that any of the tokenizer's files list, in id order."""
    config = read_tokenizer_config(directory)
    special_tokens = set(config.list_special_tokens())
    tokens = {}
    if (directory / "added_tokens.json").is_file():
        added_ids = read_json(directory / "added_tokens.json", dict[str, int])
        tokens = {index: AddedToken(content=token) for token, index in added_ids.items()}
    tokens |= config.added_tokens_decoder
    if not tokens and (directory / TOKENIZER_FILENAME).is_file():
        added_tokens = read_json(directory / TOKENIZER_FILENAME, AddedTokenList).added_tokens
        tokens = {token.id or 0: token for token in added_tokens}
    return [
        AddedToken(
            content=token.content,
            special=token.special or token.content in special_tokens,
            id=index,
        )
        for index, token in sorted(tokens.items())
    ]


def _append_added_tokens(directory: Path, pieces: list[str]) -> tuple[list[str], list[str]]:
    """Return `pieces` with the added tokens at their ids, and the special ones among these."""
    added_tokens = read_added_tokens(directory)
    ids_by_token = {piece: index for index, piece in enumerate(pieces)}
    ids_by_token |= {token.content: token.id or 0 for token in added_tokens}
    special_tokens = [token.content for token in added_tokens if token.special]
    return list_tokens_by_id(ids_by_token), special_tokens


def read_byte_level_tokenizer(directory: Path) -> Tokenizer:
    """Read BART's `tokenizer.json`, or else build it from `vocab.json` and `merges.txt`."""
    import tokenizers

    from tulkur.text.json_tokenizer import JsonTokenizer

    special_tokens = [*FAIRSEQ_SPECIAL_TOKENS, "<mask>"]
    if (directory / TOKENIZER_FILENAME).is_file():
        return read_tokenizer_json(directory / TOKENIZER_FILENAME, special_tokens)
    ids = read_json(directory / "vocab.json", dict[str, int])
    merges_path = directory / "merges.txt"
    with report_damage(merges_path, Exception):  # the library has no exception class
        lines = merges_path.read_text("utf-8-sig").splitlines()
        pairs = (line.split() for line in lines if line.strip() and "#version" not in line)
        merges = [(left, right) for left, right in pairs]
        model = tokenizers.models.BPE(ids, merges)
    if not merges:
        raise ValueError(f"{merges_path} has no merges")
    backend = tokenizers.Tokenizer(model)
    adds_space = bool(read_tokenizer_config(directory).add_prefix_space)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_tokens(
        [
            tokenizers.AddedToken(token.content, special=token.special)
            for token in read_added_tokens(directory)
            if token.content not in ids
        ]
    )
    return JsonTokenizer(backend.to_str().encode(), special_tokens)
