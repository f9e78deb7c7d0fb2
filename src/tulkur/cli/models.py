"""The commands `info`, `shortlist` and `export`."""

import json as json_module
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from tulkur.cli.options import FLAT, MODEL_FLAG, MODEL_HELP, CorpusFiles, Output
from tulkur.settings import MULTIPLE_VALUES
from tulkur.text.settings import CorpusSettings

SINGLE_MODEL = Parameter.combine(MODEL_FLAG, Parameter(help=MODEL_HELP))


def info(model: Annotated[str | None, SINGLE_MODEL] = None, *, json: bool = False) -> None:
    """Describe a model. Without one, describe how models will run on this machine.

    Parameters
    ----------
    json
        Print a JSON object.
    """
    from tulkur.checkpoints.encoder_registry import describe_model
    from tulkur.ops.devices import describe_machine

    description: dict[str, Any] = describe_model(model) if model else describe_machine()
    if json:
        print(json_module.dumps(description, ensure_ascii=False))
        return
    for metric, score in description.pop("validation", {}).items():
        description[f"valid {metric}"] = f"{score:.2f}"
    for name, value in description.items():
        print(f"{name.replace('_', ' '):22} {value}")


def shortlist(
    files: CorpusFiles,
    /,
    *,
    model: Annotated[str, SINGLE_MODEL],
    output: Output = "-",
    corpus_settings: Annotated[CorpusSettings | None, FLAT] = None,
) -> None:
    """Print the likely target subwords for each source subword of a model, in Marian's format.

    A shortlist saved as shortlist.s2t in a Tulkur model's directory is used by default.
    """
    from tulkur.checkpoints.model_files import list_model_files
    from tulkur.checkpoints.registry import load_model
    from tulkur.checkpoints.shortlist import write_shortlist
    from tulkur.formats.corpus import Corpus
    from tulkur.training.guided_alignment import build_shortlist_entries
    from tulkur.utils.lines import check_output_paths

    # A model's shortlist is this command's output, and not among its inputs.
    model_files = [path for path in list_model_files([model]) if ".s2t" not in path.suffixes]
    check_output_paths([output], [*files, *model_files])
    entries = build_shortlist_entries(Corpus(files, corpus_settings), load_model(model))
    write_shortlist(entries, output)


def export(
    *,
    model: Annotated[str, SINGLE_MODEL],
    format: Literal["huggingface", "marian", "ctranslate2"],
    out: Path,
    vocabs: Annotated[list[Path] | None, MULTIPLE_VALUES] = None,
    overwrite: bool = False,
) -> None:
    """Convert a model for another toolkit, or report the features that the toolkit lacks.

    Parameters
    ----------
    format
        Format to write. huggingface is the MarianMT architecture.
    out
        Output directory.
    vocabs
        Vocabulary files of a Marian or Nematus model, if they are not found automatically.
    overwrite
        Replace existing files in the output directory.
    """
    from tulkur.checkpoints.export import export as export_model

    print(export_model(model, out, format, vocabs=vocabs or (), overwrite=overwrite))
