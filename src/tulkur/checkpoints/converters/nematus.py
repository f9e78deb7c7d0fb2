"""The `.npz` models of Nematus, with their options and vocabularies in JSON."""

import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tulkur.checkpoints.converters.marian_files import resolve_paths
from tulkur.checkpoints.converters.marian_names import map_recurrent_weights
from tulkur.checkpoints.converters.marian_vocabulary import read_vocabulary
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import ConfigFile, read_json, validate_content
from tulkur.checkpoints.weight_mapping import WeightConverter
from tulkur.networks.base import get_tying_mode
from tulkur.networks.rnn import RecurrentConfig

log = logging.getLogger(__name__)
REQUIRED = {
    "encoder": "gru",
    "decoder": "gru_cond",
    "decoder_deep": "gru",
    "weight_normalisation": False,
    "deep_fusion_lm": False,
}


class RequiredOptions(ConfigFile):
    dim_word: int
    dim: int
    enc_depth: int = 1
    factors: int = 1
    dictionaries: tuple[str, ...] = ()


def read_nematus(
    archive: Path, arrays: dict[str, np.ndarray], vocabularies: Sequence[Path]
) -> Model:
    """Convert the `arrays` of a Nematus archive, whose options lie beside it."""
    settings = archive.with_name(f"{archive.name}.json")
    if not settings.is_file():
        raise ValueError(f"it has neither Marian's special:model.yml nor Nematus's {settings.name}")
    options = read_json(settings, dict[str, Any])
    options |= validate_content(options, RequiredOptions, settings).model_dump()
    factor_names = (f"Wemb{index}" for index in range(1, options["factors"]))
    for name in chain(("Wemb", "ff_logit_b"), factor_names):
        if name not in arrays:
            raise ValueError(f"the weight {name} is missing")
    converter = WeightConverter(arrays)
    config = _build_config(options, arrays)
    converter.convert(map_recurrent_weights(config, "nematus"))
    weights = converter.finish()
    if options.get("use_dropout") and not options.get("model_version"):
        raise ValueError("use_dropout without model_version: pre-2016 dropout is not supported")
    paths = list(vocabularies) or resolve_paths(settings, options["dictionaries"])
    sizes = (config.source_vocabulary, *config.factor_vocabularies, config.target_vocabulary)
    if len(paths) != len(sizes) or not all(path.is_file() for path in paths):
        raise ValueError(f"it needs its {len(sizes)} JSON vocabularies; name them with --vocabs")
    source, *factors, target = (
        read_vocabulary(path, "", size) for path, size in zip(paths, sizes, strict=True)
    )
    log.warning("%s splits text at spaces only: segment the input as in training.", paths[0])
    return Model(config, weights, source, target, metadata={"origin": "Nematus"}, factors=factors)


def _build_config(options: dict[str, Any], arrays: dict[str, np.ndarray]) -> RecurrentConfig:
    depth = options["enc_depth"]
    for name, value in (REQUIRED | {"enc_depth_bidirectional": depth}).items():
        if options.get(name) not in (None, value):
            raise ValueError(f"Nematus models with {name}: {options[name]} are not supported")
    factors = [arrays[f"Wemb{number}"].shape for number in range(1, options["factors"])]
    ties_inputs = "Wemb_dec" not in arrays
    ties_output = "ff_logit_W" not in arrays
    return RecurrentConfig(
        source_vocabulary=len(arrays["Wemb"]),
        target_vocabulary=arrays["ff_logit_b"].size,
        width=options["dim_word"],
        source_width=None if ties_inputs else arrays["Wemb"].shape[1],
        factor_vocabularies=tuple(size for size, _ in factors),
        factor_widths=tuple(width for _, width in factors),
        state=options["dim"],
        encoder_layers=depth,
        decoder_layers=options.get("dec_depth", 1),
        encoder_transition=options.get("enc_recurrence_transition_depth", 1),
        base_transition=options.get("dec_base_recurrence_transition_depth", 2),
        high_transition=options.get("dec_high_recurrence_transition_depth", 1),
        stacking="alternating-nematus" if depth > 1 else "bidirectional",
        deep_context=bool(options.get("dec_deep_context", options.get("deep_include_ctx"))),
        norm="layer-nematus" if options.get("layer_normalisation") else "none",
        tied=get_tying_mode(ties_inputs, ties_output),
        scale_embeddings=False,
    )
