"""Fine-tuning pretrained multilingual models, and adding languages to them."""

from functools import cache

import numpy as np
import pytest
from factories import make_toy_pairs
from family_models import write_family
from toy_tasks import SMALL_TRANSFORMER, TRAINING_OPTIONS

import tulkur
from tulkur import Translator, TulkurError
from tulkur.checkpoints.registry import load_model
from tulkur.training.dataset import Shard
from tulkur.training.new_language import add_new_languages
from tulkur.training.run_directory import TrainingDirectory
from tulkur.training.settings import TrainingSettings

PAIRS = make_toy_pairs(40, longest=3)
OPTIONS = TRAINING_OPTIONS | {"updates": 1}
NEW_LETTERS = str.maketrans("lm", "ɮŋ")


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    return cache(lambda name: write_family(name, tmp_path_factory.mktemp(name)))


def write_corpus(directory, suffixes, pairs=PAIRS):
    paths = [directory / f"{'-'.join(suffixes)}.{suffix}" for suffix in suffixes]
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("\n".join(lines) + "\n", "utf-8")
    return paths


def read_shard_tags(run_directory, shard_index):
    """Return the language tokens that start the sources of a shard."""
    directory = TrainingDirectory(run_directory)
    tokenizer = load_model(run_directory).source
    names = {token_id: token for token, token_id in tokenizer.language_tokens.items()}
    return {
        "".join(names.get(token_id, "") for token_id in example.source.tolist())
        for example in Shard(directory.get_shard_stem(shard_index))
    }


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("nllb", [">>deu_Latn<<>>eng_Latn<<", ">>zho_Hans<<>>fra_Latn<<"]),
        ("mbart50", [">>de_DE<<>>en_XX<<", ">>zh_CN<<>>fr_XX<<"]),
        ("madlad", [">>de<<", ">>zh<<"]),
    ],
)
def test_each_corpus_gets_its_tags(get_directory, tmp_path, family, expected):
    german, chinese = (write_corpus(tmp_path, codes) for codes in (("en", "de"), ("fr", "zh")))
    result = tulkur.train(
        german, tmp_path / "run", corpora=[chinese], init=get_directory(family), **OPTIONS
    )
    assert [read_shard_tags(result.model, index) for index in (0, 1)] == [
        {tags} for tags in expected
    ]
    languages = {"source_language": "de", "target_language": "fr"}
    assert Translator(result.model, precision="float32", **languages).prompt.is_complete


def test_one_corpus_sets_the_default_direction(get_directory, tmp_path):
    options = OPTIONS | {"init": get_directory("nllb")}
    result = tulkur.train(write_corpus(tmp_path, ("de", "fr")), tmp_path / "run", **options)
    assert read_shard_tags(result.model, 0) == {">>fra_Latn<<>>deu_Latn<<"}
    assert Translator(result.model, precision="float32").languages == ("de", "fr")


@pytest.mark.parametrize(
    ("suffixes", "new_language", "message"),
    [
        (("src", "tgt"), [], "languages of the corpus are unknown"),
        (("en", "gsw"), [], "no language gsw.*NEW:RELATED"),
        (("en", "gsw"), ["gws:de"], "no corpus is in gws"),
        (("en", "de"), ["de:nl"], "already has deu_Latn"),
    ],
)
def test_invalid_languages_raise(get_directory, tmp_path, suffixes, new_language, message):
    options = OPTIONS | {"init": get_directory("nllb"), "new_language": new_language}
    with pytest.raises(TulkurError, match=message):
        tulkur.train(write_corpus(tmp_path, suffixes), tmp_path / "run", **options)


def test_a_new_model_does_not_inherit_the_languages_of_its_vocabulary(get_directory, tmp_path):
    options = OPTIONS | {"vocabulary": get_directory("nllb"), "network": SMALL_TRANSFORMER}
    corpus = write_corpus(tmp_path, ("en", "de"))
    result = tulkur.train(corpus, tmp_path / "run", langs=("en", "de"), **options)
    assert load_model(result.model).describe()["directions"] == "en to de"


def test_a_new_language_is_learned_with_its_characters(get_directory, tmp_path):
    words = ("bad", "lop"), ("fig", "morn"), ("age", "sol")
    pairs = [(source, target.translate(NEW_LETTERS)) for source, target in words]
    corpus = write_corpus(tmp_path, ("en", "gsw"), pairs * 20)
    options = OPTIONS | {"updates": 150, "batch_tokens": 64, "learning_rate": 0.05, "warmup": 5}
    original = load_model(get_directory("nllb"))
    result = tulkur.train(
        corpus,
        tmp_path / "run",
        valid=corpus,
        init=get_directory("nllb"),
        new_language=["gsw:de"],
        **options,
    )

    settings = TrainingSettings(init="nllb", new_language=["gsw:de"])
    initial = add_new_languages(original, ["en", "gsw"], pairs, settings)
    assert initial.source.tokens[original.source.size :] == ["gsw_Latn", "ŋ", "ɮ"]
    table = initial.config.tables[0]
    old_rows, new_rows = np.split(initial.weights[table], [original.source.size])
    np.testing.assert_array_equal(old_rows, original.weights[table])
    distances = np.linalg.norm(old_rows - new_rows[0], axis=1)
    assert original.source.tokens[distances.argmin()] == "deu_Latn"
    assert distances.min() > 0
    translator = Translator(result.model, precision="float32", threads=1)
    assert translator.languages == ("en", "gsw")
    assert translator.translate([source for source, _ in pairs]) == [target for _, target in pairs]
