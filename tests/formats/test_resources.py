"""Resource files: only their text changes, and their native parsers read the result."""

import json
import plistlib
import random
from xml.etree import ElementTree

import pytest
import yaml
from documents import apply_changes, uppercase_text
from message_translation import swap_placeholders

from tulkur.errors import TulkurError, UnsupportedFormatError
from tulkur.formats.document import Document, detect_format, encode_document
from tulkur.formats.inline_markup import LineTranslation
from tulkur.formats.resources.android import AndroidFile
from tulkur.formats.resources.content import is_text
from tulkur.formats.resources.json import JsonFile
from tulkur.formats.resources.properties import PropertiesFile
from tulkur.formats.resources.strings import StringsFile
from tulkur.formats.resources.stringsdict import StringsdictFile
from tulkur.formats.resources.yaml import YamlFile
from tulkur.text.settings import DocumentSettings
from tulkur.translation.documents import parse_file

JSON = """{
\t// a comment
\t"menu": {"open": "open it", "url": "https://a.fo/b", "color": "#ffeedd", "size": 1.50},
\t"days": ["first day", "last day"],
\t"greeting": "good morning {{- name}}, see $t(menu.open) or a\\/b",
\t"icon": "home",
}
"""
YAML = """# a comment
en:
  defaults: &defaults
    save: &save keep it # a note
  form:
    <<: *defaults
    again: *save
    single: 'it''s %{name}'
    flow: [first day, "last day", 3, yes]
    literal: |-
      first line.
        second line.

    folded: >
      some text
    format: "%Y-%m-%d"
    symbol: :year
    binary: !!binary aGVsbG8=
"""
ANDROID = r"""<?xml version="1.0" encoding="utf-8"?>
<resources xmlns:xliff="urn:oasis:names:tc:xliff:document:1.2">
    <!-- a comment -->
    <string name="a" translatable="false">keep me</string>
    <string name="b">@string/a</string>
    <string name="c">don\'t <b>press</b> <xliff:g id="n">%1$s now</xliff:g> &amp; wait&#8230;
    </string>
    <string name="d"><![CDATA[see <a href="x">the page</a>]]></string>
    <string name="e">" it's  padded "</string>
    <string name="f">
        one.\ntwo.
    </string>
    <string-array name="g"><item>first day</item><item>@string/a</item></string-array>
    <string-array name="g_values"><item>day</item></string-array>
    <color name="h">red</color>
</resources>
"""
PROPERTIES = r"""# a comment
! another one
a\ key = some text
b:it''s {0}
c   caf\u00e9 au lait
url=https\://a.fo/b
empty
"""
STRINGS = r"""/* a comment */
"a \"key\"" = "say \"hello\" to %@\n"; // a note
b="wait\U2026";
"""
STRINGSDICT = """<?xml version="1.0" encoding="UTF-8"?>
<plist version="1.0">
<dict>
  <key>files</key>
  <dict>
    <key>NSStringLocalizedFormatKey</key>
    <string>%1$#@items@ left</string>
    <key>items</key>
    <dict>
      <key>NSStringFormatSpecTypeKey</key>
      <string>NSStringPluralRuleType</string>
      <key>NSStringFormatValueTypeKey</key>
      <string>ld</string>
      <key>one</key>
      <string>%ld page</string>
      <key>other</key>
      <string>%ld pages</string>
    </dict>
  </dict>
</dict>
</plist>
"""
SAMPLES = {
    "json": (
        JSON,
        "open it",
        "first day",
        "last day",
        "good morning",
        "see",
        (" or a\\/b", " OR A\\/B"),
    ),
    "yaml": (
        YAML,
        ("en:", "de:"),
        *("keep it", "it''s", "first day", "last day", "first line", "second line", "some text"),
    ),
    "android": (
        ANDROID,
        *(
            r"don\'t",
            "press",
            "wait",
            "see",
            "the page",
            "it's  padded",
            "one.",
            "two.",
            "first day",
        ),
    ),
    "properties": (PROPERTIES, "some text", "it''s", (r"caf\u00e9 au lait", r"CAF\u00c9 AU LAIT")),
    "strings": (STRINGS, "say", "hello", " to ", "wait"),
    "stringsdict": (STRINGSDICT, "left", "pages", "page"),
}


def translate(text, format, language="de", existing=None, model=uppercase_text, **options):
    document = Document(text, format, "en", language, DocumentSettings(**options), existing)
    return document.apply([LineTranslation(model(line)) for line in document.lines])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("format", SAMPLES)
