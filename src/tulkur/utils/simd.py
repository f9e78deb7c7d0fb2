"""SIMD vectors of 16 floats, and raw pointers, for Numba kernels.

LLVM maps a vector onto the processor's registers. No sum is reassociated, so the result for a row
depends neither on the other rows nor on the thread that computes it.

The `emit_*` functions run at compile time and append LLVM IR to a builder. Kernels call the
functions marked `@instruction`, without the `builder` argument.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from llvmlite import ir

from tulkur.utils.jit import (
    LazyFunction,
    cgutils,
    intrinsic,
    jit_helper,
    jit_inline,
    types,
)
from tulkur.utils.lazy_imports import LazyModule

simd_types: Any = LazyModule("tulkur.utils.simd_types")
LANES = 16
CACHE_LINE_BYTES = 64
ROUNDING_CONSTANT = 1.5 * 2**23  # x + this holds round(x) in the low bits of a float32 mantissa

I8, I16, I32, I64 = (ir.IntType(bit_count) for bit_count in (8, 16, 32, 64))
F32_VECTOR = ir.VectorType(ir.FloatType(), LANES)
F16_VECTOR = ir.VectorType(ir.HalfType(), LANES)
I32_VECTOR = ir.VectorType(I32, LANES)
I16_VECTOR = ir.VectorType(I16, LANES)
BFLOAT16 = ir.ArrayType(I8, 2)  # a marker that distinguishes bfloat16 from float16 pointers

# Annotations for kernel parameters. float16 is stored as int16, and bfloat16 as uint16.
FloatPointer = Annotated[Any, "float32*"]
HalfPointer = Annotated[Any, "int16*"]
IntPointer = Annotated[Any, "int32*"]
BytePointer = Annotated[Any, "int8*"]
Vector = Any
float32x16 = "float32x16"  # the name of a vector's type, for `instruction`


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to the LLVM intrinsic or C function `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """Emit a vector of the listed `lanes` of the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Return the transpose of a square of vectors. `len(rows)` must be a power of two."""
    size = len(rows)
    # Each stage exchanges one bit of the row index with the same bit of the column index.
    for bit in range(size.bit_length() - 1):
        distance = 1 << bit
        low_lanes = [size + lane - distance if lane & distance else lane for lane in range(size)]
        high_lanes = [lane + distance for lane in low_lanes]
        rows = [
            emit_shuffle(builder, rows[row - distance], rows[row], high_lanes)
            if row & distance
            else emit_shuffle(builder, rows[row], rows[row + distance], low_lanes)
            for row in range(size)
        ]
    return rows


def emit_broadcast(builder: Any, scalar: Any, lane_count: int = LANES) -> Any:
    """Emit a vector with `scalar` in every lane."""
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return emit_shuffle(builder, single, single, [0] * lane_count)


def emit_load(builder: Any, pointer: Any, index: Any, value_type: Any) -> Any:
    """Emit an unaligned load of `value_type` from the address of `pointer[index]`."""
    address = builder.bitcast(builder.gep(pointer, [index]), value_type.as_pointer())
    return builder.load(address, align=1)


def emit_store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    """Emit an unaligned store of `value` to the address of `pointer[index]`."""
    address = builder.bitcast(builder.gep(pointer, [index]), value.type.as_pointer())
    builder.store(value, address, align=1)


def emit_load_floats(builder: Any, pointer: Any, index: Any) -> Any:
    """Emit a load of 16 float32, float16 or bfloat16 values, converted to float32."""
    if pointer.type.pointee == I16:
        return builder.fpext(emit_load(builder, pointer, index, F16_VECTOR), F32_VECTOR)
    if pointer.type.pointee == BFLOAT16:
        bits = builder.zext(emit_load(builder, pointer, index, I16_VECTOR), I32_VECTOR)
        return builder.bitcast(builder.shl(bits, I32_VECTOR(16)), F32_VECTOR)
    return emit_load(builder, pointer, index, F32_VECTOR)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit the fused multiply-add `a * b + c` of float32 vectors."""
    return emit_call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    """Emit the maximum in each lane, in the form that is one instruction on the target.

    The forms differ only where `b` is NaN, and in the sign of a zero.
    """
    if builder.module.triple.startswith(("aarch64", "arm64")):
        return emit_call(builder, f"llvm.maxnum.v{a.type.count}f32", a.type, a, b)
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_butterfly(builder: Any, value: Any, distance: int) -> Any:
    """Emit `value` with lanes i and i ^ distance exchanged."""
    return emit_shuffle(
        builder, value, value, [lane ^ distance for lane in range(value.type.count)]
    )


def emit_lane_reduction(
    builder: Any, value: Any, combine: Callable[[Any, Any], Any], distances: Sequence[int]
) -> Any:
    """Emit `value` with each lane i combined with lane i ^ distance, for each distance in turn."""
    for distance in distances:
        value = combine(value, _emit_butterfly(builder, value, distance))
    return value


