"""Runs a format's `rewrite` without a model, and records what it requested."""

from typing import NamedTuple

from documents import uppercase_text

from tulkur.formats.inline_markup import DocumentContext, DocumentStatistics, LineTranslation
from tulkur.text.languages import Language


class Rewrite(NamedTuple):
    output: str
    lines: list[str]
    statistics: DocumentStatistics


def run_rewrite(rewrite, text, language="de", translate=uppercase_text, **options):
    """Apply `translate` to each line. A line with the word "doubtful" gets the flag "numbers"."""
    lines = []

    def translate_line(line):
        lines.append(line)
        return LineTranslation(translate(line), ("numbers",) if "doubtful" in line else ())

    target_language = Language(language) if language else None
    context = DocumentContext(translate_line, Language("en"), target_language, **options)
    return Rewrite(rewrite(text, context), lines, context.statistics)
