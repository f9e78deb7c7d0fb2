"""Every network type learns a task that needs its features."""

import numpy as np
import pytest
from toy_tasks import (
    SMALL_RNN,
    SMALL_TRANSFORMER,
    evaluate_model,
    make_editing_pairs,
    make_factored_pairs,
    make_translation_pairs,
    make_two_source_pairs,
    train_on_task,
)

from tulkur import Translator, TulkurError
from tulkur.networks.monotonic import insert_step_tokens

CASES = {
    "rnn": (make_translation_pairs, {"network": SMALL_RNN, "dropout": 0.05}),
    "lstm": (
        make_translation_pairs,
        {"network": SMALL_RNN | {"cell": "lstm", "norm": "layer", "decoder_layers": 2}},
    ),
    "average": (make_translation_pairs, {"network": SMALL_TRANSFORMER | {"decoder": "average"}}),
    "factors": (make_factored_pairs, {"network": SMALL_RNN, "factors": 1}),
    "ssru with two sources": (
        make_two_source_pairs,
        {"network": SMALL_TRANSFORMER | {"sources": 2, "decoder": "ssru"}, "right_to_left": True},
    ),
    "rnn with two sources": (make_two_source_pairs, {"network": SMALL_RNN | {"sources": 2}}),
    "hard attention": (make_editing_pairs, {"network": SMALL_RNN | {"attention": "hard"}}),
}


@pytest.mark.parametrize(("make_pairs", "options"), CASES.values(), ids=CASES)
def test_network_learns_task(tmp_path, make_pairs, options):
    model = train_on_task(tmp_path, make_pairs, **options)
    assert evaluate_model(model, make_pairs(40, 2)) > 0.7


def test_recurrent_language_model_learns_and_joins_an_ensemble(toy_run, tmp_path):
    options = {"network": SMALL_RNN, "language_model": True, "vocabulary": toy_run, "updates": 40}
    model = train_on_task(tmp_path, make_translation_pairs, **options)
    sources, targets = zip(*make_translation_pairs(20, 2), strict=True)
    language_model = Translator(model)
    source_score = np.mean(language_model.score(("", source) for source in sources))
    target_score = np.mean(language_model.score(("", target) for target in targets))
    assert target_score > source_score + 10
    ensemble = Translator([model, toy_run], weights=[0.1, 1])
    assert ensemble.translate(sources) == Translator(toy_run).translate(sources)


def test_step_tokens_move_the_pointer_to_each_copied_token():
    ids, target_indices = insert_step_tokens(np.array([5, 6, 7, 8, 0]), np.array([5, 9, 7, 0]), 99)
    assert ids.tolist() == [5, 99, 9, 99, 7, 99, 99, 0]
    assert target_indices.tolist() == [0, 1, 1, 2, 2, 3, 3, 3]


def test_missing_source_or_factor_is_reported(tmp_path):
    with pytest.raises(TulkurError, match="not 2 sources"):
        train_on_task(tmp_path, make_translation_pairs, network=SMALL_RNN | {"sources": 2})
    model = train_on_task(tmp_path, make_factored_pairs, network=SMALL_RNN, factors=1, updates=1)
    with pytest.raises(TulkurError, match=r"line 3 is not of the form word\|factor"):
        Translator(model).translate(["a|new", "", "a|new b"])
