"""Nematus's attentional RNN (Sennrich et al. 2017): its config, weights and forward pass.

Stacked layers and deep transitions follow Miceli Barone et al. (2017).
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import PositiveInt, model_validator

from tulkur.networks.base import Network, NetworkConfig, Shapes, format_indexed_name
from tulkur.ops.interface import Embedding, Norm, Ops, Tensor, View
from tulkur.settings import Preset

DIRECTIONS = ("forward", "backward")
NORM_EPSILONS = {"none": 0.0, "layer": 1e-9, "layer-nematus": 1e-5}


class Cell(NamedTuple):
    """One GRU or LSTM cell."""

    name: str
    input_size: int  # the input size, which is 0 in a deep transition
    conditional: bool = False  # follows attention; the reset gate then multiplies a GRU's bias


class Dense(NamedTuple):
    """A linear layer, followed by layer normalization if the network uses it."""

    name: str
    in_features: int
    out_features: int
    has_bias: bool = True


class RecurrentConfig(NetworkConfig):
    """The sizes and the variant of a recurrent network."""

    TYPE = "rnn"
    PRESETS: ClassVar[dict[Preset, dict[str, Any]]] = {
        "tiny": {"width": 128, "state": 256},
        "small": {"width": 256, "state": 512},
        "base": {"width": 512, "state": 1024},
        "big": {
            "width": 512,
            "state": 1024,
            "layers": 4,
            "stacking": "alternating",
            "norm": "layer",
            "encoder_transition": 2,
            "base_transition": 4,
            "high_transition": 2,
        },
    }

    state: PositiveInt
    """Size of the hidden state of a cell."""
    cell: Literal["gru", "lstm"] = "gru"
    """Cell type."""
    encoder_transition: PositiveInt = 1
    """Number of cells per time step in an encoder layer."""
    base_transition: PositiveInt = 2
    """Number of cells per time step in the first decoder layer. Attention follows the first."""
    high_transition: PositiveInt = 1
    """Number of cells per time step in each decoder layer above the first."""
    stacking: Literal["bidirectional", "alternating", "alternating-nematus"] = "bidirectional"
    """Whether the two encoder stacks keep their directions, or reverse them in each layer.
    alternating-nematus names a stack by the direction of its top layer."""
    residual: bool = True
    """Add a residual connection around each layer above the first."""
    deep_context: bool = False
    """Feed the attention context to the decoder layers above the first."""
    norm: Literal["none", "layer", "layer-nematus"] = "none"
    """Layer normalization after each linear layer. layer-nematus normalizes after the bias, and
    normalizes a GRU's gates and its candidate state separately."""
    attention: Literal["soft", "hard"] = "soft"
    """Attention over the first source. hard reads one position, which a step token advances."""
    scale_embeddings: bool = True
    """Multiply embeddings by sqrt(width)."""
    source_width: PositiveInt | None = None
    """Dimension of an untied source embedding. Default: width."""
    factor_widths: tuple[PositiveInt, ...] = ()
    """Embedding dimension of each source factor."""

    @model_validator(mode="after")
    def _validate_variant(self) -> Self:
        if self.encoder_layers and self.base_transition < 2:
            raise ValueError(f"attention requires base_transition >= 2; got {self.base_transition}")
        if self.norm == "layer-nematus" and self.cell != "gru":
            raise ValueError(f"norm='layer-nematus' requires cell='gru'; got {self.cell!r}")
        if self.source_width and self.tied in ("all", "inputs"):
            raise ValueError(f"source_width requires tied='output' or 'none'; got {self.tied!r}")
        if len(self.factor_widths) != len(self.factor_vocabularies):
            raise ValueError(
                f"expected {len(self.factor_vocabularies)} factor_widths (one per factor), "
                f"got {len(self.factor_widths)}"
            )
        if self.attention == "hard" and self.is_language_model:
            raise ValueError("attention='hard' requires an encoder; got encoder_layers=0")
        return self

    @classmethod
    def fill_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Derive `factor_widths`, and add the step token of hard attention to the vocabularies."""
        if fields.get("attention") == "hard":
            fields["source_vocabulary"] += 1
            fields["target_vocabulary"] += 1
        max_width = int(fields["width"]) // 2
        sizes = fields.get("factor_vocabularies", ())
        factor_widths = [min(max_width, math.ceil(size / 16) * 8) for size in sizes]
        return {"factor_widths": factor_widths} | fields

    def build(self) -> Network:
        """Create the recurrent network."""
        return RecurrentNetwork(self)

    @property
    def step_token(self) -> int | None:
        """The last id of the vocabulary with hard attention, and otherwise None."""
        return self.target_vocabulary - 1 if self.attention == "hard" else None

    @property
    def gate_sizes(self) -> list[int]:
        """The sizes of a cell's pre-activations: two gates, the candidate, and an LSTM's output."""
        if self.cell == "gru":
            return [2 * self.state, self.state]
        return [2 * self.state, self.state, self.state]

    def runs_backwards(self, direction: str, layer: int) -> bool:
        """Return whether `layer` of the encoder stack named `direction` reads right to left."""
        reversal_count = 1 if direction == "backward" else 0
        if self.stacking == "alternating":
            reversal_count += layer
        elif self.stacking == "alternating-nematus":
            reversal_count += self.encoder_layers - 1 - layer
        return reversal_count % 2 == 1

    def uses_soft_attention(self, source_index: int) -> bool:
        """Return whether attention over that source is soft. Only the first can be hard."""
        return self.attention == "soft" or source_index > 0

    def list_cells(self, stack: str, layer: int) -> list[Cell]:
        """Return the cells of one time step. `stack` is "decoder" or, say, "encoder.forward"."""
        context_size = 2 * self.state * len(self.encoders)
        is_base_layer = stack == "decoder" and layer == 0
        if is_base_layer:
            depth = self.base_transition
            input_sizes = [self.width, context_size]
        elif stack == "decoder":
            depth = self.high_transition
            input_sizes = [self.state + context_size if self.deep_context else self.state]
        else:
            depth = self.encoder_transition
            embedding_size = (self.source_width or self.width) + sum(self.factor_widths)
            input_sizes = [self.state if layer else embedding_size]
        input_sizes += [0] * depth
        return [
            Cell(f"{stack}.{layer}.{index}", input_sizes[index], is_base_layer and index > 0)
            for index in range(depth)
        ]

    def iter_cells(self) -> Iterator[Cell]:
        """Yield the cells of every layer, encoders first."""
        for encoder in self.encoders:
            for direction in DIRECTIONS:
                for layer in range(self.encoder_layers):
                    yield from self.list_cells(f"{encoder}.{direction}", layer)
        for layer in range(self.decoder_layers):
            yield from self.list_cells("decoder", layer)

    def iter_dense_layers(self) -> Iterator[Dense]:
        """Yield every linear layer except the output projection."""
        gate_size = sum(self.gate_sizes)
        annotation_size = 2 * self.state
        for name, input_size, is_conditional in self.iter_cells():
            yield Dense(f"{name}.state", self.state, gate_size, has_bias=is_conditional)
            if input_size:
                yield Dense(f"{name}.input", input_size, gate_size, has_bias=not is_conditional)
        for index in range(len(self.encoders)):
            yield Dense(format_indexed_name("decoder.start", index), annotation_size, self.state)
            if self.uses_soft_attention(index):
                attention = format_indexed_name("decoder.attention", index)
                yield Dense(f"{attention}.key", annotation_size, annotation_size)
                yield Dense(f"{attention}.query", self.state, annotation_size, has_bias=False)
        yield Dense("decoder.readout.previous", self.width, self.width)
        yield Dense("decoder.readout.state", self.state, self.width)
        if self.encoders:
            yield Dense("decoder.readout.context", annotation_size * self.sources, self.width)

    def get_norm_sizes(self, dense: Dense) -> dict[str, int]:
        """Return the name and size of each norm that applies to a slice of `dense`'s output."""
        if self.norm == "none":
            return {}
        belongs_to_cell = dense.name.split(".")[-2].isdigit()
        if self.norm == "layer-nematus" and belongs_to_cell:
            return {
                f"{dense.name}.gates.norm": 2 * self.state,
                f"{dense.name}.candidate.norm": self.state,
            }
        return {f"{dense.name}.norm": dense.out_features}

    def layer_shapes(self) -> Shapes:
        """Return the shapes of all layers, and of the embeddings that are not `width` wide."""
        shapes = Shapes()
        if self.source_width:
            source_table, _, _ = self.tables
            shapes[source_table] = (self.source_vocabulary, self.source_width)
        factor_shapes = zip(self.factor_vocabularies, self.factor_widths, strict=True)
        for index, shape in enumerate(factor_shapes):
            shapes[f"encoder.factor{index + 1}"] = shape
        for dense in self.iter_dense_layers():
            shapes[f"{dense.name}.weight"] = (dense.out_features, dense.in_features)
            if dense.has_bias and self.norm != "layer":
                shapes[f"{dense.name}.bias"] = (dense.out_features,)
            for norm_name, size in self.get_norm_sizes(dense).items():
                shapes[f"{norm_name}.weight"] = (size,)
                if dense.has_bias or self.norm == "layer-nematus":
                    shapes[f"{norm_name}.bias"] = (size,)
            if dense.name.endswith("query"):
                shapes[dense.name.replace("query", "vector")] = (dense.out_features,)
        for cell in self.iter_cells():
            if not cell.input_size and not cell.conditional:
                shapes[f"{cell.name}.input.bias"] = (sum(self.gate_sizes),)
        return shapes


