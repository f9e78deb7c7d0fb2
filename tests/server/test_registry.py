"""Selecting a model and a direction by a request's languages."""

from dataclasses import replace

import httpx
import pytest
from factories import make_random_model, make_toy_pairs

from tulkur import Translator
from tulkur.checkpoints.native import save_model

SOURCES = [source for source, _ in make_toy_pairs(20, seed=5)]
TOKENS = [">>deu<<", ">>por<<", ">>pob<<", ">>cmn_Hans<<", ">>cmn_Hant<<", ">>nob<<", ">>fra<<"]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for seed, (name, metadata) in enumerate(
        {
            "multilingual": {"language_tokens": TOKENS, "requires_language_token": True},
            "french": {"target_language": "fra"},
        }.items()
    ):
        model = replace(
            make_random_model(seed=seed), metadata={"source_language": "eng"} | metadata
        )
        save_model(model, directory / name)
    return directory


@pytest.fixture(scope="module")
def client(serving, model_directory):
    with (
        serving(model_directory / "multilingual", model_directory / "french", threads=1) as server,
        httpx.Client(base_url=server.url, timeout=60) as http_client,
    ):
        yield http_client


def test_languages_are_listed_by_their_canonical_tags(client):
    languages = client.get("/languages").json()
    assert languages[0]["code"] == "en"
    assert languages[0]["targets"] == ["de", "pt", "pt-BR", "zh-Hans", "zh-Hant", "nb", "fr"]
    assert len({language["name"] for language in languages}) == 8
    assert client.get("/status").json()["models"] == ["multilingual", "french"]


@pytest.mark.parametrize(
    ("token", "codes"),
    [
        (">>deu<<", ["de", "deu", "de-CH"]),
        (">>por<<", ["pt", "pt-PT"]),
        (">>pob<<", ["pt-BR", "pt_br", "pb"]),
        (">>cmn_Hans<<", ["zh-Hans", "zh", "zh-CN"]),
        (">>cmn_Hant<<", ["zh-Hant", "zh-TW", "zt"]),
        (">>nob<<", ["nb", "no"]),
    ],
)
def test_each_target_gets_its_own_token(client, model_directory, token, codes):
    translator = Translator(model_directory / "multilingual", threads=1)
    expected = translator.translate([f"{token} {source}" for source in SOURCES], warn=False)
    assert expected != translator.translate([f">>fra<< {source}" for source in SOURCES], warn=False)
    for code in codes:
        response = client.post("/translate", json={"q": SOURCES, "source": "en-GB", "target": code})
        assert response.json()["translatedText"] == expected


def test_a_dedicated_model_takes_precedence(client, model_directory):
    expected = Translator(model_directory / "french", threads=1).translate(SOURCES, warn=False)
    response = client.post("/translate", json={"q": SOURCES, "source": "en", "target": "fr"})
    assert response.json()["translatedText"] == expected


@pytest.mark.parametrize("pair", ["en:is", "en:nn", "de:fr", "is:is", "auto:is"])
def test_other_directions_are_refused(client, pair):
    source, target = pair.split(":")
    response = client.post("/translate", json={"q": SOURCES, "source": source, "target": target})
    assert response.status_code == 400 and "en to de, pt, pt-BR" in response.json()["error"]


def test_a_named_pair_is_the_only_one_served(serving, model_directory):
    with serving(f"en:deu={model_directory / 'multilingual'}", threads=1) as server:
        assert httpx.get(f"{server.url}/languages").json()[0]["targets"] == ["de"]
