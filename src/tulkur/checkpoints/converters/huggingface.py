"""What Hugging Face models have in common: weight files, embedding matrices and special tokens."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt

from tulkur.checkpoints.converters.torch_checkpoint import read_torch_checkpoint
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import ConfigFile, read_json, read_safetensors
from tulkur.checkpoints.weight_mapping import WeightConverter, WeightMapping, map_modules
from tulkur.networks.base import Tied, get_tying_mode
from tulkur.networks.transformer import TransformerConfig
from tulkur.ops.interface import Activation, Floats

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
MAX_PADDING_ROWS = 1024  # of an embedding matrix, beyond its vocabulary
COMPARED_ROWS = 4096  # at a time, which bounds the temporary arrays
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "swish": "swish",
    "silu": "swish",
    "gelu": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "quick_gelu": "gelu-sigmoid",
}


class ShardIndex(ConfigFile):
    weight_map: dict[str, str]


class BartLayerConfig(ConfigFile):
    """The options of the families that have BART's module names."""

    d_model: PositiveInt
    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    decoder_attention_heads: PositiveInt
    encoder_ffn_dim: PositiveInt
    decoder_ffn_dim: PositiveInt
    activation_function: str = "gelu"
    scale_embedding: bool = False
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def convert_fields(self) -> dict[str, Any]:
        """Return the fields of `TransformerConfig` that these options determine."""
        head_count = self.encoder_attention_heads
        if head_count != self.decoder_attention_heads:
            raise ValueError(
                f"encoder_attention_heads={head_count} and decoder_attention_heads="
                f"{self.decoder_attention_heads} differ, which is not supported"
            )
        return {
            "width": self.d_model,
            "heads": head_count,
            "head_width": self.d_model // head_count,
            "encoder_layers": self.encoder_layers,
            "decoder_layers": self.decoder_layers,
            "encoder_feed_forward": self.encoder_ffn_dim,
            "decoder_feed_forward": self.decoder_ffn_dim,
            "activation": get_activation(self.activation_function),
            "norm_epsilon": 1e-5,
            "scale_embeddings": self.scale_embedding,
        }


def describe_bart_layers(config: TransformerConfig) -> dict[str, Any]:
    """Return the options from which `BartLayerConfig.convert_fields` restores `config`."""
    options = {
        "d_model": config.width,
        "activation_function": get_activation_name(config.activation),
        "scale_embedding": config.scale_embeddings,
    }
    for stack in ("encoder", "decoder"):
        options[f"{stack}_layers"] = getattr(config, f"{stack}_layers")
        options[f"{stack}_ffn_dim"] = getattr(config, f"{stack}_feed_forward")
        options[f"{stack}_attention_heads"] = config.heads
    return options


def write_json_files(files: Mapping[str, Any], directory: Path) -> None:
    """Write each value of `files` as JSON, under its key."""
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content, indent=2), "utf-8")


def get_activation_name(activation: Activation) -> str:
    """Return the name that `transformers` has for `activation`."""
    return next(name for name, value in ACTIVATIONS.items() if value == activation)


def get_activation(name: str) -> Activation:
    """Return the activation that `transformers` calls `name`."""
    if name not in ACTIVATIONS:
        raise ValueError(f"the activation {name} is not supported")
    return ACTIVATIONS[name]


def list_weight_files(directory: Path) -> list[Path]:
    """Return the one weight file or the shards that an index names, or else an empty list."""
    for name in WEIGHT_FILES:
        if (directory / name).is_file():
            return [directory / name]
        index_path = directory / f"{name}.index.json"
        if index_path.is_file():
            shard_names = set(read_json(index_path, ShardIndex).weight_map.values())
            return [directory / Path(shard_name).name for shard_name in sorted(shard_names)]
    return []


def read_weights(directory: Path) -> dict[str, np.ndarray]:
    """Read all tensors of a model, from one file or from shards."""
    paths = list_weight_files(directory)
    if not paths:
        raise ValueError(f"it has neither {' nor '.join(WEIGHT_FILES)}")
    weights: dict[str, np.ndarray] = {}
    for path in paths:
        read_file = read_safetensors if path.suffix == ".safetensors" else read_torch_checkpoint
        weights |= read_file(path)
    return weights