def test_only_text_changes(format, newline):
    text, *changes = SAMPLES[format]
    source = "\ufeff" + text.replace("\n", newline)
    output = translate(source, format).text
    assert output == apply_changes(source, *changes)
    second_run = translate(source, format, existing=output, model=str.lower)
    assert second_run.text == output
    assert second_run.statistics.translated == 0


@pytest.mark.parametrize(
    ("file_class", "text", "load_natively"),
    [
        (JsonFile, '{"a": "x\\u00e9"}', lambda text: json.loads(text)["a"]),
        (YamlFile, "a: x # c\nb: 1", lambda text: yaml.safe_load(text)["a"]),
        (YamlFile, "a: 'x'", lambda text: yaml.safe_load(text)["a"]),
        (YamlFile, "{a: x, b: 1}", lambda text: yaml.safe_load(text)["a"]),
        (YamlFile, "a: |-\n  x\n\nb: 1", lambda text: yaml.safe_load(text)["a"]),
        (YamlFile, "a: >- # c\n  x\n  y\nb: 1", lambda text: yaml.safe_load(text)["a"]),
        (PropertiesFile, "a x \\\n  y\nb=1", None),
        (StringsFile, '"a";', None),
        (AndroidFile, '<resources><string name="a">x</string></resources>', None),
        (AndroidFile, '<resources><string name="a">"x"</string></resources>', None),
        (AndroidFile, '<resources><string name="a"><![CDATA[x]]></string></resources>', None),
        (StringsdictFile, "<plist><dict><key>a</key><string>x</string></dict></plist>", None),
    ],
)
def test_any_value_survives_a_round_trip(file_class, text, load_natively):
    generator = random.Random(0)
    tokens = [*"'\"\\\n\t :#=,-@?&<>[]{}*!|é😀\x85\u2028", " ", "word", "no", "1", "]]>"]
    file = file_class(text)
    node = file.root.children[0]
    for _ in range(150):
        value = "".join(generator.choices(tokens, k=generator.randint(1, 6)))
        start, end = node.value_span
        output = text[:start] + file.format_value(node, [value]) + text[end:]
        assert file_class(output).root.children[0].text == value, output
        if load_natively:
            assert load_natively(output) == value


@pytest.mark.parametrize(
    ("translation", "expected"),
    [("No", '"No"'), ("Note: this", '"Note: this"'), (":a b", '":a b"'), ("l'eau", "l'eau")],
)
def test_a_plain_yaml_scalar_is_quoted_if_necessary(translation, expected):
    assert translate("a: text\n", "yaml", model=lambda _: translation).text == f"a: {expected}\n"


@pytest.mark.parametrize(
    "value",
    [
        *"https://a.fo/b mailto:a@b.fo #fff true /a/b.png a_b camelCase com.a.b :year".split(),
        *"en-US image/png 16dp %{a} {{a}} $A$ yyyy-MM-dd %Y-%m-%d 3f2a9c1e-77aa".split(),
        "MMM d, yyyy",
        "rgb(1, 2, 3)",
    ],
)
def test_values_that_are_not_text(value):
    assert not is_text("label", value)


@pytest.mark.parametrize(
    "value", ["OK", "day", "e-mail", "up-to-date", "Note: a", "Saving...", "and/or", "Add", "e.g."]
)
def test_values_that_are_text(value):
    assert is_text("label", value)


def test_framework_variables_never_reach_the_model():
    values = ["a $USER$ b $1", "a :name b", "a %count% b", "a @:menu.open b", "a {{n, number}} b"]
    output = translate(json.dumps(values), "json", model=lambda line: line.replace("a ", "A "))
    assert json.loads(output.text) == [value.replace("a ", "A ") for value in values]
    document = Document(json.dumps(values), "json", "en", "de", DocumentSettings())
    assert document.lines == ["a {z1} b {z3}", "a {z1} b"]


def test_forms_between_vertical_bars_are_translated_separately():
    document = Document('["{0} no cars|[1,*] some cars"]', "json", "en", "de", DocumentSettings())
    assert document.lines == ["no cars", "some cars"]


