"""Starts the worker processes of a server, replaces those that exit, and stops them.

uvicorn's supervisor cannot relay a start-up error, kills a worker that holds the GIL while it loads
a model, and leaves its workers running when it is killed itself.
"""

import logging
import multiprocessing
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Unpack

from tulkur.errors import TulkurError, require_extra
from tulkur.options import ServerOptions
from tulkur.server.counters import allocate_counters
from tulkur.server.file_store import FileStore
from tulkur.server.listener import announce_server, format_url, open_listener
from tulkur.server.settings import ServerSettings, parse_argument
from tulkur.server.worker import Message, WorkerConfig, run_worker
from tulkur.settings import count_available_cores
from tulkur.translation.remote.settings import is_remote_address

log = logging.getLogger(__name__)
RETRY_DELAY_SECONDS = 5.0  # after a replacement worker fails to start


@dataclass
class _Worker:
    index: int
    process: BaseProcess
    connection: Connection
    is_loaded: bool = False
    load_error: Exception | None = None


def serve(models: Sequence[str], **options: Unpack[ServerOptions]) -> None:
    """Serve until an interrupt or SIGTERM. Options are the fields of `ServerSettings`."""
    settings = ServerSettings(**options)
    if settings.workers == 1:
        with require_extra("server", "tulkur serve"):
            from tulkur.server.app import Server

        run_server = Server(models, **options).run_as_process
    else:
        run_server = Supervisor(models, settings, open_listener(settings)).run
    with suppress(KeyboardInterrupt):
        run_server()


def derive_worker_settings(
    settings: ServerSettings, names: Sequence[str], index: int
) -> ServerSettings:
    """Return `settings` with one worker's share of the threads and of a remote model's requests."""

    def compute_share(total: int) -> int:
        return max(1, len(range(index, total, settings.workers)))

    if any(is_remote_address(parse_argument(name).value) for name in names):
        settings = settings.replace(remote_concurrency=compute_share(settings.remote_concurrency))
    return settings.replace(threads=compute_share(settings.threads or count_available_cores()))


class Supervisor:
    """Runs `settings.workers` processes that serve the models `names` on `listener`."""

    def __init__(
        self, names: Sequence[str], settings: ServerSettings, listener: socket.socket
    ) -> None:
        self.names = list(names)
        self.settings = settings
        self.listener = listener
        self.counters = allocate_counters(settings.workers)
        self.file_store = FileStore()
        self.workers: list[_Worker] = []
        self.has_loaded_models = False
        self.is_serving = False

    def run(self) -> None:
        """Serve until a signal raises an exception here. Must run on the main thread.

        Raises:
            TulkurError: If a worker cannot load the models at start-up, or none is left later.
        """
        try:
            # One worker downloads, converts and compiles, and the others read its caches.
            self._start_worker(0)
            self._handle_messages_until(self._are_workers_loaded)
            self.has_loaded_models = True
            for index in range(1, self.settings.workers):
                self._start_worker(index)
            self._handle_messages_until(self._are_workers_loaded)
            self.is_serving = True
            for worker in self.workers:
                _send_start_message(worker)
            announce_server(format_url(self.listener, self.settings), self.settings)
            self._handle_messages_until(lambda: False)
        finally:
            self._stop_workers()
            self.file_store.delete_directory()

    def _are_workers_loaded(self) -> bool:
        return all(worker.is_loaded for worker in self.workers)

    def _start_worker(self, index: int, delay_seconds: float = 0.0) -> None:
        config = WorkerConfig(
            names=self.names,
            settings=derive_worker_settings(self.settings, self.names, index),
            listener=self.listener,
            counters=self.counters,
            file_store=self.file_store,
            worker_index=index,
            log_level=log.getEffectiveLevel(),
            delay_seconds=delay_seconds,
        )
        # A forked process could not use a GPU, and on macOS it may crash.
        context = multiprocessing.get_context("spawn")
        connection, worker_connection = context.Pipe()
        process = context.Process(target=run_worker, args=(config, worker_connection))
        # A terminal sends Ctrl-C to every process. The worker inherits this, and ignores it.
        interrupt_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            process.start()
            self.workers.append(_Worker(index, process, connection))
        finally:
            signal.signal(signal.SIGINT, interrupt_handler)
            worker_connection.close()

    def _handle_messages_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            ready = wait([worker.connection for worker in self.workers])
            for worker in [worker for worker in self.workers if worker.connection in ready]:
                if not self._receive_message(worker):
                    self._replace_worker(worker)

    def _receive_message(self, worker: _Worker) -> bool:
        """Handle the next message of `worker`. Return False instead if it has exited."""
        try:
            message = worker.connection.recv()
        except EOFError, OSError:
            return False
        if isinstance(message, logging.LogRecord):
            # While they load, later workers repeat the first one's messages.
            if worker.is_loaded or not self.has_loaded_models:
                logging.getLogger(message.name).handle(message)
        elif isinstance(message, Exception):
            worker.load_error = message
        else:
            worker.is_loaded = True
            if self.is_serving:
                _send_start_message(worker)
        return True

    def _replace_worker(self, worker: _Worker) -> None:
        """Start another worker for one that has exited, or raise the reason if that is futile."""
        self._remove_worker(worker)
        reason = f"worker process {worker.process.pid} {_describe_exit(worker.process)}"
        if self.is_serving and worker.is_loaded:
            log.warning("The %s; starting another.", reason)
            self._start_worker(worker.index)
            return
        error = worker.load_error or TulkurError(f"{reason} during start-up")
        if not (self.is_serving and any(other.is_loaded for other in self.workers)):
            raise error
        log.error("Cannot replace a worker, retrying in %g s: %s", RETRY_DELAY_SECONDS, error)
        self._start_worker(worker.index, RETRY_DELAY_SECONDS)

    def _remove_worker(self, worker: _Worker) -> None:
        worker.connection.close()
        worker.process.join()
        self.workers.remove(worker)
        self.counters[worker.index].reset_gauges()

    def _stop_workers(self) -> None:
        """Let the workers finish their requests. A further interrupt kills them."""
        self.is_serving = False
        self.listener.close()
        try:
            for worker in self.workers:
                with suppress(OSError):  # it has exited
                    worker.connection.send(Message.STOP)
            while self.workers:
                worker = self.workers[0]
                if not self._receive_message(worker):
                    self._remove_worker(worker)
        finally:
            for worker in self.workers:
                worker.process.kill()
                worker.process.join()


def _send_start_message(worker: _Worker) -> None:
    with suppress(OSError):  # it has exited, which the next read reports
        worker.connection.send(Message.START)


def _describe_exit(process: BaseProcess) -> str:
    exit_code = process.exitcode or 0
    if exit_code < 0:
        return f"was killed by signal {-exit_code}"
    return f"exited with status {exit_code}"
