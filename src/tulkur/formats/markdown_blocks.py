"""Parses the blocks of a Markdown document, and finds their content in the source."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from markdown_it import MarkdownIt, rules_block
from markdown_it.ruler import RuleOptionsType
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token
from mdit_py_plugins.footnote import footnote_plugin

from tulkur.formats.template_tags import TEMPLATE_TAG

MAX_NESTING = 100
BlockType = Literal["paragraph", "heading", "cell", "title", "html"]
Environment = dict[str, Any]

LEADING_COMMENTS = re.compile(r"^(?:<!--(?:(?!-->).)*+-->[ ]*+)++", re.MULTILINE)
_PYTHON_MARKDOWN_SYNTAX = re.compile(r'^[ ]*+(?:!!! |\?\?\?\+? |=== "|:   )', re.MULTILINE)
_LINE = re.compile(r"([^\r\n]*+)(?:\r\n|[\r\n]|\Z)")
_FRONT_MATTER = re.compile(
    r"""\s*+(?: \+\+\+[ \t]*+\n (?:.*+\n)*? \+\+\+
    | ---[ \t]*+\n (?:[ \t]*+(?:\#.*+)?\n)*+ (?=[^\n:]*+:\s|[{\[]|---) (?:.*+\n)*? (?:---|\.\.\.)
    | \{[ ]*+\n\s*+" (?:.*+\n)*? \} ) [ \t]*+(?:\n|\Z)""",
    re.VERBOSE,
)
# Admonitions and content tabs of Python-Markdown, whose body is indented by four columns.
_INDENTED_CONTAINER = re.compile(
    r'(?:!!!|\?\?\?\+?)(?: ?[\w-][\w -]*+| (?="))(?:"(?P<title>.*)")?|===[!+]{0,2} +"(?P<tab>.*)"'
)
# Lines that are syntax, apart from a title. The lines between two fences are ordinary blocks.
_SYNTAX_LINE = re.compile(
    r"""
      :{3,}+[ ]*+[\w-]++(?: \[(?P<label>.*)\](?:\{[^{}]*+\})? | [ ]++(?P<title>[^{:].*) )
    | /{3,}+[ ]*+[\w-]++[ ]*+\|[ ]*+(?P<caption>.+)
    | (?P<fence>:{3,}.* | /{3,}+(?:[ ]*+[\w-]++[ ]*+\|?)?)
    | \{:.*\} | \*\[[^\]]++\][ ]?:.* | ;*+-++8<-++[ ].* | \[(?:TOC|\[_?(?i:toc)_?\])\]
    | import[ ].*[ ]from[ ]["'][^"']++["'];?
    """,
    re.VERBOSE,
)
_DEFINITION_MARKER = re.compile(r"[:~][ \t]++(?=.)")
_FENCE_OPTION = re.compile(r":[\w-]+:(?:\s|$)")
_INDENTED_OPTION = re.compile(r"[\w-]+:(?:\s|$)|- ")
# The first line of a block that is not Markdown, and a pattern for the end of that block.
_VERBATIM_BLOCKS = [
    (re.compile(opener), re.compile(closer))
    for opener, closer in [
        (r"\$\$(?!.*\$\$)", r"\$\$"),
        (r"\\\[$", r"\\\]"),
        (r"\\begin\{\w+\*?\}", r"\\end\{\w+\*?\}[ \t]*+(?:\n[ \t>]*+\n|\n?\Z)"),
        (r"-++8<-++$", r"-8<-"),
        (r"\{%[-.\s]*+(?:highlight|comment)\b", r"\{%[-.\s]*+end(?:highlight|comment)\b"),
        (r"\{\{<[.\s]*+(?:highlight|mermaid)\b", r"\{\{<[.\s]*+/(?:highlight|mermaid)\b"),
        (r"\{\{(?!.*\}\})", r"\}\}"),
        (r"\{%(?!.*%\})", r"%\}"),
    ]
]
_TEMPLATE_TAG = re.compile(TEMPLATE_TAG)
_TEMPLATE_LINE = re.compile(rf"(?=\{{(?:%|\{{[<%]))(?:(?:{TEMPLATE_TAG})\s*+)++")
_TEMPLATE_MASK = str.maketrans(dict.fromkeys(" \t|<>()[]\"'*_", "."))
_MARKDOWN_START_TAG = re.compile(r"<[a-z][\w-]*+(?=[^<>]*\smarkdown\b)[^<>]*+>", re.IGNORECASE)
_END_TAG = re.compile(r"</[a-z][\w-]*+>", re.IGNORECASE)


@dataclass
class Block:
    """The content of a leaf block, without the markers of the block and of its containers."""

    type: BlockType
    spans: list[tuple[int, int]]
    """The range of each line in the document."""

    def get_content(self, text: str) -> str:
        """Return the block's lines in the document `text`, joined by LF."""
        return "\n".join(text[start:end] for start, end in self.spans)


def find_body_offset(text: str) -> int:
    """Return the offset at which the YAML, TOML or JSON front matter ends, or 0."""
    match = _FRONT_MATTER.match(text.replace("\r\n", " \n").replace("\r", "\n"))
    return match.end() if match else 0


def mask_template_tags(text: str) -> str:
    """Return `text`, at the same length, without Markdown syntax inside template tags.

    This makes `[a]({{ site.url }})` a link, and `{{ a | b }}` a single table cell.
    """

    def mask_tag(match: re.Match[str]) -> str:
        tag = match[0]
        if re.search(r"[`\r\n]", tag):  # its delimiters may be in two code spans
            return tag
        return tag[:3].replace(" ", ".") + tag[3:].translate(_TEMPLATE_MASK)

    return _TEMPLATE_TAG.sub(mask_tag, text)


def parse_blocks(text: str, environment: Environment) -> list[Token]:
    """Return the block tokens of `text`, and add its link definitions to `environment`."""
    environment["has_python_markdown_syntax"] = bool(_PYTHON_MARKDOWN_SYNTAX.search(text))
    return _get_parser().parse(mask_template_tags(text), environment)


def locate_blocks(text: str, tokens: list[Token]) -> Iterator[Block | None]:
    """Yield each block of `tokens` with text or HTML, or None for one that cannot be located."""
    line_spans = [match.span(1) for match in _LINE.finditer(text)]
    text = mask_template_tags(text).replace("\0", "\ufffd")  # as the parser reads it
    cell_offset = 0
    for index, token in enumerate(tokens):
        if token.nesting == 1 and token.level >= MAX_NESTING - 1:
            yield None  # the parser skips the content of this container
        if token.type not in ("inline", "html_block") or not token.content or not token.map:
            continue
        line_start, line_end = line_spans[token.map[0]]
        opening_token = tokens[index - 1]
        if token.type == "html_block":
            yield _locate_lines("html", token, text, line_spans)
        elif opening_token.type in ("th_open", "td_open"):
            content = token.content.replace("|", "\\|")
            start = text.find(content, max(line_start, cell_offset), line_end)
            cell_offset = max(cell_offset, start + len(content))
            yield Block("cell", [(start, cell_offset)]) if start >= 0 else None
        elif opening_token.type == "heading_open" and "#" in opening_token.markup:
            start = text.find(token.content, text.index("#", line_start), line_end)
            yield Block("heading", [(start, start + len(token.content))])
        elif "suffix_length" in token.meta:
            end = line_start + len(text[line_start:line_end].rstrip()) - token.meta["suffix_length"]
            yield Block("title", [(end - len(token.content), end)])
        elif block := _locate_lines("paragraph", token, text, line_spans):
            if [following.type for following in tokens[index + 2 : index + 3]] == [
                "definition_open"
            ]:
                yield from (Block("paragraph", [span]) for span in block.spans)  # a term each
            else:
                yield block
        else:
            yield None


def _locate_lines(
    block_type: BlockType, token: Token, text: str, line_spans: list[tuple[int, int]]
) -> Block | None:
    """Locate a block whose content lines are suffixes of the document's lines."""
    assert token.map
    block = Block(block_type, [])
    for line_index, line in enumerate(token.content.removesuffix("\n").split("\n"), token.map[0]):
        line = line.lstrip(" \t")
        start = text.rfind(line, *line_spans[line_index])
        if start < 0:
            return None
        block.spans.append((start, start + len(line)))
    return block


@cache
def _get_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING})
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    parser.enable("table").disable("inline")
    parser.use(footnote_plugin, inline=False, move_to_end=False)
    options: RuleOptionsType = {"alt": ["paragraph", "reference", "blockquote", "list"]}
    parser.block.ruler.before("table", "extension", _parse_extension, options)
    parser.block.ruler.before("list", "definition", _parse_definition, options)
    parser.block.ruler.at(
        "html_block", _parse_html_block, {"alt": ["paragraph", "reference", "blockquote"]}
    )
    return parser


def _get_line(state: StateBlock, line_index: int) -> str:
    start = state.bMarks[line_index] + state.tShift[line_index]
    return state.src[start : state.eMarks[line_index]].rstrip()


def _parse_extension(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """The markdown-it rule for the block syntax of MkDocs, Hugo, Jekyll and Docusaurus.

    The plugins for `!!!` and `:::` know neither tabs nor the position of a title.
    """
    if state.is_code_block(start_line):
        return False
    line = _get_line(state, start_line)

    if match := _INDENTED_CONTAINER.fullmatch(line):
        if not silent:
            _parse_indented_container(state, match, start_line, end_line)
        return True
    if (next_line := _find_verbatim_end(state, line, start_line, end_line)) is not None:
        match = None
    elif match := _SYNTAX_LINE.fullmatch(line) or _TEMPLATE_LINE.fullmatch(line):
        next_line = start_line + 1
        if line.startswith((":::", "///")):
            next_line = _skip_fence_options(state, start_line, end_line)
    else:
        return not silent and _parse_markdown_element_tag(state, line, start_line)
    if not silent:
        state.push("syntax", "", 0).map = [start_line, next_line]
        if match:
            _push_title(state, match, start_line)
        state.line = next_line
    return True


def _parse_definition(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """The markdown-it rule for `: text` in a definition list.

    Unlike the plugin's rule, it accepts any block as the term, as Python-Markdown does.
    """
    marker_offset = state.bMarks[start_line] + state.tShift[start_line]
    match = _DEFINITION_MARKER.match(state.src, marker_offset, state.eMarks[start_line])
    if match is None or start_line == 0 or state.is_code_block(start_line):
        return False
    if silent:
        return True
    outer_indent = state.blkIndent
    line_shift = state.tShift[start_line]
    line_indent = state.sCount[start_line]
    state.blkIndent = line_indent + min(len(match[0].expandtabs(4)), 4)
    state.sCount[start_line] = state.blkIndent
    state.tShift[start_line] += len(match[0])
    state.push("definition_open", "dd", 1)
    state.md.block.tokenize(state, start_line, end_line)
    state.push("definition_close", "dd", -1)
    state.blkIndent = outer_indent
    state.tShift[start_line] = line_shift
    state.sCount[start_line] = line_indent
    return True


def _parse_html_block(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Wrap the rule for HTML blocks, to leave out the lines that Python-Markdown reads as text.

    Such a line has text after a comment, or after a tag with the `markdown` attribute.
    """
    line = _get_line(state, start_line)
    prefix = _MARKDOWN_START_TAG.match(line)
    if not prefix and state.env["has_python_markdown_syntax"]:
        prefix = LEADING_COMMENTS.match(line)
    if prefix and prefix.end() < len(line):
        return False
    return rules_block.html_block(state, start_line, end_line, silent)


def _push_title(state: StateBlock, match: re.Match[str], line_index: int) -> None:
    """Add an inline token for the title in `match`, if it has one."""
    group = match.lastgroup
    if group and group != "fence":
        token = state.push("inline", "", 0)
        token.content = match[group]
        token.map = [line_index, line_index + 1]
        token.meta["suffix_length"] = match.end() - match.end(group)


def _parse_indented_container(
    state: StateBlock, match: re.Match[str], start_line: int, end_line: int
) -> None:
    body_indent = state.sCount[start_line] + 4
    next_line = start_line + 1
    while next_line < end_line and (
        state.isEmpty(next_line) or state.sCount[next_line] >= body_indent
    ):
        next_line += 1

    state.push("container_open", "div", 1).map = [start_line, next_line]
    _push_title(state, match, start_line)
    outer_indent = state.blkIndent
    outer_line_max = state.lineMax
    state.blkIndent = body_indent
    state.lineMax = next_line
    state.md.block.tokenize(state, start_line + 1, next_line)
    state.blkIndent = outer_indent
    state.lineMax = outer_line_max
    state.line = next_line
    state.push("container_close", "div", -1)


def _find_verbatim_end(state: StateBlock, line: str, start_line: int, end_line: int) -> int | None:
    """Return the index of the line after the verbatim block that `line` opens, if any."""
    for opener, closer in _VERBATIM_BLOCKS:
        if not (match := opener.match(line)):
            continue
        offset = state.bMarks[start_line] + state.tShift[start_line] + match.end()
        # Each search is remembered, so that many unclosed openers take linear time.
        searches = state.env.setdefault("closer_searches", {})
        search_offset, closer_offset = searches.get(closer, (0, -1))
        if not search_offset <= offset <= closer_offset:
            closer_match = closer.search(state.src, offset)
            closer_offset = closer_match.start() if closer_match else len(state.src)
            searches[closer] = (offset, closer_offset)
        if closer_offset < state.eMarks[end_line - 1]:
            return bisect_right(state.eMarks, closer_offset, start_line, end_line) + 1
    return None


def _skip_fence_options(state: StateBlock, fence_line: int, end_line: int) -> int:
    """Return the index of the first line after a fence's `:key: value` or YAML options."""
    line_index = fence_line + 1
    while line_index < end_line:
        is_indented = state.sCount[line_index] > state.sCount[fence_line]
        line = _get_line(state, line_index)
        if not (_FENCE_OPTION.match(line) or (is_indented and _INDENTED_OPTION.match(line))):
            break
        line_index += 1
    return line_index


def _parse_markdown_element_tag(state: StateBlock, line: str, line_index: int) -> bool:
    """Make a tag of `<div markdown>` a block of one line, so that Markdown can follow it."""
    if _MARKDOWN_START_TAG.fullmatch(line):
        state.env["has_markdown_elements"] = True
    elif not (state.env.get("has_markdown_elements") and _END_TAG.fullmatch(line)):
        return False
    token = state.push("html_block", "", 0)
    token.content = line
    token.map = [line_index, line_index + 1]
    state.line = line_index + 1
    return True
