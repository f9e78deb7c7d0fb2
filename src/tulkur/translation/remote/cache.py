"""Stores a server's answers in a SQLite file, so that an interrupted job can resume."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from tulkur.errors import TulkurError

APPLICATION_ID = int.from_bytes(b"TLKR")
VERSION = 1
SUFFIX = ".tulkur-resume"


class AnswerCache:
    """A thread-safe map from a request's digest to its answer. The first write creates the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = Lock()
        self._is_closed = False
        self._connection: sqlite3.Connection | None = None

    def get(self, key: str) -> str | None:
        """Return the answer that is stored under `key`, or None."""
        if not self.path.exists():
            return None
        row = self._execute("SELECT answer FROM answers WHERE key = ?", key)
        return row[0] if row else None

    def put(self, key: str, answer: str) -> None:
        """Store an answer. Once this returns, it survives the termination of the process."""
        self._execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", key, answer)

    def close(self) -> None:
        """Close the file. Requests that are still being cancelled find the cache empty."""
        with self._lock:
            self._is_closed = True
            if self._connection:
                self._connection.close()

    def _execute(self, statement: str, *parameters: str) -> tuple[str] | None:
        with self._lock:
            if self._is_closed:
                return None
            try:
                connection = self._connection or self._connect()
                return connection.execute(statement, parameters).fetchone()
            except sqlite3.Error as error:
                is_damaged = not isinstance(error, sqlite3.OperationalError)
                advice = "; delete the file to start again" if is_damaged else ""
                raise TulkurError(f"cannot use {self.path} to resume: {error}{advice}") from None

    def _connect(self) -> sqlite3.Connection:
        if not self.path.exists():
            self.path.touch(0o600)  # it holds the user's text
        connection = sqlite3.connect(self.path, timeout=0, autocommit=True, check_same_thread=False)
        try:
            _initialize_database(connection)
        except sqlite3.Error:
            connection.close()
            raise
        self._connection = connection
        return connection


def _initialize_database(connection: sqlite3.Connection) -> None:
    """Lock the database, and create its table if it is new.

    Raises:
        sqlite3.DatabaseError: If it has another format or version.
    """
    # With an exclusive lock, the write-ahead log needs no shared memory, so it works on NFS too.
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    if not connection.execute("SELECT 1 FROM sqlite_schema").fetchone():
        connection.executescript(
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION};"
            "CREATE TABLE answers (key TEXT PRIMARY KEY, answer TEXT NOT NULL)"
        )
    header = connection.execute("SELECT * FROM pragma_application_id, pragma_user_version")
    if header.fetchone() != (APPLICATION_ID, VERSION):
        raise sqlite3.DatabaseError(f"not a file of Tulkur's answers in version {VERSION}")
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")


@contextmanager
def open_answer_cache(output_path: Path) -> Iterator[AnswerCache]:
    """Yield the cache beside `output_path`, and delete it if the block succeeds."""
    cache = AnswerCache(Path(f"{output_path.resolve()}{SUFFIX}"))
    try:
        cache.get("")  # reports a damaged or locked file before any request is paid for
        yield cache
    finally:
        cache.close()
    cache.path.unlink(missing_ok=True)
