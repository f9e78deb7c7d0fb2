"""gettext catalogs. polib, Babel and `msgfmt` check the output independently."""

import gettext
import random
import shutil
import subprocess
from functools import partial

import polib
import pytest
from babel import Locale, localedata
from contexts import run_rewrite
from documents import PO

from tulkur import TulkurError
from tulkur.formats import po
from tulkur.formats.corpus import Corpus
from tulkur.formats.plurals import compile_plural_rule
from tulkur.formats.po_parser import find_charset, parse_catalog
from tulkur.text.languages import Language

translate_po = partial(run_rewrite, po.rewrite)
PLURAL = '#, c-format\nmsgid "%d file"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'


def make_catalog(*entries, language=""):
    header = 'msgid ""\nmsgstr ""\n"Content-Type: text/plain; charset=UTF-8\\n"\n'
    if language:
        header += f'"Language: {language}\\n"\n'
    return "\n".join([header, *entries])


def make_message(source, target="", comments=""):
    return f'{comments}msgid "{source}"\nmsgstr "{target}"\n'


def load_catalog(text):
    """Parse with polib, after checking with `msgfmt` if it is installed."""
    if shutil.which("msgfmt"):
        command = ["msgfmt", "--check", "-o", "-", "-"]
        result = subprocess.run(command, input=text.encode(), capture_output=True)
        assert result.returncode == 0, result.stderr
    return polib.pofile(text)


def get_targets(text):
    return {entry.msgid: entry.msgstr for entry in load_catalog(text) if not entry.obsolete}


def test_only_missing_translations_are_filled():
    output, _, statistics = translate_po(PO, "pl")
    catalog = load_catalog(output)
    assert [entry.msgstr or entry.msgstr_plural for entry in catalog[:4]] == [
        "_OPEN THE FILE",
        "_Sichern",
        '%s IS 5%% OF "%-10.2f", SEE --help\n',
        {0: "ONE FILE", 1: "%d FILES", 2: "%d FILES"},
    ]
    assert catalog.metadata["Language"] == "pl"
    assert (statistics.translated, statistics.kept, statistics.flagged) == (3, 1, 1)
    assert output.startswith("# a comment\n") and output.endswith(PO[PO.index("#~") :])
    assert translate_po(output, "pl").output == output
    assert '"_SAVE"' in translate_po(output, "pl", retranslate=True).output
    assert len(load_catalog(translate_po(PO, review=True).output).fuzzy_entries()) == 3


def test_late_header_is_the_only_header():
    output = translate_po(make_message("open") + "\n" + make_catalog()).output
    assert output.count('msgid ""') == 1 and output.startswith('msgid ""')
    assert get_targets(output) == {"open": "OPEN"}


def test_fuzzy_entry_is_retranslated_only_if_its_source_changed():
    stale = make_message("a man runs", "Ein Hund schläft.", '#, fuzzy\n#| msgid "a dog sleeps"\n')
    unchanged = make_message("a cat", "Katze?", "#, fuzzy\n")
    output, _, statistics = translate_po(make_catalog(stale, unchanged, language="de"))
    first, second = load_catalog(output)
    assert (first.msgstr, first.fuzzy, first.previous_msgid) == ("A MAN RUNS", True, None)
    assert "Ein Hund schläft." in first.tcomment and "a dog sleeps" in first.tcomment
    assert (second.msgstr, second.fuzzy) == ("Katze?", True)
    assert (statistics.translated, statistics.kept, statistics.kept_for_review) == (1, 1, 1)
    assert translate_po(output).output == output


def test_flagged_entry_is_fuzzy_with_its_reason():
    text = make_catalog(make_message("doubtful", comments="# note\n#: a.c:1\n#, c-format\n"))
    output = translate_po(text).output
    (entry,) = load_catalog(output)
    assert entry.flags == ["fuzzy", "c-format"]
    assert entry.tcomment == "note\nTulkur: needs review: numbers"
    assert translate_po(output, retranslate=True).output == output


