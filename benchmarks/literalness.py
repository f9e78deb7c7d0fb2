"""How well `prune` distinguishes literal translations from free ones, and how it scales.

Each task adds its test pairs to a corpus, prunes it with default settings, and reads scores.tsv.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import eflomal_peer as eflomal
import numpy as np
from common import (
    LABSE,
    MINILM,
    TULKUR,
    measure_command,
    print_result,
    read_data_lines,
    run_tasks,
    write_distinct_pairs,
    write_lines,
)
from filtering_data import read_score_columns

import tulkur
from tulkur.filtering.literalness.measures import MeasuredChunk, list_chunk_paths
from tulkur.filtering.literalness.scorer import LiteralnessScorer, read_corpus_info
from tulkur.filtering.literalness.selection import mark_word_for_word
from tulkur.filtering.literalness.settings import PruningSettings
from tulkur.formats.corpus import Corpus
from tulkur.settings import count_available_cores
from tulkur.text.words import split_words
from tulkur.utils.parallel import Pool

EVEN_LINES = slice(1, None, 2)
FAROESE_VERSE = (
    "Gud gjørdi tá hvølvið og skilti vatnið undir hvølvinum frá vatninum yvir hvølvinum. "
    "Og so varð."
)
FREE_TRANSLATION = (
    "Þá gjörði Guð festinguna og greindi vötnin sem voru undir festingunni frá þeim vötnum "
    "sem voru yfir henni. Og það varð svo."
)
CLOSE_TRANSLATION = (
    "Guð gjörði þá festinguna og greindi vötnin undir festingunni frá vötnum yfir henni. "
    "Og svo varð."
)


def run_prune(sources, targets, **options):
    """Prune the pairs, and return the columns of scores.tsv."""
    with TemporaryDirectory() as directory:
        corpus = (
            write_lines(Path(directory, "source"), sources),
            write_lines(Path(directory, "target"), targets),
        )
        result = tulkur.prune_corpus(corpus, Path(directory, "out"), **options)
        return read_score_columns(result.output_directory)


def compute_ranks(values):
    """Return the rank of each value. Ties get their mean rank."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[indices]


def compute_spearman(values, other_values):
    return float(np.corrcoef(compute_ranks(values), compute_ranks(other_values))[0, 1])


def compute_literal_fraction(source, target, relations):
    """Return the fraction of a pair's words that are in a relation labeled literal."""
    literal_words = set()
    for relation in relations.split():
        source_indices, target_indices, label, *_ = relation.split(":")
        if label == "literal":
            for side, indices in enumerate((source_indices, target_indices)):
                literal_words.update((side, index) for index in indices.split(",") if index)
    return len(literal_words) / len(f"{source} {target}".split())


def compute_win_rate(sources, literal_targets, free_targets):
    """Return the percentage of sources whose literal target scores above their free target."""
    scores = run_prune(sources * 2, literal_targets + free_targets)["score"]
    literal_scores, free_scores = scores.reshape(2, -1)
    return float(100 * np.mean(literal_scores > free_scores))


def read_tokenized_europarl(language):
    return [
        " ".join(split_words(line)) for line in read_data_lines(f"europarl-en-fr/train.{language}")
    ]


def read_ted():
    """Return the sources, the targets, and each pair's fraction of words labeled literal."""
    sources, targets, relations = (
        read_data_lines(f"ted-relations-en-fr/ted.{suffix}") for suffix in ("en", "fr", "rel")
    )
    labels = np.array(list(map(compute_literal_fraction, sources, targets, relations, strict=True)))
    return sources, targets, labels


def report_ted(name, columns, labels, **figures):
    """Print the figures of the even lines. `columns` starts with the pairs that have `labels`."""
    columns = {name: column[: len(labels)][EVEN_LINES] for name, column in columns.items()}
    labels = labels[EVEN_LINES]
    is_word_for_word = mark_word_for_word(columns)
    print_result(
        f"ted, even lines, {name}",
        spearman=compute_spearman(columns["score"], labels),
        **figures,
        score_with_length=compute_spearman(columns["score"], columns["source_words"]),
        labels_with_length=compute_spearman(labels, columns["source_words"]),
        strict_pairs=np.count_nonzero(is_word_for_word),
        literal_words_in_strict=labels[is_word_for_word].mean(),
        literal_words_in_all=labels.mean(),
    )


