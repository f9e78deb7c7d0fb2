"""An automatic shortlist for large vocabularies, chosen anew for each row.

Every logit is first estimated from the signs of its token's weights alone. After the quantizer's
rotation that estimate is nearly unbiased (as in RaBitQ), and it is cheap: the dot product of four
signs and four inputs is one of 16 values, so one byte shuffle looks it up for a whole register of
tokens. The tokens with the highest estimates are then scored exactly, and the softmax is over them.

A *code* is the four sign bits of a token for four input features. Codes are packed as int8
[out_features / TILE_TOKENS, in_features / 8, TILE_TOKENS], two in a byte.
"""

from dataclasses import dataclass
from itertools import chain, product
from typing import Any

import numpy as np
from llvmlite import ir

from tulkur.ops.cpu.cpu_features import GEMM_ISA
from tulkur.ops.cpu.gemm import (
    BLOCK_SIZE,
    I8_REGISTER,
    I16_REGISTER,
    PREFETCH_DISTANCE_BYTES,
    emit_optimization_barrier,
    emit_prefetch,
)
from tulkur.ops.cpu.quantize import PADDING_LOGIT, ZERO_POINT, PackedWeights, pad_aligned
from tulkur.ops.cpu.shortlist import compute_logsumexp, score_tokens, view_token_weights
from tulkur.ops.cpu.tape import kernel
from tulkur.ops.interface import Floats
from tulkur.utils.jit import cgutils, jit_helper
from tulkur.utils.simd import (
    CACHE_LINE_BYTES,
    F16_VECTOR,
    F32_VECTOR,
    I8,
    I64,
    LANES,
    BytePointer,
    FloatPointer,
    HalfPointer,
    IntPointer,
    allocate_aligned,
    compare_greater,
    count_trailing_zeros,
    emit_broadcast,
    emit_call,
    emit_fma,
    emit_load,
    emit_load_floats,
    emit_shuffle,
    emit_store,
    float32x16,
    insert_ranked,
    instruction,
    load,
    maximum,
    minimum,
    offset_pointer,
    partition_range,
    reduce_max,
    reduce_sum,
    round_up,
    select_greater,
    splat,
    store,
    store_int8,
)

# With fewer tokens there is little to save, and with fewer features the estimates are too noisy.
MIN_VOCAB_SIZE = 16_384
MIN_IN_FEATURES = 256
MIN_CANDIDATE_COUNT = 512
TOKENS_PER_CANDIDATE = 128
MAX_TOP_K = 17  # the candidates must far outnumber the results

CODE_FEATURES = 4
LOOKUP_SIZE = 2**CODE_FEATURES
# A lookup table holds values from 0 to 15, so that the 16 lookups of a block sum within a byte.
LOOKUP_CENTER = 7.5
REGISTER_TOKENS = I8_REGISTER.count
TILE_REGISTERS = 2
TILE_TOKENS = TILE_REGISTERS * REGISTER_TOKENS
TILE_ROWS = 4
BLOCK_ROWS = 2 * TILE_ROWS  # rows that share one pass over the codes
GROUP_TOKENS = 8  # tokens that share an entry of `group_maxima`
TOKEN_ALIGNMENT = LANES * GROUP_TOKENS  # a multiple of TILE_TOKENS
THRESHOLD_ITERATIONS = 10
MIN_ESTIMATE = -65504.0  # the lowest finite float16
PACKING_CHUNK_TOKENS = 8192


