"""Computes the features that the noise classifier reads, from word alignment and surface form."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from tulkur.alignment.aligner import Aligner
from tulkur.filtering.link_features import LinkFeatures
from tulkur.filtering.noise.ngrams.counts import SIDE_FEATURE_NAMES, UNCOPIED_NAMES, NgramCounts
from tulkur.filtering.noise.surface import compare_numbers, normalize_text
from tulkur.text.language_id import detect_wrong_language
from tulkur.text.words import split_words
from tulkur.utils.jit import jit_function
from tulkur.utils.parallel import ChunkFn, WorkerResources

SIDE_NAMES = ("source", "target")
SUMMARY_NAMES = ("mean", "max_deficit", "final_deficit")
MEAN, MAX_DEFICIT, FINAL_DEFICIT = range(len(SUMMARY_NAMES))
FEATURE_NAMES = (
    *(f"{side}_support_{name}" for side in SIDE_NAMES for name in SUMMARY_NAMES),
    *(f"{side}_linkage_{name}" for side in SIDE_NAMES for name in SUMMARY_NAMES),
    *("source_rare_words", "target_rare_words", "source_unlinked_names", "target_unlinked_names"),
    *("source_distortion", "target_distortion", "log_length_ratio", "absolute_log_length_ratio"),
    *("only_source_terminated", "only_target_terminated"),
    *("only_source_capitalized", "only_target_capitalized"),
    *("sentence_count_difference", "comma_count_difference"),
    *("shared_numbers", "max_unmatched_numbers", "min_unmatched_numbers"),
    *("lexical_score", "word_count"),
    *(f"{side}_{name}" for side in SIDE_NAMES for name in SIDE_FEATURE_NAMES),
    *("source_unlinked_words", "target_unlinked_words", "min_unlinked_words"),
    *("min_uncopied_names", "displacement", "forward_displacement", "backward_displacement"),
)
"""The order is stored. `word_count` scales the other features, and is not one."""
LEXICAL_SCORE = FEATURE_NAMES.index("lexical_score")
WORD_COUNT = FEATURE_NAMES.index("word_count")
NAME_CONFLICT = FEATURE_NAMES.index("min_uncopied_names")
VERBATIM_FEATURES = tuple(
    index
    for index, name in enumerate(FEATURE_NAMES[:WORD_COUNT] + FEATURE_NAMES[WORD_COUNT + 1 :])
    if "copied" in name
)
"""The classifier's inputs that count the names and tokens which both sides have, or only one."""
MAX_CONTENT_WORD_FREQUENCY = 0.05  # occurrences per pair
_SENTENCE_BOUNDARY = re.compile(r"[.!?] |[。！？].")
_FINAL_PUNCTUATION = tuple('.!?…:;。！？।؟)"»')


def create_record_type(feature_count: int) -> np.dtype:
    """Return the layout of aligned.bin. `language` is 1 if both sides are in their languages."""
    return np.dtype([("language", "f4"), ("features", "f4", feature_count)])


@jit_function
def summarize_word_scores(word_scores: np.ndarray, word_counts: np.ndarray) -> np.ndarray:
    """Return [sentences, SUMMARY_NAMES] from `word_scores` [words] and `word_counts` [sentences].

    A word's score is negative if the other side does not explain it. The columns are the mean, the
    largest deficit of any run of words, and that of a run at the end. Deficits are in log scale.
    """
    summaries = np.zeros((len(word_counts), len(SUMMARY_NAMES)))
    start = 0
    for sentence, word_count in enumerate(word_counts):
        score_sum = 0.0
        deficit = 0.0
        max_deficit = 0.0
        for score in word_scores[start : start + word_count]:
            score_sum += score
            deficit = max(0.0, deficit - score)
            max_deficit = max(max_deficit, deficit)
        summaries[sentence, MEAN] = score_sum / (word_count + 1)
        summaries[sentence, MAX_DEFICIT] = math.log1p(max_deficit)
        summaries[sentence, FINAL_DEFICIT] = math.log1p(deficit)
        start += word_count
    return summaries


