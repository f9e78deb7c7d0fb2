"""Speculative decoding for greedy search, with the source as the draft (Sun et al. 2021)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tulkur.ops.interface import Floats, Ints
from tulkur.search.beam import FIRST_TOKEN_COLUMN, LAST_TOKEN_COLUMN, LENGTH_COLUMN, SENTENCE_COLUMN
from tulkur.utils.jit import jit_function

MAX_DRAFT_LENGTH = 48
MAX_MATCH_LENGTH = 4  # tokens at the end of a hypothesis that are looked up in the source
MAX_SKIPPED_TOKENS = 2
CPU_DRAFT_LENGTH = 14  # for one hypothesis


class DraftPolicy(NamedTuple):
    """Where the drafts of a search start, and how long they are."""

    prompt_ids: Sequence[int] = ()  # they start a source, and are not copied
    is_compute_bound: bool = True  # whether each draft token costs time, as on a CPU

    def strip_prompt(self, source: Sequence[int]) -> Sequence[int]:
        """Return `source` without `prompt_ids`, if it starts with them."""
        length = len(self.prompt_ids)
        return source[length:] if list(source[:length]) == list(self.prompt_ids) else source

    def get_max_length(self, hypothesis_count: int) -> int:
        """Return the draft length that balances the cost of a step against rejected tokens.

        The hypotheses share a step's fixed cost, so the best length falls with their square root.
        """
        if not self.is_compute_bound:
            return MAX_DRAFT_LENGTH
        return math.ceil(CPU_DRAFT_LENGTH / math.sqrt(hypothesis_count))


@jit_function
def propose_drafts(
    hypotheses: Ints, length_limits: Ints, source_ids: Ints, source_offsets: Ints, max_length: int
) -> tuple[Ints, Ints]:
    """Return each hypothesis's last token and draft, packed [tokens], and their counts [rows].

    The draft is the source's continuation after its best match with the end of the hypothesis.
    If the last tokens are not in the source, they are treated as substitutions: the lookup skips
    them, and the draft skips as many source tokens.
    """
    tokens = np.empty(len(hypotheses) * (max_length + 1), np.int32)
    counts = np.empty(len(hypotheses), np.int32)
    token_count = 0
    for row in range(len(hypotheses)):
        sentence = hypotheses[row, SENTENCE_COLUMN]
        length = hypotheses[row, LENGTH_COLUMN]
        source = source_ids[source_offsets[sentence] : source_offsets[sentence + 1] - 1]  # no EOS
        draft_start = 0 if length == 0 else len(source)
        best_match_score = 0.0
        for skipped_count in range(min(MAX_SKIPPED_TOKENS + 1, length)):
            last_column = FIRST_TOKEN_COLUMN + length - 1 - skipped_count
            for match_end in range(1, len(source) + 1):
                match_length = 0
                while (
                    match_length < min(MAX_MATCH_LENGTH, match_end, length - skipped_count)
                    and source[match_end - 1 - match_length]
                    == hypotheses[row, last_column - match_length]
                ):
                    match_length += 1
                # Among matches of equal length, prefer the one nearest the current position.
                match_score = match_length + 1 / (2 + abs(match_end - length))
                if match_length and match_score > best_match_score:
                    draft_start = min(match_end + skipped_count, len(source))
                    best_match_score = match_score
            if best_match_score:
                break
        remaining_length = length_limits[sentence] - length - 1
        draft_length = max(0, min(len(source) - draft_start, max_length, remaining_length))
        tokens[token_count] = hypotheses[row, LAST_TOKEN_COLUMN]
        for offset in range(draft_length):
            tokens[token_count + 1 + offset] = source[draft_start + offset]
        counts[row] = draft_length + 1
        token_count += draft_length + 1
    return tokens[:token_count], counts


@jit_function
def verify_drafts(
    hypotheses: Ints,
    cumulative_log_probs: np.ndarray,
    tokens: Ints,
    counts: Ints,
    ids: Ints,
    scores: Floats,
) -> tuple[Ints, Ints]:
    """Extend each hypothesis in place by the prefix of its draft that greedy search would choose.

    `tokens` and `counts` come from `propose_drafts`. `ids` and `scores` [tokens, k] are the model's
    best candidates after each of those tokens.

    Returns:
        The index [rows] in `tokens` of each hypothesis's last accepted token, and the number
        [rows] of its rejected tokens.
    """
    last_indices = np.empty(len(hypotheses), np.int32)
    rejected_counts = np.empty(len(hypotheses), np.int32)
    start = 0
    for row in range(len(hypotheses)):
        index = start
        stop = start + counts[row]
        while index + 1 < stop and ids[index, 0] == tokens[index + 1]:
            token = tokens[index + 1]
            hypotheses[row, FIRST_TOKEN_COLUMN + hypotheses[row, LENGTH_COLUMN]] = token
            hypotheses[row, LAST_TOKEN_COLUMN] = token
            hypotheses[row, LENGTH_COLUMN] += 1
            cumulative_log_probs[row] += scores[index, 0]
            index += 1
        last_indices[row] = index
        rejected_counts[row] = stop - 1 - index
        start = stop
    return last_indices, rejected_counts
