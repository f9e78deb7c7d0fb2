"""XLIFF 1.2 and 2. ElementTree checks the output independently."""

import gzip
import random
from functools import partial
from xml.etree import ElementTree

import pytest
from contexts import run_rewrite
from documents import XLIFF, XLIFF_2, apply_changes

from tulkur import TulkurError
from tulkur.formats import xliff
from tulkur.formats.corpus import Corpus

translate_xliff = partial(run_rewrite, xliff.rewrite)


def make_version_1(*units, language="de", header="", namespaces=""):
    return (
        f'<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2"{namespaces}>\n'
        f'<file original="app" datatype="plaintext" source-language="en" '
        f'target-language="{language}">{header}<body>\n{"\n".join(units)}\n</body></file></xliff>'
    )


def make_version_2(*units, language="de"):
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en" '
        f'trgLang="{language}"><file id="f">\n{"\n".join(units)}\n</file></xliff>'
    )


def make_trans_unit(unit_id, source, target=None, note=None):
    content = f"<source>{source}</source>"
    content += "" if target is None else f"<target>{target}</target>"
    content += "" if note is None else f"<note>{note}</note>"
    return f'<trans-unit id="{unit_id}">{content}</trans-unit>'


def make_unit(unit_id, source, target=None, note=None):
    content = f"<source>{source}</source>"
    content += "" if target is None else f"<target>{target}</target>"
    notes = "" if note is None else f"<notes><note>{note}</note></notes>"
    return f'<unit id="{unit_id}">{notes}<segment>{content}</segment></unit>'


both_versions = pytest.mark.parametrize(
    ("make_file", "make"), [(make_version_1, make_trans_unit), (make_version_2, make_unit)]
)


def find_all(text, tag):
    return ElementTree.fromstring(text).findall(f".//{{*}}{tag}")


def get_texts(text, tag):
    return ["".join(element.itertext()) for element in find_all(text, tag)]


def test_only_targets_and_their_attributes_change():
    output, _, statistics = translate_xliff(XLIFF)
    assert output == apply_changes(
        XLIFF,
        ("UTF-16", "UTF-8"),
        ('"plaintext"', '"plaintext" target-language="de"'),
        (
            "<note>",
            '<target>FØROYAR &amp; <g id="1">THE <x id="2"/> SEA</g> <ph id="3">&lt;br/&gt;</ph>'
            "</target>\n    <note>",
        ),
        ('"new"/>', '"needs-review-translation">&lt;b&gt;NEW&lt;/b&gt; ONE</target>'),
        (
            "</seg-source>",
            '</seg-source><target><mrk mtype="seg" mid="1">ONE.</mrk> '
            '<mrk mtype="seg" mid="2">TWO.</mrk></target>',
        ),
    )
    assert (statistics.translated, statistics.kept, statistics.skipped) == (4, 1, 1)
    assert translate_xliff(XLIFF_2).output == apply_changes(
        XLIFF_2,
        ('"en"', '"en" trgLang="de"'),
        ("<segment>", '<segment state="translated">'),
        ("</segment>", '<target>A <pc id="1">BIG</pc> <ph id="2"/> DOG</target></segment>'),
    )


@both_versions
def test_flagged_unit_needs_review_and_has_a_note(make_file, make):
    output = translate_xliff(make_file(make(1, "doubtful"), make(2, "fine"))).output
    assert get_texts(output, "note") == ["Tulkur: needs review: numbers"]
    assert output.count('state="needs-review-translation"') + output.count('state="initial"') == 1
    second_output, _, statistics = translate_xliff(output)
    assert second_output == output and (statistics.kept, statistics.kept_for_review) == (2, 1)
    assert translate_xliff(output, retranslate=True).output == output


@both_versions
def test_translations_in_another_language_are_dropped_and_counted(make_file, make):
    text = make_file(make(1, "dog", "chien"), make(2, "cat"), language="pt-BR")
    output, _, statistics = translate_xliff(text)
    assert get_texts(output, "target") == ["DOG", "CAT"] and statistics.dropped == 1
    assert get_texts(translate_xliff(text, "pob").output, "target") == ["chien", "CAT"]


