"""Check the ARM int8 kernels under QEMU, with aarch64 builds of Python and Numba.

On Debian for x86-64, install `qemu-user`, `libc6-arm64-cross` and micromamba. Then run:

    python scripts/check_arm.py --work DIRECTORY --model MODEL --input SOURCE_TEXT

For each emulated processor, the script checks that the expected instruction set is detected, that
int8 is the default, that the GEMM is exact, and that translations and scores equal those of the
portable kernels on the host. Each takes several minutes, mostly to compile. Emulation shows nothing
about speed, or about ARM's weaker memory ordering.
"""

import argparse
import hashlib
import json
import os
import runpy
import shlex
import subprocess
import sys
import tomllib
from itertools import islice
from pathlib import Path
from typing import Any

from xopen import xopen

REPOSITORY = Path(__file__).resolve().parents[1]
SYSROOT = "/usr/aarch64-linux-gnu"  # from libc6-arm64-cross
GLIBC_MINOR_VERSION = 34  # the newest that packages may require
QEMU_CPUS_BY_ISA = {
    "NEON": "cortex-a72",  # Raspberry Pi 4
    "NEON dotprod": "neoverse-n1",  # Graviton 2
    "NEON i8mm": "max,pauth=off,sve=off",  # these two extensions are slow to emulate
}
# The portable GEMM on x86, with fused multiply-adds so that floats round as on ARM.
PORTABLE_ENVIRONMENT = {"NUMBA_CPU_NAME": "ivybridge", "NUMBA_CPU_FEATURES": "+avx,+f16c,+fma"}
# This script reads its arguments from standard input.
DECODING_SCRIPT = """
import json
import sys

from tulkur import Translator

model, lines, shortlist, precision = json.load(sys.stdin)
translator = Translator(model, device="cpu", precision=precision, threads=2)
shortlist_translator = Translator(
    model, device="cpu", precision=precision, shortlist=shortlist, shortlist_first=1000
)
results = {
    "precision": translator.precision,
    "beam search": list(translator.stream(lines, beam=4, n_best=2)),
    "greedy search": translator.translate(lines, beam=1),
    "one sentence": list(translator.stream(lines[:1], beam=4)),
    "shortlist": list(shortlist_translator.stream(lines, beam=4)),
}
results["scores"] = translator.score(zip(lines, results["greedy search"]))
print(json.dumps(results))
"""


def install_python(work_directory: Path) -> Path:
    """Install an aarch64 Python and the dependencies. Return a launcher that emulates it.

    An installation is reused until the dependencies change.
    """
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    requirements = [name for name in project["dependencies"] if not name.startswith("torch")]
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    digest = hashlib.sha256(repr((version, requirements)).encode()).hexdigest()[:8]
    prefix = work_directory / f"environment-{digest}"
    launcher = prefix / "emulated-python"
    if launcher.exists():
        return launcher
    command = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(prefix)]
    command += ["--platform", "linux-aarch64", "--channel", "conda-forge"]
    subprocess.run(
        [*command, f"python={version}", "libstdcxx"],
        env=os.environ | {"CONDA_OVERRIDE_GLIBC": f"2.{GLIBC_MINOR_VERSION}"},
        check=True,
    )
    library_directory = prefix / "lib" / f"python{version}"
    # Bytecode is portable, and compiling it natively is much faster.
    subprocess.run([sys.executable, "-m", "compileall", "-qq", library_directory], check=True)

    command = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    command += ["--target", str(library_directory / "site-packages")]
    command += ["--platform=manylinux2014_aarch64"]
    command += [
        f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, GLIBC_MINOR_VERSION + 1)
    ]
    subprocess.run([*command, *requirements], check=True)

    interpreter = shlex.quote(str(prefix / "bin" / f"python{version}"))
    launcher.write_text(f'#!/bin/sh\nexec qemu-aarch64 -L {SYSROOT} {interpreter} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def run_script(python: Path, variables: dict[str, str], script: str, arguments: Any = None) -> str:
    """Run the source `script` with extra environment `variables`, and return its output."""
    environment = os.environ | variables | {"PYTHONPATH": str(REPOSITORY / "src")}
    command = [str(python), "-c", script]
    return subprocess.check_output(command, input=json.dumps(arguments), env=environment, text=True)


def main() -> None:
    """Run the checks, and exit with status 1 if one fails."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--work", type=Path, required=True, help="for the aarch64 installation")
    parser.add_argument("--model", required=True, help="a small translation model")
    parser.add_argument("--input", type=Path, required=True, help="source text for the model")
    parser.add_argument("--lines", type=int, default=5, help="number of lines to translate")
    parser.add_argument("--isa", action="append", choices=QEMU_CPUS_BY_ISA, help="default: all")
    arguments = parser.parse_args()
    work_directory = arguments.work.resolve()
    work_directory.mkdir(parents=True, exist_ok=True)
    launcher = install_python(work_directory)
    with xopen(arguments.input, encoding="utf-8") as file:
        lines = [line.strip() for line in islice(file, arguments.lines)]
    shortlist_path = work_directory / "shortlist.txt"
    shortlist_path.write_text("</s> </s> 1.0\n")
    gemm_script = runpy.run_path(str(REPOSITORY / "tests/ops/cpu/test_gemm.py"))["GEMM_SCRIPT"]
    decoding_arguments = [arguments.model, lines, str(shortlist_path)]
    # All processors share the caches, which checks that their keys differ.
    cache_variables = {
        "NUMBA_CACHE_DIR": str(work_directory / "kernels"),
        "TULKUR_CACHE_DIR": str(work_directory / "cache"),
    }

    def decode(python: Path, variables: dict[str, str], precision: str) -> dict[str, Any]:
        output = run_script(python, variables, DECODING_SCRIPT, [*decoding_arguments, precision])
        return json.loads(output)

    expected = decode(Path(sys.executable), cache_variables | PORTABLE_ENVIRONMENT, "int8")
    print(*expected["greedy search"], sep="\n", flush=True)
    failures = []
    for isa_name in arguments.isa or QEMU_CPUS_BY_ISA:
        variables = cache_variables | {"QEMU_CPU": QEMU_CPUS_BY_ISA[isa_name]}
        results = decode(launcher, variables, "auto")
        results["GEMM"] = run_script(launcher, variables, gemm_script).strip()
        expected["GEMM"] = f"{isa_name} True"
        isa_failures = [
            f"{isa_name}, {name}: expected {expected[name]}, got {actual}"
            for name, actual in results.items()
            if actual != expected[name]
        ]
        print(f"{isa_name}: {'FAILED' if isa_failures else 'passed'}", flush=True)
        failures += isa_failures
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
