"""An edit tagger: a text encoder with a classifier over edit tags for each token."""

from collections.abc import Sequence
from typing import Self, override

from pydantic import model_validator

from tulkur.networks.encoder import STACK, EncoderConfig, TransformerEncoder
from tulkur.ops.interface import Ops, OutputProjection, Tensor, View
from tulkur.ops.parameters import ParameterSpec
from tulkur.text.edit_tags import KEEP, UNKNOWN, EditTag

# Fine-tuning takes small steps, and the classifier starts from zero. Scaling its input gives it a
# learning rate that is this many times larger.
CLASSIFIER_SCALE = 32.0


class TaggerConfig(EncoderConfig):
    """The sizes of an encoder, and the tags that its classifier predicts."""

    TYPE = "tagger"

    tags: tuple[EditTag, ...]
    """The edit tag of each output class."""

    @model_validator(mode="after")
    def _validate_tags(self) -> Self:
        if not {KEEP, UNKNOWN}.issubset(self.tags):
            raise ValueError("expected tags to include keep and unknown")
        return self

    @override
    def build(self) -> TransformerTagger:
        return TransformerTagger(self)

    @property
    @override
    def head(self) -> OutputProjection:
        return OutputProjection("output.weight", "output.bias", CLASSIFIER_SCALE)

    @property
    @override
    def output_size(self) -> int:
        return len(self.tags)

    @property
    @override
    def is_tagger(self) -> bool:
        return True

    @override
    def get_parameter_specs(self) -> dict[str, ParameterSpec]:
        return super().get_parameter_specs() | {
            "output.weight": ParameterSpec((len(self.tags), self.width), "embedding"),
            "output.bias": ParameterSpec((len(self.tags),), "bias"),
        }

    def get_encoder_config(self) -> EncoderConfig:
        """Return the config without the classifier."""
        return EncoderConfig(**self.model_dump(exclude={"tags"}))


class TransformerTagger(TransformerEncoder):
    """The forward pass for training, whose decoder input is the source and whose target is tags.

    Inference runs the same layers as a `TransformerEncoder`.
    """

    @override
    def encode(self, ops: Ops[Tensor, View], source: View, index: int) -> None:
        """Do nothing, since `decode` attends to no other sequence."""

    @override
    def decode(self, ops: Ops[Tensor, View], sources: Sequence[View], target: View) -> Tensor:
        """Return the encoder output [rows, width] for the tokens of `target`."""
        sublayers = self._build_encoder_sublayers(ops, STACK, target)
        return self._run_stack(ops, STACK, ops.embed(self.embeddings[STACK]), sublayers)