def test_notes_for_translators_stay():
    entry = {
        "message": "hello $A$",
        "description": "a note",
        "placeholders": {"a": {"content": "x y"}},
    }
    chrome = json.dumps({"greeting": entry})
    assert translate(chrome, "json").text == apply_changes(chrome, "hello")
    arb = json.dumps({"@@locale": "en", "a": "hello {name}", "@a": {"description": "a note"}})
    assert translate(arb, "json", "pt-BR").text == apply_changes(arb, "hello", ('"en"', '"pt_BR"'))
    nested = json.dumps({"a": {"message": "hello", "description": "a text"}, "b": "goodbye"})
    assert translate(nested, "json").text == apply_changes(nested, "hello", "a text", "goodbye")


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("de", {"zero": "NONE", "one": "A PAGE", "other": "%{count} PAGES"}),
        ("ja", {"zero": "NONE", "other": "%{count} PAGES"}),
        ("ru", {"zero": "NONE"} | dict.fromkeys(["one", "few", "many", "other"], "%{count} PAGES")),
    ],
)
@pytest.mark.parametrize(
    "forms",
    [
        "\n    zero: none\n    one: a page\n    other: '%{count} pages'\n",
        "\n    other: '%{count} pages'\n    zero: none\n    one: a page\n",
        " {other: '%{count} pages', zero: none, one: a page}\n",
    ],
)
def test_rails_plurals_get_the_target_categories(forms, language, expected):
    result = translate(f"en:\n  pages:{forms}  last: 1\n", "yaml", language)
    assert yaml.safe_load(result.text) == {language: {"pages": expected, "last": 1}}
    assert result.statistics.flagged == (3 if language == "ru" else 0)


def test_i18next_plurals_get_the_target_categories():
    source = {"a_one": "{{count}} page", "a_other": "{{count}} pages", "gender_other": "other"}
    output = json.loads(translate(json.dumps(source), "json", "pl").text)
    assert list(output) == ["a_one", "a_few", "a_many", "a_other", "gender_other"]
    assert output["a_one"] == "{{count}} PAGE"
    output = json.loads(translate(json.dumps(source), "json", "zh").text)
    assert output == {"a_other": "{{count}} PAGES", "gender_other": "OTHER"}


def test_icu_and_xml_plurals_get_the_target_categories():
    icu = translate('{"a": "{n, plural, one {# page} other {# pages}}"}', "json", "ja").text
    assert json.loads(icu) == {"a": "{n, plural, other {# PAGES}}"}
    items = '<item quantity="one">%d page</item><item quantity="other">%d pages</item>'
    android = translate(
        f'<resources><plurals name="a">{items}</plurals></resources>', "android", "ar"
    )
    quantities = [item.get("quantity") for item in ElementTree.fromstring(android.text)[0]]
    assert quantities == ["zero", "one", "two", "few", "many", "other"]
    variable = plistlib.loads(translate(STRINGSDICT, "stringsdict", "ro").text.encode())
    assert list(variable["files"]["items"])[2:] == ["one", "few", "other"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            {"one": "%d page", "other": "%d pages"},
            {"one": "%d strona", "few": "%d strony", "many": "%d stron", "other": "%d PAGES"},
        ),
        (
            ["{n, plural, one {# page} other {# pages}}"],
            ["{n, plural, one {# strona} few {# strony} many {# stron} other {# PAGES}}"],
        ),
    ],
)
def test_each_plural_form_is_translated_with_one_of_its_numbers(source, expected):
    lines = {"1 page": "1 strona", "2 pages": "2 strony", "5 pages": "5 stron"}
    output = translate(
        json.dumps(source), "json", "pl", model=lambda line: lines.get(line, uppercase_text(line))
    )
    assert json.loads(output.text) == expected


def test_the_placeholder_is_translated_if_the_number_is_lost_or_the_memory_has_it():
    source = '{"one": "%d page", "other": "%d pages"}'
    document = Document(source, "json", "en", "de", DocumentSettings())
    translations = {
        "{z0} page": LineTranslation("{z0} Seite"),
        "1 page": LineTranslation("eine Seite"),
        "{z0} pages": LineTranslation("{z0} Seiten", origin="memory"),
        "2 pages": LineTranslation("2 Blätter"),
    }
    output = document.apply([translations[line] for line in document.lines]).text
    assert json.loads(output) == {"one": "%d Seite", "other": "%d Seiten"}


def test_reordered_arguments_are_numbered():
    output = translate('"a" = "%@ has %ld";', "strings", model=swap_placeholders).text
    assert output == '"a" = "%2$ld HAS %1$@";'


