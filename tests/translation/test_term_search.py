"""Constrained search for glossary terms, and the confidence of a translation."""

import asyncio
import re

import numpy as np
import pytest
from factories import LEXICON, SOURCE_WORDS, make_toy_pairs
from scripted import make_scripted_translator, translate_line

from tulkur import Translator
from tulkur.translation.async_translator import AsyncTranslator

PAIRS = make_toy_pairs(40, seed=5)
SOURCES = [source for source, _ in PAIRS]
LANGUAGES = {"source_language": "en", "target_language": "de"}
SWAPPED_TERMS = dict.fromkeys(SOURCE_WORDS[:2], LEXICON[SOURCE_WORDS[-1]])


@pytest.fixture(scope="module")
def translator(toy_run):
    return Translator(toy_run, threads=1)


@pytest.mark.parametrize("target", [LEXICON[SOURCE_WORDS[-1]], "Ærø"])
@pytest.mark.parametrize("options", [{}, {"beam": 1}])
def test_a_term_replaces_the_models_word_and_nothing_else(translator, target, options):
    word = SOURCE_WORDS[2]
    plain = translator.translate(SOURCES, **options)
    output = translator.translate(SOURCES, glossary={word: target}, **options)
    expected = [text.replace(LEXICON[word], target) for text in plain]
    assert expected != plain
    assert sum(map(str.__ne__, output, expected, strict=True)) <= 1
    assert translator.translate(SOURCES, **options) == plain


def test_terms_are_the_same_in_any_batch_and_in_a_running_search(translator):
    expected = list(translator.stream(SOURCES, glossary=SWAPPED_TERMS))
    singles = [next(translator.stream([source], glossary=SWAPPED_TERMS)) for source in SOURCES]
    assert singles == expected
    assert (
        asyncio.run(AsyncTranslator(translator).translate(SOURCES, glossary=SWAPPED_TERMS))
        == expected
    )


@pytest.mark.parametrize(
    "options",
    [{"alternatives": 2}, {"mbr": 3}, {"sample": True}, {"alignment": True}, {"max_length": 3}],
)
def test_with_any_option_a_term_is_present_or_else_flagged(translator, options):
    sources = [f"<b>{text}</b> %s" for text in SOURCES if SOURCE_WORDS[0] in text.split()]
    for translations in translator.stream(sources, glossary=SWAPPED_TERMS, warn=False, **options):
        for result in translations:
            has_term = SWAPPED_TERMS[SOURCE_WORDS[0]] in result.text
            assert has_term == ("terms" not in result.flags)
            assert has_term or result.truncated


def test_a_target_prefix_stays_before_the_term(translator):
    source = next(text for text in SOURCES if SOURCE_WORDS[0] in text.split()[2:])
    prefix = " ".join(translator.translate(source).split()[:2])
    output = translator.translate(source, prefixes=prefix, glossary=SWAPPED_TERMS)
    assert output.startswith(prefix) and SWAPPED_TERMS[SOURCE_WORDS[0]] in output


def test_a_term_never_replaces_a_word_of_the_target_prefix(translator):
    source = " ".join(SOURCE_WORDS[:4])
    prefix = translator.translate(source)
    output = translator.translate(
        source, prefixes=prefix, glossary={SOURCE_WORDS[1]: "Ærø"}, warn=False
    )
    assert output.startswith(prefix)


def test_a_translation_with_a_form_of_its_term_costs_no_second_search():
    translator = make_scripted_translator(
        lambda _: "Das Hauptfenster", glossary={"window": "Fenster"}, **LANGUAGES
    )
    assert translator.translate("The main window") == "Das Hauptfenster"
    assert len(translator.inputs) == 1


def test_a_separable_verb_is_separated_in_an_imperative():
    hypotheses = [
        "Erstellen Sie eine Rolle.",
        "Anlegen Sie eine Rolle.",
        "Legen Sie eine Rolle an.",
    ]
    translator = make_scripted_translator(
        lambda _: hypotheses, glossary={"create": "anlegen"}, **LANGUAGES
    )
    ((*results,),) = translator.stream(["Create a role."], alternatives=3)
    texts = [result.text for result in results]
    assert hypotheses[2] in texts and hypotheses[1] not in texts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Suchen Sie den neuen Verzeichnis.", "Suchen Sie das neue Verzeichnis."),
        ("Der Unterverzeichnis ist leer.", "Das Unterverzeichnis ist leer."),
        ("Der Verzeichnisname ist leer.", "Der Verzeichnisname ist leer."),
    ],
)
def test_the_modifiers_of_a_term_take_the_forms_that_the_model_prefers(text, expected):
    translator = make_scripted_translator(
        lambda source: text if "Verzeichnis" in source else "Ordner",
        glossary={"folder": "Verzeichnis"},
        **LANGUAGES,
    )
    vocabulary = translator.engine.model.target
    score_targets = translator.engine.score_targets

    def score_agreement(pairs, attention=False):
        scores, matrices = score_targets(pairs, attention=attention)
        for values, (_, target_ids) in zip(scores, pairs, strict=True):
            target = vocabulary.decode(target_ids[:-1])
            values[:] = 0
            values[-1] = (
                0
                if re.search(r"(?i)das (neue |Unter)Verzeichnis|das Verzeichnisname", target)
                else -2
            )
            if target == "Verzeichnis":
                values[-1] = -100
        return scores, matrices

    translator.engine.score_targets = score_agreement
    assert translator.translate("the folder") == expected


def test_a_term_is_not_forced_into_a_code_element():
    translator = make_scripted_translator(str, glossary={"file": "Datei"})
    assert "Datei" not in translator.translate("Run <code>open file</code> now")


def test_a_plural_that_may_be_a_name_is_flagged_and_not_replaced():
    translator = make_scripted_translator(
        lambda _: "Installieren Sie Windows", glossary={"window": "Fenster"}, **LANGUAGES
    )
    translator.pipeline.segmenter.count_tokens = lambda word: 1
    result = translate_line(translator, "Install Windows")
    assert (result.text, result.flags) == ("Installieren Sie Windows", ("terms",))
    assert result.confidence < 0.5


def test_confidence_is_lower_for_text_that_the_model_cannot_translate(translator):
    familiar = [best.confidence for (best,) in translator.stream(SOURCES)]
    garbled = [best.confidence for (best,) in translator.stream(text[::-1] for text in SOURCES)]
    assert all(0 < value <= 1 for value in familiar + garbled)
    assert np.median(garbled) < min(familiar)


def test_a_line_has_the_confidence_of_its_weakest_sentence(translator):
    sentences = [SOURCES[0], SOURCES[1][::-1]]
    confidences = [translate_line(translator, text).confidence for text in sentences]
    assert translate_line(translator, "\t".join(sentences)).confidence == min(confidences)


def test_an_ensemble_of_copies_has_the_confidence_of_one(toy_run, translator):
    ensemble = Translator([toy_run, toy_run], threads=1)
    expected = translate_line(translator, SOURCES[0]).confidence
    assert translate_line(ensemble, SOURCES[0]).confidence == pytest.approx(expected, abs=0.01)
