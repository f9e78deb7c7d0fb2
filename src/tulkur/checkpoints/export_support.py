"""Checks a model against the features that an export format lists as supported."""

from collections.abc import Collection, Mapping
from typing import Any

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.networks.base import NetworkConfig

type SupportedFields = Mapping[str, Collection[Any] | None]
"""For each config field that a format can express: its supported values, or None for all.

A field that is not listed must have its default value, so a new field is refused until an exporter
handles it.
"""

SIZE_FIELDS: SupportedFields = dict.fromkeys(
    "source_vocabulary target_vocabulary width encoder_layers decoder_layers".split()
)
TRANSFORMER_FIELDS: SupportedFields = {
    **SIZE_FIELDS,
    **dict.fromkeys("heads head_width encoder_feed_forward decoder_feed_forward".split()),
    **dict.fromkeys("tied bias output_bias alignment_heads norm_epsilon max_positions".split()),
    **dict.fromkeys("relative_buckets relative_distance".split()),
}
"""The Transformer fields that every format takes, or that do not affect its output."""

_FEATURE_NAMES = {
    "factor_vocabularies": "source factors",
    "framing": "the special tokens of BART, mBART and NLLB",
    "embedding_norm": "a norm after the embeddings",
    "first_position": "positions that start at {}",
    "sources": "several sources",
    "decoder": "the decoder {}",
    "positions": "{} positions",
    "attention": "{} attention",
    "norm": "{} norm",
    "norm_position": "{}-norm (train with --network.norm-position post)",
    "final_norm": "a final norm (train with --network.final-norm false)",
}


def check_supported_fields(
    toolkit: str, config: NetworkConfig, fields_by_type: Mapping[str, SupportedFields]
) -> None:
    """Raise TulkurError unless `toolkit` lists the network's type and all its field values."""
    if config.TYPE not in fields_by_type:
        raise TulkurError(f"{toolkit} cannot express the network type {config.TYPE}")
    features = {}
    for name, field in type(config).model_fields.items():
        value = getattr(config, name)
        supported_values = fields_by_type[config.TYPE].get(name, [field.default])
        description = _FEATURE_NAMES.get(name, f"{name}={{}}").format(value)
        features[description] = supported_values is not None and value not in supported_values
    check_exportable(toolkit, features)


def check_left_to_right_translator(toolkit: str, model: Model) -> None:
    """Raise TulkurError for a language model or a right-to-left model."""
    features = {
        "a language model": model.config.is_language_model,
        "writing from right to left": model.right_to_left,
    }
    check_exportable(toolkit, features)


def check_exportable(toolkit: str, unsupported_features: Mapping[str, bool]) -> None:
    """Raise TulkurError that lists the features whose value is true, if there are any."""
    if names := [name for name, is_present in unsupported_features.items() if is_present]:
        raise TulkurError(f"{toolkit} cannot express {', '.join(names)}")
