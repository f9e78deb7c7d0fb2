"""Upgrade offers, timeouts and shutdown, through raw sockets and real clients on loopback."""

import json
import random
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from itertools import pairwise
from urllib.parse import urlencode

import pytest
from factories import make_toy_pairs
from waiting import wait_until
from websockets.sync.client import connect

from tulkur.server import connection, middleware

FIELDS = {"q": make_toy_pairs(1, seed=5)[0][0], "source": "en", "target": "de"}
BODY = urlencode(FIELDS).encode()
POST = b"POST /translate HTTP/1.1\r\nHost: localhost\r\n"
H2C_OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
SIZED_BODY = b"Content-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
CHUNKED_BODY = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
INCOMPLETE_REQUESTS = [b"", b"\r\n", POST[:20], POST, POST + SIZED_BODY[:-5], HEALTH_REQUEST + b"G"]
JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;

public class Client {
  public static void main(String[] arguments) throws Exception {
    HttpClient client = HttpClient.newHttpClient();
    HttpRequest request = HttpRequest.newBuilder(URI.create(arguments[0]))
        .POST(HttpRequest.BodyPublishers.ofString(arguments[1])).build();
    for (int index = 0; index < 2; index++) {
      System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
  }
}
"""


@pytest.fixture
def expected(client):
    return client.post("/translate", data=FIELDS).raise_for_status().json()


def open_socket(server):
    return socket.create_connection(server.socket.getsockname(), timeout=30)


def read_until_closed(client_socket):
    with client_socket.makefile("rb") as stream:
        return stream.read()


def test_the_default_java_client(server, expected, tmp_path):
    if not shutil.which("javac"):
        pytest.skip("needs a JDK")
    source_path = tmp_path / "Client.java"
    source_path.write_text(JAVA_CLIENT, "utf-8")
    command = ["java", source_path, f"{server.url}/translate", BODY.decode()]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    assert list(map(json.loads, output.splitlines())) == [expected] * 2


def test_curl_with_http2(server, expected):
    if not shutil.which("curl") or b"HTTP2" not in subprocess.check_output(["curl", "--version"]):
        pytest.skip("needs curl with HTTP/2")
    command = ["curl", "--http2", "-sf", "--noproxy", "*", "-d", BODY, f"{server.url}/translate"]
    assert json.loads(subprocess.check_output(command)) == expected


@pytest.mark.parametrize("seed", range(6))
def test_pipelined_upgrade_offers_split_at_any_byte(server, expected, seed):
    generator = random.Random(seed)
    requests = [
        POST + generator.choice([H2C_OFFER, H2C_OFFER, b""]) + body
        for body in generator.choices([SIZED_BODY, CHUNKED_BODY], k=4)
    ]
    data = b"".join(
        [*requests, POST, b"Connection: close, Upgrade\r\nUpgrade: h2c\r\n", SIZED_BODY]
    )
    offsets = [0, *sorted(generator.sample(range(len(data)), 20 * seed)), len(data)]
    with open_socket(server) as client_socket:
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start, end in pairwise(offsets):
            client_socket.sendall(data[start:end])
        responses = read_until_closed(client_socket).split(b"HTTP/1.1 ")[1:]
    assert [json.loads(item.partition(b"\r\n\r\n")[2]) for item in responses] == [expected] * 5


@pytest.mark.parametrize(
    "data",
    [
        b"CONNECT localhost:80 HTTP/1.1\r\nHost: localhost\r\n\r\n",
        POST + b"X-Padding: " + b"a" * 2000,
        b"\x16\x03\x01",
    ],
    ids=["connect", "long header", "not HTTP"],
)
def test_an_unusable_header_gets_400(server, monkeypatch, data):
    monkeypatch.setattr(connection, "MAX_HEADER_BYTES", 1000)
    with open_socket(server) as client_socket:
        client_socket.sendall(data)
        assert read_until_closed(client_socket).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("data", "expected_statuses"),
    list(zip(INCOMPLETE_REQUESTS, [[], [], [], [], [b"408"], [b"200"]], strict=True)),
)
def test_an_incomplete_request_times_out(server, monkeypatch, data, expected_statuses):
    monkeypatch.setattr(connection, "HEADER_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(middleware, "BODY_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(server.config, "timeout_keep_alive", 0.1)
    with open_socket(server) as client_socket:
        client_socket.sendall(data)
        assert re.findall(rb"HTTP/1.1 (\d+)", read_until_closed(client_socket)) == expected_statuses


def test_a_trickle_of_bytes_does_not_extend_the_header_timeout(server, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_TIMEOUT_SECONDS", 0.2)
    with open_socket(server) as client_socket, pytest.raises(ConnectionError):
        client_socket.sendall(POST + b"X-Padding: ")
        wait_until(lambda: client_socket.send(b"a") == 0)


def test_the_header_timeout_does_not_close_a_websocket(server, monkeypatch, expected):
    monkeypatch.setattr(connection, "HEADER_TIMEOUT_SECONDS", 0.5)
    with connect(f"{server.url.replace('http', 'ws')}/translate") as websocket:
        with open_socket(server) as idle_socket:
            assert read_until_closed(idle_socket) == b""
        websocket.send(FIELDS["q"])
        assert websocket.recv() == f"{expected['translatedText']}\n"


def test_a_client_that_never_reads_is_disconnected(server, monkeypatch):
    monkeypatch.setattr(connection, "WRITE_TIMEOUT_SECONDS", 0.1)
    with open_socket(server) as client_socket:
        address = client_socket.getsockname()

        def list_protocols():
            return [item for item in [*server.server_state.connections] if item.client == address]

        wait_until(list_protocols)
        server_socket = list_protocols()[0].transport.get_extra_info("socket")
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        client_socket.sendall(HEALTH_REQUEST.replace(b"health", b"page.js") * 200)
        wait_until(lambda: not list_protocols())


def test_incomplete_requests_do_not_delay_shutdown(serving, toy_run, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_TIMEOUT_SECONDS", 3600)
    with ExitStack() as stack, serving(f"en:de={toy_run}", threads=1) as server:
        server.config.timeout_graceful_shutdown = None
        client_sockets = [stack.enter_context(open_socket(server)) for _ in INCOMPLETE_REQUESTS]
        for client_socket, data in zip(client_sockets, INCOMPLETE_REQUESTS, strict=True):
            client_socket.sendall(data)
        state = server.server_state
        wait_until(lambda: state.total_requests == 1 and len(state.tasks) == 1)
        server.should_exit = True
        responses = b"".join(map(read_until_closed, client_sockets))
    assert re.findall(rb"HTTP/1.1 (\d+)", responses) == [b"200"]
