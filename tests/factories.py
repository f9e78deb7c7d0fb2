"""Small models and corpora, made from a seed."""

import csv
import json
import random
from functools import cache

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.networks.base import get_config_class
from tulkur.networks.initialization import initialize_weights
from tulkur.networks.inputs import join_streams
from tulkur.networks.scorer import create_scorer
from tulkur.text.tokenizer import WordLevelTokenizer
from tulkur.training.vocabulary import learn_vocabulary

VARIANTS = {
    "default": {},
    "marian": {
        "norm_position": "post",
        "final_norm": False,
        "positions": "sinusoidal-marian",
        "activation": "swish",
    },
    "t5": {
        "norm": "rms",
        "positions": "relative",
        "relative_buckets": 8,
        "relative_distance": 10,
        "gated": True,
        "activation": "gelu-tanh",
        "bias": False,
        "output_bias": False,
        "scale_output": True,
        "tied": "inputs",
        "start_token": 3,
    },
    "odd sizes": {
        "width": 22,
        "heads": 3,
        "head_width": 7,
        "feed_forward": 37,
        "gated": True,
        "positions": "learned",
        "norm_position": "post",
        "activation": "gelu",
        "tied": "none",
    },
    "wide heads": {"width": 80, "heads": 2, "activation": "gelu-sigmoid", "tied": "output"},
    "shaw": {"positions": "shaw", "relative_distance": 3, "heads": 3, "head_width": 20},
    "ssru": {"decoder": "ssru"},
    "average": {"decoder": "average", "average_feed_forward": 40},
    "average, post-norm": {"decoder": "average", "norm_position": "post", "final_norm": False},
    "two sources with factors": {"sources": 2, "factor_vocabularies": [9]},
    "rnn": {"type": "rnn"},
    "deep rnn": {
        "type": "rnn",
        "layers": 2,
        "stacking": "alternating",
        "norm": "layer",
        "encoder_transition": 2,
        "base_transition": 3,
        "high_transition": 2,
    },
    "nematus": {
        "type": "rnn",
        "width": 22,
        "state": 19,
        "layers": 2,
        "stacking": "alternating-nematus",
        "norm": "layer-nematus",
        "encoder_transition": 2,
        "base_transition": 3,
        "deep_context": True,
        "tied": "none",
        "source_width": 15,
        "factor_vocabularies": [9, 9],
        "scale_embeddings": False,
    },
    "lstm, two sources": {"type": "rnn", "cell": "lstm", "sources": 2, "decoder_layers": 2},
    "rnn language model": {"type": "rnn", "encoder_layers": 0},
    "hard attention": {"type": "rnn", "attention": "hard"},
}
SIZES = {
    "transformer": {"layers": 2, "width": 32, "heads": 2, "feed_forward": 48},
    "rnn": {"width": 32, "state": 48},
}


def _make_words(letters, seed):
    generator = random.Random(seed)
    return ["".join(generator.choices(letters, k=3 + n % 4)) + letters[n % 7] for n in range(40)]


SOURCE_WORDS = _make_words("abdefgi", 1)
TARGET_WORDS = _make_words("lmnoprs", 2)
LEXICON = dict(zip(SOURCE_WORDS, TARGET_WORDS, strict=True))


def make_toy_pairs(count, seed=0, longest=7):
    """A language whose words are translated one by one, in order."""
    generator = random.Random(seed)
    sources = (generator.sample(SOURCE_WORDS, generator.randint(3, longest)) for _ in range(count))
    return [(" ".join(words), " ".join(map(LEXICON.get, words))) for words in sources]


def write_sides(directory, pairs, stem="train"):
    paths = [directory / f"{stem}.{side}" for side in ("xx", "yy")]
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return paths


def read_scores(directory):
    with (directory / "scores.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def read_log_records(directory, event):
    records = map(json.loads, (directory / "log.jsonl").read_text().splitlines())
    return [record for record in records if record["event"] == event]


@cache
def get_toy_tokenizer():
    return learn_vocabulary(make_toy_pairs(300), 620)


def make_random_model(variant="default", seed=0, **changes):
    """With every weight random, and an end token likely enough that sentences do end."""
    vocabulary = get_toy_tokenizer()
    generator = np.random.default_rng(seed)
    fields = VARIANTS[variant] | changes
    network_type = fields.pop("type", "transformer")
    config = get_config_class(network_type).preset(
        "tiny", vocabulary.size, **SIZES[network_type] | fields
    )
    weights = {
        name: weight * (2 if weight.ndim == 2 and network_type != "rnn" else 1)
        + generator.normal(0, 0.1, weight.shape)
        for name, weight in initialize_weights(config, seed).items()
    }
    if config.output_bias:
        weights["output.bias"][vocabulary.eos_id] = 4
    weights = {name: weight.astype(np.float32) for name, weight in weights.items()}
    values = WordLevelTokenizer(["</s>", "<unk>", *"abcdefg"])
    factors = [values] * len(config.factor_vocabularies)
    return Model(config, weights, vocabulary, vocabulary, factors=factors)


def create_test_scorer(model, precision):
    config = model.config
    if precision == "int8":
        from tulkur.ops.cpu.session import Int8Session
        from tulkur.ops.cpu.tape import WorkStealingPool
        from tulkur.ops.cpu.weights import Int8Weights

        return create_scorer(
            config, Int8Session(Int8Weights(model.weights), config.head, WorkStealingPool(1), 0), 0
        )
    from tulkur.ops.reference.session import ReferenceSession, move_weights_to_device

    weights = move_weights_to_device(model.weights, "cpu", precision)
    return create_scorer(config, ReferenceSession(weights, config.head), 0)


def make_random_ids(count, seed=0, longest=40):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, longest, count)
    return [[*generator.integers(2, get_toy_tokenizer().size, n).tolist(), 0] for n in lengths]


def make_random_sources(model, count, seed=0, longest=40):
    """With as many sources and factors as the model reads."""
    sources = [make_random_ids(count, seed + 100 * n, longest) for n in range(model.config.sources)]
    return [
        join_streams(
            [
                stream
                for ids in sentence_sources
                for stream in (ids, *([t % 9 for t in ids] for _ in model.factors))
            ]
        )
        for sentence_sources in zip(*sources, strict=True)
    ]


TINY_CORRECTOR = {
    "network": {"layers": 1, "width": 64, "heads": 2},
    "batch_tokens": 384,
    "threads": 1,
}
TINY_CORRECTOR |= {"lang": "xx", "vocabulary_size": 500, "dropout": 0, "valid_every": 1000}


def make_correct_sentence(seed):
    """A language in which words keep the order of the word list, and follow "le"."""
    generator = random.Random(seed)
    start = generator.randrange(30)
    return f"le {' '.join(SOURCE_WORDS[start : start + generator.randint(4, 9)])} ."


def make_incorrect_sentence(seed):
    return make_correct_sentence(seed).replace("le ", "la ", 1)
