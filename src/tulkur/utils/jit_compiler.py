"""The part of `jit` and `machine_code` that needs Numba. They import it on first use."""

import ctypes
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from tulkur.utils import machine_code
from tulkur.utils.cache_paths import compute_digest
from tulkur.utils.jit import compute_source_digest

log = logging.getLogger(__name__)
I32 = ir.IntType(32)
PY_EQ = 2  # the operator of `PyObject_RichCompareBool`
RUNTIME_SYMBOL_PREFIXES = ("NRT_", "numba_")  # of the functions in Numba's extension modules
# Reference counting calls it when an allocated array is freed, and native code allocates none.
DESTRUCTOR_SYMBOL = "NRT_MemInfo_call_dtor"


class _ArrayObject(ctypes.Structure):
    """The start of NumPy's `PyArrayObject`, whose layout is part of its stable ABI."""

    _fields_ = (
        ("header", ctypes.c_char * (object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p))),
        ("type", ctypes.c_void_p),  # every Python object has the fields up to here
        ("data", ctypes.c_void_p),
        ("ndim", ctypes.c_int),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


class _CompilationListener(event.Listener):
    """Logs one warning when the first Tulkur kernel starts to compile."""

    has_logged = False

    def on_start(self, compile_event: Any) -> None:
        function = compile_event.data["dispatcher"].py_func
        if not self.has_logged and function.__module__.startswith("tulkur"):
            self.has_logged = True
            log.warning("Compiling kernels for this processor. It takes some seconds, once.")

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())


def create_cached_dispatcher(function: Any) -> Any:
    """Return a dispatcher whose disk cache is keyed on the source digest and the target too."""
    key = (compute_source_digest(function), machine_code.describe_target())
    function.__qualname__ = f"{function.__name__}_{compute_digest(repr(key).encode())[:8]}"
    return numba.njit(function, nogil=True, cache=True, error_model="numpy")


