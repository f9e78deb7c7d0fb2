"""Generates negative examples for calibration, by corrupting pairs as web crawling does."""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

import regex

from tulkur.filtering.link_features import SOURCE, TARGET
from tulkur.filtering.noise.sampling import CalibrationPair
from tulkur.text.words import split_words

_TRAILING_PUNCTUATION = regex.compile(r"[\s\p{P}]*$", regex.REVERSE)
_DIGITS = regex.compile("[0-9]{1,9}")
_WORD_PUNCTUATION = ',.;:!?()"'
NOISE_TYPES_PER_PAIR = {600: 16, 1200: 8, math.inf: 4}  # by the maximum number of pairs


class Negative(NamedTuple):
    """A corrupted pair."""

    parent_index: int  # of the calibration pair that it was generated from
    noise_type: int  # the index in NOISE_TYPES
    source: str
    target: str


class SplitSentence(NamedTuple):
    """A sentence as words, or as characters if its script has no spaces."""

    words: list[str]
    separator: str


class Donors(NamedTuple):
    """The words of other sentences, which a corruption may insert."""

    previous_words: list[str]  # of the previous line, on the same side
    random_words: list[str]  # of a random line, on the same side
    opposite_words: list[str]  # of the other side of the same pair


CorruptionFn = Callable[[list[str], Donors, Random], list[str]]
"""Returns a corrupted copy of one side's words."""


def _split_sentence(text: str) -> SplitSentence:
    spaced_words = text.split()
    segmented_words = split_words(text)
    if len(segmented_words) < 3 * len(spaced_words):
        return SplitSentence(spaced_words, " ")
    return SplitSentence(segmented_words, "")


def _misalign(words: list[str], donors: Donors, generator: Random) -> list[str]:
    return donors.previous_words if generator.random() < 0.6 else donors.random_words


def _truncate(words: list[str], donors: Donors, generator: Random) -> list[str]:
    return words[: max(1, round(len(words) * generator.uniform(0.25, 0.75)))]


def _shuffle(words: list[str], donors: Donors, generator: Random) -> list[str]:
    return generator.sample(words, len(words))


def _garble(words: list[str], donors: Donors, generator: Random) -> list[str]:
    """Replace or delete a letter in many words, as OCR errors or lost accents do."""
    error_rate = generator.uniform(0.3, 0.8)
    alphabet = "".join(words)
    garbled_words = []
    for word in words:
        if generator.random() < error_rate:
            position = generator.randrange(len(word))
            letter = generator.choice(alphabet)
            replacement = letter if generator.randrange(2) else ""
            word = word[:position] + replacement + word[position + 1 :]
        if word:
            garbled_words.append(word)
    return garbled_words


def _sample_span(words: list[str], generator: Random) -> slice:
    length = max(2, round(len(words) * generator.uniform(0.25, 0.5)))
    start = generator.randint(0, max(0, len(words) - length))
    return slice(start, start + length)


def _replace_span(words: list[str], donor_words: list[str], generator: Random) -> list[str]:
    span = _sample_span(words, generator)
    donor_span = _sample_span(donor_words, generator)
    return [*words[: span.start], *donor_words[donor_span], *words[span.stop :]]


def _rank_content_words(words: list[str], generator: Random) -> list[int]:
    """Return the indices of `words`, with names and long words first and some randomness."""

    def compute_priority(index: int) -> float:
        name_bonus = 8 if index > 0 and words[index][0].isupper() else 0
        return len(words[index]) + name_bonus + 4 * generator.random()

    return sorted(range(len(words)), key=compute_priority, reverse=True)


