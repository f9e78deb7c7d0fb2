"""`distill`: sequence-level knowledge distillation (Kim and Rush 2016) into a fast student."""

import json
import os
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Unpack, cast

from tulkur.checkpoints import shortlist
from tulkur.checkpoints.digest import compute_model_digest, list_model_configs, load_model_digest
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus, CorpusFiles, write_pairs
from tulkur.formats.reader import Pair
from tulkur.options import DistillingOptions, TrainingOptions
from tulkur.pipeline.evaluation import SystemEvaluation, evaluate_system, format_comparison
from tulkur.pipeline.settings import DistillingSettings
from tulkur.pipeline.translating import (
    create_remote_translator,
    create_translator,
    write_synthetic_pairs,
)
from tulkur.text.settings import CorpusSettings
from tulkur.training.guided_alignment import build_shortlist_entries
from tulkur.training.held_out import scan_corpora
from tulkur.training.hyperparameters import choose_vocab_size
from tulkur.training.run_directory import MODEL_FILES, TrainingDirectory
from tulkur.training.settings import (
    RESUMABLE_OPTIONS,
    BaseTrainingSettings,
    TrainingSettings,
    merge_config_file,
)
from tulkur.training.train import train, validate_training_settings
from tulkur.translation.loading import BEAM_SIZE_KEY
from tulkur.translation.remote.settings import (
    RemoteSettings,
    build_local_model_error,
    is_remote_address,
)
from tulkur.translation.translator import Translator
from tulkur.utils.fingerprint import (
    Digest,
    Fingerprint,
    StoredFingerprint,
    hash_files,
    migrate_fingerprint,
)
from tulkur.utils.lines import PathLike, read_lines, write_text
from tulkur.utils.manifest import Manifest
from tulkur.utils.run_directory import RunDirectory, open_run

COMPARISON_FILENAME = "comparison.json"
STUDENT_NETWORK: dict[str, int | float | str] = {"decoder": "ssru", "decoder_layers": 1}
# Greedy search benefits from a peaked output distribution.
STUDENT_DEFAULTS = TrainingOptions(label_smoothing=0.0)
STUDENT_BEAM_SIZE = 1  # it has learned the result of the teacher's beam search
COMPARED_BEAM_SIZES = {"beam 4": 4, "greedy": 1}
MAX_AUGMENTATION_FACTOR = 8  # relative to the number of distinct real sentences
SPLICE_ATTEMPTS_PER_SENTENCE = 3


class DistillingDirectory(RunDirectory):
    """The output directory of `distill`."""

    FORMAT = "tulkur-distilling"
    STATE_DIRECTORY = "distilling"
    OWNED_NAMES: ClassVar = {
        "distilling": r"(valid|lessons(-\d+)?)\.jsonl|student|shortlist\.s2t|teacher\.json"
        r"|(lessons-\d+\.jsonl|teacher\.json)\.tulkur-resume(-wal|-journal)?"
    }

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.validation_path = self.state_directory / "valid.jsonl"
        self.translations_path = self.state_directory / "lessons.jsonl"
        self.teacher_evaluation_path = self.state_directory / "teacher.json"
        self.student_run = TrainingDirectory(self.state_directory / "student")

    def list_v1_results(self) -> list[str]:
        """Return the student's files. The marker file listed every name that a model may have."""
        return [*self.student_run.list_model_files(), COMPARISON_FILENAME]

    def migrate_v1_fingerprint(self, identity: dict[str, Any]) -> StoredFingerprint:
        """Convert a version 1 fingerprint, which identified some inputs by path."""
        path_options = {
            "--init": "init_model",
            "--vocabulary": "vocabulary_model",
            "--embeddings": "embeddings",
        }
        return migrate_fingerprint(identity, path_options=path_options)


@dataclass(frozen=True)
class DistillingResult:
    """What `distill` returns. `str` gives the comparison table."""

    model: Path
    comparison: list[SystemEvaluation]  # on the validation set

    def __str__(self) -> str:
        return format_comparison(self.comparison)


