"""Reading a CTranslate2 directory, without that package."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import PositiveFloat

from tulkur.checkpoints.converters import fairseq_languages, marian_mt, t5
from tulkur.checkpoints.converters.ctranslate2_binary import ModelBinary, read_model_binary
from tulkur.checkpoints.converters.ctranslate2_network import convert_network
from tulkur.checkpoints.converters.ctranslate2_vocabulary import (
    blank_repeated_tokens,
    read_token_lists,
    read_tokenizers,
)
from tulkur.checkpoints.converters.huggingface_tokenizer import read_tokenizer_config
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import ConfigFile, ModelPath, read_json, validate_content
from tulkur.networks.framing import Framing
from tulkur.networks.transformer import TransformerConfig
from tulkur.ops.interface import START, Floats
from tulkur.text.tokenizer import EOS_TOKEN, UNK_TOKEN, Tokenizer, WordLevelTokenizer

WEIGHTS_FILENAME = "model.bin"
BOS_TOKEN = "<s>"
OPENNMT_PAD_TOKEN = "<blank>"
CONFIG_FILE_VERSION = 6  # earlier binaries hold their special tokens as variables


class SpecialTokens(ConfigFile):
    """The content of `config.json`."""

    unk_token: str = UNK_TOKEN
    bos_token: str | None = BOS_TOKEN
    eos_token: str = EOS_TOKEN
    decoder_start_token: str | None = BOS_TOKEN  # None if the caller supplies it
    add_source_bos: bool = False
    add_source_eos: bool = False
    layer_norm_epsilon: PositiveFloat | None = None
    target_prefix: str | None = None
    """The token to force first, or "". Tulkur's export and Argos set it, and then the two flags
    for the source are complete."""

    def respell(self, token: str) -> str:
        """Return our spelling of a special token, and any other token unchanged."""
        if token == self.unk_token:
            return UNK_TOKEN
        if token == self.eos_token:
            return EOS_TOKEN
        return "<pad>" if token == OPENNMT_PAD_TOKEN else token


class PackageSettings(NamedTuple):
    """How an Argos package calls its CTranslate2 model."""

    tokenizer_directory: ModelPath
    language_codes: tuple[str, str]
    target_prefix: str


def read_ctranslate2(
    directory: ModelPath, vocabularies: Sequence[Path] = (), package: PackageSettings | None = None
) -> Model:
    """Read a CTranslate2 encoder-decoder. `vocabularies` overrides the search for tokenizers."""
    binary = read_model_binary(directory / WEIGHTS_FILENAME)
    special = _take_special_tokens(binary, directory)
    if package:
        special.target_prefix = package.target_prefix
    fields = {"norm_epsilon": special.layer_norm_epsilon} if special.layer_norm_epsilon else {}
    config, weights = convert_network(binary.variables, fields | {"start_token": 0})
    source_lists, target_tokens = read_token_lists(directory)
    is_from_opennmt = OPENNMT_PAD_TOKEN in target_tokens
    target_tokens = _complete_tokens(target_tokens, special, config.target_vocabulary)
    config, source_lists = _complete_sources(source_lists, special, config, weights)
    source_tokens, *factor_lists = source_lists
    source, target = read_tokenizers(
        package.tokenizer_directory if package else directory,
        vocabularies,
        (source_tokens, target_tokens),
        package.language_codes if package else ("en", "en"),
    )
    framing = None
    metadata: dict[str, Any] = {"origin": "CTranslate2"}
    if not package and not special.target_prefix:
        framing = _detect_family_framing(source, special, directory) if source == target else None
        metadata |= _read_prompt_metadata(config, source, directory)
    framing = framing or _build_framing(special, source_tokens, is_from_opennmt)
    config = _set_decoder_start(config.replace(framing=framing), special, target_tokens)
    factors: list[Tokenizer] = [WordLevelTokenizer(tokens) for tokens in factor_lists]
    return Model(
        config, weights, source, target, allows_unknown=True, metadata=metadata, factors=factors
    )


def _take_special_tokens(binary: ModelBinary, directory: ModelPath) -> SpecialTokens:
    """Read `config.json`, or remove its equivalent from the variables of an earlier version."""
    config_path = directory / "config.json"
    if binary.version >= CONFIG_FILE_VERSION:
        return read_json(config_path, SpecialTokens)
    variables = binary.variables

    def take_flag(name: str, default: bool) -> bool:
        return bool(np.any(variables.pop(name, default)))

    fields: dict[str, Any] = {"bos_token": BOS_TOKEN, "eos_token": EOS_TOKEN}
    for name in ("unk_token", "bos_token", "eos_token"):
        if name in variables:
            fields[name] = variables.pop(name).tobytes()
    start_field = "bos_token" if take_flag("with_target_bos", True) else "eos_token"
    has_start_token = not take_flag("user_decoder_start_tokens", False)
    fields["decoder_start_token"] = fields[start_field] if has_start_token else None
    fields["add_source_bos"] = take_flag("with_source_bos", False)
    fields["add_source_eos"] = take_flag("with_source_eos", False)
    return validate_content(fields, SpecialTokens, directory / WEIGHTS_FILENAME)


def _complete_tokens(tokens: list[str], special: SpecialTokens, row_count: int) -> list[str]:
    """Return `tokens` with our spelling of the special ones, and check their number."""
    # OpenNMT-tf omits the unknown token, and gives it the last row.
    omitted_tokens = [] if special.unk_token in tokens else [special.unk_token]
    listed_count = row_count - len(omitted_tokens)
    if not "".join(tokens[listed_count:]).strip():  # blank lines at the end of a text file
        tokens = tokens[:listed_count]
    tokens = tokens + omitted_tokens
    if len(tokens) != row_count:
        raise ValueError(f"a vocabulary has {len(tokens)} tokens for {row_count} embedding rows")
    return blank_repeated_tokens(list(map(special.respell, tokens)))


def _complete_sources(
    token_lists: list[list[str]],
    special: SpecialTokens,
    config: TransformerConfig,
    weights: dict[str, Floats],
) -> tuple[TransformerConfig, list[list[str]]]:
    """Return the config and the tokens of each source stream, with an EOS in each.

    OpenNMT-py omits it from a vocabulary that is only the source's. Its row is added to `weights`.
    """
    factor_names = [f"encoder.factor{n + 1}" for n in range(len(config.factor_vocabularies))]
    names = [config.tables[0], *factor_names]
    if len(token_lists) == 1:
        token_lists = token_lists * len(names)
    if len(token_lists) != len(names):
        raise ValueError(
            f"it has {len(token_lists)} source vocabularies for {len(names)} embeddings"
        )
    completed_lists = []
    for name, tokens in zip(names, token_lists, strict=True):
        tokens = _complete_tokens(tokens, special, len(weights[name]))
        if EOS_TOKEN not in tokens:
            tokens.append(EOS_TOKEN)
            weights[name] = np.pad(weights[name], ((0, 1), (0, 0)))
        completed_lists.append(tokens)
    source_size, *factor_sizes = map(len, completed_lists)
    config = config.replace(source_vocabulary=source_size, factor_vocabularies=tuple(factor_sizes))
    return config, completed_lists


def _get_token_id(tokens: list[str], token: str | None) -> int | None:
    if token is not None and token not in tokens:
        raise ValueError(f"the special token {token!r} is not in its vocabulary")
    return None if token is None else tokens.index(token)


def _build_framing(special: SpecialTokens, tokens: list[str], is_from_opennmt: bool) -> Framing:
    """Return the special tokens around a source whose vocabulary is `tokens`."""
    # The tokenizers of transformers append EOS themselves, so its converter sets no flag for it.
    is_from_transformers = (
        special.decoder_start_token != BOS_TOKEN
        and special.target_prefix is None
        and not is_from_opennmt
    )
    bos_token = special.bos_token if special.add_source_bos else None
    return Framing(
        source_bos_token=_get_token_id(tokens, bos_token and special.respell(bos_token)),
        omits_source_eos=not special.add_source_eos and not is_from_transformers,
    )


def _detect_family_framing(
    tokenizer: Tokenizer, special: SpecialTokens, directory: ModelPath
) -> Framing | None:
    """Return the framing of NLLB, M2M100, mBART or BART, if `tokenizer` is theirs."""
    special_tokens = tokenizer.special_tokens
    if "en_XX" in special_tokens and not special_tokens.issuperset(fairseq_languages.MBART50_CODES):
        return Framing(source_tag="last", starts_with_target_tag=True)
    if not special_tokens.isdisjoint(["en_XX", "eng_Latn", "__en__"]):
        if special.target_prefix is not None:
            return Framing(source_tag="first" if special.add_source_eos else "last")
        is_legacy = (
            isinstance(directory, Path) and read_tokenizer_config(directory).legacy_behaviour
        )
        return Framing(source_tag="last" if is_legacy else "first")
    pieces = tokenizer.pieces or ()
    # Ġ is the space of byte-level BPE, but also a Maltese letter in a SentencePiece vocabulary.
    if tokenizer.tokenizer_json and "Ġ" in pieces and "▁" not in pieces:
        return Framing(source_bos_token=_get_token_id(tokenizer.tokens, BOS_TOKEN))
    return None


def _read_prompt_metadata(
    config: TransformerConfig, tokenizer: Tokenizer, directory: ModelPath
) -> dict[str, Any]:
    """Return T5's task template, or the languages that MarianMT's tokenizer config names."""
    is_t5 = config.positions == "relative" and not config.scale_attention
    if is_t5 and not tokenizer.language_tokens:
        return {"task": t5.TASK}
    if isinstance(directory, Path) and (directory / "source.spm").is_file():
        return marian_mt.read_languages(directory)
    return {}


def _set_decoder_start(
    config: TransformerConfig, special: SpecialTokens, tokens: list[str]
) -> TransformerConfig:
    """Return `config` with its start token, and with any target prefix forced after it."""
    start_token = special.decoder_start_token
    forced_token = special.target_prefix or None
    if start_token is None:  # CTranslate2's caller then passes it as the first token of the prefix
        start_token = EOS_TOKEN if config.framing.source_tag else forced_token
        forced_token = None
    if start_token is None:
        raise ValueError("decoder_start_token is null in its config.json; set it to a token")
    framing = config.framing.replace(target_bos_token=_get_token_id(tokens, forced_token))
    if config.start_token == START:  # the decoder starts from a zero embedding
        return config.replace(framing=framing)
    start_id = _get_token_id(tokens, special.respell(start_token))
    return config.replace(framing=framing, start_token=start_id)
