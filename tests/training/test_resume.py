"""Fault tolerance: a resumed run equals an uninterrupted one, whatever interrupted it."""

import json
import math
import resource
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from factories import make_toy_pairs, write_sides
from safetensors.numpy import load_file

import tulkur
from tulkur import TulkurError
from tulkur.checkpoints.registry import load_model
from tulkur.training.backward import EagerBackend
from tulkur.training.batches import BLOCK_SIZE
from tulkur.training.dataloader import prefetch_batches
from tulkur.training.step import StepRunner

OPTIONS = {
    "updates": 240,
    "batch_tokens": 128,
    "valid_every": 70,
    "dropout": 0.1,
    "threads": 2,
    "subword_dropout": 0.1,
    "average": 2,
    "save_every": "0.05s",
    "metric": "cross-entropy",
}
NETWORK = {"layers": 1, "width": 32, "heads": 2, "feed_forward": 32}


class RunOutputs(NamedTuple):
    best_weights: bytes
    checkpoint_tensors: dict[str, bytes]
    log_records: list[dict]  # without timings


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_sides(tmp_path_factory.mktemp("corpus"), make_toy_pairs(200))


def run_training(corpus, output_directory, **options):
    return tulkur.train(corpus, output_directory, network=NETWORK, **OPTIONS | options)


def train_and_read_outputs(corpus, output_directory, **options):
    run_training(corpus, output_directory, **options)
    return read_outputs(output_directory)


