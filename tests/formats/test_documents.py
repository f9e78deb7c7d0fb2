"""Document translation changes the text of a file and nothing else."""

import gzip
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from documents import PO, SAMPLES, XLIFF, XLIFF_2, rewrite_document
from factories import LEXICON, SOURCE_WORDS, make_random_model

from tulkur import Translator
from tulkur.formats.document import detect_format


@pytest.mark.parametrize(("format", "text"), SAMPLES)
def test_crlf_and_a_byte_order_mark_change_nothing_else(format, text):
    output = rewrite_document("\ufeff" + text.replace("\n", "\r\n"), format)
    assert output.removeprefix("\ufeff") == rewrite_document(text, format).replace("\n", "\r\n")


def check_with_gettext(path):
    if not shutil.which("msgfmt"):
        pytest.skip("needs gettext's msgfmt")
    subprocess.run(["msgfmt", "--check", "-o", path.with_suffix(".mo"), path], check=True)


@pytest.fixture(scope="module")
def random_translator():
    """An untrained translator, which emits any character and drops or repeats placeholders."""
    return Translator(make_random_model(), source_language="en", target_language="de", beam=1)


def test_markup_survives_an_untrained_model(random_translator, tmp_path):
    def list_tags(markup):
        tags = (element.tag for element in ElementTree.fromstring(markup).iter())
        return sorted(
            tag for tag in tags if not tag.endswith(("note", "notes"))
        )  # notes hold flags

    for text in (XLIFF, XLIFF_2):
        output = random_translator.translate_document(text, "xliff")
        assert list_tags(output.encode()) == list_tags(rewrite_document(text, "xliff").encode())
    page = "<div><p>one <b>two <i>three. Four</i> five</b> six <a href='x'>7 ate</a></p></div>"
    assert list_tags(random_translator.translate_document(page, "html")) == list_tags(page)
    path = tmp_path / "de.po"
    path.write_text(random_translator.translate_document(PO, "po"), "utf-8")
    check_with_gettext(path)


@pytest.mark.parametrize(
    "name", ["gettext.en-de.po", "xcode.en-de.xliff", "matecat.en-fr.xlf", "trados.sdlxliff"]
)
def test_real_files_stay_valid(shared, random_translator, tmp_path, name):
    source = shared / f"data/tm-files/{name}.gz"
    output_path = tmp_path / name
    random_translator.translate_file(source, output_path, retranslate=True)
    if name.endswith(".po"):
        check_with_gettext(output_path)
    else:
        before = ElementTree.fromstring(gzip.decompress(source.read_bytes()))
        after = ElementTree.parse(output_path)
        for tag in ("g", "x", "bx", "ex", "source", "note"):
            assert len(before.findall(f".//{{*}}{tag}")) <= len(after.findall(f".//{{*}}{tag}"))
    if "en-de" in name:  # fully translated, so the default settings leave it unchanged
        text = gzip.decompress(source.read_bytes()).decode()
        assert rewrite_document(text, detect_format(source)) == text


def test_command_detects_the_format_by_suffix(toy_run, tmp_path, tulkur_command):
    words = SOURCE_WORDS[:3]
    page = '<meta charset="{}"><!-- æ --><p>{} {} {}</p>\r\n'
    path = tmp_path / "page.HTML"
    path.write_bytes(page.format("cp1252", *words).encode("cp1252"))
    result = tulkur_command("translate", "-m", toy_run, "-i", path)
    assert result.stdout == page.format("utf-8", *map(LEXICON.get, words))
    path = tmp_path / "app.pot"
    path.write_text('msgid "one"\ntwo')
    result = tulkur_command("translate", "-m", toy_run, "-i", path, "-o", tmp_path / "de.po")
    assert result.returncode == 2
    assert f"{path}: line 2" in result.stderr
    assert not (tmp_path / "de.po").exists()
