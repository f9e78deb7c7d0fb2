"""`corrector.json`, which lists a corrector's models and holds its tuned parameters."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tulkur.checkpoints.registry import is_tagger_directory
from tulkur.errors import TulkurError
from tulkur.utils.lines import PathLike
from tulkur.utils.manifest import read_manifest, write_manifest

FORMAT = "tulkur-corrector"
# Version 3 has form_bonus in place of feature_weights, and no taggers, judge or trigrams.
# Version 2 also lacks confidence_curve and checks_language. Version 1 has no support, form_bonus or
# word_counts either.
VERSION = 4
CONFIG_FILENAME = "corrector.json"
_STORED_KEYS = {"cooccurrence_weight": "support"}
DEFAULT_FEATURE_WEIGHTS = {"rewriter": 1.0, "tagger": 1.0, "spelling_only": 1.0}


@dataclass(frozen=True)
class CorrectorConfig:
    """A corrector's components and parameters. Paths are relative to its directory.

    Field names are the stored keys, except for those in `_STORED_KEYS`.
    """

    models: list[str]
    """The left-to-right sequence-to-sequence models, which form an ensemble."""
    taggers: list[str] = field(default_factory=list)
    """The edit taggers, whose log-odds are averaged."""
    judge: str | None = None
    """The masked language model that scores every candidate edit."""
    trigrams: str | None = None
    """The trigram model that also scores every candidate edit."""
    language: str = "en"
    margin: float = 0.0
    """An edit is applied if its gain exceeds this threshold."""
    cooccurrence_weight: float = 0.0
    """The fraction of an edit's gain that is added to the other edits of its sentence."""
    feature_weights: dict[str, float] = field(default_factory=DEFAULT_FEATURE_WEIGHTS.copy)
    """The weight in an edit's gain of each of its features."""
    confidence_curve: list[list[float]] = field(default_factory=list)
    """The points [gain, confidence] that `calibration` interpolates."""
    checks_language: bool = False
    """Whether sentences in another language are skipped. Tuning sets it if the language identifier
    recognizes the corrector's own text."""
    beam: int = 1
    language_model: str | None = None
    language_model_weight: float = 0.0
    right_to_left: list[str] = field(default_factory=list)
    """The right-to-left models, which rescore the n-best lists."""
    rescoring_weights: list[float] = field(default_factory=lambda: [1.0, 1.0])
    """The weights of the left-to-right and the right-to-left log-probability."""
    dictionary: str | None = None
    """The Hunspell dictionary for spell-check preprocessing."""
    word_counts: str | None = None
    """The word frequencies for spell-check preprocessing."""
    results: dict[str, Any] = field(default_factory=dict)
    """The scores on the development set."""

    @classmethod
    def from_models(cls, names: Sequence[str], directory: Path = Path()) -> CorrectorConfig:
        """Return the untuned corrector of the models `names`, which may be of both types."""
        taggers = [name for name in names if is_tagger_directory(directory / name)]
        return cls([name for name in names if name not in taggers], taggers)

    def save(self, directory: Path) -> None:
        """Write `corrector.json` in `directory`."""
        fields = {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}
        write_manifest(directory / CONFIG_FILENAME, FORMAT, VERSION, fields)

    @classmethod
    def load(cls, directory: Path) -> CorrectorConfig:
        """Read `corrector.json` in `directory`."""
        field_names = {key: name for name, key in _STORED_KEYS.items()}
        try:
            fields = read_manifest(directory / CONFIG_FILENAME, FORMAT, VERSION)
            if "form_bonus" in fields:
                fields["feature_weights"] = {"rewriter": 1.0, "same_stem": fields.pop("form_bonus")}
            return cls(**{field_names.get(key, key): value for key, value in fields.items()})
        except (TulkurError, TypeError) as error:
            raise TulkurError(f"cannot load the corrector {directory}: {error}") from None


def resolve_model_path(directory: Path, name: str) -> PathLike:
    """Return the path of a corrector's model, or `name` if it is a Hugging Face model's."""
    return directory / name if (directory / name).exists() else name
