"""The options of `estimate`."""

from tulkur.encoding.settings import EncoderRuntimeSettings
from tulkur.text.settings import CorpusSettings


class EstimationSettings(EncoderRuntimeSettings, CorpusSettings):
    """The options of `estimate_quality`."""
