"""Per-sentence guidance of a search step: extra candidate tokens, and adjusted scores."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from tulkur.ops.interface import Floats, Ints, ShortlistBatch
from tulkur.search.scorer import Scorer


class GuidedStep(NamedTuple):
    """The active hypotheses of one sentence, and their candidates for the next token."""

    tokens: Ints  # [rows, length], in the order of generation
    cumulative_log_probs: np.ndarray  # float64 [rows]
    ids: Ints  # [rows, candidates], unsorted: the model's top k and all proposed tokens
    scores: Floats  # [rows, candidates]; -inf for padding, duplicates and suppressed tokens
    attention: Floats | None  # [rows, max_source_length], if a guide needs it
    get_log_probabilities: Callable[[], Floats]  # [rows, vocab_size]; runs the whole output layer


class Guide(Protocol):
    """Adjusts the search of one sentence. One worker at a time calls it.

    Its results must depend only on its arguments, because a sentence may be restarted.
    """

    needs_attention: bool

    def propose_tokens(self, tokens: Ints, /) -> Sequence[int]:
        """Return ids to add to the candidates of every hypothesis in `tokens` [rows, length]."""

    def rescore(self, step: GuidedStep, /) -> tuple[Ints, Floats]:
        """Return candidate ids and scores [rows, any count], in any order.

        A score must not be positive, which early stopping relies on. -inf removes a candidate.
        """


class GuidedBatch:
    """The guided sentences of a running batch, for one step."""

    def __init__(
        self,
        guides: Mapping[int, Sequence[Guide]],
        sentence_indices: Ints,  # [rows]
        tokens: Ints,  # [rows, max_length]
        lengths: Ints,  # [rows]
    ) -> None:
        """`guides` maps a sentence index to its guides, which are applied in order."""
        self._row_count = len(tokens)
        self._sentences: list[tuple[slice, Ints, Sequence[Guide]]] = []
        self.needs_attention = False
        boundaries = np.flatnonzero(np.diff(sentence_indices, prepend=-1, append=-1)).tolist()
        for start, stop in pairwise(boundaries):
            if sentence_guides := guides.get(int(sentence_indices[start])):
                rows = slice(start, stop)
                self._sentences.append((rows, tokens[rows, : lengths[start]], sentence_guides))
                self.needs_attention |= any(guide.needs_attention for guide in sentence_guides)

    def apply_guides(
        self,
        scorer: Scorer,
        hidden: Any,
        cumulative_log_probs: np.ndarray,
        top_ids: Ints,
        top_scores: Floats,
        suppressed_ids: Ints,
    ) -> None:
        """Replace each guided row of `top_ids` and `top_scores` [rows, k], sorted best first."""
        if not self._sentences:
            return
        ids, scores = self._add_proposed_tokens(scorer, hidden, top_ids, top_scores)
        scores[np.isin(ids, suppressed_ids)] = -np.inf
        get_log_probabilities = cache(lambda: scorer.log_probabilities(hidden))
        attention = scorer.attention if self.needs_attention else None
        k = top_ids.shape[1]
        for rows, tokens, guides in self._sentences:
            step = GuidedStep(
                tokens,
                cumulative_log_probs[rows],
                ids[rows],
                scores[rows],
                None if attention is None else attention[rows],
                lambda rows=rows: get_log_probabilities()[rows],  # type: ignore[misc]
            )
            for guide in guides:
                new_ids, new_scores = guide.rescore(step)
                step = step._replace(ids=new_ids, scores=new_scores)
            columns = (-step.scores).argsort(axis=1, kind="stable")[:, :k]
            row_indices = np.arange(len(columns))[:, None]
            top_scores[rows] = -np.inf
            top_scores[rows, : columns.shape[1]] = step.scores[row_indices, columns]
            top_ids[rows, : columns.shape[1]] = step.ids[row_indices, columns]

    def _add_proposed_tokens(
        self, scorer: Scorer, hidden: Any, top_ids: Ints, top_scores: Floats
    ) -> tuple[Ints, Floats]:
        """Return ids and scores [rows, k + max_count]: the top k, then the proposed tokens.

        Only the proposed tokens and each row's best token go through the output layer. The best
        token has a score on both sides, which gives the offset between the two normalizations.
        """
        token_lists = [[0]]  # for the rows without a guide
        list_indices = np.zeros(self._row_count, np.int32)
        for rows, tokens, guides in self._sentences:
            token_list = top_ids[rows, 0].tolist()
            for guide in guides:
                token_list += guide.propose_tokens(tokens)
            list_indices[rows] = len(token_lists)
            token_lists.append(list(dict.fromkeys(token_list)))
        counts = np.array(list(map(len, token_lists)), np.int32)
        list_ids = np.zeros((len(counts), counts.max()), np.int32)
        for index, token_list in enumerate(token_lists):
            list_ids[index, : len(token_list)] = token_list
        ids = list_ids[list_indices]
        scores = scorer.score_shortlist(hidden, ShortlistBatch(list_indices, list_ids, counts))
        is_top_token = ids[:, :, None] == top_ids[:, None, :]  # [rows, max_count, k]
        anchor_columns = is_top_token[:, :, 0].argmax(axis=1)
        anchor_scores = scores[np.arange(len(ids)), anchor_columns]
        with np.errstate(invalid="ignore"):  # the scores of a row without a guide are arbitrary
            scores = np.minimum(scores + (top_scores[:, 0] - anchor_scores)[:, None], 0)
        scores[(is_top_token & (top_scores > -np.inf)[:, None, :]).any(axis=2)] = -np.inf
        return np.hstack([top_ids, ids]), np.hstack([top_scores, scores])
