"""The float32 GEMM kernel against PyTorch."""

import random

import pytest
import torch
from torch.nn import functional

from tulkur.ops.cpu import training_gemm
from tulkur.training.optimizer import orthogonalize


@pytest.fixture(autouse=True)
def enable_kernel(monkeypatch):
    monkeypatch.setattr(training_gemm, "IS_KERNEL_FASTER", True)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(thread_count)


def make_matrix(row_count, column_count, is_transposed):
    """Return a random view into a larger matrix of NaNs, so that a stray read shows."""
    if is_transposed:
        return make_matrix(column_count, row_count, False).T
    storage = torch.full((row_count + 2, column_count + 3), torch.nan)
    return storage[1:-1, 1:-2].normal_()


@pytest.mark.parametrize("seed", range(40))
def test_kernel_matches_pytorch_for_any_shape_and_layout(seed):
    generator = random.Random(seed)
    row_count = generator.choice([1, 5, 6, 7, 96, 101, 200])
    depth = generator.choice([1, 7, 8, 33, 256, 257, 600])
    column_count = generator.choice([3, 16, 17, 48, 275, 528])
    left = make_matrix(row_count, depth, generator.random() < 0.5)
    right = make_matrix(depth, column_count, generator.random() < 0.5)
    output = make_matrix(row_count, column_count, False)
    addend = generator.choice([None, output, torch.randn(column_count)])
    expected = 0.5 * left @ right
    if addend is None:
        output.fill_(torch.nan)
    else:
        expected -= 2 * addend

    training_gemm.multiply_matrices(left, right, addend=addend, alpha=0.5, beta=-2, output=output)

    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
    assert output._base.isfinite().sum() == output.numel()


@pytest.mark.parametrize("shape", [(16, 16), (48, 32), (128, 384), (272, 528)])
@pytest.mark.parametrize(
    ("singular_value_decay", "tolerance"), [(1.0, 0.001), (0.9, 0.01), (0.0, 0.1)]
)
def test_gram_iteration_matches_the_standard_one(shape, singular_value_decay, tolerance):
    rank = min(shape)
    singular_values = singular_value_decay ** torch.arange(rank)
    matrices = torch.randn(2, shape[0], rank) * singular_values @ torch.randn(2, rank, shape[1])
    assert training_gemm.can_orthogonalize(matrices)

    actual = orthogonalize(matrices, torch.float32)

    expected = orthogonalize(matrices.double(), torch.float64)
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_mismatched_shapes_raise():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        training_gemm.multiply_matrices(torch.ones(4, 16), torch.ones(8, 16))


@pytest.mark.parametrize("weight_mode", ["frozen", "new gradient", "existing gradient"])
def test_linear_gradients_match_pytorch(weight_mode):
    values = torch.randn(21, 32), torch.randn(48, 32), torch.randn(48)
    grad_output = torch.randn(21, 48)

    def compute_results(function):
        inputs, weight, bias = (tensor.clone().requires_grad_() for tensor in values)
        weight.requires_grad_(weight_mode != "frozen")
        if weight_mode == "existing gradient":
            weight.grad = torch.ones_like(weight)
        output = function(inputs, weight, bias)
        output.backward(grad_output)
        return output, inputs.grad, weight.grad, bias.grad

    torch.testing.assert_close(
        compute_results(training_gemm.linear), compute_results(functional.linear)
    )
