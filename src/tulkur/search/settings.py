"""The options of search."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from tulkur.settings import Finite, PositiveFinite, SeedSettings

MAX_TARGET_TOKENS = 4096


class SearchSettings(SeedSettings):
    """Options of beam search and sampling."""

    beam: Annotated[int, Field(ge=1, le=1000)] = 4
    """Beam size: the number of hypotheses kept per sentence. 1 is greedy search, which is the
    default for a distilled student."""
    n_best: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Number of translations to return per line. The beam size is raised to at least this
    number, and lines are not split into sentences."""
    beam_pruning: bool = True
    """In int8, drop a hypothesis once the best one is more than 2 * beam times as probable. N-best
    lists are never pruned."""
    normalize: Annotated[float, Field(ge=0, le=10)] = 1.0
    """Length normalization exponent: hypotheses are ranked by score / length ** normalize."""
    word_penalty: Finite = 0.0
    """Amount subtracted from a finished hypothesis's score for each of its tokens."""
    max_length_factor: PositiveFinite = 3.0
    """Maximum translation length, as a multiple of the source length in tokens. The resulting
    limit is at least 16 tokens."""
    max_length: Annotated[int, Field(ge=1, le=MAX_TARGET_TOKENS)] | None = None
    """Maximum translation length in tokens. Overrides --max-length-factor."""
    min_length: NonNegativeInt = 1
    """Minimum number of tokens before the end-of-sentence token."""
    stop_loops: bool = True
    """Stop a translation that repeats a phrase more often than its source does, and keep one copy
    of the phrase."""
    sample: bool = False
    """Sample translations from the model instead of using beam search."""
    temperature: PositiveFinite = 1.0
    """Softmax temperature for --sample. Higher values give more varied translations."""
    top_k: Annotated[int, Field(ge=1, le=1000)] | None = None
    """With --sample, restrict each step to this many of the most probable tokens."""
    draft: bool = False
    """Use speculative decoding in greedy search, with the source sentence as the draft."""
    batch_size: PositiveInt | None = None
    """Number of sentences that each worker decodes at a time. The default depends on the device
    and the beam size."""

    @property
    def beam_size(self) -> int:
        """The effective beam size, given `sample` and `n_best`."""
        return 1 if self.sample else max(self.beam, self.n_best or 1)

    @property
    def is_speculative(self) -> bool:
        """Whether `draft` is set and applies, which it does only to greedy search."""
        return self.draft and self.beam_size == 1 and not self.sample
