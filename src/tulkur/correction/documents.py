"""Correcting the text of a document, which the formats' own parsers tell apart from its syntax."""

import html
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, count, groupby
from typing import Any

from rapidfuzz.distance import Levenshtein

from tulkur.correction.edits import Correction, DocumentCorrection, Edit, apply_edits
from tulkur.correction.settings import CorrectedFormat
from tulkur.formats.document import BINARY_FORMATS, Document
from tulkur.formats.inline_markup import LineTranslation
from tulkur.text.settings import DocumentSettings
from tulkur.text.token_edits import TokenEdit
from tulkur.text.word_tokenizer import find_token_spans, tokenize
from tulkur.utils.replacements import apply_replacements

MAX_HEADING_TOKENS = 12
FIRST_PRIVATE_USE_CODE_POINT = 0xF0000
_MARKUP_CHARACTER = re.compile(r"[<>&*_`\[\]\\|#{}~]")
_CHARACTER_REFERENCE = re.compile(r"&#?\w{1,32};")
_INLINE_TAG = re.compile(r"</?z+\d+/?>")  # as `inline_markup` writes a code


def correct_document(
    content: Any,
    format: CorrectedFormat,
    language: str | None,
    correct_paragraphs: Callable[[Iterable[str]], Iterable[Correction]],
) -> DocumentCorrection:
    """Correct `content`. In a text format, every character outside the edits is preserved."""
    document = Document(content, format, language, None, DocumentSettings())
    paragraphs = list(map(_keep_heading_unpunctuated, correct_paragraphs(document.lines)))
    if format in BINARY_FORMATS:
        texts = [LineTranslation(paragraph.text) for paragraph in paragraphs]
        return DocumentCorrection(document.apply(texts).text, list(map(_remove_tags, paragraphs)))
    edits = list(_locate_edits(document, paragraphs))
    return DocumentCorrection(apply_edits(content, edits), _split_by_line(content, edits))


def _keep_heading_unpunctuated(paragraph: Correction) -> Correction:
    """Drop the full stop that a model appends to a heading, a table cell or a short list item."""
    if not paragraph.edits or len(paragraph.tokens) > MAX_HEADING_TOKENS:
        return paragraph
    *edits, edit = paragraph.edits
    *token_edits, token_edit = paragraph.token_edits
    is_at_end = not _INLINE_TAG.sub("", paragraph.original[edit.end :]).strip()
    if not is_at_end or token_edit.tokens[-1:] != ["."] or "." in edit.original:
        return paragraph
    if len(token_edit.tokens) > 1:
        replacement = edit.replacement.removesuffix(".")
        message = edit.message.replace(edit.replacement.strip(), replacement.strip())
        edits.append(edit._replace(replacement=replacement, message=message))
        token_edits.append(token_edit._replace(tokens=token_edit.tokens[:-1]))
    return paragraph._replace(edits=edits, token_edits=token_edits)


def _locate_edits(document: Document[str], paragraphs: Sequence[Correction]) -> Iterator[Edit]:
    """Yield the edits of `paragraphs` with offsets into the document's source.

    A format rewrites whole paragraphs, and may spell their entities or wrap them differently. So it
    writes the uncorrected text with a marker at each edit, and that is aligned with the source.
    An edit is dropped if the source spells its text differently, or if it would write syntax.
    """
    source = document.text
    used_characters = set(source)
    private_characters = map(chr, count(FIRST_PRIVATE_USE_CODE_POINT))
    marker = next(text for text in private_characters if text not in used_characters)
    edits: list[Edit] = []
    marked_lines = []
    for paragraph in paragraphs:
        insertions = []
        for edit in paragraph.edits:
            insertions.append((edit.start, edit.start, f"{marker}{len(edits)}{marker}"))
            edits.append(edit)
        marked_lines.append(LineTranslation(apply_replacements(paragraph.original, insertions)))
    if not edits:
        return
    pieces = re.split(rf"{marker}(\d+){marker}", document.apply(marked_lines).text)
    texts = pieces[::2]
    blocks = Levenshtein.opcodes("".join(texts), source, score_hint=64).as_matching_blocks()
    block_starts = [block.a for block in blocks]
    previous_end = 0
    for offset, edit_index in zip(accumulate(map(len, texts)), pieces[1::2], strict=False):
        edit = edits[int(edit_index)]
        block_index = bisect_right(block_starts, offset) - 1
        if blocks[block_index].size == 0 and block_index:  # the sentinel at the end
            block_index -= 1
        block = blocks[block_index]
        if not block.a <= offset <= block.a + block.size:
            continue
        start = block.b + offset - block.a
        end = _match_source(source, start, edit.original)
        if end is None or start < previous_end or _MARKUP_CHARACTER.search(edit.replacement):
            continue
        previous_end = end
        yield edit._replace(start=start, end=end, original=source[start:end])


def _match_source(source: str, start: int, text: str) -> int | None:
    """Return the end of `text` at `start`, where it may have character references, or None."""
    end = start
    for character in text:
        reference = _CHARACTER_REFERENCE.match(source, end)
        spelling = reference[0] if reference else source[end : end + 1]
        if html.unescape(spelling) != character:
            return None
        end += len(spelling)
    return end


def _split_by_line(source: str, edits: Sequence[Edit]) -> list[Correction]:
    """Return a correction for each line of `source`, without its line ending."""
    lines = source.removesuffix("\n").split("\n")
    line_starts = [0, *accumulate(len(line) + 1 for line in lines)]
    groups = groupby(edits, lambda edit: bisect_right(line_starts, edit.start) - 1)
    edits_by_line = {
        index: [edit.shift(-line_starts[index]) for edit in group] for index, group in groups
    }
    return [
        _build_correction(line.removesuffix("\r"), edits_by_line.get(index, []))
        for index, line in enumerate(lines)
    ]


def _remove_tags(paragraph: Correction) -> Correction:
    """Return `paragraph` without the tags that stand for its formatting."""
    tags = list(_INLINE_TAG.finditer(paragraph.original))
    tag_ends = [tag.end() for tag in tags]
    removed_lengths = [0, *accumulate(len(tag[0]) for tag in tags)]
    edits = [
        edit.shift(-removed_lengths[bisect_right(tag_ends, edit.start)]) for edit in paragraph.edits
    ]
    correction = _build_correction(_INLINE_TAG.sub("", paragraph.original), edits)
    return correction._replace(has_other_language=paragraph.has_other_language)


def _build_correction(text: str, edits: list[Edit]) -> Correction:
    """Return the correction of `text`, with the token edits that correspond to `edits`."""
    spans = find_token_spans(text)
    token_ends = [end for _, end in spans]
    token_edits = []
    for edit in edits:
        first_index = bisect_right(token_ends, edit.start)
        end_index = first_index
        while end_index < len(spans) and spans[end_index][0] < edit.end:
            end_index += 1
        left_text = text[spans[first_index][0] : edit.start] if end_index > first_index else ""
        right_text = text[edit.end : token_ends[end_index - 1]] if end_index > first_index else ""
        new_tokens = tokenize(left_text + edit.replacement + right_text)
        token_edits.append(TokenEdit(first_index, end_index, new_tokens))
    return Correction(text, edits, [text[start:end] for start, end in spans], token_edits)
