"""Keeps translated files on disk, where every worker process can serve their download."""

import hashlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

LIFETIME_SECONDS = 600
MAX_TOTAL_BYTES = 1_000_000_000
MIN_FILE_BYTES = 100_000  # what a smaller file counts as, which limits the number of files
TOKEN_BYTES = 24


class StoreFullError(Exception):
    """The stored files have reached `MAX_TOTAL_BYTES`."""


class FileStore:
    """A private temporary directory, which is created on first use. Pickled copies share it.

    A file's download name starts with a random token. On disk it has the digest of that name, so
    neither a client's file name nor the token appears in a path.
    """

    def __init__(self) -> None:
        self._directory_name = f"tulkur-files-{secrets.token_hex(16)}"

    @property
    def directory(self) -> Path:
        """Raises `FileNotFoundError` if the system has no writable temporary directory."""
        return Path(tempfile.gettempdir(), self._directory_name)

    def add_file(self, filename: str, data: bytes) -> str:
        """Store `data`, and return its download name, which is `TOKEN.filename`.

        Raises:
            StoreFullError: If the unexpired files leave no space for it.
        """
        self.delete_expired()
        total_bytes = sum(max(status.st_size, MIN_FILE_BYTES) for _, status in self._iter_files())
        if total_bytes + len(data) > MAX_TOTAL_BYTES:
            raise StoreFullError
        download_name = f"{secrets.token_urlsafe(TOKEN_BYTES)}.{filename}"
        self.directory.mkdir(0o700, exist_ok=True)
        path = self._get_path(download_name)
        path.touch(0o600, exist_ok=False)
        path.write_bytes(data)
        return download_name

    def read_file(self, download_name: str) -> bytes | None:
        """Return the file with `download_name`, or None if there is none or it has expired."""
        path = self._get_path(download_name)
        try:
            return None if _is_expired(path.stat()) else path.read_bytes()
        except FileNotFoundError:
            return None

    def delete_expired(self) -> None:
        """Delete the files that are older than `LIFETIME_SECONDS`."""
        with suppress(FileNotFoundError):
            for path, status in self._iter_files():
                if _is_expired(status):
                    path.unlink(missing_ok=True)

    def delete_directory(self) -> None:
        """Delete the directory with all its files."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self.directory, ignore_errors=True)

    def _get_path(self, download_name: str) -> Path:
        return self.directory / hashlib.sha256(download_name.encode()).hexdigest()

    def _iter_files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.directory.glob("*"):
            with suppress(FileNotFoundError):  # another worker has deleted it
                yield path, path.stat()


def _is_expired(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > LIFETIME_SECONDS
