"""The criteria by which `filter` keeps a pair: a score threshold, and optionally a budget."""

from collections.abc import Iterator

import numpy as np

from tulkur.errors import TulkurError
from tulkur.filtering.noise.classifier import DEFAULT_THRESHOLD
from tulkur.filtering.noise.score_store import ScoreStore
from tulkur.filtering.noise.scores import SCORE_DIGITS, PairScores, compute_pair_scores
from tulkur.filtering.noise.settings import FilterSettings
from tulkur.filtering.selection import Budget, ScoredChunk
from tulkur.text.languages import Language


class FilterSelection:
    """The `Selection` of `filter`.

    Attributes:
        budget_column: The column of word counts that the `words` option limits.
        calibrated_threshold: Below this score, a pair's reason is its likeliest defect.
        threshold: The minimum score of a kept pair.
    """

    score_digits = SCORE_DIGITS

    def __init__(self, store: ScoreStore, settings: FilterSettings, uses_models: bool) -> None:
        self.store = store
        self.settings = settings
        self.uses_models = uses_models
        metadata = store.metadata
        self.use_dual_cross_entropy = settings.formula == "paper"
        if self.use_dual_cross_entropy and "forward" not in metadata.model_roles:
            raise TulkurError(
                "--formula paper requires translation models, and there is too little text to "
                "train them; provide more with --clean"
            )
        source_language, target_language = (
            Language(code or "").base for code in metadata.declared_languages or metadata.languages
        )
        is_only_source_english = source_language == "en" and target_language != "en"
        self.budget_column = "source_words" if is_only_source_english else "target_words"

        self.is_calibrated = bool(metadata.classifiers or settings.encoder)
        self.calibrated_threshold = DEFAULT_THRESHOLD if self.is_calibrated else 0.0
        if self.use_dual_cross_entropy:
            self.calibrated_threshold = round(metadata.dual_cross_entropy_threshold, SCORE_DIGITS)
        self.budget: Budget | None = None
        self.threshold = self.calibrated_threshold
        if settings.keep is not None or settings.words is not None:
            self.budget = Budget(max_cost=settings.words, pair_fraction=settings.keep or 0)
            self.threshold = 0.0
        if settings.min_score is not None:
            self.threshold = settings.min_score

    def iter_chunks(self) -> Iterator[ScoredChunk[PairScores]]:
        """Yield the scores of all pairs. A pair costs 1, or its words if the budget is in words."""
        settings = self.settings
        for start, count in self.store.iter_blocks():
            pair_scores = compute_pair_scores(
                self.store,
                start,
                count,
                use_neural_scores=self.uses_models,
                use_dual_cross_entropy=self.use_dual_cross_entropy,
                use_domain_score=bool(settings.domain or settings.domain_model),
            )
            columns = pair_scores.columns
            scores = columns["score"]
            is_candidate = (scores > 0) & (scores >= self.threshold)
            costs = 1 if settings.words is None else columns[self.budget_column]
            is_defective = (scores < self.calibrated_threshold) | (scores == 0)
            reasons = np.where(is_defective, pair_scores.defects, "others score higher")
            yield ScoredChunk(
                start, columns, np.where(is_candidate, costs, 0), reasons, pair_scores
            )

    def describe_method(self) -> str:
        """Return the report's sentence on the score and the threshold."""
        if self.use_dual_cross_entropy:
            method = "the paper's formula"
        elif self.is_calibrated:
            method = "the chance that a pair is good"
        else:
            method = "the share of aligned words, as there are too few pairs to calibrate on"
        return f"The score is {method}, and the threshold is {self.threshold:g}."
