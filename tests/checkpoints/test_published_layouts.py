"""One model, saved in each published layout, loads to the same weights or gives a clear error."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from factories import get_toy_tokenizer, make_random_model
from safetensors.torch import load_file, save_file

import tulkur
from tulkur import TulkurError
from tulkur.checkpoints import hub
from tulkur.checkpoints.converters.t5 import T5Config, _list_tasks
from tulkur.checkpoints.importers import get_importers
from tulkur.checkpoints.opus_mt import find_opus_mt_model
from tulkur.checkpoints.registry import load_model


@pytest.fixture
def marian_mt(tmp_path):
    return tulkur.export(make_random_model("marian"), tmp_path / "marian_mt", "huggingface")


@pytest.fixture
def marian(tmp_path):
    """A directory with only `model.npz`, whose embeddings are tied as in Firefox's models."""
    directory = tulkur.export(
        make_random_model("marian", tied="output"), tmp_path / "marian", "marian"
    )
    for name in ("decoder.yml", "source.spm", "target.spm"):
        (directory / name).unlink()
    return directory


def take_tensors(directory):
    tensors = {name: t.clone() for name, t in load_file(directory / "model.safetensors").items()}
    (directory / "model.safetensors").unlink()
    return tensors


def update_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def assert_same_model(actual, expected, tolerance=0.0):
    assert actual.config == expected.config
    for name, weight in expected.weights.items():
        assert actual.weights[name].dtype == np.float32
        assert np.allclose(actual.weights[name], weight, rtol=tolerance, atol=tolerance), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("file_format", ["safetensors", "zip", "legacy"])
@pytest.mark.parametrize("shard_count", [1, 3])
def test_every_weight_format_loads(marian_mt, dtype, file_format, shard_count):
    expected = load_model(marian_mt)
    tensors = {name: tensor.to(dtype) for name, tensor in take_tensors(marian_mt).items()}
    file_name = "model.safetensors" if file_format == "safetensors" else "pytorch_model.bin"
    weight_map = {}
    for index in range(shard_count):
        shard_name = file_name.replace(".", f"-{index}.") if shard_count > 1 else file_name
        shard = dict(list(tensors.items())[index::shard_count])
        weight_map |= dict.fromkeys(shard, shard_name)
        if file_format == "safetensors":
            save_file(shard, marian_mt / shard_name)
        else:
            is_zip = file_format == "zip"
            torch.save(shard, marian_mt / shard_name, _use_new_zipfile_serialization=is_zip)
    if shard_count > 1:
        (marian_mt / f"{file_name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same_model(load_model(marian_mt), expected, torch.finfo(dtype).eps)
    (marian_mt / shard_name).unlink()
    with pytest.raises(TulkurError, match="is missing" if shard_count > 1 else "it has neither"):
        load_model(marian_mt)


def test_an_unfilled_output_matrix_is_ignored_if_the_config_ties_it(marian_mt):
    expected = load_model(marian_mt)
    tensors = take_tensors(marian_mt)
    shared = tensors["model.shared.weight"]
    for stack in ("encoder", "decoder"):
        tensors[f"model.{stack}.embed_tokens.weight"] = shared
    tensors["lm_head.weight"] = 0.02 * torch.randn_like(shared)
    torch.save(tensors, marian_mt / "pytorch_model.bin")
    assert_same_model(load_model(marian_mt), expected)
    update_json(marian_mt / "config.json", {"tie_word_embeddings": False})
    assert np.array_equal(load_model(marian_mt).weights["output.weight"], tensors["lm_head.weight"])


@pytest.mark.parametrize(
    ("name", "build_tensor", "message"),
    [
        ("model.encoder.embed_tokens.weight", torch.randn_like, "ties .* which differ"),
        ("model.encoder.layernorm_embedding.weight", torch.randn_like, "does not use 1 of"),
        ("model.shared.weight", torch.zeros_like, "all zeros"),
        ("model.shared.weight", lambda shared: shared[:, :8].clone(), "has the shape"),
        ("model.shared.weight", lambda shared: shared * torch.nan, "not finite"),
        ("model.shared.weight", lambda shared: shared.to(torch.int8), "quantized"),
        ("model.encoder.layers.0.self_attn.k_proj.weight", lambda s: s[:, :8].clone(), "not agree"),
    ],
)
def test_an_inconsistent_tensor_is_an_error(marian_mt, name, build_tensor, message):
    tensors = take_tensors(marian_mt)
    tensors[name] = build_tensor(tensors["model.shared.weight"])
    save_file(tensors, marian_mt / "model.safetensors")
    with pytest.raises(TulkurError, match=message):
        load_model(marian_mt)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eos_token_id": 7}, "</s> has the id 0"),
        ({"pad_token_id": 7}, "<pad> has the id"),
        ({"encoder_layers": 1}, "does not use"),
        ({"encoder_layers": 3}, "is missing"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"d_model": None}, "d_model: expected a valid integer"),
    ],
)
def test_an_inconsistent_config_is_an_error_and_not_damage(marian_mt, changes, message):
    update_json(marian_mt / "config.json", changes)
    with pytest.raises(TulkurError, match=message) as error:
        load_model(marian_mt)
    assert "damaged" not in str(error.value)


