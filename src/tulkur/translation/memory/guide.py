"""Steers the search of a sentence toward the targets of its fuzzy matches.

Each token of each target is an *occurrence*, which proposes that token as the next one. Its weight
is the exponential of a linear function of `Features`. The weights are added to the model's
probabilities, and the sum is normalized:

    p'(token) = (p(token) + the weights of the token's occurrences) / (1 + all weights)

One feature is log p(token), so the model still decides among what the matches propose.

Once a hypothesis has entered a target, continuing it costs almost nothing under p', even if the
source does not say so. The score therefore keeps a share of log p, larger for less similar matches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.ops.interface import Floats, Ints
from tulkur.search.guidance import GuidedStep
from tulkur.translation.candidates import Request
from tulkur.translation.memory.encoding import EncodedMatch, encode_match
from tulkur.translation.segmentation import Segmenter
from tulkur.utils.machine_code import native_function

MAX_CONTEXT_LENGTH = 12  # tokens
MAX_HISTORY_LENGTH = 64  # tokens at the end of a hypothesis that the features depend on
MIN_LOG_PROBABILITY = -8.0  # as a feature; it lets a match supply what a weak model cannot
MAX_MODEL_SHARE = 0.25  # of a score, at a similarity of 0
START_TOKEN = -1  # precedes each target and each hypothesis
NO_TOKEN = -2


class Features[Value](NamedTuple):
    """The evidence for an occurrence. Its *context* is the longest run of tokens that both
    precedes it and ends the hypothesis."""

    bias: Value
    similarity: Value  # of its match
    coverage: Value  # of its match
    is_eos: Value
    continues_word: Value
    is_stale_copy: Value  # the token is in the match's source, but not in the new one
    match_fraction: Value  # of the matches, those whose target has the token
    has_context: Value
    log_context_length: Value
    is_used: Value  # the hypothesis already has the occurrence after its predecessor
    source_context: Value  # how much of the attended source tokens' bigrams the match has
    association: Value  # Dice coefficient of the attended source tokens and the token
    log_probability: Value
    best_log_probability: Value  # of any token
    log_probability_product: Value  # of the previous two


# From benchmarks/memory_fit.py.
COEFFICIENTS = Features(
    bias=-6.55,
    similarity=1.02,
    coverage=0.62,
    is_eos=0.61,
    continues_word=0.79,
    is_stale_copy=-1.32,
    match_fraction=-1.74,
    has_context=2.01,
    log_context_length=1.43,
    is_used=-1.13,
    source_context=2.51,
    association=3.9,
    log_probability=0.51,
    best_log_probability=-0.37,
    log_probability_product=0.17,
)


class MemoryGuide:
    """A `search.guidance.Guide`."""

    needs_attention = True

    def __init__(
        self,
        model: Model,
        source_ids: Sequence[int],
        prefix_length: int,
        matches: Sequence[EncodedMatch],
        score_scale: float = 1.0,
    ) -> None:
        """
        Args:
            source_ids: The sentence in reading order, with its prefix and EOS.
            score_scale: The sum of an ensemble's weights.
        """
        self._score_scale = np.float32(score_scale)
        self._model_share = MAX_MODEL_SHARE * (1 - max(match.similarity for match in matches))
        self._coefficients = np.array(COEFFICIENTS, np.float32)
        step_token = model.config.step_token
        self._step_token = NO_TOKEN if step_token is None else step_token
        reorder = model.reverse_if_right_to_left
        source_positions = np.argsort(reorder(list(range(len(source_ids)))))
        self._attention_columns = source_positions[prefix_length:-1]
        text_ids = np.array(source_ids[prefix_length:-1], np.int32)
        targets = [reorder([*match.target_ids, model.target.eos_id]) for match in matches]
        target_lengths = list(map(len, targets))

        # All of these are [occurrences].
        self._tokens = np.concatenate(targets, dtype=np.int32)
        predecessors = [[START_TOKEN, *target[:-1]] for target in targets]
        self._previous_tokens = np.concatenate(predecessors, dtype=np.int32)
        self._distinct_tokens, self._token_indices = np.unique(self._tokens, return_inverse=True)
        self._match_indices = np.repeat(np.arange(len(matches)), target_lengths)
        # The text of a target has no unknown token, so the model's own probability stands.
        self._is_proposed = self._tokens != model.target.unk_id
        self._proposed_tokens: list[int] = self._distinct_tokens.tolist()

        in_target = np.zeros((len(matches), len(self._distinct_tokens)), np.float32)
        in_target[self._match_indices, self._token_indices] = 1
        comparisons = [_compare_sources(text_ids, match.source_ids) for match in matches]
        in_source, source_contexts = np.stack(comparisons, axis=1)  # [matches, text_length] each
        # The 1 discounts pairs that few matches have.
        pair_counts = in_source.sum(axis=0)[:, None] + in_target.sum(axis=0) + 1
        self._associations = 2 * in_source.T @ in_target / pair_counts  # [text_length, tokens]
        self._source_contexts = source_contexts.T  # [text_length, matches]

        query_tokens = {model.source.tokens[token_id] for token_id in text_ids.tolist()}
        is_stale_copy: list[bool] = []
        continues_word: list[bool] = []
        for match, target in zip(matches, targets, strict=True):
            stale_tokens = {model.source.tokens[token_id] for token_id in match.source_ids}
            stale_tokens -= query_tokens
            tokens = [model.target.tokens[token_id] for token_id in target]
            is_stale_copy += map(stale_tokens.__contains__, tokens)
            word_starts = set(model.target.find_word_starts(target))
            continues_word += (
                position not in word_starts and token[:1].isalpha()
                for position, token in enumerate(tokens)
            )
        static_features = (
            np.ones(len(self._tokens)),
            np.repeat([match.similarity for match in matches], target_lengths),
            np.repeat([match.coverage for match in matches], target_lengths),
            self._tokens == model.target.eos_id,
            continues_word,
            is_stale_copy,
            in_target.mean(axis=0)[self._token_indices],
        )
        self._static_features = np.array(static_features, np.float32)[:, None, :]

    def propose_tokens(self, tokens: Ints) -> list[int]:
        """Return every token of the matches' targets."""
        return self._proposed_tokens

    def rescore(self, step: GuidedStep) -> tuple[Ints, Floats]:
        """Return the candidates of `step` with their interpolated log-probabilities."""
        features = self.compute_features(step)
        logits = self._coefficients @ features.reshape(len(features), -1)
        weights = np.exp(logits.reshape(len(step.ids), -1)) * self._is_proposed
        scores = step.scores / self._score_scale
        _interpolate_scores(
            step.ids,
            scores,
            self._distinct_tokens,
            self._token_indices,
            weights,
            self._model_share,
            np.empty(len(self._distinct_tokens)),
        )
        return step.ids, scores * self._score_scale

    def compute_features(self, step: GuidedStep) -> Floats:
        """Return the `Features` [features, rows, occurrences] of the hypotheses in `step`."""
        assert step.attention is not None
        row_count = len(step.ids)
        array = np.zeros((len(COEFFICIENTS), row_count, len(self._tokens)), np.float32)
        array[: len(self._static_features)] = self._static_features
        features = Features(*array)
        _match_contexts(
            np.ascontiguousarray(step.tokens[:, -MAX_HISTORY_LENGTH:]),
            self._step_token,
            self._tokens,
            self._previous_tokens,
            features.log_context_length,
            features.is_used,
        )
        features.has_context[:] = features.log_context_length > 0
        np.log1p(features.log_context_length, out=features.log_context_length)
        attention = step.attention[:, self._attention_columns]
        attention /= attention.sum(axis=1, keepdims=True) + 1e-6
        features.source_context[:] = (attention @ self._source_contexts)[:, self._match_indices]
        features.association[:] = (attention @ self._associations)[:, self._token_indices]
        scores = step.scores / self._score_scale
        token_scores = np.full((row_count, len(self._distinct_tokens)), MIN_LOG_PROBABILITY, "f4")
        _gather_scores(step.ids, scores, self._distinct_tokens, token_scores)
        features.log_probability[:] = token_scores[:, self._token_indices]
        features.best_log_probability[:] = scores.max(1, keepdims=True, initial=MIN_LOG_PROBABILITY)
        features.log_probability_product[:] = (
            features.log_probability * features.best_log_probability
        )
        return array

    @property
    def occurrence_tokens(self) -> Ints:
        """The token [occurrences] that each occurrence proposes."""
        return self._tokens