def distill(
    corpus: CorpusFiles,
    teacher: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    text: PathLike | None = None,
    valid: CorpusFiles | None = None,
    config: PathLike | None = None,
    **options: Unpack[DistillingOptions],
) -> DistillingResult:
    """Train a student on the teacher's translations in the directory `out`, or resume the run.

    Args:
        corpus: A parallel corpus, whose source sentences the teacher translates.
        teacher: A model, several that form an ensemble, or the address of an OpenAI-compatible
            server.
        text: Further source sentences, one per line.
        valid: The validation corpus. Held out from `corpus` if omitted.
        config: A TOML file of options, which `options` override.
        **options: The fields of `DistillingSettings`. The budget covers only the student's
            training, and not the teacher's translation.
    """
    settings = DistillingSettings(
        **merge_config_file(dict(options), config, DistillingSettings, "distill")
    )
    names = [teacher] if isinstance(teacher, str | os.PathLike) else list(teacher)
    if not names:
        raise TulkurError("a teacher model is required; in the shell, name it with -m")
    is_remote = any(map(is_remote_address, names))
    teachers = [] if is_remote else list(map(load_model, names))
    has_several_streams = any(model.config.input_stream_count > 1 for model in teachers)
    if has_several_streams or settings.network.get("sources", "1") != "1":
        raise TulkurError("distillation does not support multi-source or factored models")
    validate_training_settings(TrainingSettings(**_get_student_options(settings)))
    pairs = Corpus(corpus, settings)
    validation_corpus = Corpus(valid, settings) if valid else None
    input_files: dict[str, Sequence[PathLike | None]] = {
        "corpus": pairs.paths,
        "validation_data": validation_corpus.paths if validation_corpus else [],
        "text": [text],
    }
    model_configs = list_model_configs([*names, settings.init, settings.vocabulary])
    remote_teacher = None
    if is_remote:
        remote_teacher = _connect_to_teacher(names, pairs, settings)
        teacher_digests = [{"sha256": remote_teacher.remote_model.digest}]
        if "lessons" not in settings.model_fields_set:  # each spliced sentence would be paid for
            settings = settings.replace(lessons=0)
    else:
        settings.reject_remote_options()
        teacher_digests = list(map(compute_model_digest, teachers))

    @cache
    def load_teacher(langs: tuple[str, ...]) -> Translator:
        return remote_teacher or create_translator(
            teachers,
            langs,
            are_langs_explicit=bool(settings.langs),
            source_prefix=settings.teacher_prefix,
            device=settings.device,
            threads=settings.threads,
        )

    def initialize(run: DistillingDirectory) -> Manifest:
        manifest = _prepare_run(run, pairs, validation_corpus, text, settings)
        load_teacher(tuple(manifest["langs"] or ()))  # raises if it does not support the languages
        return manifest

    output = DistillingDirectory(Path(out))
    with open_run(
        output,
        _compute_fingerprint(settings, input_files, teacher_digests),
        inputs=[
            *chain(*input_files.values()),
            *model_configs,
            settings.embeddings,
            settings.remote_prompt,
        ],
        results=[*MODEL_FILES, COMPARISON_FILENAME],
        overwrite=settings.overwrite,
        initialize=initialize,
    ) as run:
        translator = load_teacher(tuple(run.read_manifest()["langs"] or ()))
        validation_pairs = list(Corpus(run.validation_path))
        text_lines = read_lines(text, settings.encoding) if text else ()
        lines = chain((pair.source for pair in pairs), text_lines)
        sources = _iter_teacher_inputs(lines, validation_pairs, settings)
        beam = 1 if is_remote else settings.teacher_beam
        write_synthetic_pairs(run.translations_path, sources, translator, beam=beam)
        if not run.translations_path.stat().st_size:
            raise TulkurError("the teacher completed no translation; check the teacher model")
        # Before training, so that a remote teacher's server can be stopped to free its hardware.
        if is_remote:
            comparison = [_evaluate_remote_teacher(run, translator, validation_pairs)]
        else:
            comparison = [*_evaluate_beam_sizes("teacher", translator, teachers, validation_pairs)]
        student = _train_student(run, settings)
        student_translator = Translator(student, device=settings.device, threads=settings.threads)
        comparison += _evaluate_beam_sizes(
            "student", student_translator, [student], validation_pairs
        )
        with run.stage_results() as staging_directory:
            save_model(student, staging_directory)
            with write_text(staging_directory / COMPARISON_FILENAME) as file:
                json.dump(list(map(asdict, comparison)), file, indent=2)
    return DistillingResult(output.path, comparison)


