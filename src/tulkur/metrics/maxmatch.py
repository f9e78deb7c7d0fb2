"""M2, the MaxMatch metric (Dahlmeier and Ng 2012).

A system's edits are those of the path through the edit lattice that matches the most gold edits.
Ties go to the shortest path, and then to the fewest edits. The search state counts the unchanged
tokens inside the open edit, so merged arcs are never enumerated and time is linear in the lattice.

Lattice cell (i, j) is the point after i source tokens and j hypothesis tokens.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np

from tulkur.errors import TulkurError
from tulkur.formats.m2 import AnnotatedSentence, GoldEdit
from tulkur.utils.jit import jit_function, jit_helper

MAX_UNCHANGED_TOKENS = 2  # inside one edit
MAX_LATTICE_CELLS = 20_000_000
MAX_INTERPRETED_CELLS = 25_000  # interpreting these takes less time than loading Numba

# Path costs. Their magnitudes give the order of precedence.
GOLD_MATCH_COST = -(10**9)
MOVE_COST = 1000
EDIT_COST = 1
INFINITE_COST = 10**18

# The moves into a lattice cell, and the source and hypothesis tokens that they consume.
DIAGONAL = 0  # keeps or substitutes a token
DELETE = 1
INSERT = 2
MOVE_OFFSETS = ((1, 1), (1, 0), (0, 1))

# Search state k > 0 is an open edit that contains k - 1 unchanged tokens.
NO_OPEN_EDIT = 0
STATE_COUNT = MAX_UNCHANGED_TOKENS + 2

# The coordinates of a stored cell.
ROW = 0
COLUMN = 1


class Arc(NamedTuple):
    """A lattice arc, which replaces a span of the source with a span of the hypothesis."""

    source_start: int
    source_end: int
    hypothesis_start: int
    hypothesis_end: int


# The columns of an array of arcs.
SOURCE_START, SOURCE_END, HYPOTHESIS_START, HYPOTHESIS_END = range(len(Arc._fields))


class EditCounts(NamedTuple):
    """The sufficient statistics of an edit-based F-score."""

    correct: int
    proposed: int
    gold: int


@jit_function
def _build_lattice(source: np.ndarray, hypothesis: np.ndarray) -> np.ndarray:
    """Return the union of the optimal Levenshtein paths for substitution costs 1 and 2.

    The result is [source length + 1, hypothesis length + 1, moves]: for how many of the two costs
    the move into the cell lies on an optimal path.
    """
    row_count = len(source) + 1
    column_count = len(hypothesis) + 1
    lattice = np.zeros((row_count, column_count, len(MOVE_OFFSETS)), np.uint8)
    for substitution_cost in (1, 2):
        distances = np.zeros((row_count, column_count), np.int32)
        is_optimal = np.zeros_like(lattice)
        impossible_distance = row_count + column_count
        for i in range(row_count):
            for j in range(0 if i else 1, column_count):
                diagonal_distance = impossible_distance
                if i and j:
                    step_cost = 0 if source[i - 1] == hypothesis[j - 1] else substitution_cost
                    diagonal_distance = distances[i - 1, j - 1] + step_cost
                delete_distance = distances[i - 1, j] + 1 if i else impossible_distance
                insert_distance = distances[i, j - 1] + 1 if j else impossible_distance
                distance = min(diagonal_distance, delete_distance, insert_distance)
                distances[i, j] = distance
                is_optimal[i, j, DIAGONAL] = diagonal_distance == distance
                is_optimal[i, j, DELETE] = delete_distance == distance
                is_optimal[i, j, INSERT] = insert_distance == distance
        reaches_end = np.zeros((row_count, column_count), np.bool_)
        reaches_end[-1, -1] = True
        for i in range(row_count - 1, -1, -1):
            for j in range(column_count - 1, -1, -1):
                for move, (row_offset, column_offset) in enumerate(MOVE_OFFSETS):
                    if reaches_end[i, j] and is_optimal[i, j, move]:
                        lattice[i, j, move] += 1
                        reaches_end[i - row_offset, j - column_offset] = True
    return lattice


@jit_helper
def _is_valid_arc(
    lattice: np.ndarray, source: np.ndarray, hypothesis: np.ndarray, arc: np.ndarray
) -> bool:
    """Return whether a lattice path spans `arc` with at most MAX_UNCHANGED_TOKENS unchanged."""
    first_row = arc[SOURCE_START]
    first_column = arc[HYPOTHESIS_START]
    shape = (arc[SOURCE_END] - first_row + 1, arc[HYPOTHESIS_END] - first_column + 1)
    min_unchanged = np.full(shape, MAX_UNCHANGED_TOKENS + 1)
    min_unchanged[0, 0] = 0
    for i in range(first_row, arc[SOURCE_END] + 1):
        for j in range(first_column, arc[HYPOTHESIS_END] + 1):
            row = i - first_row
            column = j - first_column
            for move, (row_offset, column_offset) in enumerate(MOVE_OFFSETS):
                if lattice[i, j, move] and row >= row_offset and column >= column_offset:
                    unchanged_count = min_unchanged[row - row_offset, column - column_offset]
                    if move == DIAGONAL and source[i - 1] == hypothesis[j - 1]:
                        unchanged_count += 1
                    min_unchanged[row, column] = min(min_unchanged[row, column], unchanged_count)
    return min_unchanged[-1, -1] <= MAX_UNCHANGED_TOKENS


@jit_function
def _find_best_path(
    lattice: np.ndarray, source: np.ndarray, hypothesis: np.ndarray, gold_arcs: np.ndarray
) -> list[tuple[int, int, int, int]]:
    """Return the arcs of the cheapest path, including those that keep a token.

    `gold_arcs` is [arcs, 4], sorted by end cell. All arcs have the field order of `Arc`.
    """
    row_count = len(source) + 1
    column_count = len(hypothesis) + 1
    costs = np.full((row_count, column_count, STATE_COUNT), INFINITE_COST)
    costs[0, 0, NO_OPEN_EDIT] = 0
    # The start cell of the open edit, and of the best arc that ends in NO_OPEN_EDIT.
    edit_starts = np.zeros((row_count, column_count, STATE_COUNT, 2), np.int32)
    backpointers = np.zeros((row_count, column_count, 2), np.int32)
    gold_index = 0
    for i in range(row_count):
        for j in range(column_count):
            if not (lattice[i, j, DIAGONAL] or lattice[i, j, DELETE] or lattice[i, j, INSERT]):
                continue
            cell_costs = costs[i, j]

            # Take a gold arc that ends here. Skip those that end in cells outside the lattice.
            while gold_index < len(gold_arcs):
                arc_end = (gold_arcs[gold_index, SOURCE_END], gold_arcs[gold_index, HYPOTHESIS_END])
                if arc_end > (i, j):
                    break
                arc = gold_arcs[gold_index]
                gold_index += 1
                if arc_end != (i, j):
                    continue
                cost = costs[arc[SOURCE_START], arc[HYPOTHESIS_START], NO_OPEN_EDIT]
                cost += GOLD_MATCH_COST
                is_better = cost < min(cell_costs[NO_OPEN_EDIT], INFINITE_COST // 2)
                if is_better and _is_valid_arc(lattice, source, hypothesis, arc):
                    cell_costs[NO_OPEN_EDIT] = cost
                    backpointers[i, j, ROW] = arc[SOURCE_START]
                    backpointers[i, j, COLUMN] = arc[HYPOTHESIS_START]

            # Take a single move, which keeps a token, opens an edit or extends the open one.
            for move, (row_offset, column_offset) in enumerate(MOVE_OFFSETS):
                if not lattice[i, j, move]:
                    continue
                row = i - row_offset
                column = j - column_offset
                is_unchanged = move == DIAGONAL and source[row] == hypothesis[column]
                cost = costs[row, column, NO_OPEN_EDIT] + MOVE_COST
                if is_unchanged and cost < cell_costs[NO_OPEN_EDIT]:
                    cell_costs[NO_OPEN_EDIT] = cost
                    backpointers[i, j, ROW] = row
                    backpointers[i, j, COLUMN] = column
                for state in range(STATE_COUNT):
                    cost = costs[row, column, state] + MOVE_COST
                    next_state = state
                    if state == NO_OPEN_EDIT:
                        cost += EDIT_COST
                        next_state = 1
                    if is_unchanged:
                        next_state += 1
                    if next_state >= STATE_COUNT or cost >= cell_costs[next_state]:
                        continue
                    cell_costs[next_state] = cost
                    if state == NO_OPEN_EDIT:
                        edit_starts[i, j, next_state, ROW] = row
                        edit_starts[i, j, next_state, COLUMN] = column
                    else:
                        for axis in (ROW, COLUMN):
                            start = edit_starts[row, column, state, axis]
                            edit_starts[i, j, next_state, axis] = start

            # Close the open edit.
            for state in range(1, STATE_COUNT):
                if cell_costs[state] < cell_costs[NO_OPEN_EDIT]:
                    cell_costs[NO_OPEN_EDIT] = cell_costs[state]
                    backpointers[i, j, ROW] = edit_starts[i, j, state, ROW]
                    backpointers[i, j, COLUMN] = edit_starts[i, j, state, COLUMN]

    path = []
    i = row_count - 1
    j = column_count - 1
    while i or j:
        row = int(backpointers[i, j, ROW])
        column = int(backpointers[i, j, COLUMN])
        path.append((row, i, column, j))
        i = row
        j = column
    return path[::-1]


def _select_insertion_span(
    insert_moves: np.ndarray, spans: list[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Return at most one of the hypothesis `spans` that match a gold insertion.

    The official scorer rewards only one arc. It scans the list of the source position's insertion
    arcs alternately from both ends, and takes the first match.

    Args:
        insert_moves: [hypothesis length + 1], the lattice's INSERT moves at the source position.
    """
    spans = [(start, end) for start, end in spans if insert_moves[start + 1 : end + 1].all()]
    if len(spans) < 2:
        return spans
    runs = np.split(np.arange(len(insert_moves)), np.flatnonzero(insert_moves == 0)[1:])
    insertions = []
    for run in runs:
        for start, end in combinations(run.tolist(), 2):
            # A single move is listed once for each substitution cost that makes it optimal.
            copy_count = int(insert_moves[end]) if end == start + 1 else 1
            insertions += [(start, end)] * copy_count
    scan_order = chain.from_iterable(zip(insertions, reversed(insertions), strict=True))
    candidates = set(spans)
    return [next(span for span in scan_order if span in candidates)]


