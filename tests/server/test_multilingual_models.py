"""Serving a model that translates between any two of its languages."""

from dataclasses import replace

import httpx
from factories import make_random_model, make_toy_pairs
from family_models import write_family

from tulkur import Translator
from tulkur.checkpoints.native import save_model

SOURCE, _ = make_toy_pairs(1)[0]


def test_every_pair_of_nllb_is_served(serving, tmp_path):
    directory = write_family("nllb", tmp_path)
    options = {"precision": "float32", "threads": 1, "beam": 1}
    translator = Translator(directory, **options)
    with (
        serving(directory, **options) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        targets = {entry["code"]: entry["targets"] for entry in client.get("/languages").json()}
        assert {"en", "zh", "zh-Hant", "ko"} <= set(targets["de"]) <= targets.keys() - {"de"}
        for source, target in [("en", "de"), ("pt_BR", "zh-TW"), ("isl_Latn", "fao_Latn")]:
            request = {"q": SOURCE, "source": source, "target": target}
            expected = translator.with_languages(source, target).translate(SOURCE, warn=False)
            assert client.post("/translate", json=request).json()["translatedText"] == expected
        response = client.post("/translate", json=request | {"target": "tlh"})
        assert response.status_code == 400
        assert "directions between ace, " in response.json()["error"]


def test_only_recorded_directions_are_served(serving, tmp_path):
    metadata = {
        "directions": [["en", "de"], ["en", "fr"], ["de", "en"]],
        "language_tokens": [">>de<<", ">>en<<", ">>fr<<"],
        "requires_language_token": True,
    }
    save_model(replace(make_random_model(), metadata=metadata), tmp_path)
    with serving(tmp_path, precision="float32", threads=1) as server:
        languages = httpx.get(f"{server.url}/languages").json()
    targets = {entry["code"]: entry["targets"] for entry in languages}
    assert targets == {"en": ["de", "fr"], "de": ["en"], "fr": []}
