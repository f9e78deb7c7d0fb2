"""The outputs that are specific to `prune`: alignments, phrases, unknown words and its report."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import numpy as np

from tulkur.filtering.literalness.analysis import AnalyzedSentence
from tulkur.filtering.literalness.measures import MeasuredChunk
from tulkur.filtering.literalness.selection import STRICT_LIMITS, mark_word_for_word
from tulkur.filtering.selection import ScoredChunk
from tulkur.filtering.statistics import SelectionStatistics, get_example_rank
from tulkur.formats.reader import Pair
from tulkur.reports.links import draw_links
from tulkur.reports.render import render_template
from tulkur.text.words import split_words

LINKS_FILENAME = "alignments.txt"
ALIGNMENTS_FILENAME = "alignments.jsonl"
PHRASES_FILENAME = "phrases.tsv"
OOV_FILENAME = "gaps.tsv"
SCORE_BAND_COUNT = 5
EXAMPLES_PER_BAND = 3
MAX_EXAMPLE_WORDS = 28  # a longer pair is shown only if a band has too few others
MAX_OOV_WORDS = 10_000
MAX_REPORTED_OOV_WORDS = 15
Links = list[list[int]]


class Example(NamedTuple):
    """A pair that the report shows."""

    rank: int
    line_number: int
    measures: dict[str, float]
    reason: str
    svg: str


@dataclass
class ScoreBand:
    """The examples with the lowest ranks in one range of scores."""

    min_score: float
    max_score: float
    examples: list[Example] = field(default_factory=list)

    def accepts_rank(self, rank: int) -> bool:
        """Return whether an example of `rank` would be among those shown."""
        return len(self.examples) < EXAMPLES_PER_BAND or rank < self.examples[-1].rank

    def add_example(self, example: Example) -> None:
        """Insert `example`, and drop the example with the highest rank if there are too many."""
        self.examples.append(example)
        self.examples.sort(key=lambda example: example.rank)
        del self.examples[EXAMPLES_PER_BAND:]


class PruningWriter:
    """The `ResultWriter` of `prune`. Its memory does not grow with the corpus."""

    def __init__(
        self, corpus_name: str, method: str, is_tokenized: bool, files: Mapping[str, IO[str]]
    ) -> None:
        self.corpus_name = corpus_name
        self.method = method
        self.is_tokenized = is_tokenized
        self.files = files
        self.oov_counts = Counter[str]()
        self.word_for_word_count = 0
        self.kept_word_for_word_count = 0
        self.score_bands = [
            ScoreBand(index / SCORE_BAND_COUNT, (index + 1) / SCORE_BAND_COUNT)
            for index in range(SCORE_BAND_COUNT)
        ]
        files[PHRASES_FILENAME].write("line\tsource\ttarget\n")

    def add_chunk(self, chunk: ScoredChunk[MeasuredChunk], reasons: np.ndarray) -> None:
        """Add the chunk to the counts, and make it the chunk that `add_pair` refers to."""
        self.chunk = chunk
        self.reasons = reasons
        self.columns = {name: column.tolist() for name, column in chunk.columns.items()}
        is_word_for_word = mark_word_for_word(chunk.columns)
        self.word_for_word_count += int(np.count_nonzero(is_word_for_word))
        self.kept_word_for_word_count += int(np.count_nonzero(is_word_for_word & (reasons == "")))
        measures = chunk.details.measures
        self.link_offsets = measures.link_starts.tolist()
        self.phrase_spans = defaultdict[int, list[tuple[slice, slice]]](list)
        for index, source_start, source_end, target_start, target_end in measures.phrases.tolist():
            spans = (slice(source_start, source_end), slice(target_start, target_end))
            self.phrase_spans[index].append(spans)
        self.oov_counts.update(chunk.details.oov_counts)
        if len(self.oov_counts) > 40 * MAX_OOV_WORDS:
            self.oov_counts = Counter(dict(self.oov_counts.most_common(10 * MAX_OOV_WORDS)))

    def add_pair(self, index: int, pair: Pair) -> None:
        """Write the alignment of a kept pair, or the literal phrases of a rejected one."""
        line_number = self.chunk.start + index + 1
        reason = self.reasons[index]
        band, rank = self._rank_example(index, line_number)
        is_example = self.columns["target_words"][index] > 0 and band.accepts_rank(rank)
        if reason and index not in self.phrase_spans and not is_example:
            return
        source, target = self._get_sentences(index, pair)
        link_span = slice(self.link_offsets[index], self.link_offsets[index + 1])
        links = self.chunk.details.measures.links[link_span].tolist()
        if is_example:
            measures = {name: column[index] for name, column in self.columns.items()}
            svg = draw_links(source.words, target.words, links)
            band.add_example(Example(rank, line_number, measures, reason, svg))
        if reason:
            for source_span, target_span in self.phrase_spans.get(index, ()):
                row = _format_phrase(
                    line_number, source.words[source_span], target.words[target_span]
                )
                self.files[PHRASES_FILENAME].write(row)
        else:
            self.files[LINKS_FILENAME].write(" ".join([f"{i}-{j}" for i, j in links]) + "\n")
            record = _format_alignment(line_number, source, target, links)
            self.files[ALIGNMENTS_FILENAME].write(record)

    def finish(self, statistics: SelectionStatistics) -> str:
        """Write the most frequent unknown words, and return the HTML of the report."""
        oov_counts = self.oov_counts.most_common(MAX_OOV_WORDS)
        self.files[OOV_FILENAME].write("word\tcount\n")
        self.files[OOV_FILENAME].writelines(f"{word}\t{count}\n" for word, count in oov_counts)
        return render_template(
            "prune.html",
            title="Literal pairs",
            corpus_name=self.corpus_name,
            method=self.method,
            statistics=statistics,
            word_for_word_count=self.word_for_word_count,
            kept_word_for_word_count=self.kept_word_for_word_count,
            strict_limits=[limit for limit in STRICT_LIMITS if limit.column in self.columns],
            unknown_words=oov_counts[:MAX_REPORTED_OOV_WORDS],
            score_bands=self.score_bands,
        )

    def _rank_example(self, index: int, line_number: int) -> tuple[ScoreBand, int]:
        """Return the band of a pair's score, and its random rank. Long pairs rank last."""
        columns = self.columns
        band_index = min(int(columns["score"][index] * SCORE_BAND_COUNT), SCORE_BAND_COUNT - 1)
        rank = int(get_example_rank(line_number))
        if max(columns["source_words"][index], columns["target_words"][index]) > MAX_EXAMPLE_WORDS:
            rank += 2**32
        return self.score_bands[band_index], rank

    def _get_sentences(self, index: int, pair: Pair) -> list[AnalyzedSentence]:
        """Return the stored source and target, or else split them into words again."""
        stored_sides = self.chunk.details.sentences
        if stored_sides:
            return [sentences[index] for sentences in stored_sides]
        return [
            AnalyzedSentence(split_words(text, self.is_tokenized), [])
            for text in (pair.source, pair.target)
        ]


def _format_phrase(line_number: int, source_words: list[str], target_words: list[str]) -> str:
    """Return a row of phrases.tsv, or an empty string if a side has under two words.

    Punctuation is removed from both ends, so that no cell starts like a spreadsheet formula.
    """
    for words in (source_words, target_words):
        for end in (0, -1):
            while words and not words[end][0].isalnum():
                del words[end]
    if len(source_words) < 2 or len(target_words) < 2:
        return ""
    return f"{line_number}\t{' '.join(source_words)}\t{' '.join(target_words)}\n"


def _format_alignment(
    line_number: int, source: AnalyzedSentence, target: AnalyzedSentence, links: Links
) -> str:
    """Return a line of alignments.jsonl."""
    record = {"line": line_number, "source": source.words, "target": target.words, "links": links}
    for side_name, sentence in (("source", source), ("target", target)):
        if sentence.analyses:
            record[f"{side_name}_lemmas"] = sentence.lemmas
            record[f"{side_name}_analyses"] = sentence.analyses
    return json.dumps(record, ensure_ascii=False) + "\n"
