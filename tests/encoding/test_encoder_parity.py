"""An encoder gives the vectors of `transformers`, for each family, file layout and module."""

import numpy as np
import pytest
import safetensors.torch
import torch
from encoder_models import (
    LAYER_COUNT,
    MODEL_CLASSES,
    compute_hidden_states,
    write_encoder,
    write_json,
    write_modules,
)
from factories import make_toy_pairs
from numpy.testing import assert_allclose

from tulkur import Encoder

FLOAT32 = {"precision": "float32", "threads": 1}
TEXTS = [side for pair in make_toy_pairs(3) for side in pair] + ["Zz, z: 12 猫 é", ""]
TOLERANCE = {"atol": 2e-5, "rtol": 1e-4}


def compute_cosines(actual, expected):
    norms = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
    return (actual * expected).sum(axis=-1) / norms


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
@pytest.mark.parametrize("family", MODEL_CLASSES)
def test_float32_vectors_match_transformers(family, has_tokenizer_json, tmp_path):
    model, tokenizer = write_encoder(tmp_path, family)
    if not has_tokenizer_json:
        (tmp_path / "tokenizer.json").unlink()
    encoder = Encoder(tmp_path, **FLOAT32)
    results = encoder.encode_words([text.split() for text in TEXTS])
    vectors = encoder.encode(TEXTS, normalize=False)
    for text, result, vector in zip(TEXTS, results, vectors, strict=True):
        states = compute_hidden_states(model, tokenizer, text)
        assert_allclose(result.token_vectors, states[encoder.layer][1:-1], **TOLERANCE)
        assert_allclose(vector, states[-1].mean(axis=0), **TOLERANCE)
        expected = tokenizer(text.split() or [""], is_split_into_words=True).word_ids()[1:-1]
        if family != "roberta":  # `transformers` drops the space before each word of a list
            assert result.word_indices.tolist() == expected


@pytest.mark.parametrize("layer", [0, LAYER_COUNT - 1, LAYER_COUNT])
@pytest.mark.parametrize(
    ("pooling", "hidden_size", "head_count"), [("cls", 32, 2), ("mean", 72, 3), ("cls", 128, 2)]
)
def test_int8_vectors_are_close_to_transformers(pooling, hidden_size, head_count, layer, tmp_path):
    sizes = {"hidden_size": hidden_size, "num_attention_heads": head_count}
    model, tokenizer = write_encoder(tmp_path, initializer_range=hidden_size**-0.5, **sizes)
    write_modules(tmp_path, {"pooling_mode": pooling})
    encoder = Encoder(tmp_path, precision="int8", encoder_layer=layer, threads=2)
    results = encoder.encode_words([text.split() for text in TEXTS], need_sentence_vectors=True)
    for text, result in zip(TEXTS, results, strict=True):
        states = compute_hidden_states(model, tokenizer, text)
        pooled = states[-1][0] if pooling == "cls" else states[-1].mean(axis=0)
        assert compute_cosines(result.sentence_vector, pooled) > 0.998
        assert (compute_cosines(result.token_vectors, states[layer][1:-1]) > 0.998).all()


@pytest.mark.parametrize("activation", ["Tanh", "Identity", "ReLU", "Sigmoid", "GELU"])
def test_cls_pooling_with_dense_and_normalize(activation, tmp_path):
    model, tokenizer = write_encoder(tmp_path)
    dense = write_modules(tmp_path, {"pooling_mode_cls_token": True}, activation)
    pooled = np.array([compute_hidden_states(model, tokenizer, text)[-1][0] for text in TEXTS])
    expected = torch.nn.functional.normalize(dense(torch.from_numpy(pooled))).detach()
    encoder = Encoder(tmp_path, **FLOAT32)
    assert_allclose(encoder.encode(TEXTS, normalize=False), expected, **TOLERANCE)
    assert encoder.sentence_width == expected.shape[1]


def test_pooling_modes_are_concatenated(tmp_path):
    model, tokenizer = write_encoder(tmp_path)
    modes = ["lasttoken", "cls", "max", "mean_sqrt_len_tokens", "weightedmean"]
    write_modules(tmp_path, {"pooling_mode": modes})
    states = compute_hidden_states(model, tokenizer, TEXTS[0])[-1]
    weights = np.arange(1, len(states) + 1)
    expected = [states[-1], states[0], states.max(axis=0), states.sum(axis=0) / len(states) ** 0.5]
    expected.append(weights @ states / weights.sum())
    actual = Encoder(tmp_path, **FLOAT32).encode(TEXTS[0], normalize=False)
    assert_allclose(actual, np.concatenate(expected), **TOLERANCE)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("source", ["name", "prompt", "option"])
def test_the_prefix_precedes_the_text_and_has_no_token_vectors(family, source, tmp_path):
    directory = tmp_path / ("multilingual-e5-tiny" if source == "name" else "base5")
    model, tokenizer = write_encoder(directory, family)
    write_modules(directory, {"pooling_mode": "mean", "include_prompt": source != "prompt"})
    if source == "prompt":
        prompts = {"prompts": {"search": "query: "}, "default_prompt_name": "search"}
        write_json(directory / "config_sentence_transformers.json", prompts)
    encoder = Encoder(
        directory, encoder_prefix="query: " if source == "option" else None, **FLOAT32
    )
    states = compute_hidden_states(model, tokenizer, f"query: {TEXTS[0]}")
    text_start = len(tokenizer("query:").input_ids) - 1
    pooled_states = states[-1][text_start:] if source == "prompt" else states[-1]
    actual = encoder.encode(TEXTS[0], normalize=False)
    assert_allclose(actual, pooled_states.mean(axis=0), **TOLERANCE)
    (result,) = encoder.encode_words([TEXTS[0].split()])
    assert_allclose(result.token_vectors, states[encoder.layer][text_start:-1], **TOLERANCE)
    assert set(result.word_indices) == set(range(len(TEXTS[0].split())))


def test_lower_casing_of_the_transformer_module(tmp_path):
    model, tokenizer = write_encoder(tmp_path, "xlm-roberta")
    write_modules(tmp_path, {"pooling_mode_mean_tokens": True}, do_lower_case=True)
    expected = compute_hidden_states(model, tokenizer, TEXTS[0].lower())[-1].mean(axis=0)
    actual = Encoder(tmp_path, **FLOAT32).encode(TEXTS[0].upper(), normalize=False)
    assert_allclose(actual, expected, **TOLERANCE)


def test_the_layout_of_early_releases_gives_the_same_vectors(tmp_path):
    write_encoder(tmp_path / "new")
    expected = Encoder(tmp_path / "new", **FLOAT32).encode(TEXTS)
    directory = tmp_path / "old" / "0_Transformer"
    write_encoder(directory)
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight.clone()
        for name, weight in weights.items()
    }
    torch.save(weights, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    (directory / "tokenizer.json").unlink()
    vocabulary = (directory / "vocab.txt").read_bytes()
    vocabulary = b"\xef\xbb\xbf" + vocabulary.replace(b"\n", b" \r\n") + b"\r\n"
    (directory / "vocab.txt").write_bytes(vocabulary)
    write_json(tmp_path / "old" / "1_Pooling" / "config.json", {"pooling_mode_mean_tokens": True})
    modules = [{"path": "0_Transformer", "type": "Transformer"}]
    modules.append({"path": "1_Pooling", "type": "Pooling"})
    write_json(tmp_path / "old" / "modules.json", modules)
    assert_allclose(Encoder(tmp_path / "old", **FLOAT32).encode(TEXTS), expected)
