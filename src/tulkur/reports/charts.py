"""SVG primitives, line charts and histograms. All text is escaped here. Lengths are in pixels."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from tulkur.errors import TulkurError
from tulkur.reports.render import render_template
from tulkur.utils.lines import write_text

CHART_WIDTH = 360
CHART_HEIGHT = 220
LEFT_MARGIN = 52
TOP_MARGIN = 28
RIGHT_MARGIN = 16
BOTTOM_MARGIN = 36
MAX_TICK_INTERVALS = 5
MAX_MARKER_COUNT = 30  # a series with more points is drawn as a line only
SERIES_COLORS = ("#1f6fb2", "#d1622b", "#2e8b57", "#8a5fbf", "#b8860b", "#c2477f", "#555555")
PRIMARY_COLOR = SERIES_COLORS[0]
MUTED_COLOR = "#c3c9cf"
GRID_COLOR = "#e2e6ea"
Points = Sequence[tuple[float, float]]


class Drawing(NamedTuple):
    """SVG elements and the size of their canvas, as `render_svg` and `save_chart` take them."""

    width: float
    height: float
    content: str


def render_text(x: float, y: float, text: str, anchor: str = "middle", attributes: str = "") -> str:
    """Return a `<text>` element. `text` is escaped, and `attributes` is inserted as it is."""
    position = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f"<text {position} {attributes}>{escape(text)}</text>"


def render_svg(
    width: float, height: float, content: str, attributes: str = 'font-size="11"'
) -> str:
    """Return an `<svg>` element around the markup `content`."""
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f"<svg {size} {attributes}>{content}</svg>\n"


def save_chart(path: Path, title: str, width: float, height: float, content: str) -> None:
    """Write the SVG elements `content` as an image or as a page, by the suffix of `path`."""
    suffix = path.suffix.lower()
    if suffix not in (".svg", ".html"):
        raise TulkurError(f"cannot write the plot {path}: expected an .svg or .html file")
    attributes = 'xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="11"'
    background = '<rect width="100%" height="100%" fill="#fff"/>'
    svg = render_svg(width, height, background + content, attributes)
    with write_text(path) as file:
        file.write(svg if suffix == ".svg" else render_template("chart.html", title=title, svg=svg))


def get_series_color(series_index: int) -> str:
    """Return the color of a series. Colors repeat when the palette is exhausted."""
    return SERIES_COLORS[series_index % len(SERIES_COLORS)]


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return evenly spaced round numbers that cover the range from `low` to `high`."""
    if high <= low:
        high = low + 1
    magnitude = 10 ** math.floor(math.log10((high - low) / MAX_TICK_INTERVALS))
    steps = (magnitude * factor for factor in (1, 2, 5, 10))
    step = next(step for step in steps if (high - low) / step <= MAX_TICK_INTERVALS)
    first_index = math.floor(low / step)
    last_index = math.ceil(high / step - 1e-9)
    return [step * index for index in range(first_index, last_index + 1)]


class _Axes:
    """Linear axes that cover the given values."""

    def __init__(self, x_values: Sequence[float], y_values: Sequence[float]) -> None:
        self.x_ticks = _compute_ticks(min(x_values), max(x_values))
        self.y_ticks = _compute_ticks(min(y_values), max(y_values))

    def scale_x(self, value: float) -> float:
        """Convert a data value to a horizontal pixel coordinate."""
        fraction = (value - self.x_ticks[0]) / (self.x_ticks[-1] - self.x_ticks[0])
        return LEFT_MARGIN + fraction * (CHART_WIDTH - LEFT_MARGIN - RIGHT_MARGIN)

    def scale_y(self, value: float) -> float:
        """Convert a data value to a vertical pixel coordinate, which grows downward."""
        fraction = (self.y_ticks[-1] - value) / (self.y_ticks[-1] - self.y_ticks[0])
        return TOP_MARGIN + fraction * (CHART_HEIGHT - TOP_MARGIN - BOTTOM_MARGIN)

    def render_chart(self, marks: Sequence[str], title: str, x_label: str) -> str:
        """Return the title, tick labels and grid lines, with the elements `marks` on top."""
        elements = [
            render_text(LEFT_MARGIN, 14, title, "start", 'font-weight="bold" font-size="13"')
        ]
        for tick in self.x_ticks:
            label_y = CHART_HEIGHT - BOTTOM_MARGIN + 14
            elements.append(render_text(self.scale_x(tick), label_y, f"{tick:,.6g}"))
        for tick in self.y_ticks:
            y = self.scale_y(tick)
            grid_line = f"M{LEFT_MARGIN} {y:.1f}H{CHART_WIDTH - RIGHT_MARGIN}"
            elements.append(f'<path d="{grid_line}" stroke="{GRID_COLOR}"/>')
            elements.append(render_text(LEFT_MARGIN - 5, y + 4, f"{tick:,.6g}", "end"))
        elements += marks
        elements.append(render_text((CHART_WIDTH + LEFT_MARGIN) / 2, CHART_HEIGHT - 6, x_label))
        return "".join(elements)


def render_line_chart(title: str, x_label: str, series: Mapping[int, Points]) -> str:
    """Return the SVG elements of a line chart. A key of `series` selects the line's color."""
    all_points = [point for points in series.values() for point in points]
    x_values, y_values = zip(*all_points, strict=True)
    axes = _Axes([0, *x_values], y_values)
    marks = []
    for series_index, points in series.items():
        color = get_series_color(series_index)
        pixels = [(round(axes.scale_x(x), 1), round(axes.scale_y(y), 1)) for x, y in points]
        line = " ".join(f"{x},{y}" for x, y in pixels)
        marks.append(f'<polyline points="{line}" fill="none" stroke="{color}" stroke-width="1.5"/>')
        if len(pixels) <= MAX_MARKER_COUNT:
            marks += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{color}"/>' for x, y in pixels]
    return axes.render_chart(marks, title, x_label)


def render_histogram(
    title: str, low: float, high: float, kept_counts: Sequence[int], rejected_counts: Sequence[int]
) -> str:
    """Return an `<svg>` element with stacked counts in equal bins from `low` to `high`."""
    bins = list(zip(kept_counts, rejected_counts, strict=True))
    axes = _Axes([low, high], [0, max(map(sum, bins))])
    bin_width = (high - low) / len(bins)
    marks = []
    for index, (kept_count, rejected_count) in enumerate(bins):
        left = axes.scale_x(low + index * bin_width)
        right = axes.scale_x(low + (index + 1) * bin_width) - 1
        bars = [
            (0, kept_count, PRIMARY_COLOR),
            (kept_count, kept_count + rejected_count, MUTED_COLOR),
        ]
        for start_count, end_count, color in bars:
            if end_count > start_count:
                bottom = axes.scale_y(start_count)
                top = axes.scale_y(end_count)
                outline = f"M{left:.1f} {bottom:.1f}V{top:.1f}H{right:.1f}V{bottom:.1f}"
                marks.append(f'<path d="{outline}" fill="{color}"/>')
    return render_svg(CHART_WIDTH, CHART_HEIGHT, axes.render_chart(marks, title, ""))
