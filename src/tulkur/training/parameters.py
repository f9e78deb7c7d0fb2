"""All trainable weights in one flat tensor, so that reducing or saving them is one operation."""

import math
from collections.abc import Sequence
from enum import IntEnum
from fnmatch import fnmatch
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.networks.base import NetworkConfig
from tulkur.ops.interface import Floats
from tulkur.ops.parameters import LINEAR_ROLES
from tulkur.training.lora import (
    compute_up_magnitudes,
    get_factor_names,
    initialize_factors,
    merge_factors,
)

CPU_CHUNK_SIZE = 1 << 17  # values; an optimizer update keeps this many in one core's cache
GPU_CHUNK_SIZE = 1 << 26


class ParameterGroup(IntEnum):
    """How the optimizer treats a weight. The order is that of the flat tensors in checkpoints."""

    LINEAR = 0  # the matrix of a linear layer: Muon or Adam, with weight decay
    EMBEDDING = 1  # a table of tokens or positions: Adam, with weight decay
    VECTOR = 2  # a gain or a bias: Adam, without weight decay


class ParameterChunk(NamedTuple):
    """A range of the flat tensor that the optimizer updates at once."""

    span: slice
    shape: tuple[int, int, int]  # [matrices, rows, columns]
    group: ParameterGroup

    def view(self, flat_tensor: Tensor) -> Tensor:
        """Return this chunk of `flat_tensor`, as a view with `shape`."""
        return flat_tensor[self.span].view(self.shape)


def find_frozen_names(config: NetworkConfig, patterns: Sequence[str]) -> set[str]:
    """Return the names of the weights that match the values of `freeze`.

    Raises:
        TulkurError: If a pattern matches no weight, or if every weight is frozen.
    """
    names = list(config.get_shapes())
    frozen_names = set()
    for pattern in patterns:
        if pattern == "embeddings":
            matches = list(config.tables)
        else:
            matches = [
                name for name in names if fnmatch(name, pattern) or name.startswith(f"{pattern}.")
            ]
        if not matches:
            raise TulkurError(
                f"--freeze {pattern} matches no weight. Use encoder, decoder, embeddings, "
                "or a pattern such as 'decoder.*.feed_forward.*'."
            )
        frozen_names.update(matches)
    if len(frozen_names) == len(names):
        raise TulkurError("--freeze leaves nothing to train")
    return frozen_names


def get_parameter_groups(config: NetworkConfig) -> dict[str, ParameterGroup]:
    """Return the optimizer's group for each weight name."""
    groups = {}
    for name, spec in config.get_parameter_specs().items():
        if len(spec.shape) == 1:
            groups[name] = ParameterGroup.VECTOR
        elif spec.role in LINEAR_ROLES:
            groups[name] = ParameterGroup.LINEAR
        else:
            groups[name] = ParameterGroup.EMBEDDING
    return groups


def find_adapted_names(config: NetworkConfig, freeze_patterns: Sequence[str]) -> list[str]:
    """Return the names of the matrices that get LoRA factors. Raise `TulkurError` if none does."""
    frozen_names = find_frozen_names(config, freeze_patterns)
    names = [
        name
        for name, group in get_parameter_groups(config).items()
        if group is ParameterGroup.LINEAR and name not in frozen_names
    ]
    if not names:
        raise TulkurError(
            f"--freeze {' '.join(freeze_patterns)} leaves no linear layer for --lora-rank to train"
        )
    return names


