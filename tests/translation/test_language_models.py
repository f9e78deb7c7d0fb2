"""The decoder-only Transformer: training, scoring, and use in an ensemble."""

import numpy as np
import pytest
from factories import (
    TARGET_WORDS,
    create_test_scorer,
    make_random_ids,
    make_random_model,
    make_toy_pairs,
)

from tulkur import Translator, TulkurError, train


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_incremental_scores_match_one_pass_and_ignore_the_source(precision):
    scorer = create_test_scorer(make_random_model(encoder_layers=0), precision)
    target_ids = np.array(make_random_ids(1, seed=2)[0], np.int32)
    input_ids = np.roll(target_ids, 1)
    scorer.start([[5, 6, 0]])
    expected = scorer.token_scores(scorer.step(input_ids, np.int32([len(input_ids)])), target_ids)
    scorer.clear()
    scorer.start([[0]])
    actual = [
        scorer.token_scores(scorer.step(input_id), target_id)[0]
        for input_id, target_id in zip(input_ids[:, None], target_ids[:, None], strict=True)
    ]
    assert actual == pytest.approx(expected, abs=1e-4)


def test_a_trained_language_model_scores_text_and_joins_an_ensemble(
    toy_run, tmp_path, tulkur_command
):
    lines = [
        " ".join(TARGET_WORDS[start : start + length])
        for start in range(34)
        for length in (4, 5, 6)
    ]
    text_path = tmp_path / "text.yy"
    text_path.write_text("\n".join(lines * 5))
    options = {"updates": 150, "batch_tokens": 256, "network": {"layers": 1}, "threads": 1}
    language_model = train(
        text_path, tmp_path / "lm", language_model=True, vocabulary=toy_run, **options
    ).model
    reversed_line = " ".join(lines[4].split()[::-1])
    stdin = f"{lines[4]}\n\n{reversed_line}\n"
    result = tulkur_command("score", "-", "-m", language_model, stdin=stdin)
    original_score, blank_score, reversed_score = result.stdout.splitlines()
    assert blank_score == ""
    assert float(original_score) > float(reversed_score) + 10

    pairs = make_toy_pairs(5, seed=3)
    translation_scores = np.array(Translator(toy_run).score(pairs))
    language_model_scores = np.array(Translator(language_model).score(pairs))
    ensemble = Translator([toy_run, language_model], weights=[1, 0.01])
    expected = translation_scores + 0.01 * language_model_scores
    assert ensemble.score(pairs) == pytest.approx(expected, abs=1e-3)
    source, target = pairs[0]
    assert ensemble.translate(source) == target
    with pytest.raises(TulkurError, match="only scores text"):
        Translator(language_model).translate("a")