def build_arguments(corpus, output_directory, **options):
    """Return the arguments after `python` that are equivalent to `run_training`."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (OPTIONS | options).items()]
    flags += [f"--network.{name}={value}" for name, value in NETWORK.items()]
    return ["-m", "tulkur", "train", *map(str, corpus), "--out", str(output_directory), *flags]


def read_outputs(directory):
    tensors = load_file(directory / "training/checkpoint.safetensors")
    records = map(json.loads, (directory / "log.jsonl").read_text().splitlines())
    return RunOutputs(
        (directory / "model.safetensors").read_bytes(),
        {name: tensor.tobytes() for name, tensor in tensors.items()},
        [{key: record[key] for key in record if "second" not in key} for record in records],
    )


def wait_for_log_records(directory, record_count, process):
    log_path = directory / "log.jsonl"
    while not log_path.exists() or log_path.read_text().count("\n") < record_count:
        assert process.poll() is None
        time.sleep(0.005)


def test_resuming_after_signals_and_a_full_disk(corpus, tmp_path):
    expected = train_and_read_outputs(corpus, tmp_path / "uninterrupted")
    directory = tmp_path / "interrupted"
    command = [sys.executable, *build_arguments(corpus, directory)]
    for record_count, signal_number, exit_status in (
        (2, signal.SIGKILL, -9),
        (5, signal.SIGINT, 130),
        (8, signal.SIGTERM, 143),
    ):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_for_log_records(directory, record_count, process)
            process.send_signal(signal_number)
            _, stderr = process.communicate()
        assert ("saved" in stderr) == (signal_number != signal.SIGKILL)
        assert process.returncode == exit_status

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    result = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert result.returncode == 2
    assert "File too large" in result.stderr
    assert load_model(directory).metadata["updates"] in (70, 140)
    assert train_and_read_outputs(corpus, directory) == expected


def make_failing_replace(success_count):
    """Return a `Path.replace` that fails after `success_count` calls."""
    replace = Path.replace
    call_indices = count()

    def replace_or_fail(path, target):
        if next(call_indices) >= success_count:
            raise OSError("No space left on device")
        return replace(path, target)

    return replace_or_fail


def test_resuming_after_a_failure_at_each_rename(corpus, tmp_path, monkeypatch):
    options = {"updates": 6, "valid_every": 2, "save_every": "1h"}
    expected = train_and_read_outputs(corpus, tmp_path / "uninterrupted", **options)
    for success_count in range(22):
        directory = tmp_path / str(success_count)
        with monkeypatch.context() as patch, pytest.raises(TulkurError, match="No space"):
            patch.setattr(Path, "replace", make_failing_replace(success_count))
            run_training(corpus, directory, **options)
        assert train_and_read_outputs(corpus, directory, **options) == expected


def test_a_resumed_run_gets_the_remaining_time_budget(corpus, tmp_path, monkeypatch):
    current_time = 1.0
    learning_rates = []
    original_step = StepRunner.run_train_step

    def run_one_second_step(step_runner, batch, learning_rate, prefetch):
        nonlocal current_time
        current_time += 1
        learning_rates.append(learning_rate)
        if len(learning_rates) == 12:
            signal.raise_signal(signal.SIGINT)
        return original_step(step_runner, batch, learning_rate, prefetch)

    monkeypatch.setattr(time, "monotonic", lambda: current_time)
    monkeypatch.setattr(StepRunner, "run_train_step", run_one_second_step)
    options = {"updates": None, "time": "30s", "warmup": 0, "learning_rate": 0.03}
    with pytest.raises(KeyboardInterrupt):
        run_training(corpus, tmp_path, **options)
    current_time += 1000
    assert run_training(corpus, tmp_path, **options).updates == 30
    assert learning_rates == pytest.approx([0.001 * seconds for seconds in range(30, 0, -1)])


def test_prefetching_in_processes_gives_the_same_batches(corpus, tmp_path, monkeypatch):
    options = {"updates": 120, "case_noise": 0.2, "edit_weight": 2}
    expected = train_and_read_outputs(corpus, tmp_path / "in-process", **options)
    start_positions = []
    original_step = StepRunner.run_train_step

    def prefetch_on_two_cores(stream, spec, position, _):
        start_positions.append(position)
        return prefetch_batches(stream, spec, position, 2)

    def run_step_with_interrupt(step_runner, batch, *arguments):
        if batch.update == 100:
            signal.raise_signal(signal.SIGINT)
        return original_step(step_runner, batch, *arguments)

    monkeypatch.setattr("tulkur.training.trainer.prefetch_batches", prefetch_on_two_cores)
    monkeypatch.setattr(StepRunner, "run_train_step", run_step_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_training(corpus, tmp_path / "prefetched", **options)
    assert train_and_read_outputs(corpus, tmp_path / "prefetched", **options) == expected
    assert start_positions[1] > BLOCK_SIZE


def test_a_different_run_is_reported_and_not_overwritten(corpus, tmp_path):
    other_corpus = write_sides(tmp_path, make_toy_pairs(200, seed=1))
    directory = tmp_path / "run"
    original_outputs = train_and_read_outputs(corpus, directory, updates=2)
    notes_path = directory / "notes.txt"
    notes_path.write_text("notes")
    with pytest.raises(TulkurError, match=r"`dropout` was 0\.1 and is now 0\.2"):
        run_training(corpus, directory, updates=2, dropout=0.2)
    with pytest.raises(TulkurError, match="the training data changed"):
        run_training(other_corpus, directory, updates=2)
    with pytest.raises(TulkurError, match="has 200 lines"):
        run_training([other_corpus[0], notes_path], directory, overwrite=True)
    with pytest.raises(TulkurError, match="expected numbers"):  # raised only during encoding
        run_training(other_corpus, directory, overwrite=True, data_weights=[str(notes_path)])
    assert train_and_read_outputs(corpus, directory, updates=2, threads=1) == original_outputs
    new_outputs = train_and_read_outputs(other_corpus, directory, updates=2, overwrite=True)
    assert new_outputs != original_outputs
    assert notes_path.read_text() == "notes"
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(TulkurError, match=r"config\.json exists"):
        run_training(corpus, tmp_path)


def test_a_batch_that_does_not_fit_in_memory_is_split(corpus, tmp_path, monkeypatch):
    options = {"updates": 5, "dropout": 0}
    expected = run_training(corpus, tmp_path / "unlimited", **options).validation
    original_backward = EagerBackend.run_forward_backward

    def run_with_memory_limit(backend, micro_batch, *arguments):
        # Like a real failure, this one can occur after gradients have been accumulated.
        loss = original_backward(backend, micro_batch, *arguments)
        if len(micro_batch.packed.target_lengths) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss

    monkeypatch.setattr(EagerBackend, "run_forward_backward", run_with_memory_limit)
    actual = run_training(corpus, tmp_path / "limited", **options).validation
    assert actual == pytest.approx(expected, abs=2e-3)


def test_non_finite_updates_are_skipped_up_to_a_limit(corpus, tmp_path, monkeypatch):
    original_method = StepRunner.compute_gradients
    non_finite_updates = {3, 4}

    def compute_nan_gradients(step_runner, batch, loss_multiplier):
        if batch.update in non_finite_updates:
            loss_multiplier = math.nan
        return original_method(step_runner, batch, loss_multiplier)

    monkeypatch.setattr(StepRunner, "compute_gradients", compute_nan_gradients)
    run_training(corpus, tmp_path / "recovered", updates=6)
    assert load_file(tmp_path / "recovered/training/checkpoint.safetensors")["steps"] == 4
    non_finite_updates.update(range(5, 100))
    with pytest.raises(TulkurError, match="in a row were not finite"):
        run_training(corpus, tmp_path / "diverged", valid_every=2)
    assert load_model(tmp_path / "diverged").metadata["updates"] == 2


def read_losses(directory):
    return [record["loss"] for record in read_outputs(directory).log_records if "loss" in record]


@pytest.mark.parametrize("launcher", ["devices", "torchrun"])
def test_two_processes_have_the_losses_of_one(corpus, tmp_path, launcher):
    # In bfloat16 each process rounds its part of a gradient, which changes the fourth decimal.
    options = {"updates": 40, "dropout": 0, "threads": 1, "precision": "float32"}
    run_training(corpus, tmp_path / "one", **options)
    arguments = build_arguments(corpus, tmp_path / "two", **options)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = [*arguments, "--devices=2"] if launcher == "devices" else torchrun + arguments
    subprocess.run([sys.executable, *arguments], check=True, timeout=200)
    actual = read_losses(tmp_path / "two")
    assert len(actual) == 2
    assert actual == pytest.approx(read_losses(tmp_path / "one"), abs=1e-4)
