"""A masked language model's gains equal those computed with `transformers`."""

import pytest
import torch
import transformers
from encoder_models import write_encoder
from factories import SOURCE_WORDS

from tulkur import Encoder, TulkurError
from tulkur.encoding.masked_lm import MaskedLanguageModel
from tulkur.settings import InferenceSettings

WORDS = list(SOURCE_WORDS[:5])
PAIRS = [
    (WORDS, [*WORDS[:2], SOURCE_WORDS[9], *WORDS[3:]]),
    (WORDS, [*WORDS[:2], ",", *WORDS[2:]]),
    (WORDS, WORDS[1:]),
    (WORDS, [*WORDS, "."]),
]


def compute_expected_gain(model, tokenizer, old_words, new_words):
    """Score the differing subwords in order, and their neighbors if the length changes."""
    texts = (
        " ".join(words).replace(" ,", ",").replace(" .", ".") for words in (old_words, new_words)
    )
    old_ids, new_ids = map(tokenizer.encode, texts)
    start = next(index for index in range(len(old_ids)) if old_ids[index] != new_ids[index])
    suffix_length = 0
    while start + suffix_length < min(len(old_ids), len(new_ids)):
        if old_ids[-1 - suffix_length] != new_ids[-1 - suffix_length]:
            break
        suffix_length += 1

    def compute_log_prob(ids, position, stop):
        masked_ids = torch.tensor([ids])
        masked_ids[0, position:stop] = tokenizer.mask_token_id
        with torch.no_grad():
            return float(model(masked_ids).logits[0, position].log_softmax(0)[ids[position]])

    totals = []
    for ids in (old_ids, new_ids):
        end = len(ids) - suffix_length
        total = sum(compute_log_prob(ids, position, end) for position in range(start, end))
        if len(old_ids) != len(new_ids):
            neighbors = {start - 1, end} - {0, len(ids) - 1}
            total += sum(compute_log_prob(ids, index, index + 1) for index in neighbors)
        totals.append(total)
    return totals[1] - totals[0]


@pytest.mark.parametrize("family", ["xlm-roberta", "bert-masked-lm"])
def test_gains_match_transformers(family, tmp_path, monkeypatch):
    monkeypatch.setattr("tulkur.encoding.masked_lm.CONTEXT_SUBWORDS", 100)
    _, tokenizer = write_encoder(tmp_path, family)
    peer = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    expected = [compute_expected_gain(peer, tokenizer, *pair) for pair in PAIRS]
    for precision, tolerance in (("float32", 1e-3), ("int8", 0.3)):
        model = MaskedLanguageModel(tmp_path, InferenceSettings(precision=precision, device="cpu"))
        assert model.compute_gains(PAIRS) == pytest.approx(expected, abs=tolerance)


def test_a_gain_does_not_depend_on_the_batch_or_on_a_cached_encoder(tmp_path):
    write_encoder(tmp_path, "xlm-roberta")
    Encoder(tmp_path, precision="int8")
    model = MaskedLanguageModel(tmp_path, InferenceSettings(precision="int8"))
    assert model.compute_gains(PAIRS) == [model.compute_gains([pair])[0] for pair in PAIRS]
    assert model.compute_gains([]) == []


def test_a_long_sentence_is_cropped_and_a_long_difference_is_not_scored(tmp_path):
    write_encoder(tmp_path, "xlm-roberta")
    model = MaskedLanguageModel(tmp_path, InferenceSettings())
    old_words, new_words = PAIRS[0]
    pairs = [
        (WORDS * n + old_words + WORDS * n, WORDS * n + new_words + WORDS * n) for n in (9, 90)
    ]
    short_gain, long_gain, unscored_gain = model.compute_gains([*pairs, (WORDS, WORDS * 30)])
    assert short_gain == long_gain != 0
    assert unscored_gain == 0


def test_an_encoder_without_the_head_is_refused(tmp_path):
    write_encoder(tmp_path, "bert")
    with pytest.raises(TulkurError, match="no head that predicts masked tokens"):
        MaskedLanguageModel(tmp_path, InferenceSettings())
