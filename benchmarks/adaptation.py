"""Fine-tuning with default settings: the gain in the domain, the loss on news, and LoRA's memory.

Runs and translations are kept in $WORK, so repeating a task only rescores them.
"""

import os

from common import (
    T5,
    TULKUR,
    WORK,
    get_data_path,
    measure_command,
    print_result,
    read_data_lines,
    run_tasks,
    write_lines,
)

import tulkur
from tulkur.formats.corpus import Corpus, write_pairs
from tulkur.utils.lines import read_lines

TIME_BUDGET = "10m"
SOFTWARE_DOCS_PAIRS = 20_000
NEWS = "newstest/newstest2014"


def read_pairs(stem):
    """Return the English-German pairs of the data files that start with `stem`."""
    return list(zip(read_data_lines(f"{stem}.en"), read_data_lines(f"{stem}.de"), strict=True))


def score_model(model, pairs, name):
    """Return the BLEU and chrF of `model` on `pairs`. Its translations are kept as `name`."""
    sources, references = map(list, zip(*pairs, strict=True))
    path = WORK / f"{name}.txt"
    if not path.exists():
        translator = tulkur.Translator(model, source_language="en", target_language="de")
        write_lines(path, translator.translate(sources, warn=False))
    translations = list(read_lines(path))
    return {
        metric: tulkur.evaluate(metric, translations, [references]).score
        for metric in ("bleu", "chrf")
    }


def compare_with_initial_model(domain, training_pairs, test_pairs):
    """Fine-tune t5-small, and print its scores before and after, in `domain` and on news."""
    corpus_path = WORK / f"{domain}.jsonl"
    write_pairs(corpus_path, training_pairs)
    result = tulkur.train(corpus_path, WORK / domain, init=T5, langs=("en", "de"), time=TIME_BUDGET)
    print_result(domain, seconds=result.seconds, updates=result.updates, kept=result.kept_update)
    for test_name, pairs in ((domain, test_pairs), ("news", read_pairs(NEWS))):
        print_result(f"{test_name}, before", **score_model(T5, pairs, f"t5-on-{test_name}"))
        scores = score_model(result.model, pairs, f"{domain}-on-{test_name}")
        print_result(f"{test_name}, after {domain}", **scores)


def software_docs():
    """Train on the first 20,000 pairs, and test on the development set."""
    training_pairs = read_pairs("software-docs-en-de/train")[:SOFTWARE_DOCS_PAIRS]
    test_pairs = read_pairs("software-docs-en-de/dev")
    compare_with_initial_model("software-docs", training_pairs, test_pairs)


def omegat():
    """Train on a real translation memory, holding out every tenth distinct source."""
    memory_corpus = Corpus(get_data_path("tm-files/omegat.en-de.tmx"))
    pairs = list({pair.source: pair.target for pair in memory_corpus}.items())
    training_pairs = [pair for index, pair in enumerate(pairs) if index % 10 != 0]
    compare_with_initial_model("omegat", training_pairs, pairs[::10])


def lora_memory():
    """Measure the peak memory of three LoRA updates and saving, for the model $LARGE_MODEL."""
    model = os.environ.get("LARGE_MODEL", "facebook/nllb-200-distilled-600M")
    pairs = read_pairs("software-docs-en-de/train")
    corpus_path = WORK / "lora-train.jsonl"
    validation_path = WORK / "lora-valid.jsonl"
    write_pairs(corpus_path, pairs[:SOFTWARE_DOCS_PAIRS])
    write_pairs(validation_path, pairs[-8:])
    command = [*TULKUR, "train", corpus_path, "--valid", validation_path, "--out", WORK / "lora"]
    command += ["--init", model, "--langs", "en", "de", "--lora-rank", 32, "--updates", 3]
    seconds, megabytes = measure_command([*command, "--overwrite"])
    print_result("LoRA", seconds=seconds, peak_megabytes=megabytes)


if __name__ == "__main__":
    run_tasks(__doc__, software_docs, omegat, lora_memory)
