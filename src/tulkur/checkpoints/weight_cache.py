"""The disk cache of packed int8 weights.

An entry holds a model's config and vocabularies, and its packed weights. A later load maps those
weights and runs no importer, so processes share one copy in memory.
"""

import json
import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol, cast

import numpy as np

from tulkur.checkpoints.model_files import list_model_files
from tulkur.errors import TulkurError
from tulkur.ops import devices
from tulkur.ops.cpu.prepacked import Int8Tensors, PrepackedWeights
from tulkur.ops.interface import Floats
from tulkur.settings import InferenceSettings
from tulkur.utils.cache_paths import compute_digest, compute_files_digest, create_cache_directory
from tulkur.utils.disk_cache import DiskCache, read_cache_limit
from tulkur.utils.lines import PathLike
from tulkur.utils.mapped_arrays import count_array_bytes, map_arrays, write_arrays

log = logging.getLogger(__name__)
FORMAT = "tulkur-packed-weights"
VERSION = 1
MANIFEST_FILENAME = "manifest"  # the digest of a JSON object, a newline, and that object
ARRAYS_FILENAME = "arrays.bin"
MAX_MODEL_FILE_COUNT = 1000
# The code that determines the content of every entry: importers, networks and packing.
SOURCE_PATTERNS = (
    "checkpoints/*.py",
    "checkpoints/converters/*.py",
    "networks/*.py",
    "ops/*.py",
    "ops/cpu/*.py",
    "utils/mapped_arrays.py",
    "utils/simd.py",
)
SECOND_NS = 10**9
COARSE_TIMESTAMP_NS = 2 * SECOND_NS  # the resolution of FAT
FINE_TIMESTAMP_NS = SECOND_NS // 50  # an upper bound of a kernel's clock tick


class WeightedModel(Protocol):
    """A model whose weights the cache can replace."""

    weights: dict[str, Floats]


class ModelSource[Model: WeightedModel](ABC):
    """The files of a model, and its conversion to and from a cache entry.

    Args:
        path: The model's file or directory.
        extra_paths: The files outside `path` that the model is read from.
    """

    EXTRA_SOURCE_PATTERNS: ClassVar[tuple[str, ...]]
    """The code beyond SOURCE_PATTERNS that determines the content of an entry."""

    def __init__(self, name: PathLike, path: Path, extra_paths: Sequence[Path] = ()) -> None:
        self.name = name
        self.path = path.absolute()
        self.extra_paths = [path.absolute() for path in extra_paths]

    @abstractmethod
    def load_model(self) -> Model:
        """Read the model with its float weights."""

    @abstractmethod
    def pack_weights(self, model: Model) -> Int8Tensors | None:
        """Consume the weights of `model` and return them packed, or None if it is not cacheable."""

    @abstractmethod
    def serialize_description(self, model: Model) -> dict[str, bytes]:
        """Return the files, by name, that hold all of `model` but its weights."""

    @abstractmethod
    def read_description(self, directory: Path) -> Model:
        """Read the files of `serialize_description`, as a model without weights."""

    def check_description(self, model: Model, directory: Path) -> None:  # noqa: B027
        """Raise ValueError if the files in `directory` would not give back an equal `model`."""

    @cached_property
    def key(self) -> str:
        """The cache key of the packed weights on this machine."""
        code = _describe_code(self.EXTRA_SOURCE_PATTERNS)
        return compute_digest(
            repr((type(self).__name__, self.path, self.extra_paths, code)).encode()
        )

    def compute_revision(self) -> str:
        """Return a digest of the size, timestamps and inode of each file that may be read.

        Raises:
            OSError: If a file is so new that another change could leave its timestamps equal, or
                the directory has more than MAX_MODEL_FILE_COUNT files.
        """
        paths = _list_visible_files(self.path)
        records = []
        for path in sorted({*paths, *list_model_files([self.path]), *self.extra_paths}):
            status = path.stat()
            timestamps = (status.st_mtime_ns, status.st_ctime_ns)
            if any(map(_is_recent, timestamps)):
                raise OSError(f"{path} has just changed")
            records.append((path, status.st_size, status.st_ino, timestamps))
        return compute_digest(repr(records).encode())

    def load_float_weights(self, revision: str) -> dict[str, Floats]:
        """Read the float weights. Raises TulkurError if the files are no longer at `revision`."""
        weights = self.load_model().weights
        with suppress(OSError):
            if self.compute_revision() == revision:
                return weights
        raise TulkurError(f"the files of the model {self.name} changed after it was loaded")


def load_cached_model[Model: WeightedModel](
    source: ModelSource[Model], settings: InferenceSettings
) -> Model:
    """Load a model for inference. In int8, read it from the cache or add it there.

    The `weights` of a cached model are `PrepackedWeights`. A cache that cannot be used is skipped.

    Raises:
        TulkurError: If the model cannot be loaded, or TULKUR_CACHE_GB is invalid.
    """
    max_bytes = read_cache_limit()
    if not max_bytes or not _starts_in_int8(settings):
        return source.load_model()
    with ExitStack() as lock_stack:
        try:
            disk_cache = DiskCache(create_cache_directory("weights"), max_bytes)
            revision = source.compute_revision()
            if model := _read_entry(disk_cache, source, revision):
                return model
            lock_stack.enter_context(disk_cache.lock_key(source.key))
        except OSError as error:
            log.debug("Not caching the weights of %s: %s", source.name, error)
            return source.load_model()
        # Another process may have added the entry while this one waited for the lock.
        return _read_entry(disk_cache, source, revision) or _add_entry(disk_cache, source, revision)


