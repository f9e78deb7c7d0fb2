"""The public `Encoder`: token and sentence vectors from a pretrained model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from tulkur.checkpoints.encoder_registry import locate_encoder
from tulkur.checkpoints.weight_cache import load_cached_model
from tulkur.encoding.model_cache import EncoderSource
from tulkur.encoding.pooling import normalize_rows, pool_states, project_vectors
from tulkur.encoding.settings import EncoderRuntimeSettings, EncoderSettings
from tulkur.encoding.tokenization import JoinedWords, Window, WindowTokenizer, join_words
from tulkur.encoding.workers import EncoderWorkers, Worker
from tulkur.errors import TulkurError
from tulkur.ops.interface import Floats
from tulkur.options import EncoderOptions
from tulkur.text.encoder import EncodedText
from tulkur.utils.fingerprint import Digest
from tulkur.utils.lines import PathLike

BYTES_PER_TOKEN = 4  # of UTF-8, for estimating the size of a batch before it is tokenized
SPECIAL_TOKEN_COUNT = 2


class _Request(NamedTuple):
    """The outputs that a call needs."""

    need_token_vectors: bool
    need_sentence_vectors: bool


class _WindowVectors(NamedTuple):
    """The outputs for one window. One that was not requested has no columns."""

    token_vectors: Floats  # [subwords of the core, width]
    pooled_vector: Floats  # [pooled width]


NO_VECTORS = _WindowVectors(np.zeros((0, 0), np.float32), np.zeros(0, np.float32))


class Encoder:
    """A pretrained BERT or XLM-R model that gives token and sentence vectors.

    Threads may share an encoder. It is pickled as its path and options, and loaded again from them.

    Args:
        model: A directory, or a Hugging Face name such as sentence-transformers/LaBSE.
        **options: The fields of `EncoderRuntimeSettings`.

    Attributes:
        layer: The layer that gives the token vectors, counted from 1.
        layer_count: The number of layers.
        width: The dimension of a token vector.
        sentence_width: The dimension of a sentence vector.

    Raises:
        TulkurError: If the model cannot be loaded, or an option is invalid.
    """

    def __init__(self, model: PathLike, **options: Unpack[EncoderOptions]) -> None:
        settings = EncoderRuntimeSettings(**options)
        self.settings = settings
        source = EncoderSource(model, locate_encoder(model))
        self.path = source.path
        loaded_model = load_cached_model(source, settings)
        self._model = replace(loaded_model, weights={})
        config = loaded_model.config
        self.layer_count = config.encoder_layers
        self.width = config.width
        self.sentence_width = loaded_model.sentence_width
        layer = settings.encoder_layer
        self.layer = loaded_model.default_layer if layer is None else layer
        if self.layer > self.layer_count:
            raise TulkurError(
                f"--encoder-layer: expected 0 to {self.layer_count} for this encoder, got {layer}"
            )
        embedding = loaded_model.embedding
        prefix = embedding.prefix if settings.encoder_prefix is None else settings.encoder_prefix
        self._tokenizer = WindowTokenizer(loaded_model.tokenizer, embedding.max_length, prefix)
        self._workers = EncoderWorkers(loaded_model, settings)

    @property
    def digest(self) -> Digest:
        """Identifies the model by its content, for the fingerprint of a run."""
        return {"sha256": self._model.digest}

    def encode(self, texts: str | Iterable[str], normalize: bool = True) -> Floats:
        """Return the sentence vectors [texts, sentence_width], or one vector for one string.

        With `normalize`, they have unit length, so that a dot product is a cosine.
        """
        if isinstance(texts, str):
            return self.encode([texts], normalize)[0]
        inputs = [JoinedWords(text.strip(), [], []) for text in texts]
        request = _Request(need_token_vectors=False, need_sentence_vectors=True)
        vectors = self._stack_sentence_vectors(self._run_texts(inputs, request))
        return normalize_rows(vectors) if normalize else vectors

    def encode_words(
        self, texts: Sequence[Sequence[str]], need_sentence_vectors: bool = False
    ) -> list[EncodedText]:
        """Encode texts that are split into words, in their original letter case.

        Without `need_sentence_vectors`, the layers above `layer` are not computed.
        """
        if isinstance(texts, str) or any(isinstance(words, str) for words in texts):
            raise TulkurError("expected each of texts to be a list of words, got a string")
        request = _Request(need_token_vectors=True, need_sentence_vectors=need_sentence_vectors)
        results = self._run_texts(list(map(join_words, texts)), request)
        if not need_sentence_vectors:
            return results
        vectors = normalize_rows(self._stack_sentence_vectors(results))
        return [
            result._replace(sentence_vector=vector)
            for result, vector in zip(results, vectors, strict=True)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_encoder, (self.path, self.settings, self._model.digest)

    def _stack_sentence_vectors(self, results: Sequence[EncodedText]) -> Floats:
        vectors = np.array([result.sentence_vector for result in results], np.float32)
        return vectors.reshape(len(results), self.sentence_width)

    def _run_texts(self, texts: Sequence[JoinedWords], request: _Request) -> list[EncodedText]:
        """Encode `texts` on all workers. The sentence vectors are not normalized."""
        results: dict[int, EncodedText] = {}

        def process_batch(worker: Worker, text_indices: list[int]) -> None:
            outputs = self._run_batch(worker, [texts[index] for index in text_indices], request)
            results.update(zip(text_indices, outputs, strict=True))

        token_counts = [
            len(text.text.encode(errors="replace")) / BYTES_PER_TOKEN + SPECIAL_TOKEN_COUNT
            for text in texts
        ]
        depth = self.layer_count if request.need_sentence_vectors else self.layer
        self._workers.run_batches(process_batch, self._workers.plan_batches(token_counts, depth))
        return [results[index] for index in range(len(texts))]

    def _run_batch(
        self, worker: Worker, texts: Sequence[JoinedWords], request: _Request
    ) -> list[EncodedText]:
        """Tokenize and encode `texts`, and merge the windows of each."""
        tokenized_texts = [self._tokenizer.tokenize_text(text.text) for text in texts]
        all_windows = [window for windows, _ in tokenized_texts for window in windows]
        window_outputs = chain.from_iterable(
            self._workers.run_in_parts(
                lambda windows: self._run_pass(worker, windows, request),
                all_windows,
                lambda window: len(window.ids),
            )
        )
        results = []
        pooled_vectors = []
        for text, (windows, encoding) in zip(texts, tokenized_texts, strict=True):
            token_vectors, pooled_vector = _merge_windows(windows, window_outputs)
            word_indices = np.zeros(0, np.int32)
            if request.need_token_vectors:
                text_start = windows[0].text_start
                rows, word_indices = self._tokenizer.map_subwords(text, encoding, text_start)
                token_vectors = token_vectors[rows]
            results.append(EncodedText(token_vectors, word_indices, None))
            pooled_vectors.append(pooled_vector)
        if not request.need_sentence_vectors:
            return results
        vectors = project_vectors(np.array(pooled_vectors, np.float32), self._model)
        return [
            result._replace(sentence_vector=vector)
            for result, vector in zip(results, vectors, strict=True)
        ]

    def _run_pass(
        self, worker: Worker, windows: Sequence[Window], request: _Request
    ) -> list[_WindowVectors]:
        embedding = self._model.embedding
        skips_prefix = bool(self._tokenizer.prefix) and not embedding.pools_prefix
        layers = frozenset([self.layer] if request.need_token_vectors else [])
        need_first_tokens = (
            request.need_sentence_vectors
            and embedding.pooling == ("cls",)
            and not skips_prefix
            and self.layer_count not in layers
        )
        if request.need_sentence_vectors and not need_first_tokens:
            layers |= {self.layer_count}
        sequences = [window.ids for window in windows]
        states = worker.compute_states(sequences, layers, need_first_tokens)
        outputs = []
        start = 0
        for index, window in enumerate(windows):
            rows = slice(start, start + len(window.ids))
            start = rows.stop
            output = NO_VECTORS
            if request.need_token_vectors:
                token_vectors = states.by_layer[self.layer][rows][window.core]
                output = output._replace(token_vectors=token_vectors)
            if states.first_tokens is not None:
                output = output._replace(pooled_vector=states.first_tokens[index])
            elif request.need_sentence_vectors:
                last_states = states.by_layer[self.layer_count][rows]
                first_row = window.text_start if skips_prefix else 0
                parts = [pool_states(last_states, mode, first_row) for mode in embedding.pooling]
                output = output._replace(pooled_vector=np.concatenate(parts))
            outputs.append(output)
        return outputs


def load_encoder(settings: EncoderSettings, **overrides: Unpack[EncoderOptions]) -> Encoder | None:
    """Load the encoder that `settings.encoder` names, or return None if it is unset."""
    if settings.encoder is None:
        return None
    options = {name: getattr(settings, name) for name in EncoderRuntimeSettings.model_fields}
    options.update(overrides)
    return Encoder(settings.encoder, **options)


@lru_cache(maxsize=1)  # a worker process may receive the same encoder with each task
def _restore_encoder(path: Path, settings: EncoderRuntimeSettings, digest: str) -> Encoder:
    encoder = Encoder(path, **settings.model_dump())
    if encoder.digest["sha256"] != digest:
        raise TulkurError(f"the files of the model {path} changed after it was loaded")
    return encoder


def _merge_windows(windows: Sequence[Window], outputs: Iterator[_WindowVectors]) -> _WindowVectors:
    """Take the next output for each of a text's `windows`, and return those of the whole text.

    The token vectors are concatenated, and the pooled vectors are averaged by core size.
    """
    if len(windows) == 1:
        return next(outputs)
    token_vectors, pooled_vectors = zip(*(next(outputs) for _ in windows), strict=True)
    core_sizes = [window.core.stop - window.core.start for window in windows]
    pooled_vector = np.average(pooled_vectors, axis=0, weights=core_sizes)
    return _WindowVectors(np.concatenate(token_vectors), pooled_vector)
