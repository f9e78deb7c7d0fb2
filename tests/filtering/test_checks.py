"""The parts of `filter` that need no trained model: rules, duplicates, budgets and formulas."""

import numpy as np
import pytest

from tulkur.filtering.noise import duplicates
from tulkur.filtering.noise.rules import (
    PASSED,
    REASON_CODES,
    REJECTION_REASONS,
    RULE_RECORD,
    Rules,
    hash_sentences,
)
from tulkur.filtering.noise.score_store import RecordFile
from tulkur.filtering.noise.scores import compute_adequacy, compute_domain_score
from tulkur.filtering.noise.surface import extract_letters, normalize_text
from tulkur.filtering.selection import BudgetSelector

ENGLISH = "The committee will publish its report on the harbour next spring."
FRENCH = "La commission publiera son rapport sur le port au printemps prochain."


def find_reason(source, target, sample=((ENGLISH, FRENCH),), test_set=(), skipped_checks=()):
    rules = Rules(sample, 250, hash_sentences([test_set]), skipped_checks)
    (record,) = rules.check_pairs([(source, target)])
    return REJECTION_REASONS[record["reason_code"]]


@pytest.mark.parametrize(
    ("source", "target", "reason"),
    [
        (ENGLISH, FRENCH, ""),
        ("Yes.", "Oui, bien entendu.", ""),
        ("It opens at 3 p.m. for 1,500 guests.", "Il ouvre à 15h00 pour 1 500 invités.", ""),
        ("Three came in the 80s.", "3 sont venus dans les années 1980.", ""),
        ("Click <b>Save</b>.", "Cliquez sur <i>Enregistrer</i>.", ""),
        ("No, no, no, no, no, no!", "Non, non, non, non, non, non !", ""),
        ("SÃO PAULO won.", "SÃO PAULO a gagné.", ""),
        ("He wrote Москва.", "Il écrit Москва.", ""),
        (" ", FRENCH, "empty"),
        (ENGLISH, "caf\udcff", "does not decode"),
        ("a " * 300, "b " * 300, "too long"),
        ("The summer.", "L'été.".encode().decode("cp1252"), "broken encoding"),
        ("12.5", "12,5", "no words"),
        ("http://example.org/en", "http://example.org/fr", "no words"),
        (ENGLISH, ENGLISH.upper(), "untranslated copy"),
        (ENGLISH, "La commission will publish its report on the harbour.", "untranslated copy"),
        (f"{ENGLISH} {ENGLISH}", "Oui.", "length ratio"),
        (ENGLISH, "La commission" + " de la" * 7, "repetition"),
        (ENGLISH, f"<div class='a'>{FRENCH}</div>", "markup"),
        (ENGLISH, "Комитет опубликует свой доклад о гавани будущей весной.", "wrong script"),
        ("It was built in 1962.", "Il fut construit en 1975.", "numbers differ"),
    ],
)
def test_rules(source, target, reason):
    assert find_reason(source, target) == reason


def test_the_typical_script_and_length_ratio_come_from_the_sample():
    chinese = "委员会将于明年春天发布关于港口的报告。"
    assert find_reason(ENGLISH, chinese, [(ENGLISH, chinese)]) == ""
    assert find_reason(ENGLISH, "Ce sera au printemps.", [(ENGLISH, chinese)]) == "wrong script"


def test_a_rule_can_be_skipped():
    assert find_reason("In 1962.", "En 1975.", skipped_checks=["numbers"]) == ""


def test_a_test_sentence_is_detected_on_either_side():
    for sentence in (ENGLISH.lower(), FRENCH.replace(".", " !"), f"Other ||| {FRENCH}"):
        assert find_reason(ENGLISH, FRENCH, test_set=[(sentence, sentence)]) == "in a test set"


def test_typography_is_normalized():
    assert normalize_text("L’ activité ( agricole ) , enfin .") == "L'activité (agricole), enfin."
    assert extract_letters("Ｃafe\u0301 no. 7!") == extract_letters("CAFÉ, No 12") == "caféno"


def test_buckets_and_sets_find_the_same_duplicates(tmp_path, monkeypatch):
    generator = np.random.default_rng(0)
    hashes = generator.integers(0, 2**63, 900, dtype="u8") * 2 + 1
    hash_indices = generator.integers(0, 900, 3000)
    records = np.zeros(3000, RULE_RECORD)
    records["text_hash"] = hashes[hash_indices]
    records["letter_hash"] = hashes[hash_indices // 2]
    records["reason_code"] = np.where(generator.random(3000) < 0.1, REASON_CODES["empty"], PASSED)
    expected = []
    text_hashes = set()
    letter_hashes = set()
    for record in records:
        reason_code = record["reason_code"]
        if reason_code == PASSED:
            if record["text_hash"] in text_hashes:
                reason_code = REASON_CODES["duplicate"]
            elif record["letter_hash"] in letter_hashes:
                reason_code = REASON_CODES["near duplicate"]
            text_hashes.add(record["text_hash"])
            letter_hashes.add(record["letter_hash"])
        expected.append(reason_code)
    record_file = RecordFile(tmp_path / "records", RULE_RECORD)
    record_file.write(0, records)
    for bucket_size in (5000, 257):
        monkeypatch.setattr(duplicates, "PAIRS_PER_BUCKET", bucket_size)
        duplicates.write_reason_codes(record_file, tmp_path / "codes", keep_duplicates=False)
        assert list((tmp_path / "codes").read_bytes()) == expected


def test_the_budget_selector_agrees_with_sorting():
    generator = np.random.default_rng(1)
    scores = generator.random(500).round(1)
    costs = generator.integers(0, 9, 500)
    order = np.argsort(-scores, kind="stable")
    chunks = [slice(start, start + 70) for start in range(0, 500, 70)]
    for max_cost in (0, 1, 700, 1500, 10_000):
        selector = BudgetSelector(score_digits=4)
        selector.add_candidates(scores, costs)
        selector.set_budget(max_cost)
        masks = [selector.select_pairs(scores[chunk], costs[chunk]) for chunk in chunks]
        expected = order[(costs[order].cumsum() <= max_cost) & (costs[order] > 0)]
        assert np.flatnonzero(np.concatenate(masks)).tolist() == sorted(expected)


def test_adequacy_and_the_domain_score():
    adequacy = compute_adequacy(np.array([1, 1.5]), np.array([2, 1.5]))
    assert adequacy == pytest.approx([0.0821, 0.2231], abs=1e-4)
    domain_scores = compute_domain_score(np.array([2, 4, 6]), np.array([3, 3, 3]))
    assert domain_scores == pytest.approx([1, np.exp(-1), 0])
