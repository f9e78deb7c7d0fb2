"""CUDA graph capture when memory is short, and the self-check of the kernels."""

import pytest
import torch

pytest.importorskip("triton", reason="needs Triton, which is for Linux")
from tulkur.ops.triton.cuda_graphs import CudaGraphCache
from tulkur.ops.triton.ops import TritonOps
from tulkur.ops.triton.self_check import check_kernels


@pytest.mark.parametrize(("failure_count", "is_captured"), [(1, True), (9, False)])
def test_a_capture_without_memory_is_retried_and_then_runs_eagerly(failure_count, is_captured):
    cache = CudaGraphCache(torch.device("cpu"))
    errors = [torch.OutOfMemoryError()] * failure_count
    counter = torch.zeros(1)
    captured_functions = []

    def capture(function):
        if errors:
            raise errors.pop()
        captured_functions.append(function)
        return function

    cache._capture = capture
    outputs = [cache.run("key", lambda: counter.add_(1).clone()).item() for _ in range(3)]
    assert outputs == [1, 2, 3]
    assert bool(captured_functions) == is_captured
    assert len(errors) >= failure_count - 2  # a failed capture is not repeated on every call


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_self_check_passes_and_detects_a_wrong_kernel(kernel_device, monkeypatch):
    check_kernels(torch.device(kernel_device))
    attend = TritonOps.attend
    monkeypatch.setattr(TritonOps, "attend", lambda *arguments: attend(*arguments) * 1.1)
    with pytest.raises(RuntimeError, match="differs from the reference"):
        check_kernels(torch.device(kernel_device))
