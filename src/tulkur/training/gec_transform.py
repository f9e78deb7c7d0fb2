"""The data transform for grammatical error correction (GEC): synthetic errors and edit weights."""

import random
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Indel

from tulkur.checkpoints.model import Model
from tulkur.networks.inputs import split_streams
from tulkur.ops.interface import Floats, Ints
from tulkur.text.noise import ErrorGenerator
from tulkur.training.batches import ExampleTransform
from tulkur.training.dataset import Example


def compute_edit_weights(source: Ints, target: Ints, edit_weight: float) -> Floats:
    """Return loss weights [len(target)]: 1 for a token copied from `source`, else `edit_weight`.

    Copied tokens are found with a diff (Junczys-Dowmunt et al. 2018).
    """
    weights = np.full(len(target), edit_weight, np.float32)
    for opcode in Indel.opcodes(source.tolist(), target.tolist()):
        if opcode.tag == "equal":
            weights[opcode.dest_start : opcode.dest_end] = 1
    return weights


class GecTransform:
    """Generates an example's source from its target, applies `augment`, and weights the edits.

    With no `noise_path` and an `edit_weight` of 1, it only applies `augment`.
    """

    def __init__(
        self,
        model: Model,
        augment: ExampleTransform,
        noise_path: Path | None,
        edit_weight: float,
        max_length: int,
    ) -> None:
        self.model = model
        self.augment = augment
        self.error_generator = ErrorGenerator.load(noise_path) if noise_path else None
        self.edit_weight = edit_weight
        self.max_length = max_length

    def __call__(self, example: Example, random_key: int) -> Example:
        """Return the transformed example. `random_key` seeds the errors and the augmentation."""
        model = self.model
        if self.error_generator and len(example.source) == 1:  # monolingual: the source is EOS
            words = model.target.decode(example.target[:-1].tolist()).split()
            text = model.source_prefix + self.error_generator(words, random.Random(random_key))
            source_ids = [*model.source.encode(text)[: self.max_length - 1], model.source.eos_id]
            example = example._replace(source=np.array(source_ids, np.int32))
        example = self.augment(example, random_key)
        if self.edit_weight == 1:
            return example
        weights = compute_edit_weights(
            split_streams(example.source)[0], example.target, self.edit_weight
        )
        if len(example.weights):
            weights = weights * example.weights
        return example._replace(weights=weights)
