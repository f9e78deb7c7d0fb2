"""One translator shared by many asyncio tasks, with continuous batching of their sentences."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, Unpack

from tulkur.options import DecodingOptions
from tulkur.search.beam import Hypothesis
from tulkur.search.guidance import Guide
from tulkur.search.scheduler import Scheduler
from tulkur.search.settings import SearchSettings
from tulkur.translation.engine import EngineCoroutine, Ids, SearchRequest
from tulkur.translation.results import Translation
from tulkur.translation.thread_bridge import ThreadBridge
from tulkur.translation.translator import Translator
from tulkur.utils.iterators import iter_chunks

CHUNK_SIZE = 32  # lines or sentences; a long text alternates with other requests in such chunks
CONCURRENT_CHUNK_COUNT = 2  # the second fills the batch as the first runs out
MAX_SHORT_CHARACTERS = 1000  # the text of shorter chunks is processed in groups
SHORT_TEXT_THREAD_COUNT = 2  # the second works while the first loads a dictionary, for example
CHARACTERS_PER_SENTENCE = 100  # to estimate the size of a job that is not a search
MAX_SPARE_SENTENCES = 8  # in progress on the spare thread
THREADS_PER_BATCH = 4  # of a large model, while there are few sentences
MIN_SENTENCES_PER_THREAD = 6  # from this many, each thread decodes a separate batch


class _JobQueue:
    """An executor that runs one job at a time, and its last job if that is an open search."""

    def __init__(self, thread_count: int, initializer: Callable[[], None] | None = None) -> None:
        self.thread_count = thread_count  # that run each job
        self.executor = ThreadPoolExecutor(1, "tulkur-scheduler", initializer)
        self.sentence_count = 0  # of all jobs that tasks are waiting for
        self.scheduler: Scheduler | None = None
        self.busy_thread_count = 0  # the search's threads that take batches; the others steal work

    def has_search(self, settings: SearchSettings | None) -> bool:
        """Return whether sentences with `settings` can join the last job."""
        if not (self.scheduler and self.scheduler.is_open):
            return False
        search_settings = self.scheduler.state.settings
        return search_settings is settings or search_settings == settings

    def submit[Result](self, job: Callable[[], Result]) -> Future[Result]:
        """Close the open search, and run `job` after its sentences have finished."""
        if self.scheduler:
            self.scheduler.close()
        self.scheduler = None
        return self.executor.submit(job)


class AsyncTranslator:
    """An asyncio interface to a `Translator`, with continuous batching across all callers.

    A sentence joins the running search, and its result is returned when it finishes. Other work,
    such as a search with different settings, waits until the running sentences finish. In int8, a
    little of it runs on a spare thread instead, so that repairs do not empty the batch. All text
    processing runs outside the event loop.
    """

    def __init__(self, translator: Translator) -> None:
        self.translator = translator
        self.engine = translator.engine
        self.main_queue = _JobQueue(1)
        self.spare_queue = None
        if not translator.is_remote:
            workers = self.engine.workers
            workers.move_to_gpu()
            self.main_queue = _JobQueue(workers.threads)
            if workers.precision == "int8":
                self.spare_queue = _JobQueue(1, workers.attach_spare_worker)
        self._text_executor = ThreadPoolExecutor(SHORT_TEXT_THREAD_COUNT, "tulkur-text")
        self._bridge: ThreadBridge | None = None

    async def translate(
        self,
        lines: Sequence[str],
        *,
        translator: Translator | None = None,
        glossary: Mapping[str, str] | None = None,
        **options: Unpack[DecodingOptions],
    ) -> list[list[Translation]]:
        """Return what `Translator.stream` yields. Cancelling the task frees its work.

        `translator` may be a view of `self.translator`, from `with_languages` or `with_terms`.
        """
        translator = translator or self.translator
        if glossary:
            translator = await asyncio.to_thread(translator.with_terms, glossary)
        settings = translator.decoding.replace(**options)

        def translate_chunk(chunk: list[str]) -> Awaitable[list[list[Translation]]]:
            coroutine = translator.pipeline.translate(chunk, settings)
            return self._run_coroutine(coroutine, sum(map(len, chunk)))

        return await _map_chunks(translate_chunk, lines)

    def _get_bridge(self) -> ThreadBridge:
        if self._bridge is None or self._bridge.loop is not asyncio.get_running_loop():
            self._bridge = ThreadBridge(self._text_executor)
        return self._bridge

    async def _run_coroutine[Result](
        self, coroutine: EngineCoroutine[Result], character_count: int
    ) -> Result:
        """Run a pipeline generator, serving each request for model work that it yields."""
        call_in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] = asyncio.to_thread
        if character_count <= MAX_SHORT_CHARACTERS:
            call_in_thread = self._get_bridge().call_in_thread
        response = None
        while True:
            request = await call_in_thread(partial(_resume_coroutine, coroutine, response))
            if isinstance(request, StopIteration):
                return request.value
            if isinstance(request, Future):
                response = await asyncio.wrap_future(request)
            elif not isinstance(request, SearchRequest):
                sentence_count = math.ceil(character_count / CHARACTERS_PER_SENTENCE)
                response = await self._run_job(request, sentence_count)
            elif request.settings.sample or request.settings.draft or any(request.prefixes):
                search = partial(self.engine.search, *request)
                response = await self._run_job(search, len(request.sources))
            else:
                join_search = partial(self._join_search, request.settings)
                guides = request.guides or [()] * len(request.sources)
                sentences = list(zip(request.sources, guides, strict=True))
                response = await _map_chunks(join_search, sentences)

    def _choose_queue(self, settings: SearchSettings | None, sentence_count: int) -> _JobQueue:
        """Return the spare queue for a small job that would interrupt the main queue's search."""
        main_queue = self.main_queue
        spare_queue = self.spare_queue
        if not (spare_queue and main_queue.sentence_count) or main_queue.has_search(settings):
            return main_queue
        has_capacity = spare_queue.sentence_count + sentence_count <= MAX_SPARE_SENTENCES
        return spare_queue if has_capacity else main_queue

    async def _run_job[Result](self, job: Callable[[], Result], sentence_count: int) -> Result:
        """Call `job`, which uses the engine and cannot join a search."""
        queue = self._choose_queue(None, sentence_count)
        return await self._wait_for(queue, queue.submit(job), sentence_count)

    async def _join_search(
        self, settings: SearchSettings, sentences: list[tuple[Ids, Sequence[Guide]]]
    ) -> list[list[Hypothesis]]:
        """Add (source, guides) pairs to a running or a new search, and return their hypotheses."""
        sources = [source for source, _ in sentences]
        guides = [source_guides for _, source_guides in sentences]
        engine = self.engine
        workers = engine.workers
        model_sources = list(map(engine.model.reverse_if_right_to_left, sources))
        shortlist_sources = engine.get_shortlist_sources(model_sources)
        queue = self._choose_queue(settings, len(sources))
        # Threads that share a batch cut its latency, but separate batches give more throughput.
        busy_thread_count = queue.thread_count
        sentences_per_thread = (queue.sentence_count + len(sources)) / queue.thread_count
        if workers.is_large_model and sentences_per_thread < MIN_SENTENCES_PER_THREAD:
            busy_thread_count = math.ceil(queue.thread_count / THREADS_PER_BATCH)
        future = None
        has_enough_threads = busy_thread_count <= queue.busy_thread_count
        if queue.scheduler and has_enough_threads and queue.has_search(settings):
            future = queue.scheduler.add_request(model_sources, shortlist_sources, guides)
        if future is None:
            search = engine.create_continuous_search(settings, any(guides))
            future = search.scheduler.add_request(model_sources, shortlist_sources, guides)
            queue.submit(partial(workers.run, search, busy_thread_count=busy_thread_count))
            queue.scheduler = search.scheduler
            queue.busy_thread_count = busy_thread_count
        assert future is not None
        return engine.restore_token_order(await self._wait_for(queue, future, len(sources)))

    async def _wait_for[Result](
        self, queue: _JobQueue, future: Future[Result], sentence_count: int
    ) -> Result:
        """Return the result of `future`, and count its sentences in `queue` until then."""
        queue.sentence_count += sentence_count
        try:
            return await self._get_bridge().wait_for(future)
        finally:
            queue.sentence_count -= sentence_count


def _resume_coroutine(coroutine: EngineCoroutine[Any], response: Any) -> Any:
    """Return the generator's next request, or its `StopIteration`, which no future can raise."""
    try:
        return coroutine.send(response)
    except StopIteration as stop:
        return stop


async def _map_chunks(
    function: Callable[[list[Any]], Awaitable[list[Any]]], items: Sequence[Any]
) -> list[Any]:
    """Apply `function` to chunks of `items`, a few at a time, and concatenate the results."""
    chunks = iter_chunks(items, CHUNK_SIZE)
    first_chunk = next(chunks, [])
    if len(first_chunk) == len(items):
        return await function(first_chunk)
    results: dict[int, list[Any]] = {}
    pending_chunks = enumerate(chain([first_chunk], chunks))

    async def process_chunks() -> None:
        for index, chunk in pending_chunks:
            results[index] = await function(chunk)

    tasks = [asyncio.create_task(process_chunks()) for _ in range(CONCURRENT_CHUNK_COUNT)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return list(chain.from_iterable(results[index] for index in range(len(results))))
