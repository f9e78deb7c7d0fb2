"""DeepL's protocol, through DeepL's own client and through the requests of other clients."""

import random
import re

import deepl
import httpx
import pytest
from factories import SOURCE_WORDS, make_toy_pairs

from tulkur import Translator
from tulkur.server.fragments import XmlRules, parse_xml_fragment
from tulkur.translation.results import Translation

SOURCES = [source for source, _ in make_toy_pairs(3, seed=5)]


def create_client(server, key="any"):
    return deepl.DeepLClient(key, server_url=server.url, max_retries=0, send_platform_info=False)


@pytest.fixture(scope="module")
def api(server):
    return create_client(server)


@pytest.fixture(scope="module")
def expected(toy_run):
    return Translator(toy_run).translate(SOURCES)


def test_translations_equal_the_librarys(api, expected):
    results = api.translate_text(SOURCES, source_lang="EN", target_lang="DE", context="A shop")
    assert [result.text for result in results] == expected
    assert [result.billed_characters for result in results] == list(map(len, SOURCES))
    result = api.translate_text("This is my house.", target_lang="DE", formality="prefer_more")
    assert result.detected_source_lang == "EN"


def test_languages_and_usage(api):
    assert [language.code for language in api.get_source_languages()] == ["EN"]
    assert [language.code for language in api.get_target_languages()] == ["DE", "AR"]
    assert api.get_glossary_languages() == api.list_multilingual_glossaries() == []
    count_before = api.get_usage().character.count
    api.translate_text(SOURCES[0], source_lang="EN", target_lang="DE")
    usage = api.get_usage().character
    assert (usage.count - count_before, usage.limit_reached) == (len(SOURCES[0]), False)


def test_v2_languages_answers_each_protocol_in_its_own_shape(client):
    header = {"Authorization": "DeepL-Auth-Key any"}
    assert client.get("/v2/languages", headers=header).json()[0]["language"] == "EN"
    targets = client.post("/v2/languages", data={"type": "target"}).json()
    assert targets[0] == {"language": "DE", "name": "German", "supports_formality": False}
    assert client.get("/v2/languages").json()[0]["longCode"] == "xx"


def test_forms_and_queries_repeat_the_text_field(client, expected):
    fields = {"text": SOURCES, "source_lang": "en", "target_lang": "de", "tag_handling": ""}
    for response in (
        client.post("/v2/translate", data=fields),
        client.post("/v2/translate", data=fields, files={"formality": (None, "default")}),
        client.get("/v2/translate", params=fields),
    ):
        assert [entry["text"] for entry in response.json()["translations"]] == expected


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("<p>{}</p><code>keep</code><p translate='no'>keep</p><p>{}</p>", {"tag_handling": "html"}),
        ("<p>{}</p><p><q>keep</q></p><li>{}", {"tag_handling": "html", "ignore_tags": "q"}),
        ("<?xml version='1.0'?><a>\n <b x='>'>{}</b><b>{}</b></a>", {"tag_handling": "xml"}),
        (
            "<a>{}</a><raw>k <i>e</i></raw><a>{}</a>",
            {"tag_handling": "xml", "ignore_tags": "i,raw"},
        ),
        ("{}<br/>{}", {"tag_handling": "xml", "splitting_tags": ["br"]}),
        ("{}\r\n\r\n{}", {"split_sentences": "nonewlines"}),
        ("{}\n{}", {"split_sentences": "0"}),
    ],
)
def test_only_the_text_of_markup_changes(api, expected, template, options):
    result = api.translate_text(template.format(*SOURCES), "EN", "DE", **options)
    assert result.text == template.format(*expected)


def test_weblates_placeholders_and_entities_return(api):
    text = f'<x id="0"></x> {SOURCES[0]} &amp; <x id="9"></x> {SOURCES[1]}'
    result = api.translate_text(text, "EN", "DE", tag_handling="xml", ignore_tags=["x"])
    assert sorted(re.findall(r"<x.*?</x>", result.text)) == ['<x id="0"></x>', '<x id="9"></x>']
    assert SOURCES[0] not in result.text and result.text.count("&") == result.text.count("&amp;")


