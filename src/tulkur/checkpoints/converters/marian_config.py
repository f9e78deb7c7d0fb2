"""Converts between Marian's network options and the fields of a network config."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tulkur.checkpoints.export_support import (
    SIZE_FIELDS,
    TRANSFORMER_FIELDS,
    SupportedFields,
    check_exportable,
    check_supported_fields,
)
from tulkur.checkpoints.model import Model
from tulkur.networks.base import get_tying_mode
from tulkur.networks.rnn import RecurrentConfig
from tulkur.networks.transformer import TransformerConfig
from tulkur.ops.parameters import infer_role

Options = Mapping[str, Any]
NETWORK_TYPES = {  # Marian's type: our type and the number of sources
    "transformer": ("transformer", 1),
    "multi-transformer": ("transformer", 2),
    "lm-transformer": ("transformer", 0),
    "s2s": ("rnn", 1),
    "nematus": ("rnn", 1),
    "amun": ("rnn", 1),
    "multi-s2s": ("rnn", 2),
    "lm": ("rnn", 0),
}
# Options that change a network, and the only supported value of each.
REQUIRED_VALUES = {"lemma-dim-emb": 0, "factors-dim-emb": 0, "ulr": False}
REQUIRED_TRANSFORMER_VALUES = {
    "transformer-ffn-depth": 2,
    "transformer-tied-layers": [],
    "transformer-no-projection": False,
    "transformer-rnn-projection": False,
    "transformer-no-affine": False,
    "transformer-no-bias": False,
    "transformer-disable-position-embeddings": False,
    "transformer-attention-mask": "default",
    "transformer-aan-activation": "swish",
    "transformer-aan-nogate": False,
    "transformer-pool": False,
}
# For each config field: Marian's option and its default.
SHARED_OPTIONS = {
    "width": ("dim-emb", 512),
    "encoder_layers": ("enc-depth", 1),
    "decoder_layers": ("dec-depth", 1),
}
TRANSFORMER_OPTIONS = {
    "heads": ("transformer-heads", 8),
    "encoder_feed_forward": ("transformer-dim-ffn", 2048),
    "activation": ("transformer-ffn-activation", "swish"),
}
RNN_OPTIONS = {
    "state": ("dim-rnn", 1024),
    "encoder_transition": ("enc-cell-depth", 1),
    "base_transition": ("dec-cell-base-depth", 2),
    "high_transition": ("dec-cell-high-depth", 1),
    "stacking": ("enc-type", "bidirectional"),
    "residual": ("skip", False),
}
DECODERS = {"self-attention": "attention", "rnn": "ssru", "average-attention": "average"}
PROCESSING_STEPS = {
    "preprocess": "",
    "postprocess": "dan",
    "postprocess-top": "",
    "postprocess-emb": "d",
}


_SHARED_FIELDS = {**SIZE_FIELDS, "sources": [1, 2], "tied": None, "output_bias": None}
SUPPORTED_FIELDS: dict[str, SupportedFields] = {
    "transformer": {
        **TRANSFORMER_FIELDS,
        **_SHARED_FIELDS,
        **dict.fromkeys("average_feed_forward norm norm_position final_norm".split()),
        "decoder": DECODERS.values(),
        "activation": ["relu", "swish", "gelu"],
        "positions": ["sinusoidal-marian"],
    },
    "rnn": {
        **_SHARED_FIELDS,
        **dict.fromkeys(RNN_OPTIONS),
        **dict.fromkeys("cell norm scale_embeddings source_width".split()),
        "stacking": ["bidirectional", "alternating"],
    },
}


def _build_option_error(options: Options, name: str) -> ValueError:
    return ValueError(f"Marian models with {name}: {options.get(name)} are not supported")


def _get_direct_options(network_type: str) -> dict[str, tuple[str, Any]]:
    """Return the options that correspond directly to a config field."""
    return SHARED_OPTIONS | (RNN_OPTIONS if network_type == "rnn" else TRANSFORMER_OPTIONS)


def convert_network_options(options: Options) -> dict[str, Any]:
    """Return the config fields for Marian's `options`, except the vocabulary sizes."""
    if options.get("type", "amun") not in NETWORK_TYPES:
        raise _build_option_error(options, "type")
    network_type, source_count = NETWORK_TYPES[options.get("type", "amun")]
    required_values: dict[str, object] = dict(REQUIRED_VALUES)
    if network_type == "transformer":
        required_values |= REQUIRED_TRANSFORMER_VALUES
    for name, value in required_values.items():
        if options.get(name, value) != value:
            raise _build_option_error(options, name)
    fields: dict[str, Any] = {}
    for field, (name, default) in _get_direct_options(network_type).items():
        fields[field] = options.get(name, default)
        if type(fields[field]) is not type(default) or (field == "heads" and fields[field] < 1):
            raise _build_option_error(options, name)
    ties_all = options.get("tied-embeddings-all")
    ties_inputs = bool(ties_all or options.get("tied-embeddings-src") or not source_count)
    ties_output = bool(ties_all or options.get("tied-embeddings"))
    fields |= {
        "type": network_type,
        "sources": max(1, source_count),
        "encoder_layers": fields["encoder_layers"] if source_count else 0,
        "tied": get_tying_mode(ties_inputs, ties_output),
        "output_bias": not options.get("output-omit-bias"),
    }
    if source_count > 1 and not ties_inputs:
        raise ValueError("a multi-source Marian model requires tied-embeddings-all")
    if network_type == "rnn":
        return fields | _convert_rnn_options(options)
    return fields | _convert_transformer_options(options, fields)


