"""The training ops that launch Triton kernels. Matrix multiplications stay in PyTorch."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from triton import cdiv

from tulkur.ops.interface import Attention, Norm, Objective, OutputProjection
from tulkur.ops.reference import training
from tulkur.ops.reference.cache_view import ReferenceView
from tulkur.ops.reference.training import TrainingOps
from tulkur.ops.triton import training_kernels as kernels
from tulkur.ops.triton.input_buffers import StaticInputBuffers
from tulkur.ops.triton.logits import pad_output_projection
from tulkur.ops.triton.ops import NO_DROPOUT, DropoutArguments, TritonOps, choose_row_tiling

# Each program writes a partial sum of the gain's gradient. They are added in a fixed order.
MAX_NORM_PROGRAMS = 1024
# The range of dropout call indices for each source and for the target.
DROPOUT_CALLS_PER_INPUT = 1 << 20


class AddNorm(Function):
    """norm(residual + dropout(update)), with one kernel in each direction."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        update: Tensor | None,
        gain: Tensor,
        bias: Tensor | None,
        ops: TritonTrainingOps,
        norm: Norm,
        keep_normalized: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the new residual stream and the operand, both [rows, width]."""
        dropout = ops.next_dropout_arguments() if ops.rate else NO_DROPOUT
        summed = torch.empty_like(residual)
        normalized = torch.empty_like(summed) if keep_normalized else None
        operand = ops.launch_add_norm(residual, update, summed, normalized, norm, dropout)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(summed, gain)
        ctx.norm = norm
        ctx.keep_normalized = keep_normalized
        ctx.dropout = dropout
        ctx.update_dtype = None if update is None else update.dtype
        return summed if normalized is None else normalized, operand

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        """Return the gradients of `residual`, `update`, `gain` and `bias`."""
        summed, gain = ctx.saved_tensors
        d_stream, d_operand = (None if d is None else d.contiguous() for d in gradients)
        d_summed = None if ctx.keep_normalized else d_stream
        d_normalized = d_stream if ctx.keep_normalized else None
        d_residual = torch.empty_like(summed)
        d_update = None
        if ctx.update_dtype is not None:
            d_update = torch.empty_like(summed, dtype=ctx.update_dtype)
        row_count, width = summed.shape
        tiling = choose_row_tiling(width)
        program_count = min(MAX_NORM_PROGRAMS, cdiv(row_count, tiling.tile_rows))
        partial_sums = summed.new_empty((program_count, 2, width))
        kernels.add_norm_backward[(program_count,)](
            summed,
            d_summed,
            d_normalized,
            d_operand,
            d_residual,
            d_update,
            gain,
            partial_sums,
            *ctx.dropout,
            row_count,
            ctx.norm.epsilon,
            ctx.norm.subtract_mean,
            *tiling,
        )
        d_gain, d_bias = partial_sums.sum(0)
        _, _, _, needs_bias_gradient, *_ = ctx.needs_input_grad
        d_bias = d_bias if needs_bias_gradient else None
        return d_residual, d_update, d_gain, d_bias, None, None, None


class Attend(Function):
    """Attention over packed sequences, with one kernel in each direction."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        memory: Tensor | None,
        bias: Tensor | None,
        ops: TritonOps,
        attention: Attention,
        view: ReferenceView,
    ) -> Tensor:
        """Return the attention output [rows, heads * head_width].

        `memory` holds the keys and values of cross-attention. In self-attention it is None, and
        they follow the queries in `projected`.
        """
        logsumexp = projected.new_empty((len(projected), attention.heads), dtype=torch.float32)
        keys_values = _get_keys_and_values(projected, memory)
        output = ops.launch_attend(projected, keys_values, logsumexp, attention, view)
        ctx.save_for_backward(projected, memory, bias, output, logsumexp)
        ctx.grid = (len(view.layout.key_counts), attention.heads)
        ctx.attention_arguments = ops.get_attention_arguments(attention, view)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        """Return the gradients of `projected`, `memory` and `bias`."""
        (d_output,) = gradients
        projected, memory, bias, output, logsumexp = ctx.saved_tensors
        _, _, needs_bias_gradient, *_ = ctx.needs_input_grad
        keys_values = _get_keys_and_values(projected, memory)
        d_projected = torch.empty_like(projected)
        d_memory = None if memory is None else torch.empty_like(memory)
        d_bias = torch.zeros_like(bias) if needs_bias_gradient else None
        kernels.attend_backward[ctx.grid](
            projected,
            projected.stride(0),
            keys_values,
            keys_values.stride(0),
            output,
            logsumexp,
            d_output.contiguous(),
            d_projected,
            _get_keys_and_values(d_projected, d_memory),
            d_bias,
            *ctx.attention_arguments,
            num_warps=2,
            num_stages=1,
        )
        return d_projected, d_memory, d_bias, None, None, None


