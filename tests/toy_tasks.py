"""Synthetic tasks that a small network learns in seconds, and helpers to train and evaluate it."""

import numpy as np
from factories import LEXICON, SOURCE_WORDS, TARGET_WORDS, make_toy_pairs, write_sides

import tulkur

SMALL_TRANSFORMER = {"layers": 1, "width": 64, "heads": 2, "feed_forward": 128}
SMALL_RNN = {"type": "rnn", "width": 48, "state": 48}
TRAINING_OPTIONS = {
    "updates": 200,
    "batch_tokens": 256,
    "valid_every": 1000,
    "dropout": 0,
    "r_drop": 0,
    "threads": 1,
    "metric": "cross-entropy",
    "learning_rate": 0.02,
    "warmup": 20,
}


def make_translation_pairs(count, seed):
    return make_toy_pairs(count, seed, 4)


def make_two_source_pairs(count, seed):
    """The first target word translates the first source, and the others the second source."""
    first_pairs = make_translation_pairs(count, seed)
    second_pairs = make_translation_pairs(count, seed + 50)
    pairs = []
    for first_pair, (source, target) in zip(first_pairs, second_pairs, strict=True):
        source_word, target_word = (side.split()[0] for side in first_pair)
        pairs.append((f"{source_word}\t{source}", f"{target_word} {target}"))
    return pairs


def make_factored_pairs(count, seed):
    """A factor determines whether its word is translated or copied."""
    generator = np.random.default_rng(seed)
    pairs = []
    for source, _ in make_translation_pairs(count, seed):
        tagged_words = [(word, generator.choice(["same", "new"])) for word in source.split()]
        target_words = (LEXICON[word] if tag == "new" else word for word, tag in tagged_words)
        pairs.append((" ".join(map("|".join, tagged_words)), " ".join(target_words)))
    return pairs


def make_editing_pairs(count, seed):
    """Eight words are replaced, and all others are copied."""
    replacements = dict(zip(SOURCE_WORDS[:8], TARGET_WORDS, strict=False))
    return [
        (source, " ".join(replacements.get(word, word) for word in source.split()))
        for source, _ in make_translation_pairs(count, seed)
    ]


def make_reversed_pairs(count, seed):
    return [
        (source, " ".join(reversed(target.split())))
        for source, target in make_translation_pairs(count, seed)
    ]


def train_on_task(directory, make_pairs, **options):
    """Train a model on pairs from `make_pairs`, and return its directory."""
    corpus = write_sides(directory, make_pairs(2000, 0))
    validation_corpus = write_sides(directory, make_pairs(20, 1), "valid")
    options = TRAINING_OPTIONS | options
    return tulkur.train(corpus, directory / "run", valid=validation_corpus, **options).model


def compute_accuracy(outputs, pairs):
    """Return the fraction of `outputs` that equal the target of their pair."""
    return np.mean([output == target for output, (_, target) in zip(outputs, pairs, strict=True)])


def evaluate_model(model, pairs, **options):
    outputs = tulkur.Translator(model).translate([source for source, _ in pairs], **options)
    return compute_accuracy(outputs, pairs)