def _convert_transformer_options(options: Options, fields: Options) -> dict[str, Any]:
    version = tuple(map(int, re.findall(r"\d+", str(options.get("version", "9")))[:3]))
    # Each letter is a step: d is dropout, a the residual, n layer norm and r RMS norm.
    steps = [
        str(options.get(f"transformer-{name}", default) or "").replace("d", "")
        for name, default in PROCESSING_STEPS.items()
    ]
    before, after, top, embedding = steps
    norm = "r" if "r" in before + after else "n"
    if (before, after) not in (("", f"a{norm}"), (norm, "a")) or top not in ("", norm) or embedding:
        raise ValueError(f"its pre- and post-processing steps {steps} are not supported")
    if before and version < (1, 11):
        raise ValueError("pre-norm models from before Marian 1.11 are not supported")
    decoder = DECODERS.get(options.get("transformer-decoder-autoreg", "self-attention"))
    if not decoder:
        raise _build_option_error(options, "transformer-decoder-autoreg")
    if decoder == "ssru" and options.get("dec-cell") != "ssru":
        raise ValueError(
            f"transformer-decoder-autoreg=rnn needs dec-cell=ssru, got {options.get('dec-cell')}"
        )
    if decoder == "ssru" and options.get("layer-normalization"):
        raise _build_option_error(options, "layer-normalization")
    average_ffn_size = 0
    average_depth = options.get("transformer-aan-depth", 2)
    if decoder == "average" and average_depth > 1:
        average_ffn_size = options.get("transformer-dim-aan", 2048)
        if average_depth > 2 or average_ffn_size == fields["width"]:
            raise ValueError(
                f"unsupported transformer-aan-depth={average_depth}: expected 1, or 2 when "
                "transformer-dim-aan differs from dim-emb"
            )
    has_sigmoid_gelu = fields["activation"] == "gelu" and version <= (1, 12, 0)
    return {
        "head_width": fields["width"] // fields["heads"],
        "decoder_feed_forward": options.get("transformer-decoder-dim-ffn")
        or fields["encoder_feed_forward"],
        "decoder": decoder,
        "average_feed_forward": average_ffn_size,
        "activation": "gelu-sigmoid" if has_sigmoid_gelu else fields["activation"],
        "norm": "rms" if norm == "r" else "layer",
        "norm_position": "pre" if before else "post",
        "final_norm": bool(top),
        "positions": "sinusoidal-marian",
    }


