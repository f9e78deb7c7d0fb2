"""Fluent patterns: the value of a message, without its identifier."""

import re

from fluent.syntax import FluentParser, ast

from tulkur.formats.message_syntax.codes import CodeTable, MessageSyntaxError
from tulkur.formats.message_syntax.variants import (
    MAX_NESTING_DEPTH,
    PLURAL_CATEGORIES,
    Pattern,
    Selector,
    SelectorType,
    merge_text,
)

_INDENT = "    "
# These characters start a variant or an attribute at the start of a line.
_SPECIAL_CHARACTER = re.compile(r"[{}]|(?<=\n)(?P<indent> *+)(?P<line_start>[\[*.])")
_SPECIAL_FIRST_CHARACTER = re.compile(r"\A[\[*.]")
_STRING_LITERAL = re.compile(r'\{\s*+"')


class FluentSyntax:
    """The `VariantSyntax` of one message."""

    def __init__(self, codes: CodeTable) -> None:
        self._codes = codes
        self._start = codes.next_code_point
        self._resource = ""

    def parse(self, text: str) -> Pattern:
        """Parse the value of a Fluent message, or raise `MessageSyntaxError`."""
        self._resource = "message = " + text.replace("\n", "\n" + _INDENT)
        try:
            entries = FluentParser(with_spans=True).parse(self._resource).body
        except RecursionError:
            raise MessageSyntaxError("placeables are nested too deeply") from None
        match entries:
            case [ast.Message(value=ast.Pattern() as value, attributes=[])]:
                return self._convert_pattern(value, 0)
        raise MessageSyntaxError(f"{text!r} is not a Fluent pattern")

    def serialize(self, pattern: Pattern) -> str:
        """Return the Fluent value for `pattern`, with text escaped and placeables unmasked."""
        text = self._serialize_pattern(pattern)
        # The value may be written on the line after its identifier.
        text = _SPECIAL_FIRST_CHARACTER.sub(r'{ "\g<0>" }', text)
        return self._codes.unmask(text, self._start)

    def can_hoist(self, pattern: Pattern) -> bool:
        """Return true, since any Fluent text keeps its meaning inside a selector."""
        return True

    def is_literal(self, raw: str) -> bool:
        """Return whether the masked code `raw` is a string literal."""
        return bool(_STRING_LITERAL.match(raw))

    def _get_source(self, node: ast.SyntaxNode) -> str:
        assert node.span is not None
        return self._resource[node.span.start : node.span.end]

    def _convert_pattern(self, pattern: ast.Pattern, depth: int) -> Pattern:
        if depth > MAX_NESTING_DEPTH:
            raise MessageSyntaxError(f"selectors are nested deeper than {MAX_NESTING_DEPTH}")
        nodes: Pattern = []
        for element in pattern.elements:
            if isinstance(element, ast.TextElement):
                nodes.append(element.value)
                continue
            expression = element.expression
            while isinstance(expression, ast.Placeable):
                expression = expression.expression
            if isinstance(expression, ast.SelectExpression):
                nodes.append(self._convert_selector(expression, depth))
            elif not isinstance(expression, ast.StringLiteral) or expression.value:
                nodes.append(self._codes.mask(self._get_source(element)))
        return merge_text(nodes)

    def _convert_selector(self, expression: ast.SelectExpression, depth: int) -> Selector:
        variants: dict[str, Pattern] = {}
        default_key = ""
        for variant in expression.variants:
            is_name = isinstance(variant.key, ast.Identifier)
            key = ("" if is_name else "=") + self._get_source(variant.key)
            variants.setdefault(key, self._convert_pattern(variant.value, depth + 1))
            if variant.default:
                default_key = key
        argument = self._get_source(expression.selector)
        selector_type = self._infer_type(expression, set(variants))
        return Selector(f" {argument} ->", argument, selector_type, variants, default_key)

    def _infer_type(self, expression: ast.SelectExpression, keys: set[str]) -> SelectorType:
        """Infer the type from the keys, since Fluent does not declare it."""
        argument = self._get_source(expression.selector)
        is_number = argument.startswith("NUMBER")
        if not is_number and not isinstance(expression.selector, ast.VariableReference):
            return "select"
        if any(key not in PLURAL_CATEGORIES and not key.startswith("=") for key in keys):
            return "select"
        if is_number:
            return "ordinal" if re.search(r'type\s*:\s*"ordinal"', argument) else "cardinal"
        is_displayed = self._get_source(expression).count(argument) > 1
        has_category = any(key in PLURAL_CATEGORIES and key != "other" for key in keys)
        is_plural = has_category or ("other" in keys and (is_displayed or len(keys) > 1))
        return "cardinal" if is_plural else "select"

    def _serialize_pattern(self, pattern: Pattern) -> str:
        pieces = []
        for node in pattern:
            if isinstance(node, str):
                pieces.append(_SPECIAL_CHARACTER.sub(_escape_character, node))
                continue
            pieces.append(f"{{{node.header}\n")
            for key, variant in node.variants.items():
                marker = "*" if key == node.default_key else " "
                value = self._serialize_pattern(variant).strip(" \n") or '{ "" }'
                value = value.replace("\n", "\n" + _INDENT * 2)
                pieces.append(f"   {marker}[{key.removeprefix('=')}] {value}\n")
            pieces.append("}")
        return "".join(pieces)


def _escape_character(match: re.Match[str]) -> str:
    return f'{match["indent"] or ""}{{ "{match["line_start"] or match[0]}" }}'
