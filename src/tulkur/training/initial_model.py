"""The model before the first update: loaded for fine-tuning, or newly initialized."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.registry import load_model
from tulkur.errors import TulkurError
from tulkur.networks.initialization import initialize_weights
from tulkur.ops.interface import Floats
from tulkur.text.tokenizer import Tokenizer
from tulkur.training.held_out import CorpusStatistics
from tulkur.training.hyperparameters import Hardware, choose_network_config, choose_vocab_size
from tulkur.training.parameters import find_adapted_names, find_frozen_names
from tulkur.training.settings import TrainingSettings
from tulkur.training.vocabulary import (
    learn_factor_vocabularies,
    learn_vocabulary,
    strip_source_factors,
)
from tulkur.utils.lines import read_lines

log = logging.getLogger(__name__)


def load_pretrained_model(settings: TrainingSettings) -> Model | None:
    """Load the `init` model, if there is one, and check the options that depend on it."""
    if not settings.init:
        return None
    model = load_model(settings.init)
    if settings.language_model and not model.config.is_language_model:
        raise TulkurError(f"{settings.init} is a translation model; leave out --language-model")
    find_frozen_names(model.config, settings.freeze)  # raises if a pattern is invalid
    if settings.lora_rank:
        find_adapted_names(model.config, settings.freeze)  # raises if there is none
    check_objective_support(model, settings)
    return model


def check_objective_support(model: Model, settings: TrainingSettings) -> None:
    """Raise `TulkurError` if `model` does not support the requested guided alignment or risk."""
    if model.config.is_tagger and (
        settings.guided_alignment or settings.risk or settings.lora_rank
    ):
        raise TulkurError(
            "an edit tagger does not support --guided-alignment, --risk or --lora-rank"
        )
    if settings.guided_alignment and (model.config.is_language_model or model.config.step_token):
        raise TulkurError("--guided-alignment needs a network with soft attention to a source")
    if settings.risk and model.config.is_language_model:
        raise TulkurError("--risk needs a translation model")


def load_vocabulary_model(settings: TrainingSettings) -> Model | None:
    """Load the `vocabulary` or `decoder_init` model, whose vocabulary a new model reuses."""
    name = settings.vocabulary or settings.decoder_init
    return load_model(name) if name else None


def create_model(
    statistics: CorpusStatistics,
    settings: TrainingSettings,
    hardware: Hardware,
    language_tokens: Sequence[str],
) -> Model:
    """Return a new model, with a vocabulary and a size that suit the corpus.

    A vocabulary that is learned here has one id for each of `language_tokens`.
    """
    corpus_tokens = statistics.estimated_token_count
    # The vocabulary size is not known yet, and does not affect the number of sources.
    source_count = choose_network_config(settings, hardware, 1000, corpus_tokens).sources
    vocabulary_model = load_vocabulary_model(settings)
    if vocabulary_model:
        tokenizer = vocabulary_model.target
        if vocabulary_model.source != tokenizer and not settings.language_model:
            raise TulkurError(
                f"--vocabulary {settings.vocabulary} has separate source and target vocabularies; "
                "expected a joint vocabulary"
            )
    else:
        vocab_size = settings.vocabulary_size or choose_vocab_size(corpus_tokens)
        pairs = strip_source_factors(statistics.sample, source_count, settings.factors)
        tokenizer = learn_vocabulary(pairs, vocab_size, language_tokens)
    if vocabulary_model and len(vocabulary_model.factors) == settings.factors:
        factor_tokenizers = vocabulary_model.factors
    else:
        factor_tokenizers = learn_factor_vocabularies(statistics.sample, settings.factors)
    factor_sizes = [factor_tokenizer.size for factor_tokenizer in factor_tokenizers]
    config = choose_network_config(settings, hardware, tokenizer.size, corpus_tokens, factor_sizes)

    language_model = vocabulary_model if settings.decoder_init else None
    if language_model:
        if not language_model.config.is_language_model:
            raise TulkurError(f"--decoder-init {settings.decoder_init} is not a language model")
        layer_count = settings.network.get("encoder_layers", language_model.config.decoder_layers)
        config = language_model.config.replace(encoder_layers=layer_count)
    weights = initialize_weights(config, settings.seed)
    if language_model:
        for name, weight in language_model.weights.items():
            if weight.shape == weights[name].shape:
                weights[name] = weight
    elif settings.embeddings:
        load_pretrained_embeddings(weights[config.tables[0]], tokenizer, settings.embeddings)
    model = Model(config, weights, tokenizer, tokenizer, factors=factor_tokenizers)
    if vocabulary_model and tokenizer.language_tokens:
        model.metadata["language_tokens"] = []  # this model has not been trained on any yet
    return model


def load_pretrained_embeddings(embeddings: Floats, tokenizer: Tokenizer, path: Path) -> None:
    """Overwrite rows of `embeddings` [vocab_size, hidden_size] with the word vectors at `path`.

    The vectors are reduced by PCA to at most `hidden_size` dimensions, and scaled to the standard
    deviation of `embeddings`.
    """
    vectors_by_id = _read_word_vectors(path, tokenizer)
    if len(vectors_by_id) < 2:
        raise TulkurError(f"{path} has no vectors for the words of the corpus")
    vectors = np.stack(list(vectors_by_id.values()))
    centered = vectors - vectors.mean(axis=0)
    left_vectors, singular_values, _ = np.linalg.svd(centered, full_matrices=False)
    reduced = (left_vectors * singular_values)[:, : embeddings.shape[1]]
    scale = embeddings.std() / max(reduced.std(), 1e-9)
    embeddings[list(vectors_by_id), : reduced.shape[1]] = reduced * scale
    log.info("%s gives %d of the %d embeddings.", path, len(vectors_by_id), len(embeddings))


def _read_word_vectors(path: Path, tokenizer: Tokenizer) -> dict[int, Floats]:
    """Return vectors by token id. An entry of the file may be a word or a subword."""
    token_ids = {token: token_id for token_id, token in enumerate(tokenizer.tokens)}
    vectors: dict[int, Floats] = {}
    for line_number, line in enumerate(read_lines(path), 1):
        word, *values = line.split() or [""]
        token_id = token_ids.get(f"▁{word}", token_ids.get(word))
        if token_id is None or token_id in vectors or len(values) < 2:  # word2vec's header has 1
            continue
        try:
            vector = np.array(values, np.float32)
        except ValueError:
            vector = np.full(1, np.nan, np.float32)
        first_vector = next(iter(vectors.values()), vector)
        if len(vector) != len(first_vector) or not np.isfinite(vector).all():
            raise TulkurError(
                f"{path}, line {line_number}: expected a word and its vector's numbers"
            )
        vectors[token_id] = vector
    return vectors
