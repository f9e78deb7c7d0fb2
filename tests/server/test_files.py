"""LibreTranslate's /translate_file, and the store of its results."""

import os
import pickle

import httpx
import pytest
from factories import make_toy_pairs
from office_documents import make_docx, make_paragraph, make_run

from tulkur import Translator
from tulkur.server import file_store
from tulkur.server.file_store import FileStore, StoreFullError

SOURCES = [source for source, _ in make_toy_pairs(3, seed=5)]
FILES = {
    "a.md": "# {}\n\n- {} `code`\n".format(*SOURCES).encode(),
    "a.HTML": "<meta charset=latin1><p title='{}'>{}<!--é-->".format(*SOURCES).encode("latin1"),
    "a.po": 'msgid "{}"\nmsgstr ""\n\nmsgid "{}"\nmsgstr "kept"\n'.format(*SOURCES).encode(),
    "a.docx": make_docx(make_paragraph(make_run(SOURCES[0]))),
    "a.json": '{{"a": "{}", "b": [1, "{}"]}}'.format(*SOURCES).encode(),
    "a.xml": '<resources><string name="a">{}</string></resources>'.format(*SOURCES).encode(),
    "a.strings": '"a" = "{}";\n'.format(*SOURCES).encode("utf-16"),
    "a.srt": "1\r\n00:00:01,000 --> 00:00:02,000\r\n{}\r\n".format(*SOURCES).encode("utf-16"),
}


@pytest.fixture(scope="module")
def translator(toy_run):
    return Translator(toy_run, source_language="en", target_language="de")


def upload_file(client, filename, data, **fields):
    fields = {"source": "en", "target": "de"} | fields
    return client.post("/translate_file", data=fields, files={"file": (filename, data)})


def download_result(client, response):
    return client.get(response.json()["translatedFileUrl"])


@pytest.mark.parametrize("filename", FILES)
def test_a_file_is_translated_as_by_the_library(client, translator, tmp_path, filename):
    (tmp_path / filename).write_bytes(FILES[filename])
    statistics = translator.translate_file(
        tmp_path / filename, tmp_path / "out", review=filename == "a.po"
    )
    response = upload_file(client, filename, FILES[filename], review=filename == "a.po")
    assert download_result(client, response).content == (tmp_path / "out").read_bytes()
    assert response.json()["statistics"]["translated"] == statistics.translated > 0


def test_review_below_flags_the_doubtful_units(client):
    result = upload_file(client, "a.md", FILES["a.md"], review_below=1).json()
    assert ["low_confidence" in unit["flags"] for unit in result["flaggedUnits"]] == [True, True]


def test_plain_text_keeps_its_lines(client, translator):
    template = "\ufeff{}\r\n\r\n{}"
    response = upload_file(client, "a.txt", template.format(*SOURCES).encode())
    expected = template.format(*translator.translate(SOURCES)).encode()
    assert download_result(client, response).content == expected
    assert upload_file(client, "a.txt", b"This is my house.", source="auto").is_success


def test_a_request_names_a_character_set(client):
    response = upload_file(client, "a.txt", "½".encode("cp1252"), encoding="Windows-1252")
    assert download_result(client, response).text == "½"
    for encoding in ("punycode", "cp9", "\0"):
        assert upload_file(client, "a.txt", b"a", encoding=encoding).status_code == 400


def test_a_download_needs_its_exact_url_and_is_never_rendered(client, server):
    response = upload_file(client, "..\\../<Über>.html", b"<script>a</script>")
    download = download_result(client, response)
    assert download.headers["content-type"] == "application/octet-stream"
    assert download.headers["content-disposition"].endswith("''_%C3%9Cber_.de.html")
    token = response.json()["translatedFileUrl"].rpartition("/")[2].partition(".")[0]
    directory = server.service.file_store.directory
    for name in (token, "_Über_.de.html", *(path.name for path in directory.iterdir())):
        assert client.get(f"/download_file/{name}").status_code == 404
    assert directory.stat().st_mode & 0o077 == 0
    assert token not in client.get("/metrics").text


@pytest.mark.parametrize(
    ("filename", "data", "status", "reason"),
    [
        ("a.pdf", b"%PDF", 400, "'.pdf'"),
        ("a.md.gz", b"", 400, "'.gz'"),
        ("a.xlf", b"<xliff", 400, "XML"),
        ("a.txt", b"\n\xe9", 400, "line 2"),
        ("a.txt", b"a" * 100_001, 413, "characters"),
        ("a.txt", b"\n" * 10_000_001, 413, "10 MB"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_the_reason(client, filename, data, status, reason):
    response = upload_file(client, filename, data)
    assert response.status_code == status and reason in response.json()["error"]


def test_a_field_cannot_pose_as_a_file(client):
    fields = {"source": "en", "target": "de", "file": {"filename": "a.txt", "data": "a"}}
    assert client.post("/translate_file", json=fields).status_code == 400


def test_uploads_share_a_memory_limit(client, server, monkeypatch):
    monkeypatch.setattr(server.config.app, "max_upload_bytes", 1000)
    assert upload_file(client, "a.txt", b"\n" * 1000).status_code == 429
    assert upload_file(client, "a.txt", b"\n").is_success


def test_file_translation_can_be_disabled(client, server, monkeypatch):
    monkeypatch.setattr(server.service, "settings", server.service.settings.replace(max_file_mb=0))
    assert upload_file(client, "a.txt", b"a").status_code == 403
    assert not client.get("/frontend/settings").json()["filesTranslation"]


def test_files_are_deleted_at_shutdown(serving, toy_run):
    with serving(f"en:de={toy_run}", threads=1) as server:
        with httpx.Client(base_url=server.url, timeout=60) as client:
            upload_file(client, "a.txt", b"a")
        assert server.service.file_store.directory.exists()
    assert not server.service.file_store.directory.exists()


def test_workers_share_a_store_that_expires_and_fills(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(file_store, "MAX_TOTAL_BYTES", file_store.MIN_FILE_BYTES)
    store = FileStore()
    name = store.add_file("a.txt", b"a")
    assert pickle.loads(pickle.dumps(store)).read_file(name) == b"a"
    assert FileStore().read_file(name) is None
    with pytest.raises(StoreFullError):
        store.add_file("b.txt", b"b")
    (path,) = store.directory.iterdir()
    os.utime(path, (0, 0))
    assert store.read_file(name) is None
    store.add_file("b.txt", b"b")
    assert not path.exists()
