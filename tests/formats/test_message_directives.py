"""gettext's format flags."""

import shutil
import subprocess

import polib
import pytest
from message_translation import make_scrambler, swap_placeholders, translate_message

from tulkur.formats.message_syntax.directives import FORMATS

DIRECTIVES = {
    "awk": ["%-5s", "%*d", "%.2e"],
    "boost": ["%1%", "%2$+5d", "%|3$-10|"],
    "c": ["%'lld", "%.*s", "%<PRIu64>", "% zu", "%m"],
    "c++": ["{:>8}", "{}", "{:.2f}"],
    "csharp": ["{0,-5:yyyy MM}", "{1}"],
    "d": ["%,3d", "%-(%s%| %)", "%=8s"],
    "elisp": ["%S", "%-4d"],
    "elixir": ["%{count}", "%{name}"],
    "gcc-internal": ["%qs", "%q+#D", "%<int %s%>", "%wu", "%.*s"],
    "gfc-internal": ["%L", "%C", "%ld"],
    "go": ["%v", "%+v", "%#x", "%6.2f", "%q"],
    "java": ["{0}", "{1,date,long}", "{2,number,#.##}"],
    "java-printf": ["%,d", "%tY", "%<tm", "%n", "%S"],
    "javascript": ["%j", "%Id", "%s"],
    "kde": ["%1", "%2"],
    "kde-kuit": ["<filename>%1</filename>", "%2"],
    "librep": ["%^5s", "%S"],
    "lisp": ["~A", "~10,'0D", "~:P", "~%", "~{~S~}"],
    "lua": ["%q", "%5.2f"],
    "modula2": ["%-05d", "%s", "\\e"],
    "objc": ["%@", "%lu"],
    "object-pascal": ["%0:s", "%1:-8.2n"],
    "ocaml": ["%Ld", "%S", "%B", "%!"],
    "perl": ["%vd", "%s", "%lld"],
    "perl-brace": ["{name}", "{file_count}"],
    "php": ["%1$'*10s", "%2$05d"],
    "python": ["%(name)s", "%(a(b))-5r", "%(n).2f"],
    "python-brace": ["{user.name}", "{rows[0]}", "{n:{width}}"],
    "qt": ["%L1", "%2"],
    "qt-plural": ["%Ln"],
    "ruby": ["%<count>d", "%{name}", "%-8<size>.2f"],
    "rust": ["{name:>5}", "{value:?}"],
    "scheme": ["~a", "~s", "~%"],
    "sh": ["$thing", "${other_thing}"],
    "sh-printf": ["%s", "%5d", "\\t"],
    "smalltalk": ["%1", "%2"],
    "tcl": ["%hd", "%s"],
    "ycp": ["%1", "%2"],
}


def build_message(format_name):
    return "take " + " and then ".join(DIRECTIVES[format_name]) + " away"


def test_every_format_has_samples():
    assert DIRECTIVES.keys() == {*FORMATS, "java"}


@pytest.mark.parametrize("format_name", DIRECTIVES)
def test_directives_never_reach_the_model(format_name):
    expected = "TAKE " + " AND THEN ".join(DIRECTIVES[format_name]) + " AWAY"
    lines = []

    def translate_line(line):
        lines.append(line)
        return line.replace("take", "TAKE").replace("and then", "AND THEN").replace("away", "AWAY")

    source = build_message(format_name)
    result = translate_message(source, f"{format_name}-format", model=translate_line)
    assert result == (expected, [])
    words = {word for line in lines for word in line.split() if not word.startswith("{z")}
    assert words == {"take", "away", *(["and", "then"] if " and " in source else [])}


@pytest.mark.skipif(not shutil.which("msgfmt"), reason="requires gettext")
def test_msgfmt_accepts_any_text_from_the_model(tmp_path):
    catalog = polib.POFile()
    catalog.metadata = {"Content-Type": "text/plain; charset=UTF-8"}
    for format_name in DIRECTIVES:
        source = build_message(format_name)
        flag = f"{format_name}-format"
        for seed in range(20):
            separators = [" ", "", "1"] if seed % 2 else [" ", " 5% ", "{ ", " }", "~ ", "'", " < "]
            translation, flags = translate_message(
                source, flag, model=make_scrambler(seed, separators)
            )
            assert translation != source, (format_name, seed, flags)
            entry = polib.POEntry(msgctxt=f"{flag} {seed}", msgid=source, msgstr=translation)
            entry.flags = [flag]
            catalog.append(entry)
    catalog.save(tmp_path / "de.po")
    command = ["msgfmt", "--check-format", "de.po"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("format_name", "source", "expected", "flags"),
    [
        ("c", "%s has %5d", "%2$5d HAS %1$s", []),
        ("c", "%1$s has %2$d", "%2$d HAS %1$s", []),
        ("c", "%s has %s", "%2$s HAS %1$s", []),
        ("c", "%s has %m", "%m HAS %s", []),
        ("go", "%s has %5d", "%5[2]d HAS %[1]s", []),
        ("rust", "{} has {:?}", "{1:?} HAS {0}", []),
        ("python", "%(a)s has %(b)d", "%(b)d HAS %(a)s", []),
        ("python", "%s has %d", "%s HAS %d", ["argument_order"]),
        ("c", "%s has %*d", "%s HAS %*d", ["argument_order"]),
    ],
)
def test_reordered_directives_keep_their_arguments(format_name, source, expected, flags):
    result = translate_message(source, f"{format_name}-format", model=swap_placeholders)
    assert result == (expected, flags)


def test_the_model_sees_an_escaped_percent_sign_as_text():
    result = translate_message("%d%% done", "c-format", model={"{z0}% done": "{z0} % fait"}.get)
    assert result == ("%d %% fait", [])


def test_a_directive_from_the_model_is_flagged():
    result = translate_message("pay $sum", "sh-format", model=lambda line: line + " $US")
    assert result == ("pay $sum", ["syntax"])
