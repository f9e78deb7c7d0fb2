"""The commands `train`, `distill` and `build`."""

import time
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from tulkur.cli.options import (
    FLAT,
    Corpora,
    CorpusFiles,
    CorpusOption,
    Models,
    get_explicit_options,
)
from tulkur.pipeline.settings import BuildSettings, DistillingSettings
from tulkur.training.settings import TrainingSettings


def train(
    files: CorpusFiles,
    /,
    *,
    out: Path,
    valid: Corpora = None,
    corpus: Corpora = None,
    config: Path | None = None,
    settings: Annotated[TrainingSettings | None, FLAT] = None,
) -> None:
    """Train a translation model. Running the same command again resumes it.

    Parameters
    ----------
    out
        Output directory for the best model, the log and the checkpoint.
    valid
        Validation corpus. Repeat it for more. Default: pairs held out from the training corpus.
    corpus
        Additional training corpus, as one file or two, in any languages. Repeat it for more.
    config
        TOML file of options named like these flags, or a Marian YAML file. Flags override it.
    """
    start_time = time.monotonic()  # importing PyTorch counts against --time
    from tulkur.training.train import train as train_model

    options = get_explicit_options(settings)
    train_model(
        files,
        out,
        corpora=corpus or (),
        valid_corpora=valid or (),
        config=config,
        start_time=start_time,
        **options,
    )


def distill(
    files: CorpusFiles,
    /,
    *,
    model: Models = None,
    out: Path,
    text: Path | None = None,
    valid: CorpusOption = None,
    config: Path | None = None,
    settings: Annotated[DistillingSettings | None, FLAT] = None,
) -> None:
    """Train a small, fast student on the translations of the teacher that -m names.

    Running the same command again resumes it.

    Parameters
    ----------
    out
        Output directory for the student, its shortlist and its comparison with the teacher.
    text
        Additional source-language text for the teacher to translate, one sentence per line.
    valid
        Validation corpus. Default: pairs held out from the training corpus.
    config
        TOML file of options named like these flags. Flags override it.
    """
    from tulkur.pipeline.distill import distill as distill_model

    options = get_explicit_options(settings)
    print(distill_model(files, model or (), out, text=text, valid=valid, config=config, **options))


def build(
    files: Annotated[list[str], Parameter(name="CORPUS")],
    /,
    *,
    out: Path | None = None,
    corpus: Corpora = None,
    settings: Annotated[BuildSettings | None, FLAT] = None,
) -> None:
    """Filter a corpus, train and evaluate a model, and write a report.

    Running it again repeats only the steps whose inputs or options changed.

    Parameters
    ----------
    files
        Two line-aligned files, one file of pairs, or a TOML project file that names the corpus.
    out
        Output directory for each step's results and for report.html.
    corpus
        Additional trusted corpus, which is not filtered. Repeat it for more.
    """
    from tulkur.pipeline.build import build as build_model

    options: dict[str, Any] = get_explicit_options(settings)
    options["corpora"] = corpus
    print(build_model(files, out, **options))
