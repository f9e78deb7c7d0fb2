"""Triton kernels for the forward pass.

Values that change between passes are read from device memory, so that CUDA graphs can replay the
launches.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

KEY_BLOCK = constexpr(32)  # keys per tile


@triton.jit
def _hash_bits(bits: tensor) -> tensor:
    """Apply MurmurHash3's finalizer, which costs a tenth of `tl.rand`."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def compute_dropout_scale(offsets: tensor, seed: tensor, call_index: int, rate: float) -> tensor:
    """Return 0 or 1 / (1 - rate) for each offset. Equal arguments give the same mask."""
    key = _hash_bits(_hash_bits(tl.load(seed).to(tl.uint32)) + tl.cast(call_index, tl.uint32))
    uniform = (_hash_bits(_hash_bits(offsets.to(tl.uint32)) + key) >> 8).to(tl.float32) / 16777216
    return tl.where(uniform >= rate, 1 / (1 - rate), 0.0)


@triton.jit
def load_tile(
    pointer: tensor, rows: tensor, row_mask: tensor, stride: int, columns: tensor, width: int
) -> tensor:
    """Load a tile [rows, columns], with zeros outside `row_mask` and from column `width` on."""
    offsets = rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return tl.load(pointer + offsets, row_mask[:, None] & (columns < width)[None, :], 0.0)


@triton.jit
def store_tile(
    pointer: tensor,
    rows: tensor,
    row_mask: tensor,
    stride: int,
    columns: tensor,
    width: int,
    values: tensor,
) -> None:
    """Store `values` [rows, columns], in the rows of `row_mask` and the columns below `width`."""
    offsets = rows.to(tl.int64)[:, None] * stride + columns[None, :]
    tl.store(pointer + offsets, values, row_mask[:, None] & (columns < width)[None, :])


@triton.jit
def compute_bias_offsets(buckets: tensor, max_distance: int, distances: tensor) -> tensor:
    """Return the offsets [queries, keys] of this program's head in a bias [buckets, heads]."""
    bucket = tl.load(
        buckets + tl.minimum(tl.maximum(distances, -max_distance), max_distance) + max_distance
    )
    return bucket * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def compute_scores(
    query: tensor,  # [queries, head_dim]
    key: tensor,  # [keys, head_dim]
    key_mask: tensor,  # [keys]
    distances: tensor,  # [queries, keys]: key position - query position
    bias: tensor,
    buckets: tensor,
    max_distance: int,
    scale: float,
    causal: constexpr,
) -> tensor:
    """Return the attention scores [queries, keys], with -inf for masked keys."""
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
    if bias is not None:
        scores += tl.load(bias + compute_bias_offsets(buckets, max_distance, distances)).to(
            tl.float32
        )
    if causal:
        scores = tl.where(distances <= 0, scores, -float("inf"))
    return tl.where(key_mask[None, :], scores, -float("inf"))


