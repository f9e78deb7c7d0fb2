"""Static device buffers for the inputs of a pass, so that a CUDA graph can replay it."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tulkur.ops.interface import AttentionMetadata, Ints, Tokens, compute_offsets
from tulkur.ops.reference.cache_view import (
    Cache,
    DeviceAttentionMetadata,
    ReferenceView,
    ScanSchedule,
    flatten_metadata,
)
from tulkur.ops.triton.cuda_graphs import CudaGraphCache

ALIGNMENT = 4  # in elements; Triton recompiles a kernel for a pointer with another alignment
MIN_BUFFER_SIZE = 1 << 16
MIN_POSITION_COUNT = 1024
SEGMENTS_PER_METADATA = 4  # the fields of `DeviceAttentionMetadata` except `key_slots`

Dimension = Literal["queries", "keys"]


def round_up_to_bucket(size: int) -> int:
    """Round `size` up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    power_of_two = 1 << max(0, size - 1).bit_length()
    three_quarters = power_of_two * 3 // 4
    return three_quarters if size <= three_quarters else power_of_two


def get_position_count(tokens: Tokens) -> int:
    """Return the bucketed number of position embeddings that covers `tokens`."""
    return round_up_to_bucket(max(MIN_POSITION_COUNT, int(tokens.positions.max()) + 1))


def _pad_last_axis(array: Ints, size: int, value: int = 0) -> Ints:
    padded = np.full((*array.shape[:-1], size), value, np.int32)
    padded[..., : array.shape[-1]] = array
    return padded


def pad_inputs(
    tokens: Tokens, metadata: Sequence[AttentionMetadata], scratch_slots: Sequence[int]
) -> tuple[Tokens, list[AttentionMetadata]]:
    """Pad the rows and the groups to bucket sizes, so that few graphs cover all passes.

    The added groups are empty. The added rows belong to no group, and are written to each cache's
    slot in `scratch_slots`, which is never read.
    """
    row_count = len(tokens.ids)
    padded_row_count = round_up_to_bucket(row_count)
    padded_metadata = []
    for entry, scratch_slot in zip(metadata, scratch_slots, strict=False):
        group_count = round_up_to_bucket(len(entry.key_counts))
        key_slots = entry.key_slots[:, : entry.key_counts.max()]
        padded_metadata.append(
            AttentionMetadata(
                query_starts=_pad_last_axis(entry.query_starts, group_count + 1, row_count),
                key_slots=_pad_last_axis(key_slots.T, group_count).T,
                key_counts=_pad_last_axis(entry.key_counts, group_count),
                new_slots=_pad_last_axis(entry.new_slots, padded_row_count, scratch_slot),
            )
        )
    padded_tokens = Tokens(*(_pad_last_axis(field, padded_row_count) for field in tokens))
    return padded_tokens, padded_metadata


