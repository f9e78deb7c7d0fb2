"""Training benchmarks: speed and quality against Marian, fine-tuning, kills and memory.

Runs are kept in $WORK, so repeating a task only rescores them. $THREADS applies to both toolkits.
"""

import json
import os
import random
import re
import subprocess
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import marian
import sacrebleu
from common import (
    TULKUR,
    WORK,
    call_with_timing,
    get_corpus_paths,
    measure_command,
    print_result,
    run_tasks,
    write_distinct_pairs,
)
from sacremoses import MosesPunctNormalizer, MosesTokenizer

import tulkur
from tulkur.settings import count_available_cores
from tulkur.utils.lines import read_lines

THREADS = int(os.environ.get("THREADS") or count_available_cores())
RECIPE_DIRECTORY = Path(__file__).resolve().parents[1] / "recipes"


def build_command(corpus_name, output_directory, flags):
    corpus_arguments = [
        *get_corpus_paths(corpus_name, "train"),
        "--valid",
        *get_corpus_paths(corpus_name, "valid"),
    ]
    options = ["--out", output_directory, "--threads", str(THREADS), *flags.split()]
    return [*TULKUR, "train", *corpus_arguments, *options]


def run_training(corpus_name, run_name, flags):
    """Train or resume the run `run_name`, and return its directory."""
    subprocess.run(build_command(corpus_name, WORK / run_name, flags), check=True)
    return WORK / run_name


def read_log_records(run_directory):
    return [json.loads(line) for line in read_lines(run_directory / "log.jsonl")]


def read_split(corpus_name, split):
    """Return the sources and the references of one split."""
    return [list(read_lines(path)) for path in get_corpus_paths(corpus_name, split)]


def compute_bleu(translations, references):
    return tulkur.evaluate("bleu", translations, [references]).score


def compute_tokenized_bleu(translations, references):
    """Score lowercased text, tokenized like the Multi30k release that published results use."""
    normalizer = MosesPunctNormalizer("de")
    tokenizer = MosesTokenizer("de")

    def tokenize_lines(lines):
        normalized_lines = (normalizer.normalize(line.lower()) for line in lines)
        return [tokenizer.tokenize(line, return_str=True) for line in normalized_lines]

    return sacrebleu.corpus_bleu(
        tokenize_lines(translations), [tokenize_lines(references)], tokenize="none", force=True
    )


def run_marian_on_multi30k(flags):
    """Train Marian in a temporary directory, and return its log."""
    with TemporaryDirectory() as directory:
        return marian.train(get_corpus_paths("multi30k", "train"), Path(directory), THREADS, flags)


def score_multi30k(run_name, flags):
    sources, references = read_split("multi30k", "test")
    translator = tulkur.Translator(run_training("multi30k", run_name, flags), beam=5)
    translations = translator.translate(sources)
    cased_bleu = compute_bleu(translations, references)
    tokenized_bleu = compute_tokenized_bleu(translations, references)
    print_result(
        run_name, cased=cased_bleu, tokenized=tokenized_bleu.score, length=tokenized_bleu.ref_len
    )


def compare_with_marian(corpus_name, marian_flags):
    """Train both toolkits for 20 minutes. Tulkur decodes both models, so only training differs."""
    sources, references = read_split(corpus_name, "test")
    tulkur_directory = run_training(corpus_name, corpus_name, "--time 20m")
    marian_directory = WORK / f"marian-{corpus_name}"
    if not (marian_directory / "model.npz").exists():
        training_files = get_corpus_paths(corpus_name, "train")
        marian.train(training_files, marian_directory, THREADS, marian_flags, seconds=1200)
    tulkur_bleu, marian_bleu = (
        compute_bleu(tulkur.Translator(directory).translate(sources), references)
        for directory in (tulkur_directory, marian_directory)
    )
    print_result(corpus_name, bleu=tulkur_bleu, marian=marian_bleu)


