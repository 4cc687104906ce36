"""The comparison's table and chart, in docs/performance.md."""

import math
import platform
import re
import textwrap
from dataclasses import dataclass
from html import escape
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

import torch
from workloads import Workload

PAGE = Path(__file__).parents[1] / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
TITLES = {
    "poptorch": "poptorch in `f32`",
    "backend": "poptorch as a backend",
    "eager": "PyTorch",
    "eager-bf16": "PyTorch's autocast",
    "compile": "`torch.compile`",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "rten": "rten",
    "tract": "tract",
}


@dataclass(frozen=True)
class Row:
    name: str
    work: Workload
    milliseconds: float
    ratios: dict[str, float]
    """Each peer's time over ours."""
    remarks: dict[str, str]

    @property
    def least(self) -> float:
        return min(self.ratios.values())

    def __str__(self) -> str:
        cells = [f"{peer} {ratio:.2f}" for peer, ratio in self.ratios.items()]
        cells += [f"{peer} {remark}" for peer, remark in self.remarks.items()]
        return f"{self.name:20} {self.milliseconds:9.3f} ms   {', '.join(cells)}"


def write(suite: str, rows: list[Row], peers: list[str], threads: int, rounds: int) -> None:
    """Replaces what stands between the suite's two marks."""
    caption = textwrap.fill(f"{machine()}, {threads} threads, {rounds} rounds. {versions(peers)}.", 120)
    text = "\n".join(["", *table(rows, peers), "", caption, ""])
    marks = re.compile(f"(<!-- {suite} -->).*?(<!-- end -->)", re.DOTALL)
    page, count = marks.subn(lambda found: f"{found[1]}\n{text}\n{found[2]}", PAGE.read_text())
    print(text)
    if count != 1:
        raise SystemExit(f"{PAGE} needs the marks <!-- {suite} --> and <!-- end --> once, around the table")
    PAGE.write_text(page)
    if suite == "main":
        CHART.write_text(chart(rows))


def groups(rows: list[Row]) -> dict[str, list[Row]]:
    training = [row for row in rows if row.work.optimizer]
    both = {"Training": training, "Inference": [row for row in rows if row not in training]}
    return {title: group for title, group in both.items() if group}


def table(rows: list[Row], peers: list[str]) -> list[str]:
    lines = [["Model", "Batch", "Step", *(TITLES[peer] for peer in peers), "Fastest"], ["---"] * (len(peers) + 4)]
    for title, group in groups(rows).items():
        mean = geometric_mean(row.least for row in group)
        lines.append([f"**{title}**, geometric mean", *[""] * (len(peers) + 2), f"**{mean:.2f}**"])
        for row in group:
            cells = [f"{row.ratios[peer]:.2f}" if peer in row.ratios else row.remarks.get(peer, "") for peer in peers]
            step = f"{row.milliseconds:.{max(0, 2 - math.floor(math.log10(row.milliseconds)))}f} ms"
            least = f"**{row.least:.2f}**" + (", a loss" if round(row.least, 2) < 1 else "")
            lines.append([row.work.title, "×".join(map(str, row.work.shape)), step, *cells, least])
    return [f"| {' | '.join(cells)} |" for cells in lines]


def chart(rows: list[Row]) -> str:
    """Bars that start at 1 on a logarithmic axis, so that a loss is as long as a win of the same factor."""
    lowest, highest = min(0.8, *(row.least for row in rows)), max(2, *(row.least for row in rows))
    left, right, line = 250, 600, 22

    def x(ratio: float) -> float:
        return round(left + (right - left) * math.log(ratio / lowest) / math.log(highest / lowest), 1)

    shapes, y = ['<text x="12" y="24" font-size="15">Speed-up over the fastest peer</text>'], 30
    for title, group in groups(rows).items():
        y += line + 6
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        for row in group:
            y += line
            start, end = sorted([x(1), x(row.least)])
            colour, peer = "#1a7f64" if row.least >= 1 else "#c8372d", min(row.ratios, key=row.ratios.__getitem__)
            shapes.append(f'<text x="24" y="{y}">{escape(row.work.title)}</text>')
            shapes.append(f'<rect x="{start}" y="{y - 12}" width="{end - start:.1f}" height="15" fill="{colour}"/>')
            shapes.append(f'<text x="{end + 6:.1f}" y="{y}">{row.least:.2f} × {TITLES[peer].strip("`")}</text>')
    shapes.append(f'<path d="M{x(1)} 56V{y + 10}" stroke="#333"/>')
    shapes.append(f'<text x="{x(1)}" y="{y + 25}" text-anchor="middle">level</text>')
    style = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y + 36}" {style}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>", ""])


def machine() -> str:
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    family = f"family {facts['cpu family']}, " if "cpu family" in facts else ""
    return f"{facts.get('model name', platform.machine())} ({family}{torch.backends.cpu.get_cpu_capability()})"


def versions(peers: list[str]) -> str:
    lock = (Path(__file__).parent / "rust-peers/Cargo.lock").read_text()
    crates = dict(re.findall(r'name = "(rten|tract)(?:-onnx)?"\nversion = "(.*)"', lock)[::-1])
    packages = {peer: version(peer) for peer in ["jax", "onnxruntime", "openvino"] if peer in peers}
    found = {"eager": version("torch")} | packages | {peer: crates[peer] for peer in crates if peer in peers}
    return ", ".join(f"{TITLES[peer]} {number}" for peer, number in found.items())
