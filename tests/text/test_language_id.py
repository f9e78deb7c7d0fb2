"""Language identification of lines, pairs and corpora."""

import random

import numpy as np
import pytest
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from tulkur import TulkurError
from tulkur.text.language_id import (
    detect_wrong_language,
    load_identifier,
    resolve_languages,
    score_languages,
)

ENGLISH = "The council will open the new library by the river next autumn."
FRENCH = "Le conseil ouvrira la nouvelle bibliothèque près de la rivière cet automne."
SPANISH = "El ayuntamiento abrirá la nueva biblioteca junto al río el próximo otoño."


def test_the_compiled_identifier_agrees_with_the_library():
    generator = random.Random(0)
    words = f"{ENGLISH} {FRENCH} {SPANISH} доклад 报告".split()
    lines = [" ".join(generator.choices(words, k=generator.randint(3, 30))) for _ in range(100)]
    library_model = LanguageIdentifier.from_model_file(MODEL_FILE)
    expected_codes, expected_scores = zip(*map(library_model.classify, lines), strict=True)
    scores, byte_counts = score_languages(lines)
    codes = load_identifier().codes
    assert [codes[index] for index in scores.argmax(axis=1)] == list(expected_codes)
    assert scores.max(axis=1) * np.sqrt(byte_counts) == pytest.approx(expected_scores, rel=1e-4)


def test_short_lines_and_names_are_not_rejected():
    pairs = [
        (ENGLISH, FRENCH),
        ("No.", "No way."),
        (ENGLISH, SPANISH),
        ("See The Wind in the Willows on the stage.", "Voir The Wind in the Willows."),
    ]
    assert detect_wrong_language(pairs, ["en", "fr"]).tolist() == [False, False, True, False]


def test_a_related_language_is_not_rejected():
    norwegian_pairs = [(ENGLISH, "Komiteen vil legge fram rapporten om havnen til våren.")]
    assert detect_wrong_language(norwegian_pairs, ["en", "da"]).tolist() == [False]
    assert detect_wrong_language(norwegian_pairs, ["en", "de"]).tolist() == [True]


def test_languages_are_detected_and_swapped_sides_are_reported():
    sample = [(ENGLISH, FRENCH)] * 30
    assert resolve_languages(sample, [], None) == ["en", "fr"]
    assert resolve_languages(sample, [], ("en-GB", "tlh")) == ["en", None]
    with pytest.raises(TulkurError, match="the corpus look like en and fr"):
        resolve_languages(sample, [], ("fra", "eng"))
    with pytest.raises(TulkurError, match="the corpus look like fr and en"):
        resolve_languages([(FRENCH, ENGLISH)] * 30, sample, None)
    with pytest.raises(TulkurError, match="target lines are not in the language de"):
        resolve_languages(sample, [], ("en", "de"))
