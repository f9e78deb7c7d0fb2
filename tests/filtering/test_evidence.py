"""The filter's evidence that needs no encoder, and the choice of its neural models."""

import random

import numpy as np
import pytest
from factories import make_toy_pairs, read_scores, write_sides
from family_models import write_family

from tulkur import Translator, TulkurError, filter_corpus
from tulkur.filtering.noise.ngrams.counts import SIDE_FEATURE_NAMES, NgramCounts
from tulkur.filtering.noise.ngrams.tokens import tokenize_lines
from tulkur.filtering.noise.rules import PASSED, Rules
from tulkur.filtering.noise.surface import compare_numbers


def test_tokens_cover_the_text_in_order():
    generator = random.Random(0)
    lines = ["".join(generator.choices("aÉ1 ,猫я\t😀", k=length)) for length in range(30)]
    tokens = tokenize_lines(lines)
    text = "".join(lines)
    for line, start, end in zip(lines, tokens.offsets, tokens.offsets[1:], strict=False):
        assert "".join(text[slice(*span)] for span in tokens.spans[start:end]) == "".join(
            line.split()
        )
    assert len(set(tokenize_lines(["École ecole ÉCOLE"]).word_hashes)) == 1
    assert len(tokenize_lines([]).shapes) == 0


def test_a_counted_pair_is_scored_as_if_it_were_left_out():
    pairs = make_toy_pairs(300, longest=12)
    pair = ("zzq " + pairs[0][0], "qqz " + pairs[0][1])
    columns = [SIDE_FEATURE_NAMES.index(name) for name in ("fluency", "unknown_words")]
    expected = NgramCounts.fit(pairs).compute_features([pair])[..., columns]
    actual = NgramCounts.fit([*pairs, pair]).compute_features([pair])[..., columns]
    assert actual == pytest.approx(expected, abs=0.05)


def test_differing_names_and_reordered_clauses_score_lowest(tmp_path):
    generator = random.Random(0)
    pairs = []
    for index, (source, target) in enumerate(make_toy_pairs(600, longest=14)):
        name, other_name = ("".join(generator.choices("tuvxhc", k=7)).title() for _ in range(2))
        words = [*target.split(), other_name if index % 20 == 0 else name]
        if index % 20 == 1:
            words = words[len(words) // 2 :] + words[: len(words) // 2]
        pairs.append((f"{source} {name}", " ".join(words)))
    filter_corpus(write_sides(tmp_path, pairs), tmp_path / "out", skip=["language"])
    rows = read_scores(tmp_path / "out")
    scores = np.array([float(row["score"]) for row in rows]).reshape(-1, 20)
    assert scores[:, :2].max() < np.quantile(scores[:, 2:], 0.1)
    assert np.mean([row["reason"] == "clause order" for row in rows[1::20]]) > 0.7
    assert not (tmp_path / "out/models").exists()


def test_converted_units_and_lowercased_names_pass_the_rules():
    assert compare_numbers("It is 16 miles away.", "C'est à 25 km.") == (0, 0, 0)
    assert compare_numbers("It is 16 km away.", "C'est à 25 km.") == (0, 1, 1)
    rules = Rules([("one two", "un deux")], 250, (), ())
    pair = (
        "we met at van der berg smith and sons",
        "rendez-vous était chez van der berg smith et sons hier soir",
    )
    assert rules.check_pairs([pair])["reason_code"] == PASSED


def test_one_multilingual_model_scores_both_directions(tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    write_family("nllb", model)
    pairs = make_toy_pairs(6)
    corpus = write_sides(tmp_path, pairs)
    options = {"translation_model": model, "skip": ["language"], "cascade": False}
    filter_corpus(corpus, tmp_path / "out", langs=("en", "de"), **options)
    rows = read_scores(tmp_path / "out")
    for role, step in (("forward", 1), ("backward", -1)):
        source_language, target_language = ("en", "de")[::step]
        translator = Translator(
            model, source_language=source_language, target_language=target_language
        )
        expected = [
            -np.mean(scores) for scores in translator.token_scores(p[::step] for p in pairs)
        ]
        assert [float(row[f"{role}_entropy"]) for row in rows] == pytest.approx(expected, rel=1e-3)
    with pytest.raises(TulkurError, match="the forward model changed"):
        filter_corpus(
            corpus, tmp_path / "out", langs=("en", "de"), skip=["language"], cascade=False
        )
