"""Versioned JSON files: each names its format and its version."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tulkur.errors import TulkurError
from tulkur.utils.files import atomic_write

Manifest = dict[str, Any]
Migration = Callable[[Manifest], Manifest]


def read_manifest(
    path: Path, format_name: str, version: int, migrations: Mapping[int, Migration] | None = None
) -> Manifest:
    """Return the fields of `path` other than `format` and `version`, migrated to `version`.

    `migrations[n]` converts the fields of version n to those of version n + 1. A version that only
    added optional fields needs no migration.

    Raises:
        TulkurError: If the file is unreadable, is of another format, or has a newer version.
    """
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise TulkurError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise TulkurError(f"cannot read {path}: invalid JSON ({error})") from None
    stored_format = manifest.pop("format", None) if isinstance(manifest, dict) else None
    if stored_format != format_name:
        raise TulkurError(f"{path} has format {stored_format!r}, expected {format_name!r}")
    stored_version = manifest.pop("version", None)
    if type(stored_version) is not int or stored_version < 1:
        raise TulkurError(f"{path} has version {stored_version!r}, expected 1 to {version}")
    if stored_version > version:
        raise TulkurError(
            f"{path} has version {stored_version} of {format_name}, and this release reads up to "
            f"version {version}; upgrade Tulkur"
        )
    for old_version in range(stored_version, version):
        if migrations and old_version in migrations:
            try:
                manifest = migrations[old_version](manifest)
            except KeyError as error:
                raise TulkurError(f"{path} lacks the key {error}") from None
    return manifest


def write_manifest(
    path: Path, format_name: str, version: int, fields: Manifest, indent: int | None = 2
) -> None:
    """Write `fields` with the format's name and version, replacing `path` atomically."""
    text = json.dumps({"format": format_name, "version": version} | fields, indent=indent)
    with atomic_write(path) as partial_path:
        partial_path.write_text(text, "utf-8")
