"""Loops, capitals, glossary terms, and markers that a model loses."""

import pytest
from factories import LEXICON, SOURCE_WORDS, make_random_model, make_toy_pairs

from tulkur import Translator, TulkurError
from tulkur.formats.dictionary import read_glossary_entries
from tulkur.text.casing import is_uppercase, truecase
from tulkur.text.glossary import Glossary
from tulkur.text.term_matching import find_missing_terms

SOURCES = [source for source, _ in make_toy_pairs(30, seed=5)]


def test_a_loop_is_flagged(caplog):
    model = make_random_model()
    model.weights["output.bias"][model.target.encode(SOURCE_WORDS[0])[0]] = 100
    ((best,),) = Translator(model).stream(SOURCES[:1])
    assert best.looped and best.truncated and "line 1" in caplog.text and "loop" in caplog.text
    assert len(best.text) < len(Translator(model, stop_loops=False).translate(SOURCES[0])) / 5


def test_capitals_are_translated_as_ordinary_text(toy_run):
    translator = Translator(toy_run)
    lines = [
        f"{line.partition(' ')[0].capitalize()} <br/> {line.partition(' ')[2]}" for line in SOURCES
    ]
    expected = [line.upper().replace("BR/", "br/") for line in translator.translate(lines)]
    uppercase_lines = [line.upper().replace("BR/", "br/") for line in lines]
    assert sum(map(str.__eq__, translator.translate(uppercase_lines), expected, strict=True)) >= 25


def test_recasing_finds_names_and_leaves_markers():
    single_tokens = {"The", "the", "EU", "Paris", "in", "am", "ılık"}

    def pieces(word):
        return 1 if word in single_tokens else 2

    assert truecase("THE EU IN PARIS, X1 I AM", "en", pieces) == "The EU in Paris, X1 I am"
    assert truecase("İYİ ILIK", "tr", pieces) == "İyi ılık"
    assert is_uppercase("2. RESULTS") and not is_uppercase("请插入USB设备")


def test_terms_match_whole_words_longest_first():
    glossary = Glossary(
        [("file", "Datei"), ("file system", "Dateisystem"), ("IT", "EDV"), ("文件", "x")]
    )
    text = "File the profile, files and file  system; it is IT. 打开文件"
    result = list(glossary.find(text))
    assert [text[term.start : term.end] for term in result] == [
        "File",
        "files",
        "file  system",
        "IT",
        "文件",
    ]
    assert find_missing_terms(result, "Das Dateisystem der EDV x") == result[:2]


@pytest.mark.parametrize("model", ["trained", "random"])
def test_each_term_is_present_and_other_sentences_are_unchanged(toy_run, model):
    model = toy_run if model == "trained" else make_random_model()
    terms = dict(zip(SOURCE_WORDS[:3], ["Ærø", "two words", LEXICON[SOURCE_WORDS[2]]], strict=True))
    plain = Translator(model).translate(SOURCES)
    lists = Translator(model, glossary=terms).stream(SOURCES, n_best=2)
    output = Translator(model, glossary=terms).translate(SOURCES)
    for source, before, after, n_best in zip(SOURCES, plain, output, lists, strict=True):
        expected_terms = [terms[word] for word in source.split() if word in terms]
        assert all(
            term in text for term in expected_terms for text in (after, *(t.text for t in n_best))
        )
        assert before == after or not all(term in before for term in expected_terms)
    assert Translator(model, glossary=terms).translate(SOURCE_WORDS[1]) == "two words"


@pytest.mark.parametrize(
    "text",
    [
        "red car,rotes Auto\nbus,Bus\n",
        "\ufeffOur terms\r\n\r\nDE;EN;Note\r\nrotes Auto;red car;x\r\n;;\r\nBus;bus;\r\n",
        "Source term\tTarget term\n red car \trotes Auto\nbus\tBus",
        "term,translation,comment\nred car,rotes Auto,\nbus,Bus,big",
    ],
)
def test_a_glossary_as_people_save_it(tmp_path, text):
    (path := tmp_path / "terms.csv").write_bytes(text.encode())
    expected = {("red", "car"): ["rotes Auto"], ("bus",): ["Bus"]}
    assert Glossary(read_glossary_entries(path, ("en", "de"), None)).exact == expected


@pytest.mark.parametrize(("text", "message"), [("a,b\nc,\n", "'c' has only one"), ("", "no terms")])
def test_a_faulty_glossary_is_named(tmp_path, text, message):
    (path := tmp_path / "terms.csv").write_text(text)
    with pytest.raises(TulkurError, match=message):
        Glossary(read_glossary_entries(path, (None, None), None))
