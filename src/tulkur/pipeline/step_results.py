"""The result of each build step. The field names are stored in the build's `run.json`."""

from typing import override

from pydantic import BaseModel

from tulkur.pipeline.drift import Drift
from tulkur.pipeline.evaluation import SystemEvaluation


class StepResult(BaseModel):
    """The result of a step that has only files to show."""

    def describe_outcome(self) -> str:
        """Return a one-line summary for the report."""
        return "done"


class FilterStepResult(StepResult):
    """The number of input pairs, of kept pairs, and of rejected pairs for each reason."""

    pairs: int
    kept: int
    reasons: dict[str, int]

    @override
    def describe_outcome(self) -> str:
        return f"kept {self.kept:,} of {self.pairs:,} pairs"


class SplitStepResult(StepResult):
    """The number of pairs in each split."""

    test: int
    valid: int
    train: int

    @override
    def describe_outcome(self) -> str:
        return (
            f"{self.train:,} pairs to train on, {self.valid:,} to validate "
            f"and {self.test:,} to test"
        )


class TrainingStepResult(StepResult):
    """The number of updates, and the validation scores of the best model."""

    updates: int
    validation: dict[str, float]
    kept_update: int | None = None  # of the best model; older builds did not record it

    @override
    def describe_outcome(self) -> str:
        scores = ", ".join(f"{name} {score:.2f}" for name, score in self.validation.items())
        return f"{self.updates:,} updates; in validation, {scores}"


class BackTranslationStepResult(StepResult):
    """The number of synthetic pairs."""

    pairs: int

    @override
    def describe_outcome(self) -> str:
        return f"{self.pairs:,} pairs"


class EvaluationStepResult(StepResult):
    """The scores of each system on the test set, and the drift from the initial model."""

    systems: list[SystemEvaluation]
    drift: Drift | None = None
    with_memory: SystemEvaluation | None = None  # the trained model, with its training pairs

    @property
    def rows(self) -> list[SystemEvaluation]:
        """The rows of the comparison table."""
        return [*self.systems, *filter(None, [self.with_memory])]