def _convert_rnn_options(options: Options) -> dict[str, Any]:
    is_nematus = options.get("type") == "nematus"
    is_normalized = options.get("layer-normalization")
    decoder_cell = options.get("dec-cell", "gru")
    gru_name = "gru-nematus" if is_nematus else "gru"  # the two differ only in their norms
    for name in ["dec-cell"] if options.get("type") == "lm" else ["dec-cell", "enc-cell"]:
        cell = options.get(name, "gru")
        is_supported = cell in ("lstm", gru_name) or (cell.startswith("gru") and not is_normalized)
        if not is_supported or cell[:3] != decoder_cell[:3]:
            raise _build_option_error(options, name)
    if options.get("enc-type") == "bi-unidirectional":
        raise _build_option_error(options, "enc-type")
    norm = "none"
    if is_normalized:
        norm = "layer-nematus" if is_nematus else "layer"
    return {"cell": decoder_cell.removesuffix("-nematus"), "norm": norm, "scale_embeddings": False}


def check_marian_support(model: Model) -> None:
    """Raise TulkurError that names the features of `model` that Marian cannot express."""
    config = model.config
    check_supported_fields("Marian", config, SUPPORTED_FIELDS)
    ties_inputs = config.tied in ("all", "inputs")
    features = {"two sources with untied embeddings": config.sources == 2 and not ties_inputs}
    if isinstance(config, RecurrentConfig):
        is_shallow = config.encoder_layers == config.decoder_layers == config.sources == 1
        features["source_width other than width"] = config.source_width not in (None, config.width)
        features["Nematus's norm in more than one layer or source, or with tied inputs"] = (
            config.norm == "layer-nematus" and (ties_inputs or not is_shallow)
        )
    elif isinstance(config, TransformerConfig):
        norm_biases = (
            bias for name, bias in model.weights.items() if infer_role(name) == "norm_bias"
        )
        features |= {
            "RMS norm with a bias": config.norm == "rms" and any(map(np.any, norm_biases)),
            "average_feed_forward equal to width": config.average_feed_forward == config.width,
            "heads * head_width other than width": config.heads * config.head_width != config.width,
        }
    check_exportable("Marian", features)


def build_marian_options(config: RecurrentConfig | TransformerConfig) -> dict[str, Any]:
    """Return the options that Marian stores in a model of this network."""
    source_count = len(config.encoders)
    marian_types = (
        name for name, key in NETWORK_TYPES.items() if key == (config.TYPE, source_count)
    )
    direct_options = _get_direct_options(config.TYPE)
    options = {name: getattr(config, field) for field, (name, _) in direct_options.items()}
    options |= {
        "version": "v1.12.42",
        "type": next(marian_types),
        "dim-vocabs": [config.source_vocabulary] * source_count + [config.target_vocabulary],
        "tied-embeddings-all": config.tied == "all",
        "tied-embeddings-src": config.tied == "inputs",
        "tied-embeddings": config.tied == "output",
        "output-omit-bias": not config.output_bias,
    }
    if isinstance(config, RecurrentConfig):
        cell: str = config.cell
        if config.norm == "layer-nematus":
            cell = "gru-nematus"
            options["type"] = "nematus"
        is_normalized = config.norm != "none"
        return options | {"enc-cell": cell, "dec-cell": cell, "layer-normalization": is_normalized}
    norm = "r" if config.norm == "rms" else "n"
    is_pre_norm = config.norm_position == "pre"
    decoder_names = {decoder: name for name, decoder in DECODERS.items()}
    return options | {
        "transformer-preprocess": norm if is_pre_norm else "",
        "transformer-postprocess": "da" if is_pre_norm else f"da{norm}",
        "transformer-postprocess-top": norm if config.final_norm else "",
        "transformer-postprocess-emb": "d",
        "transformer-decoder-dim-ffn": config.decoder_feed_forward,
        "transformer-decoder-autoreg": decoder_names[config.decoder],
        "dec-cell": "ssru" if config.decoder == "ssru" else "gru",
        "transformer-aan-depth": 2 if config.average_feed_forward else 1,
        "transformer-dim-aan": config.average_feed_forward or config.width,
    }
