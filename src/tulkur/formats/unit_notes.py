"""The comments and notes that tell a reviewer why a unit is marked, and where its text is from."""

from collections.abc import Iterable, Sequence

from tulkur.formats.inline_markup import LineTranslation, Unit

REVIEW_NOTE = "Tulkur: needs review:"
MEMORY_NOTE = "Tulkur: memory:"
GENERATED_NOTES = (REVIEW_NOTE, MEMORY_NOTE)
"""The starts of the notes that a new translation replaces."""


def format_notes(units: Sequence[Unit]) -> list[str]:
    """Return the notes for the outcomes of one entry, or of the segments of one XLIFF unit."""
    notes = []
    translations = [translation for unit in units for translation in unit.translations]
    if flags := dict.fromkeys(flag for unit in units for flag in unit.flags):
        note = f"{REVIEW_NOTE} {', '.join(flags)}"
        if "low_confidence" in flags:
            note += f" (confidence {min(line.confidence for line in translations):.2f})"
        notes.append(note)
    if (match_rate := compute_match_rate(translations)) is not None:
        match_type = "exact" if is_from_memory(translations) else "fuzzy"
        notes.append(f"{MEMORY_NOTE} {match_type} match, {match_rate}%")
    return notes


def is_from_memory(translations: Iterable[LineTranslation]) -> bool:
    """Return whether there are translations, and exact matches gave all of them."""
    return {translation.origin for translation in translations} == {"memory"}


def compute_match_rate(translations: Sequence[LineTranslation]) -> int | None:
    """Return the mean match rate in percent, or None if no translation had a match."""
    rates = [translation.match_rate or 0 for translation in translations]
    return sum(rates) // len(rates) if any(rates) else None
