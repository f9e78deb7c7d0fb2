"""The disk cache of packed weights: equal output, invalidation, damage and limits."""

import errno
import json
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from factories import VARIANTS, make_random_model, make_random_sources, make_toy_pairs

import tulkur
from tulkur import TulkurError
from tulkur.checkpoints import weight_cache
from tulkur.checkpoints.native import save_model
from tulkur.ops.cpu.prepacked import Int8Tensors, PrepackedWeights
from tulkur.search.settings import SearchSettings
from tulkur.translation import model_cache
from tulkur.translation.engine import InferenceEngine
from tulkur.translation.settings import ModelSettings
from tulkur.utils.mapped_arrays import ARRAY_ALIGNMENT, map_arrays, write_arrays

SETTINGS = ModelSettings(precision="int8", threads=1)
LINES = [source for source, _ in make_toy_pairs(4)]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TULKUR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TULKUR_CACHE_GB")
    monkeypatch.setattr(weight_cache, "FINE_TIMESTAMP_NS", 0)
    monkeypatch.setattr(weight_cache, "COARSE_TIMESTAMP_NS", 0)
    return tmp_path / "cache" / "weights"


@pytest.fixture
def model_directory(tmp_path):
    save_model(make_random_model(), tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def float_loads(monkeypatch):
    """The paths of the models whose float weights the cache has read."""
    paths = []
    load_located_model = model_cache.load_located_model

    def record_load(name, path, vocabularies):
        paths.append(path)
        return load_located_model(name, path, vocabularies)

    monkeypatch.setattr(model_cache, "load_located_model", record_load)
    return paths


def list_entries(cache_directory):
    return sorted(path for path in cache_directory.glob("*") if path.is_dir())


def translate_lines(model, **options):
    translator = tulkur.Translator(model, precision="int8", threads=1, max_length=8, **options)
    return translator.translate(LINES), list(
        translator.token_scores(zip(LINES, LINES, strict=True))
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_and_uncached_models_give_identical_hypotheses(variant, tmp_path, float_loads):
    model = make_random_model(variant)
    save_model(model, tmp_path / "model")
    sources = make_random_sources(model, 3, longest=8)
    search_settings = SearchSettings(beam=2, max_length=6)
    expected = InferenceEngine([model], SETTINGS).search(sources, search_settings)
    for _ in range(2):
        cached_model = model_cache.load_inference_model(tmp_path / "model", SETTINGS)
        assert isinstance(cached_model.weights, PrepackedWeights)
        assert (
            InferenceEngine([cached_model], SETTINGS).search(sources, search_settings) == expected
        )
    assert len(float_loads) == 1


@pytest.mark.parametrize("format_name", ["marian", "huggingface"])
def test_an_imported_model_is_read_once(format_name, tmp_path, float_loads, monkeypatch):
    model = make_random_model(norm_position="post", final_norm=False)
    tulkur.export(model, tmp_path / "exported", format=format_name)
    results = [translate_lines(tmp_path / "exported") for _ in range(2)]
    assert len(float_loads) == 1
    monkeypatch.setenv("TULKUR_CACHE_GB", "0")
    assert results == [translate_lines(tmp_path / "exported")] * 2


def test_a_changed_model_replaces_its_entry(model_directory, cache_directory):
    translate_lines(model_directory)
    weights_path = model_directory / "model.safetensors"
    status = weights_path.stat()
    changed_model = make_random_model(seed=1)
    save_model(changed_model, model_directory)
    os.utime(weights_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert translate_lines(model_directory) == translate_lines(changed_model)
    assert len(list_entries(cache_directory)) == 1


def test_other_packing_code_misses_the_cache(model_directory, float_loads, monkeypatch):
    translate_lines(model_directory)
    monkeypatch.setattr(weight_cache, "_describe_code", lambda _: ("another instruction set",))
    translate_lines(model_directory)
    assert len(float_loads) == 2


def test_a_file_within_its_timestamp_resolution_is_not_cached(
    model_directory, cache_directory, monkeypatch
):
    monkeypatch.setattr(weight_cache, "FINE_TIMESTAMP_NS", 10**12)
    monkeypatch.setattr(weight_cache, "COARSE_TIMESTAMP_NS", 10**12)
    translate_lines(model_directory)
    assert list_entries(cache_directory) == []


@pytest.mark.parametrize("filename", ["manifest", "arrays.bin", "config.json", "vocabulary.spm"])
@pytest.mark.parametrize("kept_fraction", [None, 0, 0.5])
def test_a_damaged_entry_is_rebuilt(
    filename, kept_fraction, model_directory, cache_directory, float_loads
):
    expected = translate_lines(model_directory)
    path = list_entries(cache_directory)[0] / filename
    content = path.read_bytes()
    path.unlink()
    if kept_fraction is not None:
        path.write_bytes(content[: int(len(content) * kept_fraction)])
    assert [translate_lines(model_directory) for _ in range(2)] == [expected] * 2
    assert len(float_loads) == 2


def test_a_full_disk_leaves_no_entry(model_directory, cache_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(weight_cache, "write_arrays", raise_disk_full)
    assert translate_lines(model_directory) == translate_lines(make_random_model())
    assert list_entries(cache_directory) == []


def test_an_unusable_cache_directory_is_skipped(model_directory, cache_directory):
    cache_directory.parent.write_text("a file")
    assert translate_lines(model_directory) == translate_lines(make_random_model())


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_the_cache_is_private(model_directory, cache_directory, float_loads):
    translate_lines(model_directory)
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700
    cache_directory.chmod(0o777)
    translate_lines(model_directory)
    assert len(float_loads) == 2


def test_concurrent_loads_convert_once(model_directory, cache_directory, float_loads):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(translate_lines, [model_directory] * 3))
    assert results == [translate_lines(make_random_model())] * 3
    assert len(float_loads) == len(list_entries(cache_directory)) == 1


def test_the_least_recently_used_entry_is_evicted(
    model_directory, cache_directory, tmp_path, float_loads, monkeypatch
):
    first, second, third = (shutil.copytree(model_directory, tmp_path / name) for name in "abc")
    translate_lines(first)
    (first_entry,) = list_entries(cache_directory)
    entry_bytes = sum(path.stat().st_size for path in first_entry.iterdir())
    monkeypatch.setenv("TULKUR_CACHE_GB", str(2.5 * entry_bytes / 1e9))
    translate_lines(second)
    for entry in list_entries(cache_directory):
        os.utime(entry, (1, 1))
    (cache_directory / "unrelated").mkdir()
    for directory in (first, third, first, third):
        translate_lines(directory)
    assert float_loads == [first, second, third]
    assert len(list_entries(cache_directory)) == 3
    assert (cache_directory / "unrelated").exists()


def test_the_entry_of_a_deleted_model_is_evicted(model_directory, cache_directory, tmp_path):
    temporary_directory = shutil.copytree(model_directory, tmp_path / "temporary")
    translate_lines(temporary_directory)
    (temporary_entry,) = list_entries(cache_directory)
    shutil.rmtree(temporary_directory)
    translate_lines(model_directory)
    assert len(list_entries(cache_directory)) == 1
    assert not temporary_entry.exists()


def test_a_model_among_too_many_files_is_not_cached(model_directory, cache_directory, monkeypatch):
    monkeypatch.setattr(weight_cache, "MAX_MODEL_FILE_COUNT", 2)
    assert translate_lines(model_directory) == translate_lines(make_random_model())
    assert list_entries(cache_directory) == []


@pytest.mark.parametrize("gigabytes", ["0", "0.000001"])
def test_the_size_limit_can_exclude_a_model(
    gigabytes, model_directory, cache_directory, monkeypatch
):
    monkeypatch.setenv("TULKUR_CACHE_GB", gigabytes)
    assert translate_lines(model_directory) == translate_lines(make_random_model())
    assert list_entries(cache_directory) == []


@pytest.mark.parametrize("gigabytes", ["many", "-1", "nan", "inf"])
def test_an_invalid_size_limit_is_reported(gigabytes, model_directory, monkeypatch):
    monkeypatch.setenv("TULKUR_CACHE_GB", gigabytes)
    with pytest.raises(TulkurError, match=f"TULKUR_CACHE_GB.*{gigabytes}"):
        translate_lines(model_directory)


def test_models_in_memory_and_float_precision_bypass_the_cache(model_directory, cache_directory):
    translate_lines(make_random_model())
    model_cache.load_inference_model(model_directory, ModelSettings(precision="float32"))
    assert not cache_directory.exists()


def test_float_weights_load_on_demand_unless_the_model_changed(model_directory):
    first, second = (model_cache.load_inference_model(model_directory, SETTINGS) for _ in range(2))
    np.testing.assert_equal(dict(first.weights), make_random_model().weights)
    save_model(make_random_model(seed=1), model_directory)
    with pytest.raises(TulkurError, match="changed after it was loaded"):
        dict(second.weights)


def test_mapped_arrays_equal_the_written_ones(tmp_path):
    generator = np.random.default_rng(0)
    arrays = {
        "transposed": generator.normal(size=(3, 5)).astype(np.float32).T,
        "bytes": generator.integers(-128, 128, 7, np.int8),
        "empty": np.zeros((0, 4), np.int32),
    }
    value = Int8Tensors({"scalars": (np.float32(0.1), None, 2, "text")}, arrays, {"a": 1})
    index = json.loads(json.dumps(write_arrays(value, tmp_path / "arrays")))
    mapped = map_arrays(index, tmp_path / "arrays", "tulkur.ops")
    np.testing.assert_equal(vars(mapped), vars(value))
    assert mapped.float_weights["bytes"].ctypes.data % ARRAY_ALIGNMENT == 0


def test_only_dataclasses_of_the_package_are_instantiated(tmp_path):
    @dataclass
    class Foreign:
        value: int

    index = write_arrays(Foreign(1), tmp_path / "arrays")
    with pytest.raises(ValueError, match="not a dataclass of tulkur"):
        map_arrays(index, tmp_path / "arrays", "tulkur.ops")
