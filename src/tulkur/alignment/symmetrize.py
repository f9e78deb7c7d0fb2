"""Combines the link posteriors of both directions into one set of links."""

from typing import get_args

import numpy as np

from tulkur.alignment.counts import SOURCE, TARGET, Links
from tulkur.alignment.inference import FORWARD, PROBABILITY, REVERSE, LinkPosteriors
from tulkur.alignment.settings import Symmetrization
from tulkur.utils.jit import jit_function, jit_helper

METHODS = get_args(Symmetrization)
FORWARD_ONLY = METHODS.index("forward")
REVERSE_ONLY = METHODS.index("reverse")
UNION = METHODS.index("union")
GROW_DIAG = METHODS.index("grow-diag")
GROW_DIAG_FINAL = METHODS.index("grow-diag-final")
GROW_DIAG_FINAL_AND = METHODS.index("grow-diag-final-and")


def symmetrize(posteriors: LinkPosteriors, method: Symmetrization, threshold: float) -> np.ndarray:
    """Return bool [cells]: whether each cell is a link. Only "posterior" uses `threshold`."""
    if method == "posterior":
        return posteriors.values[:, PROBABILITY] > threshold
    return _apply_heuristic(posteriors.links, posteriors.values, METHODS.index(method))


@jit_helper
def _select_best_cells(positions: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return bool [cells]: each word's most probable cell, if it is more probable than no link.

    `positions` holds the position of each cell's word, and `probabilities` its posterior.
    """
    word_count = positions.max() + 1
    best_cells = np.full(word_count, -1)
    linked_probabilities = np.zeros(word_count)
    for cell, position in enumerate(positions):
        linked_probabilities[position] += probabilities[cell]
        if best_cells[position] < 0 or probabilities[cell] > probabilities[best_cells[position]]:
            best_cells[position] = cell
    is_selected = np.zeros(len(positions), np.bool_)
    for position, cell in enumerate(best_cells):
        if cell >= 0 and probabilities[cell] > 1 - linked_probabilities[position]:
            is_selected[cell] = True
    return is_selected


# The stages of `_apply_heuristic`, in order.
_INITIAL_STAGE = 0  # the intersection, the union or one direction
_GROW_STAGE = 1  # adds neighbors of links, and repeats until it adds none
_FINAL_FORWARD_STAGE = 2  # adds the remaining links of unaligned words
_FINAL_REVERSE_STAGE = 3


@jit_function
def _apply_heuristic(links: Links, values: np.ndarray, method: int) -> np.ndarray:
    """Apply a heuristic of Koehn et al. (2003), as fast_align's atools implements it.

    `method` is an index into METHODS. Returns bool [cells].
    """
    last_stage = _INITIAL_STAGE
    if method == GROW_DIAG:
        last_stage = _GROW_STAGE
    elif method in (GROW_DIAG_FINAL, GROW_DIAG_FINAL_AND):
        last_stage = _FINAL_REVERSE_STAGE
    is_link = np.zeros(len(values), np.bool_)
    for pair_index in range(len(links.starts) - 1):
        start = links.starts[pair_index]
        end = links.starts[pair_index + 1]
        if start == end:
            continue
        rows = links.cells[start:end, SOURCE]
        columns = links.cells[start:end, TARGET]
        is_forward = _select_best_cells(columns, values[start:end, FORWARD])
        is_reverse = _select_best_cells(rows, values[start:end, REVERSE])
        grid = np.zeros((rows.max() + 3, columns.max() + 3), np.bool_)  # with a one-cell border
        is_row_aligned = np.zeros(grid.shape[0], np.bool_)
        is_column_aligned = np.zeros(grid.shape[1], np.bool_)
        stage = _INITIAL_STAGE
        while stage <= last_stage:
            has_added = False
            for cell in range(end - start):
                i = rows[cell] + 1
                j = columns[cell] + 1
                in_union = is_forward[cell] or is_reverse[cell]
                has_unaligned_word = not (is_row_aligned[i] and is_column_aligned[j])
                if stage == _INITIAL_STAGE:
                    if method == FORWARD_ONLY:
                        should_add = is_forward[cell]
                    elif method == REVERSE_ONLY:
                        should_add = is_reverse[cell]
                    elif method == UNION:
                        should_add = in_union
                    else:
                        should_add = is_forward[cell] and is_reverse[cell]
                elif stage == _GROW_STAGE:
                    should_add = (
                        in_union and has_unaligned_word and grid[i - 1 : i + 2, j - 1 : j + 2].any()
                    )
                else:
                    is_eligible = has_unaligned_word
                    if method == GROW_DIAG_FINAL_AND:
                        is_eligible = not (is_row_aligned[i] or is_column_aligned[j])
                    if stage == _FINAL_FORWARD_STAGE:
                        should_add = is_eligible and is_forward[cell]
                    else:
                        should_add = is_eligible and is_reverse[cell]
                if should_add:
                    is_link[start + cell] = True
                    grid[i, j] = True
                    is_row_aligned[i] = True
                    is_column_aligned[j] = True
                    has_added = True
            if stage != _GROW_STAGE or not has_added:
                stage += 1
    return is_link
