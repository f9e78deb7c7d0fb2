"""`prune_corpus`, the entry point of the `prune` job."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any, ClassVar, Unpack, override

from tulkur.filtering.job import SelectionJob
from tulkur.filtering.literalness.report import (
    ALIGNMENTS_FILENAME,
    LINKS_FILENAME,
    OOV_FILENAME,
    PHRASES_FILENAME,
    PruningWriter,
)
from tulkur.filtering.literalness.scorer import LiteralnessScorer, read_corpus_info
from tulkur.filtering.literalness.selection import PruningSelection, parse_limits
from tulkur.filtering.literalness.settings import SELECTION_OPTIONS, PruningSettings
from tulkur.filtering.settings import RUNTIME_OPTIONS
from tulkur.formats.corpus import Corpus, CorpusFiles
from tulkur.options import PruningOptions
from tulkur.utils.fingerprint import Fingerprint, StoredFingerprint, hash_files, migrate_fingerprint
from tulkur.utils.lines import PathLike
from tulkur.utils.manifest import Manifest
from tulkur.utils.parallel import Pool
from tulkur.utils.run_directory import RunDirectory

log = logging.getLogger(__name__)


class PruningDirectory(RunDirectory):
    """The output directory of `prune`."""

    FORMAT = "tulkur-pruning"
    VERSION = 3  # the chunk files of version 2 did not name their columns
    STATE_DIRECTORY = "measures"
    OWNED_NAMES: ClassVar = {"measures": r"chunk-\d+\.npz|aligner\.(json|safetensors)"}

    @override
    def migrate_v1_fingerprint(self, identity: dict[str, Any]) -> StoredFingerprint:
        path_options = {"--model": "model", "--apertium-dir": "apertium_directory"}
        return migrate_fingerprint(identity, path_options=path_options)


@dataclass(frozen=True)
class PruningResult:
    """The outcome of `prune_corpus`."""

    output_directory: Path
    pairs: int
    """The number of pairs in the corpus."""
    kept: int
    """The number of kept pairs."""
    word_for_word: int
    """The number of kept pairs that are within the limits of `strict`."""


def prune_corpus(
    corpus: CorpusFiles, out: PathLike, **options: Unpack[PruningOptions]
) -> PruningResult:
    """Score how literal each pair of a corpus is, and keep the most literal pairs.

    Calling it again with the same `out` resumes the run, or selects again from the stored scores.

    Args:
        corpus: One corpus file, or a source file and a target file.
        out: The output directory.
        **options: The fields of `PruningSettings`.
    """
    settings = PruningSettings(**options)
    output = PruningDirectory(Path(out))
    job = PruningJob(corpus, settings)
    _, statistics = job.run(
        output, threads=settings.threads, ray_address=settings.ray, overwrite=settings.overwrite
    )
    word_for_word_count = job.writer.kept_word_for_word_count
    log.info("Word for word: %s of the kept pairs.", f"{word_for_word_count:,}")
    return PruningResult(
        output.path, statistics.pair_count, statistics.kept_count, word_for_word_count
    )


class PruningJob(SelectionJob[PruningSelection]):
    """Scores pairs with a `LiteralnessScorer`. The constructor validates limits and inputs."""

    EXTRA_FILENAMES = (LINKS_FILENAME, ALIGNMENTS_FILENAME, PHRASES_FILENAME, OOV_FILENAME)
    MEASURE_FORMAT = "%g"
    HISTOGRAM_RANGES: ClassVar = {
        "score": (0, 1),
        "lexical": (0, 1),
        "similarity": (0, 1),
        "reproducibility": (0, 1),
        "unknown": (0, 1),
        "unaligned_source": (0, 1),
        "unaligned_target": (0, 1),
        "one_to_one": (0, 1),
        "crossings": (0, 1),
        "chunks": (0, 1),
        "kendall_tau": (-1, 1),
    }
    ALLOW_PROCESSES = False
    writer: PruningWriter

    def __init__(self, corpus_files: CorpusFiles, settings: PruningSettings) -> None:
        self.settings = settings
        self.limits = parse_limits(settings)
        self.corpus = Corpus(corpus_files, settings, keep_undecodable=True)
        input_files: dict[str, Sequence[PathLike | None]] = {
            "corpus": self.corpus.paths,
            "dictionary": [settings.dictionary],
            "mt_output": [settings.mt_output],
            "lemmas": [table for table in settings.lemmas or () if table != "none"],
        }
        self.input_paths = [
            *chain.from_iterable(input_files.values()),
            settings.model,
            settings.encoder,
        ]
        self.fingerprint = _compute_fingerprint(settings, input_files)
        self.scorer = LiteralnessScorer(read_corpus_info(self.corpus, settings), settings)
        if encoder := self.scorer.encoder:
            self.fingerprint.inputs["encoder"] = encoder.digest
            self.fingerprint.options["encoder_layer"] = encoder.layer

    @override
    def initialize_run(self, run: RunDirectory) -> Manifest:
        self.scorer.prepare_run(self.corpus, run.state_directory)
        return {}

    @override
    def score_pairs(self, run: RunDirectory, pool: Pool) -> PruningSelection:
        if "method" not in run.read_manifest():  # which is stored when every pair is scored
            self.scorer.score_corpus(self.corpus, pool, run.state_directory)
            run.update_manifest(method=self.scorer.describe_method())
        return PruningSelection(run.state_directory, self.limits, self.settings)

    @override
    def create_writer(
        self, run: RunDirectory, selection: PruningSelection, files: Mapping[str, IO[str]]
    ) -> PruningWriter:
        method = run.read_manifest()["method"]
        is_tokenized = self.scorer.corpus_info.is_tokenized
        self.writer = PruningWriter(self.corpus.name, method, is_tokenized, files)
        return self.writer


def _compute_fingerprint(
    settings: PruningSettings, input_files: dict[str, Sequence[PathLike | None]]
) -> Fingerprint:
    inputs: dict[str, Any] = {key: hash_files(paths) for key, paths in input_files.items()}
    if settings.model:
        from tulkur.checkpoints.digest import load_model_digest

        inputs["model"] = load_model_digest(settings.model)
    directory = settings.apertium_dir
    if directory:
        pair_files = sorted([*directory.glob("*.bin"), *directory.glob("*.prob")])
        pair_files += sorted(directory.glob("modes/*.mode"))
        inputs["apertium_directory"] = {"sha256": hash_files(pair_files), "path": str(directory)}
    path_options = {*input_files, "model", "encoder", "apertium_dir"}
    excluded_options = SELECTION_OPTIONS | RUNTIME_OPTIONS | path_options | {"device"}
    return Fingerprint.from_settings(settings, excluded_options, inputs)
