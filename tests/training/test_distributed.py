"""The number of training processes, from `devices` and a launcher's environment variables."""

import pytest
import torch
from factories import make_toy_pairs, write_sides

import tulkur
from tulkur.training import distributed
from tulkur.training.distributed import DistributedContext
from tulkur.training.settings import DistributedSettings


def create_context(**options):
    return DistributedContext.from_settings(DistributedSettings(**options))


@pytest.mark.parametrize(
    ("environment", "expected_rank", "expected_size"),
    [
        ({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}, 0, 4),
        ({"RANK": "3"}, 0, 4),
        ({"WORLD_SIZE": "8"}, 0, 4),
        ({"RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, 5, 8),
    ],
)
def test_only_a_launcher_of_several_ranks_overrides_devices(
    environment, expected_rank, expected_size, monkeypatch
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    context = create_context(devices=4, device="cpu")
    assert (context.rank, context.world_size) == (expected_rank, expected_size)


def test_processes_start_under_a_world_size_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    world_sizes = set()

    def record_world_size(translations, references):
        world_sizes.add(torch.distributed.get_world_size())
        return 0.0

    corpus = write_sides(tmp_path, make_toy_pairs(60))
    network = {"layers": 1, "width": 16, "heads": 1, "feed_forward": 16}
    options = {"updates": 1, "threads": 1, "network": network, "metric": record_world_size}
    tulkur.train(corpus, tmp_path / "run", devices=2, device="cpu", **options)
    assert world_sizes == {2}


def test_auto_uses_the_cpu_when_there_are_too_few_gpus(monkeypatch):
    monkeypatch.setattr(distributed, "choose_device", lambda name: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert create_context(precision="float32").device == torch.device("cuda:0")
    assert create_context(devices=2).device == torch.device("cpu")
    with pytest.raises(tulkur.TulkurError, match="2 processes need a GPU each"):
        create_context(devices=2, device="cuda")
