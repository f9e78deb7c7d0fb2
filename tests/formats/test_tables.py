"""Corpora and word lists as spreadsheets and terminology tools save them."""

import csv
import io
import json
import logging
import random
import re
import zipfile

import openpyxl
import pytest

from tulkur import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.formats.dictionary import read_dictionary, read_glossary_entries, read_lemma_table
from tulkur.formats.reader import MALFORMED
from tulkur.text.settings import CorpusSettings

EN_DE = ("en", "de")
BIKE = ("bike", "Drahtesel")
HULL = ("hull", "Rumpf")
SAIL = ("sail", "Großsegel")


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tulkur"), "propagate", True)
    caplog.set_level(logging.INFO, "tulkur")
    return caplog


def read_pairs(path, keep_undecodable=False, **options):
    corpus = Corpus(path, CorpusSettings(**options), keep_undecodable=keep_undecodable)
    return [pair[:2] for pair in corpus]


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
            for cell in sheet[sheet.max_row]:
                if cell.data_type == "f":
                    cell.data_type = "s"
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def build_tmx(*pairs):
    units = "".join(
        f'<tu><tuv xml:lang="en"><seg>{source}</seg></tuv>'
        f'<tuv xml:lang="de"><seg>{target}</seg></tuv></tu>\n'
        for source, target in pairs
    )
    return f'<tmx version="1.4"><header srclang="en"/><body>\n{units}</body></tmx>'


OMEGAT_HEADER = "# Glossary in tab-separated format -*- coding: utf-8 -*-\n"
UNICODE_TEXT = "\ufeffen\tde\r\nbike\tDrahtesel\r\nsail\tGroßsegel\r\n"
GLOSSARIES = {
    "excel-unicode.txt": (UNICODE_TEXT.encode("utf-16-le"), [BIKE, SAIL]),
    "big-endian.txt": (UNICODE_TEXT.encode("utf-16-be"), [BIKE, SAIL]),
    "utf-32.txt": (UNICODE_TEXT.encode("utf-32-le"), [BIKE, SAIL]),
    "excel-mac.csv": ("bike;Drahtesel\rhull;Rumpf", [BIKE, HULL]),
    "omegat.txt": (f"{OMEGAT_HEADER}bike\tDrahtesel\nhull\tRumpf\tnote\n", [BIKE, HULL]),
    "omegat.utf8": (f"{OMEGAT_HEADER}#hull\tRumpf\nbike\tDrahtesel\t\n", [BIKE]),
    "hash.tsv": ("# terms\n#tag\t#Tag\n", [("#tag", "#Tag")]),
    "notes.csv": ("bike,Drahtesel\nhull,Rumpf,a note\n", [BIKE, HULL]),
    "commas.csv": (
        "bike;Rad, Velo\nhull;Rumpf, Hülle;a, b\n",
        [("bike", "Rad, Velo"), ("hull", "Rumpf, Hülle")],
    ),
    "semicolons.csv": ("bike,Rad; Velo\n", [("bike", "Rad; Velo")]),
    "deepl.csv": ("bike,Drahtesel,en,de\nhull,Rumpf,en,de\n", [BIKE, HULL]),
    "deepl-one-row.csv": ("bike,Drahtesel,EN,DE\n", [BIKE]),
    "deepl-optional.csv": ("bike,Drahtesel\nhull,Rumpf,en,de\n", [BIKE, HULL]),
    "deepl-optional-last.csv": ("bike,Drahtesel,en,de\nhull,Rumpf\n", [BIKE, HULL]),
    "languages-first.csv": ("de,en,Drahtesel,bike\nde,en,Rumpf,hull\n", [BIKE, HULL]),
    "deepl-mixed.csv": (
        "Rumpf,hull,de,en\nbike,vélo,en,fr\nbike,Drahtesel,en,de\n",
        [BIKE, HULL],
    ),
    "deepl-header.csv": (
        "Source,Target,Source language,Target language\nbike,vélo,en,fr\nbike,Drahtesel,en,de\n",
        [BIKE],
    ),
    "quoted.txt": (
        'bike\tDrahtesel\nbolt\t"Schraube, lang"\nYes\tJa\n',
        [BIKE, ("bolt", "Schraube, lang"), ("Yes", "Ja")],
    ),
    "title.csv": ("My terms,\n,\nbike,Drahtesel\n", [BIKE]),
    "metadata.csv": ("Client,Acme\nYear,2027\n\nde,en\nDrahtesel,bike\n", [BIKE]),
    "ids.csv": ("Key,Ours,Theirs\n1,bike,Drahtesel\n2,hull,Rumpf\n", [BIKE, HULL]),
    "numbered.csv": ("No,German,English\n1,Drahtesel,bike\n", [BIKE]),
    "multilingual.csv": ("fr,de,en\nvélo,Drahtesel,bike\ncoque,,hull\n", [BIKE]),
    "synonyms.csv": (
        "English,German,German\nbike,Drahtesel,Rad\nhull,Rumpf,\n",
        [BIKE, ("bike", "Rad"), HULL],
    ),
    "names.csv": ("German,Deutsch\nbike,Drahtesel\n", [("German", "Deutsch"), BIKE]),
    "codes-below.csv": ("bike,Drahtesel\nit,es\n", [BIKE, ("it", "es")]),
    "words.csv": ("word,Wort\nsource,Quelle\n", [("word", "Wort"), ("source", "Quelle")]),
}


