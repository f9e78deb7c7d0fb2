"""An encoder gives the same vectors on the Triton ops as on the reference ops."""

import pytest
from encoder_models import write_encoder, write_modules
from factories import make_toy_pairs
from numpy.testing import assert_allclose

from tulkur import Encoder
from tulkur.encoding.masked_lm import MaskedLanguageModel
from tulkur.settings import InferenceSettings


@pytest.mark.parametrize(
    ("pooling", "precision", "tolerance"), [("cls", "float32", 1e-3), ("mean", "float16", 2e-2)]
)
def test_vectors_match_the_reference(pooling, precision, tolerance, kernel_device, tmp_path):
    write_encoder(tmp_path, num_hidden_layers=2)
    write_modules(tmp_path, {"pooling_mode": pooling})
    reference = Encoder(tmp_path, device="cpu", precision="float32")
    encoder = Encoder(tmp_path, device=kernel_device, precision=precision)
    assert type(encoder._workers.members[0].session).__name__ == "TritonSession"
    texts = [source.split()[:3] for source, _ in make_toy_pairs(2)]
    # Passes of one shape run eagerly, are captured, and replay the graph on other inputs.
    for batch in (texts, texts, texts[::-1], [words[::-1] for words in texts]):
        results = [model.encode_words(batch, True) for model in (encoder, reference)]
        for actual, expected in zip(*results, strict=True):
            assert_allclose(actual.token_vectors, expected.token_vectors, atol=tolerance)
            assert_allclose(actual.sentence_vector, expected.sentence_vector, atol=tolerance)


def test_masked_lm_gains_match_the_reference(kernel_device, tmp_path):
    write_encoder(tmp_path, "xlm-roberta", num_hidden_layers=2)
    model, reference = (
        MaskedLanguageModel(tmp_path, InferenceSettings(device=device, precision="float32"))
        for device in (kernel_device, "cpu")
    )
    ((source, _),) = make_toy_pairs(1)
    words = source.split()[:2]
    pairs = [(words, [*words, "."])]
    for _ in range(3):  # an eager pass, a capture and a replay
        assert model.compute_gains(pairs) == pytest.approx(reference.compute_gains(pairs), abs=1e-2)
