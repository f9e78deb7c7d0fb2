"""The server, through real sockets on loopback and through third-party clients."""

import asyncio
import html
import json
import random
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace
from unittest.mock import ANY

import httpx
import pytest
from factories import SOURCE_WORDS, make_correct_sentence, make_incorrect_sentence, make_toy_pairs
from libretranslatepy import LibreTranslateAPI
from waiting import wait_until
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tulkur import Translator, TulkurError
from tulkur.correction.edits import Edit, apply_edits
from tulkur.server.api_docs import format_curl_command
from tulkur.server.languagetool_matches import build_matches
from tulkur.server.openapi import ERROR_DESCRIPTIONS, EXAMPLES
from tulkur.text.languages import Language

SOURCES = [source for source, _ in make_toy_pairs(60, seed=5)]
PAIR = {"source": "en", "target": "de"}


@pytest.fixture(scope="module")
def expected(toy_run):
    return Translator(toy_run).translate(SOURCES)


def open_websocket(server, query="", **options):
    return connect(f"{server.url.replace('http', 'ws')}/translate{query}", **options)


def test_a_libretranslate_client(server, expected):
    api = LibreTranslateAPI(server.url)
    assert api.translate(f"{SOURCES[0]}\r\n\r\n{SOURCES[1]}", "en", "de") == "{}\r\n\r\n{}".format(
        *expected
    )
    assert api.languages()[0] == {"code": "en", "name": "English", "targets": ["de", "ar"]}
    texts = {
        "en": "Hello there",
        "de": "Guten Morgen",
        "fr": "Il fait très beau chez nous ce matin",
    }
    assert [api.detect(text)[0]["language"] for text in texts.values()] == list(texts)


def test_libretranslate_request_variants(client, expected):
    def post_translation(**fields):
        return client.post("/translate", json=PAIR | fields).json()

    result = post_translation(q=[*SOURCES, ""])
    assert result["translatedText"] == [*expected, ""]
    assert len(result["confidence"]) == len(SOURCES) + 1
    result = post_translation(q=SOURCES[0], alternatives=2, alignment=True, target="DE-de")
    assert result["translatedText"] == expected[0] not in result["alternatives"]
    assert len(result["alternatives"]) == 2 and len(result["links"]) == len(expected[0].split())
    page = '<p class="a">{}</p><code>{}</code>'
    result = post_translation(q=page.format(*SOURCES), format="html")
    assert result["translatedText"] == page.format(expected[0], SOURCES[1])
    assert (
        post_translation(q="This is my house.", source="auto")["detectedLanguage"]["language"]
        == "en"
    )
    parts = {name: (None, value) for name, value in (PAIR | {"q": SOURCES[0]}).items()}
    assert client.post("/translate", files=parts).json()["translatedText"] == expected[0]
    assert "en to de" in post_translation(q="a", target="fr")["error"]


def apply_matches(text, matches):
    """Apply the first replacement of each match at UTF-16 offsets, as a Java client would."""
    units = text.encode("utf-16-le")
    for match in reversed(matches):
        replacement = match["replacements"][0]["value"].encode("utf-16-le")
        start = 2 * match["offset"]
        units = units[:start] + replacement + units[start + 2 * match["length"] :]
    return units.decode("utf-16-le")


def test_a_languagetool_client(server):
    # The package's command line needs pkg_resources, which setuptools no longer has.
    client = Path(find_spec("pylanguagetool").origin).with_name("api.py")
    languagetool = SimpleNamespace(**run_path(client))
    text = "\n".join(
        f"😀 {(make_correct_sentence, make_incorrect_sentence)[seed % 2](seed)}"
        for seed in range(70)
    )
    result = languagetool.check(text, f"{server.url}/v2/", "xx")
    assert apply_matches(text, result["matches"]) == text.replace(" la ", " le ")
    for context in (match["context"] for match in result["matches"]):
        assert context["text"].encode("utf-16-le")[2 * context["offset"] :][:4] == b"l\0a\0"
    assert languagetool.get_languages(f"{server.url}/v2/")[0]["longCode"] == "xx"
    assert not languagetool.check(text, f"{server.url}/v2/", "xx", disabled_rules="TULKUR_REPLACE")[
        "matches"
    ]


def test_languagetool_markup(client):
    parts = [
        {"markup": "<p 😀>", "interpretAs": "\n"},
        {"text": make_incorrect_sentence(1)},
        {"markup": "</p>"},
    ]
    fields = {"data": json.dumps({"annotation": parts}), "language": "xx"}
    result = client.post("/v2/check", data=fields).json()
    assert (
        apply_matches(f"<p 😀>{make_incorrect_sentence(1)}</p>", result["matches"])
        == f"<p 😀>{make_correct_sentence(1)}</p>"
    )


