"""`filter --encoder` and `estimate` against human labels, and against their peers.

$ENCODER names the encoder, and $WORK the directory for the runs. The figures are for the even lines
of each set, since the odd ones were used in development. `speed` filters $PAIRS pairs, and runs its
peer with the interpreter $PEER_PYTHON, which must have sentence-transformers.
"""

import os
import random
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import TULKUR, get_data_path, measure_command, print_result, read_data_lines, run_tasks
from filtering import EVEN_LINES, run_filter, write_clean_corpus
from filtering_data import (
    BAD,
    GOOD,
    IGNORED,
    compute_auc,
    compute_calibration_error,
    read_bicleaner_scores,
    read_paracrawl,
    read_refresd,
    read_score_columns,
    read_semdiverge,
    write_corpus,
)

import tulkur
from tulkur.filtering.noise.surface import normalize_text
from tulkur.text.words import split_words

ENCODER = os.environ.get("ENCODER", "sentence-transformers/LaBSE")
PARACRAWL_SETS = [
    f"{release}.en-{language}"
    for language in ("de", "fr", "is", "es")
    for release in ("v3", "v6", "v6b", "v7")
    if (release, language) != ("v3", "is")
]
PEER_SCRIPT = """
import sys
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(sys.argv[1], device="cpu")
sides = [open(path, encoding="utf-8").read().split("\\n")[:-1] for path in sys.argv[2:]]
source, target = (model.encode(lines, normalize_embeddings=True) for lines in sides)
print((source * target).sum(axis=1))
"""


@cache
def load_encoder():
    return tulkur.Encoder(ENCODER)


def compute_cosines(pairs):
    """Return the cosines of the sentence vectors, of text that is normalized as in the filter."""
    texts = [split_words(normalize_text(text)) for pair in pairs for text in pair]
    encoded_texts = load_encoder().encode_words(texts, need_sentence_vectors=True)
    vectors = np.array([text.sentence_vector for text in encoded_texts])
    return (vectors[::2] * vectors[1::2]).sum(axis=1)


def score_even_lines(name, pairs, **options):
    """Return each system's scores for the even lines. The filter reads all lines."""
    return {
        "encoder": run_filter(name, pairs, encoder=ENCODER, **options)["score"][EVEN_LINES],
        "fast": run_filter(name, pairs, **options)["score"][EVEN_LINES],
        "cosine": compute_cosines(pairs[EVEN_LINES]),
    }


def report_aucs(name, system_scores, labels):
    aucs = {system: compute_auc(scores, labels) for system, scores in system_scores.items()}
    print_result(name, bad_pairs=np.count_nonzero(labels == BAD), **aucs)


# A task's function name is its name on the command line.


def paracrawl():
    """V against A and L. Each file is filtered alone, with no clean text."""
    results = []
    for name in PARACRAWL_SETS:
        pairs, labels = read_paracrawl(name)
        system_scores = score_even_lines(name.replace("v6b", "v6"), pairs)  # v6b judges v6 again
        system_scores["bicleaner"] = read_bicleaner_scores(name)[EVEN_LINES]
        report_aucs(name, system_scores, labels[EVEN_LINES])
        results.append((system_scores, labels[EVEN_LINES]))
    labels = np.concatenate([set_labels for _, set_labels in results])
    for system in ("encoder", "fast"):
        scores = np.concatenate([system_scores[system] for system_scores, _ in results])
        is_rated = (labels != IGNORED) & (scores > 0)  # 0 is a check's verdict, not a probability
        print_result(
            f"calibration, {system}",
            error=compute_calibration_error(scores[is_rated], labels[is_rated]),
            brier=float(np.mean((scores - labels)[is_rated] ** 2)),
            good_kept=float(np.mean(scores[labels == GOOD] >= 0.4)),
            bad_kept=float(np.mean(scores[labels == BAD] >= 0.4)),
        )


def divergence():
    """REFreSD, with and without Europarl as clean text, and SemDiverge's 150 pairs each."""
    pairs, labels = read_refresd()
    report_aucs("refresd", score_even_lines("refresd-alone", pairs), labels[EVEN_LINES])
    system_scores = score_even_lines("refresd-clean", pairs, clean=write_clean_corpus())
    report_aucs("refresd, with clean text", system_scores, labels[EVEN_LINES])
    for name in ("commoncrawl", "opensubs"):
        pairs, labels = read_semdiverge(name)
        report_aucs(name, score_even_lines(name, pairs), labels[EVEN_LINES])


def estimate():
    """Pearson correlation with the z-scores of MLQE-PE."""
    correlations = []
    for name in ("en-de", "ro-en", "ru-en", "et-en"):
        header, *rows = (line.split("\t") for line in read_data_lines(f"mlqe-pe/dev.{name}.tsv"))
        columns = dict(zip(header, zip(*rows[EVEN_LINES], strict=True), strict=True))
        pairs = list(zip(columns["original"], columns["translation"], strict=True))
        system_scores = {
            "estimate": list(tulkur.estimate_quality(pairs, load_encoder())),
            "model_scores": np.array(columns["model_scores"], float),
            "cosine": compute_cosines(pairs),
        }
        judgments = np.array(columns["z_mean"], float)
        correlations.append([np.corrcoef(x, judgments)[0, 1] for x in system_scores.values()])
        print_result(name, **dict(zip(system_scores, correlations[-1], strict=True)))
    print_result("mean", **dict(zip(system_scores, np.mean(correlations, axis=0), strict=True)))


def speed():
    """Whole commands on ParaCrawl's en-de pairs, with 3,000 pairs of news as clean text."""
    names = [f"{release}.en-de" for release in ("v3", "v6", "v7")]
    pairs = [pair for name in names for pair in read_paracrawl(name)[0]]
    pairs = random.Random(0).sample(pairs, min(len(pairs), int(os.environ.get("PAIRS", "2000"))))
    with TemporaryDirectory() as directory:
        corpus = write_corpus(Path(directory, "corpus"), pairs)
        output_directory = Path(directory, "out")
        options = ["--out", output_directory, "--overwrite", "--fast", "--encoder", ENCODER]
        warmup_corpus = write_corpus(Path(directory, "warmup"), pairs[:20])
        measure_command([*TULKUR, "filter", *warmup_corpus, *options])  # fills the caches
        options += ["--clean", *(get_data_path(f"newstest/newstest2014.{x}") for x in ("en", "de"))]
        seconds, _ = measure_command([*TULKUR, "filter", *corpus, *options])
        is_encoded = ~np.isnan(read_score_columns(output_directory)["similarity"])
        peer_python = os.environ.get("PEER_PYTHON", sys.executable)
        peer_seconds, _ = measure_command([peer_python, "-c", PEER_SCRIPT, ENCODER, *corpus])
    print_result(
        f"{len(pairs):,} pairs",
        encoded=float(is_encoded.mean()),
        seconds=seconds,
        sentence_transformers=peer_seconds,
        ratio=peer_seconds / seconds,
    )


if __name__ == "__main__":
    run_tasks(__doc__, paracrawl, divergence, estimate, speed)
