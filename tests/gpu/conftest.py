import os

import pytest


@pytest.fixture
def kernel_device(monkeypatch):
    """A device that runs the Triton kernels: a GPU, or the CPU in Triton's interpreter."""
    pytest.importorskip("triton", reason="needs Triton, which is for Linux")
    if not os.environ.get("TRITON_INTERPRET"):
        monkeypatch.setenv("TULKUR_TRITON", "1")
        return "cuda"
    from graph_capture import capture_with_checks

    monkeypatch.setattr("tulkur.ops.devices.is_triton_enabled", lambda name: name == "cpu:0")
    monkeypatch.setattr(
        "tulkur.ops.triton.cuda_graphs.CudaGraphCache._capture", capture_with_checks
    )
    return "cpu:0"
