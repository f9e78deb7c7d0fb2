"""Minimum Bayes risk (MBR) decoding: ranks hypotheses by their similarity to the others."""

import math

from tulkur.search.beam import Hypothesis
from tulkur.text.tokenizer import Tokenizer
from tulkur.translation.settings import DecodingSettings


def rerank_mbr(
    source: str, hypotheses: list[Hypothesis], tokenizer: Tokenizer, settings: DecodingSettings
) -> list[Hypothesis]:
    """Return the `settings.n_best` best hypotheses. The score becomes their expected utility."""
    from tulkur.metrics.sentence import compute_expected_utility, load_sentence_metric

    texts = [tokenizer.decode(hypothesis.ids) for hypothesis in hypotheses]
    metric = load_sentence_metric(settings.mbr_metric, "--mbr-metric")
    # Samples occur as often as they are probable, but a beam has each hypothesis once.
    max_log_probability = max(hypothesis.log_probability for hypothesis in hypotheses)
    weights = [
        1.0 if settings.sample else math.exp(hypothesis.log_probability - max_log_probability)
        for hypothesis in hypotheses
    ]
    utilities = compute_expected_utility(texts, weights, source, metric)
    reranked = [
        hypothesis._replace(score=utility)
        for utility, hypothesis in zip(utilities, hypotheses, strict=True)
    ]
    reranked.sort(key=lambda hypothesis: -hypothesis.score)
    return reranked[: settings.n_best or 1]
