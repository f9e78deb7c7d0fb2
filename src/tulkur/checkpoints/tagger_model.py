"""Conversions between a text encoder and an edit tagger, which is stored as a `Model`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tulkur.checkpoints.encoder_model import EmbeddingConfig, EncoderModel
from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.networks.tagger import TaggerConfig
from tulkur.text.edit_tags import EditTag
from tulkur.text.tokenizer import EOS_TOKEN

if TYPE_CHECKING:
    import tokenizers


def check_tagger_support(encoder: EncoderModel) -> None:
    """Raise `TulkurError` unless a tagger can be trained from `encoder`."""
    # Training recovers the words of a sentence from its subwords, which WordPiece does not allow.
    if encoder.tokenizer.token_to_id(EOS_TOKEN) is None:
        raise TulkurError(
            "an edit tagger requires the tokenizer of RoBERTa or XLM-R, but --init has BERT's; "
            "use a model such as FacebookAI/roberta-base or FacebookAI/xlm-roberta-base"
        )


def create_tagger(encoder: EncoderModel, tag_counts: Mapping[EditTag, int]) -> Model:
    """Add a classifier to `encoder`. It starts by predicting the frequencies in `tag_counts`."""
    from tulkur.text.json_tokenizer import JsonTokenizer

    config = TaggerConfig(**encoder.config.model_dump(), tags=tuple(tag_counts))
    counts = np.array(list(tag_counts.values()), np.float32) + 1
    weights = encoder.weights | {
        "output.weight": np.zeros((len(counts), config.width), np.float32),
        "output.bias": np.log(counts / counts.sum()),
    }
    tokenizer = JsonTokenizer(encoder.tokenizer.to_str().encode())
    metadata = {"origin": f"Hugging Face {encoder.family}"}
    return Model(config, weights, tokenizer, tokenizer, metadata=metadata)


def get_tagger_config(model: Model) -> TaggerConfig:
    """Return the config of `model`. Raises ValueError if it is not a tagger."""
    if not isinstance(model.config, TaggerConfig) or model.source.tokenizer_json is None:
        raise ValueError(f"expected an edit tagger with a tokenizer.json, got {model.config.TYPE}")
    return model.config


def load_subword_tokenizer(model: Model) -> tokenizers.Tokenizer:
    """Return a tagger's tokenizer, which adds the boundary tokens and reports offsets."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_buffer(model.source.tokenizer_json or b"")
    tokenizer.encode_special_tokens = True
    return tokenizer


def split_tagger(model: Model) -> EncoderModel:
    """Return a tagger as an encoder whose `head_weights` are the classifier."""
    config = get_tagger_config(model)
    weights = dict(model.weights)
    head_weights = {
        "weight": weights.pop("output.weight") * np.float32(config.head.scale),
        "bias": weights.pop("output.bias"),
    }
    return EncoderModel(
        config=config.get_encoder_config(),
        weights=weights,
        tokenizer=load_subword_tokenizer(model),
        embedding=EmbeddingConfig(max_length=config.max_positions),
        projection_weights={},
        family="tagger",
        digest="",
        head_weights=head_weights,
        tags=config.tags,
    )
