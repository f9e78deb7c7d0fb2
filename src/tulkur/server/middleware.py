"""Checks the host, origin and size of every request, and cancels it if the client disconnects."""

import asyncio
import logging
import time
import traceback

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from tulkur.errors import TulkurError
from tulkur.server.counters import OTHER_PATH, STATUS_CLIENT_CLOSED
from tulkur.server.files import UPLOAD_PATH, build_file_size_error
from tulkur.server.origins import OriginPolicy
from tulkur.server.service import OPUS_CAT_PATH_PREFIX, Service, build_error_response

log = logging.getLogger(__name__)
BODY_TIMEOUT_SECONDS = 60.0
MAX_CONCURRENT_UPLOADS = 8  # of the maximum size, in one worker's memory
DISCONNECT_DELAY_SECONDS = 0.1  # a younger request is not cancelled when its client disconnects


class RequestGuardMiddleware:
    """Wraps `app`. Calls its POST-only endpoints directly, so their FastAPI layers do not run.

    Those endpoints parse their own requests, and the layers would add a third to their time.
    """

    def __init__(self, app: FastAPI, service: Service) -> None:
        self.app = app
        self.service = service
        self.settings = service.settings
        self.post_routes = {
            route.path: route
            for route in app.routes
            if isinstance(route, APIRoute) and route.methods == {"POST"}
        }
        self.opus_cat_paths = {
            route.path.lower(): route.path
            for route in app.routes
            if isinstance(route, APIRoute) and route.path.startswith(OPUS_CAT_PATH_PREFIX)
        }
        self.origin_policy = OriginPolicy(self.settings)
        self.upload_byte_count = 0
        max_upload_size = self.settings.max_file_bytes + self.settings.max_bytes
        self.max_upload_bytes = MAX_CONCURRENT_UPLOADS * max_upload_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        start_time = time.perf_counter()
        status = STATUS_CLIENT_CLOSED

        async def record_and_send(message: Message) -> None:
            nonlocal status
            status = 101 if message["type"] == "websocket.accept" else message.get("status", status)
            await send(message)

        # OPUS-CAT ignores case, and its plugins spell the paths differently.
        scope["path"] = self.opus_cat_paths.get(scope["path"].lower(), scope["path"])
        try:
            self.origin_policy.check_request(scope)
            if scope["type"] == "websocket":
                await self.app(scope, receive, record_and_send)
            else:
                await self._handle_http(scope, receive, record_and_send)
        except (HTTPException, TulkurError) as error:
            response = build_error_response(error, scope["path"])
            if scope["type"] == "websocket":
                status = response.status_code
                await send({"type": "websocket.close", "code": 1008})
            else:
                await response(scope, receive, record_and_send)
        except Exception as error:  # its message may quote the user's text
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s:\n%s", type(error).__name__, frames)
        finally:
            path = getattr(scope.get("route"), "path", OTHER_PATH)
            elapsed_seconds = time.perf_counter() - start_time
            self.service.metrics.record_request(path, status, elapsed_seconds)

    def _check_body_size(self, byte_count: int, is_upload: bool) -> None:
        settings = self.settings
        if is_upload:
            if byte_count > settings.max_file_bytes + settings.max_bytes:
                raise build_file_size_error(settings)
        elif byte_count > settings.max_bytes:
            raise HTTPException(413, f"the request is over {settings.max_bytes:,} bytes")

    async def _handle_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Read the body and call the endpoint. The uploads in progress share a memory limit."""
        is_upload = scope["path"] == UPLOAD_PATH and self.settings.max_file_bytes > 0
        self._check_body_size(int(dict(scope["headers"]).get(b"content-length", 0)), is_upload)
        if not is_upload:
            if (body := await self._read_body(receive, is_upload)) is not None:
                await self._handle_until_disconnect(scope, body, receive, send)
            return
        byte_count = 0

        async def receive_upload() -> Message:
            nonlocal byte_count
            message = await receive()
            byte_count += len(message.get("body", b""))
            self.upload_byte_count += len(message.get("body", b""))
            if self.upload_byte_count > self.max_upload_bytes:
                raise HTTPException(429, "too many uploads; try again", {"Retry-After": "1"})
            return message

        try:
            if (body := await self._read_body(receive_upload, is_upload)) is not None:
                await self._handle_until_disconnect(scope, body, receive, send)
        finally:
            self.upload_byte_count -= byte_count

    async def _read_body(self, receive: Receive, is_upload: bool) -> bytes | None:
        """Return the request body, or None if the client disconnects first."""
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_body_size(len(body), is_upload)
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            reason = f"the request body did not arrive within {BODY_TIMEOUT_SECONDS:g} s"
            raise HTTPException(408, reason, {"Connection": "close"}) from None
        return None

    async def _handle_until_disconnect(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        watcher: asyncio.Task[None] | None = None

        async def replay_body() -> Message:
            return {"type": "http.request", "body": body}

        async def cancel_on_disconnect() -> None:
            await receive()  # after the body, the only message is a disconnect
            assert handler
            handler.cancel()

        def start_watcher() -> None:
            nonlocal watcher
            watcher = asyncio.create_task(cancel_on_disconnect())

        handler = asyncio.current_task()
        assert handler
        # A timer costs much less than a task, and most requests finish before it fires.
        timer = asyncio.get_running_loop().call_later(DISCONNECT_DELAY_SECONDS, start_watcher)
        try:
            if scope["method"] == "POST" and (route := self.post_routes.get(scope["path"])):
                scope["app"] = self.app
                scope["route"] = route
                response = await route.endpoint(Request(scope, replay_body))
                await response(scope, replay_body, send)
            else:
                await self.app(scope, replay_body, send)
        except asyncio.CancelledError:
            if not (watcher and watcher.done()):
                raise
            handler.uncancel()
        finally:
            timer.cancel()
            if watcher:
                watcher.cancel()
