"""The options of `distill` and `build`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, model_validator

from tulkur.settings import (
    MULTIPLE_VALUES,
    BudgetSettings,
    DeviceSettings,
    Name,
    OverwriteSettings,
)
from tulkur.text.settings import CorpusSettings
from tulkur.training.settings import BaseTrainingSettings
from tulkur.translation.remote.settings import RemoteSettings


class DistillingSettings(BaseTrainingSettings, RemoteSettings):
    """The options of `distill`. The training options apply to the student."""

    HELP_GROUP = "Distillation"

    teacher_beam: Annotated[int, Field(ge=1, le=100)] = 4
    """Beam size for the teacher's translations, which the student is trained on."""
    lessons: NonNegativeInt = 200_000
    """Target number of distinct source sentences for distillation. A smaller corpus is augmented
    by splicing pairs of sentences; 0 disables this, and is the default for a remote teacher."""
    teacher_prefix: str | None = None
    """Text to put before each of the teacher's source sentences. For T5, --langs implies it."""

    @model_validator(mode="after")
    def _check_student_prefix(self) -> Self:
        if self.source_prefix and not self.init:
            raise ValueError(
                "--source-prefix applies to the student and requires --init; "
                "for the teacher, use --teacher-prefix"
            )
        return self


class BuildSettings(
    CorpusSettings, BudgetSettings, OverwriteSettings, DeviceSettings, RemoteSettings
):
    """The options of `build`, other than those of its filter, train and distill steps."""

    HELP_GROUP = "Steps"
    HELP_NOTES = {  # noqa: RUF012
        "time": "Applies to each model that is trained.",
        "updates": "Applies to each model that is trained.",
        "overwrite": "Every step runs again.",
    }

    init: Name | None = None
    """Model to fine-tune instead of training from scratch. The report compares it with the
    result."""
    valid: Annotated[list[Name] | None, MULTIPLE_VALUES] = None
    """Validation corpus. Held out from the filtered corpus if omitted."""
    test: Annotated[list[Name] | None, MULTIPLE_VALUES] = None
    """Test corpus for the evaluation. Held out from the filtered corpus if omitted."""
    filter: bool = True
    """Filter the corpus before training, as filter --fast does."""
    monolingual: Path | None = None
    """Target-language text to back-translate and add to the training data."""
    backward: Name | None = None
    """Target-to-source model for back-translating --monolingual, or the address of an
    OpenAI-compatible server. Trained if omitted."""
    distill: bool = False
    """Also distill the model into a small, fast student."""
    glossary: Path | None = None
    """Glossary whose terms are enforced when translating the test corpus."""
    general: Annotated[list[Name] | None, MULTIPLE_VALUES] = None
    """Source text or parallel corpus outside the domain, on which the drift from --init is
    measured. Default: built-in sentences."""
    drop_state: bool = False
    """Delete each model's checkpoint and tokenized corpora once the build has finished."""