def test_percent_signs_that_aapt2_rejects_are_not_written():
    source = '<resources><string name="a">half or all</string></resources>'
    result = translate(source, "android", model=lambda _: "50 % oder 100 % davon")
    assert result.text == source
    assert result.flagged_units == [("half or all", ("syntax",))]


def test_apostrophes_suit_message_format():
    output = translate("a=hello {0}\nb=hello\n", "properties", model=lambda line: f"l'eau {line}")
    assert output.text == "a=l''eau hello {0}\nb=l\\u2019eau hello\n"


def test_a_separator_of_choice_format_is_not_written():
    source = "a={0,choice,1#a page|1<pages}\n"
    assert translate(source, "properties", model=lambda _: "page #1").text == source


def test_the_root_key_names_the_target_language():
    assert yaml.safe_load(translate("en:\n  a: b c\n", "yaml", "no").text) == {"no": {"a": "B C"}}
    assert translate("nav:\n  a: b c\n", "yaml").text == "nav:\n  a: B C\n"
    output = translate("en:\n  a: b c\n", "yaml", existing="de-DE:\n  z: Z\n").text
    assert output == "de-DE:\n  a: B C\n  z: Z\n"


@pytest.mark.parametrize(
    ("format", "source", "existing", "expected"),
    [
        (
            "json",
            '{\n  "a": "one",\n  "b": {\n    "c": "two"\n  },\n  "d": "three"\n}',
            '{\r\n\t"old": "alt",\r\n\t"a": "eins",\r\n\t"d": ""\r\n}',
            '{\r\n\t"old": "alt",\r\n\t"a": "eins",\r\n\t"b": {\r\n\t  "c": "TWO"\r\n\t},\r\n'
            '\t"d": "THREE"\r\n}',
        ),
        ("json", '{"a": "one"}', "{}\n", '{"a": "ONE"}\n'),
        (
            "json",
            '[{"id": "x y", "translation": "one"}, {"id": "z", "translation": "two"}]',
            '[{"id": "z", "translation": "zwei"}]',
            '[{"id": "x y", "translation": "ONE"}, {"id": "z", "translation": "zwei"}]',
        ),
        (
            "yaml",
            "en:\n  a: one\n  b: |\n    two\n  c:\n    d: three\n  e: [x y]\n",
            "# by Ann\nde:\n    a: eins # checked\n    c:\n    e: [z]\n",
            "# by Ann\nde:\n    a: eins # checked\n    b: |\n      TWO\n    c:\n      d: THREE\n"
            "    e: [z]\n",
        ),
        ("yaml", "a: one\n", "# by Ann", "# by Ann\na: ONE\n"),
        ("properties", "a=one\nb=two\nc=é x\n", "#Ann\nb = zwö", "#Ann\na=ONE\nb = zwö\nc=É X"),
        (
            "strings",
            '/* A */\n"a" = "one";\n\n/* B */\n"b" = "two";\n',
            '/* Ann */\n"a" = "eins"; // checked\n',
            '/* Ann */\n"a" = "eins"; // checked\n\n/* B */\n"b" = "TWO";\n',
        ),
        (
            "android",
            '<resources xmlns:x="urn:x">\n <string name="a">one</string>\n'
            ' <string name="b">two <x:g>%s</x:g></string>\n'
            ' <string name="c" translatable="false">three</string>\n</resources>',
            '<resources>\n  <string name="a">eins</string>\n</resources>',
            '<resources xmlns:x="urn:x">\n  <string name="a">eins</string>\n'
            '  <string name="b">TWO <x:g>%s</x:g></string>\n</resources>',
        ),
    ],
)
def test_an_existing_output_only_gains_what_it_lacks(format, source, existing, expected):
    assert translate(source, format, existing=existing).text == expected


def test_retranslate_replaces_only_the_text_of_the_source_keys():
    source = '{"a": "one", "link": "https://a.fo"}'
    existing = '{"a": "eins", "link": "https://a.de", "old": "alt"}'
    output = translate(source, "json", existing=existing, retranslate=True).text
    assert output == existing.replace("eins", "ONE")