@pytest.mark.parametrize("name", GLOSSARIES)
def test_glossary_entries(write_file, name):
    content, expected = GLOSSARIES[name]
    assert read_glossary_entries(write_file(name, content), EN_DE) == expected


@pytest.mark.parametrize(
    "header",
    [
        "German (Germany),English (United States)",
        "Deutsch,Englisch",
        "Deutsch,English",
        "allemand,anglais",
        "Term (DE),Term (EN)",
        "DE_DE,en-GB",
        "deu_Latn,eng_Latn",
        "German term,English term",
        "German (de),English (en)",
        "text_de,text_en",
        "Source (de),Target (en)",
        "targetText,sourceText",
        "Übersetzung,Begriff",
        "Deutsch,Term",
        "Translation,English",
    ],
)
@pytest.mark.parametrize("languages", [EN_DE, ("en", None), (None, "de")])
def test_header_sets_the_direction(write_file, header, languages):
    path = write_file("terms.csv", f"{header}\nDrahtesel,bike\n")
    assert read_glossary_entries(path, languages) == [BIKE]
    assert read_pairs(path, langs=EN_DE) == [BIKE]


def test_glossary_encoding_can_be_named(write_file):
    text = "en;de\r\nbike;Drahtesel\r\nsail;Großsegel\r\n"
    path = write_file("ansi.csv", text.encode("cp1252"))
    with pytest.raises(TulkurError, match=r"line 3.*glossary.encoding"):
        read_glossary_entries(path, EN_DE)
    for encoding in ("cp1252", "utf-8", "utf-8-sig", "utf-16"):
        path = write_file("terms.csv", text.encode(encoding))
        assert read_glossary_entries(path, EN_DE, "cp1252") == [BIKE, SAIL]
    assert read_glossary_entries(write_file("a.csv", "bike,Drahtesel"), EN_DE, "utf-16") == [BIKE]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "fr,es\nvélo,bici\n", "fr, es.*--from and --to"),
        ("a.csv", "bike,vélo,en,fr\n", "en, fr.*--from and --to"),
        ("a.csv", "en,de-AT,de-CH\nbike,Radl,Velo\n", "de-AT, de-CH.*--from and --to"),
        ("a.csv", "German,Ours\nDrahtesel,bike\n", "line 1.*names a language"),
        ("a.csv", "bike,Rad\nhull,Rumpf\nen,de\nsail,Segel\n", "line 3.*looks like a header"),
        ("a.csv", "bike,Drahtesel\nhull Rumpf\n", "line 2.*expected 2 columns"),
        ("a.csv", "en,de\n", "no terms"),
        ("a.csv", "a,b,en,de\nc,d,typo,de\ne,f,en,de\n", "line 2.*language codes"),
        ("a.csv", "Drahtesel,en,de\nRumpf,en,de\n", "column 2 holds language codes"),
        ("a.txt", "bike\nhull\n", "only one column"),
        ("a.jsonl", '{"a": "bike", "b": "Rad"}', "source and target"),
        ("a.tmx", build_tmx(BIKE).replace('"de"', '"fr"'), "--from and --to"),
        ("a.xlsx", "", "not a valid .xlsx"),
        ("a.xls", "", "Save it as .xlsx"),
    ],
    ids=range(14),
)
def test_glossary_errors_name_only_flags_of_translate(write_file, name, content, message):
    with pytest.raises(TulkurError) as error:
        read_glossary_entries(write_file(name, content), EN_DE)
    assert re.search(message, error.value.message)
    assert not any(flag in error.value.message for flag in ("--langs", "--columns", "--format"))


