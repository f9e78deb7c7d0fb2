"""Hugging Face's T5, Flan-T5, mT5 and MADLAD-400."""

from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from tulkur.checkpoints.converters.huggingface import (
    check_tokenizer,
    get_activation,
    read_weights,
    take_embeddings,
)
from tulkur.checkpoints.converters.huggingface_tokenizer import (
    read_added_tokens,
    read_subword_tokenizer,
)
from tulkur.checkpoints.importers import register_importer
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import ConfigFile, read_json, read_sentencepiece
from tulkur.checkpoints.weight_mapping import WeightConverter, WeightMapping, map_modules
from tulkur.networks.transformer import TransformerConfig
from tulkur.text.languages import Language
from tulkur.text.tokenizer import EOS_TOKEN, Tokenizer

TASK = "translate {source} to {target}: "
SENTENCEPIECE_FILENAME = "spiece.model"
T5_FIELDS: dict[str, Any] = {
    "norm": "rms",
    "positions": "relative",
    **dict.fromkeys(["bias", "output_bias", "scale_embeddings", "scale_attention"], False),
}
UNUSED_WEIGHT = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
FLAN_LANGUAGES = ("de", "en", "es", "fr", "ro")


class Task(ConfigFile):
    prefix: str | None = None


class T5Config(ConfigFile):
    d_model: PositiveInt
    d_kv: PositiveInt
    d_ff: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    num_decoder_layers: PositiveInt | None = None
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None
    layer_norm_epsilon: float = 1e-6
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None
    decoder_start_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    task_specific_params: dict[str, Task] | None = None


class MT5Config(T5Config):
    feed_forward_proj: str = "gated-gelu"
    scale_decoder_outputs: bool | None = False


@register_importer("t5")
def read_t5(directory: Path) -> Model:
    """Read a T5, T5 1.1, Flan-T5 or MADLAD-400 directory."""
    return _read_model(directory, read_json(directory / "config.json", T5Config), "T5")


@register_importer("mt5")
def read_mt5(directory: Path) -> Model:
    """Read an mT5 directory."""
    return _read_model(directory, read_json(directory / "config.json", MT5Config), "mT5")


def _read_model(directory: Path, options: T5Config, family: str) -> Model:
    converter = WeightConverter(read_weights(directory))
    is_gated = options.feed_forward_proj.startswith("gated-")
    scales_output = options.scale_decoder_outputs
    if scales_output is None:
        scales_output = options.tie_word_embeddings
    # transformers 5 saves tie_word_embeddings=true even beside T5 1.1's separate output matrix.
    is_original_t5 = scales_output and not is_gated
    has_output_matrix = "lm_head.weight" in converter.external_weights
    ties_output = options.tie_word_embeddings and (is_original_t5 or not has_output_matrix)
    tied, embeddings = take_embeddings(converter, "", ties_inputs=True, ties_output=ties_output)
    activation_name = options.feed_forward_proj.removeprefix("gated-")
    if options.feed_forward_proj == "gated-gelu":
        activation_name = "gelu_new"
    config = TransformerConfig(
        source_vocabulary=len(embeddings[0]),
        target_vocabulary=len(embeddings[0]),
        width=options.d_model,
        heads=options.num_heads,
        head_width=options.d_kv,
        encoder_layers=options.num_layers,
        decoder_layers=options.num_decoder_layers or options.num_layers,
        encoder_feed_forward=options.d_ff,
        decoder_feed_forward=options.d_ff,
        activation=get_activation(options.dense_act_fn or activation_name),
        gated=is_gated,
        norm_epsilon=options.layer_norm_epsilon,
        relative_buckets=options.relative_attention_num_buckets,
        relative_distance=options.relative_attention_max_distance,
        tied=tied,
        scale_output=scales_output,
        start_token=options.decoder_start_token_id or 0,
        **T5_FIELDS,
    )
    converter.weights |= dict(zip(config.tables, embeddings, strict=True))
    converter.convert(map_t5_layers(config))
    converter.external_weights.pop(UNUSED_WEIGHT, None)
    vocabulary = read_t5_tokenizer(directory)
    metadata: dict[str, Any] = {"origin": f"Hugging Face {family}"}
    if not vocabulary.language_tokens:  # MADLAD's tags replace the task
        metadata |= {"task": TASK, "task_prefixes": _list_tasks(options)}
    weights = converter.finish()
    model = Model(config, weights, vocabulary, vocabulary, allows_unknown=True, metadata=metadata)
    check_tokenizer(model, {EOS_TOKEN: options.eos_token_id})
    return model


def map_t5_layers(config: TransformerConfig) -> Iterator[WeightMapping]:
    """Yield the mappings of all weights except the embedding matrices."""
    for stack, index in config.list_layers():
        prefix = f"{stack}.block.{index}.layer"
        last = f"{prefix}.{2 if stack == 'decoder' else 1}"
        ups = ["wi_0", "wi_1"] if config.gated else ["wi"]
        modules = {
            "self_attention.query_key_value": [
                f"{prefix}.0.SelfAttention.{part}" for part in "qkv"
            ],
            "self_attention.out": [f"{prefix}.0.SelfAttention.o"],
            "self_attention.norm": [f"{prefix}.0.layer_norm"],
            "feed_forward.up": [f"{last}.DenseReluDense.{part}" for part in ups],
            "feed_forward.down": [f"{last}.DenseReluDense.wo"],
            "feed_forward.norm": [f"{last}.layer_norm"],
        }
        if stack == "decoder":
            modules |= {
                "cross_attention.query": [f"{prefix}.1.EncDecAttention.q"],
                "cross_attention.key_value": [
                    f"{prefix}.1.EncDecAttention.{part}" for part in "kv"
                ],
                "cross_attention.out": [f"{prefix}.1.EncDecAttention.o"],
                "cross_attention.norm": [f"{prefix}.1.layer_norm"],
            }
        yield from map_modules(f"{stack}.{index}", modules, bias=False)
        if index == 0:
            bias_name = f"{prefix}.0.SelfAttention.relative_attention_bias.weight"
            yield WeightMapping(f"{stack}.relative_bias", [bias_name])
            yield WeightMapping(f"{stack}.norm.weight", [f"{stack}.final_layer_norm.weight"])


def _list_tasks(options: T5Config) -> dict[str, str]:
    """Return the prefixes in `task_specific_params`, by task name."""
    tasks = options.task_specific_params or {}
    prefixes = {name: task.prefix for name, task in tasks.items() if task.prefix}
    # Flan-T5 copies T5's three tasks into its config, but was also tuned on the reverse
    # directions and on Spanish. Plain T5 1.1, which has the same layers, lists no tasks.
    if options.feed_forward_proj == "gated-gelu" and "translation_en_to_ro" in prefixes:
        for source, target in permutations(map(Language, FLAN_LANGUAGES), 2):
            prefix = TASK.format(source=source.english_name, target=target.english_name)
            prefixes.setdefault(f"translation_{source}_to_{target}", prefix)
    return prefixes


def read_t5_tokenizer(directory: Path) -> Tokenizer:
    """Read `spiece.model` alone, unless it is absent or tokens were added to it."""
    sentencepiece_path = directory / SENTENCEPIECE_FILENAME
    if sentencepiece_path.is_file():
        tokenizer = read_sentencepiece(sentencepiece_path)
        added_tokens = {token.content for token in read_added_tokens(directory)}
        new_tokens = added_tokens.difference(tokenizer.tokens)
        if all(token.startswith("<extra_id_") for token in new_tokens):
            return tokenizer
    return read_subword_tokenizer(directory, SENTENCEPIECE_FILENAME)
