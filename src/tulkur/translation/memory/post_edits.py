"""A file of post-edits that several processes append to, and each indexes as it grows.

The file is JSON Lines with the keys `source` and `target`, so it is also a corpus.
"""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from threading import Lock

from tulkur.errors import TulkurError
from tulkur.text.languages import Language
from tulkur.translation.memory.index import Entry, MemoryIndex, build_index
from tulkur.translation.memory.parsing import encode_text
from tulkur.translation.memory.storage import Languages, iter_entries

log = logging.getLogger(__name__)
MAX_POST_EDIT_LENGTH = 100_000  # characters of a side
MIN_UNMERGED_ENTRY_COUNT = 128  # a smaller index is rebuilt with the next post-edit
TAIL_BYTES = 256  # before the read offset; they reveal a file that was rewritten in place
LANGUAGE_KEYS = ("source_language", "target_language")


class PostEditFile:
    """The post-edits of one direction in a file that may hold several. It is thread-safe.

    New records get a new index, which is merged with the previous ones unless they are over twice
    as large. So there are few indexes, and each record is indexed only a few times.
    """

    def __init__(self, path: Path, languages: Languages) -> None:
        """Create the file if it is missing, and read it.

        Raises:
            TulkurError: If it cannot be created or read, or is not a file of post-edits.
        """
        self.path = path.absolute()
        self.languages = languages
        self._lock = Lock()
        self._indexes: list[MemoryIndex] = []
        self._file_state: tuple[int, ...] = ()
        self._inode = 0
        self._offset = 0  # bytes that are indexed
        self._tail = b""
        try:
            if not self.path.exists():
                self.path.touch(0o600)
            self._check_format()
        except OSError as error:
            raise TulkurError(f"cannot open --post-edits {path}: {error.strerror}") from None
        self.get_indexes()

    def _check_format(self) -> None:
        """Refuse a file of another format, which appending would damage."""
        if not self.path.is_file():
            raise TulkurError(f"--post-edits {self.path} is not a regular file")
        with self.path.open("rb") as file:
            lines = filter(None, (line.removeprefix(b"\xef\xbb\xbf").strip() for line in file))
            first_line = next(lines, b"")
        record_start = b'{"source": "'
        is_torn_record = first_line.startswith(record_start) or record_start.startswith(first_line)
        if not (is_torn_record or _parse_record(first_line)):
            raise TulkurError(
                f"--post-edits {self.path} is not UTF-8 JSON Lines with the keys source and "
                "target; name a new file, and give this one with --memory"
            )

    def append(self, source: str, target: str) -> None:
        """Write a post-edit to disk. Texts with equal line counts give one record for each line.

        Raises:
            TulkurError: If a side is blank, too long or not valid Unicode, or the write fails.
        """
        for name, text in (("source", source), ("target", target)):
            if not text.strip():
                raise TulkurError(f"the {name} of a post-edit is blank")
            if len(text) > MAX_POST_EDIT_LENGTH:
                raise TulkurError(
                    f"the {name} of a post-edit has {len(text):,} characters, and the limit is "
                    f"{MAX_POST_EDIT_LENGTH:,}"
                )
            if text.encode(errors="replace") != encode_text(text):
                raise TulkurError(f"the {name} of a post-edit has a lone surrogate")
        sources, targets = (
            list(filter(None, map(str.strip, text.split("\n")))) for text in (source, target)
        )
        if len(sources) != len(targets):
            sources = [" ".join(sources)]
            targets = [" ".join(targets)]
        language_fields = dict(zip(LANGUAGE_KEYS, self.languages, strict=True))
        lines = (
            json.dumps({"source": source, "target": target} | language_fields, ensure_ascii=False)
            for source, target in zip(sources, targets, strict=True)
        )
        self._append_bytes("".join(f"{line}\n" for line in lines).encode())

    def _append_bytes(self, data: bytes) -> None:
        from filelock import FileLock

        try:
            with FileLock(f"{self.path}.lock"), self.path.open("a+b") as file:
                file.seek(max(0, file.tell() - 1))
                has_torn_line = file.read(1) not in (b"", b"\n")
                file.write(b"\n" + data if has_torn_line else data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise TulkurError(f"cannot write --post-edits {self.path}: {error.strerror}") from None

    def get_indexes(self) -> list[MemoryIndex]:
        """Return the indexes, oldest first, after reading whatever was appended to the file."""
        with self._lock:
            try:
                status = self.path.stat()
                file_state = (status.st_ino, status.st_size, status.st_mtime_ns)
                if file_state != self._file_state:
                    self._add_entries(list(self._read_new_entries(status)))
                    self._file_state = file_state
            except FileNotFoundError:
                self._reset()
            except OSError as error:
                message = f"cannot read --post-edits {self.path}: {error.strerror}"
                raise TulkurError(message) from None
            return self._indexes

    def _reset(self) -> None:
        self._indexes = []
        self._file_state = ()
        self._offset = 0
        self._tail = b""

    def _read_new_entries(self, status: os.stat_result) -> Iterator[Entry]:
        """Yield the entries after the read offset, or all if the file was not just appended to."""
        with self.path.open("rb") as file:
            file.seek(self._offset - len(self._tail))
            has_grown = status.st_ino == self._inode and status.st_size > self._offset
            if not has_grown or file.read(len(self._tail)) != self._tail:
                self._reset()
                self._inode = status.st_ino
                file.seek(0)
            for line in file.read().splitlines(keepends=True):
                record = _parse_record(line)
                if not (record or line.endswith((b"\n", b"\r"))):  # a write may be in progress
                    break
                self._offset += len(line)
                self._tail = (self._tail + line)[-TAIL_BYTES:]
                if not record:
                    if line.strip():
                        log.warning("%s: skipping a damaged line: %r", self.path, line[:60])
                elif self._has_direction(record):
                    pair = (record["source"], record["target"])
                    # The sentences of a later post-edit replace those of any earlier one.
                    for entry in iter_entries([pair], self.languages):
                        yield entry._replace(is_derived=False)

    def _has_direction(self, record: dict[str, str]) -> bool:
        codes = (record.get(key) for key in LANGUAGE_KEYS)
        return all(
            not (language and code) or Language(str(code)).matches(language)
            for language, code in zip(self.languages, codes, strict=True)
        )

    def _add_entries(self, entries: list[Entry]) -> None:
        """Index `entries`. The list of indexes is replaced, since other threads may be reading."""
        if not entries:
            return
        indexes = self._indexes.copy()
        while indexes and len(indexes[-1]) <= max(2 * len(entries), MIN_UNMERGED_ENTRY_COUNT):
            previous = indexes.pop()
            entries = [*map(previous.get_entry, range(len(previous))), *entries]
        self._indexes = [*indexes, build_index(entries)]


def _parse_record(line: bytes) -> dict[str, str] | None:
    """Return the JSON object in `line`, or None unless it has a source and a target."""
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except ValueError, RecursionError:
        return None
    match record:
        case {"source": str(), "target": str()}:
            return record
    return None
