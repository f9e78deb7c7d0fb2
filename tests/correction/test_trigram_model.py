"""The trigram model that scores a corrector's edits."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from tulkur import TulkurError
from tulkur.correction.trigram_model import (
    CONFIG_FILENAME,
    DISCOUNT,
    TENSORS_FILENAME,
    UNKNOWN_WORD_PENALTY,
    TrigramModel,
)

WORDS = list("abcdefgh")


def make_sentences(count, seed):
    generator = random.Random(seed)
    weights = range(1, len(WORDS) + 1)
    return [generator.choices(WORDS, weights, k=generator.randrange(8)) for _ in range(count)]


def list_trigrams(words):
    padded = ["<s>", "<s>", *words, "</s>"]
    return list(zip(padded, padded[1:], padded[2:], strict=False))


def compute_reference_probability(ngram, counts_by_length):
    if not ngram:
        return 1 / (len(WORDS) + 2)
    counts = counts_by_length[len(ngram)]
    siblings = {key: count for key, count in counts.items() if key[:-1] == ngram[:-1]}
    probabilities = {
        key: (count - DISCOUNT) / sum(siblings.values())
        for key, count in siblings.items()
        if count > 1 or len(ngram) < 3
    }
    shorter_probability = compute_reference_probability(ngram[1:], counts_by_length)
    return probabilities.get(ngram, 0) + (1 - sum(probabilities.values())) * shorter_probability


def test_the_arrays_agree_with_the_formula(tmp_path):
    sentences = [*make_sentences(60, 0), ["a", "rare"]]
    TrigramModel.train(sentences).save(tmp_path)
    counts_by_length = {3: Counter(key for words in sentences for key in list_trigrams(words))}
    for length in (2, 1):
        counts_by_length[length] = Counter(key[1:] for key in counts_by_length[length + 1])
    queries = [*make_sentences(30, 1), ["b", "rare", "c"]]
    expected = [
        sum(
            math.log(compute_reference_probability(key, counts_by_length))
            for key in list_trigrams(words)
        )
        - UNKNOWN_WORD_PENALTY * words.count("rare")
        for words in queries
    ]
    queries[-1] = ["B", "unseen", "c"]
    actual = TrigramModel.load(tmp_path).compute_log_probs(queries)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_the_gain_favors_the_words_of_the_text():
    model = TrigramModel.train([["she", "goes", "home"], ["they", "go", "home"]] * 3)
    pair = (["she", "go", "home"], ["she", "goes", "home"])
    gain, reverse_gain = model.compute_gains([pair, pair[::-1]])
    assert gain == -reverse_gain > 1
    assert model.compute_gains([]) == []


def test_a_text_without_a_repeated_word_gives_finite_scores():
    assert np.isfinite(TrigramModel.train([["one"]]).compute_log_probs([["two"], []])).all()


@pytest.mark.parametrize("name", [CONFIG_FILENAME, TENSORS_FILENAME])
def test_a_truncated_file_is_refused(name, tmp_path):
    TrigramModel.train(make_sentences(20, 0)).save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(TulkurError, match=name):
        TrigramModel.load(tmp_path)
