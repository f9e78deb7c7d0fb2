"""Networks that users define: the documented example, and declared weight roles."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from factories import write_sides
from toy_tasks import compute_accuracy, make_translation_pairs

from tulkur import Translator, TulkurError
from tulkur.networks import base
from tulkur.networks.initialization import initialize_weights
from tulkur.ops.interface import Tokens
from tulkur.ops.parameters import ParameterSpec
from tulkur.ops.reference.ops import ReferenceOps
from tulkur.ops.reference.session import move_weights_to_device

EXTENDING_PAGE = Path(__file__).parents[2] / "docs/extending.md"


def test_documented_network_trains_and_translates(tmp_path, tulkur_command, monkeypatch):
    code, script, *_ = re.findall(r"```\w+\n(.*?)```", EXTENDING_PAGE.read_text(), re.S)
    (tmp_path / "glance.py").write_text(code)
    test_pairs = make_translation_pairs(30, 2)
    write_sides(tmp_path, make_translation_pairs(2000, 0))
    write_sides(tmp_path, test_pairs, "test")
    (_, assignment), *commands = map(shlex.split, script.splitlines())
    monkeypatch.setenv(*assignment.split("="))
    for _, *arguments in commands:
        result = tulkur_command(*arguments, "--threads", 1, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert compute_accuracy(result.stdout.splitlines(), test_pairs) > 0.7
    monkeypatch.delenv("TULKUR_PLUGINS")
    with pytest.raises(TulkurError, match="no network of type glance"):
        Translator(tmp_path / "model")


@pytest.fixture
def config(monkeypatch):
    """A config with declared roles and with plain shapes. Its type is registered temporarily."""
    monkeypatch.setattr(base, "_CONFIG_CLASSES", {})

    class RoleConfig(base.NetworkConfig):
        TYPE = "roles"

        def layer_shapes(self):
            return {
                "fc2.weight": ParameterSpec((8, 8), "residual_linear"),
                "ln.weight": ParameterSpec((8,), "norm_weight"),
                "ln.bias": ParameterSpec((8,), "norm_bias"),
                "fc1.weight": (8, 8),
                "fc1.bias": (8,),
                "ffn.down.weight": (8, 8),
                "ffn.norm.weight": (8,),
                "ffn.norm.bias": (8,),
                "attention.vector": (8,),
                "positions": (4, 8),
            }

    return RoleConfig.preset("tiny", 10, width=8, tied="inputs")


def test_plain_shape_gets_the_role_that_its_name_implies(config):
    assert {name: spec.role for name, spec in config.get_parameter_specs().items()} == {
        "embedding": "embedding",
        "output.weight": "embedding",
        "output.bias": "bias",
        "fc2.weight": "residual_linear",
        "ln.weight": "norm_weight",
        "ln.bias": "norm_bias",
        "fc1.weight": "linear",
        "fc1.bias": "bias",
        "ffn.down.weight": "residual_linear",
        "ffn.norm.weight": "norm_weight",
        "ffn.norm.bias": "norm_bias",
        "attention.vector": "vector",
        "positions": "embedding",
    }


def test_declared_role_determines_initialization_dtype_and_overflow_scaling(config):
    weights = initialize_weights(config, seed=0)
    assert (weights["ln.weight"] == 1).all()
    assert not weights["ln.bias"].any()
    weights["fc1.weight"] = weights["fc2.weight"] = np.full((8, 8), 100, np.float32)
    tensors = move_weights_to_device(weights, "cpu", "float16", config.get_parameter_specs())
    assert tensors["ln.weight"].dtype == tensors["ln.bias"].dtype == torch.float32
    ops = ReferenceOps(tensors, Tokens(np.int32([0]), np.int32([0])))
    inputs = torch.full((1, 8), 1000.0)
    assert ops.linear(inputs, "fc1").isinf().all()
    np.testing.assert_allclose(ops.linear(inputs, "fc2"), 800_000, rtol=1e-2)


def test_unknown_role_is_rejected():
    with pytest.raises(ValueError, match="unknown role 'matrix'"):
        ParameterSpec((8, 8), "matrix")
