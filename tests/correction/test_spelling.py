"""Spellcheckers, their dictionaries, and spell-check preprocessing."""

import os
from collections import Counter

import pytest

from tulkur.correction.spellcheckers import (
    Spellchecker,
    SpellcheckerProcess,
    find_dictionary,
    open_hunspell,
)
from tulkur.correction.spelling_corrector import SpellingCorrector

NAMES = "de_AT de_DE de_DE_frami fr_FR-classique hyph_sv_SE nb_NO nn_NO sr_Latn_RS sr_RS".split()


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("de", "de_DE"),
        ("deu", "de_DE"),
        ("de-AT", "de_AT"),
        ("fr", "fr_FR-classique"),
        ("no", "nb_NO"),
        ("sr", "sr_RS"),
        ("sr@latin", "sr_Latn_RS"),
    ],
)
def test_find_dictionary(tmp_path, monkeypatch, language, expected):
    for name in NAMES:
        (tmp_path / f"{name}.dic").touch()
    monkeypatch.setenv("DICPATH", str(tmp_path))
    assert find_dictionary(language) == tmp_path / f"{expected}.dic"


def test_a_spellchecker_that_aborts_loses_one_word():
    def open_spellchecker():
        return Spellchecker(bool, lambda word: os._exit(1) if word == "bad" else [word.upper()])

    process = SpellcheckerProcess(open_spellchecker)
    assert process.suggest_words(["a", "bad", "b"]) == [["A"], [], ["B"]]


def test_typos_are_corrected_but_names_and_corpus_words_are_not():
    spellchecker = open_hunspell(find_dictionary("en"))

    def correct_tokens(text, word_counts):
        corrector = SpellingCorrector(spellchecker, word_counts)
        return [
            next((word for word, log_odds in suggestions if log_odds > 0), None)
            for suggestions in map(corrector.suggest_spellings, text.split())
        ]

    counts = Counter(the=10**6, which=9000, witch=20, Friday=900, ideal=50, official=9, colour=9)
    assert correct_tokens("wich friday benefitial", counts) == ["which", "Friday", "beneficial"]
    assert correct_tokens("Iqbal colour the NASAs", counts) == [None] * 4
    counts.update(["beneficially", "a", "lot", "lot"] * 3)
    expected = ["Beneficial", "beneficially", "wouldn't"]
    assert correct_tokens("Benefitial beneficiallyy wouldnt", counts) == expected
    assert correct_tokens("benefitial", Counter()) == ["beneficial"]


def test_accents_and_doubled_letters_are_likelier_typos_than_other_letters():
    counts = Counter(the=10**5, große=30, größte=10, halten=30, hatten=10)
    corrector = SpellingCorrector(Spellchecker(counts.__contains__, list), counts)
    for token, expected in (("großte", ["größte", "große"]), ("haten", ["hatten", "halten"])):
        assert [suggestion.text for suggestion in corrector.suggest_spellings(token)] == expected
