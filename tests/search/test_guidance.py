"""Guides: the scores of proposed tokens, and guided sentences in a batch with others."""

import numpy as np
import pytest
from factories import make_random_model, make_random_sources

from tulkur import Translator


class ForcingGuide:
    """Allows only the tokens of `target`, and checks their scores against the full output layer."""

    needs_attention = True

    def __init__(self, target):
        self.target = target

    def propose_tokens(self, tokens):
        return [self.target[tokens.shape[1]]]

    def rescore(self, step):
        token = self.target[step.tokens.shape[1]]
        scores = np.where(step.ids == token, step.scores, -np.inf)
        assert np.isfinite(scores).sum() == len(step.attention) == 1
        assert scores.max() == pytest.approx(step.get_log_probabilities()[0, token], abs=1e-3)
        return step.ids, scores


@pytest.mark.parametrize(("precision", "model_count"), [("int8", 1), ("float32", 1), ("int8", 2)])
def test_a_guide_reaches_any_token_and_changes_only_its_sentence(precision, model_count):
    models = [make_random_model(seed=seed) for seed in range(model_count)]
    translator = Translator(models, precision=precision, threads=1, max_length=8)
    engine = translator.engine
    sources = make_random_sources(models[0], 4, longest=8)
    target = [30, 11, 25, engine.target.eos_id]
    guides = [[], [ForcingGuide(target)], [], [ForcingGuide(target[1:])]]
    plain = engine.search(sources, translator.decoding)
    guided = engine.search(sources, translator.decoding, guides=guides)
    expected = [plain[0][0].ids, target[:-1], plain[2][0].ids, target[1:-1]]
    assert [best.ids for best, *_ in guided] == expected
    (token_scores,), _ = engine.score_targets([(sources[1], target)])
    assert guided[1][0].log_probability == pytest.approx(token_scores.sum(), abs=1e-2)
