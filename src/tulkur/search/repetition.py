"""Detects degenerate repetition: a hypothesis that repeats an n-gram more than its source does."""

import math

import numpy as np

from tulkur.ops.interface import Ints
from tulkur.utils.jit import jit_helper
from tulkur.utils.machine_code import native_function

MAX_PERIOD = 48  # tokens of the repeated n-gram
MIN_COPIES = 3
MIN_REPEATED_TOKENS = 10  # models recover from shorter repetitions
MIN_COPIES_WITHOUT_LETTERS = 16  # "one million" has six consecutive zeros
UNLIMITED_REPEATS = 1 << 20
SCORE_PENALTY = 100.0  # ranks a truncated hypothesis below any that has no repetition


def count_allowed_repeats(source_ids: Ints, source_offsets: Ints) -> Ints:
    """Return the extra copies [sentences] that the repetitions in each packed source permit."""
    allowed_counts = np.zeros(len(source_offsets) - 1, np.int32)
    _fill_allowed_repeats(source_ids, source_offsets, allowed_counts)
    return allowed_counts


@native_function
def _fill_allowed_repeats(source_ids: Ints, source_offsets: Ints, allowed_counts: Ints) -> None:
    for sentence in range(len(allowed_counts)):
        source = source_ids[source_offsets[sentence] : source_offsets[sentence + 1]]
        max_copies = 1
        for period in range(1, min(MAX_PERIOD, len(source) // 2) + 1):
            run_length = 0
            for position in range(period, len(source)):
                run_length = run_length + 1 if source[position] == source[position - period] else 0
                if run_length >= max_copies * period:
                    max_copies += 1
        allowed_counts[sentence] = 2 * max_copies if max_copies > 2 else max_copies - 1


@jit_helper
def find_repetition_start(tokens: Ints, allowed_repeat_count: int, has_letters: np.ndarray) -> int:
    """If `tokens` end in too many copies of an n-gram, return the index of the second copy.

    Returns 0 otherwise. `has_letters` is bool [vocab_size].
    """
    last = len(tokens) - 1
    for period in range(1, min(MAX_PERIOD, len(tokens) // MIN_COPIES) + 1):
        run_length = 0  # trailing tokens that equal the token one period earlier
        while (
            run_length + period <= last
            and tokens[last - run_length] == tokens[last - run_length - period]
        ):
            run_length += 1
        if run_length >= (MIN_COPIES - 1) * period:
            min_copies = MIN_COPIES_WITHOUT_LETTERS
            for distance in range(period):
                if has_letters[tokens[last - distance]]:
                    min_copies = max(MIN_COPIES, math.ceil(MIN_REPEATED_TOKENS / period))
            if run_length >= (min_copies + allowed_repeat_count - 1) * period:
                return len(tokens) - run_length
    return 0
