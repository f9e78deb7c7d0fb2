"""The fused CPU ops for training."""

import random
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tulkur.ops.cpu.autograd import (
    AdditiveAttentionMemory,
    DeferredGradient,
    DeferredWeightGradient,
    FusedAddNorm,
    FusedAttention,
    FusedDropout,
    FusedSwish,
    ScanAdditiveAttention,
    ScanLinear,
    to_array,
)
from tulkur.ops.cpu.training_gemm import linear, multiply_matrices
from tulkur.ops.cpu.training_kernels import compute_cross_entropy
from tulkur.ops.interface import Activation, Attention, Norm, OutputProjection, Tokens
from tulkur.ops.reference.cache_view import ReferenceView
from tulkur.ops.reference.training import Objective, TrainingOps
from tulkur.utils.simd import LANES, round_up

MIN_LOSS_BLOCK_ROWS = 256


def _get_matmul_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32


class FusedTrainingOps(TrainingOps):
    """The `TrainableOps` protocol, implemented with Numba kernels.

    The reference ops are the fallback for an op without a kernel, and for a width that is not a
    multiple of 16.
    """

    sparse_gradients = True

    def __init__(
        self, weights: Mapping[str, Tensor], tokens: Tokens, dropout: float, seed: int
    ) -> None:
        super().__init__(weights, tokens, float(dropout), seed)
        self.seed_generator = random.Random(seed)

    def dropout(self, values: Tensor) -> Tensor:
        """Apply dropout to `values` [rows, width]."""
        if not self.rate or values.shape[1] % LANES:
            return super().dropout(values)
        return FusedDropout.apply(values, self.rate, self.seed_generator.getrandbits(32))

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm | None, keep_normalized: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the new residual stream and norm(residual + dropout(update)), [rows, width]."""
        if update is None or norm is None or residual.shape[1] % LANES:
            return super().add_norm(residual, update, norm, keep_normalized)
        gain, bias = self.get_norm_weights(norm)
        if bias is None:
            bias = torch.zeros_like(gain)
        seed = self.seed_generator.getrandbits(32)
        output_dtype = torch.float32 if keep_normalized else _get_matmul_dtype()
        summed, normalized = FusedAddNorm.apply(
            residual, update, gain, bias, norm, self.rate, seed, output_dtype
        )
        return normalized if keep_normalized else summed, normalized

    def linear(self, operand: Tensor, name: str) -> Tensor:
        """Apply the linear layer `name`. In a scan, its weight gradient is computed only once."""
        weight = self.weights[f"{name}.weight"]
        bias = self.weights.get(f"{name}.bias")
        if not self.steps or not weight.requires_grad:
            return linear(operand, weight, bias)
        if name not in self.prepared:
            deferred = DeferredWeightGradient()
            anchor = DeferredGradient.apply(deferred.collect_gradients, weight)
            self.prepared[name] = [anchor, weight.detach().to(_get_matmul_dtype()), deferred]
        output = ScanLinear.apply(operand, *self.prepared[name])
        return output if bias is None else output + bias

    def activate(self, inner: Tensor, activation: Activation, gated: bool) -> Tensor:
        """Return activation(inner), or if `gated` activation(left half) * right half."""
        width = inner.shape[1] // 2 if gated else inner.shape[1]
        if activation != "swish" or width % LANES:
            return super().activate(inner, activation, gated)
        return FusedSwish.apply(inner, width)

    def remember(
        self, projected: Tensor, attention: Attention, view: ReferenceView, layer: int
    ) -> None:
        """Store the keys and values of `layer` in `view`."""
        if attention.head_width % LANES == 0 and not attention.representations:
            view.cache[layer] = projected  # unsliced, because the gradient of a slice is a copy
        else:
            super().remember(projected, attention, view, layer)

    def attend(
        self, projected: Tensor, attention: Attention, view: ReferenceView, layer: int
    ) -> Tensor:
        """Return the attention output [rows, heads * head_dim] for the queries in `projected`."""
        has_kernel = attention.head_width % LANES == 0 and not attention.representations
        if not has_kernel or (attention.reported and view.need_weights):
            return super().attend(projected, attention, view, layer)
        memory = None if view.cache[layer] is projected else view.cache[layer]
        relative_bias = torch.zeros(0, 0)
        if attention.bias:
            max_distance = len(attention.bias.buckets) // 2
            padded_key_count = view.keys + LANES
            distances = np.arange(-padded_key_count, padded_key_count + 1)
            indices = distances.clip(-max_distance, max_distance) + max_distance
            buckets = view.upload_indices(attention.bias.buckets[indices])
            relative_bias = self.weights[attention.bias.table].index_select(0, buckets).T
        return FusedAttention.apply(projected, memory, relative_bias, attention, view.layout)

    def attend_additively(
        self, queries: Tensor, view: ReferenceView, name: str, report_weights: bool
    ) -> Tensor:
        """Return the additive attention output [rows, value width] for one step of a scan."""
        keys = view.cache[f"{name}.keys"]
        values = view.cache[f"{name}.values"]
        score_vector = self.weights[f"{name}.vector"]
        tensors = (keys, values, score_vector)
        if not self.steps or any(tensor.shape[-1] % LANES for tensor in tensors):
            return super().attend_additively(queries, view, name, report_weights)
        if name not in self.prepared:
            groups = view.groups[self.steps.first_rows].numpy()
            memory = AdditiveAttentionMemory(
                keys=to_array(keys),
                values=to_array(values),
                score_vector=to_array(score_vector),
                key_slots=view.layout.key_slots[groups],
                key_counts=view.layout.key_counts[groups],
            )
            gradients = [torch.zeros(tensor.shape) for tensor in tensors]
            anchor = DeferredGradient.apply(lambda: gradients, *tensors)
            self.prepared[name] = [anchor, memory, gradients]
        output, probabilities = ScanAdditiveAttention.apply(queries, *self.prepared[name])
        if report_weights and view.need_weights:
            view.reported.append((probabilities, self.steps.row_entries))
        return output

    def loss_gradient(
        self,
        head: OutputProjection,
        hidden: Tensor,
        targets: Tensor,
        token_weights: Tensor,
        objective: Objective,
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of token losses, and its gradient [rows, width] for `hidden`.

        The gradients of the output projection are added to its `.grad`. Rows are processed in
        blocks, so the logits of the whole batch are never in memory.
        """
        weight = self.weights[head.table]
        bias = self.weights[head.bias] if head.bias else None
        vocab_size, width = weight.shape
        pass_count = 2 if objective.r_drop else 1
        dtype = _get_matmul_dtype()
        padded_size = round_up(vocab_size, LANES)
        matrix = weight.detach().to(dtype)
        if dtype == torch.bfloat16 and padded_size > vocab_size:  # oneDNN needs dense logits
            matrix = functional.pad(matrix, (0, 0, 0, padded_size - vocab_size))
        padded_bias, grad_bias = np.zeros((2, padded_size), np.float32)
        padded_bias[vocab_size:] = -1e30
        if bias is not None:
            padded_bias[:vocab_size] = to_array(bias)

        states = (hidden.detach() * head.scale).to(dtype).view(pass_count, -1, width)
        grad_states = torch.empty_like(states)
        block_size = max(MIN_LOSS_BLOCK_ROWS, width) // pass_count
        logits_buffer = matrix.new_empty(pass_count * block_size, padded_size)
        logits_buffer[:, vocab_size:] = 0
        loss = 0.0
        for first_row in range(0, states.shape[1], block_size):
            rows = slice(first_row, first_row + block_size)
            block = states[:, rows].flatten(0, 1)
            padded_logits = logits_buffer[: len(block)]
            logits = multiply_matrices(block, matrix.T, output=padded_logits[:, : len(matrix)])
            loss += compute_cross_entropy(
                to_array(padded_logits).reshape(pass_count, -1, padded_size),
                padded_bias,
                vocab_size,
                targets[rows].numpy(),
                token_weights[rows].numpy(),
                float(objective.label_smoothing),
                float(objective.r_drop),
                grad_bias,
            )
            grad_logits = logits  # the kernel works in place
            grad_block = multiply_matrices(grad_logits, matrix)
            grad_states[:, rows] = grad_block.view(pass_count, -1, width)
            if weight.grad is not None and dtype == torch.float32:
                multiply_matrices(grad_logits.T, block, addend=weight.grad, output=weight.grad)
            elif weight.grad is not None:
                weight.grad += (grad_logits.T @ block)[:vocab_size]
        if bias is not None and bias.grad is not None:
            bias.grad += torch.from_numpy(grad_bias[:vocab_size])
        return torch.tensor(loss), grad_states.flatten(0, 1).mul_(head.scale).to(hidden.dtype)
