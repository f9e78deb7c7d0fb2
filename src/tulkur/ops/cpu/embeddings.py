"""The embedding lookup, and int8 storage for very large embedding matrices."""

from dataclasses import dataclass

import numpy as np

from tulkur.ops.cpu.tape import kernel
from tulkur.ops.interface import START, Floats
from tulkur.utils.simd import (
    BytePointer,
    FloatPointer,
    IntPointer,
    bitcast_to_float,
    is_not_null,
    offset_pointer,
    partition_range,
)

# Above this size, as in multilingual models, float32 rows can outweigh all the int8 layers.
MAX_FLOAT_ELEMENTS = 1 << 26
SCALE_BLOCK_SIZE = 64  # columns that share a scale, so that an outlier affects only those
ROWS_PER_CHUNK = 1024


@dataclass(frozen=True)
class PackedEmbeddings:
    """An embedding matrix in float32, or in int8 with scales."""

    values: np.ndarray  # [vocabulary size, width]
    block_scales: Floats | None  # for int8: [vocabulary size, width / SCALE_BLOCK_SIZE]


def pack_embeddings(weight: Floats) -> PackedEmbeddings:
    """Quantize `weight` [vocabulary size, width] if it is large. Otherwise keep it, uncopied."""
    row_count, width = weight.shape
    if weight.size <= MAX_FLOAT_ELEMENTS or width % SCALE_BLOCK_SIZE:
        return PackedEmbeddings(weight, None)
    blocks = weight.reshape(row_count, -1, SCALE_BLOCK_SIZE)
    values = np.empty(blocks.shape, np.int8)
    block_scales = np.empty(blocks.shape[:2], np.float32)
    for start in range(0, row_count, ROWS_PER_CHUNK):
        rows = slice(start, start + ROWS_PER_CHUNK)
        block_scales[rows] = np.abs(blocks[rows]).max(axis=2, initial=1e-30) / 127
        values[rows] = np.rint(blocks[rows] / block_scales[rows, :, None])
    return PackedEmbeddings(values.reshape(row_count, width), block_scales)


@kernel
def embed_tokens(
    part_index: int,
    part_count: int,
    row_count: int,
    id_streams: IntPointer,  # [streams, row_count]: token ids, or one stream for each factor
    stream_index: int,
    positions: IntPointer,  # [row_count]
    float_embeddings: FloatPointer,  # [vocabulary size, width], unless the next two are provided
    int8_embeddings: BytePointer,
    block_scales: FloatPointer,
    position_embeddings: FloatPointer,  # optional [positions, width]
    scale_bits: int,
    width: int,
    output: FloatPointer,  # [row_count, output_stride]
    output_stride: int,
) -> None:
    """Compute scale * token embedding + position embedding. START has a zero token embedding."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    ids = offset_pointer(id_streams, stream_index * row_count)
    for row in range(first_row, end_row):
        scale = np.float32(0) if ids[row] == START else bitcast_to_float(scale_bits)
        offset = max(ids[row], 0) * width
        output_row = offset_pointer(output, row * output_stride)
        if is_not_null(block_scales):
            for start in range(0, width, SCALE_BLOCK_SIZE):
                block_scale = scale * block_scales[(offset + start) // SCALE_BLOCK_SIZE]
                for column in range(start, start + SCALE_BLOCK_SIZE):
                    output_row[column] = block_scale * int8_embeddings[offset + column]
        else:
            for column in range(width):
                output_row[column] = scale * float_embeddings[offset + column]
        for column in range(width, output_stride):
            output_row[column] = 0
        if is_not_null(position_embeddings):
            for column in range(width):
                output_row[column] += position_embeddings[positions[row] * width + column]
