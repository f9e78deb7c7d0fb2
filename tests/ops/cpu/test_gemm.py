"""The int8 GEMM gives exact results with every instruction set."""

import os
import platform
import subprocess
import sys

import pytest

from tulkur.ops.cpu import cpu_features

# The instruction set is selected at import, so each one needs a new process.
GEMM_SCRIPT = """
import numpy as np
from tulkur.ops.cpu import elementwise, gemm, quantize, tape
from tulkur.ops.cpu.cpu_features import GEMM_ISA

generator = np.random.default_rng(0)
row_count = 23
in_features = 192
out_features = 128
weight = generator.standard_normal((out_features, in_features), np.float32)
weight[0] = 1  # the rotation turns it into one maximal value for each block
weight[1] = np.arange(in_features) % 2  # two adjacent maximal values, which could saturate
weight[2] = np.arange(in_features) % 64 == 0  # values of equal magnitude, which could overflow
# An input that is parallel to a weight row gives the largest possible sums.
inputs = weight[:row_count] * generator.choice(np.float32([-1, 1]), (row_count, 1))
inputs[:3] = weight[:3]
packed = quantize.pack_weights(weight, None, np.ones(in_features, np.float32))
quantized_inputs = np.zeros((row_count, in_features), np.uint8)
output = np.zeros((row_count, out_features), np.float32)
registers = tape.RegisterFile()
gemm_tape = tape.Tape(registers)
gemm_tape.record_call(
    elementwise.apply_activation,
    cycles_per_row=1,
    row_count=row_count,
    inputs=inputs,
    inputs_stride=in_features,
    linear_bits=elementwise.IDENTITY.linear,
    cubic_bits=0.0,
    gated_width=0,
    scratch=np.zeros(in_features, np.float32),
    scratch_stride=in_features,
    padded_width=in_features,
    smoothing_scales=packed.smoothing_scales,
    output=quantized_inputs,
    output_scales=np.zeros(row_count, np.float32),
)
gemm_tape.record_call(
    gemm.apply_linear,
    cycles_per_row=1,
    row_count=row_count,
    inputs=quantized_inputs,
    input_scales=np.ones(row_count, np.float32),
    in_features=in_features,
    weights=packed.values,
    weight_scales=np.ones(out_features, np.float32),
    compensation=packed.compensation,
    bias=packed.bias,
    out_features=out_features,
    output=output,
    output_stride=out_features,
)
pool = tape.WorkStealingPool(1)
tape.replay_tape(gemm_tape.calls, registers.words, pool.address, pool.get_task_slot(0))
input_levels = (quantized_inputs - np.uint8(GEMM_ISA.zero_point)).view(np.int8)
panels = quantize.view_panels(packed.values, in_features)
weight_levels = panels.transpose(0, 2, 1).copy().view(np.int8).reshape(weight.shape)
expected = input_levels.astype(int) @ weight_levels.astype(int).T
assert input_levels.max() == gemm.MAX_LEVEL
print(GEMM_ISA.name, (output == expected).all())
"""
AVX2_FEATURES = "+avx,+avx2,+fma,+f16c"
AVX512_FEATURES = f"{AVX2_FEATURES},+avx512f,+avx512bw,+avx512vl"
NUMBA_TARGETS = {  # instruction set: (CPU name, CPU features)
    "portable": ("ivybridge", "+avx,+f16c"),
    "AVX2": ("haswell", AVX2_FEATURES),
    "AVX-512": ("skylake-avx512", f"{AVX512_FEATURES},+avx512dq"),
    "AVX-VNNI": ("haswell", f"{AVX2_FEATURES},+avxvnni"),
    "AVX-512 VNNI": ("cascadelake", f"{AVX512_FEATURES},+avx512vnni"),
    "NEON": ("cortex-a72", "+neon"),
    "NEON dotprod": ("neoverse-n1", "+neon,+dotprod"),
    "NEON i8mm": ("generic", "+neon,+dotprod,+i8mm"),
}


def build_environment(isa_name):
    cpu_name, features = NUMBA_TARGETS[isa_name]
    return os.environ | {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features}


@pytest.mark.parametrize("isa_name", NUMBA_TARGETS)
def test_gemm_is_exact_with_every_instruction_set(isa_name):
    environment = build_environment(isa_name)
    required_features = set(environment["NUMBA_CPU_FEATURES"].split(","))
    if not required_features <= set(cpu_features.TARGET_FEATURES.split(",")):
        pytest.skip(f"this processor does not support {isa_name}")
    command = [sys.executable, "-c", GEMM_SCRIPT]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.strip() == f"{isa_name} True"


@pytest.mark.skipif("+avx2" not in cpu_features.TARGET_FEATURES, reason="requires AVX2")
def test_avx_is_not_selected_when_numba_disables_it(monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    monkeypatch.setenv("NUMBA_ENABLE_AVX", "0")
    features = cpu_features.parse_features(cpu_features.detect_target_features())
    assert cpu_features.select_isa(features) is cpu_features.PORTABLE


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="requires x86")
@pytest.mark.parametrize("isa_name", ["AVX-512", "AVX-512 VNNI"])
def test_the_vector_kernels_compile_for_avx512(isa_name):
    """Loading a kernel does not run it, so this needs no such processor."""
    script = """
from tulkur.ops.cpu import attention, gemm, screening
for kernel in (attention.attend, gemm.apply_linear, screening.screen_top_k):
    assert kernel.function.address
print(gemm.GEMM_ISA.name)
"""
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, env=build_environment(isa_name), text=True)
    assert output.strip() == isa_name