def score_first_pairs(sources, targets, pair_count, **options):
    """Return the columns that `prune` gives the first pairs, without scoring the others."""
    settings = PruningSettings(**options)
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)

        def write_corpus(end):
            sides = {f"source-{end}": sources[:end], f"target-{end}": targets[:end]}
            paths = [write_lines(directory / name, lines) for name, lines in sides.items()]
            return Corpus(paths, settings)

        corpus = write_corpus(len(sources))
        scorer = LiteralnessScorer(read_corpus_info(corpus, settings), settings)
        scorer.prepare_run(corpus, directory)
        pool = Pool(count_available_cores(), allow_processes=False)
        scorer.score_corpus(write_corpus(pair_count), pool, directory)
        chunks = [MeasuredChunk.read(path).measures for path in list_chunk_paths(directory)]
    table = np.concatenate([chunk.table for chunk in chunks])
    return dict(zip(chunks[0].column_names, table.T, strict=True))


def report_ted_with_encoder(encoder):
    sources, targets, labels = read_ted()
    options = {"tokenized": True, "encoder": encoder}
    report_ted(f"{encoder}, alone", run_prune(sources, targets, **options), labels)
    corpus = (sources + read_tokenized_europarl("en"), targets + read_tokenized_europarl("fr"))
    columns = score_first_pairs(*corpus, len(labels), **options)
    report_ted(f"{encoder}, with Europarl", columns, labels)


# A task's function name is its name on the command line.


def ted():
    """Correlation with human labels on the even lines. The score was developed on the odd ones."""
    sources, targets, labels = read_ted()
    corpus = (sources + read_tokenized_europarl("en"), targets + read_tokenized_europarl("fr"))
    *_, peer_scores = eflomal.run(*corpus)
    peer_spearman = compute_spearman(peer_scores[: len(labels)][EVEN_LINES], labels[EVEN_LINES])
    report_ted("with Europarl", run_prune(*corpus, tokenized=True), labels, eflomal=peer_spearman)


def ted_labse():
    report_ted_with_encoder(LABSE)


def ted_minilm():
    report_ted_with_encoder(MINILM)


def paraphrases():
    """WMT19's references against their free paraphrases."""
    stem = "wmt19-paraphrased/newstest2019"
    sources = read_data_lines(f"{stem}.en")
    for name in ("wmt", "ar"):
        references = read_data_lines(f"{stem}.{name}.de")
        paraphrased_references = read_data_lines(f"{stem}.{name}-paraphrased.de")
        win_rate = compute_win_rate(sources, references, paraphrased_references)
        print_result(f"wmt19 {name}", percent=win_rate)


def bibles():
    """A literal Bible against a free one, and two translations of one Faroese verse."""
    versions = (read_data_lines(f"bible/bible.{name}") for name in ("es", "en-ylt", "en-bbe"))
    print_result("Young's above Basic English", percent=compute_win_rate(*versions))
    faroese, icelandic = (read_data_lines(f"bible-fo-is/john-acts.{side}") for side in ("fo", "is"))
    free_score, close_score = (
        run_prune([*faroese, FAROESE_VERSE], [*icelandic, verse])["score"][-1]
        for verse in (FREE_TRANSLATION, CLOSE_TRANSLATION)
    )
    print_result("Faroese verse", freer=free_score, closer=close_score)


def ntrex():
    """A direct translation, against two sides that were each translated from English."""
    names = ("score", "reproducibility", "unaligned_source", "crossings", "kendall_tau")
    for languages in (("eng", "spa"), ("spa", "ita"), ("spa", "por")):
        sources, targets = (read_data_lines(f"ntrex/ntrex.{language}") for language in languages)
        columns = run_prune(sources, targets)
        print_result("-".join(languages), **{name: columns[name].mean() for name in names})
        scores = columns["score"]
        indices = [i for i in np.argsort(scores) if 8 <= columns["source_words"][i] <= 12]
        for index in (indices[len(indices) // 20], indices[-len(indices) // 20]):  # 5% and 95%
            print(f"  line {index + 1}, {scores[index]:.2f}: {sources[index]} ||| {targets[index]}")


def scale():
    """Time and peak memory on large corpora."""
    for pair_count in (500_000, 2_000_000):
        with TemporaryDirectory() as directory:
            corpus = write_distinct_pairs("europarl", pair_count, Path(directory))
            command = [*TULKUR, "prune", *corpus, "--out", Path(directory, "out")]
            seconds, megabytes = measure_command(command)
        print_result(f"{pair_count:,} pairs", seconds=seconds, megabytes=megabytes)


if __name__ == "__main__":
    run_tasks(__doc__, ted, ted_labse, ted_minilm, paraphrases, bibles, ntrex, scale)
