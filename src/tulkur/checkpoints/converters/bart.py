"""Hugging Face's BART, mBART, M2M100 and NLLB, which share their module names."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tulkur.checkpoints.converters import fairseq_languages
from tulkur.checkpoints.converters.huggingface import (
    BartLayerConfig,
    check_tokenizer,
    map_bart_layers,
    read_weights,
    take_embeddings,
)
from tulkur.checkpoints.converters.huggingface_tokenizer import (
    FAIRSEQ_SPECIAL_TOKENS,
    TOKENIZER_FILENAME,
    read_byte_level_tokenizer,
    read_subword_tokenizer,
    read_tokenizer_config,
)
from tulkur.checkpoints.importers import register_importer
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import ConfigFile, read_json, read_pieces
from tulkur.checkpoints.weight_mapping import WeightConverter, WeightMapping, map_modules
from tulkur.networks.framing import Framing
from tulkur.networks.transformer import TransformerConfig
from tulkur.text.tokenizer import EOS_TOKEN, Tokenizer

SENTENCEPIECE_FILENAME = "sentencepiece.bpe.model"
FIRST_POSITION = 2  # fairseq numbers positions from the padding id plus 1
STACKS = ("encoder", "decoder")
BART_FIELDS: dict[str, Any] = {
    "norm_position": "post",
    "final_norm": False,
    "embedding_norm": True,
    "positions": "learned",
}
MBART_FIELDS: dict[str, Any] = {"embedding_norm": True, "positions": "learned"}
M2M100_FIELDS: dict[str, Any] = {"positions": "sinusoidal-marian", "first_position": FIRST_POSITION}


class GenerationConfig(ConfigFile):
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None


class BartConfig(BartLayerConfig, GenerationConfig):
    vocab_size: int | None = None


class M2M100Config(BartConfig):
    activation_function: str = "relu"
    scale_embedding: bool = True


@register_importer("bart")
def read_bart(directory: Path) -> Model:
    """Read a BART directory."""
    from tulkur.text.json_tokenizer import remove_last_token

    tokenizer = read_byte_level_tokenizer(directory)
    options = _read_options(directory)
    if tokenizer.size - 1 == options.vocab_size and tokenizer.tokens[-1] == "<mask>":
        tokenizer = remove_last_token(tokenizer)  # bart-large-cnn has no embedding for it
    framing = Framing(
        source_bos_token=tokenizer.tokens.index("<s>"), target_bos_token=options.forced_bos_token_id
    )
    return _read_model(directory, options, BART_FIELDS | {"framing": framing}, tokenizer, "BART")


@register_importer("mbart")
def read_mbart(directory: Path) -> Model:
    """Read an mBART-50 or mBART-25 directory."""
    tokenizer, framing = read_mbart_tokenizer(directory)
    family = "mBART-25" if framing.starts_with_target_tag else "mBART-50"
    fields = MBART_FIELDS | {"framing": framing}
    return _read_model(directory, _read_options(directory), fields, tokenizer, family)


@register_importer("m2m_100")
def read_m2m100(directory: Path) -> Model:
    """Read an M2M100 or NLLB directory."""
    tokenizer, framing = read_m2m100_tokenizer(directory)
    family = "M2M100" if "__en__" in tokenizer.special_tokens else "NLLB"
    fields = M2M100_FIELDS | {"framing": framing}
    return _read_model(directory, _read_options(directory, M2M100Config), fields, tokenizer, family)


def read_mbart_tokenizer(directory: Path) -> tuple[Tokenizer, Framing]:
    """Return the tokenizer of an mBART directory, and the positions of its language tags."""
    config = read_tokenizer_config(directory)
    tokenizer_class = config.tokenizer_class or ""
    row_count = None
    if (directory / "config.json").is_file():
        model_config = read_json(directory / "config.json", dict[str, Any])
        tokenizer_class = tokenizer_class or str(model_config.get("tokenizer_class"))
        row_count = model_config.get("vocab_size")

    def list_pieces(subwords: list[str]) -> list[str]:
        pieces = _list_fairseq_pieces(fairseq_languages.MBART50_CODES, subwords)
        if "50" in tokenizer_class or row_count == len(pieces):
            return pieces
        return _list_fairseq_pieces(fairseq_languages.MBART25_CODES, subwords)

    tokenizer = read_subword_tokenizer(directory, SENTENCEPIECE_FILENAME, list_pieces)
    if not tokenizer.language_tokens:
        raise ValueError(f"its tokenizer {tokenizer_class} has no language tags such as en_XX")
    if tokenizer.special_tokens.issuperset(fairseq_languages.MBART50_CODES):
        return tokenizer, Framing(source_tag="first")
    return tokenizer, Framing(source_tag="last", starts_with_target_tag=True)


def read_m2m100_tokenizer(directory: Path) -> tuple[Tokenizer, Framing]:
    """Return the tokenizer of an M2M100 or NLLB directory, and the positions of its tags."""
    config = read_tokenizer_config(directory)
    list_pieces = partial(_list_fairseq_pieces, fairseq_languages.NLLB_CODES)
    if (directory / "vocab.json").is_file() and not (directory / TOKENIZER_FILENAME).is_file():
        is_wmt21 = config.language_codes == "wmt21"
        codes = fairseq_languages.WMT21_CODES if is_wmt21 else fairseq_languages.M2M100_CODES
        pieces = [*read_pieces(directory / "vocab.json"), *(f"__{code}__" for code in codes)]
        tokenizer = read_subword_tokenizer(directory, SENTENCEPIECE_FILENAME, lambda _: pieces)
    else:
        tokenizer = read_subword_tokenizer(directory, SENTENCEPIECE_FILENAME, list_pieces)
    if not tokenizer.language_tokens:
        raise ValueError("its tokenizer has no language tags such as eng_Latn or __en__")
    return tokenizer, Framing(source_tag="last" if config.legacy_behaviour else "first")


def _list_fairseq_pieces(language_codes: Sequence[str], subwords: list[str]) -> list[str]:
    """Return the tokens by id: four special ones, the subwords, the languages and `<mask>`."""
    ordinary_pieces = [piece for piece in subwords if piece not in FAIRSEQ_SPECIAL_TOKENS]
    return [*FAIRSEQ_SPECIAL_TOKENS, *ordinary_pieces, *language_codes, "<mask>"]


def _read_options(directory: Path, schema: type[BartConfig] = BartConfig) -> BartConfig:
    """Read `config.json`, with the token ids that `generation_config.json` overrides."""
    options = read_json(directory / "config.json", schema)
    generation_path = directory / "generation_config.json"
    if not generation_path.is_file():
        return options
    generation = read_json(generation_path, GenerationConfig)
    return options.model_copy(update=generation.model_dump(exclude_none=True))


def map_stack_norms(config: TransformerConfig) -> Iterator[WeightMapping]:
    """Yield the mappings of the norms before and after each stack's layers."""
    for stack in STACKS:
        modules = {}
        if config.embedding_norm:
            modules["input.norm"] = [f"model.{stack}.layernorm_embedding"]
        if config.final_norm:
            modules["norm"] = [f"model.{stack}.layer_norm"]
        yield from map_modules(stack, modules, bias=True)