@jit_function
def _compute_distortion(
    link_offsets: np.ndarray, links: np.ndarray, is_confident: np.ndarray, side: int
) -> np.ndarray:
    """Return [pairs], from 0 to 1: how far apart the partners of adjacent linked words are."""
    distortions = np.zeros(len(link_offsets) - 1)
    for pair in range(len(distortions)):
        start = link_offsets[pair]
        end = link_offsets[pair + 1]
        pair_links = links[start:end][is_confident[start:end]]
        order = np.argsort(pair_links[:, side], kind="mergesort")
        for rank in range(1, len(order)):
            link = order[rank]
            previous_link = order[rank - 1]
            partner_distance = pair_links[link, 1 - side] - pair_links[previous_link, 1 - side]
            distance = pair_links[link, side] - pair_links[previous_link, side]
            distortions[pair] += min(max(abs(partner_distance - distance) - 1, 0), 4) / 4
        distortions[pair] /= len(order) + 1
    return distortions


def _compute_displacement(links: LinkFeatures) -> np.ndarray:
    """Return [pairs, 3]: how far links are from the diagonal, in both directions and in each.

    Clauses that have changed places are far from it, although adjacent words stay adjacent.
    """
    pair_count = len(links.word_counts)
    pair_indices = links.pair_indices[0][links.word_indices[0]]
    positions = (links.posteriors.links.cells[:, :2] + 0.5) / links.word_counts[pair_indices]
    shifts = positions[:, 1] - positions[:, 0]
    weights = links.agreement * np.sqrt(links.translation_scores)
    weight_sums = np.bincount(pair_indices, weights, pair_count) + 0.5
    forward, backward = (
        np.bincount(pair_indices, weights * np.maximum(sign * shifts, 0), pair_count) / weight_sums
        for sign in (1, -1)
    )
    return np.column_stack([2 * np.sqrt(forward * backward), forward, backward]) * 4


def _compute_surface_features(source: str, target: str, length_ratio: float) -> tuple[float, ...]:
    """Return the features from `log_length_ratio` to `min_unmatched_numbers`."""
    log_ratio = math.log((len(target) + 4) / (length_ratio * len(source) + 4))
    is_source_terminated = source.endswith(_FINAL_PUNCTUATION)
    is_target_terminated = target.endswith(_FINAL_PUNCTUATION)
    is_source_capitalized = not source[:1].islower()
    is_target_capitalized = not target[:1].islower()
    source_boundary_count = len(_SENTENCE_BOUNDARY.findall(source))
    target_boundary_count = len(_SENTENCE_BOUNDARY.findall(target))
    numbers = compare_numbers(source, target)
    return (
        log_ratio,
        abs(log_ratio),
        is_source_terminated and not is_target_terminated,
        is_target_terminated and not is_source_terminated,
        is_source_capitalized and not is_target_capitalized,
        is_target_capitalized and not is_source_capitalized,
        min(abs(source_boundary_count - target_boundary_count), 2),
        math.log1p(abs(source.count(",") - target.count(","))),
        min(numbers.shared, 2),
        min(max(numbers.source_only, numbers.target_only), 2),
        min(numbers.source_only, numbers.target_only, 2),
    )


def compute_mean_support(features: np.ndarray) -> np.ndarray:
    """Return [pairs]: how well each side predicts the other, from `features` [pairs, features].

    It is the best single indicator of a good pair, because it also depends on word order.
    """
    columns = (FEATURE_NAMES.index(f"{side}_support_mean") for side in SIDE_NAMES)
    return np.asarray(sum(features[:, column] for column in columns))


