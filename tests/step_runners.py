"""Step runners on the Triton kernels and on the reference ops, and batches for comparing them."""

import os
from dataclasses import replace

import numpy as np
import torch
from factories import make_random_ids, make_random_sources

from tulkur.ops.reference.training import TrainingOps
from tulkur.training.dataset import Example
from tulkur.training.distributed import DistributedContext
from tulkur.training.hyperparameters import Hardware, resolve_hyperparameters
from tulkur.training.settings import TrainingSettings
from tulkur.training.step import StepRunner
from tulkur.training.triton_step import TritonStepRunner

ON_GPU = not os.environ.get("TRITON_INTERPRET")
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")


def create_step_runners(model, dtype=torch.float32, **options):
    """Return a Triton step runner in `dtype`, and a reference one in float32 on the CPU."""
    settings = TrainingSettings(**{"updates": 9, "dropout": 0, "r_drop": 0} | options)
    hyperparameters = resolve_hyperparameters(settings, Hardware(0, 1), model.config, 1000)
    hyperparameters = replace(hyperparameters, weight_decay=0.1)
    reference_context = DistributedContext(0, 1, torch.device("cpu"), 1, torch.float32)
    reference_runner = StepRunner(model, hyperparameters, settings, reference_context)
    reference_runner.backend.ops_class = TrainingOps
    triton_context = DistributedContext(0, 1, DEVICE, 1, dtype)
    return TritonStepRunner(model, hyperparameters, settings, triton_context), reference_runner


def create_examples(model, seed, with_links=False):
    """Return three examples. `seed` changes their order and content, but not their lengths."""
    pairs = zip(make_random_sources(model, 3, 0, 40), make_random_ids(3, 1, 40), strict=True)
    batch = [
        Example(np.int32(source), np.roll(np.int32(target), seed), np.float32([1 + seed]))
        for source, target in pairs
    ]
    if with_links:
        batch = [example._replace(links=np.int32([[0, 0]])) for example in batch]
    return batch[seed:] + batch[:seed]
