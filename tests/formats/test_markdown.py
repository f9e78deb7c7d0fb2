"""Markdown documents."""

import random
import re
from xml.etree import ElementTree

import pytest
from documents import MARKDOWN, apply_changes, rewrite_document
from markdown_it import MarkdownIt
from markup_documents import describe_structure, rewrite_markup
from shuffling import shuffle_line

from tulkur.formats import markdown


def test_markdown():
    assert rewrite_document(MARKDOWN, "markdown") == apply_changes(
        MARKDOWN,
        *("the *big* title", "some **bold and _nested_ text** with", ", a [link]", "that goes on"),
        *("![a cat]", ". see", " and snake_case", "an open", "task", "left", "right", "a \\| b"),
        *("in html", ("[a name] and", "[A NAME][a name] AND"), (">x<", ">X<")),
    )


@pytest.mark.parametrize("written", ["1. Mai", "- a", "# a", "a *b* [c](d) <i> `e` _f_ &amp; \\"])
def test_a_translation_stays_text_in_markdown_and_html(written):
    page = MarkdownIt().render(rewrite_document("word", "markdown", translate=lambda _: written))
    for markup in (page, rewrite_document("<p>word</p>", "html", translate=lambda _: written)):
        assert ElementTree.fromstring(markup).text == written


# Each source, of which exactly the words one, two, three and four are prose.
SOURCES = [
    'one <span translate="no">red *ball*</span> two <code class="sh">blue shirt</code>.',
    'one <span translate="no">red <b translate="yes">two</b> ball</span> three',
    '<div translate="no">\n\nkept\n\n</div>\n\none',
    '+++\n# page settings\nsummary = "A walk"\n+++\n\none',
    "---\n\n# comment\ntitle: kept\n---\none",
    '{\n  "title": "kept"\n}\n\none',
    "---\n\none\n\n---\ntwo",
    "one[^a] two[^b].\n\n[^a]: three\n[^b]: four",
    "[^ne]: one",
    "::: warning\none\n:::\n\n$$\nx\n= y\n- z\n$$\ntwo",
    ":::tip[one]\ntwo\n:::\n\n::: info three\n:::\n\n/// note | four\n///",
    "::: package.module\n    options:\n      show_source: false\n\none",
    "\\begin{align}\na &= b\n\\end{align}\n\none $a_b * c$ two \\(x\\) $5 three $6",
    '!!! warning "one"\n    two\n\n        code\n\n    ???+ note\n\n        three\nfour',
    '=== "one"\n\n    two\n\n=== "three"\n\n    ```\n    code\n    ```',
    "[one](order.md){ .button .large }\n\n# two {#anchor}\n\nthree\n{: .note }",
    "one\ntwo\n:   three\n\n    four",
    "<!-- term -->\n\n:   <!-- flag --> one `code`\n    two",
    "***one:* two** three ==four==",
    "one [two](https://example.org/Town_(old_(north))) <https://a.example> me@a.example",
    "# one\r\r```\rrm the files\r```\r",
    "> [!NOTE]\r\n> one\r\n> two\r\n\r\n- [x] three",
    "> WARNING: **one.** two",
    "| one | `a\\|b` |\n|-|-|\n| two | {{ a | upper }} three |",
    '[one]({{ site.url }}/a) {% if a %}two{% endif %} {{< icon name="a" >}}',
    "{% highlight ruby %}\nputs a\n\nputs b\n{% endhighlight %}\n{{% note %}}\none\n{{% /note %}}",
    '{{< figure\n  src="a.png"\n>}}\n\none',
    "one :material-check: ++ctrl+alt++ [two][api.name] [api.name][]\n\n*[API]: kept\n\n[TOC]",
    '--8<-- "snippet.md"\n\n<div markdown>\n*one* `code`\n</div>\ntwo',
    "one [$ref] two\n\n[$ref]: a.md",
    "> <p>one\n> two</p>\n\n<p>three `code`</p>",
]


@pytest.mark.parametrize("source", SOURCES)
def test_only_prose_changes(source):
    result, context, _ = rewrite_markup(markdown, source)
    assert result == re.sub(r"\b(one|two|three|four)\b", lambda word: word[0].upper(), source)
    assert context.statistics.flagged == 0


@pytest.mark.parametrize("prefix", ["", "<figcaption markdown>"])
def test_a_reference_keeps_its_label(prefix):
    source = f"{prefix}[house], [house][] and [house][^1]\n\n[house]: a.md\n"
    expected = "[HOUSE][house], [HOUSE][house] AND [HOUSE][house][^1]\n\n[house]: a.md\n"
    assert rewrite_markup(markdown, source)[0] == prefix + expected


@pytest.mark.parametrize(
    ("source", "template", "expected"),
    [
        ("a *b* c", "x{0} y {1}z", "x *y* z"),
        ("a _b_ c", "中{0}文{1}字", "中*文*字"),
        ("a **b** c", "中{0}「文」{1}字", "中<strong>「文」</strong>字"),
        ("a **b** c", "{0}Datei{1}name", "<strong>Datei</strong>name"),
        ("a [b](u) c", "Los!{0}y{1}", "Los\\![y](u)"),
        ("a www.a.example c", "x{0}y", "x www.a.example y"),
        ("a http://a.example c", "„{0}“", "„http://a.example “"),
        ("see #12", "{0} ansehen", "\\#12 ansehen"),
        ("# a", "C #", "# C \\#"),
        ('!!! note "a"', 'x "y"', '!!! note "x &quot;y&quot;"'),
        ("| a |\n|-|", "x | y", "| x \\| y |\n|-|"),
        ("a&nbsp;b [c]", "x\xa0y [z]", "x&nbsp;y [z]"),
    ],
)
def test_a_translation_is_repaired_until_it_parses_back(source, template, expected):
    def translate(line):
        return template.format(*re.findall(r"<[^>]*>|\{\w+\}", line))

    assert rewrite_markup(markdown, source, translate)[0] == expected


def test_a_block_that_cannot_be_repaired_keeps_its_source_and_is_flagged():
    def join_code_spans(line):
        return "".join(re.findall(r"\{\w+\}", line)) or line.upper()

    result, context, _ = rewrite_markup(markdown, "`a` and `b`\n\none", join_code_spans)
    assert result == "`a` and `b`\n\nONE"
    assert [flags for _, flags in context.flagged_lines] == [("syntax",)]


@pytest.mark.parametrize(
    "source",
    ['<div translate="no">\n\nkept', '<b translate="no">kept</b>', "> " * 200 + "kept", "NOTE:"],
    ids=range(4),
)
def test_untranslated_prose_is_counted(source):
    result, context, _ = rewrite_markup(markdown, source)
    assert result == source
    assert context.statistics.skipped > 0


def test_random_documents_keep_their_structure():
    pieces = ["\n", "\n\n", "\n> ", "\n- ", "\n1. ", "\n# ", "\n    ", "  \n", "\n---\n", "\n```\n"]
    pieces += r"""* ** _ ` [ ] ](u) ![ <b> </b> \* &amp; *one* **two** `x` [three](u) [r] <br>
    <div> <!--c-->""".split()
    pieces += ["some words ", " text"] * 8
    parser = MarkdownIt()
    generator = random.Random(0)
    for _ in range(400):
        source = "[r]: v\n\n" + "".join(generator.choices(pieces, k=12))
        assert rewrite_markup(markdown, source, str)[0] == source
        result, _, _ = rewrite_markup(markdown, source, shuffle_line)
        expected = describe_structure(parser.render(source))
        assert describe_structure(parser.render(result)) == expected, source
