"""CommonMark, with the extensions of GitHub, MkDocs, Hugo and Jekyll."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

from tulkur.formats import html as html_format
from tulkur.formats.html_attributes import rewrite_start_tag
from tulkur.formats.html_tokens import VOID_ELEMENTS, Element, Token
from tulkur.formats.inline_markup import DocumentContext, InlineCode, Part
from tulkur.formats.inline_segments import find_segments, has_letters, make_boundary
from tulkur.formats.markdown_blocks import (
    Block,
    Environment,
    find_body_offset,
    locate_blocks,
    parse_blocks,
)
from tulkur.formats.markdown_inline import (
    CALLOUT_LABEL,
    InlineContent,
    has_callout_title,
    parse_html_tag,
    parse_inline,
)
from tulkur.formats.markdown_writer import write_inline
from tulkur.utils.replacements import apply_replacements

_SYNTAX_IN_HTML = re.compile(
    r"(?<!`)`++[^`]++`++|!?\[|\](?:\([^()]*+\)|\[[^\[\]]*+\])?|\*++|\b_++|(?<!_)_++\b|:[\w-]++:"
    r"|^(?:[-+]|\d++\.|#++) |\|",
    re.MULTILINE,
)
_TEXT_BLOCK_STAND_IN = "<hr>"
_BLOCK_SEPARATOR = "</>"  # ends a text token, and adds nothing to the tree


def rewrite(text: str, context: DocumentContext) -> str:
    """Return `text` with its prose translated and its structure unchanged."""
    body_offset = find_body_offset(text)
    body = text[body_offset:]
    environment: Environment = {"references": {}}
    located_blocks = list(locate_blocks(body, parse_blocks(body, environment)))
    blocks = [block for block in located_blocks if block]
    context.statistics.skipped += len(located_blocks) - len(blocks)

    # An HTML element can span many blocks, so all HTML blocks are parsed as one page.
    page_pieces = [
        block.get_content(body) if block.type == "html" else _TEXT_BLOCK_STAND_IN
        for block in blocks
    ]
    page = _BLOCK_SEPARATOR.join(page_pieces)
    replacements = []
    for block, (page_range, tokens) in zip(
        blocks, _split_page(page, page_pieces, context), strict=True
    ):
        content = block.get_content(body)
        if block.type == "html":
            translation = _translate_html(page, page_range, tokens, context)
        elif tokens and (element := tokens[0].element) and element.has_translatable_text:
            translation = _translate_inline(content, block, environment, context)
        else:
            translation = content
            if has_letters(content):
                context.statistics.skipped += 1
        if translation != content:
            translation = _restore_line_prefixes(translation, block, body)
            replacements.append((block.spans[0][0], block.spans[-1][1], translation))
    return text[:body_offset] + apply_replacements(body, replacements)


def _split_page(
    page: str, pieces: list[str], context: DocumentContext
) -> Iterator[tuple[range, list[Token]]]:
    """Yield the range of each of `pieces` in `page`, and the tokens inside it."""
    tokens = html_format.find_tokens(page, context)
    token_starts = [token.start for token in tokens]
    start = 0
    for piece in pieces:
        end = start + len(piece)
        candidates = tokens[bisect_left(token_starts, start) : bisect_left(token_starts, end)]
        yield range(start, end), [token for token in candidates if token.end <= end]
        start = end + len(_BLOCK_SEPARATOR)


def _translate_html(
    page: str, page_range: range, tokens: list[Token], context: DocumentContext
) -> str:
    """Return the translation of the HTML block at `page_range`."""
    content = page[page_range.start : page_range.stop]
    if not tokens:
        return content
    # Python-Markdown parses the text of some HTML blocks as Markdown.
    references = {ord(char): f"&#{ord(char)};" for char in "\\`*_[]{|\xa0" if char not in content}

    def escape_text(translation: str) -> str:
        escaped = html_format.escape_html(translation).translate(references)
        return re.sub(r":(?=[\w+-]++:)", "&#58;", escaped)

    tokens = [piece for token in tokens for piece in _split_markdown_syntax(page, token)]
    # The first tag decides the type of the block, so it keeps its position and its line.
    is_inline_start = tokens[0].element and tokens[0].element.name not in html_format.BLOCK_ELEMENTS
    groups = [tokens[:1], tokens[1:]] if is_inline_start else [tokens]
    translation = "".join(
        html_format.rewrite_tokens(page, group, context, escape_text) for group in groups
    )
    return (
        page[page_range.start : tokens[0].start]
        + translation
        + page[tokens[-1].end : page_range.stop]
    )


def _split_markdown_syntax(page: str, token: Token) -> Iterator[Token]:
    """Split an HTML text token, so that any Markdown syntax in it keeps its position."""
    start = token.start
    if token.type == "text":
        for match in _SYNTAX_IN_HTML.finditer(page, token.start, token.end):
            yield Token("text", start, match.start(), token.element)
            yield Token("ignored", *match.span())
            start = match.end()
    yield Token(token.type, start, token.end, token.element)


def _translate_inline(
    content: str, block: Block, environment: Environment, context: DocumentContext
) -> str:
    """Return the translation of a block's `content`, or `content` if none keeps its structure."""
    source = parse_inline(content, environment)
    # Python-Markdown lets a code span contain the `|` that ends a cell here.
    has_split_code_span = block.type == "cell" and "`" in source.literal_characters
    if has_split_code_span or "".join(source.raws) != content:
        context.statistics.skipped += 1
        return content
    if CALLOUT_LABEL.match(content):
        context.statistics.skipped += 1

    with context.open_unit() as unit:
        parts, grouped_parts = _group_untranslatable_parts(source, context)
        if has_callout_title(parts):
            # The closing code, which then has no partner, becomes a boundary too.
            title_start = make_boundary(source.raws[1])
            grouped_parts[title_start] = [parts[1]]
            parts[1] = title_start
        translated_parts: list[Part] = []
        offset = 0
        for segment in find_segments(parts):
            translation = context.translate_parts(parts[segment])
            translated_parts += parts[offset : segment.start]
            translated_parts += parts[segment] if translation is None else translation
            offset = segment.stop
        translated_parts += parts[offset:]
        translated_parts = [
            member for part in translated_parts for member in grouped_parts.get(part, [part])
        ]
        if translated_parts == source.parts:
            return content
        result = write_inline(translated_parts, source, block.type, environment)
        if result is None:
            unit.flags.append("syntax")
        return content if result is None else result


