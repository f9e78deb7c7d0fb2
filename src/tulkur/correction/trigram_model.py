"""A word trigram model with interpolated Kneser-Ney smoothing (Chen and Goodman 1999).

Counting learns the local word combinations of a text in seconds. A small neural model that is
trained from scratch still lacks many of them after an hour.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from safetensors.numpy import save
from xxhash import xxh3_64_intdigest

from tulkur.checkpoints.parsing import read_safetensors
from tulkur.errors import TulkurError
from tulkur.utils.lines import write_bytes
from tulkur.utils.manifest import read_manifest, write_manifest

FORMAT = "tulkur-trigrams"
VERSION = 1
CONFIG_FILENAME = "trigrams.json"
TENSORS_FILENAME = "trigrams.safetensors"

ORDER = 3
DISCOUNT = 0.8
MIN_WORD_COUNT = 2
MIN_TRIGRAM_COUNT = 2  # 1 triples the size of the model, and hardly raises its scores
MAX_TRAINING_TOKENS = 20_000_000  # counting takes about 60 bytes for each
UNKNOWN_WORD_PENALTY = 5.0  # in nats, since the unknown word stands for many words
ID_BITS = 21  # the key of an n-gram is the concatenation of its word ids
# The word with index i in the vocabulary has the id FIRST_WORD_ID + i.
START_ID, END_ID, UNKNOWN_ID, FIRST_WORD_ID = range(4)


class _NgramTable(NamedTuple):
    """The n-grams of one length."""

    keys: np.ndarray  # [n-grams], sorted
    probabilities: np.ndarray  # [n-grams], discounted
    context_keys: np.ndarray  # [contexts], sorted
    backoff_weights: np.ndarray  # [contexts]: the probability mass for the shorter n-grams


class TrigramModel:
    """Scores lists of words, regardless of their case."""

    def __init__(self, vocabulary: np.ndarray, tables: Sequence[_NgramTable]) -> None:
        self.vocabulary = vocabulary  # [words]: their sorted hashes
        self.tables = tables  # of the unigrams, the bigrams and the trigrams

    @classmethod
    def train(cls, sentences: Iterable[Sequence[str]]) -> Self:
        """Count the first `MAX_TRAINING_TOKENS` of `sentences`, which must not be empty."""
        hashes = np.fromiter(islice(_iter_hashes(sentences), MAX_TRAINING_TOKENS), np.int64)
        words, word_counts = np.unique(hashes[hashes >= FIRST_WORD_ID], return_counts=True)
        frequent = np.argsort(-word_counts, kind="stable")[: 2**ID_BITS - FIRST_WORD_ID]
        vocabulary = np.sort(words[frequent[word_counts[frequent] >= MIN_WORD_COUNT]])
        keys = _compute_keys(_convert_to_ids(hashes, vocabulary))
        tables = []
        for length in range(ORDER, 0, -1):
            # The count of a shorter n-gram is that of the distinct words before it.
            keys, counts = np.unique(_get_suffixes(keys, length), return_counts=True)
            tables.append(_build_table(keys, counts, MIN_TRIGRAM_COUNT if length == ORDER else 1))
        return cls(vocabulary, tables[::-1])

    def compute_log_probs(self, sentences: Sequence[Sequence[str]]) -> np.ndarray:
        """Return the log-probability [sentences] of each list of words, with its end."""
        hashes = np.fromiter(_iter_hashes(sentences), np.int64)
        keys = _compute_keys(_convert_to_ids(hashes, self.vocabulary))
        probabilities = np.full(len(keys), 1 / (len(self.vocabulary) + FIRST_WORD_ID - END_ID))
        for length, table in enumerate(self.tables, 1):
            ngrams = _get_suffixes(keys, length)
            probabilities *= _look_up(
                ngrams >> ID_BITS, table.context_keys, table.backoff_weights, 1
            )
            probabilities += _look_up(ngrams, table.keys, table.probabilities, 0)
        penalties = UNKNOWN_WORD_PENALTY * (_get_suffixes(keys, 1) == UNKNOWN_ID)
        starts = np.cumsum([0, *(len(words) + 1 for words in sentences)])[:-1]
        return np.add.reduceat(np.log(probabilities) - penalties, starts)

    def compute_gains(self, pairs: Sequence[tuple[Sequence[str], Sequence[str]]]) -> list[float]:
        """Return how much more probable the second list of words is than the first, in nats."""
        log_probs = self.compute_log_probs(list(chain.from_iterable(pairs)))
        return list(map(float, log_probs[1::2] - log_probs[::2]))

    def save(self, directory: Path) -> None:
        """Write the model into `directory`. The manifest is last, and marks it as complete."""
        tensors = {"vocabulary": self.vocabulary}
        for length, table in enumerate(self.tables, 1):
            tensors |= {f"{length}.{name}": values for name, values in table._asdict().items()}
        directory.mkdir(exist_ok=True)
        with write_bytes(directory / TENSORS_FILENAME) as file:
            file.write(save(tensors))
        write_manifest(directory / CONFIG_FILENAME, FORMAT, VERSION, {})

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read a model that `save` wrote."""
        read_manifest(directory / CONFIG_FILENAME, FORMAT, VERSION)
        tensors = read_safetensors(directory / TENSORS_FILENAME)
        try:
            tables = [
                _NgramTable(*(tensors[f"{length}.{name}"] for name in _NgramTable._fields))
                for length in range(1, ORDER + 1)
            ]
            return cls(tensors["vocabulary"], tables)
        except KeyError as error:
            raise TulkurError(f"{directory / TENSORS_FILENAME} lacks the tensor {error}") from None


