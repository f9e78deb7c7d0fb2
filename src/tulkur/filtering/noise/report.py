"""The outputs that are specific to `filter`: weights.txt, and the content of its report."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from operator import attrgetter
from typing import IO, NamedTuple

import numpy as np

from tulkur.filtering.noise.scores import SCORE_DIGITS, PairScores, Stage
from tulkur.filtering.noise.selection import FilterSelection
from tulkur.filtering.selection import ScoredChunk
from tulkur.filtering.statistics import SelectionStatistics, get_example_rank
from tulkur.formats.corpus import Corpus
from tulkur.formats.reader import Pair
from tulkur.reports.render import render_template

EXAMPLES_PER_OUTCOME = 4
LOWEST_KEPT_EXAMPLE_COUNT = 10
MAX_EXAMPLE_CHARACTERS = 400
THRESHOLDS = np.array([0.001, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
STAGE_LABELS = {
    Stage.RULES: "rules",
    Stage.TEST_SETS: "test sets",
    Stage.DUPLICATES: "duplicates",
    Stage.LANGUAGE: "language",
    Stage.ALIGNER: "aligner",
    Stage.NEURAL: "neural",
    Stage.ENCODER: "encoder",
    Stage.CUSTOM_SCORERS: "your scorers",
    Stage.SELECTION: "selection",
}


class Outcome(NamedTuple):
    """The stage that rejected a pair, and its reason. The reason of a kept pair is empty."""

    stage: Stage
    reason: str


@dataclass(order=True)
class Example:
    """A pair that the report may show. Examples are ordered by their random `rank`."""

    rank: int
    pair_number: int
    score: float
    line_number: int | None = None  # None in XML and PO files
    source: str = ""
    target: str = ""


class ExampleGroup(NamedTuple):
    """The examples of one outcome."""

    title: str
    pair_count: int
    examples: list[Example]


class StageSummary(NamedTuple):
    """How many pairs a stage removed, and how many remained after it."""

    name: str
    removed_count: int
    remaining_count: int


class FilterWriter:
    """The `ResultWriter` of `filter`. Its memory does not grow with the corpus."""

    def __init__(self, corpus: Corpus, selection: FilterSelection, weights_file: IO[str]) -> None:
        self.corpus = corpus
        self.selection = selection
        self.weights_file = weights_file
        self.outcome_counts = Counter[Outcome]()
        self.pairs_above_threshold = np.zeros(len(THRESHOLDS), np.int64)
        self.words_above_threshold = np.zeros(len(THRESHOLDS), np.int64)
        self.examples = defaultdict[Outcome, list[Example]](list)
        self.lowest_kept_examples: list[Example] = []
        self.examples_without_text: dict[int, Example] = {}  # by index in the current chunk

    def add_chunk(self, chunk: ScoredChunk[PairScores], reasons: np.ndarray) -> None:
        """Write the weights of the kept pairs, update the counts, and choose examples."""
        scores = chunk.columns["score"]
        kept_scores = scores[reasons == ""].tolist()
        self.weights_file.writelines(f"{score:.{SCORE_DIGITS}f}\n" for score in kept_scores)

        is_above = scores[:, None] >= THRESHOLDS
        word_counts = chunk.columns[self.selection.budget_column].astype(np.int64)
        self.pairs_above_threshold += np.count_nonzero(is_above, axis=0)
        self.words_above_threshold += word_counts @ is_above

        ranks = np.asarray(get_example_rank(chunk.start + np.arange(len(scores))))

        def get_example(index: int) -> Example:
            example = Example(ranks[index], chunk.start + index + 1, scores[index])
            return self.examples_without_text.setdefault(index, example)

        stages = np.where(reasons == chunk.details.defects, chunk.details.stages, Stage.SELECTION)
        for (stage, reason), count in Counter(zip(stages.tolist(), reasons, strict=True)).items():
            outcome = Outcome(Stage(stage), reason)
            self.outcome_counts[outcome] += count
            indices = np.flatnonzero((stages == stage) & (reasons == reason))
            indices = indices[np.argsort(ranks[indices])[:EXAMPLES_PER_OUTCOME]]
            examples = [*self.examples[outcome], *map(get_example, indices.tolist())]
            self.examples[outcome] = sorted(examples)[:EXAMPLES_PER_OUTCOME]

        indices = np.flatnonzero(reasons == "")
        indices = indices[np.argsort(scores[indices], kind="stable")[:LOWEST_KEPT_EXAMPLE_COUNT]]
        examples = [*self.lowest_kept_examples, *map(get_example, indices.tolist())]
        examples.sort(key=attrgetter("score"))
        self.lowest_kept_examples = examples[:LOWEST_KEPT_EXAMPLE_COUNT]

    def add_pair(self, index: int, pair: Pair) -> None:
        """Store the text and line of the pair at `index` if `add_chunk` made it an example."""
        if index in self.examples_without_text:
            example = self.examples_without_text.pop(index)
            reader = self.corpus.reader
            example.line_number = (
                example.pair_number if reader.has_one_pair_per_line else reader.line_number
            )
            example.source = pair.source[:MAX_EXAMPLE_CHARACTERS]
            example.target = pair.target[:MAX_EXAMPLE_CHARACTERS]

    def finish(self, statistics: SelectionStatistics) -> str:
        """Return the HTML of the report."""
        example_groups = []
        for outcome, examples in sorted(self.examples.items()):
            title = f"{STAGE_LABELS[outcome.stage]}: {outcome.reason}" if outcome.reason else "kept"
            example_groups.append(ExampleGroup(title, self.outcome_counts[outcome], examples))
        return render_template(
            "filter.html",
            title="Filtered corpus",
            corpus_name=self.corpus.name,
            method=self.selection.describe_method(),
            statistics=statistics,
            stages=self._summarize_stages(statistics.pair_count),
            budget_column=self.selection.budget_column,
            thresholds=zip(
                THRESHOLDS, self.pairs_above_threshold, self.words_above_threshold, strict=True
            ),
            example_groups=example_groups,
            lowest_kept_examples=self.lowest_kept_examples,
        )

    def _summarize_stages(self, pair_count: int) -> list[StageSummary]:
        removed_counts = Counter[Stage]()
        for outcome, count in self.outcome_counts.items():
            if outcome.reason:
                removed_counts[outcome.stage] += count
        summaries = []
        remaining_count = pair_count
        for stage, removed_count in sorted(removed_counts.items()):
            remaining_count -= removed_count
            summaries.append(StageSummary(STAGE_LABELS[stage], removed_count, remaining_count))
        return summaries
