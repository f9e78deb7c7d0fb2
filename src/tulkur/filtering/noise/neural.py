"""Each pair's cross-entropy under two inverse translation models and two language models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.filtering.noise.features import MAX_DEFICIT, SUMMARY_NAMES, summarize_word_scores
from tulkur.filtering.noise.models import compute_fold
from tulkur.filtering.noise.sampling import TextPair
from tulkur.filtering.noise.score_store import MODEL_ROLES, NEURAL_RECORD, TRANSLATION_ROLES
from tulkur.filtering.noise.surface import normalize_text
from tulkur.translation.translator import Translator
from tulkur.utils.parallel import ChunkFn, WorkerResources

UNIGRAM_SMOOTHING = 0.3
EOS_LOG_PROB = MAX_DEFICIT  # the column of the summary that this feature replaces


class LoadedModel(NamedTuple):
    """A model in a worker."""

    translator: Translator
    unigram_log_probs: np.ndarray  # [target vocabulary]


@dataclass(frozen=True)
class NeuralScorer:
    """A `WorkerInitializer` whose chunk function returns a `NEURAL_RECORD` for each pair."""

    models: dict[str, list[Model]]
    """For each role, one model, or one for each fold. Model i was not trained on fold i."""
    languages: tuple[str, str] | None
    unigram_sample: list[TextPair]

    def __call__(self, resources: WorkerResources) -> ChunkFn:
        loaded_models = {
            role: [self._load_model(model, role, resources) for model in self.models[role]]
            for role in MODEL_ROLES
            if role in self.models
        }
        return partial(_score_pairs, loaded_models)

    def _load_model(self, model: Model, role: str, resources: WorkerResources) -> LoadedModel:
        source_language, target_language = _orient_pair(self.languages or (None, None), role)
        translator = Translator(
            model,
            source_language=source_language,
            target_language=target_language,
            threads=resources.threads,
            device=resources.device,
        )
        return LoadedModel(translator, self._estimate_unigram_log_probs(model, role))

    def _estimate_unigram_log_probs(self, model: Model, role: str) -> np.ndarray:
        counts = np.full(model.config.target_vocabulary, UNIGRAM_SMOOTHING)
        if role in TRANSLATION_ROLES:
            for pair in self.unigram_sample:
                _, target = _orient_pair(pair, role)
                np.add.at(counts, [*model.target.encode(target), model.target.eos_id], 1)
        return np.log(counts / counts.sum())


def _orient_pair[Side](pair: tuple[Side, Side], role: str) -> tuple[Side, Side]:
    """Return the input and the output of the model in `role`."""
    source, target = pair
    return (target, source) if role == "backward" else (source, target)


def _score_pairs(models: dict[str, list[LoadedModel]], rows: Sequence[Sequence[str]]) -> np.ndarray:
    """Return a `NEURAL_RECORD` for each row.

    A row is a source and a target. A negative also has the source of the pair that it was generated
    from, which determines its fold.
    """
    pairs = []
    row_folds = []
    for source, target, *parent_source in rows:
        source = normalize_text(source)
        pairs.append((source, normalize_text(target)))
        row_folds.append(compute_fold(parent_source[0] if parent_source else source))
    folds = np.array(row_folds)
    records = np.zeros(len(rows), NEURAL_RECORD)
    records["entropies"] = np.nan
    token_counts = {role: np.ones(len(rows)) for role in MODEL_ROLES}
    for role, role_models in models.items():
        role_index = MODEL_ROLES.index(role)
        for fold, model in enumerate(role_models):
            indices = np.flatnonzero(folds % len(role_models) == fold)
            if not len(indices):
                continue
            token_ids, pair_log_probs = model.translator.score_tokens(
                _orient_pair(pairs[index], role) for index in indices
            )
            log_probs = np.concatenate(pair_log_probs).astype(float)
            lengths = np.array(list(map(len, token_ids)), np.int64)
            ends = lengths.cumsum()
            token_counts[role][indices] = lengths
            # Both language models are normalized by the same count, since their tokenizers differ.
            divisors = token_counts["domain" if role == "corpus" else role][indices]
            log_prob_sums = np.add.reduceat(log_probs, ends - lengths)
            records["entropies"][indices, role_index] = -log_prob_sums / divisors
            if role in TRANSLATION_ROLES:
                # Each token's pointwise mutual information with the other side. Unlike
                # cross-entropy, it is comparable across domains.
                unigram_log_probs = model.unigram_log_probs[np.concatenate(token_ids)]
                mutual_information = np.clip(log_probs - unigram_log_probs, -4, 6)
                features = summarize_word_scores(mutual_information - 1, lengths)
                features[:, EOS_LOG_PROB] = np.maximum(log_probs[ends - 1], -10)
                offset = len(SUMMARY_NAMES) * role_index
                records["features"][indices, offset : offset + len(SUMMARY_NAMES)] = features
    return records
