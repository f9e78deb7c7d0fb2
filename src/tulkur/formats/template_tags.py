"""The tags of Jinja, Liquid and Hugo, which site generators expand before they parse a page."""

import re

from tulkur.formats.inline_markup import InlineCode
from tulkur.formats.inline_segments import make_boundary

# A tag ends before the next opening delimiter, so a failed search never rescans the text.
TEMPLATE_TAG = r"\$?\{\{(?:(?!\{\{|\}\})[\s\S])*+\}\}\}?|\{%(?:(?!\{%|%\})[\s\S])*+%\}"
TEMPLATE_TAG += r"|\{\#\s(?:(?!\{\#|\#\})[\s\S])*+\#\}"
_STATEMENT = re.compile(r"\{[%#]|\{\{(?:[<%]\s*/|-?\s*(?:[#/^]|(?:if|else|end|range|with)\b))")


def make_template_code(raw: str) -> InlineCode:
    """Return a word for an expression, and a boundary for a statement, whose order matters."""
    return make_boundary(raw) if _STATEMENT.match(raw) else InlineCode(raw, "word")
