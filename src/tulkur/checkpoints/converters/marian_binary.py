"""Marian's binary model format, `.bin`, in floating point or quantized for intgemm.

The layout is a version, a header for each tensor, their names, their shapes, padding, and their
data. An intgemm tensor is followed by the float32 multiplier that quantized it.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tulkur.checkpoints.binary_reader import BinaryReader, compute_decompression_limit
from tulkur.checkpoints.parsing import open_model_file
from tulkur.errors import TulkurError

FORMAT_VERSION = 1
MAX_TENSOR_COUNT = 100_000
MAX_RANK = 8
# The static scales of activations ("alphas"). The int8 engine computes a scale for each row.
ACTIVATION_SCALE_SUFFIX = "_QuantMultA"
PLAIN_DTYPES = {0x101: "i1", 0x201: "u1", 0x402: "<f2", 0x404: "<f4", 0x408: "<f8"}
# The first two type ids are those of Bergamot's fork, and the others those of Marian.
INTGEMM_DTYPES = {0x4101: "i1", 0x4102: "<i2", 0x10001: "i1", 0x10002: "<i2"}
PROCESSOR_SPECIFIC_FLAGS = 0x10800  # the type classes of intgemm and FBGEMM


class TensorHeader(NamedTuple):
    name_size: int
    type_id: int
    rank: int
    data_size: int  # in bytes, with padding


def read_binary_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors of a `.bin` file as its `.npz` has them: dequantized, without alphas."""
    with open_model_file(path, ValueError) as file:
        reader = BinaryReader(file, compute_decompression_limit(path.stat().st_size))
        headers = _read_headers(reader)
        names = [reader.read_bytes(header.name_size).rstrip(b"\0").decode() for header in headers]
        shapes = [reader.read_array("<u4", [header.rank]).tolist() for header in headers]
        reader.read_bytes(reader.read_integer("Q"))  # padding
        arrays = {}
        for name, shape, header in zip(names, shapes, headers, strict=True):
            data = reader.read_bytes(header.data_size)
            if not name.endswith(ACTIVATION_SCALE_SUFFIX):
                arrays[name] = _decode_tensor(name, header.type_id, shape, data)
        reader.check_end()
    return arrays


def _read_headers(reader: BinaryReader) -> list[TensorHeader]:
    if (version := reader.read_integer("Q")) != FORMAT_VERSION:
        raise ValueError(f"a Marian model starts with version {FORMAT_VERSION}, got {version}")
    if (tensor_count := reader.read_integer("Q")) > MAX_TENSOR_COUNT:
        raise ValueError(f"it lists {tensor_count} tensors, over the limit of {MAX_TENSOR_COUNT}")
    rows = reader.read_array("<u8", [tensor_count, len(TensorHeader._fields)])
    headers = [TensorHeader(*row) for row in rows.tolist()]
    if any(header.rank > MAX_RANK for header in headers):
        raise ValueError(f"a tensor has more than {MAX_RANK} dimensions")
    return headers


def _decode_tensor(name: str, type_id: int, shape: list[int], data: bytes) -> np.ndarray:
    is_quantized = type_id in INTGEMM_DTYPES
    if not is_quantized and type_id not in PLAIN_DTYPES:
        advice = ""
        if type_id & PROCESSOR_SPECIFIC_FLAGS:
            advice = (
                ", which is packed for one processor; use the .npz, or run marian-conv on it "
                "with --gemm-type intgemm8 or float32"
            )
        raise TulkurError(f"the weight {name} has the unsupported type {type_id:#x}{advice}")
    dtype = np.dtype((INTGEMM_DTYPES | PLAIN_DTYPES)[type_id])
    count = math.prod(shape)
    if not 0 < count * dtype.itemsize <= len(data):
        raise ValueError(f"the tensor {name} has {len(data)} bytes for the shape {shape}")
    values = np.frombuffer(data, dtype, count)
    if not is_quantized:
        return values.reshape(shape).copy()
    (multiplier,) = np.frombuffer(data, "<f4", 1, values.nbytes)
    if not multiplier > 0:
        raise ValueError(f"the tensor {name} has the quantization multiplier {multiplier}")
    with np.errstate(over="ignore"):  # `Model.check` reports values that are not finite
        weights = np.divide(values, multiplier, dtype=np.float32)
    if "Wemb" in name:
        return weights.reshape(shape)
    # Other matrices are stored transposed, under their original shape.
    return weights.reshape(shape, order="F")
