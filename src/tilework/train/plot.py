"""The picture of a run's losses."""

import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tilework.train.folder import Report

# The smooth curve averages over this share of the steps.
_WINDOW = 0.05


def loss_plot(report: Report) -> bytes:
    """As PNG. A figure that pyplot does not know of needs no display."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    steps, window = np.arange(len(report.losses)), int(len(report.losses) * _WINDOW) or 1
    axes.plot(steps, report.losses, color="C0", alpha=0.25, linewidth=1, marker=".", markersize=2)
    smooth = (np.convolve(x, np.ones(window) / window, "valid") for x in (steps, report.losses))
    axes.plot(*smooth, color="C0", label="Training")
    if held_out := report.held_out_losses:
        axes.plot(list(held_out), list(held_out.values()), "o-", color="C1", label="Held out")
    axes.set(xlabel="Steps done", ylabel="Loss (nats per token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    return picture.getvalue()
