"""Distillation produces a student, its shortlist and a comparison, and resumes."""

import pytest
from factories import write_sides
from toy_tasks import SMALL_TRANSFORMER, evaluate_model, make_translation_pairs

import tulkur

OPTIONS = {
    "network": SMALL_TRANSFORMER,
    "updates": 200,
    "batch_tokens": 256,
    "threads": 1,
    "valid_every": 1000,
    "lessons": 3000,
}


def test_distill_writes_student_shortlist_and_comparison(toy_run, tmp_path):
    corpus = write_sides(tmp_path, make_translation_pairs(2000, 0))
    student = tmp_path / "student"
    result = tulkur.distill(corpus, toy_run, student, **OPTIONS)
    assert [system.bleu > 80 for system in result.comparison] == [True] * 4
    translator = tulkur.Translator(student)
    assert translator.engine.shortlist and translator.decoding.beam == 1
    assert tulkur.Translator(student, beam=4).decoding.beam == 4
    assert evaluate_model(student, make_translation_pairs(40, 2), beam=1) > 0.7
    distinct_pairs = set((student / "distilling/lessons.jsonl").read_text().splitlines())
    assert 2900 < len(distinct_pairs) <= 3000

    weights_path = student / "model.safetensors"
    expected_weights = weights_path.read_bytes()
    weights_path.unlink()
    tulkur.distill(corpus, toy_run, student, **OPTIONS)
    assert weights_path.read_bytes() == expected_weights
    with pytest.raises(tulkur.TulkurError, match="different run"):
        tulkur.distill(corpus, toy_run, student, **OPTIONS, teacher_beam=2)
