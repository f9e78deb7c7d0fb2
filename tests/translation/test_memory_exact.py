"""Exact matches of a translation memory: variables, priorities, directions and the pipeline."""

import pickle
import random
import re

import pytest
from factories import make_random_model, write_sides
from scripted import make_scripted_translator, translate_line

from tulkur import Translator, TulkurError
from tulkur.checkpoints.native import save_model
from tulkur.cli.main import run_command
from tulkur.formats.corpus import write_pairs
from tulkur.text.languages import Language
from tulkur.translation.memory.storage import group_corpus_files
from tulkur.translation.memory.translation_memory import TranslationMemory

TMX = """<tmx version="1.4"><header srclang="en"/><body><tu>
<tuv xml:lang="en-US"><seg>Open <bpt i="1"/>it<ept i="1"/></seg></tuv>
<tuv xml:lang="de-DE"><seg><bpt i="1"/>Es<ept i="1"/> öffnen</seg></tuv>
<tuv xml:lang="fr"><seg>Ouvrez-<bpt i="1"/>le<ept i="1"/></seg></tuv>
</tu></body></tmx>"""
PO = 'msgid ""\nmsgstr "Language: de\\n"\n\nmsgid "Open it"\nmsgstr "Es öffnen"\n'
XLIFF = """<xliff version="1.2"><file source-language="en" target-language="de"><body>
<trans-unit id="1"><source>Open it</source><target>Es öffnen</target></trans-unit>
</body></file></xliff>"""


def open_memory(files, source="en", target="de", **options):
    return TranslationMemory(files, (Language(source), Language(target)), **options)


def find_text(memory, query):
    match = memory.find_exact_match(query)
    return match and match.text


@pytest.fixture
def write_memory(tmp_path):
    def write(*pairs, name="memory"):
        path = tmp_path / f"{name}.jsonl"
        write_pairs(path, pairs)
        return path

    return write


@pytest.mark.parametrize(
    ("source", "target", "query", "expected", "rate"),
    [
        ("Don’t  go", "Geh „nicht“", "Don't go", "Geh „nicht“", 100),
        ("Go 3 of 12", "Von 12 geh 3", "Go 12 of 7", "Von 7 geh 12", 99),
        ("Pay 1,200.50 now", "Zahl 1.200,50", "Pay 34,000.75 now", "Zahl 34.000,75", 99),
        ("Pay 1,200 now", "Zahl 1\xa0200", "Pay 5,300 now", "Zahl 5\xa0300", 99),
        ("Pay 5 now", "Zahl 5", "Pay 5,300 now", "Zahl 5.300", 99),
        ("Use 2.1", "Nimm 2.1", "Use 3.0.4", "Nimm 3.0.4", 99),
        ("Go 2 times 4", "Zweimal 4", "Go 2 times 5", "Zweimal 5", 99),
        ("Go 2 times", "Zweimal", "Go 3 times", None, None),
        ("Go 2 of 2", "2 von 2", "Go 1 of 2", None, None),
        ("{a} and {b}", "{b} mit {a}", "%s and {a}", "{a} mit %s", 100),
        ("See {a}", "Siehe dort", "See {b}", None, None),
        ("<b>A</b> <i>B</i>", "<i>b</i> <b>a</b>", "<u>A</u> <s>B</s>", "<s>b</s> <u>a</u>", 100),
        ("<b>A</b> <b>B</b>", "<b>a</b> <b>b</b>", "<u>A</u> <s>B</s>", "<u>a</u> <s>b</s>", 100),
        ("<p>A <b>B</b></p>", "<p><b>b</b> a</p>", "A <i>B</i>", "<i>b</i> a", 99),
        ("A<br/>B", "a<br/>b", "A B", "a b", 99),
        ("A B", "a <g1>b</g1>", "A B", "a b", 100),
        ("Open", "Öffnen", "open", None, None),
        ("12", "zwölf", "13", None, None),
    ],
)
def test_a_match_gets_the_new_variables(write_memory, source, target, query, expected, rate):
    match = open_memory([[write_memory((source, target))]]).find_exact_match(query)
    assert (match and match.text, match and match.match.match_rate) == (expected, rate)


def test_a_number_that_needs_another_plural_form_is_no_exact_match(write_memory):
    memory = open_memory([[write_memory(("2 files", "2 файла"))]], target="ru")
    assert [find_text(memory, f"{count} files") for count in (1023, 5)] == ["1023 файла", None]


