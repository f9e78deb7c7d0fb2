"""Runs search and forced scoring on token ids.

Callers see ids in reading order. The engine converts to and from the order of right-to-left models,
and hides the step tokens of hard-attention models.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.shortlist import Shortlist, read_shortlist
from tulkur.errors import TulkurError
from tulkur.networks.inputs import split_streams
from tulkur.networks.monotonic import insert_step_tokens
from tulkur.ops.interface import Floats
from tulkur.search import beam_search
from tulkur.search.beam import (
    EXACT_SEARCH,
    Approximations,
    BeamState,
    Hypothesis,
    TargetConstraints,
)
from tulkur.search.beam_search import BeamSearch, SearchTrace
from tulkur.search.guidance import Guide
from tulkur.search.sampling import Sampler
from tulkur.search.scheduler import Scheduler
from tulkur.search.scoring import ForcedScoring
from tulkur.search.settings import MAX_TARGET_TOKENS, SearchSettings
from tulkur.search.speculative import DraftPolicy
from tulkur.translation.settings import ModelSettings
from tulkur.translation.workers import Workers

if TYPE_CHECKING:
    from concurrent.futures import Future

    from tulkur.search.triton_beam import TritonBeamSearch

CONTINUOUS_SEARCH_CAPACITY = 2048  # sentences; a full search finishes, and a new one takes over
MIN_SENTENCES_PER_WORKER = 3  # with fewer, the threads mostly wait for the GIL

Ids = Sequence[int]


class SearchRequest(NamedTuple):
    """The arguments of `InferenceEngine.search`."""

    sources: Sequence[Ids]
    settings: SearchSettings
    keys: Sequence[Ids]
    prefixes: Sequence[Ids]
    guides: Sequence[Sequence[Guide]] = ()


type EngineCoroutine[Result] = Generator[
    SearchRequest | Callable[[], Any] | Future[Any], Any, Result
]
"""A generator that does text processing, and yields whenever it needs the model.

