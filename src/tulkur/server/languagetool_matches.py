"""Converts a corrector's edits to LanguageTool matches, whose offsets count UTF-16 code units."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from typing_extensions import TypedDict

from tulkur.correction.edits import Edit, EditType
from tulkur.text.languages import Language
from tulkur.text.sentences import find_sentence_ranges

CONTEXT_LENGTH = 40  # characters on each side of a match
MAX_SENTENCE_CONTEXT_LENGTH = 500
RULE_DESCRIPTION = "An edit that the model proposes"
RULE_MESSAGES = {
    "TULKUR_REPLACE": "Replace with “{new}”.",
    "TULKUR_INSERT": "Insert “{new}”.",
    "TULKUR_DELETE": "Remove “{old}”.",
}


class Category(NamedTuple):
    """One of LanguageTool's categories, with the issue type by which clients color a match."""

    id: str
    name: str
    issue_type: str


GRAMMAR_CATEGORY = Category("GRAMMAR", "Grammar", "grammar")
CATEGORIES_BY_EDIT_TYPE: dict[EditType, Category] = {
    "spelling": Category("TYPOS", "Possible Typo", "misspelling"),
    "punctuation": Category("PUNCTUATION", "Punctuation", "typographical"),
    "case": Category("CASING", "Capitalization", "typographical"),
}
"""The other types have `GRAMMAR_CATEGORY`."""
CATEGORIES = (GRAMMAR_CATEGORY, *CATEGORIES_BY_EDIT_TYPE.values())


class AnnotationPart(TypedDict, total=False):
    """A run of text or of markup, in LanguageTool's annotated text format."""

    text: str
    markup: str
    interpretAs: str


class Underline(NamedTuple):
    """An edit, widened so that it covers at least one character."""

    edit: Edit
    start: int
    end: int
    replacement: str


def get_plain_text(parts: Sequence[AnnotationPart]) -> str:
    """Return the text that the corrector reads."""
    return "".join(part.get("text", part.get("interpretAs", "")) for part in parts)


def build_matches(
    parts: Sequence[AnnotationPart], edits: Sequence[Edit], language: Language
) -> list[dict[str, Any]]:
    """Return a match for each edit, except those whose replacement would delete markup."""
    if not edits:
        return []
    text = get_plain_text(parts)
    offsets = _compute_offsets(parts)
    sentences = find_sentence_ranges(text, language.base)
    matches = []
    for edit, start, end, replacement in _widen_insertions(text, edits):
        match_offsets = offsets[start:end]
        if not match_offsets or None in match_offsets:
            continue
        offset = match_offsets[0] or 0
        if match_offsets[-1] != offset + _count_utf16_units(text[start : end - 1]):
            continue  # markup lies between two of its characters
        length = _count_utf16_units(text[start:end])
        rule_id = _get_rule_id(edit)
        category = CATEGORIES_BY_EDIT_TYPE.get(edit.type, GRAMMAR_CATEGORY)
        message = edit.message or RULE_MESSAGES[rule_id].format(
            old=edit.original.strip(), new=edit.replacement.strip()
        )
        left_context = text[max(0, start - CONTEXT_LENGTH) : start]
        sentence_index = max(0, bisect_right(sentences, (start, len(text))) - 1)
        sentence_start, sentence_end = sentences[sentence_index]
        sentence_start = max(sentence_start, start - MAX_SENTENCE_CONTEXT_LENGTH)
        sentence_end = min(sentence_end, end + MAX_SENTENCE_CONTEXT_LENGTH)
        matches.append(
            {
                "message": message,
                "shortMessage": edit.type,
                "replacements": [{"value": replacement, "confidence": edit.confidence}],
                "offset": offset,
                "length": length,
                "context": {
                    "text": (left_context + text[start : end + CONTEXT_LENGTH]).replace("\n", " "),
                    "offset": _count_utf16_units(left_context),
                    "length": length,
                },
                "sentence": text[sentence_start:sentence_end],
                "type": {"typeName": "Other"},
                "rule": {
                    "id": rule_id,
                    "description": RULE_DESCRIPTION,
                    "issueType": category.issue_type,
                    "category": {"id": category.id, "name": category.name},
                },
                "ignoreForIncompleteSentence": True,
                "contextForSureMatch": -1,
            }
        )
    return matches


def _count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _get_rule_id(edit: Edit) -> str:
    if not edit.original.strip():
        return "TULKUR_INSERT"
    return "TULKUR_REPLACE" if edit.replacement.strip() else "TULKUR_DELETE"


def _compute_offsets(parts: Sequence[AnnotationPart]) -> list[int | None]:
    """Return each plain-text character's offset in the text with markup; None for `interpretAs`."""
    offsets: list[int | None] = []
    offset = 0
    for part in parts:
        for character in part.get("text", ""):
            offsets.append(offset)
            offset += 2 if character > "\uffff" else 1
        offsets += [None] * len(part.get("interpretAs", ""))
        offset += _count_utf16_units(part.get("markup", ""))
    return offsets


def _widen_insertions(text: str, edits: Sequence[Edit]) -> Iterator[Underline]:
    """Extend each insertion over an adjacent word, since a client cannot underline nothing."""
    # An insertion that follows needs one character left over for itself.
    limits = [edit.start if edit.original else edit.start - 1 for edit in edits[1:]]
    previous_end = 0
    for edit, limit in zip(edits, [*limits, len(text)], strict=True):
        start = edit.start
        end = edit.end
        if start == end:
            while start > previous_end and text[start - 1].isalnum():
                start -= 1
        if start == end:
            while end < limit and not text[end].isspace():
                end += 1
        if start == end and start > previous_end:
            start -= 1
        replacement = text[start : edit.start] + edit.replacement + text[edit.end : end]
        yield Underline(edit, start, end, replacement)
        previous_end = end