def test_dictionary_columns_follow_the_languages(write_file):
    path = write_file("words.csv", "id,en,de\n1,house,Haus\n2,dog,Hund\n")
    assert read_dictionary(path, "utf-8", []) == [("dog", "hund"), ("house", "haus")]
    expected = [("haus", "house"), ("hund", "dog")]
    assert read_dictionary(path, "utf-8", [("ein Hund", "a dog")]) == expected
    assert read_dictionary(path, "utf-8", [("dog", "Hund")], ("de", "en")) == expected


@pytest.mark.parametrize("text", ["is\tbe\nDogs\tdog\tNOUN\n", "Lemma\tForm\nbe\tis\ndog\tDogs\n"])
def test_lemma_table(write_file, text):
    assert read_lemma_table(write_file("lemmas.txt", text), "utf-8") == {"is": "be", "dogs": "dog"}


def test_workbook_cells_and_sheets(write_file):
    rows = [["Terms"], [], [None, "German", "English"], [None, "Drahtesel", "bike"]]
    rows += [[None, 365.0, 365], [None, "WAHR", True], [None, "zwei\nZeilen", "a_x000D_\nb"]]
    expected = [BIKE, ("365", "365"), ("TRUE", "WAHR"), ("a b", "zwei Zeilen")]
    content = build_workbook(Notes=[["Owner", "Anna"]], Terms=rows)
    for name in ("terms.xlsx", "terms"):
        assert read_glossary_entries(write_file(name, content), EN_DE) == expected
    with pytest.raises(TulkurError, match="'Old', 'New' all hold tables"):
        read_pairs(write_file("two.xlsx", build_workbook(Old=rows, New=rows)))


def test_workbook_size_is_limited(write_file, monkeypatch):
    monkeypatch.setattr("tulkur.formats.xlsx.MAX_UNPACKED_BYTES", 10**6)
    path = write_file("large.xlsx", build_workbook(Terms=[BIKE]))
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding", " " * 10**6)
    with pytest.raises(TulkurError, match="unpacks to over 1 MB"):
        read_pairs(path)


def test_workbook_is_written_back_with_text_cells(write_file, tmp_path):
    rows = [("id", "en", "de"), ("a", "=1+1", "=2"), ("b", *BIKE)]
    corpus = Corpus(write_file("pairs.xlsx", build_workbook(Pairs=rows)))
    with corpus.open_writer(tmp_path / "kept") as write, corpus.open_writer(tmp_path / "rejected"):
        for pair in corpus:
            write(pair)
    sheet = openpyxl.load_workbook(tmp_path / "kept.xlsx").active
    assert list(sheet.values) == rows
    assert sheet["B2"].data_type == "s"
    assert list(openpyxl.load_workbook(tmp_path / "rejected.xlsx").active.values) == rows[:1]


