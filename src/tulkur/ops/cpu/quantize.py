"""Per-row symmetric int8 quantization of activations and weights, and weight packing.

Trained networks have a few outlier features, which would leave almost no int8 levels for the other
features. Two transforms prevent that. Both cancel in the GEMM, and neither needs calibration data:

- SmoothQuant-style smoothing scales: each input feature is multiplied by the magnitude of its
  weights, and the weights are divided by it.
- A Hadamard rotation with random signs spreads each feature over 64, 256 or 1,024 features: the
  largest of these sizes that divides the padded width.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tulkur.ops.cpu.cpu_features import GEMM_ISA
from tulkur.ops.cpu.gemm import (
    BLOCK_SIZE,
    HAS_INT16_SUMS,
    MAX_GROUP_NORM,
    MAX_LEVEL,
    PANEL_WIDTH,
    count_segments,
)
from tulkur.ops.interface import Floats, Ints
from tulkur.utils.jit import jit_helper, jit_inline
from tulkur.utils.machine_code import native_function
from tulkur.utils.simd import (
    LANES,
    BytePointer,
    FloatPointer,
    absolute,
    allocate_aligned,
    apply_hadamard,
    emit_lane_reduction,
    float32x16,
    fma,
    get_data_pointer,
    instruction,
    load,
    maximum,
    reduce_max,
    round_up,
    splat,
    store,
    store_int8,
)

ZERO_POINT = GEMM_ISA.zero_point  # of activations; weights have none
# Rounding moves each of a group's 32 values by at most 0.5.
MAX_UNROUNDED_GROUP_NORM = MAX_GROUP_NORM - 0.5 * math.sqrt(BLOCK_SIZE // 2)
PACKED_WORD = np.dtype(f"i{GEMM_ISA.word_size}")  # adjacent weights of one output feature
MAX_ROTATION_SIZE = 1024
SMOOTHING_SAMPLE_ROWS = 4096
MIN_SMOOTHING_SCALE = 0.05
PADDING_LOGIT = -1e30
MULTIPLY_ADDS_PER_CYCLE = 100  # a rough figure, for cost estimates


def round_up_to_block(size: int) -> int:
    """Round `size` up to a multiple of BLOCK_SIZE."""
    return round_up(size, BLOCK_SIZE)


def pad_aligned(values: Floats, size: int, fill: float = 0.0) -> Floats:
    """Return an aligned float32 copy of the vector `values`, extended to `size` with `fill`."""
    result = allocate_aligned(size, np.float32)
    result[: len(values)] = values
    result[len(values) :] = fill
    return result


@instruction(float32x16)
def _sum_group_lanes(builder: Any, value: Any) -> Any:
    """Return, in each lane, the sum of the eight lanes whose index has the same bit 1."""
    return emit_lane_reduction(builder, value, builder.fadd, (8, 4, 1))


@jit_inline
def get_rotation_size(padded_width: int) -> int:
    """Return the number of features that one Hadamard rotation mixes."""
    size = BLOCK_SIZE
    while size < MAX_ROTATION_SIZE and padded_width % (4 * size) == 0:
        size *= 4
    return size


@jit_helper
def _mix_blocks(row: FloatPointer, padded_width: int, distance: int) -> None:
    """Apply a 4-point Hadamard transform in place to the features that are `distance` apart."""
    for start in range(0, padded_width, 4 * distance):
        for i in range(start, start + distance, LANES):
            a = load(row, i)
            b = load(row, i + distance)
            c = load(row, i + 2 * distance)
            d = load(row, i + 3 * distance)
            store(row, i, (a + b) + (c + d))
            store(row, i + distance, (a - b) + (c - d))
            store(row, i + 2 * distance, (a + b) - (c + d))
            store(row, i + 3 * distance, (a - b) - (c - d))


@jit_helper
def quantize_row(
    row: FloatPointer,  # [padded_width]; overwritten
    padded_width: int,
    smoothing_scales: FloatPointer,  # [padded_width], zero in the padding
    output: BytePointer,  # [padded_width]
    zero_point: int,
) -> float:
    """Smooth, rotate and quantize one row. Return the scale that dequantizes it."""
    for i in range(0, padded_width, LANES):
        store(row, i, load(row, i) * load(smoothing_scales, i))
    distance = BLOCK_SIZE
    while distance < get_rotation_size(padded_width):
        _mix_blocks(row, padded_width, distance)
        distance *= 4
    lane_maxima = splat(1e-30)
    max_squared_norms = splat(0.0)
    for i in range(0, padded_width, BLOCK_SIZE):
        # The rotation within a block: four 16-point transforms, then two butterfly stages.
        a = apply_hadamard(load(row, i))
        b = apply_hadamard(load(row, i + LANES))
        c = apply_hadamard(load(row, i + 2 * LANES))
        d = apply_hadamard(load(row, i + 3 * LANES))
        a_plus_b = a + b
        a_minus_b = a - b
        c_plus_d = c + d
        c_minus_d = c - d
        store(row, i, a_plus_b + c_plus_d)
        store(row, i + LANES, a_minus_b + c_minus_d)
        store(row, i + 2 * LANES, a_plus_b - c_plus_d)
        store(row, i + 3 * LANES, a_minus_b - c_minus_d)
        # max(|x + y|, |x - y|) equals |x| + |y|.
        block_maxima = maximum(
            absolute(a_plus_b) + absolute(c_plus_d), absolute(a_minus_b) + absolute(c_minus_d)
        )
        lane_maxima = maximum(lane_maxima, block_maxima)
        if HAS_INT16_SUMS:
            # The two butterfly stages multiply a sum of squares by 4.
            squares = fma(a, a, fma(b, b, fma(c, c, d * d)))
            max_squared_norms = maximum(max_squared_norms, _sum_group_lanes(squares))
    scale = reduce_max(lane_maxima) / np.float32(MAX_LEVEL)
    if HAS_INT16_SUMS:
        max_norm = np.sqrt(reduce_max(max_squared_norms))
        scale = max(scale, max_norm * np.float32(2 / MAX_UNROUNDED_GROUP_NORM))
    inverse_scale = np.float32(1) / scale
    for i in range(0, padded_width, LANES):
        store_int8(output, i, load(row, i) * inverse_scale, zero_point)
    return scale


@dataclass(frozen=True)
class PackedWeights:
    """A quantized linear layer, in the layout that the GEMM micro-kernel reads."""

    values: np.ndarray  # flat int8, in the panel layout that `gemm` describes
    scales: Floats  # [out_features]
    # [panels, segments, PANEL_WIDTH]: initial accumulator values, which cancel ZERO_POINT. With
    # int16 sums, each block is a segment, and a value is the int16 pair for its two groups.
    compensation: Ints
    bias: Floats  # [out_features]
    smoothing_scales: Floats  # [in_features], to be applied to the layer's input
    in_features: int  # both sizes are padded to a multiple of BLOCK_SIZE
    out_features: int

    @property
    def cycles_per_row(self) -> int:
        """The estimated cost of the GEMM for one input row."""
        return self.in_features * self.out_features // MULTIPLY_ADDS_PER_CYCLE


def pack_weights(
    weight: Floats,
    bias: Floats | None,
    smoothing_scales: Floats | None = None,
    logits_scale: float = 0.0,
) -> PackedWeights:
    """Quantize and pack a linear layer.

    Args:
        weight: [out_features, in_features].
        bias: [out_features], or None.
        smoothing_scales: The scales of another layer that reads the same input. By default they
            are computed from `weight`.
        logits_scale: If not 0, the layer feeds a softmax and its product is multiplied by this.
            The mean row is then subtracted: it uses int8 range and does not affect the softmax.
    """
    weight = np.ascontiguousarray(weight)
    row_count, column_count = weight.shape
    out_features = round_up_to_block(row_count)
    in_features = round_up_to_block(column_count)
    sample = weight[:: max(1, row_count // SMOOTHING_SAMPLE_ROWS)]
    mean_row = sample.mean(axis=0) if logits_scale else np.zeros(column_count, np.float32)
    if smoothing_scales is None:
        smoothing_scales = pad_aligned(compute_smoothing_scales(sample - mean_row), in_features)
    inverse_smoothing = pad_aligned(np.reciprocal(smoothing_scales[:column_count]), in_features)
    values = allocate_aligned(out_features * in_features, np.int8)
    scales = allocate_aligned(out_features, np.float32)
    segment_count = count_segments(in_features)
    compensation = allocate_aligned(out_features * segment_count, np.int32)
    quantized_row = np.zeros(in_features, np.int8)
    _pack_rows(
        weight,
        mean_row,
        inverse_smoothing,
        np.zeros(in_features, np.float32),
        quantized_row,
        quantized_row.view(PACKED_WORD),
        view_panels(values, in_features),
        scales,
        compensation.reshape(-1, segment_count, PANEL_WIDTH),
    )
    # The rotations of the input and of the weights together multiply the result by their size.
    scales *= (logits_scale or 1.0) / get_rotation_size(in_features)
    if bias is None:
        bias = np.zeros(row_count, np.float32)
    padded_bias = pad_aligned(bias, out_features, PADDING_LOGIT if logits_scale else 0.0)
    return PackedWeights(
        values, scales, compensation, padded_bias, smoothing_scales, in_features, out_features
    )


def view_panels(values: np.ndarray, in_features: int) -> Ints:
    """View packed int8 weights as PACKED_WORD [panels, words of a row, PANEL_WIDTH]."""
    return values.view(PACKED_WORD).reshape(-1, in_features // PACKED_WORD.itemsize, PANEL_WIDTH)


def compute_smoothing_scales(weight: Floats) -> Floats:
    """Return each column's relative RMS, times the rotation's fixed pseudorandom sign."""
    magnitudes = np.sqrt(np.mean(np.square(weight), axis=0))
    magnitudes = np.maximum(magnitudes / (magnitudes.mean() or 1), MIN_SMOOTHING_SCALE)
    signs = np.where(np.arange(len(magnitudes)) ** 3 % 251 % 2, -1, 1)
    return (magnitudes * signs).astype(np.float32)


@native_function
def _pack_rows(
    weight: Floats,
    mean_row: Floats,
    inverse_smoothing: Floats,
    float_row: Floats,  # scratch [in_features]
    quantized_row: np.ndarray,  # scratch int8 [in_features]
    quantized_words: Ints,  # `quantized_row` viewed as PACKED_WORD
    panels: Ints,  # this and the next two are outputs
    scales: Floats,
    compensation: Ints,
) -> None:
    for row in range(len(weight)):
        for column in range(len(mean_row)):
            float_row[column] = weight[row, column] - mean_row[column]
        scales[row] = quantize_row(
            get_data_pointer(float_row),
            len(float_row),
            get_data_pointer(inverse_smoothing),
            get_data_pointer(quantized_row),
            0,
        )
        segment_count = compensation.shape[1]
        segment_size = len(quantized_row) // segment_count
        for segment in range(segment_count):
            low_sum = 0
            high_sum = 0
            for column in range(segment * segment_size, (segment + 1) * segment_size, 4):
                low_sum += quantized_row[column] + quantized_row[column + 1]
                high_sum += quantized_row[column + 2] + quantized_row[column + 3]
            if HAS_INT16_SUMS:
                value = (-ZERO_POINT * low_sum & 0xFFFF) | (-ZERO_POINT * high_sum << 16)
            else:
                value = -ZERO_POINT * (low_sum + high_sum)
            compensation[row // PANEL_WIDTH, segment, row % PANEL_WIDTH] = value
        for step in range(len(quantized_words)):
            panels[row // PANEL_WIDTH, step, row % PANEL_WIDTH] = quantized_words[step]
