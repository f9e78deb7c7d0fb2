"""Translates and scores text with one model or an ensemble."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, cast, overload

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.model_files import list_model_files
from tulkur.encoding.loading import load_optional_encoder
from tulkur.errors import TulkurError
from tulkur.formats.inline_markup import DocumentStatistics
from tulkur.ops.interface import Floats
from tulkur.options import DecodingOptions, DocumentOptions, TranslateOptions, TranslatorOptions
from tulkur.settings import check_option_names, list_corpus_files
from tulkur.text.glossary import Glossary
from tulkur.text.settings import DocumentFormat
from tulkur.translation import documents
from tulkur.translation.directory_result import DirectoryResult
from tulkur.translation.engine import InferenceEngine
from tulkur.translation.loading import (
    ModelName,
    find_default_model,
    get_default_beam_size,
    load_models,
    make_absolute,
    resolve_build_directory,
)
from tulkur.translation.pair_encoding import encode_pairs
from tulkur.translation.pipeline import TranslationPipeline
from tulkur.translation.remote.settings import (
    RemoteSettings,
    build_local_model_error,
    is_remote_address,
)
from tulkur.translation.results import MemoryMatch, Translation
from tulkur.translation.segmentation import Segmenter
from tulkur.translation.settings import DecodingSettings, ModelSettings
from tulkur.translation.streaming import log_flagged_lines, stream_token_scores, stream_translations
from tulkur.utils.lines import PathLike, is_stream

if TYPE_CHECKING:
    from tulkur.translation.remote.engine import RemoteEngine
    from tulkur.translation.remote.model import RemoteModel
    from tulkur.translation.remote.pipeline import RemotePipeline

type Terms = Mapping[str, str]


class Translator:
    """Keyword options are the fields of `ModelSettings`, and defaults for `DecodingSettings`.

    `model` may be the address of an OpenAI-compatible server, which takes `RemoteSettings` too.
    The output directory of `build` is its model, with its corpus as a translation memory.
    `glossary` may also be a mapping of terms. Calls from several threads are serialized. A pickled
    translator holds the paths of its models, and loads them again when it is unpickled.
    """

    def __init__(
        self, model: ModelName | Sequence[ModelName] = (), **keywords: Unpack[TranslatorOptions]
    ) -> None:
        check_option_names(keywords, ModelSettings, DecodingSettings, RemoteSettings)
        options: dict[str, Any] = dict(keywords)
        self.decoding = DecodingSettings(**_pop_options(options, DecodingSettings.model_fields))
        self.remote_settings = RemoteSettings(**_pop_options(options, RemoteSettings.model_fields))
        terms = options.pop("glossary") if isinstance(options.get("glossary"), Mapping) else None
        self.settings = ModelSettings(**options)
        names = [model] if isinstance(model, str | os.PathLike | Model) else model
        names = names or [find_default_model(self.settings)]
        self._pickled_names = list(map(make_absolute, names))
        names, self._build_corpora = resolve_build_directory(names)
        self._model_names = list(map(make_absolute, names))
        self.is_remote = any(map(is_remote_address, names))
        if self.is_remote:
            self._create_remote_engine(names)
        else:
            self._create_local_engine(names)
        self._model = self.engine.model
        self._target = self.engine.target
        self._encoder = load_optional_encoder(self.settings)
        self._create_pipeline()
        if terms := terms or self.settings.glossary:
            self.use_glossary(terms)
        if self.settings.memory or self.settings.post_edits or self._list_build_corpora():
            self.use_memory(self.settings.memory or (), self.settings.post_edits)

    def _create_local_engine(self, names: Sequence[ModelName]) -> None:
        self.remote_settings.reject_remote_options()
        models = load_models(names, self.settings)
        beam_size = get_default_beam_size(models)
        if beam_size and "beam" not in self.decoding.model_fields_set:
            self.decoding = self.decoding.replace(beam=beam_size)
        self._prompt_formats = [
            model.prompt_format for model in models if not model.config.is_language_model
        ]
        self.engine: InferenceEngine = InferenceEngine(models, self.settings)
        self.is_language_model = all(model.config.is_language_model for model in models)
        self._chunk_size = min(1024 * self.engine.workers.threads, 16384)
        if self.engine.workers.may_use_gpu:
            self._chunk_size = max(self._chunk_size, 4096)

    def _create_remote_engine(self, names: Sequence[ModelName]) -> None:
        from tulkur.translation.remote.engine import RemoteEngine
        from tulkur.translation.remote.pipeline import check_settings

        if len(names) > 1:
            raise build_local_model_error("an ensemble")
        check_settings(self.settings, self.decoding)
        self.engine = RemoteEngine(str(names[0]), self.remote_settings)
        self._prompt_formats = []
        self.is_language_model = False
        self._chunk_size = self.remote_settings.remote_concurrency

    @property
    def device(self) -> str:
        """The current device. With `device="auto"`, a large job moves from the CPU to a GPU."""
        return "remote" if self.is_remote else self.engine.workers.device

    @property
    def precision(self) -> str:
        return "remote" if self.is_remote else self.engine.workers.precision

    @property
    def remote_model(self) -> RemoteModel:
        """The model on the server, which only a translator with `is_remote` has."""
        return cast("RemoteEngine", self.engine).remote_model

    def _create_pipeline(self) -> None:
        settings = self.settings
        for prompt_format in self._prompt_formats[1:]:  # each model checks the direction
            prompt_format.resolve(
                settings.source_language, settings.target_language, settings.source_prefix
            )
        self.pipeline: TranslationPipeline
        if self.is_remote:
            from tulkur.translation.remote.pipeline import RemotePipeline

            self.pipeline = RemotePipeline(cast("RemoteEngine", self.engine), settings)
        else:
            segmenter = Segmenter(self._model, settings, self._target.max_tokens)
            self.pipeline = TranslationPipeline(self.engine, segmenter)
        self.pipeline.restorer.encoder = self._encoder
        self._segmenter = self.pipeline.segmenter
        self.prompt = self._segmenter.prompt
        self.languages = (self.prompt.source_language, self.prompt.target_language)
        """The source and target language, each None if it is unknown."""

    def __repr__(self) -> str:
        names = ["<Model>" if isinstance(name, Model) else str(name) for name in self._model_names]
        source, target = self.languages
        return (
            f"Translator({', '.join(map(repr, names))}, source_language={source!r}, "
            f"target_language={target!r}, device={self.device!r}, precision={self.precision!r})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.settings.model_dump(exclude_unset=True, exclude={"glossary"})
        options |= self.decoding.model_dump(exclude_unset=True)
        options |= self.remote_settings.get_remote_options()
        return partial(type(self), self._pickled_names, **options), (), [self.pipeline.glossary]

    def __setstate__(self, state: list[Glossary | None]) -> None:
        (self.pipeline.glossary,) = state

    def __copy__(self) -> Self:
        """Return a translator that shares this one's weights and workers."""
        translator = object.__new__(type(self))
        vars(translator).update(vars(self))
        translator.pipeline = copy.copy(self.pipeline)
        return translator

    def with_languages(self, source_language: str | None, target_language: str | None) -> Self:
        """Return a translator for another direction that shares the weights.

        It has no glossary and no translation memory.
        """
        translator = copy.copy(self)
        translator.settings = self.settings.replace(
            source_language=source_language,
            target_language=target_language,
            glossary=None,
            memory=None,
            post_edits=None,
        )
        translator._create_pipeline()
        return translator

    def with_terms(self, terms: Terms) -> Self:
        """Return a translator that shares the weights, and prefers `terms` to its glossary."""
        translator = copy.copy(self)
        translator._set_glossary(Glossary(terms.items(), fallback=self.pipeline.glossary))
        return translator

    @contextmanager
    def open_resumable(self, output_path: PathLike) -> Iterator[Self]:
        """Yield a translator that stores a remote model's answers in a file beside `output_path`.

        The file is deleted if the block succeeds. Otherwise the next call reuses its answers. For
        a local model, or an output that is not a file, this yields the translator itself.
        """
        if not self.is_remote or is_stream(output_path):
            yield self
            return
        from tulkur.translation.remote.cache import open_answer_cache

        translator = copy.copy(self)
        with open_answer_cache(Path(output_path)) as cache:
            cast("RemotePipeline", translator.pipeline).answer_cache = cache
            yield translator

    def use_glossary(self, terms: PathLike | Terms) -> None:
        """Replace the glossary with a file's terms, or with a mapping of terms."""
        if isinstance(terms, Mapping):
            self._set_glossary(Glossary(terms.items()))
        else:
            from tulkur.formats.dictionary import read_glossary_entries

            entries = read_glossary_entries(terms, self.languages, self.settings.glossary_encoding)
            self._set_glossary(Glossary(entries, str(terms)))
            self.settings = self.settings.replace(glossary=Path(terms))

    def _set_glossary(self, glossary: Glossary) -> None:
        if self._model.config.input_stream_count > 1:
            raise TulkurError("a model with several sources or factors takes no --glossary")
        self.pipeline.glossary = glossary

    def use_memory(
        self,
        corpora: PathLike | Sequence[PathLike | Sequence[PathLike]] = (),
        post_edits: PathLike | None = None,
        encoding: str | None = None,
    ) -> None:
        """Replace the translation memory. The arguments are those of the options of these names."""
        from tulkur.translation.memory.storage import group_corpus_files
        from tulkur.translation.memory.translation_memory import TranslationMemory

        if self._model.config.input_stream_count > 1:
            raise TulkurError("a model with several sources or factors takes no --memory")
        if not (self.prompt.is_complete or self.is_language_model):
            raise TulkurError("--memory requires one direction; choose it with --from and --to")
        encoding = encoding or self.settings.memory_encoding
        settings = self.settings.replace(
            memory=corpora, post_edits=post_edits, memory_encoding=encoding
        )
        self.pipeline.memory = TranslationMemory(
            [*self._list_build_corpora(), *group_corpus_files(settings.memory or ())],
            self.languages,
            encoding,
            post_edits,
        )
        self.settings = settings

    def _list_build_corpora(self) -> list[list[PathLike]]:
        """Return the corpora of a build directory, if this is the direction of its model."""
        if not self._build_corpora:
            return []
        trained_prompt = self._model.prompt_format.resolve(None, None, None)
        is_trained_direction = trained_prompt.prefix == self.prompt.prefix
        return [[path] for path in self._build_corpora if is_trained_direction]

    def add_post_edit(self, source: str, target: str) -> None:
        """Append a translation to the file `post_edits`. It counts at once, in every process."""
        memory = self.pipeline.memory
        if not (memory and memory.post_edits):
            raise TulkurError("adding a post-edit requires a file for them; give --post-edits")
        memory.post_edits.append(source, target)

    def find_exact_match(self, text: str) -> MemoryMatch | None:
        """Return the memory's entry that differs from `text` at most in tags and numbers."""
        exact_match = self.pipeline.memory and self.pipeline.memory.find_exact_match(text)
        return exact_match.match if exact_match else None

    @overload
    def translate(  # type: ignore[overload-overlap]
        self,
        text: str,
        *,
        warn: bool = True,
        glossary: Terms | None = None,
        **options: Unpack[TranslateOptions],
    ) -> str: ...
    @overload
    def translate(
        self,
        text: Iterable[str],
        *,
        warn: bool = True,
        glossary: Terms | None = None,
        **options: Unpack[TranslateOptions],
    ) -> list[str]: ...
    def translate(
        self,
        text: str | Iterable[str],
        *,
        warn: bool = True,
        glossary: Terms | None = None,
        **keywords: Unpack[TranslateOptions],
    ) -> str | list[str]:
        """Return the best translation of a line, or of each of many. `warn` logs flagged lines."""
        options: dict[str, Any] = dict(keywords)
        documents.reject_stream_options(options, "translate")
        if isinstance(options.get("prefixes"), str):
            options["prefixes"] = [options["prefixes"]]
        results = self.stream(text, warn=warn, glossary=glossary, **options)
        texts = [best.text for best, *_ in results]
        return texts[0] if isinstance(text, str) else texts

    def translate_document[Content: (str, bytes)](
        self,
        text: Content,
        format: DocumentFormat,
        *,
        glossary: Terms | None = None,
        **options: Unpack[DocumentOptions],
    ) -> Content:
        """Change only its translatable text. Also takes the fields of `DocumentSettings`."""
        translator = self.with_terms(glossary) if glossary else self
        return documents.translate_document(translator, text, format, options)

    def translate_file(
        self,
        path: PathLike,
        out: PathLike,
        format: DocumentFormat | None = None,
        encoding: str | None = None,
        *,
        glossary: Terms | None = None,
        **options: Unpack[DocumentOptions],
    ) -> DocumentStatistics:
        """Translate a document into `out`, and return the counts of its units.

        The suffix of `path` gives the default `format`. The translations that an existing catalog
        or resource file `out` has are kept.
        """
        translator = self.with_terms(glossary) if glossary else self
        return documents.translate_file(translator, path, out, format, encoding, options)

    def translate_directory(
        self,
        path: PathLike,
        out: PathLike,
        format: DocumentFormat | Literal["text"] | None = None,
        encoding: str | None = None,
        **options: Unpack[DocumentOptions],
    ) -> DirectoryResult:
        """Translate the new and changed documents below `path` into the directory `out`.

        `format` selects the files of one format. A file that cannot be translated does not stop
        the others: it is logged, and listed in the result's `failed`.
        """
        from tulkur.translation.directories import translate_directory

        return translate_directory(self, path, out, format, encoding, options)

    def list_model_identifiers(self) -> list[str]:
        """Return what distinguishes each model, beyond the content of `list_input_files`."""
        from tulkur.checkpoints.digest import compute_model_digest

        if self.is_remote:
            return [self.remote_model.digest]
        return [
            compute_model_digest(name)["sha256"] if isinstance(name, Model) else Path(name).name
            for name in self._model_names
        ]

    def list_input_files(self) -> list[Path]:
        """Return the files that the translations depend on, which no output may replace."""
        names = [os.fspath(name) for name in self._model_names if not isinstance(name, Model)]
        paths: list[Path | None] = [*list_model_files([*names, self.settings.encoder])]
        paths += [*(self.settings.vocabs or ()), self.settings.glossary]
        paths += [self.remote_settings.remote_prompt, self.settings.post_edits]
        paths += [*list_corpus_files(self.settings.memory), *self._build_corpora]
        if self.settings.shortlist:
            paths.append(Path(self.settings.shortlist))
        return [path for path in paths if path and path.exists()]

    def stream(
        self,
        lines: Iterable[str],
        *,
        prefixes: Iterable[str] | None = None,
        live: bool = False,
        warn: bool = True,
        glossary: Terms | None = None,
        **options: Unpack[DecodingOptions],
    ) -> Iterator[list[Translation]]:
        """Each line's translations, best first, in input order and in bounded memory.

        With `live`, a thread reads the lines, and each is answered without waiting for the next.
        `warn` logs the lines whose translation has `flags`. `prefixes` has for each line the words
        that its translation must start with, or none. `glossary` is `with_terms` for this call.
        """
        if self.is_language_model:
            raise TulkurError(
                "a language model only scores text; add a translation model to translate with it"
            )
        settings = self.decoding.replace(**options)
        translator = self.with_terms(glossary) if glossary else self
        lines = [lines] if isinstance(lines, str) else lines
        results = stream_translations(translator, lines, prefixes, settings, self._chunk_size, live)
        yield from log_flagged_lines(results) if warn else results

    def score(self, pairs: Iterable[Sequence[str]]) -> list[float | None]:
        """log P(target | source) of each pair, and None for one that is blank on both sides."""
        return [sum(scores) if scores else None for scores in self.token_scores(pairs)]

    def token_scores(self, pairs: Iterable[Sequence[str]]) -> Iterator[list[float]]:
        """The log-probability of each target token, the end token included, as a stream."""
        return stream_token_scores(self.engine, self._encode_pairs, pairs, self._chunk_size)

    def score_tokens(self, pairs: Iterable[Sequence[str]]) -> tuple[list[list[int]], list[Floats]]:
        """Each target's ids and their log-probabilities. An over-long side counts by its start."""
        max_tokens = self._target.max_tokens
        encoded = self._encode_pairs(pairs)
        cropped = [(source[:max_tokens], target[:max_tokens]) for source, target in encoded]
        return [target for _, target in cropped], self.engine.score_targets(cropped)[0]

    def has_unknown_tokens(self, word: str) -> bool:
        """Whether the model's vocabulary cannot spell this source word."""
        return self._model.source.has_unknown_tokens(word)

    def encode_pair(self, source: str, target: str) -> tuple[list[int], list[int]]:
        """Return the source and target ids, each with its end token, without splitting sentences.

        Spans that both sides have are masked as in training. A language model ignores `source`.
        """
        return self._encode_pairs([(source, target)])[0]

    def _encode_pairs(self, pairs: Iterable[Sequence[str]]) -> list[tuple[list[int], list[int]]]:
        if self.is_remote:
            raise build_local_model_error("scoring or plotting")
        return encode_pairs(self._segmenter, pairs)


def _pop_options(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}
