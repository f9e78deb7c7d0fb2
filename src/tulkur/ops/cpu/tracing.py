"""An implementation of `Ops` that traces a network: each op records kernel calls on a tape."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tulkur.ops.cpu import attention as attention_kernels
from tulkur.ops.cpu import elementwise, gemm, recurrent
from tulkur.ops.cpu.embeddings import embed_tokens
from tulkur.ops.cpu.packed_attention import attend_packed
from tulkur.ops.cpu.quantize import pad_aligned, round_up_to_block
from tulkur.ops.cpu.recorder import KernelRecorder
from tulkur.ops.cpu.tape import MAX_PARTS, Register
from tulkur.ops.cpu.weights import Int8Weights
from tulkur.ops.cpu.workspace import FloatBuffer, QuantizedBuffer, TapeView, Workspace
from tulkur.ops.interface import (
    Activation,
    Attention,
    Embedding,
    Floats,
    GateActivation,
    Norm,
    RelativeBias,
)
from tulkur.utils.simd import LANES, allocate_aligned


class TracingOps(KernelRecorder):
    """The int8 backend's `Ops`. It computes nothing: its tensors are handles to buffers."""

    def __init__(self, weights: Int8Weights, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.weights = weights

    def embed(self, embedding: Embedding) -> FloatBuffer:
        """Record the embedding lookup [rows, width] for the tokens of the pass."""
        workspace = self.workspace
        embeddings = self.weights.get_embeddings(embedding.table)
        width = embeddings.values.shape[1]
        position_embeddings: Floats | Register | None = None
        if embedding.frequencies is not None:
            position_embeddings = workspace.get_buffer(
                "sinusoids", lambda: embedding.compute_sinusoids(workspace.key_capacity)
            )
        elif embedding.positions:
            position_embeddings = self.weights.float_weights[embedding.positions]
        output = self.allocate_buffer(width)
        self.record_call(
            embed_tokens,
            cycles_per_row=width // 4,
            id_streams=workspace.token_ids if embedding.factor is None else workspace.factor_ids,
            stream_index=embedding.factor or 0,
            positions=workspace.positions,
            float_embeddings=embeddings.values,
            int8_embeddings=embeddings.values,
            block_scales=embeddings.block_scales,
            position_embeddings=position_embeddings,
            scale_bits=float(embedding.scale),
            width=width,
            output=output,
        )
        return output

    def add_norm(
        self,
        residual: FloatBuffer,
        update: FloatBuffer | None,
        norm: Norm | None,
        keep_normalized: bool,
    ) -> tuple[FloatBuffer, QuantizedBuffer]:
        """Record `residual += update`. Return the residual and the quantized, normalized sum."""
        width = residual.width
        padded_width = round_up_to_block(width)
        # The kernel reads whole zero-padded blocks, so any other layout is copied first.
        if residual.is_slice or residual.stride != padded_width:
            residual = self.combine(residual)
        if update and update.is_slice:
            update = self.combine(update)
        gain = None
        bias = None
        if norm:
            float_weights = self.weights.float_weights
            no_bias = np.zeros(0, np.float32)
            gain = pad_aligned(float_weights[f"{norm.name}.weight"], padded_width)
            bias = pad_aligned(float_weights.get(f"{norm.name}.bias", no_bias), padded_width)
        normalized = self.record_quantizing_call(
            elementwise.add_norm,
            cycles_per_row=width,
            output_width=width,
            residual=residual,
            update=update,
            width=width,
            gain=gain,
            bias=bias,
            subtract_mean=norm.subtract_mean if norm else False,
            epsilon_bits=float(norm.epsilon) if norm else 0.0,
            is_post_norm=keep_normalized,
        )
        return residual, normalized

    def linear(self, operand: QuantizedBuffer, name: str) -> FloatBuffer:
        """Record the int8 GEMM of the linear layer `name`."""
        smoothing_scales = self.workspace.registers.arrays.get(operand.smoothing_scales)
        weights = self.weights.get_linear(name, smoothing_scales)
        width = self.weights.out_features[f"{name}.weight"]
        output = self.allocate_buffer(width, extra_columns=LANES)
        self.record_call(
            gemm.apply_linear,
            weights.cycles_per_row,
            **self.bind_gemm(operand, weights),
            out_features=weights.out_features,
            output=output,
        )
        return output

    def activate(self, inner: FloatBuffer, activation: Activation, gated: bool) -> QuantizedBuffer:
        """Record a feed-forward activation, quantized for the next GEMM."""
        return self.record_activation(inner, elementwise.ACTIVATION_COEFFICIENTS[activation], gated)

    def remember(
        self, projected: FloatBuffer, attention: Attention, view: TapeView, layer: int
    ) -> None:
        """Record a write of the last columns of `projected` to the float16 KV cache of `layer`."""
        if attention.transient_keys:
            return
        width = 2 * attention.heads * attention.head_width
        self.record_call(
            attention_kernels.write_kv_cache,
            cycles_per_row=width // 4,
            projected=projected,
            first_column=projected.width - width,
            width=width,
            slots=view.new_slots,
            cache=view.ensure_cache(layer, width, np.float16),
        )

    def attend(
        self, projected: FloatBuffer, attention: Attention, view: TapeView, layer: int
    ) -> QuantizedBuffer:
        """Record attention over the KV cache of `layer`, quantized for the next GEMM."""
        if attention.representations:
            return self._attend_relatively(projected, attention, view, layer)
        workspace = self.workspace
        width = attention.heads * attention.head_width
        if attention.transient_keys:
            return self.record_quantizing_call(
                attend_packed,
                cycles_per_row=6 * width,
                output_width=width,
                attention=attention,
                projected=projected,
                head_count=attention.heads,
                head_dim=attention.head_width,
                scale_bits=float(attention.scale),
                query_starts=view.query_starts,
            )
        offset_scratch = workspace.get_buffer(
            "key_offsets", lambda: allocate_aligned(MAX_PARTS * workspace.key_capacity, np.int32)
        )
        return self.record_quantizing_call(
            attention_kernels.attend,
            cycles_per_row=6 * width,
            output_width=width,
            attention=attention,
            projected=projected,
            descriptor=attention_kernels.build_descriptor(attention),
            scale_bits=float(attention.scale),
            relative_bias=self._get_relative_bias(attention.bias) if attention.bias else None,
            **view.metadata_arguments,
            cache=view.caches[layer],
            key_capacity=workspace.key_capacity_register,
            attention_weights=view.attention_weights,
            offset_scratch=offset_scratch,
        )

    def _attend_relatively(
        self, projected: FloatBuffer, attention: Attention, view: TapeView, layer: int
    ) -> QuantizedBuffer:
        from tulkur.ops.cpu.relative_attention import attend_relatively

        workspace = self.workspace
        assert attention.representations is not None
        key_name, value_name = attention.representations

        def get_table(name: str) -> Register:
            table = self.weights.float_weights[name].ravel()
            return workspace.get_buffer(name, lambda: pad_aligned(table, len(table) + LANES))

        def allocate_scratch() -> Floats:
            return allocate_aligned(MAX_PARTS * (workspace.key_capacity + LANES), np.float32)

        output = self.allocate_buffer(attention.heads * attention.head_width)
        self.record_call(
            attend_relatively,
            cycles_per_row=12 * output.width,
            projected=projected,
            head_count=attention.heads,
            head_dim=attention.head_width,
            is_causal=attention.causal,
            scale_bits=float(attention.scale),
            max_distance=len(self.weights.float_weights[key_name]) // 2,
            relative_keys=get_table(key_name),
            relative_values=get_table(value_name),
            **view.metadata_arguments,
            cache=view.caches[layer],
            key_capacity=workspace.key_capacity_register,
            scratch=workspace.get_buffer("relative_attention", allocate_scratch),
            output=output,
        )
        return self.record_activation(output, elementwise.IDENTITY)

    def _get_relative_bias(self, bias: RelativeBias) -> Register:
        """Return the buffer of biases by relative position, in the layout that `attend` reads."""

        def expand_buckets() -> Floats:
            key_capacity = self.workspace.key_capacity
            indices = np.arange(-key_capacity, key_capacity) + len(bias.buckets) // 2
            buckets = bias.buckets.take(indices, mode="clip")
            biases = self.weights.float_weights[bias.table][buckets]
            values = attention_kernels.arrange_by_head_group(biases)
            return pad_aligned(values, len(values))

        return self.workspace.get_buffer(bias.table, expand_buckets)

    def operand(self, values: FloatBuffer, linear_name: str) -> QuantizedBuffer:
        """Record the quantization of `values` for a GEMM."""
        return self.record_activation(values, elementwise.IDENTITY)

    def get_vector(self, name: str) -> FloatBuffer:
        """Return the weight `name` [width], broadcast over the rows."""
        weight = self.weights.float_weights[name]
        register = self.workspace.get_buffer(
            name, lambda: pad_aligned(weight, round_up_to_block(len(weight)))
        )
        return FloatBuffer(register, len(weight), stride=0)

    def split(self, values: FloatBuffer, widths: Sequence[int]) -> Sequence[FloatBuffer]:
        """Return consecutive column slices of `values`, without copying."""
        return [
            self._slice_columns(values, first_column, width)
            for first_column, width in zip(accumulate(widths, initial=0), widths, strict=False)
        ]

    def _slice_columns(self, values: FloatBuffer, first_column: int, width: int) -> FloatBuffer:
        register = self.workspace.get_offset_buffer(values.register, first_column)
        return replace(values, register=register, width=width, is_slice=True)

    def concat(self, parts: Sequence[FloatBuffer]) -> FloatBuffer:
        """Record the concatenation of `parts` along the columns."""
        if len(parts) == 1:
            return parts[0]
        # The last vector store of a part may overrun its end, so the rows need extra columns.
        output = self.allocate_buffer(sum(part.width for part in parts), extra_columns=LANES)
        first_column = 0
        for part in parts:
            destination = self._slice_columns(output, first_column, part.width)
            remaining_width = round_up_to_block(output.width) - first_column
            self.record_copy(part, destination, padded_width=remaining_width)
            first_column += part.width
        return output

    def normalize(self, values: FloatBuffer, norm: Norm) -> FloatBuffer:
        """Record layer or RMS normalization into a new buffer."""
        normalized, _ = self.add_norm(self.combine(values), None, norm, True)
        return normalized

    def combine(
        self,
        a: FloatBuffer | None,
        b: FloatBuffer | None = None,
        c: FloatBuffer | None = None,
        then: GateActivation | None = None,
    ) -> FloatBuffer:
        """Record `then(a + b * c)`. With only `a`, this is a copy."""
        return self.record_multiply_add(recurrent.ACTIVATION_MODES[then], a, b, c)

    def mix(self, gate: FloatBuffer, old: FloatBuffer, new: FloatBuffer) -> FloatBuffer:
        """Record `gate * old + (1 - gate) * new`."""
        return self.record_multiply_add(recurrent.LERP, new, gate, old)

    def scan(
        self,
        step: Callable[..., Sequence[FloatBuffer]],
        inputs: Sequence[FloatBuffer],
        initial_states: Sequence[FloatBuffer | int],
        view: TapeView,
        name: str,
        reverse: bool = False,
    ) -> Sequence[FloatBuffer]:
        """Record a loop over time steps. Its body sees one row for each active sequence."""
        workspace = self.workspace
        scan_state = workspace.get_buffer(
            "scan_state", lambda: allocate_aligned(recurrent.SCAN_STATE_SIZE, np.int32)
        )
        step_rows = self._get_index_buffer("step_rows")
        step_slots = self._get_index_buffer("step_slots")
        previous_slots = self._get_index_buffer("previous_slots")
        outer_pool_name = self.pool_name
        self.pool_name = "scan_activations"
        self.row_count = workspace.registers.allocate()
        loop_start = len(self.tape.calls) + 2  # after the first plan and its jump

        def record_loop_condition(is_first_step: bool) -> None:
            self.record_call(
                recurrent.plan_scan_step,
                cycles_per_row=0,
                row_count=workspace.row_count,
                **view.metadata_arguments,
                reverse=reverse,
                is_first_step=is_first_step,
                scan_state=scan_state,
                step_rows=step_rows,
                step_slots=step_slots,
                previous_slots=previous_slots,
            )
            self.tape.record_jump(loop_start, self.row_count, scan_state)

        record_loop_condition(is_first_step=True)
        states = []
        caches = []
        for index, initial_state in enumerate(initial_states):
            if isinstance(initial_state, int):
                state = self.allocate_buffer(initial_state)
                self.record_copy(None, state, source_rows=step_rows)
            else:
                state = self.record_gather(initial_state, step_rows)
            # A cached state of the previous position, if any, replaces the initial state.
            cache = view.ensure_cache((name, index), state.width)
            self.record_copy(cache, state, source_rows=previous_slots)
            states.append(state)
            caches.append(cache)
        results = step(*(self.record_gather(values, step_rows) for values in inputs), *states)
        for result, cache in zip(results, caches, strict=False):
            self.record_copy(result, cache, output_rows=step_slots)
        # The outputs fill up step by step, so they must not share a buffer with the loop body.
        outputs = [
            self.allocate_buffer(result.width, pool_name=outer_pool_name) for result in results
        ]
        for result, output in zip(results, outputs, strict=True):
            self.record_copy(result, output, output_rows=step_rows)
        record_loop_condition(is_first_step=False)
        self.row_count = workspace.row_count
        self.pool_name = outer_pool_name
        return outputs

    def _get_index_buffer(self, name: str) -> Register:
        return self.workspace.get_row_buffer(name, 1, np.int32)

    def running_mean(
        self, values: FloatBuffer, view: TapeView, name: str, reverse: bool = False
    ) -> FloatBuffer:
        """Record the cumulative mean of `values` along each sequence."""

        def add_row(row: FloatBuffer, previous_sum: FloatBuffer) -> list[FloatBuffer]:
            return [self.combine(previous_sum, row)]

        (sums,) = self.scan(add_row, [values], [values.width], view, name, reverse)
        self.record_call(
            recurrent.divide_by_count,
            cycles_per_row=values.width // 8,
            query_starts=view.query_starts,
            key_counts=view.key_counts,
            reverse=reverse,
            sums=sums,
        )
        return sums

    def cache_encoder_state(self, values: FloatBuffer, view: TapeView, name: str) -> None:
        """Record a write of encoder states [rows, width] to the cache `name`."""
        self.record_copy(values, view.ensure_cache(name, values.width), output_rows=view.new_slots)

    def read_encoder_state(self, view: TapeView, name: str, last: bool = False) -> FloatBuffer:
        """Record a read of the cached encoder state at each row's first or last key."""
        slots = self._get_index_buffer("boundary_slots")
        self.record_call(
            recurrent.find_boundary_slots,
            cycles_per_row=0,
            **view.metadata_arguments,
            use_last_key=last,
            slots=slots,
        )
        return self.record_gather(view.caches[name], slots)

    def attend_additively(
        self, queries: FloatBuffer, view: TapeView, name: str, report_weights: bool
    ) -> FloatBuffer:
        """Record additive attention over the caches `name`.keys and `name`.values, in a scan."""
        workspace = self.workspace
        values = view.caches[f"{name}.values"]
        output = self.allocate_buffer(values.width)
        scratch = workspace.get_buffer(
            "additive_probabilities",
            lambda: allocate_aligned(MAX_PARTS * workspace.key_capacity, np.float32),
        )
        self.record_call(
            recurrent.attend_additively,
            cycles_per_row=10 * queries.width,
            step_rows=self._get_index_buffer("step_rows"),
            queries=queries,
            key_width=queries.width,
            score_vector=self.get_vector(f"{name}.vector"),
            **view.metadata_arguments,
            keys=view.caches[f"{name}.keys"],
            values=values,
            key_capacity=workspace.key_capacity_register,
            attention_weights=view.attention_weights if report_weights else None,
            scratch=scratch,
            output=output,
        )
        return output
