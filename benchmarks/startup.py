"""Short commands against Marian and sacreBLEU, and the memory for loading a 600M model.

Set $PYMARIAN as for marian.py. `measure_large_model` reads $LARGE_MODEL, a directory in the format
of NLLB-600M, which model_shapes.py can write.
"""

import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import (
    MARIAN_MODEL,
    TULKUR,
    call_with_timing,
    measure_command,
    print_result,
    read_data_lines,
    run_tasks,
    write_lines,
)
from marian import PYMARIAN

from tulkur.settings import count_available_cores

LINE_COUNT = 10
ROUND_COUNT = 7
LARGE_MODEL_LINE_COUNT = 40
LARGE_MODEL_PARAMETERS = 615_000_000  # also its int8 size in bytes


def measure_seconds(command):
    """Run `command`, and return its wall-clock seconds and CPU seconds."""

    def get_cpu_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start_cpu_seconds = get_cpu_seconds()
    arguments = list(map(str, command))
    seconds, _ = call_with_timing(subprocess.run, arguments, check=True, capture_output=True)
    return seconds, get_cpu_seconds() - start_cpu_seconds


def compare_commands(name, command, peer_commands):
    """Print the median times of `command` and of the fastest peer, from alternating runs."""
    commands = [command, *peer_commands]
    rounds = [list(map(measure_seconds, commands)) for _ in range(1 + ROUND_COUNT)]
    medians = [
        tuple(map(statistics.median, zip(*runs, strict=True)))
        for runs in zip(*rounds[1:], strict=True)  # the first round fills the caches
    ]
    seconds, cpu_seconds = medians[0]
    peer_seconds, peer_cpu_seconds = map(min, zip(*medians[1:], strict=True))
    print_result(
        name,
        seconds=seconds,
        peer_seconds=peer_seconds,
        ratio=peer_seconds / seconds,
        cpu_ratio=peer_cpu_seconds / cpu_seconds,
    )


def write_sample(name, directory):
    """Write the first LINE_COUNT lines of the data file `name`, and return the path."""
    return write_lines(Path(directory, Path(name).name), read_data_lines(name)[:LINE_COUNT])


def list_marian_commands(*arguments):
    """Return Marian's command with one thread and with all, since each thread loads the model."""
    vocabulary_path = MARIAN_MODEL / "vocab.spm"
    command = [PYMARIAN, *arguments, "-m", MARIAN_MODEL / "model.npz", "--quiet"]
    command += ["-v", vocabulary_path, vocabulary_path, "--mini-batch", 16, "--maxi-batch", 100]
    return [[*command, "--cpu-threads", count] for count in sorted({1, count_available_cores()})]


def measure_commands():
    """Time `translate`, `score` and `evaluate` on LINE_COUNT lines."""
    with TemporaryDirectory() as directory:
        source = write_sample("multi30k/test2016.en", directory)
        target = write_sample("multi30k/test2016.de", directory)
        output = Path(directory, "output")
        compare_commands(
            "translate",
            [*TULKUR, "translate", "-m", MARIAN_MODEL, "-i", source],
            list_marian_commands("decode", "-i", source, "-b", 4, "-n", 1, "--quiet-translation"),
        )
        compare_commands(
            "score",
            [*TULKUR, "score", source, target, "-m", MARIAN_MODEL],
            list_marian_commands("score", "-t", source, target),
        )
        measure_seconds([*TULKUR, "translate", "-m", MARIAN_MODEL, "-i", source, "-o", output])
        for metric in ("bleu", "chrf"):
            compare_commands(
                f"evaluate {metric}",
                [*TULKUR, "evaluate", metric, output, "--ref", target],
                [[sys.executable, "-m", "sacrebleu", target, "-m", metric, "-i", output]],
            )


def measure_large_model():
    """Measure the first load of $LARGE_MODEL, a cached load, and a cached load that translates."""
    if "LARGE_MODEL" not in os.environ:
        print("large model: skipped, because $LARGE_MODEL is not set")
        return
    command = [*TULKUR, "translate", "-m", os.environ["LARGE_MODEL"], "--from", "en", "--to", "de"]
    command += ["--max-length", 10, "--no-protect"]
    sentences = read_data_lines("multi30k/test2016.en")[:LARGE_MODEL_LINE_COUNT]
    with TemporaryDirectory() as directory:
        environment = os.environ | {"TULKUR_CACHE_DIR": directory}
        for name, lines in (("first", []), ("cached", []), ("cached, translating", sentences)):
            input_path = write_lines(Path(directory, "input"), lines)
            seconds, megabytes = measure_command(
                [*command, "-i", input_path], env=environment, stderr=subprocess.DEVNULL
            )
            int8_size_ratio = megabytes * 2**20 / LARGE_MODEL_PARAMETERS
            print_result(
                f"large model, {name}",
                seconds=seconds,
                megabytes=megabytes,
                int8_size_ratio=int8_size_ratio,
            )


if __name__ == "__main__":
    run_tasks(__doc__, measure_commands, measure_large_model)
