"""What an earlier run wrote into an output, which tells its translations from a person's."""

from dataclasses import dataclass, field
from typing import NamedTuple


class UnitRecord(NamedTuple):
    """The digests of one message of a resource file."""

    source_digest: str
    """Empty if the translation is out of date for another reason, such as a new glossary."""
    output_digest: str
    """Empty if a person wrote the translation."""


@dataclass
class OutputHistory:
    """The default is an output of unknown origin, which is treated as a person's work."""

    is_edited: bool = True
    """Whether the output has content that Tulkur did not write."""
    previous_units: dict[str, UnitRecord] = field(default_factory=dict)
    units: dict[str, UnitRecord] = field(default_factory=dict)
    """The records of the new output, which the format's `rewrite` sets."""
