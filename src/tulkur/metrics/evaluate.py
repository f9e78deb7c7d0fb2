"""Scores a system's output against references, with a signature of the metric's settings.

Every metric but AER maps each sentence to sufficient statistics and their sum to a score, so one
bootstrap implementation serves all of them.
"""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack, get_args

from tulkur.errors import TulkurError
from tulkur.metrics.defaults import EvaluationDefaults, Metric
from tulkur.options import EvaluationOptions
from tulkur.utils.lines import PathLike, get_display_name, read_lines

if TYPE_CHECKING:
    import numpy as np

    from tulkur.formats.m2 import AnnotatedSentence
    from tulkur.metrics.settings import EvaluationSettings

type OptionValues = EvaluationSettings | EvaluationDefaults
MAX_SMALL_OUTPUT_CHARACTERS = 20_000  # sacreBLEU counts these in less time than NumPy imports
TextInput = PathLike | Iterable[str]
"""A file's path, or its lines."""
METRICS_BY_OPTION = {
    "lowercase": ("bleu", "chrf"),
    "tokenize": ("bleu",),
    "word_order": ("chrf",),
    "beta": ("m2", "errant"),
    "comet_model": ("comet",),
}


class NamedLines(NamedTuple):
    """The contents of an input, with its name for error messages."""

    name: str
    lines: list[Any]  # strings, or the sentences of an M2 file


@dataclass(frozen=True)
class Score:
    """The result of `evaluate`. `str()` gives the line that the command prints."""

    metric: str
    score: float  # a percentage; for TER and AER, lower is better
    signature: str  # the settings that determine the score
    details: dict[str, Any]  # specific to the metric, plus the comparison with a baseline

    def __str__(self) -> str:
        details = self.details
        text = f"{self.metric} = {self.score:.2f}"
        if self.metric.startswith(("M2", "ERRANT")):
            text += f", precision {details['precision']:.2f}, recall {details['recall']:.2f}"
        if "p_value" in details:
            low, high = details["difference_interval"]
            text += f"; baseline {details['baseline']:.2f}, difference {low:+.2f} to {high:+.2f}"
            text += f" (95%), p = {details['p_value']:.3f}"
        return f"{text} ({self.signature})"


class CorpusMetric(NamedTuple):
    """A corpus-level metric that is bound to its references."""

    name: str
    signature: str
    compute_statistics: Callable[[list[str]], np.ndarray]  # hypotheses to [sentences, statistics]
    compute_score: Callable[[np.ndarray], float]  # summed statistics to a score from 0 to 100
    compute_details: Callable[[np.ndarray], dict[str, Any]]  # summed statistics to `Score.details`
    sum_without_numpy: Callable[[list[str]], Any] | None = None  # hypotheses to summed statistics


def evaluate(
    metric: Metric,
    hypotheses: TextInput,
    references: Sequence[TextInput],
    *,
    source: TextInput | None = None,
    baseline: TextInput | None = None,
    **options: Unpack[EvaluationOptions],
) -> Score:
    """Score `hypotheses` against `references`. Each text is a path or an iterable of lines.

    Args:
        references: One complete text for each reference. For m2 and errant, one M2 file.
        source: The source text for comet, or the uncorrected text for gleu.
        baseline: Another system's output, to compare with by paired bootstrap resampling.
        **options: The fields of `EvaluationSettings`.
    """
    settings: OptionValues = EvaluationDefaults()
    if options:
        settings = _validate_options(metric, options, has_baseline=baseline is not None)
    outputs = [_read_text(text, settings) for text in (hypotheses, baseline) if text is not None]
    if metric == "aer":
        return _evaluate_aer(outputs, _read_references(references, settings))
    corpus_metric = create_metric(metric, references, source, settings, outputs)
    comparison = {}
    if baseline is None:
        totals = _sum_statistics(corpus_metric, outputs[0].lines)
    else:
        statistics = corpus_metric.compute_statistics(outputs[0].lines)
        baseline_statistics = corpus_metric.compute_statistics(outputs[1].lines)
        totals = statistics.sum(axis=0)
        comparison = run_paired_bootstrap(
            corpus_metric.compute_score, statistics, baseline_statistics, settings.samples
        )
    details = corpus_metric.compute_details(totals) | comparison
    return Score(
        corpus_metric.name, corpus_metric.compute_score(totals), corpus_metric.signature, details
    )


