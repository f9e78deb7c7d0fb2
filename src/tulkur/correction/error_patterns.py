"""Probabilities of grammatical errors, which no spellchecker suggests.

They are inferred from clean text, and then refined with counts from annotated data.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Prefix

from tulkur.text.lemmas import Lemmatizer
from tulkur.text.noise import ErrorPatterns, NoiseModel
from tulkur.text.token_edits import compute_token_edits

MAX_SENTENCES = 200_000
MAX_VOCAB_SIZE = 30_000
FUNCTION_WORD_COUNT = 70
MAX_FUNCTION_WORD_LENGTH = 6
SIMILAR_WORD_COUNT = 6  # function words that may replace a function word
INSERTED_WORD_COUNT = 3  # function words that may be inserted before a word
MAX_INFLECTED_FORMS = 9

# Probabilities for each occurrence of a word. Writers omit a suffix more often than they add one.
BASE_FORM_PROBABILITY = 0.2
INFLECTED_FORM_PROBABILITY = 0.06
DELETION_PROBABILITY = 0.1
SUBSTITUTION_PROBABILITY = 0.08
INSERTION_PROBABILITY = 0.08
LOWERCASE_PROBABILITY = 0.02
# Those of a function word fall with its frequency, and those of an inflection with the number of
# words that have the same pair of suffixes. Both are relative to the maximum, to these powers.
FREQUENCY_EXPONENT = 0.5
PRODUCTIVITY_EXPONENT = 0.5

MIN_CONFUSION_FREQUENCY_RATIO = 0.1
MAX_INSERTION_WORDS = 100
PRIOR_COUNT = 30  # the inferred patterns weigh as much as this many annotated occurrences


class _ContextCounts(NamedTuple):
    """How often each function word is adjacent to each word. Shapes are [words, function words]."""

    preceding: np.ndarray
    following: np.ndarray


def remove_rare_words(noise_model: NoiseModel, counts: Counter[str]) -> NoiseModel:
    """Return `noise_model` without rare insertion words and relatively rare confusions.

    The noise of Grundkiewicz et al. (2019) introduces rare words as errors, and only a large model
    learns when such a word is correct.
    """
    confusions = {
        word: [
            confusion
            for confusion in confusion_set
            if counts[confusion] >= MIN_CONFUSION_FREQUENCY_RATIO * counts[word]
        ]
        for word, confusion_set in noise_model.confusions.items()
    }
    insertion_words = noise_model.insertion_words[:MAX_INSERTION_WORDS]
    return replace(noise_model, confusions=confusions, insertion_words=insertion_words)


def infer_error_patterns(
    sentences: Iterable[Sequence[str]], counts: Counter[str], language: str
) -> ErrorPatterns:
    """Infer error probabilities from clean, tokenized `sentences` and their word `counts`.

    The errors are a wrong inflection, a missing capital, and a function word that is deleted,
    inserted, or replaced by one with similar contexts. The most frequent short lowercase words and
    the comma count as function words.
    """
    words = [
        word for word, _ in counts.most_common(MAX_VOCAB_SIZE) if word.isalpha() or word == ","
    ]
    short_words = (
        word for word in words if len(word) <= MAX_FUNCTION_WORD_LENGTH and not word[0].isupper()
    )
    function_words = list(islice(short_words, FUNCTION_WORD_COUNT))
    contexts = _count_contexts(islice(sentences, MAX_SENTENCES), words, function_words)
    patterns: ErrorPatterns = defaultdict(dict)
    function_word_counts = np.array([counts[word] for word in function_words])
    scales = (function_word_counts / function_word_counts.max(initial=1)) ** FREQUENCY_EXPONENT
    _add_function_word_errors(patterns, function_words, scales, contexts, counts)
    for word, preceding_counts in zip(words, contexts.preceding, strict=True):
        weights = preceding_counts / max(preceding_counts.sum(), 1) * scales**2
        for index in np.argsort(-weights, kind="stable")[:INSERTED_WORD_COUNT].tolist():
            if weights[index]:
                insertion = f"{function_words[index]} {word}"
                patterns[word][insertion] = INSERTION_PROBABILITY * float(weights[index])
        if word[0].isupper():
            patterns[word][word.lower()] = LOWERCASE_PROBABILITY
    _add_inflection_errors(patterns, words, function_words, counts, Lemmatizer(language))
    return dict(patterns)


def _count_contexts(
    sentences: Iterable[Sequence[str]], words: list[str], function_words: list[str]
) -> _ContextCounts:
    rows = {word: row for row, word in enumerate(words)}
    columns = {word: column for column, word in enumerate(function_words)}
    preceding, following = np.zeros((2, len(rows), len(columns)))
    for tokens in sentences:
        for left, right in pairwise(tokens):
            if left in columns and right in rows:
                preceding[rows[right], columns[left]] += 1
            if right in columns and left in rows:
                following[rows[left], columns[right]] += 1
    return _ContextCounts(preceding, following)


def _add_function_word_errors(
    patterns: ErrorPatterns,
    function_words: list[str],
    scales: np.ndarray,
    contexts: _ContextCounts,
    counts: Counter[str],
) -> None:
    """Add deletions, and substitutions weighted by the correlation of context vectors.

    `scales`, of shape [function words], multiplies each word's probabilities.
    """
    vectors = _normalize_rows(np.sqrt(np.vstack([contexts.preceding, contexts.following]).T))
    vectors = _normalize_rows(vectors - vectors.sum(axis=0) / max(len(vectors), 1))
    for word, scale, similarities in zip(
        function_words, scales.tolist(), (vectors @ vectors.T).clip(0), strict=True
    ):
        ranking = np.argsort(-similarities, kind="stable").tolist()
        indices = [index for index in ranking if function_words[index] != word]
        weights = {
            function_words[index]: similarities[index] ** 3 + 1e-9
            for index in indices[:SIMILAR_WORD_COUNT]
        }
        substitutions = _normalize_weights(weights, SUBSTITUTION_PROBABILITY * scale**0.5)
        patterns[word] = {
            replacement: probability * _compute_damping(counts, word, replacement)
            for replacement, probability in substitutions.items()
        }
        patterns[word][""] = DELETION_PROBABILITY * scale**2


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)


def _add_inflection_errors(
    patterns: ErrorPatterns,
    words: list[str],
    function_words: list[str],
    counts: Counter[str],
    lemmatizer: Lemmatizer,
) -> None:
    """Add substitutions between words that have the same lemma and start in the same case."""
    forms_by_lemma = defaultdict(list)
    for word in words:
        forms_by_lemma[
            lemmatizer.get_comparison_key(lemmatizer.lemmatize(word)), word[0].isupper()
        ].append(word)
    substitutions = [
        (lemma, word, form)
        for (lemma, _), forms in forms_by_lemma.items()
        for word in forms
        for form in forms[:MAX_INFLECTED_FORMS]
        if form != word
    ]
    suffix_counts = Counter(_get_suffixes(word, form) for _, word, form in substitutions)
    max_count = max(suffix_counts.values(), default=1)
    for lemma, word, form in substitutions:
        is_base_form = lemmatizer.get_comparison_key(form) == lemma
        probability = BASE_FORM_PROBABILITY if is_base_form else INFLECTED_FORM_PROBABILITY
        if word in function_words and form in function_words:  # these are mostly irregular
            probability = INFLECTED_FORM_PROBABILITY / 2
        else:
            probability *= (
                suffix_counts[_get_suffixes(word, form)] / max_count
            ) ** PRODUCTIVITY_EXPONENT
        probability *= _compute_damping(counts, word, form)
        patterns[word][form] = patterns[word].get(form, 0.0) + probability


def _get_suffixes(first: str, second: str) -> tuple[str, str]:
    """Return what follows the common prefix in each word."""
    prefix_length = Prefix.similarity(first, second)
    return first[prefix_length:], second[prefix_length:]


def _normalize_weights(weights: dict[str, float], probability: float) -> dict[str, float]:
    """Return `weights` scaled so that their sum is `probability`."""
    total = sum(weights.values())
    return {text: probability * weight / total for text, weight in weights.items()}


def _compute_damping(counts: Counter[str], word: str, replacement: str) -> float:
    """Return a factor below 1 if `replacement` is rarer than `word`.

    Without it, most occurrences of a rare word would be errors, and the model would learn to
    replace that word everywhere.
    """
    return min(1.0, counts[replacement] / counts[word])


def add_observed_errors(
    prior: ErrorPatterns, pairs: Iterable[tuple[list[str], list[str]]]
) -> ErrorPatterns:
    """Combine `prior` with the errors in annotated `pairs` of source and corrected tokens.

    The more often a word occurs in `pairs`, the more its observed errors outweigh the prior.
    """
    word_counts = Counter[str]()
    error_counts = defaultdict[str, Counter[str]](Counter)
    for source, target in pairs:
        word_counts.update(target)
        for start, end, error_tokens in compute_token_edits(target, source):
            if end - start == 1 and len(error_tokens) <= 2:
                error_counts[target[start]][" ".join(error_tokens)] += 1
            elif start == end < len(target) and len(error_tokens) == 1:
                error_counts[target[start]][f"{error_tokens[0]} {target[start]}"] += 1
    patterns = {}
    for word in sorted(prior.keys() | error_counts.keys()):
        smoothed_counts = {
            text: PRIOR_COUNT * probability for text, probability in prior.get(word, {}).items()
        }
        for text, count in error_counts.get(word, {}).items():
            smoothed_counts[text] = smoothed_counts.get(text, 0.0) + count
        total = word_counts[word] + PRIOR_COUNT
        patterns[word] = {text: count / total for text, count in smoothed_counts.items()}
    return patterns
