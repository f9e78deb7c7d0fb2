"""Low-rank adaptation (LoRA, Hu et al. 2021): a frozen matrix W is used as W + up @ down.

Both factors are named like linear layers, so every implementation of the training ops runs them.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

DOWN_SUFFIX = ".lora_down"  # [rank, in_features]
UP_SUFFIX = ".lora_up"  # [out_features, rank]


def get_factor_names(weight_name: str) -> tuple[str, str]:
    """Return the weight names of the down and the up factor of a linear layer's matrix."""
    layer_name = weight_name.removesuffix(".weight")
    return f"{layer_name}{DOWN_SUFFIX}.weight", f"{layer_name}{UP_SUFFIX}.weight"


def initialize_factors(matrices: Mapping[str, Tensor], rank: int, seed: int) -> dict[str, Tensor]:
    """Return the factors of each matrix, by name. Their product is zero.

    The rows of a down factor have a norm near 1. `rank` is limited to the matrix's smaller size.
    """
    generator = torch.Generator().manual_seed(seed % 2**63)
    factors = {}
    for name, matrix in sorted(matrices.items()):
        out_features, in_features = matrix.shape
        layer_rank = min(rank, out_features, in_features)
        down_name, up_name = get_factor_names(name)
        down = torch.randn(layer_rank, in_features, generator=generator)
        factors[down_name] = down / math.sqrt(in_features)
        factors[up_name] = torch.zeros(out_features, layer_rank)
    return factors


def compute_up_magnitudes(matrix: Tensor, rank: int) -> Tensor:
    """Return the magnitude [out_features, 1] of an up factor whose product is as large as `matrix`.

    The factor starts at zero, so this replaces its own magnitude in a relative learning rate.
    """
    return torch.linalg.vector_norm(matrix, dim=1, keepdim=True) / math.sqrt(rank)


def merge_factors(
    weights: Mapping[str, Tensor], matrix_names: Iterable[str], scale: float
) -> dict[str, Tensor]:
    """Return `weights` without the factors, and with W + scale * up @ down for each matrix W."""
    merged_weights = dict(weights)
    for name in matrix_names:
        down, up = map(merged_weights.pop, get_factor_names(name))
        merged_weights[name] = torch.addmm(weights[name], up, down, alpha=scale)
    return merged_weights


@cache
def add_lora_support[OpsClass: type](ops_class: OpsClass) -> OpsClass:
    """Return a subclass of a training ops class whose `linear` also applies a layer's factors."""

    def apply_linear(ops: Any, operand: Tensor, name: str) -> Tensor:
        apply_layer = super(subclass, ops).linear
        output = apply_layer(operand, name)
        if f"{name}{DOWN_SUFFIX}.weight" not in ops.weights:
            return output
        return output + apply_layer(apply_layer(operand, name + DOWN_SUFFIX), name + UP_SUFFIX)

    subclass: Any = type(f"Lora{ops_class.__name__}", (ops_class,), {"linear": apply_linear})
    return subclass
