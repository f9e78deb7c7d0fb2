"""Scoring a model on the validation set, with the same `Translator` that users run."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.tagger_model import split_tagger
from tulkur.encoding.tagger import Tagger
from tulkur.metrics.evaluate import evaluate
from tulkur.metrics.sentence import UserMetric
from tulkur.settings import InferenceSettings
from tulkur.training.distributed import DistributedContext
from tulkur.translation.translator import Translator
from tulkur.utils.plugins import load_function

BUILT_IN_METRICS = ("chrf", "bleu", "cross-entropy")


class MetricFunctions(NamedTuple):
    """The user-defined functions for `metric` and `risk`. None means that the name is used."""

    validation: UserMetric | None = None
    risk: UserMetric | None = None


def load_validation_metric(name: str) -> UserMetric | None:
    """Import `module:function` or `file.py:function`. Return None for a built-in metric."""
    if name in BUILT_IN_METRICS:
        return None
    return load_function(name, "--metric", "".join(f"{metric}, " for metric in BUILT_IN_METRICS))


class Validator:
    """Scores models on `pairs`, and compares their scores by `metric_name`.

    In a multilingual run, `directions` has the `direction` and the number of `pairs` of each
    consecutive part of `pairs`.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[str, str]],
        metric_name: str,
        metric_function: UserMetric | None,
        context: DistributedContext,
        directions: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.pairs = pairs
        self.metric_name = metric_name
        self.metric_function = metric_function
        self.context = context
        self.directions = directions

    def __call__(self, model: Model) -> dict[str, float]:
        """Return the cross-entropy, and unless that is the metric, BLEU and the metric.

        With several directions, each is the mean over them, and a key such as `chrf en:de` has the
        metric of one direction.
        """
        if model.config.is_tagger:
            runtime = InferenceSettings(
                device=str(self.context.device), threads=self.context.threads
            )
            tagger = Tagger(split_tagger(model), runtime)
            return {"cross-entropy": tagger.compute_cross_entropy(self.pairs)}
        translator = Translator(
            model,
            # With a prefix, a line without a language token is scored too.
            source_prefix=None if self.directions else model.source_prefix,
            device=str(self.context.device),
            threads=self.context.threads,
        )
        if not self.directions:
            return self._score_pairs(translator, self.pairs)
        remaining_pairs = iter(self.pairs)
        scores_by_direction = {
            ":".join(part["direction"]): self._score_pairs(
                translator.with_languages(*part["direction"]),
                list(islice(remaining_pairs, part["pairs"])),
            )
            for part in self.directions
        }
        all_scores = list(scores_by_direction.values())
        mean_scores = {name: fmean(scores[name] for scores in all_scores) for name in all_scores[0]}
        return mean_scores | {
            f"{self.metric_name} {direction}": scores[self.metric_name]
            for direction, scores in scores_by_direction.items()
        }

    def _score_pairs(
        self, translator: Translator, pairs: Sequence[tuple[str, str]]
    ) -> dict[str, float]:
        log_probs = [
            log_prob for sentence in translator.token_scores(pairs) for log_prob in sentence
        ]
        scores = {"cross-entropy": -math.fsum(log_probs) / max(1, len(log_probs))}
        if self.metric_name == "cross-entropy":
            return scores
        sources = [source for source, _ in pairs]
        references = [reference for _, reference in pairs]
        translations = [best.text for best, *_ in translator.stream(sources, warn=False)]
        scores["bleu"] = evaluate("bleu", translations, [references]).score
        if self.metric_function:
            scores[self.metric_name] = float(self.metric_function(translations, references))
        elif self.metric_name == "chrf":
            scores["chrf"] = evaluate("chrf", translations, [references]).score
        return scores

    def is_better(self, scores: dict[str, float], other_scores: dict[str, float]) -> bool:
        """Return whether `scores` is strictly better than `other_scores`.

        Cross-entropy breaks ties, such as a BLEU of 0 early in a run. NaN is the worst value.
        """
        return self._get_sort_key(scores) > self._get_sort_key(other_scores)

    def _get_sort_key(self, scores: dict[str, float]) -> tuple[float, float]:
        value = 0.0 if self.metric_name == "cross-entropy" else scores[self.metric_name]
        return -math.inf if math.isnan(value) else value, -scores["cross-entropy"]
