"""Reading `pytorch_model.bin` without PyTorch, and without executing anything that it names.

Both the zip format and the format from before PyTorch 1.6 hold a pickled state dict and raw
storages. The unpickler builds only descriptions of tensors, which are checked before use.
"""

import math
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from tulkur.checkpoints.parsing import ZIP_ERRORS, decode_bfloat16, report_damage, validate_content
from tulkur.errors import TulkurError

ZIP_SIGNATURE = b"PK\x03\x04"
LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
LEGACY_SIZE_BYTES = 8
READ_BLOCK_BYTES = 1 << 24
_DTYPES = {
    "BFloat16Storage": "<u2",
    "HalfStorage": "<f2",
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "BoolStorage": "?",
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "<i2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
}
# Besides its own error, the pickle module raises these for malformed input.
_PICKLE_ERRORS = (AttributeError, EOFError, IndexError, MemoryError, OverflowError, TypeError)


class Storage(NamedTuple):
    key: str
    type_name: str
    element_count: NonNegativeInt

    @property
    def byte_count(self) -> int:
        return self.element_count * np.dtype(_DTYPES[self.type_name]).itemsize


class TensorView(NamedTuple):
    storage: Storage
    offset: NonNegativeInt
    shape: tuple[NonNegativeInt, ...]
    strides: tuple[NonNegativeInt, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds containers, numbers, strings and tuples that describe tensors, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: (storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _DTYPES:
                return name
        raise TulkurError(
            f"its PyTorch checkpoint refers to {module}.{name}, which is not run; "
            "only a state dict of tensors is read"
        )

    def persistent_load(self, persistent_id: Any) -> tuple[Any, ...]:
        _, type_name, key, _device, element_count, *view_metadata = persistent_id
        if type_name not in _DTYPES or any(view_metadata):
            raise pickle.UnpicklingError("unsupported storage")
        return key, type_name, element_count


def read_torch_checkpoint(path: Path) -> dict[str, np.ndarray]:
    """Return the state dict in `path`. bfloat16 becomes float32."""
    with report_damage(path, pickle.UnpicklingError, *ZIP_ERRORS), path.open("rb") as file:
        is_zip = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
        file.seek(0)
        views, arrays = _read_zip(file, path) if is_zip else _read_legacy(file, path)
        return {name: _build_tensor(name, view, arrays) for name, view in views.items()}


def _unpickle(file: IO[bytes]) -> Any:
    try:
        return _RestrictedUnpickler(file, encoding="utf-8").load()
    except (ValueError, *_PICKLE_ERRORS) as error:
        raise pickle.UnpicklingError(str(error)) from error


def _read_state_dict(
    file: IO[bytes], path: Path
) -> tuple[dict[str, TensorView], dict[str, Storage]]:
    """Return the tensors by name and their storages by key."""
    views = validate_content(_unpickle(file), dict[str, TensorView], path)
    storages = {view.storage.key: view.storage for view in views.values()}
    if any(storage.type_name not in _DTYPES for storage in storages.values()):
        raise pickle.UnpicklingError("unsupported storage")
    if sum(storage.byte_count for storage in storages.values()) > path.stat().st_size:
        raise EOFError("the tensors are larger than the file")
    return views, storages


def _read_zip(
    file: IO[bytes], path: Path
) -> tuple[dict[str, TensorView], dict[Storage, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}

        def open_member(name: str) -> IO[bytes]:
            if name not in members:
                raise zipfile.BadZipFile(f"the archive lacks {name}")
            return archive.open(members[name])

        if "byteorder" in members:
            with open_member("byteorder") as member:
                if member.read(len("little")) != b"little":
                    raise TulkurError(f"{path} is big-endian, which is not supported")
        with open_member("data.pkl") as member:
            views, storages = _read_state_dict(member, path)
        arrays = {}
        for key, storage in storages.items():
            with open_member(f"data/{key}") as member:
                arrays[storage] = _read_storage(member, storage)
    return views, arrays


def _read_legacy(
    file: IO[bytes], path: Path
) -> tuple[dict[str, TensorView], dict[Storage, np.ndarray]]:
    if _unpickle(file) != LEGACY_MAGIC_NUMBER:
        raise pickle.UnpicklingError("not a PyTorch checkpoint")
    _protocol_version = _unpickle(file)
    _system_information = _unpickle(file)  # storages are little-endian on every system
    views, storages = _read_state_dict(file, path)
    arrays = {}
    for key in validate_content(_unpickle(file), list[str], path):
        element_count = int.from_bytes(file.read(LEGACY_SIZE_BYTES), "little")
        if key not in storages or element_count != storages[key].element_count:
            raise pickle.UnpicklingError(f"storage {key} has the unexpected size {element_count}")
        arrays[storages[key]] = _read_storage(file, storages[key])
    return views, arrays


def _read_storage(file: IO[bytes], storage: Storage) -> np.ndarray:
    data = bytearray()  # filled in blocks, so that a large storage is never in memory twice
    while block := file.read(min(READ_BLOCK_BYTES, storage.byte_count - len(data))):
        data += block
    if len(data) != storage.byte_count:
        raise EOFError(f"storage {storage.key} has {len(data)} of {storage.byte_count} bytes")
    if storage.type_name == "BFloat16Storage":
        return decode_bfloat16(data)
    return np.frombuffer(data, _DTYPES[storage.type_name])


def _build_tensor(name: str, view: TensorView, arrays: dict[Storage, np.ndarray]) -> np.ndarray:
    array = arrays.get(view.storage)
    if array is None or math.prod(view.shape) > array.size:
        raise pickle.UnpicklingError(f"tensor {name} does not fit its storage")
    byte_strides = [stride * array.itemsize for stride in view.strides]
    try:  # NumPy checks that the view stays inside the buffer
        return np.ndarray(
            view.shape, array.dtype, array, view.offset * array.itemsize, byte_strides
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise pickle.UnpicklingError(f"tensor {name} does not fit its storage") from error
