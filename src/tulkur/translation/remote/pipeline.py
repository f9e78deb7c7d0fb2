"""The translation pipeline with its search step replaced by requests to a language model."""

import asyncio
import unicodedata
import zlib
from collections.abc import Sequence
from typing import NamedTuple, override

from tulkur.encoding.settings import EncoderSettings
from tulkur.errors import TulkurError
from tulkur.search.beam import Hypothesis
from tulkur.text.coverage import TokenizerCoverage
from tulkur.text.language_id import detect_wrong_language, get_identifier_code, load_identifier
from tulkur.text.languages import Language
from tulkur.translation.candidates import Candidate, NBestLists, Request, remask_request
from tulkur.translation.checks import CheckResult
from tulkur.translation.engine import EngineCoroutine
from tulkur.translation.pipeline import TranslationPipeline
from tulkur.translation.remote import answers, tags
from tulkur.translation.remote.cache import AnswerCache
from tulkur.translation.remote.engine import RemoteEngine
from tulkur.translation.remote.model import Completion, Sampling
from tulkur.translation.remote.prompts import find_control_tokens
from tulkur.translation.remote.settings import build_local_model_error, reject_local_options
from tulkur.translation.results import Translation
from tulkur.translation.segmentation import Segmenter
from tulkur.translation.settings import DecodingSettings, ModelSettings

MODEL_OPTIONS = {
    "source_language",
    "target_language",
    "protect",
    "recase",
    "glossary",
    "glossary_encoding",
    "memory",
    "memory_encoding",
    "post_edits",
    "threads",
}
DECODING_OPTIONS = {
    "beam",
    "split",
    "sample",
    "temperature",
    "seed",
    "max_length",
    "max_length_factor",
}
ATTEMPT_COUNT = 3
REPAIR_ATTEMPT_COUNT = 2
RETRY_TEMPERATURE = 0.6
BYTES_PER_TOKEN = 3  # of the source, for the length limit
BASE_MAX_TOKENS = 64  # beyond the allowance for the source's length
MAX_TOKENS_GROWTH = 4  # after an answer that was cut off
MIN_REASONING_TOKENS = 2048
# The reasons to ask again, and how bad each is when the best of several answers is chosen.
DEFECT_COSTS = {"refused": 16, "language": 8, "truncated": 4, "commentary": 2, "tags": 1}


class RenderedPrompt(NamedTuple):
    text: str
    source: str  # the segment in `text`, with its placeholders and markers
    markers: list[tags.Marker]


class RemoteCoverage(TokenizerCoverage):
    """A language model's byte-level tokenizer reproduces every valid, visible character."""

    @override
    def _survives(self, character: str) -> bool:
        return unicodedata.category(character) not in ("Cc", "Cs")


