"""The entry point of a worker process, and its messages to and from the supervisor."""

import logging
import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from threading import Event, Lock, Thread
from typing import NamedTuple

from tulkur.errors import TulkurError, require_extra
from tulkur.server.counters import CounterArray
from tulkur.server.file_store import FileStore
from tulkur.server.settings import ServerSettings
from tulkur.utils.files import exit_on_termination_signals

ORPHAN_TIMEOUT_SECONDS = 10.0  # for accepted requests, after the supervisor was killed
START_POLL_SECONDS = 0.1


class Message(Enum):
    """A worker also sends its log records, and the exception that stopped its start-up."""

    LOADED = auto()  # from a worker
    START = auto()
    STOP = auto()


class WorkerConfig(NamedTuple):
    """What the supervisor passes to a new worker."""

    names: Sequence[str]
    settings: ServerSettings  # with this worker's share of the threads
    listener: socket.socket
    counters: CounterArray
    file_store: FileStore
    worker_index: int
    log_level: int
    delay_seconds: float  # before it loads the models


class _SupervisorQueue:
    """The queue of a `QueueHandler`, for any thread's messages to the supervisor."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = Lock()

    def put_nowait(self, message: object) -> None:
        """Send `message`, unless the supervisor has exited."""
        with self._lock, suppress(OSError):
            self._connection.send(message)


def run_worker(config: WorkerConfig, connection: Connection) -> None:
    """Load the models, and serve from `Message.START` until `Message.STOP` or SIGTERM."""
    queue = _SupervisorQueue(connection)
    logger = logging.getLogger("tulkur")
    logger.addHandler(QueueHandler(queue))  # type: ignore[arg-type]
    logger.setLevel(config.log_level)
    logger.propagate = False
    may_start = Event()
    with exit_on_termination_signals():
        Thread(target=_watch_supervisor, args=(connection, may_start), daemon=True).start()
        _wait_for_event(may_start, config.delay_seconds)
        try:
            with require_extra("server", "tulkur serve"):
                from tulkur.server.app import WorkerServer

            server = WorkerServer(config)
        except (TulkurError, OSError) as error:
            queue.put_nowait(error)
            return
        queue.put_nowait(Message.LOADED)
        _wait_for_event(may_start)
        server.run_as_process()


def _wait_for_event(event: Event, timeout: float = float("inf")) -> None:
    """Wait in short intervals, since a signal that another thread raises interrupts no wait."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and not event.wait(START_POLL_SECONDS):
        pass


def _watch_supervisor(connection: Connection, may_start: Event) -> None:
    """Set `may_start` on `Message.START`. Terminate on `Message.STOP`, or if the pipe closes."""
    with suppress(EOFError, OSError):
        while connection.recv() is Message.START:
            may_start.set()
        signal.raise_signal(signal.SIGTERM)
        connection.recv()  # raises an exception if the supervisor is killed while it waits
    signal.raise_signal(signal.SIGTERM)
    time.sleep(ORPHAN_TIMEOUT_SECONDS)
    os._exit(1)
