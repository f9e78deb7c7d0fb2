"""CTranslate2's `model.bin`: a header, a list of named variables, and a list of aliases."""

import math
from typing import NamedTuple

import numpy as np

from tulkur.checkpoints.binary_reader import BinaryReader, get_file_size
from tulkur.checkpoints.parsing import ModelPath, decode_bfloat16, report_damage
from tulkur.errors import TulkurError

MAX_BINARY_VERSION = 6
MAX_SPEC_REVISION = 7
MAX_VARIABLE_COUNT = 100_000
# The encoder-decoder specifications, with the number of heads that they imply before revision 3.
HEAD_COUNTS_BY_SPEC = {"": 8, "TransformerBase": 8, "TransformerBig": 16, "TransformerSpec": 0}
DTYPES_BY_ID = dict(enumerate(["<f4", "i1", "<i2", "<i4", "<f2", "<u2"]))
DTYPES_BY_ITEM_SIZE = {4: "<f4", 2: "<i2", 1: "i1"}  # before binary version 4
BFLOAT16_STORAGE = "<u2"
DEFAULT_INT16_SCALE = np.float32(1000)
# Revision 1 has the names of OpenNMT-tf. The replacements apply in order.
REVISION_1_REPLACEMENTS = {
    "transformer/": "",
    ":0": "",
    "w_embs": "embeddings/weight",
    "kernel": "weight",
    "LayerNorm": "layer_norm",
    "dense": "projection",
    "conv1d_": "linear_",
    "conv1d": "linear_0",
    "masked_multi_head": "self_attention",
}


class ModelBinary(NamedTuple):
    """The content of a `model.bin`. An alias is the same array object as its variable."""

    version: int
    variables: dict[str, np.ndarray]  # weights in float32, and options as scalars


def read_model_binary(path: ModelPath) -> ModelBinary:
    """Read an encoder-decoder's `model.bin` of any version, and dequantize its weights."""
    with report_damage(path, ValueError), path.open("rb") as file:
        reader = BinaryReader(file, get_file_size(path))
        version = reader.read_integer("I")
        if not 1 <= version <= MAX_BINARY_VERSION:
            raise ValueError(f"expected a version from 1 to {MAX_BINARY_VERSION}, got {version}")
        spec_name = _read_string(reader) if version >= 2 else ""
        revision = reader.read_integer("I") if version >= 2 else 1
        _check_spec(spec_name, revision)
        variables = {}
        for _ in range(_read_count(reader)):
            name = _read_string(reader)
            name = _rename_revision_1_variable(name) if revision == 1 else name
            variables[name] = _read_variable(reader, name, version)
        aliases = {}
        for _ in range(_read_count(reader) if version >= 3 else 0):
            alias = _read_string(reader)
            aliases[alias] = _read_string(reader)
        reader.check_end()
        _resolve_variables(variables, aliases)
    if revision < 3:
        variables["num_heads"] = np.array(HEAD_COUNTS_BY_SPEC[spec_name])
    return ModelBinary(version, variables)


def _check_spec(spec_name: str, revision: int) -> None:
    if spec_name not in HEAD_COUNTS_BY_SPEC:
        raise TulkurError(
            f"its CTranslate2 specification is {spec_name[:60]!r}; only TransformerSpec, the "
            "encoder-decoder for text, is supported"
        )
    if revision > MAX_SPEC_REVISION:
        raise TulkurError(
            f"its TransformerSpec has revision {revision}; the latest supported one is "
            f"{MAX_SPEC_REVISION}"
        )


def _read_count(reader: BinaryReader) -> int:
    count = reader.read_integer("I")
    if count > MAX_VARIABLE_COUNT:
        raise ValueError(f"it lists {count} variables, over the limit of {MAX_VARIABLE_COUNT}")
    return count


def _read_string(reader: BinaryReader) -> str:
    return reader.read_bytes(reader.read_integer("H")).rstrip(b"\0").decode()


def _rename_revision_1_variable(name: str) -> str:
    for old_part, new_part in REVISION_1_REPLACEMENTS.items():
        name = name.replace(old_part, new_part, 1)
    return name.replace("multi_head", "self_attention" if "encoder" in name else "attention", 1)


def _read_variable(reader: BinaryReader, name: str, version: int) -> np.ndarray:
    shape = reader.read_array("<u4", [reader.read_integer("B")]).tolist()
    type_id = reader.read_integer("B")
    dtype = (DTYPES_BY_ID if version >= 4 else DTYPES_BY_ITEM_SIZE).get(type_id)
    if dtype is None:
        raise ValueError(f"the variable {name} has the unknown type {type_id}")
    size = reader.read_integer("I")
    size_unit = np.dtype(dtype).itemsize if version >= 4 else 1  # bytes, or else elements
    if not size or size != math.prod(shape) * size_unit:
        raise ValueError(f"the variable {name} has the size {size} for the shape {shape}")
    values = reader.read_array(dtype, shape)
    if dtype == BFLOAT16_STORAGE:
        return decode_bfloat16(values.tobytes()).reshape(shape)
    return values.astype(np.float32) if values.dtype.kind == "f" else values


def _resolve_variables(variables: dict[str, np.ndarray], aliases: dict[str, str]) -> None:
    """Dequantize the weights, remove their scales and add the aliases, in place."""
    for alias, name in aliases.items():
        if name not in variables:
            raise ValueError(f"the alias {alias} names the missing variable {name}")
    for name in list(variables):
        if name.endswith("weight") and variables[name].dtype in (np.int8, np.int16):
            scale_name = aliases.get(f"{name}_scale", f"{name}_scale")
            variables[name] = _dequantize(name, variables[name], variables.get(scale_name))
    variables |= {alias: variables[name] for alias, name in aliases.items()}
    for name in [name for name in variables if name.endswith("weight_scale")]:
        del variables[name]


def _dequantize(name: str, values: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    """Divide `values` [rows, ...] by their multiplier, which is one number or one for each row."""
    if scale is None and values.dtype == np.int16:
        scale = np.asarray(DEFAULT_INT16_SCALE)
    if scale is None or not values.ndim or scale.size not in (1, len(values)):
        raise ValueError(f"the quantized weight {name} has no matching {name}_scale")
    if not np.all(scale > 0):
        raise ValueError(f"{name}_scale has a value that is not positive")
    with np.errstate(over="ignore"):  # `Model.check` reports values that are not finite
        rows = np.divide(values.reshape(len(values), -1), scale.reshape(-1, 1), dtype=np.float32)
    return rows.reshape(values.shape)