def _find_gold_arcs(
    gold_edits: Sequence[GoldEdit], source: list[str], hypothesis: list[str], lattice: np.ndarray
) -> Iterator[Arc]:
    """Yield an arc for each occurrence of a gold edit's correction in `hypothesis`."""
    used_insertions: set[tuple[int, tuple[int, int]]] = set()
    for start, end, _, corrections in gold_edits:
        spans = [
            (position, position + len(tokens))
            for tokens in map(str.split, corrections)
            for position in range(len(hypothesis) - len(tokens) + 1)
            if hypothesis[position : position + len(tokens)] == tokens and (tokens or end > start)
        ]
        if start == end:
            unused_spans = [span for span in spans if (start, span) not in used_insertions]
            spans = _select_insertion_span(lattice[start, :, INSERT], unused_spans)
            used_insertions.update((start, span) for span in spans)
        for span_start, span_end in spans:
            # The lattice has no merged arc that only keeps tokens.
            if end - start < 2 or source[start:end] != hypothesis[span_start:span_end]:
                yield Arc(start, end, span_start, span_end)


def _count_path_edits(
    path: list[tuple[int, int, int, int]],
    gold_edits: Sequence[GoldEdit],
    source: list[str],
    hypothesis: list[str],
) -> EditCounts:
    """Count the arcs of `path` that change the text, and match them to `gold_edits` in order."""
    correct_count = 0
    proposed_count = 0
    next_gold_index = 0
    for start, end, hypothesis_start, hypothesis_end in path:
        replacement = hypothesis[hypothesis_start:hypothesis_end]
        if source[start:end] == replacement:
            continue
        proposed_count += 1
        correction = " ".join(replacement)
        for index, edit in enumerate(gold_edits[next_gold_index:], next_gold_index):
            if edit.start == start and edit.end == end and correction in edit.corrections:
                correct_count += 1
                next_gold_index = index + 1
    return EditCounts(correct_count, proposed_count, len(gold_edits))


