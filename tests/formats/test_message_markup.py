"""reStructuredText, Markdown, HTML and access keys inside messages."""

import re
from collections import Counter

import pytest
from docutils import frontend, nodes, utils
from docutils.parsers import rst
from message_translation import make_scrambler, translate_message, uppercase_line

from tulkur.formats.inline_markup import DocumentContext, LineTranslation
from tulkur.formats.messages import MessageTranslator

SPHINX_CATALOG = ["Use ``a``.", "Use ``b``."]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("call :py:func:`~a.open` or ``a *b* \\``", "CALL :py:func:`~a.open` OR ``a *b* \\``"),
        ("see :ref:`the guide <my-guide>`", "SEE :ref:`THE GUIDE <my-guide>`"),
        ("see :func:`len() <len>`", "SEE :func:`len() <len>`"),
        ("an :term:`open file`", "AN :term:`OPEN FILE <open file>`"),
        ("see `the site <https://a.example/x_>`__", "SEE `THE SITE <https://a.example/x_>`__"),
        ("see `a title`_, name_ and `x`:sub:", "SEE `a title`_, name_ AND `x`:sub:"),
        ("use |name|_ [1]_ [#note]_ [Cit02]_", "USE |name|_ [1]_ [#note]_ [Cit02]_"),
        ("*very* **big thing**, *max_size*", "*VERY* **BIG THING**, *max_size*"),
        ("many ``int``\\ s and \\*args", "MANY ``int``\\ S AND \\*ARGS"),
        ("2 * 3 and '*' or a*b", "2 * 3 AND '*' OR A*B"),
        ("like this::", "LIKE THIS::"),
        ("like this. ::", "LIKE THIS. ::"),
        ("(a) the first", "(a) THE FIRST"),
        ("see { $name } and name_", "SEE { $name } AND name_"),
    ],
)
def test_rst_markup(source, expected):
    assert translate_message(source, catalog=SPHINX_CATALOG) == (expected, [])


@pytest.mark.parametrize(
    ("source", "model_output", "expected"),
    [
        ("use ``a`` here", "这里用{z1}函数。", "这里用\\ ``a``\\ 函数。"),
        ("the ``a`` module", "das {z1}-Modul", "das ``a``-Modul"),
        ("*very big* ``a``", "<z0>sehr {z4} groß</z0>", "*sehr groß* ``a``"),
        ("a *big* one", "ein<z1> großes </z1>Ding", "ein *großes* Ding"),
        ("for example::", "par exemple :", "par exemple::"),
        ("on May 1", "1. Mai", "\\1. Mai"),
        ("the teachers", "die Lehrer *innen", "die Lehrer \\*innen"),
    ],
)
def test_rst_markup_is_repaired(source, model_output, expected):
    result = translate_message(source, model=lambda _: model_output, catalog=SPHINX_CATALOG)
    assert result == (expected, [])


def count_docutils_nodes(text):
    settings = frontend.get_default_settings(rst.Parser)
    settings.report_level = 5
    document = utils.new_document("message", settings)
    rst.Parser().parse(text, document)
    return Counter(
        (node.tagname, node.get("refuri"), node.get("refname"))
        for node in document.findall(nodes.Element)
    )


@pytest.mark.parametrize("seed", range(40))
def test_docutils_finds_the_same_markup_in_any_text_from_the_model(seed):
    source = (
        "Call ``f(*a)`` with *the first* or **the second one**, as :code:`x` does [1]_; "
        "read `the long guide <https://a.example>`_ and `the index`_ for |version| of name_."
    )
    model = make_scrambler(
        seed, [" ", " ", "", "(", ")", "„", "“", "'", "。", " *", "_ ", "`", "|"]
    )
    translation, flags = translate_message(source, model=model, catalog=SPHINX_CATALOG)
    assert count_docutils_nodes(translation) == count_docutils_nodes(source)
    assert translation != source or flags == ["syntax"]


def test_source_locations_identify_a_sphinx_catalog():
    context = DocumentContext(lambda line: LineTranslation(uppercase_line(line)))
    translator = MessageTranslator(context, ["see name_"], ["../index.rst:3"])
    assert translator.translate(["see name_"]) == ["SEE name_"]
    assert translator.translate([">>> print(x)"]) is None
    assert translator.translate(["for word in words:\n    print(word)"]) is None
    assert context.statistics.skipped == 2


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("read [the guide](a_(b).md) **first**", "READ [THE GUIDE](a_(b).md) **FIRST**"),
        ("run `git add` or --dry-run=all", "RUN `git add` OR --dry-run=all"),
        ('<a href="%s" title="a>b">open %s</a>', '<a href="%s" title="a>b">OPEN %s</a>'),
        ("run <code>ls <b>all</b></code> &amp; wait", "RUN <code>ls <b>all</b></code> &amp; WAIT"),
        ("copy <file> to \U000f0000 %s", "COPY <file> TO \U000f0000 %s"),
        ("\n  padded %s \n", "\n  PADDED %s \n"),
    ],
)
def test_markdown_html_and_code(source, expected):
    assert translate_message(source, "c-format") == (expected, [])


def test_block_elements_are_translated_separately():
    model = {"One": "Eins", "Two": "Zwei", "Three": "Drei"}.get
    result = translate_message("<p>One</p> <p>Two<br>Three</p>", model=model)
    assert result == ("<p>Eins</p> <p>Zwei<br>Drei</p>", [])


@pytest.mark.parametrize(
    ("source", "unmarked", "model_output", "expected"),
    [
        ("_Open file", "Open file", "Datei offen", "Datei _offen"),
        ("E_xit", "Exit", "Beenden", "_Beenden"),
        ("Sa_ve", "Save", "Sauver", "Sau_ver"),
        ("&Find && go", "Find & go", "Suchen & fort", "Suchen && &fort"),
        ("~Save...", "Save...", "保存...", "保存(~S)..."),
        ("Set MAX_SIZE", "Set MAX_SIZE", "Setze MAX_SIZE", "Setze MAX_SIZE"),
    ],
)
def test_access_keys(source, unmarked, model_output, expected):
    marker = re.search("[_&~]", source)[0]
    catalog = [f"{marker}File", f"{marker}Edit"]
    result = translate_message(source, model={unmarked: model_output}.get, catalog=catalog)
    assert result == (expected, [])
