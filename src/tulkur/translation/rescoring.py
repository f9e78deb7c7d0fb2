"""Reranks n-best lists with additional models, and tunes the feature weights."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tulkur.errors import TulkurError
from tulkur.metrics.evaluate import CorpusMetric
from tulkur.translation.results import Translation
from tulkur.translation.translator import Translator

WEIGHT_GRID = (0.0, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0)
TUNING_ROUNDS = 3
# Marian may put an alignment and word scores between the text and the features.
_N_BEST_LINE = re.compile(
    r"\s*(?P<id>\d{1,12}) \|\|\| ?(?P<text>.*?) ?"
    r"(?:\|\|\| (?:(?:\d+-\d+ )+| ))?(?:\|\|\| WordScores=[^|]*)?"
    r"\|\|\| (?P<features>(?:[^\s|]+= \S+ +)+)\|\|\| \S+\s*"
)


class NBestList(NamedTuple):
    """The candidate translations of one source, and their feature values."""

    texts: list[str]
    features: np.ndarray  # [candidates, features]

    def compute_scores(self, weights: Sequence[float]) -> np.ndarray:
        """Return each candidate's weighted feature sum, divided by its word count plus one."""
        feature_count = self.features.shape[1]
        if len(weights) != feature_count:
            raise TulkurError(
                f"expected {feature_count} weights (one per feature), got {len(weights)}"
            )
        lengths = [len(text.split()) + 1 for text in self.texts]
        return np.asarray(self.features @ weights / lengths)

    def rank_candidates(self, weights: Sequence[float]) -> list[Translation]:
        """Return the candidates with the scores of `compute_scores`, best first."""
        scores = self.compute_scores(weights)
        return [
            Translation(self.texts[index], scores[index], tuple(self.features[index]), False)
            for index in np.argsort(-scores, kind="stable")
        ]


class _Candidate(NamedTuple):
    sentence_id: int
    text: str
    features: list[float]


def _parse_candidate(line: str) -> _Candidate | None:
    match = _N_BEST_LINE.fullmatch(line)
    if match is None:
        return None
    try:
        features = list(map(float, match["features"].split()[1::2]))
    except ValueError:
        return None
    return _Candidate(int(match["id"]), match["text"], features)


def _iter_candidates(lines: Iterable[str], file_name: str) -> Iterator[_Candidate]:
    feature_count = 0
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        location = f"{file_name}, line {line_number}"
        candidate = _parse_candidate(line)
        if candidate is None:
            raise TulkurError(f"{location}: expected id ||| text ||| F0= x ||| score")
        feature_count = feature_count or len(candidate.features)
        if len(candidate.features) != feature_count:
            raise TulkurError(
                f"{location}: expected {feature_count} features, got {len(candidate.features)}"
            )
        yield candidate


def read_n_best(lines: Iterable[str], file_name: str) -> Iterator[NBestList]:
    """Parse Marian's n-best format, in which sentence ids count up from 0.

    Raises:
        TulkurError: If a line is malformed or an id is out of order. It names `file_name`.
    """
    groups = groupby(_iter_candidates(lines, file_name), lambda candidate: candidate.sentence_id)
    for expected_id, (sentence_id, candidates) in enumerate(groups):
        if sentence_id != expected_id:
            raise TulkurError(f"{file_name}: expected sentence id {expected_id}, got {sentence_id}")
        _, texts, features = zip(*candidates, strict=True)
        yield NBestList(list(texts), np.array(features))


def add_feature(
    n_best_lists: Sequence[NBestList], sources: Sequence[str], translator: Translator
) -> list[NBestList]:
    """Return `n_best_lists` with one more feature: the log-probability under `translator`."""
    pairs = [
        (source, text)
        for source, n_best in zip(sources, n_best_lists, strict=True)
        for text in n_best.texts
    ]
    scores = (score or 0.0 for score in translator.score(pairs))
    extended_lists = []
    for n_best in n_best_lists:
        column = [next(scores) for _ in n_best.texts]
        extended_lists.append(NBestList(n_best.texts, np.column_stack([n_best.features, column])))
    return extended_lists


def select_best_texts(n_best_lists: Iterable[NBestList], weights: Sequence[float]) -> list[str]:
    """Return the highest-scoring candidate of each list under the feature `weights`."""
    return [n_best.texts[n_best.compute_scores(weights).argmax()] for n_best in n_best_lists]


def tune_weights(n_best_lists: Sequence[NBestList], metric: CorpusMetric) -> list[float]:
    """Return feature weights that maximize `metric`, by coordinate ascent over `WEIGHT_GRID`.

    The first weight stays 1, because only the ratios affect the ranking.
    """

    @cache
    def evaluate_weights(weights: tuple[float, ...]) -> float:
        return metric.compute_score(
            metric.compute_statistics(select_best_texts(n_best_lists, weights)).sum(axis=0)
        )

    weights = (1.0,) * n_best_lists[0].features.shape[1]
    for _ in range(TUNING_ROUNDS):
        for index in range(1, len(weights)):
            variants = [(*weights[:index], value, *weights[index + 1 :]) for value in WEIGHT_GRID]
            weights = max([weights, *variants], key=evaluate_weights)
    return list(weights)
