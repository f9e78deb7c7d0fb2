"""One en-de and en-fr model on Multi30k, against a separate model for each direction.

Each separate model gets $UPDATES updates, and the joint model as many as both together, with the
same preset and batch size. Runs are kept in $WORK, so repeating the benchmark only rescores them.
"""

import os
import time
from statistics import fmean

from common import WORK, get_data_path, print_result, read_data_lines
from py3langid.langid import MODEL_FILE, LanguageIdentifier

import tulkur

UPDATES = int(os.environ.get("UPDATES", "800"))
THREADS = int(os.environ.get("THREADS", "1"))
TARGET_LANGUAGES = ("de", "fr")


def list_corpora(split, target_languages):
    return [
        [get_data_path(f"multi30k/{split}.{language}") for language in ("en", target_language)]
        for target_language in target_languages
    ]


def train_model(target_languages):
    """Train a model from English to `target_languages`, and return its directory."""
    first_corpus, *other_corpora = list_corpora("train", target_languages)
    update_count = UPDATES * len(target_languages)
    name = f"en-{'+'.join(target_languages)}-{update_count}"
    start_time = time.process_time()
    result = tulkur.train(
        first_corpus,
        WORK / name,
        corpora=other_corpora,
        valid_corpora=list_corpora("val", target_languages),
        preset="tiny",
        batch_tokens=1024,
        updates=update_count,
        valid_every=update_count,
        metric="cross-entropy",
        threads=THREADS,
    )
    print_result(name, cpu_seconds=time.process_time() - start_time)
    return result.model


def score_model(name, model_directory, target_language, identifier):
    """Print the test2016 scores, and the percentage of lines that are in `target_language`."""
    translator = tulkur.Translator(
        model_directory, target_language=target_language, threads=THREADS
    )
    translations = translator.translate(read_data_lines("multi30k/test2016.en"), warn=False)
    references = read_data_lines(f"multi30k/test2016.{target_language}")
    languages = [language for language, _ in map(identifier.classify, translations)]
    print_result(
        f"{name}, en-{target_language}",
        bleu=tulkur.evaluate("bleu", translations, [references]).score,
        chrf=tulkur.evaluate("chrf", translations, [references]).score,
        right_language=100 * fmean(language == target_language for language in languages),
    )


def compare_models():
    """Train the three models, and score each direction."""
    joint_model = train_model(TARGET_LANGUAGES)
    separate_models = {language: train_model([language]) for language in TARGET_LANGUAGES}
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(["en", *TARGET_LANGUAGES])
    for language, separate_model in separate_models.items():
        score_model("joint", joint_model, language, identifier)
        score_model("separate", separate_model, language, identifier)


if __name__ == "__main__":
    compare_models()
