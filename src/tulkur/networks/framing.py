"""The special tokens that BART, mBART and NLLB put around a source and before a target.

Outside the scorer and the training batch, a source is always `[*tags, *text, EOS]` and a target
`[*text, EOS]`. A model with language tags has two: the target language's, then the source
language's. The direction therefore travels with the source, and search needs no knowledge of it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from tulkur.ops.interface import Floats
from tulkur.settings import Settings


class FramedSource(NamedTuple):
    """What the two stacks read before the decoder predicts the first target token."""

    encoder_ids: list[int]
    decoder_ids: list[int]  # the start token, and then any forced token


class Framing(Settings):
    """The special tokens of a pretrained network. The default has none."""

    HAS_FLAGS = False

    source_bos_token: NonNegativeInt | None = None
    """Id that precedes each source, as in BART."""
    target_bos_token: NonNegativeInt | None = None
    """Id that is forced after the decoder's start token, as in BART."""
    source_tag: Literal["first", "last"] | None = None
    """Position of the source language's tag: before the text, or after EOS as in mBART-25."""
    starts_with_target_tag: bool = False
    """Whether the target language's tag replaces the start token, as in mBART-25. Otherwise it is
    forced after that token."""
    omits_source_eos: bool = False
    """Whether the encoder reads a source without its EOS, as in OpenNMT."""

    @property
    def is_empty(self) -> bool:
        """Whether the stacks read the source and the target as they are."""
        tokens = (self.source_bos_token, self.target_bos_token, self.source_tag)
        return tokens == (None, None, None) and not self.omits_source_eos

    @property
    def forced_token_count(self) -> int:
        """The number of decoder inputs between the start token and the target: 0 or 1."""
        forces_tag = self.source_tag is not None and not self.starts_with_target_tag
        return 1 if forces_tag or self.target_bos_token is not None else 0

    @property
    def source_shift(self) -> int:
        """The position of a text token in the encoder, minus its index in the source."""
        if self.source_tag is not None:
            return -1 if self.source_tag == "first" else -2
        return 0 if self.source_bos_token is None else 1

    def frame_source(self, source: Sequence[int], start_token: int) -> FramedSource:
        """Return the encoder's input for `source`, and the decoder's inputs before the target."""
        if self.omits_source_eos:
            source = _remove_eos(source)
        if self.source_tag is None:
            encoder_ids = [self.source_bos_token, *source]
            decoder_ids = [start_token, self.target_bos_token]
            return FramedSource(_drop_missing(encoder_ids), _drop_missing(decoder_ids))
        target_tag, *tagged_text = source
        if self.source_tag == "last":
            tagged_text = tagged_text[1:] + tagged_text[:1]
        if self.starts_with_target_tag:
            return FramedSource(tagged_text, [target_tag])
        return FramedSource(tagged_text, [start_token, target_tag])

    def unframe_attention(self, attention: Floats) -> Floats:
        """Convert attention [rows, encoder positions] to attention [rows, source indices]."""
        if self.omits_source_eos:
            attention = np.pad(attention, ((0, 0), (0, 1)))
        if self.source_shift >= 0:
            return attention[:, self.source_shift :]
        return np.pad(attention, ((0, 0), (-self.source_shift, 0)))


def _remove_eos(source: Sequence[int]) -> Sequence[int]:
    """Remove the last id of each stream, unless it is the only one. A negative id ends a stream."""
    if len(source) == 1 or source[1] < 0:
        return source
    return [token_id for token_id, next_id in pairwise(source) if next_id >= 0]


def _drop_missing(ids: Sequence[int | None]) -> list[int]:
    return [token_id for token_id in ids if token_id is not None]
