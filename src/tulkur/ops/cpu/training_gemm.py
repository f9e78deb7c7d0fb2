"""Matrix multiplication for training, through Tulkur's float32 kernel or through PyTorch.

The choice depends on the processor, the thread count and the operands' layout. It never depends on
a timing, so a resumed run computes the same sums as an uninterrupted one.
"""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from tulkur.ops.cpu.training_gemm_kernel import WORKSPACE_VALUES, MatrixDescriptor, run_gemm
from tulkur.ops.cpu.training_newton_schulz import run_newton_schulz
from tulkur.utils.simd import LANES, allocate_aligned

# PyTorch's MKL is tuned for Intel processors, and is slower than the kernel on AMD's Zen.
IS_KERNEL_FASTER = os.environ.get("NUMBA_CPU_NAME", get_host_cpu_name()).startswith("znver")


class _Workspace(threading.local):
    """The buffer into which one thread packs its operands."""

    def __init__(self) -> None:
        self.values = allocate_aligned(WORKSPACE_VALUES, np.float32)


_workspace = _Workspace()


def is_kernel_enabled(tensor: Tensor) -> bool:
    """Return whether this thread multiplies tensors like `tensor` with the float32 kernel."""
    return (
        IS_KERNEL_FASTER
        and tensor.dtype == torch.float32
        and tensor.is_cpu
        and torch.get_num_threads() == 1
        and not torch.is_autocast_enabled("cpu")
    )


def multiply_matrices(
    left: Tensor,
    right: Tensor,
    *,
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    output: Tensor | None = None,
) -> Tensor:
    """Return `alpha * left @ right + beta * addend`, without a gradient.

    Args:
        left: [rows, depth].
        right: [depth, columns].
        addend: [rows, columns] or [columns].
        output: [rows, columns]. It receives the result, and may be `addend`.
    """
    row_count, depth = left.shape
    column_count = right.shape[1]
    if output is None:
        output = left.new_empty(row_count, column_count)
    if addend is None:
        addend = output
        beta = 0.0
    elif addend is not output:
        addend = addend.expand(row_count, column_count)
    kernel_columns = column_count - column_count % LANES
    shape = (row_count, depth, kernel_columns)
    if not all(shape) or not _are_operands_supported(left, right, addend, output):
        return torch.addmm(addend, left, right, alpha=alpha, beta=beta, out=output)
    descriptors = map(_describe_matrix, (left, right, addend, output))
    run_gemm(*descriptors, shape, float(alpha), float(beta), False, _workspace.values)
    if kernel_columns < column_count:
        tail = np.s_[:, kernel_columns:]
        output[tail] = torch.addmm(addend[tail], left, right[tail], alpha=alpha, beta=beta)
    return output


def can_orthogonalize(matrices: Tensor) -> bool:
    """Return whether `orthogonalize_in_place` supports `matrices` [matrices, rows, columns]."""
    _, row_count, column_count = matrices.shape
    return is_kernel_enabled(matrices) and row_count % LANES == column_count % LANES == 0


def orthogonalize_in_place(matrices: Tensor, coefficients: Sequence[Sequence[float]]) -> None:
    """Run a Newton-Schulz iteration on contiguous `matrices` for each triple of `coefficients`."""
    run_newton_schulz(matrices.numpy(), np.array(coefficients), _workspace.values)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias` [rows, out_features], with gradients."""
    if is_kernel_enabled(inputs):
        return _Linear.apply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


class _Linear(Function):
    """A linear layer whose three GEMMs use `multiply_matrices`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the output. `inputs` is saved only if `weight` needs a gradient."""
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return multiply_matrices(inputs, weight.T, addend=bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        """Return the required gradients. An existing `weight.grad` is accumulated in place."""
        (grad_output,) = grad_outputs
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        grad_inputs = multiply_matrices(grad_output, weight) if needs_inputs else None
        grad_bias = grad_output.sum(0) if needs_bias else None
        grad_weight = None
        if needs_weight and weight.is_leaf and weight.grad is not None:
            multiply_matrices(grad_output.T, inputs, addend=weight.grad, output=weight.grad)
        elif needs_weight:
            grad_weight = multiply_matrices(grad_output.T, inputs)
        return grad_inputs, grad_weight, grad_bias


def _are_operands_supported(left: Tensor, right: Tensor, addend: Tensor, output: Tensor) -> bool:
    """Return whether the kernel, which trusts its pointers, can take these tensors."""
    return (
        is_kernel_enabled(left)
        and left.dtype == right.dtype == addend.dtype == output.dtype
        and left.shape[1] == right.shape[0]
        and output.shape == addend.shape
        and 1 in left.stride()
        and 1 in right.stride()
        and addend.stride(1) == output.stride(1) == 1
    )


def _describe_matrix(matrix: Tensor) -> MatrixDescriptor:
    row_stride, column_stride = matrix.stride()
    return matrix.data_ptr(), row_stride, column_stride
