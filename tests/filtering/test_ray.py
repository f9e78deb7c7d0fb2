"""`filter` and `prune` on a real Ray cluster, which is bound to loopback."""

import os
import signal

import pytest
from factories import LEXICON, make_toy_pairs, read_scores, write_sides

from tulkur import filter_corpus, prune_corpus
from tulkur.filtering.noise import cascade


@pytest.fixture(scope="module")
def ray_address(tmp_path_factory):
    home_directory = tmp_path_factory.mktemp("home")
    # Without this file, Ray queries cloud metadata services, even with usage statistics disabled.
    (home_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home_directory))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, it means loopback
        ray = pytest.importorskip("ray", reason="needs the ray extra")
        context = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**28)
        try:
            assert context.address_info["node_ip_address"] == "127.0.0.1"
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()


def test_a_run_that_loses_a_worker_equals_a_local_run(ray_address, toy_run, tmp_path, monkeypatch):
    monkeypatch.setattr(cascade, "CHUNK_SIZE", 250)
    corpus = write_sides(tmp_path, make_toy_pairs(900))
    marker_path = tmp_path / "killed"
    driver_pid = os.getpid()

    def kill_first_worker(pairs):
        if os.getpid() != driver_pid and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [0.9] * len(pairs)

    options = {"skip": ["language"], "scorers": [kill_first_worker]}
    options |= {"forward_model": toy_run, "backward_model": toy_run}
    local_result = filter_corpus(corpus, tmp_path / "local", **options)
    remote_result = filter_corpus(corpus, tmp_path / "remote", ray=ray_address, **options)
    assert marker_path.exists()
    assert read_scores(remote_result.output_directory) == read_scores(local_result.output_directory)


def test_prune_from_the_command_line(ray_address, tmp_path, tulkur_command):
    corpus = write_sides(tmp_path, make_toy_pairs(300))
    (tmp_path / "words.tsv").write_text("\t".join(next(iter(LEXICON.items()))))
    arguments = ["--out", "remote", "--dictionary", "words.tsv", "--ray", ray_address]
    process = tulkur_command("prune", *corpus, *arguments, cwd=tmp_path)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
    local_result = prune_corpus(corpus, tmp_path / "local", dictionary=tmp_path / "words.tsv")
    assert read_scores(tmp_path / "remote") == read_scores(local_result.output_directory)
