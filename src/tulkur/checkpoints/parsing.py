"""Reading a model's files, so that only I/O and parse errors are reported as damage."""

import gzip
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from safetensors import SafetensorError, deserialize, safe_open

from tulkur.errors import TulkurError
from tulkur.settings import describe_validation_error
from tulkur.text.tokenizer import SentencePieceTokenizer, list_tokens_by_id

MAX_REASON_LENGTH = 200
GIT_LFS_SIGNATURE = b"version https://git-lfs"
# zipfile raises RuntimeError for a header whose compression or encryption flags are damaged.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, UnicodeDecodeError, RuntimeError)
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {  # by the first bytes of a file
    b"\x1f\x8b\x08": gzip.open,
    b"\x28\xb5\x2f": zstd.open,
}
_SAFETENSORS_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "I8": "i1", "I64": "<i8"}
_SAFETENSORS_DTYPES |= {"U8": "u1", "I16": "<i2", "I32": "<i4", "BOOL": "?"}

type ModelPath = Path | zipfile.Path
"""A file or directory of a model, which may lie in a ZIP archive."""


class ConfigFile(BaseModel):
    """The base of the schemas of config files. Keys without a field are ignored."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())


@contextmanager
def report_damage(path: ModelPath, *parser_errors: type[Exception]) -> Iterator[None]:
    """Convert I/O errors and `parser_errors` into a TulkurError that names `path`.

    The block should hold only the call to the parser, so that no programming error is caught.
    """
    error_types: tuple[type[Exception], ...] = (OSError, *parser_errors)
    if isinstance(path, zipfile.Path):
        error_types += ZIP_ERRORS
    try:
        yield
    except error_types as error:
        if not path.is_file():
            raise TulkurError(f"the file {path} is missing") from error
        if isinstance(path, Path) and _is_git_lfs_pointer(path):
            raise TulkurError(
                f"{path} is a Git LFS pointer; run `git lfs pull` to fetch its content"
            ) from error
        reason = str(error).partition("\n")[0][:MAX_REASON_LENGTH] or type(error).__name__
        raise TulkurError(
            f"{path} is damaged or cut short ({reason}). Copy or download it again."
        ) from error


def list_directory(directory: ModelPath) -> list[ModelPath]:
    """Return the entries of `directory` by name, except the hidden ones."""
    names = sorted(path.name for path in directory.iterdir())
    return [directory / name for name in names if not name.startswith(".")]


def _is_git_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:  # a permission error is raised again here
        return file.read(len(GIT_LFS_SIGNATURE)) == GIT_LFS_SIGNATURE


@contextmanager
def open_model_file(path: ModelPath, *parser_errors: type[Exception]) -> Iterator[IO[bytes]]:
    """Open a binary file within `report_damage`, and decompress gzip or Zstandard data."""
    errors = (*parser_errors, EOFError, zlib.error, zstd.ZstdError)
    with report_damage(path, *errors), path.open("rb") as file:
        decompress = _DECOMPRESSORS.get(file.read(3), nullcontext)
        file.seek(0)
        with decompress(file) as content:
            yield content


def validate_content[T](content: Any, schema: type[T], path: ModelPath) -> T:
    """Return the parsed `content` of the file `path` as an instance of `schema`."""
    try:
        return TypeAdapter(schema).validate_python(content)
    except ValidationError as error:
        raise TulkurError(
            f"{path}: {describe_validation_error(error)[:MAX_REASON_LENGTH]}"
        ) from None


def read_json[T](path: ModelPath, schema: type[T]) -> T:
    """Parse a JSON file, and validate it against a type."""
    with report_damage(path, ValueError, RecursionError):
        content = json.loads(path.read_bytes())
    return validate_content(content, schema, path)


def parse_yaml[T](data: bytes, schema: type[T], path: Path) -> T:
    """Parse `data`, which is all or part of the file `path`. Empty data is an empty mapping."""
    import yaml

    with report_damage(path, yaml.YAMLError, RecursionError):
        content = yaml.safe_load(data)
    return validate_content(content or {}, schema, path)


def read_pieces(path: Path) -> list[str]:
    """Read a JSON table of pieces and ids, and return the pieces in id order."""
    return list_tokens_by_id(read_json(path, dict[str, int]))


def read_sentencepiece(path: ModelPath, pieces: list[str] | None = None) -> SentencePieceTokenizer:
    """Read a SentencePiece model. `pieces`, if provided, assign the ids."""
    with open_model_file(path, RuntimeError) as file:
        return SentencePieceTokenizer(file.read(), pieces)


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Read a safetensors file without PyTorch. bfloat16 becomes float32."""
    with report_damage(path, SafetensorError):
        # With the default backend, the mapped pages count as a second copy in memory.
        with safe_open(path, "numpy", backend="pread") as file:
            names = file.keys()
            if all(file.get_slice(name).get_dtype() in _SAFETENSORS_DTYPES for name in names):
                return {name: file.get_tensor(name) for name in names}
        entries = deserialize(path.read_bytes())
    tensors = {}
    while entries:
        name, entry = entries.pop()
        if entry["dtype"] == "BF16":
            values = decode_bfloat16(entry["data"])
        elif entry["dtype"] in _SAFETENSORS_DTYPES:
            values = np.frombuffer(entry["data"], _SAFETENSORS_DTYPES[entry["dtype"]])
        else:
            raise TulkurError(f"the weight {name} has the unsupported type {entry['dtype']}")
        tensors[name] = values.reshape(entry["shape"])
    return tensors


def decode_bfloat16(data: bytes | bytearray) -> np.ndarray:
    """Return bfloat16 values as float32, of which they are the upper halves."""
    return np.left_shift(np.frombuffer(data, "<u2"), 16, dtype=np.uint32).view(np.float32)
