"""Hugging Face's MarianMT, the form in which OPUS-MT is published."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from tulkur.checkpoints.converters.huggingface import (
    ACTIVATIONS,
    BartLayerConfig,
    check_tokenizer,
    describe_bart_layers,
    map_bart_layers,
    read_weights,
    take_embeddings,
    write_json_files,
)
from tulkur.checkpoints.export_support import (
    TRANSFORMER_FIELDS,
    SupportedFields,
    check_exportable,
    check_left_to_right_translator,
    check_supported_fields,
)
from tulkur.checkpoints.importers import register_importer
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import ConfigFile, read_json, read_pieces, read_sentencepiece
from tulkur.checkpoints.weight_mapping import (
    WeightConverter,
    WeightMapping,
    export_weights,
)
from tulkur.networks.positions import build_position_table
from tulkur.networks.transformer import TransformerConfig
from tulkur.ops.interface import START
from tulkur.text.tokenizer import EOS_TOKEN

PAD = "<pad>"
COMPARED_POSITIONS = 256
STACKS = ("encoder", "decoder")
SUPPORTED_FIELDS: SupportedFields = {
    **TRANSFORMER_FIELDS,
    **dict.fromkeys(["start_token", "scale_embeddings"]),
    "activation": ACTIVATIONS.values(),
    "norm_position": ["post"],
    "final_norm": [False],
    "positions": ["sinusoidal", "sinusoidal-marian", "learned"],
}


class MarianMTConfig(BartLayerConfig):
    decoder_start_token_id: int
    share_encoder_decoder_embeddings: bool = True


class TokenizerConfig(ConfigFile):
    separate_vocabs: bool | None = None
    source_lang: str | list[str] | None = None
    target_lang: str | list[str] | None = None


@register_importer("marian")
def read_marian_mt(directory: Path) -> Model:
    """Read a MarianMT directory."""
    options = read_json(directory / "config.json", MarianMTConfig)
    fields = options.convert_fields()
    converter = WeightConverter(read_weights(directory))
    tied, embeddings = take_embeddings(
        converter,
        "model.",
        ties_inputs=options.share_encoder_decoder_embeddings and options.tie_word_embeddings,
        ties_output=options.tie_word_embeddings,
    )
    source_embedding, target_embedding, _ = embeddings
    config = TransformerConfig(
        source_vocabulary=len(source_embedding),
        target_vocabulary=len(target_embedding),
        norm_position="post",
        final_norm=False,
        tied=tied,
        output_bias="final_logits_bias" in converter.external_weights,
        start_token=options.decoder_start_token_id,
        **fields,
    )
    converter.weights |= dict(zip(config.tables, embeddings, strict=True))
    if config.output_bias:
        converter.convert([WeightMapping("output.bias", ["final_logits_bias"], transposed=True)])
    converter.convert(map_bart_layers(config))
    config = _take_positions(config, converter)

    tokenizer = _read_tokenizer_config(directory)
    source_pieces = read_pieces(directory / "vocab.json")
    target_pieces = source_pieces
    target_path = directory / "target_vocab.json"
    if tokenizer.separate_vocabs or (tokenizer.separate_vocabs is None and target_path.is_file()):
        target_pieces = read_pieces(target_path)
    source = read_sentencepiece(directory / "source.spm", source_pieces)
    target = read_sentencepiece(directory / "target.spm", target_pieces)
    metadata = {"origin": "Hugging Face MarianMT"} | read_languages(directory)
    model = Model(
        config, converter.finish(), source, target, allows_unknown=True, metadata=metadata
    )
    check_tokenizer(model, {EOS_TOKEN: options.eos_token_id, PAD: options.pad_token_id})
    return model


def _read_tokenizer_config(directory: Path) -> TokenizerConfig:
    path = directory / "tokenizer_config.json"
    return read_json(path, TokenizerConfig) if path.is_file() else TokenizerConfig()


def read_languages(directory: Path) -> dict[str, str]:
    """Return the metadata `source_language` and `target_language` that the tokenizer names."""
    tokenizer = _read_tokenizer_config(directory)
    languages = {}
    for side, codes in (("source", tokenizer.source_lang), ("target", tokenizer.target_lang)):
        if codes:
            languages[f"{side}_language"] = codes if isinstance(codes, str) else "+".join(codes)
    return languages


def _take_positions(config: TransformerConfig, converter: WeightConverter) -> TransformerConfig:
    """Return `config` with the encoding of the stored position tables, if there are any."""
    names = {f"{stack}.positions": f"model.{stack}.embed_positions.weight" for stack in STACKS}
    if converter.external_weights.keys().isdisjoint(names.values()):
        return config.replace(positions="sinusoidal")
    tables = {name: converter.take(external_name) for name, external_name in names.items()}
    for encoding in ("sinusoidal", "sinusoidal-marian"):
        candidate = config.replace(positions=encoding)
        expected = build_position_table(candidate, {}, "")[:COMPARED_POSITIONS]
        if all(
            table.shape[1:] == expected.shape[1:]
            and np.allclose(table[:COMPARED_POSITIONS], expected[: len(table)], atol=5e-3)
            for table in tables.values()
        ):
            return candidate
    converter.weights |= tables
    return config.replace(positions="learned", max_positions=len(tables["decoder.positions"]))


def write_marian_mt(model: Model, directory: Path) -> None:
    """Write a directory that `transformers` loads as `MarianMTModel`."""
    config = model.config
    check_supported_fields("MarianMT", config, {"transformer": SUPPORTED_FIELDS})
    check_left_to_right_translator("MarianMT", model)
    assert isinstance(config, TransformerConfig)
    features = {
        "heads * head_width other than width": config.heads * config.head_width != config.width,
        "a vocabulary without SentencePiece": not (model.source.subwords and model.target.subwords),
    }
    check_exportable("MarianMT", features)
    # Its decoder starts from the row of <pad>, so that row is our zero start.
    added_row_count = 1 if config.start_token == START else 0
    pieces = [[*side, PAD] if added_row_count else side for side in model.list_embedding_tokens()]
    check_exportable(
        "MarianMT", {f"a start token other than {PAD}": pieces[1][config.start_token] != PAD}
    )
    source, target, output = (
        np.pad(model.weights[t], ((0, added_row_count), (0, 0))) for t in config.tables
    )
    bias = model.weights.get("output.bias", np.zeros(config.target_vocabulary, np.float32))
    arrays = export_weights(model.weights, map_bart_layers(config))
    arrays["final_logits_bias"] = np.pad(bias, (0, added_row_count), constant_values=-1e4)[None]
    shared = config.tied == "all"
    if shared:
        arrays["model.shared.weight"] = source
    else:
        arrays |= {"model.encoder.embed_tokens.weight": source, "lm_head.weight": output}
        arrays["model.decoder.embed_tokens.weight"] = target
    for stack in STACKS:
        table = arrays[f"model.{stack}.embed_positions.weight"] = build_position_table(
            config, model.weights, stack
        )
    save_file(arrays, directory / "model.safetensors", {"format": "pt"})
    pad_id = pieces[1].index(PAD)
    has_separate_vocabs = pieces[0] != pieces[1]
    tokens = {
        "pad_token_id": pad_id,
        "decoder_start_token_id": pad_id,
        "eos_token_id": model.target.eos_id,
    }
    options = tokens | {
        "model_type": "marian",
        "architectures": ["MarianMTModel"],
        "vocab_size": len(source),
        "decoder_vocab_size": len(target),
        **describe_bart_layers(config),
        "max_position_embeddings": len(table),
        "share_encoder_decoder_embeddings": shared,
        "tie_word_embeddings": shared,
        "forced_eos_token_id": None,
    }
    search = {
        "num_beams": 4,
        "max_length": 512,
        "suppress_tokens": sorted({pad_id, *model.suppressed_token_ids.tolist()}),
    }
    languages = {f"{s}_lang": model.metadata.get(f"{s}_language") for s in ("source", "target")}
    files: dict[str, Any] = {
        "config.json": options,
        "generation_config.json": tokens | search,
        "tokenizer_config.json": {
            "tokenizer_class": "MarianTokenizer",
            "separate_vocabs": has_separate_vocabs,
        }
        | languages,
    }
    files["vocab.json"] = {piece: index for index, piece in enumerate(pieces[0])}
    if has_separate_vocabs:
        files["target_vocab.json"] = {piece: index for index, piece in enumerate(pieces[1])}
    write_json_files(files, directory)
    for side in ("source", "target"):
        (directory / f"{side}.spm").write_bytes(getattr(model, side).subwords)
