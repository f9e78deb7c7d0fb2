"""uvicorn's HTTP/1.1 protocol, with timeouts and support for requests that offer an upgrade."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_SECONDS = 10.0
WRITE_TIMEOUT_SECONDS = 60.0
MAX_HEADER_BYTES = 2**20


class HttpProtocol(HttpToolsProtocol):
    """Adds what uvicorn's fastest protocol lacks.

    - Java's `HttpClient` and `curl --http2` send `Upgrade: h2c`. httptools stops parsing at the end
      of such a header, and drops the body. Here the request is parsed again without the offer.
    - A connection is closed if its request header is late or too long, or if it does not read its
      response.
    - Shutdown does not wait for a request body that has not arrived.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._header_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._is_reading_header = False
        self._header_byte_count = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the timeout for the first request header."""
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel this connection's timers."""
        super().connection_lost(exc)
        for timer in filter(None, (self._header_timer, self._write_timer)):
            timer.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        """Parse `data`, and enforce the size limit and the timeout of the header."""
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
            return
        if self._is_reading_header:
            self._header_byte_count += len(data)
            if self._header_byte_count > MAX_HEADER_BYTES:
                self.send_400_response(f"The request header is over {MAX_HEADER_BYTES:,} bytes.")
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle and self in self.connections:  # a WebSocket has left `connections`
            self._start_header_timer()

    def on_message_begin(self) -> None:
        """Start counting the bytes of a new header."""
        super().on_message_begin()
        self._is_reading_header = True
        self._header_byte_count = 0

    def on_headers_complete(self) -> None:
        """Stop the header timeout, and dispatch the request unless it will be parsed again."""
        self._is_reading_header = False
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
        if not self.parser.should_upgrade() or self._should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        """Mark the body as complete, unless the parser stopped at an upgrade offer."""
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        """Start the write timeout if part of the response is still buffered."""
        if self._write_timer:
            self._write_timer.cancel()
            self._write_timer = None
        if self.transport.get_write_buffer_size():
            self._write_timer = self.loop.call_later(WRITE_TIMEOUT_SECONDS, self._abort_if_unread)
        super().on_response_complete()

    def shutdown(self) -> None:
        """Close at once if a request body is incomplete, and otherwise after the response."""
        if self.cycle is not None and self.cycle.more_body:
            self.transport.close()
        else:
            super().shutdown()

    def _parse(self, data: bytes | memoryview) -> None:
        """Feed `data` to the parser. Accepts an upgrade to WebSocket and declines any other."""
        while data and not self.transport.is_closing():
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self._should_upgrade():
                    self.handle_websocket_upgrade()
                    return
                self._decline_upgrade()
                data = memoryview(data)[upgrade.args[0] :]

    def _decline_upgrade(self) -> None:
        """Feed the current request's header, without its `Upgrade` field, to a new parser."""
        method = self.parser.get_method()
        if method == b"CONNECT":  # an upgrade whatever its fields
            raise httptools.HttpParserError("CONNECT is not supported")
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (method, self.url, version)]
        lines += (b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade")
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it
        self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))

    def _start_header_timer(self) -> None:
        """Start the timer unless it is running, so that a trickle of bytes cannot extend it."""
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.close)

    def _abort_if_unread(self) -> None:
        if self.transport.get_write_buffer_size():
            self.transport.abort()
