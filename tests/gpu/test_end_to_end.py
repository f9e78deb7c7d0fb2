"""A GPU gives the results of the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from factories import VARIANTS, make_random_model, make_toy_pairs, read_log_records, write_sides

import tulkur
from tulkur.checkpoints.native import save_model
from tulkur.ops.memory import release_unused_memory

ON_GPU = {"device": "cuda", "precision": "float32"}
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs make gpu, on a GPU")


@pytest.fixture(autouse=True, params=["reference", "triton"])
def kernel_backend(request, monkeypatch):
    monkeypatch.setenv("TULKUR_TRITON", "1" if request.param == "triton" else "0")


@pytest.mark.parametrize("variant", VARIANTS)
def test_search_and_scores(variant, tmp_path):
    model = make_random_model(variant)
    save_model(model, tmp_path)
    factor_suffix = "|a" * len(model.factors)
    pairs = [
        (
            "\t".join(
                [source.replace(" ", f"{factor_suffix} ") + factor_suffix] * model.config.sources
            ),
            target,
        )
        for source, target in make_toy_pairs(12)
    ]
    cpu = tulkur.Translator(tmp_path, device="cpu", precision="float32")
    gpu = tulkur.Translator(tmp_path, **ON_GPU)
    sources = [source for source, _ in pairs]
    for beam in () if cpu.is_language_model else (1, 4):
        assert gpu.translate(sources, beam=beam) == cpu.translate(sources, beam=beam)
    for actual, expected in zip(gpu.token_scores(pairs), cpu.token_scores(pairs), strict=True):
        assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("precision", ["auto", "float16", "bfloat16"])
def test_a_trained_model_translates_identically_in_each_precision(toy_run, precision):
    sources = [source for source, _ in make_toy_pairs(20, seed=2)]
    gpu = tulkur.Translator(toy_run, device="cuda", precision=precision)
    assert gpu.translate(sources) == tulkur.Translator(toy_run, device="cpu").translate(sources)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.03), ("float16", 0.03)]
)
def test_training_gives_the_same_loss(precision, tolerance, tmp_path):
    corpus = write_sides(tmp_path, make_toy_pairs(300))
    losses = {}
    options = {"updates": 20, "batch_tokens": 256, "dropout": 0, "learning_rate": 0.002}
    for device, dtype in (("cpu", "float32"), ("cuda", precision)):
        tulkur.train(corpus, tmp_path / device, device=device, precision=dtype, **options)
        losses[device] = read_log_records(tmp_path / device, "train")[0]["loss"]
    assert losses["cuda"] == pytest.approx(losses["cpu"], rel=tolerance)


def run_without_and_with_memory_limit(function):
    """Return both results. The second call gets a third of the memory that the first one used."""
    device = torch.device("cuda")
    release_unused_memory(device)
    torch.cuda.reset_peak_memory_stats()
    expected = function("unlimited")
    release_unused_memory(device)
    peak_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    limit = torch.cuda.memory_reserved() + peak_bytes / 3
    oom_count = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        actual = function("limited")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > oom_count
    return expected, actual


def test_a_full_gpu_splits_a_search(toy_run):
    sources = [source for source, _ in make_toy_pairs(2000, seed=2)]
    options = {"beam": 16, "batch_size": len(sources)}
    expected, actual = run_without_and_with_memory_limit(
        lambda _: tulkur.Translator(toy_run, **ON_GPU).translate(sources, **options)
    )
    assert actual == expected


def test_a_full_gpu_splits_a_training_batch(tmp_path, caplog):
    corpus = write_sides(tmp_path, make_toy_pairs(3000))
    options = {"updates": 4, "batch_tokens": 30_000, "dropout": 0, "metric": "cross-entropy"}
    expected, actual = run_without_and_with_memory_limit(
        lambda name: tulkur.train(corpus, tmp_path / name, device="cuda", **options).validation
    )
    assert actual == pytest.approx(expected, rel=0.01)
    assert 1 <= caplog.text.count("reduced the micro-batch") <= 4


def test_auto_moves_a_large_job_to_the_gpu(toy_run, monkeypatch):
    sources = [source for source, _ in make_toy_pairs(20, seed=2)]
    translator = tulkur.Translator(toy_run)
    expected = translator.translate(sources)
    assert translator.engine.workers.device == "cpu"
    monkeypatch.setattr("tulkur.ops.devices.GPU_STARTUP_SECONDS", 0)
    assert translator.translate(sources) == expected
    assert translator.engine.workers.device == "cuda"


def test_models_on_several_threads_do_not_interfere(toy_run):
    sources = [source for source, _ in make_toy_pairs(60, seed=2)]
    expected = tulkur.Translator(toy_run, device="cpu", precision="float32").translate(sources)

    def translate_growing_batches(_):
        translator = tulkur.Translator(toy_run, **ON_GPU)
        return all(
            translator.translate(sources[:count]) == expected[:count] for count in range(1, 60, 3)
        )

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(translate_growing_batches, range(6)))