class _KernelSelector:
    """Runs the kernels in the interpreter until the work so far justifies loading Numba."""

    def __init__(self) -> None:
        self.cell_count = 0

    def select_kernels(self, cell_count: int) -> tuple[Any, Any]:
        """Add `cell_count` to the total, and return the functions to build and search a lattice."""
        self.cell_count += cell_count
        if self.cell_count > MAX_INTERPRETED_CELLS:
            return _build_lattice, _find_best_path
        return _build_lattice.py_func, _find_best_path.py_func


_kernel_selector = _KernelSelector()


def count_sentence_edits(sentence: AnnotatedSentence, hypothesis_line: str) -> list[EditCounts]:
    """Return the edit counts of one tokenized hypothesis against each annotator of `sentence`."""
    source = sentence.tokens
    hypothesis = hypothesis_line.split()
    annotator_ids = sorted(sentence.annotators, key=lambda name: (len(name), name))  # numerically
    annotations = [sentence.annotators[annotator_id] for annotator_id in annotator_ids]
    if source == hypothesis:
        return [EditCounts(0, 0, len(gold_edits)) for gold_edits in annotations]
    cell_count = (len(source) + 1) * (len(hypothesis) + 1)
    if cell_count > MAX_LATTICE_CELLS:
        raise TulkurError(
            f"a hypothesis of {len(hypothesis):,} tokens for a source of {len(source):,} is too "
            f"long for M2, whose lattice is limited to {MAX_LATTICE_CELLS:,} cells"
        )
    token_to_id = {token: index for index, token in enumerate(source + hypothesis)}
    source_ids = np.array([token_to_id[token] for token in source], np.int64)
    hypothesis_ids = np.array([token_to_id[token] for token in hypothesis], np.int64)
    build_lattice, find_best_path = _kernel_selector.select_kernels(cell_count)
    lattice = build_lattice(source_ids, hypothesis_ids)
    counts = []
    for gold_edits in annotations:
        gold_arcs = list(_find_gold_arcs(gold_edits, source, hypothesis, lattice))
        gold_arcs.sort(key=lambda arc: (arc.source_end, arc.hypothesis_end))
        arc_array = np.array(gold_arcs, np.int64).reshape(-1, len(Arc._fields))
        path = find_best_path(lattice, source_ids, hypothesis_ids, arc_array)
        counts.append(_count_path_edits(path, gold_edits, source, hypothesis))
    return counts


