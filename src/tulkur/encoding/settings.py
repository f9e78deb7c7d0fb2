"""The options of a text encoder."""

from pydantic import NonNegativeInt

from tulkur.settings import InferenceSettings, Name


class EncoderRuntimeSettings(InferenceSettings):
    """How a text encoder is run."""

    HELP_GROUP = "Encoder"

    encoder_layer: NonNegativeInt | None = None
    """Encoder layer that gives the token vectors. Default: a middle layer, chosen by model type."""
    encoder_prefix: str | None = None
    """Text to put before each input of the encoder. Default: the model's, such as E5's query:."""


class EncoderSettings(EncoderRuntimeSettings):
    """The optional text encoder of a command."""

    HELP_GROUP = "Encoder"

    encoder: Name | None = None
    """Multilingual text encoder, as a directory or a name such as sentence-transformers/LaBSE."""