def create_guide(segmenter: Segmenter, request: Request, score_scale: float = 1.0) -> MemoryGuide:
    """Return the guide for the `fuzzy_matches` of `request`, in its current masking."""
    segment = request.segment
    matches = [encode_match(segmenter, segment.masked, match) for match in request.fuzzy_matches]
    prefix_length = segmenter.model.source.count_prefix_tokens(segment.ids, segment.prefix)
    return MemoryGuide(segmenter.model, segment.ids, prefix_length, matches, score_scale)


def _compare_sources(text_ids: Ints, match_ids: Sequence[int]) -> Floats:
    """Return [2, text_length]: whether the match has each token, and what share of its two
    neighbors it has beside that token."""
    is_equal = np.zeros((len(text_ids) + 2, len(match_ids) + 2), np.float32)
    is_equal[0, 0] = 1
    is_equal[-1, -1] = 1
    is_equal[1:-1, 1:-1] = text_ids[:, None] == np.array(match_ids, np.int32)
    is_shared = is_equal[1:-1, 1:-1]
    neighbor_shares = is_shared * (is_equal[:-2, :-2] + is_equal[2:, 2:]) / 2
    return np.stack([is_shared, neighbor_shares]).max(axis=2, initial=0)


@native_function
def _match_contexts(
    hypotheses: Ints,  # [rows, length]
    ignored_token: int,
    tokens: Ints,  # [occurrences]
    previous_tokens: Ints,  # [occurrences]
    context_lengths: Floats,  # zeros, output [rows, occurrences]
    is_used: Floats,  # zeros, output [rows, occurrences]
) -> None:
    """Fill the outputs by dynamic programming. The start of a target counts as two tokens."""
    for row in range(len(hypotheses)):
        lengths = context_lengths[row]
        for occurrence in range(len(tokens)):
            if previous_tokens[occurrence] == START_TOKEN:
                lengths[occurrence] = 2
        for token in hypotheses[row]:
            if token == ignored_token:
                continue
            for occurrence in range(len(tokens) - 1, -1, -1):
                if tokens[occurrence] == token and lengths[occurrence] > 0:
                    is_used[row, occurrence] = 1
                if previous_tokens[occurrence] == token:
                    lengths[occurrence] = min(lengths[occurrence - 1] + 1, MAX_CONTEXT_LENGTH)
                else:
                    lengths[occurrence] = 0


