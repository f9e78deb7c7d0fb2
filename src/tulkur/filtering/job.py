"""The pipeline of `filter` and `prune`: score the pairs once, select among them, write the results.

Scores are stored in the run directory. Running a job again resumes the scoring, or only selects.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, ClassVar, Protocol

import numpy as np

from tulkur.filtering.selection import ScoredChunk, Selection, iter_decisions
from tulkur.filtering.statistics import HistogramRanges, SelectionStatistics
from tulkur.formats.corpus import Corpus
from tulkur.formats.reader import Pair
from tulkur.utils.fingerprint import Fingerprint
from tulkur.utils.lines import PathLike, write_text
from tulkur.utils.manifest import Manifest
from tulkur.utils.parallel import Pool, open_pool
from tulkur.utils.run_directory import RunDirectory, open_run

log = logging.getLogger(__name__)
SCORES_FILENAME = "scores.tsv"
REPORT_FILENAME = "report.html"
CORPUS_STEMS = ("kept", "rejected")
LEADING_COLUMNS = ("line", "score", "kept", "reason")
WORD_COUNT_COLUMNS = ("source_words", "target_words")


class ResultWriter[Details](Protocol):
    """Writes the output files that only one job has, and collects the content of its report."""

    def add_chunk(self, chunk: ScoredChunk[Details], reasons: np.ndarray) -> None:
        """Start a chunk. `reasons` [pairs] is empty for a kept pair."""

    def add_pair(self, index: int, pair: Pair) -> None:
        """Receive the text of the pair at `index` in the current chunk."""

    def finish(self, statistics: SelectionStatistics) -> str:
        """Complete the output files, and return the HTML of the report."""


class SelectionJob[JobSelection: Selection[Any]](ABC):
    """A subclass provides the scorers, the selection criteria and the additional output files."""

    EXTRA_FILENAMES: ClassVar[tuple[str, ...]]
    MEASURE_FORMAT: ClassVar[str]
    """The printf format of a measure in scores.tsv."""
    HISTOGRAM_RANGES: ClassVar[HistogramRanges]
    ALLOW_PROCESSES: ClassVar[bool]
    corpus: Corpus
    fingerprint: Fingerprint
    """The options and the input digests that the stored scores depend on."""
    input_paths: list[PathLike | None]
    """The files and model directories that the job reads."""

    @abstractmethod
    def initialize_run(self, run: RunDirectory) -> Manifest:
        """Validate the inputs for a new run, and return the job's fields of the manifest."""

    @abstractmethod
    def score_pairs(self, run: RunDirectory, pool: Pool) -> JobSelection:
        """Compute and store the scores that `run` lacks, and return a selection over all scores."""

    @abstractmethod
    def create_writer(
        self, run: RunDirectory, selection: JobSelection, files: Mapping[str, IO[str]]
    ) -> ResultWriter[Any]:
        """Return the writer for `files`, the open files of `EXTRA_FILENAMES`."""

    def run(
        self, output: RunDirectory, *, threads: int | None, ray_address: str | None, overwrite: bool
    ) -> tuple[JobSelection, SelectionStatistics]:
        """Score, select and write. The result files in `output` are replaced in one transaction."""
        result_names = [SCORES_FILENAME, *self.EXTRA_FILENAMES, REPORT_FILENAME]
        result_names += [stem + suffix for stem in CORPUS_STEMS for suffix in self.corpus.suffixes]
        with ExitStack() as stack:
            pool = open_pool(threads, ray_address, stack, self.ALLOW_PROCESSES)
            run = stack.enter_context(
                open_run(
                    output,
                    self.fingerprint,
                    inputs=self.input_paths,
                    results=result_names,
                    overwrite=overwrite,
                    initialize=self.initialize_run,
                )
            )
            selection = self.score_pairs(run, pool)
            with run.stage_results() as staging_directory:
                statistics = self._write_results(run, selection, staging_directory)
        log.info(
            "Kept %s of %s pairs; see %s",
            f"{statistics.kept_count:,}",
            f"{statistics.pair_count:,}",
            output.path / REPORT_FILENAME,
        )
        return selection, statistics

    def _write_results(
        self, run: RunDirectory, selection: JobSelection, directory: Path
    ) -> SelectionStatistics:
        statistics = SelectionStatistics(self.HISTOGRAM_RANGES)
        with ExitStack() as stack:
            files = {
                name: stack.enter_context(write_text(directory / name))
                for name in (SCORES_FILENAME, *self.EXTRA_FILENAMES, REPORT_FILENAME)
            }
            write_kept_pair, write_rejected_pair = (
                stack.enter_context(self.corpus.open_writer(directory / stem))
                for stem in CORPUS_STEMS
            )
            writer = self.create_writer(run, selection, files)
            pairs = iter(self.corpus)
            for chunk, reasons in iter_decisions(selection):
                rows = _format_score_rows(
                    chunk, reasons, selection.score_digits, self.MEASURE_FORMAT
                )
                files[SCORES_FILENAME].writelines(rows)
                statistics.add_chunk(chunk.columns, reasons)
                writer.add_chunk(chunk, reasons)
                for index, (reason, pair) in enumerate(zip(reasons, pairs, strict=False)):
                    if reason:
                        write_rejected_pair(pair)
                    else:
                        write_kept_pair(pair)
                    writer.add_pair(index, pair)
            files[REPORT_FILENAME].write(writer.finish(statistics))
        return statistics


def _format_score_rows(
    chunk: ScoredChunk[Any], reasons: np.ndarray, score_digits: int, measure_format: str
) -> Iterator[str]:
    """Yield the chunk's lines of scores.tsv, preceded by the header if it is the first chunk."""
    measures = {name: column.tolist() for name, column in chunk.columns.items()}
    scores = measures.pop("score")
    if chunk.start == 0:
        yield "\t".join([*LEADING_COLUMNS, *measures]) + "\n"
    measure_formats = ["%d" if name in WORD_COUNT_COLUMNS else measure_format for name in measures]
    row_format = "\t".join(["%d", f"%.{score_digits}f", "%d", "%s", *measure_formats]) + "\n"
    line_numbers = range(chunk.start + 1, chunk.start + 1 + len(scores))
    is_kept = (reasons == "").tolist()
    for row in zip(line_numbers, scores, is_kept, reasons, *measures.values(), strict=True):
        yield row_format % row
