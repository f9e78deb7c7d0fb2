"""Each kernel that the interpreter runs also passes Triton's compiler, which is stricter."""

import json
import os
import subprocess
import sys

import pytest
import torch
from factories import make_random_model, make_random_sources

from tulkur.search.settings import SearchSettings
from tulkur.translation.engine import InferenceEngine
from tulkur.translation.settings import ModelSettings

interpreter = pytest.importorskip("triton.runtime.interpreter", reason="needs Triton")
from step_runners import ON_GPU, create_examples, create_step_runners  # noqa: E402

COMPILE_SCRIPT = """
import importlib, json, sys, triton
from triton.backends.compiler import GPUTarget

for module, name, signature, constants in json.load(sys.stdin).values():
    kernel = getattr(importlib.import_module(module), name)
    source = triton.compiler.ASTSource(kernel, signature, constants)
    if triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]:
        print(name)
"""


@pytest.mark.skipif(ON_GPU, reason="on a GPU, the other tests compile the kernels")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_kernels_compile_for_a_gpu(kernel_device, tmp_path, monkeypatch):
    from triton.language import constexpr
    from triton.runtime.jit import mangle_type

    launches = {}
    run_kernel = interpreter.InterpretedFunction.run

    def record_launch(kernel, *arguments, **options):
        function = kernel.fn
        signature = {}
        constants = {}
        for name, value in zip(kernel.arg_names, arguments, strict=True):
            if value is None or function.__annotations__[name] is constexpr:
                signature[name] = "constexpr"
                constants[name] = value
            else:
                signature[name] = mangle_type(value)
        launch = [function.__module__, function.__name__, signature, constants]
        launches[repr(launch)] = launch
        run_kernel(kernel, *arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", record_launch)
    model = make_random_model("t5", layers=1, heads=1)
    engine = InferenceEngine([model], ModelSettings(device=kernel_device, precision="float16"))
    engine.search(make_random_sources(model, 1, longest=3), SearchSettings(max_length=1))
    runner, _ = create_step_runners(model, torch.float16, dropout=0.1, r_drop=1, optimizer="muon")
    runner.compute_gradients(runner.prepare_batch(create_examples(model, 0)[:1], 1), 1.0)
    runner.state["steps"] += 1
    runner.optimizer.update(runner.parameters.chunks, runner.gradients[0], 1.0, 0.1, 1)
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE_SCRIPT]
    names = subprocess.check_output(command, input=json.dumps(launches), env=environment, text=True)
    assert len(set(names.split())) == 11
