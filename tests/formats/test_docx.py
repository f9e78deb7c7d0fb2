"""Word documents: what the model reads, and what comes back."""

import random
import re

import pytest
from office_documents import (
    BOLD,
    make_docx,
    make_field,
    make_field_character,
    make_field_start,
    make_paragraph,
    make_part,
    make_run,
    read_part,
    rewrite_office,
)
from office_structure import find_differences
from shuffling import shuffle_line

from tulkur.formats import docx
from tulkur.formats.inline_markup import DocumentContext, LineTranslation
from tulkur.text.languages import Language

STYLES = """
<w:style w:styleId="Verbatim"><w:name w:val="Verbatim Char"/></w:style>
<w:style w:styleId="Keyword"><w:name w:val="Keyword"/><w:basedOn w:val="Verbatim"/></w:style>
<w:style w:styleId="Postal"><w:name w:val="Postal Code"/><w:basedOn w:val="Postal"/></w:style>
<w:style w:styleId="Heading"><w:rPr><w:b/><w:sz w:val="32"/></w:rPr></w:style>"""
COURIER = '<w:rFonts w:ascii="Courier New"/>'
DELETION = '<w:del w:id="1" w:author="A"><w:r><w:delText>old</w:delText></w:r></w:del>'
FORMAT_CHANGE = '<w:rPrChange w:id="7" w:author="A"><w:rPr><w:i/></w:rPr></w:rPrChange>'
FOOTNOTE = make_run('<w:footnoteReference w:id="2"/>')
LINE_BREAK = make_run("<w:br/>")
TAB = make_run("<w:tab/>")
COMMENT_START = '<w:commentRangeStart w:id="3"/>'
COMMENT_END = '<w:commentRangeEnd w:id="3"/>' + make_run('<w:commentReference w:id="3"/>')


def make_bookmark(number):
    return f'<w:bookmarkStart w:id="{number}" w:name="b"/>', f'<w:bookmarkEnd w:id="{number}"/>'


def wrap_run(tag, text):
    return f'<w:{tag} w:id="5">{make_run(text)}</w:{tag}>'


def make_control(properties, content):
    return f"<w:sdt><w:sdtPr>{properties}</w:sdtPr><w:sdtContent>{content}</w:sdtContent></w:sdt>"


def rewrite_body(*paragraphs, **options):
    """Return the result, with the content of `w:body` as its output."""
    result = rewrite_office(make_docx("".join(paragraphs), STYLES), **options)
    body = re.search("<w:body>(.*)</w:body>", read_part(result.output), re.DOTALL)[1]
    return result._replace(output=body)


