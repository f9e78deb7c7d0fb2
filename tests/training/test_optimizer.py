"""Muon's orthogonalization and the learning rate schedules."""

import pytest
import torch
from factories import make_random_model

from tulkur.training.hyperparameters import Hardware, resolve_hyperparameters
from tulkur.training.optimizer import compute_learning_rate, orthogonalize
from tulkur.training.settings import TrainingSettings


@pytest.mark.parametrize("shape", [(2, 16, 48), (2, 48, 16)])
def test_orthogonalization_brings_singular_values_near_one(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    matrices *= torch.linspace(0.1, 1, shape[-1])
    singular_values = torch.linalg.svdvals(orthogonalize(matrices, torch.float32))
    assert singular_values.min() > 0.5
    assert singular_values.max() < 1.5


@pytest.mark.parametrize(
    ("schedule", "update", "expected"),
    [("linear", 5, 0.5), ("linear", 75, 0.25), ("inverse-sqrt", 40, 0.5)],
)
def test_learning_rate_schedules(schedule, update, expected):
    settings = TrainingSettings(updates=100, learning_rate=1, warmup=10)
    config = make_random_model().config
    hyperparameters = resolve_hyperparameters(settings, Hardware(0, 2), config, 10_000)
    assert compute_learning_rate(hyperparameters, schedule, update, update / 100) == expected