@pytest.mark.parametrize(
    ("rules", "line_count"),
    [
        (XmlRules(), 2),
        (XmlRules(non_splitting_names=["p"]), 1),
        (XmlRules(detects_outline=False), 1),
        (XmlRules(ignored_names=["p"]), 0),
    ],
)
def test_rules_decide_where_an_xml_sentence_ends(rules, line_count):
    assert len(parse_xml_fragment("<p>It was </p><p>late.</p>", rules).lines) == line_count


def test_any_xml_keeps_its_markup_in_order():
    generator = random.Random(0)
    markup = ["<a>", "</a>", "<b k='1'>", "</b>", "<c/>", "<x>", "</x>", "<!-- c -->", "\n"]
    for _ in range(300):
        text = "".join(generator.choices([*markup, "one", " two ", "&lt;"], k=12))
        fragment = parse_xml_fragment(text, XmlRules(["x"]))
        lines = [line.replace("one", "ONE") for line in fragment.lines]
        result = fragment.apply([Translation(line, 0, (), False) for line in lines])
        assert result.text.replace("ONE", "one") == text
        assert "<x>" in text or "one" not in result.text


def test_a_request_brings_its_own_glossary(api):
    fields = {"glossary": {SOURCE_WORDS[0]: "Tulkur"}}
    result = api.translate_text(SOURCE_WORDS[0], "EN", "DE", extra_body_parameters=fields)
    assert result.text == "Tulkur"


def test_errors_reach_the_client_with_their_reason(api):
    with pytest.raises(deepl.DeepLException, match=r"Bad request.*no model translates EN to FR"):
        api.translate_text("a", "EN", "FR")
    with pytest.raises(deepl.DeepLException, match="formality"):
        api.translate_text("a", "EN", "DE", formality="more")
    with pytest.raises(deepl.DeepLException, match="stored glossaries"):
        api.translate_text("a", "EN", "DE", extra_body_parameters={"glossary_id": "1"})
    with pytest.raises(deepl.DeepLException, match=r"413.*100,000"):
        api.translate_text(["a" * 60_000] * 2, "EN", "DE")
    with pytest.raises(deepl.DeepLException, match="/translate_file"):
        api.translate_document_upload("a", "EN", "DE", filename="a.txt")


def test_the_key_covers_deepl_opus_cat_and_files(serving, toy_run, caplog):
    key = "secret-key"
    with (
        serving(f"en:de={toy_run}", api_key=key, threads=1) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        assert create_client(server, key).get_usage().character.count == 0
        with pytest.raises(deepl.AuthorizationException):
            create_client(server, "wrong").translate_text("a", "EN", "DE")
        urls = ["/v2/translate?text=a&target_lang=DE", "/v2/usage?", "/v3/languages?"]
        urls += ["/v2/languages?type=source", "/v2/glossaries?"]
        names = (
            "TranslateJson Translate TranslateStream CheckModelStatus ListSupportedLanguagePairs"
        )
        urls += [f"/MtRestService/{name}?input=a" for name in names.split()]
        for url in urls:
            field = "auth_key" if url.startswith("/v") else "tokenCode"
            assert client.get(f"{url}&{field}=0").status_code == 403
            assert client.get(f"{url}&{field}={key}").status_code == 200
        assert client.post("/MtRestService/PreOrderBatch", json=["a"]).status_code == 403
        upload = {"files": {"file": ("a.txt", b"a")}}
        fields = {"source": "en", "target": "de"}
        assert client.post("/translate_file", data=fields, **upload).status_code == 403
        assert client.post("/translate_file", data=fields | {"api_key": key}, **upload).is_success
        assert key not in client.get("/metrics").text + caplog.text