PARAGRAPHS = {
    "proofing marks": (
        [
            '<w:r w:rsidR="1"><w:t>a spel</w:t></w:r><w:proofErr w:type="spellStart"/>',
            make_run("ling", '<w:lang w:val="en-GB"/><w:rFonts w:hint="cs"/><w:bCs/>'),
            make_run("<w:lastRenderedPageBreak/><w:softHyphen/><w:t>s</w:t>"),
        ],
        ["a spellings"],
    ),
    "kerning": ([make_run("wo", '<w:spacing w:val="-2"/>'), "rd"], ["word"]),
    "formats": (["a ", make_run("long bold ", BOLD), "one"], ["a <z>long bold</z> one"]),
    "punctuation": (["don", make_run("’", BOLD), "t"], ["don’t"]),
    "one format": ([make_run(" all ", BOLD), " ", make_run("bold", BOLD)], ["all  bold"]),
    "link": (["see ", wrap_run("hyperlink", "this"), "."], ["see <z>this</z>."]),
    "only a link": ([wrap_run("hyperlink", "this"), FOOTNOTE], ["this"]),
    "footnote": (["a claim", FOOTNOTE, " here"], ["a claim<z/> here"]),
    "tab": (["left", TAB, "right      far"], ["left", "right", "far"]),
    "break in a sentence": (["it runs", LINE_BREAK, "on"], ["it runs<z/>on"]),
    "break between lines": (["Name", LINE_BREAK, "Street"], ["Name", "Street"]),
    "bookmark in a word": (["a wo", *make_bookmark(1), "rd here"], ["a word<z/> here"]),
    "comment": (["a ", COMMENT_START, "red car", COMMENT_END, "."], ["a <z>red car</z>."]),
    "tracked": (["a ", DELETION, wrap_run("ins", "new"), " car"], ["a <z/><z>new</z> car"]),
    "deletion in a word": (["col", DELETION, "or is"], ["color<z/> is"]),
    "move": (["a ", wrap_run("moveFrom", "b "), wrap_run("moveTo", "c")], ["a <z/><z>c</z>"]),
    "computed field": (["due ", make_field("DATE", "May 1"), " now"], ["due {z} now"]),
    "link field": (["see ", make_field('HYPERLINK "a b"', "this"), "."], ["see <z>this</z>."]),
    "paragraph number": (["see ", make_field(r"REF a \r", "IV")], ["see {z}"]),
    "simple field": (
        ["by ", f'<w:fldSimple w:instr="AUTHOR">{make_run("me")}</w:fldSimple>'],
        ["by {z}"],
    ),
    "field across containers": (
        ["due ", f"<w:ins>{make_field_start('DATE')}</w:ins>", "May", make_field_character("end")],
        ["due"],
    ),
    "formula": (["let ", "<m:oMath><m:r><m:t>x</m:t></m:r></m:oMath>", " be"], ["let {z} be"]),
    "code style": (["run ", make_run("ls", '<w:rStyle w:val="Keyword"/>')], ["run {z}"]),
    "other style": (["in ", make_run("town", '<w:rStyle w:val="Postal"/>')], ["in <z>town</z>"]),
    "code font": (["then run ", make_run("ls ", COURIER), "now"], ["then run {z} now"]),
    "symbol font": (["fine ", make_run("J", '<w:rFonts w:ascii="Wingdings"/>')], ["fine {z}"]),
    "hidden": (["a ", make_run("note ", "<w:vanish/>"), "car"], ["a <z/>car"]),
    "no-proof name": (["use ", make_run("getUser", "<w:noProof/>")], ["use {z}"]),
    "no-proof word": (["use ", make_run("this", "<w:noProof/>")], ["use this"]),
    "no-proof paragraph": ([make_run("The NATO", "<w:noProof/>")], ["The NATO"]),
    "control": (["a ", make_control("", make_run("red")), " car"], ["a <z>red</z> car"]),
    "date control": (["on ", make_control("<w:date/>", make_run("May 1"))], ["on {z}"]),
    "unknown element": (["a ", wrap_run("future", "b"), " car"], ["a <z/> car"]),
    "ruby": (
        [make_run(f"<w:ruby><w:rubyBase>{make_run('base')}</w:rubyBase></w:ruby>"), " text"],
        ["base text"],
    ),
}


@pytest.mark.parametrize("name", PARAGRAPHS)
def test_a_paragraph_becomes_these_lines(name):
    children, expected = PARAGRAPHS[name]
    data = make_docx(make_paragraph(*children), STYLES)
    result = rewrite_office(data)
    assert result.lines == expected
    assert result.output != data
    assert find_differences(data, result.output) == []
    assert rewrite_office(data, "ar", translate=str).output is data


@pytest.mark.parametrize("seed", range(10))
def test_reordering_the_words_of_random_paragraphs_changes_only_text(seed):
    generator = random.Random(seed)
    body = ""
    for number in range(10, 30):
        samples = generator.sample(list(PARAGRAPHS.values()), 4)
        children = [
            child.replace('"3"', f'"{number}"') for sample, _ in samples for child in sample
        ]
        indices = sorted(generator.choices(range(len(children) + 1), k=2))
        for index, marker in reversed(list(zip(indices, make_bookmark(number), strict=True))):
            children.insert(index, marker)
        body += make_paragraph(*children)
    data = make_docx(body, STYLES)
    result = rewrite_office(data, "de", translate=lambda line: shuffle_line(line, seed))
    assert result.statistics.translated >= 15
    assert find_differences(data, result.output) == []


