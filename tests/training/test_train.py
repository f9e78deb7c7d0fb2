"""Complete training runs: validation, precision, the command line and fine-tuning."""

import json

import numpy as np
import pytest
from factories import make_random_model, make_toy_pairs, read_log_records, write_sides
from safetensors.numpy import load_file

import tulkur
from tulkur import TulkurError
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model

SHORT_RUN = {"updates": 6, "batch_tokens": 128, "metric": "cross-entropy", "threads": 1}
SMALL_NETWORK = {"layers": 1, "width": 32, "heads": 2, "feed_forward": 32}


@pytest.fixture
def corpus(tmp_path):
    return write_sides(tmp_path, make_toy_pairs(200))


def train_small_model(corpus, output_directory, **options):
    return tulkur.train(corpus, output_directory, network=SMALL_NETWORK, **SHORT_RUN | options)


def read_manifest(run_directory):
    return json.loads((run_directory / "training/run.json").read_text())


def read_cross_entropies(run_directory):
    return [record["cross-entropy"] for record in read_log_records(run_directory, "valid")]


def test_the_held_out_split_includes_all_duplicates(tmp_path):
    train_small_model(write_sides(tmp_path, make_toy_pairs(100) * 3), tmp_path / "run")
    (counts,) = read_manifest(tmp_path / "run")["corpora"]
    held_out = (tmp_path / "run/training/valid.jsonl").read_text().splitlines()
    assert (len(held_out), counts["held out"], counts["pairs"]) == (5, 15, 285)


def test_gradient_accumulation_equals_a_single_pass(corpus, tmp_path):
    losses = []
    for token_limit in (1000, 20):
        directory = tmp_path / str(token_limit)
        train_small_model(
            corpus, directory, dropout=0, micro_batch_tokens=token_limit, precision="float32"
        )
        losses.append(read_log_records(directory, "train")[-1]["loss"])
    single_pass_loss, accumulated_loss = losses
    assert accumulated_loss == pytest.approx(single_pass_loss, abs=1e-4)


def test_a_custom_metric_selects_the_best_model_and_stops_early(corpus, tmp_path):
    scores = iter([1.0, 3.0, 2.0, 2.5, 9.0])
    options = {"updates": 50, "valid_every": 2, "patience": 2, "metric": lambda *_: next(scores)}
    result = train_small_model(corpus, tmp_path / "run", **options)
    assert result.updates == 8
    assert load_model(result.model).metadata["updates"] == 4


def test_the_checkpoint_average_is_validated_last(corpus, tmp_path):
    scores = iter(range(10))
    options = {"valid_every": 2, "average": 2, "metric": lambda *_: next(scores)}
    model = load_model(train_small_model(corpus, tmp_path / "run", **options).model)
    snapshots = [load_file(path)["smoothed"] for path in tmp_path.glob("run/training/snapshot-*")]
    weights = np.concatenate([weight.ravel() for weight in model.weights.values()])
    assert len(snapshots) == 2
    np.testing.assert_allclose(np.sort(weights), np.sort(np.mean(snapshots, axis=0)), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bfloat16"},
        {"precision": "float16"},
        {"optimizer": "adam"},
        {"r_drop": 1, "dropout": 0.1},
    ],
)
def test_validation_loss_decreases(corpus, tmp_path, options):
    train_small_model(corpus, tmp_path / "run", updates=40, valid_every=10, **options)
    cross_entropies = read_cross_entropies(tmp_path / "run")
    assert cross_entropies[-1] < cross_entropies[0] - 0.3


def test_the_command_accepts_a_config_several_corpora_and_a_time_budget(
    corpus, tmp_path, tulkur_command
):
    tsv_path = tmp_path / "additional.tsv"
    rows = [f"{source}\t{target}\n" for source, target in make_toy_pairs(50, seed=1)]
    tsv_path.write_text("".join(rows))
    config_path = tmp_path / "config.toml"
    config_path.write_text("batch-tokens = 64\nseed = 3\n[network]\nwidth = 32\n")
    result = tulkur_command(
        *("train", *corpus, "--corpus", *corpus, "--corpus", tsv_path, "--seed", 4),
        *("--mix", 1, 1, 2, "--config", config_path, "--out", tmp_path / "run"),
        *("--network.layers", 1, "--time", "8s", "--metric", "cross-entropy", "--tensorboard"),
    )
    assert result.returncode == 0
    assert "batch-tokens 64" in result.stderr
    manifest = read_manifest(tmp_path / "run")
    assert len(manifest["corpora"]) == 3
    assert manifest["fingerprint"]["options"]["seed"] == 4
    assert (manifest["network"]["width"], manifest["network"]["decoder_layers"]) == (32, 1)
    assert list(tmp_path.glob("run/training/tensorboard/events*"))


def test_a_misspelled_config_key_gets_a_suggestion(corpus, tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text("dropuot = 0.1\n")
    with pytest.raises(TulkurError, match="no option dropuot; did you mean dropout"):
        tulkur.train(corpus, tmp_path / "run", config=config_path)


@pytest.mark.parametrize("variant", ["marian", "t5", "odd sizes"])
def test_fine_tuning_changes_exactly_the_unfrozen_weights(corpus, tmp_path, variant):
    pretrained_model = make_random_model(variant)
    save_model(pretrained_model, tmp_path / "pretrained")
    options = SHORT_RUN | {"init": tmp_path / "pretrained", "freeze": ["encoder", "embeddings"]}
    tulkur.train(corpus, tmp_path / "run", source_prefix="go: ", **options)
    tuned_model = load_model(tmp_path / "run")
    changed_names = {
        name
        for name, weight in pretrained_model.weights.items()
        if not np.array_equal(weight, tuned_model.weights[name])
    }
    trainable_names = {
        name
        for name in pretrained_model.weights
        if not name.startswith("encoder") and name not in pretrained_model.config.tables
    }
    assert changed_names == trainable_names
    assert tuned_model.source_prefix == "go: "
    initial_loss, final_loss = read_cross_entropies(tmp_path / "run")
    assert final_loss < initial_loss


def test_the_prior_penalty_limits_the_distance_from_the_initial_weights(corpus, tmp_path):
    pretrained_model = make_random_model()
    save_model(pretrained_model, tmp_path / "pretrained")

    def measure_squared_distance(penalty):
        options = {"updates": 30, "init": tmp_path / "pretrained", "prior_penalty": penalty}
        result = tulkur.train(corpus, tmp_path / str(penalty), **SHORT_RUN | options)
        return sum(
            np.square(weight - pretrained_model.weights[name]).sum()
            for name, weight in load_model(result.model).weights.items()
        )

    assert measure_squared_distance(100) < measure_squared_distance(0) / 10


def test_the_optimizer_state_can_be_continued(corpus, tmp_path, toy_run):
    tulkur.train(corpus, tmp_path / "run", init=toy_run, optimizer_state="continue", **SHORT_RUN)
    assert load_file(tmp_path / "run/training/checkpoint.safetensors")["steps"] == 400 + 6


def test_continuing_the_optimizer_requires_a_checkpoint(corpus, tmp_path):
    save_model(make_random_model(), tmp_path / "model")
    with pytest.raises(TulkurError, match="needs a Tulkur run"):
        tulkur.train(corpus, tmp_path / "run", init=tmp_path / "model", optimizer_state="continue")
