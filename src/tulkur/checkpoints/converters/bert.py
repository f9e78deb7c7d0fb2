"""Hugging Face's BERT, RoBERTa and XLM-R, with or without a task head."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from tulkur.checkpoints.converters.bert_tokenizer import read_encoder_tokenizer
from tulkur.checkpoints.converters.huggingface import get_activation, read_weights
from tulkur.checkpoints.encoder_model import EncoderCheckpoint
from tulkur.checkpoints.importers import register_encoder_importer
from tulkur.checkpoints.parsing import ConfigFile, read_json
from tulkur.checkpoints.weight_mapping import WeightConverter, WeightMapping, map_modules
from tulkur.networks.encoder import LM_HEAD, EncoderConfig

FAMILIES = {"bert": "BERT", "roberta": "RoBERTa", "xlm-roberta": "XLM-R"}
INDEX_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
LEGACY_NORM_NAMES = {"gamma": "weight", "beta": "bias"}
# The output bias, the linear layer and the norm of RoBERTa's and of BERT's head.
LM_HEAD_NAMES = (
    ("lm_head.bias", "lm_head.dense", "lm_head.layer_norm"),
    (
        "cls.predictions.bias",
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
    ),
)


class BertConfig(ConfigFile):
    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt
    max_position_embeddings: PositiveInt = 512
    hidden_act: str = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    pad_token_id: NonNegativeInt | None = None
    position_embedding_type: str | None = None
    is_decoder: bool = False

    @property
    def first_position(self) -> int:
        """The row of the first token's position embedding. fairseq's follows the padding id."""
        if self.model_type == "bert":
            return 0
        return (1 if self.pad_token_id is None else self.pad_token_id) + 1


@register_encoder_importer("bert")
@register_encoder_importer("roberta")
@register_encoder_importer("xlm-roberta")
def read_bert(directory: Path) -> EncoderCheckpoint:
    """Read the encoder of a BERT, RoBERTa or XLM-R directory, and ignore any head."""
    options = read_json(directory / "config.json", BertConfig)
    if options.position_embedding_type not in (None, "absolute"):
        raise ValueError(
            f"position_embedding_type={options.position_embedding_type} is not supported; "
            "expected absolute"
        )
    if options.is_decoder:
        raise ValueError("is_decoder=true is not supported; expected a bidirectional encoder")
    tokenizer = read_encoder_tokenizer(directory)
    config = EncoderConfig(
        source_vocabulary=options.vocab_size,
        target_vocabulary=options.vocab_size,
        width=options.hidden_size,
        encoder_layers=options.num_hidden_layers,
        heads=options.num_attention_heads,
        head_width=options.hidden_size // options.num_attention_heads,
        encoder_feed_forward=options.intermediate_size,
        activation=get_activation(options.hidden_act),
        norm_epsilon=options.layer_norm_eps,
        max_positions=options.max_position_embeddings - options.first_position,
    )
    converter = WeightConverter(_select_encoder_weights(read_weights(directory)))
    positions = converter.take("embeddings.position_embeddings.weight")[options.first_position :]
    # Every token of a single text has the first token type.
    token_type = converter.take("embeddings.token_type_embeddings.weight")[:1]
    converter.weights["encoder.positions"] = positions + token_type
    converter.convert(_map_layers(config))
    return EncoderCheckpoint(config, converter.finish(), tokenizer, FAMILIES[options.model_type])


def read_lm_head(directory: Path) -> dict[str, np.ndarray]:
    """Return the weights that `has_lm_head` adds. Raises ValueError if `directory` lacks them."""
    weights = {_modernize_name(name): tensor for name, tensor in read_weights(directory).items()}
    for bias_name, dense_module, norm_module in LM_HEAD_NAMES:
        if bias_name in weights:
            converter = WeightConverter(weights)
            converter.convert([WeightMapping("output.bias", [bias_name])])
            modules = {"up": [dense_module], "norm": [norm_module]}
            converter.convert(map_modules(LM_HEAD, modules, bias=True))
            # The ops apply an activation only between two linear layers, so an identity follows.
            width = len(converter.weights[f"{LM_HEAD}.up.bias"])
            return converter.weights | {
                f"{LM_HEAD}.down.weight": np.eye(width, dtype=np.float32),
                f"{LM_HEAD}.down.bias": np.zeros(width, np.float32),
            }
    raise ValueError(
        "it has no head that predicts masked tokens; expected a masked language model such as "
        "FacebookAI/roberta-base"
    )


def _modernize_name(name: str) -> str:
    module, _, parameter = name.rpartition(".")
    module = module.removeprefix("bert.").removeprefix("roberta.")
    return f"{module}.{LEGACY_NORM_NAMES.get(parameter, parameter)}"


def _select_encoder_weights(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the weights of the embeddings and the layers, under the base class's names."""
    selected = {}
    for stored_name, tensor in weights.items():
        name = _modernize_name(stored_name)
        if name.startswith(("embeddings.", "encoder.")) and name not in INDEX_BUFFERS:
            selected[name] = tensor
    return selected


def _map_layers(config: EncoderConfig) -> Iterator[WeightMapping]:
    yield WeightMapping("embedding", ["embeddings.word_embeddings.weight"])
    yield from map_modules("encoder", {"input.norm": ["embeddings.LayerNorm"]}, bias=True)
    for index in range(config.encoder_layers):
        prefix = f"encoder.layer.{index}"
        modules = {
            "self_attention.query_key_value": [
                f"{prefix}.attention.self.{part}" for part in ("query", "key", "value")
            ],
            "self_attention.out": [f"{prefix}.attention.output.dense"],
            "self_attention.norm": [f"{prefix}.attention.output.LayerNorm"],
            "feed_forward.up": [f"{prefix}.intermediate.dense"],
            "feed_forward.down": [f"{prefix}.output.dense"],
            "feed_forward.norm": [f"{prefix}.output.LayerNorm"],
        }
        yield from map_modules(f"encoder.{index}", modules, bias=True)
