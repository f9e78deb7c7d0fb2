"""Opening a run's batch stream, and prefetching it in processes so that a GPU does not wait."""

import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.registry import load_model
from tulkur.ops.interface import compute_offsets
from tulkur.training.augmentation import Augmenter
from tulkur.training.batches import BatchStream, ExampleTransform
from tulkur.training.dataset import Example, Shard
from tulkur.training.gec_transform import GecTransform
from tulkur.training.hyperparameters import Hyperparameters
from tulkur.training.settings import DataSettings
from tulkur.training.tagging_transform import TaggingTransform
from tulkur.utils.parallel import Pool, WorkerResources

MAX_PROCESSES = 6

SerializedBlock = list[tuple[np.ndarray, list[int]]]
"""For each field of `Example`, the concatenated values and their offsets. It pickles quickly."""


class DataLoaderSpec(NamedTuple):
    """Everything that determines a batch stream. A process opens it without importing PyTorch."""

    model_directory: Path
    shard_stems: list[Path]
    hyperparameters: Hyperparameters
    settings: DataSettings
    max_length: int
    edit_weight: float
    seed: int
    sampling_weights: Sequence[float] | None = None  # one per shard; by default its size

    def open_stream(self, model: Model | None = None) -> BatchStream:
        """Map the shards and return their stream. `model` saves loading `model_directory`."""
        model = replace(model or load_model(self.model_directory), weights={})
        max_length = model.config.clamp_length(self.max_length)
        augmenter = Augmenter(model, self.hyperparameters, max_length)
        noise_path = self.settings.noise
        transform: ExampleTransform
        if model.config.is_tagger:
            make_pair = GecTransform(model, augmenter, noise_path, 1, max_length)
            transform = TaggingTransform(model, make_pair, self.edit_weight)
        else:
            transform = GecTransform(model, augmenter, noise_path, self.edit_weight, max_length)
        shards = [Shard(stem) for stem in self.shard_stems]
        batch_tokens = self.hyperparameters.batch_tokens
        return BatchStream(shards, self.sampling_weights, transform, batch_tokens, self.seed)


@contextmanager
def prefetch_batches(
    stream: BatchStream, spec: DataLoaderSpec, position: int, core_count: int
) -> Iterator[None]:
    """Sample the blocks of `stream` in worker processes, if `core_count` is at least 2.

    The batches are the same as without prefetching, provided that the stream is read sequentially
    from `position`.
    """
    if core_count < 2:
        yield
        return
    pool = Pool(min(core_count, MAX_PROCESSES))
    block_indices = count(position // stream.positions_per_block)
    blocks = cast(Generator, pool.map(partial(_initialize_worker, spec), block_indices))
    stream.fetch_block = lambda _: _deserialize_block(next(blocks))
    with closing(blocks):
        yield


def _initialize_worker(
    spec: DataLoaderSpec, _: WorkerResources
) -> Callable[[int], SerializedBlock]:
    # On a signal, the trainer finishes its update and then stops the workers.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    stream = spec.open_stream()
    return lambda block_index: _serialize_block(stream.sample_block(block_index))


def _serialize_block(examples: Sequence[Example]) -> SerializedBlock:
    return [
        (np.concatenate(arrays), compute_offsets(list(map(len, arrays))).tolist())
        for arrays in zip(*examples, strict=True)
    ]


def _deserialize_block(block: SerializedBlock) -> list[Example]:
    fields = []
    for values, offsets in block:
        if len(values):
            fields.append([values[start:end] for start, end in pairwise(offsets)])
        else:  # all examples can use the same empty array
            fields.append([values] * (len(offsets) - 1))
    return list(map(Example, *fields, strict=True))