def _group_untranslatable_parts(
    source: InlineContent, context: DocumentContext
) -> tuple[list[Part], dict[Part, list[Part]]]:
    """Make one code of each HTML element that is code or is marked `translate="no"`.

    Returns:
        The parts to translate, and the parts that each new code stands for.
    """
    parts: list[Part] = []
    grouped_parts: dict[Part, list[Part]] = {}
    group: list[Part] = []
    group_raws: list[str] = []
    group_element = None
    for (part, element), raw in zip(_resolve_elements(source, context), source.raws, strict=True):
        is_translatable = element is None or element.has_translatable_text
        is_group_end = False
        if not is_translatable:
            is_tag = isinstance(part, InlineCode) and part.raw.startswith("<")
            if not group:
                group_element = element if is_tag and not raw.startswith("</") else None
            group.append(part)
            group_raws.append(part.raw if is_tag and isinstance(part, InlineCode) else raw)
            if group_element and element is group_element:
                is_group_end = raw.lower().rstrip("> \n") == f"</{group_element.name}"
        if group and (is_group_end or is_translatable):
            # Only a complete element can move within its sentence.
            group_raw = "".join(group_raws)
            code = InlineCode(group_raw, "word") if is_group_end else make_boundary(group_raw)
            grouped_parts[code] = group
            parts.append(code)
            group = []
            group_raws = []
        if is_translatable:
            parts.append(part)
    if group:
        parts.append(make_boundary("".join(group_raws)))
        grouped_parts[parts[-1]] = group
    return parts, grouped_parts


def _resolve_elements(
    source: InlineContent, context: DocumentContext
) -> Iterator[tuple[Part, Element | None]]:
    """Yield each part with its innermost HTML element, and translate the attributes of tags."""
    open_elements: list[Element] = []
    for part in source.parts:
        parent = open_elements[-1] if open_elements else None
        if isinstance(part, str) or (element := parse_html_tag(part.raw, parent)) is None:
            yield part, parent
        elif part.raw.startswith("</"):
            if parent and parent.name == element.name:
                open_elements.pop()
            yield part, parent
        else:
            if element.is_excluded and not (parent and parent.is_excluded):
                context.statistics.skipped += 1
            has_content = element.name not in VOID_ELEMENTS and not part.raw.endswith("/>")
            if has_content:
                open_elements.append(element)
            part = part._replace(raw=rewrite_start_tag(part.raw, element, context))
            yield part, element if has_content else parent


def _restore_line_prefixes(content: str, block: Block, text: str) -> str:
    """Replace each LF of `content` by the line end and container markers that `text` has."""
    separators = [text[end:start] for (_, end), (start, _) in pairwise(block.spans)]
    separators.reverse()
    return re.sub("\n", lambda _: separators.pop() if separators else " ", content)