@dataclass(frozen=True)
class SignCodes:
    """The output projection with one bit for each weight."""

    codes: np.ndarray  # flat int8
    scales: Floats  # [token_count]: a token's weights are about its signs times this
    bias: Floats  # [token_count]
    token_count: int  # padded to a multiple of TOKEN_ALIGNMENT

    @property
    def candidate_count(self) -> int:
        """The minimum number of tokens that are scored exactly."""
        return max(MIN_CANDIDATE_COUNT, self.token_count // TOKENS_PER_CANDIDATE)


def supports_screening(weights: PackedWeights) -> bool:
    """Return whether screening pays for the output projection `weights` on this processor."""
    is_large = weights.out_features >= MIN_VOCAB_SIZE and weights.in_features >= MIN_IN_FEATURES
    has_wide_shuffles = GEMM_ISA.lanes >= 8
    return is_large and has_wide_shuffles


def build_sign_codes(weights: PackedWeights, token_table: np.ndarray) -> SignCodes:
    """Return the sign codes of the output projection `weights`."""
    levels = view_token_weights(token_table, weights.in_features)  # [out_features, in_features]
    token_count = round_up(weights.out_features, TOKEN_ALIGNMENT)
    step_count = weights.in_features // 8
    token_codes = np.zeros((token_count, step_count), np.uint8)
    scales = np.zeros(weights.out_features, np.float32)
    for start in range(0, len(levels), PACKING_CHUNK_TOKENS):
        tokens = slice(start, min(start + PACKING_CHUNK_TOKENS, len(levels)))
        token_codes[tokens] = np.packbits(levels[tokens] > 0, axis=1, bitorder="little")
        magnitudes = np.abs(levels[tokens]).astype(np.float32)
        # This scale makes the estimate exact for an input that is parallel to the weights.
        scales[tokens] = np.vecdot(magnitudes, magnitudes) / magnitudes.sum(axis=1).clip(min=1)
    # A register's even bytes hold the first half of its tokens, and its odd bytes the second half.
    halves = token_codes.reshape(-1, TILE_REGISTERS, 2, REGISTER_TOKENS // 2, step_count)
    codes = allocate_aligned(token_codes.size, np.int8)
    codes.view(np.uint8)[:] = halves.transpose(0, 4, 1, 3, 2).ravel()
    return SignCodes(
        codes,
        pad_aligned(scales * weights.scales, token_count),
        pad_aligned(weights.bias, token_count, PADDING_LOGIT),
        token_count,
    )


@instruction(float32x16)
def _sum_with_all_signs(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return ±a ±b ±c ±d in each lane. Bit i of the lane index is set if term i is added."""
    sums = F32_VECTOR(0.0)
    for bit, term in enumerate((a, b, c, d)):
        signs = F32_VECTOR([1.0 if lane >> bit & 1 else -1.0 for lane in range(LANES)])
        sums = emit_fma(builder, term, signs, sums)
    return sums


@jit_helper
def _read_level(inputs: BytePointer, index: int) -> np.float32:
    """Return a quantized input without its zero point."""
    return np.float32(np.int8(inputs[index] - ZERO_POINT))


@jit_helper
def _build_lookup_tables(inputs: BytePointer, in_features: int, tables: BytePointer) -> np.float32:
    """Fill `tables` [in_features / 4, LOOKUP_SIZE] for one row, and return the size of one step."""
    max_sum = np.float32(1)
    for first_feature in range(0, in_features, CODE_FEATURES):
        magnitude_sum = np.float32(0)
        for feature in range(CODE_FEATURES):
            magnitude_sum += abs(_read_level(inputs, first_feature + feature))
        max_sum = max(max_sum, magnitude_sum)
    step_size = (max_sum + np.float32(1)) / np.float32(LOOKUP_CENTER + 0.5)
    inverse_step = np.float32(1) / step_size
    for feature in range(0, in_features, CODE_FEATURES):
        sums = _sum_with_all_signs(
            _read_level(inputs, feature),
            _read_level(inputs, feature + 1),
            _read_level(inputs, feature + 2),
            _read_level(inputs, feature + 3),
        )
        index = feature // CODE_FEATURES * LOOKUP_SIZE
        store_int8(tables, index, sums * inverse_step + LOOKUP_CENTER, 0)
    return step_size


def _emit_table_load(builder: Any, tables: Any, index: Any) -> Any:
    """Emit a register with one lookup table in every 128 bits."""
    table = emit_load(builder, tables, index, ir.VectorType(I8, LOOKUP_SIZE))
    return emit_shuffle(
        builder, table, table, [lane % LOOKUP_SIZE for lane in range(REGISTER_TOKENS)]
    )


def _emit_lookup(builder: Any, table: Any, codes: Any) -> Any:
    name = "llvm.x86.avx2.pshuf.b" if GEMM_ISA.lanes == 8 else "llvm.x86.avx512.pshuf.b.512"
    return emit_call(builder, name, I8_REGISTER, table, codes)


def _emit_block_lookups(builder: Any, codes: Any, row_tables: list[Any]) -> list[list[Any]]:
    """Emit the byte sums [rows, TILE_REGISTERS] of the lookups for BLOCK_SIZE input features."""
    sums = [[I8_REGISTER(0)] * TILE_REGISTERS for _ in row_tables]
    for step in range(BLOCK_SIZE // 8):
        offsets = range(step * TILE_TOKENS, (step + 1) * TILE_TOKENS, REGISTER_TOKENS)
        code_pairs = [emit_load(builder, codes, I64(offset), I8_REGISTER) for offset in offsets]
        for offset in range(offsets.start, offsets.stop, CACHE_LINE_BYTES):
            emit_prefetch(builder, codes, I64(offset + PREFETCH_DISTANCE_BYTES))
        low_codes = [builder.and_(pair, I8_REGISTER(LOOKUP_SIZE - 1)) for pair in code_pairs]
        high_codes = [builder.lshr(pair, I8_REGISTER(CODE_FEATURES)) for pair in code_pairs]
        for table_index, registers in enumerate((low_codes, high_codes), 2 * step):
            for tables, row_sums in zip(row_tables, sums, strict=True):
                table = _emit_table_load(builder, tables, I64(table_index * LOOKUP_SIZE))
                for index, register in enumerate(registers):
                    new_sums = builder.add(row_sums[index], _emit_lookup(builder, table, register))
                    row_sums[index] = emit_optimization_barrier(builder, new_sums)
    return sums


def _emit_tile(
    builder: Any,
    row_count: int,
    tables: Any,  # [row_count, in_features / 4, LOOKUP_SIZE]
    row_scales: Any,  # [row_count]
    in_features: Any,
    codes: Any,  # [in_features / 8, TILE_TOKENS]
    scales: Any,  # [TILE_TOKENS]
    bias: Any,  # [TILE_TOKENS]
    estimates: Any,  # output float16 [row_count, estimates_stride]
    estimates_stride: Any,
) -> None:
    """Emit the estimation of TILE_TOKENS logits for `row_count` rows."""
    table_bytes_per_feature = LOOKUP_SIZE // CODE_FEATURES
    # The int16 sums of the even and of the odd bytes of each register, in token order.
    accumulators = [
        [cgutils.alloca_once_value(builder, I16_REGISTER(0)) for _ in range(2 * TILE_REGISTERS)]
        for _ in range(row_count)
    ]
    with cgutils.for_range_slice(builder, I64(0), in_features, I64(BLOCK_SIZE)) as (feature, _):
        row_tables = []
        for row in range(row_count):
            index = builder.add(builder.mul(in_features, I64(row)), feature)
            row_tables.append(
                builder.gep(tables, [builder.mul(index, I64(table_bytes_per_feature))])
            )
        block_codes = builder.gep(codes, [builder.mul(feature, I64(TILE_TOKENS // 8))])
        byte_sums = chain(*_emit_block_lookups(builder, block_codes, row_tables))
        for (sums, shift), accumulator in zip(
            product(byte_sums, (0, 8)), chain(*accumulators), strict=True
        ):
            shifted = builder.lshr(builder.bitcast(sums, I16_REGISTER), I16_REGISTER(shift))
            widened = builder.and_(shifted, I16_REGISTER(0xFF))
            builder.store(builder.add(builder.load(accumulator), widened), accumulator)
    feature_count = emit_broadcast(builder, builder.sitofp(in_features, ir.FloatType()))
    center = builder.fmul(feature_count, F32_VECTOR(LOOKUP_CENTER / CODE_FEATURES))
    for row, row_accumulators in enumerate(accumulators):
        row_scale = emit_broadcast(
            builder, emit_load(builder, row_scales, I64(row), ir.FloatType())
        )
        row_estimates = builder.gep(estimates, [builder.mul(estimates_stride, I64(row))])
        for token in range(0, TILE_TOKENS, LANES):
            index, first_lane = divmod(token, I16_REGISTER.count)
            sums = builder.load(row_accumulators[index])
            sums = emit_shuffle(builder, sums, sums, range(first_lane, first_lane + LANES))
            sums = builder.fsub(builder.uitofp(sums, F32_VECTOR), center)
            logits = emit_fma(
                builder,
                builder.fmul(sums, row_scale),
                emit_load_floats(builder, scales, I64(token)),
                emit_load_floats(builder, bias, I64(token)),
            )
            emit_store(builder, row_estimates, I64(token), builder.fptrunc(logits, F16_VECTOR))


@instruction("void")
def _estimate_tile(builder: Any, row_count: Any, *arguments: Any) -> None:
    """Dispatch to the code for `row_count`. `_emit_tile` lists the arguments."""
    for static_row_count in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", row_count, I64(static_row_count))):
            _emit_tile(builder, static_row_count, *arguments)


@jit_helper
def _find_threshold(
    estimates: HalfPointer, token_count: int, candidate_count: int, group_maxima: FloatPointer
) -> np.float32:
    """Return a value that at least `candidate_count` of the `estimates` exceed, but not many more.

    It bisects on `group_maxima` [token_count / GROUP_TOKENS], which it fills. A group's tokens are
    far apart, because likely tokens have adjacent ids.
    """
    group_count = token_count // GROUP_TOKENS
    highest = splat(MIN_ESTIMATE)
    lowest = splat(-MIN_ESTIMATE)
    for group in range(0, group_count, LANES):
        maxima = load(estimates, group)
        for member in range(1, GROUP_TOKENS):
            maxima = maximum(maxima, load(estimates, member * group_count + group))
        store(group_maxima, group, maxima)
        highest = maximum(highest, maxima)
        lowest = minimum(lowest, maxima)
    threshold = max(-reduce_max(0.0 - lowest), np.float32(MIN_ESTIMATE)) - np.float32(1)
    step_size = reduce_max(highest) - threshold
    for _ in range(THRESHOLD_ITERATIONS):
        step_size *= np.float32(0.5)
        counts = splat(0.0)
        for group in range(0, group_count, LANES):
            counts += select_greater(load(group_maxima, group), threshold + step_size, 1.0, 0.0)
        if reduce_sum(counts) >= candidate_count:
            threshold += step_size
    return threshold


@jit_helper
def _collect_candidates(
    estimates: HalfPointer, token_count: int, threshold: np.float32, candidates: IntPointer
) -> int:
    """Fill `candidates` with the tokens whose estimate exceeds `threshold`; return their number."""
    count = 0
    for first_token in range(0, token_count, 4 * LANES):
        mask = 0
        for lane in range(0, 4 * LANES, LANES):
            mask |= compare_greater(load(estimates, first_token + lane), threshold) << lane
        while mask:
            candidates[count] = first_token + count_trailing_zeros(mask)
            mask &= mask - 1
            count += 1
    return count


@kernel
def screen_top_k(
    part_index: int,
    part_count: int,
    row_count: int,
    inputs: BytePointer,  # [row_count, in_features]
    input_scales: FloatPointer,  # [row_count]
    in_features: int,
    token_table: BytePointer,
    codes: BytePointer,  # this and the next four are those of a `SignCodes`
    code_scales: FloatPointer,
    code_bias: FloatPointer,
    token_count: int,
    candidate_count: int,
    table_scratch: BytePointer,  # [part_count, BLOCK_ROWS, in_features / 4, LOOKUP_SIZE]
    scale_scratch: FloatPointer,  # [part_count, LANES]
    estimate_scratch: HalfPointer,  # [part_count, BLOCK_ROWS, token_count]
    candidate_scratch: IntPointer,  # [part_count, token_count]
    logit_scratch: FloatPointer,  # [part_count, token_count]
    k: int,
    suppressed_mask: BytePointer,  # [out_features]: tokens that are excluded from the top k
    top_scores: FloatPointer,  # output [row_count, k]
    top_ids: IntPointer,  # output [row_count, k]
) -> None:
    """Compute each row's top-k log-probabilities among its candidates."""
    first_row, end_row = partition_range(row_count, part_index, part_count)
    row_table_bytes = in_features // CODE_FEATURES * LOOKUP_SIZE
    tables = offset_pointer(table_scratch, part_index * BLOCK_ROWS * row_table_bytes)
    row_scales = offset_pointer(scale_scratch, part_index * LANES)
    estimates = offset_pointer(estimate_scratch, part_index * BLOCK_ROWS * token_count)
    candidates = offset_pointer(candidate_scratch, part_index * token_count)
    logits = offset_pointer(logit_scratch, part_index * token_count)
    for block_start in range(first_row, end_row, BLOCK_ROWS):
        block_row_count = min(BLOCK_ROWS, end_row - block_start)
        for index in range(block_row_count):
            row_scales[index] = input_scales[block_start + index] * _build_lookup_tables(
                offset_pointer(inputs, (block_start + index) * in_features),
                in_features,
                offset_pointer(tables, index * row_table_bytes),
            )
        for token in range(0, token_count, TILE_TOKENS):
            for index in range(0, block_row_count, TILE_ROWS):
                _estimate_tile(
                    min(TILE_ROWS, block_row_count - index),
                    offset_pointer(tables, index * row_table_bytes),
                    offset_pointer(row_scales, index),
                    in_features,
                    offset_pointer(codes, token * (in_features // 8)),
                    offset_pointer(code_scales, token),
                    offset_pointer(code_bias, token),
                    offset_pointer(estimates, index * token_count + token),
                    token_count,
                )
        for row in range(block_start, block_start + block_row_count):
            row_estimates = offset_pointer(estimates, (row - block_start) * token_count)
            threshold = _find_threshold(row_estimates, token_count, candidate_count, logits)
            count = _collect_candidates(row_estimates, token_count, threshold, candidates)
            row_inputs = offset_pointer(inputs, row * in_features)
            row_scale = offset_pointer(input_scales, row)
            score_tokens(
                1, row_inputs, row_scale, in_features, token_table, candidates, count, logits, 0
            )
            log_normalizer = compute_logsumexp(logits, count)
            scores = offset_pointer(top_scores, row * k)
            ids = offset_pointer(top_ids, row * k)
            for rank in range(k):
                scores[rank] = -np.inf
                ids[rank] = 0
            for index in range(count):
                score = logits[index] - log_normalizer
                if score > scores[k - 1] and not suppressed_mask[candidates[index]]:
                    insert_ranked(scores, ids, k, score, candidates[index])
