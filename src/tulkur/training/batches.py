"""Sampling batches from shards, and packing them into arrays.

The stream of batches is infinite, shuffled and mixed by weight. Its only state is one integer, the
position, so a checkpoint resumes it exactly.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tulkur.networks.base import NetworkConfig
from tulkur.networks.inputs import SourceBatch, join_streams, pack_sources, split_streams
from tulkur.ops.interface import (
    START,
    Floats,
    Ints,
    Tokens,
    compute_offsets,
    compute_packed_positions,
)
from tulkur.training.dataset import Example, Shard

ExampleTransform = Callable[[Example, int], Example]
"""Maps an example and a random 64-bit key to an augmented example."""

BLOCK_SIZE = 1024  # examples whose indices are computed in one vectorized step
FEISTEL_ROUND_COUNT = 6
TARGET_TOKEN_COST = 3  # the approximate compute for a target token, relative to a source token


def hash_splitmix64(values: np.ndarray, key: np.ndarray | int) -> np.ndarray:
    """Return a keyed 64-bit hash of each value, using the finalizer of SplitMix64."""
    bits = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.asarray(key).astype(np.uint64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return bits ^ (bits >> np.uint64(31))


def permute_indices(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Map each index through the random permutation of `range(size)` that its key selects.

    No table is stored: a Feistel network permutes the next power of four, and a result of `size`
    or more is permuted again (cycle walking). `indices`, `keys` and the result have one shape, [n].
    """
    half_bit_count = np.uint64(max(1, math.ceil((size - 1).bit_length() / 2)))
    half_mask = (np.uint64(1) << half_bit_count) - np.uint64(1)
    permuted = indices.astype(np.uint64)
    pending = np.arange(len(indices))
    while len(pending):
        left = permuted[pending] >> half_bit_count
        right = permuted[pending] & half_mask
        for round_index in range(FEISTEL_ROUND_COUNT):
            round_hash = hash_splitmix64(right * np.uint64(8) + round_index, keys[pending])
            left ^= round_hash & half_mask
            left, right = right, left
        permuted[pending] = (left << half_bit_count) | right
        pending = pending[permuted[pending] >= size]
    return permuted


