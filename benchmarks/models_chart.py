"""The README's chart, from the file that `models.py --json` writes.

python benchmarks/models_chart.py models.json > docs/images/models.svg
"""

import json
import math
import sys
from pathlib import Path

from models import RIVALS

SERIES = {"torch.compile": "#2a78d6", "export": "#d97a1f"}
LEFT, TOP, ROW, WIDTH = 110, 56, 34, 520


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="#333">{words}</text>'


def bar(x, y, width, colour):
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="12" fill="{colour}"/>'


def chart(networks):
    ratios = {}
    for name, found in networks.items():
        best_ms = min(found[who]["ms"] for who in RIVALS if who in found)
        ratios[name] = {who: best_ms / found[who]["ms"] for who in SERIES if who in found}
    most = math.ceil(max(ratio for own in ratios.values() for ratio in own.values()))
    unit, bottom = WIDTH / most, TOP + ROW * len(ratios)
    parts = [text(LEFT, 18, "Speed over the fastest float32 rival, untuned")]
    for place, (who, colour) in enumerate(SERIES.items()):
        parts += [bar(LEFT + 130 * place, 28, 12, colour), text(LEFT + 130 * place + 18, 39, who)]
    for tick in range(most + 1):
        x, shade = LEFT + tick * unit, "#555" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{bottom}" stroke="{shade}"/>')
        parts.append(text(x, bottom + 16, f"{tick}×", "middle"))
    for row, (name, own) in enumerate(ratios.items()):
        parts.append(text(LEFT - 8, TOP + ROW * row + 17, name, "end"))
        for place, (who, ratio) in enumerate(own.items()):
            y = TOP + ROW * row + 14 * place
            parts.append(bar(LEFT, y, ratio * unit, SERIES[who]))
            parts.append(text(LEFT + ratio * unit + 4, y + 11, f"{ratio:.1f}×"))
    size = f'width="{LEFT + WIDTH + 40}" height="{bottom + 26}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())["networks"]))
