"""Muon's Newton-Schulz iteration in float32, computed on the Gram matrix.

An iteration multiplies X by Z = a I + b G + c G @ G, where G = X @ X.T. So the next G is Z @ G @ Z,
and the product of all Z can be applied to X once. These matrices are polynomials in the first G, so
they commute and each GEMM has a symmetric result. That nearly halves the cost of the standard
iteration, but squares the condition number, which 16-bit arithmetic would not tolerate.
"""

import numpy as np

from tulkur.ops.cpu.training_gemm_kernel import MatrixDescriptor, run_gemm
from tulkur.ops.interface import Floats
from tulkur.utils.jit import jit_function, jit_helper


@jit_helper
def _describe_array(matrix: Floats) -> MatrixDescriptor:
    row_bytes, column_bytes = matrix.strides
    return (
        int(np.int64(matrix.ctypes.data)),
        row_bytes // matrix.itemsize,
        column_bytes // matrix.itemsize,
    )


@jit_helper
def _multiply(
    left: Floats,
    right: Floats,
    output: Floats,
    alpha: float,
    beta: float,
    is_symmetric: bool,
    workspace: Floats,
) -> None:
    """Write `alpha * left @ right + beta * right` to `output`."""
    run_gemm(
        _describe_array(left),
        _describe_array(right),
        _describe_array(right),
        _describe_array(output),
        (len(left), len(right), right.shape[1]),
        alpha,
        beta,
        np.bool_(is_symmetric),  # Numba would compile `run_gemm` again for each literal
        workspace,
    )


@jit_function
def run_newton_schulz(
    matrices: Floats,  # [matrices, rows, columns], both multiples of 16; replaced by the result
    coefficients: np.ndarray,  # [iterations, 3]: a, b and c
    workspace: Floats,
) -> None:
    """Apply the iterations to each matrix."""
    _, row_count, column_count = matrices.shape
    gram, factor, product, scratch = np.empty((4, row_count, row_count), np.float32)
    result = np.empty((row_count, column_count), np.float32)
    for matrix in matrices:
        _multiply(matrix, matrix.T, gram, 1.0, 0.0, True, workspace)
        for iteration in range(len(coefficients)):
            a, b, c = coefficients[iteration]
            _multiply(gram, gram, factor, c, b, True, workspace)
            for index in range(row_count):
                factor[index, index] += a
            if iteration < len(coefficients) - 1:
                _multiply(gram, factor, scratch, 1.0, 0.0, True, workspace)
                _multiply(factor, scratch, gram, 1.0, 0.0, True, workspace)
            if iteration == 0:
                product, factor = factor, product
            else:
                _multiply(factor, product, scratch, 1.0, 0.0, True, workspace)
                product, scratch = scratch, product
        _multiply(product, matrix, result, 1.0, 0.0, False, workspace)
        for row in range(row_count):
            for column in range(column_count):
                matrix[row, column] = result[row, column]
