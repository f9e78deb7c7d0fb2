"""Atomic writes, and temporary files that are removed even if the process is terminated."""

import os
import secrets
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

# SIGHUP does not exist on Windows, and SIGBREAK exists only there.
TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]
MAX_NAME_SUFFIX_LENGTH = 50  # keeps a temporary name under 255 bytes in any script

_temporary_paths: set[Path] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_temporary_paths.clear)  # they belong to the parent


def register_temporary_path(path: Path) -> None:
    """Delete the file or directory `path` if a termination signal ends this process.

    A handler is installed only for signals that have the default action, and the process still
    dies of the signal. An application's handlers are left in place.
    """
    _temporary_paths.add(path)
    if threading.current_thread() is threading.main_thread():
        for signal_number in TERMINATION_SIGNALS:
            if signal.getsignal(signal_number) == signal.SIG_DFL:
                signal.signal(signal_number, _remove_paths_and_terminate)


def remove_temporary_path(path: Path) -> None:
    """Delete `path` if this process registered it."""
    if path not in _temporary_paths:
        return
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):  # Windows cannot delete a file that is still open
            path.unlink()
    _temporary_paths.discard(path)


def _remove_paths_and_terminate(signal_number: int, _frame: FrameType | None) -> None:
    for path in list(_temporary_paths):
        remove_temporary_path(path)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


@contextmanager
def exit_on_termination_signals() -> Iterator[None]:
    """Raise `SystemExit(128 + signal)` on a termination signal, so that all cleanup code runs.

    A second signal ends the process at once. Ignored signals, as under `nohup`, stay ignored.
    """

    def raise_system_exit(signal_number: int, _frame: FrameType | None) -> None:
        signal.signal(signal_number, _remove_paths_and_terminate)
        raise SystemExit(128 + signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in TERMINATION_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                previous_handlers[signal_number] = signal.signal(signal_number, raise_system_exit)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def create_temporary_file() -> Path:
    """Create an empty private file. The caller deletes it with `remove_temporary_path`.

    The file is closed, so that Windows lets it be opened by name.
    """
    path = Path(tempfile.gettempdir(), f"tulkur-{secrets.token_hex(8)}")
    register_temporary_path(path)
    path.touch(0o600, exist_ok=False)
    return path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file with the same suffix, and rename it to `path` on success.

    A file that is replaced keeps its mode and, where permitted, its owner and group. The caller
    must close the temporary file before the block ends.
    """
    name = f".partial-{secrets.token_hex(4)}-{path.name[-MAX_NAME_SUFFIX_LENGTH:]}"
    partial = path.absolute().with_name(name)
    previous_status = path.stat() if path.exists() else None
    register_temporary_path(partial)
    try:
        try:
            partial.touch(0o600 if previous_status else 0o666, exist_ok=False)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        status = previous_status or partial.stat()
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        copy_permissions(status, partial)
        partial.replace(path)
    finally:
        remove_temporary_path(partial)


def copy_permissions(status: os.stat_result, path: Path) -> None:
    """Apply the owner, group and mode in `status`, as far as the user and file system allow."""
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(status.st_mode))
