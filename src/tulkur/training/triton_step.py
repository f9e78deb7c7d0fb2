"""Training on the Triton kernels. Micro-batches are padded to a few shapes, for CUDA graphs."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tulkur.ops.interface import Floats, Ints
from tulkur.ops.reference.cache_view import Cache
from tulkur.ops.triton.input_buffers import StaticInputBuffers, StaticView
from tulkur.ops.triton.training import TritonTrainingOps
from tulkur.training.backward import EagerBackend
from tulkur.training.batches import get_sequence_lengths, make_padding_examples
from tulkur.training.dataset import Example
from tulkur.training.gradients import GradientBuffer
from tulkur.training.micro_batch import MicroBatch
from tulkur.training.step import StepRunner
from tulkur.training.triton_optimizer import TritonOptimizer

TOKEN_MULTIPLE = 64
MAX_BUCKETS = 64
MAX_PADDING_RATIO = 1.2  # a bucket's tokens, relative to those of a micro-batch that uses it


class ShapeBuckets:
    """Padded micro-batch shapes. Random batches are similar in size, so a few shapes fit all."""

    def __init__(self) -> None:
        # Each bucket is an example count and the token counts [sides].
        self.buckets = deque[tuple[int, Ints]](maxlen=MAX_BUCKETS)

    def compute_padding(self, lengths: Ints) -> tuple[int, Ints]:
        """Return the example count and token counts [sides] that pad a micro-batch to a bucket.

        `lengths` is [sides, examples]. A bucket is created if none fits. No padding example is
        empty or longer than the longest real example.
        """
        example_count = lengths.shape[1]
        token_counts = lengths.sum(1)
        max_lengths = lengths.max(1)
        max_total_tokens = MAX_PADDING_RATIO * token_counts.sum() + 4 * TOKEN_MULTIPLE
        for bucket_examples, bucket_tokens in self.buckets:
            padding_examples = bucket_examples - example_count
            padding_tokens = bucket_tokens - token_counts
            if (
                padding_examples > 0
                and (padding_tokens >= padding_examples).all()
                and (padding_tokens <= padding_examples * max_lengths).all()
                and bucket_tokens.sum() <= max_total_tokens
            ):
                return padding_examples, padding_tokens
        # The new bucket has spare capacity for slightly larger micro-batches.
        padding_examples = 8 + example_count // 8
        padded_counts = token_counts + token_counts // 25 + padding_examples
        padded_counts += -padded_counts % TOKEN_MULTIPLE
        padding_tokens = np.minimum(padded_counts - token_counts, padding_examples * max_lengths)
        self.buckets.append((example_count + padding_examples, token_counts + padding_tokens))
        return padding_examples, padding_tokens


class TritonBackend(EagerBackend):
    """Replays the forward and backward pass as a CUDA graph. It supports one worker thread."""

    MAX_WORKERS = 1
    # The indices of the extra inputs in `input_buffers`.
    TARGET_IDS, LOSS_WEIGHTS, DROPOUT_SEED = range(3)

    @cached_property
    def input_buffers(self) -> StaticInputBuffers:
        """The device buffers that the graphs read their inputs from."""
        return StaticInputBuffers(self.device)

    @cached_property
    def shape_buckets(self) -> ShapeBuckets:
        """The shapes that micro-batches are padded to."""
        return ShapeBuckets()

    def make_padding(self, examples: Sequence[Example]) -> list[Example]:
        """Return the zero-weight examples that pad a micro-batch to a bucket's shape."""
        lengths = get_sequence_lengths(examples, self.config.input_stream_count)
        return make_padding_examples(*self.shape_buckets.compute_padding(lengths))

    def run_forward_backward(
        self, micro_batch: MicroBatch, loss_weights: Floats, buffer: GradientBuffer
    ) -> Tensor:
        """Add the gradients to `buffer`, and return the summed loss.

        Captures or replays one CUDA graph per input shape, unless `micro_batch` has alignments.
        """
        inputs = self.input_buffers
        packed = micro_batch.packed._replace(weights=loss_weights)
        seed = np.array([micro_batch.dropout_seeds[0] // 2], np.uint32)  # the micro-batch's seed
        inputs.set(
            micro_batch.tokens, micro_batch.attention_metadata, [packed.target, loss_weights, seed]
        )

        def make_view(layout_index: int, cache: Cache) -> StaticView:
            query_count = int(inputs.layouts[layout_index].query_starts[-1])
            return StaticView(inputs, layout_index, query_count, cache)

        def launch_kernels() -> Tensor:
            # Autograd ties a leaf to the CUDA stream that first used it, so these are new.
            leaves = buffer.create_leaves()
            device_seed = inputs.get_extra(self.DROPOUT_SEED)
            ops_class = self._extend_ops_class(TritonTrainingOps)
            ops = [
                ops_class(leaves, inputs, index, self.dtype, self.dropout, device_seed)
                for index in range(len(inputs.tokens))
            ]
            target_ids = inputs.get_extra(self.TARGET_IDS)
            device_weights = inputs.get_extra(self.LOSS_WEIGHTS).view(torch.float32)
            return self._run_autograd(packed, ops, make_view, target_ids, device_weights)

        if len(packed.links):  # the number of alignment links varies, so no graph can be reused
            return launch_kernels()
        return inputs.run("backward", launch_kernels)

    def release_memory(self) -> None:
        """Drop the graphs, and free cached device memory."""
        self.input_buffers.graph_cache.clear()
        super().release_memory()


class TritonStepRunner(StepRunner):
    """The training step, with the Triton backend and optimizer."""

    BACKEND_CLASS = TritonBackend
    OPTIMIZER_CLASS = TritonOptimizer
