"""Tokenization, model inputs, token edits and their conversion to character edits."""

import random

import numpy as np
import pytest

from tulkur.correction.candidates import Candidate, LineCandidates, score_candidates
from tulkur.correction.config import CorrectorConfig
from tulkur.correction.edit_generator import is_safe_edit
from tulkur.correction.edits import apply_edits, convert_to_character_edits
from tulkur.correction.feature_weights import (
    GAIN_OFFSET,
    TYPO_WEIGHT,
    fit_feature_weights,
    fit_weights_without_typos,
)
from tulkur.correction.model_inputs import split_line
from tulkur.correction.rewriter import extract_edits
from tulkur.correction.tuning import Tuner, list_allowed_margins
from tulkur.formats.m2 import format_m2, parse_m2
from tulkur.text.token_edits import TokenEdit, apply_token_edits, compute_token_edits
from tulkur.text.word_tokenizer import find_token_spans, tokenize
from tulkur.translation.settings import RuntimeSettings


def rewrite_text(text, target_tokens):
    token_edits = [(edit, 1.0) for edit in compute_token_edits(tokenize(text), target_tokens)]
    edits = convert_to_character_edits(text, find_token_spans(text), token_edits, tokenized=False)
    return apply_edits(text, (edit for _, edit in edits))


@pytest.mark.parametrize(
    ("text", "tokens", "expected"),
    [
        ("  He  don’t\tknow.\r", "He does n't know .", "  He  doesn’t\tknow.\r"),
        ("However it works", "However , it works .", "However, it works."),
        ("cats, dogs", "cats and dogs", "cats and dogs"),
        ("cats and dogs", "cats , dogs", "cats, dogs"),
        ("I see the (cat) too, .", "I see ( a cat ) .", "I see (a cat)."),
        ("The the end the", "the end", "the end"),
        ("end.", "The end .", "The end."),
        ('Say "the word" now', 'Say " word " now', 'Say "word" now'),
        ("Say word now", 'Say " word " now', 'Say "word" now'),
        ("It is John dog", "It 's John 's dog", "It's John's dog"),
        ("Vraiment\xa0?", "Vraiment !", "Vraiment\xa0!"),
        ("a <b>apples</b>", "an <b> apple </b>", "an <b>apple</b>"),
        ("я часто їх бачу", "я їх часто бачу", "я їх часто бачу"),
        ("我喜欢猫", "我 很 喜 欢 猫", "我很喜欢猫"),
    ],
)
def test_only_the_edits_and_their_spaces_change(text, tokens, expected):
    assert rewrite_text(text, tokens.split()) == expected


def test_tokenization_is_idempotent_and_splits_clitics():
    text = "Mr. O'Neill can't pay $1,000.50 in the U.S. (see www.a.org/x?y=1)... м'яко, e-mail!"
    expected = (
        "Mr. O'Neill ca n't pay $ 1,000.50 in the U.S. ( see www.a.org/x?y=1 ) ... м'яко , e-mail !"
    )
    assert tokenize(text) == tokenize(expected) == expected.split()


def test_random_edits_give_the_expected_tokens():
    generator = random.Random(0)
    words = "one two three , ( ) ! été".split()
    for _ in range(500):
        source = generator.choices(words, k=generator.randint(1, 7))
        target = generator.choices(words, k=generator.randint(1, 7))
        text = "".join(word + generator.choice([" ", "  ", "\t"]) for word in source)
        assert apply_token_edits(source, compute_token_edits(source, target)) == target
        assert tokenize(rewrite_text(text, target)) == target


def test_no_edit_changes_a_number():
    tokens = "He pay 2001 for 3 day".split()
    edits = extract_edits(tokens, "He paid 2001 for 30 day")
    assert [edit for edit in edits if is_safe_edit(tokens, edit)] == [(1, 2, ["paid"])]


def test_tags_are_removed_and_placeholders_are_masked():
    line = "See <b>it</b> at {place} 🙂. Go."
    _, (first, second) = split_line(line, "en", tokenized=False, is_lossy=lambda _: False)
    assert first.tokens == ["See", "it", "at", "X", "."]
    assert first.protected_indices == {3}
    assert second.tokens == ["Go", "."]


def test_a_long_line_is_split_without_losing_tokens():
    token_spans, sentences = split_line("word " * 500, "en", False, lambda _: False)
    line_indices = [index for sentence in sentences for index in sentence.line_indices]
    assert line_indices == list(range(len(token_spans)))
    assert max(len(sentence.tokens) for sentence in sentences) <= 70


def test_cooccurrence_raises_only_positive_gains():
    features = [{"rewriter": 1, "same_stem": 1}, {"rewriter": 9}, {"rewriter": -1}]
    candidates = [
        Candidate(TokenEdit(index, index + 1, []), row) for index, row in enumerate(features)
    ]
    weights = {"rewriter": 1, "same_stem": 1}
    config = CorrectorConfig([], cooccurrence_weight=0.5, feature_weights=weights)
    assert [edit.gain for edit in score_candidates(candidates, config)] == [3.5, 10, -1]
    assert [edit.own_gain for edit in score_candidates(candidates, config)] == [2, 9, -1]
    assert [edit.gain for edit in score_candidates(candidates, CorrectorConfig([]))] == [1, 9, -1]