def test_an_insertion_is_underlined_and_markup_is_never_replaced():
    text = "cat sat 😀 on mat"
    insertions = {0: "A ", 7: ",", 13: "a ", 16: "."}
    edits = [Edit(offset, offset, "", inserted, 1) for offset, inserted in insertions.items()]
    matches = build_matches([{"text": text}], edits[:3], Language("en"))
    assert all(match["length"] for match in matches)
    assert apply_matches(text, matches) == apply_edits(text, edits[:3])
    matches = build_matches([{"text": text}], edits, Language("en"))
    assert apply_matches(text, matches) == apply_edits(text, edits)
    parts = [{"text": "c"}, {"markup": "<b>"}, {"text": "at"}]
    assert not build_matches(parts, [Edit(0, 3, "cat", "cats", 1)], Language("en"))


def test_nematus(client, expected):
    fields = {"segments": [SOURCES[0].split(), []], "normalize": True, "suppress_unk": True}
    data = [{"translation": words, "confidence": ANY} for words in (expected[0].split(), [])]
    assert client.post("/translate", json=fields).json() == {"status": "ok", "data": data}
    fields |= {"return_word_probabilities": True, "return_word_alignment": True, "n_best": 2}
    first, _ = client.post("/translate", json=fields).json()["data"]
    assert (
        len(first["word_probabilities"]) - 1
        == len(first["word_alignment"])
        == len(first["translation"])
    )
    assert len(first["n_best"]) == 2 and client.get("/status").json()["status"] == "ok"


def test_nematus_fields_that_cannot_be_honored_are_refused(server, client, monkeypatch):
    def post_segments(**fields):
        return client.post("/translate", json={"segments": [SOURCES[0].split()]} | fields)

    assert "character_level" in post_segments(character_level=True).json()["error"]
    engine = server.service.models.directions[0].translator.engine
    monkeypatch.setattr(engine, "model", replace(engine.model, allows_unknown=True))
    assert "suppress_unk" in post_segments(suppress_unk=True).json()["error"]
    assert post_segments(suppress_unk=False, character_level=False).status_code == 200


def test_marian(server, expected):
    with open_websocket(server) as connection:
        connection.send(f"{SOURCES[0]}\n\n{SOURCES[1]}\n")
        connection.send(SOURCES[2])
        assert connection.recv() == f"{expected[0]}\n\n{expected[1]}\n"
        assert connection.recv() == f"{expected[2]}\n"
        connection.send("a" * 100_001)
        with pytest.raises(ConnectionClosed, match="1009"):
            connection.recv()


def test_each_client_gets_the_response_to_its_request(client, expected):
    def translate_source(index):
        return client.post("/translate", json=PAIR | {"q": SOURCES[index % 60]}).json()[
            "translatedText"
        ]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(translate_source, range(240))) == expected * 4


def test_no_malformed_request_causes_an_internal_error(client):
    generator = random.Random(0)
    values = [
        None,
        True,
        -1,
        1e999,
        10**30,
        "",
        "auto",
        "en",
        "xx",
        "html",
        "po",
        "\ud800",
        "<a",
        "\0",
    ]
    values += [
        [],
        [[]],
        [["a"]],
        ["a", 1],
        {"a": 1},
        "{}",
        '{"annotation": [{"text": 1}]}',
        SOURCES[0],
    ]
    bases = [("/translate", PAIR | {"q": "a"}), ("/translate", {"segments": [["a"]]})]
    bases += [("/detect", {"q": "a"}), ("/v2/check", {"text": "a", "language": "xx"})]
    bases += [("/v2/translate", {"text": ["a"], "target_lang": "de", "tag_handling": "xml"})]
    bases += [("/MtRestService/TranslatePost", {"input": "a"})]
    names = "q source target format alternatives alignment segments beam_width normalize n_best"
    names = [*names.split(), "return_word_alignment", "text", "data", "language", "api_key"]
    names += "glossary mode enabledOnly enabledRules preferredVariants noopLanguages c".split()
    names += (
        "sentences input srcLangCode source_lang target_lang ignore_tags split_sentences".split()
    )
    for _ in range(600):
        path, fields = generator.choice(bases)
        fields = fields | {generator.choice(names): generator.choice(values) for _ in range(2)}
        body = json.dumps(fields).encode()
        body = generator.choice([body] * 8 + [body[:-3], b"[" * 9999, b"q=%ff", b"\xff"])
        content_type = generator.choice(
            ["application/json"] * 5 + ["", "multipart/form-data; boundary=a"]
        )
        response = client.post(path, content=body, headers={"content-type": content_type})
        assert response.status_code == 200 or (response.status_code == 400 and response.json())


def test_documentation_health_and_metrics(client):
    assert {"/translate", "/v2/check", "/detect"} < client.get("/openapi.json").json()[
        "paths"
    ].keys()
    assert "alternatives" in client.get("/docs").text and client.get("/health").status_code == 200
    client.get("/secret")
    metrics = client.get("/metrics").text
    assert 'path="/health",status="200"' in metrics and "secret" not in metrics


