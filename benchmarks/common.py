"""Helpers for all benchmarks: data paths, timing, and printing of results."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from tulkur.utils.lines import read_lines


class CorpusLayout(NamedTuple):
    """The file names of a parallel corpus whose source language is English."""

    directory: str
    target_language: str
    valid_stem: str
    test_stem: str


SHARED = Path(os.environ.get("TULKUR_SHARED", Path(__file__).resolve().parents[2] / "shared"))
WORK = Path(os.environ.get("WORK") or mkdtemp())  # set $WORK to reuse models between runs
MARIAN_MODEL = SHARED / "models" / "marian-multi30k"
T5 = "google-t5/t5-small"
T5_PREFIX = "translate English to German: "
LABSE = "sentence-transformers/LaBSE"
MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TULKUR = [sys.executable, "-m", "tulkur"]
CORPORA = {
    "multi30k": CorpusLayout("multi30k", "de", "val", "test2016"),
    "tatoeba": CorpusLayout("tatoeba-en-de", "de", "dev", "test"),
    "europarl": CorpusLayout("europarl-en-fr", "fr", "dev", "test"),
}


def get_data_path(name):
    """Return the path of the compressed data file `name`."""
    return SHARED / "data" / f"{name}.gz"


def read_data_lines(name):
    """Return the lines of the data file `name`."""
    return list(read_lines(get_data_path(name)))


def get_corpus_paths(corpus_name, split):
    """Return the source and target paths of a corpus's "train", "valid" or "test" split."""
    layout = CORPORA[corpus_name]
    stem = {"train": "train", "valid": layout.valid_stem, "test": layout.test_stem}[split]
    languages = ("en", layout.target_language)
    return [get_data_path(f"{layout.directory}/{stem}.{language}") for language in languages]


def write_lines(path, text_lines):
    """Write `text_lines` to `path`, each with a newline, and return `path`."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in text_lines)
    return path


def write_distinct_pairs(corpus_name, pair_count, output_directory):
    """Write `pair_count` pairs by repeating a corpus, and return the source and target paths.

    Each line starts with its index, so no pair is a duplicate.
    """
    output_paths = []
    for name, path in zip(
        ("source", "target"), get_corpus_paths(corpus_name, "train"), strict=True
    ):
        sentences = list(read_lines(path))
        numbered = (f"{index} {sentences[index % len(sentences)]}" for index in range(pair_count))
        output_paths.append(write_lines(output_directory / name, numbered))
    return output_paths


def run_tasks(description, *tasks):
    """Run the functions in `tasks` that the command line names, or all of them."""
    tasks_by_name = {task.__name__: task for task in tasks}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tasks", nargs="*", help=f"Tasks to run: {', '.join(tasks_by_name)}.")
    for name in parser.parse_args().tasks or tasks_by_name:
        tasks_by_name[name]()


def call_with_timing(function, *arguments, **options):
    """Call `function`, and return the wall-clock seconds and its result."""
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start_time, result


def measure_command(command, **options):
    """Run `command`, and return its wall-clock seconds and peak resident megabytes.

    A small intermediate process starts it, so this process's memory is not counted.
    """
    probe_script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    probe_command = [sys.executable, "-c", probe_script, *map(str, command)]
    seconds, kilobytes = subprocess.check_output(probe_command, **options).split()
    return float(seconds), int(kilobytes) / 1024


def print_result(name, **figures):
    """Print one line of results, with floats rounded to four significant digits."""
    fields = (
        f"{label} {value:.4g}" if isinstance(value, float) else f"{label} {value}"
        for label, value in figures.items()
    )
    print(f"{name}: {', '.join(fields)}", flush=True)