def _sum_statistics(corpus_metric: CorpusMetric, hypotheses: list[str]) -> Any:
    """Return the summed statistics. A small output is not worth importing NumPy for."""
    is_small = sum(map(len, hypotheses)) + len(hypotheses) <= MAX_SMALL_OUTPUT_CHARACTERS
    if is_small and corpus_metric.sum_without_numpy and "numpy" not in sys.modules:
        return corpus_metric.sum_without_numpy(hypotheses)
    return corpus_metric.compute_statistics(hypotheses).sum(axis=0)


def _validate_options(
    metric: str, options: Mapping[str, Any], has_baseline: bool
) -> EvaluationSettings:
    """Return the settings. Raises `TulkurError` for a changed option that has no effect."""
    from tulkur.metrics.settings import EvaluationSettings

    settings = EvaluationSettings(**options)
    changed_options = settings.model_dump(exclude_defaults=True)
    if settings.tokenize == "none":  # this is what the other metrics do anyway
        del changed_options["tokenize"]
    for name, metrics in METRICS_BY_OPTION.items():
        if name in changed_options and metric not in metrics:
            flag = f"--{name.replace('_', '-')}"
            raise TulkurError(f"{flag} applies only to {' and '.join(metrics)}, not to {metric}")
    if "samples" in changed_options and not has_baseline:
        raise TulkurError("--samples applies only to a comparison with --baseline")
    return settings


def create_metric(
    metric: str,
    references: Sequence[TextInput],
    source: TextInput | None,
    settings: OptionValues,
    outputs: Sequence[NamedLines],
) -> CorpusMetric:
    """Read `references` and `source`, and bind the metric named `metric` to them.

    `outputs` are only checked to have the same number of lines.
    """
    reference_texts = _read_references(references, settings)
    is_edit_metric = metric in ("m2", "errant")
    if is_edit_metric:
        from tulkur.formats.m2 import parse_m2

        if len(reference_texts) > 1:
            raise TulkurError(
                f"{metric} takes one M2 file, which may hold several annotators; "
                f"got {len(reference_texts)} references"
            )
        name, lines = reference_texts[0]
        reference_texts = [NamedLines(name, list(parse_m2(lines, name)))]
    source_texts = [] if source is None else [_read_text(source, settings)]
    _check_line_counts([*outputs, *reference_texts, *source_texts])
    reference_lines = [text.lines for text in reference_texts]
    if is_edit_metric:
        return create_edit_metric(metric, reference_lines[0], settings.beta)
    if metric == "gleu":
        if not source_texts:
            raise TulkurError("gleu requires the uncorrected text; give it with --src")
        return _create_gleu_metric(source_texts[0].lines, reference_lines)
    if metric == "bleu":
        return _create_bleu_metric(reference_lines, settings)
    if metric == "chrf":
        return _create_chrf_metric(reference_lines, settings)
    if metric == "ter":
        return _create_ter_metric(reference_lines)
    if metric == "comet":
        if not source_texts:
            raise TulkurError("comet requires the source text; give it with --src")
        return _create_comet_metric(source_texts[0].lines, reference_lines, settings.comet_model)
    raise TulkurError(f"there is no metric {metric}; choose one of {', '.join(get_args(Metric))}")


def run_paired_bootstrap(
    compute_score: Callable[[np.ndarray], float],
    system_statistics: np.ndarray,
    baseline_statistics: np.ndarray,
    sample_count: int,
) -> dict[str, Any]:
    """Compare two systems' statistics, [sentences, statistics], by resampling (Koehn 2004).

    Returns:
        The baseline's score, the 95% interval of the difference, and the two-sided p-value.
    """
    import numpy as np

    generator = np.random.default_rng(0)
    sentence_count = len(system_statistics)
    stacked_statistics = np.stack([system_statistics, baseline_statistics]).astype(float)
    differences = []
    for _ in range(sample_count):
        sentence_indices = generator.integers(sentence_count, size=sentence_count)
        sentence_weights = np.bincount(sentence_indices, minlength=sentence_count)
        system_totals, baseline_totals = sentence_weights @ stacked_statistics
        differences.append(compute_score(system_totals) - compute_score(baseline_totals))
    baseline_score = compute_score(baseline_statistics.sum(axis=0))
    observed_difference = compute_score(system_statistics.sum(axis=0)) - baseline_score
    null_differences = np.array(differences) - np.mean(differences)
    extreme_count = int(np.count_nonzero(np.abs(null_differences) >= abs(observed_difference)))
    return {
        "baseline": baseline_score,
        "difference_interval": np.percentile(differences, [2.5, 97.5]).tolist(),
        "p_value": (extreme_count + 1) / (sample_count + 1),
    }


