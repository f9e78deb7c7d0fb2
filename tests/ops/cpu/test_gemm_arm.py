"""The ARM inner loops and feature detection, on any host. See also scripts/check_arm.py."""

import ctypes
import platform
import re
from collections import Counter

import numpy as np
import pytest
from llvmlite import binding as llvm
from llvmlite import ir

from tulkur.ops.cpu import cpu_features, gemm, gemm_arm, quantize, shortlist
from tulkur.ops.cpu.cpu_features import NEON, NEON_DOTPROD, NEON_I8MM
from tulkur.utils import arm_features, simd
from tulkur.utils.simd import I8, I32, I64, emit_load, emit_shuffle, emit_store

ARM_ISAS = [pytest.param(isa, id=isa.name) for isa in gemm_arm.SUM_EMITTERS]
LINUX_TRIPLE = "aarch64-unknown-linux-gnu"
MACOS_TRIPLE = "arm64-apple-darwin"
INTRINSIC_PREFIX = "llvm.aarch64.neon."
# The body of a loop that consists of one basic block.
LOOP_PATTERN = re.compile(r"^(\.?LBB\w+):\n((?:\t.*\n)*?\t(?:b\.\w+\t|cbn?z\t\w+, )\1\n)", re.M)
LOAD_OPCODES = {"ldr", "ldp", "ldur"}
SCALAR_OPCODES = {"add", "sub", "subs", "cmp", "lsl", "b", "cbz", "cbnz"}


def create_function():
    """Return a builder for `void run(inputs, in_features, weights, output)`."""
    pointer = I8.as_pointer()
    function_type = ir.FunctionType(ir.VoidType(), [pointer, I64, pointer, pointer])
    return ir.IRBuilder(ir.Function(ir.Module(), function_type, "run").append_basic_block())


def build_tile_module(isa, row_count):
    """Return a module whose function writes a tile's int32 sums [row_count, panel_width]."""
    builder = create_function()
    inputs, in_features, panel, output = builder.function.args
    rows = [builder.gep(inputs, [builder.mul(in_features, I64(row))]) for row in range(row_count)]
    panel_width = isa.lanes * isa.tile_registers
    tile = gemm_arm.ArmTile(rows, in_features, panel, panel_width, lambda step: None)
    row_sums = gemm_arm.SUM_EMITTERS[isa](builder, tile)
    for index, register in enumerate(register for sums in row_sums for register in sums):
        emit_store(builder, output, I64(gemm_arm.REGISTER_BYTES * index), register)
    builder.ret_void()
    return builder.module


def cross_compile(module, triple, cpu_name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu_name, opt=3)
    module.triple = triple
    module.data_layout = str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


def define_portably(function):
    """Give a NEON intrinsic a portable body, which follows the Arm architecture manual."""
    builder = ir.IRBuilder(function.append_basic_block())
    result_type = function.return_value.type

    def emit_widened(vector):
        return builder.sext(vector, ir.VectorType(result_type.element, vector.type.count))

    def emit_pair_sums(first, second):
        lanes = range(2 * result_type.count)
        even = emit_shuffle(builder, first, second, lanes[0::2])
        return builder.add(even, emit_shuffle(builder, first, second, lanes[1::2]))

    def emit_dot_products(first_starts, second_starts, length):
        sums = function.args[0]
        first, second = map(emit_widened, function.args[1:])
        for offset in range(length):
            a = emit_shuffle(builder, first, first, [start + offset for start in first_starts])
            b = emit_shuffle(builder, second, second, [start + offset for start in second_starts])
            sums = builder.add(sums, builder.mul(a, b))
        return sums

    match function.name.removeprefix(INTRINSIC_PREFIX).partition(".")[0]:
        case "sdot":
            builder.ret(emit_dot_products([0, 4, 8, 12], [0, 4, 8, 12], length=4))
        case "smmla":
            builder.ret(emit_dot_products([0, 0, 8, 8], [0, 8, 0, 8], length=8))
        case "smull":
            builder.ret(builder.mul(*map(emit_widened, function.args)))
        case "saddlp":
            widened = emit_widened(function.args[0])
            builder.ret(emit_pair_sums(widened, widened))
        case "addp":
            builder.ret(emit_pair_sums(*function.args))


