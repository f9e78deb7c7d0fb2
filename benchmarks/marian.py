"""Marian as a baseline.

`pymarian` is large, so install it in a separate environment and set $PYMARIAN to its executable.
"""

import os
import subprocess
import time
from pathlib import Path

PYMARIAN = os.environ.get("PYMARIAN", "pymarian")
SHARED_RECIPE = """--type transformer --dim-emb 128 --transformer-dim-ffn 256 --transformer-heads 4
--enc-depth 4 --dec-depth 4 --tied-embeddings-all --transformer-ffn-activation swish
--dim-vocabs 8000 8000 --transformer-dropout 0.2 --label-smoothing 0.1 --learn-rate 0.003
--lr-warmup 800 --lr-decay-inv-sqrt 800 --optimizer-params 0.9 0.98 1e-9 --clip-norm 0
--cost-type ce-mean-words --mini-batch-words 2048 --maxi-batch 100 --mini-batch 200
--max-length 100 --sync-sgd -w 2000 --exponential-smoothing --disp-freq 100 --seed 1"""
SHORT_RUN = (
    "--transformer-dropout 0 --lr-warmup 400 --lr-decay-inv-sqrt 400 --mini-batch-words 1024"
)
PRE_NORM = "--transformer-preprocess n --transformer-postprocess da --transformer-postprocess-top n"
BASE = """--dim-emb 512 --transformer-dim-ffn 2048 --transformer-heads 8 --enc-depth 6
--dec-depth 6 -w 6000"""


def read_cpu_seconds(process_id):
    """Return the user and system CPU time of a process."""
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = fields[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def merge_flags(flags):
    """Split `flags` into arguments. A flag's last occurrence wins, and `off` removes it."""
    values_by_flag = {}
    for argument in flags.split():
        if argument.startswith("-"):
            values = []
            values_by_flag[argument] = values
        else:
            values.append(argument)
    return [
        argument
        for flag, values in values_by_flag.items()
        if values != ["off"]
        for argument in (flag, *values)
    ]


def train(corpus_paths, directory, threads, overrides="", seconds=None):
    """Train with SHARED_RECIPE and the flags in `overrides`, and return Marian's log.

    `seconds` limits the CPU time per thread, so other load on the machine does not penalize Marian.
    """
    directory.mkdir(parents=True, exist_ok=True)
    vocabulary_path = directory / "vocab.spm"
    log_path = directory / "log"
    command = [PYMARIAN, "train", "-m", directory / "model.npz", "-t", *corpus_paths]
    command += ["-v", vocabulary_path, vocabulary_path, "--cpu-threads", str(threads)]
    command += merge_flags(f"{SHARED_RECIPE} {overrides}")
    with log_path.open("w") as log, subprocess.Popen(command, stderr=log) as process:
        while seconds and process.poll() is None:
            if read_cpu_seconds(process.pid) > seconds * threads:
                process.terminate()  # Marian saves before it exits
                break
            time.sleep(1)
    return log_path.read_text()


def score(directory, corpus_paths, threads=1, flags=""):
    """Return Marian's log-probability for each sentence pair."""
    vocabulary_path = directory / "vocab.spm"
    command = [PYMARIAN, "score", "-m", directory / "model.npz", "-t", *corpus_paths]
    command += ["-v", vocabulary_path, vocabulary_path, "--cpu-threads", str(threads)]
    command += ["--quiet", *flags.split()]
    return list(map(float, subprocess.check_output(command).split()))


def decode(directory, sources, flags, threads=1):
    """Return Marian's translation of each source."""
    candidates = (directory / "vocab.spm", directory / "target.spm")
    vocabulary_path = next(path for path in candidates if path.exists())
    command = [PYMARIAN, "decode", "-m", directory / "model.npz"]
    command += ["-v", vocabulary_path, vocabulary_path, "--cpu-threads", str(threads)]
    command += ["--quiet", "--quiet-translation", *flags.split()]
    text = "".join(f"{line}\n" for line in sources)
    return subprocess.check_output(command, input=text, text=True).splitlines()
