"""Reading and writing each corpus format."""

import gzip
import re

import pytest
from corpus_files import CORPUS_FILES, PAIRS, make_tmx, make_unit, make_xliff

from tulkur import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.formats.dictionary import read_dictionary
from tulkur.text.settings import CorpusSettings
from tulkur.utils.lines import read_lines


def read_pairs(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        (pair.source, pair.target) for pair in Corpus(tmp_path / name, CorpusSettings(**options))
    ]


@pytest.mark.parametrize("name", CORPUS_FILES)
def test_every_format_and_encoding_gives_the_same_pairs(tmp_path, name):
    text = CORPUS_FILES[name]
    assert read_pairs(tmp_path, name, text) == PAIRS
    assert read_pairs(tmp_path, name, "\ufeff" + text.replace("\n", "\r\n")) == PAIRS
    assert read_pairs(tmp_path, f"{name}.gz", gzip.compress(text.encode())) == PAIRS
    assert read_pairs(tmp_path, name, text.encode("utf-16"), encoding="utf-16") == PAIRS


@pytest.mark.parametrize("name", CORPUS_FILES)
@pytest.mark.parametrize("pair_count", [0, 1, 2])
def test_pairs_are_written_back_in_their_format(tmp_path, name, pair_count):
    (tmp_path / name).write_text(CORPUS_FILES[name], "utf-8")
    corpus = Corpus(tmp_path / name)
    with corpus.open_writer(tmp_path / "kept") as write_pair:
        for index, pair in enumerate(corpus):
            if index < pair_count:
                write_pair(pair)
    written = Corpus(tmp_path / f"kept{corpus.suffixes[0]}")
    assert [(pair.source, pair.target) for pair in written] == PAIRS[:pair_count]


@pytest.mark.parametrize("name", ["comma.csv", "nested.jsonl", "memory.tmx", "one.xlf"])
def test_langs_select_the_direction(tmp_path, name):
    assert read_pairs(tmp_path, name, CORPUS_FILES[name], langs=("de", "en")) == [
        (target, source) for source, target in PAIRS
    ]


def test_regional_variants_are_not_mixed(tmp_path):
    memory = make_tmx({"en": "bus", "pt-BR": "ônibus", "pt-PT": "autocarro"})
    assert read_pairs(tmp_path, "a.tmx", memory, langs=("en", "pt_pt")) == [("bus", "autocarro")]
    for langs in (None, ("en", "pt"), ("en", "fr")):
        with pytest.raises(TulkurError, match="pt-BR, pt-PT"):
            read_pairs(tmp_path, "a.tmx", memory, langs=langs)


def test_inline_codes_become_protected_spans(tmp_path):
    segment = '<bpt i="1">&lt;b&gt;</bpt>A<ept i="1">&lt;/b&gt;</ept> '
    segment += '<ph x="2">{\\field 1}</ph><hi>B</hi>'
    assert read_pairs(tmp_path, "a.tmx", make_tmx({"en": segment, "de": "x"})) == [
        ("<b>A</b> <x2/>B", "x")
    ]
    segment = '<g id="1">A</g><x id="2">%@</x>'
    assert read_pairs(tmp_path, "a.xlf", make_xliff(make_unit(segment, "x"))) == [
        ("<g1>A</g1>%@", "x")
    ]


def test_plural_forms_follow_the_catalog_rule(tmp_path):
    rule = "nplurals=3; plural=n==0 ? 0 : n==1 ? 1 : 2;"
    text = f'msgid ""\nmsgstr "Plural-Forms: {rule}\\n"\n\nmsgid "a"\nmsgid_plural "as"\n'
    text += 'msgstr[0] "none"\nmsgstr[1] "one"\nmsgstr[2] "many"\n'
    assert read_pairs(tmp_path, "a.po", text) == [("a", "one"), ("as", "many")]


