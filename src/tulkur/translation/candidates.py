"""The records that pass between the stages of the translation pipeline."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tulkur.search.beam import Hypothesis
from tulkur.text.masked_text import MaskedText
from tulkur.text.term_matching import Term
from tulkur.translation.checks import PASSED, CheckResult
from tulkur.translation.engine import EngineCoroutine
from tulkur.translation.results import MemoryMatch
from tulkur.translation.segmentation import Segment, Segmenter
from tulkur.translation.settings import DecodingSettings

if TYPE_CHECKING:
    from tulkur.translation.memory.translation_memory import FuzzyMatch


class Request(NamedTuple):
    """One segment to search for."""

    segment: Segment
    sampling_key: tuple[int, int]  # the index of its line, and its index in that line
    target_prefix: str = ""  # as the user wrote it, with its tags
    fuzzy_matches: tuple[FuzzyMatch, ...] = ()  # that steer the search, the most similar first
    terms: Sequence[Term] = ()  # that the search is constrained to


class Candidate(NamedTuple):
    request: Request
    hypothesis: Hypothesis
    text: str
    """The decoded hypothesis, with placeholders until the pipeline restores them."""
    check: CheckResult = PASSED
    tagged_text: str = ""
    """The text with the tags that a remote model wrote into it."""
    confidence: float = 1.0
    """See `Translation.confidence`. The pipeline sets it after the last check."""
    exact_match: MemoryMatch | None = None
    """The translation memory entry that gave `text`, in place of a search."""

    def add_flag(self, flag: str) -> Candidate:
        """Return a copy that also has `flag`."""
        flags = tuple(dict.fromkeys((*self.check.flags, flag)))
        return self._replace(check=self.check._replace(flags=flags))


type NBestLists = list[list[Candidate]]
"""One list for each segment, with its best candidate first."""
type Search = Callable[[Sequence[Request], DecodingSettings], EngineCoroutine[NBestLists]]
"""The search stage of the pipeline, for a stage that searches again."""


def remask_request(
    request: Request, masked: MaskedText, segmenter: Segmenter, with_placeholders: bool = True
) -> Request:
    """Return `request` for another masking of its source."""
    ids = segmenter.encode_masked(masked, request.segment.prefix, with_placeholders)
    ids = [*ids[:-1][: segmenter.max_tokens - 1], ids[-1]]
    return request._replace(segment=request.segment._replace(ids=ids, masked=masked))


def has_lost_all_placeholders(candidate: Candidate) -> bool:
    """False for a word-level vocabulary, whose model reads a placeholder as an unknown word."""
    masked = candidate.request.segment.masked
    if "placeholders" not in candidate.check.flags or masked.placeholder_style == "pretokenized":
        return False
    return not any(span.role == "word" for span, _, _ in masked.find_placeholders(candidate.text))
