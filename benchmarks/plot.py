"""Draws the figures that `python -m benchmarks --json` saved: `python -m benchmarks.plot JSON SVG`."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_OURS = "#1b7f5c"
_OTHER = "#8a8f98"
_RATE = ": tokens/s"


def plot(results: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    rates, costs = figure.subplots(1, 2)

    sides = {
        name.removesuffix(_RATE): rate
        for name, rate in results["one-stream"].items()
        if name.endswith(_RATE)
    }
    names = sorted(sides, key=sides.__getitem__)
    labels = [name if "llama" in name else f"Draftwire, {name}" for name in names]
    colours = [_OTHER if "llama" in name else _OURS for name in names]
    rates.bar_label(rates.barh(labels, [sides[name] for name in names], color=colours), fmt=" %.1f")
    rates.set(title="One greedy stream", xlabel="tokens a second")

    profile = results["profile"]
    passes = {}
    for name, milliseconds in profile.items():
        if match := re.fullmatch(r"pass of (\d+), ms", name):
            passes[int(match[1])] = milliseconds
    costs.plot(list(passes), list(passes.values()), "o-", color=_OURS, label="a pass of the target")
    costs.axhline(
        profile["reading the weights, ms"],
        color=_OTHER,
        linestyle="--",
        label="reading its weights once",
    )
    costs.set(title="What extra rows cost", xlabel="rows", ylabel="milliseconds")
    costs.set(xticks=list(passes), ylim=(0, 1.1 * max(passes.values())))
    costs.legend(frameon=False, loc="lower right")
    for axes in (rates, costs):
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "draftwire"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    plot(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