class RemotePipeline(TranslationPipeline):
    """Asks a remote model for each segment, and asks again if the answer has a defect.

    Attributes:
        answer_cache: Where answers are looked up and stored, if anywhere.
    """

    has_local_model = False

    def __init__(self, engine: RemoteEngine, settings: ModelSettings) -> None:
        # A language model reads capitals well, and truecasing needs a real tokenizer.
        settings = settings.replace(recase=False)
        segmenter = Segmenter(engine.model, settings, engine.target.max_tokens)
        segmenter.coverage = RemoteCoverage(engine.model.source, engine.model.target)
        super().__init__(engine, segmenter)
        self.restorer = tags.MarkerRestorer(engine, segmenter)
        self.term_enforcer.can_constrain = False
        self.repairer.misreads_placeholders = False  # a language model only drops them
        self.remote_model = engine.remote_model
        self.answer_cache: AnswerCache | None = None
        self.source_language = segmenter.prompt.source_language
        target_language = segmenter.prompt.target_language
        assert target_language is not None
        self.target_language = target_language
        if self.remote_model.template.requires_source_language and not self.source_language:
            raise TulkurError("--remote-prompt uses the source language, so --from is required")
        languages = filter(None, (self.source_language, target_language))
        self._language_names = [language.english_name for language in languages]
        code = get_identifier_code(target_language)
        # The identifier knows most languages only in their usual script.
        is_identifiable = target_language.matches(target_language.base)
        self._identifier_code = (
            code if is_identifiable and code in load_identifier().codes else None
        )

    @override
    def translate(
        self,
        texts: Sequence[str],
        settings: DecodingSettings,
        prefixes: Sequence[str] = (),
        first_line_index: int = 0,
    ) -> EngineCoroutine[list[list[Translation]]]:
        check_decoding_settings(settings, has_prefixes=any(map(str.strip, prefixes)))
        return super().translate(texts, settings, (), first_line_index)

    @override
    def _search(
        self, requests: Sequence[Request], settings: DecodingSettings
    ) -> EngineCoroutine[NBestLists]:
        if not requests:
            return []
        return (yield self.remote_model.client.submit(self._request_all(requests, settings)))

    async def _request_all(
        self, requests: Sequence[Request], settings: DecodingSettings
    ) -> NBestLists:
        tasks = [asyncio.create_task(self._request_best(request, settings)) for request in requests]
        try:
            return [[candidate] for candidate in await asyncio.gather(*tasks)]
        finally:
            for task in tasks:
                task.cancel()

    async def _request_best(self, request: Request, settings: DecodingSettings) -> Candidate:
        """Return the first answer without a defect, or else the best one.

        `settings.n_best` is set only by the repair step, which wants other answers than the first.
        """
        masked = request.segment.masked
        if control_tokens := find_control_tokens(masked.readable_source):
            request = remask_request(request, masked.add_spans(control_tokens), self.segmenter)
        prompt = self._render_prompt(request)
        token_count = len(prompt.source.encode(errors="replace")) / BYTES_PER_TOKEN
        max_tokens = BASE_MAX_TOKENS + round(settings.max_length_factor * token_count)
        attempts = range(ATTEMPT_COUNT)
        if settings.n_best:
            attempts = range(ATTEMPT_COUNT, ATTEMPT_COUNT + REPAIR_ATTEMPT_COUNT)
        candidates = []
        for attempt in attempts:
            sampling = _choose_sampling(request, settings, attempt, max_tokens)
            completion = await self.remote_model.complete(prompt.text, sampling, self.answer_cache)
            candidate = self._read_answer(request, prompt, completion)
            candidates.append(candidate)
            if not _compute_defect_cost(candidate) and not (
                settings.n_best and candidate.check.flags
            ):
                return candidate
            if completion.is_cut_off:
                max_tokens *= MAX_TOKENS_GROWTH
                if completion.has_reasoning or answers.has_reasoning(completion.text):
                    max_tokens = max(max_tokens, MIN_REASONING_TOKENS)
        return min(candidates, key=_compute_defect_cost)

    def _render_prompt(self, request: Request) -> RenderedPrompt:
        masked = request.segment.masked
        markers = tags.list_source_markers(masked)
        source = tags.insert_markers(masked, markers)
        terms = self.term_enforcer.find_terms(self.glossary, masked) if self.glossary else []
        term_pairs = (
            (masked.readable_source[term.start : term.end], term.targets[0])
            for term in terms
            if not any(span.overlaps(term.start, term.end) for span in masked.spans)
        )
        text = self.remote_model.template.render(
            source,
            self.source_language,
            self.target_language,
            terms=list(dict.fromkeys(term_pairs)),
            tags=[marker.text for marker in markers],
            placeholders=[span.placeholder for span in masked.words],
        )
        return RenderedPrompt(text, source, markers)

    def _read_answer(
        self, request: Request, prompt: RenderedPrompt, completion: Completion
    ) -> Candidate:
        """Return the checked candidate in an answer. Without a translation, it has the source."""
        masked = request.segment.masked
        source = prompt.source
        answer = answers.extract_translation(completion.text, source, self._language_names)
        text = answer.text
        has_invented_syntax = False
        if self.segmenter.protects:
            text, _ = tags.split_markers(text)
            text, has_invented_syntax = answers.remove_invented_markup(text, prompt.text)
        is_refusal = answers.is_refusal(text, source)
        # In English, a phrase of refusal may be the right translation.
        if not text or (is_refusal and self.target_language.base != "en"):
            hypothesis = Hypothesis([], 0.0, 0.0, ended=not completion.is_cut_off)
            return Candidate(
                request, hypothesis, masked.get_model_input(), CheckResult(("refused",))
            )
        is_truncated = completion.is_cut_off and answer.reaches_end
        hypothesis = Hypothesis([], 0.0, 0.0, ended=not is_truncated)
        candidate = self._create_candidate(request, hypothesis, text)
        defects = {
            "refused": is_refusal,
            "copied": answer.text == source and self._has_source_label(completion.text),
            "language": self._is_wrong_language(candidate),
            "commentary": answer.has_commentary
            or has_invented_syntax
            or answers.is_reply(answer.text, source, self.target_language),
            # With an encoder, the restorer decides whether lost markers are a defect.
            "tags": not (
                self.restorer.encoder or tags.are_markers_intact(prompt.markers, answer.text)
            ),
        }
        for flag in filter(defects.get, defects):
            candidate = candidate.add_flag(flag)
        return candidate._replace(tagged_text=answer.text)

    def _has_source_label(self, answer: str) -> bool:
        """Return whether `answer` starts as the source's line in the default prompt does."""
        language = self.source_language
        return language is not None and answer.lstrip().startswith(f"{language.english_name}:")

    def _is_wrong_language(self, candidate: Candidate) -> bool:
        masked = candidate.request.segment.masked
        pair = (masked.readable_source, masked.get_readable_target(candidate.text))
        return bool(detect_wrong_language([pair], [None, self._identifier_code])[0])


