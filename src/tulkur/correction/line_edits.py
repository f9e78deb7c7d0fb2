"""Assigning the edits of a wrapped paragraph to its lines."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from tulkur.correction.candidates import ScoredEdit
from tulkur.text.word_tokenizer import TokenSpan

_BROKEN_WORD = re.compile(r"\w-")  # at the end of a line


class LineEdits(NamedTuple):
    """One line of a paragraph. The spans and the edits are relative to the line."""

    text: str
    token_indices: range  # among the paragraph's tokens
    token_spans: list[TokenSpan]
    edits: list[ScoredEdit]


def split_edits_by_line(
    lines: Sequence[str], token_spans: Sequence[TokenSpan], edits: Iterable[ScoredEdit]
) -> Iterator[LineEdits]:
    """Yield each line's part of `token_spans` and `edits`, which refer to the joined `lines`.

    An edit is dropped if it spans a line break, or touches a word that is hyphenated at one.
    """
    pending_edits = deque(edits)
    token_starts = [start for start, _ in token_spans]
    line_starts = [0, *accumulate(len(line) + 1 for line in lines)]
    first_tokens = [bisect_left(token_starts, start) for start in line_starts]
    broken_word_indices = {
        index
        for line, end_token in zip(lines[:-1], first_tokens[1:], strict=False)
        if _BROKEN_WORD.fullmatch(line.rstrip()[-2:])
        for index in range(end_token - 2, end_token + 1)
    }
    for line, line_start, (first_token, end_token) in zip(
        lines, line_starts, pairwise(first_tokens), strict=False
    ):
        line_spans = [
            (start - line_start, min(end - line_start, len(line)))
            for start, end in token_spans[first_token:end_token]
        ]
        line_edits = []
        while pending_edits and pending_edits[0].edit.end <= end_token:
            scored = pending_edits.popleft()
            edit = scored.edit
            touched_indices = range(edit.start, max(edit.end, edit.start + 1))
            if edit.start >= first_token and broken_word_indices.isdisjoint(touched_indices):
                line_edits.append(scored._replace(edit=edit.shift(-first_token)))
        yield LineEdits(line, range(first_token, end_token), line_spans, line_edits)
