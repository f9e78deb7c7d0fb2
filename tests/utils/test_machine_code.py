"""Native functions: their argument handling, and their cache."""

import ctypes
from typing import NamedTuple

import numpy as np
import pytest

from tulkur.utils import jit_compiler, machine_code
from tulkur.utils.jit import jit_helper
from tulkur.utils.machine_code import CFunction, native_function


class Operands(NamedTuple):
    values: np.ndarray
    offset: int


@jit_helper
def multiply(value, factor):
    return value * factor


def sum_rows(operands, factor, output):
    """Write each row's scaled sum to `output`, and return the row count and the last sum."""
    for row in range(operands.values.shape[0]):
        output[row] = operands.offset
        for value in operands.values[row]:
            output[row] += multiply(value, factor)
    return len(output), output[-1]


def store_value(pointer, value):
    pointer[0] = value


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    monkeypatch.setenv("TULKUR_CACHE_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(machine_code, "_addresses_by_symbol", {})
    return tmp_path / "numba" / "tulkur"


def test_each_argument_type_gets_its_specialization():
    native_sum_rows = native_function(sum_rows)
    matrix = np.arange(12, dtype=np.int32).reshape(3, 4)
    cases = [(matrix, 2), (matrix, 0.5), (matrix[:, ::2], 2), (matrix.astype(np.float32) / 4, 2)]
    for values, factor in cases * 2:
        actual = np.zeros(3)
        expected = np.zeros(3)
        result = native_sum_rows(Operands(values, 1), factor, actual)
        assert result == sum_rows(Operands(values, 1), factor, expected)
        np.testing.assert_array_equal(actual, expected)
    with pytest.raises(OverflowError):
        native_sum_rows(Operands(matrix, 1), 10**30, actual)


def test_an_exception_in_native_code_is_raised():
    @native_function
    def check_positive(value):
        if value <= 0:
            raise ValueError

    assert check_positive(1) is None
    with pytest.raises(RuntimeError, match="check_positive raised"):
        check_positive(0)


def test_allocation_and_array_results_are_rejected():
    def allocate(size):
        return np.empty(size)[0]

    def return_array(array):
        return array

    with pytest.raises(TypeError, match="must neither allocate"):
        native_function(allocate)(3)
    with pytest.raises(TypeError, match="expected None or numbers"):
        native_function(return_array)(np.zeros(1))


def call_store_value():
    machine_code._addresses_by_symbol.clear()
    address = CFunction(store_value, ["int32*", "int64"]).address
    result = ctypes.c_int32()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)(ctypes.byref(result), 7)
    return result.value


@pytest.fixture
def compilations(monkeypatch):
    symbols = []
    compile_c_entry = jit_compiler.compile_c_entry

    def record_compilation(function, parameter_types, symbol):
        symbols.append(symbol)
        return compile_c_entry(function, parameter_types, symbol)

    monkeypatch.setattr(jit_compiler, "compile_c_entry", record_compilation)
    return symbols


def test_code_is_compiled_again_only_if_damaged_or_for_another_target(
    cache_directory, compilations, monkeypatch
):
    assert [call_store_value(), call_store_value()] == [7, 7]
    assert len(compilations) == 1
    (path,) = cache_directory.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert [call_store_value(), call_store_value()] == [7, 7]
    assert len(compilations) == 2
    monkeypatch.setattr(machine_code, "describe_target", lambda: ("another processor",))
    assert call_store_value() == 7
    assert len(compilations) == 3


def test_the_user_cache_replaces_an_unwritable_directory(cache_directory, compilations, tmp_path):
    cache_directory.parent.write_text("a file")
    assert [call_store_value(), call_store_value()] == [7, 7]
    assert len(compilations) == len(list((tmp_path / "user" / "kernels").iterdir())) == 1
