"""Messages with plural and select variants, independent of their ICU or Fluent spelling."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from typing import Literal, Protocol

from babel import Locale, UnknownLocaleError

from tulkur.formats.message_syntax.codes import (
    CodeTable,
    MessageSyntaxError,
    TranslateFn,
    split_padding,
)
from tulkur.formats.plural_counts import select_sample_number
from tulkur.text.languages import Language

SelectorType = Literal["cardinal", "ordinal", "select", "choice"]
PLURAL_CATEGORIES = ("zero", "one", "two", "few", "many", "other")
MAX_NESTING_DEPTH = 10
MAX_VARIANTS = 1000
MAX_HOISTED_VARIANTS = 256
_SAMPLE_NUMBERS = (*map(Decimal, range(201)), Decimal("0.5"), Decimal("1.5"), Decimal(10**6))


@dataclass(frozen=True)
class Selector:
    """A choice between variants of a message, by the value of `argument`."""

    header: str
    """The source text between the opening brace and the first variant."""
    argument: str
    type: SelectorType
    variants: dict[str, Pattern]
    """By key. A key that matches an exact number is spelled `=1`."""
    default_key: str = "other"
    offset: int = 0


type Pattern = list[str | Selector]
"""Text, in which placeholders are masked, and selectors."""


class VariantSyntax(Protocol):
    """The parser and serializer of a message syntax that has selectors."""

    def parse(self, text: str) -> Pattern:
        """Parse a message, or raise `MessageSyntaxError`."""

    def serialize(self, pattern: Pattern) -> str:
        """Return the message for `pattern`, with text escaped and placeholders unmasked."""

    def can_hoist(self, pattern: Pattern) -> bool:
        """Return whether the rest of `pattern` keeps its meaning inside its first selector."""

    def is_literal(self, raw: str) -> bool:
        """Return whether a masked code is escaped text, as opposed to a placeholder."""


@cache
def get_category_samples(language: Language, is_ordinal: bool) -> dict[str, set[Decimal]]:
    """Return sample numbers for each CLDR plural category, or nothing for an unknown language."""
    for identifier in (language.replace("-", "_"), language.base):
        try:
            locale = Locale.parse(identifier)
        except UnknownLocaleError, ValueError:
            continue
        rule = locale.ordinal_form if is_ordinal else locale.plural_form
        return {
            category: {number for number in _SAMPLE_NUMBERS if rule(number) == category}
            for category in PLURAL_CATEGORIES
            if category in {*rule.tags, "other"}
        }
    return {}


@dataclass
class VariantRewriter:
    """Translates each variant of a message as a whole sentence."""

    syntax: VariantSyntax
    codes: CodeTable
    translate: TranslateFn
    target_language: Language | None
    use_sample_number: Callable[[int | None], AbstractContextManager[object]] = nullcontext
    """Returns the context in which to translate a variant that the number selects."""

    def rewrite(self, text: str) -> str:
        """Return the translation of `text`, or raise `MessageSyntaxError`."""
        leading, content, trailing = split_padding(text)
        source = self.syntax.parse(content)
        pattern = self._hoist_selectors(self._adapt_categories(source))
        translation = self._translate_pattern(pattern)
        if translation == pattern and pattern == source:
            return text
        result = self.syntax.serialize(translation)
        if self._get_structure(self.syntax.parse(result)) != self._get_structure(pattern):
            raise MessageSyntaxError(f"translation {result!r} differs in structure from {text!r}")
        return leading + result + trailing

    def _adapt_categories(self, pattern: Pattern) -> Pattern:
        result: Pattern = []
        for node in pattern:
            if isinstance(node, Selector):
                variants = {key: self._adapt_categories(v) for key, v in node.variants.items()}
                node = replace(node, variants=variants)
                if node.type in ("cardinal", "ordinal") and self.target_language:
                    node = self._adapt_selector(node, self.target_language)
                if sum(1 for _ in _iterate_patterns([node])) > MAX_VARIANTS:
                    raise MessageSyntaxError(f"selector has more than {MAX_VARIANTS} variants")
            result.append(node)
        return result

    def _adapt_selector(self, selector: Selector, language: Language) -> Selector:
        """Return `selector` with exactly the plural categories of `language`."""
        samples = get_category_samples(language, selector.type == "ordinal")
        if not samples:
            return selector
        source = selector.variants
        other = source.get("other", source[selector.default_key])
        variants = {key: value for key, value in source.items() if key not in PLURAL_CATEGORIES}
        exact_keys = {Decimal(key[1:]) - selector.offset: key for key in variants if key[0] == "="}
        categories: dict[str, Pattern] = {}
        for category, numbers in samples.items():
            remaining_numbers = numbers - exact_keys.keys()
            variant = source.get(category)
            is_guess = variant is None
            if category == "other":
                variant = other
                is_guess = False
            elif selector.type == "ordinal":
                variant = other
            elif variant is None and numbers and not remaining_numbers:  # unreachable
                variant = source[exact_keys[min(numbers)]]
                is_guess = False
            elif category == "one" and remaining_numbers - {1}:
                # Russian uses this category for 21 and French for 0, so "a file" does not fit.
                singular = variant or source.get(exact_keys.get(Decimal(1), ""), other)
                variant = singular
                if not self._get_placeholders(other) <= self._get_placeholders(singular):
                    variants.setdefault(f"={1 + selector.offset}", singular)
                    variant = other
                    is_guess = True
            # Ordinal suffixes, such as the "th" after a placeholder, do not translate.
            if is_guess or selector.type == "ordinal":
                self.codes.flags.append("plural_forms")
            categories[category] = other if variant is None else variant
        variants |= categories
        default_key = selector.default_key if selector.default_key in variants else "other"
        return replace(selector, variants=variants, default_key=default_key)

    def _hoist_selectors(self, pattern: Pattern) -> Pattern:
        """Move the text around selectors into their variants, to make them whole sentences."""
        indices = [index for index, node in enumerate(pattern) if isinstance(node, Selector)]
        prefix: Pattern = []
        suffix: Pattern = []
        if indices and (len(indices) > 1 or _has_words(pattern)):
            if _count_combinations(pattern) <= MAX_HOISTED_VARIANTS and self.syntax.can_hoist(
                pattern
            ):
                prefix = pattern[: indices[0]]
                suffix = pattern[indices[0] + 1 :]
                pattern = [pattern[indices[0]]]
            else:
                self.codes.flags.append("fragments")
        result: Pattern = []
        for node in pattern:
            if isinstance(node, Selector):
                variants = {
                    key: self._hoist_selectors(merge_text([*prefix, *variant, *suffix]))
                    for key, variant in node.variants.items()
                }
                node = replace(node, variants=variants)
            result.append(node)
        return result

    def _translate_pattern(self, pattern: Pattern) -> Pattern:
        selectors: dict[str, Selector] = {}
        pieces = []
        for node in pattern:
            if isinstance(node, str):
                pieces.append(node)
                continue
            sentinel = self.codes.mask(f"{{{node.argument}}}")
            variants = {}
            for key, variant in node.variants.items():
                with self.use_sample_number(self._select_sample_number(node, key)):
                    variants[key] = self._translate_pattern(variant)
            selectors[sentinel] = replace(node, variants=variants)
            pieces.append(sentinel)
        return merge_text([selectors.get(char, char) for char in self.translate("".join(pieces))])

    def _select_sample_number(self, selector: Selector, key: str) -> int | None:
        if selector.type != "cardinal" or not self.target_language:
            return None
        numbers = get_category_samples(self.target_language, False).get(key, set())
        return select_sample_number(numbers, key == "one" and "=1" not in selector.variants)

    def _get_placeholders(self, pattern: Pattern) -> set[str]:
        return {raw for nested in _iterate_patterns(pattern) for raw in self._list_codes(nested)}

    def _list_codes(self, pattern: Pattern) -> list[str]:
        text = "".join(node for node in pattern if isinstance(node, str))
        raws = [self.codes.get_code(match[0]).raw for match in self.codes.find_sentinels(text)]
        return sorted(raw for raw in raws if not self.syntax.is_literal(raw))

    def _get_structure(self, pattern: Pattern) -> str:
        """Return a description of `pattern` that omits its text and the order of its nodes."""
        items = self._list_codes(pattern)
        for node in pattern:
            if isinstance(node, Selector):
                variants = [f"{key}({self._get_structure(v)})" for key, v in node.variants.items()]
                items.append(f"{node.argument}[{' '.join(variants)}]")
        return " ".join(sorted(items))


def merge_text(nodes: Sequence[str | Selector]) -> Pattern:
    """Return `nodes` with adjacent strings joined and empty strings removed."""
    pattern: Pattern = []
    pieces: list[str] = []
    for node in nodes:
        if isinstance(node, str):
            pieces.append(node)
        else:
            pattern += ["".join(pieces), node]
            pieces = []
    return [node for node in (*pattern, "".join(pieces)) if node]


def _has_words(pattern: Pattern) -> bool:
    return any(isinstance(node, str) and any(map(str.isalpha, node)) for node in pattern)


def _iterate_patterns(pattern: Pattern) -> Iterator[Pattern]:
    """Yield `pattern` and every variant nested in it."""
    yield pattern
    for node in pattern:
        if isinstance(node, Selector):
            for variant in node.variants.values():
                yield from _iterate_patterns(variant)


def _count_combinations(pattern: Pattern) -> int:
    """Return an upper bound on the variant count after hoisting, capped just above the limit."""
    selectors = [node for node in pattern if isinstance(node, Selector)]
    counts = [max(2, sum(map(_count_combinations, s.variants.values()))) for s in selectors]
    return min(math.prod(counts[:MAX_NESTING_DEPTH]), MAX_HOISTED_VARIANTS + 1)