def test_foreign_hosts_and_origins_are_refused(server, client):
    for headers in ({"host": "other.example"}, {"origin": "https://other.example"}):
        assert client.post("/detect", data={"q": "a"}, headers=headers).status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        open_websocket(server, origin="https://other.example")


def test_the_key_the_glossary_and_allowed_origins(serving, toy_run, tmp_path):
    terms = tmp_path / "terms.csv"
    terms.write_text(f"{SOURCE_WORDS[0]},Tulkur\n")
    options = {"api_key": "sésame", "glossary": [terms], "allow_origin": ["https://a.example"]}
    with serving(toy_run, **options) as server, httpx.Client(base_url=server.url) as client:
        fields = PAIR | {"q": SOURCE_WORDS[0]}
        assert client.post("/translate", json=fields | {"api_key": "wrong"}).status_code == 403
        assert LibreTranslateAPI(server.url, "sésame").translate(**fields) == "Tulkur"
        refused = client.post("/translate", json=fields, headers={"origin": "https://a.example"})
        assert refused.headers["access-control-allow-origin"] == "https://a.example"
        with open_websocket(server) as connection, pytest.raises(ConnectionClosed, match="1008"):
            connection.recv()
        assert (refused.status_code, client.get("/health").status_code) == (403, 200)
    with pytest.raises(TulkurError, match="en:de=MODEL"), serving(toy_run, f"en:de={toy_run}"):
        pass


def test_limits_disconnection_and_shutdown(serving, toy_run, expected):
    with serving(toy_run, max_characters=2000, max_queue=2000) as server:
        service = server.service
        unblock_executor = threading.Event()
        service.models.directions[0].engine.main_queue.executor.submit(unblock_executor.wait, 60)

        def post_translation(text, **options):
            return httpx.post(f"{server.url}/translate", json=PAIR | {"q": text}, **options)

        assert (
            post_translation("a" * 2001).status_code
            == post_translation("a" * 50_000).status_code
            == 413
        )
        with ThreadPoolExecutor(1) as pool, open_websocket(server) as connection:
            with socket.create_connection(server.socket.getsockname()) as abandoned_connection:
                abandoned_connection.sendall(
                    b"POST /translate?q=a&source=en&target=de HTTP/1.1\r\n"
                )
                abandoned_connection.sendall(b"Host: localhost\r\nContent-Length: 0\r\n\r\n")
                pending_response = pool.submit(post_translation, SOURCES[0], timeout=60)
                wait_until(lambda: service.queued_characters == 2000)
                assert post_translation("a").status_code == 429
            wait_until(lambda: service.queued_characters == 1000)
            connection.send(SOURCES[1])
            wait_until(lambda: service.queued_characters == 2000)
            server.should_exit = True
            wait_until(lambda: service.is_closing)
            assert post_translation("a").status_code == 503
            unblock_executor.set()
            assert pending_response.result().json()["translatedText"] == expected[0]
            assert connection.recv() == f"{expected[1]}\n"


def test_an_internal_error_logs_no_text(server, client, monkeypatch, caplog):
    async def raise_key_error(lines, **_):
        await asyncio.sleep(0)
        raise KeyError(lines[0])

    monkeypatch.setattr(server.service.models.directions[0].engine, "translate", raise_key_error)
    assert client.post("/translate", json=PAIR | {"q": SOURCES[0]}).status_code == 500
    wait_until(lambda: "KeyError" in caplog.text)
    assert SOURCES[0] not in caplog.text


def test_the_command_binds_to_loopback_and_logs_no_text(toy_run, expected):
    command = [sys.executable, "-m", "tulkur", "serve", "-m", f"en:de={toy_run}", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            url = next(
                match[0]
                for line in process.stdout
                if (match := re.search(r"http://127.0.0.1:\d+", line))
            )
            response = httpx.post(f"{url}/translate", params=PAIR | {"q": SOURCES[0]})
        finally:
            process.send_signal(signal.SIGINT)
        assert (response.json()["translatedText"], process.stdout.read()) == (expected[0], "")
    assert process.returncode == 0


def test_each_documented_example_runs_and_has_its_fields(client):
    page = html.unescape(client.get("/docs").text)
    for path, example in EXAMPLES.items():
        if example.response is None or path in ("/suggest", "/translate_file", "/v2/check"):
            continue  # these need other models, options or files
        assert format_curl_command(f"{client.base_url}{path}", example) in page
        if example.media_type and example.fields:
            result = client.post(path, json=example.fields).json()
        else:
            result = client.get(path, params=example.fields).json()
        expected = example.response
        if isinstance(expected, list):
            result = result[0]
            expected = expected[0]
        assert result == expected if isinstance(expected, str) else result.keys() >= expected.keys()
    assert all(f'id="error-{code}"' in page for code in ERROR_DESCRIPTIONS)
