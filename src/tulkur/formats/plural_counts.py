"""Shows the model a number instead of the count placeholder of a plural form.

A model takes a placeholder for a noun, and writes "%d-Episoden". With a number it inflects the
words around it, and each plural category gets the form that its numbers require.
"""

import re
from collections.abc import Collection, Mapping
from decimal import Decimal

MAX_SAMPLE_NUMBER = 200
_COUNT_PLACEHOLDER = re.compile(
    r"%(?:\d++\$)?(?:\(\w++\))?,?l{0,2}[diu]\b|%arg\b|[{%]\s*+\.?[cC]ount\b|\{\w++, number\}"
)
_NUMBER_OR_CODE = re.compile(r"</?z+\d++/?>|\{z+\d++\}|\d++(?:[.,]\d++)*+")


def select_sample_number(numbers: Collection[Decimal], is_singular: bool) -> int | None:
    """Return one of a category's `numbers` that agrees with a singular or a plural source form."""
    if is_singular:
        return 1 if 1 in numbers else None
    integers = (int(number) for number in numbers if number % 1 == 0)
    return min((number for number in integers if 1 < number <= MAX_SAMPLE_NUMBER), default=None)


def find_count_token(line: str, placeholders: Mapping[str, str], number: int) -> str | None:
    """Return the only key of `placeholders` that stands for a count, if `number` can replace it.

    `placeholders` has the source text of each placeholder token in `line`.
    """
    tokens = [token for token, raw in placeholders.items() if _COUNT_PLACEHOLDER.search(raw)]
    if len(tokens) != 1 or re.search(rf"\w{re.escape(tokens[0])}|{re.escape(tokens[0])}\w", line):
        return None
    numbered_line = line.replace(tokens[0], str(number))
    return tokens[0] if restore_count_token(numbered_line, number, tokens[0]) == line else None


def restore_count_token(text: str, number: int, token: str) -> str | None:
    """Return `text` with `token` for `number`, or None unless the number occurs exactly once."""
    matches = [match for match in _NUMBER_OR_CODE.finditer(text) if match[0] == str(number)]
    if len(matches) != 1:
        return None
    return text[: matches[0].start()] + token + text[matches[0].end() :]
