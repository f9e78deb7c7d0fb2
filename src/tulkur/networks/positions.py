"""Position encodings for the Transformer: sinusoids and T5's relative position buckets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, override

import numpy as np

from tulkur.ops.interface import Embedding, Floats, Ints

EXPORTED_POSITIONS = 1024


class PositionConfig(Protocol):
    """The fields of a Transformer's config that determine its absolute position embeddings."""

    @property
    def width(self) -> int: ...

    @property
    def positions(self) -> str: ...

    @property
    def first_position(self) -> int: ...


@dataclass(frozen=True)
class OffsetEmbedding(Embedding):
    """An embedding whose sinusoids start at `first_position`, as in fairseq."""

    first_position: int = 0

    @override
    def compute_sinusoids(self, position_count: int) -> Floats:
        sinusoids = super().compute_sinusoids(self.first_position + position_count)
        return sinusoids[self.first_position :]


def sinusoid_frequencies(width: int, marian: bool) -> Floats:
    """Return the frequencies [width / 2] of sinusoidal position embeddings.

    With `marian`, the last one is 1/10000. Hugging Face and CTranslate2 stop one step before it.
    """
    frequency_count = width // 2
    step_count = frequency_count - 1 if marian else frequency_count
    return (10000.0 ** (-np.arange(frequency_count) / step_count)).astype(np.float32)


def build_position_table(
    config: PositionConfig, weights: Mapping[str, Floats], stack: str
) -> Floats:
    """Return the position embeddings [positions, width] of `stack`, for export as a matrix."""
    if config.positions == "learned":
        return weights[f"{stack}.positions"]
    frequencies = sinusoid_frequencies(config.width, config.positions.endswith("marian"))
    embedding = OffsetEmbedding("", frequencies=frequencies, first_position=config.first_position)
    return embedding.compute_sinusoids(EXPORTED_POSITIONS)


def compute_relative_buckets(bucket_count: int, max_distance: int, bidirectional: bool) -> Ints:
    """Return T5's bucket [2 * max_distance + 1] for each offset (Raffel et al. 2020).

    An offset is the key position minus the query position, from -max_distance to max_distance.
    Small offsets have one bucket each. Larger ones share buckets that widen logarithmically.
    """
    offsets = np.arange(-max_distance, max_distance + 1)
    if bidirectional:
        bucket_count //= 2
        first_buckets = np.where(offsets > 0, bucket_count, 0)
        distances = np.abs(offsets)
    else:
        first_buckets = np.zeros_like(offsets)
        distances = np.maximum(-offsets, 0)
    exact_count = bucket_count // 2
    log_distances = np.log(np.maximum(distances, exact_count) / exact_count)
    fractions = log_distances / np.log(max_distance / exact_count)
    # The epsilon keeps an offset on a bucket boundary from rounding down to the previous bucket.
    log_buckets = exact_count + (fractions * (bucket_count - exact_count) + 1e-9).astype(int)
    log_buckets = np.minimum(log_buckets, bucket_count - 1)
    buckets = np.where(distances < exact_count, distances, log_buckets)
    return (first_buckets + buckets).astype(np.int32)
