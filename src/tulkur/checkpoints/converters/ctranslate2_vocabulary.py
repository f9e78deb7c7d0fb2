"""The vocabularies of a CTranslate2 model, and the tokenizer files that users keep beside them.

CTranslate2 stores only a list of tokens for each side, and leaves tokenization to its caller.
"""

import logging
import re
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

from tulkur.checkpoints.converters.huggingface_tokenizer import (
    TOKENIZER_FILENAME,
    list_special_pieces,
    read_byte_level_tokenizer,
    read_subword_tokenizer,
    read_tokenizer_json,
)
from tulkur.checkpoints.converters.marian_vocabulary import select_side_paths
from tulkur.checkpoints.parsing import (
    ModelPath,
    list_directory,
    open_model_file,
    read_json,
    read_sentencepiece,
    report_damage,
)
from tulkur.text.moses_tokenizer import MosesBpeTokenizer
from tulkur.text.tokenizer import SentencePieceTokenizer, Tokenizer, WordLevelTokenizer

log = logging.getLogger(__name__)
SENTENCEPIECE_SUFFIXES = (".model", ".spm")
SENTENCEPIECE_FIRST_BYTE = b"\n"  # the protobuf tag of its list of pieces
BYTE_LEVEL_FILENAMES = ("merges.txt", "vocab.json")
MIN_SUBWORD_FRACTION = 0.05  # of the tokens that have a word-start marker
_PADDING_TOKEN = re.compile(r"<extra_id_\d+>|<unused_?\d+>|madeupword\d+|")


def read_token_lists(directory: ModelPath) -> tuple[list[list[str]], list[str]]:
    """Return the tokens of the source and of each of its factors, and those of the target."""
    if (shared := _read_token_list(directory, "shared")) is not None:
        return [shared], shared
    source = _read_token_list(directory, "source")
    numbered = (_read_token_list(directory, f"source_{number}") for number in count(1))
    sources = [source] if source else [tokens or [] for tokens in takewhile(bool, numbered)]
    target = _read_token_list(directory, "target")
    if not sources or not target:
        raise ValueError(
            "it needs shared_vocabulary, or source_vocabulary and target_vocabulary, as .json or "
            ".txt beside model.bin"
        )
    return sources, target


def _read_token_list(directory: ModelPath, side: str) -> list[str] | None:
    json_path = directory / f"{side}_vocabulary.json"
    text_path = directory / f"{side}_vocabulary.txt"
    if json_path.is_file():
        return read_json(json_path, list[str])
    if not text_path.is_file():
        return None
    with open_model_file(text_path, UnicodeDecodeError) as file:
        lines = file.read().decode("utf-8-sig").removesuffix("\n").split("\n")
    # A final carriage return is part of a token if the vocabulary also has the token without it.
    distinct_lines = {"", *lines}
    stripped_lines = (line.rstrip("\r\t ") for line in lines)
    return [
        line if stripped in distinct_lines else stripped
        for line, stripped in zip(lines, stripped_lines, strict=True)
    ]


def blank_repeated_tokens(tokens: list[str]) -> list[str]:
    """Replace each repetition of a token by "", since CTranslate2 uses the token's first id."""
    first_ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
    return [token if first_ids[token] == index else "" for index, token in enumerate(tokens)]


def read_tokenizers(
    directory: ModelPath,
    explicit_paths: Sequence[Path],
    token_lists: tuple[list[str], list[str]],
    languages: tuple[str, str],
) -> tuple[Tokenizer, Tokenizer]:
    """Return the source and target tokenizers, which have the ids of `token_lists`.

    Args:
        directory: The directory of the tokenizer files.
        explicit_paths: Tokenizer files, or one directory, to use instead.
        token_lists: The source and target tokens by id.
        languages: The source and target language codes, which select Moses's rules.
    """
    if len(explicit_paths) == 1 and explicit_paths[0].is_dir():
        return read_tokenizers(explicit_paths[0], (), token_lists, languages)
    paths: Sequence[ModelPath] = explicit_paths or _find_tokenizer_files(directory)
    if not paths:
        _check_word_level(token_lists[0])
        log.warning("%s splits text at spaces only: segment the input as in training.", directory)
        return WordLevelTokenizer(token_lists[0]), WordLevelTokenizer(token_lists[1])
    source = _read_tokenizer(paths[0], token_lists[0], languages[0])
    is_shared = token_lists[0] == token_lists[1] and paths[0].read_bytes() == paths[-1].read_bytes()
    if is_shared and not isinstance(source, MosesBpeTokenizer):
        return source, source
    return source, _read_tokenizer(paths[-1], token_lists[1], languages[1])


