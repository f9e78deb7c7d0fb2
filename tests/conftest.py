"""Fixtures that every test directory shares."""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from factories import (
    TINY_CORRECTOR,
    make_correct_sentence,
    make_incorrect_sentence,
    make_toy_pairs,
    write_sides,
)
from mock_llm import run_mock_server

import tulkur

SHARED = Path(__file__).resolve().parents[2] / "shared"
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # a spinning thread starves the other worker
os.environ["TULKUR_CACHE_GB"] = "0"  # keeps test models out of the user's cache
if os.environ.get("TULKUR_TEST_GPU") != "1":  # which `make gpu` sets
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}  # both are read at import


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and models beside the checkout."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def tulkur_command():
    """Run the command as a user would."""

    def run(*arguments, stdin="", **options):
        command = [sys.executable, "-m", "tulkur", *map(str, arguments)]
        data = stdin.encode() if isinstance(stdin, str) else stdin
        result = subprocess.run(command, input=data, capture_output=True, **options)
        result.stdout = result.stdout.decode()
        result.stderr = result.stderr.decode()
        return result

    return run


@pytest.fixture(scope="session")
def toy_run(tmp_path_factory):
    """The directory of a model that has learnt the toy language."""
    directory = tmp_path_factory.mktemp("toy")
    tulkur.train(
        write_sides(directory, make_toy_pairs(3000)),
        directory / "run",
        valid=write_sides(directory, make_toy_pairs(40, seed=1), "valid"),
        updates=400,
        valid_every=400,
        batch_tokens=384,
        network={"layers": 1, "width": 64, "heads": 2, "feed_forward": 128},
        dropout=0,
        marker_noise=0.2,
        threads=1,
    )
    return directory / "run"


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("errors")
    (directory / "text").write_text("".join(f"{make_correct_sentence(n)}\n" for n in range(1500)))
    rows = []
    for seed in range(900):
        source = make_incorrect_sentence(seed) if seed % 2 else make_correct_sentence(seed)
        rows.append(f"{source}\t{make_correct_sentence(seed)}\n")
    (directory / "real.tsv").write_text("".join(rows))
    return {"text": directory / "text", "annotated": directory / "real.tsv"}


@pytest.fixture(scope="session")
def corrector(inputs, tmp_path_factory):
    result = tulkur.train_corrector(
        tmp_path_factory.mktemp("corrector"), updates=500, **inputs | TINY_CORRECTOR
    )
    assert result.development["m2"] > 90
    return result.output_directory


@pytest.fixture(scope="session")
def serving():
    """A server on loopback, for the length of a `with` block."""
    from tulkur.server.app import Server

    @contextmanager
    def run(*models, **options):
        server = Server(list(map(str, models)), port=0, **options)
        (thread := threading.Thread(target=server.run)).start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        try:
            yield server
        finally:
            server.should_exit = True
            thread.join()

    return run


@pytest.fixture(scope="session")
def server(serving, toy_run, corrector):
    with serving(f"en:de={toy_run}", f"en:ar={toy_run}", corrector) as running:
        yield running


@pytest.fixture
def llm(monkeypatch):
    """A mock OpenAI-compatible server. Retries do not wait, and no API key is set."""
    monkeypatch.setattr("tulkur.translation.remote.client.INITIAL_BACKOFF_SECONDS", 0.001)
    for name in (
        "TULKUR_REMOTE_API_KEY",
        "TULKUR_REMOTE_API_URL",
        "OPENAI_API_KEY",
        "OPENAI_BASE_URL",
    ):
        monkeypatch.delenv(name, raising=False)
    with run_mock_server() as mock_server:
        yield mock_server
