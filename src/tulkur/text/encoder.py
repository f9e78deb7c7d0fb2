"""The interface of a pretrained text encoder, for the packages below the one that runs it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class EncodedText(NamedTuple):
    """The vectors of one text. Special tokens have no row.

    A subword that spans several words has a row for each.
    """

    token_vectors: NDArray[np.float32]  # [subwords, width], from the layer that aligns words best
    word_indices: NDArray[np.int32]  # [subwords], ascending; a word may have no subword
    sentence_vector: NDArray[np.float32] | None  # [width], of unit length


class TextEncoder(Protocol):
    """A multilingual encoder. A text's vectors do not depend on the other texts of the call."""

    def encode_words(
        self, texts: Sequence[Sequence[str]], need_sentence_vectors: bool = False
    ) -> list[EncodedText]:
        """Encode texts that are split into words, in their original letter case.

        Without `need_sentence_vectors`, the layers above the token vectors' are not computed.
        """
