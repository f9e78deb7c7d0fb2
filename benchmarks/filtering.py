"""How well `filter` distinguishes noise from translations.

The first task that needs models trains them on the last 80,000 pairs of Europarl, in $WORK, and the
other tasks reuse them. $TIME is the training budget, both there and in the `bootstrap` task.
"""

import os
from itertools import compress
from pathlib import Path

import eflomal_peer as eflomal
import numpy as np
from common import print_result, run_tasks
from filtering_data import (
    BAD,
    CLEAN,
    GOOD,
    HELD_OUT_NOISE_TYPES,
    compute_auc,
    compute_f1,
    create_unseen_corruptions,
    make_noisy_europarl,
    read_europarl,
    read_pairs,
    read_paracrawl,
    read_refresd,
    read_score_columns,
    write_corpus,
)

import tulkur
from tulkur.text.words import split_words

WORK_DIRECTORY = Path(os.environ.get("WORK", "work"))
TIME_BUDGET = os.environ.get("TIME", "10m")
NOISY_PAIR_COUNT = 20_000
LENGTH_BINS = {
    "1-5": (1, 5),
    "6-10": (6, 10),
    "11-20": (11, 20),
    "21-40": (21, 40),
    "41+": (41, 999),
}
EVEN_LINES = slice(1, None, 2)


def run_filter(name, pairs, **options):
    """Filter `pairs` in the directory `name`, and return the columns of scores.tsv."""
    corpus = write_corpus(WORK_DIRECTORY / name, pairs)
    result = tulkur.filter_corpus(corpus, WORK_DIRECTORY / name, **options)
    return read_score_columns(result.output_directory)


def write_clean_corpus():
    return write_corpus(WORK_DIRECTORY / "clean", read_europarl()[NOISY_PAIR_COUNT:])


def filter_with_clean_corpus(pairs, **options):
    """Filter the pairs of `make_noisy_europarl`. The first call trains the shared models."""
    if not options.get("fast"):
        options["time"] = TIME_BUDGET
    return run_filter("noisy", pairs, clean=write_clean_corpus(), **options)


def prepare_shared_models():
    """Train the shared models if they do not exist, and return the options that reuse them."""
    pairs, _ = make_noisy_europarl()
    filter_with_clean_corpus(pairs)
    models_directory = WORK_DIRECTORY / "noisy/models"
    models = {f"{role}_model": models_directory / role for role in ("forward", "backward")}
    return models | {"clean": write_clean_corpus(), "skip": ["domain"]}


def report_rejection_rates(name, columns, noise_types):
    is_rejected = columns["kept"] == 0
    rates_by_type = {
        noise_type: 100 * is_rejected[noise_types == noise_type].mean()
        for noise_type in sorted(set(noise_types.tolist()))
    }
    print_result(name, f1=compute_f1(is_rejected, noise_types), **rates_by_type)
    word_counts = columns["source_words"]
    rates_by_length = {}
    for label, (min_words, max_words) in LENGTH_BINS.items():
        is_in_bin = (word_counts >= min_words) & (word_counts <= max_words)
        rates_by_length[label] = 100 * is_rejected[is_in_bin & (noise_types == CLEAN)].mean()
    print_result("  clean rejected", **rates_by_length)


# A task's function name is its name on the command line.


def noise():
    """Synthetic noise, with a clean corpus."""
    pairs, noise_types = make_noisy_europarl()
    for name, options in (
        ("with clean text", {"fast": True}),
        ("  and models", {}),
        ("  paper", {"formula": "paper"}),
    ):
        report_rejection_rates(name, filter_with_clean_corpus(pairs, **options), noise_types)


def unseen():
    """Other types of synthetic noise, with a clean corpus and default options."""
    pairs, noise_types = make_noisy_europarl(create_unseen_corruptions)
    columns = run_filter("unseen", pairs, clean=write_clean_corpus())
    report_rejection_rates("six other noise types", columns, noise_types)
    # A third of the clean pairs, so that half of the pairs are noise here too.
    is_included = (noise_types == CLEAN) & (np.arange(len(pairs)) % 3 == 0)
    is_included |= np.isin(noise_types, HELD_OUT_NOISE_TYPES)
    f1 = compute_f1(columns["kept"][is_included] == 0, noise_types[is_included])
    print_result("  held-out types", f1=f1)


def bootstrap():
    """Synthetic noise, without a clean corpus."""
    pairs, noise_types = make_noisy_europarl()
    for name, options in (
        ("no clean text", {"fast": True}),
        ("  and models", {"time": TIME_BUDGET}),
    ):
        report_rejection_rates(name, run_filter("bootstrap", pairs, **options), noise_types)


