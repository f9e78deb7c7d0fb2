"""The fast paths for plain sentences give the results of the general code."""

import random

import pytest
from factories import SOURCE_WORDS, make_random_model, make_toy_pairs

from tulkur import Translator
from tulkur.translation.segmentation import Segmenter
from tulkur.translation.settings import ModelSettings

SPECIAL_PIECES = [" ", "\t", "\r", "\u2028", "\xad", "\xa0", ".", ". The", "...", "-------", "12"]
SPECIAL_PIECES += ["<b>", "%s", "WWW.a.fo", "ftp://a", "😀", "字", "é", "’", "。", "a " * 200]


def generate_lines(line_count):
    generator = random.Random(0)
    for _ in range(line_count):
        pieces = generator.choices(SOURCE_WORDS, k=generator.choice([0, 1, 5]))
        pieces += generator.choices(SPECIAL_PIECES, k=generator.choice([0, 1, 1, 2]))
        generator.shuffle(pieces)
        line = " ".join(pieces)
        yield line.upper() if generator.random() < 0.1 else line


def describe_line(line):
    segments = [segment._replace(masked=vars(segment.masked)) for segment in line.segments]
    return line._replace(segments=segments)


@pytest.mark.parametrize("protect", [True, False])
@pytest.mark.parametrize("split_sentences", [True, False])
def test_split_lines_equals_split(protect, split_sentences):
    settings = ModelSettings(protect=protect, source_prefix="task: ", threads=2)
    segmenter = Segmenter(make_random_model(), settings, 4096)
    lines = list(generate_lines(600))
    actual = segmenter.split_lines(lines, [split_sentences] * len(lines))
    expected = [segmenter.split(line, split_sentences) for line in lines]
    assert list(map(describe_line, actual)) == list(map(describe_line, expected))
    assert sum(map(segmenter._is_plain_sentence, lines)) > 100


def test_word_scores_do_not_change_the_other_fields(toy_run):
    translator = Translator(toy_run)
    lines = [f" {source}. The {source} 7" for source, _ in make_toy_pairs(10)] + ["", "***"]
    detailed = translator.stream(lines, warn=False, word_scores=True)
    expected = [[best._replace(word_scores=None)] for (best,) in detailed]
    assert list(translator.stream(lines, warn=False)) == expected
