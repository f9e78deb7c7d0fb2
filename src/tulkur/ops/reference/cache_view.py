"""`AttentionMetadata` as the index tensors that the reference ops need."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tulkur.ops.interface import (
    AttentionMetadata,
    Ints,
    RelativeBias,
    compute_offsets,
    compute_packed_positions,
)

Cache = dict[int | str, Tensor]
"""Maps a layer index or a state name to a tensor [slots, width]."""

# oneDNN generates code for each new GEMM shape, so a scan's batch sizes are multiples of this.
STEP_SIZE_MULTIPLE = 16


class DeviceAttentionMetadata(NamedTuple):
    """Metadata on the device. Group g's keys are `key_slots[key_starts[g]:][:key_counts[g]]`."""

    new_slots: Tensor
    query_starts: Tensor
    key_starts: Tensor
    key_counts: Tensor
    key_slots: Tensor


def flatten_metadata(metadata: AttentionMetadata, table_offset: int = 0) -> list[Ints]:
    """Return the fields of `DeviceAttentionMetadata`, for key slots stored at `table_offset`."""
    table = metadata.key_slots[:, : metadata.key_counts.max()]
    key_starts = table_offset + np.arange(len(table), dtype=np.int32) * table.shape[1]
    return [
        metadata.new_slots,
        metadata.query_starts,
        key_starts,
        metadata.key_counts,
        table.ravel(),
    ]


class ScanSchedule(NamedTuple):
    """The time-major order of a scan. An entry is one sequence at one time step."""

    step_sizes: list[int]
    step_starts: Tensor  # [steps, or one more]: the first entry of each step
    entry_steps: Tensor  # [entries]
    entry_ranks: Tensor  # [entries]: the rank of the sequence by descending length


class ScanIndices(NamedTuple):
    """The permutation of packed rows into time-major order, as in a PyTorch `PackedSequence`."""

    step_sizes: list[int]  # a finished sequence may pad a step
    rows: Tensor  # [sum(step_sizes)]: the packed row of each entry
    row_entries: Tensor  # [rows]: the entry of each packed row
    previous_slots: Tensor  # [sequences]: the slot of the position before the first row, or -1

    @property
    def first_rows(self) -> Tensor:
        """The packed row [sequences] at which each sequence starts the scan."""
        return self.rows[: self.step_sizes[0]]