def compute_f_score(counts: Sequence[float], beta: float = 0.5) -> float:
    """Return the F-score from 0 to 1 for (correct, proposed, gold) counts; 1 without any edits."""
    correct_count, proposed_count, gold_count = counts
    denominator = beta**2 * gold_count + proposed_count
    return (1 + beta**2) * correct_count / denominator if denominator else 1.0


def select_annotators(sentences: Iterable[Sequence[EditCounts]], beta: float = 0.5) -> np.ndarray:
    """Choose for each sentence the annotator that maximizes the running F-score.

    Returns:
        [sentences, 3]: the chosen annotator's numbers of correct, proposed and gold edits.
    """
    total_correct = 0
    total_proposed = 0
    total_gold = 0

    def rank_annotator(counts: EditCounts) -> tuple[float, int, float]:
        correct, proposed, gold = counts
        totals = (total_correct + correct, total_proposed + proposed, total_gold + gold)
        return compute_f_score(totals, beta), correct, -(proposed + beta**2 * gold)

    rows = []
    for annotator_counts in sentences:
        correct, proposed, gold = max(annotator_counts, key=rank_annotator)
        rows.append((correct, proposed, gold))
        total_correct += correct
        total_proposed += proposed
        total_gold += gold
    return np.array(rows)


def summarize_counts(totals: Sequence[float]) -> dict[str, float]:
    """Return precision and recall from 0 to 100, with the (correct, proposed, gold) `totals`."""
    correct_count, proposed_count, gold_count = map(int, totals)
    return {
        "precision": 100 * correct_count / proposed_count if proposed_count else 100.0,
        "recall": 100 * correct_count / gold_count if gold_count else 100.0,
        "correct": correct_count,
        "proposed": proposed_count,
        "gold": gold_count,
    }