def _read_text(text: TextInput, settings: OptionValues) -> NamedLines:
    if isinstance(text, str | os.PathLike):
        return NamedLines(get_display_name(text), list(read_lines(text, settings.encoding)))
    return NamedLines("a list", list(text))


def _read_references(references: Sequence[TextInput], settings: OptionValues) -> list[NamedLines]:
    if not references:
        raise TulkurError("give at least one reference with --ref")
    if isinstance(references, str | os.PathLike):
        references = [references]
    return [_read_text(text, settings) for text in references]


def _check_line_counts(texts: Sequence[NamedLines]) -> None:
    """Raise `TulkurError` unless all `texts` have the same nonzero number of lines."""
    first, *others = texts
    for other in others:
        if len(other.lines) != len(first.lines):
            raise TulkurError(
                f"{first.name} has {len(first.lines)} lines, but {other.name} has "
                f"{len(other.lines)}. Each line needs its reference on the same line."
            )
    if not first.lines:
        raise TulkurError(f"{first.name} is empty, so there is nothing to score")


def _evaluate_aer(outputs: list[NamedLines], references: list[NamedLines]) -> Score:
    from tulkur.metrics.aer import compute_aer

    _check_line_counts(outputs + references)
    if len(references) > 1:
        raise TulkurError(
            "aer takes one reference, with sure (i-j) and possible (i?j) links; "
            f"got {len(references)}"
        )
    if len(outputs) > 1:
        raise TulkurError("aer does not support --baseline; score each system separately")
    (output,) = outputs
    (reference,) = references
    error_rate, details = compute_aer(output.lines, reference.lines, output.name, reference.name)
    return Score("AER", error_rate, "links:sure+possible|from:0", details)


def create_edit_metric(
    metric: str, gold_sentences: Sequence[AnnotatedSentence], beta: float = 0.5
) -> CorpusMetric:
    """Return the edit-based F-score `metric`, "m2" or "errant", bound to `gold_sentences`."""
    from tulkur.metrics import maxmatch
    from tulkur.metrics.errant import count_errant_edits

    # Tuning scores the same hypotheses many times. A key is (sentence index, hypothesis).
    counts_by_key: dict[tuple[int, str], list[maxmatch.EditCounts]] = {}

    def compute_statistics(hypotheses: list[str]) -> np.ndarray:
        if metric == "errant":
            return count_errant_edits(gold_sentences, hypotheses, beta)
        for index, hypothesis in set(enumerate(hypotheses)).difference(counts_by_key):
            counts = maxmatch.count_sentence_edits(gold_sentences[index], hypothesis)
            counts_by_key[index, hypothesis] = counts
        return maxmatch.select_annotators(
            map(counts_by_key.__getitem__, enumerate(hypotheses)), beta
        )

    annotator_count = max(len(sentence.annotators) for sentence in gold_sentences)
    signature = f"beta:{beta:g}|annotators:{annotator_count}"
    if metric == "m2":
        signature += f"|unchanged:{maxmatch.MAX_UNCHANGED_TOKENS}"
    return CorpusMetric(
        f"{metric.upper()} F{beta:g}",
        signature,
        compute_statistics,
        lambda totals: 100 * maxmatch.compute_f_score(totals.tolist(), beta),
        lambda totals: maxmatch.summarize_counts(totals.tolist()),
    )


