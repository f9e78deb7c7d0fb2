"""The examples in the report of `filter`."""

import json
import re

import pytest
from factories import make_toy_pairs, read_scores

from tulkur import filter_corpus

PAIRS = make_toy_pairs(60, seed=1, longest=12)
EXAMPLE_ROW = re.compile(r'<td>(\d+)</td>\n<td>([\d.]+)</td>\n<td dir="auto">(.*)</td>')
FILES = {
    "a.csv": "en,de,note\n" + "".join(f'{source},{target},"a\nb"\n\n' for source, target in PAIRS),
    "a.jsonl": "".join(f"\n{json.dumps(pair)}\n" for pair in PAIRS),
    "a.txt": "".join(f"{source} ||| {target}\n" for source, target in PAIRS),
    "a.po": "".join(f'msgid "{source}"\nmsgstr "{target}"\n\n' for source, target in PAIRS),
}


@pytest.mark.parametrize("filename", FILES)
def test_examples_name_their_line_and_include_the_lowest_kept(tmp_path, filename):
    (tmp_path / filename).write_text(FILES[filename], "utf-8")
    filter_corpus(tmp_path / filename, tmp_path / "out", fast=True, skip=["language"], threads=1)
    report = (tmp_path / "out/report.html").read_text("utf-8")
    lines = FILES[filename].split("\n")
    if filename == "a.po":
        assert "<th>line" not in report
        lines = [source for source, _ in PAIRS]
    assert all(
        source in lines[int(number) - 1] for number, _, source in EXAMPLE_ROW.findall(report)
    )

    section = report.partition("lowest-scoring kept pairs")[2].partition("<h2>")[0]
    scores = [float(score) for _, score, _ in EXAMPLE_ROW.findall(section)]
    kept_scores = [
        float(row["score"]) for row in read_scores(tmp_path / "out") if row["kept"] == "1"
    ]
    assert scores and scores == pytest.approx(sorted(kept_scores)[:10], abs=0.001)
