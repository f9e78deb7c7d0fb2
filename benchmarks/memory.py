"""A translation memory's gain and speed in its domain, its effect elsewhere, and its scaling.

Set $WORK and $TULKUR_CACHE_DIR to reuse the large memory and the indexes between runs.
"""

import argparse
import json
import random
import sys
import time

import numpy as np
from common import (
    T5,
    WORK,
    call_with_timing,
    get_data_path,
    measure_command,
    print_result,
    read_data_lines,
    write_lines,
)

import tulkur
from tulkur.text.languages import Language
from tulkur.translation.memory.translation_memory import TranslationMemory

MEMORY_FILES = [get_data_path(f"software-docs-en-de/train.{side}") for side in ("en", "de")]
LANGUAGES = (Language("en"), Language("de"))
WARMUP_LINE_COUNT = 8
QUERY_COUNT = 500
REPLACED_WORD_FRACTION = 0.3


def create_translators(arguments):
    """Return t5-small without and with the memory."""
    options = {"source_language": "en", "target_language": "de", "threads": arguments.threads}
    return tulkur.Translator(T5, **options), tulkur.Translator(T5, memory=MEMORY_FILES, **options)


def read_test_set(stem, line_count):
    """Return the first sources and references of a data set."""
    return [read_data_lines(f"{stem}.{side}")[:line_count] for side in ("en", "de")]


def compute_bleu(translations, references):
    return tulkur.evaluate("bleu", translations, [references]).score


def domain(arguments):
    """Translate the memory's own dev set without and with it."""
    sources, references = read_test_set("software-docs-en-de/dev", arguments.lines)
    seconds_by_system = {}
    for name, translator in zip(("plain", "memory"), create_translators(arguments), strict=True):
        translator.translate(sources[:WARMUP_LINE_COUNT], warn=False)
        start_time = time.process_time()
        seconds, results = call_with_timing(list, translator.stream(sources, warn=False))
        seconds_by_system[name] = np.array([seconds, time.process_time() - start_time])
        translations = [best.text for best, *_ in results]
        origins = [best.origin for best, *_ in results]
        write_lines(WORK / f"dev.{name}.txt", translations)
        print_result(
            name,
            lines=len(sources),
            bleu=compute_bleu(translations, references),
            chrf=tulkur.evaluate("chrf", translations, [references]).score,
            lines_per_second=len(sources) / seconds,
            exact=origins.count("memory"),
            fuzzy=origins.count("fuzzy"),
            flagged=sum(1 for best, *_ in results if best.flags),
        )
    wall_ratio, cpu_ratio = seconds_by_system["plain"] / seconds_by_system["memory"]
    print_result("speed with the memory", by_wall_clock=wall_ratio, by_cpu_time=cpu_ratio)


def news(arguments):
    """Translate the lines of newstest2014 that have a match, since no other can change.

    With --whole, the other lines are translated too, which gives the corpus scores.
    """
    sources, references = read_test_set("newstest/newstest2014", arguments.lines)
    plain, steered = create_translators(arguments)
    memory = steered.pipeline.memory

    def has_match(line):
        segments = steered.pipeline.segmenter.split(line, split_sentences=True).segments
        texts = [line, *(segment.masked.source for segment in segments)]
        return any(map(memory.find_exact_match, texts)) or any(
            map(memory.find_fuzzy_matches, texts[1:])
        )

    matched_sources = list(filter(has_match, sources))
    translated_sources = sources if arguments.whole else matched_sources
    before = dict(
        zip(translated_sources, plain.translate(translated_sources, warn=False), strict=True)
    )
    after = before | dict(
        zip(matched_sources, steered.translate(matched_sources, warn=False), strict=True)
    )
    rows = [
        (before[source], after[source], reference)
        for source, reference in zip(sources, references, strict=True)
        if source in before
    ]
    plain_texts, steered_texts, row_references = map(list, zip(*rows, strict=True))
    write_lines(WORK / "news.changes.txt", (json.dumps(row) for row in rows if row[0] != row[1]))
    print_result(
        "newstest2014",
        lines=len(sources),
        matched=len(matched_sources),
        changed=sum(1 for old, new, _ in rows if old != new),
        scored=len(rows),
        plain_bleu=compute_bleu(plain_texts, row_references),
        memory_bleu=compute_bleu(steered_texts, row_references),
    )


def write_large_memory(pair_count):
    """Write distinct pairs: the training pairs, and copies with some source words replaced."""
    paths = [WORK / f"large-{pair_count}.{side}" for side in ("en", "de")]
    if not paths[1].exists():
        sources, targets = read_test_set("software-docs-en-de/train", None)
        words = [word for source in sources for word in source.split() if word.isalpha()]
        generator = random.Random(0)

        def vary_source(index):
            fraction = REPLACED_WORD_FRACTION if index >= len(sources) else 0
            return " ".join(
                generator.choice(words)
                if word.isalpha() and generator.random() < fraction
                else word
                for word in sources[index % len(sources)].split()
            )

        write_lines(paths[0], map(vary_source, range(pair_count)))
        write_lines(paths[1], (targets[index % len(targets)] for index in range(pair_count)))
    return paths


def query(arguments):
    """Open the large memory, and time an exact and a fuzzy look-up of each dev line."""
    paths = write_large_memory(arguments.pairs)
    start_time = time.process_time()
    seconds, memory = call_with_timing(TranslationMemory, [paths], LANGUAGES)
    cpu_seconds = time.process_time() - start_time
    milliseconds = []
    for line in read_data_lines("software-docs-en-de/dev.en")[:QUERY_COUNT]:
        start_time = time.process_time()
        memory.find_exact_match(line)
        memory.find_fuzzy_matches(line)
        milliseconds.append(1000 * (time.process_time() - start_time))
    print(
        f"open: {seconds:.2f} s ({cpu_seconds:.2f} of CPU); look-up: {np.mean(milliseconds):.2f} "
        f"ms of CPU on average, {np.percentile(milliseconds, 95):.2f} at the 95th percentile",
        file=sys.stderr,  # `measure_command` discards standard output
    )


def scale(arguments):
    """Run `query` in two processes. The first builds the index, unless it is cached."""
    write_large_memory(arguments.pairs)
    command = ["env", f"WORK={WORK}", sys.executable, __file__, "query", "--pairs", arguments.pairs]
    for name in ("first process", "second process"):
        seconds, megabytes = measure_command(command)
        print_result(name, pairs=arguments.pairs, seconds=seconds, peak_megabytes=megabytes)


def main():
    tasks = {task.__name__: task for task in (domain, news, scale, query)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=tasks, help="Default: domain, news and scale.")
    parser.add_argument("--lines", type=int, help="Number of test lines. Default: all.")
    parser.add_argument("--pairs", type=int, default=1_000_000, help="Size of the large memory.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--whole", action="store_true", help="Score all lines of newstest2014.")
    arguments = parser.parse_args()
    for name in arguments.tasks or ("domain", "news", "scale"):
        tasks[name](arguments)


if __name__ == "__main__":
    main()
