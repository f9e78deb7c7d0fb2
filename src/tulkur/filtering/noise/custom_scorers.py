"""User-defined scorers: functions from a list of (source, target) to a factor from 0 to 1 each."""

import hashlib
import inspect
import pickle
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np

from tulkur.errors import TulkurError
from tulkur.utils.parallel import ChunkFn, WorkerResources

ScoringFunction = Callable[[list[tuple[str, str]]], Iterable[float]]


@dataclass(frozen=True)
class CustomScorer:
    """A `WorkerInitializer` that runs a user's function and validates its results."""

    function: ScoringFunction

    @property
    def name(self) -> str:
        """The name of its column in scores.tsv."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return re.sub(r"\W+", "", name) or "scorer"

    def compute_digest(self) -> str:
        """Hash the function's source file and captured values, so that no stale score is reused.

        Raises:
            TulkurError: If the function cannot be pickled.
        """
        try:
            content = cloudpickle.dumps(self.function)
        except (TypeError, pickle.PicklingError) as error:
            raise TulkurError(
                f"the scorer {self.name} cannot be sent to workers: {error}. Make it a function "
                "that loads what it needs when it is first called."
            ) from None
        with suppress(TypeError, OSError):
            definition = self.function if inspect.isroutine(self.function) else type(self.function)
            content += Path(inspect.getfile(definition)).read_bytes()
        return hashlib.sha256(content).hexdigest()[:16]

    def __call__(self, resources: WorkerResources) -> ChunkFn:
        return self._score_pairs

    def _score_pairs(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        result = self.function(list(pairs))
        with suppress(TypeError, ValueError):
            scores = np.fromiter(result, np.float32)
            if len(scores) == len(pairs) and ((scores >= 0) & (scores <= 1)).all():
                return scores
        raise TulkurError(f"the scorer {self.name} must return a number from 0 to 1 for each pair")
