"""Rewrites HTML and Markdown without a model, and describes the structure of a page."""

import turbohtml
from documents import uppercase_text

from tulkur.formats.html import BLOCK_ELEMENTS
from tulkur.formats.inline_markup import DocumentContext, LineTranslation
from tulkur.text.languages import Language


def rewrite_markup(format_module, text, translate=uppercase_text, target_language="de"):
    """Return the translation of `text`, the context, and the lines sent to `translate`."""
    lines = []

    def translate_line(line):
        lines.append(line)
        return LineTranslation(translate(line))

    context = DocumentContext(translate_line, Language("en"), Language(target_language))
    return format_module.rewrite(text, context), context, lines


def describe_structure(page):
    """Return the elements of `page` and its code, ignoring the order of inline siblings."""

    def describe_element(element):
        children = [
            describe_element(child)
            for child in element.children
            if isinstance(child, turbohtml.Element)
        ]
        blocks = [child for child in children if child[0] in BLOCK_ELEMENTS]
        code = element.text.split() if element.tag in ("code", "pre", "script") else []
        return element.tag, element.attr("href") or "", code, blocks, sorted(children)

    return describe_element(turbohtml.parse(page).find("html"))
