"""An OpenAI-compatible server on loopback, whose "translation" is ROT13."""

import codecs
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

# The language identifier does not know Klingon, so ROT13 passes for it.
LANGUAGES = {"source_language": "en", "target_language": "tlh"}


class Reply(NamedTuple):
    body: object
    status: int = 200
    headers: tuple = ()


class RecordedRequest(NamedTuple):
    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        return self.body.get("prompt") or self.body["messages"][-1]["content"]

    @property
    def source(self):
        """The sentence in the default prompt, or the whole of another prompt."""
        match = re.search(r"\n\n\w+: (.*)\n[\w ()]+:\Z", self.prompt)
        return match[1] if match else self.prompt


def rotate_words(text):
    """Apply ROT13 outside tags and placeholders."""
    parts = re.split(r"(<[^<>]*>|X\d+)", text)
    parts[::2] = [codecs.encode(part, "rot13") for part in parts[::2]]
    return "".join(parts)


def make_answer(text, finish_reason="stop", **message_fields):
    message = {"role": "assistant", "content": text, **message_fields}
    return Reply({"choices": [{"message": message, "finish_reason": finish_reason}]})


def answer_correctly(request):
    return make_answer(rotate_words(request.source))


class MockServer(ThreadingHTTPServer):
    """`respond` maps a request to a `Reply`, or to None to drop the connection."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.models = [{"id": "mock"}]
        self.respond = answer_correctly
        self.requests = []  # POST only
        self.authorizations = []  # of every request
        self.is_closing = threading.Event()

    def queue_replies(self, *replies):
        """Send `replies` to the next requests, and the last one to all further ones."""
        pending = list(replies)
        self.respond = lambda _: pending.pop(0) if len(pending) > 1 else pending[0]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        models = self.server.models
        self._send_reply(models if isinstance(models, Reply) else Reply({"data": models}))

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        data = self.rfile.read(length)
        if len(data) < length:  # the client has cancelled the request
            return self._send_reply(None)
        request = RecordedRequest(self.path, dict(self.headers), json.loads(data))
        self.server.requests.append(request)
        self._send_reply(self.server.respond(request))

    def _send_reply(self, reply):
        self.server.authorizations.append(self.headers["Authorization"])
        if reply is None:
            self.close_connection = True
            return
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_response(reply.status)
        for name, value in (*reply.headers, ("Content-Length", len(data))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


@contextmanager
def run_mock_server():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()