def _connect_to_teacher(
    names: Sequence[PathLike], pairs: Corpus, settings: DistillingSettings
) -> Translator:
    """Return the translator of a remote teacher, after checking the teacher's options."""
    if len(names) > 1:
        raise build_local_model_error("an ensemble")
    if settings.teacher_prefix:
        raise build_local_model_error("--teacher-prefix")
    if "teacher_beam" in settings.model_fields_set and settings.teacher_beam > 1:
        raise build_local_model_error(f"--teacher-beam {settings.teacher_beam}")
    langs = settings.langs or pairs.reader.languages
    return create_remote_translator(str(names[0]), langs, **settings.get_remote_options())


def _evaluate_remote_teacher(
    run: DistillingDirectory, translator: Translator, pairs: Sequence[Pair]
) -> SystemEvaluation:
    """Evaluate the teacher and store the result in `run`, or return the stored result."""
    path = run.teacher_evaluation_path
    if not path.exists():
        with translator.open_resumable(path) as resumable, write_text(path) as file:
            evaluation, _ = evaluate_system("teacher, remote", resumable, [], pairs)
            json.dump(asdict(evaluation), file)
    return SystemEvaluation(**json.loads(path.read_bytes()))


def _compute_fingerprint(
    settings: DistillingSettings,
    input_files: dict[str, Sequence[PathLike | None]],
    teacher_digests: list[Digest],
) -> Fingerprint:
    inputs: dict[str, Any] = {key: hash_files(paths) for key, paths in input_files.items()}
    inputs["teacher"] = teacher_digests
    inputs["init_model"] = load_model_digest(settings.init)
    inputs["vocabulary_model"] = load_model_digest(settings.vocabulary)
    if settings.embeddings:
        path = settings.embeddings
        inputs["embeddings"] = {"sha256": hash_files([path]), "path": str(path)}
    excluded_options = RESUMABLE_OPTIONS | {"init", "vocabulary", "embeddings"}
    excluded_options |= RemoteSettings.model_fields.keys()  # the teacher's digest covers them
    return Fingerprint.from_settings(settings, excluded_options, inputs)


def _prepare_run(
    run: DistillingDirectory,
    pairs: Corpus,
    valid: Corpus | None,
    text: PathLike | None,
    settings: DistillingSettings,
) -> Manifest:
    """Read every input once, write the validation set, and return the manifest's fields."""
    statistics = scan_corpora([pairs], hold_out=valid is None)
    validation_pairs = valid or statistics.held_out
    stripped = ((source.strip(), target.strip()) for source, target, *_ in validation_pairs)
    if not write_pairs(run.validation_path, filter(all, stripped)):
        raise TulkurError("the validation corpus has no pair with text on both sides")
    if text:
        deque(read_lines(text, settings.encoding), maxlen=0)  # raises if a line does not decode
    return {
        "langs": settings.langs or pairs.reader.languages,
        # Based on the real text, since spliced sentences add no new words.
        "vocabulary_size": choose_vocab_size(statistics.estimated_token_count),
    }


