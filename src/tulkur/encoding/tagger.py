"""Running an edit tagger: the probability of each edit tag for each word of a sentence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tulkur.checkpoints.encoder_model import EncoderModel
from tulkur.checkpoints.registry import locate_model
from tulkur.checkpoints.weight_cache import load_cached_model
from tulkur.encoding.model_cache import TaggerSource
from tulkur.encoding.workers import EncoderWorkers
from tulkur.ops.interface import Floats
from tulkur.settings import InferenceSettings
from tulkur.text.edit_tags import TagVocabulary
from tulkur.text.subword_spans import find_subword_spans
from tulkur.text.tag_conversion import compute_tags
from tulkur.utils.lines import PathLike


class TagLogOdds(NamedTuple):
    """A tagger's output for one sentence."""

    words: Sequence[str]
    values: Floats  # [words + 1, tags]: the log-probability of each tag, minus that of keep

    def compute_log_normalizers(self) -> Floats:
        """Return [words + 1]: what turns a row of `values` into log-probabilities if subtracted."""
        max_values = self.values.max(axis=1)
        return max_values + np.log(np.exp(self.values - max_values[:, None]).sum(axis=1))


class Tagger:
    """Runs the encoder and the classifier of `split_tagger`'s result."""

    def __init__(self, model: EncoderModel, settings: InferenceSettings) -> None:
        self.tokenizer = model.tokenizer
        self.tokenizer.encode_special_tokens = True
        self.vocabulary = TagVocabulary(model.tags)
        self.workers = EncoderWorkers(model, settings)
        self._max_length = model.config.max_positions
        weight = model.head_weights["weight"]
        bias = model.head_weights["bias"]
        self._weight = weight - weight[self.vocabulary.keep_id]
        self._bias = bias - bias[self.vocabulary.keep_id]

    def compute_log_odds(self, sentences: Sequence[Sequence[str]]) -> list[TagLogOdds]:
        """Tag lists of words. One that exceeds the encoder's maximum length gets the prior."""
        spans = [find_subword_spans(self.tokenizer, words) for words in sentences]

        def classify_words(index: int, states: Floats) -> TagLogOdds:
            ids, starts, ends = spans[index]
            word_states = np.zeros((len(starts), states.shape[1]), np.float32)
            if len(ids) == len(states):
                positions = np.arange(len(ids))
                is_in_word = (starts[:, None] <= positions) & (positions < ends[:, None])
                word_states[:] = is_in_word @ states / (ends - starts)[:, None]
            return TagLogOdds(sentences[index], word_states @ self._weight.T + self._bias)

        sequences = [sentence.ids[: self._max_length] for sentence in spans]
        return self.workers.map_last_states(sequences, classify_words)

    def compute_cross_entropy(self, pairs: Sequence[tuple[str, str]]) -> float:
        """Return the mean loss of the tags that turn each tokenized source into its target."""
        losses = []
        results = self.compute_log_odds([source.split() for source, _ in pairs])
        for output, (_, target) in zip(results, pairs, strict=True):
            tags = compute_tags(output.words, target.split())
            tag_ids = [self.vocabulary.find_ids(tag)[0] for tag in tags]
            log_odds = output.values[np.arange(len(tags)), tag_ids]
            losses.append(output.compute_log_normalizers() - log_odds)
        return float(np.concatenate(losses).mean())


def load_tagger(name: PathLike, settings: InferenceSettings) -> Tagger:
    """Load the edit tagger in the directory `name`. In int8, it is read through the cache."""
    return Tagger(load_cached_model(TaggerSource(name, locate_model(name)), settings), settings)
