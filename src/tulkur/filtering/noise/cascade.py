"""The scoring stages of `filter`, cheapest first. Each stores a record for every pair."""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tulkur.alignment.aligner import Aligner, sample_pairs
from tulkur.alignment.storage import CONFIG_FILENAME
from tulkur.errors import TulkurError
from tulkur.filtering.noise.classifier import (
    CalibrationSet,
    find_min_error_threshold,
    fit_classifier,
)
from tulkur.filtering.noise.custom_scorers import CustomScorer
from tulkur.filtering.noise.duplicates import write_reason_codes
from tulkur.filtering.noise.encoder_stage import (
    MIN_ANCHOR_SCORE,
    EncoderScorer,
    compute_encoder_digest,
    estimate_offset,
    get_doubtful_scores,
)
from tulkur.filtering.noise.features import AlignmentScorer, compute_mean_support
from tulkur.filtering.noise.negatives import Negative, generate_negatives
from tulkur.filtering.noise.ngrams.counts import NgramCounts
from tulkur.filtering.noise.rules import PASSED, Rules, hash_sentences
from tulkur.filtering.noise.sampling import (
    CalibrationPair,
    TextPair,
    exclude_calibration_pairs,
    sample_normalized_pairs,
    sample_with_hold_out,
)
from tulkur.filtering.noise.score_store import (
    LANGUAGE_MODEL_ROLES,
    SCORING_SCHEMES,
    TRANSLATION_ROLES,
    FilterMetadata,
    RecordFile,
    ScoreStore,
)
from tulkur.filtering.noise.scores import (
    build_classifier_inputs,
    classify_pairs,
    compute_dual_cross_entropy_score,
    compute_fast_scores,
    compute_neural_columns,
    convert_to_probabilities,
)
from tulkur.filtering.noise.settings import FilterSettings
from tulkur.filtering.quality.baseline import measure_baseline
from tulkur.filtering.quality.scorer import QualityScorer
from tulkur.formats.corpus import Corpus
from tulkur.ops.devices import choose_device
from tulkur.text.language_id import detect_wrong_language, resolve_languages
from tulkur.utils.iterators import count_pair_characters, iter_chunks
from tulkur.utils.lines import write_text
from tulkur.utils.parallel import ChunkFn, Pool, WorkerInitializer, WorkerResources
from tulkur.utils.progress import track_progress

if TYPE_CHECKING:
    from tulkur.checkpoints.model import Model
    from tulkur.encoding.encoder import Encoder

log = logging.getLogger(__name__)
CHUNK_SIZE = 1024
PROFILE_SAMPLE_SIZE = 2000
ALIGNER_SAMPLE_SIZE = 150_000
UNIGRAM_SAMPLE_SIZE = 4000
MIN_CALIBRATION_PAIRS = 50  # with fewer, no classifier is fitted
MIN_SCORE_FOR_NEURAL_STAGE = 0.001  # of the fast score
MIN_SCORE_FOR_TRAINING = 0.5  # of the fast score, if the models are trained on the noisy corpus
MaskFn = Callable[[int, int], np.ndarray]
"""Takes the index of a first pair and a count. Returns bool [count]: which pairs to use."""


