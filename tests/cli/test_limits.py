"""An input that exceeds a stated limit gets an error message, within memory and CPU limits."""

import gzip
import os
import resource

import pytest

NESTED_ENTITIES = "".join(f"<!ENTITY e{n} '{f'&e{n - 1};' * 10}'>" for n in range(1, 10))
ENTITIES = f"<!DOCTYPE x [<!ENTITY e0 'ha'>{NESTED_ENTITIES}]>"
ALIASES = "".join(f"k{n}: &k{n} [{f'*k{n - 1}, ' * 9}]\n" for n in range(1, 12))
CASES = {  # filename: (content factory, command, expected part of the message)
    "endless.tsv.gz": (lambda: gzip.compress(b"a" * 10**7, 1) * 300, "align", "longer than"),
    "field.csv": (lambda: f'a,"{"b" * 200_000}"\n', "align", "field"),
    "deep.tmx": (lambda: "<tmx><body><tu><tuv><seg>" + "<hi>" * 10**6, "align", "100"),
    "entities.tmx": (lambda: f"{ENTITIES}<tmx><body>&e9;</body></tmx>", "align", "XML"),
    "deep.jsonl": (lambda: "[" * 10**6, "align", "line 1"),
    "huge.md.gz": (lambda: gzip.compress(b"a " * 10**6, 1) * 1500, "translate", "over 100 MB"),
    "deep.xlf": (lambda: "<xliff>" + "<g>" * 10**6, "translate", "100"),
    "entities.xlf": (lambda: f"{ENTITIES}<xliff>&e9;</xliff>", "translate", "entit"),
    "keys.toml": (lambda: "a." * 10**5 + "a = 1", "build", "4,000 characters"),
    "deep.toml": (lambda: "a = " + "[" * 3000, "build", "not valid TOML"),
    "deep.yml": (lambda: "a: " + "[" * 3000, "train", "deep.yml"),
    "aliases.yml": (lambda: f"k0: &k0 [a]\n{ALIASES}type: *k11\n", "train", "list of values"),
    "number.links": (lambda: "0-" + "1" * 5000, "evaluate", "not a link"),
}


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # the kernels may have to compile first


@pytest.mark.parametrize("name", CASES)
def test_input_beyond_a_limit_is_rejected(name, toy_run, tmp_path, tulkur_command):
    make_content, command, message = CASES[name]
    content = make_content()
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    arguments = {
        "translate": ["-m", toy_run, "--threads", 1, "-i", path],
        "train": [path, path, "--out", tmp_path / "out", "--config", path],
        "evaluate": ["aer", path, "--ref", path],
    }.get(command, [path])
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread would reserve memory
    result = tulkur_command(command, *arguments, preexec_fn=set_resource_limits, env=environment)
    assert result.returncode == 2 and message in result.stderr, result.stderr[-500:]
