"""The inference ops that launch Triton kernels, and read indices only from static buffers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tulkur.ops.interface import Attention, Embedding, Norm
from tulkur.ops.reference.cache_view import ReferenceView
from tulkur.ops.reference.ops import ReferenceOps
from tulkur.ops.triton import kernels
from tulkur.ops.triton.input_buffers import StaticInputBuffers, get_position_count

ELEMENTS_PER_TILE = 1024
MIN_DOT_SIZE = 16  # of each dimension in `tl.dot`


class DropoutArguments(NamedTuple):
    """The kernel arguments that determine one dropout mask."""

    seed: Tensor | None  # [1], on the device
    call_index: int
    rate: float


NO_DROPOUT = DropoutArguments(None, 0, 0.0)


class RowTiling(NamedTuple):
    """The last arguments of a row-wise kernel."""

    width: int
    block_size: int
    tile_rows: int


def choose_row_tiling(width: int) -> RowTiling:
    """Return the tiling in which a program handles about `ELEMENTS_PER_TILE` elements."""
    block_size = next_power_of_2(width)
    return RowTiling(width, block_size, max(1, ELEMENTS_PER_TILE // block_size))


class TritonOps(ReferenceOps):
    """The ops of one pass over `inputs.tokens[index]`, with linear layers in `dtype`."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        inputs: StaticInputBuffers,
        index: int,
        dtype: torch.dtype,
    ) -> None:
        ReferenceOps.__init__(self, weights, inputs.tokens[index])
        self.inputs = inputs
        self.dtype = dtype
        self._token_fields = inputs.get_token_fields(index)

    def get_token_tensors(self, factor: int | None, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the token ids [rows], or those of `factor`, and the positions [rows]."""
        ids, positions, *factors = self._token_fields
        return ids if factor is None else factors[factor], positions

    def get_sinusoids(self, embedding: Embedding, device: torch.device) -> Tensor:
        """Return position embeddings [positions, width], uploaded once for each size."""
        position_count = get_position_count(self.tokens)
        key = (id(embedding.frequencies), position_count)
        return self.inputs.get_constant(key, lambda: embedding.compute_sinusoids(position_count))

    def linear(self, operand: Tensor, name: str) -> Tensor:
        """Apply the linear layer `name`, with a float32 output where float16 could overflow."""
        may_overflow = f"{name}.max_row_norm" in self.weights
        if may_overflow and operand.is_cuda and operand.dtype == self.dtype:
            # A float32 output does not need the scaling of the reference.
            output = torch.mm(operand, self.weights[f"{name}.weight"].T, out_dtype=torch.float32)
            bias = self.weights.get(f"{name}.bias")
            return output if bias is None else output.add_(bias)
        return super().linear(operand, name)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm | None, keep_normalized: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the new residual stream and norm(residual + update), both [rows, width]."""
        if norm is None:
            return super().add_norm(residual, update, norm, keep_normalized)
        stream = residual.new_empty(residual.shape, dtype=torch.float32)
        sum_output = None if keep_normalized else stream
        normalized_output = stream if keep_normalized else None
        operand = self.launch_add_norm(
            residual, update, sum_output, normalized_output, norm, NO_DROPOUT
        )
        return stream, operand

    def launch_add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        sum_output: Tensor | None,
        normalized_output: Tensor | None,
        norm: Norm,
        dropout: DropoutArguments,
    ) -> Tensor:
        """Fill the outputs that are not None, and return the operand [rows, width] in `dtype`."""
        row_count, width = residual.shape
        operand = residual.new_empty(residual.shape, dtype=self.dtype)
        tiling = choose_row_tiling(width)
        kernels.add_norm[(cdiv(row_count, tiling.tile_rows),)](
            residual.contiguous(),
            None if update is None else update.contiguous(),
            sum_output,
            normalized_output,
            operand,
            *self.get_norm_weights(norm),
            *dropout,
            row_count,
            norm.epsilon,
            norm.subtract_mean,
            *tiling,
        )
        return operand

    def attend(
        self, projected: Tensor, attention: Attention, view: ReferenceView, layer: int
    ) -> Tensor:
        """Return the attention output [rows, heads * head_width]."""
        # The kernel neither stores its weights nor adds relative position representations.
        if (view.need_weights and attention.reported) or attention.representations:
            return super().attend(projected, attention, view, layer)
        return self.launch_attend(projected, view.cache[layer], None, attention, view)

    def launch_attend(
        self,
        projected: Tensor,
        cache: Tensor,
        logsumexp: Tensor | None,
        attention: Attention,
        view: ReferenceView,
    ) -> Tensor:
        """Return the attention output. In training, also fill `logsumexp` [rows, heads]."""
        is_training = logsumexp is not None
        tile_rows = 32 if is_training else MIN_DOT_SIZE
        output = projected.new_empty((len(projected), attention.heads * attention.head_width))
        kernels.attend[(len(view.layout.key_counts), attention.heads)](
            projected,
            projected.stride(0),
            cache,
            cache.stride(0),
            output,
            logsumexp,
            *self.get_attention_arguments(attention, view),
            tile_rows,
            num_warps=2 if is_training else 1,
            num_stages=1,
        )
        return output

    def get_attention_arguments(self, attention: Attention, view: ReferenceView) -> tuple[Any, ...]:
        """Return the arguments from `query_starts` to `causal` of both attention kernels."""
        bias_arguments: tuple[Tensor | None, Tensor | None, int] = (None, None, 0)
        bias = attention.bias
        if bias:
            buckets = self.inputs.get_constant(bias.table, lambda: bias.buckets)
            bias_arguments = (self.weights[bias.table], buckets, len(buckets) // 2)
        metadata = view.on_device
        block_size = max(MIN_DOT_SIZE, next_power_of_2(attention.head_width))
        return (
            metadata.query_starts,
            metadata.key_starts,
            metadata.key_counts,
            metadata.key_slots,
            *bias_arguments,
            attention.scale,
            attention.heads,
            attention.head_width,
            block_size,
            attention.causal,
        )
