"""Synthetic errors in tokenized text (Grundkiewicz et al. 2019)."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from random import Random
from typing import NamedTuple

from tulkur.errors import TulkurError
from tulkur.text.settings import NoiseSettings
from tulkur.utils.manifest import read_manifest, write_manifest

FORMAT = "tulkur-noise"
VERSION = 1
MAX_VOCAB_SIZE = 96_000
MAX_LETTER_RARITY = 2000  # the alphabet has the letters that occur more than once in this many

ErrorPatterns = dict[str, dict[str, float]]
"""For each correct word, the probability of each erroneous replacement of zero or more words."""


def count_words(sentences: Iterable[Sequence[str]]) -> Counter[str]:
    """Count the tokens of `sentences`. The rarest are pruned periodically, which bounds memory."""
    counts = Counter[str]()
    for tokens in sentences:
        counts.update(tokens)
        if len(counts) > 20 * MAX_VOCAB_SIZE:
            counts = Counter(dict(counts.most_common(5 * MAX_VOCAB_SIZE)))
    return counts


@dataclass
class NoiseModel:
    """The words, letters and replacements that synthetic errors are sampled from."""

    insertion_words: list[str]  # most frequent first
    alphabet: str
    confusions: Mapping[str, Sequence[str]]
    error_patterns: ErrorPatterns = field(default_factory=dict)

    @classmethod
    def from_word_counts(
        cls, counts: Counter[str], confusions: Mapping[str, Sequence[str]]
    ) -> NoiseModel:
        """Build a model whose insertion words and alphabet come from the word `counts`."""
        words = [word for word, _ in counts.most_common(MAX_VOCAB_SIZE)]
        alphabetic_words = [word for word in words if word.isalpha()]
        letter_counts = Counter[str]()
        for word in alphabetic_words:
            letter_counts.update(dict.fromkeys(word.lower(), counts[word]))
        total = letter_counts.total()
        letters = [letter for letter, n in letter_counts.items() if MAX_LETTER_RARITY * n > total]
        return cls(alphabetic_words or words, "".join(sorted(letters)), confusions)


class _ReplacementDistribution(NamedTuple):
    cumulative_probabilities: list[float]
    replacements: list[str]


class ErrorGenerator:
    """Adds word-level noise, grammatical errors and typos to sentences, in that order."""

    def __init__(self, noise_model: NoiseModel, settings: NoiseSettings) -> None:
        self.noise_model = noise_model
        self.settings = settings
        # A uniform sample selects the first operation whose threshold it is below, else a swap.
        substitution, deletion, insertion, total = accumulate(settings.operations)
        self._substitution_threshold = substitution / total
        self._deletion_threshold = deletion / total
        self._insertion_threshold = insertion / total
        self._grammar_errors = {
            word: _ReplacementDistribution(
                list(accumulate(value * settings.habit_rate for value in probabilities.values())),
                list(probabilities),
            )
            for word, probabilities in noise_model.error_patterns.items()
            if probabilities and settings.habit_rate
        }

    def __call__(self, tokens: Sequence[str], generator: Random) -> str:
        """Return `tokens` with errors, joined by spaces. The result is empty only if they are."""
        # An error replaces a list element by any text, so the other words keep their indices.
        words = list(tokens)
        if self.settings.error_rate:
            self._add_word_noise(words, generator)
        if self._grammar_errors:
            self._add_grammar_errors(words, generator)
        if self.noise_model.alphabet:
            self._add_typos(words, generator)
        return " ".join(filter(None, words)) or " ".join(tokens)

    def _add_word_noise(self, words: list[str], generator: Random) -> None:
        """Substitute, delete, insert or swap at distinct random indices of `words`, in place."""
        sample = generator.random
        word_count = len(words)
        confusions = self.noise_model.confusions
        insertion_words = self.noise_model.insertion_words
        error_rate = generator.gauss(self.settings.error_rate, self.settings.error_spread)
        indices = list(range(word_count))
        for step in range(min(round(error_rate * word_count), word_count)):
            # A partial Fisher-Yates shuffle: indices[step:] have not been selected yet.
            selection = step + int(sample() * (word_count - step))
            index = indices[selection]
            indices[selection] = indices[step]
            operation = sample()
            if operation < self._substitution_threshold:
                confusion_set = confusions.get(words[index])
                if confusion_set:
                    words[index] = confusion_set[int(sample() * len(confusion_set))]
            elif operation < self._deletion_threshold:
                words[index] = ""
            elif operation < self._insertion_threshold:
                inserted_word = insertion_words[int(sample() * len(insertion_words))]
                words[index] = f"{words[index]} {inserted_word}".lstrip()
            elif index + 1 < word_count:
                words[index], words[index + 1] = words[index + 1], words[index]

    def _add_grammar_errors(self, words: list[str], generator: Random) -> None:
        """Replace elements of `words` according to their error patterns, in place."""
        sample = generator.random
        # Error rates differ between writers. The mean of 1 / inverse_rate_scale is about 1.2.
        inverse_rate_scale = 0.5 / (sample() + 0.12)
        for index, word in enumerate(words):
            if distribution := self._grammar_errors.get(word):
                cumulative_probabilities, replacements = distribution
                random_value = sample() * inverse_rate_scale
                if random_value < cumulative_probabilities[-1]:
                    words[index] = replacements[bisect(cumulative_probabilities, random_value)]

    def _add_typos(self, words: list[str], generator: Random) -> None:
        sample = generator.random
        typo_count = int(self.settings.typo_rate * len(words) + sample())  # stochastic rounding
        for _ in range(typo_count):
            index = int(sample() * len(words))
            if words[index].isalpha():
                words[index] = self._make_typo(words[index], generator)

    def _make_typo(self, word: str, generator: Random) -> str:
        """Return `word` with one letter substituted, deleted, inserted or swapped."""
        alphabet = self.noise_model.alphabet
        index = int(generator.random() * len(word))
        operation = generator.random()
        letter = alphabet[int(generator.random() * len(alphabet))]
        if operation < self._substitution_threshold:
            if word[index].isupper():
                letter = letter.upper()
            return word[:index] + letter + word[index + 1 :]
        if operation < self._deletion_threshold:
            return word[:index] + word[index + 1 :]
        if operation < self._insertion_threshold:
            return word[: index + 1] + letter + word[index + 1 :]
        return word[:index] + word[index + 1 : index + 2] + word[index] + word[index + 2 :]

    def save(self, path: Path) -> None:
        """Write the noise model and the settings to the JSON file `path`."""
        fields = {
            "settings": self.settings.model_dump(include=set(NoiseSettings.model_fields)),
            "material": {
                "words": self.noise_model.insertion_words,
                "alphabet": self.noise_model.alphabet,
                "confusions": dict(self.noise_model.confusions),
                "habits": self.noise_model.error_patterns,
            },
        }
        write_manifest(path, FORMAT, VERSION, fields, indent=None)

    @classmethod
    def load(cls, path: Path) -> ErrorGenerator:
        """Read a generator that `save` wrote."""
        fields = read_manifest(path, FORMAT, VERSION)
        try:
            stored = fields["material"]
            noise_model = NoiseModel(
                stored["words"], stored["alphabet"], stored["confusions"], stored.get("habits", {})
            )
            return cls(noise_model, NoiseSettings(**fields["settings"]))
        except (KeyError, TypeError) as error:
            raise TulkurError(f"{path} has a missing or invalid key: {error}") from None
