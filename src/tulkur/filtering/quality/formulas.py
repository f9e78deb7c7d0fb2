"""Turns a pair's `Evidence` into the log-odds that it is good, a defect and a quality score."""

import numpy as np

from tulkur.filtering.quality.evidence import Evidence

DEFECTS = (
    *("misaligned", "source incomplete", "target incomplete", "names differ", "numbers differ"),
    *("partly untranslated", "repetition", "clause order"),
)
"""Their indices are stored, so new defects go at the end."""
PERFECT_LOG_ODDS = 5.35


def _compute_penalties(evidence: Evidence) -> dict[str, float]:
    """Return the log-odds that each of `DEFECTS` subtracts from `PERFECT_LOG_ODDS`.

    The weights are the rounded coefficients of a logistic regression on human labels: the odd
    lines of ParaCrawl's en-de, en-fr and en-is evaluations, of REFreSD and of SemDiverge. It was
    fitted on the evidence of LaBSE and of multilingual MiniLM together.
    """
    penalties = {
        "misaligned": 6.9 * (1 - evidence.similarity)
        - 0.6 * evidence.length_scaled_similarity
        + 2.3 * (1 - evidence.matched_words),
        "names differ": evidence.missing_names,
        "numbers differ": 4 * evidence.conflicting_numbers + evidence.unmatched_numbers,
        "partly untranslated": 5 * evidence.copied_words,
        "repetition": 4 * evidence.repeated_words,
        "clause order": 4 * evidence.displacement,
    }
    if evidence.source_gap > evidence.target_gap:
        return penalties | {"target incomplete": evidence.source_gap}
    return penalties | {"source incomplete": evidence.target_gap}


def compute_log_odds(evidence: Evidence) -> float:
    """Return the log-odds that people would accept the pair as a translation."""
    return PERFECT_LOG_ODDS - sum(_compute_penalties(evidence).values())


def find_defect(evidence: Evidence) -> int:
    """Return the index in `DEFECTS` of the likeliest reason for low log-odds."""
    penalties = _compute_penalties(evidence)
    penalties["misaligned"] /= 3  # every other defect lowers the similarity too
    return DEFECTS.index(max(penalties, key=penalties.__getitem__))


def compute_quality(evidence: Evidence) -> float:
    """Return a graded score from 0 to 1 for a machine translation.

    Such a translation is rarely misaligned, and fails word by word, so word coverage has more
    weight here than in the log-odds. The weights are set, and not fitted to quality judgments.
    """
    similarity = min(max(evidence.similarity, 0), 1)
    adequacy = 0.6 * evidence.coverage + 0.1 * evidence.worst_word + 0.3 * similarity
    copy_factor = np.interp(evidence.copied_lowercase_words, (0.4, 0.8), (1, 0.1))
    number_factor = 1 - 0.3 * evidence.conflicting_numbers
    return float(adequacy * copy_factor * number_factor * (1 - evidence.repeated_words))
