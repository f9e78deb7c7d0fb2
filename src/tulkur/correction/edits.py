"""Character edits of raw text, and their conversion from token edits."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tulkur.text.token_edits import TokenEdit
from tulkur.text.word_tokenizer import TokenSpan, is_joined, normalize_quotes
from tulkur.utils.replacements import apply_replacements

EditType = Literal[
    "spelling",
    "punctuation",
    "case",
    "word form",
    "missing word",
    "unnecessary word",
    "word order",
    "word choice",
]


class Edit(NamedTuple):
    """Replaces `original`, the characters at offsets `start:end`, by `replacement`."""

    start: int
    end: int
    original: str
    replacement: str
    confidence: float  # from 0 to 1
    type: EditType = "word choice"
    message: str = ""
    errant_type: str | None = None  # for English, if ERRANT is installed

    def shift(self, offset: int) -> Edit:
        """Return the edit with `offset` added to its start and end."""
        return self._replace(start=self.start + offset, end=self.end + offset)


class Correction(NamedTuple):
    """A text and its edits."""

    original: str
    edits: list[Edit]  # in order, and not overlapping
    tokens: list[str]  # of `original`
    token_edits: list[TokenEdit]  # the same edits, with indices into `tokens`
    has_other_language: bool = False  # whether a sentence was skipped for its language

    @property
    def text(self) -> str:
        """The corrected text."""
        return apply_edits(self.original, self.edits)


class DocumentCorrection(NamedTuple):
    """A corrected document."""

    content: Any  # bytes for DOCX and PPTX, and otherwise text
    corrections: list[Correction]
    """One for each line of a text format, or for each distinct paragraph of a binary one."""


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Return `text` after `edits`, which must be in order and must not overlap."""
    return apply_replacements(text, ((edit.start, edit.end, edit.replacement) for edit in edits))


def convert_to_character_edits(
    text: str,
    token_spans: Sequence[TokenSpan],
    token_edits: Iterable[tuple[TokenEdit, float]],
    tokenized: bool,
) -> Iterator[tuple[TokenEdit, Edit]]:
    """Yield each token edit with the equivalent edit of `text`.

    If two edits change the same whitespace, the second is dropped. If `text` has a curly
    apostrophe, so do the replacements.

    Args:
        token_spans: The offsets of the tokens in `text`.
        token_edits: Pairs of an edit and its confidence, in order.
        tokenized: Whether whitespace must separate all tokens of the result.
    """
    detokenizer = _EditDetokenizer(normalize_quotes(text), token_spans, tokenized)
    has_curly_apostrophes = "’" in text
    offset = 0
    quote_count = 0  # the double quotes in the edited text before `offset`
    for token_edit, confidence in token_edits:
        if token_edit.start:
            _, previous_token_end = token_spans[token_edit.start - 1]
            quote_count += detokenizer.text.count('"', offset, previous_token_end)
            offset = max(offset, previous_token_end)
        start, end, replacement = detokenizer.detokenize_edit(token_edit, quote_count)
        if start < offset:
            continue
        quote_count += replacement.count('"')
        offset = end
        if has_curly_apostrophes:
            replacement = replacement.replace("'", "’")
        yield token_edit, Edit(start, end, text[start:end], replacement, confidence)


class _EditDetokenizer:
    """Chooses the whitespace in and around edits. `text` has straight quotes.

    Whitespace changes only where the new tokens require it, or where the old ones are deleted.
    """

    def __init__(self, text: str, token_spans: Sequence[TokenSpan], tokenized: bool) -> None:
        self.text = text
        self.token_spans = token_spans
        self.tokenized = tokenized

    def detokenize_edit(self, edit: TokenEdit, quote_count: int) -> tuple[int, int, str]:
        """Return the start offset, the end offset and the replacement text of `edit`.

        `quote_count` is the number of double quotes before the edit, whose parity distinguishes
        an opening quote from a closing one.
        """
        token_count = len(self.token_spans)
        # The range includes the whitespace on both sides, until it is trimmed below.
        start = self._get_end(edit.start - 1) if edit.start else self._get_start(0)
        end = self._get_start(edit.end) if edit.end < token_count else self._get_end(-1)
        replacement = self._join_tokens(edit, quote_count)
        original = self.text[start:end]
        prefix_length = _count_shared_whitespace(original, replacement)
        original = original[prefix_length:]
        replacement = replacement[prefix_length:]
        suffix_length = _count_shared_whitespace(original[::-1], replacement[::-1])
        replacement = replacement[: len(replacement) - suffix_length]
        return start + prefix_length, end - suffix_length, replacement

    def _join_tokens(self, edit: TokenEdit, quote_count: int) -> str:
        """Return the new text between the token before `edit` and the token after it."""
        start, end, new_tokens = edit
        result = ""
        previous_token = self._get_token(start - 1) if start else None
        for index, token in enumerate(new_tokens):
            if previous_token is not None:
                result += self._choose_separator(
                    previous_token,
                    token,
                    boundary_index=start if index == 0 and end > start else None,
                    original_separator=self._get_separator(start) if index == 0 else "",
                    quote_count=quote_count + result.count('"'),
                )
            result += token
            previous_token = token
        if previous_token is not None and end < len(self.token_spans):
            separator = self._get_separator(end)
            if not new_tokens:
                separator = self._get_separator(start) or separator
            result += self._choose_separator(
                previous_token,
                self._get_token(end),
                boundary_index=end if new_tokens else None,
                original_separator=separator,
                quote_count=quote_count + result.count('"'),
            )
        return result

    def _choose_separator(
        self,
        left_token: str,
        right_token: str,
        boundary_index: int | None,
        original_separator: str,
        quote_count: int,
    ) -> str:
        """Return the whitespace to put between two tokens.

        `boundary_index` is the index of the original token that followed this boundary, if the
        boundary existed. It keeps `original_separator` if the same spacing rule applies to it.
        """
        if self.tokenized:
            return original_separator or " "
        has_quote = '"' in (left_token, right_token)
        if has_quote and quote_count % 2 == 1:
            return ""
        needs_no_space = is_joined(left_token, right_token)
        would_merge_words = (
            not original_separator
            and not needs_no_space
            and left_token[-1].isalnum()
            and right_token[0].isalnum()
        )
        if boundary_index and not has_quote and not would_merge_words:
            old_left_token = self._get_token(boundary_index - 1)
            if is_joined(old_left_token, self._get_token(boundary_index)) == needs_no_space:
                return original_separator
        return "" if needs_no_space else original_separator or " "

    def _get_start(self, index: int) -> int:
        start, _ = self.token_spans[index]
        return start

    def _get_end(self, index: int) -> int:
        _, end = self.token_spans[index]
        return end

    def _get_token(self, index: int) -> str:
        start, end = self.token_spans[index]
        return self.text[start:end]

    def _get_separator(self, index: int) -> str:
        """Return the text between the tokens `index - 1` and `index`, if both exist."""
        if not 0 < index < len(self.token_spans):
            return ""
        return self.text[self._get_end(index - 1) : self._get_start(index)]


def _count_shared_whitespace(first: str, second: str) -> int:
    """Return the length of the longest run of whitespace that starts both texts."""
    for index, (first_character, second_character) in enumerate(zip(first, second, strict=False)):
        if first_character != second_character or not first_character.isspace():
            return index
    return min(len(first), len(second))
