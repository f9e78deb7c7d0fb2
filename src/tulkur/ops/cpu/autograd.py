"""The `torch.autograd.Function` wrappers of the fused CPU training kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from tulkur.ops.cpu import additive_attention, training_kernels
from tulkur.ops.cpu.training_attention import run_attention
from tulkur.ops.interface import Attention, AttentionMetadata, Floats, Ints, Norm
from tulkur.utils.simd import LANES, round_up


def to_array(tensor: Tensor) -> Floats:
    """Return a contiguous NumPy view of `tensor`, or a copy. bfloat16 is viewed as uint16."""
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class FusedDropout(Function):
    """Dropout whose mask is regenerated from a seed, and never stored."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, rate: float, seed: int) -> Tensor:
        """Return dropout(values). The element count must be a multiple of 16."""
        ctx.rate = rate
        ctx.seed = seed
        output = values.new_empty(values.shape)
        training_kernels.apply_dropout(to_array(values), rate, seed, to_array(output))
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        """Apply the same mask to the gradient."""
        (grad_output,) = grad_outputs
        return FusedDropout.apply(grad_output, ctx.rate, ctx.seed), None, None


class FusedSwish(Function):
    """The swish activation, or its gated form SwiGLU."""

    @staticmethod
    def forward(ctx: Any, inner: Tensor, width: int) -> Tensor:
        """Return [rows, width]. If `inner` has twice that width, its right half is gated."""
        ctx.save_for_backward(inner)
        output = inner.new_empty(len(inner), width)
        inner_array = to_array(inner)
        training_kernels.run_swish(inner_array, to_array(output), inner_array[:0])
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        """Return the gradient of `inner`."""
        (grad_output,) = grad_outputs
        (inner,) = ctx.saved_tensors
        grad_inner = inner.new_empty(inner.shape)
        training_kernels.run_swish(to_array(inner), to_array(grad_output), to_array(grad_inner))
        return grad_inner, None


class FusedAddNorm(Function):
    """Dropout, residual addition and layer or RMS normalization, in one kernel."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        update: Tensor,
        gain: Tensor,
        bias: Tensor,
        norm: Norm,
        dropout_rate: float,
        seed: int,
        output_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """Return `residual + dropout(update)` [rows, width], and its norm as `output_dtype`."""
        summed = torch.empty(residual.shape)
        normalized = torch.empty(residual.shape, dtype=output_dtype)
        statistics = np.empty((len(residual), training_kernels.STATISTIC_COUNT), np.float32)
        gain_array = to_array(gain)
        training_kernels.add_norm_forward(
            to_array(residual),
            to_array(update),
            dropout_rate,
            seed,
            gain_array,
            to_array(bias),
            norm.subtract_mean,
            norm.epsilon,
            summed.numpy(),
            to_array(normalized),
            statistics,
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(summed)
        ctx.kernel_arguments = (statistics, gain_array, norm.subtract_mean, dropout_rate, seed)
        ctx.update_dtype = update.dtype
        return summed, normalized

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        """Return the gradients of `residual`, `update`, `gain` and `bias`."""
        grad_summed, grad_normalized = grad_outputs
        (summed,) = ctx.saved_tensors
        grad_residual = torch.empty(summed.shape)
        grad_update = torch.empty(summed.shape, dtype=ctx.update_dtype)
        grad_gain = torch.zeros(summed.shape[1])
        grad_bias = torch.zeros(summed.shape[1])
        grad_inputs = (grad_residual, grad_update, grad_gain, grad_bias)
        training_kernels.add_norm_backward(
            to_array(summed[:0] if grad_summed is None else grad_summed),
            to_array(grad_normalized),
            to_array(summed),
            *ctx.kernel_arguments,
            *map(to_array, grad_inputs),
        )
        return *grad_inputs, None, None, None, None


class FusedAttention(Function):
    """Multi-head attention over packed sequences. `run_attention` gives the shapes."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        memory: Tensor | None,
        relative_bias: Tensor,
        attention: Attention,
        metadata: AttentionMetadata,
    ) -> Tensor:
        """Return the context vectors [rows, heads * head_dim].

        `memory` holds the keys and values. In self-attention it is None, and `projected` has them.
        """
        padded_key_counts = round_up(metadata.key_counts.astype(int), LANES)
        pair_count = np.diff(metadata.query_starts) @ padded_key_counts
        probabilities = np.empty(attention.heads * pair_count, np.float32)
        output = projected.new_empty(len(projected), attention.heads * attention.head_width)
        ctx.save_for_backward(projected, memory, relative_bias)
        ctx.kernel_arguments = (
            metadata.query_starts,
            metadata.key_counts,
            attention.heads,
            attention.scale,
            attention.causal,
            probabilities,
        )
        output_array = to_array(output)
        bias_array = to_array(relative_bias)
        empty_gradients = (output_array[:0], output_array[:0], bias_array[:0])
        run_attention(
            to_array(projected),
            to_array(projected if memory is None else memory),
            bias_array,
            *ctx.kernel_arguments,
            output_array,
            *empty_gradients,
        )
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        """Return the gradients of `projected`, `memory` and `relative_bias`."""
        (grad_output,) = grad_outputs
        projected, memory, relative_bias = ctx.saved_tensors
        grad_projected = projected.new_empty(projected.shape)
        grad_memory = None if memory is None else memory.new_empty(memory.shape)
        grad_relative_bias = torch.zeros(relative_bias.shape)
        run_attention(
            to_array(projected),
            to_array(projected if memory is None else memory),
            to_array(relative_bias),
            *ctx.kernel_arguments,
            to_array(grad_output),
            to_array(grad_projected),
            to_array(grad_projected if grad_memory is None else grad_memory),
            to_array(grad_relative_bias),
        )
        return grad_projected, grad_memory, grad_relative_bias, None, None