class CorpusProfile:
    """Samples of the corpora, and the rules derived from them. Each is computed on first use."""

    def __init__(
        self, corpus: Corpus, clean_corpus: Corpus | None, settings: FilterSettings
    ) -> None:
        self.corpus = corpus
        self.clean_corpus = clean_corpus
        self.settings = settings

    @cached_property
    def noisy_sample(self) -> list[TextPair]:
        """The rules need this too, since a clean corpus need not show everything that is valid."""
        return sample_pairs(self.corpus, PROFILE_SAMPLE_SIZE)

    @cached_property
    def clean_sample(self) -> list[TextPair]:
        return sample_pairs(self.clean_corpus, PROFILE_SAMPLE_SIZE) if self.clean_corpus else []

    @cached_property
    def rules(self) -> Rules:
        settings = self.settings
        test_sentence_hashes = hash_sentences(
            Corpus.open_secondary(path, self.corpus, text="both") for path in settings.test_sets
        )
        sample = [*self.noisy_sample, *self.clean_sample]
        return Rules(sample, settings.max_words, test_sentence_hashes, settings.skip)

    def compute_metadata(self) -> FilterMetadata:
        """Validate the corpora, and return the metadata of a new run."""
        if not self.noisy_sample and not any(True for _ in self.corpus):
            raise TulkurError(f"{self.corpus.name} has no pairs{self.corpus.describe_skipped()}")
        if self.clean_corpus and not self.clean_sample:
            raise TulkurError(
                f"{self.clean_corpus.name} has no pair with different text on its sides"
            )
        declared_languages = self.settings.langs or self.corpus.reader.languages
        languages: list[str | None] = [None, None]
        if "language" not in self.settings.skip:
            languages = resolve_languages(self.noisy_sample, self.clean_sample, declared_languages)
            log.info("Languages: %s.", " and ".join(code or "not checked" for code in languages))
        return FilterMetadata(
            declared_languages=declared_languages,
            length_ratio=self.rules.length_ratio,
            languages=languages,
            scheme_version=max(SCORING_SCHEMES),
        )


