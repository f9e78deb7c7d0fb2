"""Deriving a Transformer's config and weights from the variables of a CTranslate2 model."""

import math
from itertools import count, takewhile
from typing import Any

import numpy as np

from tulkur.checkpoints.weight_mapping import WeightConverter
from tulkur.networks.base import get_tying_mode
from tulkur.networks.positions import build_position_table
from tulkur.networks.transformer import TransformerConfig
from tulkur.ops.interface import START, Floats

STACKS = ("encoder", "decoder")
ACTIVATIONS_BY_ID = dict(enumerate(["relu", "gelu-tanh", "swish", "gelu", "gelu-sigmoid"]))
ADD_MERGE_ID = 1  # factor embeddings are added; with id 0 they are concatenated
# The sinusoids of OPUS-MT on Hugging Face, of Marian, of OpenNMT-tf and of fairseq.
SINUSOID_VARIANTS = (
    {"positions": "sinusoidal", "first_position": 0},
    *({"positions": "sinusoidal-marian", "first_position": offset} for offset in range(3)),
)
COMPARED_POSITIONS = 128
SINUSOID_TOLERANCE = 1e-4  # above the float32 error of those positions
# Options that do not affect the output, or that the shapes of the weights repeat.
IGNORED_OPTIONS = {"alignment_layer", "alignment_heads", "embeddings_merge", "head_dim"}
IGNORED_OPTIONS |= {"multi_query", "multi_query_attention", "num_heads_kv"}
IGNORED_OPTIONS |= {"with_relative_position"}
SUBLAYER_MODULES = {  # CTranslate2's sublayer: our sublayer, and our names of its linear layers
    "self_attention": ("self_attention", ("query_key_value", "out")),
    "attention": ("cross_attention", ("query", "key_value", "out")),
    "ffn": ("feed_forward", ("up", "down")),
}


def convert_network(
    variables: dict[str, np.ndarray], fields: dict[str, Any]
) -> tuple[TransformerConfig, dict[str, Floats]]:
    """Consume `variables`, and return the config and the weights.

    `fields` are the config fields that come from other files. Without `norm_epsilon`, it has
    CTranslate2's default.

    Raises:
        ValueError: If a variable is missing, or belongs to a feature that the network lacks.
    """
    _check_supported_features(variables)
    reader = _NetworkReader(variables)
    config = reader.read_config(fields)
    config = reader.convert_positions(config)
    reader.convert_layers(config)
    return config, reader.collect_weights(config)


def _check_supported_features(variables: dict[str, np.ndarray]) -> None:
    features = {
        "rotary_dim": "rotary position embeddings",
        "sliding_window": "sliding-window attention",
        "project_in/weight": "embedding projections",
        "q_norm/gamma": "normalization of queries and keys",
        "weight_zero": "AWQ quantization",
    }
    for suffix, feature in features.items():
        if name := next((name for name in variables if name.endswith(f"/{suffix}")), None):
            raise ValueError(f"it uses {feature} ({name}), which the network does not support")


