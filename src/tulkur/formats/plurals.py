"""gettext's plural rules: parsed from a `Plural-Forms` header, or compiled from CLDR."""

import gettext
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tulkur.text.languages import Language

MAX_FORM_COUNT = 10
_CATEGORY_ORDER = ("zero", "one", "two", "few", "many", "other")
# Every CLDR category that has an integer has one of these.
_SAMPLE_NUMBERS = (*range(200), 1_000_000)


class PluralRule(NamedTuple):
    """A gettext plural rule, evaluated on sample numbers."""

    header: str
    """The value of the `Plural-Forms` field."""
    numbers_by_form: tuple[frozenset[int], ...]
    """For each form, the sample numbers that select it."""

    @property
    def form_count(self) -> int:
        return len(self.numbers_by_form)

    def select_form(self, number: int) -> int:
        """Return the index of the form for `number`, which must be below 200."""
        return next(i for i, numbers in enumerate(self.numbers_by_form) if number in numbers)


def parse_plural_rule(header: str) -> PluralRule | None:
    """Return the rule in a `Plural-Forms` value, or None if it is missing or invalid."""
    count_match = re.search(r"nplurals\s*=\s*(\d{1,9})", header)
    expression_match = re.search(r"plural\s*=([^;]+)", header)
    if not count_match or not expression_match or int(count_match[1]) > MAX_FORM_COUNT:
        return None
    numbers_by_form: list[set[int]] = [set() for _ in range(int(count_match[1]))]
    try:
        select_form = gettext.c2py(expression_match[1].strip())
        for number in _SAMPLE_NUMBERS:
            numbers_by_form[select_form(number)].add(number)
    except ValueError, ZeroDivisionError, IndexError, SyntaxError:
        return None
    return PluralRule(header, tuple(map(frozenset, numbers_by_form)))


DEFAULT_RULE = PluralRule(
    "nplurals=2; plural=(n != 1);", (frozenset({1}), frozenset(_SAMPLE_NUMBERS) - {1})
)


@cache
def compile_plural_rule(language: Language) -> PluralRule | None:
    """Return CLDR's rule for integers in `language`, or None if CLDR lacks the language.

    Categories that hold only fractions are omitted. So is the category that Romance languages
    have for compact notation ("1 million de"), which gettext's own tables omit too.
    `babel.plural.to_gettext` keeps both, and emits the operand `e`, which gettext rejects.
    """
    from babel import Locale, localedata

    identifiers = (language.replace("-", "_"), language.base)
    identifier = next(filter(localedata.exists, identifiers), None)
    if identifier is None:
        return None
    cldr_rule = Locale.parse(identifier).plural_form
    categories = set(map(cldr_rule, _SAMPLE_NUMBERS))
    categories -= {name for name, text in cldr_rule.rules.items() if re.search(r"\b[ce]\b", text)}
    *tested_categories, _ = sorted(categories, key=_CATEGORY_ORDER.index)
    conditions = dict(cldr_rule.abstract)
    branches = [
        f"{_compile_condition(conditions[category])} ? {index} : "
        for index, category in enumerate(tested_categories)
    ]
    expression = f"{''.join(branches)}{len(branches)}"
    if expression == "n == 1 ? 0 : 1":
        return DEFAULT_RULE
    return parse_plural_rule(f"nplurals={len(categories)}; plural=({expression});")


def _compile_condition(node: Sequence, is_negated: bool = False) -> str | bool:
    """Compile a node of Babel's syntax tree to C, or to its value if that is constant."""
    operator, operands = node
    if operator == "not":
        return _compile_condition(operands[0], not is_negated)
    if operator == "relation":
        _, variable, (_, ranges) = operands
        bounds = [(low, high) for (_, (low,)), (_, (high,)) in ranges]
        return _compile_relation(variable, bounds, is_negated)
    # CLDR negates only relations, so this is a plain "and" or "or".
    absorbing_value = operator == "or"
    results = [_compile_condition(operand) for operand in operands]
    if absorbing_value in results:
        return absorbing_value
    terms = [result for result in results if isinstance(result, str)]
    return (" || " if operator == "or" else " && ").join(terms) or not absorbing_value


def _compile_relation(
    variable: Sequence, bounds: Sequence[tuple[int, int]], is_negated: bool
) -> str | bool:
    name, operands = variable
    expression = "n"
    if name == "mod":
        (name, _), (_, (modulus,)) = operands
        expression = f"n % {modulus}"
    if name not in ("n", "i"):  # the other operands describe fractions, and are 0
        return any(low == 0 for low, _ in bounds) != is_negated
    terms = []
    for low, high in bounds:
        if low == high:
            terms.append(f"{expression} {'!=' if is_negated else '=='} {low}")
        elif is_negated:
            terms.append(f"({expression} < {low} || {expression} > {high})")
        else:
            terms.append(f"{expression} >= {low} && {expression} <= {high}")
    if is_negated or len(terms) == 1:
        return " && ".join(terms)
    return f"({' || '.join(terms)})"
