"""Muon for linear layers and AdamW for other weights, with an EMA of the weights.

`torch.optim` is not used because the flat buffers make multi-threaded updates reproducible.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tulkur.ops.cpu.training_gemm import can_orthogonalize, orthogonalize_in_place
from tulkur.training.hyperparameters import Hyperparameters
from tulkur.training.parameters import FlatParameters, ParameterChunk, ParameterGroup
from tulkur.training.settings import OptimizerSettings

ADAM_BETA_1 = 0.9
ADAM_BETA_2 = 0.98
ADAM_EPSILON = 1e-9
MUON_MOMENTUM = 0.95
MUON_UPDATE_RMS = 0.2  # that of a typical Adam update, so that both use one learning rate
NEWTON_SCHULZ_COEFFICIENTS = [(3.4445, -4.7750, 2.0315)] * 5  # one triple per iteration
MIN_ROW_RMS = 0.01

# Checkpoint keys. The flat tensors have the layout of `FlatParameters.values`.
EMA_KEY = "smoothed"
FLAT_STATE_KEYS = ("weights", EMA_KEY, "momentum", "variance")
MOMENT_STATE_KEYS = ("momentum", "variance", "steps")


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of [matrices, rows, columns] near 1 (Jordan et al. 2024).

    The Newton-Schulz iteration runs in `dtype`, which the result also has.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    x = x.to(dtype, memory_format=torch.contiguous_format)
    if can_orthogonalize(x):
        x = x.contiguous()
        orthogonalize_in_place(x, NEWTON_SCHULZ_COEFFICIENTS)
    else:
        for a, b, c in NEWTON_SCHULZ_COEFFICIENTS:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def compute_learning_rate(
    hyperparameters: Hyperparameters, schedule: str, update: int, budget_fraction: float
) -> float:
    """Return the rate for `update`, counted from 1, when `budget_fraction` of the run is over."""
    warmup_updates = max(1, hyperparameters.warmup)
    decay_factors = {
        "linear": 1 - budget_fraction,
        "inverse-sqrt": math.sqrt(warmup_updates / update),
        "constant": 1.0,
    }
    factor = max(0.0, min(update / warmup_updates, decay_factors[schedule]))
    return hyperparameters.learning_rate * factor


class Optimizer:
    """Updates flat parameters chunk by chunk, so that threads can update disjoint chunks.

    Args:
        dtype: The data type of Muon's matrix multiplications.
        prior_penalty: The weight of the squared distance from the initial weights in the loss.
        use_relative_steps: Scale each row's step by the RMS of its initial weights. Pretrained
            models differ by a factor of 1,000 in that magnitude, T5 most of all.
    """

    def __init__(
        self,
        parameters: FlatParameters,
        hyperparameters: Hyperparameters,
        settings: OptimizerSettings,
        dtype: torch.dtype,
        *,
        prior_penalty: float,
        use_relative_steps: bool,
    ) -> None:
        self.weights = parameters.values
        self.hyperparameters = hyperparameters
        self.settings = settings
        self.dtype = dtype
        self.prior_penalty = prior_penalty
        self.state = {
            "weights": self.weights,
            EMA_KEY: self.weights.clone(),
            "momentum": torch.zeros_like(self.weights),
            "variance": torch.zeros_like(self.weights),
            "steps": torch.zeros((), dtype=torch.int64),
        }
        self.prior_weights = self.weights.clone() if prior_penalty else None
        self.row_scales: dict[int, Tensor] = {}  # [matrices, rows, 1], by the chunk's offset
        if use_relative_steps:
            for offset, row_rms in parameters.compute_row_magnitudes().items():
                self.row_scales[offset] = row_rms.clamp(min=MIN_ROW_RMS)

    def add_prior_penalty_gradient(self, chunk: ParameterChunk, gradients: Tensor) -> None:
        """Add the gradient of the prior penalty to one chunk of the flat `gradients`."""
        if self.prior_weights is not None:
            difference = chunk.view(self.weights) - chunk.view(self.prior_weights)
            chunk.view(gradients).add_(difference, alpha=2 * self.prior_penalty)

    def compute_clip_scale(self, gradient_norm: float) -> float:
        """Return the factor that clips gradients with `gradient_norm` to `clip_norm`."""
        max_norm = self.settings.clip_norm
        return max_norm / max(gradient_norm, max_norm) if max_norm else 1.0

    def update(
        self,
        chunks: Sequence[ParameterChunk],
        gradients: Tensor,
        gradient_scale: float,
        learning_rate: float,
        update: int,
    ) -> None:
        """Update the weights, moments and EMA in `chunks`. This overwrites the flat `gradients`.

        The caller increments `state["steps"]` first. Unlike that count, `update` includes skipped
        updates and restarts at 1 when a run continues another run's optimizer state.
        """
        bias_correction = self._compute_bias_correction()
        ema_weight = self._compute_ema_weight(update)
        for chunk in chunks:
            weights, ema_weights, momentum, variance = self._get_state_views(chunk)
            gradient = chunk.view(gradients).mul_(gradient_scale)
            if self._uses_muon(chunk):
                direction, step_scale = self._compute_muon_direction(chunk, gradient)
            else:
                momentum.lerp_(gradient, 1 - ADAM_BETA_1)
                variance.mul_(ADAM_BETA_2).addcmul_(gradient, gradient, value=1 - ADAM_BETA_2)
                denominator = torch.sqrt(variance, out=gradient).add_(ADAM_EPSILON)
                direction = torch.div(momentum, denominator, out=gradient)
                step_scale = bias_correction
            if self.row_scales:
                direction = direction * self.row_scales[chunk.span.start]
            weight_decay = self._get_weight_decay(chunk)
            if weight_decay:
                weights.mul_(1 - learning_rate * weight_decay)
            weights.add_(direction, alpha=-learning_rate * step_scale)
            ema_weights.lerp_(weights, ema_weight)

    def release_memory(self) -> None:
        """Free cached device memory after an out-of-memory error. This class caches none."""

    def _get_state_views(self, chunk: ParameterChunk) -> list[Tensor]:
        return [chunk.view(self.state[key]) for key in FLAT_STATE_KEYS]

    def _uses_muon(self, chunk: ParameterChunk) -> bool:
        return self.hyperparameters.optimizer == "muon" and chunk.group is ParameterGroup.LINEAR

    def _get_weight_decay(self, chunk: ParameterChunk) -> float:
        return 0.0 if chunk.group is ParameterGroup.VECTOR else self.hyperparameters.weight_decay

    def _compute_bias_correction(self) -> float:
        step_count = int(self.state["steps"])
        return math.sqrt(1 - ADAM_BETA_2**step_count) / (1 - ADAM_BETA_1**step_count)

    def _compute_ema_weight(self, update: int) -> float:
        """Return 1 minus the EMA decay. It starts at 1, so the initial weights do not persist."""
        return max(self.settings.exponential_smoothing, 9 / (update + 8))

    def _compute_muon_direction(
        self, chunk: ParameterChunk, gradient: Tensor
    ) -> tuple[Tensor, float]:
        """Update the momentum. Return the orthogonalized Nesterov direction and its scale."""
        momentum = chunk.view(self.state["momentum"]).lerp_(gradient, 1 - MUON_MOMENTUM)
        direction = orthogonalize(gradient.lerp_(momentum, MUON_MOMENTUM), self.dtype)
        _, row_count, column_count = chunk.shape
        return direction, MUON_UPDATE_RMS * math.sqrt(max(row_count, column_count))
