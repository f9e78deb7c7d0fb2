"""`tulkur serve` against offline translation, and against CTranslate2 behind plain FastAPI.

The server and the clients share the cores. The peer gets the best of four configurations.
"""

import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import uvloop
from common import (
    MARIAN_MODEL,
    T5,
    T5_PREFIX,
    TULKUR,
    WORK,
    call_with_timing,
    print_result,
    read_data_lines,
    run_tasks,
)

import tulkur
from tulkur.settings import count_available_cores

CLIENT_COUNT = 32
SOAK_SECONDS = int(os.environ.get("SOAK_SECONDS", 600))
MAX_IDLE_SECONDS = 2  # below the server's keep-alive timeout
INVALID_FRACTION = 0.1  # of the soak test's requests, including the abandoned ones
ABANDONED_FRACTION = 0.03
PAGES_PER_MEGABYTE = 256


class Case(NamedTuple):
    model: str | Path
    test_set: str
    sentence_count: int  # for throughput
    peer_sentence_count: int


class PeerConfiguration(NamedTuple):
    worker_count: int  # CTranslate2's inter_threads
    thread_count: int  # CTranslate2's intra_threads
    handler: str = "threaded"  # or "blocking", which translates on the event loop


class RunningServer(NamedTuple):
    port: int
    process_id: int


class Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


CASES = {
    "t5": Case(T5, "newstest/newstest2014.en", 200, 200),
    "marian": Case(MARIAN_MODEL, "multi30k/test2016.en", 3000, 1000),
}


def run_peer_server(case_name, port, worker_count, thread_count, handler="threaded"):
    """Serve CTranslate2 through a minimal FastAPI application, at beam size 4."""
    import ctranslate
    import uvicorn
    from fastapi import FastAPI
    from pydantic import BaseModel

    from tulkur.checkpoints.registry import load_model

    converted_model = ctranslate.convert_model(case_name, WORK)
    tokenizer = load_model(CASES[case_name].model).source.sentencepiece
    prefix = T5_PREFIX if case_name == "t5" else ""
    peer = ctranslate.Peer(converted_model, tokenizer, prefix, int(worker_count), int(thread_count))
    app = FastAPI()

    class TranslateRequest(BaseModel):
        q: str | list[str]

    def translate_text(request: TranslateRequest):
        if isinstance(request.q, list):
            return {"translatedText": peer.translate(request.q, 4, 32)}
        return {"translatedText": peer.translate([request.q], 4, 1)[0]}

    async def translate_on_event_loop(request: TranslateRequest):
        return translate_text(request)

    app.post("/translate")(translate_on_event_loop if handler == "blocking" else translate_text)
    uvicorn.run(app, port=int(port), log_level="error")


@contextmanager
def start_server(case_name, peer_configuration=None, extra_flags=()):
    """Start and warm up a server, and yield its port and process id.

    With `peer_configuration`, the fields of a `PeerConfiguration`, it is the peer's server.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if peer_configuration:
        command = [sys.executable, __file__, "peer", case_name, port, *peer_configuration]
    else:
        model = f"en:de={CASES[case_name].model}"
        command = [*TULKUR, "serve", "-m", model, "--port", port, *extra_flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            uvloop.run(run_closed_loop([port], read_sources(case_name)[-16:], 4))
            if not peer_configuration:
                time.sleep(2)  # for the language identifier to load
            yield RunningServer(port, process.pid)
        finally:
            process.terminate()


def read_sources(case_name):
    case = CASES[case_name]
    return (read_data_lines(case.test_set) * 10)[: case.sentence_count]


def load_translator(case_name):
    return tulkur.Translator(CASES[case_name].model, source_language="en", target_language="de")


def build_translate_request(text):
    return build_http_request(json.dumps({"q": text, "source": "en", "target": "de"}).encode())


def build_http_request(body):
    header = "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{header}Content-Length: {len(body)}\r\n\r\n".encode() + body


async def open_connection(port):
    return Connection(*await asyncio.open_connection("127.0.0.1", port))


async def send_request(connection, request):
    """Return the response's status and body. An HTTP library would take much of the CPU time."""
    connection.writer.write(request)
    header = await connection.reader.readuntil(b"\r\n\r\n")
    body_size = int(header.lower().partition(b"content-length: ")[2].partition(b"\r")[0])
    return int(header[9:12]), await connection.reader.readexactly(body_size)