It yields a `SearchRequest`, a function that uses the engine, or the future of a remote model's
answers, and is sent the result.
`InferenceEngine.run` serves each at once; `AsyncTranslator` batches those of many coroutines.
"""


class InferenceEngine:
    """Search and scoring with one model or an ensemble.

    Attributes:
        model: The first model that has an encoder, if any has, without its weights.
        workers: The threads or devices, which hold the weights.
    """

    def __init__(self, models: Sequence[Model], settings: ModelSettings) -> None:
        self.workers = Workers(models, settings)
        primary_model = min(models, key=lambda model: model.config.is_language_model)
        self.model = replace(primary_model, weights={})
        self.target = _build_target_constraints(self.model, models)
        self.shortlist = _load_shortlist(self.model, settings)
        self._step_token = self.model.config.step_token
        self._can_draft_from_source = (
            self.model.source == self.model.target
            and self.model.config.input_stream_count == 1
            and self._step_token is None
        )
        self._source_prefix = (
            self.model.source_prefix if settings.source_prefix is None else settings.source_prefix
        )

    @cached_property
    def _prompt_ids(self) -> list[int]:
        return self.model.source.encode(self._source_prefix.rstrip())

    def run[Result](self, coroutine: EngineCoroutine[Result]) -> Result:
        """Run `coroutine` to its end, serving each request that it yields."""
        response = None
        while True:
            try:
                request = coroutine.send(response)
            except StopIteration as stop:
                return stop.value
            if isinstance(request, SearchRequest):
                response = self.search(*request)
            else:
                response = request() if callable(request) else request.result()

    def search(
        self,
        sources: Sequence[Ids],
        settings: SearchSettings,
        keys: Sequence[Ids] = (),
        prefixes: Sequence[Ids] = (),
        guides: Sequence[Sequence[Guide]] = (),
        trace: SearchTrace | None = None,
    ) -> list[list[Hypothesis]]:
        """Return the hypotheses of each source, best first.

        Args:
            sources: Token ids that end with EOS.
            keys: For sampling, the integers that seed each source's random numbers.
            prefixes: The ids that each source's hypotheses must start with, if any.
            guides: Each source's guides, if any has one. They see ids in the model's order, and
                sampling ignores them.
            trace: A list that receives every hypothesis of the search of a single source.
        """
        if any(prefixes) and (self.model.right_to_left or self._step_token is not None):
            raise TulkurError("right-to-left and hard-attention models cannot take a target prefix")
        if settings.draft and not self._can_draft_from_source:
            settings = settings.replace(draft=False)
        # Each sample is a separate sentence with a beam size of 1.
        sample_count = (settings.n_best or 1) if settings.sample else 1
        sampler = None
        if settings.sample:
            sample_keys = [(*key, index) for key in keys for index in range(sample_count)]
            sampler = Sampler(settings, sample_keys, self.target)
        model_sources = [
            self.model.reverse_if_right_to_left(source)
            for source in sources
            for _ in range(sample_count)
        ]
        self.workers.record_workload(sum(map(len, model_sources)) * settings.beam_size)
        state = self._create_state(settings)
        shortlist_sources = self.get_shortlist_sources(model_sources)
        state.add_sentences(model_sources, shortlist_sources, () if sampler else guides)
        state.set_target_prefixes([prefix for prefix in prefixes for _ in range(sample_count)])
        self.workers.run(self._create_search(state, sampler=sampler, trace=trace))
        n_best_lists = self.restore_token_order(state.get_results())
        return _group_samples(n_best_lists, sample_count) if sample_count > 1 else n_best_lists

    def create_continuous_search(
        self, settings: SearchSettings, has_guides: bool = False
    ) -> BeamSearch | TritonBeamSearch:
        """Return a job for `workers.run` whose scheduler accepts requests while it runs.

        Add the first request before running it. `settings.sample` is not supported. `has_guides`
        selects a driver that supports guides.
        """
        state = self._create_state(settings, CONTINUOUS_SEARCH_CAPACITY)
        return self._create_search(state, is_open=True, has_guides=has_guides)

    def _create_state(self, settings: SearchSettings, min_capacity: int = 0) -> BeamState:
        """Return an empty state. Only an int8 search for the one best translation approximates."""
        approximations = EXACT_SEARCH
        if self.workers.precision == "int8" and (settings.n_best or 1) == 1:
            approximations = Approximations(
                math.log(2 * settings.beam_size) if settings.beam_pruning else math.inf,
                may_screen=self.workers.settings.shortlist != "none",
            )
        return BeamState(settings, self.target, self.shortlist, min_capacity, approximations)

    def _create_search(
        self,
        state: BeamState,
        *,
        is_open: bool = False,
        has_guides: bool = False,
        sampler: Sampler | None = None,
        trace: SearchTrace | None = None,
    ) -> BeamSearch | TritonBeamSearch:
        """Return the Triton driver if it supports the search, and otherwise the host driver."""
        hypothesis_count = self.workers.default_hypothesis_count
        # The Triton driver starts at position 0, so it would skip a framing's forced tokens.
        is_plain_decoder = self._step_token is None and self.model.config.framing.is_empty
        needs_host = has_guides or state.guides or trace is not None
        if self.workers.uses_triton and is_plain_decoder and not needs_host:
            from tulkur.search import triton_beam

            if triton_beam.supports_settings(state.settings):
                policy = triton_beam.create_batching_policy(state, hypothesis_count)
                return triton_beam.TritonBeamSearch(Scheduler(state, policy, is_open))
        policy = beam_search.create_batching_policy(state, hypothesis_count)
        if not (is_open or self.workers.is_large_model):
            # Threads steal no work from a small model, so each needs a batch of its own.
            worker_share = math.ceil(len(state.sources) / len(self.workers.members))
            max_batch_size = min(policy.max_batch_size, max(worker_share, MIN_SENTENCES_PER_WORKER))
            policy = policy._replace(max_batch_size=max_batch_size)
        draft_policy = None
        if state.settings.is_speculative:
            draft_policy = DraftPolicy(self._prompt_ids, self.workers.device == "cpu")
        return BeamSearch(Scheduler(state, policy, is_open), sampler, trace, draft_policy)

    def get_shortlist_sources(self, sources: Sequence[Any]) -> Sequence[Any]:
        """Return the ids that select each source's shortlist: those of its first input stream."""
        if self.model.config.input_stream_count == 1 or not self.shortlist:
            return sources
        return [split_streams(source)[0] for source in sources]

    def restore_token_order(self, n_best_lists: list[list[Hypothesis]]) -> list[list[Hypothesis]]:
        """Return the hypotheses with their ids in reading order, and without step tokens.

        Raises:
            TulkurError: If a sentence has no hypothesis, which means that the model overflowed.
        """
        if not all(n_best_lists):
            raise TulkurError(
                f"the model gave no finite score in {self.workers.precision}; "
                "try --precision float32"
            )
        if not self.model.right_to_left and self._step_token is None:
            return n_best_lists
        return [list(map(self._restore_hypothesis, hypotheses)) for hypotheses in n_best_lists]

    def _restore_hypothesis(self, hypothesis: Hypothesis) -> Hypothesis:
        ids = hypothesis.ids[::-1] if self.model.right_to_left else hypothesis.ids
        return hypothesis._replace(ids=[token for token in ids if token != self._step_token])

    def score_targets(
        self, pairs: Sequence[tuple[Ids, Ids]], member: int | None = None, attention: bool = False
    ) -> tuple[list[Floats], list[Floats]]:
        """Score (source, target) pairs by teacher forcing. Both sides end with EOS.

        Args:
            member: The index of one model of the ensemble. Default: the whole ensemble.
            attention: Whether to return attention weights.

        Returns:
            Each pair's token log-probabilities [target_length], and each pair's cross-attention
            [target_length, source_length] over the first source, or an empty list.
        """
        reorder = self.model.reverse_if_right_to_left
        sources = [reorder(source) for source, _ in pairs]
        targets = [reorder(target) for _, target in pairs]
        token_positions = []  # for each token with steps, the target position that it leads to
        if self._step_token is not None:
            for index, source in enumerate(sources):
                targets[index], positions = insert_step_tokens(
                    split_streams(source)[0], np.array(targets[index]), self._step_token
                )
                token_positions.append(positions)
        self.workers.record_workload(sum(map(len, targets)))
        job = ForcedScoring(sources, targets, 2 * self.workers.default_hypothesis_count, attention)
        self.workers.run(job, member)
        scores = job.scores
        matrices = job.attention
        for index, positions in enumerate(token_positions):
            scores[index] = np.bincount(positions, scores[index]).astype(np.float32)
            if attention:
                is_target_token = np.diff(positions, append=-1) != 0
                matrices[index] = matrices[index][is_target_token]
        for index, matrix in enumerate(matrices):
            source_length = len(split_streams(sources[index])[0])
            matrices[index] = reorder(reorder(matrix[:, :source_length].T).T)  # both axes
        return list(map(reorder, scores)), matrices


def _build_target_constraints(model: Model, ensemble: Sequence[Model]) -> TargetConstraints:
    has_letters = np.zeros(model.config.target_vocabulary, bool)
    has_letters[: model.target.size] = model.target.has_letters
    return TargetConstraints(
        eos_id=model.target.eos_id,
        suppressed_token_ids=model.suppressed_token_ids,
        max_tokens=min(member.config.clamp_length(MAX_TARGET_TOKENS) for member in ensemble),
        has_letters=has_letters,
        has_step_tokens=model.config.step_token is not None,
    )


def _load_shortlist(model: Model, settings: ModelSettings) -> Shortlist | None:
    path = settings.shortlist or model.shortlist
    if not path or settings.shortlist == "none":
        return None
    return read_shortlist(Path(path), model, settings.shortlist_first, settings.shortlist_best)


def _group_samples(results: list[list[Hypothesis]], sample_count: int) -> list[list[Hypothesis]]:
    """Merge each run of `sample_count` one-hypothesis lists into one list, best first."""
    samples = [sample for (sample,) in results]
    return [
        sorted(samples[start : start + sample_count], key=lambda sample: -sample.score)
        for start in range(0, len(samples), sample_count)
    ]
