"""`estimate_quality`: quality estimation for translations that have no reference."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

from tulkur.encoding.encoder import Encoder
from tulkur.encoding.settings import EncoderRuntimeSettings
from tulkur.errors import TulkurError
from tulkur.filtering.quality.baseline import measure_baseline
from tulkur.filtering.quality.scorer import QualityScorer
from tulkur.filtering.quality.settings import EstimationSettings
from tulkur.formats.corpus import Corpus, CorpusFiles
from tulkur.options import EstimationOptions
from tulkur.text.language_id import detect_wrong_language, get_identifier_code, load_identifier
from tulkur.text.words import split_words
from tulkur.utils.iterators import count_pair_characters, iter_chunks
from tulkur.utils.lines import PathLike

CHUNK_SIZE = 256  # pairs
MAX_WORD_COUNT = 2000  # on one side, since every word is compared with every other
WRONG_LANGUAGE_FACTOR = 0.2  # an encoder rates a translation into any language highly


def estimate_quality(
    corpus: CorpusFiles | Iterable[Sequence[str]],
    encoder: PathLike | Encoder,
    **options: Unpack[EstimationOptions],
) -> Iterator[float | None]:
    """Yield a score from 0 to 1 for each (source, translation), or None if both are blank.

    The pairs are read in chunks, and a score does not depend on the other pairs.

    Args:
        corpus: An iterable of pairs, one corpus file, or a source file and a translation file.
        encoder: A multilingual sentence encoder, or its directory or Hugging Face name.
        **options: The fields of `EstimationSettings`.

    Raises:
        TulkurError: If an item is not two strings, or a side has over `MAX_WORD_COUNT` words.
    """
    settings = EstimationSettings(**options)
    pairs = _open_pairs(corpus, settings)
    encoder_options = {
        name: getattr(settings, name)
        for name in sorted(settings.model_fields_set & EncoderRuntimeSettings.model_fields.keys())
    }
    if not isinstance(encoder, Encoder):
        encoder = Encoder(encoder, **encoder_options)
    elif encoder_options:
        raise TulkurError(
            f"encoder is already loaded, so {', '.join(encoder_options)} has no effect"
        )
    scorer = QualityScorer(encoder, measure_baseline(encoder), CHUNK_SIZE)
    return _iter_scores(pairs, scorer, settings)


def _open_pairs(corpus: Any, settings: EstimationSettings) -> Iterable[Sequence[str]]:
    """Open `corpus` if it is one or two paths."""
    paths = corpus if isinstance(corpus, Sequence) and not isinstance(corpus, str) else [corpus]
    is_path = bool(paths) and isinstance(paths[0], str | os.PathLike)
    return Corpus(paths, settings) if is_path else corpus


def _iter_scores(
    pairs: Iterable[Sequence[str]], scorer: QualityScorer, settings: EstimationSettings
) -> Iterator[float | None]:
    valid_pairs = (_validate_pair(pair, number) for number, pair in enumerate(pairs, 1))
    for chunk in iter_chunks(valid_pairs, CHUNK_SIZE, count_pair_characters):
        scores = scorer.score_pairs(chunk)["quality"]
        languages = pairs.reader.languages if isinstance(pairs, Corpus) else settings.langs
        target_code = get_identifier_code(languages[1]) if languages else None
        if target_code and target_code in load_identifier().codes:
            scores[detect_wrong_language(chunk, [None, target_code])] *= WRONG_LANGUAGE_FACTOR
        for pair, score in zip(chunk, scores.tolist(), strict=True):
            yield score if any(pair) else None


def _validate_pair(pair: Any, pair_number: int) -> tuple[str, str]:
    """Return the stripped source and target of `pair`."""
    is_pair = isinstance(pair, Sequence) and not isinstance(pair, str) and len(pair) >= 2
    if not is_pair or not all(isinstance(text, str) for text in pair[:2]):
        raise TulkurError(f"pair {pair_number}: expected two strings, got {pair!r:.80}")
    for text in pair[:2]:
        if len(text) > MAX_WORD_COUNT and (word_count := len(split_words(text))) > MAX_WORD_COUNT:
            raise TulkurError(
                f"pair {pair_number} has {word_count} words on one side, and the limit is "
                f"{MAX_WORD_COUNT}; split it into sentences"
            )
    return pair[0].strip(), pair[1].strip()
