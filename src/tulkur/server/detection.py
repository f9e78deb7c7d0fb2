"""Language identification for requests that do not name their language."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tulkur.text import language_id as identifier
from tulkur.text.languages import Language

MAX_SAMPLE_LENGTH = 2000
MIN_RELIABLE_BYTES = 20
# Log-probability bonuses, per square root of the text's bytes.
CANDIDATE_BONUS = 1.0
PREFERRED_BONUS = 0.5


class Detection(NamedTuple):
    """The result of `detect_language`."""

    language: Language
    confidence: float
    """From 0 to 1. It is 0 for a text without letters."""


def start_loading_identifier() -> None:
    """Load the language identifier in the background."""
    identifier.preload_identifier()


def detect_language(
    text: str,
    candidates: Sequence[Language],
    preferred_languages: Sequence[Language] = (),
    *,
    is_restricted: bool = False,
) -> Detection:
    """Return the likeliest language of `text`, or the first candidate if it has no letters.

    A candidate wins unless another language is far likelier, and always if `is_restricted` or the
    text is a few ASCII words. `preferred_languages` get a further bonus.
    """
    first_letter_index = next((index for index, char in enumerate(text) if char.isalpha()), None)
    if first_letter_index is None:
        return Detection(candidates[0], 0.0)
    sample = text[first_letter_index : first_letter_index + MAX_SAMPLE_LENGTH]
    (scores,), (byte_count,) = identifier.score_languages([sample])
    codes = identifier.load_identifier()[1]
    is_candidate = np.isin(codes, list(map(identifier.get_identifier_code, candidates)))
    scores[is_candidate] += CANDIDATE_BONUS
    scores[np.isin(codes, list(map(identifier.get_identifier_code, preferred_languages)))] += (
        PREFERRED_BONUS
    )
    is_ambiguous = sample.isascii() and byte_count < MIN_RELIABLE_BYTES
    if is_restricted or is_ambiguous:
        if not is_candidate.any():
            return Detection(candidates[0], 0.0)
        scores[~is_candidate] = -np.inf
    best_code = codes[scores.argmax()]
    confidence = 1 / np.exp((scores - scores.max()) * np.sqrt(byte_count)).sum()
    matches = (
        language for language in candidates if identifier.get_identifier_code(language) == best_code
    )
    return Detection(next(matches, Language(best_code)), float(confidence))
