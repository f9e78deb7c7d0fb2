"""`device="auto"`, and the fallback from Triton. A second CPU device stands in for the GPU."""

import subprocess
import sys

import pytest
import torch
from factories import make_toy_pairs

import tulkur
from tulkur.ops import devices
from tulkur.ops.reference import session as reference_session

SOURCES = [source for source, _ in make_toy_pairs(30, seed=3)]


@pytest.fixture(autouse=True)
def nvidia_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "NVIDIA_DRIVER_PATHS", [tmp_path])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("TULKUR_TRITON", raising=False)
    yield
    devices._check_default_gpu.cache_clear()
    devices._find_triton_error.cache_clear()
    devices._warn_triton_fallback.cache_clear()


@pytest.fixture
def fake_gpu(monkeypatch):
    """Resolve auto to cpu:0, and make SOURCES the smallest workload that triggers the move."""
    monkeypatch.setattr(devices, "choose_device", lambda name: name.replace("auto", "cpu:0"))
    monkeypatch.setattr(devices, "GPU_STARTUP_SECONDS", 1e-4)


def test_auto_selects_a_usable_gpu_and_triton(monkeypatch):
    monkeypatch.setattr(devices, "_find_device_error", lambda name: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    self_check = pytest.importorskip("tulkur.ops.triton.self_check")
    monkeypatch.setattr(self_check, "check_kernels", lambda device: None)
    assert devices.choose_backend("auto", "auto") == ("cuda", "float16")
    assert devices.choose_backend("cuda:0, cuda:1", "auto") == ("cuda:0,cuda:1", "float16")
    assert devices.choose_backend("auto", "int8") == ("cpu", "int8")
    assert devices.choose_backend("mps", "auto") == ("mps", "float32")
    monkeypatch.setenv("TULKUR_TRITON", "0")
    assert devices.choose_backend("auto", "auto") == ("cuda", "float32")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto") == "cpu"


def test_auto_reports_an_unusable_gpu_once(monkeypatch, caplog):
    monkeypatch.setattr(devices, "_find_device_error", lambda name: "driver is too old")
    assert [devices.choose_device("auto") for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count("driver is too old") == 1


@pytest.mark.parametrize(("capability", "reason"), [((7, 5), "capability"), ((8, 0), "compiler")])
def test_a_failed_self_check_falls_back_with_one_warning(capability, reason, monkeypatch, caplog):
    def fail_to_compile(device):
        raise RuntimeError("Failed to find C compiler")

    self_check = pytest.importorskip("tulkur.ops.triton.self_check")
    monkeypatch.setattr(self_check, "check_kernels", fail_to_compile)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert not any(map(devices.is_triton_enabled, ["cuda", "cuda:0", "cuda:1"]))
    assert caplog.text.count(reason) == 1
    monkeypatch.setenv("TULKUR_TRITON", "1")
    with pytest.raises(tulkur.TulkurError, match=reason):
        devices.is_triton_enabled("cuda")


def test_a_translator_moves_to_the_gpu_when_its_workload_grows(toy_run, fake_gpu):
    expected = tulkur.Translator(toy_run, device="cpu").translate(SOURCES)
    translator = tulkur.Translator(toy_run, threads=1)
    actual = []
    used_devices = []
    for source in SOURCES:
        actual.append(translator.translate(source))
        used_devices.append(translator.engine.workers.device)
    assert (used_devices[0], used_devices[-1]) == ("cpu", "cpu:0")
    assert actual == expected


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"precision": "int8"}])
def test_explicit_cpu_options_never_move(toy_run, fake_gpu, options):
    translator = tulkur.Translator(toy_run, threads=1, **options)
    translator.translate(SOURCES)
    assert translator.engine.workers.device == "cpu"


def test_a_full_gpu_leaves_the_job_on_the_cpu(toy_run, fake_gpu, monkeypatch, caplog):
    def fail_to_allocate(*arguments):
        raise torch.OutOfMemoryError

    expected = tulkur.Translator(toy_run, device="cpu").translate(SOURCES)
    translator = tulkur.Translator(toy_run, threads=1)
    monkeypatch.setattr(reference_session, "move_weights_to_device", fail_to_allocate)
    assert translator.translate(SOURCES) == expected
    assert caplog.text.count("Staying on the CPU") == 1


def test_a_small_job_does_not_import_pytorch(toy_run):
    script = (
        "import sys, tulkur; from tulkur.ops import devices;"
        "devices.NVIDIA_DRIVER_PATHS = sys.argv[1:];"
        "translator = tulkur.Translator(sys.argv[1]); translator.translate('abde');"
        "assert translator.engine.workers.may_use_gpu;"
        "assert translator.precision != 'int8' or 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, toy_run], check=True)
