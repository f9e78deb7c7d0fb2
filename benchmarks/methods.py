"""The BLEU gain of each method on Multi30k, and the speedup from shortlists and distillation.

Runs are kept in $WORK, so a task that is run again only scores them.
"""

from itertools import islice

import ctranslate
import decoding
import numpy as np
from common import (
    MARIAN_MODEL,
    T5,
    T5_PREFIX,
    call_with_timing,
    get_corpus_paths,
    print_result,
    read_data_lines,
    run_tasks,
    write_lines,
)
from training import THREADS, WORK, compute_bleu, read_split

import tulkur
from tulkur.checkpoints.registry import load_model
from tulkur.checkpoints.shortlist import write_shortlist
from tulkur.formats.corpus import Corpus
from tulkur.metrics.evaluate import create_metric
from tulkur.metrics.settings import EvaluationSettings
from tulkur.training.guided_alignment import build_shortlist_entries
from tulkur.translation import rescoring

SOURCES, REFERENCES = read_split("multi30k", "test")
TRAINING_OPTIONS = {
    "updates": 2000,
    "batch_tokens": 1024,
    "dropout": 0.1,
    "threads": THREADS,
    "valid_every": 2000,
    "metric": "cross-entropy",
}


def train_model(name, corpus=None, valid=None, **options):
    """Train or resume the run `name`, by default on Multi30k, and return its directory."""
    corpus = corpus or get_corpus_paths("multi30k", "train")
    valid = valid or get_corpus_paths("multi30k", "valid")
    return tulkur.train(corpus, WORK / name, valid=valid, **TRAINING_OPTIONS | options).model


def load_translator(model, **options):
    return tulkur.Translator(model, threads=THREADS, split=False, **options)


def compare_with_baseline(name, translations):
    baseline = load_translator(train_model("baseline")).translate(SOURCES)
    result = tulkur.evaluate("bleu", translations, [REFERENCES], baseline=baseline)
    print_result(
        name, bleu=result.score, baseline=result.details["baseline"], p=result.details["p_value"]
    )


def time_translation(translator, sources, repeat_count, **options):
    """Return the seconds and the translations of the fastest repetition, after a warm-up."""
    translator.translate(sources[:16], **options)
    return min(
        call_with_timing(translator.translate, sources, **options) for _ in range(repeat_count)
    )


def read_two_sources(stem):
    """Return the English and French sentences of a Multi30k split, joined by tabs."""
    columns = [
        [line.replace("\t", " ") for line in read_data_lines(f"multi30k/{stem}.{language}")]
        for language in ("en", "fr")
    ]
    return ["\t".join(row) for row in zip(*columns, strict=True)]


def write_two_source_corpus(stem, split):
    _, target_path = get_corpus_paths("multi30k", split)
    return [write_lines(WORK / f"{stem}.en+fr", read_two_sources(stem)), target_path]


def translate_with_ctranslate2(directory):
    import ctranslate2

    sentencepiece = load_model(MARIAN_MODEL).source.sentencepiece
    translator = ctranslate2.Translator(str(directory), intra_threads=THREADS)
    results = translator.translate_batch(
        sentencepiece.encode(SOURCES, out_type=str), beam_size=1, max_batch_size=64
    )
    return [sentencepiece.decode(result.hypotheses[0]) for result in results]


def translate_with_transformers(directory):
    import transformers

    model = transformers.MarianMTModel.from_pretrained(directory)
    tokenizer = transformers.MarianTokenizer.from_pretrained(directory)
    translations = []
    for start in range(0, len(SOURCES), 50):
        inputs = tokenizer(SOURCES[start : start + 50], return_tensors="pt", padding=True)
        token_ids = model.generate(**inputs, num_beams=1, max_length=100)
        translations += tokenizer.batch_decode(token_ids, skip_special_tokens=True)
    return translations


# The name of each function below is a task name on the command line.


def risk():
    """Compare minimum risk training with the same number of further cross-entropy updates."""
    options = {
        "init": train_model("baseline"),
        "updates": 400,
        "batch_tokens": 384,
        "dropout": None,
        "valid_every": 100,
        "metric": "bleu",
    }
    for name, overrides in (("risk", {"risk": "bleu"}), ("longer", {"learning_rate": 0.002})):
        model = train_model(name, **options, **overrides)
        compare_with_baseline(name, load_translator(model).translate(SOURCES))


def ensemble():
    """Score an ensemble of two models, without and with right-to-left rescoring."""
    baseline = train_model("baseline")
    left_to_right = load_translator([baseline, train_model("second", seed=2, vocabulary=baseline)])
    right_to_left = load_translator(
        train_model("backward", seed=3, vocabulary=baseline, right_to_left=True)
    )

    def generate_n_best_lists(sources):
        n_best_lines = (
            hypothesis.as_n_best(index)
            for index, hypotheses in enumerate(left_to_right.stream(sources, n_best=8))
            for hypothesis in hypotheses
        )
        n_best_lists = list(rescoring.read_n_best(n_best_lines, ""))
        return rescoring.add_feature(n_best_lists, sources, right_to_left)

    sources, references = read_split("multi30k", "valid")
    metric = create_metric("bleu", [references], None, EvaluationSettings(), [])
    weights = rescoring.tune_weights(generate_n_best_lists(sources), metric)
    compare_with_baseline("ensemble of two", left_to_right.translate(SOURCES))
    rescored = rescoring.select_best_texts(generate_n_best_lists(SOURCES), weights)
    compare_with_baseline("and right to left", rescored)


