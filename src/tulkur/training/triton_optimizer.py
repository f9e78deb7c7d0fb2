"""The optimizer as one CUDA graph, whose fused kernel reads and writes each weight once."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from tulkur.ops.triton.input_buffers import StaticInputBuffers
from tulkur.training.optimizer import ADAM_BETA_1, ADAM_BETA_2, ADAM_EPSILON, Optimizer
from tulkur.training.parameters import ParameterChunk

BLOCK_SIZE = constexpr(1024)
BETA_1 = constexpr(ADAM_BETA_1)
BETA_2 = constexpr(ADAM_BETA_2)
EPSILON = constexpr(ADAM_EPSILON)


@triton.jit(do_not_specialize=["column_count"])
def _update_kernel(
    weights: tensor,  # [count]
    ema_weights: tensor,  # [count]
    momentum: tensor,  # [count]
    variance: tensor,  # [count]
    inputs: tensor,  # [count]: the gradient for Adam, or the direction for Muon
    row_scales: tensor,  # [count / column_count], or None
    scalars: tensor,  # [4]: gradient scale, learning rate, bias correction, EMA weight
    count: int,
    column_count: int,
    step_scale: float,
    weight_decay: float,
    use_adam: constexpr,
) -> None:
    """Apply one AdamW or Muon step to a chunk, and update its EMA."""
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < count
    learning_rate = tl.load(scalars + 1)
    ema_weight = tl.load(scalars + 3)
    direction = tl.load(inputs + offsets, mask, 0.0).to(tl.float32)
    if use_adam:
        gradient = direction * tl.load(scalars)
        first_moment = BETA_1 * tl.load(momentum + offsets, mask, 0.0) + (1 - BETA_1) * gradient
        second_moment = (
            BETA_2 * tl.load(variance + offsets, mask, 0.0) + (1 - BETA_2) * gradient * gradient
        )
        tl.store(momentum + offsets, first_moment, mask)
        tl.store(variance + offsets, second_moment, mask)
        direction = tl.load(scalars + 2) * first_moment / (tl.sqrt(second_moment) + EPSILON)
    if row_scales is not None:
        direction *= tl.load(row_scales + offsets // column_count, mask, 0.0)
    new_weights = (
        tl.load(weights + offsets, mask, 0.0) * (1 - learning_rate * weight_decay)
        - learning_rate * step_scale * direction
    )
    old_ema = tl.load(ema_weights + offsets, mask, 0.0)
    tl.store(weights + offsets, new_weights, mask)
    tl.store(ema_weights + offsets, old_ema + ema_weight * (new_weights - old_ema), mask)


class TritonOptimizer(Optimizer):
    """`Optimizer` with a fused kernel. Every call must pass the same chunks and gradient tensor."""

    @cached_property
    def input_buffers(self) -> StaticInputBuffers:
        """The device buffer for the scalars that change between replays, and the graph."""
        return StaticInputBuffers(self.weights.device)

    def update(
        self,
        chunks: Sequence[ParameterChunk],
        gradients: Tensor,
        gradient_scale: float,
        learning_rate: float,
        update: int,
    ) -> None:
        """Upload this update's scalars, and replay the graph."""
        bias_correction = self._compute_bias_correction()
        values = [gradient_scale, learning_rate, bias_correction, self._compute_ema_weight(update)]
        scalars = self.input_buffers.upload("", np.array(values, np.float32))
        launch_kernels = partial(self._launch_kernels, chunks, gradients, scalars)
        self.input_buffers.graph_cache.run("update", launch_kernels)

    def release_memory(self) -> None:
        """Drop the graph, which would keep the memory pool of all graphs allocated."""
        self.input_buffers.graph_cache.clear()

    def _launch_kernels(
        self, chunks: Sequence[ParameterChunk], gradients: Tensor, scalars: Tensor
    ) -> None:
        for chunk in chunks:
            inputs = chunk.view(gradients)
            step_scale = 1.0
            if self._uses_muon(chunk):
                gradient_scale = scalars[0]
                inputs, step_scale = self._compute_muon_direction(
                    chunk, inputs.mul_(gradient_scale)
                )
            *_, column_count = chunk.shape
            grid = (triton.cdiv(inputs.numel(), BLOCK_SIZE.value),)
            _update_kernel[grid](
                *self._get_state_views(chunk),
                inputs.contiguous(),
                self.row_scales.get(chunk.span.start),
                scalars,
                inputs.numel(),
                column_count,
                step_scale,
                float(self._get_weight_decay(chunk)),
                not self._uses_muon(chunk),
            )
