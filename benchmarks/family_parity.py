"""Compare each pretrained family in float32 with `transformers`: greedy outputs and forced scores.

The BART tasks use published weights. The others have random weights in a network of width
64, and XLM-RoBERTa's 250,000 subwords, which are mBART's, in the layout of their own family.
Both sides suppress the same control tokens.
"""

import sys
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import transformers
from common import WORK, print_result, read_data_lines, run_tasks
from model_shapes import read_subword_model, write_nllb_tokenizer

import tulkur

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import family_models

SENTENCE_COUNT = 100
BATCH_SIZE = 34
MAX_LENGTH = 32
RANDOM_MAX_LENGTH = 10  # a random network never ends a sentence
BART_SIZES = family_models.BART_SIZES | {"d_model": 64, "max_position_embeddings": 512}
T5_SIZES = family_models.T5_SIZES | {"d_model": 64}
ENGLISH_FILE = "ntrex/ntrex.eng"
SOURCE_FILES = (ENGLISH_FILE, "ntrex/ntrex.zho", "ntrex/ntrex.arb", "ntrex/ntrex.rus")


def compare(label, name, model, pairs, max_length):
    """Print the fraction of identical greedy outputs, and the largest difference in a score."""
    translator = tulkur.Translator(
        model,
        **family_models.FAMILIES[name].languages,
        **{"precision": "float32", "protect": False, "stop_loops": False, "draft": False},
        **{"beam": 1, "min_length": 0, "max_length": max_length},
    )
    sources = [translator.encode_pair(*pair)[0] for pair in pairs]
    outputs = [best.ids for (best,) in translator.engine.search(sources, translator.decoding)]
    scores = list(translator.token_scores(pairs))
    suppressed_ids = translator.engine.model.suppressed_token_ids.tolist()
    del translator
    reference = family_models.Reference(name, model)
    expected_outputs = []
    for batch in batched((source for source, _ in pairs), BATCH_SIZE, strict=False):
        expected_outputs += reference.generate(batch, max_length, suppressed_ids)
    differences = []
    for pair, actual in zip(pairs, scores, strict=True):
        expected = reference.score(*pair)
        has_same_length = len(actual) == len(expected)
        differences.append(
            np.abs(np.subtract(actual, expected)).max() if has_same_length else np.inf
        )
    print_result(
        label,
        sentences=len(pairs),
        identical=sum(map(list.__eq__, outputs, expected_outputs, strict=True)),
        distinct=len(set(map(tuple, outputs))),
        max_score_difference=float(max(differences)),
    )


def read_pairs(source_files):
    """Return news sentences that alternate between `source_files` with German targets."""
    sources = [read_data_lines(name) for name in source_files]
    targets = read_data_lines("ntrex/ntrex.deu")[:SENTENCE_COUNT]
    return [
        (sources[index % len(sources)][index].strip(), target.strip())
        for index, target in enumerate(targets)
    ]


def write_tokenizer(name, directory):
    """Write the tokenizer files of family `name`, and return the number of embedding rows."""
    if name == "nllb":
        write_nllb_tokenizer(directory)
        return 256_206
    proto = read_subword_model()
    if name == "mt5":
        for piece, text in zip(proto.pieces, ("<pad>", "</s>", "<unk>"), strict=False):
            piece.piece = text
            piece.type = piece.UNKNOWN if text == "<unk>" else piece.CONTROL
    elif name == "madlad":
        proto.pieces.add(piece="<2de>", type=proto.SentencePiece.USER_DEFINED)
    tokenizer = family_models.create_tokenizer(name, directory, proto.SerializeToString())
    tokenizer.save_pretrained(directory)
    return len(tokenizer) + family_models.M2M100_EXTRA_ROWS


def compare_random_model(name):
    """Write a model of family `name` with random weights, and compare it."""
    directory = WORK / f"parity-{name}"
    if not (directory / "model.safetensors").is_file():
        directory.mkdir(exist_ok=True)
        row_count = write_tokenizer(name, directory)
        config = family_models.create_config(name, row_count, BART_SIZES, T5_SIZES)
        family_models.create_network(config).save_pretrained(directory)
    pairs = read_pairs(SOURCE_FILES)
    compare(f"{name}, random", name, directory, pairs, RANDOM_MAX_LENGTH)


def bart_base():
    pairs = read_pairs([ENGLISH_FILE])
    compare("bart-base", "bart", "facebook/bart-base", pairs, MAX_LENGTH)


def bart_large_cnn():
    pairs = read_pairs([ENGLISH_FILE])
    compare("bart-large-cnn", "bart", "facebook/bart-large-cnn", pairs, MAX_LENGTH)


def create_random_task(name):
    """Return a task for `run_tasks` that has the family's name."""
    task = partial(compare_random_model, name)
    task.__name__ = name
    return task


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    random_tasks = [create_random_task(name) for name in family_models.FAMILIES if name != "bart"]
    run_tasks(__doc__, bart_base, bart_large_cnn, *random_tasks)
