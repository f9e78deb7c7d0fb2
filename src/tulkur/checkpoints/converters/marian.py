"""Marian's `.npz` and `.bin` models, which include those of Firefox and Bergamot."""

import io
import shutil
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from tulkur.checkpoints.binary_reader import compute_decompression_limit
from tulkur.checkpoints.converters.marian_binary import read_binary_arrays
from tulkur.checkpoints.converters.marian_config import (
    build_marian_options,
    check_marian_support,
    convert_network_options,
)
from tulkur.checkpoints.converters.marian_files import (
    find_shortlist,
    get_format_suffix,
    read_languages,
)
from tulkur.checkpoints.converters.marian_names import (
    map_recurrent_weights,
    map_transformer_weights,
)
from tulkur.checkpoints.converters.marian_vocabulary import read_vocabularies, write_vocabulary
from tulkur.checkpoints.converters.nematus import read_nematus
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import ZIP_ERRORS, open_model_file, parse_yaml
from tulkur.checkpoints.weight_mapping import WeightConverter, WeightMapping, export_weights
from tulkur.networks.base import NetworkConfig, read_config
from tulkur.networks.rnn import RecurrentConfig
from tulkur.networks.transformer import TransformerConfig
from tulkur.ops.interface import Floats

OPTIONS = "special:model.yml"
# A bias that cancels in the softmax, and Nematus's notes on its training, which may be pickles.
IGNORED_TENSORS = ("decoder_c_tt", "uidx", "history_errs", "zipped_params")


def _read_npz_arrays(archive: Path) -> dict[str, np.ndarray]:
    with open_model_file(archive, ValueError, tokenize.TokenError, *ZIP_ERRORS) as file:
        if archive.suffix != ".npz":  # a ZIP file needs random access, which a decompressor lacks
            file = io.BytesIO(file.read(compute_decompression_limit(archive.stat().st_size)))
        saved = np.lib.npyio.NpzFile(file, allow_pickle=False)
        return {name: np.asarray(saved[name]) for name in saved.files if _is_used(name)}


def _is_used(tensor_name: str) -> bool:
    return tensor_name not in IGNORED_TENSORS and not tensor_name.startswith("adam_")


def read_marian(archive: Path, vocabularies: Sequence[Path] = ()) -> Model:
    """Read a Marian or Nematus archive. `vocabularies` overrides the search for them."""
    is_binary = get_format_suffix(archive) == ".bin"
    arrays = read_binary_arrays(archive) if is_binary else _read_npz_arrays(archive)
    arrays = {name: array for name, array in arrays.items() if _is_used(name)}
    if OPTIONS not in arrays:
        return read_nematus(archive, arrays, vocabularies)
    options = parse_yaml(arrays.pop(OPTIONS).tobytes().rstrip(b"\0"), dict[str, Any], archive)
    for name in ("decoder_ff_logit_out_W", "decoder_ff_logit_l2_W"):  # as older versions had it
        if name in arrays:
            arrays[f"{name}t"] = arrays.pop(name).T
    if "decoder_ff_logit_l2_Wt" in arrays and options.get("type") in ("nematus", "amun"):
        arrays["ff_logit_W"] = arrays.pop("decoder_ff_logit_l2_Wt").T
    config = _build_config(options, arrays)
    if ".intgemm" in archive.name and getattr(config, "decoder", None) == "ssru":
        # Bergamot's students are trained with guided alignment, which Marian applies to one head.
        config = config.replace(alignment_heads=1)
    converter = WeightConverter(arrays)
    if "Wpos" in arrays:
        table = converter.take("Wpos")
        converter.weights = {
            f"{stack}.positions": table.copy() for stack in (*config.encoders, "decoder")
        }
    converter.convert(_map_weights(config, options))
    weights = converter.finish()
    for name in config.get_shapes().keys() - weights.keys():  # an RMS norm has no bias
        weights[name] = np.zeros(config.width, np.float32)
    sizes = (config.source_vocabulary, config.target_vocabulary)
    source, target = read_vocabularies(archive, sizes, vocabularies)
    metadata: dict[str, Any] = {"origin": "Marian"}
    if options.get("right-left"):
        metadata["right_to_left"] = True
    metadata |= read_languages(archive)
    shortlist = find_shortlist(archive) if is_binary else None
    return Model(config, weights, source, target, metadata=metadata, shortlist=shortlist)


def _build_config(options: dict[str, Any], arrays: dict[str, np.ndarray]) -> NetworkConfig:
    fields = convert_network_options(options)
    tables = [
        name for name in ("encoder_Wemb", "Wemb", "Wemb_dec", "decoder_Wemb") if name in arrays
    ]
    if not tables:
        raise ValueError("the embedding matrix Wemb is missing")
    fields["source_vocabulary"] = len(arrays[tables[0]])
    fields["target_vocabulary"] = len(arrays[tables[-1]])
    if not fields["encoder_layers"] and "decoder_Wemb" in arrays:
        arrays["Wemb"] = arrays.pop("decoder_Wemb")
    # Marian's translation models record transformer-train-position-embeddings, yet ignore it.
    if "Wpos" in arrays:
        fields |= {
            "positions": "learned",
            "max_positions": len(arrays["Wpos"]),
            "scale_embeddings": False,
        }
    for stack in ("encoder", "decoder"):
        if (bias := arrays.get(f"{stack}_l1_ffn_b1")) is not None:
            fields[f"{stack}_feed_forward"] = bias.size
    return read_config(fields)


def _map_weights(config: NetworkConfig, options: dict[str, Any]) -> list[WeightMapping]:
    if isinstance(config, TransformerConfig):
        return list(map_transformer_weights(config))
    assert isinstance(config, RecurrentConfig)
    renamed = options.get("type", "amun") in ("nematus", "amun")
    return list(map_recurrent_weights(config, "marian-nematus" if renamed else "s2s"))


def write_marian(model: Model, directory: Path) -> None:
    """Write `model.npz` with its vocabularies and `decoder.yml`."""
    config = model.config
    check_marian_support(model)
    assert isinstance(config, TransformerConfig | RecurrentConfig)
    options = build_marian_options(config) | {"right-left": model.right_to_left}
    arrays: dict[str, Any] = export_weights(
        _fold_embedding_scale(model), _map_weights(config, options)
    )
    if options["type"] == "nematus":  # Marian knows Nematus's names by this one
        arrays["decoder_c_tt"] = np.zeros((1, 1), np.float32)
    arrays[OPTIONS] = np.frombuffer(yaml.dump(options).encode() + b"\0", np.int8)
    np.savez(directory / "model.npz", **arrays)
    names = [
        write_vocabulary(getattr(model, side), directory, side) for side in ("source", "target")
    ]
    settings = {"models": ["model.npz"], "vocabs": [names[0]] * len(config.encoders) + [names[1]]}
    search: dict[str, Any] = {"relative-paths": True, "beam-size": 4, "normalize": 1}
    if model.shortlist:
        shutil.copy(model.shortlist, directory / model.shortlist.name)
        search["shortlist"] = [model.shortlist.name, 100, 100]
    (directory / "decoder.yml").write_text(yaml.dump(settings | search), "utf-8")


def _fold_embedding_scale(model: Model) -> dict[str, Floats]:
    """Marian's RNNs do not scale embeddings, so scale the weights that read them."""
    config = model.config
    if not isinstance(config, RecurrentConfig) or not config.scale_embeddings:
        return model.weights
    readers = (".0.0.input.weight", "readout.previous.weight")
    scale = np.float32(config.width**0.5)
    return {n: w * scale if n.endswith(readers) else w for n, w in model.weights.items()}
