"""The alignment error rate (Och and Ney 2003)."""

import re
from collections.abc import Sequence

from tulkur.errors import TulkurError

# `align --style probabilities` appends a colon and a probability.
_LINK = re.compile(r"(?P<source>\d{1,9})(?P<separator>[-?p])(?P<target>\d{1,9})(?::[\d.e+-]+)?")
LinkSet = set[tuple[int, int]]


def _parse_links(line: str, file_name: str, line_number: int) -> tuple[LinkSet, LinkSet]:
    """Return the sure links and the possible links, which include the sure ones."""
    sure_links = set()
    possible_links = set()
    for field in line.split():
        match = _LINK.fullmatch(field)
        if not match:
            raise TulkurError(
                f"{file_name}, line {line_number}: {field[:40]!r} is not a link like 0-1 or 0?1"
            )
        link = (int(match["source"]), int(match["target"]))
        possible_links.add(link)
        if match["separator"] == "-":
            sure_links.add(link)
    return sure_links, possible_links


def compute_aer(
    hypotheses: Sequence[str], references: Sequence[str], hypothesis_name: str, reference_name: str
) -> tuple[float, dict[str, float]]:
    """Return the AER and a dictionary of precision and recall, all from 0 to 100.

    Each line holds one pair's links. The two names identify the files in error messages.
    """
    predicted_count = 0
    sure_count = 0
    sure_match_count = 0
    possible_match_count = 0
    for line_number, (hypothesis, reference) in enumerate(
        zip(hypotheses, references, strict=True), 1
    ):
        _, predicted_links = _parse_links(hypothesis, hypothesis_name, line_number)
        sure_links, possible_links = _parse_links(reference, reference_name, line_number)
        predicted_count += len(predicted_links)
        sure_count += len(sure_links)
        sure_match_count += len(predicted_links & sure_links)
        possible_match_count += len(predicted_links & possible_links)
    link_count = predicted_count + sure_count
    error_rate = 1 - (sure_match_count + possible_match_count) / link_count if link_count else 0.0
    precision = possible_match_count / predicted_count if predicted_count else 1.0
    recall = sure_match_count / sure_count if sure_count else 1.0
    return 100 * error_rate, {"precision": 100 * precision, "recall": 100 * recall}