class Cascade:
    """Each stage computes only what `store` lacks, so running all stages again resumes a run."""

    def __init__(self, profile: CorpusProfile, pool: Pool, store: ScoreStore) -> None:
        self.profile = profile
        self.corpus = profile.corpus
        self.clean_corpus = profile.clean_corpus
        self.settings = profile.settings
        self.pool = pool
        self.store = store
        self.metadata = store.metadata

    def apply_rules(self) -> None:
        """Check every pair against the rules, and find the duplicates."""
        store = self.store
        if store.reason_codes.path.exists():
            return
        rules = self.profile.rules
        self._score_corpus("Checking", store.rule_records, lambda _: rules.check_pairs)
        keep_duplicates = "duplicates" in self.settings.skip
        write_reason_codes(store.rule_records, store.reason_codes.path, keep_duplicates)

    def score_with_aligner(self) -> None:
        """Fit the aligner and the first classifier, check languages, and compute the features."""
        store = self.store
        metadata = self.metadata
        if len(store.alignment_records) == len(store):
            return
        scorer = AlignmentScorer(
            *self._load_or_fit_aligner(),
            metadata.scheme.feature_count,
            metadata.length_ratio,
            metadata.languages,
            self.settings.cascade,
        )
        if not metadata.is_calibration_done:
            metadata.classifiers = []
            if len(self.calibration_pairs) >= MIN_CALIBRATION_PAIRS:
                records = self._score_calibration_set(replace(scorer, languages=[None, None]))
                np.save(store.calibration_features_path, records["features"])
                self._fit_classifier(neural_records=None)
            elif not self.settings.encoder:
                log.warning("There are too few pairs to calibrate on, so only the rules reject.")
            store.save_metadata()
        self._score_corpus("Aligning", store.alignment_records, scorer, store.passes_rules)

    def score_with_models(self, provided_models: dict[str, list[Model]], directory: Path) -> None:
        """Train the missing models in `directory`, fit the second classifier, and score pairs."""
        from tulkur.filtering.noise.neural import NeuralScorer

        store = self.store
        if len(store.neural_records) == len(store):
            return
        languages = self._get_model_languages()
        if self.settings.translation_model and not languages:
            raise TulkurError("--translation-model requires the corpus's languages; add --langs")
        models = self._train_missing_models(provided_models, languages, directory)
        self.metadata.model_roles = list(models)
        if not models:
            store.save_metadata()
            return
        unigram_sample = self._sample_checked_pairs(UNIGRAM_SAMPLE_SIZE)
        if self.clean_corpus:
            unigram_sample += self._sample_clean_pairs(UNIGRAM_SAMPLE_SIZE)
        unigram_sample = exclude_calibration_pairs(unigram_sample, self.calibration_pairs)
        scorer = NeuralScorer(models, languages, unigram_sample)
        device = choose_device(self.settings.device)
        if len(self.metadata.classifiers) == 1 and "forward" in models:
            self._fit_classifier(self._score_calibration_set(scorer, device))
        store.save_metadata()
        is_candidate = partial(self._exceeds_fast_score, MIN_SCORE_FOR_NEURAL_STAGE)
        self._score_corpus("Scoring", store.neural_records, scorer, is_candidate, device)

    def score_with_encoder(self, encoder: Encoder) -> None:
        """Score the pairs that the first classifier leaves in doubt."""
        store = self.store
        metadata = self.metadata
        digest = compute_encoder_digest(encoder)
        records = store.add_encoder_records(digest)
        if len(records) == len(store):
            return
        baseline = measure_baseline(encoder)
        if digest not in metadata.encoder_offsets:
            offset = estimate_offset(QualityScorer(encoder, baseline), self._list_anchors())
            metadata.encoder_offsets = metadata.encoder_offsets | {digest: offset}
            store.save_metadata()
        min_score, max_score = get_doubtful_scores(metadata)

        def is_doubtful(start: int, count: int) -> np.ndarray:
            scores = compute_fast_scores(store, start, count)
            return np.asarray((scores > min_score) & (scores <= max_score))

        scorer = EncoderScorer(self.settings, baseline)
        device = choose_device(self.settings.device)
        self._score_corpus("Encoding", records, scorer, is_doubtful, device)

    def _list_anchors(self) -> list[TextPair]:
        """Return the calibration pairs that the first classifier rates highly, noisy ones first."""
        if not self.metadata.classifiers:
            return [pair.texts for pair in self.calibration_pairs if pair.is_trusted]
        features = np.load(self.store.calibration_features_path)[: len(self.calibration_pairs)]
        scores = convert_to_probabilities(classify_pairs(self.metadata, features).log_odds)
        return [pair.texts for pair in compress(self.calibration_pairs, scores >= MIN_ANCHOR_SCORE)]

    def score_with_custom_scorer(self, scorer: CustomScorer) -> None:
        """Add the scores of a user's function to the store."""
        records = self.store.add_custom_records(scorer.name, scorer.compute_digest())
        if len(records) < len(self.store):
            self._score_corpus(scorer.name, records, scorer, self.store.passes_checks)

    def _score_corpus(
        self,
        description: str,
        records: RecordFile,
        initializer: WorkerInitializer,
        is_candidate: MaskFn | None = None,
        device: str = "cpu",
    ) -> None:
        """Fill `records`, resuming at the first incomplete chunk.

        A pair that `is_candidate` excludes gets NaN. If the `cascade` option is off, only the
        unreadable pairs are excluded.
        """
        if is_candidate and not self.settings.cascade:
            is_candidate = self.store.is_readable
        scored_count = len(records)
        if scored_count:
            log.info("%s: resuming after %s pairs.", description, f"{scored_count:,}")
        pending_masks = deque[tuple[int, np.ndarray]]()

        def iter_unscored_chunks() -> Iterator[list[TextPair]]:
            start = 0
            pairs = track_progress(self.corpus, description)
            for chunk in iter_chunks(pairs, CHUNK_SIZE, count_pair_characters):
                count = len(chunk)
                if start + count > scored_count:
                    mask = is_candidate(start, count) if is_candidate else np.ones(count, bool)
                    pending_masks.append((start, mask))
                    yield [pair[:2] for pair in compress(chunk, mask.tolist())]
                start += count

        results = self.pool.map(_skip_empty_chunks(initializer), iter_unscored_chunks(), device)
        for result in results:
            start, mask = pending_masks.popleft()
            chunk_records = records.create_nan_records(len(mask))
            if mask.any():
                chunk_records[mask] = result
            records.write(start, chunk_records)

    def _exceeds_fast_score(self, threshold: float, start: int, count: int) -> np.ndarray:
        return compute_fast_scores(self.store, start, count) > threshold

    def _iter_pairs(self, is_included: MaskFn) -> Iterator[Sequence[str]]:
        masks = (is_included(start, count).tolist() for start, count in self.store.iter_blocks())
        return compress(self.corpus, chain.from_iterable(masks))

    def _sample_checked_pairs(self, size: int) -> list[TextPair]:
        return sample_normalized_pairs(self._iter_pairs(self.store.passes_checks), size)

    def _sample_best_pairs(self, size: int) -> list[TextPair]:
        threshold = MIN_SCORE_FOR_TRAINING if self.metadata.classifiers else 0.0
        best_pairs = self._iter_pairs(partial(self._exceeds_fast_score, threshold))
        return sample_normalized_pairs(best_pairs, size)

    def _sample_domain_text(self, size: int) -> list[TextPair]:
        corpus = Corpus.open_secondary(self.settings.domain or "", self.corpus, text="target")
        return sample_normalized_pairs((pair for pair in corpus if pair.source.strip()), size)

    def _sample_clean_pairs(self, size: int) -> list[TextPair]:
        _, training_pairs = self._split_clean_corpus(size)
        return training_pairs

    def _split_clean_corpus(self, size: int) -> tuple[list[CalibrationPair], list[TextPair]]:
        """Return the clean calibration pairs, and up to `size` clean training pairs."""
        rules = self.profile.rules
        held_out_pairs, training_pairs = sample_with_hold_out(
            self.clean_corpus or (), size, is_trusted=True
        )
        passes_rules = rules.check_pairs(held_out_pairs)["reason_code"] == PASSED
        return (
            list(compress(held_out_pairs, passes_rules)),
            [pair for pair in training_pairs if rules.is_usable(*pair)],
        )

    def _load_or_fit_aligner(self) -> tuple[Aligner, NgramCounts]:
        """Return the stored aligner and n-gram counts, after fitting them if there are none."""
        store = self.store
        if (store.directory / CONFIG_FILENAME).exists():
            aligner = Aligner.load(store.directory)
            if self.metadata.scheme_version == 1:  # stores no n-gram features
                return aligner, NgramCounts.fit([])
            return aligner, NgramCounts.load(store.ngram_counts_path)
        training_pairs = self._split_corpora()
        self.metadata.training_pair_count = len(training_pairs)
        store.save_metadata()
        ngram_counts = NgramCounts.fit(training_pairs)
        ngram_counts.save(store.ngram_counts_path)
        aligner = Aligner.fit(training_pairs, threads=self.settings.threads)
        aligner.save(store.directory)
        return aligner, ngram_counts

    def _split_corpora(self) -> list[TextPair]:
        """Choose and store the calibration pairs. Returns training pairs of both corpora."""
        languages = self.metadata.languages
        held_out_pairs, noisy_pairs = sample_with_hold_out(
            self._iter_pairs(self.store.passes_rules), ALIGNER_SAMPLE_SIZE, is_trusted=False
        )
        calibration_pairs = list(
            compress(held_out_pairs, ~detect_wrong_language(held_out_pairs, languages))
        )
        noisy_pairs = list(compress(noisy_pairs, ~detect_wrong_language(noisy_pairs, languages)))
        clean_size = max(ALIGNER_SAMPLE_SIZE - len(noisy_pairs), ALIGNER_SAMPLE_SIZE // 2)
        trusted_pairs, clean_pairs = self._split_clean_corpus(clean_size)
        calibration_pairs += trusted_pairs
        with write_text(self.store.calibration_pairs_path) as file:
            json.dump(calibration_pairs, file)
        training_pairs = exclude_calibration_pairs(clean_pairs + noisy_pairs, calibration_pairs)
        return training_pairs[:ALIGNER_SAMPLE_SIZE]

    def _get_model_languages(self) -> tuple[str, str] | None:
        source_language, target_language = self.metadata.languages
        if not self.metadata.declared_languages and source_language and target_language:
            return source_language, target_language
        return self.metadata.declared_languages

    def _train_missing_models(
        self,
        provided_models: dict[str, list[Model]],
        languages: tuple[str, str] | None,
        directory: Path,
    ) -> dict[str, list[Model]]:
        """Return the provided and the trained models of each role that can be used."""
        from tulkur.filtering.noise.models import ScoringModelTrainer, TrainingDataSource

        settings = self.settings
        if self.clean_corpus:
            parallel_data = TrainingDataSource(self._sample_clean_pairs, is_noisy_corpus=False)
        else:
            parallel_data = TrainingDataSource(self._sample_best_pairs, is_noisy_corpus=True)
        sources = dict.fromkeys(TRANSLATION_ROLES, parallel_data)
        has_domain = self.clean_corpus or settings.domain or "domain" in provided_models
        if has_domain and "domain" not in settings.skip:
            domain_data = TrainingDataSource(self._sample_domain_text, is_noisy_corpus=False)
            sources["domain"] = domain_data if settings.domain else parallel_data
            sources["corpus"] = TrainingDataSource(self._sample_checked_pairs, is_noisy_corpus=True)
        sources = {role: data for role, data in sources.items() if role not in provided_models}
        trainer = ScoringModelTrainer(settings, languages, directory)
        models = provided_models | trainer.train_models(sources)
        for roles in (TRANSLATION_ROLES, LANGUAGE_MODEL_ROLES):  # a score needs both of its models
            if not all(role in models for role in roles):
                for role in roles:
                    models.pop(role, None)
        return models

    @cached_property
    def calibration_pairs(self) -> list[CalibrationPair]:
        """The held-out pairs on which the noise classifier is fitted."""
        rows = json.loads(self.store.calibration_pairs_path.read_bytes())
        return [CalibrationPair(*row) for row in rows]

    @cached_property
    def negatives(self) -> list[Negative]:
        return generate_negatives(
            self.calibration_pairs, self.metadata.scheme.classifier.noise_type_count
        )

    def _score_calibration_set(
        self, initializer: WorkerInitializer, device: str = "cpu"
    ) -> np.ndarray:
        """Return the records of the calibration pairs and then the negatives, computed locally."""
        rows: list[Sequence[str]] = [pair.texts for pair in self.calibration_pairs]
        for negative in self.negatives:
            parent = self.calibration_pairs[negative.parent_index]
            rows.append((negative.source, negative.target, parent.source))
        chunks = iter_chunks(rows, CHUNK_SIZE, count_pair_characters)
        return np.concatenate(list(Pool(self.pool.threads).map(initializer, chunks, device)))

    def _fit_classifier(self, neural_records: np.ndarray | None) -> None:
        """Add a classifier to the metadata. With `neural_records`, it reads those features too."""
        alignment_features = np.load(self.store.calibration_features_path)
        features, word_counts = build_classifier_inputs(alignment_features, neural_records)
        dataset = CalibrationSet(
            features,
            word_counts,
            parent_indices=np.array([negative.parent_index for negative in self.negatives]),
            noise_types=np.array([negative.noise_type for negative in self.negatives]),
            is_trusted=np.array([pair.is_trusted for pair in self.calibration_pairs]),
        )
        initial_scores = compute_mean_support(alignment_features[: len(self.calibration_pairs)])
        config = self.metadata.scheme.classifier
        classifier, good_probabilities = fit_classifier(dataset, config, initial_scores)
        self.metadata.add_classifier(classifier)
        if neural_records is not None:
            columns = compute_neural_columns(neural_records, self.metadata.model_roles)
            self.metadata.dual_cross_entropy_threshold = find_min_error_threshold(
                compute_dual_cross_entropy_score(columns), dataset, classifier, good_probabilities
            )


def _skip_empty_chunks(initializer: WorkerInitializer) -> WorkerInitializer:
    """Wrap `initializer`, so that its chunk function returns None for an empty chunk."""

    def initialize_worker(resources: WorkerResources) -> ChunkFn:
        score_pairs = initializer(resources)
        return lambda pairs: score_pairs(pairs) if pairs else None

    return initialize_worker