def take_embeddings(
    converter: WeightConverter, prefix: str, *, ties_inputs: bool, ties_output: bool
) -> tuple[Tied, list[Floats]]:
    """Return how the source, target and output matrices are tied, and the three of them.

    A file holds a tied matrix under any or all of its names. If `ties_output` is true,
    `lm_head.weight` is used only in the absence of the others, since OPUS-MT's converter saved
    that tensor without filling it.
    """

    def take_copies(*modules: str) -> Floats | None:
        names = [f"{module}.weight" for module in modules]
        names = [name for name in names if name in converter.external_weights]
        matrices = [converter.external_weights[name] for name in names]
        for name, matrix in zip(names, matrices, strict=True):
            if matrix.ndim != 2:
                raise ValueError(f"the weight {name} has the shape {matrix.shape}, not a matrix's")
            if not _are_equal(matrix, matrices[0]):
                raise ValueError(f"its config ties the weights {names[0]} and {name}, which differ")
        for name in names[1:]:
            del converter.external_weights[name]
        return converter.take(names[0]) if names else None

    shared_module = f"{prefix}shared"
    source_module = f"{prefix}encoder.embed_tokens"
    target_module = f"{prefix}decoder.embed_tokens"
    if ties_inputs:
        source = take_copies(shared_module, source_module, target_module)
        target = source
    else:
        shared = take_copies(shared_module)
        source = _select_first(take_copies(source_module), shared)
        target = _select_first(take_copies(target_module), shared)
    if ties_output and target is not None:
        converter.external_weights.pop("lm_head.weight", None)
    output = take_copies("lm_head")
    if ties_output:
        target = _select_first(target, output)
        output = target
    if ties_inputs:
        source = target
    if source is None or target is None:
        module = source_module if source is None else target_module
        raise ValueError(f"the weight {shared_module if ties_inputs else module}.weight is missing")
    if output is None:
        raise ValueError("the weight lm_head.weight is missing, and its config does not tie it")
    tied = get_tying_mode(_are_equal(source, target), _are_equal(target, output))
    return tied, [source, target, output]


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    blocks = (slice(row, row + COMPARED_ROWS) for row in range(0, len(first), COMPARED_ROWS))
    return first is second or (
        first.shape == second.shape
        and all(np.array_equal(first[rows], second[rows], equal_nan=True) for rows in blocks)
    )


def _select_first(matrix: Floats | None, fallback: Floats | None) -> Floats | None:
    return fallback if matrix is None else matrix


def map_bart_layers(config: TransformerConfig) -> Iterator[WeightMapping]:
    """Yield the layers' mappings for BART's module names, which many families share."""
    for stack, index in config.list_layers():
        prefix = f"model.{stack}.layers.{index}"
        modules = {
            "self_attention.query_key_value": [f"{prefix}.self_attn.{part}_proj" for part in "qkv"],
            "self_attention.out": [f"{prefix}.self_attn.out_proj"],
            "self_attention.norm": [f"{prefix}.self_attn_layer_norm"],
            "feed_forward.up": [f"{prefix}.fc1"],
            "feed_forward.down": [f"{prefix}.fc2"],
            "feed_forward.norm": [f"{prefix}.final_layer_norm"],
        }
        if stack == "decoder":
            modules |= {
                "cross_attention.query": [f"{prefix}.encoder_attn.q_proj"],
                "cross_attention.key_value": [
                    f"{prefix}.encoder_attn.{part}_proj" for part in "kv"
                ],
                "cross_attention.out": [f"{prefix}.encoder_attn.out_proj"],
                "cross_attention.norm": [f"{prefix}.encoder_attn_layer_norm"],
            }
        yield from map_modules(f"{stack}.{index}", modules, bias=True)


def check_tokenizer(model: Model, token_ids: dict[str, int | list[int] | None]) -> None:
    """Raise ValueError if the tokenizer's files belong to another model.

    `token_ids` holds the ids that the config states for special pieces.
    """
    for piece, stated_ids in token_ids.items():
        actual_ids = {
            vocabulary.tokens.index(piece)
            for vocabulary in (model.source, model.target)
            if piece in vocabulary.tokens
        }
        expected_ids = [stated_ids] if isinstance(stated_ids, int) else stated_ids
        if actual_ids and expected_ids and actual_ids.isdisjoint(expected_ids):
            raise ValueError(
                f"{piece} has the id {min(actual_ids)} in its vocabulary and {stated_ids} in its "
                "config, so the files belong to different models"
            )
    row_count = model.config.target_vocabulary
    if row_count - model.target.size > max(MAX_PADDING_ROWS, model.target.size):
        raise ValueError(
            f"its vocabulary has {model.target.size} pieces for {row_count} embeddings, so the "
            "files belong to different models"
        )
