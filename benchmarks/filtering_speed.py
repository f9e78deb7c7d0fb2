"""The speed of `filter` and of neural scoring against their peers, and `filter` at scale."""

import random
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import marian
import opusfilter_peer as opusfilter
from common import (
    MARIAN_MODEL,
    TULKUR,
    call_with_timing,
    measure_command,
    print_result,
    run_tasks,
    write_lines,
)
from filtering_data import make_noisy_europarl, read_europarl, read_pairs, write_corpus

import tulkur
from tulkur.checkpoints.registry import load_model
from tulkur.settings import count_available_cores

CORE_COUNT = count_available_cores()


def measure_seconds(function, *arguments):
    seconds, _ = call_with_timing(function, *arguments)
    return seconds


def measure_memory(pid):
    """Return the megabytes of a process and its descendants, with shared pages counted once."""
    try:
        children_paths = Path(f"/proc/{pid}/task").glob("*/children")
        child_pids = [child for path in children_paths for child in path.read_text().split()]
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        kilobytes = int(rollup.partition("Pss:")[2].split()[0])
        return kilobytes / 1024 + sum(map(measure_memory, child_pids))
    except OSError, IndexError:
        return 0


def iter_distinct_lines(texts, line_count):
    """Repeat `texts`, each line with a random name. The names are the same in every call."""
    generator = random.Random(0)
    for index in range(line_count):
        name = "".join(generator.choices("abdeiklmnorstu", k=8)).title()
        yield f"{name}: {texts[index % len(texts)]}"


# A task's function name is its name on the command line.


def fast():
    """`filter --fast` against OpusFilter."""
    pairs, _ = make_noisy_europarl()
    with TemporaryDirectory() as directory:
        corpus = write_corpus(Path(directory, "corpus"), pairs)
        command = [*TULKUR, "filter", *corpus, "--out", Path(directory, "out")]
        command += ["--fast", "--overwrite"]
        measure_command(command)  # compiles the kernels
        seconds, _ = measure_command(command)
        peer_seconds = opusfilter.run(corpus, Path(directory), CORE_COUNT)
    ratio = peer_seconds / seconds
    print_result("--fast, 20,000 pairs", seconds=seconds, opusfilter=peer_seconds, ratio=ratio)


def scoring():
    """The shared Marian model on Multi30k's training set. Each peer gets its best batch size."""
    import ctranslate
    import ctranslate2

    pairs = read_pairs("multi30k/train.en", "multi30k/train.de")
    with TemporaryDirectory() as directory:
        corpus = write_corpus(Path(directory, "corpus"), pairs)
        command = [*TULKUR, "score", *corpus, "-m", MARIAN_MODEL]
        measure_command(command)  # compiles the kernels
        seconds, _ = measure_command(command)
        peer_seconds = min(
            measure_seconds(marian.score, MARIAN_MODEL, corpus, CORE_COUNT, flags)
            for flags in (f"--mini-batch {size} --maxi-batch 100" for size in (16, 64))
        )
        print_result(
            "whole command", seconds=seconds, marian=peer_seconds, ratio=peer_seconds / seconds
        )

        translator = tulkur.Translator(MARIAN_MODEL)
        sentencepiece = load_model(MARIAN_MODEL).source.sentencepiece
        converted_model = str(ctranslate.convert_model("marian", Path(directory)))
        peer = ctranslate2.Translator(
            converted_model, compute_type="int8", inter_threads=CORE_COUNT, intra_threads=1
        )

        def score_with_peer(batch_tokens):
            sides = (
                sentencepiece.encode(list(side), out_type=str) for side in zip(*pairs, strict=True)
            )
            results = peer.score_batch(*sides, max_batch_size=batch_tokens, batch_type="tokens")
            return [sum(result.log_probs) for result in results]

        translator.score(pairs[:100])
        seconds = measure_seconds(translator.score, pairs)
        peer_seconds = min(measure_seconds(score_with_peer, size) for size in (128, 256, 512, 2048))
        ratio = peer_seconds / seconds
        print_result("library", pairs_per_second=len(pairs) / seconds, ratio_to_ctranslate2=ratio)


def scale():
    """Repeated Europarl, with each pair made distinct by the same name on both sides."""
    sides = list(zip(*read_europarl(), strict=True))
    for pair_count in (1_000_000, 5_000_000):
        with TemporaryDirectory() as directory:
            corpus = [
                write_lines(Path(directory, str(side)), iter_distinct_lines(texts, pair_count))
                for side, texts in enumerate(sides)
            ]
            command = [*TULKUR, "filter", *corpus, "--out", Path(directory, "out"), "--fast"]
            start_time = time.perf_counter()
            peak_megabytes = 0
            with subprocess.Popen(command) as process:
                while process.poll() is None:
                    peak_megabytes = max(peak_megabytes, measure_memory(process.pid))
                    time.sleep(0.5)
            seconds = time.perf_counter() - start_time
            record_paths = Path(directory).glob("out/measures/*.bin")
            stored_bytes = sum(path.stat().st_size for path in record_paths)
        print_result(
            f"{pair_count:,} pairs",
            seconds=seconds,
            megabytes=peak_megabytes,
            bytes_per_pair=stored_bytes / pair_count,
        )


if __name__ == "__main__":
    run_tasks(__doc__, fast, scoring, scale)
