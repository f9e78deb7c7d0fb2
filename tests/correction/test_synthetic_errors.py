"""Confusion sets, synthetic errors, edit weights and error rate adaptation."""

from collections import Counter
from itertools import product
from random import Random

import numpy as np
import pytest
from rapidfuzz.distance import OSA

from tulkur import TulkurError
from tulkur.correction.confusions import build_confusion_sets, read_confusions
from tulkur.correction.error_patterns import add_observed_errors, infer_error_patterns
from tulkur.correction.prepare import adapt_error_rate
from tulkur.correction.settings import ConfusionSettings
from tulkur.correction.spellcheckers import open_aspell
from tulkur.text.noise import ErrorGenerator, NoiseModel
from tulkur.text.settings import NoiseSettings
from tulkur.training.gec_transform import compute_edit_weights

WORD_COUNTS = Counter(
    "island islands inland Iceland Island walked walker talked phone fone a 3rd".split()
)


@pytest.mark.parametrize("speller", ["hunspell", "aspell", "none"])
def test_confusion_sets(speller):
    if speller == "aspell" and not open_aspell("en"):
        pytest.skip("needs Enchant and Aspell")
    confusions = build_confusion_sets(WORD_COUNTS, "en", ConfusionSettings(speller=speller), 1)
    assert sorted(confusions["island"]) == ["inland", "islands"]
    assert not {"a", "3rd"} & set(confusions).union(*confusions.values())


def test_a_language_without_a_dictionary():
    counts = Counter("кіт кит кут собака".split())
    assert build_confusion_sets(counts, "tlh", ConfusionSettings(), 1)["кіт"] == ["кит", "кут"]
    with pytest.raises(TulkurError, match="`dictionary`"):
        build_confusion_sets(counts, "tlh", ConfusionSettings(speller="hunspell"), 1)


def test_reading_confusion_sets_with_a_bom_crlf_and_spaces(tmp_path):
    (tmp_path / "sets").write_bytes("\ufeffкіт\tкит\tкут\r\n\r\nx y z\r\n".encode())
    assert read_confusions(tmp_path / "sets") == {"кіт": ["кит", "кут"], "x": ["y", "z"]}


def test_word_noise_has_the_published_rates():
    words = [f"w{index}" for index in range(40)]
    noise_model = NoiseModel(["new"], "", {word: [word.upper()] for word in words})
    error_generator = ErrorGenerator(noise_model, NoiseSettings())
    generator = Random(1)
    sentences = [error_generator(words, generator).split() for _ in range(4000)]
    word_count = len(words) * len(sentences)
    initials = Counter(word[0] for sentence in sentences for word in sentence)
    substitution_count = initials["W"]
    insertion_count = initials["n"]
    deletion_count = word_count - initials["w"] - substitution_count
    rates = np.array([substitution_count, insertion_count, deletion_count]) / word_count
    assert rates == pytest.approx(0.176 * np.array([0.7, 0.1, 0.1]), rel=0.08)
    assert np.mean([sentence == words for sentence in sentences]) == pytest.approx(0.245, abs=0.03)


def test_typos_use_the_alphabet_of_the_text(tmp_path):
    text = "Він написав довгого листа своїй сестрі"
    words = text.split()
    error_generator = ErrorGenerator(
        NoiseModel.from_word_counts(Counter(words), {}), NoiseSettings(error_rate=0)
    )
    lines = [error_generator(words, Random(seed)) for seed in range(1500)]
    assert set("".join(lines).lower()) == set(text.lower())
    assert np.mean([OSA.distance(line, text) for line in lines]) == pytest.approx(0.57, abs=0.06)

    error_generator.save(tmp_path / "noise.json")
    loaded_generator = ErrorGenerator.load(tmp_path / "noise.json")
    assert [loaded_generator(words, Random(seed)) for seed in range(9)] == lines[:9]


def test_error_patterns_are_inferred_and_then_updated_from_annotations():
    lines = ("the cat walks", "a cat walked", "the cats walk", "a dog")
    sentences = [line.split() for line in lines]
    counts = Counter(word for sentence in sentences for word in sentence)
    prior = infer_error_patterns(sentences, counts, "en")
    assert {"walk", "walked"} <= prior["walks"].keys()
    assert {"", "a"} <= prior["the"].keys()
    assert "the cats" in prior["cats"]
    patterns = add_observed_errors(prior, [("teh cat".split(), "the cat".split())] * 970)
    assert patterns["the"]["teh"] == pytest.approx(0.97)


def test_frequent_function_words_and_regular_suffixes_get_more_errors():
    lines = ["the cat saw the cats", "the dog saw the dogs", "the mouse saw a mice"] * 3
    sentences = [line.split() for line in lines]
    filler_words = ["".join(letters) for letters in product("bcdfghjkl", repeat=2)]
    sentences += [filler_words] * 4  # so that the nouns are not function words
    counts = Counter(word for sentence in sentences for word in sentence)
    counts["a"] = 5
    prior = infer_error_patterns(sentences, counts, "en")
    assert prior["the"][""] > 2 * prior["a"][""]
    assert prior["cats"]["cat"] > prior["mice"]["mouse"]


def test_edit_weights():
    weights = compute_edit_weights(np.array([5, 6, 7, 8, 0]), np.array([5, 9, 7, 4, 4, 0]), 3)
    assert weights.tolist() == [1, 3, 1, 3, 3, 1]


def test_error_rate_adaptation():
    correct_pair = (list("abcdefghij"), list("abcdefghij"))
    incorrect_pair = (list("abcdefghij"), list("abcdefgXYZ"))
    mask = adapt_error_rate([correct_pair] * 8 + [incorrect_pair] * 2, 0.14)
    assert mask.tolist() == [False] * 6 + [True] * 4
    assert adapt_error_rate([correct_pair, incorrect_pair], 0.1).all()


def test_the_confusions_and_noise_commands(tmp_path, tulkur_command):
    text = "He walked to the island, didn’t he?\n\nShe talked of inland islands.\n" * 30
    sets_path = tmp_path / "sets"
    result = tulkur_command("confusions", "-", "--lang", "en", "-o", sets_path, stdin=text)
    assert "talked" in read_confusions(sets_path)["walked"], result.stderr

    def run_noise(seed):
        arguments = ["noise", "-", "--confusions", sets_path, "--pairs", "--seed", seed]
        return tulkur_command(*arguments, stdin=text).stdout.splitlines()

    lines = run_noise(1)
    assert lines == run_noise(1) != run_noise(2)
    clean_lines = [line.split("\t")[1] for line in lines]
    assert clean_lines[:2] == ["He walked to the island , did n't he ?", ""]
    assert len(lines) == 90
