"""Sample documents, and a way to rewrite them without a model."""

from tulkur.formats.document import Document
from tulkur.formats.inline_markup import LineTranslation
from tulkur.text.placeholders import find_spans
from tulkur.text.settings import DocumentSettings

HTML = """<!DOCTYPE html>
<html lang="en"><head><meta charset="iso-8859-1"><title>my page</title>
<meta name="description" content='a "good" page'><style>p > b { color: red }</style></head>
<body><!-- a note --><h1 class=big>fish &amp; chips</h1>
<p>click <a href="/a?b=1&amp;c=2" title="go on">the <b>big</b> link</a>, or run <code>ls -l</code>.
   then wait.<br>now<p translate="no">keep me<p>not me &lt;z1&gt; <img src=x alt="a cat">
<pre>leave  this</pre><script>if (a < b) alert("<p>no</p>")</script>
<input type="submit" value="send"><input value="data"> <span class="notranslate">brand</span>
</body></html>
"""
MARKDOWN = """---
title: kept
---
# the *big* title

some **bold and _nested_ text** with `code`, a [link](http://a.fo/x_(y) "tip")
that goes on, [a name] and ![a cat](cat.png). see www.a.fo/_b_/c and snake_case, 2 \\* 3.

> - [ ] an open
>   task <u>x</u> <kbd>y</kbd>

```sh
leave this
```

| left | right |
|------|-------|
| a \\| b | left |

<div align="center">in html</div>

[a name]: http://b.fo
"""
SRT = """1
00:00:01,000 --> 00:00:02,000
{\\an8}<i>good morning,</i>
my friend.

2
00:00:03,000 --> 00:00:04,000
- who is it?
- only me.

3
00:00:05,000 --> 00:00:06,000
this sentence runs on

4
00:00:07,000 --> 00:00:08,000
into the next cue.
"""
PO = r"""# a comment
msgid ""
msgstr ""
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

#: a.c:1
msgid "_Open the file"
msgstr ""

msgctxt "menu"
msgid "_Save"
msgstr "_Sichern"

#, c-format
msgid "%s is 5%% of \"%-10.2f\", see --help\n"
msgstr ""

#, c-format
msgid "one file"
msgid_plural "%d files"
msgstr[0] ""
msgstr[1] ""

#~ msgid "old"
#~ msgstr ""
"""
XLIFF = """<?xml version="1.0" encoding="UTF-16"?>
<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file original="a" source-language="en" datatype="plaintext"><body>
  <trans-unit id="1">
    <source>føroyar &amp; <g id="1">the <x id="2"/> sea</g> <ph id="3">&lt;br/&gt;</ph></source>
    <note>a note</note>
  </trans-unit>
  <trans-unit id="2"><source>done</source><target>fertig</target></trans-unit>
  <trans-unit id="3"><source><![CDATA[<b>new</b> one]]></source><target state="new"/></trans-unit>
  <trans-unit id="4" translate="no"><source>kept</source></trans-unit>
  <trans-unit id="5"><source>one. two.</source><seg-source><mrk mtype="seg" mid="1">one.</mrk> \
<mrk mtype="seg" mid="2">two.</mrk></seg-source></trans-unit>
</body></file></xliff>
"""
XLIFF_2 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en">
<file id="f"><unit id="1"><segment><source>a <pc id="1">big</pc> <ph id="2"/> dog</source></segment>
<ignorable><source> </source></ignorable></unit></file></xliff>"""
SAMPLES = [("html", HTML), ("markdown", MARKDOWN), ("subtitles", SRT), ("po", PO)]
SAMPLES += [("xliff", XLIFF), ("xliff", XLIFF_2)]


def uppercase_text(line):
    """Stand in for a model: uppercase everything except tags and placeholders."""
    masked = {index for start, end, _ in find_spans(line) for index in range(start, end)}
    return "".join(char if index in masked else char.upper() for index, char in enumerate(line))


def rewrite_document(text, format, language="de", translate=uppercase_text, **options):
    document = Document(text, format, None, language, DocumentSettings(**options))
    return document.apply([LineTranslation(translate(line)) for line in document.lines]).text


def apply_changes(text, *changes):
    """Apply each change: a substring to uppercase, or a pair of an old and a new substring."""
    for change in changes:
        old, new = (change, change.upper()) if isinstance(change, str) else change
        assert old in text
        text = text.replace(old, new)
    return text
