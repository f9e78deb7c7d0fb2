"""An HTTP client for one server, with bounded concurrency, timeouts and retries.

Requests run on an event loop in a background thread, so that any thread can start and cancel them.
"""

import asyncio
import json
import logging
import os
import random
import time
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from threading import Lock, Thread
from typing import Any, NamedTuple

import httpx2

from tulkur.errors import RemoteError
from tulkur.translation.remote.endpoint import Endpoint
from tulkur.translation.remote.settings import RemoteSettings

log = logging.getLogger(__name__)
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 60.0
MAX_RETRY_AFTER_SECONDS = 3600.0
CONNECT_TIMEOUT_SECONDS = 15.0
WARNING_INTERVAL_SECONDS = 30.0
MAX_RESPONSE_BYTES = 16 * 2**20
_SESSION_LOCK = Lock()


class HttpStatusError(RemoteError):
    """A response whose status is not 200, after any retries."""

    status_code: int


class Response(NamedTuple):
    status_code: int
    headers: httpx2.Headers
    text: str


class Session(NamedTuple):
    """The state that a forked process cannot inherit."""

    loop: asyncio.AbstractEventLoop
    http_client: httpx2.AsyncClient
    semaphore: asyncio.Semaphore


class RemoteClient:
    """Sends requests to `endpoint` only: it follows no redirect and uses no proxy."""

    def __init__(self, endpoint: Endpoint, settings: RemoteSettings) -> None:
        self.endpoint = endpoint
        self.settings = settings
        self._sessions_by_process: dict[int, Session] = {}
        self._has_connected = False
        self._success_count = 0
        self._resume_time = 0.0  # no request starts before it
        self._next_warning_time = 0.0

    def submit[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Start a coroutine that awaits `request_json`. Cancelling the future aborts it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._get_session().loop)

    async def request_json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body` to `path` under the base URL, or GET it, and return the parsed response.

        Raises:
            RemoteError: If the request fails permanently, or more often than `remote_retries`.
        """
        url = f"{self.endpoint.url}/{path}"
        async with self._get_session().semaphore:
            response = await self._send_with_retries(url, body)
        if response.status_code != httpx2.codes.OK:
            raise self._build_status_error(url, response)
        try:
            return json.loads(response.text)
        except ValueError, RecursionError:
            raise RemoteError(
                f"{url} did not answer with JSON: {self.endpoint.quote(response.text)}"
            ) from None

    def _get_session(self) -> Session:
        with _SESSION_LOCK:
            if os.getpid() not in self._sessions_by_process:
                self._sessions_by_process[os.getpid()] = self._create_session()
            return self._sessions_by_process[os.getpid()]

    def _create_session(self) -> Session:
        headers = {"Content-Type": "application/json"}
        if self.endpoint.api_key:
            headers["Authorization"] = f"Bearer {self.endpoint.api_key}"
        concurrency = self.settings.remote_concurrency
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=concurrency)
        http_client = httpx2.AsyncClient(
            headers=headers,
            transport=httpx2.AsyncHTTPTransport(limits=limits),  # it reads SSL_CERT_FILE
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_SECONDS),
            trust_env=False,
            follow_redirects=False,
        )
        session = Session(
            _start_event_loop(os.getpid()), http_client, asyncio.Semaphore(concurrency)
        )
        weakref.finalize(self, _close_session, session).atexit = False
        return session

    async def _send_with_retries(self, url: str, body: dict[str, Any] | None) -> Response:
        retry_count = 0
        while True:
            while (pause_seconds := self._resume_time - time.monotonic()) > 0:
                await asyncio.sleep(pause_seconds)
            success_count = self._success_count
            is_last_attempt = retry_count >= self.settings.remote_retries
            is_throttled = False
            try:
                response = await self._send(url, body)
            except (httpx2.RequestError, TimeoutError) as error:
                failure = self._describe_failure(error)
                # A server that was never reached most likely has another address.
                is_unreachable = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
                if is_last_attempt or (is_unreachable and not self._has_connected):
                    raise RemoteError(f"the request to {url} failed: {failure}") from None
            else:
                if is_last_attempt or not _is_transient(response.status_code):
                    return response
                failure = f"HTTP {response.status_code}"
                is_throttled = response.status_code == httpx2.codes.TOO_MANY_REQUESTS
                self._apply_retry_after(url, response)
            backoff_seconds = min(INITIAL_BACKOFF_SECONDS * 2**retry_count, MAX_BACKOFF_SECONDS)
            self._warn_of_retry(url, failure)
            await asyncio.sleep(backoff_seconds * random.uniform(0.5, 1))
            # A rate limit that admits other requests is no reason to give up on this one.
            if not (is_throttled and self._success_count > success_count):
                retry_count += 1

    async def _send(self, url: str, body: dict[str, Any] | None) -> Response:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        data = bytearray()
        async with (
            asyncio.timeout(self.settings.remote_timeout),
            self._get_session().http_client.stream(method, url, content=content) as response,
        ):
            self._has_connected = True
            async for block in response.aiter_bytes():
                data += block
                if len(data) > MAX_RESPONSE_BYTES:
                    raise RemoteError(f"{url} answered with over {MAX_RESPONSE_BYTES:,} bytes")
        if response.is_success:
            self._success_count += 1
        return Response(response.status_code, response.headers, data.decode(errors="replace"))

    def _apply_retry_after(self, url: str, response: Response) -> None:
        """Pause all requests for as long as the response's Retry-After header asks."""
        seconds = parse_retry_after(response.headers.get("Retry-After", ""))
        if seconds > MAX_RETRY_AFTER_SECONDS:
            raise RemoteError(
                f"{url} answered HTTP {response.status_code} and asks to wait {seconds:,.0f} "
                f"seconds, over the limit of {MAX_RETRY_AFTER_SECONDS:,.0f}; try again later"
            )
        self._resume_time = max(self._resume_time, time.monotonic() + seconds)

    def _warn_of_retry(self, url: str, failure: str) -> None:
        if time.monotonic() >= self._next_warning_time:
            self._next_warning_time = time.monotonic() + WARNING_INTERVAL_SECONDS
            log.warning("Retrying %s: %s", url, failure)

    def _describe_failure(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer within {self.settings.remote_timeout:g} seconds (--remote-timeout)"
        return f"{type(error).__name__} {self.endpoint.quote(str(error))}"

    def _build_status_error(self, url: str, response: Response) -> HttpStatusError:
        status_code = response.status_code
        message = f"{url} answered HTTP {status_code}"
        if httpx2.codes.is_redirect(status_code):
            location = self.endpoint.quote(response.headers.get("Location", ""))
            message += f", a redirect to {location}, which is not followed; give the final address"
        elif status_code in (httpx2.codes.UNAUTHORIZED, httpx2.codes.FORBIDDEN):
            # The body is left out, since servers quote parts of a rejected key.
            message += f". {self.endpoint.describe_authentication()}"
        else:
            message += f": {self.endpoint.quote(response.text)}"
        error = HttpStatusError(message)
        error.status_code = status_code
        return error


def parse_retry_after(value: str) -> float:
    """Return the seconds in a Retry-After header, a number or an HTTP date, or 0 if invalid."""
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time() if date else float(value))
    except ValueError, OverflowError:
        return 0.0


def _is_transient(status_code: int) -> bool:
    if httpx2.codes.is_server_error(status_code):
        return status_code != httpx2.codes.NOT_IMPLEMENTED
    return status_code in (httpx2.codes.REQUEST_TIMEOUT, httpx2.codes.TOO_MANY_REQUESTS)


@cache
def _start_event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Start an event loop in a daemon thread, once for each process."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name=f"tulkur-remote-{process_id}", daemon=True).start()
    return loop


def _close_session(session: Session) -> None:
    asyncio.run_coroutine_threadsafe(session.http_client.aclose(), session.loop)
