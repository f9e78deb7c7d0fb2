"""Measuring the quality, speed and size of the systems that a pipeline compares."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from tulkur.checkpoints.model import Model
from tulkur.formats.reader import Pair
from tulkur.metrics.evaluate import evaluate
from tulkur.options import TextDecodingOptions
from tulkur.translation.translator import Translator

COMPARISON_HEADER = ["", "BLEU", "chrF", "words/s", "parameters"]
WARMUP_SENTENCES = 64


@dataclass(frozen=True)
class SystemEvaluation:
    """One row of a comparison. The field names are stored in `run.json` and `comparison.json`."""

    system: str
    bleu: float
    chrf: float
    words_per_second: float  # source words
    parameters: int  # 0 for a remote model

    def format_row(self) -> list[str]:
        """Return the cells for the columns of `COMPARISON_HEADER`."""
        return [
            self.system,
            f"{self.bleu:.1f}",
            f"{self.chrf:.1f}",
            f"{self.words_per_second:,.0f}",
            f"{self.parameters:,}" if self.parameters else "unknown",
        ]


def format_comparison(evaluations: Sequence[SystemEvaluation]) -> str:
    """Return a plain text table with one row for each system."""
    rows = [COMPARISON_HEADER, *(evaluation.format_row() for evaluation in evaluations)]
    return "\n".join("{:28}{:>7}{:>7}{:>10}{:>13}".format(*row) for row in rows)


def evaluate_system(
    name: str,
    translator: Translator,
    models: Sequence[Model],
    pairs: Sequence[Pair],
    **options: Unpack[TextDecodingOptions],
) -> tuple[SystemEvaluation, list[str]]:
    """Translate the sources of `pairs`, and return the evaluation and the translations.

    `models` are those of `translator`, whose parameters are counted.
    """
    sources = [pair.source for pair in pairs]
    references = [pair.target for pair in pairs]
    if not translator.is_remote:
        translator.translate(sources[:WARMUP_SENTENCES], warn=False, **options)
    start_time = time.perf_counter()
    translations = translator.translate(sources, warn=False, **options)
    elapsed_seconds = time.perf_counter() - start_time
    evaluation = SystemEvaluation(
        system=name,
        bleu=evaluate("bleu", translations, [references]).score,
        chrf=evaluate("chrf", translations, [references]).score,
        words_per_second=sum(len(source.split()) for source in sources) / elapsed_seconds,
        parameters=sum(weight.size for model in models for weight in model.weights.values()),
    )
    return evaluation, translations
