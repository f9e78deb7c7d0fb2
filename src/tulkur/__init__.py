"""Tulkur: from parallel text to a fast translation model.

The public names are imported on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_NAMES_BY_MODULE = {
    "alignment.aligner": ["Aligner"],
    "alignment.settings": ["AlignmentSettings"],
    "checkpoints.export": ["export"],
    "correction.corrector": ["Corrector"],
    "correction.settings": ["CorrectionSettings", "CorrectorTrainingSettings"],
    "correction.train": ["train_corrector"],
    "encoding.encoder": ["Encoder"],
    "encoding.settings": ["EncoderSettings"],
    "errors": ["TulkurError"],
    "filtering.literalness.prune": ["prune_corpus"],
    "filtering.literalness.settings": ["PruningSettings"],
    "filtering.noise.filter": ["filter_corpus"],
    "filtering.noise.settings": ["FilterSettings"],
    "filtering.quality.estimate": ["estimate_quality"],
    "filtering.quality.settings": ["EstimationSettings"],
    "metrics.evaluate": ["evaluate"],
    "metrics.settings": ["EvaluationSettings"],
    "pipeline.build": ["build"],
    "pipeline.distill": ["distill"],
    "pipeline.settings": ["BuildSettings", "DistillingSettings"],
    "text.settings": ["CorpusSettings", "DocumentSettings"],
    "training.settings": ["TrainingSettings"],
    "training.train": ["train"],
    "translation.settings": ["DecodingSettings", "ModelSettings"],
    "translation.translator": ["Translator"],
}
_MODULES_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULES_BY_NAME)

if TYPE_CHECKING:
    from tulkur.alignment.aligner import Aligner as Aligner
    from tulkur.alignment.settings import AlignmentSettings as AlignmentSettings
    from tulkur.checkpoints.export import export as export
    from tulkur.correction.corrector import Corrector as Corrector
    from tulkur.correction.settings import CorrectionSettings as CorrectionSettings
    from tulkur.correction.settings import CorrectorTrainingSettings as CorrectorTrainingSettings
    from tulkur.correction.train import train_corrector as train_corrector
    from tulkur.encoding.encoder import Encoder as Encoder
    from tulkur.encoding.settings import EncoderSettings as EncoderSettings
    from tulkur.errors import TulkurError as TulkurError
    from tulkur.filtering.literalness.prune import prune_corpus as prune_corpus
    from tulkur.filtering.literalness.settings import PruningSettings as PruningSettings
    from tulkur.filtering.noise.filter import filter_corpus as filter_corpus
    from tulkur.filtering.noise.settings import FilterSettings as FilterSettings
    from tulkur.filtering.quality.estimate import estimate_quality as estimate_quality
    from tulkur.filtering.quality.settings import EstimationSettings as EstimationSettings
    from tulkur.metrics.evaluate import evaluate as evaluate
    from tulkur.metrics.settings import EvaluationSettings as EvaluationSettings
    from tulkur.pipeline.build import build as build
    from tulkur.pipeline.distill import distill as distill
    from tulkur.pipeline.settings import BuildSettings as BuildSettings
    from tulkur.pipeline.settings import DistillingSettings as DistillingSettings
    from tulkur.text.settings import CorpusSettings as CorpusSettings
    from tulkur.text.settings import DocumentSettings as DocumentSettings
    from tulkur.training.settings import TrainingSettings as TrainingSettings
    from tulkur.training.train import train as train
    from tulkur.translation.settings import DecodingSettings as DecodingSettings
    from tulkur.translation.settings import ModelSettings as ModelSettings
    from tulkur.translation.translator import Translator as Translator

    __version__: str
else:
    # Hidden from type checkers, which would otherwise accept any misspelled name.
    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("tulkur")
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'tulkur' has no attribute {name!r}")
        return getattr(import_module(f"tulkur.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
