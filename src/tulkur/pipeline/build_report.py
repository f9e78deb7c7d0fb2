"""The HTML report of a build: scores, steps, example translations and learning curves."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from tulkur.filtering.statistics import get_example_rank
from tulkur.formats.corpus import Corpus
from tulkur.formats.reader import Pair
from tulkur.pipeline.build_evaluation import INITIAL_SYSTEM, TRAINED_SYSTEM, get_general_text_path
from tulkur.pipeline.evaluation import COMPARISON_HEADER
from tulkur.pipeline.step_results import EvaluationStepResult, FilterStepResult, SplitStepResult
from tulkur.pipeline.steps import BuildStepRunner
from tulkur.reports import charts
from tulkur.reports.curves import draw_runs
from tulkur.reports.render import render_template
from tulkur.utils.lines import read_lines, write_text

MAX_TRANSLATION_EXAMPLES = 20
MAX_EXAMPLES_PER_REASON = 3
MAX_REJECTED_EXAMPLE_LENGTH = 400  # characters
MAX_SCANNED_SCORE_LINES = 100_000  # in which rejected examples are searched for
MIN_RELIABLE_TEST_SIZE = 500  # sentences
REASON_COLUMN = 3  # of the filter's scores.tsv


@dataclass
class _RejectedPairs:
    reason: str
    count: int
    examples: list[Pair] = field(default_factory=list)


def sample_examples(
    test_path: Path, translations_directory: Path, system_names: Collection[str]
) -> list[dict[str, str]]:
    """Return test sentences with the keys source, reference and each of `system_names`.

    The selection is pseudorandom by line number, and so independent of translation quality.
    """
    outputs = (read_lines(translations_directory / f"{name}.txt") for name in system_names)
    examples = {
        line_number: {"source": pair.source, "reference": pair.target}
        | dict(zip(system_names, translations, strict=True))
        for line_number, (pair, *translations) in enumerate(
            zip(Corpus(test_path), *outputs, strict=True), 1
        )
    }
    line_numbers = sorted(examples, key=lambda line_number: int(get_example_rank(line_number)))
    return [examples[line_number] for line_number in line_numbers[:MAX_TRANSLATION_EXAMPLES]]


def write_report(
    path: Path,
    runner: BuildStepRunner,
    corpus: Corpus,
    summary: Sequence[str],
    examples: list[dict[str, str]],
) -> None:
    """Write the report on the steps that `runner` has finished. `corpus` is the unfiltered one."""
    rejections = None
    if "filtered" in runner.finished_steps:
        rejections = _collect_rejections(
            runner.get_directory("filtered") / "scores.tsv",
            corpus,
            runner.get_result("filtered", FilterStepResult).reasons,
        )
    training_directories: dict[str, Path] = {
        name: runner.get_directory(name)
        for name in ("model", "backward")
        if name in runner.finished_steps
    }
    evaluation = runner.get_result("evaluation", EvaluationStepResult)
    general_header = ["source", INITIAL_SYSTEM, TRAINED_SYSTEM]
    general_rows = []
    if evaluation.drift:
        directory = runner.get_directory("evaluation")
        columns = (read_lines(get_general_text_path(directory, name)) for name in general_header)
        general_rows = list(islice(zip(*columns, strict=True), MAX_TRANSLATION_EXAMPLES))
    page = render_template(
        "build.html",
        title="Build report",
        corpus_name=corpus.name,
        test_size=runner.get_result("data", SplitStepResult).test,
        min_reliable_test_size=MIN_RELIABLE_TEST_SIZE,
        comparison_header=COMPARISON_HEADER,
        comparison_rows=[system.format_row() for system in evaluation.rows],
        summary=summary,
        general_header=general_header,
        general_rows=general_rows,
        step_rows=[
            (name, f"{step.seconds:,.0f}", step.result.describe_outcome())
            for name, step in runner.finished_steps.items()
        ],
        example_header=list(examples[0]),
        example_rows=[list(example.values()) for example in examples],
        rejections=rejections,
        max_example_length=MAX_REJECTED_EXAMPLE_LENGTH,
        learning_curves=charts.render_svg(*draw_runs(training_directories, "update")),
    )
    with write_text(path) as file:
        file.write(page)


def _collect_rejections(
    scores_path: Path, corpus: Corpus, counts_by_reason: dict[str, int]
) -> list[_RejectedPairs]:
    """Return the first examples of each rejection reason, most frequent reason first."""
    rejections = {
        reason: _RejectedPairs(reason, count) for reason, count in counts_by_reason.items()
    }
    score_lines = islice(read_lines(scores_path), 1, MAX_SCANNED_SCORE_LINES)
    for line, pair in zip(score_lines, corpus, strict=False):
        reason = line.split("\t")[REASON_COLUMN]
        if reason and len(rejections[reason].examples) < MAX_EXAMPLES_PER_REASON:
            rejections[reason].examples.append(pair)
    return sorted(rejections.values(), key=lambda rejection: -rejection.count)