@native_function
def _gather_scores(ids: Ints, scores: Floats, sorted_tokens: Ints, token_scores: Floats) -> None:
    """Raise `token_scores` [rows, tokens] to the `scores` of the `ids` [rows, candidates]."""
    for row in range(len(ids)):
        for column in range(ids.shape[1]):
            index = np.searchsorted(sorted_tokens, ids[row, column])
            if index < len(sorted_tokens) and sorted_tokens[index] == ids[row, column]:
                token_scores[row, index] = max(token_scores[row, index], scores[row, column])


@native_function
def _interpolate_scores(
    ids: Ints,  # [rows, candidates]
    scores: Floats,  # [rows, candidates], modified in place; -inf stays
    sorted_tokens: Ints,  # [tokens]
    token_indices: np.ndarray,  # [occurrences], into `sorted_tokens`
    weights: Floats,  # [rows, occurrences]
    model_share: float,
    token_weights: np.ndarray,  # scratch [tokens]
) -> None:
    """Apply the formula in the module's docstring."""
    for row in range(len(ids)):
        token_weights[:] = 0
        for occurrence in range(len(token_indices)):
            token_weights[token_indices[occurrence]] += weights[row, occurrence]
        log_normalizer = np.log1p(token_weights.sum())
        for column in range(ids.shape[1]):
            model_score = np.float64(scores[row, column])
            if model_score == -np.inf:
                continue
            score = model_score
            index = np.searchsorted(sorted_tokens, ids[row, column])
            is_proposed = index < len(sorted_tokens) and sorted_tokens[index] == ids[row, column]
            if is_proposed and token_weights[index] > 0:
                score = np.logaddexp(score, np.log(token_weights[index]))
            score = np.minimum(score - log_normalizer, 0.0)
            scores[row, column] = score + model_share * (model_score - score)
