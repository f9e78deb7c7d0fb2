"""The container of DOCX and PPTX files: variants, limits and the library's entry points."""

import io
import random
from contextlib import suppress
from zipfile import ZIP_BZIP2, ZIP_STORED, ZipFile

import pytest
from office_documents import (
    BOLD,
    DOCUMENT_PART,
    DOCX_TYPE,
    NAMESPACES,
    make_document,
    make_docx,
    make_field_character,
    make_package,
    make_paragraph,
    make_pptx,
    make_run,
    read_part,
    rewrite_office,
)
from office_structure import find_differences, iter_changed_parts, parse_part
from scripted import make_scripted_translator

from tulkur.errors import TulkurError
from tulkur.formats.document import detect_format
from tulkur.formats.office import package

BODY = make_paragraph("the ", make_run("red", BOLD), " café")
DOCUMENT = make_document(BODY)


def make_single_part(content, content_type=DOCX_TYPE, **options):
    return make_package({DOCUMENT_PART: (content_type, content)}, **options)


def test_only_parts_with_translated_text_change():
    data = make_docx(BODY)
    output = rewrite_office(data, "de").output
    assert [name for name, *_ in iter_changed_parts(data, output)] == [DOCUMENT_PART]
    assert rewrite_office(data, "de").output == output


@pytest.mark.parametrize(
    "content",
    [
        DOCUMENT.replace(NAMESPACES["w"], "http://purl.oclc.org/ooxml/wordprocessingml/main"),
        DOCUMENT.replace("w:", "ns0:").replace("xmlns:w=", "xmlns:ns0="),
        DOCUMENT.replace("w:", "").replace("xmlns:w=", "xmlns="),
        DOCUMENT.replace("<w:r>", "\r\n  <w:r>\r\n"),
        DOCUMENT.encode("utf-8-sig"),
        DOCUMENT.replace("?>", ' encoding="UTF-16"?>').encode("utf-16"),
        DOCUMENT.replace("?>", ' encoding="ISO-8859-1"?>').encode("latin-1"),
    ],
    ids=["strict", "other prefix", "no prefix", "indented", "bom", "utf-16", "latin-1"],
)
def test_the_spelling_of_the_xml_does_not_matter(content):
    data = make_single_part(content)
    result = rewrite_office(data, "cs", translate=lambda line: line.replace("café", "čaj"))
    assert result.lines == ["the <z>red</z> café"]
    assert find_differences(data, result.output) == []
    root = parse_part(ZipFile(io.BytesIO(result.output)).read(DOCUMENT_PART))
    assert "".join(root.itertext()).strip() == "the red čaj"
    language = root.find(".//{*}lang")
    assert language.get(language.tag.replace("}lang", "}val")) == "cs-CZ"


@pytest.mark.parametrize(
    ("name", "content_type"),
    [
        ("a.DOCM", "application/vnd.ms-word.document.macroEnabled.main+xml"),
        ("a.dotm", "application/vnd.ms-word.template.macroEnabledTemplate.main+xml"),
        ("a.dotx", "wordprocessingml.template.main"),
    ],
)
def test_templates_and_files_with_macros_are_documents(name, content_type):
    assert detect_format(name) == "docx"
    assert "CAFÉ" in read_part(rewrite_office(make_single_part(DOCUMENT, content_type)).output)


@pytest.mark.parametrize(("name", "suffix"), [("a.doc", ".docx"), ("a.ppt", ".pptx")])
def test_a_legacy_suffix_is_refused_with_the_format_to_save(name, suffix):
    with pytest.raises(TulkurError, match=f"save it as {suffix}"):
        detect_format(name)


INVALID_FILES = {
    "not a valid DOCX file": make_docx(BODY)[:-30],
    "File is not a zip file": b"",
    "encrypted": b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"),
    "Office 97-2003": b"\xd0\xcf\x11\xe0" + bytes(100),
    "the content is XLSX": make_single_part("<a/>", "spreadsheetml.sheet.main"),
    "no main part": make_package({}),
    "compression method 12": make_single_part(DOCUMENT, compression=ZIP_BZIP2),
    "two parts named": make_docx("", parts={"WORD/document.xml": (DOCX_TYPE, DOCUMENT)}),
    "is damaged": make_single_part(DOCUMENT, compression=ZIP_STORED).replace(b">red<", b">rod<"),
    "word/document.xml: not valid XML": make_single_part(DOCUMENT[:-5]),
    "can't decode": make_single_part(DOCUMENT.encode("latin-1")),
    "entities are not expanded": make_single_part('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'),
    "elements are nested over 100": make_docx("<w:tbl>" * 200 + "</w:tbl>" * 200),
    "fields are nested over 100": make_docx(make_paragraph(make_field_character("begin") * 200)),
    "would grow": make_docx(make_paragraph(make_run("a\t" * 1000, BOLD * 1000))),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_an_invalid_file_is_refused_with_the_reason(message):
    with pytest.raises(TulkurError, match=message):
        rewrite_office(INVALID_FILES[message])


@pytest.mark.parametrize(
    ("limit_name", "unit"),
    [
        ("MAX_PART_COUNT", "parts"),
        ("MAX_UNPACKED_BYTES", "bytes when unpacked"),
        ("MAX_XML_BYTES", "bytes of XML"),
        ("MAX_TAG_COUNT", "XML tags"),
    ],
)
def test_a_file_over_a_limit_is_refused(monkeypatch, limit_name, unit):
    monkeypatch.setattr(package, limit_name, 2)
    with pytest.raises(TulkurError, match=f"{unit}, and the limit is 2"):
        rewrite_office(make_docx(BODY))


def test_random_damage_gives_a_valid_result_or_a_tulkur_error():
    generator = random.Random(0)
    data = make_docx(BODY)
    result_count = 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[generator.randrange(len(data))] = generator.choice([0, 255, 128, 1])
        with suppress(TulkurError):
            assert "CAFÉ" in read_part(rewrite_office(bytes(damaged)).output)
            result_count += 1
    assert 0 < result_count < 1500


def test_the_translator_takes_a_file_or_bytes(tmp_path):
    translator = make_scripted_translator(lambda line: line.replace("car", "van"))
    data = make_docx(make_paragraph("the red ca", "r"))
    (tmp_path / "a.docx").write_bytes(data)
    statistics = translator.translate_file(tmp_path / "a.docx", tmp_path / "b.docx")
    output = (tmp_path / "b.docx").read_bytes()
    assert statistics.translated == 1
    assert ">the red van<" in read_part(output)
    assert translator.translate_document(data, "docx") == output


def test_a_refused_file_is_named_and_leaves_no_output(tmp_path):
    (tmp_path / "a.docx").write_bytes(make_pptx(""))
    with pytest.raises(TulkurError, match=r"a\.docx: expected a DOCX file.*is PPTX"):
        make_scripted_translator(str).translate_file(tmp_path / "a.docx", tmp_path / "b.docx")
    assert not (tmp_path / "b.docx").exists()
