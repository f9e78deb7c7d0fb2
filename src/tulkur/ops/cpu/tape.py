"""Record kernel calls once, then replay them from compiled code, like a CUDA graph.

A kernel takes (part_index, part_count, row_count, ...) and computes one part of its work. Each
argument after the first two is read from a *register*, a 64-bit word in a `RegisterFile`, so a tape
stays valid when a buffer is reallocated or the row count changes.

Work stealing: a worker publishes its current call in its *task slot*, and workers that have no
sentences left claim parts of it. The owner claims parts too, and never waits for a thief to arrive,
so an oversubscribed machine costs little.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
from llvmlite import ir

from tulkur.utils.jit import cgutils, intrinsic, jit_helper, types
from tulkur.utils.machine_code import CFunction, native_function
from tulkur.utils.simd import I32, I64, allocate_aligned, emit_call, instruction

MAX_PARTS = 16
MAX_ARGUMENTS = 24
MIN_CYCLES_PER_PART = 6000  # a smaller part costs more to hand over than to compute
WEIGHT_READ_COST_ROWS = 4  # reading the weights costs about as much as this many rows
WORD_BYTES = 8

# The columns of `Tape.calls`.
FUNCTION_COLUMN = 0  # the kernel's address, or JUMP
ROW_COUNT_COLUMN = 1  # a register index
CYCLES_COLUMN = 2  # the estimated cost of one row
FIRST_ARGUMENT_COLUMN = 3  # register indices from here on
JUMP = 0
JUMP_TARGET_COLUMN = CYCLES_COLUMN  # in a jump: the index of a call

# Byte offsets in a task slot. The finished count has a separate cache line, against false sharing.
SLOT_UNCLAIMED_COUNT = 0
SLOT_CALL_ADDRESS = 8
SLOT_REGISTERS_ADDRESS = 16
SLOT_PART_COUNT = 24
SLOT_FINISHED_COUNT = 128
SLOT_BYTES = 256

# Byte offsets in a pool's header, which has the size of a task slot and precedes the slots.
POOL_BUSY_COUNT = 0
POOL_THIEF_COUNT = 8


class Kernel(NamedTuple):
    """A compiled C function that a tape can call."""

    function: CFunction
    parameter_names: list[str]  # without part_index and part_count


def kernel(function: Callable[..., None]) -> Kernel:
    """Define a kernel, whose parameters are annotated as `int` or with a pointer type.

    It is compiled, or loaded from the cache, when a tape first records it.
    """
    annotations = {
        name: hint for name, hint in function.__annotations__.items() if name != "return"
    }
    parameter_types = [
        "int64" if annotation is int else get_args(annotation)[1]
        for annotation in annotations.values()
    ]
    return Kernel(CFunction(function, parameter_types), list(annotations)[2:])


@dataclass(frozen=True)
class Register:
    """A handle to one word of a `RegisterFile`."""

    index: int


class RegisterFile:
    """The kernel arguments of one worker's tapes, as 64-bit words."""

    def __init__(self) -> None:
        self.words = np.zeros(64, np.int64)
        self.allocated_count = 0
        self.arrays: dict[Register, np.ndarray] = {}  # keeps alive what the words point to

    def allocate(self, value: Any = None) -> Register:
        """Return a new register that holds `value`. Successive calls return adjacent registers."""
        if self.allocated_count == len(self.words):
            self.words = np.pad(self.words, (0, self.allocated_count))
        register = Register(self.allocated_count)
        self.allocated_count += 1
        self.set_value(register, value)
        return register

    def set_value(self, register: Register, value: np.ndarray | float | None) -> None:
        """Store an integer, an array's address, a float's float32 bits, or 0 for None."""
        if isinstance(value, np.ndarray):
            self.arrays[register] = value
            value = value.ctypes.data
        elif isinstance(value, float):
            value = int(np.float32(value).view(np.int32))
        self.words[register.index] = value or 0


