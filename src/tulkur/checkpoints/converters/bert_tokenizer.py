"""Reading an encoder's tokenizer: `tokenizer.json`, `vocab.txt`, SentencePiece or `merges.txt`."""

from pathlib import Path
from typing import TYPE_CHECKING

from tulkur.checkpoints.converters.huggingface_tokenizer import (
    FAIRSEQ_SPECIAL_TOKENS,
    TOKENIZER_FILENAME,
    read_byte_level_tokenizer,
    read_subword_tokenizer,
)
from tulkur.checkpoints.parsing import ConfigFile, read_json, report_damage
from tulkur.text.tokenizer import SentencePieceTokenizer

if TYPE_CHECKING:
    import tokenizers

WORDPIECE_FILENAME = "vocab.txt"
SENTENCEPIECE_FILENAME = "sentencepiece.bpe.model"
MERGES_FILENAME = "merges.txt"
BOUNDARY_TOKENS = (("[CLS]", "[SEP]"), ("<s>", "</s>"))


class BertTokenizerConfig(ConfigFile):
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    model_max_length: float | None = None


def read_bert_tokenizer_config(directory: Path) -> BertTokenizerConfig:
    """Read `tokenizer_config.json`, or return the defaults if there is none."""
    path = directory / "tokenizer_config.json"
    return read_json(path, BertTokenizerConfig) if path.is_file() else BertTokenizerConfig()


def read_encoder_tokenizer(directory: Path) -> tokenizers.Tokenizer:
    """Return a tokenizer that neither pads nor truncates, and adds the two boundary tokens."""
    import tokenizers

    config = read_bert_tokenizer_config(directory)
    if (directory / TOKENIZER_FILENAME).is_file():
        with report_damage(directory / TOKENIZER_FILENAME, Exception):  # it has no exception class
            tokenizer = tokenizers.Tokenizer.from_file(str(directory / TOKENIZER_FILENAME))
    elif (directory / WORDPIECE_FILENAME).is_file():
        tokenizer = _read_wordpiece(directory / WORDPIECE_FILENAME)
    elif (directory / SENTENCEPIECE_FILENAME).is_file():
        tokenizer = _read_sentencepiece(directory)
    elif (directory / MERGES_FILENAME).is_file():
        tokenizer_json = read_byte_level_tokenizer(directory).tokenizer_json
        assert tokenizer_json is not None
        tokenizer = tokenizers.Tokenizer.from_buffer(tokenizer_json)
    else:
        raise ValueError(
            f"it has none of {TOKENIZER_FILENAME}, {WORDPIECE_FILENAME}, {SENTENCEPIECE_FILENAME} "
            f"and {MERGES_FILENAME}"
        )
    normalizer = tokenizer.normalizer
    if isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
        # As in `transformers`, the options that the config states override those of the file.
        if "do_lower_case" in config.model_fields_set:
            normalizer.lowercase = config.do_lower_case
        if "strip_accents" in config.model_fields_set:
            normalizer.strip_accents = config.strip_accents
        if "tokenize_chinese_chars" in config.model_fields_set:
            normalizer.handle_chinese_chars = config.tokenize_chinese_chars
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if len(tokenizer.encode("").ids) != 2:
        _add_boundary_tokens(tokenizer)
    return tokenizer


def _read_wordpiece(path: Path) -> tokenizers.Tokenizer:
    import tokenizers

    with report_damage(path, UnicodeDecodeError):
        lines = path.read_text("utf-8-sig").rstrip(" \t\n").split("\n")
    ids = {line.rstrip(" \t"): index for index, line in enumerate(lines)}
    if "[UNK]" not in ids:
        raise ValueError(f"{path} has no token [UNK]")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _read_sentencepiece(directory: Path) -> tokenizers.Tokenizer:
    import tokenizers
    from tokenizers.pre_tokenizers import Metaspace, Sequence, WhitespaceSplit

    from tulkur.text.json_tokenizer import convert_sentencepiece

    def list_pieces(subwords: list[str]) -> list[str]:
        ordinary_pieces = [piece for piece in subwords if piece not in FAIRSEQ_SPECIAL_TOKENS]
        return [*FAIRSEQ_SPECIAL_TOKENS, *ordinary_pieces, "<mask>"]

    segmenter = read_subword_tokenizer(directory, SENTENCEPIECE_FILENAME, list_pieces)
    assert isinstance(segmenter, SentencePieceTokenizer)
    tokenizer = tokenizers.Tokenizer.from_buffer(convert_sentencepiece(segmenter))
    tokenizer.pre_tokenizer = Sequence([WhitespaceSplit(), Metaspace()])
    return tokenizer


def _add_boundary_tokens(tokenizer: tokenizers.Tokenizer) -> None:
    from tokenizers.processors import BertProcessing

    for first_token, last_token in BOUNDARY_TOKENS:
        first_id = tokenizer.token_to_id(first_token)
        last_id = tokenizer.token_to_id(last_token)
        if first_id is not None and last_id is not None:
            tokenizer.post_processor = BertProcessing(
                (last_token, last_id), (first_token, first_id)
            )
            return
    raise ValueError("its vocabulary has neither [CLS] and [SEP] nor <s> and </s>")