def test_the_vocabulary_of_another_model_is_an_error(marian_mt):
    ids = json.loads((marian_mt / "vocab.json").read_bytes())
    ids = {
        piece if piece in ("</s>", "<unk>", "<pad>") else f"{piece}@@": n
        for piece, n in ids.items()
    }
    (marian_mt / "vocab.json").write_text(json.dumps(ids))
    with pytest.raises(TulkurError, match="source vocabulary has ids for only 2 of"):
        load_model(marian_mt)


@pytest.mark.parametrize("name", ["model.safetensors", "source.spm", "vocab.json"])
def test_a_git_lfs_pointer_is_named(marian_mt, name):
    (marian_mt / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 100\n")
    with pytest.raises(TulkurError, match=f"{name} is a Git LFS pointer"):
        load_model(marian_mt)


@pytest.mark.parametrize("error_type", [AttributeError, TypeError, KeyError, RuntimeError])
def test_a_bug_in_an_importer_is_not_reported_as_damage(marian_mt, monkeypatch, error_type):
    def raise_error(_):
        raise error_type("bug")

    monkeypatch.setitem(get_importers(), "marian", raise_error)
    with pytest.raises(error_type):
        load_model(marian_mt)


@pytest.mark.parametrize("has_settings", [False, True])
@pytest.mark.parametrize("line_format", ["{}\n", "{}\r\n", "{}\t-1.5\n"])
def test_plain_vocabularies_load(marian, has_settings, line_format):
    expected = get_toy_tokenizer()
    names = [f"opus.spm32k-spm32k.{side}.vocab" for side in ("src", "trg")]
    target_pieces = [*expected.tokens[:2], *reversed(expected.tokens[2:])]
    sides = zip(("source", "target"), names, (expected.tokens, target_pieces), strict=True)
    for side, name, pieces in sides:
        (marian / f"{side}.spm").write_bytes(expected.subwords)
        (marian / name).write_bytes("".join(map(line_format.format, pieces)).encode())
    if has_settings:
        (marian / "decoder.yml").write_text(yaml.dump({"models": ["model.npz"], "vocabs": names}))
    model = load_model(marian)
    assert model.source.encode("abd efg") == expected.encode("abd efg")
    assert model.target.tokens == target_pieces


@pytest.mark.parametrize(("suffix", "compress"), [("", bytes), (".gz", gzip.compress)])
def test_firefoxs_layout_loads_with_its_languages(marian, suffix, compress):
    for side in ("src", "trg"):
        (marian / f"{side}vocab.enja.spm{suffix}").write_bytes(
            compress(get_toy_tokenizer().subwords)
        )
    (marian / "model.npz").rename(marian / "final.model.npz.best-chrf.npz")
    (marian / "metadata.json").write_text('{"sourceLanguage": "en", "targetLanguage": "ja"}')
    model = load_model(marian)
    assert model.source == model.target == get_toy_tokenizer()
    assert model.describe()["directions"] == "en to ja"


def test_a_firefox_model_without_content_is_reported_as_damaged(tmp_path):
    path = tmp_path / "model.ende.intgemm.alphas.bin"
    path.write_bytes(bytes(100))
    for name in (path, tmp_path):
        with pytest.raises(TulkurError, match="damaged or cut short"):
            load_model(name)


def test_flan_t5_has_more_directions_than_its_config_lists():
    sizes = dict.fromkeys(["d_model", "d_kv", "d_ff", "num_heads", "num_layers"], 1)
    tasks = {"translation_en_to_ro": {"prefix": "translate English to Romanian: "}}
    t5_tasks = _list_tasks(T5Config(**sizes, task_specific_params=tasks))
    flan_tasks = _list_tasks(
        T5Config(**sizes, task_specific_params=tasks, feed_forward_proj="gated-gelu")
    )
    assert list(t5_tasks) == ["translation_en_to_ro"]
    assert flan_tasks["translation_de_to_en"] == "translate German to English: "
    assert "translation_en_to_is" not in flan_tasks


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("en", "de-DE", "en-de"),
        ("English", "deu", "en-de"),
        ("en", "ja", "en-jap"),
        ("jpn", "en-US", "ja-en"),
        ("en", "pt_BR", "tc-big-en-pt"),
        ("pt", "en", "ROMANCE-en"),
        ("en", "oc", "en-ROMANCE"),
        ("en", "zh-TW", "en-zh"),
        ("en", "tl", "en-tl"),
        ("de", "nb", "de-no"),
    ],
)
def test_opus_mt_names_are_the_published_ones(source, target, expected):
    assert find_opus_mt_model(source, target) == f"Helsinki-NLP/opus-mt-{expected}"


def test_a_revision_is_downloaded_and_then_found_in_the_cache(marian_mt, tmp_path, monkeypatch):
    repository_directory = tmp_path / "cache" / "models--team--model"
    requests = []

    def download_snapshot(repository, revision, allow_patterns):
        requests.append((repository, revision))
        (repository_directory / "refs").mkdir(parents=True, exist_ok=True)
        (repository_directory / "refs" / revision).write_text("0" * 40)
        snapshot_directory = repository_directory / "snapshots" / ("0" * 40)
        return shutil.copytree(marian_mt, snapshot_directory, dirs_exist_ok=True)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    assert_same_model(load_model("team/model@v1.2"), load_model(marian_mt))
    assert set(requests) == {("team/model", "v1.2")}
    requests.clear()
    load_model("team/model@v1.2")
    assert not requests
    assert hub.find_cached_model("team/model") is None