def test_transferred_tags_are_those_of_the_query(write_memory):
    generator = random.Random(0)

    def add_tags(words, name_stem):
        return " ".join(
            f"<{name_stem}{index}>{word}</{name_stem}{index}>" if generator.random() < 0.5 else word
            for index, word in words
        )

    for _ in range(30):
        words = list(enumerate("a b c d e".split()))
        target_words = [(index, word.upper()) for index, word in generator.sample(words, 5)]
        pair = (add_tags(words, "old"), add_tags(target_words, "old"))
        query = add_tags(words, "new")
        match = open_memory([[write_memory(pair)]]).find_exact_match(query)
        expected = " ".join(word for _, word in target_words)
        for index, word in target_words:
            if f"<new{index}>" in query and not match.lacks_tags:
                expected = expected.replace(word, f"<new{index}>{word}</new{index}>")
        assert match.text == expected


def test_priorities(write_memory):
    numbered_pairs = [(f"Error {number}", f"Fehler {number}") for number in range(2, 40)]
    paragraph = ("Save it. Close it.", "Sichern. Schließen.")
    first = write_memory(
        ("Open", "alt"), ("Open", "neu"), ("Error 1", "Panne 1"), *numbered_pairs,
        ("Save it.", "Speichern."), paragraph, ("Go", "Los"),
    )  # fmt: skip
    second = write_memory(("Go", "Geh"), ("Error 50", "Störung 50"), name="second")
    memory = open_memory([[first], [second]])
    expected = {
        "Open": "neu",
        "Go": "Geh",
        "Error 1": "Panne 1",
        "Error 99": "Störung 99",
        "Save it.": "Speichern.",
        "Close it.": "Schließen.",
    }
    assert {query: find_text(memory, query) for query in expected} == expected
    assert [match.match.target for match in memory.find_fuzzy_matches("Open now")] == ["neu"]


@pytest.mark.parametrize("name", ["a.tmx", "a.po", "a.xlf", "a.tsv", "two files"])
def test_a_memory_is_read_in_the_direction_of_the_translation(tmp_path, name):
    contents = {"a.tmx": TMX, "a.po": PO, "a.xlf": XLIFF, "a.tsv": "de\ten\nEs öffnen\tOpen it\n"}
    files = {name: contents[name]} if name in contents else {"a.de": "Es öffnen", "a.en": "Open it"}
    for file_name, content in files.items():
        (tmp_path / file_name).write_text(content, "utf-8")
    corpora = [[tmp_path / file_name for file_name in files]]
    assert find_text(open_memory(corpora), "Open it") == "Es öffnen"
    assert find_text(open_memory(corpora, "de", "en"), "Es öffnen") == "Open it"
    with pytest.raises(TulkurError, match=r"a\.(tmx|po|xlf|tsv|en)"):
        open_memory(corpora, "en", "it")


def test_two_files_are_one_corpus_unless_they_hold_pairs(tmp_path):
    names = [
        "a.tmx",
        "a.en",
        "a.de",
        "pairs1.txt",
        "pairs2.txt",
        "b.po",
        "source.txt",
        "target.txt",
    ]
    paths = [tmp_path / name for name in names]
    for path in paths:
        path.write_text("a\n" if path.stem in ("source", "target") else "a\tb\n")
    corpora = group_corpus_files(paths)
    assert list(map(len, corpora)) == [1, 2, 1, 1, 1, 2]
    assert group_corpus_files(corpora) == corpora


def test_exact_matches_never_reach_the_model(write_memory):
    path = write_memory(
        ("One dog. Two cats.", "Hund und Katzen."), ("SAVE 3 FILES", "3 sichern"), ("Run.", "Lauf.")
    )
    translator = make_scripted_translator(lambda text: "other", memory=path)
    lines = [" One dog. Two cats. ", "<p>SAVE 4 FILES</p>", "Run. Xyzzy.", "Xyzzy"]
    results = [translate_line(translator, line) for line in lines]
    assert [(result.text, result.origin, result.match_rate) for result in results] == [
        (" Hund und Katzen. ", "memory", 100),
        ("<p>4 sichern</p>", "memory", 99),
        ("Lauf. other", "fuzzy", 40),
        ("other", "model", None),
    ]
    assert translator.inputs == ["Xyzzy.", "Xyzzy"]
    assert results[2].matches == (("Run.", "Lauf.", 100, str(path)),)
    assert translator.translate("Run.", prefixes="oth") == "other"
    document = translator.translate_document("<h1>SAVE <b>9</b> FILES</h1><p>Run.</p>", "html")
    assert document.endswith("<p>Lauf.</p>")


