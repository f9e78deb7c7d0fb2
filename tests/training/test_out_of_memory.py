"""The micro-batch shrinks only when memory is exhausted, and grows back."""

import weakref

import numpy as np
import pytest
import torch
from factories import make_random_ids, make_random_model

from tulkur.errors import TulkurError
from tulkur.ops.memory import is_out_of_memory
from tulkur.training import micro_batch
from tulkur.training.dataset import Example
from tulkur.training.distributed import DistributedContext
from tulkur.training.hyperparameters import Hardware, resolve_hyperparameters
from tulkur.training.settings import TrainingSettings
from tulkur.training.step import StepRunner

MAX_MICRO_BATCH = 64
EXAMPLES = [
    Example(np.int32(ids), np.int32(ids), np.ones(1, "f4")) for ids in make_random_ids(6, 0)
]


@pytest.fixture
def step_runner(monkeypatch):
    monkeypatch.setattr(micro_batch, "MICRO_BATCH_GROWTH_INTERVAL", 2)
    model = make_random_model(layers=1)
    settings = TrainingSettings(updates=9, r_drop=0, micro_batch_tokens=MAX_MICRO_BATCH)
    hyperparameters = resolve_hyperparameters(settings, Hardware(0, 1), model.config, 1000)
    context = DistributedContext(0, 1, torch.device("cpu"), 1, torch.float32)
    return StepRunner(model, hyperparameters, settings, context)


def run_update(step_runner):
    """Return the micro-batch size after one update."""
    step_runner.compute_gradients(step_runner.prepare_batch(EXAMPLES, 1), 1.0)
    return int(step_runner.state["micro_batch"])


def inject_failures(step_runner, failure_count):
    """Make the next passes fail. Each first checks that earlier activations were freed."""
    references = []

    def run_backward(*arguments):
        assert not any(reference() is not None for reference in references)
        if len(references) < failure_count:
            activations = torch.zeros(1)
            references.append(weakref.ref(activations))
            raise torch.OutOfMemoryError
        return 0.0

    step_runner.backend.run_forward_backward = run_backward


def test_one_failure_is_retried_at_the_same_size(step_runner):
    inject_failures(step_runner, 1)
    assert run_update(step_runner) == MAX_MICRO_BATCH


def test_a_reduced_micro_batch_grows_back_to_its_limit(step_runner):
    inject_failures(step_runner, 3)
    sizes = [run_update(step_runner) for _ in range(20)]
    assert sizes[0] <= MAX_MICRO_BATCH // 4
    assert sizes == sorted(sizes)
    assert sizes[-1] == MAX_MICRO_BATCH


def test_a_small_size_from_a_checkpoint_grows_back(step_runner):
    inject_failures(step_runner, 0)
    step_runner.state["micro_batch"].fill_(7)
    assert [run_update(step_runner) for _ in range(8)] == [7, 14, 14, 28, 28, 56, 56, 64]


def test_a_pair_that_never_fits_is_an_error(step_runner):
    inject_failures(step_runner, 100)
    with pytest.raises(TulkurError, match="one pair does not fit"):
        run_update(step_runner)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: an illegal memory access was encountered",
        "out of resource: shared memory, Required: 300000",
        "more than one element of the written-to tensor refers to a single memory location",
    ],
)
def test_other_errors_that_mention_memory_propagate(step_runner, message):
    def run_backward(*arguments):
        raise RuntimeError(message)

    step_runner.backend.run_forward_backward = run_backward
    with pytest.raises(RuntimeError, match=message):
        run_update(step_runner)
    assert step_runner.state["micro_batch"] == MAX_MICRO_BATCH


def test_a_failed_cpu_allocation_is_recognized():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(raised.value)
