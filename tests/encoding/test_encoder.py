"""An encoder's windows, word indices, threads, cache, pickling and errors."""

import json
import pickle
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from encoder_models import (
    LAYER_COUNT,
    WIDTH,
    compute_hidden_states,
    write_encoder,
    write_json,
    write_modules,
)
from factories import make_random_model, make_toy_pairs
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from numpy.testing import assert_allclose, assert_array_equal

from tulkur import Encoder, Translator, TulkurError
from tulkur.checkpoints import weight_cache
from tulkur.checkpoints.encoder_registry import describe_model
from tulkur.checkpoints.native import save_model
from tulkur.encoding import model_cache
from tulkur.encoding.tokenization import WindowTokenizer, join_words
from tulkur.encoding.workers import Worker
from tulkur.ops import devices

TEXTS = [side for pair in make_toy_pairs(40) for side in pair]
WORD_LISTS = [text.split() for text in TEXTS]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A model with LaBSE's modules."""
    directory = tmp_path_factory.mktemp("encoder")
    write_encoder(directory)
    write_modules(directory, {"pooling_mode": "cls"}, "Tanh")
    return directory


@pytest.fixture
def model_copy(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "model")


def assert_equal_results(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        for actual_field, expected_field in zip(actual, expected, strict=True):
            assert_array_equal(actual_field, expected_field)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_int8_results_do_not_depend_on_the_batch_or_the_threads(pooling, tmp_path):
    write_encoder(tmp_path, hidden_size=128, intermediate_size=256)
    write_modules(tmp_path, {"pooling_mode": pooling})
    texts = [*WORD_LISTS, [], " ".join(TEXTS).split()]
    expected = Encoder(tmp_path, precision="int8", threads=1).encode_words(texts, True)
    encoder = Encoder(tmp_path, precision="int8", threads=2)
    assert_equal_results(encoder.encode_words(texts[::-1], True)[::-1], expected)
    with ThreadPoolExecutor(2) as executor:
        results = executor.map(lambda words: encoder.encode_words([words], True)[0], texts[-9:])
        assert_equal_results(results, expected[-9:])


def test_raw_text_and_words_give_the_same_sentence_vectors(model_directory):
    encoder = Encoder(model_directory, threads=1)
    vectors = [result.sentence_vector for result in encoder.encode_words(WORD_LISTS, True)]
    assert_array_equal(encoder.encode(f" {text}\r\n" for text in TEXTS), vectors)
    assert_array_equal(encoder.encode(TEXTS[0]), vectors[0])
    assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    assert encoder.encode([]).shape == (0, encoder.sentence_width)
    assert np.isfinite(encoder.encode(["", "\ud800\0"])).all()
    with pytest.raises(TulkurError, match="list of words"):
        encoder.encode_words(TEXTS)


def test_token_vectors_do_not_read_the_layers_above_theirs(model_directory):
    encoder = Encoder(model_directory, precision="float32", encoder_layer=1)
    expected = encoder.encode_words(WORD_LISTS[:2])
    weights = encoder._workers.members[0].session.weights
    for name in list(weights):
        if name.startswith(("encoder.1.", "encoder.2.")):
            del weights[name]
    assert_equal_results(encoder.encode_words(WORD_LISTS[:2]), expected)


@pytest.mark.parametrize("prefix", ["", "a: "])
def test_the_cores_of_the_windows_partition_a_text(prefix, model_directory):
    tokenizer = Encoder(model_directory)._model.tokenizer
    generator = random.Random(0)
    for _ in range(100):
        max_length = generator.randint(8, 40)
        text = " ".join(generator.choices(WORD_LISTS[0], k=generator.randint(0, 60)))
        windows, _ = WindowTokenizer(tokenizer, max_length, prefix).tokenize_text(text)
        core_ids = [token for window in windows for token in window.ids[window.core]]
        assert core_ids == tokenizer.encode(text).ids[1:-1]
        for window in windows:
            assert len(window.ids) <= max_length
            assert window.ids[: window.text_start] + window.ids[-1:] == tokenizer.encode(prefix).ids


def test_every_word_of_an_over_long_text_counts(tmp_path):
    model, tokenizer = write_encoder(tmp_path)
    write_modules(tmp_path, {"pooling_mode": "mean"}, max_seq_length=18)
    encoder = Encoder(tmp_path, precision="float32")
    words = list("0123456789") * 2  # two cores of 10 tokens, each with 2 tokens of context
    (result,) = encoder.encode_words([words], need_sentence_vectors=True)
    first, second = (
        compute_hidden_states(model, tokenizer, " ".join(part)) for part in (words[:12], words[8:])
    )
    cores = [first[encoder.layer][1:11], second[encoder.layer][3:13]]
    assert_allclose(result.token_vectors, np.concatenate(cores), atol=2e-5)
    assert result.word_indices.tolist() == list(range(20))
    total = first[-1].mean(axis=0) + second[-1].mean(axis=0)
    assert_allclose(result.sentence_vector, total / np.linalg.norm(total), atol=2e-5)


def test_a_subword_has_a_row_for_each_word_that_it_spans():
    pieces = [(piece, -1.0) for piece in ["<s>", "</s>", "▁", "▁a", "喜欢", "猫"]]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.BertProcessing(("</s>", 1), ("<s>", 0))
    tokenizer = WindowTokenizer(backend, 32, "")
    words = join_words(["a", "", "喜", "欢", "猫", "a"])
    assert words.text == "a 喜欢猫 a"
    _, encoding = tokenizer.tokenize_text(words.text)
    rows, word_indices = tokenizer.map_subwords(words, encoding, 1)
    assert [encoding.tokens[1 + row] for row in rows] == ["▁a", "▁", "喜欢", "喜欢", "猫", "▁a"]
    assert word_indices.tolist() == [0, 2, 2, 3, 4, 5]


def test_a_pass_that_runs_out_of_memory_is_halved(model_directory, monkeypatch):
    def compute_states(worker, sequences, *arguments):
        if len(sequences) > max_count:
            raise MemoryError
        return original_method(worker, sequences, *arguments)

    encoder = Encoder(model_directory, precision="int8", threads=2)
    expected = encoder.encode(TEXTS)
    original_method = Worker.compute_states
    monkeypatch.setattr(Worker, "compute_states", compute_states)
    max_count = 0
    with pytest.raises(TulkurError, match="out of memory on one text"):
        encoder.encode(TEXTS)
    max_count = 3
    assert_array_equal(encoder.encode(TEXTS), expected)


def test_a_large_workload_moves_to_the_gpu(model_directory, monkeypatch):
    expected = Encoder(model_directory, precision="float32").encode(TEXTS)
    monkeypatch.setattr(devices, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(devices, "choose_device", lambda name: name.replace("auto", "cpu:0"))
    monkeypatch.setattr(devices, "GPU_STARTUP_SECONDS", 1e-5)
    encoder = Encoder(model_directory, threads=1)
    encoder.encode(TEXTS[0])
    assert encoder._workers.device == "cpu"
    assert_allclose(encoder.encode(TEXTS), expected, atol=1e-5)
    assert encoder._workers.device == "cpu:0"


def test_a_cached_encoder_is_equal_and_runs_no_importer(model_copy, tmp_path, monkeypatch):
    uncached = Encoder(model_copy, precision="int8", threads=1)
    monkeypatch.setenv("TULKUR_CACHE_GB", "1")
    monkeypatch.setattr(weight_cache, "create_cache_directory", lambda _: tmp_path / "cache")
    monkeypatch.setattr(weight_cache, "FINE_TIMESTAMP_NS", 0)
    monkeypatch.setattr(weight_cache, "COARSE_TIMESTAMP_NS", 0)
    (tmp_path / "cache").mkdir()
    Encoder(model_copy, precision="int8")
    with monkeypatch.context() as patch:
        patch.setattr(model_cache, "load_located_encoder", None)
        cached = Encoder(model_copy, precision="int8", threads=1)
    assert cached.digest == uncached.digest
    assert_equal_results(
        cached.encode_words(WORD_LISTS, True), uncached.encode_words(WORD_LISTS, True)
    )
    write_json(model_copy / "1_Pooling" / "config.json", {"pooling_mode": "mean"})
    assert Encoder(model_copy, precision="int8").digest != cached.digest
    with pytest.raises(TulkurError, match="changed after it was loaded"):
        pickle.loads(pickle.dumps(cached))


def test_another_process_unpickles_it_without_pytorch(model_directory):
    encoder = Encoder(model_directory, precision="int8", encoder_layer=1, threads=1)
    program = (
        "import pickle, sys; encoder, texts = pickle.load(sys.stdin.buffer);"
        "pickle.dump(encoder.encode_words(texts, True), sys.stdout.buffer);"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    pickled_input = pickle.dumps((encoder, WORD_LISTS))
    output = subprocess.check_output([sys.executable, "-c", program], input=pickled_input)
    assert_equal_results(pickle.loads(output), encoder.encode_words(WORD_LISTS, True))


def test_encoders_and_translators_are_not_interchangeable(model_directory, tmp_path):
    with pytest.raises(TulkurError, match=r"is a text encoder .* cannot generate text"):
        Translator(model_directory)
    save_model(make_random_model("default"), tmp_path)
    with pytest.raises(TulkurError, match="is a translation model and not a text encoder"):
        Encoder(tmp_path)
    description = describe_model(model_directory)
    assert description["type"] == "encoder"
    assert (description["width"], description["pooling"]) == (WIDTH, ["cls"])
    assert describe_model(tmp_path)["type"] == "transformer"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder_layer": LAYER_COUNT + 1}, "expected 0 to 3"),
        ({"encoder_prefix": "a " * 40}, "half"),
    ],
)
def test_invalid_options(options, message, model_directory):
    with pytest.raises(TulkurError, match=message):
        Encoder(model_directory, **options)


@pytest.mark.parametrize(
    ("filename", "changes", "message"),
    [
        ("config.json", {"model_type": "mpnet"}, "type mpnet is not supported"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"num_hidden_layers": 2}, "does not use 16 of its weights"),
        ("config.json", {"num_hidden_layers": 4}, "is missing"),
        ("config.json", {"num_attention_heads": 5}, "has the shape"),
        ("config.json", {"max_position_embeddings": 512}, "has the shape"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, "linear.weight has the shape"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "activation system"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual=True"),
    ],
)
def test_an_unsupported_or_inconsistent_config_is_refused(filename, changes, message, model_copy):
    write_json(model_copy / filename, json.loads((model_copy / filename).read_text()) | changes)
    with pytest.raises(TulkurError, match=message):
        Encoder(model_copy)


@pytest.mark.parametrize(
    "filename", ["model.safetensors", "tokenizer.json", "modules.json", "2_Dense/model.safetensors"]
)
def test_a_truncated_file_is_named(filename, model_copy):
    path = model_copy / filename
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(TulkurError, match=f"{filename} is damaged"):
        Encoder(model_copy)


def test_a_vocabulary_with_more_ids_than_embeddings_is_refused(model_copy):
    (model_copy / "tokenizer.json").unlink()
    with (model_copy / "vocab.txt").open("a") as file:
        file.write("surplus\n")
    with pytest.raises(TulkurError, match="belong to different models"):
        Encoder(model_copy)


def test_an_unknown_module_is_refused(model_copy):
    modules = json.loads((model_copy / "modules.json").read_text())
    write_json(model_copy / "modules.json", [*modules, {"type": "custom.LayerNorm", "path": "4"}])
    with pytest.raises(TulkurError, match=r"LayerNorm.* not supported"):
        Encoder(model_copy)


def test_a_partial_download_is_completed_once(model_directory, tmp_path, monkeypatch):
    """`transformers` downloads no modules, and without them the pooling would be wrong."""

    def download_snapshot(repository, revision, allow_patterns, local_files_only=False):
        for name in filter_repo_objects(filenames, allow_patterns=allow_patterns):
            if not (tmp_path / name).exists() and local_files_only:
                raise LocalEntryNotFoundError(name)
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copy(model_directory / name, tmp_path / name)
        if not local_files_only:
            requests.append(allow_patterns)
        return tmp_path

    requests = []
    paths = filter(Path.is_file, model_directory.rglob("*"))
    filenames = [path.relative_to(model_directory).as_posix() for path in paths]
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        shutil.copy(model_directory / name, tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda *_, **__: filenames)
    expected = Encoder(model_directory).encode(TEXTS[0])
    for _ in range(2):
        assert_array_equal(Encoder("owner/encoder").encode(TEXTS[0]), expected)
        assert requests[1:] == [["2_Dense/model*.safetensors"]]
