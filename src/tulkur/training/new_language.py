"""Extending a pretrained model's vocabulary with new languages and their characters."""

import logging
import unicodedata
from collections.abc import Sequence

import numpy as np
from anyascii import anyascii

from tulkur.checkpoints.extension import add_language, add_tokens
from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.text.languages import Language
from tulkur.text.tokenizer import Tokenizer
from tulkur.training.multilingual_settings import split_language_pair
from tulkur.training.settings import TrainingSettings

log = logging.getLogger(__name__)
# The RMS of the noise in a new embedding, relative to that of the row that it copies. An exact copy
# would stay indistinguishable from that row while the embeddings are frozen.
EMBEDDING_NOISE = 0.3
TEXT_CATEGORIES = "LMNP"  # Unicode's letters, marks, numbers and punctuation
# All languages use these quotes and dashes, and translation already substitutes unknown ones.
GENERAL_PUNCTUATION = range(0x2000, 0x2070)
MAX_LOGGED_CHARACTERS = 40


def add_new_languages(
    model: Model,
    trained_languages: Sequence[str],
    sample: Sequence[tuple[str, str]],
    settings: TrainingSettings,
) -> Model:
    """Return `model` with a tag for each `new_language`, and the characters of `sample` it lacks.

    Raises:
        TulkurError: If a new language is not among `trained_languages`, or cannot be added.
    """
    original_size = model.source.size
    for value in settings.new_language:
        code, related_code = split_language_pair(value)
        if trained_languages and not any(map(Language(code).has_same_base, trained_languages)):
            raise TulkurError(
                f"--new-language {value}: no corpus is in {code}; their languages are "
                f"{', '.join(sorted(set(trained_languages)))}"
            )
        model = add_language(model, code, related_code)
        log.info("Added %s, starting from %s.", model.source.tokens[-1], related_code)
    if characters := find_missing_characters(model.source, sample):
        template_ids = [_find_template_id(character, model.source) for character in characters]
        model = add_tokens(model, characters, template_ids)
        listed_characters = " ".join(characters[:MAX_LOGGED_CHARACTERS])
        log.info("Added %d characters to the vocabulary: %s", len(characters), listed_characters)
    _perturb_embeddings(model, slice(original_size, model.source.size), settings.seed)
    return model


def find_missing_characters(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> list[str]:
    """Return the characters of `pairs`, after NFKC, that `tokenizer` encodes as unknown."""
    characters: set[str] = set()
    for pair in pairs:
        characters.update(unicodedata.normalize("NFKC", " ".join(pair)))
    return [
        character
        for character in sorted(characters)
        if unicodedata.category(character)[0] in TEXT_CATEGORIES
        and ord(character) not in GENERAL_PUNCTUATION
        and tokenizer.has_unknown_tokens(character)
    ]


def _find_template_id(character: str, tokenizer: Tokenizer) -> int:
    """Return the id of the character's ASCII transliteration, or else of the unknown token."""
    (token_id,) = tokenizer.tokens_to_ids([anyascii(character) or character])
    return token_id


def _perturb_embeddings(model: Model, rows: slice, seed: int) -> None:
    """Add seeded noise to `rows` of the embedding matrices that were extended, in place."""
    generator = np.random.default_rng(seed % 2**63)
    names = model.config.tables if model.source == model.target else model.config.tables[:1]
    for name in dict.fromkeys(names):
        vectors = model.weights[name][rows]
        scales = EMBEDDING_NOISE * np.sqrt(np.square(vectors).mean(axis=1, keepdims=True))
        vectors += scales * generator.standard_normal(vectors.shape, np.float32)
