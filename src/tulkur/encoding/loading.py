"""Loads the encoder of a command that starts quickly without one."""

from typing import TYPE_CHECKING

from tulkur.encoding.settings import EncoderSettings

if TYPE_CHECKING:
    from tulkur.encoding.encoder import Encoder


def load_optional_encoder(settings: EncoderSettings) -> Encoder | None:
    """Like `load_encoder`, but the inference engine is imported only if an encoder is named."""
    if settings.encoder is None:
        return None
    from tulkur.encoding.encoder import load_encoder

    return load_encoder(settings)
