"""Letters for which a model writes its unknown token."""

import pytest
from scripted import make_lossy_vocabulary, make_scripted_translator, translate_line

GERMAN = {"target_language": "de"}


@pytest.mark.parametrize("is_renumbered", [False, True])
@pytest.mark.parametrize(
    ("output", "options", "expected", "flags"),
    [
        ("Ölpreise und Ärzte", {"target_language": "de-AT"}, "Ölpreise und Ärzte", ()),
        ("Öffnen", {"source_prefix": "translate English to German: "}, "Öffnen", ()),
        ("Österreich", GERMAN | {"beam": 1}, "Österreich", ()),
        ("une œuvre", {"target_language": "fr"}, "une œuvre", ()),
        ("Öffnen", {}, "ffnen", ("characters",)),
        ("kein Äxqzw", GERMAN, "kein xqzw", ("characters",)),
        ("Öffnen", GERMAN | {"beam": 1, "protect": False}, "ffnen", ("characters",)),
    ],
)
def test_a_letter_is_restored_only_on_evidence(is_renumbered, output, options, expected, flags):
    vocabulary = make_lossy_vocabulary(is_renumbered)
    translator = make_scripted_translator(lambda _: output, vocabulary, **options)
    result = translate_line(translator, "word")
    assert (result.text, result.flags) == (expected, flags)


def test_a_copied_term_gets_its_spelling_back():
    translator = make_scripted_translator(
        lambda text: text.replace("<unk>", "ř"), glossary={"composer": "Dvořák"}
    )
    assert translator.translate("The composer") == "The Dvořák"
