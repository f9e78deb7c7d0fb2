"""Detection of out-of-memory errors, and recovery from them."""

import ctypes
import gc
import platform

import torch

# Allocations outside PyTorch's CUDA allocator fail with a plain RuntimeError.
ALLOCATION_FAILURE_MESSAGES = (
    "CUDA error: out of memory",
    "Triton Error [CUDA]: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "MPS backend out of memory",
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation, which a smaller batch may avoid."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        message in str(error) for message in ALLOCATION_FAILURE_MESSAGES
    )


def release_unused_memory(device: torch.device) -> None:
    """Free unreachable tensors and the allocator's cached blocks. Call it outside `except`.

    A traceback references the activations of the failed pass. An exception that passed through a
    `Future` is in a reference cycle, so only the garbage collector frees them.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":  # it keeps freed memory for the thread that used it
        ctypes.CDLL(None).malloc_trim(0)
