"""One worker's registers, activation buffers and KV caches."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from tulkur.ops.cpu.quantize import round_up_to_block
from tulkur.ops.cpu.tape import Register, RegisterFile
from tulkur.utils.simd import LANES, allocate_aligned

MAX_CACHE_ELEMENTS = 2**31  # kernels hold offsets into a cache as int32


class Lease:
    """Exclusive use of a pooled buffer, which ends when this object is garbage collected.

    Calls are traced in execution order, so a buffer that no traced tensor references is free.
    """

    def __init__(self, register: Register) -> None:
        self.register = register


@dataclass
class FloatBuffer:
    """A traced floating-point tensor [rows, width], zero-padded to a multiple of BLOCK_SIZE."""

    register: Register
    width: int
    stride: int  # in elements; 0 broadcasts one row
    lease: Lease | None = None
    is_slice: bool = False  # if so, other columns follow in place of the zero padding


@dataclass(eq=False)
class QuantizedBuffer:
    """A traced int8 GEMM input. The first layer that reads it sets its smoothing scales."""

    values: Lease  # int8 [rows, padded width]
    scales: Lease  # [rows]
    smoothing_scales: Register


class TapeView:
    """The registers that point to one `AttentionMetadata`, and the caches that it indexes."""

    def __init__(self, registers: RegisterFile) -> None:
        self.registers = registers
        # These four are adjacent, in the order of the fields of `AttentionMetadata`.
        self.query_starts = registers.allocate()
        self.key_slots = registers.allocate()
        self.key_counts = registers.allocate()
        self.new_slots = registers.allocate()
        self.key_slots_stride = registers.allocate()
        self.attention_weights = registers.allocate()  # null unless the caller asks for them
        self.slot_count = 0
        self.caches: dict[Hashable, FloatBuffer] = {}  # each [slot_count, width]

    @property
    def metadata_arguments(self) -> dict[str, Register]:
        """The kernel arguments that say which keys each query attends to."""
        return {
            "query_starts": self.query_starts,
            "key_slots": self.key_slots,
            "key_slots_stride": self.key_slots_stride,
            "key_counts": self.key_counts,
        }

    def ensure_cache(self, name: Hashable, width: int, dtype: Any = np.float32) -> FloatBuffer:
        """Return the cache `name` [slot_count, width], and allocate it on first use."""
        if name not in self.caches:
            # A stride that is not a power of two spreads the rows over the CPU's cache sets.
            stride = round_up_to_block(width) + 2 * LANES
            register = self.registers.allocate(self._allocate_rows(stride, dtype))
            self.caches[name] = FloatBuffer(register, width, stride)
        return self.caches[name]

    def reserve_slots(self, slot_count: int) -> None:
        """Grow every cache to at least `slot_count` rows, and keep its contents."""
        if slot_count > self.slot_count:
            self.slot_count = slot_count
            for cache in self.caches.values():
                old_array = self.registers.arrays[cache.register]
                new_array = self._allocate_rows(cache.stride, old_array.dtype)
                new_array[: len(old_array)] = old_array
                self.registers.set_value(cache.register, new_array)

    def _allocate_rows(self, stride: int, dtype: Any) -> np.ndarray:
        element_count = self.slot_count * stride
        if element_count >= MAX_CACHE_ELEMENTS:
            raise MemoryError(
                f"the attention cache is too large ({element_count} elements, limit "
                f"{MAX_CACHE_ELEMENTS - 1}); lower --batch-size or --beam"
            )
        return allocate_aligned(element_count, dtype)


class Workspace:
    """The named buffers that one worker's tapes use. All are reallocated when a pass needs more."""

    def __init__(self) -> None:
        self.registers = RegisterFile()
        self.row_count = self.registers.allocate()
        # These three are adjacent, in the order of the fields of `Tokens`.
        self.token_ids = self.registers.allocate()
        self.positions = self.registers.allocate()
        self.factor_ids = self.registers.allocate()
        self.views = defaultdict[int, TapeView](lambda: TapeView(self.registers))
        self.row_capacity = 0
        self.key_capacity = 0
        self.key_capacity_register = self.registers.allocate()
        self._buffers: dict[Hashable, Register] = {}
        self._factories: dict[Register, Callable[[], Any]] = {}
        self._leases = weakref.WeakValueDictionary[Hashable, Lease]()

    def get_buffer(self, name: Hashable, factory: Callable[[], Any]) -> Register:
        """Return the register `name`. `factory` makes its value, now and after each resize."""
        if name not in self._buffers:
            register = self.registers.allocate(factory())
            self._buffers[name] = register
            self._factories[register] = factory
        return self._buffers[name]

    def get_row_buffer(self, name: Hashable, width: int, dtype: Any = np.float32) -> Register:
        """Return the register of a buffer [row_capacity, width]."""
        return self.get_buffer(
            (name, width), lambda: allocate_aligned(self.row_capacity * width, dtype)
        )

    def get_offset_buffer(self, base: Register, offset: int) -> Register:
        """Return a register that points `offset` elements into `base`, also after a resize."""
        return self.get_buffer((base, offset), lambda: self.registers.arrays[base][offset:])

    def lease_buffer(self, pool_name: str, width: int, dtype: Any = np.float32) -> Lease:
        """Lease the first free buffer [row_capacity, width] of a pool."""
        keys = ((pool_name, width, index) for index in count())
        free_key = next(key for key in keys if key not in self._leases)
        lease = Lease(self.get_row_buffer(free_key, width, dtype))
        self._leases[free_key] = lease
        return lease

    def ensure_capacity(self, row_count: int, key_count: int) -> None:
        """Reallocate the buffers with 25% headroom if a pass of this size does not fit."""
        if row_count > self.row_capacity or key_count >= self.key_capacity:
            required_rows = round_up_to_block(row_count + row_count // 4)
            required_keys = round_up_to_block(key_count + key_count // 4 + 1)
            self.row_capacity = max(self.row_capacity, required_rows)
            self.key_capacity = max(self.key_capacity, required_keys)
            self.registers.set_value(self.key_capacity_register, self.key_capacity)
            for register, factory in self._factories.items():
                self.registers.set_value(register, factory())
