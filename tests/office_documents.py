"""Builds small DOCX and PPTX files, and rewrites them without a model."""

import io
import re
from zipfile import ZIP_DEFLATED, ZipFile

from contexts import run_rewrite

from tulkur.formats import docx, pptx

SCHEMAS = "http://schemas.openxmlformats.org"
NAMESPACES = {
    "w": f"{SCHEMAS}/wordprocessingml/2006/main",
    "p": f"{SCHEMAS}/presentationml/2006/main",
    "a": f"{SCHEMAS}/drawingml/2006/main",
    "c": f"{SCHEMAS}/drawingml/2006/chart",
    "wp": f"{SCHEMAS}/drawingml/2006/wordprocessingDrawing",
    "m": f"{SCHEMAS}/officeDocument/2006/math",
    "r": f"{SCHEMAS}/officeDocument/2006/relationships",
    "mc": f"{SCHEMAS}/markup-compatibility/2006",
    "dsp": "http://schemas.microsoft.com/office/drawing/2008/diagram",
    "v": "urn:schemas-microsoft-com:vml",
}
OFFICE_TYPE = "application/vnd.openxmlformats-officedocument"
DOCX_TYPE = f"{OFFICE_TYPE}.wordprocessingml.document.main+xml"
DOCUMENT_PART = "word/document.xml"
SLIDE_PART = "ppt/slides/slide1.xml"
BOLD = "<w:b/>"


def make_part(root_tag, content):
    declarations = "".join(f' xmlns:{prefix}="{name}"' for prefix, name in NAMESPACES.items())
    return f'<?xml version="1.0"?>\r\n<{root_tag}{declarations}>{content}</{root_tag}>'


def make_package(parts, compression=ZIP_DEFLATED):
    """`parts` maps each name to a content type, which may lack `OFFICE_TYPE`, and the content."""
    overrides = ""
    for name, (content_type, _) in parts.items():
        if "/" not in content_type:
            content_type = f"{OFFICE_TYPE}.{content_type}+xml"
        overrides += f'<Override PartName="/{name}" ContentType="{content_type}"/>'
    output = io.BytesIO()
    with ZipFile(output, "w", compression) as archive:
        archive.writestr("[Content_Types].xml", f"<Types>{overrides}</Types>")
        for name, (_, content) in parts.items():
            archive.writestr(name, content)
    return output.getvalue()


def make_document(body):
    return make_part("w:document", f"<w:body>{body}</w:body>")


def make_docx(body, styles="", parts=None):
    return make_package(
        {
            DOCUMENT_PART: (DOCX_TYPE, make_document(body)),
            "word/styles.xml": ("wordprocessingml.styles", make_part("w:styles", styles)),
            "word/media/image1.png": ("image/png", bytes(range(256))),
            **(parts or {}),
        }
    )


def make_pptx(shapes, parts=None):
    presentation = make_part("p:presentation", "")
    return make_package(
        {
            "ppt/presentation.xml": ("presentationml.presentation.main", presentation),
            SLIDE_PART: ("presentationml.slide", make_part("p:sld", shapes)),
            **(parts or {}),
        }
    )


def make_run(text, properties=""):
    """Return a Word run whose content is `text`, or markup if it starts with `<`."""
    content = text if text.startswith("<") else f'<w:t xml:space="preserve">{text}</w:t>'
    return f"<w:r>{properties and f'<w:rPr>{properties}</w:rPr>'}{content}</w:r>"


def make_paragraph(*children):
    """Return a Word paragraph. A child that does not start with `<` becomes a run."""
    content = "".join(child if child.startswith("<") else make_run(child) for child in children)
    return f"<w:p>{content}</w:p>"


def make_field_character(character_type):
    return make_run(f'<w:fldChar w:fldCharType="{character_type}"/>')


def make_field_start(instruction):
    instruction_run = make_run(f"<w:instrText>{instruction}</w:instrText>")
    return make_field_character("begin") + instruction_run + make_field_character("separate")


def make_field(instruction, result):
    return make_field_start(instruction) + make_run(result) + make_field_character("end")


def read_part(data, name=DOCUMENT_PART):
    with ZipFile(io.BytesIO(data)) as archive:
        return archive.read(name).decode()


def rewrite_office(data, language=None, **options):
    """Uppercase the text. The lines of the result have their tags without numbers."""
    rewrite = pptx.rewrite if b"ppt/presentation.xml" in data else docx.rewrite
    result = run_rewrite(rewrite, data, language, **options)
    return result._replace(lines=[re.sub(r"(?<=[<{/])z\d+", "z", line) for line in result.lines])
