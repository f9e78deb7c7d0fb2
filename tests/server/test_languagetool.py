"""LanguageTool's request fields and endpoints."""

import json

import pytest
from factories import make_correct_sentence, make_incorrect_sentence

from tulkur.correction.edits import Edit
from tulkur.server.languagetool import REFUSED_FIELDS
from tulkur.text.languages import Language

ENGLISH = "This is a small house with a beautiful garden."
FRENCH = "Il fait très beau chez nous ce matin."


def post_check(client, **fields):
    fields = {"text": make_incorrect_sentence(1), "language": "xx"} | fields
    return client.post("/v2/check", data={name: value for name, value in fields.items() if value})


@pytest.mark.parametrize(
    ("fields", "expected_count"),
    [
        ({}, 1),
        ({"mode": "all"}, 1),
        ({"mode": "allButTextLevelOnly"}, 1),
        ({"mode": "textLevelOnly"}, 0),
        ({"level": "picky", "motherTongue": "de", "textSessionId": "1:2", "useragent": "a"}, 1),
        ({"username": "a", "apiKey": "b", "ruleValues": "TOO_LONG_SENTENCE:30"}, 1),
        ({"disabledRules": "A, TULKUR_REPLACE"}, 0),
        ({"disabledRules": "TULKUR_INSERT"}, 1),
        ({"disabledRules": "TULKUR_REPLACE", "enabledRules": "TULKUR_REPLACE"}, 1),
        ({"disabledCategories": "GRAMMAR,TYPOS"}, 0),
        ({"disabledCategories": "GRAMMAR"}, 1),
        ({"disabledCategories": "TYPOS", "enabledCategories": "TYPOS"}, 1),
        ({"disabledCategories": "TYPOS", "enabledRules": "TULKUR_REPLACE"}, 1),
        ({"enabledRules": "TULKUR_INSERT", "enabledOnly": "false"}, 1),
        ({"enabledRules": "TULKUR_INSERT", "enabledOnly": "true"}, 0),
        ({"enabledRules": "TULKUR_REPLACE", "enabledOnly": "yes"}, 1),
        ({"enabledCategories": "GRAMMAR", "enabledOnly": "true"}, 0),
        ({"enabledCategories": "TYPOS", "enabledOnly": "true"}, 1),
        (
            {
                "text": "",
                "data": json.dumps({"text": make_incorrect_sentence(1), "metaData": {"a": "b"}}),
            },
            1,
        ),
    ],
)
def test_rule_selection(client, fields, expected_count):
    assert len(post_check(client, **fields).json()["matches"]) == expected_count


@pytest.mark.parametrize(
    "fields",
    [
        *({name: "a"} for name in REFUSED_FIELDS),
        {"mode": "other"},
        {"level": "other"},
        {"username": "a"},
        {"enabledOnly": "true"},
        {"enabledOnly": "true", "enabledRules": "A", "disabledCategories": "B"},
        {"ruleValues": "TULKUR_INSERT:1"},
        {"noopLanguages": "fr"},
        {"preferredVariants": "en-GB"},
        {"preferredVariants": "en", "language": "auto"},
        {"data": '{"text": "a"}'},
        {"data": "{}", "text": ""},
        {"data": '{"text": "a", "annotation": []}', "text": ""},
        {"data": '{"annotation": [{}]}', "text": ""},
        {"data": '{"annotation": [{"text": "a", "markup": "b"}]}', "text": ""},
        {"data": '{"annotation": [{"text": "a", "interpretAs": "b"}]}', "text": ""},
    ],
)
def test_an_invalid_or_unsupported_field_is_refused_by_name(client, fields):
    response = post_check(client, **fields)
    assert response.status_code == 400 and next(iter(fields)) in response.json()["error"]


@pytest.mark.parametrize(
    ("fields", "expected_code"),
    [
        ({"text": ENGLISH}, "en"),
        ({"text": "12345"}, "en"),
        ({"text": "OK"}, "en"),
        ({"text": ENGLISH, "preferredVariants": "de-AT,en-GB"}, "en-GB"),
        ({"text": FRENCH}, None),
        ({"text": FRENCH, "noopLanguages": "fr,es"}, "zz"),
        ({"text": FRENCH, "preferredLanguages": "en"}, None),
        ({"text": FRENCH, "preferredLanguages": "en", "forcePreferredLanguages": "true"}, "en"),
    ],
)
def test_language_detection(server, client, monkeypatch, fields, expected_code):
    models = server.service.models
    monkeypatch.setattr(models, "correctors", {Language("en"): models.get_corrector("xx")})
    response = post_check(client, language="auto", **fields).json()
    if expected_code:
        assert response["language"]["code"] == expected_code
    else:
        assert "no corrector for language fr" in response["error"]


def test_compact_mode(client):
    response = post_check(client, c="1").json()
    assert response.keys() == {"language", "matches"}
    assert "context" not in response["matches"][0]


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_information_endpoints(client, method):
    assert client.request(method, "/v2/maxtextlength").text == "100000"
    assert client.request(method, "/v2/info").json()["software"]["premium"] is False
    assert client.request(method, "/v2/languages").json()[0]["longCode"] == "xx"
    rules = client.request(method, "/v2/configinfo?language=xx").json()["rules"]
    assert post_check(client).json()["matches"][0]["rule"]["id"] in [r["ruleId"] for r in rules]
    assert client.request(method, "/v2/configinfo").status_code == 400
    assert client.request(method, "/v2/words/add").status_code == 403
    assert client.get("/v2/healthcheck").status_code == 200


@pytest.mark.parametrize("filler", [" .", " ", "!", "<a ", "'", "中", "a.", "Mr. "])
def test_a_long_run_of_one_pattern(client, filler):
    text = (
        f"{make_incorrect_sentence(1)}\nContents{filler * 10_000}\n"
        f"{make_correct_sentence(2)}\n{make_incorrect_sentence(3)}"
    )
    offsets = [match["offset"] for match in post_check(client, text=text).json()["matches"]]
    assert (offsets[0], offsets[-1]) == (0, len(text) - len(make_incorrect_sentence(3)))


def test_an_edits_type_gives_its_category(server, client, monkeypatch):
    async def find_edits(text):
        types = ["spelling", "punctuation", "case", "word form"]
        return [
            Edit(2 * index, 2 * index + 1, "a", "b", 1, edit_type, f"Message {index}")
            for index, edit_type in enumerate(types)
        ]

    def list_categories(**fields):
        matches = post_check(client, text="a a a a", **fields).json()["matches"]
        return [match["rule"]["category"]["id"] for match in matches]

    monkeypatch.setattr(server.service.models.get_corrector("xx"), "find_edits", find_edits)
    assert list_categories() == ["TYPOS", "PUNCTUATION", "CASING", "GRAMMAR"]
    assert list_categories(disabledCategories="TYPOS,GRAMMAR") == ["PUNCTUATION", "CASING"]
    assert list_categories(enabledCategories="CASING", enabledOnly="true") == ["CASING"]
    match = post_check(client, text="a a a a").json()["matches"][0]
    assert (match["message"], match["shortMessage"]) == ("Message 0", "spelling")
    assert match["rule"]["issueType"] == "misspelling"