def create_helper(function: Callable[..., Any]) -> Any:
    """Return a dispatcher without a Python entry point."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", **options)


create_inline_helper = extending.register_jitable(inline="always")
create_intrinsic = extending.intrinsic


def resolve_type(numba_object: Any) -> Any:
    """Return the Numba type of an object that may have been registered during a compilation."""
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    return cpu_target.typing_context.resolve_value_type(numba_object)


class _EntryModule:
    """A compiled function, and an LLVM module in which to define its entry point."""

    def __init__(self, function: Callable[..., Any], argument_types: Sequence[Any]) -> None:
        self.name = function.__qualname__
        dispatcher = create_helper(function)
        dispatcher.compile(tuple(argument_types))
        (self.compiled,) = dispatcher.overloads.values()
        self.context = self.compiled.target_context
        self.module = self.context.create_module("entry")

    def define_function(self, symbol: str, return_type: Any, parameter_types: Sequence[Any]) -> Any:
        """Add a function to the module, and return a builder for its body."""
        function = ir.Function(self.module, ir.FunctionType(return_type, parameter_types), symbol)
        return ir.IRBuilder(function.append_basic_block())

    def emit_call(self, builder: Any, values: Sequence[Any]) -> tuple[Any, Any]:
        """Emit a call of the compiled function. Return whether it raised, and its result."""
        callee = self.context.declare_function(self.module, self.compiled.fndesc)
        signature = self.compiled.signature
        status, result = self.context.call_conv.call_function(
            builder, callee, signature.return_type, signature.args, values
        )
        return status.is_error, result

    def emit_object_code(self, symbol: str) -> bytes:
        """Return an object file that exports only `symbol`.

        Raises:
            TypeError: If the code calls Numba's runtime.
        """
        self.define_function(DESTRUCTOR_SYMBOL, ir.VoidType(), [cgutils.voidptr_t]).ret_void()
        module = binding.parse_assembly(self.compiled.library.get_llvm_str())
        module.link_in(binding.parse_assembly(str(self.module)))
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != symbol:
                value.linkage = "internal"
        target_machine = machine_code.create_target_machine()
        passes = binding.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        options = binding.create_pipeline_tuning_options()
        passes.run(module, binding.create_pass_builder(target_machine, options))
        for function in module.functions:
            if function.is_declaration and function.name.startswith(RUNTIME_SYMBOL_PREFIXES):
                raise TypeError(
                    f"{self.name} calls {function.name} in Numba's runtime; it must neither "
                    "allocate an array nor assign one array to a slice of another"
                )
        return target_machine.emit_object(module)


@global_compiler_lock
def compile_c_entry(function: Any, parameter_types: Sequence[str], symbol: str) -> bytes:
    """Return the object code of a `machine_code.CFunction`. An exception aborts the process."""
    argument_types = [
        types.CPointer(getattr(types, name[:-1])) if name.endswith("*") else getattr(types, name)
        for name in parameter_types
    ]
    entry = _EntryModule(function, argument_types)
    llvm_types = list(map(entry.context.get_value_type, argument_types))
    builder = entry.define_function(symbol, ir.VoidType(), llvm_types)
    has_raised, _ = entry.emit_call(builder, builder.function.args)
    with builder.if_then(has_raised, likely=False):
        builder.call(ir.Function(entry.module, ir.FunctionType(ir.VoidType(), []), "llvm.trap"), [])
    builder.ret_void()
    return entry.emit_object_code(symbol)


def _infer_type(value: Any) -> Any:
    """Return a Numba type that fits every value with the same `describe_argument`."""
    if isinstance(value, np.ndarray):
        return numba.typeof(value).copy(layout="C" if value.flags.c_contiguous else "A")
    if isinstance(value, tuple):
        return types.BaseTuple.from_types(list(map(_infer_type, value)), type(value))
    if value is None or isinstance(value, int | float | np.number | np.bool):
        return numba.typeof(value)
    raise TypeError(f"a native function cannot take a value of type {type(value).__name__}")


class _Unboxer:
    """Emits the code that checks Python arguments against sample values, and converts them."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context = context
        self.builder = builder
        self.api = context.get_python_api(builder)
        # In the order of `machine_code.list_entry_constants`.
        self._constant_indices: Iterator[int] = count(machine_code.ERROR_TYPE_INDEX + 1)

    def emit_constant(self, index: int) -> Any:
        """Emit a borrowed reference to one of the entry point's constants."""
        return self.api.tuple_getitem(self.builder.function.args[0], index)

    def emit_return_constant(self, index: int) -> None:
        """Emit a return of one of the entry point's constants."""
        constant = self.emit_constant(index)
        self.api.incref(constant)
        self.builder.ret(constant)

    def _emit_guard(self, actual: Any, expected: Any) -> None:
        with self.builder.if_then(self.builder.icmp_unsigned("!=", actual, expected), likely=False):
            self.emit_return_constant(machine_code.MISMATCH_INDEX)

    def _emit_field(self, python_object: Any, name: str, llvm_type: Any) -> Any:
        offset = getattr(_ArrayObject, name).offset
        pointer = cgutils.pointer_add(self.builder, python_object, offset, llvm_type.as_pointer())
        return self.builder.load(pointer)

    def emit_unbox(self, python_object: Any, sample: Any) -> Any:
        """Emit the native value of `python_object`, or a return if its type is not `sample`'s."""
        api = self.api
        expected_type = self.emit_constant(next(self._constant_indices))
        self._emit_guard(self._emit_field(python_object, "type", api.pyobj), expected_type)
        if isinstance(sample, np.ndarray):
            return self._emit_unbox_array(python_object, sample)
        if isinstance(sample, tuple):
            self._emit_guard(api.tuple_size(python_object), api.py_ssize_t(len(sample)))
            items = [
                self.emit_unbox(api.tuple_getitem(python_object, index), item)
                for index, item in enumerate(sample)
            ]
            return self.context.make_tuple(self.builder, _infer_type(sample), items)
        native = api.to_native_value(_infer_type(sample), python_object)
        with self.builder.if_then(native.is_error, likely=False):  # an integer overflowed
            self.builder.ret(api.get_null_object())
        return native.value

    def _emit_unbox_array(self, python_object: Any, sample: np.ndarray) -> Any:
        builder = self.builder
        pyobj = self.api.pyobj
        compare_type = ir.FunctionType(I32, [pyobj, pyobj, I32])
        compare = cgutils.get_or_insert_function(
            builder.module, compare_type, "PyObject_RichCompareBool"
        )
        dtype = self._emit_field(python_object, "dtype", pyobj)
        expected_dtype = self.emit_constant(next(self._constant_indices))
        self._emit_guard(builder.call(compare, [dtype, expected_dtype, I32(PY_EQ)]), I32(1))
        self._emit_guard(self._emit_field(python_object, "ndim", I32), I32(sample.ndim))
        mask = machine_code.ARRAY_FLAGS_MASK
        flags = builder.and_(self._emit_field(python_object, "flags", I32), I32(mask))
        self._emit_guard(flags, I32(sample.flags.num & mask))

        array = self.context.make_array(_infer_type(sample))(self.context, builder)
        sizes_pointer_type = ir.ArrayType(cgutils.intp_t, sample.ndim).as_pointer()
        self.context.populate_array(
            array,
            data=self._emit_field(python_object, "data", array.data.type),
            shape=builder.load(self._emit_field(python_object, "shape", sizes_pointer_type)),
            strides=builder.load(self._emit_field(python_object, "strides", sizes_pointer_type)),
            itemsize=sample.itemsize,
            meminfo=None,
        )
        return array._getvalue()


@global_compiler_lock
def compile_python_entry(function: Any, arguments: tuple[Any, ...], symbol: str) -> bytes:
    """Return the object code of a `machine_code.NativeFunction`, for the types of `arguments`."""
    entry = _EntryModule(function, list(map(_infer_type, arguments)))
    return_type: Any = entry.compiled.signature.return_type
    result_types: Any = return_type if isinstance(return_type, types.BaseTuple) else [return_type]
    is_numeric = all(isinstance(item, types.Number | types.Boolean) for item in result_types)
    if return_type != types.none and not is_numeric:
        raise TypeError(f"{entry.name} returns {return_type}, expected None or numbers")
    pyobj = entry.context.get_argument_type(types.pyobject)
    builder = entry.define_function(symbol, pyobj, [pyobj, pyobj])
    unboxer = _Unboxer(entry.context, builder)
    api = unboxer.api
    values = unboxer.emit_unbox(builder.function.args[1], arguments)
    thread_state = api.save_thread()
    has_raised, result = entry.emit_call(builder, cgutils.unpack_tuple(builder, values))
    api.restore_thread(thread_state)
    with builder.if_then(has_raised, likely=False):
        error_type = unboxer.emit_constant(machine_code.ERROR_TYPE_INDEX)
        api.err_set_string(error_type, f"the compiled function {entry.name} raised an exception")
        builder.ret(api.get_null_object())
    if return_type == types.none:
        unboxer.emit_return_constant(machine_code.NONE_INDEX)
    else:
        builder.ret(api.from_native_value(return_type, result))
    return entry.emit_object_code(symbol)