TBX = """<martif type="TBX" xml:lang="en"><text><body><termEntry>
<langSet xml:lang="de-DE">
<tig><term>Stahlross</term><termNote type="administrativeStatus">deprecatedTerm-admn-sts</termNote>
</tig><tig><term>Rad</term></tig>
<tig><term>Drahtesel</term><termNote type="administrativeStatus">preferredTerm-admn-sts</termNote>
</tig></langSet><langSet xml:lang="en"><tig><term>bike</term></tig></langSet></termEntry>
<termEntry><langSet xml:lang="en"><tig><term>hull</term></tig></langSet></termEntry>
</body></text></martif>"""
TBX_NESTED = TBX.replace("<tig>", "<ntig><termGrp>").replace("</tig>", "</termGrp></ntig>")
TBX_3 = (
    TBX.replace('<martif type="TBX"', '<tbx xmlns="urn:iso:std:iso:30042:ed-2" xmlns:min="urn:m"')
    .replace("martif", "tbx")
    .replace("termEntry", "conceptEntry")
    .replace("langSet", "langSec")
    .replace("tig>", "termSec>")
    .replace('termNote type="administrativeStatus"', "min:administrativeStatus")
    .replace("/termNote", "/min:administrativeStatus")
)


@pytest.mark.parametrize("text", [TBX, TBX_NESTED, TBX_3], ids=["tig", "ntig", "tbx3"])
@pytest.mark.parametrize("name", ["terms.tbx", "terms.xml"])
def test_tbx_puts_preferred_terms_first_and_drops_deprecated_ones(write_file, text, name):
    path = write_file(name, text)
    assert read_glossary_entries(path, EN_DE) == [BIKE, ("bike", "Rad")]
    assert ("Stahlross", "bike") in read_glossary_entries(path, ("de", "en"))
    corpus = Corpus(path)
    with corpus.open_writer(path.with_name("kept")) as write:
        for pair in corpus:
            write(pair)
    assert read_pairs(path.with_name("kept.tbx")) == [BIKE, ("bike", "Rad")]


def test_excel_quotes_in_tsv_are_removed(write_file):
    text = 'Good morning\tGuten Morgen\n"Two dogs, one cat"\t"Zwei Hunde, eine Katze"\n'
    text += '"Two\nlines"\t"Zwei\nZeilen"\nYes\tJa\n'
    assert read_pairs(write_file("a.tsv", text))[1:] == [
        ("Two dogs, one cat", "Zwei Hunde, eine Katze"),
        ("Two lines", "Zwei Zeilen"),
        ("Yes", "Ja"),
    ]


def test_dialogue_in_tsv_is_ambiguous(write_file):
    path = write_file("a.tsv", '"Hello."\t"Hallo."\n"Who is there?"\t"Wer ist da?"\n')
    with pytest.raises(TulkurError, match=r"line 1.*format='tsv'.*format='csv'"):
        read_pairs(path)
    assert read_pairs(path, format="tsv")[0] == ('"Hello."', '"Hallo."')
    assert read_pairs(path, format="csv")[0] == ("Hello.", "Hallo.")


def test_first_row_of_word_like_codes_is_ambiguous(write_file, messages):
    path = write_file("a.tsv", "it\tes\nhe\ter\n")
    for options in ({}, {"langs": EN_DE}):
        with pytest.raises(TulkurError, match=r"line 1.*source and target above it"):
            read_pairs(path, **options)
    assert read_pairs(write_file("b.tsv", "source\ttarget\nit\tes\n")) == [("it", "es")]
    messages.clear()
    corpus = Corpus(path, CorpusSettings(langs=("it", "es")))
    assert [pair[:2] for pair in [*corpus, *corpus]] == [("he", "er")] * 2
    assert ["line 1 is read as a header" in text for text in messages.messages] == [True]


