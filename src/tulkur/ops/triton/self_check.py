"""A quick check that Triton compiles kernels for a device, and that their CUDA graph replays."""

import numpy as np
import torch
from torch import Tensor

from tulkur.ops.interface import (
    Attention,
    Norm,
    Tokens,
    build_packed_metadata,
    compute_packed_positions,
)
from tulkur.ops.reference.cache_view import ReferenceView
from tulkur.ops.reference.ops import ReferenceOps
from tulkur.ops.reference.session import inference_context
from tulkur.ops.triton.input_buffers import StaticInputBuffers, StaticView
from tulkur.ops.triton.ops import TritonOps

HEAD_COUNT = 2
HEAD_DIM = 32
PROJECTION_SIZE = 3 * HEAD_COUNT * HEAD_DIM
SEQUENCE_LENGTHS = np.array([3, 37], np.int32)
CALL_COUNT = 3  # eager, capture and replay
TOLERANCE = 0.02  # for float16 against float32


def check_kernels(device: torch.device) -> None:
    """Compare a normalization and an attention layer on `device` with the CPU reference.

    Raises:
        Exception: If the outputs differ, or from Triton if it cannot build a kernel.
    """
    generator = torch.Generator().manual_seed(0)
    positions = compute_packed_positions(SEQUENCE_LENGTHS)
    tokens = Tokens(positions, positions)
    metadata = build_packed_metadata(SEQUENCE_LENGTHS, SEQUENCE_LENGTHS)
    gain = torch.ones(PROJECTION_SIZE)
    reference_ops = ReferenceOps({"norm.weight": gain}, tokens)
    with inference_context(device):
        inputs = StaticInputBuffers(device)
        inputs.set([tokens], [metadata])
        triton_ops = TritonOps({"norm.weight": gain.to(device)}, inputs, 0, torch.float16)
        static_input = torch.empty(len(positions), PROJECTION_SIZE, device=device)

        def run_kernels() -> Tensor:
            return _run_layer(triton_ops, StaticView(inputs, 0, len(positions), {}), static_input)

        for _ in range(CALL_COUNT):
            values = torch.randn(static_input.shape, generator=generator)
            static_input.copy_(values)
            actual = inputs.run("self-check", run_kernels).float().cpu()
            expected = _run_layer(reference_ops, ReferenceView(metadata, {}, values.device), values)
            difference = float((actual - expected).abs().max())
            if not difference < TOLERANCE:  # also true for NaN
                raise RuntimeError(f"kernel output differs from the reference by {difference:.3g}")


def _run_layer(ops: ReferenceOps, view: ReferenceView, values: Tensor) -> Tensor:
    attention = Attention(HEAD_COUNT, HEAD_DIM, HEAD_DIM**-0.5, causal=True)
    _, projected = ops.add_norm(values, None, Norm("norm", True, 1e-6), False)
    ops.remember(projected, attention, view, 0)
    return ops.attend(projected, attention, view, 0)