async def run_closed_loop(ports, texts, client_count):
    """Return each text's latency and translation. A client waits for a response before it sends."""
    pending_requests = enumerate(map(build_translate_request, texts))
    results = [None] * len(texts)

    async def run_client(port):
        connection = await open_connection(port)
        for index, request in pending_requests:
            start_time = time.perf_counter()
            _, body = await send_request(connection, request)
            results[index] = (time.perf_counter() - start_time, json.loads(body)["translatedText"])
        connection.writer.close()

    await asyncio.gather(*map(run_client, islice(cycle(ports), client_count)))
    return results


def measure_request_rate(ports, texts):
    """Return the sentences per second, and the translations."""
    seconds, results = call_with_timing(uvloop.run, run_closed_loop(ports, texts, CLIENT_COUNT))
    return len(texts) / seconds, [translation for _, translation in results]


def start_peer_servers(stack, case_name, core_count):
    """Start the peer in each configuration, and return the ports of each by its name.

    Several processes get a port each, which divides the clients among them exactly.
    """
    layouts = {
        "one process": (1, PeerConfiguration(core_count, 1)),
        "one process, one batch": (1, PeerConfiguration(1, core_count)),
        f"{core_count} processes": (core_count, PeerConfiguration(1, 1)),
        f"{core_count} processes, blocking": (core_count, PeerConfiguration(1, 1, "blocking")),
    }
    return {
        name: [stack.enter_context(start_server(case_name, peer)).port for _ in range(count)]
        for name, (count, peer) in layouts.items()
    }