def test_a_format_follows_its_words_and_text_is_escaped():
    result = rewrite_body(
        make_paragraph("the ", make_run("red", BOLD), " car"),
        translate=lambda line: re.sub("the (.*) car", "la <voiture>\x01 & \\1", line),
    )
    assert result.output == make_paragraph("la &lt;voiture&gt; &amp; ", make_run("red", BOLD))


def test_punctuation_at_either_end_keeps_its_format_and_new_words_do_not_get_it():
    result = rewrite_body(
        make_paragraph("(", make_run("red", BOLD), ")."), translate=lambda _: "(very red)."
    )
    assert result.lines == ["(red)."]
    assert result.output == make_paragraph("(", make_run("very red", BOLD), ").")


def test_unchanged_paragraphs_and_segments_keep_their_runs():
    runs = make_run("A") + make_run("B")
    unchanged = '<w:p>\n <w:r><w:t>NO</w:t></w:r><w:proofErr w:type="gramEnd"/></w:p>'
    result = rewrite_body(unchanged, make_paragraph(runs, TAB, "c", "d"))
    assert result.output == unchanged + make_paragraph(runs, TAB, "CD")


def test_a_no_break_hyphen_stays_an_element():
    content = (
        '<w:t xml:space="preserve">{}</w:t><w:noBreakHyphen/><w:t xml:space="preserve">1</w:t>'
    )
    result = rewrite_body(make_paragraph(make_run(content.format("a"))))
    assert result.output == make_paragraph(make_run(content.format("A")))


@pytest.mark.parametrize("template", ["{0}a{2}b{1}c{3}", "{0}a{2}b{3}{1}", "{1}a{0}{2}b{3}", "a"])
def test_a_translation_with_misnested_or_missing_tags_is_flagged_and_not_written(template):
    source = make_paragraph(wrap_run("hyperlink", "one"), " or ", wrap_run("hyperlink", "two"))
    result = rewrite_body(
        source, translate=lambda line: template.format(*re.findall("<.*?>", line))
    )
    assert result.output == source
    assert result.statistics.flagged == 1


def test_a_field_may_span_paragraphs():
    result = rewrite_body(
        make_paragraph(make_field_start("TOC"), "first", TAB, make_field("PAGEREF a", "iv")),
        make_paragraph("second", make_field_character("end")),
        make_paragraph("sources ", make_field_start("BIBLIOGRAPHY"), "a book"),
        make_paragraph("a paper"),
        make_paragraph("a talk", make_field_character("end"), "last"),
    )
    assert result.lines == ["first", "second", "sources", "last"]
    assert result.statistics.skipped == 1


def test_a_fixed_width_font_marks_code_unless_it_is_the_body_font():
    code = make_paragraph(make_run("import sys", COURIER))
    quotation = "this is a long quotation that was set in another font"
    result = rewrite_body(
        make_paragraph("text " * 9), code, make_paragraph(make_run(quotation, COURIER))
    )
    assert result.lines == [("text " * 9).strip(), quotation]
    assert result.statistics.skipped == 1
    assert rewrite_body(code).lines == ["import sys"]


def test_a_split_run_does_not_repeat_the_id_of_its_format_change():
    source = make_paragraph(
        make_run("one two", FORMAT_CHANGE), FOOTNOTE, make_run(" a", FORMAT_CHANGE)
    )
    ids = re.findall(r'rPrChange w:id="(\d+)"', rewrite_body(source).output)
    assert len(set(ids)) == len(ids) == 2


def test_text_boxes_alt_text_and_tables_are_translated_and_a_fallback_is_not_counted():
    box = f"<w:txbxContent>{make_paragraph('in a box')}</w:txbxContent>"
    drawing = make_run(
        "<mc:AlternateContent><mc:Choice><wp:anchor>"
        '<wp:docPr name="shape" descr="a cat&#10;b.png"/>'
        f'{box}</wp:anchor></mc:Choice><mc:Fallback><v:textpath string="draft"/>{box}</mc:Fallback>'
        "</mc:AlternateContent>"
    )
    result = rewrite_body(f"<w:tbl><w:tc>{make_paragraph('a ce', drawing, 'll')}</w:tc></w:tbl>")
    assert result.output.count("IN A BOX") == 2
    for expected in ['name="shape" descr="A CAT&#10;b.png"', '"DRAFT"', "A CELL"]:
        assert expected in result.output
    assert result.statistics.translated == 3


