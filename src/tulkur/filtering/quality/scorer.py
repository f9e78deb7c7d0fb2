"""Rates pairs with an encoder. A pair's rating does not depend on the other pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tulkur.alignment.similarity import ENCODER_BATCH_SIZE, compute_word_similarities
from tulkur.filtering.noise.surface import normalize_text
from tulkur.filtering.quality.baseline import EncoderBaseline, compute_cosine
from tulkur.filtering.quality.evidence import compute_evidence
from tulkur.filtering.quality.formulas import compute_log_odds, compute_quality, find_defect
from tulkur.text.encoder import TextEncoder
from tulkur.text.words import split_words
from tulkur.utils.iterators import count_pair_characters, iter_chunks

QUALITY_RECORD = np.dtype(
    [(name, "f4") for name in ("similarity", "log_odds", "defect", "quality")]
)
"""The cosine of the sentence vectors, and the results of `formulas`. The layout is stored, and
`defect` is a float so that all fields of a skipped pair can be NaN."""
MIN_LOG_ODDS = -30.0  # also that of a pair with an empty side


@dataclass(frozen=True)
class QualityScorer:
    """An encoder, and the baseline that `measure_baseline` gave for it."""

    encoder: TextEncoder
    baseline: EncoderBaseline
    batch_size: int = ENCODER_BATCH_SIZE  # pairs

    def score_pairs(self, pairs: Sequence[Sequence[str]]) -> np.ndarray:
        """Return a `QUALITY_RECORD` for each pair."""
        batches = iter_chunks(pairs, self.batch_size, count_pair_characters)
        records = [record for batch in batches for record in self._score_batch(batch)]
        return np.array(records, QUALITY_RECORD)

    def _score_batch(self, pairs: Sequence[Sequence[str]]) -> list[tuple[float, ...]]:
        text_pairs = [(normalize_text(pair[0]), normalize_text(pair[1])) for pair in pairs]
        word_pairs = [[tuple(split_words(text)) for text in texts] for texts in text_pairs]
        distinct_texts = list(
            dict.fromkeys(text for words in word_pairs if all(words) for text in words)
        )
        encoded_texts = self.encoder.encode_words(distinct_texts, need_sentence_vectors=True)
        encoded_by_text = dict(zip(distinct_texts, encoded_texts, strict=True))
        records: list[tuple[float, ...]] = []
        for texts, words in zip(text_pairs, word_pairs, strict=True):
            if not all(words):
                records.append((0.0, MIN_LOG_ODDS, 0, 0.0))
                continue
            source, target = (encoded_by_text[text] for text in words)
            cosine = compute_cosine(source, target)
            word_similarities = compute_word_similarities(source, target, *map(len, words))
            evidence = compute_evidence(
                texts,
                words,
                self.baseline.sentences.rescale(cosine),
                self.baseline.words.rescale(word_similarities),
            )
            log_odds = max(compute_log_odds(evidence), MIN_LOG_ODDS)
            records.append((cosine, log_odds, find_defect(evidence), compute_quality(evidence)))
        return records