class BatchStream:
    """An infinite stream of batches, each with at least `batch_tokens` target tokens.

    Sequences are packed without padding, so there is no bucketing by length and each batch is a
    uniform random sample. `mix_weights` has one sampling weight per shard, by default its size.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        mix_weights: Sequence[float] | None,
        transform: ExampleTransform,
        batch_tokens: int,
        seed: int,
    ) -> None:
        self.shards = shards
        self.transform = transform
        self.batch_tokens = batch_tokens
        self.seed = seed
        weights = np.array(mix_weights or [len(shard) for shard in shards], np.float64)
        self.shard_probabilities = weights / weights.sum()
        # Rounding adds up to one example per shard to a block. Unused positions are skipped.
        self.positions_per_block = BLOCK_SIZE + len(shards)
        self.block_index = -1
        self.block: list[Example] = []
        # `dataloader.prefetch_batches` replaces this with a function that reads from processes.
        self.fetch_block: Callable[[int], list[Example]] = self.sample_block

    def read_batch(self, position: int) -> tuple[list[Example], int]:
        """Return the batch that starts at `position`, and the position of the next batch."""
        examples = []
        token_count = 0
        while token_count < self.batch_tokens:
            block_index, offset = divmod(position, self.positions_per_block)
            if block_index != self.block_index:
                self.block = self.fetch_block(block_index)
                self.block_index = block_index
            position += 1
            if offset < len(self.block):
                example = self.block[offset]
                examples.append(example)
                token_count += len(example.target)
        return examples, position

    def sample_block(self, block_index: int) -> list[Example]:
        """Return a block's transformed examples, with the shards interleaved evenly.

        Each shard counts its epochs separately, and is reshuffled for each epoch.
        """
        samples = []
        for shard_index, shard in enumerate(self.shards):
            probability = self.shard_probabilities[shard_index]
            sample_indices = np.arange(
                int(block_index * BLOCK_SIZE * probability),
                int((block_index + 1) * BLOCK_SIZE * probability),
            )
            epochs, epoch_offsets = np.divmod(sample_indices, len(shard))
            shard_key = hash_splitmix64(np.array([shard_index]), self.seed % 2**63)
            epoch_keys = hash_splitmix64(epochs, shard_key)
            example_indices = permute_indices(epoch_offsets, len(shard), epoch_keys)
            random_keys = hash_splitmix64(example_indices, ~epoch_keys).tolist()
            for rank, example_index in enumerate(example_indices.tolist()):
                relative_position = (rank + 0.5) / len(sample_indices)
                samples.append((relative_position, shard_index, example_index, random_keys[rank]))
        return [
            self.transform(self.shards[shard_index][example_index], random_key)
            for _, shard_index, example_index, random_key in sorted(samples)
        ]


class PackedBatch(NamedTuple):
    """Examples concatenated without padding."""

    sources: list[SourceBatch]
    decoder_input: Tokens  # the targets, shifted right by one position; for a tagger, the sources
    target_lengths: Ints  # [examples]
    target: Ints  # [target_tokens]
    weights: Floats  # [target_tokens]: the loss weights
    links: Ints  # [links, 2]: a position in the example's source, and an index into `target`


def pack_examples(examples: Sequence[Example], config: NetworkConfig) -> PackedBatch:
    """Concatenate `examples`, and build the decoder input for teacher forcing."""
    sources, targets, _, example_links = zip(*examples, strict=True)
    target_lengths = np.array(list(map(len, targets)), np.int32)
    target = np.concatenate(targets)
    links = np.concatenate(example_links)
    target_offsets = compute_offsets(target_lengths)[:-1]
    links[:, 1] += np.repeat(target_offsets, list(map(len, example_links)))
    weights = np.ones(len(target), np.float32)
    for example, end in zip(examples, target_lengths.cumsum().tolist(), strict=True):
        if len(example.weights):
            weights[end - len(example.target) : end] = example.weights
    positions = compute_packed_positions(target_lengths)
    if config.is_tagger:  # only the sides of a padding example differ in length
        input_ids = np.concatenate(list(map(np.resize, sources, target_lengths, strict=True)))
    else:
        input_ids = np.where(positions, np.roll(target, 1), np.int32(config.start_token))
    if config.framing.starts_with_target_tag:
        input_ids[target_offsets] = target[target_offsets + target_lengths - 1]
    return PackedBatch(
        sources=pack_sources(sources, config),
        decoder_input=Tokens(input_ids, positions),
        target_lengths=target_lengths,
        target=target,
        weights=weights,
        links=links,
    )


def apply_word_dropout(tokens: Tokens, probability: float, seed: int) -> Tokens:
    """Replace random ids with START, whose embedding is zero. Positions are unchanged."""
    if not probability:
        return tokens
    is_dropped = np.random.default_rng(seed).random(len(tokens.ids)) < probability
    return tokens._replace(ids=np.where(is_dropped, np.int32(START), tokens.ids))


def get_sequence_lengths(examples: Sequence[Example], stream_count: int) -> Ints:
    """Return lengths [stream_count + 1, examples]: each source stream, then the target."""
    sources = (
        [[example.source for example in examples]]
        if stream_count == 1
        else zip(*(split_streams(example.source) for example in examples), strict=True)
    )
    sides = [*sources, [example.target for example in examples]]
    return np.array([list(map(len, sequences)) for sequences in sides], np.int32)


def make_padding_examples(example_count: int, token_counts: np.ndarray) -> list[Example]:
    """Return examples with zero loss weight whose lengths sum to `token_counts`.

    `token_counts` is [stream_count + 1]: each source stream, then the target.
    """

    @cache
    def make_example(*lengths: int) -> Example:
        *source_streams, target = ([0] * length for length in lengths)
        source = np.array(join_streams(source_streams), np.int32)
        return Example(source, np.array(target, np.int32), np.zeros(1, np.float32))

    example_lengths = (token_counts + np.arange(example_count)[:, None]) // example_count
    return [make_example(*lengths) for lengths in example_lengths.tolist()]


def partition_examples(examples: Sequence[Example], part_count: int) -> list[Sequence[Example]]:
    """Split `examples` into consecutive parts of about equal compute. A part may be empty."""
    if part_count == 1:
        return [examples]
    costs = [len(example.source) + TARGET_TOKEN_COST * len(example.target) for example in examples]
    cumulative_costs = np.cumsum([0, *costs])
    midpoints = (cumulative_costs[1:] + cumulative_costs[:-1]) / 2
    thresholds = np.arange(part_count + 1) * cumulative_costs[-1] / part_count
    return [examples[start:end] for start, end in pairwise(np.searchsorted(midpoints, thresholds))]
