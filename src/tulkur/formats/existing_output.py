"""Checks on a catalog or resource output that exists already, and is merged instead of replaced."""

from collections.abc import Iterator
from contextlib import contextmanager

from tulkur.errors import TulkurError
from tulkur.formats.inline_markup import DocumentContext
from tulkur.text.languages import Language
from tulkur.utils.lines import BYTE_ORDER_MARK


def get_existing_output(context: DocumentContext) -> str:
    """Return the text to merge, which is empty if the output is absent or blank."""
    text = (context.existing_output or "").removeprefix(BYTE_ORDER_MARK)
    return text if text.strip() else ""


@contextmanager
def attribute_errors_to_output() -> Iterator[None]:
    """Make errors inside the block name the existing output, instead of the input."""
    try:
        yield
    except TulkurError as error:
        raise TulkurError(
            f"existing output: {str(error).rstrip('.')}. It was left unchanged; "
            "remove it or choose another output file."
        ) from None


def check_output_language(declared_language: str | None, expected_language: str | None) -> None:
    """Raise `TulkurError` if both languages are known and do not match."""
    if not declared_language or not expected_language:
        return
    if not Language(expected_language).matches(declared_language):
        raise TulkurError(f"its language is {declared_language}, expected {expected_language}")
