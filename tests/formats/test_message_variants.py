"""ICU MessageFormat, Java's MessageFormat and Fluent."""

import pytest
from fluent.syntax import FluentParser, ast
from message_translation import make_scrambler, translate_message, uppercase_line

from tulkur.formats import messages
from tulkur.formats.inline_markup import DocumentContext, InlineCode, LineTranslation

FILES = "{n, plural, one {# file} other {# files}}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (FILES, "{n, plural, one {# FILE} other {# FILES}}"),
        (
            "Delete {n, plural, one {it} other {# files}}?\n",
            "{n, plural, one {DELETE IT?} other {DELETE # FILES?}}\n",
        ),
        (
            "{n} file{n, plural, one {} other {s}}",
            "{n, plural, one {{n} FILE} other {{n} FILES}}",
        ),
        (
            "{g, select, f {her} other {their}} " + FILES,
            "{g, select, f {{n, plural, one {HER # FILE} other {HER # FILES}}} "
            "other {{n, plural, one {THEIR # FILE} other {THEIR # FILES}}}}",
        ),
        (
            FILES + " for {g, select, other {them}}",
            "{n, plural, one {{g, select, other {{n, number} FILE FOR THEM}}} "
            "other {{g, select, other {{n, number} FILES FOR THEM}}}}",
        ),
        (
            "{n, plural, offset:1 =1 {you} one {you and one} other {you and # more}}",
            "{n, plural, offset:1 =1 {YOU} one {YOU AND ONE} other {YOU AND # MORE}}",
        ),
        (
            "Rank #1 has " + FILES,
            "{n, plural, one {RANK '#'1 HAS # FILE} other {RANK '#'1 HAS # FILES}}",
        ),
        (
            "{g, select, other {it''s '{'raw'}' on {d, date, ::yMMMd}}}",
            "{g, select, other {IT''S '{'RAW'}' ON {d, date, ::yMMMd}}}",
        ),
        (
            "<0>See {g, select, other {all}}</0>",
            "{g, select, other {<0>SEE ALL</0>}}",
        ),
    ],
)
def test_icu_variants_are_translated_as_whole_sentences(source, expected):
    assert translate_message(source) == (expected, [])


@pytest.mark.parametrize(
    ("language", "source", "expected", "flags"),
    [
        ("ja", FILES, "other {# FILES}", []),
        (
            "cs",
            FILES,
            "one {# FILE} few {# FILES} many {# FILES} other {# FILES}",
            ["plural_forms"],
        ),
        (
            "ru",  # 21 is in the category "one", so that variant must show the number.
            "{n, plural, one {a file} other {# files}}",
            "=1 {A FILE} one {# FILES} few {# FILES} many {# FILES} other {# FILES}",
            ["plural_forms"],
        ),
        ("de", "{n, plural, =1 {it} other {all}}", "=1 {IT} one {IT} other {ALL}", []),
        ("de", "{n, plural, other {# files}}", "one {# FILES} other {# FILES}", ["plural_forms"]),
        ("tlh", FILES, "one {# FILE} other {# FILES}", []),
    ],
)
def test_plural_categories_are_those_of_the_target_language(language, source, expected, flags):
    assert translate_message(source, language=language) == (f"{{n, plural, {expected}}}", flags)


def test_ordinals_are_flagged():
    source = "{n, selectordinal, one {#st try} two {#nd try} few {#rd try} other {#th try}}"
    assert translate_message(source) == ("{n, selectordinal, other {#TH TRY}}", ["plural_forms"])


def test_a_number_with_an_offset_stays_in_its_selector():
    source = "{n, plural, offset:1 one {# like} other {# of {g, select, other {them}} like}}"
    assert translate_message(source) == (
        "{n, plural, offset:1 one {# LIKE} other {# OF {g, select, other {THEM}} LIKE}}",
        ["fragments"],
    )


@pytest.mark.parametrize(
    ("source", "catalog", "expected"),
    [
        ("the {name}", [FILES], "l’{name}"),
        ("the {name} isn''t", [FILES], "l''{name} isn''t"),
        ("{g, select, other {the {name}}}", [], "{g, select, other {l’{name}}}"),
    ],
)
def test_an_apostrophe_from_the_model_starts_no_quotation(source, catalog, expected):
    result = translate_message(source, model=lambda s: s.replace("the ", "l'"), catalog=catalog)
    assert result == (expected, [])