class StaticInputBuffers:
    """Device buffers in which the address of each input depends only on the shape of the pass.

    `rows`, `get_device_metadata` and `extra` return views of the values that `set` uploaded last.
    A replayed graph therefore reads the new values.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graph_cache = CudaGraphCache(device)
        self.buffers: dict[str, Tensor] = {}
        self.constants: dict[Hashable, Tensor] = {}
        # The padded sizes that an op has read on the host. They are part of the graph key.
        self._used_dimensions: set[tuple[int, Dimension]] = set()

    def get_buffer(self, name: str, size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """Return the buffer `name`, with at least `size` elements.

        Graphs hold addresses, so a new allocation discards all of them.
        """
        if name not in self.buffers or len(self.buffers[name]) < size:
            self.graph_cache.clear()
            capacity = max(MIN_BUFFER_SIZE, 2 * size)
            self.buffers[name] = torch.zeros(capacity, dtype=dtype, device=self.device)
        return self.buffers[name]

    def upload(self, name: str, values: np.ndarray) -> Tensor:
        """Copy the flattened `values` to the start of the buffer `name`, and return the buffer."""
        source = torch.from_numpy(values).flatten()
        buffer = self.get_buffer(name, len(source), source.dtype)
        buffer[: len(source)].copy_(source, non_blocking=True)
        return buffer

    def get_constant(self, key: Hashable, make_array: Callable[[], np.ndarray]) -> Tensor:
        """Return the device tensor for `key`, uploading `make_array()` on the first call."""
        if key not in self.constants:
            self.constants[key] = torch.from_numpy(make_array()).to(self.device)
        return self.constants[key]

    def set(
        self,
        tokens: Sequence[Tokens],
        metadata: Sequence[AttentionMetadata],
        extras: Sequence[np.ndarray] = (),
    ) -> None:
        """Upload the inputs of a pass. The elements of `extras` must have four bytes.

        The key slot tables go to a second buffer, because their sizes are not part of the shape.
        """
        self.tokens = tokens
        self.layouts = metadata
        segments = [
            np.concatenate([ids, positions, *factors]) for ids, positions, factors in tokens
        ]
        slot_tables = []
        table_offset = 0
        for entry in metadata:
            *fixed_size_fields, slot_table = flatten_metadata(entry, table_offset)
            segments += fixed_size_fields
            slot_tables.append(slot_table)
            table_offset += len(slot_table)
        segments += [extra.view(np.int32) for extra in extras]
        self._segment_sizes = tuple(map(len, segments))
        aligned_sizes = [size + -size % ALIGNMENT for size in self._segment_sizes]
        self._segment_starts = compute_offsets(aligned_sizes).tolist()
        packed = np.zeros(self._segment_starts[-1], np.int32)
        for segment, start in zip(segments, self._segment_starts, strict=False):
            packed[start : start + len(segment)] = segment
        self.upload("segments", packed)
        self.upload("slot_tables", np.concatenate(slot_tables, dtype=np.int32))

    def get_shape_key(self) -> Hashable:
        """Return a key that is equal for passes that launch the same kernels on the same memory."""
        padded_sizes = [
            (index, dimension, self.get_padded_size(index, dimension))
            for index, dimension in sorted(self._used_dimensions)
        ]
        return self._segment_sizes, *map(get_position_count, self.tokens), *padded_sizes

    def get_padded_size(self, index: int, dimension: Dimension) -> int:
        """Return the bucketed maximum number of queries or keys per group in metadata `index`."""
        self._used_dimensions.add((index, dimension))
        metadata = self.layouts[index]
        counts = metadata.key_counts if dimension == "keys" else np.diff(metadata.query_starts)
        return round_up_to_bucket(int(counts.max()))

    def run(self, name: Hashable, function: Callable[[], Any]) -> Any:
        """Run `function` through the graph cache, with one graph per `name` and input shape."""
        return self.graph_cache.run((name, self.get_shape_key()), function)

    def _get_segment(self, index: int) -> Tensor:
        return self.buffers["segments"][self._segment_starts[index] :][: self._segment_sizes[index]]

    def get_token_fields(self, index: int) -> Tensor:
        """Return the ids, positions and factors [2 + factors, rows] of `tokens[index]`."""
        return self._get_segment(index).view(-1, len(self.tokens[index].ids))

    def get_device_metadata(self, index: int) -> DeviceAttentionMetadata:
        """Return metadata `index` as device tensors."""
        first_segment = len(self.tokens) + SEGMENTS_PER_METADATA * index
        fields = [self._get_segment(first_segment + i) for i in range(SEGMENTS_PER_METADATA)]
        return DeviceAttentionMetadata._make([*fields, self.buffers["slot_tables"]])

    def get_extra(self, index: int) -> Tensor:
        """Return `extras[index]` as an int32 device tensor."""
        first_segment = len(self.tokens) + SEGMENTS_PER_METADATA * len(self.layouts)
        return self._get_segment(first_segment + index)


class StaticView(ReferenceView):
    """A view of metadata `index` in static buffers, for a pass with `row_count` rows."""

    def __init__(
        self,
        inputs: StaticInputBuffers,
        index: int,
        row_count: int,
        cache: Cache,
        slot_count: int = 0,
    ) -> None:
        super().__init__(inputs.layouts[index], cache, inputs.device, slot_count)
        self.inputs = inputs
        self.index = index
        self.row_count = row_count
        self.on_device = inputs.get_device_metadata(index)

    @cached_property
    def max_query_count(self) -> int:
        """The bucketed number of queries to which each group is padded."""
        return self.inputs.get_padded_size(self.index, "queries")

    @cached_property
    def keys(self) -> int:
        """The bucketed number of keys to which each group is padded."""
        return self.inputs.get_padded_size(self.index, "keys")

    def build_scan_schedule(self) -> ScanSchedule:
        """Return a schedule of fixed shape, in which every step has every sequence."""
        sequence_count = len(self.layout.key_counts)
        entries = self._arange(sequence_count * self.max_query_count)
        return ScanSchedule(
            step_sizes=[sequence_count] * self.max_query_count,
            step_starts=entries[::sequence_count],
            entry_steps=entries // sequence_count,
            entry_ranks=entries % sequence_count,
        )
