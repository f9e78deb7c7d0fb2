"""Tuning a corrector's weights and margin on development data."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, starmap
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np

from tulkur.correction.calibration import ConfidenceCurve, fit_confidence_curve
from tulkur.correction.candidates import Features, LineCandidates
from tulkur.correction.config import DEFAULT_FEATURE_WEIGHTS, CorrectorConfig
from tulkur.correction.edit_generator import EditGenerator, find_other_languages
from tulkur.correction.feature_weights import fit_feature_weights, fit_weights_without_typos
from tulkur.formats.m2 import AnnotatedSentence
from tulkur.metrics.evaluate import create_edit_metric
from tulkur.metrics.maxmatch import count_sentence_edits
from tulkur.text.token_edits import TokenEdit, apply_token_edits
from tulkur.translation.rescoring import tune_weights
from tulkur.translation.settings import RuntimeSettings

log = logging.getLogger(__name__)
MARGINS = np.arange(0, 12, 0.1).round(1).tolist()
MAX_MARGINS_EVALUATED = 50
COOCCURRENCE_WEIGHTS = (0.0, 0.1, 0.25, 0.5, 1.0)
MIN_FITTED_EDITS = 200  # with fewer candidates, the features keep their default weights
MIN_TYPO_FIT_IMPROVEMENT = 1.0  # in F0.5, for which a fitted weight replaces `TYPO_WEIGHT`
LANGUAGE_MODEL_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5)
# Shorter sentences are seldom edited, and would understate the false positive rate.
MIN_CLEAN_SENTENCE_TOKENS = 12
ONE_SIDED_Z_SCORE = 1.645  # for 95% confidence that unseen clean text stays within the limit
MAX_MISIDENTIFIED_FRACTION = 0.01  # of the clean sentences


def list_allowed_margins(clean_gains: np.ndarray, max_false_positive_rate: float) -> list[float]:
    """Return the margins that edit significantly less than `max_false_positive_rate` of sentences.

    `clean_gains`, of shape [sentences], has the highest gain of an edit in each clean sentence. If
    no value of `MARGINS` is high enough, the result is the lowest integer that is.
    """
    expected_count = max_false_positive_rate * len(clean_gains)
    deviation = math.sqrt(expected_count * (1 - max_false_positive_rate))
    allowed_count = max(0, math.floor(expected_count - ONE_SIDED_Z_SCORE * deviation))
    margins = [margin for margin in MARGINS if np.sum(clean_gains > margin) <= allowed_count]
    return margins or [float(np.ceil(np.sort(clean_gains)[-1 - allowed_count]))]


def is_gold_edit(sentence: AnnotatedSentence, edit: TokenEdit) -> bool:
    """Return whether M2 matches `edit`, applied alone, with the edits of one annotator."""
    hypothesis = " ".join(apply_token_edits(sentence.tokens, [edit]))
    return any(
        counts.correct == counts.proposed > 0
        for counts in count_sentence_edits(sentence, hypothesis)
    )


def _select_best_config(configs: Iterable[CorrectorConfig]) -> CorrectorConfig:
    """Return the first of `configs` with the highest development F0.5."""
    return max(configs, key=lambda config: config.results["m2"])


class Tuner:
    """Maximizes the M2 F0.5 of the corrector in `directory` on `development_set`.

    The margin is constrained so that at most `max_false_positive_rate` of `clean_sentences` are
    edited.
    """

    def __init__(
        self,
        directory: Path,
        development_set: Sequence[AnnotatedSentence],
        clean_sentences: Sequence[str],
        max_false_positive_rate: float,
        runtime: RuntimeSettings,
    ) -> None:
        self.directory = directory
        self.development_set = development_set
        self.max_false_positive_rate = max_false_positive_rate
        self.runtime = runtime
        self.metric = create_edit_metric("m2", development_set)
        long_sentences = [
            line for line in clean_sentences if len(line.split()) >= MIN_CLEAN_SENTENCE_TOKENS
        ]
        has_enough_long_sentences = 4 * len(long_sentences) > len(clean_sentences)
        self.clean_sentences = long_sentences if has_enough_long_sentences else clean_sentences

    def tune_config(
        self, config: CorrectorConfig, seed_paths: Sequence[str] = ()
    ) -> CorrectorConfig:
        """Return `config` with tuned parameters and with its development scores in `results`.

        The language model and the right-to-left models are used only if they raise the score.
        If there are several `seed_paths`, each of those models is also scored alone.
        """
        is_other_language = find_other_languages(self.clean_sentences, config.language)
        checks_language = sum(is_other_language) < MAX_MISIDENTIFIED_FRACTION * len(
            is_other_language
        )
        config = replace(config, checks_language=checks_language)
        left_to_right_config = replace(config, right_to_left=[])
        run_statistics = {}
        if len(seed_paths) > 1:
            run_statistics = self._evaluate_single_models(left_to_right_config, seed_paths)
        weights = LANGUAGE_MODEL_WEIGHTS if config.language_model else (0.0,)
        best_config = _select_best_config(
            self._tune_edit_selection(replace(left_to_right_config, language_model_weight=weight))
            for weight in weights
        )
        if config.right_to_left:
            rescoring_config = replace(best_config, right_to_left=config.right_to_left)
            best_config = _select_best_config([best_config, self._tune_rescoring(rescoring_config)])
        return replace(best_config, results=best_config.results | run_statistics)

    def _evaluate_single_models(
        self, config: CorrectorConfig, paths: Sequence[str]
    ) -> dict[str, Any]:
        """Return the F0.5 of each ensemble member, with their mean and standard deviation."""
        scores = []
        for path in paths:
            member = CorrectorConfig.from_models([path], self.directory)
            single_config = replace(
                config, models=member.models, taggers=member.taggers, judge=None, trigrams=None
            )
            scores.append(self._tune_edit_selection(single_config).results["m2"])
        log.info(
            "Single runs: mean F0.5 %.2f, standard deviation %.2f.", mean(scores), stdev(scores)
        )
        return {"runs": scores, "mean": mean(scores), "spread": stdev(scores)}

    def _tune_rescoring(self, config: CorrectorConfig) -> CorrectorConfig:
        generator = EditGenerator(config, self.directory, self.runtime)
        assert generator.rewriter
        sources = [
            " ".join(generator.correct_spelling(sentence.tokens))
            for sentence in self.development_set
        ]
        weights = tune_weights(generator.rewriter.generate_n_best_lists(sources), self.metric)
        return self._tune_edit_selection(replace(config, rescoring_weights=weights))

    def _tune_edit_selection(self, config: CorrectorConfig) -> CorrectorConfig:
        """Generate the candidates once, and tune all that selects among them."""
        generator = EditGenerator(config, self.directory, self.runtime)
        lines = [" ".join(sentence.tokens) for sentence in self.development_set]
        development = generator.generate_candidates(lines, tokenized=True)
        clean = generator.generate_candidates(self.clean_sentences, tokenized=True)
        return self.fit_selection(config, development, clean)

    def fit_selection(
        self,
        config: CorrectorConfig,
        development: Sequence[LineCandidates],
        clean: Sequence[LineCandidates],
    ) -> CorrectorConfig:
        """Tune the feature weights, the margin and the confidence on the lines' candidates."""

        def select_weights(candidate_weights: Iterable[dict[str, float]]) -> CorrectorConfig:
            return _select_best_config(
                self._tune_margin(
                    replace(config, feature_weights=weights, cooccurrence_weight=cooccurrence),
                    development,
                    clean,
                )
                for weights in candidate_weights
                for cooccurrence in COOCCURRENCE_WEIGHTS
            )

        datasets = self._label_candidates(development, clean)
        best_config = select_weights(
            [DEFAULT_FEATURE_WEIGHTS, *starmap(fit_weights_without_typos, datasets)]
        )
        if any("typo" in row for features, _ in datasets for row in features):
            fitted_config = select_weights(starmap(fit_feature_weights, datasets))
            if fitted_config.results["m2"] > best_config.results["m2"] + MIN_TYPO_FIT_IMPROVEMENT:
                best_config = fitted_config
        config = best_config
        if config.judge and "judge" not in config.feature_weights:
            log.warning(
                "--judge is not used: it does not raise the development score, or that data has "
                "fewer than %d candidate edits.",
                MIN_FITTED_EDITS,
            )
            config = replace(config, judge=None)
        if "trigrams" not in config.feature_weights:
            config = replace(config, trigrams=None)
        return replace(config, confidence_curve=self._calibrate_confidence(config, development))

    def _label_candidates(
        self, development: Sequence[LineCandidates], clean: Sequence[LineCandidates]
    ) -> list[tuple[list[Features], list[bool]]]:
        """Return the features and labels to fit, without and with the clean sentences, if enough.

        Every edit of a clean sentence counts as wrong. That fit may allow a lower margin.
        """
        features = []
        is_right = []
        for sentence, line in zip(self.development_set, development, strict=True):
            for candidate in chain(*line.edits_by_sentence):
                features.append(candidate.features)
                is_right.append(is_gold_edit(sentence, candidate.edit))
        if len(features) < MIN_FITTED_EDITS:
            return []
        clean_features = [
            candidate.features for line in clean for candidate in chain(*line.edits_by_sentence)
        ]
        return [
            (features, is_right),
            (features + clean_features, is_right + [False] * len(clean_features)),
        ]

    def _calibrate_confidence(
        self, config: CorrectorConfig, development_candidates: Sequence[LineCandidates]
    ) -> ConfidenceCurve:
        gains = []
        is_right = []
        for sentence, candidates in zip(self.development_set, development_candidates, strict=True):
            for scored in candidates.compute_gains(config):
                if scored.gain > 0:
                    gains.append(scored.own_gain)
                    is_right.append(is_gold_edit(sentence, scored.edit))
        return fit_confidence_curve(gains, is_right)

    def _tune_margin(
        self,
        config: CorrectorConfig,
        development_candidates: Sequence[LineCandidates],
        clean_candidates: Sequence[LineCandidates],
    ) -> CorrectorConfig:
        highest_gains = [
            max([0, *(edit.gain for edit in candidates.compute_gains(config))])
            for candidates in clean_candidates
        ]
        clean_gains = np.array(highest_gains or [0])
        margins = list_allowed_margins(clean_gains, self.max_false_positive_rate)
        edits_by_line = [line.compute_gains(config) for line in development_candidates]
        counts_by_margin = {}
        for margin in margins[:MAX_MARGINS_EVALUATED]:
            outputs = []
            for sentence, scored_edits in zip(self.development_set, edits_by_line, strict=True):
                edits = [scored.edit for scored in scored_edits if scored.gain > margin]
                outputs.append(" ".join(apply_token_edits(sentence.tokens, edits)))
            counts_by_margin[margin] = self.metric.compute_statistics(outputs).sum(axis=0)
        best_margin = max(
            counts_by_margin, key=lambda margin: self.metric.compute_score(counts_by_margin[margin])
        )
        counts = counts_by_margin[best_margin]
        results = {"m2": self.metric.compute_score(counts)} | self.metric.compute_details(counts)
        results["clean_changed"] = 100 * float(np.mean(clean_gains > best_margin))
        return replace(config, margin=best_margin, results=results)