@pytest.mark.parametrize(
    ("language", "form_count", "is_fuzzy"),
    [
        *[("de", 2, False), ("fr", 2, False), ("ja", 1, False), ("is", 2, False)],
        *[("ro", 3, True), ("ru", 3, True), ("cy", 6, True), ("mt", 5, True), ("qaa", 2, True)],
    ],
)
def test_guessed_plural_forms_are_fuzzy(language, form_count, is_fuzzy):
    (entry,) = load_catalog(translate_po(make_catalog(PLURAL), language).output)
    assert (len(entry.msgstr_plural), entry.fuzzy) == (form_count, is_fuzzy)


def test_form_for_one_and_twenty_one_shows_the_number():
    text = make_catalog(PLURAL.replace("%d file", "one file", 1))
    (entry,) = load_catalog(translate_po(text, "is").output)
    assert entry.fuzzy and entry.msgstr_plural[0] == "%d FILES"


def test_compiled_plural_rules_agree_with_cldr():
    identifiers = {name.partition("_")[0] for name in localedata.locale_identifiers()}
    identifiers = {*random.Random(0).sample(sorted(identifiers), 30), "pt_PT", "pt"}
    identifiers |= {*"ar br cs cy fil fr ga gd gv he is kw lt lv mk mt pl ro ru sl".split()}
    for identifier in identifiers:
        rule = compile_plural_rule(Language(identifier))
        select_form = gettext.c2py(rule.header.partition("plural=")[2].rstrip(";"))
        select_category = Locale.parse(identifier).plural_form
        pairs = {(select_form(n), select_category(n)) for n in (*range(300), *range(990, 1030))}
        assert len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}), identifier


@pytest.mark.parametrize(
    ("declared", "requested"),
    [
        *[("de@formal", "de"), ("pt_BR", "pob"), ("sr@latin", "sr-Latn")],
        *[("no", "nb"), ("zh_CN", "zh-Hans"), ("de_DE", "deu")],
    ],
)
def test_spellings_of_one_language_keep_translations(declared, requested):
    text = make_catalog(make_message("dog", "VON HAND"), make_message("cat"), language=declared)
    output = translate_po(text, requested).output
    assert get_targets(output) == {"dog": "VON HAND", "cat": "CAT"}
    assert f"Language: {declared}\\n" in output


def test_translations_in_another_language_are_dropped_and_counted():
    entries = [make_message("dog", "chien", "#, fuzzy\n"), make_message("cat"), PLURAL]
    text = make_catalog(*entries, '#~ msgid "old"\n#~ msgstr "vieux"\n', language="fr")
    output, _, statistics = translate_po(text, "deu")
    assert statistics.dropped == 1 and "chien" not in output and "vieux" not in output
    catalog = load_catalog(output)
    assert catalog.metadata["Language"] == "de" and not catalog.fuzzy_entries()


def test_existing_output_is_merged():
    template = make_catalog(
        make_message("new"),
        make_message("bike", comments="#. for the menu\n#: new.c:2\n"),
        make_message("revived"),
        make_message("unsure"),
    )
    existing = "# Copyright Anna\n" + make_catalog(
        make_message("bike", "VON HAND", "# checked with Ole\n#: old.c:1\n"),
        make_message("unsure", "Vielleicht", "#, fuzzy\n"),
        make_message("removed", "Entfernt", "# hard one\n#: old.c:9\n"),
        make_message("removed and untranslated"),
        '#~ msgid "revived"\n#~ msgstr "Wieder da"\n',
        '#~ msgid "old"\n#~ msgstr "Alt"\n',
        language='de\\n"\n"Last-Translator: Anna',
    )
    output, lines, statistics = translate_po(template, existing_output="\ufeff" + existing)
    assert lines == ["new"] and statistics.kept == 3
    catalog = load_catalog(output)
    assert (catalog.header, catalog.metadata["Last-Translator"]) == ("Copyright Anna", "Anna")
    assert [(e.msgstr, e.tcomment, e.fuzzy, bool(e.obsolete)) for e in catalog] == [
        ("NEW", "", False, False),
        ("VON HAND", "checked with Ole", False, False),
        ("Wieder da", "", False, False),
        ("Vielleicht", "", True, False),
        ("Entfernt", "hard one", False, True),
        ("Alt", "", False, True),
    ]
    assert (catalog[1].comment, catalog[1].occurrences) == ("for the menu", [("new.c", "2")])
    assert translate_po(template, existing_output=output).output == output


