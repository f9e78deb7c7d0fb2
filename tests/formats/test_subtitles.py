"""SubRip and WebVTT subtitles."""

import random
import re
from functools import partial
from xml.etree import ElementTree

import pytest
from contexts import run_rewrite
from documents import SRT, apply_changes

from tulkur import TulkurError
from tulkur.formats import subtitles

translate_subtitles = partial(run_rewrite, subtitles.rewrite)


def make_srt(*texts, pause=0):
    return "\n".join(
        f"{index + 1}\n00:00:{index * (pause + 1):02},000 --> "
        f"00:00:{index * (pause + 1) + 1:02},000\n{text}\n"
        for index, text in enumerate(texts)
    )


def make_vtt(*texts):
    return "WEBVTT\n\n" + make_srt(*texts).replace(",000", ".000")


def get_cue_texts(text):
    return [block.split("\n", 2)[2] for block in text.strip().split("\n\n") if "-->" in block]


def test_only_cue_text_changes():
    output, lines, _ = translate_subtitles(SRT)
    assert {"who is it?", "this sentence runs on into the next cue."} < {*lines}
    assert output == apply_changes(SRT.upper(), ("<I>", "<i>"), ("</I>", "</i>"), ("AN8", "an8"))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (
            ["I have never seen such a big", "dog before."],
            ["I have never seen such a big dog before."],
        ),
        (["We decided to visit", "Anna and Ole."], ["We decided to visit Anna and Ole."]),
        (["<i>I did not</i>", "<i>say that</i>\n<i>to him.</i>"], ["I did not say that to him."]),
        (["{\\an8}I did", "not."], ["I did not."]),
        (["I never...", "...said that."], ["I never said that."]),
        (["Please ask Mr.", "Smith."], ["Please ask Mr. Smith."]),
        (["- Who?\n- The man who", "sold it."], ["Who?", "The man who sold it."]),
        (["Go away.", "Now.\nPlease."], ["Go away.", "Now.", "Please."]),
        (["Rivers run", "Birds fly"], ["Rivers run", "Birds fly"]),
        (["yes", "no", "maybe"], ["yes", "no", "maybe"]),
        (["[door slams]", "Who is there?"], ["[door slams]", "Who is there?"]),
        (["CHAPTER ONE", "It was night."], ["CHAPTER ONE", "It was night."]),
        (["MAN: Close the door\nWOMAN: I am trying"], ["Close the door", "I am trying"]),
        (["Anna: Close it\nOle Berg: I am trying"], ["Close it", "I am trying"]),
        (["♪ The river runs ♪\n♪ to the sea ♪"], ["The river runs", "to the sea"]),
        (["10:30 - 11:00 is too late."], ["10:30 - 11:00 is too late."]),
    ],
)
def test_sentences_and_turns(texts, expected):
    text = make_srt(*texts)
    output, lines, _ = translate_subtitles(text)
    assert lines == expected
    assert output.lower() == text.lower() and output != text


def test_long_pause_separates_cues():
    assert translate_subtitles(make_srt("We left", "Anna stayed.", pause=5)).lines == [
        "We left",
        "Anna stayed.",
    ]


def test_short_translation_leaves_no_cue_empty():
    text = make_srt("<i>this runs</i>", "over\nthree", "cues.")
    output = translate_subtitles(text, translate=lambda _: "kurz").output
    assert get_cue_texts(output) == ["<i>kurz</i>", "kurz", "kurz"]


@pytest.mark.parametrize(
    "text",
    [
        "WEBVTT\n\n00:00.000 --> 00:02.000\n \na dog.\n\n00:02.000 --> 00:04.000\na cat.\n",
        "WEBVTT\n\n00:01.000 --> 00:02.000\na dog.\r\r00:03.000 --> 00:04.000\na cat.\n",
        "WEBVTT\n00:01.000 --> 00:02.000\na dog.\n00:03.000 --> 00:04.000 line:0\na cat.",
        "WEBVTT a title\n\nSTYLE\n::cue { color: red }\n\nNOTE a note\n\nan id\n"
        "00:01.000 --> 00:02.000\n<v Ole Berg>a dog.\n<v.loud Anna>a cat.</v>\n",
        "1\n00:00:01,000 --> 00:00:02,000\na dog.\n\n2\n00:00:03,000 -> 00:00:04,000\na cat.\n",
        "1\r0:00:01.0 —> 0:00:02.0\r\ra dog.\r2\r00:00:03,000 00:00:04,000\ra cat.",
        "1\r\r\n00:00:01,000 --> 00:00:02,000\r\r\na dog.\r\r\n\r\r\na cat.\r\r\n",
    ],
)
def test_irregular_files_are_read(text):
    output, lines, statistics = translate_subtitles(text)
    assert lines == ["a dog.", "a cat."] and not statistics.skipped
    assert output == apply_changes(text, "a dog", "a cat")


def test_webvtt_text_outside_cues_is_counted():
    output, _, statistics = translate_subtitles(make_vtt("a dog.\n\nstray text"))
    assert output == make_vtt("A DOG.\n\nstray text") and statistics.skipped == 1


def test_webvtt_language_and_character_references():
    text = make_vtt("fish &amp; chips &lt;3 &#10;&#10; now").replace("VTT", "VTT\nLanguage: en")
    output = translate_subtitles(text, translate=lambda line: f"{line.split()[1]} --> <3").output
    assert output == make_vtt("&amp; --&gt; &lt;3").replace("VTT", "VTT\nLanguage: de")


@pytest.mark.parametrize(
    ("text", "message"),
    [("\nWEBVTT\n", "must start with WEBVTT"), ("words\n", "no line has times")],
)
def test_unreadable_file_names_the_cause(text, message):
    with pytest.raises(TulkurError, match=message):
        translate_subtitles(text)


def test_timestamps_keep_their_order():
    text = make_vtt("one <00:00.200> two <00:00.400> three")
    output = translate_subtitles(text, translate=lambda line: " ".join(line.split()[::-1])).output
    assert output == make_vtt("three <00:00.200> two <00:00.400> one")


def test_each_cue_stays_well_formed_when_words_move():
    generator = random.Random(0)
    pieces = ["some words", "<b>bold words here</b>", "<i>a <u>b</u> c</i>", "end.", "more,"]

    def resize_text(line):
        return re.sub(r"(?<![</\w])[a-z]+", lambda _: " ".join("w" * generator.randint(1, 4)), line)

    for _ in range(200):
        texts = [
            generator.choice(" \n").join(generator.choices(pieces, k=generator.randint(1, 3)))
            for _ in range(4)
        ]
        output = translate_subtitles(make_vtt(*texts), translate=resize_text).output
        assert output.count("\n\n") == 4
        for cue_text in get_cue_texts(output):
            assert "w" in "".join(ElementTree.fromstring(f"<cue>{cue_text}</cue>").itertext())
