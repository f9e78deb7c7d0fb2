"""Replacing several files and directories as one transaction, under a lock.

The renames are listed in a journal first. An exception rolls them back at once. After a kill,
`recover_transaction` does. Every old path is moved away before the first new one arrives, so old
and new files are never side by side.
"""

import logging
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from tulkur.errors import TulkurError
from tulkur.utils.files import copy_permissions
from tulkur.utils.manifest import read_manifest, write_manifest

log = logging.getLogger(__name__)
FORMAT = "tulkur-transaction"
VERSION = 1
BACKUP_PREFIX = ".replaced-"


class Move(NamedTuple):
    """A rename that is part of a transaction."""

    source: Path
    target: Path


def replace_paths(moves: Sequence[Move], removals: Collection[Path], journal_path: Path) -> None:
    """Rename each source to its target in order, and delete `removals`: all of it, or nothing.

    An existing target is deleted, unless it is the source of an earlier move. A file that is
    replaced keeps its permissions. The caller holds a lock, and has closed all of these files.
    """
    _delete_backups(journal_path)
    sources = {move.source for move in moves}
    old_paths = dict.fromkeys([*(move.target for move in moves), *removals])
    backups = [
        Move(path, path.with_name(f"{BACKUP_PREFIX}{path.name}"))
        for path in old_paths
        if path not in sources and os.path.lexists(path)
    ]
    for backup in backups:
        remove_path(backup.target)
    for move in moves:
        move.target.parent.mkdir(parents=True, exist_ok=True)
        if move.target.is_file():
            copy_permissions(move.target.stat(), move.source)
    renames = [*backups, *moves]
    entries = [[_relativize_path(path, journal_path.parent) for path in move] for move in renames]
    try:
        write_manifest(journal_path, FORMAT, VERSION, {"renames": entries})
        for move in renames:
            move.source.replace(move.target)
        journal_path.replace(_get_committed_path(journal_path))  # the commit point
    except BaseException:
        with suppress(OSError):  # the journal remains, so the next run tries again
            _roll_back(journal_path)
        raise
    try:
        _delete_backups(journal_path)
    except OSError as error:
        log.warning("The new results are complete, but a replaced file remains: %s", error)


def recover_transaction(journal_path: Path, directories: Collection[Path]) -> None:
    """Roll back an interrupted transaction, or delete the backups of a committed one.

    Raises:
        TulkurError: If the journal names a path that is outside all of `directories`.
    """
    allowed_directories = {directory.resolve() for directory in directories}
    for path in (journal_path, _get_committed_path(journal_path)):
        for move in _read_renames(path):
            if not all(allowed_directories & set(moved_path.parents) for moved_path in move):
                raise TulkurError(
                    f"{path} records an interrupted replacement of {move.source}. Repeat the "
                    "command that wrote it, or delete that file."
                )
    _roll_back(journal_path)
    _delete_backups(journal_path)


def _get_committed_path(journal_path: Path) -> Path:
    return journal_path.with_suffix(".committed")


def _relativize_path(path: Path, directory: Path) -> str:
    """Return a path that stays valid if the output directory is moved or copied."""
    absolute_path = path.parent.resolve() / path.name
    try:
        return os.path.relpath(absolute_path, directory.resolve())
    except ValueError:  # another drive on Windows
        return str(absolute_path)


def _read_renames(journal_path: Path) -> list[Move]:
    if not journal_path.exists():
        return []
    directory = journal_path.parent.resolve()
    entries = read_manifest(journal_path, FORMAT, VERSION)["renames"]
    return [
        Move(*(Path(os.path.normpath(directory / name)) for name in entry)) for entry in entries
    ]


def _roll_back(journal_path: Path) -> None:
    """Undo the renames that took place. This can be interrupted and repeated."""
    for move in reversed(_read_renames(journal_path)):
        if os.path.lexists(move.target) and not os.path.lexists(move.source):
            move.source.parent.mkdir(parents=True, exist_ok=True)
            move.target.replace(move.source)
    journal_path.unlink(missing_ok=True)


def _delete_backups(journal_path: Path) -> None:
    committed_path = _get_committed_path(journal_path)
    if not committed_path.exists():
        return
    errors = []
    for move in _read_renames(committed_path):
        if move.target.name.startswith(BACKUP_PREFIX):
            try:
                remove_path(move.target)
            except OSError as error:  # delete the others, which may free the disk
                errors.append(error)
    if errors:
        raise errors[0]
    committed_path.unlink()


def remove_path(path: Path) -> None:
    """Delete a file, a link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


@contextmanager
def open_staging_directory(path: Path, journal_path: Path) -> Iterator[Path]:
    """Create an empty directory for new files, and delete it at the end of the block.

    It is kept while `journal_path` awaits a rollback, which tells a completed rename by the
    absence of its source.
    """
    remove_path(path)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        if not journal_path.exists():
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def hold_lock(lock_path: Path, output_path: Path) -> Iterator[None]:
    """Hold `lock_path` for the block, and then delete it.

    Raises:
        TulkurError: If another run holds it. The message names `output_path`.
    """
    try:
        lock = FileLock(lock_path, timeout=0).acquire()
    except Timeout:
        raise TulkurError(f"another run is writing to {output_path} now") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses while it is open; filelock deletes it there
                lock_path.unlink()
