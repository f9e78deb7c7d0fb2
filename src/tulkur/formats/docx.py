"""Word documents and templates, with or without macros."""

from tulkur.formats.inline_markup import DocumentContext
from tulkur.formats.office.rewriter import rewrite_package


def rewrite(data: bytes, context: DocumentContext) -> bytes:
    """Return the file with its text translated, or `data` itself if no text changes."""
    return rewrite_package(data, "docx", context)
