"""`build`: filter a corpus, train on it, evaluate the model, and write a report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Unpack, cast

from tulkur.checkpoints.digest import load_model_digest
from tulkur.checkpoints.registry import load_model
from tulkur.errors import TulkurError
from tulkur.filtering.noise.settings import SELECTION_OPTIONS
from tulkur.formats.corpus import Corpus, CorpusFiles, write_pairs
from tulkur.formats.dictionary import read_glossary_entries
from tulkur.formats.reader import SECONDARY_CORPUS
from tulkur.options import BuildOptions, CorpusOptions, TrainingOptions
from tulkur.pipeline.build_evaluation import (
    INITIAL_SYSTEM,
    TRAINED_SYSTEM,
    evaluate_systems,
    summarize_training,
)
from tulkur.pipeline.build_report import sample_examples, write_report
from tulkur.pipeline.drift import Drift, read_general_text
from tulkur.pipeline.evaluation import SystemEvaluation, format_comparison
from tulkur.pipeline.project import (
    MODEL_OPTIONS,
    PATH_OPTIONS,
    Project,
    read_project,
    to_sequence,
)
from tulkur.pipeline.step_results import (
    BackTranslationStepResult,
    EvaluationStepResult,
    FilterStepResult,
    SplitStepResult,
    StepResult,
    TrainingStepResult,
)
from tulkur.pipeline.steps import REPORT_FILENAME, BuildDirectory, BuildStepRunner, open_build
from tulkur.pipeline.translating import (
    create_remote_translator,
    create_translator,
    write_synthetic_pairs,
)
from tulkur.text.glossary import Glossary
from tulkur.text.settings import CorpusSettings
from tulkur.training.held_out import scan_corpora
from tulkur.training.run_directory import TrainingDirectory
from tulkur.training.settings import RESUMABLE_OPTIONS, TrainingSettings
from tulkur.translation.remote.settings import is_remote_address
from tulkur.translation.translator import Translator
from tulkur.utils.fingerprint import Fingerprint, get_defaults, hash_files
from tulkur.utils.lines import PathLike, read_lines

PRINTED_EXAMPLE_COUNT = 5
MAX_EVALUATED_MEMORY_PAIRS = 2_000_000  # indexing takes memory in proportion to the corpus
FILE_INPUTS = PATH_OPTIONS | {"train"}
MODEL_INPUTS = MODEL_OPTIONS | {"teacher", "model", "student"}


@dataclass(frozen=True)
class BuildResult:
    """What `build` returns. `str` gives example translations, the comparison and the summary."""

    model: Path
    student: Path | None
    report: Path
    comparison: list[SystemEvaluation]  # on the test set
    examples: list[dict[str, str]]  # a source, its reference, and each system's translation
    redone: list[str]  # the steps that were not up to date
    drift: Drift | None  # from the `init` model, on general text
    summary: list[str]  # sentences on the kept checkpoint, the gain and the drift
    with_memory: SystemEvaluation | None = None  # the model, with the training pairs as its memory

    def __str__(self) -> str:
        examples = [
            "".join(f"{name:>9}: {text}\n" for name, text in example.items())
            for example in self.examples[:PRINTED_EXAMPLE_COUNT]
        ]
        paths = f"The model is {self.model}, and the report {self.report}"
        usage = f"-m {self.model.parent} is the model with its corpus as a translation memory."
        table = format_comparison([*self.comparison, *filter(None, [self.with_memory])])
        return "\n".join([*examples, table, "", *self.summary, usage, paths])


def build(
    corpus: CorpusFiles, out: PathLike | None = None, **options: Unpack[BuildOptions]
) -> BuildResult:
    """Filter `corpus`, train and evaluate a model, and write a report in the directory `out`.

    A later call reruns only the steps whose options or inputs have changed.

    Args:
        corpus: A parallel corpus, or a TOML project file that names one.
        out: Required, unless the project file sets it.
        **options: The fields of `BuildSettings`. `filter`, `train` and `distill` may each be a
            dictionary of that command's options. `corpora` are further corpora, which are trained
            on without filtering.
    """
    return _BuildPipeline(read_project(corpus, out, options)).run_steps()


def _compute_fingerprint(options: Mapping[str, Any], /, **named_inputs: Any) -> Fingerprint:
    """Identify the files and models among the arguments by content, and the rest by value.

    The names in `named_inputs` are part of the stored keys.
    """
    values = {}
    inputs: dict[str, Any] = {}
    for name, value in {**options, **named_inputs}.items():
        if value is None or name in RESUMABLE_OPTIONS:
            continue
        if name in FILE_INPUTS:
            inputs[f"{name}_data"] = hash_files(to_sequence(value))
        elif name in MODEL_INPUTS:
            inputs[name if name.endswith("model") else f"{name}_model"] = load_model_digest(value)
        elif name == "data_weights":
            hashes = [hash_files([path]) if path != "none" else None for path in value]
            inputs[name] = {"sha256": hashes, "path": value}
        else:
            values[name] = value
    scorer_files = (name.rpartition(":")[0] for name in options.get("scorer") or ())
    inputs["scorer"] = hash_files(path for path in scorer_files if path.endswith(".py"))
    return Fingerprint(values, inputs, get_defaults(CorpusSettings))


def _iter_usable_pairs(
    pairs: Iterable[Sequence[str]], excluded_sources: set[str]
) -> Iterator[tuple[str, str]]:
    """Yield the stripped pairs that have text on both sides and no excluded source."""
    for source, target, *_ in pairs:
        source = source.strip()
        target = target.strip()
        if source and target and source not in excluded_sources:
            yield source, target


def _delete_training_state(output: BuildDirectory) -> None:
    """Delete the resume state of every training run in the steps of a finished build."""
    from tulkur.training.checkpoint import delete_resume_state

    for step in ("backward", "model", "student"):
        for marker_path in list((output.path / step).rglob(TrainingDirectory.FORMAT)):
            run = TrainingDirectory(marker_path.parent.parent)
            if run.checkpoint_path.exists():
                delete_resume_state(run)


class _BuildPipeline:
    """The steps of one build. They import their jobs lazily, since most may be up to date."""

    runner: BuildStepRunner  # set while the output directory is locked

    def __init__(self, project: Project) -> None:
        settings = project.settings
        self.project = project
        self.settings = settings
        self.initial_model = project.training_options.get("init")
        self.corpus_options = cast(
            CorpusOptions, settings.model_dump(include=set(CorpusSettings.model_fields))
        )
        self.corpus = Corpus(project.corpus, settings, keep_undecodable=settings.filter)
        next(iter(self.corpus), None)  # its header may name the languages
        self.langs = settings.langs or self.corpus.reader.languages
        self.further_corpora = list(map(self._open_secondary_corpus, project.further_corpora))
        self.held_out_corpora = {
            split: self._open_secondary_corpus(files)
            for split, files in (("test", settings.test), ("valid", settings.valid))
            if files
        }
        self.general_corpus = None
        self.general_text = None
        if settings.general:
            self.general_corpus = self._open_secondary_corpus(settings.general, text="both")
            self.general_text = read_general_text(self.general_corpus)

    def _open_secondary_corpus(
        self, files: CorpusFiles, text: Literal["both"] | None = None
    ) -> Corpus:
        """Open a corpus to which the `columns` and `format` options do not apply."""
        settings = CorpusSettings(langs=self.langs, encoding=self.settings.encoding)
        return Corpus(files, settings, text=text, role=SECONDARY_CORPUS)

    def run_steps(self) -> BuildResult:
        settings = self.settings
        inputs = self._validate_inputs()
        output = BuildDirectory(self.project.output_directory)
        with open_build(output, inputs, settings.overwrite) as self.runner:
            systems = self._train_systems()
            evaluation = self._evaluate_systems(systems)
            training = self.runner.get_result("model", TrainingStepResult)
            summary = summarize_training(training, evaluation)
            evaluation_directory = self.runner.get_directory("evaluation")
            examples = sample_examples(self._get_split_path("test"), evaluation_directory, systems)
            self.runner.commit(
                lambda path: write_report(path, self.runner, self.corpus, summary, examples)
            )
            if settings.drop_state:
                _delete_training_state(output)
        return BuildResult(
            model=output.path / "model",
            student=output.path / "student" if settings.distill else None,
            report=output.path / REPORT_FILENAME,
            comparison=evaluation.systems,
            examples=examples,
            redone=self.runner.rerun_steps,
            drift=evaluation.drift,
            summary=summary,
            with_memory=evaluation.with_memory,
        )

    def _validate_inputs(self) -> list[PathLike]:
        """Check the files, models and options of all steps first. Return the files and models."""
        from tulkur.training.train import validate_training_settings

        project = self.project
        settings = self.settings
        corpora = [self.corpus, *self.further_corpora, *self.held_out_corpora.values()]
        inputs = [path for corpus in corpora for path in corpus.paths]
        inputs += filter(None, (settings.monolingual, settings.glossary, settings.remote_prompt))
        inputs += settings.general or ()
        hash_files(inputs)
        local_backward = None if self._remote_backward_translator else settings.backward
        models = list(filter(None, (self.initial_model, local_backward)))
        needs_task = any(load_model(name).prompt_format.task_template for name in models)
        if needs_task and not self.langs and not project.training_options.get("source_prefix"):
            raise TulkurError("T5 requires the languages of its task, as in --langs en de")
        if settings.glossary:
            entries = read_glossary_entries(settings.glossary, self.langs, None)
            Glossary(entries, str(settings.glossary))
        validate_training_settings(TrainingSettings(**project.training_options))
        enabled_options: list[Mapping[str, Any]] = [project.training_options]
        if settings.filter:
            enabled_options.insert(0, project.filter_options)
        if settings.distill:
            enabled_options.append(project.distillation_options)
        for options in enabled_options:
            _compute_fingerprint(options)  # opens every file and model that they name
            for name in options.keys() & {*FILE_INPUTS, *MODEL_INPUTS, "data_weights"}:
                inputs += filter(None, to_sequence(options[name]))
        return [*inputs, *models]

    def _train_systems(self) -> dict[str, PathLike]:
        """Run every step before the evaluation, and return the models to compare, by name."""
        settings = self.settings
        split_sizes = self._split_corpus(self._filter_corpus() if settings.filter else self.corpus)
        options = self.project.training_options | TrainingOptions(langs=self.langs)
        synthetic_corpora = []
        if settings.monolingual:
            synthetic_path, synthetic_count = self._back_translate(settings.monolingual)
            synthetic_corpora.append(synthetic_path)
            if synthetic_count > split_sizes.train:
                options.setdefault("mix", [1, 1])  # real pairs are at least half of those sampled
        model = self._train_model("model", options, synthetic_corpora)
        systems: dict[str, PathLike] = {}
        if self.initial_model:
            systems[INITIAL_SYSTEM] = self.initial_model
        systems[TRAINED_SYSTEM] = model
        if settings.distill:
            systems["student"] = self._distill_student(model)
        return systems

    def _get_split_path(self, split: str) -> Path:
        return self.runner.get_directory("data") / f"{split}.jsonl"

    def _filter_corpus(self) -> Corpus:
        """Run the step `filtered`, and return the pairs that it kept."""
        options = self.project.filter_options.copy()
        options.update(self.corpus_options)

        def run_filter(directory: Path) -> FilterStepResult:
            from tulkur.filtering.noise.filter import filter_corpus

            result = filter_corpus(self.corpus.paths, directory, **options)
            if not result.kept:
                raise TulkurError(f"the filter kept no pair; see {directory / REPORT_FILENAME}")
            return FilterStepResult(pairs=result.pairs, kept=result.kept, reasons=result.reasons)

        fingerprint = _compute_fingerprint(options, corpus=self.corpus.paths)
        selection_keys = SELECTION_OPTIONS - {"fast"}
        self.runner.run_step("filtered", fingerprint, run_filter, FilterStepResult, selection_keys)
        directory = self.runner.get_directory("filtered")
        kept_paths = [directory / f"kept{suffix}" for suffix in self.corpus.suffixes]
        return Corpus(kept_paths, CorpusSettings(**self.corpus_options).replace(encoding="utf-8"))

    def _split_corpus(self, corpus: Corpus) -> SplitStepResult:
        """Run the step `data`, which writes training pairs that share no source with the rest."""
        held_out_corpora = self.held_out_corpora

        def write_splits(_: Path) -> SplitStepResult:
            held_out_sources = set[str]()
            counts = {}
            sampled_pairs = []  # the rest of the corpus, for its use as a translation memory
            # The user's splits come first, so that a sampled split excludes their sources.
            for split in sorted(("test", "valid"), key=lambda name: name not in held_out_corpora):
                pairs = (
                    held_out_corpora.get(split)
                    or scan_corpora([corpus], True, held_out_sources).held_out
                )
                usable_pairs = list(_iter_usable_pairs(pairs, set()))
                if not usable_pairs:
                    raise TulkurError(f"the {split} corpus has no pair with text on both sides")
                held_out_sources.update(source for source, _ in usable_pairs)
                counts[split] = write_pairs(self._get_split_path(split), usable_pairs)
                if split not in held_out_corpora:
                    sampled_pairs += usable_pairs
            write_pairs(self._get_split_path("held-out"), sampled_pairs)
            remaining = _iter_usable_pairs(chain(corpus, *self.further_corpora), held_out_sources)
            train_count = write_pairs(self._get_split_path("train"), remaining)
            return SplitStepResult(test=counts["test"], valid=counts["valid"], train=train_count)

        held_out_paths = {split: pairs.paths for split, pairs in held_out_corpora.items()}
        fingerprint = _compute_fingerprint(
            self.corpus_options, corpus=corpus.paths, **held_out_paths
        )
        for position, further_corpus in enumerate(self.further_corpora, 1):
            fingerprint.inputs[f"further_corpus_{position}"] = hash_files(further_corpus.paths)
        return self.runner.run_step("data", fingerprint, write_splits, SplitStepResult)

    def _train_model(
        self, step: str, options: TrainingOptions, further_corpora: Sequence[Path] = ()
    ) -> Path:
        """Run the training step `step`, and return the model's directory."""
        train_path = self._get_split_path("train")
        valid_path = self._get_split_path("valid")

        def run_training(directory: Path) -> TrainingStepResult:
            from tulkur.training.train import train

            result = train(
                train_path, directory, valid=valid_path, corpora=further_corpora, **options
            )
            return TrainingStepResult(
                updates=result.updates, validation=result.validation, kept_update=result.kept_update
            )

        fingerprint = _compute_fingerprint(
            options, train=[train_path, *further_corpora], valid=valid_path
        )
        self.runner.run_step(step, fingerprint, run_training, TrainingStepResult)
        return self.runner.get_directory(step)

    def _train_backward_model(self, reversed_langs: tuple[str, str] | None) -> Path:
        options = self.project.training_options.copy()
        if (
            self.initial_model
        ):  # which translates in the other direction, so only the budget applies
            options = TrainingOptions(
                time=options.get("time"),
                updates=options.get("updates"),
                device=self.settings.device,
                threads=self.settings.threads,
            )
        options.pop("mix", None)
        options.pop("source_prefix", None)
        options["columns"] = ("target", "source")
        options["langs"] = reversed_langs
        return self._train_model("backward", options)

    @cached_property
    def _remote_backward_translator(self) -> Translator | None:
        """The translator for --backward if that is an address. The first access connects to it."""
        settings = self.settings
        if not (settings.backward and is_remote_address(settings.backward)):
            settings.reject_remote_options()
            return None
        reversed_langs = self.langs[::-1] if self.langs else None
        options = settings.get_remote_options()
        return create_remote_translator(settings.backward, reversed_langs, **options)

    def _back_translate(self, text_path: Path) -> tuple[Path, int]:
        """Run the step `back-translated`, and return the path and the number of its pairs."""
        settings = self.settings
        reversed_langs = self.langs[::-1] if self.langs else None
        model = settings.backward or self._train_backward_model(reversed_langs)
        valid_path = self._get_split_path("valid")
        test_path = self._get_split_path("test")
        remote_translator = self._remote_backward_translator

        def write_pairs_file(directory: Path) -> BackTranslationStepResult:
            held_out_targets = {
                pair.target for pair in chain(Corpus(valid_path), Corpus(test_path))
            }
            lines = map(str.strip, read_lines(text_path, settings.encoding))
            translator = remote_translator or create_translator(
                [load_model(model)],
                reversed_langs,
                are_langs_explicit=bool(settings.langs),
                device=settings.device,
                threads=settings.threads,
            )
            usable_lines = (line for line in lines if line and line not in held_out_targets)
            path = directory / "pairs.jsonl"
            write_synthetic_pairs(path, usable_lines, translator, swap_sides=True)
            pair_count = sum(1 for _ in read_lines(path))
            if not pair_count:
                raise TulkurError(f"no line of {text_path} could be back-translated")
            return BackTranslationStepResult(pairs=pair_count)

        fingerprint = _compute_fingerprint(
            CorpusOptions(encoding=settings.encoding),
            backward=None if remote_translator else model,
            monolingual=text_path,
            valid=valid_path,
            test=test_path,
        )
        if remote_translator:
            fingerprint.inputs["backward_model"] = {"sha256": remote_translator.remote_model.digest}
        result = self.runner.run_step(
            "back-translated", fingerprint, write_pairs_file, BackTranslationStepResult
        )
        return self.runner.get_directory("back-translated") / "pairs.jsonl", result.pairs

    def _distill_student(self, teacher: Path) -> Path:
        """Run the step `student`, and return the student's directory."""
        options = self.project.distillation_options.copy()
        options["langs"] = self.langs
        train_path = self._get_split_path("train")
        valid_path = self._get_split_path("valid")

        def run_distillation(directory: Path) -> StepResult:
            from tulkur.pipeline.distill import distill

            distill(train_path, teacher, directory, valid=valid_path, **options)
            return StepResult()

        fingerprint = _compute_fingerprint(
            options, train=train_path, valid=valid_path, teacher=teacher
        )
        self.runner.run_step("student", fingerprint, run_distillation, StepResult)
        return self.runner.get_directory("student")

    def _evaluate_systems(self, systems: dict[str, PathLike]) -> EvaluationStepResult:
        """Run the step `evaluation`, which writes and scores each system's test translations."""
        settings = self.settings
        test_path = self._get_split_path("test")

        def run_evaluation(directory: Path) -> EvaluationStepResult:
            train_count = self.runner.get_result("data", SplitStepResult).train
            memory_path = None
            if train_count <= MAX_EVALUATED_MEMORY_PAIRS:
                memory_path = self._get_split_path("train")
            return evaluate_systems(
                directory,
                systems,
                test_path,
                memory_path,
                self.general_text,
                self.project,
                self.langs,
            )

        fingerprint = _compute_fingerprint(
            {},
            init=systems.get(INITIAL_SYSTEM),
            model=systems[TRAINED_SYSTEM],
            student=systems.get("student"),
            test=test_path,
            glossary=settings.glossary,
            general=self.general_corpus.paths if self.general_corpus else None,
        )
        return self.runner.run_step("evaluation", fingerprint, run_evaluation, EvaluationStepResult)
