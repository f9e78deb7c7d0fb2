"""Fused row-wise kernels: residual addition with normalization, activations.

A kernel that feeds a GEMM builds each row in `scratch` [part_count, scratch_stride], and quantizes
it into `output` [row_count, padded_width] and `output_scales` [row_count].
"""

from typing import NamedTuple

import numpy as np

from tulkur.ops.cpu.quantize import ZERO_POINT, quantize_row
from tulkur.ops.cpu.tape import kernel
from tulkur.ops.interface import Activation
from tulkur.utils.simd import (
    LANES,
    BytePointer,
    FloatPointer,
    bitcast_to_float,
    exp,
    fma,
    is_not_null,
    load,
    mask_tail,
    maximum,
    minimum,
    offset_pointer,
    partition_range,
    reduce_sum,
    splat,
    store,
)


class ActivationCoefficients(NamedTuple):
    """The activation x * sigmoid(linear * x + cubic * x**3).

    A `linear` of 0 selects ReLU, and a negative one selects the identity.
    """

    linear: float
    cubic: float = 0.0


IDENTITY = ActivationCoefficients(-1.0)
ACTIVATION_COEFFICIENTS: dict[Activation, ActivationCoefficients] = {
    "relu": ActivationCoefficients(0.0),
    "swish": ActivationCoefficients(1.0),
    # The error against exact GELU is under 0.0005, far less than one int8 quantization step.
    "gelu": ActivationCoefficients(1.5957691, 0.0713548),
    "gelu-tanh": ActivationCoefficients(1.5957691, 0.0713548),
    "gelu-sigmoid": ActivationCoefficients(1.702),
}


@kernel
def add_norm(
    part_index: int,
    part_count: int,
    row_count: int,
    residual: FloatPointer,  # [row_count, padded_width]; updated in place
    update: FloatPointer,  # optional [row_count, update_stride]
    update_stride: int,
    width: int,
    gain: FloatPointer,  # [padded_width]; null skips the normalization
    bias: FloatPointer,  # [padded_width]
    subtract_mean: int,  # layer norm if set, otherwise RMS norm
    epsilon_bits: int,
    is_post_norm: int,  # whether `residual` receives the normalized sum
    scratch: FloatPointer,
    scratch_stride: int,
    padded_width: int,
    smoothing_scales: FloatPointer,  # null if no GEMM reads the output, which is then not written
    output: BytePointer,
    output_scales: FloatPointer,
) -> None:
    """Add `update` to `residual`, then normalize and quantize the sum."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    float_row = offset_pointer(scratch, part_index * scratch_stride)
    inverse_width = np.float32(1 / width)
    for row in range(first_row, end_row):
        residual_row = offset_pointer(residual, row * padded_width)
        lane_sums = splat(0.0)
        for column in range(0, padded_width, LANES):
            value = load(residual_row, column)
            if is_not_null(update):
                value += load(update, row * update_stride + column)
            store(residual_row, column, value)
            store(float_row, column, value)
            lane_sums += value
        if is_not_null(gain):
            mean = reduce_sum(lane_sums) * inverse_width if subtract_mean else np.float32(0)
            square_sums = splat(0.0)
            for column in range(0, padded_width, LANES):
                value = mask_tail(load(float_row, column) - mean, width - column, 0.0)
                square_sums = fma(value, value, square_sums)
            variance = reduce_sum(square_sums) * inverse_width
            inverse_std = np.float32(1) / np.sqrt(variance + bitcast_to_float(epsilon_bits))
            for column in range(0, padded_width, LANES):
                standardized = (load(float_row, column) - mean) * inverse_std
                value = fma(standardized, load(gain, column), load(bias, column))
                store(float_row, column, value)
                if is_post_norm:
                    store(residual_row, column, value)
        if is_not_null(smoothing_scales):
            output_row = offset_pointer(output, row * padded_width)
            output_scales[row] = quantize_row(
                float_row, padded_width, smoothing_scales, output_row, ZERO_POINT
            )


@kernel
def apply_activation(
    part_index: int,
    part_count: int,
    row_count: int,
    inputs: FloatPointer,  # [row_count, inputs_stride]
    inputs_stride: int,
    linear_bits: int,  # this and the next are the `ActivationCoefficients`
    cubic_bits: int,
    gated_width: int,  # half of the input width in a gated linear unit, otherwise 0
    scratch: FloatPointer,
    scratch_stride: int,
    padded_width: int,
    smoothing_scales: FloatPointer,
    output: BytePointer,
    output_scales: FloatPointer,
) -> None:
    """Quantize f(inputs), or f(first half) * second half in a gated linear unit."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    float_row = offset_pointer(scratch, part_index * scratch_stride)
    linear = bitcast_to_float(linear_bits)
    cubic = bitcast_to_float(cubic_bits)
    for row in range(first_row, end_row):
        for column in range(0, padded_width, LANES):
            value = load(inputs, row * inputs_stride + column)
            if linear == 0:
                value = maximum(value, 0.0)
            elif linear > 0:
                value /= 1.0 + exp(minimum(value * fma(value * value, -cubic, -linear), 60.0))
            if gated_width:
                multiplier = load(inputs, row * inputs_stride + gated_width + column)
                value = mask_tail(value * multiplier, gated_width - column, 0.0)
            store(float_row, column, value)
        output_row = offset_pointer(output, row * padded_width)
        output_scales[row] = quantize_row(
            float_row, padded_width, smoothing_scales, output_row, ZERO_POINT
        )
