"""Random initialization of the weights of a new network."""

import numpy as np

from tulkur.networks.base import NetworkConfig
from tulkur.ops.interface import Floats
from tulkur.ops.parameters import BIAS_ROLES


def initialize_weights(config: NetworkConfig, seed: int) -> dict[str, Floats]:
    """Return float32 weights by name.

    Biases are 0 and normalization weights are 1. The others are drawn from a normal distribution
    with a standard deviation of gain / sqrt(in_features).
    """
    generator = np.random.default_rng(seed)
    weights = {}
    for name, spec in config.get_parameter_specs().items():
        if spec.role in BIAS_ROLES:
            weights[name] = np.zeros(spec.shape, np.float32)
        elif spec.role == "norm_weight":
            weights[name] = np.ones(spec.shape, np.float32)
        else:
            gain = 1.0 if name in config.tables else config.INITIAL_GAIN
            deviation = gain * spec.shape[-1] ** -0.5
            weights[name] = generator.standard_normal(spec.shape, np.float32) * deviation
    return weights
