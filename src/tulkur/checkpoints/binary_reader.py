"""Sequential reading of a binary model file whose size fields cannot be trusted."""

import math
import struct
import zipfile
from collections.abc import Sequence
from typing import IO

import numpy as np

from tulkur.checkpoints.parsing import ModelPath

# Weights compress by a factor below 2, and vocabularies by one below 10.
MAX_COMPRESSION_RATIO = 20
SMALL_FILE_BYTES = 64 * 2**20  # any compression ratio is accepted up to this size


def compute_decompression_limit(compressed_size: int) -> int:
    """Return the maximum number of bytes that a model file of `compressed_size` may expand to."""
    return max(SMALL_FILE_BYTES, MAX_COMPRESSION_RATIO * compressed_size)


class BinaryReader:
    """Reads little-endian values, at most `max_bytes` in total.

    Each method raises ValueError if the stream is shorter than the requested value.
    """

    def __init__(self, file: IO[bytes], max_bytes: int) -> None:
        self._file = file
        self._max_bytes = max_bytes
        self._offset = 0

    def read_bytes(self, count: int) -> bytes:
        """Read exactly `count` bytes."""
        if not 0 <= count <= self._max_bytes - self._offset:
            raise ValueError(f"the field at byte {self._offset} has the invalid size {count}")
        data = self._file.read(count)
        self._offset += len(data)
        if len(data) < count:
            raise ValueError(f"it ends at byte {self._offset}, {count - len(data)} bytes early")
        return data

    def read_integer(self, format_code: str) -> int:
        """Read one integer, whose type is the `struct` format character `format_code`."""
        layout = f"<{format_code}"
        (value,) = struct.unpack(layout, self.read_bytes(struct.calcsize(layout)))
        return int(value)

    def read_array(self, dtype: np.dtype | str, shape: Sequence[int]) -> np.ndarray:
        """Read a read-only array in row-major order."""
        data = self.read_bytes(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(data, dtype).reshape(shape)

    def check_end(self) -> None:
        """Raise ValueError unless the stream has ended. A decompressor verifies its CRC here."""
        if self._file.read(1):
            raise ValueError(f"it has unexpected data after byte {self._offset}")


def get_file_size(path: ModelPath) -> int:
    """Return the size in bytes of a file, or the uncompressed size of a ZIP member."""
    if isinstance(path, zipfile.Path):
        return path.root.getinfo(path.at).file_size
    return path.stat().st_size