def test_only_the_best_of_conflicting_edits_is_kept():
    gains_by_span = {(0, 1): 1, (1, 2): 2, (3, 3): 5, (3, 4): 4, (5, 7): 1, (6, 7): 3}
    candidates = [
        Candidate(TokenEdit(*span, ["x"]), {"tagger": gain}) for span, gain in gains_by_span.items()
    ]
    selected = score_candidates(candidates, CorrectorConfig([]))
    assert [scored.edit[:2] for scored in selected] == [(0, 1), (1, 2), (3, 3), (6, 7)]


@pytest.mark.parametrize("gains", [(1, 2), (2, 1)])
def test_only_the_better_of_two_rivals_is_kept(gains):
    edits = [TokenEdit(0, 1, ["a"]), TokenEdit(1, 2, ["letters"])]
    candidates = [
        Candidate(edits[0], {"tagger": gains[0]}),
        Candidate(edits[1], {"tagger": gains[1]}, rivals=edits[:1]),
    ]
    (scored,) = score_candidates(candidates, CorrectorConfig([]))
    assert scored.edit == edits[gains.index(2)]


def test_fitting_recovers_the_weights_that_generated_the_labels():
    generator = np.random.default_rng(0)
    scores = generator.normal(0, 2, (5000, 2))
    is_right = generator.logistic(size=len(scores)) < scores @ [1.0, 0.0] - 0.5
    features = [{"any_edit": 1, "tagger": first, "judge": second} for first, second in scores]
    expected = {"any_edit": GAIN_OFFSET - 0.5, "tagger": 1, "judge": 0}
    assert fit_feature_weights(features, is_right) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("false_typo_count", "corrects_typos"), [(3, True), (200, False)])
def test_typos_are_corrected_unless_that_clearly_lowers_the_score(
    false_typo_count, corrects_typos, tmp_path
):
    def make_line(features):
        candidate = Candidate(TokenEdit(0, 1, ["b"]), {"any_edit": 1} | features)
        return LineCandidates("a c", [(0, 1), (2, 3)], [[candidate]], [])

    incorrect, correct = (
        next(parse_m2(format_m2(["a", "c"], edits).splitlines(), "test"))
        for edits in ([(0, 1, "R", "b")], [])
    )
    typo_line = make_line({"misspelled_word": 1, "typo": 6, "spelling_only": 6})
    development = [make_line({"tagger": 1})] * 400 + [typo_line] * false_typo_count
    sentences = [incorrect] * 400 + [correct] * false_typo_count
    tuner = Tuner(tmp_path, sentences, [], 1, RuntimeSettings())
    config = tuner.fit_selection(CorrectorConfig([]), development, [])
    (scored,) = typo_line.compute_gains(config)
    assert (scored.gain > config.margin) == corrects_typos


def test_the_weight_of_typos_ignores_their_labels():
    features = [{"any_edit": 1}] * 40 + [{"any_edit": 1, "typo": 6}] * 30
    weights = fit_weights_without_typos(features, [True, False] * 20 + [False] * 30)
    assert weights == {"any_edit": GAIN_OFFSET, "typo": TYPO_WEIGHT}
    assert fit_weights_without_typos(features[40:], [False] * 30) == weights


def test_the_margin_limits_false_positives_even_beyond_the_grid():
    assert list_allowed_margins(np.arange(100.0), 0.04) == [99]
    assert list_allowed_margins(np.arange(100.0), 1)[0] == 0


def test_the_margin_keeps_unseen_clean_text_within_the_limit():
    generator = np.random.default_rng(0)
    margins = [list_allowed_margins(generator.uniform(0, 11, 1000), 0.1)[0] for _ in range(200)]
    true_rates = 1 - np.array(margins) / 11
    assert np.mean(true_rates <= 0.1) > 0.9
    assert true_rates.mean() > 0.07


@pytest.mark.parametrize(
    ("source", "output", "edit_count"),
    [
        ("often I can go there", "I can often go there", 1),
        ("Yesterday we all went to the new school", "We all went to the new school yesterday", 1),
        (
            "I go to the bed and then we all read book",
            "I go to bed and then we all read the book",
            2,
        ),
    ],
)
def test_a_moved_word_is_one_edit(source, output, edit_count):
    edits = extract_edits(source.split(), output)
    assert len(edits) == edit_count
    assert apply_token_edits(source.split(), edits) == output.split()


def test_merged_moves_still_give_the_models_output():
    generator = np.random.default_rng(0)
    words = "a the we people always never school".split()
    for _ in range(500):
        source, output = (generator.choice(words, generator.integers(1, 12)).tolist() for _ in "ab")
        assert apply_token_edits(source, extract_edits(source, " ".join(output))) == output