def selection():
    """Score minimum Bayes risk decoding."""
    translator = load_translator(train_model("baseline"))
    compare_with_baseline("minimum Bayes risk", translator.translate(SOURCES, mbr=8))


def two_sources():
    """Score a model that reads both the English and the French sentence."""
    corpus = write_two_source_corpus("train", "train")
    valid = write_two_source_corpus("val", "valid")
    translator = load_translator(train_model("two-sources", corpus, valid, network={"sources": 2}))
    compare_with_baseline("two sources", translator.translate(read_two_sources("test2016")))


def shortlist():
    """Time t5-small, which has the layers of `base`, with a shortlist from Multi30k."""
    path = WORK / "t5.s2t"
    if not path.exists():
        corpus = Corpus(get_corpus_paths("multi30k", "train"))
        write_shortlist(build_shortlist_entries(corpus, load_model(T5), THREADS), path)
    (full_seconds, full_translations), (seconds, translations) = (
        time_translation(load_translator(T5, source_prefix=T5_PREFIX, shortlist=name), SOURCES, 1)
        for name in ("none", path)
    )
    print_result(
        "t5-small",
        seconds=seconds,
        full=full_seconds,
        ratio=full_seconds / seconds,
        bleu=compute_bleu(translations, REFERENCES),
        without=compute_bleu(full_translations, REFERENCES),
    )


def base_shortlist():
    """Time the random `base` of decoding.py, with 100 Zipf-distributed translations per word."""
    model, sources, *_ = decoding.load_benchmark_case("base", WORK)
    sources = sources[:192]
    source_words = sorted({word for line in sources for word in line.split()})
    target_ids = np.arange(2, ctranslate.BASE_VOCAB_SIZE)
    probabilities = 1 / target_ids / (1 / target_ids).sum()
    samples = np.random.default_rng(0).choice(target_ids, (len(source_words), 200), p=probabilities)
    entries = (
        (ctranslate.get_base_word(target_id), word, 0.01)
        for word, sampled_ids in zip(source_words, samples.tolist(), strict=True)
        for target_id in islice(dict.fromkeys(sampled_ids), 100)
    )
    path = WORK / "base.s2t"
    write_shortlist(entries, path)
    seconds = {}
    length = decoding.FORCED_LENGTH
    for name in ("none", path):
        translator = load_translator(model, shortlist=name, min_length=length, max_length=length)
        seconds[name], _ = time_translation(translator, sources, 2, warn=False)
    print_result(
        "base", seconds=seconds[path], full=seconds["none"], ratio=seconds["none"] / seconds[path]
    )


def student():
    """Distill the model of `python training.py multi30k`, and time both."""
    teacher = WORK / "multi30k"
    options = {"valid": get_corpus_paths("multi30k", "valid"), "threads": THREADS, "time": "10m"}
    result = tulkur.distill(
        get_corpus_paths("multi30k", "train"), teacher, WORK / "student", **options
    )
    print(result)
    student_speed()


def student_speed():
    """Time the teacher and the student that the task `student` has left in $WORK.

    Both run with their default options, and the repetitions alternate between them.
    """
    teacher = load_translator(WORK / "multi30k")
    deployed = load_translator(WORK / "student")
    systems = {
        "teacher, beam 4": (teacher, {}),
        "teacher, greedy": (teacher, {"beam": 1}),
        "student, beam 4": (deployed, {"beam": 4}),
        "student, as deployed": (deployed, {}),
    }
    timings = {name: [] for name in systems}
    for _ in range(9):
        for name, (translator, options) in systems.items():
            timings[name].append(time_translation(translator, SOURCES, 1, warn=False, **options))
    baseline_seconds, _ = min(timings["teacher, beam 4"])
    for name in systems:
        seconds, translations = min(timings[name])
        print_result(
            name,
            sentences_per_second=round(len(SOURCES) / seconds),
            bleu=compute_bleu(translations, REFERENCES),
            ratio=baseline_seconds / seconds,
        )


def exports():
    """Count each engine's greedy float32 translations that equal Tulkur's, for the Marian model."""
    translator = load_translator(MARIAN_MODEL, precision="float32", beam=1, protect=False)
    expected = translator.translate(SOURCES)
    engines = {
        "ctranslate2": translate_with_ctranslate2,
        "huggingface": translate_with_transformers,
    }
    for name, translate in engines.items():
        actual = translate(tulkur.export(MARIAN_MODEL, WORK / name, name, overwrite=True))
        print_result(
            name, identical=sum(map(str.__eq__, expected, actual, strict=True)), of=len(expected)
        )


if __name__ == "__main__":
    run_tasks(
        __doc__,
        risk,
        ensemble,
        selection,
        two_sources,
        shortlist,
        base_shortlist,
        student,
        student_speed,
        exports,
    )
