"""Parameters that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token

from tulkur.settings import MULTIPLE_VALUES, Settings, list_corpus_files

MODEL_HELP = "Model directory, Marian .npz file or Hugging Face name."
FLAT = Parameter(name="*")
"""Marks a settings parameter, so that each of its fields becomes a flag."""

CorpusFiles = Annotated[
    list[str],
    Parameter(
        name="CORPUS",
        help="Two line-aligned files, or one table (TSV, CSV, XLSX), JSON Lines, a ||| b, TMX, "
        "XLIFF, PO or M2 file.",
    ),
]
Models = Annotated[
    list[str] | None,
    Parameter(
        name=["--model", "-m"],
        negative=(),
        help=f"{MODEL_HELP} Repeat it for an ensemble. translate and distill also take the "
        "address of an OpenAI-compatible server, such as http://localhost:8000/v1.",
    ),
]
MODEL_FLAG = Parameter(name=["--model", "-m"])
Input = Annotated[str, Parameter(name=["--input", "-i"])]
Output = Annotated[
    str, Parameter(name=["--output", "-o"], help="Output file. Default: standard output.")
]
CorpusOption = Annotated[list[str] | None, MULTIPLE_VALUES]


def _group_by_occurrence(_: type, tokens: Sequence[Token]) -> list[list[str]]:
    """Return the files of each occurrence: `--corpus a.en a.de --corpus b.tmx` is two corpora."""
    corpora: list[list[str]] = []
    for token in tokens:
        if token.index == 0:
            corpora.append([])
        corpora[-1].append(token.value)
    return corpora


Corpora = Annotated[list[Any] | None, MULTIPLE_VALUES, Parameter(converter=_group_by_occurrence)]


def get_explicit_options(*settings_objects: Settings | None) -> dict[str, Any]:
    """Return the options that the user set, as keyword arguments."""
    return {
        name: getattr(settings, name)
        for settings in settings_objects
        if settings
        for name in settings.model_fields_set
    }


def list_model_inputs(models: Sequence[str] | None, settings: Settings | None) -> list[Path]:
    """Return the files of `models`, and the input files that the `ModelSettings` name."""
    from tulkur.checkpoints.model_files import list_model_files

    options = get_explicit_options(settings)
    paths = list_model_files([*(models or ()), options.get("encoder")])
    paths += options.get("vocabs") or ()
    if glossary := options.get("glossary"):
        paths.append(glossary)
    paths += list_corpus_files(options.get("memory"))
    if post_edits := options.get("post_edits"):
        paths.append(post_edits)
    if (shortlist := options.get("shortlist")) and shortlist != "none":
        paths.append(Path(shortlist))
    return paths


def list_dictionary_files(dictionary: Path | None) -> list[Path]:
    """Return the existing `.dic` and `.aff` files of a Hunspell dictionary."""
    paths = [dictionary.with_suffix(suffix) for suffix in (".dic", ".aff")] if dictionary else []
    return [path for path in paths if path.is_file()]
