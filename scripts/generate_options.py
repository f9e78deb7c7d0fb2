"""Generate src/tulkur/options.py, the keyword types of the public API, from the settings classes.

Run it after adding, removing or retyping a settings field: python scripts/generate_options.py
"""

import json
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from tulkur.alignment.settings import AlignmentSettings
from tulkur.correction.settings import CorrectionSettings, CorrectorTrainingSettings
from tulkur.encoding.settings import EncoderRuntimeSettings
from tulkur.filtering.literalness.settings import PruningSettings
from tulkur.filtering.noise.settings import FilterSettings
from tulkur.filtering.quality.settings import EstimationSettings
from tulkur.metrics.settings import EvaluationSettings
from tulkur.pipeline.settings import BuildSettings, DistillingSettings
from tulkur.server.settings import ServerSettings
from tulkur.settings import Duration, Name, Settings
from tulkur.text.settings import CorpusSettings, DocumentSettings
from tulkur.training.settings import BaseTrainingSettings, TrainingSettings
from tulkur.translation.remote.settings import RemoteSettings
from tulkur.translation.settings import DecodingSettings, ModelSettings, RuntimeSettings

OUTPUT_PATH = Path(__file__).parents[1] / "src" / "tulkur" / "options.py"
MAX_LINE_LENGTH = 100
HEADER = '''"""Types for the `**options` of the public API, which editors and mypy check.

Generated from the settings classes by scripts/generate_options.py. Do not edit.
"""

# fmt: off
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict
'''
PATH_TYPE = "str | PathLike[str]"


def format_type(annotation: Any) -> str:
    """Return the source code of the type that a field with `annotation` accepts as input."""
    if annotation in (Name, Path):
        return PATH_TYPE
    if annotation == Duration:
        return "str | float"
    if annotation is NoneType:
        return "None"
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is None:
        return annotation.__name__
    if origin is Annotated:
        return format_type(arguments[0])
    if origin is Literal:
        return f"Literal[{', '.join(map(json.dumps, arguments))}]"
    if origin is Union:
        return " | ".join(map(format_type, arguments))
    if origin is dict:
        return f"Mapping[{format_type(arguments[0])}, {format_type(arguments[1])}]"
    if origin is tuple:
        item_types = list(map(format_type, arguments))
        return f"tuple[{', '.join(item_types)}] | list[{item_types[0]}]"
    if origin is list:
        return f"Sequence[{format_type(arguments[0])}]"
    raise TypeError(f"cannot format the annotation {annotation!r}")


def collect_fields(*settings_classes: type[Settings], exclude: str = "") -> dict[str, str]:
    """Return the type of each field of the classes, but for the space-separated `exclude`."""
    return {
        name: format_type(field.rebuild_annotation())
        for settings_class in settings_classes
        for name, field in settings_class.model_fields.items()
        if name not in exclude.split()
    }


def collect_option_classes() -> dict[str, dict[str, str]]:
    """Return the fields of each TypedDict. A class must come after any that it can extend."""
    # Calls that return only text cannot return these.
    text_fields = collect_fields(
        DecodingSettings, exclude="n_best alternatives word_scores alignment"
    )
    translator_fields = collect_fields(ModelSettings, DecodingSettings, RemoteSettings)
    translator_fields["glossary"] = f"Mapping[str, str] | {translator_fields['glossary']}"
    translator_fields["memory"] = f"{PATH_TYPE} | Sequence[Any] | None"
    build_fields = collect_fields(BuildSettings) | {
        "corpora": f"Sequence[{PATH_TYPE} | Sequence[{PATH_TYPE}]] | None",
        "valid": f"{PATH_TYPE} | Sequence[{PATH_TYPE}] | None",
        "test": f"{PATH_TYPE} | Sequence[{PATH_TYPE}] | None",
        "filter": "bool | dict[str, Any]",
        "train": "dict[str, Any]",
        "distill": "bool | dict[str, Any]",
    }
    training_fields = collect_fields(TrainingSettings)
    for name in ("metric", "risk"):
        training_fields[name] = f"Callable[..., float] | {training_fields[name]}"
    return {
        "CorpusOptions": collect_fields(CorpusSettings),
        "RuntimeOptions": collect_fields(RuntimeSettings),
        "EncoderOptions": collect_fields(EncoderRuntimeSettings),
        "RemoteOptions": collect_fields(RemoteSettings),
        "TextDecodingOptions": text_fields,
        "DecodingOptions": collect_fields(DecodingSettings),
        "TranslateOptions": text_fields | {"prefixes": "str | Iterable[str] | None"},
        "DocumentOptions": text_fields | collect_fields(DocumentSettings),
        "TranslatorOptions": translator_fields,
        "CorrectionOptions": collect_fields(CorrectionSettings),
        "ServerOptions": collect_fields(ServerSettings),
        "EvaluationOptions": collect_fields(EvaluationSettings),
        "AlignmentOptions": collect_fields(AlignmentSettings),
        "PruningOptions": collect_fields(PruningSettings),
        "FilterOptions": collect_fields(FilterSettings),
        "EstimationOptions": collect_fields(EstimationSettings),
        "BaseTrainingOptions": collect_fields(BaseTrainingSettings),
        "TrainingOptions": training_fields,
        "CorrectorTrainingOptions": collect_fields(CorrectorTrainingSettings),
        "DistillingOptions": collect_fields(DistillingSettings),
        "BuildOptions": build_fields,
    }


def render_module() -> str:
    """Return the source code of options.py."""
    blocks = [HEADER]
    base_classes: dict[str, dict[str, str]] = {"TypedDict": {}}
    for class_name, fields in collect_option_classes().items():
        base_name = max(
            (name for name, base in base_classes.items() if base.items() <= fields.items()),
            key=lambda name: len(base_classes[name]),
        )
        lines = [f"class {class_name}({base_name}, total=False):"]
        # Sorted, so that moving a field between settings classes changes nothing here.
        for name in sorted(fields.keys() - base_classes[base_name].keys()):
            line = f"    {name}: {fields[name]}"
            lines.append(line if len(line) <= MAX_LINE_LENGTH else f"{line}  # noqa: E501")
        blocks.append("\n".join(lines) + "\n")
        base_classes[class_name] = fields
    return "\n\n".join(blocks)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_module(), "utf-8")
