"""The commands `evaluate` and `plot`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from tulkur.cli.options import FLAT, Models, get_explicit_options, list_model_inputs
from tulkur.cli.plain_evaluate import print_score
from tulkur.errors import TulkurError
from tulkur.metrics.defaults import Metric
from tulkur.metrics.settings import EvaluationSettings
from tulkur.translation.settings import ModelSettings


def evaluate(
    metric: Metric,
    hypotheses: str,
    /,
    *,
    ref: Annotated[list[str], Parameter(negative=())],
    src: str | None = None,
    baseline: str | None = None,
    json: bool = False,
    settings: Annotated[EvaluationSettings | None, FLAT] = None,
) -> None:
    """Score a system's output against references.

    Parameters
    ----------
    metric
        Metric to compute.
    hypotheses
        File with the system's output, one segment per line, or - for standard input.
    ref
        Reference file. Repeat it for several references. m2 and errant take one M2 file.
    src
        File with the source text for comet, or the uncorrected text for gleu.
    baseline
        File with another system's output, to compare with by paired bootstrap resampling.
    json
        Print a JSON object with the score, from 0 to 100, and its signature.
    """
    from tulkur.metrics.evaluate import evaluate as compute_score

    options = get_explicit_options(settings)
    result = compute_score(metric, hypotheses, ref, source=src, baseline=baseline, **options)
    print_score(result, json)


def plot(
    runs: list[Path] | None = None,
    /,
    *,
    out: Annotated[Path | None, Parameter(name=["--out", "--output", "-o"])] = None,
    against: Literal["update", "seconds"] = "update",
    model: Models = None,
    attention: str | None = None,
    target: str | None = None,
    search: str | None = None,
    beam: int = 4,
    model_settings: Annotated[ModelSettings | None, FLAT] = None,
) -> None:
    """Plot the learning curves of training runs, or a model's attention or search on a sentence.

    Parameters
    ----------
    runs
        Training directories, or their log.jsonl files.
    out
        Output .svg or .html file. Default: attention.svg, search.svg, or curves.svg in the
        first run's directory.
    against
        Horizontal axis of the learning curves.
    attention
        Source sentence to plot the model's attention for.
    target
        With --attention, a translation to use instead of the model's output.
    search
        Source sentence to plot the beam search for.
    beam
        Beam size used by --attention and --search.
    """
    if [bool(runs), attention is not None, search is not None].count(True) != 1:
        raise TulkurError("name training runs, or give -m with --attention or with --search")
    if target is not None and attention is None:
        raise TulkurError("--target requires --attention")
    if runs:
        from tulkur.reports.curves import plot_runs

        out = out or (runs[0] if runs[0].is_dir() else runs[0].parent) / "curves.svg"
        plot_runs(runs, out, against)
    else:
        from tulkur.translation.plots import plot_attention, plot_search
        from tulkur.translation.translator import Translator
        from tulkur.utils.lines import check_output_paths

        out = out or Path("search.svg" if attention is None else "attention.svg")
        check_output_paths([out], list_model_inputs(model, model_settings))
        translator = Translator(model or (), beam=beam, **get_explicit_options(model_settings))
        if attention is not None:
            plot_attention(translator, attention, target, out)
        else:
            plot_search(translator, search or "", out)
    print(out)
