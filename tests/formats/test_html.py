"""HTML documents."""

import random
import re
from xml.etree import ElementTree

import pytest
from documents import HTML, apply_changes, rewrite_document
from markup_documents import describe_structure, rewrite_markup
from shuffling import shuffle_line

from tulkur.formats import html


def test_html():
    assert rewrite_document(HTML, "html") == apply_changes(
        HTML,
        *("my page", "fish", "chips", "click", "go on", "the ", "link", "or run", "then wait"),
        *("now", "not me", "a cat", "send", (">big<", ">BIG<"), ("iso-8859-1", "utf-8")),
        ('lang="en"', 'lang="de"'),
        ("""'a "good" page'""", '"A &quot;GOOD&quot; PAGE"'),
    )
    assert rewrite_document("<html><p>a", "html", "ar") == '<html dir="rtl"><p>A'


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        (  # implied end tags
            '<table><tr><td translate="no">Acme<th>one<tr><td>two</table>'
            '<p translate="no">Acme<h1>three</h1><ul><li>four</ul>',
            ["one", "two", "three", "four"],
        ),
        ('<div translate="no">Acme <p translate="yes">one</p></div>', ["one"]),
        ('<p>one <b translate=no title=x>Acme <i translate="">two</i></b>', ["one", "two"]),
        ('<b translate="no">Acme<p>Acme</b> one', ["one"]),
        ('<td translate="no">Acme</td><td>one</td>', ["one"]),
        ('<html translate="no"><p>one', ["one"]),
        ('<body translate="no">Acme<p translate="yes">one', ["one"]),
        ('<textarea placeholder="one">kept <b></textarea>', ["one"]),
        ("<title>one &lt; two</title>", ["one", "two"]),
        ("<template><p>one</template>", ["one"]),
        ("<svg><title/><text>kept</text></svg><p>one", ["one"]),
        ('<input type="submit" name="go" value="Send"><input type=reset value="one">', ["one"]),
        (
            "<p>one\r\n  two</p>\r\n<p title='three\r\nfour'>",
            ["one", "two", ("'three\r\nfour'", '"THREE\r\nFOUR"')],
        ),
        ("<p>{% if a > b %}one {{ user.name }}{% endif %}</p>", ["one"]),
        ('<p lang="en-GB">one <q lang="fr">salut</q>', ["one", ("en-GB", "de")]),
        (
            '<select><option>\n Dark  red<option value="g">green</select>',
            [("<option>\n Dark  red", '<option value="Dark red">\n DARK RED'), "green"],
        ),
    ],
)
def test_only_translatable_text_changes(source, changes):
    assert rewrite_markup(html, source)[0] == apply_changes(source, *changes)


@pytest.mark.parametrize(
    ("source", "expected_words"),
    [
        (
            "<div><a href=a>Sign in</a><a href=b>Join</a><a href=c>Pay</a>",
            ["Sign in", "Join", "Pay"],
        ),
        ("<p><a>home</a> |\n<span><a>about</a></span>", ["home", "about"]),
        ("<p>Acme <a>Terms</a> <a>Privacy</a>", ["Acme", "Terms", "Privacy"]),
        ("<span>Home</span><span>About</span>", ["Home", "About"]),
        ("<p>See <a>One</a>, <a>Two</a> and more", ["See One, Two and more"]),
        ("<p>Press <button>Go</button> or <label>stop</label>.", ["Press Go or stop."]),
        ("<p>Show <select><option>ten</select> rows", ["ten", "Show rows"]),
        ("<p><span>A man </span><span>runs</span>", ["A man runs"]),
    ],
)
def test_labels_are_separate_unless_they_are_in_a_sentence(source, expected_words):
    _, _, lines = rewrite_markup(html, source)
    assert [re.sub(r"<[^>]*>| \{\w+\}", "", line) for line in lines] == expected_words


def test_xhtml_stays_valid_xml_in_utf8():
    source = (
        '<?xml version="1.0" encoding="ISO-8859-1"?>\n<html xmlns="http://www.w3.org/1999/xhtml">'
        '<head><script src="a.js"/></head><body><p>straße&#160;<b>one</b><a id="x"/></p>'
        "<p><![CDATA[a > b]]></p></body></html>"
    )
    result, context, _ = rewrite_markup(html, source, lambda line: line.replace("one", "größe"))
    assert "".join(ElementTree.fromstring(result.encode()).itertext()) == "straße\xa0größea > b"
    assert context.statistics.skipped == 1


@pytest.mark.parametrize(
    ("data", "expected_text"),
    [
        (b'<meta charset="iso-8859-1"><pre>It\x92s \x80 5</pre>', "It’s € 5"),
        (b'<!-- <meta charset="iso-8859-1"> --><meta charset="utf-8">caf\xc3\xa9', "café"),
        (b'<meta http-equiv=Content-Type content="text/html; charset=koi8-r">\xc4\xc1', "да"),
        (b'<?xml version="1.0" encoding="ISO-8859-2"?><meta charset="utf-8"/>\xb3', "ł"),
        (b'\xef\xbb\xbf<meta charset="latin1">caf\xc3\xa9', "café"),
        ("\ufeff<p>café".encode("utf-16-be"), "café"),
        (b'<meta charset="utf-16">caf\xc3\xa9', "café"),
    ],
)
def test_detect_encoding_agrees_with_browsers(data, expected_text):
    assert expected_text in data.decode(html.detect_encoding(data))


def test_detect_encoding_does_not_guess():
    assert html.detect_encoding(b"<p>caf\xe9") is None


def test_lang_is_the_canonical_tag():
    result, _, _ = rewrite_markup(html, "<html lang=en dir=ltr>", target_language="ara")
    assert result == '<html lang="ar" dir="rtl">'


@pytest.mark.parametrize(
    ("source", "expected", "skipped_count"),
    [
        ("a<b", "A<b", 1),
        ("a < b", "A &lt; B", 0),
        ("<p>one\n<!-- two", "<p>ONE\n<!-- two", 1),
        ("<![if x]>one", "<![if x]>ONE", 0),
        (f"<p>&#{'1' * 5000}; one", "<p>\ufffd ONE", 0),
        ("<div>" * 2000 + "one", "<div>" * 2000 + "ONE", 0),
    ],
    ids=range(6),
)
def test_malformed_input_is_read_as_by_a_browser(source, expected, skipped_count):
    result, context, _ = rewrite_markup(html, source)
    assert result == expected
    assert context.statistics.skipped == skipped_count


def test_random_tag_soup_keeps_its_tree():
    pieces = (
        """<p> </p> <b> </b> <i> </i> <a> </a> <table> <td> </table> <li> <br> <code> </code>
    <select> <option> </select> <svg> </svg> <button> </button> <!--c--> &amp; <div> </div>
    <b>one</b> <a>two</a> <code>x</code>""".split()
        + ["some words ", "text", "\n"] * 4
    )
    generator = random.Random(0)
    for _ in range(500):
        source = "".join(generator.choices(pieces, k=12))
        assert rewrite_markup(html, source, str)[0] == source
        result, _, _ = rewrite_markup(html, source, shuffle_line)
        assert describe_structure(result) == describe_structure(source), source