def compare_throughput(case_name):
    """Report median sentences per second: offline, served, and served by the best peer."""
    core_count = count_available_cores()
    texts = read_sources(case_name)
    peer_texts = texts[: CASES[case_name].peer_sentence_count]
    translator = load_translator(case_name)
    translator.translate(texts[:64], warn=False)
    rates = defaultdict(list)
    is_identical = True
    with ExitStack() as stack:
        peer_ports = start_peer_servers(stack, case_name, core_count)
        trial_rates = {
            name: measure_request_rate(ports, peer_texts[: len(peer_texts) // 2])[0]
            for name, ports in peer_ports.items()
        }
        print_result(f"{case_name} peer trials", **trial_rates)
        best_peer = max(trial_rates, key=trial_rates.get)
        ports = {
            count: stack.enter_context(start_server(case_name, None, ["--workers", count])).port
            for count in sorted({1, core_count})
        }
        for _ in range(3):  # interleaved, because a shared machine's speed drifts
            seconds, expected = call_with_timing(translator.translate, texts, warn=False)
            rates["offline"].append(len(texts) / seconds)
            rates["peer"].append(measure_request_rate(peer_ports[best_peer], peer_texts)[0])
            for worker_count, port in ports.items():
                rate, actual = measure_request_rate([port], texts)
                rates[worker_count].append(rate)
                is_identical &= actual == expected
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for worker_count in ports:
        print_result(
            f"{case_name} sentences per second, --workers {worker_count}",
            served=medians[worker_count],
            offline=medians["offline"],
            fraction_of_offline=medians[worker_count] / medians["offline"],
            peer=medians["peer"],
            ratio_to_peer=medians[worker_count] / medians["peer"],
            identical=is_identical,
        )


def throughput():
    """Compare the throughput on the tiny Marian model."""
    compare_throughput("marian")


def throughput_t5():
    """Compare the throughput on t5-small."""
    compare_throughput("t5")


async def poll_health(port, slow_request):
    """Return the status of `slow_request`, and the milliseconds of /health while it ran."""
    slow_connection = await open_connection(port)
    health_connection = await open_connection(port)
    task = asyncio.create_task(send_request(slow_connection, slow_request))
    latencies_ms = []
    while not task.done():
        start_time = time.perf_counter()
        await send_request(health_connection, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
        await asyncio.sleep(0.002)
    slow_connection.writer.close()
    health_connection.writer.close()
    status, _ = task.result()
    return status, latencies_ms


def health():
    """Report the latency of /health while one process serves a request near the size limit."""
    lines = read_sources("marian")[:1000]
    page = "".join(f"<p><b>{line[:1]}</b>{line[1:]}</p>" for line in lines)
    requests = {
        "long text": {"q": " ".join(lines), "source": "auto"},
        "HTML": {"q": page, "format": "html"},
        "unclosed tags": {"q": "<b>" * 33_000},
        "unclosed Markdown": {"q": "[*" * 40_000, "format": "markdown"},
        "empty texts": {"q": [""] * 99_000},
    }
    with start_server("marian") as (port, _):
        for name, fields in requests.items():
            body = json.dumps({"source": "en", "target": "de"} | fields).encode()
            status, latencies_ms = uvloop.run(poll_health(port, build_http_request(body)))
            print_result(
                f"/health ms during {name}",
                status=status,
                median=statistics.median(latencies_ms),
                maximum=max(latencies_ms),
            )


def overhead():
    """Report how much longer a sentence takes over HTTP than through the library."""
    for case_name in CASES:
        translator = load_translator(case_name)
        overheads_ms = []
        with start_server(case_name) as (port, _):
            for text in read_sources(case_name)[:200]:
                library_runs = [
                    call_with_timing(translator.translate, text, warn=False) for _ in range(2)
                ]
                served_runs = uvloop.run(run_closed_loop([port], [text] * 2, 1))
                library_seconds = min(seconds for seconds, _ in library_runs)
                served_seconds = min(seconds for seconds, _ in served_runs)
                overheads_ms.append(1000 * (served_seconds - library_seconds))
        deciles = statistics.quantiles(overheads_ms, n=10)
        print_result(f"{case_name} overhead ms", median=deciles[4], ninth_decile=deciles[8])


async def run_open_loop(port, process_id, texts, expected, requests_per_second):
    """Send requests at a fixed rate, some of them malformed, too large or abandoned.

    Returns the count of each outcome, and ten samples of the server's resident megabytes.
    """
    generator = random.Random(0)
    idle_connections = []
    idle_start_times = []
    outcomes = Counter()
    memory_samples = []
    malformed_bodies = (b"{", b"[" * 5000, b'{"q": 1}', b"\xff", b'{"q": "\\ud800"}')
    invalid_requests = list(map(build_http_request, malformed_bodies))
    invalid_requests.append(build_translate_request("long " * 30_000))

    async def acquire_connection():
        while idle_connections:
            connection = idle_connections.pop()
            if time.monotonic() - idle_start_times.pop() <= MAX_IDLE_SECONDS:
                return connection
            connection.writer.close()
        return await open_connection(port)

    async def run_request(index, random_value):
        connection = await acquire_connection()
        request = build_translate_request(texts[index])
        if random_value < ABANDONED_FRACTION:
            connection.writer.write(request)
            await asyncio.sleep(random_value)
            outcomes["abandoned"] += 1
            connection.writer.close()
            return
        if random_value < INVALID_FRACTION:
            request = generator.choice(invalid_requests)
        status, body = await send_request(connection, request)
        is_correct = status != 200 or json.loads(body)["translatedText"] == expected[index]
        outcomes[str(status) if is_correct else "incorrect"] += 1
        idle_connections.append(connection)
        idle_start_times.append(time.monotonic())

    start_time = time.monotonic()
    sent_count = 0
    text_indices = cycle(range(len(texts)))
    async with asyncio.TaskGroup() as group:
        while (elapsed_seconds := time.monotonic() - start_time) < SOAK_SECONDS:
            while sent_count < elapsed_seconds * requests_per_second:
                sent_count += 1
                group.create_task(run_request(next(text_indices), generator.random()))
            if elapsed_seconds >= (len(memory_samples) + 0.9) * SOAK_SECONDS / 10:
                _, resident_pages, *_ = Path(f"/proc/{process_id}/statm").read_text().split()
                memory_samples.append(int(resident_pages) // PAGES_PER_MEGABYTE)
            await asyncio.sleep(0.005)
    return outcomes, memory_samples


def soak():
    """Report outcomes and memory while valid requests arrive at twice the offline rate."""
    texts = read_data_lines(CASES["t5"].test_set)[:1000]
    seconds, expected = call_with_timing(load_translator("t5").translate, texts, warn=False)
    capacity = len(texts) / seconds  # an upper bound for the server
    request_rate = 2 * capacity / (1 - INVALID_FRACTION)
    with start_server("t5") as (port, process_id):
        outcomes, memory_samples = uvloop.run(
            run_open_loop(port, process_id, texts, expected, request_rate)
        )
    print_result(
        "soak", capacity=capacity, **dict(sorted(outcomes.items())), megabytes=memory_samples
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        run_peer_server(*sys.argv[2:])
    else:
        run_tasks(__doc__, throughput, throughput_t5, health, overhead, soak)
