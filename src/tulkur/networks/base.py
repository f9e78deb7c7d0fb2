"""The base of every network: a config that declares the weights, and the `Network` protocol."""

import os
import runpy
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from typing import Any, ClassVar, Literal, Protocol, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from tulkur.errors import TulkurError
from tulkur.networks.framing import Framing
from tulkur.ops.interface import START, Ops, OutputProjection, Tensor, View
from tulkur.ops.parameters import ParameterSpec, Shape, infer_role
from tulkur.settings import Preset, Settings

Tied = Literal["all", "inputs", "output", "none"]
Shapes = dict[str, Shape]

_CONFIG_CLASSES: dict[str, type[NetworkConfig]] = {}
_EMBEDDING_NAMES: dict[Tied, tuple[str, str, str]] = {
    "all": ("embedding", "embedding", "embedding"),
    "inputs": ("embedding", "embedding", "output.weight"),
    "output": ("encoder.embedding", "decoder.embedding", "decoder.embedding"),
    "none": ("encoder.embedding", "decoder.embedding", "output.weight"),
}


class Network(Protocol):
    """A stateless forward pass. `ops` holds the weights, and the views hold the caches."""

    def encode(self, ops: Ops[Tensor, View], source: View, index: int) -> None:
        """Encode source number `index`, and cache in `source` what the decoder reads."""

    def decode(self, ops: Ops[Tensor, View], sources: Sequence[View], target: View) -> Tensor:
        """Return the operand [rows, width] for one or more new tokens of each target sequence."""


