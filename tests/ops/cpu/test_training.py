"""The fused CPU training ops against the reference training ops."""

import numpy as np
import pytest
import torch
from factories import VARIANTS, make_random_ids, make_random_model, make_random_sources

from tulkur.ops.cpu.autograd import FusedAddNorm, FusedDropout
from tulkur.ops.cpu.training import FusedTrainingOps
from tulkur.ops.interface import Norm
from tulkur.ops.reference.cache_view import ReferenceView
from tulkur.ops.reference.training import Objective, TrainingOps
from tulkur.training.batches import pack_examples
from tulkur.training.dataset import Example
from tulkur.training.micro_batch import build_micro_batch, run_forward_pass

SMOOTHED_OBJECTIVE = Objective(label_smoothing=0.1)


def create_parameters(model):
    """Return the model's weights as tensors with zero gradients."""
    parameters = {name: torch.tensor(w, requires_grad=True) for name, w in model.weights.items()}
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    return parameters


def compute_loss_and_gradient(model, ops_class, objective, dropout=0.0, copy_count=1):
    """Return the loss of a fixed random batch, and all weight gradients as one vector."""
    config = model.config
    parameters = create_parameters(model)
    examples = [
        Example(np.int32(source), np.int32(target), np.float32([len(source) / 20]))
        for source, target in zip(
            make_random_sources(model, 15), make_random_ids(15, seed=1), strict=True
        )
    ]
    batch = pack_examples(examples * copy_count, config)
    micro_batch = build_micro_batch(batch, config, 0)
    ops = [ops_class(parameters, tokens, dropout, 0) for tokens in micro_batch.tokens]

    def create_view(index, cache):
        return ReferenceView(micro_batch.attention_metadata[index], cache, torch.device("cpu"))

    hidden, _ = run_forward_pass(config, config.build(), ops, create_view)
    targets = torch.from_numpy(batch.target)
    token_weights = torch.from_numpy(batch.weights) / copy_count
    loss, gradient = ops[-1].loss_gradient(config.head, hidden, targets, token_weights, objective)
    hidden.backward(gradient)
    return float(loss), torch.cat([parameters[name].grad.flatten() for name in sorted(parameters)])


@pytest.mark.parametrize("variant", VARIANTS)
def test_fused_gradients_match_the_reference(variant):
    model = make_random_model(variant)
    expected_loss, expected = compute_loss_and_gradient(model, TrainingOps, SMOOTHED_OBJECTIVE)
    actual_loss, actual = compute_loss_and_gradient(model, FusedTrainingOps, SMOOTHED_OBJECTIVE)
    assert actual_loss == pytest.approx(expected_loss, rel=1e-5)
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_bfloat16_gradients_are_close_to_the_reference(variant):
    model = make_random_model(variant)
    expected_loss, expected = compute_loss_and_gradient(model, TrainingOps, SMOOTHED_OBJECTIVE)
    with torch.autocast("cpu", torch.bfloat16):
        actual_loss, actual = compute_loss_and_gradient(model, FusedTrainingOps, SMOOTHED_OBJECTIVE)
    assert actual_loss == pytest.approx(expected_loss, rel=5e-3)
    assert (actual - expected).norm() < 0.1 * expected.norm()


def test_fused_r_drop_gradients_match_the_reference():
    model = make_random_model()
    head = model.config.head
    generator = np.random.default_rng(0)
    hidden = torch.from_numpy(generator.standard_normal((600, model.config.width), np.float32))
    target_ids = generator.integers(model.target.size, size=300, dtype=np.int32)
    targets = torch.from_numpy(np.tile(target_ids, 2))
    token_weights = torch.from_numpy(np.tile(generator.random(300, np.float32), 2))
    objective = Objective(label_smoothing=0.1, r_drop=1.5)

    def compute_results(ops_class):
        parameters = create_parameters(model)
        ops = ops_class(parameters, None, 0.0, 0)
        loss, grad_hidden = ops.loss_gradient(head, hidden, targets, token_weights, objective)
        return loss, grad_hidden, parameters[head.table].grad, parameters[head.bias].grad

    pairs = zip(compute_results(TrainingOps), compute_results(FusedTrainingOps), strict=True)
    for expected, actual in pairs:
        assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_r_drop_adds_loss_only_when_the_passes_differ():
    model = make_random_model()
    r_drop_objective = Objective(label_smoothing=0.1, r_drop=2)

    def compute_loss(objective, dropout, copy_count):
        loss, _ = compute_loss_and_gradient(model, TrainingOps, objective, dropout, copy_count)
        return loss

    single_pass_loss = compute_loss(SMOOTHED_OBJECTIVE, dropout=0.0, copy_count=1)
    identical_passes_loss = compute_loss(r_drop_objective, dropout=0.0, copy_count=2)
    assert identical_passes_loss == pytest.approx(single_pass_loss, rel=1e-5)
    loss_without_r_drop = compute_loss(SMOOTHED_OBJECTIVE, dropout=0.3, copy_count=2)
    loss_with_r_drop = compute_loss(r_drop_objective, dropout=0.3, copy_count=2)
    assert loss_with_r_drop > 1.01 * loss_without_r_drop


def test_fused_dropout_has_the_requested_rate_and_independent_masks():
    ones = torch.ones(500, 64)
    is_dropped = FusedDropout.apply(ones, 0.25, 7) == 0
    indicators = is_dropped.float()
    assert indicators.mean() == pytest.approx(0.25, abs=0.01)
    assert indicators.mean(0).std() < 0.03
    assert indicators.mean(1).std() < 0.07
    is_dropped_by_both_seeds = is_dropped & (FusedDropout.apply(ones, 0.25, 8) == 0)
    assert is_dropped_by_both_seeds.float().mean() == pytest.approx(0.25**2, abs=0.01)


def test_fused_dropout_uses_the_same_mask_in_the_backward_pass():
    ones = torch.ones(500, 64, requires_grad=True)
    mask = FusedDropout.apply(ones, 0.25, 7)
    (gradient,) = torch.autograd.grad(mask.sum(), ones)
    assert torch.equal(gradient, mask)

    residual = torch.zeros(500, 64)
    gain = torch.ones(64)
    bias = torch.zeros(64)
    summed, normalized = FusedAddNorm.apply(
        residual, ones, gain, bias, Norm("", True, 1e-6), 0.25, 7, torch.float32
    )
    assert torch.equal(summed, mask)
    (gradient,) = torch.autograd.grad((summed, normalized), ones, (ones, 0 * ones))
    assert torch.equal(gradient, mask)
