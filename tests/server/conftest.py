import httpx
import pytest


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server.url, timeout=60) as http_client:
        yield http_client


@pytest.fixture(scope="session")
def memory_server(serving, toy_run, tmp_path_factory):
    """It has a memory for one of its two directions, and accepts post-edits."""
    directory = tmp_path_factory.mktemp("memory")
    (directory / "memory.en").write_text("Save the file. Close it.\n", "utf-8")
    (directory / "memory.de").write_text("Datei sichern und schließen.\n", "utf-8")
    with serving(
        f"en:de={toy_run}",
        f"en:ar={toy_run}",
        memory=[f"en:de={directory / 'memory.en'}", directory / "memory.de"],
        post_edits=directory / "edits.jsonl",
        threads=1,
    ) as server:
        yield server
