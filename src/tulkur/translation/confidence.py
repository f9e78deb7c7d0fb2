"""Estimates how likely a translation is to be usable, from what search has already computed.

The score is a logistic regression that predicts the worst tenth of translations by chrF. It was
fitted to t5-small and a small Marian model on newstest2013 and the validation set of Multi30k.
The probabilities of single tokens added nothing to it.
"""

import math

from tulkur.translation.candidates import Candidate
from tulkur.translation.checks import measure_length
from tulkur.translation.results import Translation

LOSS_WEIGHT = 2.55  # of the logarithm of the loss per character
LENGTH_WEIGHT = 1.25  # of the logarithm of the token count; one error ruins a short sentence
BIAS = -9.0
MIN_LOSS = 0.01  # nats per character
MIN_TOKEN_COUNT = 8  # the fit had few shorter sentences
FLAGGED_FACTOR = 0.49  # so that a flagged translation is always below 0.5
UNSCORED_CONFIDENCE = 0.75  # for a remote model, which gives no probabilities


def estimate_confidence(candidate: Candidate, weight_sum: float) -> float:
    """Return a value from 0 to 1. `weight_sum` is the sum of the weights of the ensemble."""
    masked = candidate.request.segment.masked
    if masked.words and not any(map(str.isalpha, masked.readable_source)):  # only glossary terms
        return 1.0
    text = candidate.text
    has_wide_characters = len(text.encode(errors="replace")) > 2 * len(text)
    length = measure_length(text) if has_wide_characters else len(text)
    hypothesis = candidate.hypothesis
    loss = max(0.0, -hypothesis.log_probability / weight_sum) / max(length, 1)
    token_count = max(len(hypothesis.ids) + 1, MIN_TOKEN_COUNT)
    logit = BIAS + LENGTH_WEIGHT * math.log(token_count) - LOSS_WEIGHT * math.log(loss + MIN_LOSS)
    return 1 / (1 + math.exp(-logit))


def discount_flagged(translation: Translation) -> Translation:
    """Return `translation`, with a lower confidence if it failed a check."""
    if not translation.flags:
        return translation
    return translation._replace(confidence=translation.confidence * FLAGGED_FACTOR)
