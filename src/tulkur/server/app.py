"""Builds the ASGI application and runs it on uvicorn."""

import asyncio
import gc
import os
import signal
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from types import FrameType
from typing import Unpack

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tulkur.errors import TulkurError
from tulkur.options import ServerOptions
from tulkur.server.connection import HttpProtocol
from tulkur.server.counters import OTHER_PATH, allocate_counters
from tulkur.server.listener import accept_connections, announce_server, format_url, open_listener
from tulkur.server.middleware import RequestGuardMiddleware
from tulkur.server.registry import ModelRegistry
from tulkur.server.routes import add_routes
from tulkur.server.service import Service, build_error_response
from tulkur.server.settings import ServerSettings
from tulkur.server.worker import WorkerConfig

MAX_CONNECTIONS = 4096
KEEP_ALIVE_TIMEOUT_SECONDS = 5
SHUTDOWN_WRITE_TIMEOUT_SECONDS = 5  # for clients to read the last responses
WEBSOCKET_PING_SECONDS = 20  # both the interval and the timeout
FILE_CLEANUP_TICKS = 300  # uvicorn ticks ten times a second
# The event loop may wait for the GIL for one interval per thread that runs Python code.
TEXT_THREAD_COUNT = 4
GIL_SWITCH_INTERVAL_SECONDS = 0.001


def create_app(service: Service) -> ASGIApp:
    """Return the ASGI application, with its routes, error handlers and middleware."""
    app = FastAPI(title="Tulkur", version=version("tulkur"), docs_url=None, redoc_url=None)
    add_routes(app, service)
    for route in app.routes:
        service.metrics.register_path(getattr(route, "path", OTHER_PATH))

    @app.exception_handler(TulkurError)
    @app.exception_handler(HTTPException)
    async def handle_error(request: Request, error: Exception) -> Response:
        return build_error_response(error, request.scope["path"])

    guarded_app = RequestGuardMiddleware(app, service)
    origins = service.settings.allow_origin
    if not origins:
        return guarded_app
    return CORSMiddleware(guarded_app, origins, allow_methods=["GET", "POST"], allow_headers=["*"])


class BaseServer(uvicorn.Server):
    """A uvicorn server for `service`, which finishes its accepted work before it shuts down."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        settings = service.settings
        self.service = service
        self.socket = listener
        config = uvicorn.Config(
            create_app(service),
            http=HttpProtocol,
            proxy_headers=False,
            server_header=False,
            access_log=False,  # it would hold the text of queries
            log_level="error",
            limit_concurrency=MAX_CONNECTIONS // settings.workers,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_WRITE_TIMEOUT_SECONDS,
            ws_max_size=settings.max_bytes,
            ws_ping_interval=WEBSOCKET_PING_SECONDS,
            ws_ping_timeout=WEBSOCKET_PING_SECONDS,
        )
        super().__init__(config)

    def run_as_process(self) -> None:
        """Serve, with the interpreter tuned so that no other thread stalls the event loop."""
        gc.freeze()  # a full collection over the loaded libraries would hold the GIL for 0.2 s
        switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
        try:
            self.run()
        finally:
            sys.setswitchinterval(switch_interval)
            gc.unfreeze()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start accepting connections on `sockets`."""
        executor = ThreadPoolExecutor(TEXT_THREAD_COUNT, "tulkur-text")
        asyncio.get_running_loop().set_default_executor(executor)
        await super().startup(sockets)
        self.service.worker_counters.process_id = os.getpid()

    async def on_tick(self, counter: int) -> bool:
        """Delete expired files periodically, and return whether to shut down."""
        if counter % FILE_CLEANUP_TICKS == 0:
            asyncio.get_running_loop().run_in_executor(None, self.service.file_store.delete_expired)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Finish all accepted work first, since uvicorn closes WebSockets at once."""
        self.service.is_closing = True
        while self.service.worker_counters.queued_characters and not self.force_exit:
            await asyncio.sleep(0.02)
        await self._stop_accepting()
        await super().shutdown([self.socket])

    async def _stop_accepting(self) -> None:
        """Stop accepting any connections that uvicorn does not accept itself."""


class Server(BaseServer):
    """A server in one process, which binds its socket and loads `names` on construction."""

    def __init__(self, names: Sequence[str], **options: Unpack[ServerOptions]) -> None:
        settings = ServerSettings(**options)
        if settings.workers > 1:
            raise TulkurError(f"Server is one process; use serve for --workers {settings.workers}")
        listener = open_listener(settings)  # before the models, which load slowly
        self.url = format_url(listener, settings)
        try:
            service = Service(ModelRegistry(names, settings), settings, allocate_counters(1))
        except BaseException:
            listener.close()
            raise
        super().__init__(service, listener)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start accepting connections on `self.socket`."""
        await super().startup([self.socket])
        announce_server(self.url, self.service.settings)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Shut down, and delete the translated files."""
        try:
            await super().shutdown(sockets)
        finally:
            self.service.file_store.delete_directory()


class WorkerServer(BaseServer):
    """One of several processes that accept connections from the same socket."""

    def __init__(self, config: WorkerConfig) -> None:
        models = ModelRegistry(config.names, config.settings)
        service = Service(
            models, config.settings, config.counters, config.worker_index, config.file_store
        )
        super().__init__(service, config.listener)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start accepting this worker's share of the connections."""
        await super().startup([])
        create_protocol = partial(HttpProtocol, self.config, self.server_state, self.lifespan.state)
        self._acceptor = asyncio.create_task(
            accept_connections(self.socket, create_protocol, self._has_excess_connections)
        )

    async def on_tick(self, counter: int) -> bool:
        """Publish the connection count, and return whether to shut down."""
        self._publish_connection_count()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ignore Ctrl-C, which the supervisor also receives and answers."""
        if sig != signal.SIGINT:
            super().handle_exit(sig, frame)

    def _publish_connection_count(self) -> None:
        self.service.worker_counters.connection_count = len(self.server_state.connections)

    def _has_excess_connections(self) -> bool:
        self._publish_connection_count()
        connection_count = len(self.server_state.connections)
        return any(
            worker.process_id and worker.connection_count < connection_count
            for worker in self.service.counters
        )

    async def _stop_accepting(self) -> None:
        self._acceptor.cancel()
        await asyncio.wait([self._acceptor])
