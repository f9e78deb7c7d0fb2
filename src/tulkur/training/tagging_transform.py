"""The data transform for an edit tagger: from a pair of sentences to subwords and their tags."""

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.tagger_model import get_tagger_config, load_subword_tokenizer
from tulkur.text.edit_tags import TagVocabulary
from tulkur.text.subword_spans import find_subword_spans
from tulkur.text.tag_conversion import compute_tags
from tulkur.training.batches import ExampleTransform
from tulkur.training.dataset import Example


class TaggingTransform:
    """Applies `make_pair`, and then replaces the target by the tag id of each source subword.

    The subwords of a word share its loss weight, which is `edit_weight` unless the word is kept.
    """

    def __init__(self, model: Model, make_pair: ExampleTransform, edit_weight: float) -> None:
        self.model = model
        self.make_pair = make_pair
        self.edit_weight = edit_weight
        self.config = get_tagger_config(model)
        self.vocabulary = TagVocabulary(self.config.tags)
        self.tokenizer = load_subword_tokenizer(model)

    def __call__(self, example: Example, random_key: int) -> Example:
        """Return the tagged example. `random_key` seeds `make_pair`."""
        example = self.make_pair(example, random_key)
        source, target = (
            self.model.source.decode(ids[:-1].tolist()).split()
            for ids in (example.source, example.target)
        )
        ids, starts, ends = find_subword_spans(self.tokenizer, source)
        keep_id = self.vocabulary.keep_id
        tag_ids = np.full(len(ids), keep_id, np.int32)
        weights = np.zeros(len(ids), np.float32)
        for tag, start, end in zip(compute_tags(source, target), starts, ends, strict=True):
            tag_id, *_ = self.vocabulary.find_ids(tag)
            weights[start:end] = 1 / (end - start)
            if tag_id != keep_id:
                tag_ids[start:end] = tag_id
        weights[tag_ids != keep_id] *= self.edit_weight
        if len(example.weights):
            weights *= example.weights.mean()
        length = self.config.max_positions
        return Example(np.array(ids[:length], np.int32), tag_ids[:length], weights[:length])
