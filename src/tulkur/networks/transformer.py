"""The Transformer (Vaswani et al. 2017): its config, its weights and its forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tulkur.networks.base import Network, NetworkConfig, Shapes, format_indexed_name
from tulkur.networks.positions import (
    OffsetEmbedding,
    compute_relative_buckets,
    sinusoid_frequencies,
)
from tulkur.ops.interface import (
    Activation,
    Attention,
    Embedding,
    Norm,
    Ops,
    OutputProjection,
    RelativeBias,
    Tensor,
    View,
)
from tulkur.settings import Preset

PositionEncoding = Literal["sinusoidal", "sinusoidal-marian", "learned", "relative", "shaw"]
REPRESENTATION_NAMES = ("relative_keys", "relative_values")


class TransformerConfig(NetworkConfig):
    """The sizes and the variant of a Transformer."""

    TYPE = "transformer"
    PRESETS: ClassVar[dict[Preset, dict[str, Any]]] = {
        "tiny": {"layers": 4, "width": 128, "feed_forward": 256, "heads": 4},
        "small": {"layers": 6, "width": 256, "feed_forward": 1024, "heads": 4},
        "base": {"layers": 6, "width": 512, "feed_forward": 2048, "heads": 8},
        "big": {"layers": 6, "width": 1024, "feed_forward": 4096, "heads": 16},
    }
    INITIAL_GAIN = 0.5  # small initial residual updates keep deep stacks stable

    heads: PositiveInt
    """Number of attention heads."""
    head_width: PositiveInt
    """Dimension of one attention head."""
    encoder_feed_forward: PositiveInt
    """Inner size of the encoder's feed-forward layers."""
    decoder_feed_forward: PositiveInt
    """Inner size of the decoder's feed-forward layers."""
    decoder: Literal["attention", "ssru", "average"] = "attention"
    """Decoder sublayer over earlier target tokens: self-attention, SSRU or average attention."""
    average_feed_forward: NonNegativeInt = 0
    """Inner size of the feed-forward layer in average attention. 0 omits that layer."""
    alignment_heads: PositiveInt | None = None
    """Number of cross-attention heads of the last layer that give word alignments. Default: all."""
    activation: Activation = "relu"
    """Activation function of the feed-forward layers."""
    gated: bool = False
    """Use gated feed-forward layers (GLU)."""
    norm: Literal["layer", "rms"] = "layer"
    """Normalization type: LayerNorm or RMSNorm."""
    norm_position: Literal["pre", "post"] = "pre"
    """Normalize before each sublayer, or after its residual connection."""
    final_norm: bool = True
    """Normalize the output of each encoder and of the decoder."""
    embedding_norm: bool = False
    """Normalize the sum of the token and position embeddings, as in BART."""
    norm_epsilon: PositiveFloat = 1e-6
    """Constant added to the variance in normalization."""
    positions: PositionEncoding = "sinusoidal"
    """Position encoding. The lowest frequency is 1/10000 in sinusoidal-marian, and one step above
    it in sinusoidal. relative is T5's bias; shaw adds a vector per offset to keys and values."""
    first_position: NonNegativeInt = 0
    """Position of the first token in a sinusoidal encoding."""
    max_positions: PositiveInt = 512
    """Number of learned position embeddings, which is the maximum sequence length with them."""
    relative_buckets: PositiveInt = 32
    """Number of buckets of the relative position bias."""
    relative_distance: PositiveInt = 128
    """Distance from which all relative positions share one bucket or vector."""
    bias: bool = True
    """Add biases to the linear and normalization layers."""
    scale_embeddings: bool = True
    """Multiply embeddings by sqrt(width)."""
    scale_attention: bool = True
    """Divide attention scores by sqrt(head_width)."""
    scale_output: bool = False
    """Divide the decoder output by sqrt(width) before the output projection."""

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if self.positions.startswith("sinusoidal") and (self.width % 2 or self.width < 4):
            raise ValueError(
                f"sinusoidal positions require an even width of 4 or more; got width={self.width}"
            )
        has_far_buckets = self.relative_distance > self.relative_buckets // 2
        if self.positions != "shaw" and (self.relative_buckets < 4 or not has_far_buckets):
            raise ValueError(
                "expected relative_buckets >= 4 and relative_distance > relative_buckets / 2; "
                f"got {self.relative_buckets} and {self.relative_distance}"
            )
        if (self.alignment_heads or 0) > self.heads:
            raise ValueError(f"alignment_heads={self.alignment_heads} exceeds heads={self.heads}")
        return self

    @classmethod
    def fill_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Derive `head_width`, and default to the only position encoding that Marian can run."""
        head_width = int(fields["width"]) // max(1, int(fields["heads"]))
        return {"head_width": head_width, "positions": "sinusoidal-marian"} | fields

    def build(self) -> Network:
        """Create the Transformer."""
        return Transformer(self)

    @property
    def head(self) -> OutputProjection:
        """The output projection, with the scale that `scale_output` selects."""
        return replace(super().head, scale=self.width**-0.5 if self.scale_output else 1.0)

    def clamp_length(self, length: int) -> int:
        """Return `length`, limited to `max_positions` if the position embeddings are learned."""
        if self.positions != "learned":
            return length
        framing = self.framing
        reserved_count = max(framing.source_shift, framing.forced_token_count)
        return min(length, self.max_positions - reserved_count)

    def list_layers(self) -> list[tuple[str, int]]:
        """Return the stack name and the index of every layer, encoders first."""
        depths = dict.fromkeys(self.encoders, self.encoder_layers)
        depths["decoder"] = self.decoder_layers
        return [(stack, index) for stack, depth in depths.items() for index in range(depth)]

    def layer_shapes(self) -> Shapes:
        """Return the shapes of the factor and position embeddings, and of all layers."""
        shapes = Shapes()
        module_shapes = Shapes()  # of the `.weight` of each linear or normalization layer
        for index, vocabulary_size in enumerate(self.factor_vocabularies):
            shapes[f"encoder.factor{index + 1}"] = (vocabulary_size, self.width)
        for stack, index in self.list_layers():
            for sublayer, modules in self._get_sublayer_shapes(stack).items():
                for module, shape in modules.items():
                    module_shapes[f"{stack}.{index}.{sublayer}.{module}"] = shape
                module_shapes[f"{stack}.{index}.{sublayer}.norm"] = (self.width,)
            if self.positions == "learned":
                shapes[f"{stack}.positions"] = (self.max_positions, self.width)
            if self.positions == "relative" and f"{stack}.0.self_attention.out" in module_shapes:
                shapes[f"{stack}.relative_bias"] = (self.relative_buckets, self.heads)
            if self.positions == "shaw" and f"{stack}.0.self_attention.out" in module_shapes:
                for table in REPRESENTATION_NAMES:
                    name = f"{stack}.{index}.self_attention.{table}"
                    shapes[name] = (2 * self.relative_distance + 1, self.head_width)
            if self.embedding_norm:
                module_shapes[f"{stack}.input.norm"] = (self.width,)
            if self.final_norm:
                module_shapes[f"{stack}.norm"] = (self.width,)
        for module, shape in module_shapes.items():
            shapes[f"{module}.weight"] = shape
            if self.bias and not module.endswith("ssru.value"):
                shapes[f"{module}.bias"] = shape[:1]
        return shapes

    def _get_sublayer_shapes(self, stack: str) -> dict[str, Shapes]:
        """Return the shapes of the linear layers in one layer of `stack`, by sublayer."""
        width = self.width
        attention_size = self.heads * self.head_width
        is_decoder = stack == "decoder"
        sublayers: dict[str, Shapes] = {}
        if not is_decoder or self.decoder == "attention":
            sublayers["self_attention"] = {
                "query_key_value": (3 * attention_size, width),
                "out": (width, attention_size),
            }
        elif self.decoder == "ssru":
            sublayers["ssru"] = {"value": (width, width), "forget": (width, width)}
        else:
            sublayers["average"] = {"input_gate": (width, width), "forget_gate": (width, width)}
            if self.average_feed_forward:
                sublayers["average"]["up"] = (self.average_feed_forward, width)
                sublayers["average"]["down"] = (width, self.average_feed_forward)
        if is_decoder:
            for source_index in range(len(self.encoders)):
                sublayers[format_indexed_name("cross_attention", source_index)] = {
                    "query": (attention_size, width),
                    "key_value": (2 * attention_size, width),
                    "out": (width, attention_size),
                }
        ffn_size = self.decoder_feed_forward if is_decoder else self.encoder_feed_forward
        up_size = 2 * ffn_size if self.gated else ffn_size
        sublayers["feed_forward"] = {"up": (up_size, width), "down": (width, ffn_size)}
        return sublayers


class Sublayer(NamedTuple):
    """A residual branch."""

    name: str  # the prefix of its weights
    forward: Callable[[str, Any, Any], Any]  # (name, operand, residual stream) to an update


class Transformer:
    """The forward pass of a Transformer, for training and for every inference backend."""

    def __init__(self, config: TransformerConfig) -> None:
        self.config = config
        scale = config.head_width**-0.5 if config.scale_attention else 1.0
        self.attention = Attention(config.heads, config.head_width, scale)
        stacks = [*config.encoders, "decoder"]
        self.embeddings = {stack: self._build_embedding(stack) for stack in stacks}
        self.self_attention = {stack: self._build_self_attention(stack) for stack in stacks}

    def encode(self, ops: Ops[Tensor, View], source: View, index: int) -> None:
        """Run encoder `index`, and cache the cross-attention keys and values in `source`."""
        config = self.config
        stack = config.encoders[index]
        sublayers = self._build_encoder_sublayers(ops, stack, source)
        embedding = self.embeddings[stack]
        embedded = ops.embed(embedding)
        for factor in range(len(config.factor_vocabularies)):
            factor_table = Embedding(f"encoder.factor{factor + 1}", embedding.scale, factor=factor)
            embedded = ops.combine(embedded, ops.embed(factor_table))
        encoder_output = self._run_stack(ops, stack, embedded, sublayers)
        cross_attention = format_indexed_name("cross_attention", index)
        for layer_index in range(config.decoder_layers):
            name = f"decoder.{layer_index}.{cross_attention}.key_value"
            ops.remember(ops.linear(encoder_output, name), self.attention, source, layer_index)

    def decode(self, ops: Ops[Tensor, View], sources: Sequence[View], target: View) -> Tensor:
        """Return the decoder output [rows, width] for the new target tokens."""
        config = self.config
        feed_forward = partial(self._apply_feed_forward, ops)
        sublayers = []
        for layer_index in range(config.decoder_layers):
            prefix = f"decoder.{layer_index}"
            sublayers.append(self._build_autoregressive_sublayer(ops, target, layer_index))
            is_last_layer = layer_index == config.decoder_layers - 1
            for source_index, source in enumerate(sources[: len(config.encoders)]):
                attention = self.attention
                # Word alignments come from the last layer's attention over the first source.
                if is_last_layer and source_index == 0:
                    attention = replace(attention, reported=config.alignment_heads or config.heads)
                name = format_indexed_name(f"{prefix}.cross_attention", source_index)
                forward = partial(_apply_cross_attention, ops, attention, source, layer_index)
                sublayers.append(Sublayer(name, forward))
            sublayers.append(Sublayer(f"{prefix}.feed_forward", feed_forward))
        return self._run_stack(ops, "decoder", ops.embed(self.embeddings["decoder"]), sublayers)

    def _build_encoder_sublayers(
        self, ops: Ops[Tensor, View], stack: str, view: View
    ) -> list[Sublayer]:
        return [
            sublayer
            for layer_index in range(self.config.encoder_layers)
            for sublayer in self._build_encoder_layer(ops, stack, view, layer_index)
        ]

    def _build_encoder_layer(
        self, ops: Ops[Tensor, View], stack: str, view: View, layer_index: int
    ) -> list[Sublayer]:
        """Return the self-attention and feed-forward sublayers of one encoder layer."""
        # A layer's self-attention keys are not read again, so all layers reuse cache layer 0.
        self_attention = partial(self._apply_self_attention, ops, stack, view, 0)
        feed_forward = partial(self._apply_feed_forward, ops)
        return [
            Sublayer(f"{stack}.{layer_index}.self_attention", self_attention),
            Sublayer(f"{stack}.{layer_index}.feed_forward", feed_forward),
        ]

    def _build_autoregressive_sublayer(
        self, ops: Ops[Tensor, View], target: View, layer_index: int
    ) -> Sublayer:
        """Return the sublayer that reads earlier target tokens."""
        prefix = f"decoder.{layer_index}"
        if self.config.decoder == "ssru":
            return Sublayer(f"{prefix}.ssru", partial(self._apply_ssru, ops, target))
        if self.config.decoder == "average":
            return Sublayer(f"{prefix}.average", partial(self._apply_average, ops, target))
        forward = partial(self._apply_self_attention, ops, "decoder", target, layer_index)
        return Sublayer(f"{prefix}.self_attention", forward)

    def _run_stack(
        self, ops: Ops[Tensor, View], stack: str, embedded: Tensor, sublayers: Sequence[Sublayer]
    ) -> Tensor:
        """Apply `sublayers` to `embedded` [rows, width], and return the output as an operand.

        Pre-norm is x += f(norm(x)), and post-norm is x = norm(x + f(x)). Both have one addition and
        one normalization between two sublayers. They differ in which sublayer has that norm's
        weights, and in whether the residual stream continues from the normalized values.
        """
        is_post_norm = self.config.norm_position == "post"
        if self.config.embedding_norm:
            embedded = ops.normalize(embedded, self._build_norm(f"{stack}.input"))
        final_norm = self._build_norm(stack) if self.config.final_norm else None
        # Average attention applies its pre-norm itself.
        norms = [
            self._build_norm(name) if is_post_norm or not name.endswith("average") else None
            for name, _ in sublayers
        ]
        input_norm, *output_norms = [None, *norms] if is_post_norm else [*norms, final_norm]
        residual, operand = ops.add_norm(embedded, None, input_norm, is_post_norm)
        for (name, forward), norm in zip(sublayers, output_norms, strict=True):
            update = forward(name, operand, residual)
            residual, operand = ops.add_norm(residual, update, norm, is_post_norm)
        if is_post_norm and final_norm:
            _, operand = ops.add_norm(residual, None, final_norm, is_post_norm)
        return operand

    def _apply_self_attention(
        self,
        ops: Ops[Tensor, View],
        stack: str,
        view: View,
        cache_layer: int,
        name: str,
        operand: Tensor,
        _residual: Tensor,
    ) -> Tensor:
        attention = self.self_attention[stack]
        if self.config.positions == "shaw":
            key_table, value_table = (f"{name}.{table}" for table in REPRESENTATION_NAMES)
            attention = replace(attention, representations=(key_table, value_table))
        projected = ops.linear(operand, f"{name}.query_key_value")
        ops.remember(projected, attention, view, cache_layer)
        return ops.linear(ops.attend(projected, attention, view, cache_layer), f"{name}.out")

    def _apply_feed_forward(
        self, ops: Ops[Tensor, View], name: str, operand: Tensor, _residual: Tensor
    ) -> Tensor:
        return _apply_mlp(ops, name, operand, self.config.activation, self.config.gated)

    def _apply_ssru(
        self, ops: Ops[Tensor, View], view: View, name: str, operand: Tensor, _residual: Tensor
    ) -> Tensor:
        """Apply the simpler simple recurrent unit (Kim et al. 2019)."""

        def update_cell(forget_gate: Tensor, value: Tensor, cell: Tensor) -> list[Tensor]:
            return [ops.mix(forget_gate, cell, value)]

        forget_gates = ops.combine(ops.linear(operand, f"{name}.forget"), then="sigmoid")
        values = ops.linear(operand, f"{name}.value")
        (cells,) = ops.scan(update_cell, [forget_gates, values], [self.config.width], view, name)
        return ops.combine(cells, then="relu")

    def _apply_average(
        self, ops: Ops[Tensor, View], view: View, name: str, operand: Tensor, residual: Tensor
    ) -> Tensor:
        """Apply average attention (Zhang et al. 2018). As in Marian, only the mean has pre-norm."""

        def compute_gate(gate_input: Tensor, gate_name: str) -> Tensor:
            return ops.combine(ops.linear(gate_input, f"{name}.{gate_name}"), then="sigmoid")

        def to_operand(values: Tensor) -> Tensor:
            _, result = ops.add_norm(values, None, None, False)  # `ops.operand` would add dropout
            return result

        mean = ops.running_mean(residual, view, name)
        if self.config.norm_position == "pre":
            mean = ops.normalize(mean, self._build_norm(name))
        if self.config.average_feed_forward:
            mean = _apply_mlp(ops, name, to_operand(mean), "swish", gated=False)
        gated_mean = ops.combine(None, compute_gate(to_operand(mean), "forget_gate"), mean)
        return ops.combine(gated_mean, compute_gate(operand, "input_gate"), residual)

    def _build_norm(self, prefix: str) -> Norm:
        return Norm(f"{prefix}.norm", self.config.norm == "layer", self.config.norm_epsilon)

    def _build_embedding(self, stack: str) -> Embedding:
        config = self.config
        source_table, target_table, _ = config.tables
        frequencies = None
        if config.positions.startswith("sinusoidal"):
            frequencies = sinusoid_frequencies(config.width, config.positions.endswith("marian"))
        return OffsetEmbedding(
            table=target_table if stack == "decoder" else source_table,
            scale=config.width**0.5 if config.scale_embeddings else 1.0,
            positions=f"{stack}.positions" if config.positions == "learned" else None,
            frequencies=frequencies,
            first_position=config.first_position,
        )

    def _build_self_attention(self, stack: str) -> Attention:
        config = self.config
        is_causal = stack == "decoder"
        bias = None
        if config.positions == "relative":
            buckets = compute_relative_buckets(
                config.relative_buckets, config.relative_distance, bidirectional=not is_causal
            )
            bias = RelativeBias(f"{stack}.relative_bias", buckets)
        return replace(self.attention, causal=is_causal, bias=bias)


def _apply_cross_attention(
    ops: Ops[Tensor, View],
    attention: Attention,
    source: View,
    cache_layer: int,
    name: str,
    operand: Tensor,
    _residual: Tensor,
) -> Tensor:
    queries = ops.linear(operand, f"{name}.query")
    return ops.linear(ops.attend(queries, attention, source, cache_layer), f"{name}.out")


def _apply_mlp(
    ops: Ops[Tensor, View], name: str, operand: Tensor, activation: Activation, gated: bool
) -> Tensor:
    activations = ops.activate(ops.linear(operand, f"{name}.up"), activation, gated)
    return ops.linear(activations, f"{name}.down")
