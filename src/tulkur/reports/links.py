"""Draws the word alignment of a sentence pair. Lengths are in pixels."""

import unicodedata
from collections.abc import Container, Sequence

from tulkur.reports import charts

FONT = 'font-family="monospace" font-size="13"'
CHARACTER_WIDTH = 7.8  # in that font
MIN_WORD_GAP = 8
SOURCE_BASELINE = 16
TARGET_BASELINE = 74
HEIGHT = 82
UNLINKED_FILL = 'fill="#c0392b"'


def _measure_word(word: str) -> float:
    """Return the width of `word`. Wide characters take two columns, and combining marks none."""
    column_count = sum(
        2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        for character in word
        if not unicodedata.combining(character)
    )
    return CHARACTER_WIDTH * column_count


def _compute_centers(word_widths: Sequence[float], total_width: float) -> list[float]:
    """Return the x coordinate of each word's center, with equal gaps across `total_width`."""
    gap = (total_width - sum(word_widths)) / max(len(word_widths), 1)
    centers = []
    left = gap / 2
    for width in word_widths:
        centers.append(left + width / 2)
        left += width + gap
    return centers


def _render_words(
    words: Sequence[str], centers: Sequence[float], baseline: float, linked_indices: Container[int]
) -> str:
    elements = []
    for index, (word, center) in enumerate(zip(words, centers, strict=True)):
        fill = "" if index in linked_indices else UNLINKED_FILL
        elements.append(charts.render_text(center, baseline, word, attributes=fill))
    return "".join(elements)


def draw_links(source: Sequence[str], target: Sequence[str], links: Sequence[Sequence[int]]) -> str:
    """Return an `<svg>` element with the `source` words above the `target` words.

    Each link, a (source index, target index) pair, is drawn as a line. Unlinked words are red.
    """
    source_widths = list(map(_measure_word, source))
    target_widths = list(map(_measure_word, target))
    total_width = max(
        sum(widths) + MIN_WORD_GAP * len(widths) for widths in (source_widths, target_widths)
    )
    source_centers = _compute_centers(source_widths, total_width)
    target_centers = _compute_centers(target_widths, total_width)
    lines = "".join(f"M{source_centers[i]:.0f} 22L{target_centers[j]:.0f} 60" for i, j in links)
    elements = [
        _render_words(source, source_centers, SOURCE_BASELINE, {i for i, _ in links}),
        _render_words(target, target_centers, TARGET_BASELINE, {j for _, j in links}),
        f'<path d="{lines}" stroke="{charts.PRIMARY_COLOR}" fill="none"/>',
    ]
    return charts.render_svg(total_width, HEIGHT, "".join(elements), FONT)
