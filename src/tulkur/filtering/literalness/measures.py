"""The literalness measures of a chunk of pairs, their combined score, and their stored form."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tulkur.alignment.aligner import WordPair
from tulkur.filtering.link_features import SIDES, SOURCE, TARGET, LinkFeatures
from tulkur.filtering.literalness.analysis import AnalyzedSentence
from tulkur.filtering.literalness.encoder_score import EncoderMeasures, compute_encoder_measures
from tulkur.filtering.literalness.reproducibility import Overlap, mark_common_links
from tulkur.filtering.literalness.structure import (
    STRUCTURE_MEASURES,
    find_literal_phrases,
    measure_structure,
)
from tulkur.utils.files import atomic_write

VERSION_2_COLUMNS = (
    *("score", "lexical", "reproducibility", "mt_precision", "mt_recall", "unknown"),
    *STRUCTURE_MEASURES,
    *("source_words", "target_words"),
)
"""The columns of a chunk file that does not name them."""
COLUMNS = (*VERSION_2_COLUMNS, "names", *EncoderMeasures._fields)
REJECTION_REASONS = ("", "empty", "does not decode", "too long", "untranslated copy", "malformed")
"""Their indices are stored, so new reasons go at the end."""


class PairMeasures(NamedTuple):
    """The measures, links and literal phrases of a chunk. The field names are stored."""

    table: np.ndarray  # float32 [pairs, columns]
    column_names: np.ndarray  # str [columns]
    link_starts: np.ndarray  # [pairs + 1]: offsets into `links`
    links: np.ndarray  # [links, 2]
    phrases: np.ndarray  # the result of `find_literal_phrases`


@dataclass
class MeasuredChunk:
    """The content of one chunk file."""

    measures: PairMeasures
    reason_codes: np.ndarray  # [pairs]: indices of REJECTION_REASONS
    oov_counts: Counter[str]  # of the source words that the MT system does not know
    sentences: list[list[AnalyzedSentence]] | None  # by side; only if they are slow to recompute

    def write(self, directory: Path, chunk_index: int) -> None:
        """Write this chunk atomically."""
        json_bytes = json.dumps([self.oov_counts, self.sentences]).encode()
        with atomic_write(directory / f"chunk-{chunk_index:09d}.npz") as partial_path:
            np.savez(
                partial_path,
                faults=self.reason_codes,
                text=np.frombuffer(json_bytes, np.uint8),
                **self.measures._asdict(),
            )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file that `list_chunk_paths` returned."""
        with np.load(path) as arrays:
            oov_counts, sentences = json.loads(arrays["text"].tobytes())
            if sentences:
                sentences = [[AnalyzedSentence(*fields) for fields in side] for side in sentences]
            fields = {"column_names": np.array(VERSION_2_COLUMNS), **arrays}
            measures = PairMeasures(*(fields[name] for name in PairMeasures._fields))
            return cls(measures, arrays["faults"], Counter(oov_counts), sentences)


def list_chunk_paths(directory: Path) -> list[Path]:
    """Return the chunk files in `directory`, in corpus order."""
    return sorted(directory.glob("chunk-*.npz"))


def remove_outdated_chunks(directory: Path) -> None:
    """Delete the chunks of a run that format version 2 left unfinished, the last one first."""
    paths = list_chunk_paths(directory)
    if paths and "names" not in MeasuredChunk.read(paths[0]).measures.column_names:
        for path in reversed(paths):
            path.unlink()