def _find_tokenizer_files(directory: ModelPath) -> list[ModelPath]:
    """Return one file for both sides, the source's and the target's, or none."""
    if (directory / "sentencepiece.model").is_file():  # Argos prefers it to bpe.model
        return [directory / "sentencepiece.model"]
    paths = [
        path
        for path in list_directory(directory)
        if path.suffix.lower() in SENTENCEPIECE_SUFFIXES and path.is_file()
    ]
    if paths:
        return select_side_paths(paths)
    other_paths = (directory / name for name in (TOKENIZER_FILENAME, "merges.txt"))
    return [path for path in other_paths if path.is_file()][:1]


def _check_word_level(tokens: list[str]) -> None:
    subword_count = sum(token.startswith(("▁", "Ġ")) for token in tokens)
    if subword_count >= MIN_SUBWORD_FRACTION * len(tokens):
        raise ValueError(
            "its vocabulary has subwords, but no tokenizer lies beside model.bin. Copy the "
            f"original model's SentencePiece model or {TOKENIZER_FILENAME} there, or name it with "
            "--vocabs."
        )


def _read_tokenizer(path: ModelPath, tokens: list[str], language: str) -> Tokenizer:
    if path.name in BYTE_LEVEL_FILENAMES or path.suffix == ".json":
        return _read_huggingface_tokenizer(path, tokens)
    with open_model_file(path) as file:
        content = file.read()
    if not content.startswith(SENTENCEPIECE_FIRST_BYTE) and "bpe" in path.name.lower():
        with report_damage(path, ValueError):
            return MosesBpeTokenizer(content.decode("utf-8-sig"), tokens, language)
    segmenter = read_sentencepiece(path, tokens)
    subwords = segmenter.sentencepiece.id_to_piece(list(range(len(segmenter.sentencepiece))))
    extra_tokens = tokens[len(subwords) :]
    if tokens[: len(subwords)] == subwords and all(map(_PADDING_TOKEN.fullmatch, extra_tokens)):
        return read_sentencepiece(path)
    # A tokenizer.json beside the SentencePiece model may add tokens to it.
    if (
        isinstance(path, Path)
        and path.suffix == ".model"
        and path.with_name(TOKENIZER_FILENAME).is_file()
    ):
        return _read_huggingface_tokenizer(path, tokens)
    return SentencePieceTokenizer(content, tokens, list_special_pieces(tokens, set(subwords)))


def _read_huggingface_tokenizer(path: ModelPath, tokens: list[str]) -> Tokenizer:
    """Read a tokenizer that has its own ids, and check them against `tokens`."""
    if not isinstance(path, Path):
        raise ValueError(f"{path.name} is not supported in an archive; unpack it")
    if path.name in BYTE_LEVEL_FILENAMES:
        tokenizer = read_byte_level_tokenizer(path.parent)
    elif path.suffix == ".json":
        tokenizer = read_tokenizer_json(path, list_special_pieces(tokens, ()))
    else:
        tokenizer = read_subword_tokenizer(path.parent, path.name)
    for index, (actual, expected) in enumerate(zip(tokenizer.pieces or (), tokens, strict=False)):
        if actual != expected and actual and expected:
            raise ValueError(
                f"id {index} is {expected!r} in its vocabulary but {actual!r} in the tokenizer "
                f"{path}, so the files belong to different models"
            )
    return tokenizer
