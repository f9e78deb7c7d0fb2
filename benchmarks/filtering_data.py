"""Corpora with synthetic noise, and the human-labeled sets, for the filtering benchmarks."""

import csv
import random
from pathlib import Path

import numpy as np
from common import read_data_lines, write_lines

CLEAN = "clean"
GOOD = 1
BAD = 0
IGNORED = -1
HELD_OUT_NOISE_TYPES = ("words joined", "words dropped")  # nothing was built or tuned for these


def read_pairs(source_name, target_name):
    return list(zip(read_data_lines(source_name), read_data_lines(target_name), strict=True))


def read_europarl(split="train"):
    return read_pairs(f"europarl-en-fr/{split}.en", f"europarl-en-fr/{split}.fr")


def create_standard_corruptions(pairs, generator):
    """Return the noise types of OpusFilter's figures. Each maps a pair's index to a new target."""
    sources, targets = zip(*pairs, strict=True)
    other_language_lines = [
        line for code in ("deu", "spa", "ita") for line in read_data_lines(f"ntrex/ntrex.{code}")
    ]

    def truncate_target(index):
        words = targets[index].split()
        return " ".join(words[: max(1, int(len(words) * generator.uniform(0.3, 0.7)))])

    def shuffle_target(index):
        words = targets[index].split()
        return " ".join(generator.sample(words, len(words)))

    return {
        "misaligned": lambda _: generator.choice(targets),
        "neighbour": lambda index: targets[(index + 1) % len(targets)],
        "language": lambda _: generator.choice(other_language_lines),
        "copy": lambda index: sources[index],
        "cut": truncate_target,
        "shuffled": shuffle_target,
    }


def create_unseen_corruptions(pairs, generator):
    """Return noise types that the first release's calibration did not generate.

    Rules or negatives now cover all of them but `HELD_OUT_NOISE_TYPES`.
    """
    sources = [source.split() for source, _ in pairs]
    targets = [target.split() for _, target in pairs]

    def repeat_phrase(index):
        words = targets[index]
        start = generator.randrange(len(words))
        return " ".join(words[:start] + words[start : start + 3] * 5 + words[start + 3 :])

    def swap_halves(index):
        words = targets[index]
        middle = len(words) // 2
        return " ".join(words[middle:] + words[:middle])

    def join_words(index):
        return "".join(f"{word} " if generator.random() < 0.4 else word for word in targets[index])

    def copy_second_half(index):
        source = sources[index]
        target = targets[index]
        return " ".join(target[: len(target) // 2] + source[len(source) // 2 :])

    def replace_words(index):
        return " ".join(
            generator.choice(generator.choice(targets)) if generator.random() < 0.4 else word
            for word in targets[index]
        )

    def drop_words(index):
        return " ".join(word for word in targets[index] if generator.random() < 0.6) or "-"

    return {
        "looped": repeat_phrase,
        "halves swapped": swap_halves,
        "words joined": join_words,
        "half untranslated": copy_second_half,
        "stray words": replace_words,
        "words dropped": drop_words,
    }


def make_noisy_europarl(create_corruptions=create_standard_corruptions, pair_count=20_000):
    """Corrupt half of the targets, equally by type. Returns the pairs and their noise types."""
    pairs = read_europarl()[:pair_count]
    generator = random.Random(1)
    corruptions = list(create_corruptions(pairs, generator).items())
    noisy_pairs = list(pairs)
    noise_types = [CLEAN] * len(pairs)
    for order, index in enumerate(generator.sample(range(len(pairs)), len(pairs) // 2)):
        noise_type, corrupt_target = corruptions[order % len(corruptions)]
        source, target = pairs[index]
        corrupted_target = corrupt_target(index)
        if corrupted_target != target:
            noisy_pairs[index] = (source, corrupted_target)
            noise_types[index] = noise_type
    return noisy_pairs, np.array(noise_types)


def read_refresd():
    """Return the pairs, and their labels: `GOOD` or `BAD`."""
    pairs = []
    labels = []
    for line in read_data_lines("refresd/refresd.tsv")[1:]:
        label, _, source, target, *_ = line.split("\t")
        pairs.append((source, target))
        labels.append(GOOD if label == "equivalent" else BAD)
    return pairs, np.array(labels)


def read_paracrawl(name="v3.en-fr"):
    """Return the pairs, and their labels: `GOOD`, `BAD` or `IGNORED`."""
    label_column = 7 if name.startswith("v3") else 5
    pairs = []
    labels = []
    for line in read_data_lines(f"paracrawl-human/{name}.tsv"):
        fields = line.split("\t")
        _, _, source, target, *_ = fields
        pairs.append((source, target))
        labels.append({"V": GOOD, "A": BAD, "L": BAD}.get(fields[label_column], IGNORED))
    return pairs, np.array(labels)


def read_bicleaner_scores(name):
    column = 6 if name.startswith("v3") else 4
    lines = read_data_lines(f"paracrawl-human/{name}.tsv")
    return np.array([float(line.split("\t")[column]) for line in lines])


def read_semdiverge(name):
    """Return the pairs, and their labels: `GOOD` or `BAD`."""
    rows = [line.split("\t") for line in read_data_lines(f"semdiverge/{name}.tsv")]
    pairs = [(source, target) for source, target, *_ in rows]
    return pairs, np.array([GOOD if label == "1" else BAD for _, _, label, _ in rows])


def compute_calibration_error(scores, labels):
    """Return the expected calibration error, over ten bins of equal width."""
    bins = np.minimum(scores * 10, 9).astype(int)
    return float(np.abs(np.bincount(bins, scores - labels)).sum() / len(scores))


def compute_auc(scores, labels):
    """Return the area under the ROC curve. Ties count as half."""
    good_scores = scores[labels == GOOD]
    bad_scores = np.sort(scores[labels == BAD])
    lower_counts = bad_scores.searchsorted(good_scores, "left")
    lower_or_equal_counts = bad_scores.searchsorted(good_scores, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / 2 / len(bad_scores))


def compute_f1(is_rejected, noise_types):
    """Return the F1 of rejecting the noisy pairs."""
    is_noisy = noise_types != CLEAN
    true_positive_count = np.count_nonzero(is_rejected & is_noisy)
    return float(
        2 * true_positive_count / (np.count_nonzero(is_rejected) + np.count_nonzero(is_noisy))
    )


def write_corpus(stem, pairs):
    """Write `pairs` to `stem`.0 and `stem`.1, and return those paths."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    return [write_lines(Path(f"{stem}.{side}"), (pair[side] for pair in pairs)) for side in (0, 1)]


def read_score_columns(output_directory):
    """Return the numeric columns of the scores.tsv of `filter` or `prune`."""
    with (output_directory / "scores.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    names = [name for name in rows[0] if name != "reason"]
    return {name: np.array([float(row[name]) for row in rows]) for name in names}
