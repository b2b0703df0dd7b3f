"""Prints a benchmark's figures as Markdown. With BENCH_WRITES_DOCS=1 they also replace those in the manual."""

import os
import pathlib
import re

DOCS = pathlib.Path(__file__).resolve().parent.parent / "docs"
WRITES_DOCS = os.environ.get("BENCH_WRITES_DOCS") == "1"


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def report(section, *paragraphs):
    text = "\n\n".join(filter(None, paragraphs))
    print(text, end="\n\n", flush=True)
    if WRITES_DOCS:
        page = DOCS / "performance.md"
        place = re.compile(rf"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
        page.write_text(place.sub(lambda found: f"{found[1]}\n{text}\n\n{found[2]}", page.read_text()))


def draw_chart(groups):
    """Bars of speed over eager. Each group is a title and its (label, ratio) pairs, of which the last is ours."""
    left, scale, bar = 110, 480 / max(ratio for _, bars in groups for _, ratio in bars), 15
    shapes, top = ['<text x="10" y="20" font-weight="bold">Speed over eager PyTorch (longer is faster)</text>'], 36
    for title, bars in groups:
        shapes.append(f'<text x="10" y="{top + bar * len(bars) / 2 + 4}">{title}</text>')
        for (label, ratio), colour in zip(bars, [*["#b8bec6"] * (len(bars) - 1), "#d9622b"]):
            shapes.append(
                f'<rect x="{left}" y="{top}" width="{ratio * scale:.0f}" height="{bar - 2}" fill="{colour}"/>'
            )
            shapes.append(f'<text x="{left + ratio * scale + 5:.0f}" y="{top + 11}">{ratio:.2f}x {label}</text>')
            top += bar
        top += 10
    shapes.append(f'<path d="M{left + scale:.0f} 32V{top - 8}" stroke="#444" stroke-dasharray="3"/>')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="740" height="{top}" font-family="sans-serif" font-size="12"'
    picture = "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
    if WRITES_DOCS:
        (DOCS / "speed.svg").write_text(picture)
