"""Copies of a translator, and the files that it accepts."""

import logging
import pickle

import pytest
from factories import SOURCE_WORDS, make_toy_pairs
from scripted import make_scripted_translator

from tulkur import Translator, TulkurError
from tulkur.formats.document import detect_format

SOURCES = [source for source, _ in make_toy_pairs(10, seed=5)]


def test_a_pickled_translator_translates_alike(toy_run, tmp_path, monkeypatch):
    monkeypatch.chdir(toy_run.parent)
    translator = Translator(toy_run.name, beam=2, glossary={SOURCE_WORDS[0]: "term"})
    data = pickle.dumps(translator)
    monkeypatch.chdir(tmp_path)
    restored = pickle.loads(data)
    lines = [*SOURCES, SOURCE_WORDS[0]]
    assert list(restored.stream(lines)) == list(translator.stream(lines))
    assert restored.decoding.beam == 2 and len(data) < 10_000


def test_an_option_that_a_call_cannot_honor_is_an_error():
    translator = make_scripted_translator(str)
    with pytest.raises(TulkurError, match=r"cannot honor `n_best`; use Translator\.stream"):
        translator.translate("a dog", n_best=3)
    with pytest.raises(TulkurError, match="cannot honor `alignment`"):
        translator.translate_document("<p>a dog</p>", "html", alignment=True)
    assert "precision=" in repr(translator)


def test_added_terms_take_precedence_and_leave_the_original_alone():
    translator = make_scripted_translator(str, glossary={"dog": "Hund", "cat": "Katze"})
    assert translator.with_terms({"Dog": "Wauwau"}).translate("a dog, a cat") == "a Wauwau, a Katze"
    assert translator.translate("a dog, a cat") == "a Hund, a Katze"


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("app.json5", "{}", "JSON5"),
        ("strings.RESX", "<root/>", "XML"),
        ("en.toml.gz", "", "TOML or INI"),
        ("report.xlsx", "PK", "XLSX"),
        ("app.ts", '<?xml version="1.0"?>', "Qt Linguist"),
    ],
)
def test_a_structured_format_is_refused_by_name(tmp_path, name, content, format_name):
    (tmp_path / name).write_text(content)
    with pytest.raises(TulkurError, match=f"{format_name} files are not supported.*`format`"):
        detect_format(tmp_path / name)


def test_a_language_code_as_suffix_is_plain_text(tmp_path):
    (tmp_path / "test.arb").write_text("مرحبا")
    assert detect_format(tmp_path / "test.arb") is None


def test_a_document_ends_with_its_counts(caplog):
    translator = make_scripted_translator(lambda text: text.replace("12", "").replace("23", "x"))
    with caplog.at_level(logging.INFO):
        translator.translate_document("<p>Good day</p><p>Pay 12</p>", "html")
    assert caplog.messages == [
        "'Pay 12': a number differs from the source",
        "2 translated, 0 kept, 0 skipped, 1 flagged",
    ]


def test_a_line_that_is_an_icu_message_keeps_its_syntax():
    translator = make_scripted_translator(str.upper, target_language="de")
    lines = ["before", "{count, plural, one {# new file} other {# new files}}", "after"]
    expected = ["BEFORE", "{count, plural, one {# NEW FILE} other {# NEW FILES}}", "AFTER"]
    assert translator.translate(lines) == expected
