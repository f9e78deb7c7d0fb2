"""Tag placement with a pretrained encoder."""

import httpx
import pytest
from factories import LEXICON, SOURCE_WORDS
from mock_llm import LANGUAGES, make_answer
from toy_encoder import install_encoder

from tulkur import Translator

WORDS = SOURCE_WORDS[:6]
SOURCE = "{} <b>{} {}</b> {}, {} {}".format(*WORDS)
EXPECTED = "{5} {4} {3}, {0} <b>{2} {1}</b>".format(*map(LEXICON.get, WORDS))
UNTAGGED_TARGET = EXPECTED.replace("<b>", "").replace("</b>", "")


def test_a_sure_encoder_outweighs_the_models_attention(monkeypatch, toy_run):
    translations = list(map(LEXICON.get, WORDS))
    install_encoder(monkeypatch, dict(zip(WORDS, reversed(translations), strict=True)))
    source = "{} <b>{} {}</b> {} {} {}".format(*WORDS)
    assert Translator(toy_run).translate(source) == "{} <b>{} {}</b> {} {} {}".format(*translations)
    translator = Translator(toy_run, encoder="toy").with_languages(None, None)
    assert translator.translate(source) == "{} {} {} <b>{} {}</b> {}".format(*translations)


def test_an_unreliable_encoder_changes_nothing(monkeypatch, toy_run):
    encoder = install_encoder(monkeypatch, lexicon={})
    lines = ["{} <b>{} {}</b> {} <br/>{} {}".format(*WORDS), "{} %s {} {} {} {} {}".format(*WORDS)]
    expected = Translator(toy_run).translate(lines)
    assert Translator(toy_run, encoder="toy").translate(lines) == expected
    assert encoder.batches


def test_only_a_sentence_with_an_inner_tag_is_encoded(monkeypatch, toy_run):
    encoder = install_encoder(monkeypatch)
    text = " ".join(WORDS)
    Translator(toy_run, encoder="toy").translate([text, f"<p><b>{text}</b></p>", "<br/>", ""])
    assert encoder.batches == []


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (UNTAGGED_TARGET, EXPECTED),
        (
            "{} <g1>{}</g1> {} {}, {} {}".format(*map(LEXICON.get, WORDS)),
            "{} <b>{}</b> {} {}, {} {}".format(*map(LEXICON.get, WORDS)),
        ),
    ],
)
def test_the_encoder_replaces_only_the_markers_that_a_remote_model_lost(
    monkeypatch, llm, answer, expected
):
    install_encoder(monkeypatch)
    llm.queue_replies(make_answer(answer))
    assert Translator(llm.url, encoder="toy", **LANGUAGES).translate(SOURCE) == expected


def test_lost_markers_are_flagged_if_the_encoder_is_unreliable(monkeypatch, llm):
    install_encoder(monkeypatch, lexicon={})
    llm.queue_replies(make_answer(UNTAGGED_TARGET))
    ((best,),) = Translator(llm.url, encoder="toy", **LANGUAGES).stream([SOURCE], warn=False)
    assert "fragments" in best.flags


def test_the_server_uses_the_encoder(monkeypatch, serving, llm):
    install_encoder(monkeypatch)
    llm.queue_replies(make_answer(UNTAGGED_TARGET))
    with serving(f"en:tlh={llm.url}", encoder="toy") as server:
        fields = {"q": SOURCE, "source": "en", "target": "tlh"}
        response = httpx.post(f"{server.url}/translate", json=fields, timeout=60)
    assert response.json()["translatedText"] == EXPECTED
