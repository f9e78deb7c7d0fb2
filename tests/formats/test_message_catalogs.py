"""Message syntax through whole PO and XLIFF files."""

import polib
import pytest
from documents import rewrite_document

HEADER = 'msgid ""\nmsgstr "Content-Type: text/plain; charset=UTF-8\\n"\n\n'
ANGULAR_XLIFF = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file source-language="en" datatype="plaintext" original="shop"><body><trans-unit id="basket">
<source>{VAR_PLURAL, plural, =0 {The basket is empty} =1 {One book}
  other {<x id="INTERPOLATION"/> books}}</source>
</trans-unit></body></file></xliff>"""


def translate_entry(source, flag):
    text = f'{HEADER}{f"#, {flag}\n" if flag else ""}msgid "{source}"\nmsgstr ""\n'
    return polib.pofile(rewrite_document(text, "po"))[0]


@pytest.mark.parametrize(
    ("flag", "source", "expected"),
    [
        (
            "",
            "Good morning, { $firstName }. Your train leaves at { $time }.",
            "GOOD MORNING, { $firstName }. YOUR TRAIN LEAVES AT { $time }.",
        ),
        ("ruby-format", "A man holds %<count>d balls", "A MAN HOLDS %<count>d BALLS"),
        ("sh-format", "The folder $folder is not empty.", "THE FOLDER $folder IS NOT EMPTY."),
        ("qt-format", "A man holds %L1 balls", "A MAN HOLDS %L1 BALLS"),
        ("qt-plural-format", "A man holds %n balls", "A MAN HOLDS %n BALLS"),
        ("gcc-internal-format", "A man holds %qs in the park", "A MAN HOLDS %qs IN THE PARK"),
        ("go-format", "A man holds %v in the park", "A MAN HOLDS %v IN THE PARK"),
        (
            "",
            "Call :func:`open_door` before you set ``speed = high``.",
            "CALL :func:`open_door` BEFORE YOU SET ``speed = high``.",
        ),
        ("", "The next example shows this::", "THE NEXT EXAMPLE SHOWS THIS::"),
    ],
)
def test_po_messages_keep_their_syntax(flag, source, expected):
    entry = translate_entry(source, flag)
    assert (entry.msgstr, entry.fuzzy) == (expected, False)


def test_a_malformed_message_is_copied_and_fuzzy():
    source = "{n, plural, one {a book} other {books}"
    entry = translate_entry(source, "")
    assert (entry.msgstr, entry.fuzzy) == (source, True)


@pytest.mark.parametrize(
    ("language", "categories", "needs_review"),
    [("de", ["other"], False), ("pl", ["few", "many", "other"], True)],
)
def test_angular_plurals_have_the_target_categories(language, categories, needs_review):
    output = rewrite_document(ANGULAR_XLIFF, "xliff", language)
    plurals = " ".join(f'{name} {{<x id="INTERPOLATION"/> BOOKS}}' for name in categories)
    singulars = "=0 {THE BASKET IS EMPTY} =1 {ONE BOOK} one {ONE BOOK}"
    assert f">{{VAR_PLURAL, plural, {singulars} {plurals}}}</target>" in output
    assert ("needs-review" in output) == needs_review