def _create_gleu_metric(sources: list[str], references: list[list[str]]) -> CorpusMetric:
    """Return GLEU, whose statistics hold one set of counts for each round of reference sampling."""
    import numpy as np

    from tulkur.metrics import gleu

    reference_indices = gleu.sample_reference_indices(len(sources), len(references)).T
    sentence_count, round_count = reference_indices.shape

    def compute_statistics(hypotheses: list[str]) -> np.ndarray:
        groups = zip(sources, hypotheses, *references, strict=True)
        statistics = gleu.compute_statistics(groups)[:, 0]  # [sentences, references, statistics]
        sampled = statistics[np.arange(sentence_count)[:, None], reference_indices]
        return sampled.reshape(sentence_count, -1)

    def compute_score(totals: np.ndarray) -> float:
        return 100 * float(gleu.compute_gleu(totals.reshape(round_count, -1)).mean())

    signature = f"nrefs:{len(references)}|rounds:{round_count}|draw:python2"
    return CorpusMetric("GLEU", signature, compute_statistics, compute_score, lambda _: {})


def _create_bleu_metric(references: list[list[str]], settings: OptionValues) -> CorpusMetric:
    from tulkur.metrics import sacrebleu

    tokenizer_name: str = settings.tokenize
    if tokenizer_name == "auto":
        tokenizer_name = sacrebleu.choose_bleu_tokenizer(chain.from_iterable(references))
    scorer = sacrebleu.create_bleu_scorer(tokenizer_name, settings.lowercase, len(references))

    def compute_details(totals: np.ndarray) -> dict[str, Any]:
        result = sacrebleu.compute_sacrebleu_score(scorer, totals)
        return {
            "precisions": result.precisions,
            "brevity_penalty": result.bp,
            "length": result.sys_len,
            "reference_length": result.ref_len,
        }

    return _bind_sacrebleu_scorer("BLEU", scorer, references)._replace(
        compute_details=compute_details
    )


def _create_chrf_metric(references: list[list[str]], settings: OptionValues) -> CorpusMetric:
    from tulkur.metrics import sacrebleu

    scorer = sacrebleu.create_chrf_scorer(settings.word_order, settings.lowercase, len(references))
    return _bind_sacrebleu_scorer(
        f"chrF{scorer.beta}" + "+" * settings.word_order, scorer, references
    )


def _create_ter_metric(references: list[list[str]]) -> CorpusMetric:
    import numpy as np

    from tulkur.metrics import sacrebleu

    is_unspaced = sacrebleu.choose_bleu_tokenizer(chain.from_iterable(references)) != "13a"
    scorer = sacrebleu.create_ter_scorer(is_unspaced, len(references))
    count_edits = partial(sacrebleu.compute_sentence_statistics, scorer, references=references)
    return CorpusMetric(
        "TER",
        str(scorer.get_signature()),
        lambda hypotheses: np.array(count_edits(hypotheses)),
        lambda totals: sacrebleu.compute_sacrebleu_score(scorer, totals).score,
        lambda totals: {"edits": int(totals[0]), "reference_length": float(totals[1])},
    )


def _create_comet_metric(
    sources: list[str], references: list[list[str]], model: str | None
) -> CorpusMetric:
    """Return COMET, whose statistics are a sentence's score and a count of 1."""
    import numpy as np

    from tulkur.metrics.comet import compute_comet_scores

    if not model:
        raise TulkurError("comet requires --comet-model, such as Unbabel/wmt22-comet-da")
    if len(references) > 1:
        raise TulkurError(f"comet takes one reference; got {len(references)}")

    def compute_statistics(hypotheses: list[str]) -> np.ndarray:
        scores = compute_comet_scores(model, sources, hypotheses, references[0])
        return np.column_stack([scores, np.ones(len(scores))])

    def compute_mean(totals: np.ndarray) -> float:
        score_sum, sentence_count = totals.tolist()
        return 100 * score_sum / sentence_count

    return CorpusMetric("COMET", f"model:{model}", compute_statistics, compute_mean, lambda _: {})


def _bind_sacrebleu_scorer(name: str, scorer: Any, references: list[list[str]]) -> CorpusMetric:
    from tulkur.metrics import sacrebleu

    @cache
    def get_counter() -> Callable[[list[str]], np.ndarray]:
        from tulkur.metrics.sacrebleu_counts import create_bleu_counter, create_chrf_counter

        create_counter = create_bleu_counter if name == "BLEU" else create_chrf_counter
        return create_counter(scorer, references)

    return CorpusMetric(
        name,
        str(scorer.get_signature()),
        lambda hypotheses: get_counter()(hypotheses),
        lambda totals: sacrebleu.compute_sacrebleu_score(scorer, totals).score,
        lambda _: {},
        partial(sacrebleu.sum_sentence_statistics, scorer, references=references),
    )
