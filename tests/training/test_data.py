"""Shards, sampling and augmentation."""

from collections import Counter

import numpy as np
import pytest
from factories import make_random_model, make_toy_pairs, write_sides

from tulkur import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.training.augmentation import Augmenter
from tulkur.training.batches import BatchStream, pack_examples, permute_indices
from tulkur.training.dataset import Shard, write_shard
from tulkur.training.hyperparameters import Hardware, resolve_hyperparameters
from tulkur.training.settings import AugmentationSettings, TrainingSettings


def create_shard(directory, pairs, name="a", weights_path=None):
    """Return the shard of `pairs`, and the counts of written and skipped pairs."""
    corpus = Corpus(write_sides(directory, pairs, name))
    stem = directory / f"{name}-shard"
    counts = write_shard(corpus, weights_path, make_random_model(), 30, (), stem)
    return Shard(stem), counts


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000])
def test_each_key_selects_an_independent_permutation(size):
    permutations = [
        permute_indices(np.arange(size), size, np.full(size, key, np.uint64)) for key in (1, 2)
    ]
    assert all(sorted(permutation) == list(range(size)) for permutation in permutations)
    assert size < 64 or abs(np.corrcoef(*permutations)[0, 1]) < 0.4


def test_shards_are_mixed_by_weight_and_sampled_uniformly(tmp_path):
    small_shard, _ = create_shard(tmp_path, make_toy_pairs(50, seed=50), "small")
    large_shard, _ = create_shard(tmp_path, make_toy_pairs(700, seed=700), "large")
    stream = BatchStream([small_shard, large_shard], [3, 1], lambda example, _: example, 20_000, 1)
    examples, _ = stream.read_batch(0)
    sample_counts = Counter(example.source.tobytes() for example in examples)
    small_shard_counts = [sample_counts[example.source.tobytes()] for example in small_shard]
    assert sum(small_shard_counts) / len(examples) == pytest.approx(0.75, abs=0.01)
    assert max(small_shard_counts) - min(small_shard_counts) <= 1


def test_skipped_pairs_are_counted(tmp_path):
    pairs = [*make_toy_pairs(3), ("", "x"), ("x", " "), ("x " * 50, "y")]
    shard, counts = create_shard(tmp_path, pairs)
    assert (len(shard), counts["pairs"], counts["empty"], counts["too long"]) == (3, 3, 2, 1)


def test_data_weights_are_assigned_to_tokens(tmp_path):
    weights_path = tmp_path / "weights"
    weights_path.write_text("0.5\n2 0\n\n")
    model = make_random_model()
    ((_, target),) = make_toy_pairs(1)
    word = target.split()[0]
    pairs = [("a", word), ("a", f"zq {word}"), ("a", word)]
    shard, _ = create_shard(tmp_path, pairs, weights_path=str(weights_path))
    subword_count = len(model.target.encode("zq"))
    expected = [0.5, 0.5] + [2] * subword_count + [0, 1] + [1, 1]
    assert pack_examples(list(shard), model.config).weights.tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("1\n", "ends after 1"), ("1\n1 2 3\n", "line 2"), ("1\n-1\n", "line 2")],
)
def test_invalid_data_weights_are_rejected(tmp_path, text, message):
    weights_path = tmp_path / "weights"
    weights_path.write_text(text)
    with pytest.raises(TulkurError, match=message):
        create_shard(tmp_path, [("a", "b")] * 2, weights_path=str(weights_path))


def augment_sources(shard, model, option_name):
    """Return the source ids of `shard` with only one augmentation enabled."""
    options = dict.fromkeys(AugmentationSettings.model_fields, 0) | {option_name: 0.99}
    settings = TrainingSettings(updates=100, **options)
    hyperparameters = resolve_hyperparameters(settings, Hardware(0, 2), model.config, 10_000)
    augmenter = Augmenter(model, hyperparameters, 200)
    return [augmenter(example, index).source.tolist() for index, example in enumerate(shard)]


@pytest.mark.parametrize("option_name", AugmentationSettings.model_fields)
def test_augmentation_is_deterministic(tmp_path, option_name):
    shard, _ = create_shard(tmp_path, make_toy_pairs(20))
    model = make_random_model()
    augmented_sources = augment_sources(shard, model, option_name)
    assert augmented_sources == augment_sources(shard, model, option_name)
    assert augmented_sources != [example.source.tolist() for example in shard]


def test_subword_dropout_preserves_the_text(tmp_path):
    shard, _ = create_shard(tmp_path, make_toy_pairs(20))
    model = make_random_model()
    actual = [model.source.decode(ids) for ids in augment_sources(shard, model, "subword_dropout")]
    assert actual == [model.source.decode(example.source.tolist()) for example in shard]
