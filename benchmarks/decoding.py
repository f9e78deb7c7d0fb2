"""Int8 speed of Tulkur and CTranslate2, from text to text, on the same cores.

It prints one table for this processor's GEMM route. A processor with VNNI or AVX-512 gets a second
table, with both systems held to AVX2. CTranslate2's thread counts and batch size are tuned for each
model and mode.
"""

import argparse
import html
import logging
import os
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ctranslate
from common import MARIAN_MODEL, T5, T5_PREFIX, call_with_timing, read_data_lines

import tulkur
from tulkur.ops.cpu import cpu_features
from tulkur.settings import count_available_cores

FORCED_LENGTH = 25
LANGUAGES = {"source_language": "en", "target_language": "de"}
RANDOM_MODELS = ("base", "nllb")
MODES = ["beam", "greedy", "score", "latency", "document"]
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


class Case(NamedTuple):
    """A benchmark model and its text."""

    model: Path | str
    sources: list[str]
    references: list[str]
    line_count: int  # the default, which takes the peer about ten seconds at beam 4
    options: dict[str, Any]
    has_random_weights: bool = False


class PeerConfig(NamedTuple):
    """The CTranslate2 settings that are tuned."""

    worker_count: int
    thread_count: int
    batch_size: int


def load_benchmark_case(model_name, work_directory):
    """Return the `Case` of one benchmark model, and write a model with random weights once."""
    if model_name == "marian":
        sides = [read_data_lines(f"multi30k/test2016.{language}") for language in ("en", "de")]
        return Case(MARIAN_MODEL, *sides, 1000, {})
    english, german = (read_data_lines(f"newstest/newstest2014.{side}") for side in ("en", "de"))
    if model_name == "t5":
        return Case(T5, english, german, 256, {"source_prefix": T5_PREFIX})
    if model_name == "bart":  # it is a denoiser, and so copies its input
        return Case(ctranslate.BART, english, english, 96, {})
    # Random weights say nothing about how much pruning would save, so it is off. So are the checks,
    # which would search again for most of the meaningless translations.
    options = {"min_length": FORCED_LENGTH, "max_length": FORCED_LENGTH, "beam_pruning": False}
    options["protect"] = False
    if model_name == "nllb":
        from model_shapes import write_nllb_600m

        model = write_nllb_600m(work_directory / "nllb")
        return Case(model, english, german, 24, options | LANGUAGES, True)
    generator = random.Random(0)
    words = list(map(ctranslate.get_base_word, range(2, ctranslate.BASE_VOCAB_SIZE)))
    lines = [" ".join(generator.choices(words, k=FORCED_LENGTH)) for _ in range(512)]
    model = ctranslate.create_random_base_model(work_directory / "base")
    return Case(model, lines, lines[::-1], 192, options, True)


def list_peer_configs(mode, model_name):
    """Return the CTranslate2 settings to try."""
    core_count = count_available_cores()
    if mode == "latency":
        return [PeerConfig(1, core_count, 1), PeerConfig(1, 1, 1)]
    if model_name == "marian":
        batch_sizes = [16, 32, 64, 128]
    else:
        batch_sizes = [32, 64, 128] if mode == "greedy" else [4, 8, 16, 32]
    configs = [PeerConfig(core_count, 1, batch_size) for batch_size in batch_sizes]
    return [*configs, PeerConfig(1, core_count, batch_sizes[-1])]


def create_runner(mode, translate, score, references) -> Callable[[list[str]], list]:
    """Return a function that does the work of `mode` on a list of sources."""
    if mode == "latency":
        return lambda sources: [translate([source])[0] for source in sources]
    if mode == "score":
        return lambda sources: score(list(zip(sources, references, strict=False)))
    return translate


def translate_as_html(translator, sources):
    """Translate `sources` as the paragraphs of one HTML document."""
    page = "\n".join(f"<p>{html.escape(source)}</p>" for source in sources)
    return translator.translate_document(page, format="html")


def compare_systems(model_name, mode, arguments):
    """Time both systems on one model in one mode, and return the cells of the table's row."""
    case = load_benchmark_case(model_name, arguments.work)
    line_count = arguments.lines or case.line_count
    if mode == "latency":
        line_count = max(2, line_count // (4 if model_name == "marian" else 12))
    sources = case.sources[:line_count]
    beam_size = 1 if mode == "greedy" else 4
    forced_length = FORCED_LENGTH if case.has_random_weights else None
    translator = tulkur.Translator(
        case.model, beam=beam_size, split=False, stop_loops=False, **case.options
    )

    def load_peer(config):
        peer = ctranslate.load_peer(model_name, arguments.work, *config[:2])
        peer.translate(sources[: config.worker_count], beam_size, 1, forced_length)  # warm-up
        return create_runner(
            mode,
            lambda batch: peer.translate(batch, beam_size, config.batch_size, forced_length),
            lambda pairs: peer.score(pairs, config.batch_size),
            case.references,
        )

    def translate(batch):
        if mode == "document":
            return translate_as_html(translator, batch)
        return translator.translate(batch, warn=False)

    is_quick = model_name == "marian" or mode in ("greedy", "score")
    tuning_sources = sources if is_quick else sources[: line_count // 2]
    best_config = min(
        list_peer_configs(mode, model_name),
        key=lambda config: call_with_timing(load_peer(config), tuning_sources)[0],
    )
    runners = [
        create_runner(mode, translate, translator.score, case.references),
        load_peer(best_config),
    ]
    runners[0](sources[:2])  # warm-up
    repeat_count = 5 if model_name == "marian" else arguments.repeats
    rounds = [[call_with_timing(run, sources) for run in runners] for _ in range(repeat_count)]
    our_runs, peer_runs = zip(*rounds, strict=True)
    our_seconds, peer_seconds = (
        min(seconds for seconds, _ in runs) for runs in (our_runs, peer_runs)
    )
    bleu_scores = ""
    if mode in ("beam", "greedy") and not case.has_random_weights:
        references = [case.references[:line_count]]
        scores = (tulkur.evaluate("bleu", output, references).score for _, output in rounds[0])
        bleu_scores = ", ".join(f"{score:.2f}" for score in scores)
    return [
        model_name,
        mode,
        line_count,
        f"{our_seconds:.3g}",
        f"{peer_seconds:.3g}",
        f"{peer_seconds / our_seconds:.2f}x",
        bleu_scores,
        " / ".join(map(str, best_config)),
    ]


def print_row(cells):
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="Directory for converted models.")
    parser.add_argument("--models", nargs="+", default=["marian", "t5", "base", "bart", "nllb"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--lines", type=int, help="Number of source lines.")
    parser.add_argument("--repeats", type=int, default=2, help="Timed runs; the best one counts.")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # flagged sentences would interrupt the table
    route = cpu_features.GEMM_ISA
    print(f"\nRoute: {route.name}, on {count_available_cores()} cores\n")
    header = ["model", "mode", "lines", "Tulkur, s", "CTranslate2, s", "ratio"]
    header += ["BLEU: ours, the peer's", "the peer's workers / threads / batch"]
    print_row(header)
    print_row(["---"] * len(header))
    for model_name in arguments.models:
        for mode in arguments.modes:
            if mode != "document" or model_name not in RANDOM_MODELS:  # a document needs masking
                print_row(compare_systems(model_name, mode, arguments))
    if route in (cpu_features.AVX512_VNNI, cpu_features.AVX_VNNI, cpu_features.AVX512):
        subprocess.run([sys.executable, *sys.argv], env=os.environ | AVX2_ENVIRONMENT, check=True)


if __name__ == "__main__":
    main()
