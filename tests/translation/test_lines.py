"""The promises about lines, sentences and protected spans."""

import itertools
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from factories import LEXICON, SOURCE_WORDS, get_toy_tokenizer, make_random_model, make_toy_pairs

from tulkur import Translator, TulkurError
from tulkur.text.placeholders import find_spans, mask_pair
from tulkur.translation.segmentation import MAX_SENTENCE_TOKENS, Segmenter
from tulkur.translation.settings import ModelSettings

SPANS = ["<b>", "</b>", '<a href="x y">', "<br/>", "%s", "%1$d", "%(name)s", "%{user}", "{0}"]
SPANS += ["{name}", "{{folder}}", "${HOME}", "&amp;", "😀", "👩🏽‍🔬", "🇫🇴", "https://a.fo/b?c=(d)"]
SPANS += [
    "www.example.org",
    "me@example.org",
    "<me@example.org>",
    "<https://example.org/a>",
    "⟦3⟧",
    "▁",
]
SOURCES, TARGETS = (list(side) for side in zip(*make_toy_pairs(30, seed=5), strict=True))


@pytest.fixture(scope="module")
def translator(toy_run):
    return Translator(toy_run)


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter(make_random_model(), ModelSettings(), 4096)


def texts(line):
    return [segment.masked.get_model_input() for segment in line.segments]


def test_a_trained_model_translates(translator):
    assert sum(map(str.__eq__, translator.translate(SOURCES), TARGETS, strict=True)) >= 27


def test_blank_lines_and_bare_signs_need_no_model(translator, monkeypatch):
    monkeypatch.setattr(translator.engine.workers, "run", None)
    assert translator.translate(["", " \t", "***", "<b>%s</b> 😀"]) == [
        "",
        "",
        "***",
        "<b>%s</b> 😀",
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("  One came.  Two left!\tWhy?  ", ["One came.", "Two left!", "Why?"]),
        ("Mr. Joensen came on 17. may. He left.", ["Mr. Joensen came on 17. may.", "He left."]),
        ("<p>One came.</p><p>Two left.</p>", ["One came.", "Two left."]),
        ("<b>Save</b> it 😀", ["Save it"]),
        ("See http://a.fo/x.Y now.", ["See ⟦1⟧ now."]),
        ("One\nTwo", ["One", "Two"]),
    ],
)
def test_sentences(segmenter, line, expected):
    assert texts(segmenter.split(line, True)) == expected


def test_splitting_and_joining_loses_nothing(segmenter):
    generator = random.Random(0)
    pieces = [*SOURCE_WORDS, *SPANS, ".", "!", ",", "The", "\u2028", "\r", "\f", "字" * 300, "  "]
    for _ in range(150):
        words = generator.choices(pieces, k=generator.choice([1, 5, 30, 300]))
        text = "x" + "".join(word + generator.choice(["", " ", " "]) for word in words)
        line = segmenter.split(text, split_sentences=True)
        assert all(len(segment.ids) <= MAX_SENTENCE_TOKENS for segment in line.segments)
        copied = line.join([s.masked.source for s in line.segments])
        assert "".join(copied.split()) == "".join(text.split())


def test_each_sentence_of_a_line_is_translated_and_keeps_its_spacing(translator):
    first = f"{SOURCES[0]}."
    second = f"{SOURCES[1].capitalize()}."
    expected = " {}\t {}  ".format(*translator.translate([first, second]))
    assert translator.translate(f" {first}\t {second}  ") == expected


def test_a_translation_at_its_limit_says_so(translator, caplog):
    ((cut,),) = translator.stream(SOURCES[:1], max_length=2)
    assert cut.truncated and "line 1" in caplog.text
    assert not next(translator.stream(SOURCES[:1]))[0].truncated


@pytest.mark.parametrize("span", SPANS)
def test_what_is_protected(span):
    text = f"See {span}, then go."
    assert [text[start:end] for start, end, _ in find_spans(text)] == [span]


@pytest.mark.parametrize("text", ["50% der Fälle", "a 5%-Hürde", "if a < b and c > d", "R&D; too"])
def test_what_is_not(text):
    assert find_spans(text) == []


def test_training_and_translation_hide_spans_alike():
    source = "Move %s to <i>%d</i>"
    target = "<i>%d</i> bekommt %s, {x}"
    hidden = mask_pair(source, target, "native")
    assert hidden == ("Move ⟦1⟧ to ⟦2⟧⟦3⟧⟦4⟧", "⟦2⟧⟦3⟧⟦4⟧ bekommt ⟦1⟧, {x}")


def test_a_trained_model_carries_a_span_to_its_place(translator):
    a, b, c, d = SOURCE_WORDS[:4]
    expected = "{} {} <br/> {} {}".format(*map(LEXICON.get, (a, b, c, d)))
    assert translator.translate(f"{a} {b} <br/> {c} {d}") == expected


def test_our_vocabulary_loses_no_character():
    text = "Ærø  m² … ﬁ\u00a0字\u200d\t</s> <unk>"
    assert get_toy_tokenizer().decode(get_toy_tokenizer().encode(text)) == text


def test_an_endless_input_streams(translator):
    first = itertools.islice(translator.stream(itertools.cycle(SOURCES)), 3)
    assert [best.text for (best,) in first] == translator.translate(SOURCES[:3])


def test_threads_may_share_a_translator(translator):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(translator.translate, SOURCES)) == translator.translate(SOURCES)


def test_a_misspelt_option_is_an_error(translator):
    with pytest.raises(TulkurError, match="no such option 'beem'; did you mean `beam`"):
        translator.translate("x", beem=2)


def test_only_line_feeds_end_lines(toy_run, translator, tulkur_command):
    a, b = SOURCE_WORDS[:2]
    lines = [f"{a}{inside}{b}" for inside in "\r\u2028\x85\f"] + ["", SOURCES[0]]
    result = tulkur_command("translate", "-m", toy_run, stdin="\ufeff" + "\r\n".join(lines))
    expected = translator.translate([f"{a} {b}"] * 4 + ["", SOURCES[0]])
    assert result.stdout == "".join(f"{line}\n" for line in expected)


def test_a_pipe_is_answered_line_by_line(toy_run, translator):
    command = [sys.executable, "-m", "tulkur", "translate", "-m", toy_run]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        for source in SOURCES[:3]:
            print(source, file=run.stdin, flush=True)
            assert run.stdout.readline() == translator.translate(source) + "\n"
    assert run.returncode == 0


def test_n_best_is_in_marians_format(toy_run, translator, tulkur_command):
    output = tulkur_command("translate", "-m", toy_run, "--n-best", 3, stdin="\n".join(SOURCES[:2]))
    rows = [line.split(" ||| ") for line in output.stdout.splitlines()]
    assert [row[0] for row in rows] == list("000111")
    assert float(rows[0][3]) >= float(rows[1][3]) >= float(rows[2][3])
    (scored,) = translator.score([(SOURCES[0], rows[0][1])])
    assert float(rows[0][2].removeprefix("F0= ")) == pytest.approx(scored, abs=1e-3)
