"""The files that sentence-transformers adds to a checkpoint: pooling, projections and prompts."""

import re
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
from pydantic import PositiveInt

from tulkur.checkpoints.converters.bert_tokenizer import read_bert_tokenizer_config
from tulkur.checkpoints.converters.huggingface import read_weights
from tulkur.checkpoints.encoder_model import (
    EmbeddingConfig,
    EncoderCheckpoint,
    PoolingMode,
    Projection,
)
from tulkur.checkpoints.model import check_weights
from tulkur.checkpoints.parsing import ConfigFile, read_json
from tulkur.checkpoints.weight_mapping import WeightConverter
from tulkur.ops.interface import Floats

MODULES_FILENAME = "modules.json"
# E5's files do not state its prefix. Its authors prescribe this one for symmetric tasks.
E5_PREFIX = "query: "
_E5_NAME = re.compile(r"(?:^|[-_])m?e5(?:[-_]|$)", re.IGNORECASE)
_LEGACY_POOLING_KEYS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Module(ConfigFile):
    """An entry of `modules.json`."""

    type: str
    path: str = ""

    @property
    def class_name(self) -> str:
        """The class without its package, which differs between releases."""
        return self.type.rpartition(".")[2]

    @property
    def has_weights(self) -> bool:
        """Whether the module's directory has a weight file."""
        return self.class_name in ("Transformer", "Dense")


class TransformerModuleConfig(ConfigFile):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


class PromptConfig(ConfigFile):
    prompts: dict[str, str | None] = {}  # noqa: RUF012
    default_prompt_name: str | None = None


class PoolingConfig(ConfigFile):
    pooling_mode: PoolingMode | tuple[PoolingMode, ...] = ()
    include_prompt: bool = True


class DenseConfig(ConfigFile):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: str = "sentence_embedding"
    use_residual: bool = False


def read_modules(directory: Path) -> list[Module]:
    """Return the modules, of which the first is the Transformer. A plain checkpoint has only it."""
    path = directory / MODULES_FILENAME
    if not path.is_file():
        return [Module(type="Transformer")]
    modules = read_json(path, list[Module])
    names = [module.class_name for module in modules]
    if names[:2] != ["Transformer", "Pooling"] or set(names[2:]) - {"Dense", "Normalize"}:
        raise ValueError(
            f"its modules {names} are not supported; expected Transformer and Pooling, "
            "then any of Dense and Normalize"
        )
    for module in modules:
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise ValueError(f"{path}: the path {module.path} is outside the model's directory")
    return modules


def read_embedding_head(
    directory: Path, checkpoint: EncoderCheckpoint
) -> tuple[EmbeddingConfig, dict[str, Floats]]:
    """Return the config and the projection weights. A plain checkpoint gets mean pooling.

    Adds lower-casing to `checkpoint.tokenizer` if the Transformer module requests it.
    """
    transformer_module, *head_modules = read_modules(directory)
    transformer_directory = directory / transformer_module.path
    options = _read_optional_json(
        transformer_directory / "sentence_bert_config.json", TransformerModuleConfig
    )
    if options.do_lower_case:
        _add_lower_casing(checkpoint)
    position_count = checkpoint.config.max_positions
    tokenizer_limit = read_bert_tokenizer_config(transformer_directory).model_max_length
    max_length = options.max_seq_length or tokenizer_limit or position_count
    fields: dict[str, Any] = {
        "max_length": int(min(max_length, position_count)),
        "prefix": _find_prefix(directory),
    }
    weights: dict[str, Floats] = {}
    if head_modules:
        pooling_module, *projection_modules = head_modules
        fields |= _read_pooling(directory / pooling_module.path / "config.json")
        width = checkpoint.config.width * len(fields["pooling"])
        projections: list[Projection] = []
        for index, module in enumerate(projection_modules):
            if module.class_name == "Normalize":
                projections.append("Normalize")
                continue
            activation, weight, bias = _read_dense(directory / module.path, width)
            projections.append(activation)
            weights |= {f"{index}.weight": weight, f"{index}.bias": bias}
            width = len(bias)
        fields |= {"projections": projections, "is_sentence_model": True}
    return EmbeddingConfig(**fields), weights


def _read_optional_json[Config: ConfigFile](path: Path, schema: type[Config]) -> Config:
    return read_json(path, schema) if path.is_file() else schema()


def _add_lower_casing(checkpoint: EncoderCheckpoint) -> None:
    from tokenizers.normalizers import Lowercase, Sequence

    normalizer = checkpoint.tokenizer.normalizer
    checkpoint.tokenizer.normalizer = (
        Lowercase() if normalizer is None else Sequence([Lowercase(), normalizer])
    )


def _find_prefix(directory: Path) -> str:
    """Return the default prompt, or E5's prefix if the directory or the repository is so named."""
    config = _read_optional_json(directory / "config_sentence_transformers.json", PromptConfig)
    if config.default_prompt_name is not None:
        return config.prompts.get(config.default_prompt_name) or ""
    names = []
    for path in (directory, directory.resolve()):
        is_hub_snapshot = path.parent.name == "snapshots"
        names.append(path.parents[1].name if is_hub_snapshot else path.name)
    has_e5_prompt = E5_PREFIX in config.prompts.values()
    return E5_PREFIX if has_e5_prompt or any(map(_E5_NAME.search, names)) else ""


def _read_pooling(path: Path) -> dict[str, Any]:
    """Return the pooling fields of `EmbeddingConfig`."""
    config = read_json(path, PoolingConfig)
    modes = (config.pooling_mode,) if isinstance(config.pooling_mode, str) else config.pooling_mode
    if not modes:
        flags = read_json(path, dict[str, Any])
        modes = tuple(mode for key, mode in _LEGACY_POOLING_KEYS.items() if flags.get(key))
    return {"pooling": modes or ("mean",), "pools_prefix": config.include_prompt}


def _read_dense(directory: Path, in_features: int) -> tuple[Projection, Floats, Floats]:
    """Return the activation, the weight [out_features, in_features] and the bias."""
    config = read_json(directory / "config.json", DenseConfig)
    activation = config.activation_function.rpartition(".")[2]
    if activation not in get_args(Projection) or activation == "Normalize":
        raise ValueError(f"{directory}: the activation {activation} is not supported")
    if config.use_residual or config.module_input_name != "sentence_embedding":
        raise ValueError(
            f"{directory}: use_residual={config.use_residual} with module_input_name="
            f"{config.module_input_name} is not supported"
        )
    converter = WeightConverter(read_weights(directory))
    weight = converter.take("linear.weight")
    bias = converter.take("linear.bias") if config.bias else np.zeros(len(weight), np.float32)
    converter.finish()
    check_weights(
        {"linear.weight": weight, "linear.bias": bias},
        {"linear.weight": (config.out_features, in_features), "linear.bias": (len(weight),)},
    )
    return cast(Projection, activation), weight, bias
