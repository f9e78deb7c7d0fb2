"""A stand-in for CUDA graph capture that checks its preconditions in Triton's interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

SYNCHRONIZING_OPS = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "nonzero",
    "lift_fresh",
    "masked_select",
}


def get_storage_addresses(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


class LaunchRecorder(TorchDispatchMode):
    """Records each op with its scalars and shapes, and the addresses of pre-existing tensors."""

    def __init__(self):
        super().__init__()
        self.launches = []
        self.allocated_addresses = set()

    def record_launch(self, *call):
        def describe_tensor(tensor):
            is_new = tensor.untyped_storage().data_ptr() in self.allocated_addresses
            return tensor.shape, tensor.storage_offset() if is_new else tensor.data_ptr()

        self.launches.append(repr(tree_map_only(torch.Tensor, describe_tensor, call)))

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op.overloadpacket.__name__ not in SYNCHRONIZING_OPS, f"{op} needs the host"
        self.record_launch(op.name(), arguments, options)
        result = op(*arguments, **options or {})
        self.allocated_addresses |= get_storage_addresses(result) - get_storage_addresses(arguments)
        return result


def capture_with_checks(_graph_cache, function):
    """Replace `CudaGraphCache._capture`.

    Each replay must launch the same work as the first, with no transfer to or from the host.
    """
    from triton.runtime.interpreter import InterpretedFunction

    run_kernel = InterpretedFunction.run
    expected_launches = []

    def replay():
        def record_kernel(kernel, *arguments, **options):
            with _disable_current_modes():
                recorder.record_launch(kernel.fn.__name__, arguments, options)
                run_kernel(kernel, *arguments, **options)

        with pytest.MonkeyPatch.context() as patch, LaunchRecorder() as recorder:
            patch.setattr(InterpretedFunction, "run", record_kernel)
            patch.setattr(torch, "from_numpy", lambda _: pytest.fail("an upload from the host"))
            function()
        if not expected_launches:
            expected_launches.extend(recorder.launches)
        assert recorder.launches == expected_launches

    return replay
