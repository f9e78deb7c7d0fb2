"""The metrics and the default options of evaluation, which need no validation and no pydantic."""

from typing import Final, Literal

Metric = Literal["bleu", "chrf", "ter", "comet", "m2", "gleu", "errant", "aer"]


class EvaluationDefaults:
    """The default of each field of `EvaluationSettings`."""

    lowercase: Final = False
    tokenize: Final = "auto"
    word_order: Final = 0
    beta: Final = 0.5
    comet_model: Final = None
    samples: Final = 1000
    encoding: Final = "utf-8"