def test_m2_applies_the_first_annotators_edits(tmp_path):
    format_edit = "A {}|||X|||{}|||REQUIRED|||-NONE-|||{}\n".format
    text = (
        "S He go to to school\n" + format_edit("1 2", "goes||went", 0) + format_edit("3 4", "", 0)
    )
    text += format_edit("5 5", ".", 0) + format_edit("0 1", "They", 1) + "\nS Fine .\n"
    expected = [("He go to to school", "He goes to school ."), ("Fine .", "Fine .")]
    assert read_pairs(tmp_path, "a.m2", text) == expected


NESTED_ENTITIES = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10 if n else "x"}">' for n in range(10))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b"a\tb\nc\xe6\td\n", "line 2.*--encoding"),
        ("a.tsv", "a\tb\n".encode("utf-16-le"), "line 1.*--encoding"),
        ("a.tsv", "a\tb\nc\td\te\n", "line 2"),
        ("a.tsv", "a\tb\tc\n", "--columns"),
        ("a.csv", 'a,b\n"c,d\n', "line 2"),
        ("a.jsonl", '{"src": "a", "tgt": "b"}\n{"src": 1}', "line 2"),
        ("a.txt", "only one side\n", "two files"),
        ("a.tsv.gz", gzip.compress(b"a\tb\n" * 1000)[:-9], "cut short"),
        ("a.tmx", CORPUS_FILES["memory.tmx"][:-30], "line 2"),
        ("a.tmx", f"<!DOCTYPE tmx [{NESTED_ENTITIES}]><tmx>&e9;</tmx>", "not valid XML"),
        ("a.tmx", '<!DOCTYPE tmx [<!ENTITY e SYSTEM "other.txt">]><tmx>&e;</tmx>', "not valid XML"),
        ("a.tmx", "<a>" * 1000, "nested"),
        ("a.po", 'msgid "a"\nnonsense\n', "line 2"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_invalid_input_error_names_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(TulkurError) as error_info:
        read_pairs(tmp_path, name, content)
    assert re.search(f"{name}.*{message}", error_info.value.message)


def test_only_line_feeds_end_a_line(tmp_path):
    (tmp_path / "a").write_bytes("a\rb\u2028c\x85d\fe\r\nf".encode())
    assert list(read_lines(tmp_path / "a")) == ["a\rb\u2028c\x85d\fe", "f"]


@pytest.mark.parametrize(
    ("name", "pair_count"),
    [
        ("omegat.en-de.tmx", 3162),
        ("trados-utf16.en-de.tmx", 111),
        ("trados.en-de.tmx", 31),
        ("trados.sdlxliff", 6),
        ("translate-toolkit.en-ca.tmx", 259),
        ("xcode.en-de.xliff", 255),
        ("matecat.en-fr.xlf", 0),
        ("gettext.en-de.po", 407),
    ],
)
def test_real_exports_have_the_expected_pair_count(shared, name, pair_count):
    assert len(list(Corpus(shared / "data" / "tm-files" / f"{name}.gz"))) == pair_count


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.m2", "S a\rS b\r", "end in CR alone"), ("a.tsv", "a;b\nc;d\n", "only one column")],
)
def test_wrong_line_ending_or_delimiter_is_reported(tmp_path, name, content, cause):
    with pytest.raises(TulkurError, match=cause):
        read_pairs(tmp_path, name, content)


def test_dix_dictionary_is_reversed_to_match_the_corpus(tmp_path):
    (tmp_path / "a.dix").write_text(
        '<dictionary><pardefs><pardef n="x"><e><p><l>s</l><r>t</r></p></e></pardef></pardefs>'
        '<section><e><p><l>casa<s n="n"/></l><r>house<s n="n"/></r></p><par n="x"/></e>'
        "<e><p><l>helado</l><r>ice<b/>cream</r></p></e><e><i>taxi</i></e></section></dictionary>"
    )
    entries = read_dictionary(tmp_path / "a.dix", "utf-8", [("the house", "la casa")])
    assert sorted(entries) == [
        ("cream", "helado"),
        ("house", "casa"),
        ("ice", "helado"),
        ("taxi", "taxi"),
    ]