@pytest.mark.parametrize(
    ("format", "source", "existing", "message"),
    [
        ("json", '{\n"a": "b" "c"}', None, "line 2: not valid JSON: expected a comma"),
        ("json", "[" * 200, None, "nested over 100 deep"),
        ("json", '{"a": "b c"}', '{"a": ', "existing output: line 1.*left unchanged"),
        ("yaml", "a: b\n c: d", None, "line 2: not valid YAML"),
        ("yaml", "a: *b", None, "has no anchor"),
        ("yaml", "fr:\n a: b", None, "declares the language fr"),
        ("yaml", "en:\n a: b\nfr:\n a: c", None, "name 2 languages"),
        ("yaml", "en:\n a: b", "fr:\n a: c", "its language is fr, expected de"),
        ("yaml", "a: &x b c\nd:\n e: *x\n f: g h", "a: z", "merging into the existing output"),
        ("properties", "a=b\nc=\\u12", None, "line 2: .*four hexadecimal digits"),
        ("strings", '"a" = "b";\n"c" = "d"', None, "line 2: not valid Apple strings"),
        ("stringsdict", "<plist><dict><key/></dict></plist>", None, "a <key> before each value"),
        (
            "xcstrings",
            '{"sourceLanguage": "en", "strings": {"a": 1}}',
            None,
            "not a string catalog",
        ),
    ],
)
def test_invalid_files_get_clear_errors(format, source, existing, message):
    with pytest.raises(TulkurError, match=message):
        translate(source, format, existing=existing)


def test_xml_that_is_not_android_is_refused():
    with pytest.raises(UnsupportedFormatError, match="<project>, expected <resources>"):
        translate('<?xml version="1.0"?>\n<!-- <resources> -->\n<project/>', "android")


@pytest.mark.parametrize("format", SAMPLES)
def test_damaged_files_raise_only_tulkur_errors(format):
    generator = random.Random(0)
    text, *_ = SAMPLES[format]
    outcomes = set()
    for _ in range(60):
        start = generator.randrange(len(text))
        end = start + generator.choice([0, 1, 1, 5, 1000])
        damaged = text[:start] + generator.choice(["", *"\"'\\\n:{[<&*-"]) + text[end:]
        for source, existing in ((damaged, None), (text, damaged)):
            try:
                outcomes.add(type(translate(source, format, "ru", existing).text))
            except TulkurError:
                outcomes.add(TulkurError)
    assert str in outcomes


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        (
            "a.strings",
            '\ufeff"a" = "é b";'.encode("utf-16-be"),
            '\ufeff"a" = "É Bж";'.encode("utf-16-be"),
        ),
        ("a.properties", b"#\xe9\na=\xe9 b", b"#\xe9\na=\xc9 B\\u0436"),
        ("a.properties", "a=é b".encode(), "a=É Bж".encode()),
        ("a.arb", b'{"a": "\\u00e9 b"}', b'{"a": "\\u00c9 B\\u0436"}'),
        (
            "a.xml",
            b'<?xml version="1.0" encoding="latin1"?><resources><string>\xe9</string></resources>',
            b'<?xml version="1.0" encoding="UTF-8"?><resources><string>%b</string></resources>'
            % "Éж".encode(),
        ),
    ],
)
def test_the_output_is_in_an_encoding_that_its_loader_reads(name, data, expected):
    format = detect_format(name, data)
    document, encoding = parse_file(
        data, name, None, format, None, ("en", "de"), DocumentSettings()
    )
    result = document.apply([LineTranslation(f"{line.upper()}ж") for line in document.lines])
    assert encode_document(result.text, format, encoding) == expected


def make_unit(value, state="translated"):
    return {"stringUnit": {"state": state, "value": value}}


def test_a_string_catalog_gains_a_localization():
    plural = {"one": make_unit("%lld page"), "other": make_unit("%lld pages")}
    strings = {
        "good day": {},
        "brand": {"shouldTranslate": False},
        "done": {"localizations": {"ro": make_unit("gata")}},
        "pages": {"localizations": {"en": {"variations": {"plural": plural}}}},
    }
    source = json.dumps({"sourceLanguage": "en", "strings": strings, "version": "1.0"})
    french = translate(source, "xcstrings", "fr").text
    output = json.loads(translate(source, "xcstrings", "ro", existing=french).text)["strings"]
    assert output["good day"]["localizations"] == dict.fromkeys(["fr", "ro"], make_unit("GOOD DAY"))
    assert output["brand"] == strings["brand"]
    assert output["done"]["localizations"]["ro"] == make_unit("gata")
    assert output["pages"]["localizations"]["ro"]["variations"]["plural"] == {
        "few": make_unit("%lld PAGES", "needs_review"),
        "one": make_unit("%lld PAGE"),
        "other": make_unit("%lld PAGES"),
    }
