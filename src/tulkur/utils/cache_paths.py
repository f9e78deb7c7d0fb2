"""The location of the user's cache, and the digests that its keys are made of."""

import hashlib
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

DIGEST_LENGTH = 16  # hexadecimal digits


def create_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of the user's cache, and create it if it is missing.

    Raises:
        OSError: If it cannot be created, or if another user could write to it.
    """
    try:
        directory = _get_cache_root().expanduser() / name
    except RuntimeError as error:  # the user has no home directory
        raise OSError(str(error)) from None
    directory.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    if sys.platform != "win32":
        status = directory.stat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"another user can write to {directory}")
    return directory


def _get_cache_root() -> Path:
    if configured_directory := os.environ.get("TULKUR_CACHE_DIR"):
        return Path(configured_directory)
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or "~/AppData/Local", "tulkur")
    if sys.platform == "darwin":
        return Path("~/Library/Caches/tulkur")
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tulkur")


def compute_digest(data: bytes) -> str:
    """Return a short hexadecimal hash of `data`."""
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def compute_files_digest(paths: Iterable[Path]) -> str:
    """Return a short hexadecimal hash of the contents of the files, in order."""
    return compute_digest(b"\0".join(path.read_bytes() for path in paths))