def compute_features(
    aligner: Aligner,
    ngram_counts: NgramCounts,
    length_ratio: float,
    pairs: Sequence[tuple[str, str]],
) -> np.ndarray:
    """Return float32 [pairs, FEATURE_NAMES].

    `length_ratio` is the corpus's typical ratio of target characters to source characters.
    """
    word_pairs = [(split_words(source), split_words(target)) for source, target in pairs]
    word_counts = np.array([(len(source), len(target)) for source, target in word_pairs])
    posteriors = aligner.compute_posteriors(word_pairs)
    links = LinkFeatures(posteriors, word_counts)
    max_content_word_count = MAX_CONTENT_WORD_FREQUENCY * len(aligner.state.pair_hashes)
    support = []
    linkage = []
    rare_words = []
    unlinked_names = []
    unlinked_words = []
    distortion = []
    for side, side_word_counts in enumerate(word_counts.T.copy()):
        link_strengths = np.sqrt(links.agreement * links.translation_scores**0.5)
        word_linkage = np.minimum(links.sum_by_word(side, link_strengths), 1)
        # From 0 for an unseen word toward 1. A rare word may have no link even in a good pair.
        frequency_weights = links.stem_counts[side] / (links.stem_counts[side] + 3)
        word_support = np.clip(posteriors.log_likelihood_ratios[side], -4, 5).astype(float)
        support.append(summarize_word_scores(word_support - frequency_weights, side_word_counts))
        linkage.append(
            summarize_word_scores(word_linkage - frequency_weights * 0.45, side_word_counts)
        )
        rare_words.append(links.sum_by_pair(side, 1 - frequency_weights) / (side_word_counts + 1))
        is_capitalized = np.array(
            [word[0].isupper() for pair in word_pairs for word in pair[side]], bool
        )
        name_weights = np.where(is_capitalized, (1 - frequency_weights) * (1 - word_linkage), 0)
        unlinked_names.append(np.log1p(links.sum_by_pair(side, name_weights)))
        # The frequent words are mostly function words, which often have no link.
        is_content_word = links.stem_counts[side] < max_content_word_count
        content_weights = np.where(is_content_word, frequency_weights * (1 - word_linkage) ** 3, 0)
        unlinked_words.append(np.log1p(links.sum_by_pair(side, content_weights)))
        distortion.append(_compute_distortion(*posteriors.links, links.agreement > 0.3, side))
    surface = np.array([_compute_surface_features(*pair, length_ratio) for pair in pairs], float)
    columns = [*support, *linkage, *rare_words, *unlinked_names, *distortion, surface]
    columns += [links.compute_lexical_scores(), word_counts.sum(axis=1)]
    ngram_features = ngram_counts.compute_features(pairs)
    columns += [
        ngram_features.reshape(len(pairs), -1),
        *unlinked_words,
        np.minimum(*unlinked_words),
    ]
    columns += [ngram_features[:, :, UNCOPIED_NAMES].min(axis=1), _compute_displacement(links)]
    return np.column_stack(columns).astype(np.float32)


@dataclass(frozen=True)
class AlignmentScorer:
    """A `WorkerInitializer` that checks the languages and computes the features in one pass."""

    aligner: Aligner
    ngram_counts: NgramCounts
    feature_count: int
    """How many of `FEATURE_NAMES` a record has."""
    length_ratio: float
    languages: Sequence[str | None]
    skip_wrong_language: bool = True
    """Leave the features of a pair in the wrong language as NaN."""

    def __call__(self, resources: WorkerResources) -> ChunkFn:
        return self._score_pairs

    def _score_pairs(self, rows: Sequence[Sequence[str]]) -> np.ndarray:
        """Return a record of aligned.bin for each row, which starts with a source and a target."""
        pairs = [(normalize_text(source), normalize_text(target)) for source, target, *_ in rows]
        is_right_language = ~detect_wrong_language(pairs, self.languages)
        records = np.zeros(len(rows), create_record_type(self.feature_count))
        records["language"] = is_right_language
        records["features"] = np.nan
        mask = is_right_language if self.skip_wrong_language else np.ones(len(rows), bool)
        if mask.any():
            selected_pairs = list(compress(pairs, mask))
            features = compute_features(
                self.aligner, self.ngram_counts, self.length_ratio, selected_pairs
            )
            records["features"][mask] = features[:, : self.feature_count]
        return records
