"""The engine of a remote model. Its coroutines yield futures, and it runs many at once."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import Any, NoReturn, override

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.networks.base import NetworkConfig
from tulkur.search.beam import TargetConstraints
from tulkur.search.settings import MAX_TARGET_TOKENS
from tulkur.text.tokenizer import Tokenizer
from tulkur.translation.engine import EngineCoroutine, InferenceEngine
from tulkur.translation.remote.model import RemoteModel
from tulkur.translation.remote.settings import RemoteSettings, build_local_model_error

MAX_ACTIVE_COROUTINES = 32  # later chunks keep the server busy while an early one is retried

# About one subword: a short run of letters below U+0800, or any other visible character.
_ESTIMATED_TOKEN = re.compile(r"[A-Za-z\u00c0-\u07ff]{1,6}|\S")


class LengthEstimator(Tokenizer):
    """Stands in for the server's tokenizer. Only the number of ids has a meaning."""

    size = 3
    eos_id = 1
    unk_id = 2

    @property
    @override
    def tokens(self) -> list[str]:
        return []

    @override
    def encode_text(self, text: str) -> list[int]:
        return [0] * len(_ESTIMATED_TOKEN.findall(text))

    @override
    def decode(self, ids: Sequence[int], unknown: str = "") -> NoReturn:
        raise build_local_model_error("decoding token ids")

    @override
    def add_tokens(self, tokens: Sequence[str], special: bool = False) -> NoReturn:
        raise build_local_model_error("adding tokens")


class RemoteEngine(InferenceEngine):
    """Runs the coroutines of a `RemotePipeline`. It has no workers, and no operation on ids.

    Attributes:
        model: A description for the text stages: one source, any language, and no weights.
    """

    def __init__(self, address: str, settings: RemoteSettings) -> None:
        self.remote_model = RemoteModel(address, settings)
        tokenizer = LengthEstimator()
        config = NetworkConfig(
            source_vocabulary=tokenizer.size, target_vocabulary=tokenizer.size, width=1
        )
        self.model = Model(config, {}, tokenizer, tokenizer)
        self.target = TargetConstraints(
            tokenizer.eos_id, np.zeros(0, np.int32), MAX_TARGET_TOKENS, np.zeros(0, bool)
        )

    @override
    def run[Result](self, coroutine: EngineCoroutine[Result]) -> Result:
        (result,) = self.run_concurrently([coroutine])
        return result

    def run_concurrently[Result](
        self, coroutines: Iterable[EngineCoroutine[Result]]
    ) -> Iterator[Result]:
        """Yield the result of each coroutine in order. An error or `close` cancels all requests."""
        unstarted = map(_Job, coroutines)
        jobs: deque[_Job[Result]] = deque()
        try:
            while True:
                jobs.extend(islice(unstarted, MAX_ACTIVE_COROUTINES - len(jobs)))
                if not jobs:
                    return
                if jobs[0].future is None:
                    yield jobs.popleft().result
                    continue
                jobs_by_future = {job.future: job for job in jobs if job.future}
                for future in wait(jobs_by_future, return_when=FIRST_COMPLETED).done:
                    jobs_by_future[future].resume(future.result())
        finally:
            for job in jobs:
                if job.future:
                    job.future.cancel()

    @override
    def search(self, *arguments: Any, **options: Any) -> NoReturn:
        raise build_local_model_error("beam search")

    @override
    def score_targets(self, *arguments: Any, **options: Any) -> NoReturn:
        raise build_local_model_error("scoring")


class _Job[Result]:
    """A started coroutine: either `future` is what it waits for, or `result` is set."""

    future: Future[Any] | None
    result: Result

    def __init__(self, coroutine: EngineCoroutine[Result]) -> None:
        self._coroutine = coroutine
        self.resume(None)

    def resume(self, response: Any) -> None:
        """Send `response`, and run the coroutine until it yields a future or returns."""
        try:
            while callable(request := self._coroutine.send(response)):
                response = request()
        except StopIteration as stop:
            self.future = None
            self.result = stop.value
        else:
            assert isinstance(request, Future)
            self.future = request