def _replace_names(words: list[str], donor_words: list[str], generator: Random) -> list[str]:
    """Replace names, or else the longest words, as on pages generated from one template."""
    indices = _rank_content_words(words, generator)[: 1 + len(words) // 8]
    donor_indices = _rank_content_words(donor_words, generator)
    new_words = list(words)
    for index, donor_index in zip(indices, donor_indices, strict=False):
        new_words[index] = donor_words[donor_index]
    return new_words


def _replace_part(words: list[str], donors: Donors, generator: Random) -> list[str]:
    replace_words = generator.choice([_replace_span, _replace_names])
    return replace_words(words, donors.random_words, generator)


def _rotate_clauses(words: list[str], donors: Donors, generator: Random) -> list[str]:
    """Move the first part of the sentence to its end, as misordered page elements do."""
    split = round(len(words) * generator.uniform(0.25, 0.75))
    return words[split:] + words[:split]


def _drop_clause(words: list[str], donors: Donors, generator: Random) -> list[str]:
    """Delete a run of words from the start or from within the sentence."""
    span = _sample_span(words, generator)
    if generator.random() < 0.3:
        return words[span.stop - span.start :]
    return words[: span.start] + words[span.stop :]


def _add_clause(words: list[str], donors: Donors, generator: Random) -> list[str]:
    """Insert a run of words from another sentence, usually at the start or the end."""
    clause = donors.random_words[-max(2, round(len(words) * generator.uniform(0.25, 0.7))) :]
    position = generator.choice([0, len(words), generator.randint(0, len(words))])
    return words[:position] + clause + words[position:]


def _swap_names(words: list[str], donors: Donors, generator: Random) -> list[str]:
    """Replace the names and numbers that both sides have. Without any, `words` is unchanged."""
    opposite_words = {word.strip(_WORD_PUNCTUATION) for word in donors.opposite_words}
    replacements = [
        word for word in donors.random_words[1:] + donors.previous_words[1:] if _is_name(word)
    ]
    new_words = list(words)
    for index, word in enumerate(words):
        name = word.strip(_WORD_PUNCTUATION)
        if replacements and _is_name(name) and name in opposite_words:
            new_words[index] = word.replace(name, replacements.pop().strip(_WORD_PUNCTUATION))
    return new_words


def _change_number(words: list[str], donors: Donors, generator: Random) -> list[str]:
    """Change one number, as in two entries of a price list. Without any, `words` is unchanged."""
    indices = [index for index, word in enumerate(words) if _DIGITS.search(word)]
    new_words = list(words)
    if indices:
        index = generator.choice(indices)
        new_words[index] = _DIGITS.sub(
            lambda match: str(int(match[0]) + generator.randint(1, 9)), words[index], 1
        )
    return new_words


def _is_name(word: str) -> bool:
    return len(word) > 1 and (word[0].isupper() or word[0].isdigit())


def _scatter_words(words: list[str], donors: Donors, generator: Random) -> list[str]:
    """Replace, insert, repeat or swap scattered words, as poor machine translation does."""
    error_rate = generator.uniform(0.25, 0.5)
    vocabulary = donors.random_words + donors.previous_words or words
    edit = generator.choice(["replace", "replace", "insert", "repeat", "swap"])
    new_words: list[str] = []
    for word in words:
        if generator.random() >= error_rate:
            new_words.append(word)
        elif edit == "replace":
            new_words.append(generator.choice(vocabulary))
        elif edit == "swap":
            new_words.insert(-1, word)
        else:
            new_words += [word, word if edit == "repeat" else generator.choice(vocabulary)]
    return new_words


def _copy_span(words: list[str], donors: Donors, generator: Random) -> list[str]:
    """Replace a run of words by the corresponding run of the other side."""
    span = _sample_span(words, generator)
    scale = len(donors.opposite_words) / max(len(words), 1)
    copied_words = donors.opposite_words[round(span.start * scale) : round(span.stop * scale)]
    return words[: span.start] + copied_words + words[span.stop :]


class NoiseType(NamedTuple):
    """One way to corrupt a pair."""

    name: str  # also the rejection reason of a pair that is classified as this type
    side: int | None  # None chooses a side at random
    corrupt_words: CorruptionFn

    @property
    def changes_form(self) -> bool:
        """Whether it damages the order or the spelling of words, more than the meaning."""
        return self.corrupt_words in (
            _shuffle,
            _garble,
            _rotate_clauses,
            _scatter_words,
            _copy_span,
        )


NOISE_TYPES = (
    NoiseType("misaligned", None, _misalign),
    NoiseType("source incomplete", SOURCE, _truncate),
    NoiseType("target incomplete", TARGET, _truncate),
    NoiseType("source word order", SOURCE, _shuffle),
    NoiseType("target word order", TARGET, _shuffle),
    NoiseType("source garbled", SOURCE, _garble),
    NoiseType("target garbled", TARGET, _garble),
    NoiseType("partly different", None, _replace_part),
    NoiseType("clause order", None, _rotate_clauses),
    NoiseType("source incomplete", SOURCE, _drop_clause),
    NoiseType("target incomplete", TARGET, _drop_clause),
    NoiseType("names differ", None, _swap_names),
    NoiseType("source garbled", SOURCE, _scatter_words),
    NoiseType("target garbled", TARGET, _scatter_words),
    NoiseType("partly untranslated", None, _copy_span),
    NoiseType("numbers differ", None, _change_number),
)
"""The order is that of the stored classifiers' classes."""


def _restore_case_and_punctuation(corrupted: str, original: str) -> str:
    """Copy the initial capital and the final punctuation, so that they do not reveal the label."""
    ending = original[_TRAILING_PUNCTUATION.search(original).start() :]
    corrupted = corrupted.replace(ending or "\n", "", 1)
    corrupted = _TRAILING_PUNCTUATION.sub("", corrupted, 1) + ending
    return corrupted[:1].upper() + corrupted[1:] if original[:1].isupper() else corrupted


def generate_negatives(pairs: Sequence[CalibrationPair], type_count: int) -> list[Negative]:
    """Return deterministic corrupted copies of each pair, by the first `type_count` noise types."""
    generator = Random(0)
    types_per_pair = next(
        count for max_pairs, count in NOISE_TYPES_PER_PAIR.items() if len(pairs) <= max_pairs
    )
    split_pairs = [list(map(_split_sentence, pair.texts)) for pair in pairs]
    negatives = []
    for pair_index, pair in enumerate(pairs):
        for offset in range(min(types_per_pair, type_count)):
            type_index = (pair_index + offset) % type_count
            noise_type = NOISE_TYPES[type_index]
            side = generator.randrange(2) if noise_type.side is None else noise_type.side
            sentence = split_pairs[pair_index][side]
            donors = Donors(
                previous_words=_split_sentence(pair.previous_pair[side]).words,
                random_words=generator.choice(split_pairs)[side].words,
                opposite_words=split_pairs[pair_index][1 - side].words,
            )
            words = noise_type.corrupt_words(sentence.words, donors, generator)
            if noise_type.corrupt_words is _truncate and generator.random() < 0.3:
                # A side is also incomplete if the other side has an additional sentence.
                side = 1 - side
                sentence = split_pairs[pair_index][side]
                words = _split_sentence(pair.previous_pair[side]).words + sentence.words
            elif noise_type.corrupt_words is _drop_clause and generator.random() < 0.4:
                side = 1 - side
                sentence = split_pairs[pair_index][side]
                donors = donors._replace(random_words=generator.choice(split_pairs)[side].words)
                words = _add_clause(sentence.words, donors, generator)
            if not words or words == sentence.words:
                continue
            texts = list(pair.texts)
            corrupted_text = sentence.separator.join(words)
            if generator.random() < 0.5:
                corrupted_text = _restore_case_and_punctuation(corrupted_text, texts[side])
            texts[side] = corrupted_text
            negatives.append(Negative(pair_index, type_index, texts[SOURCE], texts[TARGET]))
    return negatives
