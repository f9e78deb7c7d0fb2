"""COMET (Rei et al. 2020), computed by the `comet-score` command of the `unbabel-comet` package.

That package requires older versions of NumPy and protobuf than Tulkur, so it runs in a process and
an environment of its own.
"""

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tulkur.errors import TulkurError

COMMAND = "comet-score"
INSTALL_COMMAND = "pip install unbabel-comet 'setuptools<81'"


def compute_comet_scores(
    model: str, sources: Sequence[str], hypotheses: Sequence[str], references: Sequence[str]
) -> np.ndarray:
    """Return each hypothesis's score [sentences]. COMET downloads a `model` that is a hub name.

    Raises:
        TulkurError: If the command is not installed, or fails.
    """
    executable = shutil.which(COMMAND)
    if not executable:
        raise TulkurError(
            f"comet needs the command {COMMAND} on the PATH. In a separate Python 3.11 "
            f"environment, run: {INSTALL_COMMAND}"
        )
    texts = {"sources": sources, "translations": hypotheses, "references": references}
    with TemporaryDirectory() as directory:
        output_path = Path(directory, "scores.json")
        command = [executable, f"--model={model}", f"--to_json={output_path}"]
        command += ["--quiet", "--only_system"]
        for name, lines in texts.items():
            path = Path(directory, name)
            # COMET also ends a line at a carriage return.
            path.write_text("".join(f"{' '.join(line.split())}\n" for line in lines), "utf-8")
            command += [f"--{name}", str(path)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            reason = result.stderr.strip().rpartition("\n")[2]
            raise TulkurError(f"{COMMAND} failed with --comet-model {model}: {reason}")
        (records,) = json.loads(output_path.read_bytes()).values()
    return np.array([record["COMET"] for record in records])
