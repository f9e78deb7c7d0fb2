"""LoRA equals training the merged matrices through their factors, and changes nothing else."""

import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from factories import (
    make_random_ids,
    make_random_model,
    make_random_sources,
    make_toy_pairs,
    write_sides,
)
from safetensors.numpy import load_file

import tulkur
from tulkur import TulkurError
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.ops.cpu.training import FusedTrainingOps
from tulkur.ops.reference.training import TrainingOps
from tulkur.training.dataset import Example
from tulkur.training.distributed import DistributedContext
from tulkur.training.hyperparameters import Hardware, resolve_hyperparameters
from tulkur.training.lora import get_factor_names
from tulkur.training.settings import TrainingSettings
from tulkur.training.step import StepRunner

RANK = 4
OPTIONS = {"updates": 8, "batch_tokens": 128, "threads": 2, "metric": "cross-entropy"}


@pytest.fixture
def corpus(tmp_path):
    return write_sides(tmp_path, make_toy_pairs(100))


@pytest.fixture
def pretrained_directory(tmp_path):
    save_model(make_random_model(layers=1), tmp_path / "pretrained")
    return tmp_path / "pretrained"


def create_step_runner(model, lora_rank):
    settings = TrainingSettings(
        init="any", updates=9, dropout=0, label_smoothing=0.1, lora_rank=lora_rank
    )
    hyperparameters = resolve_hyperparameters(settings, Hardware(0, 1), model.config, 1000)
    context = DistributedContext(0, 1, torch.device("cpu"), 1, torch.float32)
    return StepRunner(model, hyperparameters, settings, context)


def compute_gradients(step_runner, examples):
    (loss,) = step_runner.compute_gradients(step_runner.prepare_batch(examples, 1), 0.01)
    return float(loss), step_runner.parameters.unflatten(step_runner.gradients[0])


@pytest.mark.parametrize("ops_class", [TrainingOps, FusedTrainingOps])
@pytest.mark.parametrize("variant", ["t5", "odd sizes", "ssru", "deep rnn"])
def test_factor_gradients_follow_from_those_of_the_merged_model(variant, ops_class):
    model = make_random_model(variant)
    pairs = zip(make_random_sources(model, 3, 0, 9), make_random_ids(3, 1, 9), strict=True)
    examples = [Example(np.int32(source), np.int32(target), []) for source, target in pairs]
    lora_runner = create_step_runner(model, RANK)
    lora_runner.backend.ops_class = ops_class
    parameters = lora_runner.parameters
    parameters.values.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    merged_model = replace(model, weights=parameters.export_weights(parameters.values))
    merged_model.check()

    actual_loss, actual = compute_gradients(lora_runner, examples)
    expected_loss, matrix_gradients = compute_gradients(
        create_step_runner(merged_model, 0), examples
    )

    assert actual_loss == pytest.approx(expected_loss, rel=1e-4)
    factors = parameters.unflatten(parameters.values)
    expected = {}
    for name in parameters.adapted_names:
        down_name, up_name = get_factor_names(name)
        expected[down_name] = factors[up_name].T @ matrix_gradients[name]
        expected[up_name] = matrix_gradients[name] @ factors[down_name].T
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert all(weight.grad is None for weight in parameters.frozen_weights.values())


def test_the_saved_model_differs_by_a_low_rank_update(corpus, pretrained_directory, tmp_path):
    options = OPTIONS | {"init": pretrained_directory, "lora_rank": RANK, "freeze": ["encoder"]}
    result = tulkur.train(corpus, tmp_path / "run", **options)
    initial_weights = load_model(pretrained_directory).weights
    factor_size = 0
    for name, weight in load_model(result.model).weights.items():
        difference = weight - initial_weights[name]
        if name.startswith("decoder") and weight.ndim == 2:
            assert np.linalg.matrix_rank(difference, tol=1e-5) == RANK, name
            factor_size += RANK * sum(weight.shape)
        else:
            assert not difference.any(), name
    checkpoint = load_file(tmp_path / "run/training/checkpoint.safetensors")
    assert {tensor.size for tensor in checkpoint.values()} == {1, factor_size}


@pytest.mark.parametrize("lora_rank", [0, RANK])
def test_interpolation_scales_the_change(corpus, pretrained_directory, tmp_path, lora_rank):
    options = OPTIONS | {"init": pretrained_directory, "lora_rank": lora_rank}
    full_weights, interpolated_weights = (
        load_model(
            tulkur.train(corpus, tmp_path / str(fraction), interpolation=fraction, **options).model
        ).weights
        for fraction in (1, 0.25)
    )
    for name, initial_weight in load_model(pretrained_directory).weights.items():
        expected = initial_weight + 0.25 * (full_weights[name] - initial_weight)
        np.testing.assert_allclose(interpolated_weights[name], expected, atol=1e-6)


def test_a_resumed_run_equals_an_uninterrupted_one(
    corpus, pretrained_directory, tmp_path, monkeypatch
):
    options = OPTIONS | {"init": pretrained_directory, "lora_rank": RANK}
    tulkur.train(corpus, tmp_path / "uninterrupted", **options)
    original_step = StepRunner.run_train_step

    def run_step_with_interrupt(step_runner, batch, *arguments):
        if batch.update == 4:
            signal.raise_signal(signal.SIGINT)
        return original_step(step_runner, batch, *arguments)

    monkeypatch.setattr(StepRunner, "run_train_step", run_step_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tulkur.train(corpus, tmp_path / "resumed", **options)
    tulkur.train(corpus, tmp_path / "resumed", **options)
    expected = (tmp_path / "uninterrupted/model.safetensors").read_bytes()
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == expected


def test_lora_needs_a_pretrained_linear_layer(corpus, pretrained_directory, tmp_path):
    with pytest.raises(TulkurError, match="need "):
        tulkur.train(corpus, tmp_path / "run", lora_rank=RANK)
    options = {"init": pretrained_directory, "freeze": ["encoder", "decoder"], "lora_rank": RANK}
    with pytest.raises(TulkurError, match="leaves no linear layer"):
        tulkur.train(corpus, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
