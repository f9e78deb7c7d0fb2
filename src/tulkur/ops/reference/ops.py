"""Every op in eager PyTorch, for any device and with gradients. The fused ops are tested on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tulkur.ops.interface import (
    START,
    Activation,
    Attention,
    Embedding,
    GateActivation,
    Norm,
    OutputProjection,
    Tokens,
)
from tulkur.ops.reference.cache_view import ReferenceView, ScanIndices
from tulkur.ops.reference.relative_attention import attend_relatively

FLOAT16_SAFE_MAX = 60_000
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu-tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu-sigmoid": lambda x: x * torch.sigmoid(1.702 * x),
}
GATE_ACTIVATIONS: dict[GateActivation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _cast_to_weight_dtype(operand: Tensor, weight: Tensor) -> Tensor:
    return operand if weight.dtype == torch.float32 else operand.to(weight.dtype)


class ReferenceOps:
    """Implements `Ops` for one pass over `tokens`. The residual stream is always float32."""

    sparse_gradients = False

    def __init__(self, weights: Mapping[str, Tensor], tokens: Tokens) -> None:
        self.weights = weights
        self.tokens = tokens
        self.steps: ScanIndices | None = None  # set during a scan
        self.prepared: dict[str, list[Any]] = {}  # tensors that an op reuses in all steps of a scan

    def embed(self, embedding: Embedding) -> Tensor:
        """Return the float32 embeddings [rows, width] of the tokens of this pass."""
        table = self.weights[embedding.table]
        ids, positions = self.get_token_tensors(embedding.factor, table.device)
        scales = torch.where(ids == START, 0.0, embedding.scale)[:, None]
        vectors = functional.embedding(ids.clamp(min=0), table, sparse=self.sparse_gradients)
        vectors = vectors.float() * scales
        if embedding.positions:
            return vectors + functional.embedding(positions, self.weights[embedding.positions])
        if embedding.frequencies is not None:
            return vectors + self.get_sinusoids(embedding, table.device).index_select(0, positions)
        return vectors

    def get_token_tensors(self, factor: int | None, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the token ids [rows], or those of `factor`, and the positions [rows]."""
        ids = self.tokens.ids if factor is None else self.tokens.factors[factor]
        return torch.from_numpy(ids).to(device), torch.from_numpy(self.tokens.positions).to(device)

    def get_sinusoids(self, embedding: Embedding, device: torch.device) -> Tensor:
        """Return position embeddings [positions, width] that cover all positions of this pass."""
        position_count = int(self.tokens.positions.max()) + 1
        return torch.from_numpy(embedding.compute_sinusoids(position_count)).to(device)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm | None, keep_normalized: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the new residual stream and norm(residual + update), both [rows, width]."""
        summed = residual if update is None else residual + update
        if norm is None:
            return summed, summed
        normalized = self.normalize(summed, norm)
        return normalized if keep_normalized else summed, normalized

    def linear(self, operand: Tensor, name: str) -> Tensor:
        """Apply the linear layer `name`, scaling the rows whose output could overflow float16."""
        weight = self.weights[f"{name}.weight"]
        bias = self.weights.get(f"{name}.bias")
        max_row_norm = self.weights.get(f"{name}.max_row_norm")
        if max_row_norm is None:
            return functional.linear(_cast_to_weight_dtype(operand, weight), weight, bias)
        # By the Cauchy-Schwarz inequality, no output exceeds input_norms * max_row_norm.
        input_norms = torch.linalg.vector_norm(operand, dim=1, keepdim=True, dtype=torch.float32)
        scales = (input_norms * max_row_norm / FLOAT16_SAFE_MAX).clamp(min=1)
        output = functional.linear(_cast_to_weight_dtype(operand / scales, weight), weight) * scales
        return output if bias is None else output + bias

    def activate(self, inner: Tensor, activation: Activation, gated: bool) -> Tensor:
        """Return activation(inner), or if `gated` activation(left half) * right half."""
        if not gated:
            return ACTIVATIONS[activation](inner)
        gate, value = inner.chunk(2, dim=1)
        if value.dtype == torch.float16:
            value = value.float()  # the gated values can overflow float16
        return ACTIVATIONS[activation](gate) * value

    def remember(
        self, projected: Tensor, attention: Attention, view: ReferenceView, layer: int
    ) -> None:
        """Write the keys and values in the last columns of `projected` to the KV cache."""
        view.write_cache(layer, projected[:, -2 * attention.heads * attention.head_width :])

    def attend(
        self, projected: Tensor, attention: Attention, view: ReferenceView, layer: int
    ) -> Tensor:
        """Return the attention output [rows, heads * head_width], computed on padded groups."""
        head_count = attention.heads
        head_dim = attention.head_width
        # The queries, keys and values become [groups, heads, queries or keys, head_dim].
        queries = projected[:, : head_count * head_dim].index_select(0, view.padded_query_rows)
        queries = queries.view(-1, view.max_query_count, head_count, head_dim).transpose(1, 2)
        cached = view.cache[layer].index_select(0, view.padded_key_slots)
        keys, values = cached.view(-1, view.keys, 2, head_count, head_dim).permute(2, 0, 3, 1, 4)
        bias_table = self.weights[attention.bias.table] if attention.bias else None
        mask = view.get_attention_mask(attention.causal, attention.bias, bias_table)
        if view.need_weights and attention.reported:
            heads = slice(attention.reported)
            scores = queries[:, heads] @ keys[:, heads].mT * attention.scale + mask[:, heads]
            view.reported = [(scores.softmax(-1).mean(1).flatten(0, 1), view.unpadding_indices)]
        if attention.representations:
            output = attend_relatively(queries, keys, values, attention, view, self.weights)
        else:
            output = functional.scaled_dot_product_attention(
                queries, keys, values, mask.to(queries.dtype), scale=attention.scale
            )
        output = output.transpose(1, 2).reshape(-1, head_count * head_dim)
        return output.index_select(0, view.unpadding_indices)

    def operand(self, values: Tensor, linear_name: str) -> Tensor:
        """Return `values`: this backend does not quantize the inputs of linear layers."""
        return values

    def get_vector(self, name: str) -> Tensor:
        """Return the weight `name` [width]."""
        return self.weights[name]

    def split(self, values: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Split `values` along the columns, into tensors of `widths` columns."""
        return values.split(list(widths), -1) if len(widths) > 1 else [values]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate `parts` along the columns."""
        return torch.cat([part.float() for part in parts], 1) if len(parts) > 1 else parts[0]

    def get_norm_weights(self, norm: Norm) -> tuple[Tensor, Tensor | None]:
        """Return the gain [width] and the optional bias [width] of `norm`."""
        return self.weights[f"{norm.name}.weight"], self.weights.get(f"{norm.name}.bias")

    def normalize(self, values: Tensor, norm: Norm) -> Tensor:
        """Apply LayerNorm or RMSNorm to each row of `values`, in float32."""
        gain, bias = self.get_norm_weights(norm)
        if norm.subtract_mean:
            return functional.layer_norm(values.float(), gain.shape, gain, bias, norm.epsilon)
        normalized = functional.rms_norm(values.float(), gain.shape, gain, norm.epsilon)
        return normalized if bias is None else normalized + bias

    def combine(
        self,
        a: Tensor | None,
        b: Tensor | None = None,
        c: Tensor | None = None,
        then: GateActivation | None = None,
    ) -> Tensor:
        """Return then(a + b * c), omitting the arguments that are None."""
        result = a
        if b is not None:
            product = b if c is None else b * c
            result = product if a is None else a + product
        assert result is not None, "combine requires a or b"
        return GATE_ACTIVATIONS[then](result) if then else result

    def mix(self, gate: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Return gate * old + (1 - gate) * new, in float32."""
        return torch.lerp(new.float(), old.float(), gate.float())

    def scan(
        self,
        step: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        start: Sequence[Tensor | int],
        view: ReferenceView,
        name: str,
        reverse: bool = False,
    ) -> Sequence[Tensor]:
        """Run `step` on all sequences, one time step at a time, and return its packed results."""
        indices = view.build_scan_indices(reverse)
        states: Sequence[Tensor] = [
            _load_initial_state(initial_state, view, f"{name}.{index}", indices)
            for index, initial_state in enumerate(start)
        ]
        self.steps = indices
        self.prepared = {}
        inputs_by_step = [x.index_select(0, indices.rows).split(indices.step_sizes) for x in inputs]
        step_results = []
        for size, *step_inputs in zip(indices.step_sizes, *inputs_by_step, strict=True):
            states = [state[:size] if len(state) > size else state for state in states]
            result = step(*step_inputs, *states)
            step_results.append(result)
            states = result[: len(start)]
        self.steps = None
        outputs = [
            torch.cat(parts).index_select(0, indices.row_entries)
            for parts in zip(*step_results, strict=True)
        ]
        if view.slot_count:
            for index in range(len(start)):
                view.write_cache(f"{name}.{index}", outputs[index])
        return outputs

    def running_mean(
        self, values: Tensor, view: ReferenceView, name: str, reverse: bool = False
    ) -> Tensor:
        """Return the cumulative mean [rows, width] in each sequence, from its end if `reverse`."""
        (sums,) = self.scan(
            lambda row, total: [total + row], [values], [values.shape[1]], view, name, reverse
        )
        _, positions = self.get_token_tensors(None, view.device)
        counts = view.on_device.key_counts[view.groups] - positions if reverse else positions + 1
        return sums / counts[:, None]

    def cache_encoder_state(self, values: Tensor, view: ReferenceView, name: str) -> None:
        """Cache the encoder states `values` [rows, width] under `name`."""
        view.write_cache(name, values)

    def read_encoder_state(self, view: ReferenceView, name: str, last: bool = False) -> Tensor:
        """Read the encoder state [rows, width] at each row's first key, or at its `last` key."""
        positions = (view.on_device.key_counts[view.groups] - 1).clamp(min=0) if last else 0
        return view.cache[name].index_select(0, view.get_key_slots(view.groups, positions))

    def attend_additively(
        self, queries: Tensor, view: ReferenceView, name: str, reported: bool
    ) -> Tensor:
        """Return the Bahdanau attention context [sequences, value size] for one scan step."""
        assert self.steps, "attend_additively must be called in the step of a scan"
        if name not in self.prepared:
            groups = view.groups[self.steps.first_rows]
            slots = view.padded_key_slots.view(-1, view.keys)[groups]  # [sequences, keys]
            self.prepared[name] = [
                functional.embedding(slots, view.cache[f"{name}.keys"]),
                functional.embedding(slots, view.cache[f"{name}.values"]),
                view.get_attention_mask(False, None, None)[groups, 0, 0],
            ]
        keys, values, mask = self.prepared[name]
        if len(keys) > len(queries):  # the shortest sequences have ended
            self.prepared[name] = [tensor[: len(queries)] for tensor in self.prepared[name]]
            keys, values, mask = self.prepared[name]
        vector = self.weights[f"{name}.vector"]
        hidden = _cast_to_weight_dtype(torch.tanh(keys + queries[:, None]), vector)
        weights = (functional.linear(hidden, vector) + mask).softmax(-1)
        if reported and view.need_weights:
            view.reported.append((weights, self.steps.row_entries))
        return (weights.to(values.dtype)[:, None] @ values)[:, 0]


def _load_initial_state(
    default: Tensor | int, view: ReferenceView, cache_name: str, indices: ScanIndices
) -> Tensor:
    """Return the state [sequences, size] before a scan: the cached one, or else `default`."""
    if isinstance(default, int):
        state = torch.zeros(indices.step_sizes[0], default, device=view.device)
    else:
        state = default.index_select(0, indices.first_rows)
    if not view.slot_count or cache_name not in view.cache:
        return state
    is_new_sequence = indices.previous_slots[:, None] < 0
    return torch.where(is_new_sequence, state, view.cache[cache_name][indices.previous_slots])


def compute_logits(
    weights: Mapping[str, Tensor], head: OutputProjection, hidden: Tensor, upcast: bool = True
) -> Tensor:
    """Return the logits [rows, vocabulary]: in float32 if `upcast`, else in the weights' dtype."""
    table = weights[head.table]
    bias = weights[head.bias] if head.bias else None
    if head.scale != 1:
        hidden = hidden * head.scale
    logits = functional.linear(_cast_to_weight_dtype(hidden, table), table, bias)
    return logits.float() if upcast else logits
