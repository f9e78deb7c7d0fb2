"""Object code that Numba compiles once, and that later processes load with llvmlite alone.

Importing Numba and loading its own cache takes longer than translating a few sentences.
"""

import ctypes
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np

from tulkur.utils.arm_features import detect_arm_features
from tulkur.utils.cache_paths import DIGEST_LENGTH, compute_digest, create_cache_directory
from tulkur.utils.files import atomic_write
from tulkur.utils.jit import compiler, compute_source_digest
from tulkur.utils.lazy_imports import LazyModule

llvm: Any = LazyModule("llvmlite.binding")
# The bits of `ndarray.flags.num` that select a specialization: C-contiguous, aligned, writeable.
ARRAY_FLAGS_MASK = 0x001 | 0x100 | 0x400
# A Python entry point takes (constants, arguments). Its constants start with these objects.
NONE_INDEX = 0
MISMATCH_INDEX = 1
ERROR_TYPE_INDEX = 2
_PythonEntry = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
_lock = RLock()
_addresses_by_symbol: dict[str, int] = {}


def _get_cpu_name() -> str:
    return os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()


def _is_avx_enabled() -> bool:
    """Return Numba's `config.ENABLE_AVX` without importing Numba, which is slow."""
    if "NUMBA_ENABLE_AVX" in os.environ:
        return os.environ["NUMBA_ENABLE_AVX"] != "0"
    return _get_cpu_name() not in ("sandybridge", "ivybridge", "nocona")  # some VMs report the last


def detect_target_features() -> str:
    """Return the LLVM feature string to compile for: Numba's, plus the host's ARM extensions."""
    if "NUMBA_CPU_FEATURES" in os.environ:
        return os.environ["NUMBA_CPU_FEATURES"]
    if os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic":
        return ""  # Numba then enables no feature
    features = llvm.get_host_cpu_features()
    if not _is_avx_enabled():
        features.update({name: False for name in features if name.startswith("avx")})
    features.update(dict.fromkeys(detect_arm_features(), True))
    return features.flatten()


def create_target_machine() -> Any:
    """Return an LLVM target machine with the options of Numba's JIT."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation_model = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        _get_cpu_name(), detect_target_features(), 3, relocation_model, "jitdefault", jit=True
    )


@cache
def _get_engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine())


@cache
def describe_target() -> tuple[object, ...]:
    """Return what determines machine code, apart from its source."""
    python_abi = sysconfig.get_config_var("EXT_SUFFIX")
    return _get_cpu_name(), detect_target_features(), sys.platform, python_abi


def _iter_cache_directories(function: Any) -> Iterator[Path]:
    """Yield the directories that may hold the code of `function`, in Numba's order."""
    if numba_directory := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(numba_directory, "tulkur")
    else:
        yield Path(function.__code__.co_filename).with_name("__pycache__")
    with suppress(OSError):
        yield create_cache_directory("kernels")


def _read_object_code(function: Any, filename: str) -> bytes | None:
    """Return the cached code, or None if it is missing or damaged."""
    for directory in _iter_cache_directories(function):
        with suppress(OSError):
            content = (directory / filename).read_bytes()
            if content[:DIGEST_LENGTH] == compute_digest(content[DIGEST_LENGTH:]).encode():
                return content[DIGEST_LENGTH:]
    return None


def _write_object_code(function: Any, filename: str, code: bytes) -> None:
    """Store `code` after its digest, in the first cache directory that can be written."""
    for directory in _iter_cache_directories(function):
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            with atomic_write(directory / filename) as path:
                path.write_bytes(compute_digest(code).encode() + code)
            return


def _load_entry_point(
    function: Any, signature: object, compile_code: Callable[[str], bytes]
) -> int:
    """Return the address of an entry point. On a cache miss, call `compile_code(symbol)`."""
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    name = (function.__module__, function.__qualname__)
    key = (name, closure, signature, compute_source_digest(function), describe_target())
    symbol = f"{function.__name__}_{compute_digest(repr(key).encode())}"
    filename = f"{symbol}.o"
    with _lock:
        if symbol not in _addresses_by_symbol:
            code = _read_object_code(function, filename)
            if code is None:
                code = compile_code(symbol)
                _write_object_code(function, filename, code)
            engine = _get_engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses_by_symbol[symbol] = engine.get_function_address(symbol)
        return _addresses_by_symbol[symbol]


class CFunction:
    """A function with the C calling convention and no result, which is loaded on first use.

    A parameter type is "int64", or a pointer such as "float32*".
    """

    def __init__(self, py_func: Callable[..., None], parameter_types: Sequence[str]) -> None:
        self.py_func = py_func
        self.parameter_types = parameter_types

    @cached_property
    def address(self) -> int:
        """The address of the machine code."""
        return _load_entry_point(
            self.py_func,
            self.parameter_types,
            lambda symbol: compiler.compile_c_entry(self.py_func, self.parameter_types, symbol),
        )


def describe_argument(value: Any) -> tuple[object, ...]:
    """Return the properties of `value` that a specialization depends on."""
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.ndim, value.flags.num & ARRAY_FLAGS_MASK
    if isinstance(value, tuple):
        return type(value), *map(describe_argument, value)
    return (type(value),)


class NativeFunction:
    """A function for Python callers, with one entry point for each combination of argument types.

    An entry point checks the types itself, and returns NotImplemented if they are not its own.
    """

    def __init__(self, py_func: Callable[..., Any]) -> None:
        self.py_func = py_func
        self.__doc__ = py_func.__doc__
        self._entry_points: list[Callable[[tuple[Any, ...]], Any]] = []

    def __call__(self, *arguments: Any) -> Any:
        for entry_point in self._entry_points:
            if (result := entry_point(arguments)) is not NotImplemented:
                return result
        entry_point = self._load_specialization(arguments)
        self._entry_points.append(entry_point)
        return entry_point(arguments)

    def _load_specialization(self, arguments: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], Any]:
        constants = list_entry_constants(arguments)
        address = _load_entry_point(
            self.py_func,
            describe_argument(arguments),
            lambda symbol: compiler.compile_python_entry(self.py_func, arguments, symbol),
        )
        return partial(_PythonEntry(address), constants)


def list_entry_constants(arguments: tuple[Any, ...]) -> tuple[object, ...]:
    """Return the objects that an entry point needs: its results, and the types that it expects."""

    def iter_types(value: Any) -> Iterator[object]:
        yield type(value)
        if isinstance(value, np.ndarray):
            yield value.dtype
        elif isinstance(value, tuple):
            for item in value:
                yield from iter_types(item)

    return None, NotImplemented, RuntimeError, *iter_types(arguments)


def native_function(function: Callable[..., Any]) -> Any:
    """Like `jit_function`, but running the cached code does not import Numba.

    `function` must not allocate arrays. It takes positional arrays, numbers, None and tuples of
    them, and returns None, a number or a tuple of numbers.
    """
    return NativeFunction(function)
