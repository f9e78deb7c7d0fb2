"""M2 gives the same counts in the interpreter as in compiled code."""

import random

from tulkur.formats.m2 import parse_m2
from tulkur.metrics import maxmatch


def make_case(generator):
    tokens = generator.choices("abcd", k=generator.randint(2, 9))
    lines = [f"S {' '.join(tokens)}"]
    for annotator in range(2):
        start = generator.randrange(len(tokens))
        end = min(len(tokens), start + generator.randint(0, 2))
        correction = " ".join(generator.choices("abcd", k=generator.randint(1, 2)))
        lines.append(f"A {start} {end}|||X|||{correction}|||REQUIRED|||-NONE-|||{annotator}")
    (sentence,) = parse_m2(lines, "gold")
    return sentence, " ".join(generator.choices("abcd", k=generator.randint(0, 9)))


def test_interpreted_and_compiled_counts_are_equal(monkeypatch):
    generator = random.Random(0)
    cases = [make_case(generator) for _ in range(200)]
    results = []
    for max_interpreted_cells in (float("inf"), 0):
        monkeypatch.setattr(maxmatch, "MAX_INTERPRETED_CELLS", max_interpreted_cells)
        results.append([maxmatch.count_sentence_edits(*case) for case in cases])
    assert results[0] == results[1]
    assert any(counts.correct for annotator_counts in results[0] for counts in annotator_counts)
