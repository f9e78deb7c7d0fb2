"""Measures how much of a target a machine translation of its source reproduces, by lemma.

A source word that the system does not know is no evidence of a free translation. It is counted
separately, and so is the target word that it would have produced.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from tulkur.alignment.inference import PROBABILITY
from tulkur.filtering.link_features import SIDES, SOURCE, LinkFeatures
from tulkur.filtering.literalness.analysis import AnalyzedSentence, Analyzer
from tulkur.formats.dictionary import Entries
from tulkur.text.words import fold_word, split_words

MIN_COMMON_TRANSLATION_SCORE = 0.1  # a link above this is a common translation of one of its words
MIN_COMMON_SIMILARITY = 0.65  # of an encoder, times the probability of the link
_APERTIUM_MARK = re.compile(r"(?<![^\s'’\"“«(\[¿¡/-])[#@]?\*(?P<word>\w+)|(?<!\S)[#@](?=\w)")


class Overlap(NamedTuple):
    """The comparison of one target with the machine translation of its source."""

    matched_count: int
    translation_length: int  # in words
    unknown_words: list[str]  # source words that the system does not know
    ignored_count: int  # how many of those the target does not contain either, plus listed names


class AnalyzedChunk(NamedTuple):
    """Consecutive pairs, as a list for each field."""

    source_texts: list[str]
    provided_translations: list[str]  # from the `mt_output` file, or else empty strings
    sources: list[AnalyzedSentence]
    targets: list[AnalyzedSentence]


OverlapFn = Callable[[AnalyzedChunk], list[Overlap]]


def mark_common_links(links: LinkFeatures) -> np.ndarray:
    """Return bool [links]: whether the corpus or the encoder shows a common translation."""
    similarities = links.encoder_similarities * links.posteriors.values[:, PROBABILITY]
    is_frequent = links.translation_scores > MIN_COMMON_TRANSLATION_SCORE
    return np.asarray(is_frequent | (similarities > MIN_COMMON_SIMILARITY))


def compute_gloss_overlaps(links: LinkFeatures, sources: Sequence[Sequence[str]]) -> list[Overlap]:
    """Return the overlaps of a word-by-word gloss with the aligner's lexicon.

    A word that occurs in only one pair is unknown. `sources` holds the words of each source.
    """
    is_common_link = mark_common_links(links)
    is_glossed = [links.sum_by_word(side, is_common_link) > 0 for side in SIDES]
    matched_counts = np.minimum(*(links.sum_by_pair(side, is_glossed[side]) for side in SIDES))
    is_unknown = links.stem_counts[SOURCE] < 0.5
    unmatched_unknown_counts = links.sum_by_pair(SOURCE, is_unknown & ~is_glossed[SOURCE])
    unknown_words = [list[str]() for _ in sources]
    for pair_index, word in zip(
        links.pair_indices[SOURCE][is_unknown].tolist(),
        compress(chain.from_iterable(sources), is_unknown.tolist()),
        strict=True,
    ):
        unknown_words[pair_index].append(fold_word(word))
    overlaps = map(
        Overlap,
        matched_counts.tolist(),
        links.word_counts[:, SOURCE].tolist(),
        unknown_words,
        unmatched_unknown_counts.tolist(),
        strict=True,
    )
    return list(overlaps)


def create_translation_overlap_fn(
    translate: Callable[[Sequence[str]], Sequence[str]] | None,
    target_analyzer: Analyzer,
    is_unknown_word: Callable[[str], bool] | None = None,
) -> OverlapFn:
    """Return a function that compares targets with `translate`, or with provided translations.

    A source word is unknown if the output marks it as Apertium does, or if `is_unknown_word`.
    """
    get_key = target_analyzer.get_match_key

    def compute_overlaps(chunk: AnalyzedChunk) -> list[Overlap]:
        outputs = translate(chunk.source_texts) if translate else chunk.provided_translations
        unmarked_outputs = list(map(_remove_marks, chunk.source_texts, outputs, strict=True))
        translations = target_analyzer.analyze_sentences([text for text, _ in unmarked_outputs])
        overlaps = []
        for source, translation, target, (_, unknown_words) in zip(
            chunk.sources, translations, chunk.targets, unmarked_outputs, strict=True
        ):
            if is_unknown_word:
                unknown_words += map(fold_word, filter(is_unknown_word, source.words))
            translation_keys = list(map(get_key, translation.lemmas))
            target_key_counts = Counter(map(get_key, target.lemmas))
            matched_count = (Counter(translation_keys) & target_key_counts).total()
            keys = dict(zip(map(fold_word, translation.words), translation_keys, strict=True))
            unmatched = [word for word in unknown_words if keys.get(word) not in target_key_counts]
            overlaps.append(
                Overlap(matched_count, len(translation.words), unknown_words, len(unmatched))
            )
        return overlaps

    return compute_overlaps


def _remove_marks(source: str, output: str) -> tuple[str, list[str]]:
    """Return `output` without Apertium's marks, and the words that are marked as unknown.

    `*` marks an unknown word, and `#` or `@` a failed generation, unless `source` has them too.
    """
    unknown_words: list[str] = []

    def replace_mark(match: re.Match[str]) -> str:
        marked_text = match.group()
        word = match["word"]
        if word is None:  # a failed generation
            next_word = "".join(split_words(output[match.end() : match.end() + 50])[:1])
            return marked_text if marked_text + next_word in source else ""
        if word in source and (f"*{word}" not in source or f"**{word}" in output):
            unknown_words.append(fold_word(word))
            prefix, _, _ = marked_text.rpartition("*")
            return prefix + word
        return marked_text

    return _APERTIUM_MARK.sub(replace_mark, output), unknown_words


def create_dictionary_overlap_fn(
    entries: Entries, source_analyzer: Analyzer, target_analyzer: Analyzer
) -> OverlapFn:
    """Return a function that matches words one to one by `entries`, which are pairs of lemmas.

    A word also matches itself, which covers names, numbers and punctuation.
    """
    get_source_key = source_analyzer.get_match_key
    get_target_key = target_analyzer.get_match_key
    translations = defaultdict[str, set[str]](set)
    for source_lemma, target_lemma in entries:
        translations[get_source_key(source_lemma)].add(get_target_key(target_lemma))

    def compute_overlap(source: AnalyzedSentence, target: AnalyzedSentence) -> Overlap:
        target_positions = defaultdict[str, list[int]](list)
        for position, lemma in enumerate(target.lemmas):
            target_positions[get_target_key(lemma)].append(position)
        candidates = []
        unknown_words = []
        unmatched_unknown_count = 0
        for lemma in source.lemmas:
            translation_keys = translations.get(get_source_key(lemma))
            keys = sorted({*(translation_keys or ()), get_target_key(lemma)})
            positions = [position for key in keys for position in target_positions.get(key, ())]
            candidates.append(positions)
            if not translation_keys and lemma[:1].isalpha():
                unknown_words.append(lemma)
                if not positions:
                    unmatched_unknown_count += 1
        matched_count = compute_max_matching_size(candidates)
        return Overlap(matched_count, len(candidates), unknown_words, unmatched_unknown_count)

    return lambda chunk: list(map(compute_overlap, chunk.sources, chunk.targets, strict=True))


def compute_max_matching_size(candidates: Sequence[Sequence[int]]) -> int:
    """Return the size of a maximum bipartite matching, found with augmenting paths.

    `candidates[i]` lists the target positions that source word i may match.
    """
    source_by_target: dict[int, int] = {}
    target_by_source: dict[int, int] = {}
    for root in range(len(candidates)):
        predecessors: dict[int, int] = {}  # the source from which each target was reached
        stack = [root]
        free_target = None
        while stack and free_target is None:
            source = stack.pop()
            for target in candidates[source]:
                if target not in predecessors:
                    predecessors[target] = source
                    if target not in source_by_target:
                        free_target = target
                        break
                    stack.append(source_by_target[target])
        while free_target is not None:
            source = predecessors[free_target]
            previous_target = target_by_source.get(source)
            source_by_target[free_target] = source
            target_by_source[source] = free_target
            free_target = previous_target
    return len(source_by_target)
