"""A cache of immutable directories, with atomic insertion and least-recently-used eviction.

An entry is named `<key>-<revision>`, both digests. A key has one revision at a time.
"""

import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tulkur.errors import TulkurError
from tulkur.utils.files import register_temporary_path, remove_temporary_path

DEFAULT_CACHE_GIGABYTES = 16
LOCK_TIMEOUT_SECONDS = 600
LOCK_KEY_DIGITS = 2  # keys that start alike share a lock, which bounds the number of lock files
ABANDONED_AFTER_SECONDS = 3600  # the age of a partial entry whose writer must have been killed
ORIGIN_FILENAME = "origin"
PARTIAL_PREFIX = ".partial-"
_ENTRY_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")


def read_cache_limit() -> int:
    """Return the size limit in bytes that TULKUR_CACHE_GB sets. 0 disables the cache."""
    text = os.environ.get("TULKUR_CACHE_GB") or DEFAULT_CACHE_GIGABYTES
    with suppress(ValueError):
        if 0 <= float(text) * 1e9 < math.inf:
            return int(float(text) * 1e9)
    raise TulkurError(f"TULKUR_CACHE_GB: expected a number of gigabytes, or 0, got {text!r}")


class DiskCache:
    """The entries in `directory`, which together hold at most `max_bytes`."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory = directory
        self.max_bytes = max_bytes

    def find_entry(self, key: str, revision: str) -> Path | None:
        """Return the entry's directory and mark it as recently used, or return None."""
        path = self.directory / f"{key}-{revision}"
        with suppress(OSError):  # a read-only cache can still be read
            os.utime(path)
        return path if path.is_dir() else None

    @contextmanager
    def lock_key(self, key: str) -> Iterator[None]:
        """Wait until no other process builds an entry for `key`. Raises OSError on failure."""
        from filelock import FileLock

        with FileLock(self.directory / f"{key[:LOCK_KEY_DIGITS]}.lock", LOCK_TIMEOUT_SECONDS):
            yield

    @contextmanager
    def insert_entry(
        self, key: str, revision: str, origin: Path, byte_count: int
    ) -> Iterator[Path]:
        """Yield an empty directory, which becomes the entry if the block succeeds.

        `origin` is the absolute path that the entry is derived from. This first evicts the
        revisions of `key`, the entries whose origin no longer exists, and enough others to fit
        `byte_count` bytes.

        Raises:
            OSError: If the entry exceeds `max_bytes` or the free space, or cannot be written.
        """
        if byte_count > self.max_bytes:
            raise OSError(f"{byte_count} bytes exceed the cache's limit of {self.max_bytes}")
        self._evict_entries(key, self.max_bytes - byte_count)
        if byte_count > shutil.disk_usage(self.directory).free:
            raise OSError(f"the disk of {self.directory} has less than {byte_count} bytes free")
        partial_directory = self.directory / f"{PARTIAL_PREFIX}{secrets.token_hex(8)}"
        register_temporary_path(partial_directory)
        try:
            partial_directory.mkdir(0o700)
            (partial_directory / ORIGIN_FILENAME).write_bytes(os.fsencode(origin))
            yield partial_directory
            for path in partial_directory.iterdir():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            partial_directory.rename(self.directory / f"{key}-{revision}")
        finally:
            remove_temporary_path(partial_directory)

    def _evict_entries(self, replaced_key: str, max_kept_bytes: int) -> None:
        """Delete entries, least recently used first. A process that maps one can still use it."""
        entries = []
        for path in list(self.directory.iterdir()):
            with suppress(FileNotFoundError):  # another process evicted it
                last_use_time = path.stat().st_mtime
                if path.name.startswith(PARTIAL_PREFIX):
                    if time.time() - last_use_time > ABANDONED_AFTER_SECONDS:
                        shutil.rmtree(path, ignore_errors=True)
                elif not _ENTRY_NAME.fullmatch(path.name):
                    continue
                elif path.name.startswith(f"{replaced_key}-") or not _has_origin(path):
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    byte_count = sum(file.stat().st_size for file in path.iterdir())
                    entries.append((last_use_time, byte_count, path))
        total_bytes = 0
        for _, byte_count, path in sorted(entries, reverse=True):
            total_bytes += byte_count
            if total_bytes > max_kept_bytes:
                shutil.rmtree(path, ignore_errors=True)


def _has_origin(entry_directory: Path) -> bool:
    try:
        return Path(os.fsdecode((entry_directory / ORIGIN_FILENAME).read_bytes())).exists()
    except OSError:
        return False
