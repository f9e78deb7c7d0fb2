"""`evaluate` rejects options that the metric would ignore."""

import pytest

from tulkur import TulkurError, evaluate

LINES = ["a b c d"]


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("chrf", {"tokenize": "zh"}),
        ("bleu", {"word_order": 2}),
        ("bleu", {"beta": 1}),
        ("gleu", {"lowercase": True}),
        ("bleu", {"samples": 100}),
    ],
)
def test_unused_option_is_an_error(metric, options):
    (name,) = options
    with pytest.raises(TulkurError, match=f"`{name}.* applies only to"):
        evaluate(metric, LINES, [LINES], source=LINES, **options)


def test_default_values_and_disabled_tokenization_are_accepted():
    assert evaluate("chrf", LINES, [LINES], tokenize="none", beta=0.5).score == 100
