"""Searches again for each translation that lacks a glossary term."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import batched, islice, product

from tulkur.text.casing import to_uppercase
from tulkur.text.glossary import Glossary
from tulkur.text.masked_spans import MaskedSpan, match_tag_pairs
from tulkur.text.masked_text import MaskedText
from tulkur.text.morphology import get_morphology
from tulkur.text.term_matching import Term, capitalize_term, find_missing_terms, locate_terms
from tulkur.translation.assembly import get_id_pairs
from tulkur.translation.candidates import (
    Candidate,
    NBestLists,
    Request,
    Search,
    has_lost_all_placeholders,
    remask_request,
)
from tulkur.translation.engine import EngineCoroutine, InferenceEngine
from tulkur.translation.segmentation import Segment, Segmenter
from tulkur.translation.settings import DecodingSettings
from tulkur.translation.terms.agreement import inflect_modifiers
from tulkur.translation.terms.guide import TermEncoder, TermGuide
from tulkur.translation.terms.splicing import splice_terms, starts_with_unseparated_verb

MIN_BEAM_SIZE = 6  # the banks of a constrained search share it
MAX_CONSTRAINT_COUNT = 8  # of one sentence; each needs a bank, and slows every step
RERANKED_COUNT = 3  # of the candidates of each constrained search
DISTANCE_WEIGHT = 1.0  # against the mean log-probability of a token
MAX_TERM_COST = 8.0  # nats; a model that pays more for a term cannot copy it
MAX_ADJUSTMENT_LENGTH = 6  # inserted and deleted characters: enough for an article and endings
CODE_TAGS = frozenset({"code", "kbd", "pre", "samp", "tt", "var"})
_REPEATED_WORD = re.compile(r"\b(\w{5,}) \1\b")  # a cheap way to meet a second constraint


class TermEnforcer:
    """Finds terms and makes translations use them, for one model and direction."""

    def __init__(self, engine: InferenceEngine, segmenter: Segmenter) -> None:
        self.engine = engine
        self.segmenter = segmenter
        self.language = segmenter.target_base_language
        self.encoder = TermEncoder(engine.model.target, get_morphology(self.language))
        model = engine.model
        self.can_constrain = not model.right_to_left and model.config.step_token is None

    def find_terms(self, glossary: Glossary, masked: MaskedText) -> list[Term]:
        """Return the terms of a source that are outside its masked spans and code elements."""
        spans = masked.spans
        excluded = [span for span in spans if span.role != "substitute"]
        for opening, closing in match_tag_pairs(spans).items():
            if opening < closing and spans[opening].tag_name in CODE_TAGS:
                excluded.append(spans[opening]._replace(end=spans[closing].end))
        languages = (self.segmenter.source_base_language, self.language)
        return [
            term
            for term in glossary.find(masked.readable_source, *languages)
            if not any(span.overlaps(term.start, term.end) for span in excluded)
        ]

    def find_missing_terms(
        self, terms: Sequence[Term], masked: MaskedText, output: str
    ) -> list[Term]:
        """Return the terms that `output` lacks. One that has a placeholder always returns."""
        terms = [
            term
            for term in terms
            if not any(span.overlaps(term.start, term.end) for span in masked.words)
        ]
        if not terms:
            return []
        return find_missing_terms(terms, masked.get_readable_target(output), self.language)

    def is_copied_name(self, term: Term, source: str, output: str) -> bool:
        """Return whether `output` keeps a word that may only look like a plural, as Windows does.

        A name is frequent enough with its capital to be one token; a plural in a heading is not.
        """
        word = source[term.start : term.end]
        is_capitalized = term.start > 0 and word.isalpha() and word.istitle()
        is_copied = term.is_inflected and is_capitalized and word in output
        return is_copied and self.segmenter.count_tokens(word) == 1

    def find_missing_in(self, terms: Sequence[Term], candidate: Candidate) -> list[Term]:
        """Return the terms that a candidate lacks."""
        return self.find_missing_terms(terms, candidate.request.segment.masked, candidate.text)

    def create_guide(self, request: Request, beam_size: int) -> TermGuide:
        """Return the guide that constrains a search to the `terms` of `request`."""
        segment = request.segment
        masked = segment.masked
        terms = [term for term in request.terms if self.encoder.can_spell(term.targets[0])]
        find_missing = partial(self.find_missing_terms, terms, masked)
        create_guide = partial(
            TermGuide, self.encoder, find_missing, beam_size, masked.source[0].isupper()
        )
        has_placeholders = segment.ids == self.segmenter.encode_masked(masked, segment.prefix)
        if not has_placeholders or any(_is_substituted(term, masked) for term in terms):
            return create_guide()
        positions: dict[str, list[int]] = {}
        for term in terms:
            end = self._count_tokens(segment, term.end)
            start = min(self._count_tokens(segment, term.start), end - 1)
            positions.setdefault(term.targets[0], []).extend(range(start, end))
        text_positions = slice(self._count_tokens(segment, 0), len(segment.ids) - 1)
        return create_guide(positions, text_positions)

    def _count_tokens(self, segment: Segment, offset: int) -> int:
        """Count the source tokens before the character `offset`, with those of the prompt."""
        start = segment.masked.truncate(offset)
        token_count = len(self.segmenter.encode_masked(start, segment.prefix))
        return min(token_count, len(segment.ids)) - 1

    def enforce(
        self,
        requests: Sequence[Request],
        plain_lists: NBestLists,
        search: Search,
        settings: DecodingSettings,
    ) -> EngineCoroutine[NBestLists]:
        """Return candidates that have the `terms` of each request.

        Constrained search comes first. Where it is not possible or fails, each missing term is
        written into the source. If the model cannot copy a term, every term gets a placeholder.

        Args:
            plain_lists: The result of each request without its terms.
        """
        results = list(plain_lists)
        pending = dict(enumerate(requests))
        if self.can_constrain and not settings.sample:
            indices = [
                index
                for index, request in pending.items()
                if len(request.terms) <= MAX_CONSTRAINT_COUNT and not _is_label(request)
            ]
            constrained_lists = yield from self._search_constrained(
                [requests[index] for index in indices],
                [plain_lists[index][0] for index in indices],
                search,
                settings,
            )
            for index, candidates in zip(indices, constrained_lists, strict=True):
                if candidates:
                    results[index] = candidates[: settings.n_best or 1]
                    del pending[index]

        substituted = {}
        for index, request in pending.items():
            if not _is_label(request):
                terms = self._find_missing_in_any(request.terms, results[index])
                forms = [term.targets[0] for term in terms]
                substituted[index] = self._substitute_terms(
                    request._replace(terms=()), terms, forms
                )
        n_best_lists = yield from search(list(substituted.values()), settings)
        for index, candidates in zip(substituted, n_best_lists, strict=True):
            results[index] = candidates

        masked = {
            index: self._mask_terms(request)
            for index, request in pending.items()
            if self._needs_placeholders(request, results[index])
        }
        n_best_lists = yield from search(list(masked.values()), settings)
        for index, candidates in zip(masked, n_best_lists, strict=True):
            results[index] = candidates
        return results

    def _needs_placeholders(self, request: Request, candidates: Sequence[Candidate]) -> bool:
        if request.target_prefix:  # a dropped placeholder could be reinserted inside it
            return False
        # A search without placeholders would be one more chance to lose a term.
        missing_terms = self._find_missing_in_any(request.terms, candidates)
        return bool(missing_terms) or has_lost_all_placeholders(candidates[0])

    def _find_missing_in_any(
        self, terms: Sequence[Term], candidates: Sequence[Candidate]
    ) -> list[Term]:
        """Return the terms that are missing in the candidate that lacks the most."""
        return max((self.find_missing_in(terms, candidate) for candidate in candidates), key=len)

    def _search_constrained(
        self,
        requests: Sequence[Request],
        plain_candidates: Sequence[Candidate],
        search: Search,
        settings: DecodingSettings,
    ) -> EngineCoroutine[NBestLists]:
        """Return each request's candidates that have all its terms, best first.

        The source as it is gives a term its number and case. The source with the term written
        into it keeps the model from translating that word too. Both sources rank the candidates
        of both searches, and the plain translation with the terms spliced in.
        """
        if not requests:
            return []
        kept_count = max(RERANKED_COUNT, settings.n_best or 1)
        settings = settings.replace(n_best=max(MIN_BEAM_SIZE, settings.beam_size))
        original_lists = yield from search(requests, settings)
        best_candidates = [candidates[0] for candidates in original_lists]
        substituted_requests = list(
            map(self._substitute_missing, requests, plain_candidates, best_candidates, strict=True)
        )
        substituted_lists = yield from search(substituted_requests, settings)
        term_lists = [request.terms for request in requests]
        spliced_candidates = yield partial(
            splice_terms, self.engine, self.segmenter, plain_candidates, term_lists
        )

        n_best_lists = []
        rescored = []
        for index, request in enumerate(requests):
            is_acceptable = partial(self._is_acceptable, terms=request.terms)
            candidates = [
                candidate
                for n_best in (
                    original_lists[index],
                    substituted_lists[index],
                    [spliced_candidates[index]],
                )
                for candidate in islice(filter(is_acceptable, n_best), kept_count)
            ]
            candidates = list({candidate.text: candidate for candidate in candidates}.values())
            n_best_lists.append(candidates)
            for candidate, source in product(candidates, (request, substituted_requests[index])):
                rescored.append(candidate._replace(request=source))
        token_scores, _ = yield partial(
            self.engine.score_targets, get_id_pairs(self.engine, rescored)
        )
        score_pairs = batched((float(scores.sum()) for scores in token_scores), 2, strict=True)
        ranked_lists = [
            _rank_candidates(candidates, islice(score_pairs, len(candidates)), spliced.text)
            for candidates, spliced in zip(n_best_lists, spliced_candidates, strict=True)
        ]
        yield from self._refine(ranked_lists, requests, plain_candidates, spliced_candidates)
        return ranked_lists

    def _refine(
        self,
        ranked_lists: NBestLists,
        requests: Sequence[Request],
        plain_candidates: Sequence[Candidate],
        spliced_candidates: Sequence[Candidate],
    ) -> EngineCoroutine[None]:
        """Make articles agree with the terms that the model can copy. Modifies `ranked_lists`.

        A model that cannot copy a term loses track of the sentence around it, so it may only
        adjust the spliced translation.
        """
        enforced_requests = {}
        for index, plain in enumerate(plain_candidates):
            ranked = ranked_lists[index]
            terms = self.find_missing_in(requests[index].terms, plain)
            min_log_probability = plain.hypothesis.log_probability - MAX_TERM_COST * len(terms)
            if any(
                candidate.hypothesis.log_probability >= min_log_probability for candidate in ranked
            ):
                enforced_requests[index] = requests[index]._replace(terms=terms)
            elif terms:
                max_distance = MAX_ADJUSTMENT_LENGTH * len(terms)
                ranked_lists[index] = _select_near(
                    ranked, spliced_candidates[index].text, max_distance
                )
        inflected = yield partial(
            inflect_modifiers,
            self.engine,
            self.segmenter,
            list(enforced_requests.values()),
            [ranked_lists[index][0] for index in enforced_requests],
        )
        for index, best in zip(enforced_requests, inflected, strict=True):
            others = [other for other in ranked_lists[index][1:] if other.text != best.text]
            ranked_lists[index] = [best, *others]

    def _is_acceptable(self, candidate: Candidate, terms: Sequence[Term]) -> bool:
        if not candidate.hypothesis.ended or self.find_missing_in(terms, candidate):
            return False
        if _REPEATED_WORD.search(candidate.text) and not _REPEATED_WORD.search(
            candidate.request.segment.masked.source
        ):
            return False
        morphology = self.encoder.morphology
        return not any(
            starts_with_unseparated_verb(candidate.text, term.targets[0], morphology)
            for term in terms
        )

    def _substitute_missing(self, request: Request, plain: Candidate, best: Candidate) -> Request:
        """Return `request` with the terms that `plain` lacks, and plurals as `best` inflects them.

        Verbs are left out, because a model copies them without moving or inflecting them.
        """
        terms = [
            term
            for term in self.find_missing_in(request.terms, plain)
            if not self.encoder.morphology.is_verb(term.targets[0])
        ]
        forms = []
        for term, term_range in zip(
            terms, locate_terms(terms, best.text, self.language), strict=True
        ):
            target = term.targets[0]
            form = best.text[slice(*term_range)] if term_range else ""
            is_whole_form = form[:1] == target[0] and len(form) >= len(target)
            forms.append(form if term.is_inflected and is_whole_form else target)
        return self._substitute_terms(request, terms, forms)

    def _substitute_terms(
        self, request: Request, terms: Sequence[Term], forms: Sequence[str]
    ) -> Request:
        """Return `request` with each of `forms` in place of its term, for the model to copy."""
        masked = request.segment.masked
        spans = []
        for term, form in zip(terms, forms, strict=True):
            text = _match_case(form, term, masked)
            spans.append(MaskedSpan(term.start, term.end, "substitute", text, placeholder=text))
        return remask_request(request, masked.add_spans(spans), self.segmenter)

    def _mask_terms(self, request: Request) -> Request:
        """Return an unconstrained request that has a placeholder for each term of `request`."""
        masked = request.segment.masked
        spans = []
        for term in request.terms:
            text = _match_case(term.targets[0], term, masked)
            if request.segment.is_uppercase:
                text = to_uppercase(text, self.language)
            spans.append(MaskedSpan(term.start, term.end, "word", text))
        return remask_request(request._replace(terms=()), masked.add_spans(spans), self.segmenter)


def _rank_candidates(
    candidates: Sequence[Candidate], score_pairs: Iterable[Sequence[float]], spliced_text: str
) -> list[Candidate]:
    """Return the candidates, best first, with the scores that rank them.

    The score is the mean log-probability of a token under both sources. Distance from
    `spliced_text` lowers it, because an omission makes a candidate more probable.

    Args:
        score_pairs: Each candidate's log-probability under both sources. It keeps the higher one,
            which says more about its quality.
    """
    scored = []
    for candidate, log_probabilities in zip(candidates, score_pairs, strict=True):
        hypothesis = candidate.hypothesis
        score = sum(log_probabilities) / 2 / (len(hypothesis.ids) + 1)
        distance = max(0, _count_edits(candidate.text, spliced_text) - MAX_ADJUSTMENT_LENGTH)
        score -= DISTANCE_WEIGHT * distance / (len(candidate.text) + len(spliced_text))
        hypothesis = hypothesis._replace(score=score, log_probability=max(log_probabilities))
        scored.append(candidate._replace(hypothesis=hypothesis))
    return sorted(scored, key=lambda candidate: -candidate.hypothesis.score)


def _select_near(candidates: list[Candidate], text: str, max_distance: int) -> list[Candidate]:
    """Return the candidates within `max_distance` edits of `text`, or all if there are none."""
    near = [
        candidate for candidate in candidates if _count_edits(candidate.text, text) <= max_distance
    ]
    return near or candidates


def _count_edits(text: str, other_text: str) -> int:
    """Count the characters to insert and delete, to turn one text into the other."""
    from rapidfuzz.distance import Indel

    return Indel.distance(text, other_text)


def _match_case(text: str, term: Term, masked: MaskedText) -> str:
    return capitalize_term(text) if term.start == 0 and masked.source[0].isupper() else text


def _is_substituted(term: Term, masked: MaskedText) -> bool:
    return any(span.overlaps(term.start, term.end) for span in masked.spans)


def _is_label(request: Request) -> bool:
    """Return whether the source has no letter outside one uninflected term."""
    term, *other_terms = request.terms
    source = request.segment.masked.readable_source
    remainder = source[: term.start] + source[term.end :]
    return not (other_terms or term.is_inflected or any(map(str.isalpha, remainder)))
