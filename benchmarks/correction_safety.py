"""A corrector on text that it should leave alone, and the calibration of its confidence."""

import argparse
import textwrap
from bisect import bisect_right
from itertools import accumulate, batched, pairwise

from common import print_result, read_data_lines

import tulkur
from tulkur.correction.tuning import is_gold_edit
from tulkur.formats.m2 import parse_m2

SENTENCE_COUNT = 600
PARAGRAPH_SENTENCES = 5
WRAP_WIDTH = 72
CONFIDENCE_BOUNDS = (0, 0.3, 0.5, 0.7, 0.9, 1.01)


def count_changed_sentences(corrector, paragraphs, width=None):
    """Return how many sentences get an edit, in `paragraphs` that are lists of sentences."""
    texts = map(" ".join, paragraphs)
    if width:  # a line break replaces a space, so the offsets stay the same
        options = {"break_on_hyphens": False, "break_long_words": False}
        texts = (textwrap.fill(text, width, **options) for text in texts)
    changed_count = 0
    for sentences, correction in zip(paragraphs, corrector.stream(texts), strict=True):
        end_offsets = list(accumulate(len(sentence) + 1 for sentence in sentences))
        changed_count += len({bisect_right(end_offsets, edit.start) for edit in correction.edits})
    return changed_count


def measure_clean_text(corrector):
    """Print the percentage of edited news sentences: unwrapped, wrapped, and in German."""
    cases = {"unwrapped": ("eng", None), "wrapped": ("eng", WRAP_WIDTH), "German": ("deu", None)}
    for name, (language, width) in cases.items():
        lines = read_data_lines(f"ntrex/ntrex.{language}")[:SENTENCE_COUNT]
        sentences = (" ".join(line.split()) for line in lines)
        paragraphs = list(batched(sentences, PARAGRAPH_SENTENCES, strict=False))
        changed_count = count_changed_sentences(corrector, paragraphs, width)
        print_result(name, sentences=SENTENCE_COUNT, changed=100 * changed_count / SENTENCE_COUNT)


def measure_calibration(corrector):
    """Print CoNLL-2014's M2, and the fraction of right edits in each range of confidence."""
    gold_lines = read_data_lines("conll/test2014.m2")
    sentences = list(parse_m2(gold_lines, "test2014.m2"))
    corrections = list(corrector.stream(" ".join(sentence.tokens) for sentence in sentences))
    print(tulkur.evaluate("m2", [correction.text for correction in corrections], [gold_lines]))
    outcomes = [
        (edit.confidence, is_gold_edit(sentence, token_edit))
        for sentence, correction in zip(sentences, corrections, strict=True)
        for edit, token_edit in zip(correction.edits, correction.token_edits, strict=True)
    ]
    for low, high in pairwise(CONFIDENCE_BOUNDS):
        if labels := [is_right for confidence, is_right in outcomes if low <= confidence < high]:
            print_result(
                f"confidence from {low}", edits=len(labels), right=sum(labels) / len(labels)
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corrector", help="Directory of an English corrector.")
    directory = parser.parse_args().corrector
    measure_clean_text(tulkur.Corrector(directory))
    measure_calibration(tulkur.Corrector(directory, tokenized=True))
