"""Inputs with several sources or factors, encoded as one list of ids.

A stream is the token ids of one source, or the ids of one of its factors. An input lists each
source's tokens and then its factors, with `STREAM_SEPARATOR` between streams, so that batching and
search can treat it as one sequence.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tulkur.networks.base import NetworkConfig
from tulkur.ops.interface import Ints, Tokens, compute_packed_positions

STREAM_SEPARATOR = -2


class SourceBatch(NamedTuple):
    """One source of a batch of inputs, packed without padding."""

    tokens: Tokens
    counts: Ints  # [inputs]: the number of tokens in each


def join_streams(streams: Sequence[Sequence[int]]) -> list[int]:
    """Concatenate `streams`, with `STREAM_SEPARATOR` between them."""
    return [token for stream in streams for token in (STREAM_SEPARATOR, *stream)][1:]


def split_streams(ids: Any) -> list[Ints]:
    """Split the list or array `ids` at each `STREAM_SEPARATOR`."""
    ids = np.asarray(ids, np.int32)
    (separator_indices,) = (ids == STREAM_SEPARATOR).nonzero()
    if not len(separator_indices):
        return [ids]
    first_stream, *other_streams = np.split(ids, separator_indices)
    return [first_stream, *(stream[1:] for stream in other_streams)]


def pack_sources(inputs: Sequence[Any], config: NetworkConfig) -> list[SourceBatch]:
    """Return a `SourceBatch` for each source, from inputs in the form of `join_streams`."""
    streams: list[Sequence[Any]] = [inputs]  # indexed by stream, then by input
    if config.input_stream_count > 1:
        streams = list(zip(*map(split_streams, inputs), strict=True))
    streams_per_source = config.input_stream_count // config.sources
    batches = []
    for start in range(0, config.input_stream_count, streams_per_source):
        source_streams = streams[start : start + streams_per_source]
        token_counts = np.array([len(ids) for ids in source_streams[0]], np.int32)
        packed_ids = np.stack([_concatenate_ids(stream) for stream in source_streams])
        positions = compute_packed_positions(token_counts)
        tokens = Tokens(packed_ids[0], positions, factors=packed_ids[1:])
        batches.append(SourceBatch(tokens, token_counts))
    return batches


def _concatenate_ids(sequences: Sequence[Any]) -> Ints:
    if isinstance(sequences[0], np.ndarray):
        return np.concatenate(sequences, dtype=np.int32)
    return np.fromiter(chain(*sequences), np.int32)
