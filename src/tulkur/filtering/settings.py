"""The options that `filter` and `prune` share."""

from tulkur.settings import OverwriteSettings

RUNTIME_OPTIONS = {"threads", "ray", "overwrite"}
"""Options that change no score."""


class JobSettings(OverwriteSettings):
    """Where a `SelectionJob` runs, and whether it replaces an earlier run."""

    HELP_GROUP = "Hardware"

    ray: str | None = None
    """Address of a Ray cluster to score the pairs on, such as auto or 10.0.0.1:6379."""