def test_angular_placeholders_are_paired_and_line_breaks_are_whitespace():
    opening = InlineCode('<x id="START_TAG_STRONG_1" ctype="x-strong"/>', "standalone")
    closing = InlineCode('<x id="CLOSE_TAG_STRONG"/>', "word")
    count = InlineCode('<x id="INTERPOLATION" equiv-text="{{ n }}"/>', "standalone")
    line_break = InlineCode("\n  ", "line_break")
    lines = []
    source = ["{VAR_SELECT, select,", line_break, "a b {", opening, count, " #1's", closing, "}}"]
    translation, flags = translate_message(
        source, model=lambda line: lines.append(line) or uppercase_line(line)
    )
    assert lines == ["<z0>{z1} #1's</z0>"]
    assert translation == (
        f"{{VAR_SELECT, select,\n  a b {{{opening.raw}{count.raw} #1'S{closing.raw}}}}}"
    )
    assert not flags


def test_java_choices_and_quoting():
    source = "It has {0,choice,0#no files|1<{0,number,integer} files}."
    expected = "{0,choice,0#IT HAS NO FILES.|1<IT HAS {0,number,integer} FILES.}"
    assert translate_message(source, "java-format") == (expected, [])
    result = translate_message(
        "the {0} '{'", "java-format", model=lambda s: s.replace("the", "l'a")
    )
    assert result == ("l''a {0} '{'", [])


@pytest.mark.parametrize(
    "source",
    [
        "{n, plural, one {a file} other {files}",
        "{n, plural, one a file}",
        "{ $n ->\n [one] a file\n [other] files\n}",
        "{a, select, other {" * 2000 + "deep" + "}}" * 2000,
        "{a, plural, other {" * 9 + "wide" + "}}" * 9,
        "{ $a ->\n *[x] " * 2000 + "deep" + "\n}" * 2000,
    ],
    ids=["brace", "variant", "default", "icu_depth", "variant_count", "fluent_depth"],
)
def test_a_malformed_or_oversized_message_is_kept_and_flagged(source):
    translation, flags = translate_message(source, language="ar")
    assert translation == source
    assert "syntax" in flags


def test_many_selectors_are_not_multiplied():
    translation, flags = translate_message(" and ".join([FILES] * 40))
    assert translation == " AND ".join(["{n, plural, one {# FILE} other {# FILES}}"] * 40)
    assert flags == ["fragments"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('Use { -app(case: "a b") } or {$name}.', 'USE { -app(case: "a b") } OR {$name}.'),
        ("Click { menu-save.label } now", "CLICK { menu-save.label } NOW"),
        ('On { DATETIME($d, month: "long") } {"{"}', 'ON { DATETIME($d, month: "long") } {"{"}'),
        (
            "Close { $n ->\n  [one] the tab\n *[other] { $n } tabs\n} now",
            "{ $n ->\n    [one] CLOSE THE TAB NOW\n   *[other] CLOSE { $n } TABS NOW\n}",
        ),
        (
            "{ PLATFORM() ->\n  [macos] Finder\n *[other] the files\n}",
            "{ PLATFORM() ->\n    [macos] FINDER\n   *[other] THE FILES\n}",
        ),
    ],
)
def test_fluent_patterns(source, expected):
    assert translate_message(source) == (expected, [])


@pytest.mark.parametrize("seed", range(20))
def test_fluent_accepts_any_text_from_the_model(seed):
    source = "Hi { $name }, { $n ->\n [0] none\n *[one] a tab\n [other] { $n } tabs\n} here"
    model = make_scrambler(seed, [" ", "", " {", "} ", "\n* ", "\n[a] ", "\n.", '"'])
    translation, flags = translate_message(source, model=model, language="pl")
    [message] = FluentParser().parse("m = " + translation.replace("\n", "\n  ")).body
    assert isinstance(message, ast.Message)
    assert len(message.value.elements[0].expression.variants) == 5
    assert translation.count("{ $name }") == 5
    assert flags == ["plural_forms"]


@pytest.mark.parametrize("seed", range(20))
def test_icu_accepts_any_text_from_the_model(seed):
    source = "Hi {name}, {n, plural, one {# tab} other {# tabs}} of {g, select, other {them}}"
    model = make_scrambler(seed, [" ", "", " {", "} ", "'", "''", " # ", "'{"])
    translation, flags = translate_message(source, model=model)
    assert translation.count("{name}") == 2
    assert not flags


def test_a_plain_line_is_a_message_only_with_a_well_formed_selector():
    assert messages.has_selectors(FILES)
    assert messages.has_selectors("{ $n ->\n *[other] tabs\n}")
    assert not messages.has_selectors("The set {a, plural, b} has {n} items")
    context = DocumentContext(lambda line: LineTranslation(uppercase_line(line)))
    assert messages.rewrite(FILES, context) == "{n, plural, one {# FILE} other {# FILES}}"
