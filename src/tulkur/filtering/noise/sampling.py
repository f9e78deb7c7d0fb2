"""The bounded samples on which the filter's models are trained and calibrated."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tulkur.filtering.noise.surface import normalize_text
from tulkur.utils.iterators import Reservoir

TextPair = tuple[str, str]


class CalibrationPair(NamedTuple):
    """A pair that is held out from all training. The field order is stored in specimens.json."""

    source: str
    target: str
    previous_pair: TextPair  # in its corpus
    is_trusted: bool  # it is from the clean corpus

    @property
    def texts(self) -> TextPair:
        return self.source, self.target


class HoldOutLimits(NamedTuple):
    """The maximum number of calibration pairs from one corpus, and their maximum fraction of it."""

    max_count: int
    max_fraction: float


NOISY_HOLD_OUT = HoldOutLimits(2000, 0.25)
CLEAN_HOLD_OUT = HoldOutLimits(1000, 0.1)


def _normalize_pair(pair: Sequence[str]) -> TextPair:
    return normalize_text(pair[0]), normalize_text(pair[1])


def sample_normalized_pairs(pairs: Iterable[Sequence[str]], size: int) -> list[TextPair]:
    """Return a seeded sample of up to `size` pairs, shuffled and normalized for the models."""
    reservoir = Reservoir[TextPair](size, seed=size)
    for pair in pairs:
        reservoir.add((pair[0], pair[1]))
    return list(map(_normalize_pair, reservoir.get_shuffled_items()))


def exclude_calibration_pairs(
    pairs: Iterable[TextPair], calibration_pairs: Iterable[CalibrationPair]
) -> list[TextPair]:
    """Return the `pairs` whose text is not that of a calibration pair."""
    held_out_texts = {pair.texts for pair in calibration_pairs}
    return [pair for pair in pairs if pair not in held_out_texts]


def sample_with_hold_out(
    pairs: Iterable[Sequence[str]], size: int, is_trusted: bool
) -> tuple[list[CalibrationPair], list[TextPair]]:
    """Return calibration pairs, which do not depend on `size`, and up to `size` training pairs."""
    limits = CLEAN_HOLD_OUT if is_trusted else NOISY_HOLD_OUT
    reservoir = Reservoir[tuple[Sequence[str], Sequence[str]]](
        limits.max_count, seed=limits.max_count
    )

    def iter_and_sample_pairs() -> Iterator[Sequence[str]]:
        previous_pair: Sequence[str] = ("", "")
        for pair in pairs:
            reservoir.add((pair, previous_pair))
            yield pair
            previous_pair = pair

    training_pairs = sample_normalized_pairs(iter_and_sample_pairs(), size + limits.max_count)
    calibration_pairs = [
        CalibrationPair(*_normalize_pair(pair), _normalize_pair(previous_pair), is_trusted)
        for pair, previous_pair in reservoir.get_shuffled_items()[
            : int(limits.max_fraction * reservoir.seen_count)
        ]
    ]
    return calibration_pairs, exclude_calibration_pairs(training_pairs, calibration_pairs)[:size]
