"""What the translation of a directory returns."""

from dataclasses import dataclass, field

from tulkur.formats.inline_markup import DocumentStatistics


@dataclass
class DirectoryResult:
    """The outcome for each input, by its path relative to the input directory."""

    translated: dict[str, str] = field(default_factory=dict)
    """The inputs that were translated, with their outputs relative to the output directory."""
    unchanged: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """Inputs whose output may be out of date, but is a person's work and cannot be merged."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Inputs that are not to be translated, with the reason."""
    failed: dict[str, str] = field(default_factory=dict)
    """Inputs that could not be read, parsed or written, with the error message."""
    statistics: DocumentStatistics = field(default_factory=DocumentStatistics)
    """The sums over the translated files."""
    flagged_units: list[tuple[str, str, tuple[str, ...]]] = field(default_factory=list)
    """The input, the source text and the flags of each unit that needs review."""

    def describe(self) -> str:
        """Return the file counts as one line."""
        return (
            f"files: {len(self.translated)} translated, {len(self.unchanged)} unchanged, "
            f"{len(self.kept)} kept, {len(self.skipped)} skipped, {len(self.failed)} failed"
        )
