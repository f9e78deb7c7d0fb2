"""The corrector on wrapped text, documents, rare words and other languages."""

import io
import json
import random
import textwrap
import zipfile

import pytest
from factories import make_correct_sentence, make_incorrect_sentence, make_random_model
from office_documents import make_docx

from tulkur import Corrector
from tulkur.correction.calibration import compute_confidence, fit_confidence_curve
from tulkur.correction.candidates import Candidate
from tulkur.correction.config import CorrectorConfig
from tulkur.correction.edit_generator import EditGenerator
from tulkur.correction.edit_types import EditClassifier
from tulkur.correction.files import correct_file
from tulkur.correction.rare_words import RareWordGuard
from tulkur.correction.rewriter import extract_edits
from tulkur.correction.wrapping import group_wrapped_lines

# Model-written sentences, and what a scripted model makes of their words.
SENTENCES = [
    "My brother go to the market every morning before he starts his work at the bakery.",
    "We recieve many letters from people who live in small villages near the northern coast.",
    "The the teacher explained why the experiment had failed on the first day of term.",
    "Nobody knew that the old bridge had been closed since the middle of last winter.",
]
REWRITES = {"brother go": "brother goes", "recieve": "receive", "The the": "The", "os ,": "os"}
GERMAN = "Mein Bruder geht jeden Morgen auf den Markt, und wir recieve dort frisches Gemüse."


def rewrite(text):
    for old, new in REWRITES.items():
        text = text.replace(old, new)
    return text


@pytest.fixture
def scripted(corrector, tmp_path, monkeypatch):
    """An English corrector that applies REWRITES, and ends any input that lacks a full stop."""

    def generate_edits(self, sentences):

        outputs = (rewrite(" ".join(tokens)).removesuffix(" .") + " ." for tokens in sentences)
        return [
            [Candidate(edit, {"rewriter": 5.0}) for edit in extract_edits(tokens, output)]
            for tokens, output in zip(sentences, outputs, strict=True)
        ]

    monkeypatch.setattr(EditGenerator, "_generate_edits", generate_edits)
    CorrectorConfig([str(corrector / "models/seed-1")], checks_language=True).save(tmp_path)
    return Corrector(tmp_path)


def run_file(scripted, tmp_path, name, content, output_format="text"):
    input_path = tmp_path / name
    input_path.write_bytes(content if isinstance(content, bytes) else content.encode())
    output_path = tmp_path / "output"
    correct_file(scripted, str(input_path), str(output_path), None, output_format, "utf-8")
    return output_path.read_bytes()


@pytest.mark.parametrize("prefix", ["", "  ", "> "])
@pytest.mark.parametrize("width", range(40, 100, 7))
def test_wrapping_does_not_change_the_correction(width, prefix, scripted, tmp_path):
    text = " ".join(SENTENCES * 2)
    lines = textwrap.wrap(text, width, initial_indent=prefix, subsequent_indent=prefix)
    output = run_file(scripted, tmp_path, "essay.txt", "\r\n".join(lines)).decode()
    output_lines = output.split("\r\n")
    assert len(output_lines) == len(lines)
    assert (
        " ".join(line.removeprefix(prefix) for line in output_lines).split()
        == rewrite(text).split()
    )
    assert scripted.correct("\r\n".join(lines)) == output


@pytest.mark.parametrize(
    "lines",
    [
        SENTENCES,
        [sentence.removesuffix(".") for sentence in SENTENCES],
        [sentence.removesuffix(".").lower() for sentence in SENTENCES],
        [SENTENCES[1].removesuffix("."), SENTENCES[0]],
        ["A short title", "and a line that starts in lower case, and is the longest of the two."],
        ["- the first item of a list, which is as long as the next", "- and the second item."],
    ],
)
def test_one_sentence_on_each_line_is_not_joined(lines):
    assert [text for _, text in group_wrapped_lines(lines)] == lines


@pytest.mark.parametrize("width", range(40, 100, 7))
def test_a_paragraph_without_its_last_full_stop_is_joined(width):
    text = " ".join(SENTENCES * 2).removesuffix(".")
    *groups, last_group = (group for _, group in group_wrapped_lines(textwrap.wrap(text, width)))
    assert all(group.endswith(".") for group in groups)
    assert " ".join([*groups, last_group]) == text


def test_a_sentence_is_whole_across_chunks(scripted, monkeypatch):
    lines = textwrap.wrap(" ".join(SENTENCES * 3), 50)
    expected = list(scripted.stream_lines(lines))
    monkeypatch.setattr("tulkur.correction.corrector.CHUNK_SIZE", 8)
    assert list(scripted.stream_lines(lines)) == expected


MARKDOWN = """\
We recieve   *many* letters &amp; cards from people who live
near the [northern coast](recieve.html), and we **recieve** more.

```python
import os, sys
```

* We recieve `recieve` today.
* We recieve `recieve` today.
"""
HTML = """\
<p title='We recieve it.'>We&#39;d   recieve <b>many</b> letters &amp;
cards from people who recieve them.</p>
<pre><code>import os, sys</code></pre><script>recieve()</script>
"""


