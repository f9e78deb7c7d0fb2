"""Gives the plural messages of a resource file the CLDR categories of the target language."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple

from tulkur.formats.message_syntax.variants import PLURAL_CATEGORIES, get_category_samples
from tulkur.formats.plural_counts import select_sample_number
from tulkur.formats.resources.tree import Node, PluralGroup, ResourceFile, Span
from tulkur.text.languages import Language
from tulkur.utils.replacements import Replacement

_PLACEHOLDER = re.compile(r"\{[^{}]++\}|%[\d$]*+[^\s%{]|\$\d")
_GAP_AFTER_MEMBER = re.compile(r"\s*+,?\s*+")


class FormSource(NamedTuple):
    """The source form whose translation serves as a target form."""

    category: str
    is_guess: bool = False
    sample_number: int | None = None
    """A number that selects the target form, to translate the source form with."""


def select_form_sources(
    forms: Mapping[str, str], language: Language | None, is_ordinal: bool, has_explicit_zero: bool
) -> dict[str, FormSource]:
    """Return the source for each category of `language`, in CLDR's order.

    `forms` has the source text by category, including `other`. If CLDR lacks `language`, the
    source's categories remain, as guesses.
    """
    samples = get_category_samples(language, is_ordinal) if language else {}
    if not samples:
        return {category: FormSource(category, True) for category in forms}
    sources = {}
    for category in PLURAL_CATEGORIES:
        if category == "zero" and has_explicit_zero and category in forms:
            sources[category] = FormSource(category)
        elif category in samples and is_ordinal:
            sources[category] = FormSource("other", is_guess=True)
        elif category in samples:
            sources[category] = _select_form_source(forms, category, samples[category])
    return sources


def _select_form_source(
    forms: Mapping[str, str], category: str, numbers: set[Decimal]
) -> FormSource:
    is_guess = category not in forms
    source_category = "other" if is_guess else category
    omits_number = _count_placeholders(forms[source_category]) < _count_placeholders(forms["other"])
    if omits_number and len(numbers) > 1:
        # "One file" is wrong in a form that 21 selects too, and doubtful in one that 0 does.
        is_guess = True
        if max(numbers) >= 2:
            source_category = "other"
    sample_number = select_sample_number(numbers, is_singular=source_category == "one")
    return FormSource(source_category, is_guess, sample_number)


def build_plural_replacements(
    file: ResourceFile, language: Language | None
) -> tuple[list[Replacement], dict[tuple[Node, str], FormSource]]:
    """Return the edits that add and remove forms, and each form by its container and key."""
    replacements = []
    forms: dict[tuple[Node, str], FormSource] = {}
    unused_forms: dict[Node, set[Node]] = defaultdict(set)
    for group in file.iter_plural_groups():
        texts = {category: node.text for category, node in group.forms.items()}
        sources = select_form_sources(texts, language, group.is_ordinal, group.has_explicit_zero)
        other_key = group.forms["other"].key
        if group.is_fixed:
            if any(source.is_guess for source in sources.values()):
                forms[group.container, other_key] = FormSource("other", is_guess=True)
            continue
        replacements += _add_forms(file, group, sources)
        unused_forms[group.container] |= {n for c, n in group.forms.items() if c not in sources}
        stem = other_key.removesuffix("other")
        forms |= {(group.container, stem + name): source for name, source in sources.items()}
    for container, nodes in unused_forms.items():
        replacements += [(*span, "") for span in _iter_removal_spans(file, container, nodes)]
    return replacements, forms


def _count_placeholders(text: str) -> int:
    return len(_PLACEHOLDER.findall(text))


def _add_forms(
    file: ResourceFile, group: PluralGroup, sources: Mapping[str, FormSource]
) -> list[Replacement]:
    other = group.forms["other"]
    replacements = []
    for category, source in sources.items():
        node = group.forms.get(category)
        if node and source.category != category:
            replacements.append((*node.span, _copy_form(file, other, category)))
        elif not node:
            later_categories = PLURAL_CATEGORIES[PLURAL_CATEGORIES.index(category) :]
            successor = next(
                group.forms[name]
                for name in later_categories
                if name in group.forms.keys() & sources
            )
            delimiter = file.get_delimiter(group.container, successor)
            start = successor.span.start
            replacements.append((start, start, _copy_form(file, other, category) + delimiter))
    return replacements


def _copy_form(file: ResourceFile, other: Node, category: str) -> str:
    """Return the source text of the form `other`, renamed to `category`."""
    key = file.get_source(other.key_span)
    offset = other.key_span.start + key.rfind("other")
    if quantity := re.search(r"""quantity\s*+=\s*+["'](?=other)""", key):
        offset = other.key_span.start + quantity.end()
    prefix = file.text[other.span.start : offset]
    return prefix + category + file.text[offset + len("other") : other.span.end]


def _iter_removal_spans(file: ResourceFile, container: Node, nodes: set[Node]) -> Iterator[Span]:
    """Yield the span of each of `nodes`, with one adjacent delimiter."""
    has_successor = False
    for child in reversed(container.children or ()):
        start, end = child.span
        if child not in nodes:
            has_successor = True
        elif has_successor:
            gap = _GAP_AFTER_MEMBER.match(file.text, end)
            assert gap
            yield Span(start, gap.end())
        else:
            while file.text[start - 1] in " \t\r\n":
                start -= 1
            separator = file.get_separator(container)
            yield Span(start - 1 if file.text[start - 1] == separator else start, end)
