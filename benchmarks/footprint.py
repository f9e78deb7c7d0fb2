"""First-run time, peak memory, and int8 speed on a processor without VNNI."""

import os
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import ctranslate
from common import (
    MARIAN_MODEL,
    TULKUR,
    measure_command,
    print_result,
    read_data_lines,
    run_tasks,
    write_lines,
)

TRANSLATE_COMMAND = [*TULKUR, "translate", "-m", MARIAN_MODEL]
AVX2_ENVIRONMENT = {  # restricts Numba and PyTorch's libraries to the instructions of Haswell
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


def measure_min_seconds(command, run_count, **options):
    """Return the shortest wall-clock time of `run_count` runs of `command`."""
    measurements = (measure_command(command, **options) for _ in range(run_count))
    return min(seconds for seconds, _ in measurements)


def measure_startup():
    """Time `--help`, the translation of one line, and the first compilation of the kernels."""
    with TemporaryDirectory() as cache_directory:
        environment = os.environ | dict.fromkeys(
            ("NUMBA_CACHE_DIR", "TULKUR_CACHE_DIR"), cache_directory
        )
        options = {"input": b"A dog runs on the beach.\n", "env": environment}
        cold_seconds = measure_min_seconds(TRANSLATE_COMMAND, 1, **options)
        warm_seconds = measure_min_seconds(TRANSLATE_COMMAND, 3, **options)
    print_result(
        "seconds",
        help=measure_min_seconds([*TULKUR, "--help"], 5),
        first_line=warm_seconds,
        compilation=cold_seconds - warm_seconds,
    )


def measure_memory():
    """Measure peak memory for a short and a long input, and for a base-size model."""
    short_lines = [" ".join(line.split()[:4]) for line in read_data_lines("multi30k/train.en")]
    measure_command(
        TRANSLATE_COMMAND, input=b"A dog.\n"
    )  # a warm-up, to exclude the compiler's memory
    with TemporaryDirectory() as directory:
        input_path = Path(directory, "input")
        for line_count in (10_000, 1_000_000):
            write_lines(input_path, islice(cycle(short_lines), line_count))
            seconds, megabytes = measure_command(
                [*TRANSLATE_COMMAND, "-i", input_path, "--beam", "1"]
            )
            print_result(f"{line_count:,} lines", seconds=seconds, megabytes=megabytes)
        model_directory = ctranslate.create_random_base_model(Path(directory, "base"))
        words = map(ctranslate.get_base_word, range(2, 258))
        write_lines(input_path, (" ".join([word] * 25) for word in words))
        command = [*TULKUR, "translate", "-m", model_directory, "-i", input_path]
        environment = os.environ | {"TULKUR_CACHE_DIR": str(Path(directory, "cache"))}
        for name in ("base model, first load", "base model, cached"):
            _, megabytes = measure_command(command, env=environment)
            print_result(name, megabytes=megabytes)


def measure_avx2():
    """Time the default precision against float32, with only AVX2 instructions."""
    environment = os.environ | AVX2_ENVIRONMENT
    seconds = {}
    with TemporaryDirectory() as directory:
        input_path = write_lines(Path(directory, "input"), read_data_lines("multi30k/test2016.en"))
        for precision in ("auto", "float32"):
            command = [*TRANSLATE_COMMAND, "-i", input_path, "--precision", precision]
            seconds[precision] = measure_min_seconds(command, 2, env=environment)
    print_result("AVX2, seconds", **seconds)


if __name__ == "__main__":
    run_tasks(__doc__, measure_startup, measure_memory, measure_avx2)