def make_random_catalog(generator, is_translated):
    entries = []
    for index in generator.sample(range(8), 5):
        lines = [f'msgid "word {index % 4}"']
        if index >= 4:
            lines.insert(0, 'msgctxt "menu"')
        keywords = ["msgstr"]
        if generator.random() < 0.3:
            lines.append(f'msgid_plural "words {generator.randrange(2)}"')
            keywords = ["msgstr[0]", "msgstr[1]"]
        for keyword in keywords:
            is_filled = is_translated and generator.random() < 0.8
            lines.append(f'{keyword} "{f"von Hand {generator.random()}" if is_filled else ""}"')
        if is_translated:
            if generator.random() < 0.2:
                lines = [f"#~ {line}" for line in lines]
            elif generator.random() < 0.2:
                lines.insert(0, '#, fuzzy\n#| msgid "earlier"')
            lines.insert(0, f"# von Hand {generator.random()}")
        entries.append("\n".join(lines) + "\n")
    return make_catalog(*entries, language="de" if is_translated else "")


def test_merging_loses_no_translation_or_comment():
    generator = random.Random(0)
    for _ in range(40):
        template = make_random_catalog(generator, is_translated=False)
        existing = make_random_catalog(generator, is_translated=True)
        output = translate_po(template, existing_output=existing).output
        for line in existing.splitlines():
            assert line.partition("von Hand")[2] in output
        assert get_targets(output).keys() == {entry.msgid for entry in polib.pofile(template)}
        assert translate_po(template, existing_output=output).output == output


@pytest.mark.parametrize(
    ("existing", "message"),
    [(make_catalog(language="fr"), "language is fr, expected de"), ("some notes\n", "line 1")],
)
def test_unsuitable_existing_output_is_refused(existing, message):
    with pytest.raises(TulkurError, match=f"existing output: .*{message}"):
        translate_po(PO, existing_output=existing)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_parser_round_trips_and_agrees_with_polib(newline):
    text = PO + '\n  msgid ""\n"a\\tb" \n\n"c"\nmsgstr "\\\\d"\n\n# the end'
    catalog = parse_catalog(text.replace("\n", newline))
    assert catalog.format() == text.replace("\n", newline)
    messages = [(e.key, e.targets.get("msgstr", "")) for e in catalog.entries[1:]]
    assert messages == [((e.msgctxt, e.msgid), e.msgstr) for e in polib.pofile(text)]


@pytest.mark.parametrize(
    ("text", "line_number"),
    [('msgid "a"\nmsgid "b"\nmsgstr ""', 2), ('"a"', 1), ('msgid "a"', 1), ('msgid "a\n', 1)],
)
def test_syntax_error_names_its_line(text, line_number):
    with pytest.raises(TulkurError, match=f"line {line_number}: not valid PO"):
        translate_po(text)


def test_corpus_is_decoded_by_a_late_wrapped_header(tmp_path):
    header = 'msgid ""\nmsgstr "Content-Type: text/plain; char"\n"set=ISO-8859-1\\n"\n'
    data = f"{make_message('size', 'Größe')}\n{header}".encode("latin-1")
    assert find_charset(data) == "ISO-8859-1"
    (tmp_path / "de.po").write_bytes(data)
    assert [pair[:2] for pair in Corpus(tmp_path / "de.po")] == [("size", "Größe")]
