"""The options of `prune`."""

from pathlib import Path
from typing import Annotated, Self

from cyclopts import Parameter
from pydantic import Field, NonNegativeInt, model_validator

from tulkur.alignment.settings import AlignmentSettings
from tulkur.filtering.settings import JobSettings
from tulkur.settings import MULTIPLE_VALUES, Finite, Fraction, Name, Settings

DEFAULT_KEEP_FRACTION = 0.3
SELECTION_OPTIONS = {"keep", "keep_count", "min_score", "min", "max", "strict"}
"""Options that may change between runs in one directory without invalidating its stored scores."""


class PruningSelectionSettings(Settings):
    """Which of the scored pairs are kept."""

    HELP_GROUP = "Selection"

    keep: Fraction | None = None
    """Fraction of all pairs to keep, starting with the best. Default without other limits: 0.3."""
    keep_count: NonNegativeInt | None = None
    """Number of pairs to keep, starting with the best."""
    strict: bool = False
    """Keep only word-for-word pairs, however few there are. --min and --max override its limits."""
    min_score: Fraction | None = None
    """Minimum score of a kept pair."""
    min: dict[str, Finite] = {}  # noqa: RUF012
    """Minimum of any measure in scores.tsv, as in --min.reproducibility 0.8."""
    max: dict[str, Finite] = {}  # noqa: RUF012
    """Maximum of any measure in scores.tsv, as in --max.crossings 0.1."""


class ReproducibilitySettings(Settings):
    """The machine translation that targets are compared with, and the source of lemmas."""

    HELP_GROUP = "Machine translation"

    mt_output: Path | None = None
    """File with a machine translation of each source, one per line. A * marks an unknown word."""
    model: Annotated[Name | None, Parameter(name=["--model", "-m"])] = None
    """Model that translates the sources, for comparison with the targets."""
    source_prefix: str | None = None
    """Text prepended to each source for --model. For T5, it is derived from --langs."""
    apertium: str | None = None
    """Apertium mode that translates the sources and provides lemmas and tags, such as spa-ita."""
    apertium_dir: Path | None = None
    """Directory of an Apertium language pair that is compiled but not installed."""
    lemmas: Annotated[list[str] | None, Field(min_length=2, max_length=2), MULTIPLE_VALUES] = None
    """Tables of word and lemma for the source and for the target. none omits a side's table."""


class PruningSettings(
    JobSettings, ReproducibilitySettings, PruningSelectionSettings, AlignmentSettings
):
    """The options of `prune_corpus`."""

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        systems = [system for system in (self.mt_output, self.model, self.apertium) if system]
        if len(systems) > 1:
            raise ValueError("give only one of --mt-output, --model and --apertium")
        if self.keep is not None and self.keep_count is not None:
            raise ValueError("give --keep or --keep-count, not both")
        if self.apertium_dir and not self.apertium:
            raise ValueError("--apertium-dir requires a mode, as in --apertium spa-ita")
        return self
