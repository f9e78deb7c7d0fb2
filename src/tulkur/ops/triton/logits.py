"""The output projection on a GPU, with the log-sum-exp and the top k in one read of the logits."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.language import constexpr, tensor

from tulkur.ops.interface import Ints, OutputProjection
from tulkur.ops.reference.ops import compute_logits
from tulkur.ops.triton.input_buffers import StaticInputBuffers

CHUNK_SIZE = constexpr(128)  # logits that share one stored maximum
CHUNKS_PER_SPLIT = constexpr(32)  # a split is the part of a row that one program reduces
VOCABULARY_MULTIPLE = 64


@triton.jit
def _reduce_splits(
    logits: tensor,  # [rows, stride]
    suppressed: tensor,  # bool [stride]
    split_logsumexp: tensor,  # [rows, splits]
    chunk_maxima: tensor,  # [rows, splits * CHUNKS_PER_SPLIT]
    stride: int,
) -> None:
    """Store the log-sum-exp of one split, and the best unsuppressed logit of each of its chunks."""
    row = tl.program_id(0).to(tl.int64)
    split = tl.program_id(1)
    ids = (split * CHUNKS_PER_SPLIT + tl.arange(0, CHUNKS_PER_SPLIT))[
        :, None
    ] * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    values = tl.load(logits + row * stride + ids, ids < stride, -float("inf")).to(tl.float32)
    max_logit = tl.max(values)
    offset = row * tl.num_programs(1) + split
    tl.store(split_logsumexp + offset, max_logit + tl.log(tl.sum(tl.exp(values - max_logit))))
    values = tl.where(tl.load(suppressed + ids, ids < stride, 1), -float("inf"), values)
    tl.store(
        chunk_maxima + offset * CHUNKS_PER_SPLIT + tl.arange(0, CHUNKS_PER_SPLIT), tl.max(values, 1)
    )


@triton.jit(do_not_specialize=["k", "best_scores"])
def _select_top_k(
    logits: tensor,
    suppressed: tensor,
    split_logsumexp: tensor,
    chunk_maxima: tensor,
    normalizers: tensor,  # [rows]
    best_ids: tensor,  # [rows, k]
    best_scores: tensor,  # [rows, k]
    stride: int,
    vocab_size: int,
    k: int,
    split_count: constexpr,
    block_size: constexpr,  # a power of two, at least `split_count`
) -> None:
    """Select a row's top k: each time, the best remaining logit of the best remaining chunk."""
    row = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, block_size)
    chunks = tl.arange(0, block_size * CHUNKS_PER_SPLIT)
    partials = tl.load(
        split_logsumexp + row * split_count + splits, splits < split_count, -float("inf")
    )
    normalizer = tl.max(partials) + tl.log(tl.sum(tl.exp(partials - tl.max(partials))))
    tl.store(normalizers + row, normalizer)
    remaining_maxima = tl.load(
        chunk_maxima + row * split_count * CHUNKS_PER_SPLIT + chunks,
        chunks < split_count * CHUNKS_PER_SPLIT,
        -float("inf"),
    )
    last_logit = tl.full([], float("inf"), tl.float32)
    last_id = tl.full([], -1, tl.int32)
    for rank in range(k):
        best_chunk = tl.argmax(remaining_maxima, 0).to(tl.int32)
        ids = best_chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
        values = tl.load(logits + row * stride + ids, ids < stride, 0.0).to(tl.float32)
        is_remaining = (values < last_logit) | ((values == last_logit) & (ids > last_id))
        values = tl.where(tl.load(suppressed + ids, ids < stride, 1), -float("inf"), values)
        values = tl.where(is_remaining, values, -float("inf"))
        last_logit = tl.max(values)
        last_id = best_chunk * CHUNK_SIZE + tl.argmax(values, 0).to(tl.int32)
        tl.store(best_ids + row * k + rank, tl.minimum(last_id, vocab_size - 1))
        tl.store(best_scores + row * k + rank, last_logit - normalizer)
        next_maximum = tl.max(tl.where(ids == last_id, -float("inf"), values))
        remaining_maxima = tl.where(chunks == best_chunk, next_maximum, remaining_maxima)


def pad_output_projection(
    weights: Mapping[str, Tensor], head: OutputProjection
) -> tuple[Tensor, Tensor]:
    """Return the matrix [padded size, width] and the bias [padded size] of `head`.

    An unaligned vocabulary size slows the GEMM. The added tokens have a bias of -inf.
    """
    table = weights[head.table].detach()
    bias = weights[head.bias].detach() if head.bias else table.new_zeros(len(table))
    padding = -len(table) % VOCABULARY_MULTIPLE
    if padding:
        table = functional.pad(table, (0, 0, 0, padding))
        bias = functional.pad(bias, (0, padding), value=-torch.inf)
    return table, bias


class TopK(NamedTuple):
    """The best tokens of each row."""

    ids: Tensor  # [rows, k], best first
    log_probabilities: Tensor  # [rows, k]
    normalizers: Tensor  # [rows, 1]: the log-sum-exp of the logits


class GpuHead:
    """An output projection with a padded vocabulary, whose results stay on the device."""

    def __init__(
        self, weights: Mapping[str, Tensor], head: OutputProjection, inputs: StaticInputBuffers
    ) -> None:
        table, bias = pad_output_projection(weights, head)
        self.weights = {"table": table, "bias": bias}
        self.head = OutputProjection("table", "bias", head.scale)
        self.inputs = inputs
        self.vocabulary_size = len(weights[head.table])

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits [rows, padded vocabulary size], in the data type of the weights."""
        return compute_logits(self.weights, self.head, hidden, upcast=False)

    def select_top_k(self, scores: Tensor, k: int, suppressed_ids: Ints) -> TopK:
        """Normalize `scores`, and select each row's k best ids outside `suppressed_ids`."""
        row_count, stride = scores.shape
        mask = self.inputs.get_constant(
            suppressed_ids.tobytes(), lambda: np.isin(np.arange(stride), suppressed_ids)
        )
        split_count = triton.cdiv(stride, CHUNK_SIZE.value * CHUNKS_PER_SPLIT.value)
        split_logsumexp, chunk_maxima, normalizers, best_scores = (
            scores.new_empty((row_count, size), dtype=torch.float32)
            for size in (split_count, split_count * CHUNKS_PER_SPLIT.value, 1, k)
        )
        ids = scores.new_empty((row_count, k), dtype=torch.int32)
        _reduce_splits[(row_count, split_count)](
            scores, mask, split_logsumexp, chunk_maxima, stride
        )
        _select_top_k[(row_count,)](
            scores,
            mask,
            split_logsumexp,
            chunk_maxima,
            normalizers,
            ids,
            best_scores,
            stride,
            self.vocabulary_size,
            k,
            split_count,
            triton.next_power_of_2(split_count),
            num_warps=1,
        )
        return TopK(ids, best_scores, normalizers)
