"""The beam step as Triton kernels: the device form of `BeamState.advance` and of `repetition`.

A sentence owns `beam_size * length_limit` KV cache slots, from its FIRST_SLOT on. The tokens of its
hypotheses are in `token_history`, and their slots in `slot_history`, from offset `2 * FIRST_SLOT`
on. Both are double-buffered: a step reads one half and writes the other.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from tulkur.search import beam, repetition

# Columns of `sentence_states`.
ACTIVE_COUNT = constexpr(0)  # active hypotheses; 0 once the sentence is finished
LENGTH = constexpr(1)  # tokens generated so far
REMAINING_BEAM_SIZE = constexpr(2)
LENGTH_LIMIT = constexpr(3)
ALLOWED_REPEATS = constexpr(4)
FIRST_SLOT = constexpr(5)
STATE_COLUMN_COUNT = constexpr(6)

# A kernel can read only the globals that are constexpr.
SCORE_FIELD = constexpr(beam.SCORE_FIELD)
LOG_PROB_FIELD = constexpr(beam.LOG_PROB_FIELD)
LENGTH_FIELD = constexpr(beam.LENGTH_FIELD)
LOOPED_FIELD = constexpr(beam.LOOPED_FIELD)
FINISHED_FIELD_COUNT = constexpr(beam.FINISHED_FIELD_COUNT)
MAX_PERIOD = constexpr(repetition.MAX_PERIOD)
MIN_COPIES = constexpr(repetition.MIN_COPIES)
MIN_REPEATED_TOKENS = constexpr(repetition.MIN_REPEATED_TOKENS)
MIN_COPIES_WITHOUT_LETTERS = constexpr(repetition.MIN_COPIES_WITHOUT_LETTERS)
SCORE_PENALTY = constexpr(repetition.SCORE_PENALTY)

PERIOD_BLOCK_SIZE = constexpr(triton.next_power_of_2(repetition.MAX_PERIOD))
COPY_BLOCK_SIZE = constexpr(64)


@triton.jit
def _get_history_offset(state: tensor, length: tensor, row: tensor, beam_size: constexpr) -> tensor:
    """Return the offset in both histories of hypothesis `row`, while it has `length` tokens."""
    return 2 * tl.load(state + FIRST_SLOT) + (length % 2 * beam_size + row) * tl.load(
        state + LENGTH_LIMIT
    )


@triton.jit(do_not_specialize=["positions", "decoder_start_token_id", "spare_slot"])
def prepare_decoder_inputs(
    sentence_indices: tensor,  # [programs]: the sentences of this step
    sentence_states: tensor,  # [sentences, STATE_COLUMN_COUNT]
    token_history: tensor,
    slot_history: tensor,
    input_ids: tensor,  # this and the next four are outputs [programs, beam_size]
    positions: tensor,
    new_slots: tensor,
    key_starts: tensor,
    key_counts: tensor,
    decoder_start_token_id: int,
    spare_slot: int,
    beam_size: constexpr,
    block_size: constexpr,  # a power of two, at least `beam_size`
) -> None:
    """Write one sentence's input tokens and attention metadata. An inactive row gets no keys."""
    state = sentence_states + tl.load(sentence_indices + tl.program_id(0)) * STATE_COLUMN_COUNT
    row = tl.arange(0, block_size)
    length = tl.load(state + LENGTH)
    is_active = row < tl.load(state + ACTIVE_COUNT)
    history_offset = _get_history_offset(state, length, row, beam_size)
    slot = tl.load(state + FIRST_SLOT) + length * beam_size + row
    last_token = tl.load(
        token_history + history_offset + length - 1,
        is_active & (row * 0 < length),
        decoder_start_token_id,
    )
    tl.store(slot_history + history_offset + length, slot, is_active)
    output_index = tl.program_id(0) * beam_size + row
    is_valid = row < beam_size
    tl.store(input_ids + output_index, last_token, is_valid)
    tl.store(positions + output_index, tl.where(is_active, length, 0), is_valid)
    tl.store(new_slots + output_index, tl.where(is_active, slot, spare_slot), is_valid)
    tl.store(key_starts + output_index, history_offset, is_valid)
    tl.store(key_counts + output_index, tl.where(is_active, length + 1, 0), is_valid)