def clean():
    """The false rejection rate on corpora without noise."""
    corpora = {
        "europarl": read_europarl()[:NOISY_PAIR_COUNT],
        "news": read_pairs("ntrex/ntrex.eng", "ntrex/ntrex.fra"),
    }
    for name, pairs in corpora.items():
        columns = run_filter(f"{name}-fast", pairs, clean=write_clean_corpus())
        report_rejection_rates(f"wholly clean {name}", columns, np.full(len(pairs), CLEAN))


def read_labeled_sets():
    return {"refresd": read_refresd(), "paracrawl": read_paracrawl()}


def people():
    """Human labels. The sets have no development split, so the even lines were held out."""
    for name, (pairs, labels) in read_labeled_sets().items():
        options = prepare_shared_models()
        fast_options = {"clean": options["clean"], "skip": ["domain"], "fast": True}
        uncascaded_columns = run_filter(f"{name}-all", pairs, cascade=False, **options)
        system_scores = {
            "models": run_filter(name, pairs, **options)["score"],
            "fast": run_filter(name, pairs, **fast_options)["score"],
            "paper": run_filter(name, pairs, formula="paper", **options)["score"],
            "adequacy alone": np.nan_to_num(uncascaded_columns["adequacy"]),
        }
        for subset_name, subset in (("all", slice(None)), ("even", EVEN_LINES)):
            aucs = {
                system: compute_auc(scores[subset], labels[subset])
                for system, scores in system_scores.items()
            }
            print_result(f"{name}, {subset_name}", **aucs)


def people_peer():
    """eflomal's score against the same human labels."""
    labeled_sets = read_labeled_sets()
    pairs = [pair for set_pairs, _ in labeled_sets.values() for pair in set_pairs]
    pairs += read_europarl()[NOISY_PAIR_COUNT:]
    sides = ([" ".join(split_words(text)) for text in side] for side in zip(*pairs, strict=True))
    *_, all_scores = eflomal.run(*sides)
    start = 0
    for name, (_, labels) in labeled_sets.items():
        scores = np.array(all_scores[start : start + len(labels)])
        start += len(labels)
        even_auc = compute_auc(scores[EVEN_LINES], labels[EVEN_LINES])
        print_result(f"eflomal, {name}", all=compute_auc(scores, labels), even=even_auc)


def domain():
    """The domain score of Europarl against that of the Bible and of captions.

    English is the target because the Bible has no French side. Its source is Spanish, so the
    cascade is disabled.
    """
    pair_count = 5000
    corpora = {
        "europarl": [pair[::-1] for pair in read_europarl()[:pair_count]],
        "bible": read_pairs("bible/bible.es", "bible/bible.en-bbe")[::5][:pair_count],
        "captions": read_pairs("multi30k/train.fr", "multi30k/train.en")[:pair_count],
    }
    options = prepare_shared_models()
    english_path, _ = options["clean"]
    scores = run_filter(
        "domain",
        [pair for pairs in corpora.values() for pair in pairs],
        domain=english_path,
        forward_model=options["backward_model"],
        backward_model=options["forward_model"],
        skip=["language"],
        cascade=False,
        time="90s",
    )["domain"]
    corpus_scores = dict(zip(corpora, scores.reshape(len(corpora), -1), strict=True))
    in_domain_scores = corpus_scores.pop("europarl")
    labels = np.repeat([GOOD, BAD], pair_count)
    aucs = {
        name: compute_auc(np.concatenate([in_domain_scores, other_scores]), labels)
        for name, other_scores in corpus_scores.items()
    }
    print_result("domain", auc=compute_auc(scores, np.repeat([GOOD, BAD, BAD], pair_count)), **aucs)


def translation():
    """BLEU on Europarl's test set of models that are trained for two minutes on each subset."""
    pairs, noise_types = make_noisy_europarl()
    subsets = {
        "all": pairs,
        "filtered": list(compress(pairs, filter_with_clean_corpus(pairs, keep=0.5)["kept"] == 1)),
        "uncorrupted": list(compress(pairs, noise_types == CLEAN)),
    }
    sources, references = map(list, zip(*read_europarl("test"), strict=True))
    validation_corpus = write_corpus(WORK_DIRECTORY / "valid", read_europarl("dev")[:500])
    for name, subset in subsets.items():
        corpus = write_corpus(WORK_DIRECTORY / name, subset)
        model_directory = WORK_DIRECTORY / f"model-{name}"
        model = tulkur.train(corpus, model_directory, valid=validation_corpus, time="2m").model
        hypotheses = tulkur.Translator(model).translate(sources)
        bleu = tulkur.evaluate("bleu", hypotheses, [references]).score
        print_result(name, pairs=len(subset), bleu=bleu)


if __name__ == "__main__":
    run_tasks(__doc__, noise, unseen, bootstrap, clean, people, people_peer, domain, translation)