@triton.jit
def attend(
    queries: tensor,  # [rows, query_stride]
    query_stride: int,
    cache: tensor,  # [slots, cache_stride]: the keys, and then the values
    cache_stride: int,
    output: tensor,  # [rows, head_count * head_dim]
    logsumexp: tensor,  # [rows, head_count] of the scores, or None
    query_starts: tensor,  # this and the next three are fields of `DeviceAttentionMetadata`
    key_starts: tensor,
    key_counts: tensor,
    key_slots: tensor,
    bias: tensor,  # [buckets, head_count], or None
    buckets: tensor,  # [2 * max_distance + 1]
    max_distance: int,
    scale: float,
    head_count: constexpr,
    head_dim: constexpr,
    block_size: constexpr,  # a power of two, at least `head_dim`
    causal: constexpr,
    tile_rows: constexpr,  # `tl.dot` needs at least 16
) -> None:
    """Compute paged attention with an online softmax. A program handles one group and head."""
    group = tl.program_id(0)
    head = tl.program_id(1)
    first_row = tl.load(query_starts + group)
    row_count = tl.load(query_starts + group + 1) - first_row
    group_slots = key_slots + tl.load(key_starts + group)
    key_count = tl.load(key_counts + group)
    columns = tl.arange(0, block_size)
    width = head_count * head_dim
    queries = queries + head * head_dim
    cache = cache + head * head_dim
    output = output + head * head_dim
    for row_start in range(0, row_count, tile_rows):
        rows = row_start + tl.arange(0, tile_rows)
        query = load_tile(
            queries, first_row + rows, rows < row_count, query_stride, columns, head_dim
        )
        max_score = tl.full([tile_rows], -float("inf"), tl.float32)
        weight_sum = tl.zeros([tile_rows], tl.float32)
        context = tl.zeros([tile_rows, block_size], tl.float32)
        for key_start in range(0, key_count, KEY_BLOCK):
            positions = key_start + tl.arange(0, KEY_BLOCK)
            slots = tl.load(group_slots + positions, positions < key_count, 0)
            distances = positions - (key_count - row_count + rows)[:, None]
            key = load_tile(cache, slots, positions < key_count, cache_stride, columns, head_dim)
            value = load_tile(
                cache + width, slots, positions < key_count, cache_stride, columns, head_dim
            )
            scores = compute_scores(
                query,
                key,
                positions < key_count,
                distances,
                bias,
                buckets,
                max_distance,
                scale,
                causal,
            )
            new_max_score = tl.maximum(max_score, tl.max(scores, 1))
            weights = tl.exp(scores - new_max_score[:, None])
            rescale = tl.exp(max_score - new_max_score)
            tile_context = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            context = context * rescale[:, None] + tile_context
            max_score = new_max_score
            weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        context /= tl.maximum(weight_sum, 1.0)[:, None]  # the sum is below 1 only without keys
        store_tile(output, first_row + rows, rows < row_count, width, columns, head_dim, context)
        if logsumexp is not None:
            tl.store(
                logsumexp + (first_row + rows) * head_count + head,
                max_score + tl.log(weight_sum),
                rows < row_count,
            )


@triton.jit
def standardize_rows(
    values: tensor, columns: tensor, width: constexpr, epsilon: float, subtract_mean: constexpr
) -> tuple[tensor, tensor]:
    """Return `values` [rows, columns] scaled to a mean square of 1, and the scales [rows, 1]."""
    if subtract_mean:
        values = tl.where(
            (columns < width)[None, :], values - tl.sum(values, 1)[:, None] / width, 0.0
        )
    inverse_std = 1 / tl.sqrt(tl.sum(values * values, 1)[:, None] / width + epsilon)
    return values * inverse_std, inverse_std


@triton.jit(do_not_specialize=["row_count", "call_index"])
def add_norm(
    residual: tensor,  # this and the next four are [rows, width]
    update: tensor,  # or None
    sum_output: tensor,  # or None
    normalized_output: tensor,  # or None
    operand_output: tensor,  # the normalized values in the data type of the linear layers
    gain: tensor,  # [width]
    bias: tensor,  # [width], or None
    seed: tensor,  # [1] for dropout on the update, or None
    call_index: int,
    rate: float,
    row_count: int,
    epsilon: float,
    subtract_mean: constexpr,
    width: constexpr,
    block_size: constexpr,
    tile_rows: constexpr,
) -> None:
    """Compute norm(residual + dropout(update)). A program handles `tile_rows` rows."""
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    columns = tl.arange(0, block_size)
    summed = load_tile(residual, rows, rows < row_count, width, columns, width).to(tl.float32)
    if update is not None:
        addend = load_tile(update, rows, rows < row_count, width, columns, width).to(tl.float32)
        if seed is not None:
            addend *= compute_dropout_scale(rows[:, None] * width + columns, seed, call_index, rate)
        summed += addend
    normalized, _ = standardize_rows(summed, columns, width, epsilon, subtract_mean)
    normalized *= tl.load(gain + columns, columns < width, 0.0)
    if bias is not None:
        normalized += tl.load(bias + columns, columns < width, 0.0)
    if sum_output is not None:
        store_tile(sum_output, rows, rows < row_count, width, columns, width, summed)
    if normalized_output is not None:
        store_tile(normalized_output, rows, rows < row_count, width, columns, width, normalized)
    store_tile(operand_output, rows, rows < row_count, width, columns, width, normalized)
