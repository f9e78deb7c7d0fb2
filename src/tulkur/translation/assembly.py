"""Joins the candidates of a line's segments into translations, with their scores and links."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from tulkur.networks.inputs import split_streams
from tulkur.translation.candidates import Candidate
from tulkur.translation.codec import strip_factors
from tulkur.translation.engine import EngineCoroutine, InferenceEngine
from tulkur.translation.results import Translation
from tulkur.translation.segmentation import Line
from tulkur.translation.settings import DecodingSettings
from tulkur.translation.word_scores import SubwordScores, compute_word_links, compute_word_scores


class ScoredCandidate(NamedTuple):
    candidate: Candidate
    log_probabilities: tuple[float, ...]  # one for each model
    token_scores: SubwordScores | None


def get_id_pairs(
    engine: InferenceEngine, candidates: Sequence[Candidate]
) -> list[tuple[list[int], list[int]]]:
    """Return source and target ids. A truncated target gets an end token if one fits."""
    target = engine.target
    return [
        (
            candidate.request.segment.ids,
            [*candidate.hypothesis.ids, target.eos_id][: target.max_tokens],
        )
        for candidate in candidates
    ]


def score_tokens(engine: InferenceEngine, candidates: Sequence[Candidate]) -> list[SubwordScores]:
    """Return each candidate's token log-probabilities and its attention, without the prefix."""
    pairs = get_id_pairs(engine, candidates)
    results = []
    for candidate, (source, target), scores, attention in zip(
        candidates, pairs, *engine.score_targets(pairs, attention=True), strict=True
    ):
        source = split_streams(source)[0].tolist()
        scores[_count_tokens(candidate) :] = 0
        prefix_length = engine.model.source.count_prefix_tokens(
            source, candidate.request.segment.prefix
        )
        results.append(
            SubwordScores(source[prefix_length:], target, scores, attention[:, prefix_length:])
        )
    return results


def _count_tokens(candidate: Candidate) -> int:
    """Count the generated tokens, which include the end token unless search was stopped."""
    hypothesis = candidate.hypothesis
    return len(hypothesis.ids) + 1 if hypothesis.ended else len(hypothesis.ids)


def _join_candidates(line: Line, candidates: Sequence[Candidate]) -> Translation:
    """Return the translation of `line` that has one of `candidates` for each segment."""
    texts = []
    flags = list(line.flags)
    score = 0.0
    log_probabilities = [0.0]
    is_truncated = False
    is_looped = False
    for candidate in candidates:
        hypothesis = candidate.hypothesis
        texts.append(candidate.text)
        flags += candidate.check.flags
        score += hypothesis.score
        log_probabilities.append(hypothesis.log_probability)
        if not hypothesis.ended:
            is_truncated = True
            is_looped |= hypothesis.looped
            flags.append("looped" if hypothesis.looped else "truncated")
    translation = Translation(
        line.join(texts),
        score,
        (sum(log_probabilities),),
        is_truncated,
        looped=is_looped,
        flags=tuple(dict.fromkeys(flags)) if flags else (),
        confidence=min((candidate.confidence for candidate in candidates), default=1.0),
    )
    if any(candidate.exact_match or candidate.request.fuzzy_matches for candidate in candidates):
        return _add_memory_matches(translation, candidates)
    return translation


def _add_memory_matches(translation: Translation, candidates: Sequence[Candidate]) -> Translation:
    """Return `translation` with its origin, its match rate and each segment's best match."""
    matches = []
    weighted_rate_sum = 0
    total_length = 0
    for candidate in candidates:
        request = candidate.request
        length = len(request.segment.masked.source)
        total_length += length
        best_fuzzy_match = request.fuzzy_matches[0].match if request.fuzzy_matches else None
        if match := candidate.exact_match or best_fuzzy_match:
            matches.append(match)
            weighted_rate_sum += match.match_rate * length
    return translation._replace(
        origin="memory" if all(candidate.exact_match for candidate in candidates) else "fuzzy",
        match_rate=weighted_rate_sum // total_length,
        matches=tuple(matches),
    )


class Assembler:
    def __init__(self, engine: InferenceEngine) -> None:
        self.engine = engine
        self.model = engine.model

    def assemble(
        self,
        texts: Sequence[str],
        lines: Sequence[Line],
        n_best_lists: list[list[Candidate]],
        settings: DecodingSettings,
    ) -> EngineCoroutine[list[list[Translation]]]:
        """Return each line's translations. `n_best_lists` has one list for each segment."""
        if not (settings.n_best or settings.word_scores or settings.alignment):
            best_candidates = (n_best[0] for n_best in n_best_lists)
            return [
                [_join_candidates(line, list(islice(best_candidates, len(line.segments))))]
                for line in lines
            ]
        candidates = [candidate for n_best in n_best_lists for candidate in n_best]
        token_scores: Sequence[SubwordScores | None] = [None] * len(candidates)
        if candidates and (settings.word_scores or settings.alignment):
            token_scores = yield partial(score_tokens, self.engine, candidates)
        log_probabilities: Iterable[tuple[float, ...]]
        log_probabilities = ((candidate.hypothesis.log_probability,) for candidate in candidates)
        if candidates and settings.n_best and self.engine.workers.weights != [1.0]:
            log_probabilities = yield partial(self._score_with_each_model, candidates)
        scored = map(ScoredCandidate, candidates, log_probabilities, token_scores, strict=True)
        by_segment = (list(islice(scored, len(n_best))) for n_best in n_best_lists)
        return [
            self._assemble_line(text, line, list(islice(by_segment, len(line.segments))), settings)
            for text, line in zip(texts, lines, strict=True)
        ]

    def _score_with_each_model(self, candidates: Sequence[Candidate]) -> list[tuple[float, ...]]:
        pairs = get_id_pairs(self.engine, candidates)
        model_count = len(self.engine.workers.weights)
        by_model = [self.engine.score_targets(pairs, member)[0] for member in range(model_count)]
        return [
            tuple(sum(scores[: _count_tokens(candidate)].tolist()) for scores in model_scores)
            for candidate, *model_scores in zip(candidates, *by_model, strict=True)
        ]

    def _assemble_line(
        self,
        source: str,
        line: Line,
        segments: list[list[ScoredCandidate]],
        settings: DecodingSettings,
    ) -> list[Translation]:
        """The line's n-th translation consists of the n-th candidate of each segment."""
        if not segments:
            model_count = len(self.engine.workers.weights) if settings.n_best else 1
            copy = _join_candidates(line, [])._replace(log_probabilities=(0.0,) * model_count)
            return [self._add_word_details(copy, "", [], settings)]
        translations = []
        for scored_candidates in zip(*segments, strict=False):
            candidates, log_probabilities, token_scores = zip(*scored_candidates, strict=True)
            model_sums = tuple(map(sum, zip(*log_probabilities, strict=True)))
            translation = _join_candidates(line, candidates)._replace(log_probabilities=model_sums)
            translations.append(self._add_word_details(translation, source, token_scores, settings))
        return translations

    def _add_word_details(
        self,
        translation: Translation,
        source: str,
        token_scores: Sequence[SubwordScores],
        settings: DecodingSettings,
    ) -> Translation:
        model = self.model
        if settings.word_scores:
            scores = compute_word_scores(token_scores, model.target, translation.text)
            translation = translation._replace(word_scores=scores)
        if settings.alignment:
            source = source and strip_factors(source, model.config.sources, len(model.factors))[0]
            links = compute_word_links(
                token_scores, (model.source, model.target), source, translation.text
            )
            translation = translation._replace(links=links)
        return translation