class NetworkConfig(Settings):
    """The hyperparameters of a network. Defining a subclass registers it under its `TYPE`."""

    HAS_FLAGS = False
    TYPE: ClassVar[str]
    """The name of the network in --network.type and in a saved model."""
    PRESETS: ClassVar[dict[Preset, dict[str, Any]]] = {"tiny": {}}
    """The field values of each preset, from the smallest to the largest."""
    INITIAL_GAIN: ClassVar[float] = 1.0
    """The scale of the random initial weights, except those of the token embeddings."""

    source_vocabulary: PositiveInt
    """Size of the source vocabulary."""
    target_vocabulary: PositiveInt
    """Size of the target vocabulary."""
    width: PositiveInt
    """Hidden size: the dimension of the embeddings and of the decoder output."""
    encoder_layers: NonNegativeInt = 1
    """Number of encoder layers. 0 makes a decoder-only language model."""
    decoder_layers: PositiveInt = 1
    """Number of decoder layers."""
    sources: int = Field(default=1, ge=1, le=8)
    """Number of sources. Each has a separate encoder, and all share the source vocabulary."""
    factor_vocabularies: tuple[PositiveInt, ...] = ()
    """Vocabulary size of each source factor."""
    tied: Tied = "all"
    """Shared embeddings: source, target and output (all); source and target (inputs); target and
    output (output); or none."""
    output_bias: bool = True
    """Add a bias to the output projection."""
    start_token: int = START
    """Id of the decoder start token. -1 starts from a zero embedding."""
    framing: Framing = Field(default=Framing(), exclude_if=lambda framing: framing.is_empty)
    """Special tokens around the source and before the target. Only an importer sets them."""

    def __init_subclass__(cls) -> None:
        if "TYPE" in vars(cls):
            _CONFIG_CLASSES[cls.TYPE] = cls

    @model_validator(mode="after")
    def _validate_embeddings(self) -> Self:
        ties_inputs = self.tied in ("all", "inputs")
        if ties_inputs and self.source_vocabulary != self.target_vocabulary:
            raise ValueError(
                f"tied={self.tied!r} requires vocabularies of equal size; got source_vocabulary="
                f"{self.source_vocabulary}, target_vocabulary={self.target_vocabulary}"
            )
        if self.is_language_model and (not ties_inputs or self.input_stream_count > 1):
            raise ValueError(
                "a language model (encoder_layers=0) requires tied to be 'all' or 'inputs', "
                f"sources=1 and no factors; got tied={self.tied!r}, sources={self.sources}, "
                f"factor_vocabularies={self.factor_vocabularies}"
            )
        if not START <= self.start_token < self.target_vocabulary:
            raise ValueError(
                f"start_token={self.start_token} is outside the target vocabulary of "
                f"{self.target_vocabulary} tokens"
            )
        bos_tokens = (self.framing.source_bos_token, self.framing.target_bos_token)
        if max(token or 0 for token in bos_tokens) >= self.target_vocabulary:
            raise ValueError(
                f"the BOS ids {bos_tokens} are outside the vocabulary of "
                f"{self.target_vocabulary} tokens"
            )
        return self

    @classmethod
    def preset(cls, name: Preset, vocabulary: int, **overrides: Any) -> Self:
        """Create the config of preset `name`, for a joint vocabulary of `vocabulary` tokens.

        `overrides` replace field values. A name such as `layers` sets both `encoder_layers` and
        `decoder_layers`.
        """
        if name not in cls.PRESETS:
            raise TulkurError(
                f"the network {cls.TYPE} has no preset {name}; "
                f"expected one of {', '.join(cls.PRESETS)}"
            )
        if "framing" in overrides:
            raise TulkurError("framing belongs to a pretrained model; a new network cannot set it")
        fields: dict[str, Any] = {"source_vocabulary": vocabulary, "target_vocabulary": vocabulary}
        fields |= cls._expand_stack_fields(cls.PRESETS[name])
        fields |= cls._expand_stack_fields(overrides)
        return cls(**cls.fill_defaults(fields))

    @classmethod
    def _expand_stack_fields(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Replace `layers` and similar names by the field of each stack, unless that is set."""
        expanded = {}
        explicit = {}
        for name, value in fields.items():
            if name not in cls.model_fields and f"decoder_{name}" in cls.model_fields:
                expanded[f"encoder_{name}"] = value
                expanded[f"decoder_{name}"] = value
            else:
                explicit[name] = value
        return expanded | explicit

    @classmethod
    def fill_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of a new network, with the defaults that depend on other fields."""
        return fields

    def build(self) -> Network:
        """Create the network that this config describes."""
        raise NotImplementedError

    def layer_shapes(self) -> Mapping[str, Shape | ParameterSpec]:
        """Declare every weight except the three embedding matrices and the output bias.

        A value is a `ParameterSpec`, or a plain shape if the name implies the role.
        """
        raise NotImplementedError

    def get_parameter_specs(self) -> dict[str, ParameterSpec]:
        """Return the shape and the role of every weight, by name."""
        source_name, target_name, output_name = self.tables
        declarations: dict[str, Shape | ParameterSpec] = {}
        declarations[source_name] = (self.source_vocabulary, self.width)
        declarations[target_name] = (self.target_vocabulary, self.width)
        declarations[output_name] = (self.target_vocabulary, self.width)
        if self.output_bias:
            declarations["output.bias"] = (self.target_vocabulary,)
        declarations.update(self.layer_shapes())
        specs = {}
        for name, declaration in declarations.items():
            if isinstance(declaration, ParameterSpec):
                specs[name] = declaration
            else:
                role = "embedding" if name in self.tables else infer_role(name)
                specs[name] = ParameterSpec(declaration, role)
        return specs

    def get_shapes(self) -> Shapes:
        """Return the shape of every weight, by name. Matrices are [out_features, in_features]."""
        return {name: spec.shape for name, spec in self.get_parameter_specs().items()}

    def as_json(self) -> dict[str, Any]:
        """Return the JSON object that `read_config` reads."""
        return {"type": self.TYPE} | self.model_dump(mode="json")

    @property
    def is_language_model(self) -> bool:
        """Whether the network has no encoder."""
        return self.encoder_layers == 0

    @property
    def is_tagger(self) -> bool:
        """Whether the network labels each source token, instead of generating a target."""
        return False

    @property
    def output_size(self) -> int:
        """The number of rows of the output projection."""
        return self.target_vocabulary

    @property
    def encoders(self) -> list[str]:
        """The weight name prefix of each encoder. Empty for a language model."""
        if self.is_language_model:
            return []
        return [format_indexed_name("encoder", index) for index in range(self.sources)]

    @property
    def input_stream_count(self) -> int:
        """The number of id sequences in one input: the tokens and the factors of each source."""
        return self.sources * (1 + len(self.factor_vocabularies))

    @property
    def tables(self) -> tuple[str, str, str]:
        """The weight names of the source embedding, target embedding and output projection."""
        return _EMBEDDING_NAMES[self.tied]

    @property
    def head(self) -> OutputProjection:
        """The output projection, which maps the decoder output to logits."""
        _, _, output_name = self.tables
        return OutputProjection(output_name, "output.bias" if self.output_bias else None)

    @property
    def step_token(self) -> int | None:
        """The id that advances hard monotonic attention, or None with soft attention."""
        return None

    def clamp_length(self, length: int) -> int:
        """Return `length`, reduced to the maximum sequence length if the network has one."""
        return length


def get_tying_mode(inputs: bool, output: bool) -> Tied:
    """Return the value of `NetworkConfig.tied`.

    Args:
        inputs: Whether the source and target embeddings are one matrix.
        output: Whether the target embedding and the output projection are one matrix.
    """
    if inputs:
        return "all" if output else "inputs"
    return "output" if output else "none"


def format_indexed_name(name: str, index: int) -> str:
    """Return the name for a zero-based `index`: encoder, encoder2, encoder3."""
    return f"{name}{index + 1}" if index else name


@cache
def _load_plugins(plugin_paths: str) -> None:
    """Import the installed network plug-ins, and run the files in `plugin_paths`."""
    for entry_point in entry_points(group="tulkur.networks"):
        entry_point.load()
    for path in filter(None, plugin_paths.split(os.pathsep)):
        try:
            runpy.run_path(path)
        except OSError as error:
            raise TulkurError(f"$TULKUR_PLUGINS: {error}") from None


def get_config_class(name: str) -> type[NetworkConfig]:
    """Return the config class of the network type `name`, loading plug-ins if it is unknown.

    A saved model holds only the name. The code comes from packages that the user installed, or
    from the files in $TULKUR_PLUGINS.
    """
    if name not in _CONFIG_CLASSES:
        _load_plugins(os.environ.get("TULKUR_PLUGINS", ""))
    if name not in _CONFIG_CLASSES:
        raise TulkurError(
            f"there is no network of type {name}, only {', '.join(sorted(_CONFIG_CLASSES))}. "
            "If a plugin defines it, install the plugin or add its file to $TULKUR_PLUGINS."
        )
    return _CONFIG_CLASSES[name]


def read_config(fields: dict[str, Any]) -> NetworkConfig:
    """Validate the JSON object `fields` with the config class that its "type" selects."""
    fields = dict(fields)
    config_class = get_config_class(fields.pop("type", "transformer"))
    return config_class(**fields)