def test_edited_target_is_kept_although_its_state_is_new():
    text = make_version_1(make_trans_unit(1, "dog", "Hund"), make_trans_unit(2, "cat", "cat"))
    output = translate_xliff(text.replace("<target>", '<target state="new">')).output
    assert get_texts(output, "target") == ["Hund", "CAT"]
    output = translate_xliff(text.replace("<target>", '<target state="needs-translation">')).output
    assert get_texts(output, "target") == ["DOG", "CAT"] and "Hund" in get_texts(output, "note")[0]


def test_trados_segments_become_drafts_unless_locked():
    marks = '<mrk mtype="seg" mid="1">{}</mrk> <mrk mtype="seg" mid="2">{}</mrk>'.format
    unit = (
        f'<trans-unit id="1"><source>one two</source><seg-source>{marks("one", "two")}</seg-source>'
        f"<target>{marks('eins', 'zwei')}</target><sdl:seg-defs>"
        '<sdl:seg id="1" conf="ApprovedTranslation" origin="tm" percent="100"/>'
        '<sdl:seg id="2" conf="ApprovedSignOff" locked="true"/></sdl:seg-defs></trans-unit>'
    )
    text = make_version_1(unit, namespaces=' xmlns:sdl="http://sdl.com/FileTypes/SdlXliff/1.0"')
    output = translate_xliff(text, retranslate=True, review=True).output
    assert get_texts(output, "target") == ["ONE zwei"]
    assert [element.attrib for element in find_all(output, "seg")] == [
        {"id": "1", "conf": "Draft", "origin": "mt", "origin-system": "Tulkur"},
        {"id": "2", "conf": "ApprovedSignOff", "locked": "true"},
    ]


def test_real_trados_file_has_no_approved_machine_text(shared):
    text = gzip.decompress((shared / "data/tm-files/trados.sdlxliff.gz").read_bytes())
    output = translate_xliff(text.decode("utf-8-sig"), "it", retranslate=True, review=True).output
    states = {seg.get("conf") for seg in find_all(output, "seg") if seg.get("locked") != "true"}
    assert states == {"Draft"}


def test_memoq_status_and_lock_are_honored():
    units = [
        make_trans_unit(1, "dog", "Hund").replace(">", ' mq:status="ManuallyConfirmed">', 1),
        make_trans_unit(2, "cat").replace(">", ' mq:locked="locked">', 1),
    ]
    text = make_version_1(*units, namespaces=' xmlns:mq="MQXliff"')
    expected = apply_changes(text, ("Hund", "DOG"), ("ManuallyConfirmed", "MachineTranslated"))
    assert translate_xliff(text, retranslate=True).output == expected


@pytest.mark.parametrize(
    ("review", "expected"),
    [
        (False, {"state": "translated"}),
        (True, {"state": "initial", "subState": "tulkur:needs-review"}),
    ],
)
def test_substate_is_updated_with_the_state(review, expected):
    text = make_version_2(make_unit(1, "dog", "Hund"))
    text = text.replace("<segment>", '<segment state="final" subState="acme:approved">')
    output = translate_xliff(text, retranslate=True, review=review).output
    assert find_all(output, "segment")[0].attrib == expected


@pytest.mark.parametrize(
    ("attributes", "sources", "expected"),
    [
        ("", ['use <mrk id="1" translate="no">acme</mrk> now'], ["USE acme NOW"]),
        ("", ['use <sm id="1" translate="no"/>a &amp; b<em startRef="1"/> now'], ["USE a & b NOW"]),
        ("", ['a <sm id="1" translate="no"/>b', "c", 'd<em startRef="1"/> e'], ["A b", "d E"]),
        (' translate="no"', ['acme <mrk id="1" translate="yes">tool</mrk>', "b"], ["acme TOOL"]),
    ],
)
def test_translate_marks_are_honored(attributes, sources, expected):
    segments = "".join(f"<segment><source>{source}</source></segment>" for source in sources)
    text = make_version_2(f'<unit id="1"{attributes}>{segments}</unit>')
    assert get_texts(translate_xliff(text).output, "target") == expected