@pytest.mark.parametrize(
    ("name", "good_record", "bad_record"),
    [
        ("a.tsv", "A dog.\tEin Hund.", "A cat.\tEine\tKatze."),
        ("a.tsv", "A dog.\tEin Hund.", "A cat."),
        ("a.csv", "A dog.,Ein Hund.", 'A cat.,"Eine Katze.'),
        ("a.txt", "A dog. ||| Ein Hund.", "A cat. ||| Eine ||| Katze."),
        ("a.jsonl", json.dumps({"en": "A dog.", "de": "Ein Hund."}), '{"en": "A cat.'),
    ],
)
@pytest.mark.parametrize("index", [0, 1, 2])
def test_malformed_record_is_rejected_or_named(write_file, name, good_record, bad_record, index):
    records = [good_record] * 2
    records.insert(index, bad_record)
    path = write_file(name, "\n".join(records))
    with pytest.raises(TulkurError, match=f"line {index + 1}"):
        read_pairs(path)
    pairs = list(Corpus(path, keep_undecodable=True))
    assert [pair.record for pair in pairs] == records
    assert pairs.pop(index).source.endswith(MALFORMED)
    assert [pair[:2] for pair in pairs] == [("A dog.", "Ein Hund.")] * 2


def test_mostly_malformed_file_is_refused(write_file):
    with pytest.raises(TulkurError, match="line 1: not valid JSON"):
        read_pairs(write_file("a.jsonl", "a\tb\n" * 5), keep_undecodable=True)


@pytest.mark.parametrize("character", ["&#x1E;", "&#30;", "\x1e", "&#xD83D;"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_control_character_costs_one_tmx_unit(write_file, messages, character, encoding):
    text = build_tmx(BIKE, (f"e{character}mail", "Mail"), ("a&#9;b&#x26;", SAIL[1]))
    path = write_file("a.tmx", text.encode(encoding))
    assert read_pairs(path) == [BIKE, ("a\tb&", SAIL[1])]
    assert "skipped: 1" in messages.text
    pairs = read_pairs(path, keep_undecodable=True)
    assert [MALFORMED in source for source, _ in pairs] == [False, True, False]


@pytest.mark.parametrize("chunk_size", range(1, 14))
def test_xml_chunk_boundaries_do_not_matter(write_file, monkeypatch, chunk_size):
    monkeypatch.setattr("tulkur.formats.xml.CHUNK_CHARACTERS", chunk_size)
    path = write_file("a.tmx", build_tmx(("&amp;&#x1E;&#x1E;", "x"), ("&lt;&#233;", "y")))
    assert read_pairs(path) == [("<é", "y")]


def test_tmx_in_a_multibyte_encoding_and_a_regional_script(write_file):
    text = '<?xml version="1.0" encoding="Big5"?>' + build_tmx(("bike", "腳踏車"))
    path = write_file("a.tmx", text.replace('"de"', '"zh-TW"').encode("big5"))
    assert read_pairs(path) == [("bike", "腳踏車")]


def make_random_pairs(generator, pieces):
    def make_cell():
        return f"x{''.join(generator.choices(pieces, k=generator.randrange(4)))}y"

    return [(make_cell(), make_cell()) for _ in range(generator.randrange(1, 30))]


@pytest.mark.parametrize("seed", range(60))
def test_tables_from_the_csv_module_are_read_back(write_file, seed):
    generator = random.Random(seed)
    pairs = make_random_pairs(generator, [*',;"\t\n|é#', "a b"])
    delimiter = generator.choice(",;\t")
    quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows([EN_DE, *pairs])
    name = "a.tsv" if delimiter == "\t" else "a.csv"
    path = write_file(name, buffer.getvalue().encode(generator.choice(["utf-8-sig", "utf-16"])))
    expected = [
        tuple(" ".join(filter(None, map(str.strip, cell.split("\n")))) for cell in pair)
        for pair in pairs
    ]
    assert read_pairs(path) == expected


@pytest.mark.parametrize("seed", range(30))
def test_quotes_in_unquoted_tsv_are_text(write_file, seed):
    generator = random.Random(seed)
    cells = ['"Yes," he said.', '"Hello, you."', '"Open', 'end."', "a, b", 'a "b" c', '"No."']
    pairs = [("Yes, so", "Ja, so"), *(tuple(generator.choices(cells, k=2)) for _ in range(20))]
    path = write_file("a.tsv", "".join(f"{source}\t{target}\n" for source, target in pairs))
    assert read_pairs(path) == pairs
