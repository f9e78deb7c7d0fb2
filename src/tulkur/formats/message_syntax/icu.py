"""ICU MessageFormat, Angular's subset of it, and its predecessor `java.text.MessageFormat`."""

import re
from typing import Literal

from tulkur.formats.message_syntax.codes import SENTINEL_RANGE, CodeTable, MessageSyntaxError
from tulkur.formats.message_syntax.variants import (
    MAX_NESTING_DEPTH,
    Pattern,
    Selector,
    SelectorType,
    merge_text,
)

Dialect = Literal["icu", "angular", "java"]
SELECTOR_START = re.compile(
    r"\{\s*+[^\s{},]++\s*+,\s*+(?:plural|select|selectordinal|choice)\s*+,", re.IGNORECASE
)
TYPED_ARGUMENT = re.compile(r"\{\s*+\w++\s*+,\s*+(?:number|date|time)\s*+[,}]")
ANGULAR_SELECTOR = re.compile(r"\{\s*+VAR_(?:PLURAL|SELECT)")
_SELECTOR_TYPES: dict[str, SelectorType] = {
    "plural": "cardinal",
    "selectordinal": "ordinal",
    "select": "select",
    "choice": "choice",
}
_TEXT = re.compile(r"[^{}'#|]++")
_QUOTED = re.compile(r"'(?:[^']|'')*+(?P<end>')?")
_SELECTOR_HEADER = re.compile(
    r"\s*+(?P<argument>[^\s{},]++)\s*+,\s*+(?P<type>plural|selectordinal|select|choice)\s*+,"
    r"(?:\s*+offset\s*+:\s*+(?P<offset>\d{1,9}))?\s*+",
    re.IGNORECASE,
)
_ARGUMENT = re.compile(
    r"\{\s*+[^\s{},']++\s*+(?:,\s*+\w++\s*+(?:,(?:[^{}']|'[^']*+'|\{[^{}]*+\})*+)?)?\}"
)
_PLURAL_KEY = re.compile(r"\s*+(=-?\d{1,18}(?:\.\d{1,18})?|[a-z]++)\s*+\{")
_SELECT_KEY = re.compile(r"\s*+([^{}]++)\{")  # Angular allows spaces in a key.
_CHOICE_KEY = re.compile(r"([^{}|#<≤]++[#<≤])")
_SELECTOR_END = re.compile(r"\s*+\}")
# At the end of a variant, the next character is a closing brace.
_QUOTING_APOSTROPHE = re.compile(rf"'(?=[{{}}<#|'{SENTINEL_RANGE}]|\Z)")


