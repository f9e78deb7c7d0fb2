"""BLEU's tokenizer fits the script of the references."""

from types import SimpleNamespace

import pytest
import sacrebleu
from factories import make_random_model

from tulkur import Translator, evaluate
from tulkur.metrics.sentence import compute_sentence_bleu
from tulkur.training.validation import Validator

CHINESE = "我们明天早上坐火车去北京看朋友。"
SENTENCES = [
    (CHINESE, "zh"),
    ("请在 Settings 菜单中打开 Bluetooth 开关。", "zh"),
    ("私たちは明日の朝、電車で東京へ行きます。", "char"),
    ("พรุ่งนี้เช้าเราจะนั่งรถไฟไปเชียงใหม่", "char"),
    ("우리는 내일 아침에 기차를 타고 서울에 갑니다.", "13a"),
    ("We take the early train to Beijing (北京) to see our friends.", "13a"),
]


@pytest.mark.parametrize(("reference", "tokenizer"), SENTENCES)
def test_score_equals_sacrebleu_with_the_selected_tokenizer(reference, tokenizer):
    hypotheses = [reference[:-3]]
    expected = sacrebleu.corpus_bleu(hypotheses, [[reference]], tokenize=tokenizer)
    result = evaluate("bleu", hypotheses, [[reference]])
    assert result.score == pytest.approx(expected.score)
    assert result.score > 50
    assert f"tok:{tokenizer}|" in result.signature
    assert compute_sentence_bleu(hypotheses, [reference]).item() > 50


def test_an_explicit_tokenizer_is_used():
    assert "tok:13a|" in evaluate("bleu", [CHINESE], [[CHINESE]], tokenize="13a").signature


def test_validation_scores_chinese(monkeypatch):
    monkeypatch.setattr(Translator, "stream", lambda *_, **__: [[SimpleNamespace(text=CHINESE)]])
    distributed_context = SimpleNamespace(device="cpu", threads=1)
    scores = Validator([("Hello", CHINESE)], "bleu", None, distributed_context)(make_random_model())
    assert scores["bleu"] == pytest.approx(100)
