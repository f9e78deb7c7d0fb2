"""M2 edits as ERRANT reads and writes them."""

from tulkur.formats.m2 import format_m2, parse_m2


def test_unclear_meaning_is_left_unedited():
    lines = [
        "S The plan are of a kind that nobody and whatever .",
        "A 2 3|||SVA|||is|||REQUIRED|||-NONE-|||0",
        "A 3 10|||Um||||||REQUIRED|||-NONE-|||0",
    ]
    (sentence,) = parse_m2(lines, "gold")
    assert (
        " ".join(sentence.apply_gold_edits()) == "The plan is of a kind that nobody and whatever ."
    )


def test_deletion_is_an_empty_field():
    text = format_m2("We discuss about it .".split(), [(2, 3, "U:PREP", "")])
    assert text == "S We discuss about it .\nA 2 3|||U:PREP||||||REQUIRED|||-NONE-|||0\n"
    (sentence,) = parse_m2(text.splitlines(), "output")
    assert " ".join(sentence.apply_gold_edits()) == "We discuss it ."