class IcuSyntax:
    """The `VariantSyntax` of one message.

    In `icu` an apostrophe starts a quotation only before a syntax character, and in `java` it
    always does. `angular` has neither quoting nor `#`.
    """

    def __init__(self, codes: CodeTable, dialect: Dialect) -> None:
        self._codes = codes
        self._dialect = dialect
        self._start = codes.next_code_point
        self._text = ""
        self._index = 0
        self._doubles_apostrophes = dialect == "java"
        self._number_signs: dict[str, Selector] = {}
        """The selector whose number each masked `#` stands for."""

    def parse(self, text: str) -> Pattern:
        """Parse an ICU message, or raise `MessageSyntaxError`."""
        self._text = text
        self._index = 0
        pattern = self._parse_pattern(None, 0)
        if self._index < len(text):
            raise MessageSyntaxError(f"unmatched closing brace at index {self._index}")
        return pattern

    def serialize(self, pattern: Pattern) -> str:
        """Return the ICU message for `pattern`, with text quoted and arguments unmasked."""
        return self._codes.unmask(self._serialize_pattern(pattern, None), self._start)

    def can_hoist(self, pattern: Pattern) -> bool:
        """Return whether the rest of `pattern` keeps its meaning inside its first selector."""
        text = "".join(node for node in pattern if isinstance(node, str))
        selectors = [node for node in pattern if isinstance(node, Selector)]
        if any(selector.type == "choice" for selector in selectors):
            # ChoiceFormat does not nest, and its separators cannot be quoted portably.
            return len(selectors) == 1 and not re.search("[|#<≤]|'[{}]", self._codes.unmask(text))
        # Outside its own selector, `#` is spelled `{n, number}`, which ignores the offset.
        return not any(
            self._number_signs[char].offset for char in text if char in self._number_signs
        )

    def is_literal(self, raw: str) -> bool:
        """Return whether the masked code `raw` is quoted text or a number sign."""
        return raw.startswith("'") or raw == "#"

    def _parse_pattern(self, parent: Selector | None, depth: int) -> Pattern:
        nodes: Pattern = []
        terminators = "}|" if parent and parent.type == "choice" else "}"
        while self._index < len(self._text):
            character = self._text[self._index]
            if character in terminators:
                break
            if character == "{":
                nodes.append(self._parse_argument(depth + 1))
            elif character == "'" and self._dialect != "angular":
                nodes.append(self._parse_apostrophe(parent))
            elif character == "#" and parent and self._has_number_sign(parent):
                sentinel = self._codes.mask(_format_number_argument(parent))
                self._number_signs[sentinel] = parent
                nodes.append(sentinel)
                self._index += 1
            elif character == "#" and parent and self._dialect == "icu":
                # Some implementations substitute the number of an enclosing plural here.
                nodes.append(self._codes.mask("#"))
                self._index += 1
            elif match := self._consume(_TEXT):
                nodes.append(match[0])
            else:
                nodes.append(character)
                self._index += 1
        return merge_text(nodes)

    def _parse_apostrophe(self, parent: Selector | None) -> str:
        following = self._text[self._index + 1 : self._index + 2]
        if following == "'":
            self._doubles_apostrophes = True
            self._index += 2
            return "'"
        special_characters = self._get_special_characters(parent)
        if self._dialect != "java" and following not in set(special_characters):
            self._index += 1
            return "'"
        match = self._expect(_QUOTED)
        if not any(character in match[0] for character in special_characters):
            return match[0][1:].removesuffix(match["end"] or "").replace("''", "'")
        return self._codes.mask(match[0] if match["end"] else f"{match[0]}'")

    def _parse_argument(self, depth: int) -> str | Selector:
        if depth > MAX_NESTING_DEPTH:
            raise MessageSyntaxError(f"arguments are nested deeper than {MAX_NESTING_DEPTH}")
        header = _SELECTOR_HEADER.match(self._text, self._index + 1)
        if not header:
            return self._codes.mask(self._expect(_ARGUMENT)[0])
        self._index = header.end()
        selector_type = _SELECTOR_TYPES[header["type"].casefold()]
        offset = int(header["offset"] or 0)
        selector = Selector(header[0], header["argument"], selector_type, {}, offset=offset)
        if selector_type == "choice":
            self._parse_choices(selector, depth)
            return selector
        key_pattern = _SELECT_KEY if selector_type == "select" else _PLURAL_KEY
        while not self._consume(_SELECTOR_END):
            key = self._expect(key_pattern)[1].strip()
            selector.variants.setdefault(key, self._parse_pattern(selector, depth))
            self._expect(_SELECTOR_END)
        if not selector.variants:
            raise MessageSyntaxError(f"selector {selector.argument!r} has no variants")
        if "other" in selector.variants or selector_type == "select":
            return selector
        # Angular accepts a plural without `other`. No variant can serve as a template then.
        self._codes.flags.append("plural_forms")
        return Selector(selector.header, selector.argument, "select", selector.variants)

    def _parse_choices(self, selector: Selector, depth: int) -> None:
        while True:
            key = self._expect(_CHOICE_KEY)[1]
            selector.variants.setdefault(key, self._parse_pattern(selector, depth))
            if self._consume(_SELECTOR_END):
                return
            self._index += 1

    def _consume(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._index):
            self._index = match.end()
        return match

    def _expect(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if match := self._consume(pattern):
            return match
        raise MessageSyntaxError(f"invalid MessageFormat syntax at index {self._index}")

    def _has_number_sign(self, selector: Selector) -> bool:
        return self._dialect == "icu" and selector.type in ("cardinal", "ordinal")

    def _get_special_characters(self, parent: Selector | None) -> str:
        if parent and parent.type == "choice":
            return "{}|"
        return "{}#" if parent and self._has_number_sign(parent) else "{}"

    def _serialize_pattern(self, pattern: Pattern, parent: Selector | None) -> str:
        pieces = []
        for node in pattern:
            if isinstance(node, str):
                pieces.append(self._serialize_text(node, parent))
                continue
            variants = {key: self._serialize_pattern(v, node) for key, v in node.variants.items()}
            if node.type == "choice":
                body = "|".join(key + variant for key, variant in variants.items())
            else:
                body = " ".join(f"{key} {{{variant}}}" for key, variant in variants.items())
            pieces.append(f"{{{node.header}{body}}}")
        return "".join(pieces)

    def _serialize_text(self, text: str, parent: Selector | None) -> str:
        if self._dialect == "angular":
            return text
        # U+2019 is literal in every implementation, including those without quoting.
        if parent and parent.type == "choice":  # Java unquotes a choice once or twice.
            text = text.replace("'", "’")
            if self._dialect == "java" and re.search("[#<≤]", text):
                raise MessageSyntaxError(f"choice {text!r} has a separator of ChoiceFormat")
        elif self._doubles_apostrophes:
            text = text.replace("'", "''")
        else:
            text = _QUOTING_APOSTROPHE.sub("’", text)
        text = re.sub(f"[{self._get_special_characters(parent)}]+", r"'\g<0>'", text)
        return "".join("#" if self._is_number_of(char, parent) else char for char in text)

    def _is_number_of(self, character: str, parent: Selector | None) -> bool:
        owner = self._number_signs.get(character)
        if not owner or not parent or not self._has_number_sign(parent):
            return False
        return (owner.argument, owner.offset) == (parent.argument, parent.offset)


def _format_number_argument(selector: Selector) -> str:
    return f"{{{selector.argument}, number}}"
