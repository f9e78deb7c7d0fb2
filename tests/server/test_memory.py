"""Translation memories over HTTP, and post-edits through /suggest."""

from contextlib import nullcontext

import httpx
import pytest
from factories import make_toy_pairs
from starlette.exceptions import HTTPException

from tulkur import TulkurError
from tulkur.server.origins import OriginPolicy
from tulkur.server.settings import ServerSettings

SOURCES = [source for source, _ in make_toy_pairs(4, seed=5)]
PAIR = {"source": "en", "target": "de"}


@pytest.fixture
def client(memory_server):
    with httpx.Client(base_url=memory_server.url, timeout=60) as http_client:
        yield http_client


def test_each_protocol_gives_the_origin_and_the_match_rate(client):
    source = "Save the file. Close it."
    match = {"source": source, "target": "Datei sichern und schließen."}
    match |= {"matchRate": 100, "memory": "memory.de"}
    expected = {"origin": "memory", "matchRate": 100, "matches": [match], "confidence": 1}
    deepl_fields = {"text": [source], "source_lang": "EN", "target_lang": "DE"}
    for result in (
        client.post("/translate", json=PAIR | {"q": source}).json(),
        client.post("/translate", json=PAIR | {"q": source, "sentences": True}).json(),
        client.post("/translate", json=PAIR | {"q": f"<p>{source}", "format": "html"}).json(),
        client.post("/translate", json={"segments": [source.split()]}).json()["data"][0],
        client.post("/v2/translate", json=deepl_fields).json()["translations"][0],
        client.get("/MtRestService/TranslateJson", params={"input": source}).json(),
    ):
        assert result.items() >= expected.items()
    result = client.post("/translate", json=PAIR | {"q": [source, SOURCES[0]]}).json()
    assert (result["origin"], result["matchRate"]) == (["memory", "model"], [100, None])
    assert (
        "origin" not in client.post("/translate", json=PAIR | {"q": source, "target": "ar"}).json()
    )
    result = client.post("/translate_file", data=PAIR, files={"file": ("a.txt", source)}).json()
    assert result["statistics"]["exactMatches"] == 1


def test_a_suggestion_counts_at_once_and_in_another_server(client, memory_server, serving, toy_run):
    def translate_source(url, target="de"):
        fields = PAIR | {"q": SOURCES[1], "target": target}
        return client.post(f"{url}/translate", json=fields).json()["translatedText"]

    assert client.get("/frontend/settings").json()["suggestions"]
    response = client.post("/suggest", data=PAIR | {"q": SOURCES[1], "s": "Neu"})
    assert response.json() == {"success": True}
    assert translate_source("") == "Neu" != translate_source("", "ar")
    post_edits = memory_server.service.settings.post_edits
    with serving(f"en:de={toy_run}", post_edits=post_edits, threads=1) as server:
        assert translate_source(server.url) == "Neu"


def test_a_refused_suggestion_writes_nothing(client, memory_server):
    path = memory_server.service.settings.post_edits
    content = path.read_bytes()
    fields = PAIR | {"q": SOURCES[2], "s": "Falsch"}
    for response, status in (
        (client.post("/suggest", data=fields, headers={"Origin": "https://other.example"}), 403),
        (client.post("/suggest", data=fields, headers={"Origin": "null"}), 403),
        (client.post("/suggest", data=fields, headers={"Sec-Fetch-Site": "cross-site"}), 403),
        (client.get("/suggest", params=fields), 405),
        (client.post("/suggest", data=fields | {"s": " "}), 400),
        (client.post("/suggest", data=fields | {"target": "fr"}), 400),
        (client.post("/suggest", data=fields | {"s": "a" * 100_001}), 413),
    ):
        assert response.status_code == status
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("options", "host", "origin", "is_allowed"),
    [
        ({"allow_origin": ["*"]}, "localhost", "https://a.example", False),
        ({"allow_origin": ["https://a.example"]}, "localhost", "https://a.example", True),
        ({"host": "0.0.0.0"}, "a.example", "http://a.example", False),
        ({"host": "0.0.0.0", "allow_host": ["a.example"]}, "a.example", "http://a.example", True),
        ({"host": "0.0.0.0"}, "192.0.2.1:8080", "http://192.0.2.1:8080", True),
        ({"host": "0.0.0.0"}, "a.example", "", True),
    ],
)
def test_only_a_named_site_may_write(options, host, origin, is_allowed):
    policy = OriginPolicy(ServerSettings(**options))
    scope = {"headers": [(b"host", host.encode()), (b"origin", origin.encode())]}
    policy.check_request(scope | {"path": "/translate"})
    with nullcontext() if is_allowed else pytest.raises(HTTPException, match="403"):
        policy.check_request(scope | {"path": "/suggest"})


def test_a_memory_must_name_one_of_several_directions(serving, toy_run):
    models = (f"en:de={toy_run}", f"en:ar={toy_run}")
    with pytest.raises(TulkurError, match=r"en:de=a\.tmx"), serving(*models, memory=["a.tmx"]):
        pass


@pytest.mark.parametrize(
    "template", ["{} {}", " 😀 {}. {}!\r\n\r\n<b>{}</b>\t{}\n", "{}\xad. {}", ""]
)
def test_sentences_have_the_offsets_of_the_plain_translation(client, template):
    text = template.format(*map(str.capitalize, SOURCES))
    fields = PAIR | {"q": text, "target": "ar"}
    expected = client.post("/translate", json=fields).json()
    result = client.post("/translate", json=fields | {"sentences": True}).json()
    assert result["translatedText"] == expected["translatedText"]
    assert len(result["sentences"]) == {"{} {}": 1, "{}\xad. {}": 1, "": 0}.get(template, 4)
    for sentence in result["sentences"]:
        assert text.startswith(sentence["source"], sentence["sourceOffset"])
        best_text = sentence["translations"][0]["text"]
        assert result["translatedText"].startswith(best_text, sentence["targetOffset"])