class ReferenceView:
    """Padded index tensors, computed once from the metadata and shared by all layers of a pass.

    The indices are computed on the device, so that a CUDA graph can replay a pass with other
    metadata. Such a pass also has empty groups and rows outside all groups. For those, any index
    in range is valid.

    Args:
        slot_count: The number of rows in each cache tensor. With 0, as in training, new rows
            replace the cache entry.
    """

    def __init__(
        self, metadata: AttentionMetadata, cache: Cache, device: torch.device, slot_count: int = 0
    ) -> None:
        self.layout = metadata
        self.cache = cache
        self.device = device
        self.slot_count = slot_count
        self.row_count = int(metadata.query_starts[-1])
        self.need_weights = False
        # Blocks of alignment weights, each with the index of every row in their concatenation.
        self.reported: list[tuple[Tensor, Tensor]] = []
        self._masks: dict[tuple[bool, str | None], Tensor] = {}

    def upload_indices(self, array: np.ndarray) -> Tensor:
        """Copy `array` to the device as an int64 tensor."""
        return torch.from_numpy(array.astype(np.int64)).to(self.device, non_blocking=True)

    def _arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    @cached_property
    def on_device(self) -> DeviceAttentionMetadata:
        """The metadata as tensors."""
        return DeviceAttentionMetadata(*map(self.upload_indices, flatten_metadata(self.layout)))

    @cached_property
    def max_query_count(self) -> int:
        """The number of queries to which each group is padded."""
        return int(np.diff(self.layout.query_starts).max())

    @cached_property
    def keys(self) -> int:
        """The number of keys to which each group is padded."""
        return int(self.layout.key_counts.max())

    @cached_property
    def new_slots(self) -> Tensor:
        """The cache slot [rows] of each new row."""
        return self.on_device.new_slots.long()

    @cached_property
    def query_counts(self) -> Tensor:
        """The number of queries [groups] in each group."""
        return self.on_device.query_starts.diff()

    @cached_property
    def groups(self) -> Tensor:
        """The group [rows] of each row."""
        boundaries = self.on_device.query_starts[1:-1].long()
        return torch.bucketize(self._arange(self.row_count), boundaries, right=True)

    @cached_property
    def query_offsets(self) -> Tensor:
        """The index [rows] of each row among the queries of its group."""
        offsets = self._arange(self.row_count) - self.on_device.query_starts[self.groups]
        return offsets.clamp(max=self.max_query_count - 1)

    def get_key_slots(self, groups: Tensor, positions: Tensor | int) -> Tensor:
        """Return the cache slots of the keys at `positions` of `groups`, which broadcast."""
        return self.on_device.key_slots[self.on_device.key_starts[groups] + positions].long()

    @cached_property
    def padded_key_slots(self) -> Tensor:
        """The cache slots [groups * keys]. Padding repeats the first key of its group."""
        positions = self._arange(self.keys)
        key_counts = self.on_device.key_counts[:, None]
        groups = self._arange(len(key_counts))[:, None]
        return self.get_key_slots(groups, positions.where(positions < key_counts, 0)).flatten()

    @cached_property
    def padded_query_rows(self) -> Tensor:
        """The rows [groups * max_query_count]. Padding repeats the last query of its group."""
        offsets = torch.minimum(self._arange(self.max_query_count), self.query_counts[:, None] - 1)
        return (self.on_device.query_starts[:-1, None] + offsets).flatten()

    @cached_property
    def unpadding_indices(self) -> Tensor:
        """The index [rows] of each row among the padded queries."""
        return self.groups * self.max_query_count + self.query_offsets

    @cached_property
    def key_offsets(self) -> Tensor:
        """The position of each key minus that of each query [groups, queries, keys]."""
        first_positions = self.on_device.key_counts - self.query_counts
        query_positions = first_positions[:, None] + self._arange(self.max_query_count)
        return self._arange(self.keys) - query_positions[:, :, None]

    def get_attention_mask(
        self, causal: bool, bias: RelativeBias | None, bias_table: Tensor | None
    ) -> Tensor:
        """Return the additive mask [groups, heads or 1, queries or 1, keys], which is cached."""
        cache_key = (causal, bias.table if bias else None)
        if cache_key in self._masks:
            return self._masks[cache_key]
        is_visible = self._arange(self.keys) < self.on_device.key_counts[:, None, None]
        if causal:
            is_visible = is_visible & (self.key_offsets <= 0)
        mask = torch.where(is_visible, 0.0, -torch.inf)[:, None]
        if bias and bias_table is not None:
            max_distance = len(bias.buckets) // 2
            offsets = self.key_offsets.clamp(-max_distance, max_distance)
            buckets = self.upload_indices(bias.buckets)[offsets + max_distance]
            mask = mask + functional.embedding(buckets, bias_table).permute(0, 3, 1, 2)
        self._masks[cache_key] = mask
        return mask

    def build_scan_schedule(self) -> ScanSchedule:
        """Return a schedule whose steps shrink as the shorter sequences end."""
        lengths = np.diff(self.layout.query_starts)
        active_counts = (lengths > np.arange(self.max_query_count)[:, None]).sum(axis=1)
        padded_counts = active_counts + -active_counts % STEP_SIZE_MULTIPLE
        step_sizes = np.minimum(padded_counts, len(lengths))
        return ScanSchedule(
            step_sizes=step_sizes.tolist(),
            step_starts=self.upload_indices(compute_offsets(step_sizes)),
            entry_steps=self.upload_indices(np.repeat(np.arange(len(step_sizes)), step_sizes)),
            entry_ranks=self.upload_indices(compute_packed_positions(step_sizes)),
        )

    def build_scan_indices(self, reverse: bool) -> ScanIndices:
        """Return the indices of a scan over each group, from its last row if `reverse`."""
        schedule = self.build_scan_schedule()
        groups_by_length = self.query_counts.argsort(descending=True, stable=True)
        entry_groups = groups_by_length[schedule.entry_ranks]
        last_offsets = self.query_counts[entry_groups] - 1
        entry_offsets = torch.minimum(schedule.entry_steps, last_offsets)
        row_steps = self.query_offsets
        if reverse:
            entry_offsets = last_offsets - entry_offsets
            row_steps = (self.query_counts[self.groups] - 1 - row_steps).clamp(min=0)
        entry_rows = self.on_device.query_starts[entry_groups] + entry_offsets
        row_entries = schedule.step_starts[row_steps] + groups_by_length.argsort()[self.groups]
        previous_positions = (self.on_device.key_counts - self.query_counts - 1)[groups_by_length]
        previous_slots = self.get_key_slots(groups_by_length, previous_positions.clamp(min=0))
        return ScanIndices(
            schedule.step_sizes,
            entry_rows.clamp(0, self.row_count - 1),
            row_entries,
            torch.where(previous_positions < 0, -1, previous_slots),
        )

    def write_cache(self, name: int | str, values: Tensor) -> None:
        """Write `values` [rows, width] to the new slots of the cache entry `name`."""
        if not self.slot_count:
            self.cache[name] = values
            return
        entry = self.cache.get(name, values[:0])
        if len(entry) < self.slot_count:
            entry = functional.pad(entry, (0, 0, 0, self.slot_count - len(entry)))
            self.cache[name] = entry
        entry.index_copy_(0, self.new_slots, values.to(entry.dtype))

    @property
    def weights(self) -> Tensor | None:
        """The attention weights [rows, keys] for word alignment, if the pass reported any."""
        if not self.reported:
            return None
        _, row_indices = self.reported[0]
        return torch.cat([block for block, _ in self.reported]).index_select(0, row_indices)