def _starts_in_int8(settings: InferenceSettings) -> bool:
    if settings.device not in ("auto", "cpu"):
        return False
    _, precision = devices.choose_backend("cpu", settings.precision)
    return precision == "int8"


def _list_visible_files(directory: Path) -> list[Path]:
    """Return the files in a tree, without hidden ones. Raises OSError if it is too large."""
    paths = []
    for visited_count, (parent, children, names) in enumerate(os.walk(directory, followlinks=True)):
        children[:] = [name for name in children if not name.startswith(".")]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
        if visited_count + len(paths) > MAX_MODEL_FILE_COUNT:
            raise OSError(f"{directory} has more than {MAX_MODEL_FILE_COUNT} files")
    return paths


def _is_recent(timestamp_ns: int) -> bool:
    resolution_ns = FINE_TIMESTAMP_NS if timestamp_ns % SECOND_NS else COARSE_TIMESTAMP_NS
    return abs(time.time_ns() - timestamp_ns) < resolution_ns


@cache
def _describe_code(extra_patterns: tuple[str, ...]) -> tuple[object, ...]:
    """Return what determines the packed weights, apart from the model."""
    from tulkur.ops.cpu import cpu_features

    package_directory = Path(__file__).parents[1]
    patterns = SOURCE_PATTERNS + extra_patterns
    paths = sorted(path for pattern in patterns for path in package_directory.glob(pattern))
    return VERSION, compute_files_digest(paths), cpu_features.GEMM_ISA, np.__version__


def _read_entry[Model: WeightedModel](
    disk_cache: DiskCache, source: ModelSource[Model], revision: str
) -> Model | None:
    """Return the cached model, or None if its entry is missing or damaged."""
    directory = disk_cache.find_entry(source.key, revision)
    if directory is None:
        return None
    try:
        manifest = _read_manifest(directory)
        model = source.read_description(directory)
        tensors = map_arrays(manifest["arrays"], directory / ARRAYS_FILENAME, "tulkur.ops")
    except (OSError, ValueError, TulkurError) as error:
        log.debug("Ignoring the cache entry %s: %s", directory, error)
        return None
    _attach_tensors(model, tensors, source, revision)
    return model


def _read_manifest(directory: Path) -> dict[str, Any]:
    """Return an entry's manifest. Raises ValueError unless the entry's files match it."""
    digest, _, content = (directory / MANIFEST_FILENAME).read_bytes().partition(b"\n")
    if digest != compute_digest(content).encode():
        raise ValueError("the manifest is damaged")
    manifest = json.loads(content)
    description_digest = compute_files_digest(directory / name for name in manifest["files"])
    if description_digest != manifest["files_digest"]:
        raise ValueError("the config or a vocabulary is damaged")
    # A checksum would read every page of the arrays. They were synced before the entry appeared.
    if (directory / ARRAYS_FILENAME).stat().st_size != manifest["array_bytes"]:
        raise ValueError(f"{ARRAYS_FILENAME} is truncated")
    return manifest


def _attach_tensors(
    model: WeightedModel, tensors: Int8Tensors, source: ModelSource[Any], revision: str
) -> None:
    weights = PrepackedWeights(tensors, lambda: source.load_float_weights(revision))
    model.weights = cast(dict[str, Floats], weights)


def _add_entry[Model: WeightedModel](
    disk_cache: DiskCache, source: ModelSource[Model], revision: str
) -> Model:
    """Load and pack the model, and return it with mapped weights if they could be stored."""
    model = source.load_model()
    tensors = source.pack_weights(model)
    if tensors is None:
        return model
    _attach_tensors(model, tensors, source, revision)
    try:
        files = source.serialize_description(model)
        byte_count = count_array_bytes(tensors) + sum(map(len, files.values()))
        with disk_cache.insert_entry(source.key, revision, source.path, byte_count) as directory:
            _write_entry(directory, files, tensors)
            source.check_description(model, directory)
    except (OSError, ValueError, TypeError, TulkurError) as error:
        log.debug("Not caching the weights of %s: %s", source.name, error)
        return model
    return _read_entry(disk_cache, source, revision) or model


def _write_entry(directory: Path, files: dict[str, bytes], tensors: Int8Tensors) -> None:
    for name, content in files.items():
        (directory / name).write_bytes(content)
    index = write_arrays(tensors, directory / ARRAYS_FILENAME)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "files": list(files),
        "files_digest": compute_files_digest(directory / name for name in files),
        "array_bytes": (directory / ARRAYS_FILENAME).stat().st_size,
        "arrays": index,
    }
    content = json.dumps(manifest).encode()
    (directory / MANIFEST_FILENAME).write_bytes(compute_digest(content).encode() + b"\n" + content)
