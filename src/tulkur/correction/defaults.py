"""The defaults of `train_corrector` that depend on the type of model and on the data."""

from typing import cast

from tulkur.correction.settings import CorrectorTrainingSettings
from tulkur.correction.spellcheckers import find_dictionary
from tulkur.correction.tagger_initialization import TaggerOrigin
from tulkur.options import CorrectorTrainingOptions

DEFAULT_NETWORK: dict[str, int | str] = {
    "encoder_layers": 6,
    "decoder_layers": 2,
    "positions": "relative",
}
# A small model lacks the capacity for irreversible errors, or those that a spellchecker corrects.
FROM_SCRATCH_DEFAULTS = CorrectorTrainingOptions(
    error_rate=0.01,
    error_spread=0.02,
    habit_rate=2.0,
    label_smoothing=0.0,
    typo_noise=0.0,
    marker_noise=0.0,
)
TAGGER_DEFAULTS = CorrectorTrainingOptions(
    error_rate=0.01,
    error_spread=0.02,
    synthetic_share=0.2,
    learning_rate=0.0015,
    fine_tuning_rate=0.0015,
    dropout=0.0,
    source_dropout=0.0,
    label_smoothing=0.0,
)
SPELLCHECKED_TYPO_RATE = 0.002


def list_unset_options(settings: CorrectorTrainingSettings, trains_tagger: bool) -> list[str]:
    """Return the options that `resolve_defaults` may fill in, which a fingerprint must include."""
    names = {*FROM_SCRATCH_DEFAULTS, "spellcheck", "typo_rate"}
    if trains_tagger:
        names.update(TAGGER_DEFAULTS, ["freeze"])
    return sorted(names - settings.model_fields_set)


def resolve_defaults(
    settings: CorrectorTrainingSettings,
    tagger_origin: TaggerOrigin | None,
    language: str,
    has_annotated_data: bool,
) -> CorrectorTrainingOptions:
    """Return the values of the options left unset, for a tagger or a model from scratch."""
    if not settings.init:
        defaults = FROM_SCRATCH_DEFAULTS.copy()
    elif tagger_origin:
        defaults = _get_tagger_defaults(tagger_origin.config.encoder_layers, has_annotated_data)
    else:
        return {}
    explicit_options = settings.model_fields_set
    uses_spellcheck = settings.spellcheck
    if "spellcheck" not in explicit_options:
        uses_spellcheck = bool(settings.dictionary or find_dictionary(language))
        defaults["spellcheck"] = uses_spellcheck
    if uses_spellcheck:
        defaults["typo_rate"] = SPELLCHECKED_TYPO_RATE
    defaults = cast(
        CorrectorTrainingOptions,
        {name: value for name, value in defaults.items() if name not in explicit_options},
    )
    if not (settings.init or settings.preset or settings.network):
        defaults["network"] = DEFAULT_NETWORK
    return defaults


def _get_tagger_defaults(layer_count: int, has_annotated_data: bool) -> CorrectorTrainingOptions:
    defaults = TAGGER_DEFAULTS.copy()
    # Freezing the lower half of the layers saves a third of the arithmetic.
    lower_layers = [f"encoder.{index}" for index in range(layer_count // 2)]
    defaults["freeze"] = ["embeddings", "encoder.positions", "encoder.input", *lower_layers]
    if not has_annotated_data:
        defaults["habit_rate"] = FROM_SCRATCH_DEFAULTS["habit_rate"]
    return defaults
