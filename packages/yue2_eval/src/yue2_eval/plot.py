"""The paper's Figure 1 as SVG: quality against alignment, with production quality as area."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from yue2_eval.indices import AXES
from yue2_eval.results import Values

WIDTH, HEIGHT, MARGIN = 960, 640, 50
LETTER_WIDTH, LINE_HEIGHT = 6.4, 13
Box = tuple[float, float, float, float]  # Left, top, right, bottom.


def quality_and_alignment(rows: Sequence[Values]) -> str:
    """`rows` are those of `systems.comparison`."""
    rows = [row for row in rows if None not in (row[axis] for axis in AXES)]
    values = [row[axis] for row in rows for axis in AXES]
    low, high = min(0, math.floor(min(values) / 10) * 10), max(100, math.ceil(max(values) / 10) * 10 + 10)

    def at(quality: float, alignment: float) -> tuple[float, float]:
        across, up = ((value - low) / (high - low) for value in (quality, alignment))
        return MARGIN + across * (WIDTH - 4 * MARGIN), HEIGHT - MARGIN - up * (HEIGHT - 1.5 * MARGIN)

    (left, bottom), (right, top) = at(low, low), at(high, high)
    parts = [
        f'<text x="{(left + right) / 2}" y="{HEIGHT - 8}" text-anchor="middle">Song quality index</text>',
        f'<text transform="translate(14 {HEIGHT / 2}) rotate(-90)" text-anchor="middle">Text alignment index</text>',
    ]
    for tick in range(low, high + 1, 10 * math.ceil((high - low) / 150)):
        x, y = at(tick, tick)
        parts.append(f'<path class="grid" d="M{x:.0f} {top}V{bottom}M{left} {y:.0f}H{right}"/>')
        parts.append(f'<text x="{x:.0f}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
        parts.append(f'<text x="{left - 6}" y="{y + 4:.0f}" text-anchor="end">{tick}</text>')
    bubbles = [(*at(*(row[axis] for axis in AXES)), _radius(row["pq"])) for row in rows]
    taken: list[Box] = [(x - radius, y - radius, x + radius, y + radius) for x, y, radius in bubbles]
    labels = []
    for row, (x, y, radius) in zip(rows, bubbles, strict=True):
        name = row["system"].removesuffix(" [paper]")
        kind = ("yours" if name == row["system"] else "paper") + " front" * bool(row["front"])
        tip = escape(f"{row['system']}: {row[AXES[0]]:.2f}, {row[AXES[1]]:.2f}")
        parts.append(f'<circle class="{kind}" cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}"><title>{tip}</title></circle>')
        places = list(_places(x, y, radius, len(name) * LETTER_WIDTH * (1.15 if "yours" in kind else 1)))
        box = next((place for place in places if not any(_overlap(place, other) for other in taken)), places[0])
        taken.append(box)
        end = f"{min(max(x, box[0]), box[2]):.0f} {min(max(y, box[1]), box[3]):.0f}"
        labels.append(f'<path class="leader" d="M{x:.0f} {y:.0f}L{end}"/>')
        labels.append(f'<text class="{kind}" x="{box[0]:.0f}" y="{box[3] - 3:.0f}">{escape(name)}</text>')
    title = "Song quality against text alignment"
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">{"".join(parts + labels)}</svg>'


def _radius(production_quality: float | None) -> float:
    """Published values lie within half a point of 8.1, so the area follows the excess over 7.7."""
    return math.sqrt(12 + 120 * min(max((production_quality or 0) - 7.7, 0), 1))


def _places(x: float, y: float, radius: float, width: float) -> Iterator[Box]:
    """Where a label may go, nearest first."""
    for distance in range(3, 90, 9):
        for across, up in ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (1, -1), (-1, 1), (-1, -1)):
            middle, level = x + across * (radius + distance + width / 2), y - up * (radius + distance + LINE_HEIGHT / 2)
            middle = min(max(middle, width / 2), WIDTH - width / 2)
            yield middle - width / 2, level - LINE_HEIGHT / 2, middle + width / 2, level + LINE_HEIGHT / 2


def _overlap(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]
