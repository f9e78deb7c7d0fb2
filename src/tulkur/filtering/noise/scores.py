"""Computes each pair's final score from the stored records.

Adequacy (dual conditional cross-entropy) and the domain score are those of Junczys-Dowmunt (2018).
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tulkur.filtering.job import LEADING_COLUMNS, WORD_COUNT_COLUMNS
from tulkur.filtering.noise.encoder_stage import combine_log_odds
from tulkur.filtering.noise.features import LEXICAL_SCORE, NAME_CONFLICT, WORD_COUNT
from tulkur.filtering.noise.negatives import NOISE_TYPES
from tulkur.filtering.noise.rules import PASSED, REASON_CODES, REJECTION_REASONS
from tulkur.filtering.noise.score_store import MODEL_ROLES, FilterMetadata, ScoreStore
from tulkur.filtering.quality.formulas import DEFECTS
from tulkur.filtering.selection import Columns

MIN_DOMAIN_SCORE = 0.25  # a lower score becomes 0
SCORE_DIGITS = 6
MAX_LOG_ODDS = 100.0
_NOISE_TYPE_NAMES = [noise_type.name for noise_type in NOISE_TYPES]
MISALIGNED = _NOISE_TYPE_NAMES.index("misaligned")
NAMES_DIFFER = _NOISE_TYPE_NAMES.index("names differ")
# Recalibration on the odd lines of human-labeled sets. People also reject pairs that diverge in
# meaning less than any synthetic noise. The log-odds against that are linear in the similarity.
DIVERGENCE_SLOPE = 0.3
DIVERGENCE_INTERCEPT = 0.3
NOISE_INTERCEPT = 0.45
NAME_CONFLICT_WEIGHT = 2.2  # short lines from one template often differ only in their names
SHORT_PAIR_WORD_COUNT = 20


class Stage(IntEnum):
    """The stages that can reject a pair, in the order in which they run."""

    RULES = 0
    TEST_SETS = 1
    DUPLICATES = 2
    LANGUAGE = 3
    ALIGNER = 4
    NEURAL = 5
    ENCODER = 6
    CUSTOM_SCORERS = 7
    SELECTION = 8  # only the budget or the user's threshold rejects the pair


_STAGE_BY_REASON = {
    "in a test set": Stage.TEST_SETS,
    "duplicate": Stage.DUPLICATES,
    "near duplicate": Stage.DUPLICATES,
    "wrong language": Stage.LANGUAGE,
}
_STAGE_BY_CODE = np.array([_STAGE_BY_REASON.get(name, Stage.RULES) for name in REJECTION_REASONS])
_REASON_BY_CODE = np.array(REJECTION_REASONS, object)
_REASON_BY_NOISE_TYPE = np.array(_NOISE_TYPE_NAMES, object)
_CHANGES_FORM = np.array([noise_type.changes_form for noise_type in NOISE_TYPES])


class Classification(NamedTuple):
    """The evidence on consecutive pairs. Each field is [pairs]."""

    log_odds: np.ndarray  # that a pair is good
    form_log_odds: np.ndarray  # that it is good, against the noise types that change its form
    defects: np.ndarray  # str: the name of the likeliest defect


class PairScores(NamedTuple):
    """The scores of consecutive pairs."""

    columns: Columns  # a measure is NaN for a pair that its stage skipped
    defects: np.ndarray  # str [pairs]: the likeliest defect, which is the reason for a low score
    stages: np.ndarray  # [pairs]: the `Stage` that detected the defect


class ScoreFactor(NamedTuple):
    """A multiplier of the score, and the defect to report if it is the lowest factor."""

    values: np.ndarray  # [pairs]; NaN counts as 1
    defect: str
    stage: Stage


def compute_adequacy(forward_entropy: np.ndarray, backward_entropy: np.ndarray) -> np.ndarray:
    """Return a score from 0 to 1 that is high if both cross-entropies are low and similar."""
    disagreement = np.abs(forward_entropy - backward_entropy)
    return np.asarray(np.exp(-(disagreement + (forward_entropy + backward_entropy) / 2)))


def compute_domain_score(domain_entropy: np.ndarray, corpus_entropy: np.ndarray) -> np.ndarray:
    """Return the ratio of corpus perplexity to in-domain perplexity, clipped at 1."""
    ratio = np.exp(np.minimum(corpus_entropy - domain_entropy, 0))
    return np.where(ratio < MIN_DOMAIN_SCORE, 0.0, ratio)


def compute_neural_columns(neural_records: np.ndarray, roles: Sequence[str]) -> Columns:
    """Return the cross-entropy for each of `roles`, and the scores that follow from them."""
    entropies = dict(zip(MODEL_ROLES, neural_records["entropies"].T.astype(float), strict=True))
    columns = {f"{role}_entropy": entropies[role] for role in MODEL_ROLES if role in roles}
    if "forward" in roles:
        columns["adequacy"] = compute_adequacy(entropies["forward"], entropies["backward"])
    if "domain" in roles:
        columns["domain"] = compute_domain_score(entropies["domain"], entropies["corpus"])
    return columns


def compute_dual_cross_entropy_score(neural_columns: Columns) -> np.ndarray:
    """Return adequacy times the domain score, or 0 for a pair that was not scored."""
    return np.nan_to_num(neural_columns["adequacy"] * neural_columns.get("domain", 1.0))


def build_classifier_inputs(
    alignment_features: np.ndarray, neural_records: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features [pairs, features] and word counts [pairs] for a `NoiseClassifier`."""
    features = [np.delete(alignment_features, WORD_COUNT, axis=1)]
    if neural_records is not None:
        features.append(neural_records["features"])
    return np.hstack(features), alignment_features[:, WORD_COUNT]


