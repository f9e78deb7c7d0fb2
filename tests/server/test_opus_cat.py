"""OPUS-CAT's protocol, with the requests that its plugins send."""

import random
import re

import pytest
from factories import make_toy_pairs

from tulkur import Translator
from tulkur.server.opus_cat import _describe_alignment, _parse_markers
from tulkur.translation.results import Translation

SOURCE = make_toy_pairs(1, seed=5)[0][0]
QUERY = {"tokenCode": "0", "srcLangCode": "en", "trgLangCode": "de", "modelTag": ""}
MARKER = r" ?\b(?:PLACEHOLDER|TAGPAIRSTART|TAGPAIREND)\b"


@pytest.fixture(scope="module")
def expected(toy_run):
    return Translator(toy_run).translate(SOURCE)


def call_endpoint(client, name, **fields):
    """Trados declares a JSON body for its GET requests too."""
    headers = {"Content-Type": "application/json"}
    return client.get(f"/MtRestService/{name}", params=QUERY | fields, headers=headers)


def test_each_plugins_request_is_translated(client, expected):
    memoq_fields = {"srcLangCode": "eng-US", "trgLangCode": "ger", "modelTag": '""'}
    for response in (
        call_endpoint(client, "TranslateJson", input=SOURCE),
        call_endpoint(client, "TranslateJson", input=SOURCE, **memoq_fields),
        client.get("/MTRestService/TranslateJson", params=QUERY | {"input": SOURCE}),
        client.post("/mtrestservice/translatepost", params={"INPUT": SOURCE}),
    ):
        assert response.json()["translation"] == expected
    assert call_endpoint(client, "Translate", input=SOURCE).json() == expected
    assert call_endpoint(client, "TranslateStream", input=SOURCE).text == expected
    assert call_endpoint(client, "TranslateJson").json()["translation"] == ""


def test_the_settings_dialog_of_trados(client):
    assert call_endpoint(client, "ListSupportedLanguagePairs").json() == ["en-de", "en-ar"]
    assert call_endpoint(client, "GetLanguagePairModelTags").json() == []
    assert "en to de" in call_endpoint(client, "CheckModelStatus").json()
    assert "no model" in call_endpoint(client, "CheckModelStatus", trgLangCode="fr").json()
    assert client.post("/MtRestService/PreOrderBatch", params=QUERY, json=[SOURCE]).is_success
    assert "tulkur build" in client.post("/MtRestService/Customize", json={}).json()


def test_an_error_is_a_json_string(client):
    response = call_endpoint(client, "TranslateJson", input="a", trgLangCode="fr")
    assert response.status_code == 400 and response.json().startswith("no model")
    response = client.post("/MtRestService/TranslatePost", json={"input": "a" * 100_001})
    assert response.status_code == 413 and "100,000" in response.json()


def test_the_markers_of_trados_return_around_the_translation(client, expected):
    text = f" TAGPAIRSTART {SOURCE} TAGPAIREND "
    translation = call_endpoint(client, "TranslateJson", input=text).json()["translation"]
    assert re.findall(MARKER, translation.replace(" ", "|")) == ["TAGPAIRSTART", "TAGPAIREND"]
    assert re.sub(MARKER, "", translation).strip() == expected


def test_markers_keep_the_spacing_and_never_change_order():
    fragment = _parse_markers("Click  TAGPAIRSTART Save TAGPAIREND ,  PLACEHOLDER   PLACEHOLDER .")
    assert fragment.lines == ["Click <z1>Save</z1>, {z5} {z7}."]

    def apply_line(line):
        return fragment.apply([Translation(line, 0, (), False)]).text

    expected = "TAGPAIRSTART Sichern TAGPAIREND: PLACEHOLDER PLACEHOLDER."
    assert apply_line("<z1>Sichern</z1>: {z5} {z7}.") == expected
    assert apply_line("<z1>Sichern</z1>: {z7} {z5}.") == ""


def test_the_alignment_rebuilds_the_text_and_has_a_position_for_every_tag():
    generator = random.Random(0)
    for _ in range(200):
        words = ["a", "(bc)", "d-e,", "…", "f\xa0g", " h"]
        source, target = (
            " ".join(generator.choices(words, k=generator.randint(1, 6))).strip() for _ in range(2)
        )
        links = [
            (generator.randrange(len(source.split())), index)
            for index in range(len(target.split()))
        ]
        translation = Translation(target, 0, (), False, generator.choice([None, sorted(links)]))
        fields = _describe_alignment(source, translation)
        tokens = fields["SegmentedTranslation"]
        assert "".join(tokens).replace("▁", " ") == target
        positions = [link for (link,) in fields["SegmentedAlignmentSourceToTarget"].values()]
        assert len(positions) == len(fields["SegmentedSourceSentence"]) + 1
        assert (positions[0], positions[-1]) == (0, len(tokens))
        assert all(0 <= position <= len(tokens) for position in positions)


@pytest.mark.parametrize("site", ["cross-site", "same-site"])
def test_another_sites_links_and_images_reach_only_the_page(client, site):
    headers = {"Sec-Fetch-Site": site}
    for url in ("/MtRestService/TranslateJson?input=a", "/v2/translate?text=a&target_lang=DE"):
        assert client.get(url, headers=headers).status_code == 403
        assert client.get(url, headers={"Sec-Fetch-Site": "none"}).status_code == 200
    assert client.get("/", headers=headers).status_code == 200
