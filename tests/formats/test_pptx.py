"""PowerPoint presentations, and the charts and diagrams that Word documents have too."""

import pytest
from office_documents import SLIDE_PART, make_part, make_pptx, read_part, rewrite_office
from office_structure import find_differences
from shuffling import shuffle_line


def make_drawing_run(text, properties=""):
    return f"<a:r>{properties}<a:t>{text}</a:t></a:r>"


def make_shape(*children, placeholder=""):
    """Return a shape with one paragraph. A child that does not start with `<` becomes a run."""
    runs = "".join(child if child[0] == "<" else make_drawing_run(child) for child in children)
    properties = f"<p:nvSpPr><p:nvPr>{placeholder}</p:nvPr></p:nvSpPr>"
    return f"<p:sp>{properties}<p:txBody><a:p>{runs}</a:p></p:txBody></p:sp>"


LINK = '<a:rPr><a:hlinkClick r:id="rId2"/></a:rPr>'


@pytest.mark.parametrize(
    ("children", "expected"),
    [
        (["a ", make_drawing_run("tpyo", '<a:rPr lang="en-US" dirty="0" err="1"/>')], ["a tpyo"]),
        (["a ", make_drawing_run("bold", '<a:rPr b="1"/>')], ["a <z>bold</z>"]),
        (["see ", make_drawing_run("a very long link", LINK)], ["see <z>a very long link</z>"]),
        (["slide ", '<a:fld type="slidenum"><a:t>‹#›</a:t></a:fld>'], ["slide {z}"]),
        (["Title", "<a:br/>", "Subtitle", "<a:endParaRPr/>"], ["Title", "Subtitle"]),
        (["left\tright_x000B_below"], ["left", "right", "below"]),
        (
            ["now run ", make_drawing_run("ls", '<a:rPr><a:latin typeface="Consolas"/></a:rPr>')],
            ["now run {z}"],
        ),
    ],
)
def test_a_paragraph_becomes_these_lines(children, expected):
    data = make_pptx(make_shape(*children))
    assert rewrite_office(data).lines == expected
    assert find_differences(data, rewrite_office(data, "de", translate=shuffle_line).output) == []
    assert rewrite_office(data, "ar", translate=str).output is data


@pytest.mark.parametrize(
    ("content_type", "content"),
    [
        ("presentationml.notesSlide", make_shape("yes")),
        ("presentationml.comments", "<p:cm><p:text>yes</p:text></p:cm>"),
        ("application/vnd.ms-powerpoint.comments+xml", make_shape("yes")),
        ("presentationml.slide", '<p:cNvPr name="no" descr="yes"/>'),
        ("drawingml.diagramData", make_shape("yes")),
        ("application/vnd.ms-office.drawingml.diagramDrawing+xml", make_shape("yes")),
        (
            "drawingml.chart",
            "<c:f>no!A1</c:f><c:strCache><c:v>yes</c:v></c:strCache>"
            "<c:numCache><c:v>1e-3</c:v></c:numCache>",
        ),
        (
            "presentationml.slideLayout",
            make_shape("yes")
            + make_shape("yes", placeholder='<p:ph type="ftr"/>')
            + make_shape("yes", placeholder='<p:ph hasCustomPrompt="1"/>')
            + make_shape("no", placeholder='<p:ph type="title"/>'),
        ),
    ],
)
def test_only_the_visible_text_of_a_part_changes(content_type, content):
    part = make_part("p:sldLayout", content)
    output = rewrite_office(make_pptx("", {"ppt/part.xml": (content_type, part)})).output
    assert read_part(output, "ppt/part.xml") == part.replace("yes", "YES")


def test_a_right_to_left_target_moves_left_alignment_to_the_right():
    levels = '<p:bodyStyle><a:lvl1pPr{0}/><a:lvl2pPr algn="ctr"/></p:bodyStyle>'
    master = ("presentationml.slideMaster", make_part("p:sldMaster", levels.format("")))
    source = make_shape('<a:pPr algn="l"/>', make_drawing_run("a", '<a:rPr lang="en" err="1"/>'))
    data = make_pptx(source, {"master.xml": master})
    output = rewrite_office(data, "ar").output
    run = make_drawing_run("A", '<a:rPr lang="ar-EG"/>')
    assert make_shape('<a:pPr algn="r" rtl="1"/>', run) in read_part(output, SLIDE_PART)
    assert levels.format(' algn="r"') in read_part(output, "master.xml")
    assert read_part(rewrite_office(data, "de").output, "master.xml") == master[1]
