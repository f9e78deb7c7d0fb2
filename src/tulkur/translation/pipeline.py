"""Translates lines: segment, search, enforce terms, check, repair, restore and assemble."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import islice, pairwise
from typing import TYPE_CHECKING

from tulkur.formats.document import Document
from tulkur.search.beam import Hypothesis
from tulkur.search.guidance import Guide
from tulkur.text.casing import to_uppercase
from tulkur.text.glossary import Glossary
from tulkur.text.masked_spans import find_syntax_spans
from tulkur.text.masked_text import MaskedText
from tulkur.text.settings import DocumentSettings
from tulkur.translation.assembly import Assembler
from tulkur.translation.candidates import (
    Candidate,
    NBestLists,
    Request,
)
from tulkur.translation.checks import CheckResult, TranslationChecker
from tulkur.translation.confidence import UNSCORED_CONFIDENCE, discount_flagged, estimate_confidence
from tulkur.translation.engine import EngineCoroutine, InferenceEngine, SearchRequest
from tulkur.translation.mbr import rerank_mbr
from tulkur.translation.repair import Repairer
from tulkur.translation.restoration import SpanRestorer, create_prefix_input, needs_alignment
from tulkur.translation.results import Translation, combine_origins
from tulkur.translation.segmentation import Segmenter
from tulkur.translation.settings import DecodingSettings
from tulkur.translation.terms.enforcer import MIN_BEAM_SIZE, TermEnforcer
from tulkur.translation.unknown_tokens import UnknownTokenRestorer

if TYPE_CHECKING:
    from tulkur.translation.memory.translation_memory import TranslationMemory

MAX_HYPOTHESES_PER_SEARCH = 32_768  # one line may have any number of segments
MAX_LABEL_WORD_COUNT = 2
_LEADING_PUNCTUATION = re.compile(r"^(?:[,; ]|-(?![.,]?\d))+")  # but not a minus sign


class TranslationPipeline:
    """Its generators yield what they need from the model, so that a server can batch that."""

    has_local_model = True

    def __init__(self, engine: InferenceEngine, segmenter: Segmenter) -> None:
        self.engine = engine
        self.model = engine.model
        self.segmenter = segmenter
        self.glossary: Glossary | None = None
        self.memory: TranslationMemory | None = None
        self.unknown_tokens = UnknownTokenRestorer(self.model, segmenter.target_base_language)
        self.checker = TranslationChecker(
            segmenter.prompt.source_language, segmenter.prompt.target_language
        )
        self.term_enforcer = TermEnforcer(engine, segmenter)
        self.repairer = Repairer(segmenter, self.term_enforcer, self.checker.is_bilingual)
        self.restorer = SpanRestorer(engine, segmenter)
        self.assembler = Assembler(engine)

    def translate(
        self,
        texts: Sequence[str],
        settings: DecodingSettings,
        prefixes: Sequence[str] = (),
        first_line_index: int = 0,
    ) -> EngineCoroutine[list[list[Translation]]]:
        """Return each line's translations, best first."""
        translate = partial(self._translate_texts, settings, prefixes, first_line_index)
        if self.memory:
            from tulkur.translation.memory.stage import MemoryStage

            stage = MemoryStage(self, self.memory, settings)
            results = yield from stage.translate_lines(texts, prefixes, translate)
        else:
            results = yield from translate(texts)
        return [list(map(discount_flagged, translations)) for translations in results]

    def _translate_texts(
        self,
        settings: DecodingSettings,
        prefixes: Sequence[str],
        first_line_index: int,
        texts: Sequence[str],
    ) -> EngineCoroutine[list[list[Translation]]]:
        """Translate each line, or each variant of a line that is a message with a selector."""
        messages = {}
        if self.segmenter.protects and self.model.config.input_stream_count == 1:
            messages = {
                index: parsed
                for index, text in enumerate(texts)
                if "{" in text and (parsed := self._parse_message(text))
            }
        if messages:
            texts = ["" if index in messages else text for index, text in enumerate(texts)]
        results = yield from self._translate_lines(texts, settings, prefixes, first_line_index)
        if messages:
            variants = [
                prefix + line for prefix, message in messages.values() for line in message.lines
            ]
            variant_results = iter((yield from self._translate_parts(variants, settings)))
            for index, (_, message) in messages.items():
                translations = list(islice(variant_results, len(message.lines)))
                results[index] = [_assemble_message(message, translations)]
        return results

    def _parse_message(self, line: str) -> tuple[str, Document] | None:
        """Return a line's own prefix and its variants, if it is a message with a selector."""
        from tulkur.formats.messages import has_selectors

        text, prefix = self.segmenter.prompt.split_line(line)
        if not has_selectors(text):
            return None
        prompt = self.segmenter.prompt
        languages = (prompt.source_language, prompt.target_language)
        message = Document(text, "messages", *languages, DocumentSettings())
        return self._get_line_prefix(prefix), message

    def _get_line_prefix(self, prefix: str) -> str:
        """Return what a line must start with, for the model to read it with `prefix`."""
        return "" if prefix == self.segmenter.prompt.prefix else prefix

    def _translate_parts(
        self, texts: Sequence[str], settings: DecodingSettings
    ) -> EngineCoroutine[list[Translation]]:
        """Return the best translation of each text, which is only a part of a user's line."""
        settings = settings.replace(n_best=None, alternatives=0, word_scores=False, alignment=False)
        return [best for best, *_ in (yield from self._translate_lines(texts, settings))]

    def _translate_lines(
        self,
        texts: Sequence[str],
        settings: DecodingSettings,
        prefixes: Sequence[str] = (),
        first_line_index: int = 0,
    ) -> EngineCoroutine[list[list[Translation]]]:
        is_n_best_list = settings.n_best is not None
        split_sentences = settings.split and not is_n_best_list
        if settings.alternatives and not is_n_best_list:
            settings = settings.replace(n_best=settings.alternatives + 1)
        prefixes = [prefix.strip() for prefix in prefixes] or [""] * len(texts)
        lines = self.segmenter.split_lines(
            texts, [split_sentences and not prefix for prefix in prefixes], first_line_index
        )
        requests = [
            Request(segment, (first_line_index + offset, index), "" if index else prefixes[offset])
            for offset, line in enumerate(lines)
            for index, segment in enumerate(line.segments)
        ]
        translate = partial(self._translate_segments, settings, is_n_best_list)
        if self.memory:
            from tulkur.translation.memory.stage import MemoryStage

            stage = MemoryStage(self, self.memory, settings)
            n_best_lists = yield from stage.translate_segments(requests, translate)
        else:
            n_best_lists = yield from translate(requests)
        return (yield from self.assembler.assemble(texts, lines, n_best_lists, settings))

    def _translate_segments(
        self, settings: DecodingSettings, is_n_best_list: bool, requests: Sequence[Request]
    ) -> EngineCoroutine[NBestLists]:
        """Return each request's candidates, with their final text."""
        n_best_lists = yield from self._search(requests, settings)
        yield from self.repairer.repair(
            n_best_lists, [()] * len(requests), self._search, settings, is_n_best_list
        )
        if self.glossary:
            yield from self._enforce_terms(
                self.glossary, requests, n_best_lists, settings, is_n_best_list
            )
        yield from self._restore(n_best_lists, settings)
        return [
            [
                candidate._replace(confidence=self._estimate_confidence(candidate))
                for candidate in candidates
            ]
            for candidates in n_best_lists
        ]

    def _estimate_confidence(self, candidate: Candidate) -> float:
        if not self.has_local_model:
            return UNSCORED_CONFIDENCE
        return estimate_confidence(candidate, sum(self.engine.workers.weights))

    def _search(
        self, requests: Sequence[Request], settings: DecodingSettings
    ) -> EngineCoroutine[NBestLists]:
        """Return the candidates of each request. Those with `terms` get a search of their own."""
        if not any(request.terms for request in requests):
            return (yield from self._search_together(requests, settings))
        unconstrained = [request for request in requests if not request.terms]
        constrained = [request for request in requests if request.terms]
        # Pruning would drop each hypothesis that pays for a term.
        beam_size = max(settings.beam_size, MIN_BEAM_SIZE)
        constrained_settings = settings.replace(beam=beam_size, beam_pruning=False)
        unconstrained_lists = iter((yield from self._search_together(unconstrained, settings)))
        constrained_lists = iter(
            (yield from self._search_together(constrained, constrained_settings))
        )
        return [
            next(constrained_lists if request.terms else unconstrained_lists)
            for request in requests
        ]

    def _search_together(
        self, requests: Sequence[Request], settings: DecodingSettings
    ) -> EngineCoroutine[NBestLists]:
        search_settings = settings
        if settings.mbr:
            search_settings = settings.replace(n_best=max(settings.mbr, settings.n_best or 1))
        n_best_lists = []
        batch_size = MAX_HYPOTHESES_PER_SEARCH // (search_settings.n_best or 1)
        for start in range(0, len(requests), batch_size):
            batch = requests[start : start + batch_size]
            results = yield SearchRequest(
                [request.segment.ids for request in batch],
                search_settings,
                [request.sampling_key for request in batch],
                [self._encode_target_prefix(request) for request in batch],
                [self._create_guides(request, search_settings) for request in batch],
            )
            for request, hypotheses in zip(batch, results, strict=True):
                if settings.mbr:
                    source = request.segment.masked.get_model_input()
                    hypotheses = rerank_mbr(source, hypotheses, self.model.target, settings)
                n_best_lists.append(
                    [
                        self._decode(request, hypothesis, search_settings)
                        for hypothesis in hypotheses
                    ]
                )
        return n_best_lists

    def _create_guides(self, request: Request, settings: DecodingSettings) -> list[Guide]:
        guides: list[Guide] = []
        if request.fuzzy_matches:
            from tulkur.translation.memory.guide import create_guide

            guides.append(create_guide(self.segmenter, request, sum(self.engine.workers.weights)))
        if request.terms:  # last, because it selects the hypotheses that survive
            guides.append(self.term_enforcer.create_guide(request, settings.beam_size))
        return guides

    def _encode_target_prefix(self, request: Request) -> list[int]:
        if not request.target_prefix:
            return []
        text, _ = create_prefix_input(request.target_prefix, request.segment.masked)
        return self.model.target.encode(text)

    def _decode(
        self, request: Request, hypothesis: Hypothesis, settings: DecodingSettings
    ) -> Candidate:
        """Decode and check a hypothesis."""
        masked = request.segment.masked
        is_complete = self.model.target.unk_id not in hypothesis.ids
        # Unprotected greedy search gives exactly what `transformers` gives.
        if is_complete or not (self.segmenter.protects or settings.beam_size > 1):
            text = self.model.target.decode(hypothesis.ids)
        else:
            text, is_complete = self.unknown_tokens.restore(hypothesis.ids, masked.plain)
        return self._create_candidate(request, hypothesis, text, is_complete)

    def _create_candidate(
        self, request: Request, hypothesis: Hypothesis, text: str, is_complete: bool = True
    ) -> Candidate:
        """Clean and check `text`. `is_complete` is False if it lost an unknown token."""
        masked = request.segment.masked
        if self.segmenter.protects:
            text = masked.remove_extra_placeholders(text)
            if masked.source[:1].islower():  # models take it for the rest of a sentence
                text = _LEADING_PUNCTUATION.sub("", text)
            if masked.words and not any(map(str.isalpha, masked.readable_source)):  # only terms
                text = masked.get_model_input()
            elif not any(map(str.isalnum, text)) and self.model.config.input_stream_count == 1:
                source_copy = masked.get_model_input()
                return Candidate(request, hypothesis, source_copy, CheckResult(("copied",)))
        if self.model.factors:  # the source is not plain text
            return Candidate(request, hypothesis, text)
        candidate = Candidate(request, hypothesis, text, self.checker.check(masked, text))
        return candidate if is_complete else candidate.add_flag("characters")

    def lacks_terms(self, source: str, target: str) -> bool:
        """Return whether `target`, a finished translation of `source`, lacks a glossary term."""
        if not self.glossary:
            return False
        masked = MaskedText(source, find_syntax_spans(source, "native"))
        terms = self.term_enforcer.find_terms(self.glossary, masked)
        return bool(self.term_enforcer.find_missing_terms(terms, MaskedText(source), target))

    def _enforce_terms(
        self,
        glossary: Glossary,
        requests: Sequence[Request],
        n_best_lists: NBestLists,
        settings: DecodingSettings,
        is_n_best_list: bool,
    ) -> EngineCoroutine[None]:
        """Replace the candidates that lack a term, or else flag them. Modifies `n_best_lists`."""
        enforcer = self.term_enforcer
        term_lists = [enforcer.find_terms(glossary, request.segment.masked) for request in requests]
        failures = {}
        for index, (request, candidates) in enumerate(zip(requests, n_best_lists, strict=True)):
            source = request.segment.masked.source
            terms = [
                term
                for term in term_lists[index]
                if not enforcer.is_copied_name(term, source, candidates[0].text)
            ]
            if any(enforcer.find_missing_in(terms, candidate) for candidate in candidates):
                failures[index] = request._replace(terms=terms)
        plain_lists = [n_best_lists[index] for index in failures]
        results = yield from enforcer.enforce(
            list(failures.values()), plain_lists, self._search, settings
        )
        required_terms = [request.terms for request in failures.values()]
        yield from self.repairer.repair(
            results, required_terms, self._search, settings, is_n_best_list
        )
        for (index, request), candidates in zip(failures.items(), results, strict=True):
            plain = n_best_lists[index][0]
            if not enforcer.find_missing_in(request.terms, plain):  # only an alternative lacked one
                others = [candidate for candidate in candidates if candidate.text != plain.text]
                candidates = [plain, *others][: settings.n_best or 1]
            n_best_lists[index] = candidates
        for terms, candidates in zip(term_lists, n_best_lists, strict=True):
            for rank, candidate in enumerate(candidates):
                if enforcer.find_missing_in(terms, candidate):
                    candidates[rank] = candidate.add_flag("terms")

    def _restore(
        self, n_best_lists: NBestLists, settings: DecodingSettings
    ) -> EngineCoroutine[None]:
        """Give every candidate its final text. Modifies `n_best_lists` in place."""
        pending = []
        for candidates in n_best_lists:
            for rank, candidate in enumerate(candidates):
                if needs_alignment(candidate):
                    pending.append((candidates, rank))
                else:
                    candidates[rank] = self.restorer.restore(candidate)
        if not pending:
            return
        unrestored = [candidates[rank] for candidates, rank in pending]
        restored = yield partial(self.restorer.restore_by_alignment, unrestored)
        for (candidates, rank), candidate in zip(pending, restored, strict=True):
            if "tags" in candidate.check.flags and self.model.config.input_stream_count == 1:
                candidate = yield from self._translate_between_tags(candidate, settings)
            candidates[rank] = candidate

    def _translate_between_tags(
        self, candidate: Candidate, settings: DecodingSettings
    ) -> EngineCoroutine[Candidate]:
        """Translate each run of text alone, since the translation's words cannot fill the pairs."""
        segment = candidate.request.segment
        source = segment.masked.source
        tags = segment.masked.tags
        offsets = [0, *(offset for tag in tags for offset in (tag.start, tag.end)), len(source)]
        pieces = [source[start:end] for start, end in pairwise(offsets)]
        runs = {index: pieces[index] for index in range(0, len(pieces), 2) if pieces[index].strip()}
        lines = [self._get_line_prefix(segment.prefix) + run.strip() for run in runs.values()]
        results = yield from self._translate_parts(lines, settings)
        # Labels side by side need no context, but the parts of a longer sentence do.
        is_sentence = len(source.split()) > MAX_LABEL_WORD_COUNT * len(tags) / 2
        candidate = candidate._replace(check=CheckResult(("fragments",) if is_sentence else ()))
        for (index, run), best in zip(runs.items(), results, strict=True):
            text = best.text
            if segment.is_uppercase:
                text = to_uppercase(text, self.segmenter.target_base_language)
            pieces[index] = run.replace(run.strip(), text or run.strip(), 1)
            for flag in best.flags:
                candidate = candidate.add_flag(flag)
        return candidate._replace(text="".join(pieces))


def _assemble_message(message: Document, translations: Sequence[Translation]) -> Translation:
    result = message.apply(translations)
    translation = Translation(
        result.text,
        sum(translation.score for translation in translations),
        (sum(translation.log_probabilities[0] for translation in translations),),
        any(translation.truncated for translation in translations),
        looped=any(translation.looped for translation in translations),
        confidence=min((translation.confidence for translation in translations), default=1.0),
        flags=tuple(flag for _, flags in result.flagged_units for flag in flags),
    )
    return combine_origins(translation, translations)