class DeferredGradient(Function):
    """A graph node for tensors that every step of a scan reads.

    Each step takes the node's scalar output as an *anchor* input, so autograd reaches the node
    after all steps. The tensors then receive their gradient once, not once for each step.
    """

    @staticmethod
    def forward(
        ctx: Any, collect_gradients: Callable[[], Sequence[Tensor]], *tensors: Tensor
    ) -> Tensor:
        """Return the anchor. `collect_gradients` returns one gradient for each of `tensors`."""
        ctx.collect_gradients = collect_gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        """Return the gradients that the steps accumulated."""
        return None, *ctx.collect_gradients()


class DeferredWeightGradient:
    """Computes a linear layer's weight gradient with one GEMM over all steps of a scan."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.grad_outputs: list[Tensor] = []

    def collect_gradients(self) -> list[Tensor]:
        """Return the weight gradient [out_features, in_features], in a list of one."""
        return [torch.cat(self.grad_outputs).T @ torch.cat(self.inputs)]


class ScanLinear(Function):
    """A linear layer without bias in one step of a scan, with a deferred weight gradient."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, anchor: Tensor, weight: Tensor, deferred: DeferredWeightGradient
    ) -> Tensor:
        """Return `inputs @ weight.T`, in the dtype of the detached `weight`."""
        ctx.inputs = inputs.detach().to(weight.dtype)
        ctx.weight = weight
        ctx.deferred = deferred
        return ctx.inputs @ weight.T

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        """Return the gradient of `inputs`, and save the factors of the weight gradient."""
        (grad_output,) = grad_outputs
        ctx.deferred.inputs.append(ctx.inputs)
        ctx.deferred.grad_outputs.append(grad_output)
        return grad_output @ ctx.weight, torch.zeros(()), None, None


class AdditiveAttentionMemory(NamedTuple):
    """The arguments of `additive_attention.run_forward` that all steps of a scan share."""

    keys: Floats
    values: Floats
    score_vector: Floats
    key_slots: Ints
    key_counts: Ints


class ScanAdditiveAttention(Function):
    """Additive attention in one step of a scan, with deferred gradients for its memory."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        anchor: Tensor,
        memory: AdditiveAttentionMemory,
        memory_gradients: list[Tensor],  # accumulators for keys, values and score_vector
    ) -> tuple[Tensor, Tensor]:
        """Return the context [rows, value width] and probabilities [rows, padded key count]."""
        probabilities = torch.zeros(len(queries), round_up(memory.key_slots.shape[1], LANES))
        output = torch.empty(len(queries), memory.values.shape[1])
        ctx.kernel_arguments = (to_array(queries), *memory, to_array(probabilities))
        ctx.queries_shape = queries.shape
        ctx.memory_gradients = memory_gradients
        additive_attention.run_forward(*ctx.kernel_arguments, to_array(output))
        return output, probabilities

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        """Return the gradient of `queries`, and accumulate into `memory_gradients`."""
        grad_output, grad_probabilities = grad_outputs
        grad_queries = torch.zeros(ctx.queries_shape)
        additive_attention.run_backward(
            *ctx.kernel_arguments,
            to_array(grad_output),
            to_array(grad_probabilities.clone()),  # the kernel modifies it
            to_array(grad_queries),
            *map(to_array, ctx.memory_gradients),
        )
        return grad_queries, torch.zeros(()), None, None