class _NetworkReader(WeightConverter):
    def get_shape(self, name: str) -> tuple[int, int]:
        """Return the shape of the matrix `name`."""
        if name not in self.external_weights:
            raise ValueError(f"the weight {name} is missing")
        if len(shape := self.external_weights[name].shape) != 2:
            raise ValueError(f"the weight {name} has the shape {shape}, expected a matrix")
        return shape

    def take_scalar(self, name: str, default: Any) -> Any:
        """Remove the option `name`, and return its value."""
        value = self.external_weights.pop(name, None)
        if value is not None and value.size != 1:
            raise ValueError(f"the option {name} has the shape {value.shape}, expected a scalar")
        return default if value is None else value.item()

    def take_shared_option(self, name: str, default: Any) -> Any:
        """Remove and return an option that both stacks have, or the model before revision 5."""
        default = self.take_scalar(name, default)
        return _require_equal(name, [self.take_scalar(f"{s}/{name}", default) for s in STACKS])

    def has_shared_variable(self, name: str) -> bool:
        """Return whether both stacks have the variable `name`. They must agree."""
        presence = [f"{stack}/{name}" in self.external_weights for stack in STACKS]
        return bool(_require_equal(f"the presence of {name}", presence))

    def list_numbered(self, pattern: str) -> list[str]:
        """Return the variables that `pattern` names when formatted with 0, 1 and so on."""
        return list(takewhile(self.external_weights.__contains__, map(pattern.format, count())))

    def read_config(self, fields: dict[str, Any]) -> TransformerConfig:
        """Return the config, except for its positions, and convert the embeddings."""
        variables = self.external_weights
        _, width = self.get_shape("decoder/embeddings/weight")
        _, attention_size = self.get_shape("encoder/layer_0/self_attention/linear_1/weight")
        head_count = self.take_shared_option("num_heads", 8)
        if not isinstance(head_count, int) or head_count < 1 or attention_size % head_count:
            raise ValueError(f"num_heads={head_count} does not divide the size {attention_size}")
        activation_id = self.take_shared_option("activation", 0)
        if activation_id not in ACTIVATIONS_BY_ID:
            raise ValueError(f"its activation has the unsupported id {activation_id}")
        is_layer_norm = self.has_shared_variable("layer_0/ffn/layer_norm/beta")
        fields = {"norm_epsilon": 1e-5 if is_layer_norm else 1e-6} | fields
        if self.take_scalar("decoder/start_from_zero_embedding", False):
            fields["start_token"] = START
        for stack in STACKS:
            layers = self.list_numbered(f"{stack}/layer_{{}}/ffn/linear_1/weight")
            _, ffn_size = self.get_shape(f"{stack}/layer_0/ffn/linear_1/weight")
            fields |= {f"{stack}_layers": len(layers), f"{stack}_feed_forward": ffn_size}
        output_scale = self.take_scalar("decoder/scale_outputs", 1.0)
        fields |= {
            "width": width,
            "heads": head_count,
            "head_width": attention_size // head_count,
            "activation": ACTIVATIONS_BY_ID[activation_id],
            "gated": self.has_shared_variable("layer_0/ffn/linear_0_noact/weight"),
            "norm": "layer" if is_layer_norm else "rms",
            "norm_position": "pre" if self.take_shared_option("pre_norm", True) else "post",
            "final_norm": self.has_shared_variable("layer_norm/gamma"),
            "embedding_norm": self.has_shared_variable("layernorm_embedding/gamma"),
            "bias": any(name.endswith(("/bias", "/beta")) for name in variables if "layer" in name),
            "output_bias": "decoder/projection/bias" in variables,
            "scale_embeddings": self._take_embedding_scale(width),
            "scale_attention": self._take_attention_scale(attention_size // head_count),
            "scale_output": _is_scaled("scale_outputs", output_scale, width**-0.5),
        }
        return self._convert_embeddings(fields)

    def _take_embedding_scale(self, width: int) -> bool:
        """Return whether embeddings are scaled. The option is a flag, or else the factor."""
        flags = []
        for stack in STACKS:
            value = True
            for name in ("embeddings", "embeddings_0"):
                value = self.take_scalar(f"{stack}/{name}/multiply_by_sqrt_depth", value)
            value = self.take_scalar(f"{stack}/scale_embeddings", value)
            is_factor = isinstance(value, float)
            flags.append(_is_scaled("scale_embeddings", value, width**0.5) if is_factor else value)
        return bool(_require_equal("scale_embeddings", flags))

    def _take_attention_scale(self, head_width: int) -> bool:
        default = head_width**-0.5
        names = [
            name.replace("linear_0/weight", "queries_scale")
            for name in self.external_weights
            if name.endswith("attention/linear_0/weight")
        ]
        flags = [_is_scaled(name, self.take_scalar(name, default), default) for name in names]
        return bool(_require_equal("queries_scale", flags))

    def _convert_embeddings(self, fields: dict[str, Any]) -> TransformerConfig:
        source, *factors = self._take_source_embeddings()
        self.get_shape("decoder/projection/weight")
        target = self.take("decoder/embeddings/weight")
        output = self.take("decoder/projection/weight")
        tied = get_tying_mode(_are_equal(source, target), _are_equal(target, output))
        config = TransformerConfig(
            source_vocabulary=len(source),
            target_vocabulary=len(target),
            factor_vocabularies=tuple(map(len, factors)),
            tied=tied,
            **fields,
        )
        self.weights |= dict(zip(config.tables, (source, target, output), strict=True))
        self.weights |= {f"encoder.factor{n}": table for n, table in enumerate(factors, 1)}
        if config.output_bias:
            self.weights["output.bias"] = self.take("decoder/projection/bias").ravel()
        return config

    def _take_source_embeddings(self) -> list[Floats]:
        """Return the matrices of the tokens and of each factor, whose rows are to be added."""
        names = self.list_numbered("encoder/embeddings_{}/weight") or ["encoder/embeddings/weight"]
        widths = [self.get_shape(name)[1] for name in names]
        tables = [self.take(name) for name in names]
        merge_id = self.take_scalar("embeddings_merge", 0)
        if (
            len(tables) == 1
            or self.take_scalar("encoder/embeddings_merge", merge_id) == ADD_MERGE_ID
        ):
            return tables
        # Concatenation is the sum of rows that are zero outside their own columns.
        return [
            np.pad(table, ((0, 0), (sum(widths[:index]), sum(widths[index + 1 :]))))
            for index, table in enumerate(tables)
        ]

    def convert_positions(self, config: TransformerConfig) -> TransformerConfig:
        """Return `config` with its position encoding, and convert that encoding's weights."""
        if self.has_shared_variable("layer_0/self_attention/relative_attention_bias"):
            return self._convert_relative_bias(config)
        if self.has_shared_variable("layer_0/self_attention/relative_position_keys"):
            return self._convert_relative_representations(config)
        if not self.has_shared_variable("position_encodings/encodings"):
            return config.replace(positions="sinusoidal-marian", first_position=1)
        names = {stack: f"{stack}/position_encodings/encodings" for stack in STACKS}
        position_count = min(self.get_shape(name)[0] for name in names.values())
        tables = {stack: self.take(name)[:position_count] for stack, name in names.items()}
        for variant in SINUSOID_VARIANTS if config.width % 2 == 0 else ():
            candidate = config.replace(**variant)
            expected = build_position_table(candidate, {}, "")[:COMPARED_POSITIONS]
            if all(_starts_with(table, expected) for table in tables.values()):
                return candidate
        self.weights |= {f"{stack}.positions": table for stack, table in tables.items()}
        return config.replace(positions="learned", max_positions=position_count)

    def _convert_relative_bias(self, config: TransformerConfig) -> TransformerConfig:
        distances = []
        for stack, index in config.list_layers():
            prefix = f"{stack}/layer_{index}/self_attention/relative_attention"
            bucket_count, _ = self.get_shape(f"{prefix}_bias")
            distances.append(self.take_scalar(f"{prefix}_max_distance", 0))
            table = self.take(f"{prefix}_bias")
            if not _are_equal(table, self.weights.setdefault(f"{stack}.relative_bias", table)):
                raise ValueError(
                    "each layer has its own relative position bias, as in umT5, which the network "
                    "does not support"
                )
        distance = _require_equal("relative_attention_max_distance", distances)
        return config.replace(
            positions="relative", relative_buckets=bucket_count, relative_distance=distance
        )

    def _convert_relative_representations(self, config: TransformerConfig) -> TransformerConfig:
        for stack, index in config.list_layers():
            for part in ("keys", "values"):
                name = f"{stack}/layer_{index}/self_attention/relative_position_{part}"
                offset_count, _ = self.get_shape(name)
                table = self.take(name)
                self.weights[f"{stack}.{index}.self_attention.relative_{part}"] = table
        return config.replace(positions="shaw", relative_distance=offset_count // 2)

    def convert_layers(self, config: TransformerConfig) -> None:
        """Convert the linear and normalization layers."""
        for stack in STACKS:
            if config.embedding_norm:
                self._convert_norm(f"{stack}.input.norm", f"{stack}/layernorm_embedding", config)
            if config.final_norm:
                self._convert_norm(f"{stack}.norm", f"{stack}/layer_norm", config)
        for stack, index in config.list_layers():
            for external_name, (sublayer, modules) in SUBLAYER_MODULES.items():
                if stack == "encoder" and sublayer == "cross_attention":
                    continue
                prefix = f"{stack}.{index}.{sublayer}"
                scope = f"{stack}/layer_{index}/{external_name}"
                self._convert_norm(f"{prefix}.norm", f"{scope}/layer_norm", config)
                for number, module in enumerate(modules):
                    self._convert_linear(f"{prefix}.{module}", f"{scope}/linear_{number}", config)

    def _convert_norm(self, name: str, scope: str, config: TransformerConfig) -> None:
        self.weights[f"{name}.weight"] = self.take(f"{scope}/gamma")
        if config.norm == "layer":
            self.weights[f"{name}.bias"] = self.take(f"{scope}/beta")

    def _convert_linear(self, name: str, scope: str, config: TransformerConfig) -> None:
        scopes = [scope, f"{scope}_noact"] if config.gated and name.endswith(".up") else [scope]
        parts: dict[str, list[Floats]] = {"weight": [], "bias": []}
        for part_scope in scopes:
            row_count, _ = self.get_shape(f"{part_scope}/weight")
            parts["weight"].append(self.take(f"{part_scope}/weight"))
            if config.bias:  # OpenNMT-py omits the biases of some layers only
                zeros = np.zeros(row_count, np.float32)
                self.external_weights.setdefault(f"{part_scope}/bias", zeros)
                parts["bias"].append(self.take(f"{part_scope}/bias").ravel())
        for parameter, arrays in parts.items():
            if arrays:
                weight = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
                if name.endswith("key_value"):
                    weight = _repeat_key_value_heads(weight, name, config)
                self.weights[f"{name}.{parameter}"] = weight

    def collect_weights(self, config: TransformerConfig) -> dict[str, Floats]:
        """Return the weights, which share no memory. Raises ValueError for an unused variable."""
        for name, value in sorted(self.external_weights.items()):
            is_disabled = value.size == 1 and not value.any()
            if not is_disabled and name.rpartition("/")[2] not in IGNORED_OPTIONS:
                raise ValueError(f"it uses {name}, which the network does not support")
        if config.norm == "rms" and config.bias:
            for name in config.get_shapes().keys() - self.weights.keys():
                self.weights[name] = np.zeros(config.width, np.float32)
        owner_ids = set()
        for name, weight in self.weights.items():
            owner_id = id(weight if weight.base is None else weight.base)
            if owner_id in owner_ids:  # an alias, which training must update separately
                self.weights[name] = weight.copy()
            owner_ids.add(owner_id)
        return self.weights


def _repeat_key_value_heads(weight: Floats, name: str, config: TransformerConfig) -> Floats:
    """Convert the projection [outputs, ...] of multi-query attention to one with every head."""
    attention_size = config.heads * config.head_width
    query_size = attention_size if name.endswith("query_key_value") else 0
    kv_head_count, remainder = divmod(len(weight) - query_size, 2 * config.head_width)
    if remainder or not 0 < kv_head_count < config.heads:
        return weight
    heads = weight[query_size:].reshape(2 * kv_head_count, config.head_width, *weight.shape[1:])
    repeated = heads.repeat(config.heads // kv_head_count, axis=0)
    return np.concatenate([weight[:query_size], *repeated])


def _require_equal(name: str, values: list[Any]) -> Any:
    """Return the only distinct value in `values`."""
    if len(set(values)) != 1:
        raise ValueError(f"{name} differs between its stacks or layers, which is not supported")
    return values[0]


def _is_scaled(name: str, value: float, supported_scale: float) -> bool:
    """Return True if `value` is `supported_scale`, and False if it is 1."""
    if value != 1 and not math.isclose(value, supported_scale, rel_tol=1e-5):
        raise ValueError(f"unsupported {name}={value:g}: expected 1 or {supported_scale:g}")
    return value != 1


def _are_equal(first: Floats, second: Floats) -> bool:
    return first is second or (
        np.array_equal(first[:1], second[:1]) and np.array_equal(first, second)
    )


def _starts_with(table: Floats, expected: Floats) -> bool:
    row_count = min(len(table), len(expected))
    return table.shape[1] == expected.shape[1] and np.allclose(
        table[:row_count], expected[:row_count], rtol=0, atol=SINUSOID_TOLERANCE
    )
