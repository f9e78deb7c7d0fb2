"""Runs `evaluate` without the argument parser when its arguments name only files.

Importing the parser and the option validator takes longer than scoring a small file.
"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from tulkur.metrics.defaults import Metric

if TYPE_CHECKING:
    from tulkur.metrics.evaluate import Score


class PlainEvaluation(NamedTuple):
    """The arguments of `evaluate METRIC HYPOTHESES --ref FILE [--ref FILE ...] [--json]`."""

    metric: Any
    hypotheses: str
    references: list[str]
    as_json: bool

    def run(self) -> None:
        """Compute the score and print it."""
        from tulkur.metrics.evaluate import evaluate

        print_score(evaluate(self.metric, self.hypotheses, self.references), self.as_json)


def match_plain_evaluation(arguments: Sequence[str]) -> PlainEvaluation | None:
    """Return the call that `arguments` spell in exactly that form, or None for any other form."""
    match arguments:
        case ["evaluate", metric, hypotheses, *options] if metric in get_args(Metric):
            as_json = options[-1:] == ["--json"]
            if as_json:
                options.pop()
            references = options[1::2]
            has_only_references = options[::2] == ["--ref"] * len(references)
            has_flag_as_value = any(path.startswith("-") for path in (hypotheses, *references))
            if references and has_only_references and not has_flag_as_value:
                return PlainEvaluation(metric, hypotheses, references, as_json)
    return None


def print_score(result: Score, as_json: bool) -> None:
    """Print `result` as one line of text, or as a JSON object."""
    summary = {"metric": result.metric, "score": result.score, "signature": result.signature}
    print(json.dumps(summary | result.details) if as_json else result)
