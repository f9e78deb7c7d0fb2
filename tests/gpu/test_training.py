"""Training on the Triton kernels equals the reference, on a GPU or in Triton's interpreter."""

import numpy as np
import pytest
import torch
from encoder_models import write_encoder
from factories import VARIANTS, make_random_model

from tulkur.checkpoints.encoder_registry import load_encoder_model
from tulkur.checkpoints.tagger_model import create_tagger
from tulkur.ops.reference.training import TrainingOps
from tulkur.text.edit_tags import KEEP, UNKNOWN, EditTag
from tulkur.training.dataset import Example

pytest.importorskip("triton", reason="needs Triton, which is for Linux")
from step_runners import DEVICE, ON_GPU, create_examples, create_step_runners

from tulkur.ops.interface import Norm, Tokens, build_packed_metadata
from tulkur.ops.triton.input_buffers import StaticInputBuffers
from tulkur.ops.triton.training import TritonTrainingOps
from tulkur.training.triton_step import ShapeBuckets

pytestmark = [
    pytest.mark.usefixtures("kernel_device"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def compute_loss_and_gradients(step_runner, batch):
    (loss,) = step_runner.compute_gradients(step_runner.prepare_batch(batch, 1), 0.01)
    return float(loss), step_runner.gradients[0].cpu().clone()


def assert_same_gradients(triton_runner, reference_runner, batch, tolerance=1e-3):
    actual_loss, actual = compute_loss_and_gradients(triton_runner, batch)
    expected_loss, expected = compute_loss_and_gradients(reference_runner, batch)
    assert actual_loss == pytest.approx(expected_loss, rel=tolerance)
    assert (actual - expected).norm() < tolerance * expected.norm()


def create_triton_ops(weights, dropout, seed=0):
    input_buffers = StaticInputBuffers(DEVICE)
    ones = np.ones(1, np.int32)
    input_buffers.set([Tokens(ones, ones)], [build_packed_metadata(ones, ones)], [ones * seed])
    device_seed = input_buffers.get_extra(0)
    return TritonTrainingOps(weights, input_buffers, 0, torch.float32, dropout, device_seed)


@pytest.mark.parametrize(
    "variant", VARIANTS if ON_GPU else ["marian", "t5", "odd sizes", "lstm, two sources"]
)
def test_first_and_replayed_passes_have_the_reference_gradients(variant):
    # The interpreter is slow, so there only the LSTM runs often enough to replay a graph.
    replays_graph = ON_GPU or "lstm" in variant
    model = make_random_model(variant) if replays_graph else make_random_model(variant, layers=1)
    batch_count = 1
    if replays_graph:
        batch_count = 4 if ON_GPU else 3
    triton_runner, reference_runner = create_step_runners(model, source_dropout=0)
    for seed in range(batch_count):
        assert_same_gradients(triton_runner, reference_runner, create_examples(model, seed))
    assert triton_runner.backend.input_buffers.graph_cache.graphs or not replays_graph


@pytest.mark.skipif(not ON_GPU, reason="needs make gpu, on a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", ["default", "t5", "rnn"])
def test_half_precision_is_close_to_the_reference(variant, dtype):
    model = make_random_model(variant)
    triton_runner, reference_runner = create_step_runners(model, dtype)
    for seed in range(4):
        assert_same_gradients(triton_runner, reference_runner, create_examples(model, seed), 0.1)


def test_a_tagger_has_the_reference_gradients(tmp_path):
    write_encoder(tmp_path, "xlm-roberta", num_hidden_layers=1)
    model = create_tagger(load_encoder_model(tmp_path), {KEEP: 9, UNKNOWN: 1, EditTag("delete"): 2})
    generator = np.random.default_rng(0)
    model.weights["output.weight"] += generator.normal(0, 0.01, (3, model.config.width))
    batch = [
        Example(*generator.integers(0, [[50], [3]], (2, length), np.int32), np.float32([]))
        for length in (5, 9)
    ]
    assert_same_gradients(*create_step_runners(model), batch)


def test_guided_alignment_has_the_reference_gradients():
    model = make_random_model(layers=1, heads=1)
    batch = create_examples(model, 0, with_links=True)
    assert_same_gradients(*create_step_runners(model, guided_alignment=5), batch)


def test_lora_has_the_reference_gradients():
    model = make_random_model(layers=1, heads=1)
    step_runners = create_step_runners(model, init="any", lora_rank=4)
    for step_runner in step_runners:
        step_runner.parameters.values += 0.01  # with zero up factors, half the gradients are zero
    assert_same_gradients(*step_runners, create_examples(model, 0))


def test_r_drop_has_the_reference_loss_and_gradients(monkeypatch):
    monkeypatch.setattr("tulkur.ops.reference.training.LOGITS_PER_BLOCK", 20_000)
    model = make_random_model()
    generator = torch.Generator().manual_seed(0)
    hidden_states = torch.randn(42, model.config.width, generator=generator)
    target_ids = torch.randint(model.target.size, [21], generator=generator).int().repeat(2)
    loss_weights = torch.rand(21, generator=generator).repeat(2)

    def compute_outputs(step_runner, create_ops):
        (buffer,) = step_runner.reducer.buffers
        device = step_runner.context.device
        inputs = [tensor.to(device) for tensor in (hidden_states, target_ids, loss_weights)]
        loss, hidden_gradient = create_ops(buffer.leaves).loss_gradient(
            model.config.head, *inputs, step_runner.backend.objective
        )
        return loss.cpu(), hidden_gradient.cpu(), buffer.values.cpu()

    triton_runner, reference_runner = create_step_runners(model, r_drop=1.5)
    actual = compute_outputs(triton_runner, lambda weights: create_triton_ops(weights, 0))
    expected = compute_outputs(reference_runner, lambda weights: TrainingOps(weights, None, 0, 0))
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).norm() < 1e-4 * expected_tensor.norm()


def test_dropout_masks_are_unbiased_independent_and_reused_in_the_backward_pass():
    weights = {"n.weight": torch.ones(100, device=DEVICE, requires_grad=True)}

    def sample_masks(seed):
        ops = create_triton_ops(weights, 0.3, seed)
        ones = torch.ones(200, 100, device=DEVICE)
        output, _ = ops.add_norm(ones * 0, ones.requires_grad_(), Norm("n", True, 1e-6), False)
        output.sum().backward()
        assert torch.equal(ones.grad, output)
        return [output.detach().flatten(), ops.dropout(ones.detach()).flatten()]

    masks = torch.stack(sample_masks(1) + sample_masks(2))
    assert torch.equal(masks[0], sample_masks(1)[0])
    assert masks.mean(1).tolist() == pytest.approx([1] * 4, abs=0.02)
    assert (masks == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert (torch.cat([masks, masks.roll(1, 1)]).corrcoef().triu(1).abs() < 0.03).all()


@pytest.mark.parametrize("options", [{"optimizer": "muon"}, {"optimizer": "adam", "init": "any"}])
def test_the_fused_optimizer_matches_the_reference(options):
    triton_runner, reference_runner = create_step_runners(make_random_model(layers=1), **options)
    generator = torch.Generator().manual_seed(0)
    for update in (1, 2, 3):
        random_gradients = torch.randn(len(reference_runner.gradients[0]), generator=generator)
        for step_runner in (triton_runner, reference_runner):
            step_runner.state["steps"] += 1
            gradients = step_runner.gradients[0].copy_(random_gradients)
            chunks = step_runner.parameters.chunks
            step_runner.optimizer.update(chunks, gradients, 1 / update, 0.01 * update, update)
    for key, expected in reference_runner.optimizer.state.items():
        torch.testing.assert_close(triton_runner.state[key].cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("batch_size", "max_shape_count"), [(1, 60), (20, 20), (600, 4)])
def test_few_buckets_fit_all_batches(batch_size, max_shape_count):
    buckets = ShapeBuckets()
    generator = np.random.default_rng(0)
    padded_shapes = set()
    for _ in range(300):
        example_count = batch_size + generator.integers(batch_size // 20 + 1)
        lengths = generator.integers(1, 60, (2, example_count))
        padding_examples, padding_tokens = buckets.compute_padding(lengths)
        assert padding_examples > 0
        assert (padding_tokens >= padding_examples).all()
        assert (padding_tokens <= padding_examples * lengths.max(1)).all()
        padded_shapes.add((example_count + padding_examples, *(lengths.sum(1) + padding_tokens)))
    assert len(padded_shapes) <= max_shape_count
