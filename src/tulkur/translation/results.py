"""What translation returns."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

type Origin = Literal["model", "fuzzy", "memory"]


class MemoryMatch(NamedTuple):
    """An entry of a translation memory that a translation is based on."""

    source: str
    target: str
    match_rate: int
    """The similarity of `source` to the translated text, in percent. 100 is identical, and 99
    differs only in tags, placeholders or numbers."""
    path: str
    """The file that has the entry."""


class Translation(NamedTuple):
    text: str
    score: float
    """What search ranked it by, summed over the line's sentences. Higher is better."""
    log_probabilities: tuple[float, ...]
    """The plain sum: one for each model in an n-best list, else one for all together."""
    truncated: bool
    """Whether a sentence was stopped at its length limit, or in a loop."""
    links: tuple[tuple[int, int], ...] | None = None
    """With `alignment`: source and target words, which spaces part, counted from 0."""
    word_scores: tuple[float, ...] | None = None
    looped: bool = False
    """Whether a sentence began to repeat itself. It then ends after the first copy."""
    flags: tuple[str, ...] = ()
    """Why the translation needs review: keys of `checks.FLAG_DESCRIPTIONS`."""
    confidence: float = 1.0
    """From 0 to 1: below 0.5, the translation is doubtful or has `flags`. It is that of the least
    confident sentence."""
    origin: Origin = "model"
    """memory if exact matches gave all of the text, and fuzzy if matches gave or steered some."""
    match_rate: int | None = None
    """The mean rate of `matches` in percent, weighted by sentence length, where a sentence without
    a match counts as 0. None if `origin` is model."""
    matches: tuple[MemoryMatch, ...] = ()
    """The best translation memory match of the line, or of each sentence that has one."""

    def as_line(self) -> str:
        """The text, and after it the links and the word scores if there are any, as in Marian."""
        if not self.text.strip():
            return self.text
        fields = [self.text]
        if self.links is not None:
            fields.append(" ".join(f"{i}-{j}" for i, j in self.links))
        if self.word_scores is not None:
            fields.append("WordScores= " + " ".join(f"{score:.6g}" for score in self.word_scores))
        return " ||| ".join(fields)

    def as_n_best(self, line: int) -> str:
        """In Marian's format, where lines count from 0."""
        features = " ".join(f"F{i}= {value:.6g}" for i, value in enumerate(self.log_probabilities))
        return f"{line} ||| {self.as_line()} ||| {features} ||| {self.score:.6g}"


def combine_origins(translation: Translation, parts: Sequence[Translation]) -> Translation:
    """Return `translation` with the origin, mean match rate and matches of its `parts`."""
    if not (matches := tuple(match for part in parts for match in part.matches)):
        return translation
    return translation._replace(
        origin="memory" if all(part.origin == "memory" for part in parts) else "fuzzy",
        match_rate=sum(part.match_rate or 0 for part in parts) // len(parts),
        matches=matches,
    )