def classify_pairs(
    metadata: FilterMetadata,
    alignment_features: np.ndarray,
    neural_records: np.ndarray | None = None,
) -> Classification:
    """Apply the first classifier, or with `neural_records` the second. A NaN input gives NaN."""
    pair_count = len(alignment_features)
    if not metadata.classifiers:
        no_evidence = np.zeros(pair_count)
        defects = np.full(pair_count, NOISE_TYPES[MISALIGNED].name, object)
        return Classification(no_evidence, no_evidence + MAX_LOG_ODDS, defects)
    classifier = metadata.load_classifiers()[0 if neural_records is None else 1]
    noise_log_odds = classifier.compute_noise_log_odds(
        *build_classifier_inputs(alignment_features, neural_records)
    )
    is_recalibrated = metadata.scheme.is_recalibrated
    brevity = np.minimum(1, SHORT_PAIR_WORD_COUNT / alignment_features[:, WORD_COUNT].clip(1))
    if is_recalibrated:  # a long pair often has a name that is translated, and not copied
        noise_log_odds[NAMES_DIFFER] += 2 * np.log(brevity)
    noise_odds = np.exp(noise_log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))
    log_odds = -np.log(noise_odds.sum(axis=0))
    if is_recalibrated:
        name_penalties = NAME_CONFLICT_WEIGHT * brevity * alignment_features[:, NAME_CONFLICT]
        similarities = classifier.compute_similarity(noise_log_odds)
        equivalence_log_odds = DIVERGENCE_SLOPE * similarities + DIVERGENCE_INTERCEPT
        with np.errstate(invalid="ignore"):  # a skipped pair is NaN
            log_odds = -np.logaddexp(
                name_penalties - log_odds - NOISE_INTERCEPT, -equivalence_log_odds
            )
    form_log_odds = -np.log(noise_odds[_CHANGES_FORM[: len(noise_odds)]].sum(axis=0))
    defects = _REASON_BY_NOISE_TYPE[noise_log_odds.argmax(axis=0)]
    return Classification(log_odds, form_log_odds, defects)


def convert_to_probabilities(log_odds: np.ndarray) -> np.ndarray:
    """Apply the logistic function."""
    return np.asarray(1 / (1 + np.exp(-log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))))


def _score_by_alignment(
    metadata: FilterMetadata, features: np.ndarray, classification: Classification
) -> np.ndarray:
    """Return the fast scores. Without a classifier, they are the lexical scores."""
    if metadata.classifiers:
        return convert_to_probabilities(classification.log_odds)
    return features[:, LEXICAL_SCORE].astype(float)


def compute_fast_scores(store: ScoreStore, start: int, count: int) -> np.ndarray:
    """Return [count]: the score by the aligner alone, or 0 for a pair that fails a check."""
    features = store.alignment_records.read(start, count)["features"]
    scores = _score_by_alignment(store.metadata, features, classify_pairs(store.metadata, features))
    return np.where(store.passes_checks(start, count), scores, 0)


def _add_neural_evidence(fast: Classification, neural: Classification) -> Classification:
    """Average the log-odds. Unlike the aligner, small models fail on names and new domains."""
    is_scored = ~np.isnan(neural.log_odds)
    return Classification(
        np.where(is_scored, (fast.log_odds + neural.log_odds) / 2, fast.log_odds),
        np.where(is_scored, (fast.form_log_odds + neural.form_log_odds) / 2, fast.form_log_odds),
        np.where(is_scored, neural.defects, fast.defects),
    )


