"""The pipeline stage that answers exact matches, and attaches fuzzy matches to other requests."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tulkur.formats.inline_markup import MarkupLine
from tulkur.search.beam import Hypothesis
from tulkur.text.casing import to_uppercase
from tulkur.text.masked_text import MaskedText
from tulkur.translation.candidates import Candidate, NBestLists, Request
from tulkur.translation.engine import EngineCoroutine
from tulkur.translation.memory.translation_memory import ExactMatch, TranslationMemory
from tulkur.translation.restoration import create_prefix_input
from tulkur.translation.results import Translation
from tulkur.translation.segmentation import Line, Segment
from tulkur.translation.settings import DecodingSettings

if TYPE_CHECKING:
    from tulkur.translation.pipeline import TranslationPipeline

type LineResults = list[list[Translation]]


class MemoryStage:
    """Wraps the translation of lines and that of segments, since an entry may be either."""

    def __init__(
        self, pipeline: TranslationPipeline, memory: TranslationMemory, settings: DecodingSettings
    ) -> None:
        self.pipeline = pipeline
        self.segmenter = pipeline.segmenter
        self.memory = memory
        self.settings = settings
        self.result_count = settings.n_best or settings.alternatives + 1

    def translate_lines(
        self,
        texts: Sequence[str],
        prefixes: Sequence[str],
        translate: Callable[[Sequence[str]], EngineCoroutine[LineResults]],
    ) -> EngineCoroutine[LineResults]:
        """Return each line's translations, with its exact match first.

        `translate` gets a matched line as a blank one, unless alternatives are requested.
        """
        lines = {}
        matches = {}
        for index, line_text in enumerate(texts):
            text, prefix = self.segmenter.prompt.split_line(line_text)
            if prefix != self.segmenter.prompt.prefix:  # the line selects another direction
                continue
            if not (match := self._match_file_spelling(text) or self.memory.find_exact_match(text)):
                continue
            if match.lacks_tags:
                line = self.segmenter.split(line_text, split_sentences=False)
                if len(line.segments) != 1:
                    continue
                match = self.memory.find_exact_match(self._get_original_source(line.segments[0]))
            else:
                line = self._create_unmasked_line(text, prefix)
            if match:
                lines[index] = line
                target_prefix = prefixes[index].strip() if prefixes else ""
                matches[index] = (Request(line.segments[0], (index, 0), target_prefix), match)
        candidates = yield from self._create_candidates(matches)
        matched_results = yield from self.pipeline.assembler.assemble(
            [texts[index] for index in candidates],
            [lines[index] for index in candidates],
            [[candidate] for candidate in candidates.values()],
            self.settings,
        )
        if self.result_count == 1:
            texts = ["" if index in candidates else text for index, text in enumerate(texts)]
        results = yield from translate(texts)
        for index, (translation,) in zip(candidates, matched_results, strict=True):
            results[index] = self._rank_first(translation, results[index])
        return results

    def translate_segments(
        self,
        requests: Sequence[Request],
        translate: Callable[[Sequence[Request]], EngineCoroutine[NBestLists]],
    ) -> EngineCoroutine[NBestLists]:
        """Return each request's restored candidates, with its exact match first.

        `translate` gets the other requests, or all if alternatives are requested.
        """
        sources = {
            index: self._get_original_source(request.segment)
            for index, request in enumerate(requests)
            if request.segment.prefix == self.segmenter.prompt.prefix
        }
        matches = {
            index: (requests[index], match)
            for index, source in sources.items()
            if (match := self.memory.find_exact_match(source))
        }
        candidates = yield from self._create_candidates(matches)
        is_steerable = self.pipeline.has_local_model and not self.settings.sample
        pending_requests = {}
        for index, request in enumerate(requests):
            if index not in candidates or self.result_count > 1:
                if is_steerable and index in sources:
                    fuzzy_matches = self.memory.find_fuzzy_matches(sources[index])
                    request = request._replace(fuzzy_matches=tuple(fuzzy_matches))
                pending_requests[index] = request
        results = yield from translate(list(pending_requests.values()))
        n_best_lists = dict(zip(pending_requests, results, strict=True))
        for index, candidate in candidates.items():
            n_best_lists[index] = self._rank_first(candidate, n_best_lists.get(index, []))
        return [n_best_lists[index] for index in range(len(requests))]

    def _match_file_spelling(self, text: str) -> ExactMatch | None:
        """Look up a document's line with its words in place of their placeholders."""
        if not (isinstance(text, MarkupLine) and text.words_by_placeholder):
            return None
        words = text.words_by_placeholder
        source = re.sub(_join_alternatives(words), lambda token: words[token[0]], text)
        match = self.memory.find_exact_match(source)
        if not match or match.lacks_tags:
            return None
        pattern = _join_alternatives(words.values())
        if sorted(re.findall(pattern, match.text)) != sorted(words.values()):
            return None
        placeholders_by_word = defaultdict(list)
        for placeholder, word in reversed(words.items()):
            placeholders_by_word[word].append(placeholder)
        target = re.sub(pattern, lambda word: placeholders_by_word[word[0]].pop(), match.text)
        return match._replace(text=target)

    def _rank_first[Result: (Candidate, Translation)](
        self, first: Result, others: Sequence[Result]
    ) -> list[Result]:
        results = [first]
        results.extend(other for other in others if other.text != first.text)
        return results[: self.result_count]

    def _create_unmasked_line(self, text: str, prefix: str) -> Line:
        """Return `text` as one segment, whose ids serve only for scores and word alignment."""
        source = text.strip()
        leading_space, _, trailing_space = text.partition(source)
        *ids, eos_id = self.segmenter.encode(source, prefix)
        ids = [*ids[: self.segmenter.max_tokens - 1], eos_id]
        return Line([Segment(ids, MaskedText(source), prefix)], [leading_space, trailing_space])

    def _create_candidates(
        self, matches: dict[int, tuple[Request, ExactMatch]]
    ) -> EngineCoroutine[dict[int, Candidate]]:
        """Return the final candidate of each usable match, under the same key.

        A match is not usable if it contradicts a target prefix, or if its missing tags cannot be
        inserted by word alignment.
        """
        candidates = {}
        untagged_candidates = {}
        for index, (request, match) in matches.items():
            masked = request.segment.masked
            if not match.text.startswith(request.target_prefix):
                continue
            if not match.lacks_tags:
                candidates[index] = self._create_candidate(request, match, match.text)
            elif self.pipeline.has_local_model and masked.tags:
                text, _ = create_prefix_input(match.text, masked)
                if not any(span.role == "word" for span in masked.find_missing_spans(text)):
                    untagged_candidates[index] = self._create_candidate(request, match, text)
        if untagged_candidates:
            restore = self.pipeline.restorer.restore_by_alignment
            restored = yield partial(restore, list(untagged_candidates.values()))
            for index, candidate in zip(untagged_candidates, restored, strict=True):
                if not candidate.check.flags:
                    candidates[index] = candidate
        for index, candidate in candidates.items():
            if self.pipeline.lacks_terms(candidate.request.segment.masked.source, candidate.text):
                candidates[index] = candidate.add_flag("terms")
        return candidates

    def _create_candidate(self, request: Request, match: ExactMatch, text: str) -> Candidate:
        ids = self.pipeline.model.target.encode(text)[: self.segmenter.max_tokens - 1]
        hypothesis = Hypothesis(ids, score=0.0, log_probability=0.0, ended=True)
        confidence = match.match.match_rate / 100
        return Candidate(request, hypothesis, text, confidence=confidence, exact_match=match.match)

    def _get_original_source(self, segment: Segment) -> str:
        """Return the segment's text as it was before truecasing."""
        masked = segment.masked
        if not segment.is_uppercase:
            return masked.source
        language = self.segmenter.source_base_language
        return "".join(
            to_uppercase(character, language) if character == readable else character
            for character, readable in zip(masked.source, masked.readable_source, strict=True)
        )


def _join_alternatives(texts: Iterable[str]) -> str:
    """Return a regular expression that matches the longest of `texts`."""
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True)))
