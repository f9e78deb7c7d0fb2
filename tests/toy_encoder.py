"""A text encoder that knows the toy languages, for tests that need meaningful similarities."""

import zlib

import numpy as np
from factories import LEXICON

from tulkur.text.encoder import EncodedText

WIDTH = 128


class ToyEncoder:
    """Gives a word and its translation in `lexicon` one random vector. `+` separates subwords."""

    layer = 1

    def __init__(self, lexicon=LEXICON):
        self.lexicon = lexicon
        self.digest = {"sha256": str(zlib.crc32(repr(lexicon).encode()))}
        self.batches = []

    def encode_words(self, texts, need_sentence_vectors=False):
        self.batches.append(texts)
        return [self._encode_text(words) for words in texts]

    def _encode_text(self, words):
        vectors = []
        word_indices = []
        for index, word in enumerate(words):
            for subword in filter(None, word.lower().split("+")):
                seed = zlib.crc32(self.lexicon.get(subword, subword).encode())
                vectors.append(np.random.default_rng(seed).normal(size=WIDTH))
                word_indices.append(index)
        token_vectors = np.array(vectors, np.float32).reshape(-1, WIDTH)
        return EncodedText(token_vectors, np.array(word_indices, np.int32), None)


def install_encoder(monkeypatch, lexicon=LEXICON):
    """Make every value of the option `encoder` load one `ToyEncoder`, and return it."""
    encoder = ToyEncoder(lexicon)
    monkeypatch.setattr("tulkur.encoding.encoder.Encoder", lambda *_, **__: encoder)
    return encoder
