"""LibreTranslate's request fields and endpoints, and the translator's flags in responses."""

import json
from urllib.parse import quote

import httpx
import pytest
from factories import SOURCE_WORDS, make_toy_pairs
from websockets.sync.client import connect

from tulkur import Translator

SOURCES = [source for source, _ in make_toy_pairs(3, seed=5)]
GERMAN = "Das ist ein kleines Haus mit einem schönen Garten."


def post_translation(client, **fields):
    return client.post("/translate", json={"source": "en", "target": "de"} | fields)


@pytest.mark.parametrize("text", ["12345", "😀", " ", ""])
def test_auto_on_text_without_letters(client, text):
    response = post_translation(client, q=text, source="auto").json()
    assert response["translatedText"] == post_translation(client, q=text).json()["translatedText"]
    assert response["detectedLanguage"] == {"confidence": 0, "language": "en"}
    assert client.post("/detect", json={"q": text}).json() == [response["detectedLanguage"]]


@pytest.mark.parametrize("source", ["auto", "de", "de-CH"])
def test_text_in_the_target_language_is_returned_unchanged(client, source):
    response = post_translation(client, q=[GERMAN], source=source, alternatives=2).json()
    assert (response["translatedText"], response["alternatives"]) == ([GERMAN], [[]])


@pytest.mark.parametrize("text", ["OK", "Hi", "Save", "Taxi", "xkcd"])
def test_auto_reads_short_text_as_a_source_language(client, text):
    response = post_translation(client, q=text, source="auto").json()
    assert response["detectedLanguage"]["language"] == "en"


def test_auto_refuses_a_language_that_no_model_reads(client):
    response = post_translation(client, q="Il fait très beau chez nous ce matin", source="auto")
    assert response.status_code == 400 and "fr to de" in response.json()["error"]


def test_auto_ignores_markup(client):
    page = f"<style>{'body { background: white; font-weight: normal }' * 60}</style><p>{GERMAN}</p>"
    response = post_translation(client, q=page, source="auto", format="html").json()
    assert response["detectedLanguage"]["language"] == "de"


@pytest.mark.parametrize("text", ["a<b", "a < b", "<p>a", "a</b>", "&#" + "9" * 5000 + ";"])
def test_malformed_html_is_translated_as_by_the_library(client, toy_run, text):
    translator = Translator(toy_run, source_language="en", target_language="de")
    expected = translator.translate_document(text, "html")
    response = post_translation(client, q=text, format="html", alternatives=1).json()
    assert (response["translatedText"], response["alternatives"]) == (expected, [])


def test_a_glossary_applies_to_its_own_request_only(client, toy_run):
    terms = {SOURCES[0].split()[1]: "Tulkur"}
    expected = Translator(toy_run, glossary=terms).translate(SOURCES[0])
    assert "Tulkur" in expected
    form = {"q": SOURCES[0], "source": "en", "target": "de", "glossary": json.dumps(terms)}
    for response in (
        post_translation(client, q=SOURCES[0], glossary=terms),
        post_translation(client, q=SOURCES[0], glossary=terms, format="html"),
        client.post("/translate", data=form),
    ):
        assert response.json()["translatedText"] == expected
    for glossary in (None, "", {}):
        assert "Tulkur" not in post_translation(client, q=SOURCES[0], glossary=glossary).text


def test_nematus_marian_and_opus_cat_take_a_glossary(client, server):
    word = SOURCE_WORDS[0]
    glossary = json.dumps({word: "Tulkur"})
    response = client.post("/translate", json={"segments": [[word]], "glossary": glossary})
    assert response.json()["data"][0]["translation"] == ["Tulkur"]
    fields = {"input": word, "glossary": glossary}
    assert client.get("/MtRestService/Translate", params=fields).json() == "Tulkur"
    with connect(f"ws{server.url[4:]}/translate?glossary={quote(glossary)}", proxy=None) as socket:
        socket.send(word)
        assert socket.recv() == "Tulkur\n"


def test_request_terms_extend_the_servers_glossary(serving, toy_run, tmp_path):
    glossary_path = tmp_path / "terms.csv"
    glossary_path.write_text(f"{SOURCE_WORDS[0]},Alpha\n{SOURCE_WORDS[1]},Beta\n", "utf-8")
    with (
        serving(f"en:de={toy_run}", glossary=[glossary_path], threads=1) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        texts = SOURCE_WORDS[:2]
        response = post_translation(client, q=texts, glossary={texts[1]: "Gamma"})
        assert response.json()["translatedText"] == ["Alpha", "Gamma"]
        assert post_translation(client, q=texts).json()["translatedText"] == ["Alpha", "Beta"]


@pytest.mark.parametrize(
    "fields",
    [
        {"glossary": "{"},
        {"glossary": ["a"]},
        {"glossary": {"a": 1}},
        {"glossary": {"a": " "}},
        {"glossary": {"a" * 201: "b"}},
        {"glossary": {f"a{index}": "b" for index in range(201)}},
        {"format": "docx"},
        {"alternatives": "many"},
        {"alternatives": 11},
        {"alignment": True, "format": "html"},
    ],
)
def test_an_invalid_field_is_refused_by_name(client, fields):
    response = post_translation(client, q="a", **fields)
    assert response.status_code == 400 and next(iter(fields)) in response.json()["error"]


def test_negative_alternatives_mean_none(client):
    assert "alternatives" not in post_translation(client, q="a", alternatives=-1).json()


def test_frontend_settings_and_refused_endpoints(client):
    settings = client.get("/frontend/settings").json()
    assert settings["charLimit"] == 100_000
    assert settings["language"]["target"] == {"code": "de", "name": "German"}
    assert not (settings["keyRequired"] or settings["suggestions"])
    assert settings["filesTranslation"] and {".txt", ".po"} < {*settings["supportedFilesFormat"]}
    assert client.post("/suggest", data={"q": "a", "s": "b"}).status_code == 403
    assert client.get("/spec").json() == client.get("/openapi.json").json()


def test_flags_equal_the_translators(client, toy_run):
    texts = [SOURCES[0], "Das 17 " * 20 + "qqq", "Zzz qqq www kkk jjj xxx yyy vvv hhh ggg 42"]
    translator = Translator(toy_run, source_language="en", target_language="de")
    expected = [list(best.flags) for best, *_ in translator.stream(texts, warn=False)]
    assert not expected[0] and any(expected)
    assert post_translation(client, q=texts).json()["flags"] == expected
    assert post_translation(client, q=texts, format="html").json()["flags"] == expected
    assert "flags" not in post_translation(client, q=texts[0]).json()
    assert {flag for flags in expected for flag in flags} <= client.get("/flags").json().keys()

    n_best_lists = list(translator.stream(texts, warn=False, alternatives=2))
    response = post_translation(client, q=texts, alternatives=2).json()
    for index, translations in enumerate(n_best_lists):
        flags_by_text = {translation.text: list(translation.flags) for translation in translations}
        expected = [flags_by_text[text] for text in response["alternatives"][index]]
        assert response["alternativeFlags"][index] == expected

    expected = [list(best.flags) for best, *_ in translator.stream(texts, warn=False, split=False)]
    response = client.post("/translate", json={"segments": [text.split() for text in texts]})
    assert [entry.get("flags", []) for entry in response.json()["data"]] == expected


def test_a_long_line_gives_what_the_library_gives(client, toy_run):
    text = "Contents" + " ." * 20_000 + f" {SOURCES[0]}"
    expected = Translator(toy_run, source_language="en", target_language="de").translate(text)
    assert post_translation(client, q=text).json()["translatedText"] == expected