class Tape:
    """A sequence of kernel calls and jumps, one for each row of `calls`."""

    def __init__(self, registers: RegisterFile) -> None:
        self.registers = registers
        self.calls = np.zeros((0, FIRST_ARGUMENT_COLUMN + MAX_ARGUMENTS), np.int64)

    def record_call(self, kernel: Kernel, cycles_per_row: int, **arguments: Any) -> None:
        """Append a call. An argument that is not a `Register` is stored in a new one.

        `cycles_per_row` is a cost estimate, which determines the number of parts.
        """
        if mismatched_names := arguments.keys() ^ set(kernel.parameter_names):
            raise TypeError(f"missing or unexpected kernel arguments: {sorted(mismatched_names)}")
        registers = {
            name: value if isinstance(value, Register) else self.registers.allocate(value)
            for name, value in arguments.items()
        }
        call = self._append_call()
        call[FUNCTION_COLUMN] = kernel.function.address
        call[ROW_COUNT_COLUMN] = registers["row_count"].index
        call[CYCLES_COLUMN] = cycles_per_row
        for column, name in enumerate(kernel.parameter_names, FIRST_ARGUMENT_COLUMN):
            call[column] = registers[name].index

    def record_jump(self, target: int, row_count: Register, count_pointer: Register) -> None:
        """Append a jump: set `row_count` to `*count_pointer`, and go to call `target` if not 0."""
        call = self._append_call()
        call[FUNCTION_COLUMN] = JUMP
        call[ROW_COUNT_COLUMN] = row_count.index
        call[JUMP_TARGET_COLUMN] = target
        call[FIRST_ARGUMENT_COLUMN] = count_pointer.index

    def _append_call(self) -> np.ndarray:
        self.calls = np.vstack([self.calls, np.zeros(self.calls.shape[1], np.int64)])
        return self.calls[-1]


def _emit_word_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@instruction("int64")
def _atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_emit_word_pointer(builder, address), "acquire", WORD_BYTES)


@instruction("void")
def _atomic_store(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _emit_word_pointer(builder, address), "release", WORD_BYTES)


@instruction("void")
def _atomic_add(builder: Any, address: Any, value: Any) -> None:
    builder.atomic_rmw("add", _emit_word_pointer(builder, address), value, "acq_rel")


@instruction("boolean")
def _compare_and_swap(builder: Any, address: Any, expected: Any, desired: Any) -> Any:
    pointer = _emit_word_pointer(builder, address)
    value_and_success = builder.cmpxchg(pointer, expected, desired, "acq_rel", "acquire")
    return builder.extract_value(value_and_success, 1)


@instruction("void")
def _yield_thread(builder: Any) -> None:
    emit_call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


@instruction("void")
def _invoke_kernel(
    builder: Any, call_address: Any, registers_address: Any, part_index: Any, part_count: Any
) -> None:
    """Run one part of a recorded call. The C calling convention ignores surplus arguments."""

    def load_word(address: Any, index: Any) -> Any:
        return builder.load(builder.gep(_emit_word_pointer(builder, address), [index]))

    arguments = [
        load_word(registers_address, load_word(call_address, I64(FIRST_ARGUMENT_COLUMN + index)))
        for index in range(MAX_ARGUMENTS)
    ]
    pointer_type = ir.FunctionType(ir.VoidType(), [I64] * (2 + MAX_ARGUMENTS)).as_pointer()
    function = builder.inttoptr(load_word(call_address, I64(FUNCTION_COLUMN)), pointer_type)
    builder.call(function, [part_index, part_count, *arguments])


