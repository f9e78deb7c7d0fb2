"""Every spelling of a language gives one canonical tag."""

import pickle
import random

import pytest

from tulkur.text.languages import Language

TAGS = {
    "deu": "de",
    "German": "de",
    "Slovene": "sl",
    "deu_Latn": "de",
    "heb": "he",
    "iw": "he",
    "de_DE.UTF-8": "de-DE",
    "de_DE@euro": "de-DE",
    "pob": "pt-BR",
    "PT_br": "pt-BR",
    "jap": "ja",
    "cmn_Hans": "zh-Hans",
    "sr@latin": "sr-Latn",
    "ca@valencia": "ca-valencia",
    "de@formal": "de-x-formal",
    "de_DE_formal": "de-DE-x-formal",
    "src": "src",
    "Side_A": "side-a",
}


@pytest.mark.parametrize(("code", "expected"), TAGS.items())
def test_a_code_is_standardized(code, expected):
    language = Language(code)
    assert language == expected
    assert Language(language.posix) == expected
    assert pickle.loads(pickle.dumps(language)).base == language.base


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("de", "de@formal", True),
        ("en", "en@boldquot", True),
        ("sr", "sr@ijekavian", True),
        ("pt_BR", "pob", True),
        ("sr@latin", "srp_Latn", True),
        ("no", "nb", True),
        ("zh_CN", "zh-Hans", True),
        ("de", "de-CH", True),
        ("de-DE", "de-CH", False),
        ("sr", "sr@latin", False),
        ("zh-CN", "zh-TW", False),
        ("nb", "nn", False),
        ("src", "sc", False),
    ],
)
def test_matching_is_symmetric(first, second, expected):
    assert Language(first).matches(second) is expected
    assert Language(second).matches(first) is expected


@pytest.mark.parametrize("locale", ["de", "pt_BR", "sr_RS@latin", "ca@valencia", "de@formal"])
def test_a_gettext_locale_keeps_its_spelling(locale):
    assert Language(locale).posix == locale


def test_collections_and_labels_are_not_individual_languages():
    codes = ["de", "tll", "gem", "mul", "ROMANCE", "xx", "tgt"]
    assert [code for code in codes if Language(code).is_individual] == ["de", "tll"]


def test_any_text_gives_a_stable_tag():
    generator = random.Random(0)
    parts = [*TAGS, "-", "_", "@", ".", "x", "u", "i", "419", "Latn", " ", "é", "und", "*", "\0"]
    for _ in range(2000):
        language = Language("".join(generator.choices(parts, k=generator.randint(0, 6))))
        assert Language(language) == language
        assert language.matches(language)
        assert isinstance(language.posix + language.english_name, str)
        assert language.is_right_to_left or language.script != "Hebr"
