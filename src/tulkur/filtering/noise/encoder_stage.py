"""The encoder's stage of `filter`: which pairs it scores, and how its log-odds are combined."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_64_hexdigest

from tulkur.encoding.settings import EncoderSettings
from tulkur.filtering.noise.score_store import FilterMetadata
from tulkur.filtering.quality.baseline import EncoderBaseline
from tulkur.filtering.quality.scorer import QualityScorer
from tulkur.utils.parallel import ChunkFn, WorkerResources

if TYPE_CHECKING:
    from tulkur.encoding.encoder import Encoder

log = logging.getLogger(__name__)
# The encoder scores the pairs whose fast score is in a range. An aligner that was trained on few
# pairs learns a crawl's templates, so its high scores are unreliable too.
DOUBTFUL_SCORES = (0.15, 0.93)
WEAK_ALIGNER_DOUBTFUL_SCORES = (0.001, 1.0)
MIN_PAIRS_FOR_STRONG_ALIGNER = 2000
# Anchors are pairs that are good by other evidence. They test the encoder on the languages.
MIN_ANCHOR_SCORE = 0.8
MIN_ANCHOR_COUNT = 12
MAX_ANCHOR_COUNT = 48
MIN_EXPECTED_LOG_ODDS = 0.5  # of the median anchor
MAX_OFFSET = 10.0  # at which the encoder has no weight
# The weights of the log-odds, if the encoder knows the languages.
ENCODER_WEIGHT = 0.9
ALIGNER_WEIGHT = 0.2
FORM_WEIGHT = 1.2
FORM_INTERCEPT = 1.3


@dataclass(frozen=True)
class EncoderScorer:
    """A `WorkerInitializer` whose chunk function returns a `QUALITY_RECORD` for each pair."""

    settings: EncoderSettings
    baseline: EncoderBaseline

    def __call__(self, resources: WorkerResources) -> ChunkFn:
        from tulkur.encoding.encoder import load_encoder

        encoder = load_encoder(self.settings, threads=resources.threads, device=resources.device)
        assert encoder is not None
        return QualityScorer(encoder, self.baseline).score_pairs


def compute_encoder_digest(encoder: Encoder) -> str:
    """Return a digest of the model and of the options that change its vectors."""
    settings = encoder.settings
    identity = [encoder.digest, encoder.layer, settings.encoder_prefix, settings.precision]
    return xxh3_64_hexdigest(json.dumps(identity).encode())


def get_doubtful_scores(metadata: FilterMetadata) -> tuple[float, float]:
    """Return the range of fast scores that the encoder scores, without its lower bound."""
    if not metadata.classifiers:
        return 0.0, 1.0
    if metadata.training_pair_count < MIN_PAIRS_FOR_STRONG_ALIGNER:
        return WEAK_ALIGNER_DOUBTFUL_SCORES
    return DOUBTFUL_SCORES


def estimate_offset(scorer: QualityScorer, anchors: Sequence[Sequence[str]]) -> float:
    """Return how far the encoder underrates good pairs of this corpus, in log-odds, or 0."""
    if len(anchors) < MIN_ANCHOR_COUNT:
        return 0.0
    log_odds = scorer.score_pairs(anchors[:MAX_ANCHOR_COUNT])["log_odds"]
    offset = max(0.0, MIN_EXPECTED_LOG_ODDS - float(np.median(log_odds)))
    if offset > MAX_OFFSET / 4:
        log.warning(
            "The encoder rates good pairs of this corpus low, so its weight is reduced. It may not "
            "support these languages."
        )
    return offset


def combine_log_odds(
    encoder_log_odds: np.ndarray, offset: float, log_odds: np.ndarray, form_log_odds: np.ndarray
) -> np.ndarray:
    """Update the classifier's `log_odds` with the encoder's. All arrays are [pairs].

    An encoder judges meaning, and hardly notices word order or spelling. The classifier's odds of
    those defects, `form_log_odds`, therefore remain a separate factor.
    """
    reliability = max(0.0, 1 - offset / MAX_OFFSET)
    meaning_log_odds = ENCODER_WEIGHT * (encoder_log_odds + offset) + ALIGNER_WEIGHT * log_odds
    combined = -np.logaddexp(-meaning_log_odds, -FORM_WEIGHT * form_log_odds - FORM_INTERCEPT)
    return np.asarray(reliability * combined + (1 - reliability) * log_odds)
