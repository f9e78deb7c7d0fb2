"""Every translation is compared with its source, and repaired or flagged."""

import pytest
from scripted import make_scripted_translator, translate_line

from tulkur.text.languages import Language
from tulkur.text.masked_text import MaskedText
from tulkur.translation.checks import TranslationChecker


@pytest.mark.parametrize(
    ("source", "target", "language", "expected"),
    [
        ("It costs 1,200.50 in all", "Es kostet 1.200,50 in allem", "de", ()),
        ("It has 12,000 parts", "Il a 12 000 pièces", "fr", ()),
        ("He is 42", "عمره ٤٢", "ar", ()),
        ("On May 3, 2019", "2019年5月3日", "zh", ()),
        ("Up 5% to $3", "Um 5 Prozent auf 3 US-Dollar", "de", ()),
        ("It is -5 now", "Es sind −5 jetzt", "de", ()),
        ("In 1987", "Im Jahr 1978", "de", ("numbers",)),
        ("It has 1,000 parts", "Es hat 100 Teile", "de", ("numbers",)),
        ("He left", "Er ging 2003", "de", ("numbers",)),
        ("Take 2 and 2", "Nimm 2", "de", ("numbers",)),
        ("It is -5 now", "Es sind 5 jetzt", "de", ("signs",)),
        ("It costs £5", "Es kostet 5 Euro", "de", ("signs",)),
        ("They call it Москва here", "Man nennt es Moskau hier", "de", ("names",)),
        ("Это Москва", "This is Moscow", "en", ()),
        ("The dog is very big", "The dog is very big", "de", ("copied",)),
        ("The dog is very big", "The dog is very big", "en", ()),
        ("New York Stock Exchange", "New York Stock Exchange", "de", ()),
        ("He came, and she left as soon as he had gone.", "Er kam.", "de", ("length",)),
        ("He came, and she left as soon as he had gone.", "他来了，她就走了。", "zh", ()),
        ("Hello", ".", "de", ("length",)),
    ],
)
def test_flags(source, target, language, expected):
    checker = TranslationChecker(Language("en"), Language(language))
    assert checker.check(MaskedText(source), target).flags == expected


@pytest.mark.parametrize("beam", [1, 4])
def test_a_hypothesis_that_passes_is_preferred(beam):
    translator = make_scripted_translator(lambda _: ["Im Jahr 1978", "Im Jahr 1987"], beam=beam)
    result = translate_line(translator, "In 1987")
    assert (result.text, result.flags) == ("Im Jahr 1987", ())


@pytest.mark.parametrize(
    ("line", "damage", "expected"),
    [
        ("Pay 1987 now", ("1987", "1978"), "PAY 1987 NOW"),
        ("Pay $5 now", ("$", "€"), "PAY $5 NOW"),
        ("Pay 1 now", (" 1 ", " one "), "PAY 1 NOW"),
        ("Pay 2½ now", ("23", "many"), "PAY 2½ NOW"),
    ],
)
def test_what_a_model_changes_is_masked_in_a_second_search(line, damage, expected):
    translator = make_scripted_translator(lambda text: text.replace(*damage).upper())
    result = translate_line(translator, line)
    assert (result.text, result.flags) == (expected, ())


def test_a_masked_number_gets_the_separators_of_the_target_language():
    translator = make_scripted_translator(
        lambda text: text.replace("1,168.5", "168").upper(),
        source_language="en",
        target_language="de",
    )
    assert translator.translate("Pay 1,168.5 now") == "PAY 1.168,5 NOW"


@pytest.mark.parametrize(
    ("languages", "expected"),
    [(("en", "de"), "der Hund"), (("en", "en"), "the big dog"), ((None, None), "the big dog")],
)
def test_a_copy_is_replaced_only_between_two_known_languages(languages, expected):
    translator = make_scripted_translator(
        lambda text: [text, "der Hund"], source_language=languages[0], target_language=languages[1]
    )
    assert translator.translate("the big dog") == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [(", aber 5 Grad", "aber 5 Grad"), ("-Feld 5", "Feld 5"), ("-5 Grad", "-5 Grad")],
)
def test_invented_leading_punctuation_is_removed_but_not_a_minus_sign(output, expected):
    assert make_scripted_translator(lambda _: output).translate("minus 5 degrees") == expected


def test_a_converted_time_is_flagged_and_not_forced_back():
    translator = make_scripted_translator(lambda _: ["Um 15 Uhr", "Um 3 Uhr"])
    result = translate_line(translator, "At 3 p.m.")
    assert (result.text, result.flags) == ("Um 15 Uhr", ("numbers",))


def test_what_cannot_be_repaired_is_flagged_and_logged(caplog):
    translator = make_scripted_translator(lambda _: "Zahlen Sie")
    results = [best for (best,) in translator.stream(["Pay", "Pay 12", "Pay %s"])]
    assert [result.flags for result in results] == [(), ("numbers",), ("placeholders",)]
    assert results[2].text == "Zahlen Sie %s"
    assert "line 2: a number differs" in caplog.text


def test_without_protection_a_result_is_flagged_but_not_changed():
    translator = make_scripted_translator(lambda _: ["Im Jahr 1978", "Im Jahr 1987"], protect=False)
    result = translate_line(translator, "In 1987")
    assert (result.text, result.flags) == ("Im Jahr 1978", ("numbers",))
