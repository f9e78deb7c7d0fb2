"""Alignment error rate and wall time against eflomal, and the error rate with an encoder.

The constants for an encoder were tuned on the XL-WA development sets of es, it and da.
"""

import subprocess
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import eflomal_peer as eflomal
from common import (
    LABSE,
    MINILM,
    TULKUR,
    call_with_timing,
    print_result,
    read_data_lines,
    run_tasks,
    write_lines,
)

import tulkur
from tulkur.text.words import split_words

# The stems of each corpus, of which the first has gold links, and its languages.
GOLD_SETS = {
    "hansards": (["hansards-en-fr/gold", "hansards-en-fr/train"], ("en", "fr")),
    **{
        f"xl-wa {language}": (
            [f"xl-wa/en-{language}.{split}" for split in ("test", "dev", "silver")],
            ("en", language),
        )
        for language in ("es", "it", "da", "ru")
    },
    "bicici": (["bicici-de-en/gold"], ("de", "en")),
}


def run_tulkur(sources, targets, *flags):
    """Return the wall time and the output lines of the whole command `tulkur align`."""
    with TemporaryDirectory() as directory:
        source_path = write_lines(Path(directory, "source"), sources)
        target_path = write_lines(Path(directory, "target"), targets)
        command = [*TULKUR, "align", source_path, target_path, *flags]
        seconds, output = call_with_timing(subprocess.check_output, command, text=True)
    return seconds, output.splitlines()


def report_comparison(name, seconds, eflomal_seconds, **error_rates):
    speedup = eflomal_seconds / seconds
    print_result(
        name, **error_rates, seconds=seconds, eflomal_seconds=eflomal_seconds, speed=speedup
    )


def compare_error_rates(name, stems, target_language):
    """Align the concatenated corpora `stems`, of which the first has gold links.

    Returns Tulkur's AER divided by eflomal's, with the better of two symmetrizations for eflomal.
    """
    sources = [line for stem in stems for line in read_data_lines(f"{stem}.en")]
    targets = [line for stem in stems for line in read_data_lines(f"{stem}.{target_language}")]
    gold_links = read_data_lines(f"{stems[0]}.align")

    def compute_aer(link_lines):
        return tulkur.evaluate("aer", list(link_lines)[: len(gold_links)], [gold_links]).score

    seconds, link_lines = run_tulkur(sources, targets, "--tokenized")
    aer = compute_aer(link_lines)
    baseline = eflomal.run(sources, targets)
    forward_links = baseline.forward_links[: len(gold_links)]
    reverse_links = baseline.reverse_links[: len(gold_links)]
    eflomal_aer = min(
        compute_aer(map(symmetrize, forward_links, reverse_links, strict=True))
        for symmetrize in (eflomal.intersect_links, eflomal.apply_grow_diag_final_and)
    )
    report_comparison(name, seconds, baseline.seconds, aer=aer, eflomal_aer=eflomal_aer)
    return aer / eflomal_aer


def compare_europarl_speed():
    """Tulkur's time includes tokenization, whereas eflomal is given tokenized text."""
    raw_sides = [read_data_lines(f"europarl-en-fr/train.{language}") for language in ("en", "fr")]
    seconds, _ = run_tulkur(*raw_sides)
    tokenized_sides = [[" ".join(split_words(line, False)) for line in side] for side in raw_sides]
    report_comparison("europarl", seconds, eflomal.run(*tokenized_sides).seconds)


def report_encoder_error_rates(encoder):
    """Train on each corpus, and align its gold pairs without and with `encoder`.

    Training does not use the encoder, so only the pairs with gold links need to be encoded.
    """
    for name, (stems, languages) in GOLD_SETS.items():
        sides = [
            [line for stem in stems for line in read_data_lines(f"{stem}.{language}")]
            for language in languages
        ]
        pairs = list(zip(*sides, strict=True))
        gold_links = read_data_lines(f"{stems[0]}.align")
        aligner = tulkur.Aligner.fit(pairs, tokenized=True)
        error_rates = {}
        for label, encoder_name in (("aer_without_encoder", None), ("aer", encoder)):
            alignments = aligner.align(pairs[: len(gold_links)], encoder=encoder_name)
            link_lines = list(map(str, alignments))
            error_rates[label] = tulkur.evaluate("aer", link_lines, [gold_links]).score
        print_result(f"{name}, {encoder}", **error_rates)


# A task's function name is its name on the command line.


def peer():
    """Error rates and times without an encoder, against eflomal."""
    run_tulkur(["a b"], ["c d"])  # compiles the kernels
    error_ratios = [
        compare_error_rates(name, stems, target_language)
        for name, (stems, (source_language, target_language)) in GOLD_SETS.items()
        if source_language == "en"
    ]
    print_result("mean", aer_relative_to_eflomal=mean(error_ratios))
    compare_europarl_speed()


def labse():
    report_encoder_error_rates(LABSE)


def minilm():
    report_encoder_error_rates(MINILM)


if __name__ == "__main__":
    run_tasks(__doc__, peer, labse, minilm)
