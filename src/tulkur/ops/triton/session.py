"""An inference session on the Triton kernels, which replays one CUDA graph per padded shape."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tulkur.ops.interface import (
    AttentionMetadata,
    Floats,
    ForwardFn,
    Ints,
    OutputProjection,
    Tokens,
)
from tulkur.ops.reference.session import ReferenceSession, run_pass, with_inference_context
from tulkur.ops.triton.input_buffers import StaticInputBuffers, StaticView, pad_inputs
from tulkur.ops.triton.logits import GpuHead
from tulkur.ops.triton.ops import TritonOps

MAX_GRAPH_ROWS = 2048  # with more rows, the kernels take longer than their launches
MIN_SLOT_COUNT = 4096  # so that a small job rarely reallocates the caches


class TritonSession(ReferenceSession):
    """Implements `Session` with Triton kernels and CUDA graphs."""

    SCORING_BLOCK_ROWS = 4096

    def __init__(
        self, weights: Mapping[str, Tensor], head: OutputProjection, need_logits: bool = True
    ) -> None:
        super().__init__(weights, head)
        self.inputs = StaticInputBuffers(self.device)
        if need_logits:  # the head holds a padded copy of the output projection
            self.output = GpuHead(weights, head, self.inputs)

    def reserve(self, slot_counts: Sequence[int]) -> None:
        """Grow each cache to a power of two that leaves a scratch slot. All zeros frees them.

        Graphs hold addresses, so a change of size discards all of them.
        """
        capacities = [0] * len(slot_counts)
        if any(slot_counts):
            capacities = [max(MIN_SLOT_COUNT, 1 << count.bit_length()) for count in slot_counts]
            if self.slots:
                capacities = list(map(max, capacities, self.slots, strict=True))
        if capacities != self.slots:
            self.inputs.graph_cache.clear()
            super().reserve(capacities)

    @with_inference_context
    def run(
        self,
        forward: ForwardFn,
        tokens: Tokens,
        metadata: Sequence[AttentionMetadata],
        attention: Floats | None = None,
    ) -> Any:
        """Run `forward` as a graph, or eagerly if the pass is large or `attention` is requested."""
        row_count = len(tokens.ids)
        if attention is not None or row_count > MAX_GRAPH_ROWS:
            self.inputs.set([tokens], metadata)
            return self.run_uploaded_pass(forward, self.create_views(), attention)
        scratch_slots = [slot_count - 1 for slot_count in self.slots]
        tokens, metadata = pad_inputs(tokens, metadata, scratch_slots)
        self.inputs.set([tokens], metadata)
        hidden = self.inputs.run(forward, partial(self.run_uploaded_pass, forward))
        return None if hidden is None else hidden[:row_count]  # an encoder returns None

    def create_views(self) -> list[StaticView]:
        """Create a view of the uploaded inputs for each source, and then for the target."""
        row_count = len(self.inputs.tokens[0].ids)
        return [
            StaticView(self.inputs, index, row_count, self.caches[index], slot_count)
            for index, slot_count in enumerate(self.slots)
        ]

    def run_uploaded_pass(
        self, forward: ForwardFn, views: Sequence[StaticView] = (), attention: Floats | None = None
    ) -> Tensor:
        """Run `forward` on the uploaded inputs, and return the hidden states [rows, width]."""
        ops = TritonOps(self.weights, self.inputs, 0, self.weights[self.head.table].dtype)
        return run_pass(forward, ops, views or self.create_views(), attention)

    @with_inference_context
    def top_k(
        self, hidden: Tensor, k: int, suppressed_ids: Ints, may_screen: bool = False
    ) -> tuple[Ints, Floats]:
        """Return the best ids outside `suppressed_ids`, and their log-probabilities [rows, k]."""
        k = min(k, self.output.vocabulary_size)
        best = self.output.select_top_k(self.output.compute_logits(hidden), k, suppressed_ids)
        return best.ids.cpu().numpy(), best.log_probabilities.cpu().numpy()

    def _score_block(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        logits = self.output.compute_logits(hidden)
        best = self.output.select_top_k(logits, 1, np.zeros(0, np.int32))
        return logits.gather(1, token_ids) - best.normalizers
