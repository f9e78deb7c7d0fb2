"""Comparing the content of output directories."""

import re


def read_results(directory):
    """Return the content of all files except temporary ones, markers and the pending run."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {
        path.as_posix(): content
        for path in paths
        if not any(re.match(r"\.|pending$|transaction\.", part) for part in path.parts)
        and (content := (directory / path).read_bytes())
    }
