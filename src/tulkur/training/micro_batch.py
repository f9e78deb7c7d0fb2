"""Micro-batches: their token limit, their inputs, and the forward pass over one."""

import logging
import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tulkur.checkpoints.model import Model
from tulkur.networks.base import Network, NetworkConfig
from tulkur.networks.inputs import split_streams
from tulkur.networks.monotonic import build_pointer_metadata, count_steps, insert_step_tokens
from tulkur.ops.interface import AttentionMetadata, Tokens, build_packed_metadata, compute_offsets
from tulkur.ops.parameters import LINEAR_ROLES
from tulkur.ops.reference.cache_view import Cache, ReferenceView
from tulkur.ops.reference.training import TrainingOps
from tulkur.training.batches import (
    PackedBatch,
    apply_word_dropout,
    pack_examples,
    partition_examples,
)
from tulkur.training.dataset import Example
from tulkur.training.distributed import DistributedContext
from tulkur.training.settings import RegularizationSettings

log = logging.getLogger(__name__)

ViewFactory = Callable[[int, Cache], ReferenceView]
"""Maps an index into `MicroBatch.layouts` and a cache to the view that attention reads."""

# Updates without an out-of-memory error before a reduced micro-batch is doubled. The interval
# doubles with each reduction, so that a size that never fits is rarely tried.
MICRO_BATCH_GROWTH_INTERVAL = 50
MAX_MICRO_BATCH_GROWTH_INTERVAL = 3200
# Stored values per input and output of a linear layer, including norms, masks and gradients.
ACTIVATION_COPIES = 3
CPU_ACTIVATION_BYTES = 2 << 30  # for the activations and logits of all threads
MIN_CPU_MICRO_BATCH_TOKENS = 256
MAX_CPU_MICRO_BATCH_TOKENS = 1536


class MicroBatch(NamedTuple):
    """The inputs of one forward and backward pass, computed on the host."""

    packed: PackedBatch
    tokens: list[Tokens]  # each source, then the decoder input; after word dropout
    # For each source its self-attention and its cross-attention, then the decoder's self-attention.
    attention_metadata: list[AttentionMetadata]
    dropout_seeds: list[int]  # one for each element of `tokens`


