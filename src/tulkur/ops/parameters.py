"""Weight roles, which determine a weight's initialization, data type and optimizer."""

from dataclasses import dataclass
from typing import Literal, get_args

Shape = tuple[int, ...]
Role = Literal[
    "embedding",  # a lookup table or the output projection
    "linear",  # the matrix [out_features, in_features] of a linear layer
    "residual_linear",  # a linear layer whose output is added to the residual stream
    "bias",
    "norm_weight",
    "norm_bias",
    "vector",  # any other one-dimensional weight
]
LINEAR_ROLES: tuple[Role, ...] = ("linear", "residual_linear")
BIAS_ROLES: tuple[Role, ...] = ("bias", "norm_bias")
NORM_ROLES: tuple[Role, ...] = ("norm_weight", "norm_bias")
VECTOR_ROLES: tuple[Role, ...] = ("bias", "norm_weight", "norm_bias", "vector")

# The first suffix that matches applies.
_ROLES_BY_SUFFIX: dict[str, Role] = {
    "norm.bias": "norm_bias",
    "bias": "bias",
    "norm.weight": "norm_weight",
    ".down.weight": "residual_linear",
    "attention.out.weight": "residual_linear",
    ".weight": "linear",
    "vector": "vector",
}


@dataclass(frozen=True)
class ParameterSpec:
    """The shape and the role of one weight."""

    shape: Shape
    role: Role

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise ValueError(f"unknown role {self.role!r}; expected one of {get_args(Role)}")


def infer_role(name: str) -> Role:
    """Return the role that the name of a weight implies, for a weight that declares none."""
    for suffix, role in _ROLES_BY_SUFFIX.items():
        if name.endswith(suffix):
            return role
    return "embedding"
