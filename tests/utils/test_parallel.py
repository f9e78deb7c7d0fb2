"""Worker processes end with their parent."""

import subprocess
import sys

PARENT_SCRIPT = """
import itertools, os, sys
from tulkur.utils.parallel import Pool

results = Pool(2).map(lambda resources: lambda chunk: os.getpid(), itertools.count())
print(len({next(results), next(results)} - {os.getpid()}), flush=True)
sys.stdin.read()
"""


def test_workers_exit_when_the_parent_is_killed():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], **pipes) as parent:
        worker_count = int(parent.stdout.readline())
        parent.kill()
        # The workers inherit standard output, so it reaches its end only after they have exited.
        remaining_output, _ = parent.communicate(timeout=60)
    assert (worker_count, remaining_output) == (2, b"")
