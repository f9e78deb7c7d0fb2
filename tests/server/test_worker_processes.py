"""`serve --workers`: shared limits and metrics, and the life cycle of the processes."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from factories import make_toy_pairs
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.exceptions import HTTPException
from waiting import wait_until
from websockets.sync.client import connect

from tulkur import Translator, TulkurError
from tulkur.server.counters import allocate_counters
from tulkur.server.listener import accept_connections
from tulkur.server.service import Service
from tulkur.server.settings import ServerSettings
from tulkur.server.supervisor import derive_worker_settings, serve

SOURCES = [source for source, _ in make_toy_pairs(12)]
FIELDS = {"source": "en", "target": "de", "api_key": "key"}
requires_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def read_samples(metrics_text, name):
    families = text_string_to_metric_families(metrics_text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def list_process_group(group_id):
    """Return the command line of each running process of a group, by its process id."""
    command_lines = {}
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getpgid(int(directory.name)) == group_id:
                command_lines[int(directory.name)] = (directory / "cmdline").read_bytes()
    return {process_id: line for process_id, line in command_lines.items() if line}  # no zombies


def list_worker_ids(process):
    command_lines = list_process_group(process.pid)
    return [process_id for process_id, line in command_lines.items() if b"spawn_main" in line]


@contextmanager
def start_command(model, *flags):
    """Yield the supervisor, which leads a new process group. The group must be empty at the end."""
    command = [sys.executable, "-m", "tulkur", "serve", "-m", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            yield process
            wait_until(lambda: not list_process_group(process.pid))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_url(process):
    return next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))


@pytest.mark.parametrize(
    ("total", "worker_count", "expected"),
    [(8, 2, [4, 4]), (8, 3, [3, 3, 2]), (2, 3, [1, 1, 1])],
)
def test_workers_divide_threads_and_remote_requests(total, worker_count, expected):
    settings = ServerSettings(workers=worker_count, threads=total, remote_concurrency=total)
    names = ["en:de=http://127.0.0.1:1/v1"]
    shares = [derive_worker_settings(settings, names, index) for index in range(worker_count)]
    assert [share.threads for share in shares] == expected
    assert [share.remote_concurrency for share in shares] == expected


def test_the_queue_limit_and_the_metrics_cover_all_workers():
    counters = allocate_counters(2)
    settings = ServerSettings(max_queue=2000)
    first, second = (Service(None, settings, counters, index) for index in range(2))
    with first.reserve_capacity(["abc"]), second.reserve_capacity(["de"]):
        with pytest.raises(HTTPException, match="429"), second.reserve_capacity(["f"]):
            pass
        counters[0].reset_gauges()  # as after a crash
        assert second.queued_characters == 1000
    for service, seconds in ((first, 0.2), (second, 30.0)):
        service.metrics.register_path("/translate")
        service.metrics.record_request("/translate", 200, seconds)
    text = generate_latest(first.metrics).decode()
    assert [sample.value for sample in read_samples(text, "tulkur_characters_total")] == [5]
    assert [sample.value for sample in read_samples(text, "tulkur_request_seconds_sum")] == [30.2]
    buckets = read_samples(text, "tulkur_request_seconds_bucket")
    counts = {sample.labels["le"]: sample.value for sample in buckets}
    assert (counts["0.1"], counts["0.25"], counts["10.0"], counts["+Inf"]) == (0, 1, 1, 2)


def test_a_burst_of_connections_is_divided_among_the_workers():
    transports = ([], [])

    async def run_worker(listener, index):
        class Protocol(asyncio.Protocol):
            def connection_made(self, transport):
                transports[index].append(transport)

        def has_excess_connections():
            return len(transports[index]) > len(transports[1 - index])

        await accept_connections(listener, Protocol, has_excess_connections)

    async def run_scenario(listeners):
        tasks = [asyncio.create_task(run_worker(listeners[index], index)) for index in range(2)]
        while sum(map(len, transports)) < 20:
            await asyncio.sleep(0.01)
        for task in tasks:
            task.cancel()
        for transport in (*transports[0], *transports[1]):
            transport.close()

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        asyncio.run(run_scenario([listener, stack.enter_context(listener.dup())]))
    assert min(map(len, transports)) >= 8


@requires_proc
def test_workers_serve_survive_a_crash_and_stop_on_ctrl_c(toy_run):
    expected = Translator(toy_run).translate(SOURCES, warn=False)
    with start_command(toy_run, "--workers", "2", "--api-key", "key") as process:
        assert "does not name its languages" in next(
            line for line in process.stderr if "Compiling" not in line
        )
        url = read_url(process)

        def post_translation(text):
            response = httpx.post(f"{url}/translate", json=FIELDS | {"q": text}, timeout=60)
            return response.json()["translatedText"]

        def read_values(name, **labels):
            samples = read_samples(httpx.get(f"{url}/metrics", timeout=60).text, name)
            return [sample.value for sample in samples if labels.items() <= sample.labels.items()]

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(post_translation, SOURCES)) == expected
        assert httpx.post(f"{url}/translate", json={"q": "a"}).status_code == 403
        with connect(f"ws{url[4:]}/translate?api_key=key", proxy=None) as connection:
            connection.send(SOURCES[0])
            assert connection.recv() == f"{expected[0]}\n"
        assert len(read_values("process_cpu_seconds_total")) == 2

        files = {"file": ("a.txt", SOURCES[0])}
        result = httpx.post(f"{url}/translate_file", data=FIELDS, files=files, timeout=60).json()
        with ExitStack() as stack:  # open connections are divided among the workers
            for client in (stack.enter_context(httpx.Client(timeout=60)) for _ in range(4)):
                assert client.get(result["translatedFileUrl"]).text == expected[0]

        os.kill(list_worker_ids(process)[0], signal.SIGKILL)
        assert "killed by signal 9; starting another" in process.stderr.readline()
        assert post_translation(SOURCES[0]) == expected[0]
        wait_until(lambda: read_values("tulkur_workers") == [2], timeout=300)
        counts = read_values("tulkur_request_seconds_count", path="/translate", status="200")
        assert counts == [len(SOURCES) + 1]

        os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
        assert (process.wait(60), process.stderr.read()) == (0, "")


@requires_proc
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_loading_worker_exits_with_its_supervisor(toy_run, signal_number):
    with start_command(f"en:de={toy_run}", "--workers", "2") as process:
        wait_until(lambda: list_worker_ids(process), timeout=120)
        process.send_signal(signal_number)
        assert process.wait(60) in (128 + signal.SIGTERM, -signal.SIGKILL)


def test_a_start_up_error_reaches_the_caller(tmp_path):
    with pytest.raises(TulkurError, match="missing-model"):
        serve([str(tmp_path / "missing-model")], workers=2, port=0)


def test_health_is_answered_while_text_processing_is_blocked(server, client, monkeypatch):
    segmenter = server.service.models.directions[0].translator.pipeline.segmenter
    split_lines = segmenter.split_lines
    barrier = threading.Barrier(2, timeout=60)

    def block_and_split_lines(*arguments):
        barrier.wait()
        barrier.wait()
        return split_lines(*arguments)

    monkeypatch.setattr(segmenter, "split_lines", block_and_split_lines)
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(client.post, "/translate", json=FIELDS | {"q": SOURCES[0]})
        barrier.wait()
        assert client.get("/health").status_code == 200
        barrier.wait()
        assert response.result().status_code == 200