@intrinsic
def _get_addresses(context: Any, arrays: Any) -> Any:
    """Return the data address of each array in a tuple, whose types may differ."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = [
            builder.ptrtoint(context.make_array(array_type)(context, builder, value).data, I64)
            for array_type, value in zip(
                arrays, cgutils.unpack_tuple(builder, values[0]), strict=True
            )
        ]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, len(arrays))(arrays), generate_code


@native_function
def store_addresses(words: np.ndarray, register_index: int, arrays: tuple[np.ndarray, ...]) -> None:
    """Point adjacent registers to `arrays`. In Python, each address would cost a microsecond."""
    for address in _get_addresses(arrays):
        words[register_index] = address
        register_index += 1


@jit_helper
def _run_unclaimed_parts(task_slot: int) -> None:
    """Claim and run parts of the call in `task_slot` until none is left."""
    while True:
        unclaimed_count = _atomic_load(task_slot + SLOT_UNCLAIMED_COUNT)
        if unclaimed_count == 0:
            return
        # The owner waits for every claimed part, so the other fields are stable after a claim.
        if _compare_and_swap(
            task_slot + SLOT_UNCLAIMED_COUNT, unclaimed_count, unclaimed_count - 1
        ):
            part_count = _atomic_load(task_slot + SLOT_PART_COUNT)
            _invoke_kernel(
                _atomic_load(task_slot + SLOT_CALL_ADDRESS),
                _atomic_load(task_slot + SLOT_REGISTERS_ADDRESS),
                part_count - unclaimed_count,
                part_count,
            )
            _atomic_add(task_slot + SLOT_FINISHED_COUNT, 1)


@native_function
def replay_tape(calls: np.ndarray, words: np.ndarray, pool_address: int, task_slot: int) -> None:
    """Run `Tape.calls` on `RegisterFile.words`. Large calls are offered to the pool's thieves."""
    next_index = 0
    while next_index < len(calls):
        index = next_index
        next_index += 1
        if calls[index, FUNCTION_COLUMN] == JUMP:
            count_address = words[calls[index, FIRST_ARGUMENT_COLUMN]]
            words[calls[index, ROW_COUNT_COLUMN]] = _atomic_load(count_address)
            if words[calls[index, ROW_COUNT_COLUMN]]:
                next_index = calls[index, JUMP_TARGET_COLUMN]
            continue
        call_address = np.int64(calls[index].ctypes.data)
        row_count = words[calls[index, ROW_COUNT_COLUMN]]
        cycles = (row_count + WEIGHT_READ_COST_ROWS) * calls[index, CYCLES_COLUMN]
        thief_count = _atomic_load(pool_address + POOL_THIEF_COUNT)
        part_count = min(cycles // MIN_CYCLES_PER_PART, 2 * (thief_count + 1), MAX_PARTS)
        if thief_count == 0 or part_count < 2:
            _invoke_kernel(call_address, np.int64(words.ctypes.data), 0, 1)
            continue
        _atomic_store(task_slot + SLOT_CALL_ADDRESS, call_address)
        _atomic_store(task_slot + SLOT_REGISTERS_ADDRESS, np.int64(words.ctypes.data))
        _atomic_store(task_slot + SLOT_PART_COUNT, part_count)
        _atomic_store(task_slot + SLOT_FINISHED_COUNT, 0)
        _atomic_store(task_slot + SLOT_UNCLAIMED_COUNT, part_count)  # last: it publishes the call
        _run_unclaimed_parts(task_slot)
        while _atomic_load(task_slot + SLOT_FINISHED_COUNT) < part_count:
            _yield_thread()


@native_function
def _steal_until_idle(pool_address: int, worker_count: int, busy_count_change: int) -> None:
    _atomic_add(pool_address + POOL_BUSY_COUNT, busy_count_change)
    if _atomic_load(pool_address + POOL_THIEF_COUNT) < MAX_PARTS - 1:
        _atomic_add(pool_address + POOL_THIEF_COUNT, 1)
        while _atomic_load(pool_address + POOL_BUSY_COUNT) > 0:
            for worker_index in range(worker_count):
                _run_unclaimed_parts(pool_address + (worker_index + 1) * SLOT_BYTES)
            _yield_thread()
        _atomic_add(pool_address + POOL_THIEF_COUNT, -1)


class WorkStealingPool:
    """The shared counters and task slots of a fixed number of worker threads."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self.words = allocate_aligned((worker_count + 1) * SLOT_BYTES // WORD_BYTES, np.int64)
        self.address = self.words.ctypes.data

    def get_task_slot(self, worker_index: int) -> int:
        """Return the address of a worker's task slot."""
        return self.address + (worker_index + 1) * SLOT_BYTES

    def set_busy_count(self, busy_count: int) -> None:
        """Set the number of workers that have their own work. Call it before each round."""
        self.words[POOL_BUSY_COUNT // WORD_BYTES] = busy_count

    def steal_work(self, was_busy: bool) -> None:
        """Run parts of other workers' calls until no worker is busy.

        `was_busy` says whether the calling worker was included in the busy count.
        """
        _steal_until_idle(self.address, self.worker_count, -1 if was_busy else 0)
