"""Parses the inline content of a Markdown block into text and inline codes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import turbohtml
from markdown_it import MarkdownIt, rules_inline
from markdown_it.common.html_re import HTML_OPEN_CLOSE_TAG_RE
from markdown_it.common.utils import normalizeReference
from markdown_it.parser_inline import RuleFuncInlineType
from markdown_it.rules_inline.state_inline import Delimiter, StateInline
from markdown_it.token import Token

from tulkur.formats.html import BLOCK_ELEMENTS
from tulkur.formats.html_tokens import (
    VOID_ELEMENTS,
    Element,
    create_element,
    get_translate_mode,
)
from tulkur.formats.inline_markup import CodeRole, InlineCode, Part
from tulkur.formats.inline_segments import make_boundary
from tulkur.formats.markdown_blocks import MAX_NESTING, Environment, mask_template_tags
from tulkur.formats.template_tags import TEMPLATE_TAG, make_template_code

# The markdown-callouts extension takes the style of an admonition from this label.
CALLOUT_LABEL = re.compile(r"(?:[!?][ ]?)?[A-Z]{2,}+:(?:[ \n]|\Z)")
_ATTRIBUTE_LIST = r"""\{:?+[ ]*+(?:(?:[\w:-]++=(?:"[^"\n]*+"|'[^'\n]*+'|[^\s{}]++)|[#.][\w:.-]++)
    (?:[ ]++[\w-]++(?!=))*+[ ]*+)++\} | \{:?+[ ]*+[\w-]++[ ]*+\}"""
_URL_START = r"(?<![^\W_])(?:https?://|ftp://|www\.)"
_EMAIL_START = r"(?<![^\W_])(?<![.+-])[^\W_][\w.+-]{0,63}+@"
# Extensions that are one code each. No plugin has them in the form that site generators accept.
_EXTENSION = re.compile(
    rf"""
      (?P<template> {TEMPLATE_TAG} )
    | (?P<attributes> {_ATTRIBUTE_LIST} )
    | (?P<word>
          {_URL_START} (?:[^\s<>\[\]`()]|\([^\s<>()]*+\))* (?:[^\W_]|[/=\#]|\([^\s<>()]*+\))
        | {_EMAIL_START} [\w-]++ (?:\.[^\W_](?:[^\W_]|-)*+)++
        | \$\$ (?:[^$`]|(?<=\\)\$)++ \$\$
        | (?<![\w$]) \$ (?!\s) (?:\\.|[^$`\\])++ (?<!\s) \$ (?!\w)
        | \\\( (?:(?!\\[()]).)++ \\\)
        | (?<![^\W_]) : [a-z+-][\w+-]*+ : (?![^\W_])
        | \+\+ [\w"-][^\s+]*+ (?:\+[^\s+]++)*+ \+\+
        | \[\[ [^\[\]\n]++ \]\] (?![(\[])
        | (?<![\w/]) (?: @[a-zA-Z\d][a-zA-Z\d/-]*+ | \#\d++\b ) )
    | (?P<standalone> \[\^[^\[\]\s]++\] | (?<!~)~[^\W_]++~(?!~) | (?<!\^)\^[^\W_]++\^(?!\^) )
    | (?P<boundary>
          \A \[[ xX]\](?=\s) | \A \[![\w-]++\][+-]?
        | (?:\A|\n) \#++ | \A {CALLOUT_LABEL.pattern}
        | \n (?=(?:[-+*:~]|\d++[.)])[ \t]|\|)(?:\d++[.)]|.)
        | \{{(?:\+\+|--|~~|==|>>) | (?:\+\+|--|~~|==|<<)\}} )
    """,
    re.VERBOSE | re.DOTALL,
)
_REFERENCE_SUFFIX = re.compile(rf"\](?:\[(?!\^)[^\[\]]*+\]|(?={_ATTRIBUTE_LIST}))", re.VERBOSE)
# Python-Markdown allows a space in `[text] [label]`.
_SPACED_REFERENCE_SUFFIX = re.compile(r"\]\s\[(?!\^)[^\[\]]++\](?![\[(])")
_DOUBLE_DELIMITER_TAGS = {"==": "mark", "^^": "ins", "~~": "del"}


@dataclass
class InlineContent:
    """Parsed inline Markdown, as text and inline codes."""

    parts: list[Part] = field(default_factory=list)
    raws: list[str] = field(default_factory=list)
    """The source of each part."""
    literal_characters: set[str] = field(default_factory=set)
    """The characters that occur as text without an escape."""
    escapes: dict[str, str] = field(default_factory=dict)
    """The backslash escape or character reference with which the source spells a character."""


def parse_inline(content: str, environment: Environment) -> InlineContent:
    """Return the parts of `content`, using the link definitions in `environment`."""
    parser = _get_parser()
    tokens = parser.inline.parse(mask_template_tags(content), parser, environment, [])
    result = InlineContent()
    label_offsets = []
    offset = 0
    for token, length in _flatten_tokens(tokens):
        if token.type in ("softbreak", "hardbreak") and content[offset] == " ":
            # The rule has removed the spaces before the newline from the preceding text.
            length += content.index("\n", offset) - offset
        raw = content[offset : offset + length]
        offset += length
        part = _make_part(token, raw)
        if token.type == "link_open":
            label_offsets.append(offset)
        elif token.type == "link_close":
            label = content[label_offsets.pop() : offset - length]
            if raw == "][]" or (raw == "]" and not token.meta.get("is_span")):
                part = InlineCode(f"][{' '.join(label.split('\n'))}]", "close", token.tag)
        elif token.type == "text":
            result.literal_characters.update(raw)
            # Whitespace next to a boundary is not part of a segment.
            pieces = list(filter(None, raw.partition(raw.strip() or " ")))
            result.parts += pieces
            result.raws += pieces
            continue
        elif token.type == "text_special" and raw != token.content:
            result.escapes[token.content] = raw
        _append_part(result, part, raw, token)
    return result


def has_callout_title(parts: Sequence[Part]) -> bool:
    """Return whether `parts` start like `NOTE: **Title.**`."""
    return (
        len(parts) > 1
        and isinstance(parts[0], InlineCode)
        and isinstance(parts[1], InlineCode)
        and bool(CALLOUT_LABEL.fullmatch(parts[0].raw))
        and parts[1].name == "strong"
        and not parts[1].raw.startswith("<")
    )


def parse_html_tag(raw: str, parent: Element | None = None) -> Element | None:
    """Return the element that the tag `raw` starts or ends, or None if `raw` is not a tag."""
    token = next(turbohtml.tokenize(raw)) if HTML_OPEN_CLOSE_TAG_RE.match(raw) else None
    if token is None or not token.tag:
        return None
    attributes = {name: value or "" for name, value in reversed(token.attrs or [])}
    return create_element(token.tag, attributes, parent, get_translate_mode(attributes))


def _append_part(result: InlineContent, part: Part, raw: str, token: Token) -> None:
    """Append `part`, joining an attribute list to the code that it applies to."""
    previous = result.parts[-1] if result.parts else ""
    if (
        token.type == "attributes"
        and isinstance(previous, InlineCode)
        and previous.role in ("close", "word")
        and not previous.raw.endswith("}")
    ):
        result.parts[-1] = previous._replace(raw=previous.raw + raw)
        result.raws[-1] += raw
    else:
        result.parts.append(part)
        result.raws.append(raw)


def _make_part(token: Token, raw: str) -> Part:
    if token.type == "text_special":
        return " " if token.content in "\t\n\r\f" else token.content
    if token.type == "softbreak":
        return InlineCode(raw, "line_break")
    if token.type == "hardbreak":
        return InlineCode(raw, "standalone")
    if token.type == "template":
        return make_template_code(raw)
    if token.type == "html_inline":
        return _make_html_code(raw)
    if token.type == "attributes":
        # `{name}` is a placeholder, unless it follows an element.
        return InlineCode(raw, "word") if re.fullmatch(r"\{ *\w+ *\}", raw) else make_boundary(raw)
    if token.type == "boundary":
        return make_boundary(raw)
    if token.nesting:
        return InlineCode(raw, "open" if token.nesting > 0 else "close", token.tag)
    return InlineCode(raw, "standalone" if token.type == "standalone" else "word")


def _make_html_code(raw: str) -> InlineCode:
    element = parse_html_tag(raw)
    if element is None or element.name in BLOCK_ELEMENTS:
        return make_boundary(raw)
    role: CodeRole = "close" if raw.startswith("</") else "open"
    if element.name in VOID_ELEMENTS or raw.endswith("/>"):
        role = "standalone"
    return InlineCode(raw, role, element.name)


def _flatten_tokens(tokens: list[Token]) -> Iterator[tuple[Token, int]]:
    """Yield each token with the length of its source. An image becomes a pair, like a link."""
    for token in tokens:
        if token.type == "image":
            yield Token("link_open", "img", 1), len("![")
            yield from _flatten_tokens(token.children or [])
            yield Token("link_close", "img", -1), token.meta["length"] - len(token.content) - 2
        elif "length" in token.meta:
            yield token, token.meta["length"]
        else:
            yield token, len(token.content if token.type == "text" else token.markup)


@cache
def _get_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING}).disable("fragments_join")
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    inline = parser.inline
    inline.terminator_re = re.compile(f"{inline.terminator_re.pattern}|{_URL_START}|{_EMAIL_START}")
    inline.ruler.before("text", "extension", _parse_extension)
    inline.ruler.at("link", _parse_link)
    inline.ruler.at("autolink", _parse_autolink)
    for name, rule in [
        ("newline", rules_inline.newline),
        ("escape", rules_inline.escape),
        ("backticks", rules_inline.backtick),
        ("image", rules_inline.image),
        ("html_inline", rules_inline.html_inline),
    ]:
        inline.ruler.at(name, _record_length(rule))
    inline.ruler.before("emphasis", "double_delimiter", _parse_double_delimiter)
    inline.ruler2.after("emphasis", "double_delimiter", _pair_double_delimiters)
    return parser


def _record_length(rule: RuleFuncInlineType) -> RuleFuncInlineType:
    """Wrap a rule that adds one token, so that the token holds the length of its source."""

    def run_rule(state: StateInline, silent: bool) -> bool:
        start = state.pos
        token_count = len(state.tokens)
        if not rule(state, silent):
            return False
        if len(state.tokens) > token_count:
            state.tokens[-1].meta["length"] = state.pos - start
        return True

    return run_rule


def _push_token(state: StateInline, token_type: str, end: int, silent: bool) -> None:
    if not silent:
        state.push(token_type, "", 0).meta["length"] = end - state.pos
    state.pos = end


def _parse_extension(state: StateInline, silent: bool) -> bool:
    match = _EXTENSION.match(state.src, state.pos, state.posMax)
    if match is None or match.lastgroup is None:
        return False
    if match[0].endswith("]") and state.src.startswith("(", match.end()):
        return False  # the label of a link
    _push_token(state, match.lastgroup, match.end(), silent)
    return True


def _parse_autolink(state: StateInline, silent: bool) -> bool:
    """Add `<https://...>` as a single token, since its text is its destination."""
    start = state.pos
    if not rules_inline.autolink(state, True):
        return False
    end = state.pos
    state.pos = start
    _push_token(state, "word", end, silent)
    return True


def _parse_link(state: StateInline, silent: bool) -> bool:
    """Add a link, with the lengths of its two codes.

    `[text][label]` counts even if the label is not defined, since a site generator may define
    it. So does the span `[text]{.class}`.
    """
    start = state.pos
    if state.src[start] != "[":
        return False
    label_end = state.md.helpers.parseLinkLabel(state, start, True)
    if label_end < 0:
        return False
    token_count = len(state.tokens)
    maximum = state.posMax
    label = state.src[start + 1 : label_end]
    is_defined = not silent and normalizeReference(label) in state.env["references"]
    if is_defined and "$" in label and not state.src.startswith(("](", "]["), label_end):
        _push_token(state, "word", label_end + 1, silent)  # `[$a][$a]` would be mathematics
        return True
    if state.src.startswith("][^", label_end):  # a footnote, not the label of a reference
        state.posMax = label_end + 1
    is_link = rules_inline.link(state, silent)
    state.posMax = maximum
    if not is_link:
        if silent or (match := _match_reference_suffix(state, label_end)) is None:
            return False
        # The text is then an identifier, or the label that Python-Markdown falls back to.
        if match[0] == "][]" or is_defined:
            _push_token(state, "word", match.end(), silent)
            return True
        state.pos = start + 1
        state.posMax = label_end
        state.push("link_open", "a", 1)
        state.md.inline.tokenize(state)
        state.push("link_close", "a", -1).meta["is_span"] = True
        state.pos = match.end()
        state.posMax = maximum
    if not silent:
        # Pending text may have become a token in front of the link.
        opening_index = token_count + 1 if state.tokens[token_count].type == "text" else token_count
        state.tokens[opening_index].meta["length"] = 1
        state.tokens[-1].meta["length"] = state.pos - label_end
    return True


def _match_reference_suffix(state: StateInline, label_end: int) -> re.Match[str] | None:
    """Match the end of a link that CommonMark does not recognize."""
    if match := _REFERENCE_SUFFIX.match(state.src, label_end, state.posMax):
        return None if _starts_link(state, label_end + 1) else match
    if match := _SPACED_REFERENCE_SUFFIX.match(state.src, label_end, state.posMax):
        return match if _starts_link(state, label_end + 2) else None
    return None


def _starts_link(state: StateInline, offset: int) -> bool:
    start = state.pos
    state.pos = offset
    is_link = rules_inline.link(state, True)
    state.pos = start
    return is_link


def _parse_double_delimiter(state: StateInline, silent: bool) -> bool:
    """Add `==`, `^^` or `~~` as a delimiter, which the parser pairs like emphasis."""
    markup = state.src[state.pos : state.pos + 2]
    if silent or markup not in _DOUBLE_DELIMITER_TAGS:
        return False
    run = state.scanDelims(state.pos, True)
    state.push("text", "", 0).content = markup[0] * run.length
    if run.length == 2:
        token_index = len(state.tokens) - 1
        delimiter = Delimiter(ord(markup[0]), 0, token_index, -1, run.can_open, run.can_close)
        state.delimiters.append(delimiter)
    state.pos += run.length
    return True


def _pair_double_delimiters(state: StateInline) -> None:
    nested_lists = [meta["delimiters"] for meta in state.tokens_meta if meta]
    for delimiters in [state.delimiters, *nested_lists]:
        for delimiter in delimiters:
            markup = chr(delimiter.marker) * 2
            if delimiter.end < 0 or markup not in _DOUBLE_DELIMITER_TAGS:
                continue
            tag = _DOUBLE_DELIMITER_TAGS[markup]
            state.tokens[delimiter.token] = Token("pair", tag, 1, markup=markup)
            state.tokens[delimiters[delimiter.end].token] = Token("pair", tag, -1, markup=markup)