@pytest.mark.parametrize(("name", "text"), [("a.md", MARKDOWN), ("a.html", HTML)])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_prose_of_a_document_changes(name, text, newline, scripted, tmp_path):
    text = text.replace("\n", newline)
    expected = text.replace("recieve ", "receive ").replace("*recieve*", "*receive*")
    assert run_file(scripted, tmp_path, name, text).decode() == expected
    records = list(map(json.loads, run_file(scripted, tmp_path, name, text, "json").splitlines()))
    assert [record["text"] for record in records] == text.splitlines()
    assert [record["corrected"] for record in records] == expected.splitlines()
    assert {edit["type"] for record in records for edit in record["edits"]} == {"spelling"}
    assert b"|||R:SPELL|||receive|||" in run_file(scripted, tmp_path, name, text, "m2")


def test_a_docx_file_keeps_its_formatting(scripted, tmp_path):
    runs = (
        '<w:r><w:rPr><w:b/></w:rPr><w:t xml:space="preserve">We all </w:t></w:r>'
        "<w:r><w:t>recieve many letters.</w:t></w:r>"
    )
    package = make_docx(f"<w:p>{runs}</w:p>")
    output = zipfile.ZipFile(io.BytesIO(run_file(scripted, tmp_path, "a.docx", package)))
    bold_run, plain_run, _ = output.read("word/document.xml").decode().split("</w:r>")
    assert "<w:b/>" in bold_run and "We all" in bold_run
    assert "<w:b/>" not in plain_run and "receive many letters." in plain_run
    diff = run_file(scripted, tmp_path, "a.docx", package, "diff")
    assert diff == b"We all [-recieve-]{+receive+} many letters.\n"


def test_another_language_is_left_alone_with_a_notice(scripted, caplog):
    (correction,) = scripted.stream([f"{SENTENCES[1]} {GERMAN}"])
    assert correction.text == f"{rewrite(SENTENCES[1])} {GERMAN}"
    assert correction.has_other_language
    assert "another language than English" in caplog.text


def test_another_script_gets_the_notice_but_a_url_does_not(scripted):
    texts = [
        "Мой брат каждое утро ходит на рынок за хлебом.",
        "https://example.org/der/die/das/und",
    ]
    assert [result.has_other_language for result in scripted.stream(texts)] == [True, False]


def test_a_heading_gets_no_full_stop(scripted):
    document = scripted.correct_document("# Letters that we recieve\n", "markdown")
    assert document.content == "# Letters that we receive\n"


def test_the_mask_token_is_never_written(scripted, monkeypatch):
    monkeypatch.setitem(REWRITES, "today", "today and X")
    text = "We read https://example.org today."
    assert scripted.correct(text) == text


def test_the_summary_counts_the_edits_by_type(scripted, tmp_path, caplog):
    with caplog.at_level("INFO", "tulkur"):
        run_file(scripted, tmp_path, "essay.txt", "\n".join([*SENTENCES, SENTENCES[1]]))
    assert "4 edits: 2 spelling, 1 word form, 1 unnecessary word" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("recieve", "receive", "spelling"),
        ("alot", "a lot", "spelling"),
        ("", ",", "punctuation"),
        ("its", "it 's", "punctuation"),
        (", however", ". However", "punctuation"),
        ("english", "English", "case"),
        ("go", "went", "word form"),
        ("day", "days", "word form"),
        ("", "the", "missing word"),
        ("to", "", "unnecessary word"),
        ("very like", "like very", "word order"),
        ("in", "on", "word choice"),
    ],
)
def test_edit_types(old, new, expected):
    assert EditClassifier("en").classify(old.split(), new.split()) == expected


def test_a_word_with_unfamiliar_letters_is_never_edited(corrector):
    loaded_corrector = Corrector(corrector, margin=-100)
    for word in ("Zürich", "Zu\u0308rich", "São", "Łódź", "Москва"):
        text = make_incorrect_sentence(1).replace(" ", f" {word} ", 2)
        assert loaded_corrector.correct(text).count(word) == 2
    assert loaded_corrector.correct(make_incorrect_sentence(1)) == make_correct_sentence(1)


def test_a_rare_word_may_be_inflected_but_not_garbled():
    guard = RareWordGuard(make_random_model().target)
    assert guard.garbles_rare_word(["Kowalczyk"], ["Kowalcyk"])
    assert guard.garbles_rare_word(["Kowalczyk"], [])
    assert not guard.garbles_rare_word(["kowalczyk"], ["Kowalczyk"])
    assert not guard.garbles_rare_word(["xylophone"], ["xylophones"])
    assert not guard.garbles_rare_word(["Kowalczyk", "said"], ["said", "Kowalczyk"])


def test_confidence_follows_the_rate_of_right_edits():
    generator = random.Random(0)
    gains = [generator.uniform(0, 10) for _ in range(4000)]
    curve = fit_confidence_curve(gains, [generator.random() < gain / 12 for gain in gains])
    for gain in (2, 5, 8):
        assert compute_confidence(gain, curve) == pytest.approx(gain / 12, abs=0.06)
    assert compute_confidence(1000, curve) < 0.9
    assert fit_confidence_curve(gains[:5], [True] * 5) == []
