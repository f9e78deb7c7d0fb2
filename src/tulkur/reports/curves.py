"""Plots learning curves from the logs of training runs."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from tulkur.errors import TulkurError
from tulkur.reports import charts
from tulkur.utils.lines import check_output_paths, read_lines

UNPLOTTED_KEYS = {"event", "update", "seconds", "tokens", "epoch"}
MAX_POINTS = 1000  # in one curve; a longer one is subsampled
COLUMN_COUNT = 3
LEGEND_ROW_HEIGHT = 18


def plot_runs(runs: Sequence[Path], output_path: Path, x_key: str) -> None:
    """Write the learning curves of `runs` (directories or logs) to an SVG or HTML file."""
    check_output_paths([output_path], map(_get_log_path, runs))
    drawing = draw_runs({str(run): run for run in runs}, x_key)
    charts.save_chart(output_path, "Learning curves", *drawing)


def _get_log_path(run: Path) -> Path:
    return run / "log.jsonl" if run.is_dir() else run


def _read_curves(log_path: Path, x_key: str) -> dict[str, list[tuple[float, float]]]:
    """Return the finite points of each logged value, by chart title."""
    curves = defaultdict(list)
    for line_number, line in enumerate(read_lines(log_path), 1):
        is_partial_record = line.startswith("{") and not line.rstrip().endswith("}")
        if not line or is_partial_record:  # a running job may still be writing it
            continue
        try:
            record = json.loads(line)
            for key in sorted(record.keys() - UNPLOTTED_KEYS):
                if math.isfinite(record[key]):
                    title = f"{record['event']} {key.replace('_', ' ')}"
                    curves[title].append((record[x_key], record[key]))
        except ValueError, KeyError, TypeError, AttributeError:
            raise TulkurError(
                f"{log_path}, line {line_number}: not a line of a training log"
            ) from None
    return curves


def draw_runs(runs: Mapping[str, Path], x_key: str) -> charts.Drawing:
    """Draw one chart for each logged value, with one curve for each run.

    Args:
        runs: Run directories or logs, by their name in the legend.
        x_key: The log key on the horizontal axis, such as "update".
    """
    log_paths = list(map(_get_log_path, runs.values()))
    series_by_title: dict[str, dict[int, charts.Points]] = defaultdict(dict)
    for run_index, log_path in enumerate(log_paths):
        for title, points in _read_curves(log_path, x_key).items():
            stride = 1 + len(points) // MAX_POINTS
            series_by_title[title][run_index] = points[::stride]
    if not series_by_title:
        raise TulkurError(f"{log_paths[0]} has nothing to draw yet")

    elements = []
    for run_index, name in enumerate(runs):
        y = LEGEND_ROW_HEIGHT * run_index + 16
        fill = f'fill="{charts.get_series_color(run_index)}"'
        elements.append(charts.render_text(charts.LEFT_MARGIN, y, f"● {name}", "start", fill))
    legend_height = LEGEND_ROW_HEIGHT * len(runs) + 12
    titles = sorted(series_by_title, key=lambda title: (title < "valid", title))  # validation first
    for index, title in enumerate(titles):
        row, column = divmod(index, COLUMN_COUNT)
        x = column * charts.CHART_WIDTH
        y = legend_height + row * charts.CHART_HEIGHT
        chart = charts.render_line_chart(title, x_key, series_by_title[title])
        elements.append(f'<g transform="translate({x} {y})">{chart}</g>')
    height = legend_height + math.ceil(len(titles) / COLUMN_COUNT) * charts.CHART_HEIGHT
    return charts.Drawing(COLUMN_COUNT * charts.CHART_WIDTH, height, "".join(elements))
