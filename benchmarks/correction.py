"""Trains correctors and scores them. Margins are tuned on development data only.

$WORK is the directory for the runs, and $THREADS the thread count of each. $WRITE_AND_IMPROVE is a
directory with that corpus's train.m2 and dev.m2, which may not be redistributed.
"""

import json
import os
import shutil
from functools import cache
from pathlib import Path

from common import get_data_path, print_result, read_data_lines, run_tasks, write_lines

import tulkur
from tulkur.correction.defaults import DEFAULT_NETWORK
from tulkur.correction.spellcheckers import find_dictionary, open_hunspell
from tulkur.formats.corpus import Corpus
from tulkur.formats.m2 import parse_m2
from tulkur.text.word_tokenizer import tokenize

WORK = Path(os.environ.get("WORK", "work"))
THREADS = int(os.environ.get("THREADS", "1"))
WRITE_AND_IMPROVE = Path(os.environ.get("WRITE_AND_IMPROVE", "write-and-improve"))
DEVELOPMENT_SET = get_data_path("conll/test2013.m2")
TEST_SET = get_data_path("conll/test2014.m2")
RECIPES = Path(__file__).parents[1] / "recipes"
NEWS_YEARS = (2012, 2013, 2014, 2015, 2016, 2018)
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
# A run of about one epoch ends with its best weights, so it needs no validation before its end.
SHORT_RUN_OPTIONS = {"batch_tokens": 512, "valid_every": 10_000}
SMALL_MODEL_OPTIONS = SHORT_RUN_OPTIONS | {"batch_tokens": 1920}
HELD_OUT_NEWS_COUNT = 3000  # the first news sentences are never used for training or tuning


def write_cached_text(name, load_lines):
    """Return the path of the file `name`, which is written from `load_lines()` if missing."""
    WORK.mkdir(parents=True, exist_ok=True)
    path = WORK / name
    return path if path.exists() else write_lines(path, load_lines())


def prepare_english_text():
    def load_lines():
        names = [f"newstest/newstest{year}.en" for year in NEWS_YEARS] + ["europarl-en-fr/train.en"]
        raw_lines = [line for name in names for line in read_data_lines(name)]
        raw_lines += read_data_lines("tatoeba-en-de/train.en")[:60_000]
        tokenized_lines = [" ".join(tokenize(line)) for line in raw_lines]
        return read_data_lines("mono-en/news.en")[HELD_OUT_NEWS_COUNT:] + tokenized_lines

    return write_cached_text("english.txt", load_lines)


def train_corrector(name, **options):
    """Train or resume the run `name`, print its development scores, and load it."""
    result = tulkur.train_corrector(WORK / name, threads=THREADS, **options)
    print_result(f"{name}, development", margin=result.margin, **result.development)
    return tulkur.Corrector(WORK / name, tokenized=True, threads=THREADS)


def compute_m2_scores(correct_sentences, m2_path):
    outputs = correct_sentences([pair.source for pair in Corpus(m2_path)])
    result = tulkur.evaluate("m2", outputs, [m2_path])
    return {"m2": result.score} | {key: result.details[key] for key in ("precision", "recall")}


def score_english_corrector(name, corrector):
    """Print CoNLL-2014 M2, JFLEG GLEU, the percentage of clean news edited, and ERRANT."""
    sources = read_data_lines("jfleg/dev.src")
    references = [get_data_path(f"jfleg/dev.ref{index}") for index in range(4)]
    gleu = tulkur.evaluate("gleu", corrector.correct(sources), references, source=sources).score
    news = read_data_lines("mono-en/news.en")[:HELD_OUT_NEWS_COUNT]
    edited_count = sum(1 for correction in corrector.stream(news) if correction.edits)
    m2_scores = compute_m2_scores(corrector.correct, TEST_SET)
    print_result(
        f"{name}, test", **m2_scores, gleu=gleu, clean_changed=100 * edited_count / len(news)
    )
    errant_references = WRITE_AND_IMPROVE / "dev.m2"
    outputs = corrector.correct(pair.source for pair in Corpus(errant_references))
    try:
        print(
            tulkur.evaluate(
                "errant", write_lines(WORK / f"{name}.dev", outputs), [errant_references]
            )
        )
    except tulkur.TulkurError as error:
        print(error)


def get_fine_tuning_options():
    """Return options that continue the `synthetic` run, as its own second stage would."""
    pretrained_directory = WORK / "synthetic"
    manifest = json.loads((pretrained_directory / "data/run.json").read_text())
    return manifest["defaults"] | {
        **SMALL_MODEL_OPTIONS,
        "trigrams": True,
        "network": {},
        "init": pretrained_directory / "models/seed-1",
        "optimizer": "muon",
        "learning_rate": 0.02,
        "text": prepare_english_text(),
        "confusions": pretrained_directory / "data/confusions.tsv",
        "lang": "en",
        "annotated": WRITE_AND_IMPROVE / "train.m2",
        "valid": DEVELOPMENT_SET,
    }


