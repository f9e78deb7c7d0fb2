"""Writing a model as the Hugging Face family that has its architecture."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from tulkur.checkpoints.converters import bart, t5
from tulkur.checkpoints.converters.huggingface import (
    ACTIVATIONS,
    describe_bart_layers,
    get_activation_name,
    map_bart_layers,
    write_json_files,
)
from tulkur.checkpoints.converters.huggingface_tokenizer import TOKENIZER_FILENAME
from tulkur.checkpoints.converters.marian_mt import write_marian_mt
from tulkur.checkpoints.export_support import (
    TRANSFORMER_FIELDS,
    SupportedFields,
    check_exportable,
    check_left_to_right_translator,
    check_supported_fields,
)
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.native import write_weights
from tulkur.checkpoints.weight_mapping import export_weights
from tulkur.networks.positions import EXPORTED_POSITIONS
from tulkur.networks.transformer import TransformerConfig
from tulkur.ops.interface import START, Floats
from tulkur.text.json_tokenizer import convert_sentencepiece
from tulkur.text.prompt import Prompt
from tulkur.text.tokenizer import EOS_TOKEN, UNK_TOKEN, SentencePieceTokenizer, Tokenizer

BART_NETWORK_FIELDS = {
    "Bart": bart.BART_FIELDS,
    "MBart": bart.MBART_FIELDS,
    "M2M100": bart.M2M100_FIELDS,
}
MODEL_TYPES = {"Bart": "bart", "MBart": "mbart", "M2M100": "m2m_100", "T5": "t5"}
T5_FIELDS: SupportedFields = {
    **TRANSFORMER_FIELDS,
    **dict.fromkeys(["start_token", "gated", "scale_output"]),
    **{name: [value] for name, value in t5.T5_FIELDS.items()},
    "activation": ACTIVATIONS.values(),
    "tied": ["all", "inputs"],
}


def write_huggingface(model: Model, directory: Path) -> None:
    """Write a directory that `transformers` loads with `AutoModelForSeq2SeqLM`."""
    config = model.config
    if not isinstance(config, TransformerConfig) or (
        config.framing.is_empty and config.positions != "relative"
    ):
        write_marian_mt(model, directory)
        return
    architecture = _choose_architecture(config)
    check_left_to_right_translator(architecture, model)
    tokenizer = model.source
    features = {
        "separate vocabularies": tokenizer != model.target,
        "a vocabulary of whole words": not (tokenizer.subwords or tokenizer.tokenizer_json),
        "a decoder without a start token": config.start_token == START,
    }
    check_exportable(architecture, features)
    if architecture == "T5":
        options, arrays = _export_t5(model, config)
    else:
        options, arrays = _export_bart(model, config, architecture)
    arrays[f"{'' if architecture == 'T5' else 'model.'}shared.weight"] = model.weights["embedding"]
    write_weights(arrays, directory / "model.safetensors", {"format": "pt"})

    prompt = model.prompt_format.resolve() if config.framing.source_tag else None
    pad_token = "<pad>" if "<pad>" in tokenizer.tokens else "<s>"  # MADLAD pads with <s>
    token_ids = {
        "eos_token_id": tokenizer.eos_id,
        "pad_token_id": tokenizer.tokens_to_ids([pad_token])[0],
        "decoder_start_token_id": config.start_token,
    }
    options |= {
        "model_type": MODEL_TYPES[architecture],
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "vocab_size": config.target_vocabulary,
    }
    search = {"num_beams": 4, "max_length": 512, **_describe_forced_token(model, prompt)}
    files = {"config.json": options | token_ids, "generation_config.json": token_ids | search}
    files["tokenizer_config.json"] = {
        "pad_token": pad_token,
        **_write_tokenizer(model, architecture, prompt, directory),
    }
    write_json_files(files, directory)


def _choose_architecture(config: TransformerConfig) -> str:
    if config.positions == "relative":
        return "T5"
    if config.framing.source_tag is None:
        return "Bart"
    return "MBart" if config.positions == "learned" else "M2M100"


def _export_t5(model: Model, config: TransformerConfig) -> tuple[dict[str, Any], dict[str, Floats]]:
    """Return the config's options, and the tensors other than the input embedding."""
    check_supported_fields("T5", config, {"transformer": T5_FIELDS})
    features = {
        "scale_output with a separate output matrix": config.scale_output and config.tied != "all",
        "feed-forward sizes that differ": config.encoder_feed_forward
        != config.decoder_feed_forward,
    }
    check_exportable("T5", features)
    arrays = export_weights(model.weights, t5.map_t5_layers(config))
    if not config.scale_output:
        arrays["lm_head.weight"] = model.weights[config.head.table]
    activation = get_activation_name(config.activation)
    if config.gated:
        activation = "gated-gelu" if activation == "gelu_new" else f"gated-{activation}"
    options = {
        "d_model": config.width,
        "d_kv": config.head_width,
        "d_ff": config.encoder_feed_forward,
        "num_heads": config.heads,
        "num_layers": config.encoder_layers,
        "num_decoder_layers": config.decoder_layers,
        "feed_forward_proj": activation,
        "dense_act_fn": get_activation_name(config.activation),
        "layer_norm_epsilon": config.norm_epsilon,
        "relative_attention_num_buckets": config.relative_buckets,
        "relative_attention_max_distance": config.relative_distance,
        "tie_word_embeddings": config.scale_output,
        "task_specific_params": {
            name: {"prefix": prefix} for name, prefix in _list_task_prefixes(model).items()
        },
    }
    return options, arrays


