"""What PO and XLIFF files say about a translation's confidence and its translation memory match."""

from xml.etree import ElementTree

import polib
import pytest

from tulkur.formats.document import Document
from tulkur.formats.inline_markup import LineTranslation
from tulkur.text.settings import DocumentSettings
from tulkur.translation.results import MemoryMatch

EXACT_MATCH = MemoryMatch("exact", "genau", 100, "/home/user/app.tmx")
FUZZY_MATCH = MemoryMatch("a <b> & c", "x <b> & y", 87, '/home/user/"old".tmx')
TRANSLATIONS = {
    "sure": LineTranslation("sicher", confidence=0.9),
    "doubtful": LineTranslation("fraglich", confidence=0.314),
    "exact": LineTranslation("genau", (), "memory", 1.0, 100, [EXACT_MATCH]),
    "near": LineTranslation("nah", (), "fuzzy", 0.8, 87, [FUZZY_MATCH]),
}
EXPECTED_NOTES = [
    "",
    "Tulkur: needs review: low_confidence (confidence 0.31)",
    "Tulkur: memory: exact match, 100%",
    "Tulkur: memory: fuzzy match, 87%",
]
PO = "".join(f'msgid "{text}"\nmsgstr ""\n\n' for text in TRANSLATIONS)
XLIFF_1 = (
    '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">'
    '<file original="app" datatype="plaintext" source-language="en"><body>{}</body></file></xliff>'
).format("".join(f'<trans-unit id="{t}"><source>{t}</source></trans-unit>' for t in TRANSLATIONS))
XLIFF_2 = (
    '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en">'
    '<file id="f">{}</file></xliff>'
).format(
    "".join(f'<unit id="{t}"><segment><source>{t}</source></segment></unit>' for t in TRANSLATIONS)
)


def translate(text, format, existing_output=None, get_translation=TRANSLATIONS.get, **options):
    document = Document(text, format, "en", "de", DocumentSettings(**options), existing_output)
    return document.apply(list(map(get_translation, document.lines))).text


def list_child_names(element):
    return [child.tag.rpartition("}")[2] for child in element]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [False] * 4),
        ({"review": True}, [True] * 4),
        ({"review_below": 0.5}, [False, True, False, False]),
        ({"review_below": 0.85}, [False, True, False, True]),
    ],
)
def test_the_options_select_the_fuzzy_entries(options, expected):
    assert [entry.fuzzy for entry in polib.pofile(translate(PO, "po", **options))] == expected


def test_po_comments_give_the_reason_and_the_match():
    catalog = polib.pofile(translate(PO, "po", review_below=0.5))
    assert [entry.tcomment for entry in catalog] == EXPECTED_NOTES


def test_xliff_1_has_qualifiers_and_alternatives():
    root = ElementTree.fromstring(translate(XLIFF_1, "xliff", review_below=0.5))
    units = root.findall(".//{*}trans-unit")
    assert [unit.findtext("{*}note", "") for unit in units] == EXPECTED_NOTES
    assert [unit.find("{*}target").attrib for unit in units] == [
        {},
        {"state": "needs-review-translation"},
        {"state-qualifier": "exact-match"},
        {"state-qualifier": "fuzzy-match"},
    ]
    assert list_child_names(units[3]) == ["source", "target", "alt-trans", "note"]
    alternative = units[3].find("{*}alt-trans")
    assert alternative.attrib == {"match-quality": "87%", "origin": 'Tulkur: "old".tmx'}
    assert [child.text for child in alternative] == [FUZZY_MATCH.source, FUZZY_MATCH.target]


def test_xliff_2_has_matches_that_refer_to_their_segment():
    root = ElementTree.fromstring(translate(XLIFF_2, "xliff", review_below=0.5))
    units = root.findall(".//{*}unit")
    assert [unit.findtext(".//{*}note", "") for unit in units] == EXPECTED_NOTES
    states = [unit.find("{*}segment").get("state") for unit in units]
    assert states == ["translated", "initial", "translated", "translated"]
    assert list_child_names(units[3]) == ["matches", "notes", "segment"]
    match = units[3].find("{*}matches/{urn:oasis:names:tc:xliff:matches:2.0}match")
    assert (match.get("type"), match.get("similarity")) == ("tm", "87")
    assert match.get("ref") == "#" + units[3].find("{*}segment").get("id")


@pytest.mark.parametrize(("text", "format"), [(PO, "po"), (XLIFF_1, "xliff"), (XLIFF_2, "xliff")])
def test_marks_survive_a_merge_and_are_replaced_with_their_translation(text, format):
    output = translate(text, format, review_below=0.5)
    assert translate(text, format, output, review_below=0.5) == output
    repeated = translate(output, format, review_below=0.5, retranslate=True)
    assert repeated.count("Tulkur") == output.count("Tulkur")
    replaced = translate(output, format, None, lambda _: TRANSLATIONS["sure"], retranslate=True)
    assert "Tulkur" not in replaced and "match" not in replaced
