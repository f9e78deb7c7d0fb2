"""Searches again for a translation that fails a check, and masks what it lost."""

from collections.abc import Sequence
from functools import partial

import regex

from tulkur.text.masked_spans import MaskedSpan, SpanRole
from tulkur.text.masked_text import MaskedText
from tulkur.text.prompt import Prompt
from tulkur.text.scripts import SIGNS, UNSPACED_CHARACTERS
from tulkur.text.sentences import Range
from tulkur.text.term_matching import Term
from tulkur.translation.candidates import (
    Candidate,
    NBestLists,
    Request,
    Search,
    has_lost_all_placeholders,
    remask_request,
)
from tulkur.translation.engine import EngineCoroutine
from tulkur.translation.segmentation import Segmenter
from tulkur.translation.settings import DecodingSettings
from tulkur.translation.terms.enforcer import TermEnforcer

REPAIR_BEAM_SIZE = 4
REPAIRABLE_FLAGS = frozenset({"numbers", "signs", "names", "placeholders", "characters"})

# A number with its signs and unit suffix, a token with a sign in it, or a word.
_UNIT = regex.compile(
    rf"""
      (?P<number> (?<![\p{{L}}--[{UNSPACED_CHARACTERS}]]) (?:(?<![^\s(])[-–])?
        [\p{{Sm}}\p{{Sc}}\#§]{{0,2}}
        \p{{N}}+ (?:[.,:]\p{{N}}+)*+ [%‰°\p{{Sc}}]? (?:[a-z]{{1,2}}\b)? (?![\w{SIGNS}]) )
    | [[\w{SIGNS}]--[{UNSPACED_CHARACTERS}]]+ (?:[.:/][[\w{SIGNS}]--[{UNSPACED_CHARACTERS}]]+)*
    | [\w&&[{UNSPACED_CHARACTERS}]]+
    """,
    regex.VERBOSE | regex.VERSION1,
)


class Repairer:
    """Replaces the candidates that fail a check.

    Attributes:
        misreads_placeholders: Whether the model may turn a placeholder into stray words.
    """

    def __init__(
        self, segmenter: Segmenter, term_enforcer: TermEnforcer, is_bilingual: bool
    ) -> None:
        self.segmenter = segmenter
        self.term_enforcer = term_enforcer
        self.misreads_placeholders = True
        self.repairable_flags = REPAIRABLE_FLAGS
        # Without two known languages, the model may be a post-editor, for which a copy is right.
        if is_bilingual:
            self.repairable_flags |= {"copied"}

    def repair(
        self,
        n_best_lists: NBestLists,
        terms: Sequence[Sequence[Term]],
        search: Search,
        settings: DecodingSettings,
        is_n_best_list: bool,
    ) -> EngineCoroutine[None]:
        """Modify `n_best_lists` in place. A replacement lacks no more of its segment's `terms`."""
        if self.segmenter.model.config.input_stream_count > 1:
            return
        if self.segmenter.protects and not is_n_best_list:
            yield from self._repair_content(terms, n_best_lists, search, settings)
        if self.misreads_placeholders:
            yield from self._search_without_placeholders(n_best_lists, search, settings)

    def _repair_content(
        self,
        terms: Sequence[Sequence[Term]],
        n_best_lists: NBestLists,
        search: Search,
        settings: DecodingSettings,
    ) -> EngineCoroutine[None]:
        """Replace each best candidate that fails a check with one that passes, if there is one.

        The first attempt takes the other hypotheses of a beam. The second masks what is missing.
        """

        def is_better(index: int, candidate: Candidate) -> bool:
            find_missing = partial(self.term_enforcer.find_missing_in, terms[index])
            has_terms = len(find_missing(candidate)) <= len(find_missing(n_best_lists[index][0]))
            return has_terms and candidate.hypothesis.ended and not candidate.check.flags

        def attempt(
            requests: dict[int, Request], search_settings: DecodingSettings
        ) -> EngineCoroutine[None]:
            results = yield from search(list(requests.values()), search_settings)
            for index, candidates in zip(requests, results, strict=True):
                passing = [candidate for candidate in candidates if is_better(index, candidate)]
                if passing:
                    failing = [candidate for candidate in candidates if candidate not in passing]
                    n_best_lists[index] = [*passing, *failing][: settings.n_best or 1]
                    del failures[index]

        failures = {
            index: candidates[0]
            for index, candidates in enumerate(n_best_lists)
            if not self.repairable_flags.isdisjoint(candidates[0].check.flags)
            and not candidates[0].check.is_conversion
        }
        if not failures:
            return
        if not settings.sample:
            beam_size = max(settings.beam_size, REPAIR_BEAM_SIZE)
            requests = {index: candidate.request for index, candidate in failures.items()}
            yield from attempt(requests, settings.replace(n_best=beam_size))
        requests = {}
        for index, candidate in failures.items():
            if candidate.check.missing_ranges:
                masked = candidate.request.segment.masked
                masked = mask_missing_content(
                    masked, candidate.check.missing_ranges, self.segmenter.prompt
                )
                requests[index] = remask_request(candidate.request, masked, self.segmenter)
        yield from attempt(requests, settings)

    def _search_without_placeholders(
        self, n_best_lists: NBestLists, search: Search, settings: DecodingSettings
    ) -> EngineCoroutine[None]:
        """A model that copies no placeholder turns them into stray words, so remove them."""
        requests = {
            index: remask_request(
                best.request, best.request.segment.masked, self.segmenter, with_placeholders=False
            )
            for index, candidates in enumerate(n_best_lists)
            if (best := candidates[0]).check.flags and has_lost_all_placeholders(best)
        }
        results = yield from search(list(requests.values()), settings)
        for index, candidates in zip(requests, results, strict=True):
            n_best_lists[index] = candidates


def mask_missing_content(
    masked: MaskedText, missing_ranges: tuple[Range, ...], prompt: Prompt
) -> MaskedText:
    """Return `masked` with a span over each number, sign or name in `missing_ranges`.

    A number gets another number as its substitute, which keeps the sentence grammatical. Anything
    else gets a placeholder, as does a substitute that was lost.
    """
    substitutes = [span for span in masked.spans if span.role == "substitute"]
    candidates = [span._replace(role="word") for span in substitutes]
    for match in _UNIT.finditer(masked.readable_source):
        if not any(span.overlaps(match.start(), match.end()) for span in substitutes):
            text = _localize_separators(match[0], prompt) if match["number"] else match[0]
            role: SpanRole = "substitute" if match["number"] and match[0] != "1" else "word"
            candidates.append(MaskedSpan(match.start(), match.end(), role, text))
    return masked.add_spans(
        [
            span
            for span in candidates
            if any(span.overlaps(start, end) for start, end in missing_ranges)
        ]
    )


def _localize_separators(number: str, prompt: Prompt) -> str:
    """Write a number that has digit groups in the target's notation: 1,168 is 1.168 in German."""
    if number.isdigit():
        return number
    from babel import localedata, numbers

    languages = (prompt.source_language, prompt.target_language)
    locales = [language.base for language in languages if language]
    if len(locales) < 2 or not all(map(localedata.exists, locales)):
        return number
    source_symbols, target_symbols = (
        [numbers.get_group_symbol(locale), numbers.get_decimal_symbol(locale)] for locale in locales
    )
    group, decimal = map(regex.escape, source_symbols)
    if not regex.fullmatch(rf"\D*\d{{1,3}}(?:{group}\d{{3}})+(?:{decimal}\d+)?\D*", number):
        return number  # without groups, it may be a version or a date
    return number.translate(str.maketrans(dict(zip(source_symbols, target_symbols, strict=True))))
