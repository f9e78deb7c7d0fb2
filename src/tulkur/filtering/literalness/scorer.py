"""The scoring pass of `prune`, which stores one file for each chunk of pairs."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tulkur.alignment.aligner import MAX_WORD_COUNT, Aligner, WordPair
from tulkur.alignment.similarity import ENCODER_BATCH_SIZE
from tulkur.alignment.symmetrize import symmetrize
from tulkur.encoding.loading import load_optional_encoder
from tulkur.errors import TulkurError
from tulkur.filtering.link_features import SOURCE, TARGET, LinkFeatures
from tulkur.filtering.literalness.analysis import AnalyzedSentence, Analyzer, LemmatizerAnalyzer
from tulkur.filtering.literalness.apertium import ApertiumAnalyzer, ApertiumMode
from tulkur.filtering.literalness.measures import (
    REJECTION_REASONS,
    MeasuredChunk,
    compute_measures,
    count_oov_words,
    list_chunk_paths,
    remove_outdated_chunks,
)
from tulkur.filtering.literalness.names import exclude_listed_names, find_name_lists
from tulkur.filtering.literalness.reproducibility import (
    AnalyzedChunk,
    OverlapFn,
    compute_gloss_overlaps,
    create_dictionary_overlap_fn,
    create_translation_overlap_fn,
)
from tulkur.filtering.literalness.settings import PruningSettings
from tulkur.formats.corpus import Corpus
from tulkur.formats.dictionary import read_dictionary, read_lemma_table
from tulkur.formats.reader import MALFORMED
from tulkur.text.lemmas import Lemmatizer
from tulkur.utils.iterators import count_pair_characters, iter_chunks
from tulkur.utils.lines import UNDECODABLE, read_lines
from tulkur.utils.parallel import Pool
from tulkur.utils.progress import track_progress

if TYPE_CHECKING:
    from tulkur.encoding.encoder import Encoder

log = logging.getLogger(__name__)
CHUNK_SIZE = 2048
FIRST_PAIR_COUNT = 2000
MAX_CHARACTER_COUNT = 20 * MAX_WORD_COUNT
Row = tuple[str, str, str]
"""A source, its target, and its line of the `mt_output` file or else an empty string."""
EMPTY_ROW = ("", "", "")


class CorpusInfo(NamedTuple):
    """Everything that a worker needs to know about the corpus."""

    first_pairs: list[tuple[str, str]]
    is_tokenized: bool
    languages: tuple[str, str] | None


def read_corpus_info(corpus: Corpus, settings: PruningSettings) -> CorpusInfo:
    """Read the start of `corpus`. The options in `settings` override what it declares."""
    first_pairs = [(pair.source, pair.target) for pair in islice(corpus, FIRST_PAIR_COUNT)]
    is_tokenized = corpus.is_fast_align if settings.tokenized is None else settings.tokenized
    return CorpusInfo(first_pairs, is_tokenized, settings.langs or corpus.reader.languages)


def _find_rejection_reason(source: str, target: str) -> str:
    if not source.strip() or not target.strip():
        return "empty"
    if MALFORMED in source:
        return "malformed"
    if UNDECODABLE in source or UNDECODABLE in target:
        return "does not decode"
    if max(len(source), len(target)) > MAX_CHARACTER_COUNT:
        return "too long"
    return "untranslated copy" if source.split() == target.split() else ""


def _make_paths_absolute(settings: PruningSettings) -> PruningSettings:
    """Return settings that are valid on Ray workers, which start in another directory."""

    def make_absolute(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(make_absolute, value))
        return str(Path(value).absolute()) if value and Path(value).exists() else value

    options = ("dictionary", "model", "encoder", "apertium_dir", "lemmas")
    return settings.replace(**{name: make_absolute(getattr(settings, name)) for name in options})


class LiteralnessScorer:
    """Aligns pairs, and compares each target with a machine translation of its source."""

    def __init__(self, corpus_info: CorpusInfo, settings: PruningSettings) -> None:
        self.corpus_info = corpus_info
        self.settings = settings
        self.apertium_mode: ApertiumMode | None = None
        if settings.apertium:
            self.apertium_mode = ApertiumMode(settings.apertium, settings.apertium_dir)
        self.has_external_system = any(
            (settings.mt_output, settings.model, settings.apertium, settings.dictionary)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments: each worker loads the lemmatizers and the models itself."""
        worker_settings = _make_paths_absolute(self.settings).replace(threads=1)
        return LiteralnessScorer, (self.corpus_info, worker_settings)

    @cached_property
    def encoder(self) -> Encoder | None:
        return load_optional_encoder(self.settings)

    @cached_property
    def analyzers(self) -> list[Analyzer]:
        """The analyzers of the source and the target."""
        mode = self.apertium_mode
        return [
            self._create_analyzer(SOURCE, mode),
            self._create_analyzer(TARGET, mode.find_reverse_mode() if mode else None),
        ]

    def _create_analyzer(self, side: int, mode: ApertiumMode | None) -> Analyzer:
        """`mode` is the Apertium mode that translates from the language of `side`."""
        table_name = self.settings.lemmas[side] if self.settings.lemmas else "none"
        if mode and table_name == "none":
            tagger_pipeline = mode.build_tagger_pipeline()
            if tagger_pipeline:
                return ApertiumAnalyzer(mode, tagger_pipeline)
        languages: Sequence[str] | None = self.corpus_info.languages
        if not languages and self.apertium_mode:
            languages = self.apertium_mode.name.split("-")
        # The gloss uses the aligner's stems, so it needs no lemmatizer for the language.
        language = languages[side] if languages and self.has_external_system else None
        lemmas = None
        if table_name != "none":
            lemmas = read_lemma_table(table_name, self.settings.encoding)
        lemmatizer = Lemmatizer(language, lemmas, table_name)
        return LemmatizerAnalyzer(lemmatizer, self.corpus_info.is_tokenized)

    @cached_property
    def overlap_fn(self) -> OverlapFn | None:
        """The comparison with the external MT system. Without one, the aligner's gloss is used."""
        settings = self.settings
        source_analyzer, target_analyzer = self.analyzers
        if settings.mt_output:
            return create_translation_overlap_fn(None, target_analyzer)
        if self.apertium_mode:
            return create_translation_overlap_fn(self.apertium_mode.translate, target_analyzer)
        if settings.model:
            from tulkur.translation.translator import Translator

            source_language, target_language = settings.langs or (None, None)
            translator = Translator(
                settings.model,
                source_language=source_language,
                target_language=target_language,
                source_prefix=settings.source_prefix,
                threads=settings.threads,
                device=settings.device,
                precision=settings.precision,
                beam=1,
            )
            return create_translation_overlap_fn(
                translator.translate, target_analyzer, translator.has_unknown_tokens
            )
        if settings.dictionary:
            info = self.corpus_info
            entries = read_dictionary(
                settings.dictionary, settings.encoding, info.first_pairs, info.languages
            )
            lemmatized_entries = [
                ("".join(source.lemmas), "".join(target.lemmas))
                for source, target in zip(*self._analyze_pairs(entries), strict=True)
            ]
            return create_dictionary_overlap_fn(
                [*entries, *lemmatized_entries], source_analyzer, target_analyzer
            )
        return None

    def describe_method(self) -> str:
        """Return the report's sentences on the MT system, the lemmas and the symmetrization."""
        settings = self.settings
        if settings.mt_output:
            system = f"the translations in {settings.mt_output}"
        elif settings.model:
            system = f"the model {settings.model}"
        elif settings.apertium:
            system = f"Apertium's {settings.apertium}"
        elif settings.dictionary:
            system = f"the dictionary {settings.dictionary}"
        else:
            system = "glossing with the aligner's lexicon"
        lemma_source = self.analyzers[TARGET].lemma_source
        encoder_note = f", and use the encoder {settings.encoder}" if settings.encoder else ""
        return (
            f"Reproducibility is by {system}, with lemmas from {lemma_source}. "
            f"Links are symmetrised by {settings.symmetrize}{encoder_note}."
        )

    def prepare_run(self, corpus: Corpus, directory: Path) -> None:
        """Validate the inputs, load the MT system, and save a fitted aligner in `directory`."""
        if not self.corpus_info.first_pairs:
            raise TulkurError(f"{corpus.name} has no pairs{corpus.describe_skipped()}")
        if self.settings.mt_output:
            line_count = sum(1 for _ in self._iter_provided_translations())
            pair_count = sum(1 for _ in corpus)
            if line_count != pair_count:
                raise TulkurError(
                    f"{self.settings.mt_output} has {line_count} lines, but {corpus.name} has "
                    f"{pair_count} pairs. Provide one translation for each source, in order."
                )
        _ = self.overlap_fn  # raises if the MT system cannot be loaded
        Aligner.fit_with_tokenizer(corpus, self._tokenize_for_aligner, self.settings).save(
            directory
        )

    def score_corpus(self, corpus: Corpus, pool: Pool, directory: Path) -> None:
        """Score the pairs that no chunk file in `directory` covers yet."""
        _ = self.overlap_fn  # loaded once, before the threads start
        log.info(self.describe_method())
        aligner = Aligner.load(directory)
        remove_outdated_chunks(directory)
        stored_count = len(list_chunk_paths(directory))
        if stored_count:
            log.info("Resuming after %d scored chunks.", stored_count)
        rows = (
            (pair.source, pair.target, translation)
            for pair, translation in zip(corpus, self._iter_provided_translations(), strict=False)
        )
        chunk_size = ENCODER_BATCH_SIZE if self.encoder else CHUNK_SIZE
        chunks = iter_chunks(track_progress(rows, "Scoring"), chunk_size, count_pair_characters)
        measured_chunks = pool.map(
            lambda _: partial(self._score_chunk, aligner), islice(chunks, stored_count, None)
        )
        for chunk_index, chunk in enumerate(measured_chunks, stored_count):
            chunk.write(directory, chunk_index)

    def _iter_provided_translations(self) -> Iterator[str]:
        if not self.settings.mt_output:
            return repeat("")
        return read_lines(self.settings.mt_output, self.settings.encoding, keep_undecodable=True)

    def _analyze_pairs(self, pairs: Sequence[Sequence[str]]) -> list[list[AnalyzedSentence]]:
        """Return the analyzed sources and the analyzed targets."""
        return [
            analyzer.analyze_sentences([pair[side] for pair in pairs])
            for side, analyzer in enumerate(self.analyzers)
        ]

    def _get_aligner_tokens(self, sides: list[list[AnalyzedSentence]]) -> list[WordPair]:
        """Return each pair's words, which align better than simplemma's lemmas.

        Lemmas from a user's table are trusted, and so are used instead.
        """
        sentence_pairs = zip(*sides, strict=True)
        if self.settings.lemmas:
            return [(source.lemmas, target.lemmas) for source, target in sentence_pairs]
        return [(source.words, target.words) for source, target in sentence_pairs]

    def _tokenize_for_aligner(self, pairs: list[Sequence[str]]) -> list[WordPair]:
        return self._get_aligner_tokens(self._analyze_pairs(pairs))

    def _score_chunk(self, aligner: Aligner, rows: list[Row]) -> MeasuredChunk:
        """Measure `rows`. A pair that fails a check is measured as an empty pair."""
        reasons = [_find_rejection_reason(source, target) for source, target, _ in rows]
        rows = [EMPTY_ROW if reason else row for row, reason in zip(rows, reasons, strict=True)]
        sides = self._analyze_pairs(rows)
        sources, targets = sides
        for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
            if max(len(source.words), len(target.words)) > MAX_WORD_COUNT:
                reasons[index] = "too long"
                rows[index] = EMPTY_ROW
                sources[index] = AnalyzedSentence([], [])
                targets[index] = AnalyzedSentence([], [])
        token_pairs = self._get_aligner_tokens(sides)
        word_pairs = [(source.words, target.words) for source, target in zip(*sides, strict=True)]
        posteriors = aligner.encode_and_compute_posteriors(
            token_pairs, self.encoder, surface_pairs=word_pairs
        )
        word_counts = np.array([(len(source), len(target)) for source, target in token_pairs])
        features = LinkFeatures(posteriors, word_counts)
        if self.overlap_fn:
            source_texts = [text for text, _, _ in rows]
            translations = [translation for _, _, translation in rows]
            overlaps = self.overlap_fn(AnalyzedChunk(source_texts, translations, sources, targets))
        else:
            overlaps = compute_gloss_overlaps(features, [tokens for tokens, _ in token_pairs])
        is_linked = symmetrize(posteriors, self.settings.symmetrize, self.settings.link_threshold)
        is_in_name_list = find_name_lists(features, is_linked, word_pairs)
        measures = compute_measures(
            features,
            word_pairs,
            is_linked,
            is_in_name_list,
            exclude_listed_names(
                overlaps, is_in_name_list[SOURCE], [words for words, _ in word_pairs]
            ),
            has_external_system=self.has_external_system,
            has_encoder=self.encoder is not None,
        )
        return MeasuredChunk(
            measures=measures,
            reason_codes=np.array(list(map(REJECTION_REASONS.index, reasons)), np.int8),
            oov_counts=count_oov_words(overlaps),
            sentences=sides if self.apertium_mode else None,
        )