def test_a_catalog_is_reproduced_from_its_own_translations(tmp_path):
    pairs = [
        ("_Open", "Aufmachen (_O)"),
        ("_Save", "_Sichern"),
        ("Use --fast or --slow with %s", "Nimm mit %s --slow oder --fast"),
    ]
    catalog = "".join(f'#, c-format\nmsgid "{s}"\nmsgstr "{t}"\n\n' for s, t in pairs)
    (tmp_path / "a.po").write_text(catalog)
    translator = make_scripted_translator(str, memory=tmp_path / "a.po")
    result = translator.translate_document(catalog, "po", retranslate=True)
    assert re.findall('msgstr "(.+)"', result)[1:] == ["_Aufmachen", "_Sichern", pairs[2][1]]
    assert not translator.inputs


def test_tags_that_the_entry_lacks_are_aligned_into_its_text(write_memory):
    path = write_memory(("the old house", "das alte Haus"))
    translator = make_scripted_translator(lambda text: "other", memory=path)
    result = translate_line(translator, "the <b>old</b> house")
    assert "<b>" in result.text and (result.origin, result.match_rate) == ("memory", 99)
    assert result.text.replace("<b>", "").replace("</b>", "") == "das alte Haus"


def test_a_match_comes_before_the_alternatives(write_memory):
    translator = make_scripted_translator(
        lambda text: ["one", "Lauf.", "two"], memory=write_memory(("Run.", "Lauf."))
    )
    for options in ({"n_best": 3}, {"alternatives": 2, "alignment": True, "word_scores": True}):
        (results,) = translator.stream(["Run."], **options)
        assert [result.text for result in results] == ["Lauf.", "one", "two"]
    assert results[0].links == ((0, 0),)


def test_a_match_that_contradicts_the_glossary_is_kept_and_flagged(write_memory):
    path = write_memory(("the house", "das Gebäude"), ("a house", "ein Haus"))
    translator = make_scripted_translator(str, memory=path, glossary={"house": "Haus"})
    results = [translate_line(translator, line) for line in ("the house", "a house")]
    assert [(result.text, result.flags) for result in results] == [
        ("das Gebäude", ("terms",)),
        ("ein Haus", ()),
    ]


def test_a_remote_model_is_not_asked_for_an_exact_match(llm, write_memory):
    path = write_memory(("Open 3 files", "3 Dateien öffnen"))
    translator = Translator(llm.url, source_language="en", target_language="de", memory=path)
    llm.requests = []
    exact, other = translator.stream(["Open 5 files", "Open 5 more files"], warn=False)
    assert (exact[0].text, other[0].origin) == ("5 Dateien öffnen", "model")
    assert {request.source for request in llm.requests} == {"Open 5 more files"}


def test_copies_of_a_translator(write_memory):
    translator = Translator(make_random_model(), memory=write_memory(("abc", "xyz")), threads=1)
    assert pickle.loads(pickle.dumps(translator)).translate("abc") == "xyz"
    assert translator.with_terms({"a": "b"}).translate("abc") == "xyz"
    assert translator.with_languages(None, None).find_exact_match("abc") is None


def test_the_command_takes_several_memories_and_overwrites_none(write_memory, tmp_path):
    sides = write_sides(tmp_path, [("One", "Eins"), ("Two", "Zwei")])
    path = write_memory(("Two", "Zwo"))
    (tmp_path / "in.txt").write_text("One\nTwo\n")
    save_model(make_random_model(), tmp_path / "model")
    arguments = [
        "translate",
        "-m",
        tmp_path / "model",
        "-i",
        tmp_path / "in.txt",
        "--memory",
        *sides,
    ]
    arguments = list(map(str, [*arguments, "--memory", path, "-o"]))
    with pytest.raises(SystemExit, match="0"):
        run_command([*arguments, str(tmp_path / "out.txt")])
    assert (tmp_path / "out.txt").read_text() == "Eins\nZwo\n"
    with pytest.raises(TulkurError):
        run_command([*arguments, str(path)])
    assert "Zwo" in path.read_text()