def _iter_teacher_inputs(
    lines: Iterable[str], validation_pairs: Sequence[Pair], settings: DistillingSettings
) -> Iterator[str]:
    """Yield `lines` and the sentences spliced from them, except empty and validation sources."""
    excluded_sources = {"", *(pair.source for pair in validation_pairs)}
    real_sources = (line for line in map(str.strip, lines) if line not in excluded_sources)
    sources = augment_by_splicing(real_sources, settings.lessons, settings.seed)
    return (source for source in sources if source not in excluded_sources)


class _WordOccurrence(NamedTuple):
    words: list[str]  # of the sentence
    position: int


def augment_by_splicing(sentences: Iterable[str], target_count: int, seed: int) -> Iterator[str]:
    """Yield `sentences`, and then new ones until up to `target_count` are distinct.

    A new sentence joins the start of one sentence to the end of another at a word that both have,
    so most are grammatical. A student learns to imitate its teacher from them as well as from real
    text.
    """
    distinct_sentences: dict[str, None] = {}  # an ordered set
    for sentence in sentences:
        if len(distinct_sentences) < target_count:
            distinct_sentences[sentence] = None
        yield sentence
    if len(distinct_sentences) >= target_count:
        return
    occurrences_by_word = defaultdict[str, list[_WordOccurrence]](list)
    for words in map(str.split, distinct_sentences):
        for position in range(1, len(words) - 1):
            occurrences_by_word[words[position]].append(_WordOccurrence(words, position))
    splice_points = [
        occurrence
        for occurrences in occurrences_by_word.values()
        if len(occurrences) > 1
        for occurrence in occurrences
    ]
    if not splice_points:
        return
    generator = random.Random(seed)
    target_count = min(target_count, MAX_AUGMENTATION_FACTOR * len(distinct_sentences))
    for _ in range(SPLICE_ATTEMPTS_PER_SENTENCE * (target_count - len(distinct_sentences))):
        if len(distinct_sentences) >= target_count:
            return
        head = generator.choice(splice_points)
        tail = generator.choice(occurrences_by_word[head.words[head.position]])
        sentence = " ".join(head.words[: head.position] + tail.words[tail.position :])
        if sentence not in distinct_sentences:
            distinct_sentences[sentence] = None
            yield sentence


def _get_student_options(settings: DistillingSettings) -> TrainingOptions:
    """Return the training options among `settings`, with the student's defaults."""
    names = BaseTrainingSettings.model_fields.keys() - {*CorpusSettings.model_fields, "overwrite"}
    options = STUDENT_DEFAULTS | cast(
        TrainingOptions, settings.model_dump(include=names, exclude_none=True)
    )
    if not settings.init and settings.network.get("type", "transformer") == "transformer":
        options["network"] = STUDENT_NETWORK | settings.network
    return options


def _train_student(run: DistillingDirectory, settings: DistillingSettings) -> Model:
    """Train on the teacher's translations, and return the student as it is deployed."""
    manifest = run.read_manifest()
    options = _get_student_options(settings)
    if not (settings.init or settings.vocabulary or settings.vocabulary_size):
        options["vocabulary_size"] = manifest["vocabulary_size"]
    if manifest["langs"]:
        options["langs"] = manifest["langs"]
    train(run.translations_path, run.student_run.path, valid=run.validation_path, **options)
    student = load_model(run.student_run.path)
    shortlist_path = run.state_directory / shortlist.SHORTLIST_FILENAME
    if not shortlist_path.exists():
        entries = build_shortlist_entries(Corpus(run.translations_path), student, settings.threads)
        shortlist.write_shortlist(entries, shortlist_path)
    metadata = student.metadata | {BEAM_SIZE_KEY: STUDENT_BEAM_SIZE}
    return replace(student, shortlist=shortlist_path, metadata=metadata)


def _evaluate_beam_sizes(
    name: str, translator: Translator, models: list[Model], pairs: Sequence[Pair]
) -> Iterator[SystemEvaluation]:
    for label, beam in COMPARED_BEAM_SIZES.items():
        evaluation, _ = evaluate_system(f"{name}, {label}", translator, models, pairs, beam=beam)
        yield evaluation
