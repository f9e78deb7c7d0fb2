"""The inputs and options of a build, merged from a TOML project file and explicit options."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from tulkur.errors import TulkurError
from tulkur.filtering.noise import settings as filter_settings
from tulkur.formats.corpus import CorpusFiles
from tulkur.options import DistillingOptions, FilterOptions, TrainingOptions
from tulkur.pipeline.settings import BuildSettings, DistillingSettings
from tulkur.settings import Settings
from tulkur.text.settings import CorpusSettings
from tulkur.training.settings import TrainingSettings
from tulkur.utils.lines import PathLike
from tulkur.utils.toml import normalize_option_names, read_toml

SETTINGS_BY_TABLE: dict[str, type[Settings]] = {
    "filter": filter_settings.FilterSettings,
    "train": TrainingSettings,
    "distill": DistillingSettings,
}
TOP_LEVEL_ONLY_OPTIONS = {*CorpusSettings.model_fields, "overwrite"}
BUDGET_OPTIONS = {"time", "updates"}
PATH_LIST_OPTIONS = {"corpus", "valid", "test", "general", "clean", "test_sets"}
PATH_OPTIONS = PATH_LIST_OPTIONS | {
    "out",
    "monolingual",
    "glossary",
    "domain",
    "embeddings",
    "remote_prompt",
}
# Their values are paths, or model names on the Hugging Face Hub.
MODEL_OPTIONS = {"init", "backward", "vocabulary", "decoder_init", *filter_settings.MODEL_OPTIONS}


class FilterStepOptions(FilterOptions, total=False):
    """The [filter] table: the options of `filter_corpus`, and its `clean` corpus."""

    clean: CorpusFiles


@dataclass(frozen=True)
class Project:
    """A validated build specification.

    The options of a step are not settings objects, because a step's fingerprint holds only the
    options that were set, in the form in which they were set.
    """

    corpus: list[str]
    further_corpora: list[list[str]]  # not filtered
    output_directory: Path
    settings: BuildSettings
    filter_options: FilterStepOptions
    training_options: TrainingOptions
    distillation_options: DistillingOptions


def read_project(files: CorpusFiles, out: PathLike | None, options: Mapping[str, Any]) -> Project:
    """Merge and validate the arguments of `build`.

    Args:
        files: The corpus, or a TOML project file that names it.
        out: The output directory. It overrides the project file's, as `options` do.
    """
    corpus = _to_path_list(files)
    file_options: dict[str, Any] = {}
    if len(corpus) == 1 and Path(corpus[0]).suffix.lower() == ".toml":
        path = Path(corpus[0])
        file_options = _resolve_paths(read_toml(path), path.parent)
        corpus = file_options.pop("corpus", [])
        if not corpus:
            raise TulkurError(f'{path} names no corpus; add a line such as corpus = "memory.tmx"')
    file_out = file_options.pop("out", None)
    output_directory = out or file_out
    if not output_directory:
        raise TulkurError("--out is required: the directory to build in")

    explicit_options = dict(options)
    file_corpora = file_options.pop("corpora", [])
    further_corpora = explicit_options.pop("corpora", None) or file_corpora
    tables = {
        name: _pop_table(file_options, name) | _pop_table(explicit_options, name)
        for name in SETTINGS_BY_TABLE
    }
    settings = _create_build_settings(_override_options(file_options, explicit_options))
    step_options = _resolve_step_options(settings, tables)
    if settings.general and not step_options["train"]["init"]:
        raise TulkurError("--general requires --init, the model whose drift it measures")
    return Project(
        corpus=corpus,
        further_corpora=list(map(_to_path_list, to_sequence(further_corpora))),
        output_directory=Path(output_directory),
        settings=settings,
        filter_options=cast(FilterStepOptions, step_options["filter"]),
        training_options=cast(TrainingOptions, step_options["train"]),
        distillation_options=cast(DistillingOptions, step_options["distill"]),
    )


def _pop_table(options: dict[str, Any], name: str) -> dict[str, Any]:
    """Remove and return the table `name` of `options`. A table enables its optional step."""
    if not isinstance(options.get(name), dict):
        return {}
    table: dict[str, Any] = options.pop(name)
    if name in BuildSettings.model_fields:
        options[name] = True
    return table


def _create_build_settings(options: dict[str, Any]) -> BuildSettings:
    corpora = {
        name: _to_path_list(options[name])
        for name in ("valid", "test", "general")
        if options.get(name)
    }
    settings = BuildSettings(**options | corpora)
    if settings.backward and not settings.monolingual:
        raise TulkurError("--backward requires --monolingual, the text that it back-translates")
    return settings


def _resolve_step_options(
    settings: BuildSettings, tables: dict[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Return each table with the top-level options that it inherits, after validating it."""
    hardware = {"device": settings.device, "threads": settings.threads}
    budget = settings.model_dump(include=BUDGET_OPTIONS, exclude_none=True)
    uses_neural_filter = bool(tables["filter"].keys() & filter_settings.NEURAL_OPTIONS)
    step_options = {
        "filter": hardware | {"fast": not uses_neural_filter} | tables["filter"],
        "train": _override_options(hardware | budget | {"init": settings.init}, tables["train"]),
        "distill": _override_options(hardware | budget, tables["distill"]),
    }
    for name, settings_class in SETTINGS_BY_TABLE.items():
        options = dict(step_options[name])
        if name == "filter":
            options.pop("clean", None)  # a parameter of `filter_corpus`, and not a settings field
        try:
            if misplaced_options := tables[name].keys() & TOP_LEVEL_ONLY_OPTIONS:
                raise TulkurError(f"{min(misplaced_options)} is valid only at the top level")
            settings_class(**options)
        except TulkurError as error:
            raise TulkurError(f"in [{name}], {error}") from None
    return step_options


def _override_options(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `defaults | overrides`, where an override of `time` or `updates` replaces both."""
    if overrides.keys() & BUDGET_OPTIONS:
        defaults = {name: value for name, value in defaults.items() if name not in BUDGET_OPTIONS}
    return defaults | overrides


def to_sequence(value: Any) -> Sequence[Any]:
    """Return `value` if it is a list or a tuple, and otherwise a list that contains it."""
    return value if isinstance(value, list | tuple) else [value]


def _to_path_list(files: Any) -> list[str]:
    return list(map(str, to_sequence(files)))


def _resolve_paths(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `table` with its relative paths resolved against the project file's `directory`."""

    def resolve_path(name: Any) -> str:
        return os.fspath(directory / os.path.expanduser(str(name)))  # noqa: PTH111

    resolved = {}
    for name, value in table.items():
        if name in SETTINGS_BY_TABLE and isinstance(value, dict):
            value = _resolve_paths(normalize_option_names(value), directory)
        elif name == "corpora":
            value = [list(map(resolve_path, to_sequence(files))) for files in to_sequence(value)]
        elif name in PATH_LIST_OPTIONS:
            value = list(map(resolve_path, to_sequence(value)))
        elif name in PATH_OPTIONS or (name in MODEL_OPTIONS and Path(resolve_path(value)).exists()):
            value = resolve_path(value)
        resolved[name] = value
    return resolved