class MicroBatchLimit:
    """The token limit of a micro-batch. It shrinks when memory is exhausted, and grows back."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.stored_tokens = torch.tensor(max_tokens)  # saved in checkpoints
        self.growth_interval = MICRO_BATCH_GROWTH_INTERVAL
        self.updates_until_growth = self.growth_interval

    @property
    def tokens(self) -> int:
        """The current limit. A checkpoint's value is capped: it may be from a larger device."""
        return min(int(self.stored_tokens), self.max_tokens)

    def shrink(self, failed_token_count: int) -> None:
        """Halve the limit after a micro-batch of `failed_token_count` tokens did not fit."""
        token_count = max(1, min(self.tokens, failed_token_count) // 2)
        self.stored_tokens.fill_(token_count)
        log.warning("Out of memory: reduced the micro-batch to %d tokens.", token_count)

    def record_update(self, was_reduced: bool) -> None:
        """Count a completed update, and double the limit after enough without a reduction."""
        if was_reduced:
            self.growth_interval = min(2 * self.growth_interval, MAX_MICRO_BATCH_GROWTH_INTERVAL)
            self.updates_until_growth = self.growth_interval
            return
        self.updates_until_growth -= 1
        if self.updates_until_growth == 0:
            self.stored_tokens.fill_(min(2 * self.tokens, self.max_tokens))
            self.updates_until_growth = self.growth_interval


def estimate_micro_batch_tokens(config: NetworkConfig, context: DistributedContext) -> int:
    """Return the default token limit. On a GPU, the activations fill half of the free memory."""
    if context.device.type not in ("cpu", "cuda"):
        return 16384
    values_per_token = sum(
        sum(spec.shape)
        for spec in config.get_parameter_specs().values()
        if spec.role in (*LINEAR_ROLES, "norm_weight")
    )
    if context.device.type == "cpu":
        bytes_per_token = context.dtype.itemsize * (values_per_token + config.output_size)
        token_limit = CPU_ACTIVATION_BYTES // context.threads // bytes_per_token
        return min(MAX_CPU_MICRO_BATCH_TOKENS, max(MIN_CPU_MICRO_BATCH_TOKENS, token_limit))
    bytes_per_token = ACTIVATION_COPIES * context.dtype.itemsize * values_per_token
    free_bytes, _ = torch.cuda.mem_get_info(context.device)
    return min(65536, max(256, free_bytes // 2 // bytes_per_token))


class MicroBatchBuilder:
    """Splits one rank's examples between its worker threads, and then into micro-batches.

    Each micro-batch holds `copy_count` copies of its examples and of the padding examples that
    `make_padding` returns for them. R-Drop needs two copies.
    """

    def __init__(
        self,
        config: NetworkConfig,
        settings: RegularizationSettings,
        make_padding: Callable[[Sequence[Example]], list[Example]],
        *,
        seed: int,
        rank: int,
        worker_count: int,
        copy_count: int,
    ) -> None:
        self.config = config
        self.settings = settings
        self.make_padding = make_padding
        self.seed = seed
        self.rank = rank
        self.worker_count = worker_count
        self.copy_count = copy_count

    def split_batch(
        self, examples: Sequence[Example], update: int, max_tokens: int
    ) -> list[list[MicroBatch]]:
        """Return each worker's micro-batches, of at most about `max_tokens` tokens each."""
        return [
            [
                self._build(part, update, worker_index, part_index)
                for part_index, part in enumerate(self._split(worker_examples, max_tokens))
            ]
            for worker_index, worker_examples in enumerate(
                partition_examples(examples, self.worker_count)
            )
        ]

    def _split(self, examples: Sequence[Example], max_tokens: int) -> list[Sequence[Example]]:
        token_count = sum(max(len(example.source), len(example.target)) for example in examples)
        part_count = math.ceil(token_count * self.copy_count / max_tokens)
        if part_count > 1:  # the reference attention pads a micro-batch to its longest example
            examples = sorted(examples, key=lambda example: len(example.target))
        return [part for part in partition_examples(examples, max(1, part_count)) if part]

    def _build(
        self, examples: Sequence[Example], update: int, worker_index: int, part_index: int
    ) -> MicroBatch:
        packed = pack_examples(
            [*examples, *self.make_padding(examples)] * self.copy_count, self.config
        )
        seed = zlib.crc32(repr((self.seed, update, self.rank, worker_index, part_index)).encode())
        return build_micro_batch(
            packed, self.config, seed, self.settings.source_dropout, self.settings.target_dropout
        )


def convert_to_model_order(example: Example, model: Model) -> Example:
    """Reverse `example` for a right-to-left model, and add the steps of monotonic attention.

    A pretrained network's special tokens are added too.
    """
    if not model.config.framing.is_empty:
        example = _frame_example(example, model.config)
    source, target, weights, links = example
    if model.right_to_left:
        source = model.reverse_if_right_to_left(source)
        target = model.reverse_if_right_to_left(target)
        weights = model.reverse_if_right_to_left(weights)
        eos_positions = np.array([len(split_streams(source)[0]), len(target)], np.int32) - 1
        links = np.where(links < eos_positions, eos_positions - 1 - links, links)
    if model.config.step_token is not None:
        first_source = split_streams(source)[0]
        target, original_indices = insert_step_tokens(first_source, target, model.config.step_token)
        if len(weights) > 1:
            weights = weights[original_indices]
    return Example(source, target, weights, links)


def _frame_example(example: Example, config: NetworkConfig) -> Example:
    """Apply `config.framing` to both sides. A token that it adds to the target has no loss."""
    source, target, weights, links = example
    framing = config.framing
    encoder_ids, decoder_ids = framing.frame_source(source.tolist(), config.start_token)
    if framing.forced_token_count or framing.starts_with_target_tag:
        # `pack_examples` moves a tag that replaces the start token from the end to position 0.
        index = len(target) if framing.starts_with_target_tag else 0
        weights = np.broadcast_to(weights if len(weights) else np.float32(1), len(target))
        weights = np.insert(weights, index, 0)
        target = np.insert(target, index, decoder_ids[-1])
    links = links + np.array([framing.source_shift, framing.forced_token_count], np.int32)
    is_in_source = (links[:, 0] >= 0) & (links[:, 0] < len(encoder_ids))
    return Example(np.array(encoder_ids, np.int32), target, weights, links[is_in_source])


def build_micro_batch(
    packed: PackedBatch,
    config: NetworkConfig,
    seed: int,
    source_dropout: float = 0,
    target_dropout: float = 0,
) -> MicroBatch:
    """Build the attention metadata for `packed`, and apply word dropout to its tokens."""
    tokens = []
    layouts = []
    dropout_seeds = []
    for source_index, (source_tokens, source_lengths) in enumerate(packed.sources):
        self_attention = build_packed_metadata(source_lengths, source_lengths)
        target_offsets = compute_offsets(packed.target_lengths)
        cross_attention = self_attention._replace(query_starts=target_offsets)
        if config.step_token is not None and source_index == 0:
            step_counts = count_steps(packed.decoder_input.ids, target_offsets, config.step_token)
            cross_attention = build_pointer_metadata(cross_attention, step_counts)
        source_seed = 2 * (seed + source_index)  # even, so that none equals the decoder's
        tokens.append(apply_word_dropout(source_tokens, source_dropout, source_seed))
        layouts += [self_attention, cross_attention]
        dropout_seeds.append(source_seed)
    decoder_seed = 2 * seed + 1
    tokens.append(apply_word_dropout(packed.decoder_input, target_dropout, decoder_seed))
    layouts.append(build_packed_metadata(packed.target_lengths, packed.target_lengths))
    dropout_seeds.append(decoder_seed)
    return MicroBatch(packed, tokens, layouts, dropout_seeds)


def run_forward_pass(
    config: NetworkConfig,
    network: Network,
    ops: Sequence[TrainingOps],
    make_view: ViewFactory,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Run the encoders and the decoder. `ops` has one element for each of `MicroBatch.tokens`.

    Returns:
        The decoder's hidden states [target_tokens, hidden_size], and if `need_weights` is true,
        its attention weights over the first source [target_tokens, source_length].
    """
    *source_ops, decoder_ops = ops
    cross_attention_views = []
    for source_index, encoder_ops in enumerate(source_ops):
        encoder_cache: Cache = {}
        if source_index < len(config.encoders):
            network.encode(encoder_ops, make_view(2 * source_index, encoder_cache), source_index)
        cross_attention_views.append(make_view(2 * source_index + 1, encoder_cache))
    cross_attention_views[0].need_weights = need_weights
    decoder_view = make_view(2 * len(source_ops), {})
    hidden_states = network.decode(decoder_ops, cross_attention_views, decoder_view)
    return hidden_states, cross_attention_views[0].weights
