"""Every reader returns a result or raises `TulkurError` on a randomly mutated file.

The environment variable FUZZ_ROUNDS sets the number of mutations of n_best file.
"""

import os
import random
from contextlib import suppress
from functools import partial

import pytest
from corpus_files import CORPUS_FILES, PAIRS
from documents import SAMPLES, rewrite_document
from factories import get_toy_tokenizer, make_random_model

from tulkur import TulkurError, evaluate
from tulkur.checkpoints.shortlist import read_shortlist
from tulkur.correction.confusions import read_confusions
from tulkur.formats.corpus import Corpus
from tulkur.formats.dictionary import read_dictionary, read_glossary_entries
from tulkur.formats.document import read_document
from tulkur.pipeline.project import read_project
from tulkur.training.settings import TrainingSettings, merge_config_file
from tulkur.translation.rescoring import read_n_best
from tulkur.utils.lines import read_lines

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 200))
FRAGMENTS = [
    *"<>&\"'\\\n\r\t*[]%{}|=,;:#-\0 ²ß\u2028",
    "9" * 30,
    "nan",
    "1e999",
    "[]",
    "{}",
    "true",
]
M2 = "S a b c\nA 0 1|||R|||x||y|||REQUIRED|||-NONE-|||0\nA 3 3|||M|||d|||REQUIRED|||-NONE-|||1\n"
TRAINING_TOML = 'time = "5m"\nmix = [1, 2]\nnetwork = { layers = 2, type = "rnn" }\nseed = 3\n'
SUBWORDS = get_toy_tokenizer().tokens[300:304]
MODEL = make_random_model()


def copy_corpus(path):
    corpus = Corpus(path)
    with corpus.open_writer(path.with_name("copy")) as write_pair:
        for pair in corpus:
            write_pair(pair)


def read_and_rewrite_document(format, path):
    rewrite_document(read_document(path, format, "utf-8"), format)


def read_training_settings(path):
    TrainingSettings(**merge_config_file({}, path, TrainingSettings, "train"))


READERS = {name: (text, copy_corpus) for name, text in (CORPUS_FILES | {"errors.m2": M2}).items()}
READERS |= {
    f"{index}.{format}": (text, partial(read_and_rewrite_document, format))
    for index, (format, text) in enumerate(SAMPLES)
}
READERS |= {
    "terms.csv": (
        "en,de\nhull,Rumpf\nbig sail,Segel\n",
        lambda path: read_glossary_entries(path, ("en", "de"), None),
    ),
    "words.dix": (
        '<dictionary><section><e><p><l>a<s n="n"/></l><r>b<b/>c</r></p></e></section></dictionary>',
        lambda path: read_dictionary(path, "utf-8", PAIRS),
    ),
    "gold.m2": (M2, lambda path: evaluate("m2", ["x b c"], [path])),
    "gold.links": ("0-0 1?2\n3-4:0.5\n", lambda path: evaluate("aer", ["0-0", ""], [path])),
    "list.nbest": (
        "0 ||| a b ||| 0-0 ||| F0= -1 F1= -2 ||| -3\n1 ||| c ||| F0= -1 F1= -2 ||| -3\n",
        lambda path: [
            n_best.rank_candidates([1, 1]) for n_best in read_n_best(read_lines(path), "list")
        ],
    ),
    "list.s2t": (
        "".join(f"{subword} {subword} 0.5\n" for subword in SUBWORDS),
        lambda path: read_shortlist(path, MODEL, 10, 10),
    ),
    "confusions.tsv": ("a\tb c\nd\te\n", read_confusions),
    "train.toml": (TRAINING_TOML, read_training_settings),
    "marian.yml": (
        "type: transformer\ntask: transformer-base\ndim-vocabs: [800, 800]\nafter: 5ku\n"
        "mini-batch-words: 10\noptimizer-delay: 2\nvalid-metrics:\n  - bleu\nenc-depth: 2\n",
        read_training_settings,
    ),
    "project.toml": (
        f'corpus = ["a", "b"]\ntest = "t"\nfilter.keep = 0.5\n[train]\n{TRAINING_TOML}',
        lambda path: read_project(path, "out", {}),
    ),
}


def mutate_bytes(sample, generator):
    """Return `sample` with up to four random insertions, deletions or replacements."""
    data = sample
    for _ in range(generator.randint(1, 4)):
        offset = generator.randrange(len(data) + 1)
        excerpt_start = generator.randrange(len(sample))
        excerpt = sample[excerpt_start : excerpt_start + 9]
        fragment = generator.choice(FRAGMENTS).encode()
        inserted = generator.choice([b"", excerpt, fragment, fragment, generator.randbytes(1)])
        deleted_count = generator.choice([0, 0, 1, 2, 3, 8])
        data = data[:offset] + inserted + data[offset + deleted_count :]
    return data


@pytest.mark.parametrize("name", READERS)
def test_mutated_file_gives_a_result_or_a_tulkur_error(name, tmp_path):
    text, read_file = READERS[name]
    path = tmp_path / name
    generator = random.Random(0)
    path.write_text(text, "utf-8")
    read_file(path)
    accepted_count = 0
    for _ in range(ROUNDS):
        path.write_bytes(mutate_bytes(text.encode(), generator))
        with suppress(TulkurError):
            read_file(path)
            accepted_count += 1
    assert accepted_count
