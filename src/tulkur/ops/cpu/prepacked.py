"""Weights that were packed before their model was loaded, as the disk cache provides them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tulkur.ops.interface import Floats


@dataclass(frozen=True)
class Int8Tensors:
    """The content of an `Int8Weights`."""

    packed: dict[str, Any]  # arrays, or dataclasses of arrays and scalars
    float_weights: dict[str, Floats]  # embeddings, norms and biases
    out_features: dict[str, int]  # for every weight of the model


class PrepackedWeights(Mapping[str, Floats]):
    """A model's float weights, which are loaded only if a value is accessed.

    The int8 backend accesses none: it uses `tensors`.
    """

    def __init__(self, tensors: Int8Tensors, load_weights: Callable[[], dict[str, Floats]]) -> None:
        self.tensors = tensors
        self._load_weights = load_weights

    @cached_property
    def _float_weights(self) -> dict[str, Floats]:
        return self._load_weights()

    def __getitem__(self, name: str) -> Floats:
        return self._float_weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors.out_features)

    def __len__(self) -> int:
        return len(self.tensors.out_features)