def compare_speed(preset, marian_flags, update_count, precisions):
    """Print Marian's best logged speed, and Tulkur's median speed in each of `precisions`."""
    log_interval = max(2, update_count // 5)
    marian_log = run_marian_on_multi30k(
        f"{marian_flags} --after-batches {update_count} --disp-freq {log_interval}"
    )
    marian_speed = max(map(float, re.findall(r"([\d.]+) words/s", marian_log)))
    for precision in precisions:
        flags = (
            f"--preset {preset} --vocabulary-size 8000 --dropout 0.2 --batch-tokens 2048 "
            f"--updates {update_count + 20} --r-drop 0 --precision {precision} "
            "--network.activation swish --network.gated false --metric cross-entropy"
        )
        run_name = f"speed-{preset}-{precision}-{update_count}"
        records = read_log_records(run_training("multi30k", run_name, flags))
        speeds = [record["tokens_per_second"] for record in records if "loss" in record]
        tulkur_speed = median(speeds[1:])  # the first record includes the warmup
        ratio = tulkur_speed / marian_speed
        print_result(
            f"{preset}, {precision}", tulkur=tulkur_speed, marian=marian_speed, ratio=ratio
        )


# The names of the functions below are the task names on the command line.


def speed():
    """Target tokens per second with the same architecture, vocabulary size, dropout and batch."""
    compare_speed("tiny", "", 100, ("auto", "float32"))
    compare_speed("base", marian.BASE, 6, ("auto", "float32"))


def float32():
    """The part of `speed` for the tiny preset in float32."""
    compare_speed("tiny", "", 60, ("float32",))


def race():
    """Total time to 36.1 validation BLEU, which takes Marian 4,000 updates."""
    sources, references = read_split("multi30k", "valid")
    seconds, run_directory = call_with_timing(run_training, "multi30k", "race", "--time 2m")
    bleu = compute_bleu(tulkur.Translator(run_directory).translate(sources), references)
    marian_log = run_marian_on_multi30k("--after-batches 100 --disp-freq 50")
    marian_seconds = 4000 / 50 * min(map(float, re.findall(r"Time ([\d.]+)s", marian_log)))
    ratio = marian_seconds / seconds
    print_result(
        "race", bleu=bleu, seconds=seconds, marian_extrapolated=marian_seconds, ratio=ratio
    )


def multi30k():
    """Test BLEU after 30 minutes with the default options."""
    score_multi30k("multi30k", "--time 30m")


def recipe():
    """Test BLEU with recipes/multi30k.toml."""
    score_multi30k("recipe", f"--config {RECIPE_DIRECTORY / 'multi30k.toml'}")


def tatoeba():
    """Test BLEU against Marian on short sentences."""
    compare_with_marian("tatoeba", marian.SHORT_RUN)


def europarl():
    """Test BLEU against pre-norm Marian. With post-norm, it needs over 20 minutes to translate."""
    compare_with_marian("europarl", f"{marian.SHORT_RUN} {marian.PRE_NORM}")


def kills():
    """Kill a run at random times, and compare its final weights with an uninterrupted run's."""
    flags = "--updates 400 --batch-tokens 512 --save-every 0.3s --metric cross-entropy"
    uninterrupted_directory = run_training("multi30k", "uninterrupted", flags)
    startup_seconds = read_log_records(uninterrupted_directory)[0]["seconds"]
    kill_count = 0
    for _ in range(20):
        with subprocess.Popen(build_command("multi30k", WORK / "killed", flags)) as process:
            time.sleep(random.uniform(0, startup_seconds + 1))
            if process.poll() is None:
                kill_count += 1
            process.kill()
    expected = (uninterrupted_directory / "model.safetensors").read_bytes()
    actual = (run_training("multi30k", "killed", flags) / "model.safetensors").read_bytes()
    print_result("kills", kills=kill_count, equal=actual == expected)


def memory():
    """Peak memory for corpora that differ tenfold in size."""
    flags = "--updates 100 --preset tiny --vocabulary-size 8000 --metric cross-entropy"
    baseline_megabytes = None
    for pair_count in (500_000, 5_000_000):
        with TemporaryDirectory() as directory:
            files = write_distinct_pairs("tatoeba", pair_count, Path(directory))
            command = [*TULKUR, "train", *files, "--out", Path(directory, "out"), *flags.split()]
            seconds, megabytes = measure_command(command)
        baseline_megabytes = baseline_megabytes or megabytes
        ratio = megabytes / baseline_megabytes
        print_result(f"{pair_count:,} pairs", seconds=seconds, megabytes=megabytes, ratio=ratio)


if __name__ == "__main__":
    run_tasks(__doc__, speed, float32, race, multi30k, recipe, tatoeba, europarl, kills, memory)