@triton.jit
def _find_repetition_start(
    prefix: tensor, token: tensor, length: tensor, allowed_repeats: tensor, has_letters: tensor
) -> tensor:
    """`repetition.find_repetition_start` for `length - 1` tokens at `prefix`, and then `token`.

    Each lane tests one period.
    """
    period = 1 + tl.arange(0, PERIOD_BLOCK_SIZE)
    last = length - 1
    is_matching = ((period <= MAX_PERIOD) & (period <= length // MIN_COPIES)).to(tl.int32)
    run_length = tl.zeros([PERIOD_BLOCK_SIZE], tl.int32)
    distance = last * 0
    later_token = token
    while tl.max(is_matching) > 0:
        earlier_token = tl.load(prefix + last - distance - period, distance + period <= last, -1)
        is_matching = tl.where(earlier_token == later_token, is_matching, 0)
        run_length = run_length + is_matching
        distance = distance + 1
        later_token = tl.load(prefix + last - distance, distance <= last, -2)
    recent_token = tl.load(prefix + length - period, (period > 1) & (period <= length), token)
    letter_distance = tl.min(
        tl.where(tl.load(has_letters + recent_token), period, PERIOD_BLOCK_SIZE + 1)
    )
    min_copies = tl.where(
        letter_distance <= period,
        tl.maximum(MIN_COPIES, (MIN_REPEATED_TOKENS + period - 1) // period),
        MIN_COPIES_WITHOUT_LETTERS,
    )
    is_repetition = run_length >= (min_copies + allowed_repeats - 1) * period
    shortest_period = tl.min(tl.where(is_repetition, period, PERIOD_BLOCK_SIZE + 1))
    return tl.sum(tl.where(period == shortest_period, length - run_length, 0))


@triton.jit
def _copy_and_append(source: tensor, destination: tensor, length: tensor, value: tensor) -> None:
    """Copy `length - 1` values from `source` to `destination`, and write `value` after them."""
    for start in range(0, length, COPY_BLOCK_SIZE):
        index = start + tl.arange(0, COPY_BLOCK_SIZE)
        tl.store(
            destination + index, tl.load(source + index, index < length - 1, value), index < length
        )


@triton.jit(do_not_specialize=["scores", "eos_id", "min_length"])
def advance_beams(
    sentence_indices: tensor,
    sentence_states: tensor,
    token_history: tensor,
    slot_history: tensor,
    cumulative_log_probs: tensor,  # float64 [sentences, beam_size]
    finished: tensor,  # float64 [sentences, n_best, FINISHED_FIELD_COUNT], as in `BeamState`
    finished_tokens: tensor,  # `length_limit` tokens for each entry of `finished`
    has_letters: tensor,
    ids: tensor,  # [programs, beam_size, k], best first
    scores: tensor,
    eos_id: int,
    min_length: int,
    normalize: float,
    word_penalty: float,
    beam_size: constexpr,
    k: constexpr,
    n_best: constexpr,
    block_size: constexpr,  # a power of two, at least `beam_size * k`
) -> None:
    """Extend one sentence's beam by one token, and record the hypotheses that finish."""
    sentence = tl.load(sentence_indices + tl.program_id(0))
    lane = tl.arange(0, block_size)
    state = sentence_states + sentence * STATE_COLUMN_COUNT
    candidate_offset = tl.program_id(0) * beam_size * k
    active_count = tl.load(state + ACTIVE_COUNT)
    length = tl.load(state + LENGTH) + 1
    if active_count > 0:
        length_limit = tl.load(state + LENGTH_LIMIT)
        remaining_beam_size = tl.load(state + REMAINING_BEAM_SIZE)
        is_valid = lane < active_count * k
        cumulative_log_probs = cumulative_log_probs + sentence * beam_size
        finished = finished + sentence * n_best * FINISHED_FIELD_COUNT
        finished_tokens += tl.load(state + FIRST_SLOT) // beam_size * n_best
        log_probs = tl.load(cumulative_log_probs + lane // k, is_valid, 0.0) + tl.load(
            scores + candidate_offset + lane, is_valid, 0.0
        )
        is_eos = tl.load(ids + candidate_offset + lane, is_valid, 0) == eos_id
        is_early_eos = is_eos & (length <= min_length)
        is_allowed = is_valid & (log_probs > -float("inf")) & ~is_early_eos
        log_probs = tl.where(is_allowed, log_probs, -float("inf"))
        finished_scores = tl.load(
            finished + lane * FINISHED_FIELD_COUNT + SCORE_FIELD, lane < n_best, float("inf")
        )
        survivor_count = active_count * 0
        finished_count = active_count * 0
        best_log_prob = tl.full([], -float("inf"), tl.float64)
        tl.debug_barrier()  # the stores below overwrite what was just loaded
        for _ in range(remaining_beam_size):
            log_prob = tl.max(log_probs)
            candidate = tl.argmax(log_probs, 0).to(tl.int32)
            log_probs = tl.where(lane == candidate, -float("inf"), log_probs)
            if log_prob > -float("inf"):
                token = tl.load(ids + candidate_offset + candidate)
                parent_offset = _get_history_offset(state, length - 1, candidate // k, beam_size)
                repetition_start = _find_repetition_start(
                    token_history + parent_offset,
                    token,
                    length,
                    tl.load(state + ALLOWED_REPEATS),
                    has_letters,
                )
                repetition_start = tl.where(length > min_length, repetition_start, 0)
                if (token == eos_id) | (length == length_limit) | (repetition_start > 0):
                    score = log_prob - word_penalty * length.to(tl.float64)
                    score /= tl.exp(normalize * tl.log(length.to(tl.float64)))
                    score -= tl.where(repetition_start > 0, SCORE_PENALTY, 0.0)
                    finished_count = finished_count + 1
                    worst = tl.argmin(finished_scores, 0).to(tl.int32)
                    if score > tl.min(finished_scores):
                        finished_scores = tl.where(lane == worst, score, finished_scores)
                        entry = finished + worst * FINISHED_FIELD_COUNT
                        tl.store(entry + SCORE_FIELD, score)
                        tl.store(entry + LOG_PROB_FIELD, log_prob)
                        tl.store(
                            entry + LENGTH_FIELD,
                            tl.where(repetition_start > 0, repetition_start, length),
                        )
                        tl.store(entry + LOOPED_FIELD, repetition_start)
                        _copy_and_append(
                            token_history + parent_offset,
                            finished_tokens + worst * length_limit,
                            length,
                            token,
                        )
                else:
                    child_offset = _get_history_offset(state, length, survivor_count, beam_size)
                    _copy_and_append(
                        token_history + parent_offset, token_history + child_offset, length, token
                    )
                    _copy_and_append(
                        slot_history + parent_offset,
                        slot_history + child_offset,
                        length + 1,
                        token * 0,
                    )
                    tl.store(cumulative_log_probs + survivor_count, log_prob)
                    survivor_count = survivor_count + 1
                    best_log_prob = tl.maximum(best_log_prob, log_prob)
        # Early stopping: log-probabilities only decrease, which bounds any future score.
        score_bound = best_log_prob / tl.exp(normalize * tl.log(length_limit.to(tl.float64)))
        tl.store(
            state + ACTIVE_COUNT,
            tl.where(
                (word_penalty >= 0) & (score_bound <= tl.min(finished_scores)), 0, survivor_count
            ),
        )
        tl.store(state + LENGTH, length)
        tl.store(state + REMAINING_BEAM_SIZE, remaining_beam_size - finished_count)
