"""The commands `filter`, `prune`, `align` and `estimate`."""

from pathlib import Path
from typing import Annotated, Literal

from tulkur.alignment.settings import AlignmentSettings
from tulkur.cli.options import (
    FLAT,
    MODEL_FLAG,
    CorpusFiles,
    CorpusOption,
    Output,
    get_explicit_options,
)
from tulkur.filtering.literalness.settings import PruningSettings
from tulkur.filtering.noise.settings import FilterSettings
from tulkur.filtering.quality.settings import EstimationSettings


def filter(
    files: CorpusFiles,
    /,
    *,
    out: Path,
    clean: CorpusOption = None,
    settings: Annotated[FilterSettings | None, FLAT] = None,
) -> None:
    """Keep the pairs of a noisy corpus that are worth training on.

    Run it again to resume, or to select pairs by another rule from the stored scores.

    Parameters
    ----------
    out
        Output directory for scores.tsv, the kept and rejected pairs, the models and report.html.
    clean
        Trusted corpus to train the word aligner and the scoring models on.
    """
    from tulkur.filtering.noise.filter import filter_corpus

    filter_corpus(files, out, clean=clean, **get_explicit_options(settings))


def prune(
    files: CorpusFiles, /, *, out: Path, settings: Annotated[PruningSettings | None, FLAT] = None
) -> None:
    """Keep the most literal pairs of a corpus.

    Run it again with other thresholds to select pairs from the stored scores.

    Parameters
    ----------
    out
        Output directory for scores.tsv, the kept and rejected pairs, and report.html.
    """
    from tulkur.filtering.literalness.prune import prune_corpus

    prune_corpus(files, out, **get_explicit_options(settings))


def align(
    files: CorpusFiles,
    /,
    *,
    output: Output = "-",
    model: Annotated[Path | None, MODEL_FLAG] = None,
    save: Path | None = None,
    lexicon: Path | None = None,
    style: Literal["links", "probabilities", "json"] = "links",
    overwrite: bool = False,
    settings: Annotated[AlignmentSettings | None, FLAT] = None,
) -> None:
    """Print the word alignment of each pair as links i-j: source index, target index, from 0.

    Parameters
    ----------
    model
        Directory of a saved aligner to use. Default: train one on this corpus.
    save
        Directory to save the trained aligner in.
    lexicon
        TSV file to write the lexical translation table to.
    style
        Output style. probabilities prints i-j:p. json includes the words that the indices refer
        to, which you need if the input is not tokenized.
    overwrite
        Replace a different aligner in the --save directory.
    """
    from tulkur.alignment.corpus import align_files

    align_files(
        files,
        output,
        settings or AlignmentSettings(),
        model=model,
        save=save,
        lexicon=lexicon,
        style=style,
        overwrite=overwrite,
    )


def estimate(
    files: CorpusFiles,
    /,
    *,
    encoder: str,
    output: Output = "-",
    settings: Annotated[EstimationSettings | None, FLAT] = None,
) -> None:
    """Print a quality score from 0 to 1 for each translation, and a blank line for a blank pair.

    The corpus has the sources and their translations. No reference is needed.

    Parameters
    ----------
    encoder
        Multilingual text encoder, as a directory or a name such as sentence-transformers/LaBSE.
    """
    from tulkur.checkpoints.model_files import list_model_files
    from tulkur.filtering.quality.estimate import estimate_quality
    from tulkur.utils.lines import check_output_paths, write_text
    from tulkur.utils.progress import track_progress

    check_output_paths([output], [*files, *list_model_files([encoder])])
    scores = estimate_quality(files, encoder, **get_explicit_options(settings))
    with write_text(output) as file:
        for score in track_progress(scores, "Estimating", output != "-"):
            file.write("\n" if score is None else f"{score:.4f}\n")
