"""Minimum risk training (Shen et al. 2016), as weighted cross-entropy on the model's samples.

The risk is the sum over samples of Q(y) * -metric(y), where Q is a softmax of alpha * log P(y). Its
gradient is that of each sample's cross-entropy, weighted by alpha * Q(y) * (metric(y) - the mean).
"""

from collections.abc import Sequence

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.metrics.sentence import SentenceMetric
from tulkur.networks.inputs import split_streams
from tulkur.search.settings import SearchSettings
from tulkur.training.dataset import Example
from tulkur.training.distributed import DistributedContext
from tulkur.training.settings import MinimumRiskSettings
from tulkur.translation.engine import InferenceEngine
from tulkur.translation.settings import ModelSettings

MAX_METRIC_SCORE = 100


def compute_risk_weights(
    log_probs: np.ndarray, metric_scores: np.ndarray, alpha: float
) -> tuple[np.ndarray, float]:
    """Return each sample's loss weight, without the factor `alpha`, and the expected score.

    `log_probs`, `metric_scores` and the weights have the shape [samples].
    """
    probabilities = np.exp(alpha * (log_probs - log_probs.max()))
    probabilities /= probabilities.sum()
    expected_score = float(probabilities @ metric_scores)
    return probabilities * (metric_scores - expected_score), expected_score


class MinimumRiskSampler:
    """Replaces reference translations with samples from the model, weighted by `metric`."""

    def __init__(
        self,
        metric: SentenceMetric,
        settings: MinimumRiskSettings,
        seed: int,
        context: DistributedContext,
    ) -> None:
        self.metric = metric
        self.settings = settings
        self.rank = context.rank
        self.model_settings = ModelSettings(device=str(context.device), threads=context.threads)
        self.search_settings = SearchSettings(
            sample=True,
            n_best=settings.risk_samples,
            seed=seed,
            temperature=settings.risk_temperature,
            max_length_factor=2,
        )

    def __call__(
        self, model: Model, references: Sequence[Example], update: int
    ) -> tuple[list[Example], float]:
        """Return the distinct samples as weighted examples, and the risk summed over sources.

        The risk of one source is 100 minus its expected metric score.
        """
        sources = [reference.source.tolist() for reference in references]
        random_keys = [(update, self.rank, index) for index in range(len(references))]
        engine = InferenceEngine([model], self.model_settings)
        sample_lists = engine.search(sources, self.search_settings, random_keys)
        examples = []
        total_expected_score = 0.0
        for reference, all_samples in zip(references, sample_lists, strict=True):
            samples = list({tuple(sample.ids): sample for sample in all_samples}.values())
            log_probs = np.array([sample.log_probability for sample in samples])
            scores = self._score_samples(model, reference, [sample.ids for sample in samples])
            sample_weights, expected_score = compute_risk_weights(
                log_probs, scores / MAX_METRIC_SCORE, self.settings.risk_alpha
            )
            total_expected_score += MAX_METRIC_SCORE * expected_score
            targets = [
                np.array([*sample.ids, model.target.eos_id] if sample.ended else sample.ids, "i4")
                for sample in samples
            ]
            targets.append(reference.target)
            target_weights = [*sample_weights, self.settings.risk_mix]
            data_weight = reference.weights.mean() if len(reference.weights) else 1
            examples += [
                Example(reference.source, target, np.array([weight * data_weight], np.float32))
                for target, weight in zip(targets, target_weights, strict=True)
                if weight
            ]
        return examples, MAX_METRIC_SCORE * len(references) - total_expected_score

    def _score_samples(
        self, model: Model, reference: Example, samples: list[list[int]]
    ) -> np.ndarray:
        """Return the metric scores [samples] against the reference translation."""
        source_text = model.source.decode(split_streams(reference.source)[0][:-1].tolist())
        reference_text = model.target.decode(reference.target[:-1].tolist())
        sample_texts = [model.target.decode(sample) for sample in samples]
        return self.metric(sample_texts, [reference_text], source_text)[:, 0]