@pytest.mark.parametrize(
    "content_type", ["header", "footer", "footnotes", "endnotes", "comments", "document.glossary"]
)
def test_other_stories_are_translated(content_type):
    part = (f"wordprocessingml.{content_type}", make_part("w:story", make_paragraph("note")))
    output = rewrite_office(make_docx("", parts={"word/Any Name.xml": part})).output
    assert read_part(output, "word/Any Name.xml") == part[1].replace(">note<", ">NOTE<")


def test_list_labels_are_translated_but_not_bullets():
    labels = '<w:lvlText w:val="chapter %1.%2"/><w:lvlText w:val="o"/>'
    part = ("wordprocessingml.numbering", make_part("w:numbering", labels))
    output = rewrite_office(make_docx("", parts={"numbering.xml": part})).output
    assert read_part(output, "numbering.xml") == part[1].replace("chapter", "CHAPTER")


def test_a_bound_control_is_translated_with_its_stored_value():
    body = "".join(
        make_control(
            f'<w:dataBinding w:xpath="/ns1:coreProperties[1]/ns0:{name}[1]"/>', make_paragraph(text)
        )
        for name, text in [("title", "a report"), ("creator", "a name")]
    )
    properties = "<coreProperties><title>a report</title><creator>a name</creator></coreProperties>"
    data = make_docx(body, parts={"docProps/core.xml": ("application/xml", properties)})
    output = rewrite_office(data).output
    for name in ("word/document.xml", "docProps/core.xml"):
        assert read_part(output, name) == read_part(data, name).replace("a report", "A REPORT")


def test_a_list_control_matches_its_translated_items():
    items = '<w:dropDownList><w:listItem w:displayText="red" w:value="red"/></w:dropDownList>'
    result = rewrite_body(make_paragraph("a ", make_control(items, make_run("red")), " car"))
    assert result.lines == ["red", "a", "red", "car"]
    assert 'w:displayText="RED" w:value="red"' in result.output


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("de", '<w:b/><w:lang w:val="de-DE"/>'),
        ("de-CH", '<w:b/><w:lang w:val="de-CH"/>'),
        ("zh-Hant", '<w:b/><w:lang w:eastAsia="zh-TW"/>'),
        ("hi", '<w:b/><w:bCs/><w:cs/><w:lang w:bidi="hi-IN"/>'),
        ("en", BOLD),
        ("simplified", BOLD),
    ],
)
def test_translated_runs_declare_the_target_language(language, expected):
    result = rewrite_body(make_paragraph(make_run("a", BOLD + FORMAT_CHANGE)), language=language)
    assert result.output == make_paragraph(make_run("A", expected + FORMAT_CHANGE))


def test_a_right_to_left_target_sets_the_direction_and_keeps_inherited_formats():
    properties = '<w:pPr><w:pStyle w:val="Heading"/>{}<w:jc w:val="left"/></w:pPr>'
    result = rewrite_body(
        make_paragraph(properties.format(""), "hello"),
        language="he",
        translate=lambda _: "שלום New York",
    )
    hebrew = '<w:bCs/><w:szCs w:val="32"/><w:rtl/><w:lang w:bidi="he-IL"/>'
    assert result.output == make_paragraph(
        properties.format("<w:bidi/>"), make_run("שלום ", hebrew), "New York"
    )


@pytest.mark.parametrize("source_language", [Language("he"), None])
def test_a_right_to_left_source_loses_its_direction(source_language):
    data = make_docx(
        make_paragraph("<w:pPr><w:bidi/></w:pPr>", make_run("שלום", "<w:bCs/><w:rtl/>"))
    )
    context = DocumentContext(lambda _: LineTranslation("hello"), source_language, Language("en"))
    expected = make_paragraph(
        '<w:pPr><w:bidi w:val="0"/></w:pPr>',
        make_run("hello", '<w:b/><w:bCs/><w:lang w:val="en-US"/>'),
    )
    assert expected in read_part(docx.rewrite(data, context))
