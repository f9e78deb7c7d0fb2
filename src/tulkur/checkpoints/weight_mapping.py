"""Converting weights between another toolkit's names and ours, with every tensor accounted for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tulkur.ops.interface import Floats
from tulkur.ops.parameters import VECTOR_ROLES, infer_role


class WeightMapping(NamedTuple):
    """One weight as the concatenation of external tensors along the output dimension."""

    name: str
    external_names: Sequence[str]
    transposed: bool = False  # external matrices are [inputs, outputs], and vectors [1, outputs]
    output_sizes: Sequence[int] = ()  # of the external tensors, if they differ


def map_modules(
    prefix: str, modules: Mapping[str, list[str]], bias: bool
) -> Iterator[WeightMapping]:
    """Yield the mappings of PyTorch modules' `.weight` and, if `bias` is true, `.bias`."""
    for name, external_modules in modules.items():
        for parameter in ("weight", "bias") if bias else ("weight",):
            external_names = [f"{module}.{parameter}" for module in external_modules]
            yield WeightMapping(f"{prefix}.{name}.{parameter}", external_names)


class WeightConverter:
    """Consumes `external_weights`, so that a model is never in memory twice."""

    def __init__(self, external_weights: dict[str, np.ndarray]) -> None:
        self.external_weights = external_weights
        self.weights: dict[str, Floats] = {}

    def take(self, name: str) -> Floats:
        """Remove an external tensor, and return it in float32."""
        if name not in self.external_weights:
            raise ValueError(f"the weight {name} is missing")
        tensor = self.external_weights.pop(name)
        if tensor.dtype.kind != "f":
            raise ValueError(
                f"the weight {name} is quantized ({tensor.dtype}); use the floating-point model"
            )
        return tensor.astype(np.float32, copy=False)

    def convert(self, mappings: Iterable[WeightMapping]) -> None:
        """Move the external tensors of each mapping into `weights`."""
        for mapping in mappings:
            parts = [self.take(name) for name in mapping.external_names]
            if mapping.transposed:
                is_vector = infer_role(mapping.name) in VECTOR_ROLES
                parts = [part.ravel() if is_vector else part.T for part in parts]
            if len({part.shape[1:] for part in parts}) > 1:
                shapes = dict(zip(mapping.external_names, map(np.shape, parts), strict=True))
                raise ValueError(f"the shapes of these weights do not agree: {shapes}")
            weight = np.concatenate(parts) if len(parts) > 1 else parts[0]
            self.weights[mapping.name] = np.ascontiguousarray(weight)

    def finish(self) -> dict[str, Floats]:
        """Return the converted weights. An unused tensor means that the network differs."""
        if unused_names := sorted(self.external_weights):
            raise ValueError(
                f"the network that its config describes does not use {len(unused_names)} of its "
                f"weights, such as {unused_names[0]}"
            )
        return self.weights


def export_weights(
    weights: Mapping[str, Floats], mappings: Iterable[WeightMapping]
) -> dict[str, Floats]:
    """Return `weights` under their external names. A bias that our network lacks is zero."""
    external_weights = {}
    for name, external_names, transposed, output_sizes in mappings:
        weight = weights.get(name)
        if weight is None:
            weight = np.zeros(len(weights[name.replace(".bias", ".weight")]), np.float32)
        sections = np.cumsum(output_sizes)[:-1] if output_sizes else len(external_names)
        for external_name, part in zip(external_names, np.split(weight, sections), strict=True):
            if transposed:
                part = part[:, None] if infer_role(name) == "vector" else np.atleast_2d(part.T)
            external_weights[external_name] = np.ascontiguousarray(part)
    return external_weights
