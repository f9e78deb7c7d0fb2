"""Draws attention weights as a heat map, and a beam search as a tree. Lengths are in pixels."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tulkur.reports import charts

CHARACTER_WIDTH = 6.8
CELL_SIZE = 22
NODE_HEIGHT = 32
NODE_ROW_HEIGHT = 40
NODE_COLUMN_GAP = 26
MIN_NODE_CHARACTERS = 10
Prefix = tuple[str, ...]  # the tokens of a partial hypothesis


def _format_bounds(left: float, top: float, width: float, height: float) -> str:
    return f'x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:.1f}"'


def draw_attention(
    source_tokens: Sequence[str], target_tokens: Sequence[str], weights: Sequence[Sequence[float]]
) -> charts.Drawing:
    """Draw `weights`, [target tokens, source tokens], as a heat map with token labels."""
    left = 16 + CHARACTER_WIDTH * max(map(len, target_tokens))
    top = 16 + CHARACTER_WIDTH * max(map(len, source_tokens))
    elements = []
    for column, token in enumerate(source_tokens):
        x = left + (column + 0.7) * CELL_SIZE
        rotation = f'transform="rotate(-60 {x:.1f} {top - 5:.1f})"'
        elements.append(charts.render_text(x, top - 5, token, "start", rotation))
    for row, (token, row_weights) in enumerate(zip(target_tokens, weights, strict=True)):
        elements.append(charts.render_text(left - 5, top + (row + 0.7) * CELL_SIZE, token, "end"))
        y = top + row * CELL_SIZE
        for column, weight in enumerate(row_weights):
            bounds = _format_bounds(left + column * CELL_SIZE, y, CELL_SIZE, CELL_SIZE)
            fill = f'fill="{charts.PRIMARY_COLOR}" fill-opacity="{weight:.3f}"'
            stroke = f'stroke="{charts.GRID_COLOR}"'
            elements.append(f"<rect {bounds} {fill} {stroke}><title>{weight:.2f}</title></rect>")
    width = left + CELL_SIZE * len(source_tokens) + top / 2
    height = top + CELL_SIZE * len(target_tokens) + 8
    return charts.Drawing(width, height, "".join(elements))


def draw_search(log_probs: Mapping[Prefix, float], best_tokens: Sequence[str]) -> charts.Drawing:
    """Draw one column of nodes for each decoding step, and highlight the path of `best_tokens`.

    `log_probs` holds the cumulative log-probability of every prefix in the beam. A node shows the
    prefix's last token, that token's probability, and the cumulative log-probability.
    """
    prefixes_by_length = defaultdict[int, list[Prefix]](list)
    for prefix in sorted(log_probs, key=lambda prefix: -log_probs[prefix]):
        prefixes_by_length[len(prefix)].append(prefix)
    edge_origins: dict[Prefix, tuple[float, float]] = {(): (4, 8 + NODE_HEIGHT / 2)}
    left = 4.0 + NODE_COLUMN_GAP
    elements = []
    for _, prefixes in sorted(prefixes_by_length.items()):
        character_count = max(MIN_NODE_CHARACTERS, *(len(prefix[-1]) for prefix in prefixes))
        width = 12 + CHARACTER_WIDTH * character_count
        center_x = left + width / 2
        for rank, prefix in enumerate(prefixes):
            parent = prefix[:-1]
            top = 8 + rank * NODE_ROW_HEIGHT
            center_y = top + NODE_HEIGHT / 2
            if prefix == tuple(best_tokens[: len(prefix)]):
                stroke = f'stroke="{charts.PRIMARY_COLOR}" stroke-width="2" fill="none"'
                font_weight = 'font-weight="bold"'
            else:
                stroke = f'stroke="{charts.MUTED_COLOR}" stroke-width="1" fill="none"'
                font_weight = ""
            origin_x, origin_y = edge_origins[parent]
            control_x = (origin_x + left) / 2
            edge = (
                f"M{origin_x:.0f} {origin_y:.0f}C{control_x:.0f} {origin_y:.0f} "
                f"{control_x:.0f} {center_y:.0f} {left:.0f} {center_y:.0f}"
            )
            token_probability = math.exp(log_probs[prefix] - log_probs.get(parent, 0.0))
            caption = f"{token_probability:.0%}  {log_probs[prefix]:.2f}"
            elements += [
                f'<path d="{edge}" {stroke}/>',
                f'<rect {_format_bounds(left, top, width, NODE_HEIGHT)} rx="4" {stroke}/>',
                charts.render_text(center_x, top + 14, prefix[-1], attributes=font_weight),
                charts.render_text(center_x, top + 27, caption, attributes='font-size="9"'),
            ]
            edge_origins[prefix] = (left + width, center_y)
        left += width + NODE_COLUMN_GAP
    height = 8 + NODE_ROW_HEIGHT * max(map(len, prefixes_by_length.values()))
    return charts.Drawing(left, height, "".join(elements))
