"""Forced scoring: the token log-probabilities of existing translations, by teacher forcing."""

from collections.abc import Sequence

import numpy as np

from tulkur.ops.interface import Floats
from tulkur.search.beam import pack_sequences
from tulkur.search.scheduler import BatchQueue
from tulkur.search.scorer import Scorer


class ForcedScoring:
    """Scores sentence pairs that end with EOS. Any number of workers may call `run` concurrently.

    Attributes:
        scores: For each pair, the log-probabilities [target_length] of its target tokens.
        attention: For each pair, the cross-attention [target_length, max_source_length] in its
            batch. Empty unless `need_attention` is set.
    """

    def __init__(
        self,
        sources: Sequence[Sequence[int]],
        targets: Sequence[Sequence[int]],
        max_batch_tokens: int,
        need_attention: bool = False,
    ) -> None:
        self.sources = sources
        self.targets = targets
        self.need_attention = need_attention
        pair_count = len(sources)
        self._lengths = [max(map(len, pair)) for pair in zip(sources, targets, strict=True)]
        self._queue = BatchQueue(pair_count, max_batch_tokens)
        self._queue.add_sentences(range(pair_count), self._lengths)
        self.scores: list[Floats] = [np.zeros(0, np.float32)] * pair_count
        self.attention: list[Floats] = []
        if need_attention:
            self.attention = [np.zeros((0, 0), np.float32)] * pair_count

    def count_batches(self) -> int:
        """Return the number of queued batches."""
        return len(self._queue)

    def abort(self, error: BaseException) -> None:
        """Discard the queued batches, so that the other workers return."""
        self._queue.clear()

    def run(self, scorer: Scorer) -> None:
        """Score batches with `scorer` until the queue is empty."""
        for batch in iter(self._queue.pop_batch, None):
            try:
                self._score_batch(scorer, batch)
            except MemoryError:
                self._queue.requeue_after_oom(batch, self._lengths[batch[0]])

    def _score_batch(self, scorer: Scorer, batch: list[int]) -> None:
        scorer.clear()
        scorer.start([self.sources[index] for index in batch])
        target_ids, target_offsets = pack_sequences([self.targets[index] for index in batch])
        decoder_input_ids = np.roll(target_ids, 1)
        hidden = scorer.step(decoder_input_ids, np.diff(target_offsets), self.need_attention)
        scores = scorer.token_scores(hidden, target_ids)
        offsets = target_offsets.tolist()
        for index, start, stop in zip(batch, offsets, offsets[1:], strict=False):
            self.scores[index] = scores[start:stop]
            if self.need_attention and scorer.attention is not None:
                self.attention[index] = scorer.attention[start:stop]
