"""From hidden states to sentence vectors: pooling, projections and normalization."""

import math
from collections.abc import Callable

import numpy as np

from tulkur.checkpoints.encoder_model import EncoderModel, PoolingMode, Projection
from tulkur.ops.interface import Floats

MIN_NORM = 1e-12
_erf = np.vectorize(math.erf, otypes=[np.float32])
_ACTIVATIONS: dict[Projection, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}


def pool_states(states: Floats, mode: PoolingMode, first_row: int) -> Floats:
    """Pool the rows from `first_row` on of one sequence's `states` [tokens, width] to [width]."""
    rows = states[first_row:]
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.max(axis=0)
        case "mean":
            return rows.mean(axis=0)
        case "mean_sqrt_len_tokens":
            return rows.sum(axis=0) / np.float32(math.sqrt(len(rows)))
        case "weightedmean":
            weights = np.arange(first_row + 1, len(states) + 1, dtype=np.float32)
            return np.average(rows, axis=0, weights=weights)


def project_vectors(vectors: Floats, model: EncoderModel) -> Floats:
    """Apply the model's Dense and Normalize modules to the pooled `vectors` [texts, width]."""
    for index, projection in enumerate(model.embedding.projections):
        if projection == "Normalize":
            vectors = normalize_rows(vectors)
            continue
        # Unlike BLAS, einsum starts no threads, and sums a row in one order for any batch size.
        vectors = np.einsum("ti,oi->to", vectors, model.projection_weights[f"{index}.weight"])
        vectors = _ACTIVATIONS[projection](vectors + model.projection_weights[f"{index}.bias"])
    return vectors


def normalize_rows(vectors: Floats) -> Floats:
    """Scale each row of `vectors` to unit length. A zero row stays zero."""
    norms: Floats = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / norms.clip(min=MIN_NORM)