def _emit_reduction(builder: Any, value: Any, combine: Any) -> Any:
    reduced = emit_lane_reduction(builder, value, combine, (8, 4, 2, 1))
    return builder.extract_element(reduced, I32(0))


def instruction(return_type: str) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `emit(builder, *llvm_values)` callable from a kernel.

    Float arguments arrive as vectors, and integer arguments as 64-bit integers. `return_type` is
    `float32x16`, or the name of a Numba type such as "void" or "int64".
    """
    return lambda emit: LazyFunction(
        emit, lambda emit: simd_types.create_instruction(emit, return_type)
    )


@intrinsic
def offset_pointer(context: Any, pointer: Any, index: Any) -> Any:
    """Return the address of `pointer[index]`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base, offset = values
        return builder.gep(base, [offset])

    return pointer(pointer, types.int64), generate_code


@intrinsic
def get_data_pointer(context: Any, array: Any) -> Any:
    """Return a pointer to the first element of `array`. A local array then needs `keep_alive`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate_code


@instruction("void")
def keep_alive(builder: Any, *arrays: Any) -> None:
    """Keep `arrays` allocated. Numba frees one after its last use by name, despite pointers."""


@instruction("boolean")
def is_not_null(builder: Any, pointer: Any) -> Any:
    """Return whether an optional pointer argument was provided."""
    return cgutils.is_not_null(builder, pointer)


@instruction("float32")
def bitcast_to_float(builder: Any, bits: Any) -> Any:
    """Reinterpret the low 32 bits of an integer as float32. A `Tape` passes floats this way."""
    return builder.bitcast(builder.trunc(bits, I32), ir.FloatType())


load = instruction(float32x16)(emit_load_floats)  # load(pointer, index)
fma = instruction(float32x16)(emit_fma)  # fma(a, b, c) = a * b + c
maximum = instruction(float32x16)(emit_maximum)  # maximum(a, b), lane by lane


@instruction("void")
def store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    """Store 16 lanes at `pointer[index]`, converted to the pointer's floating-point type."""
    if pointer.type.pointee == I16:
        value = builder.fptrunc(value, F16_VECTOR)
    elif pointer.type.pointee == BFLOAT16:  # the upper 16 bits, rounded
        bits = builder.add(builder.bitcast(value, I32_VECTOR), I32_VECTOR(0x8000))
        value = builder.trunc(builder.lshr(bits, I32_VECTOR(16)), I16_VECTOR)
    emit_store(builder, pointer, index, value)


@instruction("void")
def store_int8(builder: Any, pointer: Any, index: Any, value: Any, zero_point: Any) -> None:
    """Round each lane to the nearest integer, add `zero_point`, and store the low byte."""
    float_type = ir.FloatType()
    shift = builder.fadd(builder.sitofp(zero_point, float_type), float_type(ROUNDING_CONSTANT))
    rounded = builder.bitcast(builder.fadd(value, emit_broadcast(builder, shift)), I32_VECTOR)
    emit_store(builder, pointer, index, builder.trunc(rounded, ir.VectorType(I8, LANES)))


@instruction(float32x16)
def splat(builder: Any, value: Any) -> Any:
    """Return a vector with the float `value` in every lane."""
    return value


@instruction(float32x16)
def absolute(builder: Any, value: Any) -> Any:
    """Return the absolute value of each lane."""
    return emit_call(builder, f"llvm.fabs.v{LANES}f32", F32_VECTOR, value)


@instruction(float32x16)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """Return the minimum of `a` and `b` in each lane."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@instruction(float32x16)
def mask_tail(builder: Any, value: Any, valid_count: Any, fill: Any) -> Any:
    """Return `value` in the first `valid_count` lanes and `fill` in the others."""
    limit = emit_broadcast(builder, builder.trunc(valid_count, I32))
    is_valid = builder.icmp_signed("<", I32_VECTOR(list(range(LANES))), limit)
    return builder.select(is_valid, value, fill)


@instruction(float32x16)
def select_greater(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `a > b`, and `if_false` in the others."""
    return builder.select(builder.fcmp_ordered(">", a, b), if_true, if_false)


@instruction("int64")
def compare_greater(builder: Any, a: Any, b: Any) -> Any:
    """Return a bit mask of the lanes where `a > b`."""
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">", a, b), I16), I64)