def _add_encoder_evidence(
    classification: Classification, records: np.ndarray, offset: float
) -> Classification:
    """Return `classification`, updated for the pairs that have one of `records`."""
    log_odds, form_log_odds, defects = (array.copy() for array in classification)
    indices = np.flatnonzero(~np.isnan(records["log_odds"]))
    encoder_log_odds = records["log_odds"][indices].astype(float)
    log_odds[indices] = combine_log_odds(
        encoder_log_odds, offset, log_odds[indices], form_log_odds[indices]
    )
    indices = indices[encoder_log_odds + offset < classification.log_odds[indices]]
    defects[indices] = np.array(DEFECTS, object)[records["defect"][indices].astype(int)]
    return Classification(log_odds, form_log_odds, defects)


def compute_pair_scores(
    store: ScoreStore,
    start: int,
    count: int,
    *,
    use_neural_scores: bool,
    use_dual_cross_entropy: bool,
    use_domain_score: bool,
) -> PairScores:
    """Combine the records of all stages for `count` pairs from index `start`.

    The score is 0 only for a pair that fails a check or has a factor of 0. Dual cross-entropy
    always includes the domain score; `use_domain_score` adds it to the calibrated score.
    """
    metadata = store.metadata
    alignment_records = store.alignment_records.read(start, count)
    features = alignment_records["features"]
    reason_codes = store.reason_codes.read(start, count)
    is_wrong_language = (reason_codes == PASSED) & (alignment_records["language"] == 0)
    reason_codes[is_wrong_language] = REASON_CODES["wrong language"]
    classification = classify_pairs(metadata, features)
    scores = _score_by_alignment(metadata, features, classification)
    stages = np.full(count, Stage.ALIGNER)
    columns = {
        "language": alignment_records["language"],
        "alignment": features[:, LEXICAL_SCORE],
        "fast_score": scores,
    }

    factors = []
    if use_neural_scores and metadata.model_roles:
        neural_records = store.neural_records.read(start, count)
        columns |= compute_neural_columns(neural_records, metadata.model_roles)
        if len(metadata.classifiers) > 1:
            neural_classification = classify_pairs(metadata, features, neural_records)
            classification = _add_neural_evidence(classification, neural_classification)
            scores = convert_to_probabilities(classification.log_odds)
            stages[~np.isnan(neural_classification.log_odds)] = Stage.NEURAL
        if use_dual_cross_entropy:
            scores = np.nan_to_num(columns["adequacy"])
        if "domain" in columns and (use_dual_cross_entropy or use_domain_score):
            factors.append(ScoreFactor(columns["domain"], "out of domain", Stage.NEURAL))
    if store.encoder_records is not None:
        encoder_records = store.encoder_records.read(start, count)
        offset = metadata.encoder_offsets[store.encoder_digest]
        classification = _add_encoder_evidence(classification, encoder_records, offset)
        is_encoded = ~np.isnan(encoder_records["log_odds"])
        scores = np.where(is_encoded, convert_to_probabilities(classification.log_odds), scores)
        stages[is_encoded] = Stage.ENCODER
        columns["similarity"] = encoder_records["similarity"]
        columns["encoder_score"] = convert_to_probabilities(encoder_records["log_odds"] + offset)
    for name, records in store.custom_records:
        while name in (*columns, *LEADING_COLUMNS, *WORD_COUNT_COLUMNS):
            name += "_"
        columns[name] = records.read(start, count).astype(float)
        factors.append(ScoreFactor(columns[name], f"low {name}", Stage.CUSTOM_SCORERS))

    defects = classification.defects
    fails_check = reason_codes != PASSED
    is_excluded = fails_check | (scores == 0) if use_dual_cross_entropy else fails_check
    min_factors = scores
    for factor in factors:
        values = np.nan_to_num(factor.values, nan=1.0)
        is_lowest = values < min_factors
        defects[is_lowest] = factor.defect
        stages[is_lowest] = factor.stage
        min_factors = np.minimum(min_factors, values)
        scores = scores * values
        is_excluded = is_excluded | (values == 0)
    defects[fails_check] = _REASON_BY_CODE[reason_codes[fails_check]]
    stages[fails_check] = _STAGE_BY_CODE[reason_codes[fails_check]]
    positive_scores = np.maximum(scores.round(SCORE_DIGITS), 10.0**-SCORE_DIGITS)
    scores = np.where(is_excluded, 0.0, positive_scores)
    word_counts = store.rule_records.read(start, count)["word_counts"]
    columns.update(zip(WORD_COUNT_COLUMNS, word_counts.T, strict=True))
    return PairScores({"score": scores} | columns, defects, stages)