def _iter_hashes(sentences: Iterable[Sequence[str]]) -> Iterator[int]:
    """Yield for each sentence the start ids, a hash above all ids for each word, and the end id."""
    for words in sentences:
        yield from [START_ID] * (ORDER - 1)
        for word in words:
            yield xxh3_64_intdigest(word.lower().encode(errors="replace")) >> 1 | FIRST_WORD_ID
        yield END_ID


def _convert_to_ids(hashes: np.ndarray, vocabulary: np.ndarray) -> np.ndarray:
    word_ids = _look_up(hashes, vocabulary, FIRST_WORD_ID + np.arange(len(vocabulary)), UNKNOWN_ID)
    return np.where(hashes < FIRST_WORD_ID, hashes, word_ids)


def _compute_keys(ids: np.ndarray) -> np.ndarray:
    """Return the key of the trigram that ends at each of `ids`, except at the start ids."""
    keys = ids[:-2] << 2 * ID_BITS | ids[1:-1] << ID_BITS | ids[2:]
    return np.compress(ids[2:] != START_ID, keys)


def _get_suffixes(keys: np.ndarray, length: int) -> np.ndarray:
    return keys & (1 << length * ID_BITS) - 1


def _build_table(keys: np.ndarray, counts: np.ndarray, min_count: int) -> _NgramTable:
    """Return the n-grams that have `min_count`. The mass of the others goes to the backoff."""
    _, contexts = np.unique(keys >> ID_BITS, return_inverse=True)
    probabilities = (counts - DISCOUNT) / np.bincount(contexts, counts)[contexts]
    is_kept = counts >= min_count
    keys = keys[is_kept]
    probabilities = probabilities[is_kept]
    context_keys, contexts = np.unique(keys >> ID_BITS, return_inverse=True)
    backoff_weights = 1 - np.bincount(contexts, probabilities)
    return _NgramTable(
        keys, probabilities.astype(np.float32), context_keys, backoff_weights.astype(np.float32)
    )


def _look_up(queries: np.ndarray, keys: np.ndarray, values: np.ndarray, default: int) -> np.ndarray:
    """Return the value of each of `queries` among the sorted `keys`, or `default`."""
    if not len(keys):
        return np.full(len(queries), default)
    indices = np.searchsorted(keys, queries).clip(max=len(keys) - 1)
    return np.where(keys[indices] == queries, values[indices], default)