@instruction("int64")
def count_trailing_zeros(builder: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit. `bits` must not be 0."""
    return builder.cttz(bits, ir.IntType(1)(1))


@instruction(float32x16)
def generate_uniform(builder: Any, seed: Any, index: Any) -> Any:
    """Return counter-based random numbers in (0, 1]: lane i hashes `seed` and `index + i`."""
    first_counter = emit_broadcast(builder, builder.trunc(index, I32))
    counters = builder.add(first_counter, I32_VECTOR(list(range(LANES))))
    bits = builder.mul(counters, I32_VECTOR(0x2C1B3C6D))
    bits = builder.add(bits, emit_broadcast(builder, builder.trunc(seed, I32)))
    for multiplier in (0x297A2D39, 0x7FEB352D):
        bits = builder.xor(bits, builder.lshr(bits, I32_VECTOR(15)))
        bits = builder.mul(bits, I32_VECTOR(multiplier))
    high_bits = builder.sitofp(builder.lshr(bits, I32_VECTOR(8)), F32_VECTOR)
    return emit_fma(builder, high_bits, F32_VECTOR(2.0**-24), F32_VECTOR(2.0**-24))


@instruction("float32")
def reduce_sum(builder: Any, value: Any) -> Any:
    """Return the sum of the lanes."""
    return _emit_reduction(builder, value, builder.fadd)


@instruction("float32")
def reduce_max(builder: Any, value: Any) -> Any:
    """Return the maximum of the lanes."""
    return _emit_reduction(builder, value, lambda a, b: emit_maximum(builder, a, b))


@instruction(float32x16)
def apply_hadamard(builder: Any, value: Any) -> Any:
    """Return the unnormalized Walsh-Hadamard transform of the 16 lanes."""
    for distance in (1, 2, 4, 8):
        signs = F32_VECTOR([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        value = emit_fma(builder, value, signs, _emit_butterfly(builder, value, distance))
    return value


@instruction(float32x16)
def exp(builder: Any, x: Any) -> Any:
    """Return e**x for x < 88, with a relative error of 4e-6.

    With t = x * log2(e), the result is 2**round(t) times a polynomial in t - round(t).
    """
    x = emit_maximum(builder, x, F32_VECTOR(-60.0))  # smaller results lead to slow subnormals
    log2_e = F32_VECTOR(1 / math.log(2))
    rounding_constant = F32_VECTOR(ROUNDING_CONSTANT)
    rounded = emit_fma(builder, x, log2_e, rounding_constant)
    remainder = emit_fma(builder, x, log2_e, builder.fsub(rounding_constant, rounded))
    polynomial = F32_VECTOR(0.009570101)
    for coefficient in (0.05591786, 0.24024744, 0.6931218, 0.99999928):
        polynomial = emit_fma(builder, polynomial, remainder, F32_VECTOR(coefficient))
    exponent_bits = builder.shl(builder.bitcast(rounded, I32_VECTOR), I32_VECTOR(23))
    result_bits = builder.add(builder.bitcast(polynomial, I32_VECTOR), exponent_bits)
    return builder.bitcast(result_bits, F32_VECTOR)


@jit_helper
def softmax(scores: FloatPointer, count: int) -> None:
    """Apply softmax to `scores[:count]` in place, and zero the rest of the last vector."""
    lane_maxima = splat(-1e30)
    lane_sums = splat(0.0)
    for index in range(0, count, LANES):
        lane_maxima = maximum(lane_maxima, mask_tail(load(scores, index), count - index, -1e30))
    max_score = reduce_max(lane_maxima)
    for index in range(0, count, LANES):
        exponentials = mask_tail(exp(load(scores, index) - max_score), count - index, 0.0)
        store(scores, index, exponentials)
        lane_sums += exponentials
    inverse_sum = np.float32(1) / reduce_sum(lane_sums)
    for index in range(0, count, LANES):
        store(scores, index, load(scores, index) * inverse_sum)


@jit_helper
def insert_ranked(scores: FloatPointer, ids: IntPointer, k: int, score: float, token: int) -> None:
    """Insert (`score`, `token`) into a descending top-k list, and drop its last entry.

    `score` must exceed `scores[k - 1]`. Of equal scores, the one inserted first ranks higher.
    """
    rank = k - 1
    while rank > 0 and scores[rank - 1] < score:
        scores[rank] = scores[rank - 1]
        ids[rank] = ids[rank - 1]
        rank -= 1
    scores[rank] = score
    ids[rank] = token


@jit_helper
def partition_range(count: int, part_index: int, part_count: int) -> tuple[int, int]:
    """Return the start and end of one of `part_count` near-equal parts of `range(count)`."""
    return count * part_index // part_count, count * (part_index + 1) // part_count


@jit_inline
def round_up(value: Any, multiple: int) -> Any:
    """Round integers up to a multiple of `multiple`. Callable from Python and from kernels."""
    return -(-value // multiple) * multiple


def allocate_aligned(size: int, dtype: Any) -> np.ndarray:
    """Return `size` zeros that start on a cache line, with slack for vector loads past the end."""
    byte_count = size * np.dtype(dtype).itemsize
    storage = np.zeros(byte_count + 8 * CACHE_LINE_BYTES, np.uint8)
    start = -storage.ctypes.data % CACHE_LINE_BYTES
    return storage[start : start + byte_count].view(dtype)