def run_on_host(module, inputs, weights, output):
    """Call the module's function, with portable definitions instead of the NEON intrinsics."""
    for function in module.functions:
        function.attributes.clear()
        if function.name.startswith(INTRINSIC_PREFIX):
            define_portably(function)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module.triple = llvm.get_process_triple()
    parsed = llvm.parse_assembly(str(module).replace(INTRINSIC_PREFIX, "portable."))
    machine = llvm.Target.from_triple(module.triple).create_target_machine(opt=1, jit=True)
    with llvm.create_mcjit_compiler(parsed, machine) as engine:
        engine.finalize_object()
        pointer = ctypes.c_void_p
        prototype = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64, pointer, pointer)
        run = prototype(engine.get_function_address("run"))
        run(inputs.ctypes.data, inputs.shape[-1], weights.ctypes.data, output.ctypes.data)


def make_operands(row_count, column_count, in_features):
    """Return random int8 inputs and weights, whose first rows give the extreme sums."""
    generator = np.random.default_rng(row_count)
    inputs = generator.integers(-127, 128, (row_count, in_features), np.int8)
    weights = generator.integers(-127, 128, (column_count, in_features), np.int8)
    inputs[0] = 127
    weights[0] = 127
    weights[1] = -127
    return inputs, weights


@pytest.mark.parametrize("isa", ARM_ISAS)
def test_tile_sums_equal_numpy_for_every_row_count(isa):
    panel_width = isa.lanes * isa.tile_registers
    for row_count in range(1, isa.tile_rows + 1):
        inputs, weights = make_operands(row_count + 1, panel_width, in_features=192)
        panel = weights.reshape(panel_width, -1, isa.word_size).transpose(1, 0, 2).copy()
        output = np.zeros((row_count + 1, panel_width), np.int32)
        run_on_host(build_tile_module(isa, row_count), inputs, panel, output)
        expected = inputs.astype(int) @ weights.astype(int).T
        expected[row_count] = 0  # the row after the tile
        np.testing.assert_array_equal(output, expected)


