"""Comparing two versions of a sentence with a masked language model (Salazar et al. 2020)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Postfix, Prefix

from tulkur.checkpoints.encoder_registry import locate_encoder
from tulkur.checkpoints.weight_cache import load_cached_model
from tulkur.encoding.model_cache import MaskedLmSource
from tulkur.encoding.workers import EncoderWorkers, Worker
from tulkur.settings import InferenceSettings
from tulkur.text.subword_spans import find_subword_spans
from tulkur.utils.lines import PathLike

CONTEXT_SUBWORDS = 14  # on each side of a difference
MAX_DIFFERING_SUBWORDS = 16  # on one side; a longer difference is not scored


class _Input(NamedTuple):
    """A sequence with mask tokens, and the position of the one to predict."""

    ids: tuple[int, ...]
    position: int


class _Term(NamedTuple):
    """A token whose log-probability, times `sign`, is part of a pair's gain."""

    input: _Input
    token_id: int
    sign: int


class MaskedLanguageModel:
    """A BERT, RoBERTa or XLM-R model with its pretraining head."""

    def __init__(self, name: PathLike, settings: InferenceSettings) -> None:
        model = load_cached_model(MaskedLmSource(name, locate_encoder(name)), settings)
        assert model.mask_id is not None
        self.mask_id = model.mask_id
        self.tokenizer = model.tokenizer
        self.tokenizer.encode_special_tokens = True
        self.workers = EncoderWorkers(model, settings)

    def compute_gains(self, pairs: Sequence[tuple[Sequence[str], Sequence[str]]]) -> list[float]:
        """Return how much more probable the second list of words is than the first, in nats.

        Only the subwords that differ are scored, from left to right. If their number changes, so
        are their two neighbors, which tell whether a word is missing.
        """
        terms_by_pair = [list(self._list_terms(*pair)) for pair in pairs]
        token_ids = defaultdict[_Input, list[int]](list)
        for terms in terms_by_pair:
            for term in terms:
                if term.token_id not in token_ids[term.input]:
                    token_ids[term.input].append(term.token_id)
        log_probs = self._score_tokens(token_ids)
        return [
            sum(term.sign * log_probs[term.input, term.token_id] for term in terms)
            for terms in terms_by_pair
        ]

    def _list_terms(self, old_words: Sequence[str], new_words: Sequence[str]) -> Iterator[_Term]:
        first_id, *old_ids, last_id = find_subword_spans(self.tokenizer, old_words).ids
        new_ids = find_subword_spans(self.tokenizer, new_words).ids[1:-1]
        prefix_length = Prefix.similarity(old_ids, new_ids)
        suffix_length = Postfix.similarity(old_ids[prefix_length:], new_ids[prefix_length:])
        differing_count = max(len(old_ids), len(new_ids)) - prefix_length - suffix_length
        max_length = self.workers.config.max_positions
        context_size = min(CONTEXT_SUBWORDS, (max_length - 2 - differing_count) // 2)
        if differing_count > MAX_DIFFERING_SUBWORDS or context_size < 1:
            return
        left_context = (first_id, *old_ids[:prefix_length][-context_size:])
        right_context = (*old_ids[len(old_ids) - suffix_length :][:context_size], last_id)
        for ids, sign in ((old_ids, -1), (new_ids, 1)):
            sequence = (
                *left_context,
                *ids[prefix_length : len(ids) - suffix_length],
                *right_context,
            )
            start = len(left_context)
            end = len(sequence) - len(right_context)
            masked_ranges = [(position, end) for position in range(start, end)]
            if len(old_ids) != len(new_ids):
                neighbors = (index for index in (start - 1, end) if 0 < index < len(sequence) - 1)
                masked_ranges += [(index, index + 1) for index in neighbors]
            for position, stop in masked_ranges:
                masks = (self.mask_id,) * (stop - position)
                masked_ids = sequence[:position] + masks + sequence[stop:]
                yield _Term(_Input(masked_ids, position), sequence[position], sign)

    def _score_tokens(self, token_ids: dict[_Input, list[int]]) -> dict[tuple[_Input, int], float]:
        """Return the log-probability of each of an input's `token_ids`."""
        inputs = list(token_ids)
        log_probs = {}

        def run_pass(worker: Worker, indices: Sequence[int]) -> None:
            batch = [inputs[index] for index in indices]
            id_count = max(len(token_ids[entry]) for entry in batch)
            target_ids = np.array(
                [np.resize(token_ids[entry], id_count) for entry in batch], np.int32
            )
            sequences, positions = zip(*batch, strict=True)
            scores = worker.score_masked_tokens(sequences, positions, target_ids.T.copy())
            for entry, entry_scores in zip(batch, scores.T.tolist(), strict=True):
                for token_id, score in zip(token_ids[entry], entry_scores, strict=False):
                    log_probs[entry, token_id] = score

        self.workers.run_sequences(run_pass, [len(entry.ids) for entry in inputs])
        return log_probs
