"""Compare training recipes by their validation scores, with one thread per run.

Each line of standard input is a corpus name followed by the flags of one run. A name such as
`tatoeba:4000` selects the first 4,000 pairs.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from common import TULKUR, call_with_timing, get_corpus_paths, print_result, write_lines

from tulkur.utils.lines import read_lines


def run_recipe(line):
    """Train with the corpus and flags in `line`, and report the validation scores."""
    corpus_argument, *flags = line.split()
    corpus_name, _, size_text = corpus_argument.partition(":")
    pair_limit = int(size_text) if size_text else None
    with TemporaryDirectory() as directory:
        output_directory = Path(directory, "run")
        files = [
            write_lines(Path(directory, path.stem), islice(read_lines(path), pair_limit))
            for path in get_corpus_paths(corpus_name, "train")
        ]
        command = [*TULKUR, "train", *files, "--valid", *get_corpus_paths(corpus_name, "valid")]
        command += ["--out", output_directory, "--threads", "1", "--valid-every", "1000000", *flags]
        seconds, result = call_with_timing(subprocess.run, command, capture_output=True, text=True)
        if result.returncode:
            print_result(line.strip(), failed=result.stderr[-1500:])
            return
        config = json.loads((output_directory / "config.json").read_text())
        print_result(line.strip(), **config["metadata"]["validation"], seconds=round(seconds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at-once", type=int, default=1, help="number of concurrent runs")
    with ThreadPoolExecutor(parser.parse_args().at_once) as executor:
        list(executor.map(run_recipe, filter(str.strip, sys.stdin)))
