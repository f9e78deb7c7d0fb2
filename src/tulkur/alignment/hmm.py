"""Link posteriors in one direction, by the HMM of Vogel et al. (1996).

The words of one side are the states, and the words of the other side are the observations. Each
observation is emitted by one state or by the null word, which leaves the state unchanged. Each
jump from -7 to 8 has a probability that depends on the word jumped from. Longer jumps share the
remaining probability uniformly.

A *padded* dimension holds state `i` at index `LANES + i`, so that a SIMD vector can be loaded
across either end.
"""

import numpy as np

from tulkur.utils.jit import jit_helper
from tulkur.utils.simd import (
    LANES,
    fma,
    get_data_pointer,
    keep_alive,
    load,
    offset_pointer,
    reduce_sum,
    splat,
    store,
)

MAX_BACKWARD_JUMP = 7  # a near jump of `distance` is in bucket `distance + MAX_BACKWARD_JUMP`
FAR_BUCKET = LANES  # all longer jumps
JUMP_BUCKET_COUNT = LANES + 1
MIN_FAR_STATE_COUNT = 8  # the far bucket's probability is divided among at least this many states
DIAGONAL_TENSION = 15.0


@jit_helper
def allocate_padded(row_count: int, state_count: int) -> np.ndarray:
    """Return float32 zeros [row_count, padded state_count]."""
    return np.zeros((row_count, (state_count + 3 * LANES) // LANES * LANES), np.float32)


@jit_helper
def compute_model_1_posteriors(
    emissions: np.ndarray, null_emissions: np.ndarray, state_count: int, posteriors: np.ndarray
) -> None:
    """Fill `posteriors` by IBM Model 1 with fast_align's diagonal prior, to initialize the HMM.

    The arrays are those of `run_forward_backward`.
    """
    observation_count = len(null_emissions)
    for step in range(observation_count):
        prior_sum = 0.0
        joint_sum = 0.0
        for state in range(state_count):
            distance = (state + 0.5) / state_count - (step + 0.5) / observation_count
            prior = 1 / (1 + DIAGONAL_TENSION * distance**2)
            posteriors[step, LANES + state] = prior * emissions[step, LANES + state]
            prior_sum += prior
            joint_sum += posteriors[step, LANES + state]
        for state in range(state_count):
            posteriors[step, LANES + state] /= joint_sum + null_emissions[step] * prior_sum


@jit_helper
def _build_transitions(jump_classes: np.ndarray, jump_probabilities: np.ndarray) -> np.ndarray:
    """Return [JUMP_BUCKET_COUNT, padded states]: normalized jump probabilities from each state.

    Row FAR_BUCKET is the probability of reaching any one state by a far jump. The other rows hold
    the excess of a near jump over that, so a transition is a uniform term plus a banded term.
    """
    state_count = len(jump_classes)
    transitions = allocate_padded(JUMP_BUCKET_COUNT, state_count)
    for state in range(-1, state_count):
        jump_class = jump_classes[state] if state >= 0 else 0
        first_bucket = max(0, MAX_BACKWARD_JUMP - state)
        end_bucket = min(LANES, state_count - state + MAX_BACKWARD_JUMP)
        far_state_count = state_count - end_bucket + first_bucket
        far_weight = jump_probabilities[jump_class, FAR_BUCKET] / max(
            far_state_count, MIN_FAR_STATE_COUNT
        )
        total_weight = far_weight * far_state_count
        for bucket in range(first_bucket, end_bucket):
            total_weight += jump_probabilities[jump_class, bucket]
        transitions[FAR_BUCKET, LANES + state] = far_weight / total_weight
        for bucket in range(first_bucket, end_bucket):
            excess = jump_probabilities[jump_class, bucket] - far_weight
            transitions[bucket, LANES + state] = excess / total_weight
    return transitions


@jit_helper
def run_forward_backward(
    emissions: np.ndarray,
    null_emissions: np.ndarray,
    jump_classes: np.ndarray,
    jump_probabilities: np.ndarray,
    posteriors: np.ndarray,
    jump_counts: np.ndarray,
) -> np.ndarray:
    """Run the scaled forward-backward algorithm. The chain starts in state -1.

    Args:
        emissions: [observations, padded states], p(observation | state) / p(observation).
        null_emissions: [observations], the same ratio for the null word, times its prior odds.
        jump_classes: [states], each state's row of `jump_probabilities`.
        jump_probabilities: [classes, JUMP_BUCKET_COUNT].
        posteriors: Receives the link posteriors, in the shape of `emissions`.
        jump_counts: Accumulates the expected jumps, in the shape of `jump_probabilities`.

    Returns:
        The scaling factors, [observations]: p(observation) / p(observation | all state words).
    """
    observation_count = len(null_emissions)
    state_count = len(jump_classes)
    first_column = LANES - 1  # of state -1
    end_column = LANES + state_count
    transitions = _build_transitions(jump_classes, jump_probabilities)
    stride = transitions.shape[1]
    near_transitions = get_data_pointer(transitions)
    far_transitions = offset_pointer(near_transitions, FAR_BUCKET * stride)

    # Forward pass. `posteriors` temporarily holds the part of alpha that a real word emits.
    alphas = allocate_padded(observation_count + 1, state_count)
    alphas[0, first_column] = 1
    scales = np.empty(observation_count, np.float32)
    for step in range(observation_count):
        alpha = offset_pointer(get_data_pointer(alphas), step * stride)
        next_alpha = offset_pointer(get_data_pointer(alphas), (step + 1) * stride)
        emission = offset_pointer(get_data_pointer(emissions), step * stride)
        posterior = offset_pointer(get_data_pointer(posteriors), step * stride)
        sums = splat(0.0)
        for column in range(first_column, end_column, LANES):
            sums = fma(load(alpha, column), load(far_transitions, column), sums)
        far_inflow = reduce_sum(sums)
        sums = splat(0.0)
        for column in range(first_column, end_column, LANES):
            # Two accumulators hide the latency of the FMA.
            even_sum = splat(far_inflow)
            odd_sum = splat(0.0)
            for bucket in range(0, LANES, 2):
                origin = column + MAX_BACKWARD_JUMP - bucket
                even_transition = load(near_transitions, bucket * stride + origin)
                even_sum = fma(load(alpha, origin), even_transition, even_sum)
                odd_transition = load(near_transitions, (bucket + 1) * stride + origin - 1)
                odd_sum = fma(load(alpha, origin - 1), odd_transition, odd_sum)
            linked_alpha = (even_sum + odd_sum) * load(emission, column)
            store(posterior, column, linked_alpha)
            sums += linked_alpha
        scales[step] = 1 / (reduce_sum(sums) + null_emissions[step])
        for column in range(first_column, end_column, LANES):
            unscaled = fma(load(alpha, column), null_emissions[step], load(posterior, column))
            store(next_alpha, column, unscaled * scales[step])

    # The last beta is the probability of one more jump, to the end of the sentence.
    beta_buffers = allocate_padded(2, state_count)
    beta = get_data_pointer(beta_buffers)
    emitted_beta = offset_pointer(beta, stride)
    for state in range(-1, state_count):
        bucket = state_count - state + MAX_BACKWARD_JUMP
        if bucket < LANES:
            beta[LANES + state] = jump_probabilities[0, bucket]
        else:
            beta[LANES + state] = jump_probabilities[0, FAR_BUCKET] / MIN_FAR_STATE_COUNT
    alpha = offset_pointer(get_data_pointer(alphas), observation_count * stride)
    sums = splat(0.0)
    for column in range(first_column, end_column, LANES):
        sums = fma(load(beta, column), load(alpha, column), sums)
    end_probability = reduce_sum(sums)
    for column in range(first_column, end_column, LANES):
        store(beta, column, load(beta, column) / end_probability)

    # Backward pass. A transition's expected count is its probability times its entry in `flows`.
    flows = allocate_padded(JUMP_BUCKET_COUNT, state_count)
    flow = get_data_pointer(flows)
    for step in range(observation_count - 1, -1, -1):
        alpha = offset_pointer(get_data_pointer(alphas), step * stride)
        emission = offset_pointer(get_data_pointer(emissions), step * stride)
        posterior = offset_pointer(get_data_pointer(posteriors), step * stride)
        sums = splat(0.0)
        for column in range(first_column, end_column, LANES):
            scaled_beta = load(beta, column) * scales[step]
            store(posterior, column, load(posterior, column) * scaled_beta)
            store(emitted_beta, column, load(emission, column) * scaled_beta)
            sums += load(emission, column) * scaled_beta
        emitted_beta_sum = reduce_sum(sums)
        for column in range(first_column, end_column, LANES):
            origin_alpha = load(alpha, column)
            far_beta = load(far_transitions, column) * emitted_beta_sum
            previous_beta = fma(load(beta, column), null_emissions[step] * scales[step], far_beta)
            offset = FAR_BUCKET * stride + column
            store(flow, offset, fma(origin_alpha, emitted_beta_sum, load(flow, offset)))
            for bucket in range(LANES):
                offset = bucket * stride + column
                destination_beta = load(emitted_beta, column + bucket - MAX_BACKWARD_JUMP)
                previous_beta = fma(destination_beta, load(near_transitions, offset), previous_beta)
                store(flow, offset, fma(origin_alpha, destination_beta, load(flow, offset)))
            store(beta, column, previous_beta)

    for state in range(-1, state_count):
        jump_class = jump_classes[state] if state >= 0 else 0
        far_probability = transitions[FAR_BUCKET, LANES + state]
        far_flow = flows[FAR_BUCKET, LANES + state]
        for bucket in range(LANES):
            probability = transitions[bucket, LANES + state] + far_probability
            jump_counts[jump_class, bucket] += flows[bucket, LANES + state] * probability
            far_flow -= flows[bucket, LANES + state]
        jump_counts[jump_class, FAR_BUCKET] += max(far_flow, 0) * far_probability
    keep_alive(alphas, beta_buffers)
    return scales