class RecurrentNetwork:
    """The forward pass of a recurrent network, for training and for every inference backend."""

    def __init__(self, config: RecurrentConfig) -> None:
        self.config = config
        self.state_count = 1 if config.cell == "gru" else 2  # an LSTM also has a memory cell
        self.norm_sizes = {
            dense.name: config.get_norm_sizes(dense) for dense in config.iter_dense_layers()
        }
        self.embedding_scale = config.width**0.5 if config.scale_embeddings else 1.0

    def encode(self, ops: Ops[Tensor, View], source: View, index: int) -> None:
        """Run encoder `index`, and cache the attention keys, values and initial decoder state."""
        config = self.config
        source_table, _, _ = config.tables
        embeddings = [self._embed_tokens(ops, source_table)]
        for factor in range(len(config.factor_widths)):
            embeddings.append(self._embed_tokens(ops, f"encoder.factor{factor + 1}", factor))
        embedded = ops.concat(embeddings)
        encoder = config.encoders[index]
        annotations = ops.concat(
            [self._run_encoder_stack(ops, source, embedded, encoder, name) for name in DIRECTIONS]
        )
        attention = format_indexed_name("decoder.attention", index)
        ops.cache_encoder_state(annotations, source, f"{attention}.values")
        if config.uses_soft_attention(index):
            keys = self._apply_dense(ops, annotations, f"{attention}.key")
            ops.cache_encoder_state(keys, source, f"{attention}.keys")
        # A reversed running mean has the mean of the whole sentence at position 0.
        means = ops.running_mean(annotations, source, "mean", reverse=True)
        initial_states = self._apply_dense(ops, means, format_indexed_name("decoder.start", index))
        ops.cache_encoder_state(initial_states, source, "start")

    def _run_encoder_stack(
        self, ops: Ops[Tensor, View], source: View, hidden: Tensor, encoder: str, direction: str
    ) -> Tensor:
        config = self.config
        zero_states = [config.state] * self.state_count
        for layer in range(config.encoder_layers):
            cells = config.list_cells(f"{encoder}.{direction}", layer)
            reverse = config.runs_backwards(direction, layer)
            output = self._run_layer(ops, cells, hidden, zero_states, source, "state", reverse)
            hidden = ops.combine(output, hidden) if layer and config.residual else output
        return hidden

    def decode(self, ops: Ops[Tensor, View], sources: Sequence[View], target: View) -> Tensor:
        """Return the output [rows, width] of the deep output layer for the new target tokens."""
        config = self.config
        sources = sources[: len(config.encoders)]
        _, target_table, _ = config.tables
        embedded = self._embed_tokens(ops, target_table)
        initial_states: Sequence[Tensor | int]
        if sources:
            state_sum = reduce(
                ops.combine, (ops.read_encoder_state(source, "start") for source in sources)
            )
            initial_states = [ops.combine(state_sum, then="tanh")] * self.state_count
            hidden, context = self._run_base_layer(ops, embedded, initial_states, sources, target)
        else:
            initial_states = [config.state] * self.state_count
            cells = config.list_cells("decoder", 0)
            hidden = self._run_layer(ops, cells, embedded, initial_states, target, "base")
        for layer in range(1, config.decoder_layers):
            inputs = ops.concat([hidden, context]) if sources and config.deep_context else hidden
            cells = config.list_cells("decoder", layer)
            output = self._run_layer(ops, cells, inputs, initial_states, target, str(layer))
            hidden = ops.combine(output, hidden) if config.residual else output
        readout_inputs = {"previous": embedded, "state": hidden}
        if sources:
            readout_inputs["context"] = context
        terms = (
            self._apply_dense(ops, values, f"decoder.readout.{name}")
            for name, values in readout_inputs.items()
        )
        return ops.operand(ops.combine(reduce(ops.combine, terms), then="tanh"), "output")

    def _run_base_layer(
        self,
        ops: Ops[Tensor, View],
        embedded: Tensor,
        initial_states: Sequence[Tensor | int],
        sources: Sequence[View],
        target: View,
    ) -> tuple[Tensor, Tensor]:
        """Run the conditional GRU: a cell on the last token, attention, and cells on the context.

        Returns:
            The hidden states [rows, state] and the attention contexts [rows, 2 * state * sources].
        """
        token_cell, *context_cells = self.config.list_cells("decoder", 0)
        inputs = [self._apply_dense(ops, embedded, f"{token_cell.name}.input")]
        if not self.config.uses_soft_attention(0):  # this context does not depend on the state
            inputs.append(ops.read_encoder_state(sources[0], "decoder.attention.values", last=True))

        def run_step(projected: Tensor, *contexts_and_states: Tensor) -> list[Tensor]:
            contexts = list(contexts_and_states[: -self.state_count])
            previous_states = contexts_and_states[-self.state_count :]
            states = self._apply_cell(ops, token_cell, projected, previous_states)
            for index in range(len(contexts), len(sources)):
                name = format_indexed_name("decoder.attention", index)
                queries = self._apply_dense(ops, states[0], f"{name}.query")
                contexts.append(ops.attend_additively(queries, sources[index], name, index == 0))
            context = ops.concat(contexts)
            projected = self._apply_dense(ops, context, f"{context_cells[0].name}.input")
            return [*self._apply_transition(ops, context_cells, projected, states), context]

        hidden, *_, context = ops.scan(run_step, inputs, initial_states, target, "base")
        return hidden, context

    def _run_layer(
        self,
        ops: Ops[Tensor, View],
        cells: Sequence[Cell],
        inputs: Tensor,
        initial_states: Sequence[Tensor | int],
        view: View,
        cache_name: str,
        reverse: bool = False,
    ) -> Tensor:
        """Run a layer without attention over `inputs`, and return its states [rows, state]."""

        def run_step(projected: Tensor, *states: Tensor) -> Sequence[Tensor]:
            return self._apply_transition(ops, cells, projected, states)

        projected = self._apply_dense(ops, inputs, f"{cells[0].name}.input")
        hidden, *_ = ops.scan(run_step, [projected], initial_states, view, cache_name, reverse)
        return hidden

    def _apply_transition(
        self,
        ops: Ops[Tensor, View],
        cells: Sequence[Cell],
        projected: Tensor,
        states: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """Apply `cells` in sequence for one time step. Only the first one has an input."""
        states = self._apply_cell(ops, cells[0], projected, states)
        for cell in cells[1:]:
            bias = None if cell.conditional else ops.get_vector(f"{cell.name}.input.bias")
            states = self._apply_cell(ops, cell, bias, states)
        return states

    def _apply_cell(
        self, ops: Ops[Tensor, View], cell: Cell, projected: Tensor | None, states: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Return the next states. `projected` is the input's term of the pre-activations."""
        sizes = self.config.gate_sizes
        hidden = states[0]
        state_terms = ops.split(self._apply_dense(ops, hidden, f"{cell.name}.state"), sizes)
        input_terms = [None] * len(sizes) if projected is None else ops.split(projected, sizes)
        state_gates, state_candidate, *state_output = state_terms
        input_gates, input_candidate, *input_output = input_terms
        gates = ops.combine(input_gates, state_gates, then="sigmoid")
        gate_pair = ops.split(gates, [self.config.state] * 2)
        if self.config.cell == "gru":
            reset_gate, update_gate = gate_pair
            candidate = ops.combine(input_candidate, reset_gate, state_candidate, then="tanh")
            return [ops.mix(update_gate, hidden, candidate)]
        _, memory = states
        forget_gate, input_gate = gate_pair
        candidate = ops.combine(input_candidate, state_candidate, then="tanh")
        memory = ops.combine(ops.combine(None, forget_gate, memory), input_gate, candidate)
        output_gate = ops.combine(input_output[0], state_output[0], then="sigmoid")
        return [ops.combine(None, output_gate, ops.combine(memory, then="tanh")), memory]

    def _apply_dense(self, ops: Ops[Tensor, View], values: Tensor, name: str) -> Tensor:
        output = ops.linear(ops.operand(values, name), name)
        norm_sizes = self.norm_sizes[name]
        if not norm_sizes:
            return output
        epsilon = NORM_EPSILONS[self.config.norm]
        slices = zip(ops.split(output, list(norm_sizes.values())), norm_sizes, strict=True)
        return ops.concat([ops.normalize(part, Norm(norm, True, epsilon)) for part, norm in slices])

    def _embed_tokens(
        self, ops: Ops[Tensor, View], table: str, factor: int | None = None
    ) -> Tensor:
        return ops.embed(Embedding(table, self.embedding_scale, factor=factor, dropout=False))