def _read_model(
    directory: Path, options: BartConfig, fields: dict[str, Any], tokenizer: Tokenizer, family: str
) -> Model:
    """Convert the weights for a network that has `fields` beside the sizes in `options`."""
    fields = fields | options.convert_fields()
    # A checkpoint of the base class, such as bart-base, has no `model.` prefix.
    converter = WeightConverter(
        {
            f"model.{name}" if name.startswith((*STACKS, "shared")) else name: tensor
            for name, tensor in read_weights(directory).items()
        }
    )
    is_tied = options.tie_word_embeddings
    tied, embeddings = take_embeddings(
        converter, "model.", ties_inputs=is_tied, ties_output=is_tied
    )
    for stack in STACKS:
        converter.external_weights.pop(f"model.{stack}.version", None)
        converter.external_weights.pop(f"model.{stack}.embed_positions.weights", None)  # sinusoids
        if fields["positions"] == "learned":
            table = converter.take(f"model.{stack}.embed_positions.weight")[FIRST_POSITION:]
            converter.weights[f"{stack}.positions"] = table
            fields["max_positions"] = len(table)
    if "final_logits_bias" in converter.external_weights:
        converter.convert([WeightMapping("output.bias", ["final_logits_bias"], transposed=True)])
    start_token = options.decoder_start_token_id
    config = TransformerConfig(
        source_vocabulary=len(embeddings[0]),
        target_vocabulary=len(embeddings[1]),
        tied=tied,
        output_bias="output.bias" in converter.weights,
        start_token=tokenizer.eos_id if start_token is None else start_token,
        **fields,
    )
    converter.weights |= dict(zip(config.tables, embeddings, strict=True))
    converter.convert([*map_bart_layers(config), *map_stack_norms(config)])
    metadata = {"origin": f"Hugging Face {family}"}
    prefix = _find_default_target_token(options, tokenizer)
    weights = converter.finish()
    model = Model(
        config, weights, tokenizer, tokenizer, prefix, allows_unknown=True, metadata=metadata
    )
    check_tokenizer(model, {EOS_TOKEN: options.eos_token_id, "<pad>": options.pad_token_id})
    return model


def _find_default_target_token(options: BartConfig, tokenizer: Tokenizer) -> str:
    """Return the `>>code<< ` prefix of the language that the config forces, or else ""."""
    forced_ids = (options.forced_bos_token_id, options.decoder_start_token_id)
    tokens = [token for token, index in tokenizer.language_tokens.items() if index in forced_ids]
    return f"{tokens[0]} " if tokens else ""
