"""Guided alignment and minimum risk training reach their objectives."""

import numpy as np
import pytest
import torch
from factories import read_log_records
from toy_tasks import (
    SMALL_RNN,
    SMALL_TRANSFORMER,
    make_reversed_pairs,
    make_translation_pairs,
    train_on_task,
)

from tulkur import Translator
from tulkur.training.minimum_risk import compute_risk_weights


@pytest.mark.parametrize("network", [SMALL_TRANSFORMER, SMALL_RNN], ids=["transformer", "rnn"])
def test_guided_alignment_gives_the_true_links(tmp_path, network):
    options = {"guided_alignment": 1, "updates": 100, "right_to_left": network is SMALL_RNN}
    model = train_on_task(tmp_path, make_reversed_pairs, network=network, **options)
    sources = [source for source, _ in make_reversed_pairs(30, 2)]
    matches = []
    for best, *_ in Translator(model, alignment=True).stream(sources):
        expected_links = tuple(enumerate(reversed(range(len(best.links)))))
        matches.append(best.links == expected_links)
    assert np.mean(matches) > 0.8


def test_risk_weights_equal_the_gradient_of_the_risk():
    scores = torch.tensor([-3.0, -9, -4], requires_grad=True)
    qualities = torch.tensor([0.2, 0.9, 0.5])
    ((0.3 * scores).softmax(0) @ qualities).backward()
    weights, _ = compute_risk_weights(scores.detach().numpy(), qualities.numpy(), 0.3)
    assert 0.3 * weights == pytest.approx(scores.grad.numpy(), abs=1e-6)


def test_minimum_risk_training_optimizes_a_custom_metric(toy_run, tmp_path):
    def score_brevity(outputs, references):
        return -20.0 * len(outputs[0].split())

    def count_output_words(model):
        sources = [source for source, _ in make_translation_pairs(30, 2)]
        return len(" ".join(Translator(model, normalize=0).translate(sources)).split())

    options = {"updates": 40, "batch_tokens": 64, "learning_rate": 0.05}
    tuned_model = train_on_task(
        tmp_path, make_translation_pairs, init=toy_run, risk=score_brevity, **options
    )
    assert count_output_words(tuned_model) < 0.8 * count_output_words(toy_run)
    losses = [record["loss"] for record in read_log_records(tuned_model, "train")]
    assert losses[-1] < losses[0]