def _list_task_prefixes(model: Model) -> dict[str, str]:
    """Return T5's prefixes by task name, for the directions that the model was last trained on."""
    prompt_format = model.prompt_format
    source = prompt_format.source_language
    target = prompt_format.target_language
    if prompt_format.language_tokens:
        return {}
    if prompt_format.directions:
        return {
            "translation_{}_to_{}".format(*pair): prompt_format.format_prefix(*pair)
            for pair in prompt_format.directions
        }
    if source and target and model.source_prefix:
        return {f"translation_{source.base}_to_{target.base}": model.source_prefix}
    return dict(prompt_format.task_prefixes)


def _export_bart(
    model: Model, config: TransformerConfig, architecture: str
) -> tuple[dict[str, Any], dict[str, Floats]]:
    """Return the config's options, and the tensors other than the input embedding."""
    supported_fields: SupportedFields = {
        **TRANSFORMER_FIELDS,
        **dict.fromkeys(["start_token", "scale_embeddings", "framing"]),
        **{name: [value] for name, value in BART_NETWORK_FIELDS[architecture].items()},
        "activation": ACTIVATIONS.values(),
        "tied": ["all"],
    }
    check_supported_fields(architecture, config, {"transformer": supported_fields})
    features = {
        "a source without an end token": config.framing.omits_source_eos,
        "an output bias": config.output_bias and architecture == "M2M100",
    }
    check_exportable(architecture, features)
    mappings = [*map_bart_layers(config), *bart.map_stack_norms(config)]
    arrays = export_weights(model.weights, mappings)
    if config.output_bias:
        arrays["final_logits_bias"] = model.weights["output.bias"][None]
    options = describe_bart_layers(config) | {"max_position_embeddings": EXPORTED_POSITIONS}
    if config.positions == "learned":
        options["max_position_embeddings"] = config.max_positions
        for stack in bart.STACKS:
            table = np.pad(model.weights[f"{stack}.positions"], ((bart.FIRST_POSITION, 0), (0, 0)))
            arrays[f"model.{stack}.embed_positions.weight"] = table
    return options, arrays


def _describe_forced_token(model: Model, prompt: Prompt | None) -> dict[str, int]:
    """Return the generation option that selects the default target language or forces `<s>`."""
    framing = model.config.framing
    if framing.target_bos_token is not None:
        return {"forced_bos_token_id": framing.target_bos_token}
    if prompt is None or prompt.target_language is None:
        return {}
    token = prompt.format.require_language_token(prompt.target_language)
    name = "decoder_start_token_id" if framing.starts_with_target_tag else "forced_bos_token_id"
    return {name: model.source.language_tokens[token]}


def _write_tokenizer(
    model: Model, architecture: str, prompt: Prompt | None, directory: Path
) -> dict[str, Any]:
    """Write the vocabulary's files, and return the options for `tokenizer_config.json`."""
    tokenizer = model.source
    framing = model.config.framing
    options: dict[str, Any] = {"eos_token": EOS_TOKEN, "unk_token": UNK_TOKEN}
    if prompt and prompt.source_token:
        options["src_lang"] = prompt.source_token[2:-2]
    if tokenizer.subwords:
        name = t5.SENTENCEPIECE_FILENAME if architecture == "T5" else bart.SENTENCEPIECE_FILENAME
        (directory / name).write_bytes(tokenizer.subwords)
    if "__en__" in tokenizer.special_tokens:
        return options | _write_m2m100_vocabulary(tokenizer, directory)
    if isinstance(tokenizer, SentencePieceTokenizer):
        (directory / TOKENIZER_FILENAME).write_bytes(convert_sentencepiece(tokenizer))
    else:
        (directory / TOKENIZER_FILENAME).write_bytes(tokenizer.tokenizer_json or b"")
    if architecture == "T5":
        return options | {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}
    if architecture == "M2M100":
        is_legacy = framing.source_tag == "last"
        return options | {"tokenizer_class": "NllbTokenizer", "legacy_behaviour": is_legacy}
    is_mbart50 = framing.source_tag == "first"
    return options | {"tokenizer_class": f"{'MBart50' if is_mbart50 else architecture}Tokenizer"}


def _write_m2m100_vocabulary(tokenizer: Tokenizer, directory: Path) -> dict[str, Any]:
    """Write `vocab.json`, which ends before the language tags, and return those as options."""
    first_tag_id = min(tokenizer.language_tokens.values())
    ids = {token: index for index, token in enumerate(tokenizer.tokens[:first_tag_id])}
    (directory / "vocab.json").write_text(json.dumps(ids), "utf-8")
    return {
        "tokenizer_class": "M2M100Tokenizer",
        "language_codes": "wmt21" if tokenizer.tokens[first_tag_id] == "__en__" else "m2m100",
        "added_tokens_decoder": {
            index: {"content": token, "special": token in tokenizer.special_tokens}
            for index, token in enumerate(tokenizer.tokens[first_tag_id:], first_tag_id)
            if token
        },
    }