def create_hunspell_baseline(language):
    """Return a function that replaces each unknown word by Hunspell's first suggestion."""
    spellchecker = open_hunspell(find_dictionary(language))

    @cache
    def correct_word(word):
        if not word.isalpha() or spellchecker.is_word(word):
            return word
        return next(iter(spellchecker.suggest(word)), word)

    return lambda sentences: [" ".join(map(correct_word, line.split())) for line in sentences]


# The name of each function below is a task name on the command line.


def synthetic():
    """Train from scratch, on synthetic errors only."""
    corrector = train_corrector(
        "synthetic",
        updates=4000,
        text=prepare_english_text(),
        valid=DEVELOPMENT_SET,
        **SMALL_MODEL_OPTIONS,
    )
    score_english_corrector("synthetic", corrector)


def annotated():
    """Fine-tune the `synthetic` task's model on Write & Improve."""
    corrector = train_corrector("annotated", updates=1500, **get_fine_tuning_options())
    score_english_corrector("annotated", corrector)


def t5():
    """Fine-tune flan-t5-base with its recipe."""
    corrector = train_corrector(
        "t5",
        config=RECIPES / "correction-t5.toml",
        text=prepare_english_text(),
        annotated=WRITE_AND_IMPROVE / "train.m2",
        valid=DEVELOPMENT_SET,
    )
    score_english_corrector("t5", corrector)


def train_roberta(name, **options):
    corrector = train_corrector(
        name,
        config=RECIPES / "correction-roberta.toml",
        text=prepare_english_text(),
        annotated=WRITE_AND_IMPROVE / "train.m2",
        valid=DEVELOPMENT_SET,
        **options,
    )
    score_english_corrector(name, corrector)


def roberta():
    """Train an edit tagger with its recipe."""
    train_roberta("roberta")


def combined():
    """Tune a copy of the `roberta` run again, with the model of `t5`."""
    if not (WORK / "combined").exists():
        shutil.copytree(WORK / "roberta", WORK / "combined")
    train_roberta("combined", combine=WORK / "t5")


def ablation():
    """Run a shorter `annotated` task without each method, and score it on the development set."""
    overrides_by_name = {
        "all": {},
        "no-source-dropout": {"source_dropout": 0},
        "no-edit-weight": {"edit_weight": 1},
        "no-pretraining": {
            "init": None,
            "optimizer": None,
            "learning_rate": None,
            "pretraining": 0,
            "network": DEFAULT_NETWORK,
        },
    }
    for name, overrides in overrides_by_name.items():
        options = get_fine_tuning_options() | overrides
        train_corrector(name, updates=1000, **options)


def german():
    """Train without annotated data. Tune on the first 500 sentences, and test on the rest."""
    names = ["tatoeba-en-de/train.de", "multi30k/train.de"]
    names += [f"newstest/newstest{year}.de" for year in NEWS_YEARS]
    text = write_cached_text(
        "german.txt", lambda: [line for name in names for line in read_data_lines(name)]
    )
    blocks = [
        sentence.text
        for sentence in parse_m2(read_data_lines("falko-merlin/dev.m2"), "falko-merlin")
    ]
    development_path = write_lines(WORK / "de.dev.m2", blocks[:500])
    test_path = write_lines(WORK / "de.test.m2", blocks[500:])
    corrector = train_corrector(
        "german",
        updates=800,
        init=XLM_ROBERTA,
        judge=XLM_ROBERTA,
        text=text,
        valid=development_path,
        **SHORT_RUN_OPTIONS,
    )
    print_result("german", **compute_m2_scores(corrector.correct, test_path))
    print_result("  Hunspell", **compute_m2_scores(create_hunspell_baseline("de"), test_path))


def ukrainian():
    """Train on UA-GEC only."""
    corpus = [get_data_path(f"ua-gec/train.{suffix}") for suffix in ("src", "trg")]
    corrector = train_corrector(
        "ukrainian",
        updates=450,
        init=XLM_ROBERTA,
        judge=XLM_ROBERTA,
        annotated=corpus,
        **SHORT_RUN_OPTIONS,
    )
    print_result(
        "ukrainian", **compute_m2_scores(corrector.correct, get_data_path("ua-gec/test.m2"))
    )


if __name__ == "__main__":
    run_tasks(__doc__, synthetic, annotated, t5, roberta, combined, ablation, german, ukrainian)
