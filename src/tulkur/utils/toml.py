"""Reads settings files. In TOML files, the keys are option names."""

import tomllib
from pathlib import Path
from typing import Any

from tulkur.errors import TulkurError

# The parsers for TOML and YAML are slow, and quadratic in a key's depth.
MAX_LINE_LENGTH = 4_000
MAX_LINES = 1_000


def read_settings_text(path: Path) -> str:
    """Return the text of `path`, or raise `TulkurError` if it exceeds the size limits."""
    from tulkur.utils.lines import read_lines

    lines = []
    for line_number, line in enumerate(read_lines(path), 1):
        if line_number > MAX_LINES or len(line) > MAX_LINE_LENGTH:
            raise TulkurError(
                f"{path}, line {line_number}: a settings file may have {MAX_LINES:,} lines of "
                f"{MAX_LINE_LENGTH:,} characters. A long list can span several lines."
            )
        lines.append(line)
    return "\n".join(lines)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, with its top-level keys normalized to keyword names."""
    try:
        return normalize_option_names(tomllib.loads(read_settings_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TulkurError(f"{path} is not valid TOML: {error}") from None


def normalize_option_names(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with keys such as `Batch-Tokens` converted to `batch_tokens`."""
    return {name.lower().replace("-", "_"): value for name, value in table.items()}
