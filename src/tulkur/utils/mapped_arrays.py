"""Nested dataclasses of arrays and scalars, stored so that reading maps the arrays into memory.

The arrays are in one file. Their *index* is a JSON value, which the caller stores.
"""

import dataclasses
import math
import mmap
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

ARRAY_ALIGNMENT = 64  # bytes, a cache line
ARRAY_PADDING = 512  # zero bytes after each array, for vector loads past its end


def count_array_bytes(value: Any) -> int:
    """Return about how many bytes `write_arrays` writes for `value`."""
    if isinstance(value, np.ndarray):
        return value.nbytes + ARRAY_PADDING + ARRAY_ALIGNMENT
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = tuple(value.values())
    return sum(map(count_array_bytes, value)) if isinstance(value, tuple) else 0


def write_arrays(value: Any, path: Path) -> Any:
    """Write the arrays in `value` to a new file, and return the index for `map_arrays`.

    `value` is built from arrays, scalars, None, tuples, dataclasses and dicts with string keys.
    """
    with path.open("xb") as file:
        file.write(bytes(ARRAY_ALIGNMENT))  # an empty file cannot be mapped
        return _write_value(value, file)


def _write_value(value: Any, file: BinaryIO) -> Any:
    if isinstance(value, np.ndarray):
        offset = file.tell()
        file.write(np.ascontiguousarray(value).data)
        file.write(bytes(ARRAY_PADDING + -value.nbytes % ARRAY_ALIGNMENT))
        return {"dtype": value.dtype.str, "shape": value.shape, "offset": offset}
    if isinstance(value, np.generic):
        return {"dtype": value.dtype.str, "scalar": value.item()}
    if isinstance(value, dict):
        return {"items": {key: _write_value(item, file) for key, item in value.items()}}
    if type(value) is tuple:
        return [_write_value(item, file) for item in value]
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {
            "module": type(value).__module__,
            "class": type(value).__name__,
            "fields": _write_value(fields, file),
        }
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"cannot store a value of type {type(value).__name__}")


def map_arrays(index: Any, path: Path, package: str) -> Any:
    """Return the value that `write_arrays` stored, with read-only arrays that are views of `path`.

    Raises:
        ValueError: If an array lies outside the file or holds objects, or a class is not a
            dataclass in a module of `package`.
    """
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return _map_value(index, mapping, package)


def _map_value(index: Any, mapping: mmap.mmap, package: str) -> Any:
    match index:
        case {"dtype": dtype, "shape": shape, "offset": offset}:
            return np.frombuffer(mapping, dtype, math.prod(shape), offset).reshape(shape)
        case {"dtype": dtype, "scalar": scalar}:
            return np.dtype(dtype).type(scalar)
        case {"items": items}:
            return {key: _map_value(item, mapping, package) for key, item in items.items()}
        case [*items]:
            return tuple(_map_value(item, mapping, package) for item in items)
        case {"module": module, "class": name, "fields": fields}:
            dataclass: Any = None
            if module.startswith(f"{package}."):
                dataclass = getattr(import_module(module), name, None)
            if not (isinstance(dataclass, type) and dataclasses.is_dataclass(dataclass)):
                raise ValueError(f"{module}.{name} is not a dataclass of {package}")
            return dataclass(**_map_value(fields, mapping, package))
    return index