def check_settings(settings: ModelSettings, decoding: DecodingSettings) -> None:
    """Raise `TulkurError` if an option needs a local model, or the target language is unknown."""
    encoder_options = set(EncoderSettings.model_fields) if settings.encoder else set()
    reject_local_options(settings, MODEL_OPTIONS | encoder_options)
    check_decoding_settings(decoding)
    if not settings.target_language:
        raise TulkurError("a remote model requires the target language, as in --to de")
    if not Language(settings.target_language).is_valid:
        raise TulkurError(
            f"--to {settings.target_language!r} is not a language code such as de or pt-BR"
        )


def check_decoding_settings(settings: DecodingSettings, has_prefixes: bool = False) -> None:
    """Raise `TulkurError` if a decoding option needs a local model."""
    reject_local_options(settings, DECODING_OPTIONS)
    if "beam" in settings.model_fields_set and settings.beam > 1:
        raise build_local_model_error(f"--beam {settings.beam}")
    if has_prefixes:
        raise build_local_model_error("--target-prefix")


def _choose_sampling(
    request: Request, settings: DecodingSettings, attempt: int, max_tokens: int
) -> Sampling:
    """Return greedy search for a first attempt, and otherwise sampling with a repeatable seed."""
    max_tokens = settings.max_length or max_tokens
    if not settings.sample and not attempt:
        return Sampling(max_tokens, temperature=0.0, seed=None)
    seed_key = (settings.seed, attempt, request.sampling_key if settings.sample else None)
    temperature = settings.temperature if settings.sample else RETRY_TEMPERATURE
    return Sampling(max_tokens, temperature, seed=zlib.crc32(repr(seed_key).encode()) >> 1)


def _compute_defect_cost(candidate: Candidate) -> int:
    flags = candidate.check.flags + (() if candidate.hypothesis.ended else ("truncated",))
    return sum(DEFECT_COSTS.get(flag, 0) for flag in flags)
