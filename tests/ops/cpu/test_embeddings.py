"""Embedding matrices that are stored in int8."""

import numpy as np
from factories import create_test_scorer, make_random_model, make_random_sources

from tulkur.ops.cpu import embeddings


def test_int8_lookup_equals_a_float_lookup_of_the_rounded_values(monkeypatch):
    model = make_random_model(width=128, tied="inputs")
    weight = model.weights["embedding"]
    weight[5] = 0
    weight[:, 3] *= 20  # an outlier column, which must not coarsen the second block

    def compute_log_probabilities():
        scorer = create_test_scorer(model, "int8")
        scorer.start(make_random_sources(model, 3))
        return scorer.log_probabilities(scorer.step(np.zeros(3, np.int32)))

    with monkeypatch.context() as patch:
        patch.setattr(embeddings, "MAX_FLOAT_ELEMENTS", 0)
        packed = embeddings.pack_embeddings(weight)
        actual = compute_log_probabilities()
    rounded = packed.values * packed.block_scales.repeat(embeddings.SCALE_BLOCK_SIZE, axis=1)
    assert np.abs(rounded - weight)[:, 64:].max() <= np.abs(weight[:, 64:]).max() / 253
    model.weights["embedding"] = rounded
    np.testing.assert_allclose(actual, compute_log_probabilities(), atol=0.05)
