"""Recording of kernel calls on a tape, with allocation of their output buffers."""

from typing import Any

import numpy as np

from tulkur.ops.cpu import elementwise, packed_attention, recurrent
from tulkur.ops.cpu.attention import count_scratch_floats
from tulkur.ops.cpu.quantize import PackedWeights, round_up_to_block
from tulkur.ops.cpu.tape import MAX_PARTS, Kernel, Register, Tape
from tulkur.ops.cpu.workspace import FloatBuffer, QuantizedBuffer, Workspace
from tulkur.ops.interface import Attention
from tulkur.utils.simd import LANES, allocate_aligned


class KernelRecorder:
    """Builds one tape over a workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.tape = Tape(workspace.registers)
        # A scan replaces these two while it traces its loop body.
        self.row_count = workspace.row_count
        self.pool_name = "activations"

    def allocate_buffer(
        self, width: int, extra_columns: int = 0, pool_name: str = ""
    ) -> FloatBuffer:
        """Lease a float32 buffer [rows, width], from the current pool by default."""
        stride = round_up_to_block(width) + extra_columns
        lease = self.workspace.lease_buffer(pool_name or self.pool_name, stride)
        return FloatBuffer(lease.register, width, stride, lease)

    def record_call(self, kernel: Kernel, cycles_per_row: int, **arguments: Any) -> None:
        """Record a call over the current rows.

        A `FloatBuffer`, or None in its place, also supplies the parameter `<name>_stride`.
        """
        bound_arguments: dict[str, Any] = {"row_count": self.row_count}
        for name, value in arguments.items():
            bound_arguments[name] = value.register if isinstance(value, FloatBuffer) else value
            stride_name = f"{name}_stride"
            if stride_name in kernel.parameter_names and stride_name not in arguments:
                bound_arguments[stride_name] = 0 if value is None else value.stride
        self.tape.record_call(kernel, cycles_per_row, **bound_arguments)

    def record_quantizing_call(
        self,
        kernel: Kernel,
        cycles_per_row: int,
        output_width: int,
        attention: Attention | None = None,
        **arguments: Any,
    ) -> QuantizedBuffer:
        """Record a kernel that builds each row in scratch space and quantizes it.

        The scratch space also holds the intermediate results of `attention`, if provided.
        """
        workspace = self.workspace
        padded_width = round_up_to_block(output_width)

        scratch_key = (
            padded_width,
            attention and (attention.heads, attention.head_width, attention.transient_keys),
        )

        def compute_stride() -> int:
            key_capacity = workspace.key_capacity
            if attention and attention.transient_keys:
                return packed_attention.count_scratch_floats(attention, padded_width, key_capacity)
            extra_size = count_scratch_floats(attention, key_capacity) if attention else 0
            return padded_width + LANES + extra_size

        scratch = workspace.get_buffer(
            ("scratch", scratch_key),
            lambda: allocate_aligned(MAX_PARTS * compute_stride(), np.float32),
        )
        scratch_stride = workspace.get_buffer(("scratch_stride", scratch_key), compute_stride)
        output = QuantizedBuffer(
            values=workspace.lease_buffer("quantized_values", padded_width, np.int8),
            scales=workspace.lease_buffer("quantized_scales", 1),
            smoothing_scales=workspace.registers.allocate(),
        )
        self.record_call(
            kernel,
            cycles_per_row,
            **arguments,
            scratch=scratch,
            scratch_stride=scratch_stride,
            padded_width=padded_width,
            smoothing_scales=output.smoothing_scales,
            output=output.values.register,
            output_scales=output.scales.register,
        )
        return output

    def bind_inputs(self, inputs: QuantizedBuffer, weights: PackedWeights) -> dict[str, Any]:
        """Give `inputs` the smoothing scales of `weights`, and return the arguments for it."""
        self.workspace.registers.set_value(inputs.smoothing_scales, weights.smoothing_scales)
        return {
            "inputs": inputs.values.register,
            "input_scales": inputs.scales.register,
            "in_features": weights.in_features,
        }

    def bind_gemm(self, inputs: QuantizedBuffer, weights: PackedWeights) -> dict[str, Any]:
        """Call `bind_inputs`, and return all arguments of a GEMM but those for its output."""
        return self.bind_inputs(inputs, weights) | {
            "weights": weights.values,
            "weight_scales": weights.scales,
            "compensation": weights.compensation,
            "bias": weights.bias,
        }

    def record_activation(
        self,
        inputs: FloatBuffer,
        coefficients: elementwise.ActivationCoefficients,
        is_gated: bool = False,
    ) -> QuantizedBuffer:
        """Record an activation and the quantization of its result."""
        width = inputs.width // 2 if is_gated else inputs.width
        return self.record_quantizing_call(
            elementwise.apply_activation,
            cycles_per_row=width,
            output_width=width,
            inputs=inputs,
            linear_bits=coefficients.linear,
            cubic_bits=coefficients.cubic,
            gated_width=width if is_gated else 0,
        )

    def record_multiply_add(
        self, mode: int, a: FloatBuffer | None, b: FloatBuffer | None, c: FloatBuffer | None
    ) -> FloatBuffer:
        """Record activation(a + b * c), or a + b * (c - a) for LERP, and return its new buffer.

        None stands for 0 in `a` and `b`, and for 1 in `c`.
        """
        width = next(term.width for term in (a, b, c) if term)
        output = self.allocate_buffer(width)
        self.record_call(
            recurrent.multiply_add, width // 4, mode=mode, a=a, b=b, c=c, width=width, output=output
        )
        return output

    def record_copy(
        self,
        source: FloatBuffer | None,
        output: FloatBuffer,
        *,
        source_rows: Register | None = None,
        output_rows: Register | None = None,
        padded_width: int = 0,
    ) -> None:
        """Record `output[output_rows] = source[source_rows]`. A `source` of None writes zeros.

        Zeros follow the copied columns up to `padded_width`, by default the next whole block.
        """
        width = source.width if source else output.width
        self.record_call(
            recurrent.copy_rows,
            cycles_per_row=width // 8,
            source=source,
            source_rows=source_rows,
            width=width,
            output=output,
            output_rows=output_rows,
            padded_width=padded_width or round_up_to_block(width),
        )

    def record_gather(self, source: FloatBuffer, source_rows: Register) -> FloatBuffer:
        """Record a copy of `source[source_rows]` into a new buffer."""
        output = self.allocate_buffer(source.width)
        self.record_copy(source, output, source_rows=source_rows)
        return output