def test_corpus_keeps_original_data_and_skips_unreviewed_substates(tmp_path):
    code = '<ph id="1" dataRef="d1"/>'
    data = '<originalData><data id="d1">%s</data></originalData>'
    first = make_unit(1, f"hold {code}", f"halte {code}").replace("<segment>", f"{data}<segment>")
    state = '<segment state="translated" subState="acme:needs-review">'
    second = make_unit(2, "dog", "Hund").replace("<segment>", state)
    (tmp_path / "in.xlf").write_text(make_version_2(first, second), "utf-8")
    corpus = Corpus(tmp_path / "in.xlf")
    with corpus.open_writer(tmp_path / "out") as write:
        for pair in corpus:
            write(pair)
    assert data in (tmp_path / "out.xliff").read_text("utf-8")
    assert [pair[:2] for pair in Corpus(tmp_path / "out.xliff")] == [("hold %s", "halte %s")]


@both_versions
def test_existing_output_is_merged(make_file, make):
    source = make_file(
        make("a", "new"), make("b", "bike", note="for the menu"), make("c", "two dogs")
    )
    existing = make_file(
        "<!-- checked by Ole -->",
        make("b", "bike", "Fahrrad", note="not Rad"),
        make("c", "one dog", "ein Hund"),
        make("d", "removed", "Entfernt"),
    )
    output, lines, statistics = translate_xliff(source, existing_output=existing)
    assert lines == ["new", "two dogs"] and (statistics.kept, statistics.flagged) == (1, 1)
    assert get_texts(output, "target") == ["NEW", "Fahrrad", "TWO DOGS", "Entfernt"]
    assert get_texts(output, "note") == [
        "not Rad",
        "for the menu",
        "Tulkur: previous translation: ein Hund (source: one dog)",
        "Tulkur: needs review: source_changed",
    ]
    assert find_all(output, "group")[0].get("translate") == "no" and "checked by Ole" in output
    assert translate_xliff(source, existing_output=output).output == output
    revived = translate_xliff(make_file(make("d", "removed")), existing_output=output).output
    assert get_texts(revived, "target")[0] == "Entfernt"


def test_merge_keeps_namespaces_and_header_notes_and_updates_locations():
    group = '<context-group><context context-type="linenumber">{}</context></context-group>'.format
    unit = '<trans-unit id="1"{}><source>dog</source>{}</trans-unit>'.format
    existing = make_version_1(
        unit(' approved="yes" a:by="Ole"', f"<target>Hund</target>{group(1)}"),
        header="<header><note>use du</note></header>",
        namespaces=' xmlns:a="urn:acme"',
    )
    output = translate_xliff(make_version_1(unit("", group(2))), existing_output=existing).output
    assert find_all(output, "trans-unit")[0].attrib == {
        "id": "1",
        "approved": "yes",
        "{urn:acme}by": "Ole",
    }
    assert (get_texts(output, "note"), get_texts(output, "context")) == (["use du"], ["2"])


@both_versions
def test_merging_loses_no_translation_or_note(make_file, make):
    generator = random.Random(0)
    for _ in range(60):
        sources = [f"word {generator.randrange(6)}" for _ in range(4)]
        source = make_file(*map(make, generator.sample(range(6), 4), sources, strict=True))
        existing = make_file(
            *(
                make(
                    unit_id,
                    f"word {generator.randrange(6)}",
                    generator.choice([None, f"hand{unit_id}", f"hand{unit_id}"]),
                    generator.choice([None, f"remark{unit_id}"]),
                )
                for unit_id in generator.sample(range(6), 4)
            )
        )
        output = translate_xliff(source, existing_output=existing).output
        for text in (*get_texts(existing, "target"), *get_texts(existing, "note")):
            assert text in output
        assert get_texts(output, "source")[:4] == sources
        unit_ids = [
            unit.get("id") for tag in ("unit", "trans-unit") for unit in find_all(output, tag)
        ]
        assert len(unit_ids) == len(set(unit_ids))
        assert translate_xliff(source, existing_output=output).output == output


@pytest.mark.parametrize(
    ("existing", "message"),
    [
        (make_version_1(make_trans_unit(1, "a", "b"), language="fr"), "language is fr"),
        (make_version_2(make_unit(1, "a", "b")), "version is 2.0, expected 1.2"),
        ("<xliff>", "not valid XML"),
        ("<html/>", "<html>"),
    ],
)
def test_unsuitable_existing_output_is_refused(existing, message):
    with pytest.raises(TulkurError, match=f"existing output: .*{message}"):
        translate_xliff(XLIFF, existing_output=existing)
