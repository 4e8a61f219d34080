"""Draws the latencies of a run's rows: plot.py bench.json latency.png."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import (
    LogLocator,
    NullFormatter,
    PercentFormatter,
    ScalarFormatter,
)

ROWS = ("create-warm", "create-template", "create-cold", "exec", "fork", "restore")


def main(source: str, target: str) -> None:
    rows = [row for row in json.loads(Path(source).read_text())["rows"] if row["name"] in ROWS]
    figure, panels = plt.subplots(2, 3, figsize=(12, 6.5), sharey=True, layout="constrained")
    for panel, row in zip(panels.flat, rows, strict=False):
        panel.ecdf(row["samples_ms"], label="Coppice", color="#1b7f4b", linewidth=2.2)
        for baseline, shade in zip(row["baselines"], ("#444444", "#3b75af", "#c9782b"), strict=False):
            panel.ecdf(baseline["samples_ms"], label=baseline["name"], color=shade, linewidth=1.2)
        panel.set(title=row["name"], xscale="log", xlabel="milliseconds")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        panel.xaxis.set_major_formatter(ScalarFormatter())
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.25)
        panel.legend(loc="lower right", fontsize=8)
    figure.supylabel("samples done by then")
    figure.savefig(target, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
