"""Splitting a line into the sentences that a corrector's models read, with protected tokens."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tulkur.text.placeholders import find_spans
from tulkur.text.sentences import blank_out_syntax, find_sentence_ranges, find_split_point
from tulkur.text.token_edits import TokenEdit
from tulkur.text.word_tokenizer import TokenSpan, find_token_spans, normalize_quotes

MAX_SENTENCE_TOKENS = 70
MAX_TOKEN_LENGTH = 40  # characters
MASK_TOKEN = "X"  # replaces a protected token, such as a URL or a placeholder


class SentenceInput(NamedTuple):
    """One model input: a sentence, or a part of an over-long one."""

    tokens: list[str]  # without tags and emoji, and with `MASK_TOKEN` for protected tokens
    line_indices: list[int]  # the index of each token among the tokens of the line
    protected_indices: set[int]  # into `tokens`
    starts_mid_sentence: bool
    ends_mid_sentence: bool

    @property
    def editable_words(self) -> list[str]:
        """The tokens that start with a letter and are not protected."""
        return [
            token
            for index, token in enumerate(self.tokens)
            if token[0].isalpha() and index not in self.protected_indices
        ]

    def allows_edit(self, edit: TokenEdit) -> bool:
        """Return false if `edit` spans a tag, changes a protected token or touches a split.

        An edit that writes the mask token is rejected too.
        """
        start, end, new_tokens = edit
        if self.protected_indices and MASK_TOKEN in new_tokens:
            return False
        if end > start and self.line_indices[end - 1] - self.line_indices[start] >= end - start:
            return False
        if self.starts_mid_sentence and start == 0:
            return False
        if self.ends_mid_sentence and end == len(self.tokens):
            return False
        return self.protected_indices.isdisjoint(range(start, end))

    def map_edit_to_line(self, edit: TokenEdit) -> TokenEdit:
        """Return `edit` with indices into the line. An insertion directly follows its neighbor."""
        start, end, tokens = edit
        if end > start:
            return TokenEdit(self.line_indices[start], self.line_indices[end - 1] + 1, tokens)
        index = self.line_indices[start - 1] + 1 if start else self.line_indices[0]
        return TokenEdit(index, index, tokens)


def split_line(
    line: str, language: str, tokenized: bool, is_lossy: Callable[[str], bool]
) -> tuple[list[TokenSpan], list[SentenceInput]]:
    """Return the offsets of all tokens of `line`, and its sentences.

    Args:
        tokenized: The line is one sentence, with whitespace between its tokens.
        is_lossy: Returns whether the model cannot reproduce a token, which is then protected.
    """
    token_spans = find_token_spans(line, tokenized)
    token_starts = [start for start, _ in token_spans]
    visible_text = normalize_quotes(blank_out_syntax(line, find_spans(line)))

    def iter_inputs(
        start: int, end: int, starts_mid_sentence: bool = False, ends_mid_sentence: bool = False
    ) -> Iterator[SentenceInput]:
        """Yield the inputs for the characters `start:end`, halving them until they fit."""
        start_index = bisect_left(token_starts, start)
        end_index = bisect_left(token_starts, end)
        if end_index - start_index > MAX_SENTENCE_TOKENS:
            split_index = bisect_left(token_starts, find_split_point(visible_text, start, end))
            split_offset = token_starts[min(max(split_index, start_index + 1), end_index - 1)]
            is_mid_sentence = visible_text[start:split_offset].rstrip()[-1:] not in ".!?"
            yield from iter_inputs(start, split_offset, starts_mid_sentence, is_mid_sentence)
            yield from iter_inputs(split_offset, end, is_mid_sentence, ends_mid_sentence)
            return
        sentence = SentenceInput([], [], set(), starts_mid_sentence, ends_mid_sentence)
        for line_index in range(start_index, end_index):
            token_start, token_end = token_spans[line_index]
            token = visible_text[token_start:token_end]
            if not token.strip():
                continue  # a tag or an emoji
            is_masked = token != normalize_quotes(line[token_start:token_end])
            if is_masked or len(token) > MAX_TOKEN_LENGTH or is_lossy(token):
                sentence.protected_indices.add(len(sentence.tokens))
                token = MASK_TOKEN
            sentence.tokens.append(token)
            sentence.line_indices.append(line_index)
        if sentence.tokens:
            yield sentence

    ranges = [(0, len(line))] if tokenized else find_sentence_ranges(visible_text, language)
    return token_spans, [sentence for start, end in ranges for sentence in iter_inputs(start, end)]