def test_word_size_changes_only_the_order_of_packed_weights(monkeypatch):
    weight = np.random.default_rng(0).standard_normal((128, 192), np.float32)
    rows_by_word_size = {}
    tables_by_word_size = {}
    for word_size in (4, 8):
        monkeypatch.setattr(quantize, "PACKED_WORD", np.dtype(f"i{word_size}"))
        packed = quantize.pack_weights(weight, None)
        panels = packed.values.reshape(-1, 192 // word_size, gemm.PANEL_WIDTH, word_size)
        rows_by_word_size[word_size] = panels.transpose(0, 2, 1, 3).reshape(weight.shape)
        tables_by_word_size[word_size] = shortlist.build_token_table(packed)
    assert rows_by_word_size[4].any()
    np.testing.assert_array_equal(rows_by_word_size[8], rows_by_word_size[4])
    np.testing.assert_array_equal(tables_by_word_size[8], tables_by_word_size[4])


@pytest.mark.parametrize("emit_dot", [gemm_arm.emit_sdot, gemm_arm.emit_smull_dot])
def test_register_dot_product_equals_numpy(emit_dot):
    inputs, weights = make_operands(4, 4, in_features=4)
    inputs[1] = 127
    output = np.arange(4, dtype=np.int32)
    expected = output + (inputs.astype(int) * weights).sum(axis=1)
    builder = create_function()
    input_pointer, _, weight_pointer, output_pointer = builder.function.args
    operands = [
        emit_load(builder, pointer, I64(0), ir.VectorType(I32, 4))
        for pointer in (output_pointer, input_pointer, weight_pointer)
    ]
    emit_store(builder, output_pointer, I64(0), emit_dot(builder, *operands))
    builder.ret_void()
    run_on_host(builder.module, inputs, weights, output)
    np.testing.assert_array_equal(output, expected)


@pytest.mark.parametrize(
    ("isa", "triple", "cpu_name"),
    [
        (NEON_I8MM, LINUX_TRIPLE, "neoverse-v1"),
        (NEON_I8MM, LINUX_TRIPLE, "neoverse-v2"),
        (NEON_I8MM, LINUX_TRIPLE, "generic"),
        (NEON_DOTPROD, LINUX_TRIPLE, "neoverse-n1"),
        (NEON_DOTPROD, LINUX_TRIPLE, "cortex-a76"),
        (NEON_DOTPROD, LINUX_TRIPLE, "generic"),
        (NEON_DOTPROD, MACOS_TRIPLE, "apple-m1"),
        (NEON, LINUX_TRIPLE, "cortex-a72"),
        (NEON, LINUX_TRIPLE, "generic"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_inner_loop_has_no_spills_or_surplus_shuffles(isa, triple, cpu_name, monkeypatch):
    features, expected_counts = {
        NEON_I8MM: ("+dotprod,+i8mm", {"smmla": 24, "mov": 3}),  # a `mov` joins two input rows
        NEON_DOTPROD: ("+dotprod", {"sdot": 64}),
        NEON: ("+neon", {"smull": 12, "smlal": 12, "sadalp": 12}),
    }[isa]
    monkeypatch.setattr(cpu_features, "TARGET_FEATURES", features)
    assembly = cross_compile(build_tile_module(isa, isa.tile_rows), triple, cpu_name)
    ((_, loop),) = LOOP_PATTERN.findall(assembly)
    opcodes = re.findall(r"^\t(\w+)", loop, re.M)
    assert (
        Counter(op for op in opcodes if op not in LOAD_OPCODES | SCALAR_OPCODES) == expected_counts
    )
    assert "[sp" not in loop


@pytest.mark.parametrize("triple", [LINUX_TRIPLE, MACOS_TRIPLE])
def test_vector_maximum_is_one_instruction_for_each_register(triple):
    builder = create_function()
    builder.module.triple = triple
    first, _, second, output = builder.function.args
    vectors = [emit_load(builder, pointer, I64(0), simd.F32_VECTOR) for pointer in (first, second)]
    emit_store(builder, output, I64(0), simd.emit_maximum(builder, *vectors))
    builder.ret_void()
    assembly = cross_compile(builder.module, triple, "generic")
    assert re.findall(r"^\t(f\w+)", assembly, re.M) == ["fmaxnm"] * 4


def simulate_host(monkeypatch, system, machine, hwcap=0, hwcap2=0, llvm_features=()):
    auxiliary_vector = {arm_features.AT_HWCAP: hwcap, arm_features.AT_HWCAP2: hwcap2}
    feature_map = llvm.FeatureMap(llvm_features)
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(arm_features, "read_auxiliary_value", auxiliary_vector.get)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: feature_map)
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)


def detect_isa():
    features = cpu_features.parse_features(cpu_features.detect_target_features())
    return cpu_features.select_isa(features)


@pytest.mark.parametrize(
    ("system", "machine", "hwcap", "hwcap2", "expected"),
    [
        # The values that QEMU reports for cortex-a72, neoverse-n1 and max.
        ("Linux", "aarch64", 0x8FB, 0, NEON),
        ("Linux", "aarch64", 0x119FFB, 0, NEON_DOTPROD),
        ("Linux", "aarch64", 0xECFFFFFB, 0x7F877FFF, NEON_I8MM),
        ("Darwin", "arm64", 0, 0, NEON_DOTPROD),
        ("Windows", "ARM64", 0, 0, NEON),
        ("Linux", "x86_64", 0xFFFFFFFF, 0xFFFFFFFF, None),  # the same bits mean other things
    ],
)
def test_instruction_set_is_detected(system, machine, hwcap, hwcap2, expected, monkeypatch):
    simulate_host(monkeypatch, system, machine, hwcap, hwcap2)
    assert detect_isa() is expected


def test_extensions_that_linux_disables_stay_disabled(monkeypatch):
    simulate_host(monkeypatch, "Linux", "aarch64", 0x119FFB, llvm_features={"sve": False})
    assert cpu_features.detect_target_features() == "+dotprod,+neon,-sve"


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("NUMBA_CPU_FEATURES", "+neon,+dotprod", NEON_DOTPROD),
        ("NUMBA_CPU_FEATURES", "", cpu_features.PORTABLE),
        ("NUMBA_CPU_NAME", "generic", cpu_features.PORTABLE),
    ],
)
def test_numba_variables_override_detection(variable, value, expected, monkeypatch):
    simulate_host(monkeypatch, "Linux", "aarch64", 0xECFFFFFB, 0x7F877FFF)
    monkeypatch.setenv(variable, value)
    assert detect_isa() is expected