def compute_measures(
    features: LinkFeatures,
    word_pairs: Sequence[WordPair],
    is_linked: np.ndarray,
    is_in_name_list: Sequence[np.ndarray],
    overlaps: Sequence[Overlap],
    *,
    has_external_system: bool,
    has_encoder: bool,
) -> PairMeasures:
    """Compute every measure of a chunk, and the score that combines them.

    Args:
        is_linked: bool [candidate links], the symmetrized alignment.
        is_in_name_list: bool [words] for each side, the words that no measure includes.
        has_external_system: Whether `overlaps` is independent evidence, and so a factor of the
            score. The aligner's gloss is already part of the lexical score.
    """
    word_counts = features.word_counts
    is_measured = [~mask for mask in is_in_name_list]
    measured_counts = np.column_stack(
        [features.sum_by_pair(side, is_measured[side]) for side in SIDES]
    ).astype(word_counts.dtype)
    is_measured_link = is_linked & is_measured[SOURCE][features.word_indices[SOURCE]]
    is_measured_link &= is_measured[TARGET][features.word_indices[TARGET]]
    measured_offsets, _ = features.posteriors.links.select(is_measured_link)
    measured_links = _renumber_links(features, is_measured, measured_counts)[is_measured_link]
    structure = measure_structure(measured_offsets, measured_links, measured_counts)

    name_counts = (word_counts - measured_counts).sum(axis=1)
    columns = {
        "lexical": features.compute_lexical_scores(is_measured),
        **_compare_with_translations(overlaps, word_counts),
        **dict(zip(STRUCTURE_MEASURES, structure.T, strict=True)),
        "source_words": word_counts[:, SOURCE],
        "target_words": word_counts[:, TARGET],
        "names": name_counts / np.maximum(word_counts.sum(axis=1), 1),
    }
    scores = columns["lexical"]
    if has_encoder:
        encoder_measures = compute_encoder_measures(features, word_pairs, is_measured)
        columns |= encoder_measures._asdict()
        scores = encoder_measures.compute_scores(measured_counts)
    scores = scores * (3 + columns["kendall_tau"]) / 4
    if has_external_system:
        scores *= (1 + columns["reproducibility"]) / 2
    scores[np.diff(measured_offsets) == 0] = 0
    columns = {"score": scores} | columns

    link_offsets, links = features.posteriors.links.select(is_linked)
    links = np.ascontiguousarray(links[:, :2])
    is_phrase_link = (mark_common_links(features) & is_measured_link)[is_linked]
    phrases = find_literal_phrases(link_offsets, links, is_phrase_link, word_counts)
    table = np.column_stack(list(columns.values())).astype(np.float32)
    return PairMeasures(table, np.array(list(columns)), link_offsets, links, phrases)


def _renumber_links(
    features: LinkFeatures, is_measured: Sequence[np.ndarray], measured_counts: np.ndarray
) -> np.ndarray:
    """Return int16 [candidate links, 2]: the positions among a sentence's measured words."""
    sentence_starts = measured_counts.cumsum(axis=0) - measured_counts
    columns = []
    for side in SIDES:
        word_starts = sentence_starts[features.pair_indices[side], side]
        positions = is_measured[side].cumsum() - 1 - word_starts
        columns.append(positions[features.word_indices[side]])
    return np.column_stack(columns).astype(np.int16)


def _compare_with_translations(
    overlaps: Sequence[Overlap], word_counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the columns that depend on the MT system. `word_counts` is [pairs, 2]."""
    matched_counts = np.array([overlap.matched_count for overlap in overlaps], float)
    translation_lengths = np.array([overlap.translation_length for overlap in overlaps], float)
    unknown_counts = np.array([len(overlap.unknown_words) for overlap in overlaps], float)
    ignored_counts = np.array([overlap.ignored_count for overlap in overlaps], float)
    min_lengths = np.maximum(matched_counts, 1)
    hypothesis_lengths = np.maximum(translation_lengths - ignored_counts, min_lengths)
    reference_lengths = np.maximum(word_counts[:, TARGET] - ignored_counts, min_lengths)
    return {
        "reproducibility": 2 * matched_counts / (hypothesis_lengths + reference_lengths),
        "mt_precision": matched_counts / hypothesis_lengths,
        "mt_recall": matched_counts / reference_lengths,
        "unknown": np.minimum(unknown_counts / np.maximum(word_counts[:, SOURCE], 1), 1),
    }


def count_oov_words(overlaps: Sequence[Overlap]) -> Counter[str]:
    """Count the unknown source words that start with a letter."""
    unknown_words = (word for overlap in overlaps for word in overlap.unknown_words)
    return Counter(word for word in unknown_words if word[:1].isalpha())
