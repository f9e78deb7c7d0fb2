"""Runs eflomal as a baseline, and symmetrizes its links.

eflomal is licensed under the GPL, so it is installed in a separate environment. $EFLOMAL names its
command.
"""

import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from common import call_with_timing, write_lines

EFLOMAL = os.environ.get("EFLOMAL", "eflomal-align")
NEIGHBOR_OFFSETS = [(-1, 0), (0, -1), (1, 0), (0, 1), (-1, -1), (-1, 1), (1, -1), (1, 1)]
OUTPUT_FLAGS = ("-f", "-r", "-F", "-R")  # forward and reverse links, then their costs


class EflomalResult(NamedTuple):
    """The wall time of one run, and its outputs with one item for each pair."""

    seconds: float
    forward_links: list[str]
    reverse_links: list[str]
    scores: list[float]  # the negated mean cost of both directions, so higher is better


def run_eflomal(sources, targets):
    """Align the tokenized lines `sources` and `targets` in lower case."""
    with TemporaryDirectory() as directory:
        command = [EFLOMAL]
        for flag, input_lines in (("-s", sources), ("-t", targets)):
            path = Path(directory, f"input{flag}")
            command += [flag, write_lines(path, (line.lower() for line in input_lines))]
        output_paths = [Path(directory, f"output-{index}") for index in range(len(OUTPUT_FLAGS))]
        for flag, path in zip(OUTPUT_FLAGS, output_paths, strict=True):
            command += [flag, path]
        seconds, _ = call_with_timing(subprocess.run, command, check=True)
        forward_links, reverse_links, forward_costs, reverse_costs = (
            path.read_text().splitlines() for path in output_paths
        )
    scores = [
        -(float(forward_cost) + float(reverse_cost)) / 2
        for forward_cost, reverse_cost in zip(forward_costs, reverse_costs, strict=True)
    ]
    return EflomalResult(seconds, forward_links, reverse_links, scores)


def _parse_links(line):
    return {tuple(map(int, link.split("-"))) for link in line.split()}


def _format_links(links):
    return " ".join(f"{i}-{j}" for i, j in sorted(links))


def intersect_links(forward_line, reverse_line):
    """Return the line of links that both directions contain."""
    return _format_links(_parse_links(forward_line) & _parse_links(reverse_line))


def apply_grow_diag_final_and(forward_line, reverse_line):
    """Return the line of links that the heuristic of Koehn et al. (2003) selects."""
    forward = _parse_links(forward_line)
    reverse = _parse_links(reverse_line)
    links = forward & reverse

    def check_unaligned(i, j):
        """Return whether source word `i` has no link, and whether target word `j` has none."""
        return all(source != i for source, _ in links), all(target != j for _, target in links)

    previous_count = -1
    while len(links) != previous_count:
        previous_count = len(links)
        for i, j in sorted((forward | reverse) - links):
            has_neighbor = any((i + row, j + column) in links for row, column in NEIGHBOR_OFFSETS)
            if has_neighbor and any(check_unaligned(i, j)):
                links.add((i, j))
    for link in (*sorted(forward), *sorted(reverse)):
        if all(check_unaligned(*link)):
            links.add(link)
    return _format_links(links)
