"""The comparison as a chart: a panel for each model, and a group of bars for each row."""

from pathlib import Path

COLOURS = {"Tilework": "#0b62d6", "llama.cpp": "#8c939c", "OpenVINO": "#c5cad1"}


def draw(panels: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    """Tokens a second by model, row and engine. Each row is scaled to its best peer."""
    from matplotlib import pyplot

    # Text stays text, and the file is the same for the same figures.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilework", "font.size": 9})
    heights = [len(rows) for rows in panels.values()]
    figure, axes = pyplot.subplots(
        len(panels),
        figsize=(8, 0.5 * sum(heights) + 1.2),
        height_ratios=heights,
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    bars = {}
    for (axis,), (model, rows) in zip(axes, panels.items(), strict=True):
        for place, speeds in enumerate(rows.values()):
            best = max(speed for name, speed in speeds.items() if name != "Tilework")
            for offset, (name, speed) in enumerate(speeds.items(), -1):
                bars[name] = axis.barh(
                    place + 0.28 * offset, speed / best, 0.26, color=COLOURS[name]
                )
                ratio = f"  ({speed / best:.2f}x)" if name == "Tilework" else ""
                axis.bar_label(bars[name], [f"{speed:,.0f}{ratio}"], padding=3, fontsize=8)
        axis.set_yticks(range(len(rows)), list(rows))
        axis.set_title(model, loc="left", fontweight="bold")
        axis.spines[["top", "right"]].set_visible(False)
        axis.margins(x=0.18, y=0.03)
        axis.invert_yaxis()
    axes[-1, 0].set_xlabel("Speed over the best peer's. Labels are in tokens a second.")
    figure.legend(bars.values(), bars.keys(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})
