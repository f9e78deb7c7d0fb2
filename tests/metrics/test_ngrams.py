"""Vectorized n-gram counting agrees with sacreBLEU on text with unusual characters and spacing."""

import random

import numpy as np
import pytest
import sacrebleu

from tulkur import evaluate
from tulkur.metrics import gleu, ngrams
from tulkur.metrics.sentence import (
    compute_sentence_bleu,
    compute_sentence_chrf,
    compute_sentence_gleu,
)

FRAGMENTS = [*"aab A  .,-1(İ犬😀\t\xa0\n", "a b ", " &amp;", "<skipped>", "1.5", "dog ", "the "]


def generate_lines(line_count, seed):
    generator = random.Random(seed)
    return [
        "".join(generator.choices(FRAGMENTS, k=generator.randrange(30))) for _ in range(line_count)
    ]


@pytest.mark.parametrize("reference_count", [1, 3])
@pytest.mark.parametrize(
    ("metric", "options"),
    [
        *(("bleu", {"tokenize": name}) for name in ("13a", "intl", "zh", "char", "none")),
        ("bleu", {"lowercase": True}),
        ("chrf", {}),
        ("chrf", {"word_order": 2, "lowercase": True}),
    ],
)
def test_corpus_scores_equal_sacrebleu(metric, options, reference_count, monkeypatch):
    monkeypatch.setattr(ngrams, "MAX_VALUES_PER_BLOCK", 1000)
    hypotheses, *references = (generate_lines(300, seed) for seed in range(1 + reference_count))
    scorer = getattr(sacrebleu, metric.upper())(**options)
    result = evaluate(metric, hypotheses, references, **options)
    assert result.score == scorer.corpus_score(hypotheses, references).score > 0
    assert result.signature == str(scorer.get_signature())


@pytest.mark.parametrize("metric", ["bleu", "chrf", "gleu"])
def test_blank_lines_score_zero(metric):
    assert evaluate(metric, ["", " "], [["", ""]], source=["", ""]).score == 0


@pytest.mark.parametrize(
    ("compute_scores", "scorer"),
    [
        (compute_sentence_chrf, sacrebleu.CHRF()),
        (compute_sentence_bleu, sacrebleu.BLEU(smooth_method="add-k", effective_order=True)),
    ],
)
def test_sentence_scores_equal_sacrebleu(compute_scores, scorer):
    hypotheses = [line.rstrip() for line in generate_lines(20, 0)]
    for references in (hypotheses, hypotheses[:3]):
        expected = [
            [scorer.sentence_score(hypothesis, [reference]).score for reference in references]
            for hypothesis in hypotheses
        ]
        np.testing.assert_allclose(compute_scores(hypotheses, references), expected, atol=1e-9)


def test_batched_gleu_equals_pairwise_gleu():
    source, *lines = generate_lines(8, 1)
    expected = [
        [compute_sentence_gleu([hypothesis], [reference], source).item() for reference in lines]
        for hypothesis in lines
    ]
    np.testing.assert_allclose(compute_sentence_gleu(lines, lines, source), expected)


def test_gleu_samples_references_as_the_random_module_does():
    generator = random.Random(202)
    expected = [int(generator.random() * 4) for _ in range(9)]
    assert gleu.sample_reference_indices(9, 4)[2].tolist() == expected
