"""Decorators that compile functions with Numba, which is imported only when it is needed.

| decorator | called from | a cached copy is loaded by |
|---|---|---|
| `jit_function` | Python and compiled code | Numba |
| `machine_code.native_function` | Python | llvmlite alone, several tenths of a second sooner |
| `jit_helper`, `intrinsic` | compiled code | its caller, which contains it |
"""

from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tulkur.utils.cache_paths import compute_files_digest
from tulkur.utils.lazy_imports import LazyModule

# Code in this directory that every compiled function can depend on.
SHARED_SOURCE_PATTERNS = ("simd*.py", "jit*.py", "machine_code.py")


cgutils: Any = LazyModule("numba.core.cgutils")
types: Any = LazyModule("numba.core.types")
compiler: Any = LazyModule("tulkur.utils.jit_compiler")


@cache
def _compute_directory_digest(directory: Path) -> str:
    shared_directory = Path(__file__).parent
    paths = [path for pattern in SHARED_SOURCE_PATTERNS for path in shared_directory.glob(pattern)]
    return compute_files_digest([*sorted(paths), *sorted(directory.glob("*.py"))])


def compute_source_digest(function: Any) -> str:
    """Return a digest of the modules beside `function` and of the shared compiler modules.

    Numba invalidates a cached function only when the file that defines it changes, so it would
    miss a change to a helper in another module.
    """
    return _compute_directory_digest(Path(function.__code__.co_filename).parent)


class LazyFunction:
    """Stands for the Numba object that `create` makes from `py_func`, until that is needed.

    A call from Python runs `py_func` in the interpreter.
    """

    def __init__(self, py_func: Callable[..., Any], create: Callable[[Any], Any]) -> None:
        self.py_func = py_func
        self.__doc__ = py_func.__doc__
        self.__module__ = py_func.__module__
        self._name = py_func.__qualname__
        self._create = create

    @cached_property
    def numba_object(self) -> Any:
        """The dispatcher, intrinsic or overloaded function."""
        return self._create(self.py_func)

    @property
    def _numba_type_(self) -> Any:
        """Numba reads this attribute to type a value that compiled code refers to."""
        return compiler.resolve_type(self.numba_object)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.py_func(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self._name


class JitFunction(LazyFunction):
    """A `LazyFunction` whose calls from Python run the compiled code."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.numba_object(*arguments, **keywords)


def jit_function(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return JitFunction(function, lambda function: compiler.create_cached_dispatcher(function))


def jit_helper(function: Callable[..., Any]) -> Any:
    """Compile a function for compiled code. A call from Python is interpreted."""
    return LazyFunction(function, lambda function: compiler.create_helper(function))


def jit_inline(function: Callable[..., Any]) -> Any:
    """Like `jit_helper`, but Numba inlines the function into its callers."""
    return LazyFunction(function, lambda function: compiler.create_inline_helper(function))


def intrinsic(function: Callable[..., Any]) -> Any:
    """Like `numba.extending.intrinsic`: `function` returns a signature and a code generator."""
    return LazyFunction(function, lambda function: compiler.create_intrinsic(function))