class FlatParameters:
    """A model's weights on `device`: the trainable ones in `values`, the rest in `frozen_weights`.

    `values` is ordered by group, shape and name, so that matrices of one shape form a batch. With a
    `lora_rank`, it holds only the LoRA factors of the linear layers that no pattern freezes.
    `interpolation` is the fraction of the change from `model` that `export_weights` keeps.
    """

    def __init__(
        self,
        model: Model,
        freeze_patterns: Sequence[str],
        device: torch.device,
        lora_rank: int = 0,
        seed: int = 0,
        interpolation: float = 1.0,
    ) -> None:
        weights = {name: torch.from_numpy(weight) for name, weight in model.weights.items()}
        frozen_names = find_frozen_names(model.config, freeze_patterns)
        groups = get_parameter_groups(model.config)
        self.adapted_names: list[str] = []  # the matrices that have LoRA factors
        if lora_rank:
            self.adapted_names = find_adapted_names(model.config, freeze_patterns)
            matrices = {name: weights[name] for name in self.adapted_names}
            factors = initialize_factors(matrices, lora_rank, seed)
            frozen_names = set(weights)
            weights |= factors
            groups |= dict.fromkeys(factors, ParameterGroup.LINEAR)

        def get_group_and_shape(name: str) -> tuple[ParameterGroup, tuple[int, ...]]:
            return groups[name], tuple(weights[name].shape)

        trainable_names = sorted(sorted(weights.keys() - frozen_names), key=get_group_and_shape)
        self.shapes = {name: tuple(weights[name].shape) for name in trainable_names}
        self.frozen_weights = {name: weights[name].to(device) for name in frozen_names}
        self.values = torch.cat([weights[name].flatten() for name in trainable_names]).to(device)
        self.interpolation = interpolation
        needs_initial_values = interpolation < 1 and not lora_rank
        self.initial_values = self.values.to("cpu", copy=True) if needs_initial_values else None
        self.chunks: list[ParameterChunk] = []
        chunk_size = CPU_CHUNK_SIZE if device.type == "cpu" else GPU_CHUNK_SIZE
        for (group, shape), names in groupby(trainable_names, get_group_and_shape):
            self._append_chunks(group, shape, len(list(names)), chunk_size)

    def _append_chunks(
        self, group: ParameterGroup, shape: tuple[int, ...], weight_count: int, chunk_size: int
    ) -> None:
        """Cover the next `weight_count` weights with chunks of about `chunk_size` values."""
        # Only Muon needs complete matrices. Other weights can be split between any two rows.
        row_count, column_count = shape if group is ParameterGroup.LINEAR else (1, shape[-1])
        matrix_size = row_count * column_count
        matrix_count = weight_count * math.prod(shape) // matrix_size
        matrices_per_chunk = max(1, chunk_size // matrix_size)
        start = self.chunks[-1].span.stop if self.chunks else 0
        for first_matrix in range(0, matrix_count, matrices_per_chunk):
            count = min(matrices_per_chunk, matrix_count - first_matrix)
            end = start + count * matrix_size
            chunk_shape = (count, row_count, column_count)
            self.chunks.append(ParameterChunk(slice(start, end), chunk_shape, group))
            start = end

    def unflatten(self, flat_tensor: Tensor) -> dict[str, Tensor]:
        """Return a view of `flat_tensor` for each trainable weight, by name and with its shape."""
        parts = flat_tensor.split([math.prod(shape) for shape in self.shapes.values()])
        return {
            name: part.view(shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def compute_row_magnitudes(self) -> dict[int, Tensor]:
        """Return the RMS [matrices, rows, 1] of each chunk's rows, by the chunk's offset."""
        values = self.values.clone() if self.adapted_names else self.values
        weights = self.unflatten(values)
        for name in self.adapted_names:
            _, up_name = get_factor_names(name)
            up = weights[up_name]
            up.copy_(compute_up_magnitudes(self.frozen_weights[name], rank=up.shape[1]))
        return {
            chunk.span.start: chunk.view(values).square().mean(2, keepdim=True).sqrt()
            for chunk in self.chunks
        }

    def export_weights(self, flat_weights: Tensor) -> dict[str, Floats]:
        """Return `flat_weights` and the frozen weights as NumPy arrays, with LoRA merged."""
        flat_weights = flat_weights.cpu()
        if self.initial_values is not None:
            flat_weights = self.initial_values.lerp(flat_weights, self.interpolation)
        weights = self.unflatten(flat_weights)
        weights |= {name: weight.cpu() for name, weight in self.frozen_weights.items()}
        weights = merge_factors(weights, self.adapted_names, self.interpolation)
        return {name: weight.numpy() for name, weight in weights.items()}
