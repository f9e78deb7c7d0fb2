"""Plain text with one unit on each line, as a document. It serves .txt files in a directory."""

import re

from tulkur.formats.inline_markup import DocumentContext

_LINE_CONTENT = re.compile(r"\S(?:[^\n]*\S)?")


def rewrite(text: str, context: DocumentContext) -> str:
    """Return `text` with each line translated, and its indentation and line end unchanged."""
    return _LINE_CONTENT.sub(lambda line: context.translate_markup([line[0]], str) or line[0], text)
