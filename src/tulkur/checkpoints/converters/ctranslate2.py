"""Writing a model for CTranslate2, through that package's own specifications."""

from pathlib import Path
from typing import Any

import numpy as np

from tulkur.checkpoints.converters.huggingface_tokenizer import TOKENIZER_FILENAME
from tulkur.checkpoints.export_support import (
    TRANSFORMER_FIELDS,
    SupportedFields,
    check_exportable,
    check_left_to_right_translator,
    check_supported_fields,
)
from tulkur.checkpoints.model import Model
from tulkur.errors import require_extra
from tulkur.networks.positions import build_position_table
from tulkur.networks.transformer import TransformerConfig
from tulkur.ops.interface import START
from tulkur.text.moses_tokenizer import MosesBpeTokenizer
from tulkur.text.tokenizer import EOS_TOKEN, UNK_TOKEN

ACTIVATIONS = {"relu": "RELU", "swish": "SWISH", "gelu": "GELU"}
ACTIVATIONS |= {"gelu-tanh": "GELUTanh", "gelu-sigmoid": "GELUSigmoid"}
SUPPORTED_FIELDS: SupportedFields = {
    **TRANSFORMER_FIELDS,
    **dict.fromkeys("gated norm norm_position final_norm start_token".split()),
    **dict.fromkeys("scale_embeddings scale_attention scale_output".split()),
    **dict.fromkeys("embedding_norm first_position framing".split()),
    "activation": ACTIVATIONS,
    "positions": ("sinusoidal", "sinusoidal-marian", "learned", "relative", "shaw"),
}


def write_ctranslate2(model: Model, directory: Path) -> None:
    """Write a CTranslate2 model with its tokenizer files."""
    config = model.config
    check_supported_fields("CTranslate2", config, {"transformer": SUPPORTED_FIELDS})
    check_left_to_right_translator("CTranslate2", model)
    assert isinstance(config, TransformerConfig)
    is_post_norm = config.norm_position == "post"
    check_exportable(
        "CTranslate2",
        {
            "post-norm with a final norm": is_post_norm and config.final_norm,
            "RMS norm with a bias": config.norm == "rms" and config.bias,
            "Moses tokenization": isinstance(model.source, MosesBpeTokenizer),
        },
    )
    with require_extra("ctranslate2", "this export"):
        from ctranslate2 import specs
    spec = specs.TransformerSpec.from_config(
        (config.encoder_layers, config.decoder_layers),
        config.heads,
        pre_norm=not is_post_norm,
        no_final_norm=not config.final_norm,
        activation=getattr(specs.Activation, ACTIVATIONS[config.activation]),
        alignment_heads=config.alignment_heads or 0,
        relative_attention_bias=config.positions == "relative",
        with_relative_position=config.positions == "shaw",
        layernorm_embedding=config.embedding_norm,
        ffn_glu=config.gated,
        rms_norm=config.norm == "rms",
    )
    for stack, table in zip(("encoder", "decoder"), config.tables, strict=False):
        stack_spec = getattr(spec, stack)
        embeddings = stack_spec.embeddings if stack == "decoder" else stack_spec.embeddings[0]
        embeddings.weight = model.weights[table]
        stack_spec.scale_embeddings = config.scale_embeddings
        if config.positions not in ("relative", "shaw"):
            stack_spec.position_encodings.encodings = build_position_table(
                config, model.weights, stack
            )
        if config.embedding_norm:
            _fill_norm_spec(model, stack_spec.layernorm_embedding, f"{stack}.input")
        if config.final_norm:
            _fill_norm_spec(model, stack_spec.layer_norm, stack)
        for index, layer in enumerate(stack_spec.layer):
            _fill_layer_spec(model, config, layer, stack, index)
    head = config.head
    spec.decoder.projection.weight = model.weights[head.table]
    if head.bias:
        spec.decoder.projection.bias = model.weights[head.bias]
    if config.scale_output:
        spec.decoder.scale_outputs = head.scale
    _fill_vocabularies(model, spec)
    spec.config.layer_norm_epsilon = config.norm_epsilon
    spec.validate()
    spec.optimize()
    spec.save(str(directory))
    for side, vocabulary in (("source", model.source), ("target", model.target)):
        if vocabulary.subwords:
            (directory / f"{side}.spm").write_bytes(vocabulary.subwords)
    if model.source.tokenizer_json:
        (directory / TOKENIZER_FILENAME).write_bytes(model.source.tokenizer_json)


def _fill_vocabularies(model: Model, spec: Any) -> None:
    """Register the tokens. CTranslate2's caller supplies language tags and a forced token."""
    start_id = model.config.start_token
    framing = model.config.framing
    source, target = model.list_embedding_tokens()
    spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    spec.decoder.start_from_zero_embedding = start_id == START
    start_token = EOS_TOKEN if start_id == START else target[start_id]
    spec.config.decoder_start_token = None if framing.starts_with_target_tag else start_token
    spec.config.eos_token = EOS_TOKEN
    spec.config.unk_token = UNK_TOKEN
    spec.config.add_source_eos = not framing.omits_source_eos and framing.source_tag != "last"
    if framing.source_bos_token is not None:
        spec.config.bos_token = source[framing.source_bos_token]
        spec.config.add_source_bos = True
    forced_id = framing.target_bos_token
    spec.config.add_attribute("target_prefix", "" if forced_id is None else target[forced_id])


def _fill_layer_spec(
    model: Model, config: TransformerConfig, layer: Any, stack: str, index: int
) -> None:
    def fill_linear_spec(spec: Any, name: str, rows: slice = slice(None)) -> None:
        spec.weight = model.weights[f"{stack}.{index}.{name}.weight"][rows]
        if config.bias:
            spec.bias = model.weights[f"{stack}.{index}.{name}.bias"][rows]

    attentions = {"self_attention": (layer.self_attention, ["query_key_value", "out"])}
    if stack == "decoder":
        attentions["cross_attention"] = (layer.attention, ["query", "key_value", "out"])
    for name, (attention, layer_names) in attentions.items():
        for spec, layer_name in zip(attention.linear, layer_names, strict=True):
            fill_linear_spec(spec, f"{name}.{layer_name}")
        _fill_norm_spec(model, attention.layer_norm, f"{stack}.{index}.{name}")
        attention.queries_scale = config.head_width**-0.5 if config.scale_attention else 1.0
    if config.positions == "relative":
        layer.self_attention.relative_attention_bias = model.weights[f"{stack}.relative_bias"]
        layer.self_attention.relative_attention_max_distance = np.int32(config.relative_distance)
    if config.positions == "shaw":
        prefix = f"{stack}.{index}.self_attention"
        layer.self_attention.relative_position_keys = model.weights[f"{prefix}.relative_keys"]
        layer.self_attention.relative_position_values = model.weights[f"{prefix}.relative_values"]
    ffn_size = getattr(config, f"{stack}_feed_forward")
    fill_linear_spec(layer.ffn.linear_0, "feed_forward.up", slice(ffn_size))
    if config.gated:
        fill_linear_spec(layer.ffn.linear_0_noact, "feed_forward.up", slice(ffn_size, None))
    fill_linear_spec(layer.ffn.linear_1, "feed_forward.down")
    _fill_norm_spec(model, layer.ffn.layer_norm, f"{stack}.{index}.feed_forward")


def _fill_norm_spec(model: Model, spec: Any, prefix: str) -> None:
    spec.gamma = model.weights[f"{prefix}.norm.weight"]
    if hasattr(spec, "beta"):
        spec.beta = model.weights.get(f"{prefix}.norm.bias", np.zeros_like(spec.gamma))
