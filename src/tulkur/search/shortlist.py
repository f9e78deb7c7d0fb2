"""Vocabulary selection: restricts each sentence's output to the tokens of a lexical shortlist."""

from typing import Any, NamedTuple

import numpy as np

from tulkur.checkpoints.shortlist import Shortlist
from tulkur.ops.interface import Floats, Ints, ShortlistBatch
from tulkur.search.scorer import Scorer
from tulkur.utils.machine_code import native_function
from tulkur.utils.simd import get_data_pointer, insert_ranked


class SentenceShortlists(NamedTuple):
    """The target tokens that each sentence may use: `ids[sentence, :counts[sentence]]`."""

    ids: Ints  # [sentences, max_count]
    counts: Ints  # [sentences]
    vocab_size: int


def build_sentence_shortlists(
    shortlist: Shortlist, source_ids: Ints, source_offsets: Ints
) -> SentenceShortlists:
    """Return the union of the shortlist entries of each packed source's tokens."""
    counts = np.zeros(len(source_offsets) - 1, np.int32)
    arguments = (*shortlist, source_ids, source_offsets, np.empty(shortlist.size, np.int32))
    _collect_token_ids(*arguments, np.zeros((0, 0), np.int32), counts)
    ids = np.zeros((len(counts), counts.max(initial=1)), np.int32)
    _collect_token_ids(*arguments, ids, counts)
    return SentenceShortlists(ids, counts, shortlist.size)


@native_function
def _collect_token_ids(
    entry_offsets: Ints,
    entries: Ints,
    always_allowed_ids: Ints,
    vocab_size: int,
    source_ids: Ints,
    source_offsets: Ints,
    last_sentence_by_token: Ints,  # scratch [vocab_size]
    ids: Ints,
    counts: Ints,
) -> None:
    """Fill `counts` [sentences], and `ids` [sentences, max_count] unless it is empty."""
    last_sentence_by_token[:vocab_size] = -1
    for sentence in range(len(counts)):
        count = 0
        # The extra first iteration adds the tokens that are always allowed.
        for position in range(source_offsets[sentence] - 1, source_offsets[sentence + 1]):
            if position < source_offsets[sentence]:
                allowed_ids = always_allowed_ids
            else:
                source_id = source_ids[position]
                allowed_ids = entries[entry_offsets[source_id] : entry_offsets[source_id + 1]]
            for token in allowed_ids:
                if last_sentence_by_token[token] != sentence:
                    last_sentence_by_token[token] = sentence
                    if ids.size:
                        ids[sentence, count] = token
                    count += 1
        counts[sentence] = count


@native_function
def _select_top_k(
    scores: Floats, sentence_indices: Ints, shortlist_ids: Ints, top_ids: Ints, top_scores: Floats
) -> None:
    """Fill the vocabulary ids and values [rows, k] with the best of `scores` [rows, max_count]."""
    k = top_ids.shape[1]
    top_scores[:] = -np.inf
    for row in range(len(sentence_indices)):
        row_scores = get_data_pointer(top_scores[row])
        row_ids = get_data_pointer(top_ids[row])
        allowed_ids = shortlist_ids[sentence_indices[row]]
        for column in range(scores.shape[1]):
            if scores[row, column] > row_scores[k - 1]:
                insert_ranked(row_scores, row_ids, k, scores[row, column], allowed_ids[column])


class ShortlistScorer:
    """A scorer's output layer for one step. As in Marian, the softmax is over the shortlist."""

    def __init__(self, scorer: Scorer, shortlists: ShortlistBatch, vocab_size: int) -> None:
        self.scorer = scorer
        self.shortlists = shortlists
        self.vocab_size = vocab_size

    def top_k(
        self, hidden: Any, k: int, suppressed_token_ids: Ints, may_screen: bool = False
    ) -> tuple[Ints, Floats]:
        """Return the best ids and log-probabilities [rows, k]. No shortlist has a suppressed id."""
        scores = self.scorer.score_shortlist(hidden, self.shortlists)
        top_ids = np.zeros((len(scores), k), np.int32)
        top_scores = np.empty((len(scores), k), np.float32)
        _select_top_k(scores, self.shortlists.lists, self.shortlists.ids, top_ids, top_scores)
        return top_ids, top_scores

    def log_probabilities(self, hidden: Any) -> Floats:
        """Return log-probabilities [rows, vocab_size], which are -inf outside the shortlist."""
        shortlist_scores = self.scorer.score_shortlist(hidden, self.shortlists)
        scores = np.full((len(shortlist_scores), self.vocab_size), -np.inf, np.float32)
        rows, columns = np.nonzero(shortlist_scores > -np.inf)
        token_ids = self.shortlists.ids[self.shortlists.lists[rows], columns]
        scores[rows, token_ids] = shortlist_scores[rows, columns]
        return scores