def _get_keys_and_values(projected: Tensor, memory: Tensor | None) -> Tensor:
    return projected[:, projected.shape[1] // 3 :] if memory is None else memory


class TritonTrainingOps(TritonOps, TrainingOps):
    """The training ops of one pass over `inputs.tokens[index]`.

    `seed` [1] is on the device, so that each replay of a graph has new dropout masks.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        inputs: StaticInputBuffers,
        index: int,
        dtype: torch.dtype,
        dropout: float,
        seed: Tensor,
    ) -> None:
        TrainingOps.__init__(self, weights, inputs.tokens[index], float(dropout), 0)
        TritonOps.__init__(self, weights, inputs, index, dtype)
        self._device_seed = seed
        self._dropout_call_index = index * DROPOUT_CALLS_PER_INPUT

    def next_dropout_arguments(self) -> DropoutArguments:
        """Return the kernel arguments for a new, independent dropout mask."""
        self._dropout_call_index += 1
        return DropoutArguments(self._device_seed, self._dropout_call_index, self.rate)

    def _sample_dropout_mask(self, *shape: int, device: torch.device) -> Tensor:
        mask = torch.empty(shape, device=device)
        size = int(math.prod(shape))
        grid = (cdiv(size, kernels.BLOCK_SIZE.value),)
        kernels.fill_dropout_mask[grid](mask, size, *self.next_dropout_arguments())
        return mask

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm | None, keep_normalized: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the new residual stream and norm(residual + dropout(update)).

        The new stream is the normalized sum if `keep_normalized`, and otherwise the sum.
        """
        if norm is None:
            return TrainingOps.add_norm(self, residual, update, norm, keep_normalized)
        residual = residual.float().contiguous()
        gain, bias = self.get_norm_weights(norm)
        return AddNorm.apply(residual, update, gain, bias, self, norm, keep_normalized)

    def remember(
        self, projected: Tensor, attention: Attention, view: ReferenceView, layer: int
    ) -> None:
        """Cache all of `projected`, because the backward pass of a slice makes a copy."""
        if attention.representations:  # for the reference op
            super().remember(projected, attention, view, layer)
        else:
            view.cache[layer] = projected

    def attend(
        self, projected: Tensor, attention: Attention, view: ReferenceView, layer: int
    ) -> Tensor:
        """Return the differentiable attention output [rows, heads * head_width]."""
        if (view.need_weights and attention.reported) or attention.representations:
            return super().attend(projected, attention, view, layer)
        memory = None if view.cache[layer] is projected else view.cache[layer]
        bias = self.weights[attention.bias.table] if attention.bias else None
        return Attend.apply(projected, memory, bias, self, attention, view)

    def loss_gradient(
        self,
        head: OutputProjection,
        hidden: Tensor,
        targets: Tensor,
        token_weights: Tensor,
        objective: Objective,
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the token losses, and its gradient [rows, width]."""
        table = self.weights[head.table]
        bias = self.weights[head.bias] if head.bias else None
        vocab_size, width = table.shape
        copy_count = 2 if objective.r_drop else 1
        padded_table, padded_bias = (
            weight.to(self.dtype) for weight in pad_output_projection(self.weights, head)
        )
        states = (hidden.detach() * head.scale).to(self.dtype).view(copy_count, -1, width)
        row_count = states.shape[1]
        d_states = torch.empty_like(states)
        losses = token_weights.new_empty(row_count)
        max_block_size = training.LOGITS_PER_BLOCK // len(padded_table) // copy_count
        block_size = max(1, max_block_size // 8) * 8
        for start in range(0, row_count, block_size):
            rows = slice(start, start + block_size)
            block = states[:, rows].flatten(0, 1)
            logits = torch.addmm(padded_bias, block, padded_table.T)
            kernels.compute_cross_entropy[(len(block) // copy_count,)](
                logits,
                targets[rows],
                token_weights[rows],
                losses[rows],
                float(objective.label_smoothing),
                float(objective.r_drop),
                vocab_size,
                len(padded_table),
                copy_count == 2,
            )
            # The kernel has replaced the logits with their gradients.
            d_states[:, rows] = (logits @ padded_table).view(copy_count, -1, width)
            if table.grad is not None:
                table.grad += (logits.T @ block)[:vocab_size]
            if bias is not None and bias.grad is not None:
                bias.grad += logits.sum(0, dtype=torch.float32)[:vocab_size]
        return losses.sum(), d_states.flatten(0, 1).mul_(head.scale).to(hidden.dtype)
