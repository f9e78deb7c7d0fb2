"""Puts the similarities of different encoders on one scale, as BERTScore's baseline rescaling does.

Unrelated sentences have a cosine of about 0.2 in LaBSE and 0.7 in E5. A few model-written
translations measure an encoder's range, so that no score depends on the other pairs of a corpus.
"""

import logging
from typing import NamedTuple

import numpy as np

from tulkur.alignment.similarity import compute_word_similarities
from tulkur.text.encoder import EncodedText, TextEncoder
from tulkur.text.words import split_words

log = logging.getLogger(__name__)
MIN_RANGE = 1e-4
MIN_RETRIEVAL_ACCURACY = 0.7
REFERENCE_PAIRS = (
    (
        "The museum stays closed on Mondays during the winter months.",
        "Das Museum bleibt in den Wintermonaten montags geschlossen.",
    ),
    (
        "She forgot her keys at the office and had to call a neighbour.",
        "Elle a oublié ses clés au bureau et a dû appeler un voisin.",
    ),
    (
        "Add the flour slowly and stir until the dough is smooth.",
        "Añade la harina poco a poco y remueve hasta que la masa quede lisa.",
    ),
    (
        "The government promised to lower taxes for small businesses.",
        "Правительство пообещало снизить налоги для малого бизнеса.",
    ),
    (
        "Click this button to save your changes before you leave the page.",
        "Fai clic su questo pulsante per salvare le modifiche prima di uscire dalla pagina.",
    ),
    (
        "Heavy rain flooded several villages along the river last night.",
        "A chuva forte inundou várias aldeias ao longo do rio ontem à noite.",
    ),
    (
        "Our team lost the final match, but the fans were proud.",
        "Nasza drużyna przegrała mecz finałowy, ale kibice byli dumni.",
    ),
    (
        "Do not take this medicine if you are allergic to milk.",
        "Gebruik dit geneesmiddel niet als u allergisch bent voor melk.",
    ),
)


class SimilarityRange(NamedTuple):
    """The typical similarity of unrelated sentences, and that of translations."""

    unrelated: float
    translation: float

    def rescale[Values: (float, np.ndarray)](self, similarities: Values) -> Values:
        """Map `unrelated` to 0 and `translation` to 1."""
        return (similarities - self.unrelated) / max(self.translation - self.unrelated, MIN_RANGE)


class EncoderBaseline(NamedTuple):
    """An encoder's ranges of similarity."""

    sentences: SimilarityRange
    words: SimilarityRange  # of a word's best match in the other sentence


def compute_cosine(source: EncodedText, target: EncodedText) -> float:
    """Return the cosine of two texts that were encoded with `need_sentence_vectors`."""
    assert source.sentence_vector is not None
    assert target.sentence_vector is not None
    return float(source.sentence_vector @ target.sentence_vector)


def measure_baseline(encoder: TextEncoder) -> EncoderBaseline:
    """Encode `REFERENCE_PAIRS`. Logs a warning if `encoder` cannot match their sides."""
    texts = [split_words(text) for pair in REFERENCE_PAIRS for text in pair]
    encoded_texts = list(zip(encoder.encode_words(texts, True), map(len, texts), strict=True))
    pair_count = len(REFERENCE_PAIRS)
    cosines = np.zeros((pair_count, pair_count))
    best_similarities = np.zeros((pair_count, pair_count))
    for row, (source, source_length) in enumerate(encoded_texts[::2]):
        for column, (target, target_length) in enumerate(encoded_texts[1::2]):
            cosines[row, column] = compute_cosine(source, target)
            matrix = compute_word_similarities(source, target, source_length, target_length)
            best_similarities[row, column] = np.mean([*matrix.max(axis=0), *matrix.max(axis=1)])
    retrieved_count = np.count_nonzero(cosines.argmax(axis=0) == np.arange(pair_count))
    if retrieved_count < MIN_RETRIEVAL_ACCURACY * pair_count:
        log.warning(
            "The encoder matches only %d of %d sample translations, so its scores are unreliable. "
            "Use a multilingual sentence encoder, such as sentence-transformers/LaBSE.",
            retrieved_count,
            pair_count,
        )
    return EncoderBaseline(_compute_range(cosines), _compute_range(best_similarities))


def _compute_range(similarities: np.ndarray) -> SimilarityRange:
    """`similarities` is [pairs, pairs], with the translations on its diagonal."""
    is_translation = np.eye(len(similarities), dtype=bool)
    return SimilarityRange(
        unrelated=float(similarities[~is_translation].mean()),
        translation=float(similarities[is_translation].mean()),
    )
